//! Several hosts on one database, which is all that coordinates them.
//!
//! Scopes hash to [`SHARDS`] shards per pipeline, and a shard is leased to one host. Each host works out
//! its own share ([`balance`]) and trades leases until it has that ([`leases`]). Safety never rests on
//! their agreeing, or on their clocks: a host that has lost its leases fails the store's fence check.
//! Hosts speak to each other only to forward a call, to carry out an operator's on each of them, and to
//! send a [`Notice`] of what a slow poll would find anyway. SQLite is the case of one host.

mod balance;
mod leases;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use stagehost_store::{Cluster, Host, Revisions, ScopeId, ShardId};
use tokio::sync::{Notify, watch};

use crate::{Engine, Error};

/// This and the hash are part of the stored format: all hosts must agree on them.
pub const SHARDS: u32 = 64;

pub(crate) fn shard_of(scope: &ScopeId) -> ShardId {
    let number = u32::from(Sha256::digest(&*scope.scope)[0]) % SHARDS;
    ShardId { pipeline: scope.pipeline.clone(), number }
}

/// What a call needs, and this host does not have.
#[derive(Debug, thiserror::Error)]
pub enum Wanted {
    #[error("no host has taken over that scope of `{}` yet", .0.pipeline)]
    Shard(ShardId),
    #[error("this host does not run `{0}`")]
    Pipeline(Arc<str>),
}

/// The hosts and their leases, as last read.
#[derive(Default)]
pub struct View {
    /// In the order of their names.
    pub hosts: Vec<Arc<Host>>,
    pub owners: HashMap<ShardId, Arc<Host>>,
    pub(crate) revisions: Revisions,
}

#[derive(Default)]
pub struct Notice {
    /// Hosts or leases have changed.
    pub look: bool,
    /// These have new inbox entries.
    pub scopes: HashSet<ScopeId>,
}

/// This host's place among the others.
pub(crate) struct Membership {
    pub host: Host,
    /// Those of `host`, as they are now.
    files: Mutex<BTreeMap<String, String>>,
    pub view: watch::Sender<Arc<View>>,
    /// Brings the next review of the leases forward.
    pub look: Notify,
    /// Why the database cannot be used, while it cannot.
    trouble: Mutex<Option<String>>,
    notices: Mutex<HashMap<String, (Arc<Host>, Notice)>>,
    has_notices: Notify,
}

impl View {
    pub(crate) fn of(cluster: Cluster) -> Self {
        let hosts: Vec<_> = cluster.hosts.into_iter().map(|(host, _)| Arc::new(host)).collect();
        let owner = |name: String| hosts.iter().find(|host| host.name == name).cloned();
        let owners =
            cluster.leases.into_iter().filter_map(|(shard, name)| Some((shard, owner(name)?)));
        Self { owners: owners.collect(), hosts, revisions: cluster.revisions }
    }

    pub fn running<'a>(&'a self, pipeline: &'a str) -> impl Iterator<Item = &'a Arc<Host>> {
        self.hosts.iter().filter(move |host| host.pipelines.iter().any(|own| &**own == pipeline))
    }
}

impl Membership {
    pub fn new(host: Host, files: BTreeMap<String, String>, view: View) -> Self {
        Self {
            host,
            files: files.into(),
            view: watch::Sender::new(Arc::new(view)),
            look: Notify::new(),
            trouble: Mutex::default(),
            notices: Mutex::default(),
            has_notices: Notify::new(),
        }
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub fn peers(&self) -> Vec<Arc<Host>> {
        self.view().hosts.iter().filter(|host| host.name != self.host.name).cloned().collect()
    }

    pub fn files(&self) -> BTreeMap<String, String> {
        self.files.lock().clone()
    }

    pub fn set_files(&self, files: BTreeMap<String, String>) {
        if std::mem::replace(&mut *self.files.lock(), files.clone()) != files {
            self.look.notify_one();
        }
    }

    /// Whether no other host has other files for the pipeline.
    pub fn agree(&self, pipeline: &str, digest: &str) -> bool {
        self.peers().iter().all(|peer| peer.files.get(pipeline).is_none_or(|own| own == digest))
    }

    pub fn trouble(&self) -> Option<String> {
        self.trouble.lock().clone()
    }

    /// Logs each change once, however long it lasts.
    pub fn set_trouble(&self, error: Option<&stagehost_store::Error>) {
        let new = error.map(ToString::to_string);
        match (std::mem::replace(&mut *self.trouble.lock(), new.clone()), new) {
            (old, new) if old == new => {}
            (_, Some(error)) => tracing::error!(error, "the database failed; trying again"),
            (_, None) => tracing::info!("the database works again"),
        }
    }

    pub fn notify(&self, host: &Arc<Host>, add: impl FnOnce(&mut Notice)) {
        if host.name != self.host.name {
            let mut notices = self.notices.lock();
            add(&mut notices
                .entry(host.name.clone())
                .or_insert((host.clone(), Notice::default()))
                .1);
            self.has_notices.notify_one();
        }
    }

    pub fn have_peers_look(&self) {
        self.peers().iter().for_each(|peer| self.notify(peer, |notice| notice.look = true));
    }
}

impl Engine {
    pub fn host(&self) -> &Host {
        &self.shared.membership.host
    }

    pub fn runs(&self, pipeline: &str) -> bool {
        self.wiring().pipeline(pipeline).is_ok_and(|pipeline| pipeline.is_running())
    }

    pub fn peers(&self) -> Vec<Arc<Host>> {
        self.shared.membership.peers()
    }

    pub fn view(&self) -> watch::Receiver<Arc<View>> {
        self.shared.membership.view.subscribe()
    }

    /// Whether the database works, so that the view is fresh.
    pub fn is_connected(&self) -> bool {
        self.shared.membership.trouble().is_none()
    }

    pub fn lease(&self) -> Duration {
        self.shared.store.lease
    }

    /// Has the hosts and leases read again, and waits a moment for that.
    pub async fn look_again(&self) {
        let mut view = self.view();
        let twice = async {
            // The first to end may have begun before this was asked.
            for _ in 0..2 {
                self.shared.membership.look.notify_one();
                view.changed().await.ok();
            }
        };
        tokio::time::timeout(Duration::from_secs(1), twice).await.ok();
    }

    /// Waits for something to tell other hosts.
    pub async fn has_notices(&self) {
        self.shared.membership.has_notices.notified().await;
    }

    pub fn take_notices(&self) -> Vec<(Arc<Host>, Notice)> {
        std::mem::take(&mut *self.shared.membership.notices.lock()).into_values().collect()
    }

    /// Acts on another host's notice.
    pub fn heed(&self, notice: Notice) {
        if notice.look {
            self.shared.membership.look.notify_one();
        }
        let tenure = self.tenure();
        for scope in &notice.scopes {
            tenure.nudge(scope);
        }
    }

    /// Frees the shards of a host that has stopped answering, without waiting for its leases to expire.
    pub async fn expel(&self, host: &str) -> Result<(), Error> {
        self.shared.store.expel(host).await?;
        self.shared.membership.have_peers_look();
        self.look_again().await;
        Ok(())
    }

    /// Takes in the deploys, pauses and tokens that were made through other hosts.
    pub async fn catch_up(&self) -> Result<(), Error> {
        self.tenure().reload_pauses().await?;
        let revisions = self.shared.store.revisions().await?;
        self.shared.keyring.catch_up(&self.shared.store, revisions.tokens).await?;
        if revisions.deploys != self.shared.last_deploy() {
            let _changing = self.changing.lock().await;
            self.follow().await?;
        }
        Ok(())
    }
}
