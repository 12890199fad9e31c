//! The hosts, their database, and the links between them.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use stagehost_api::Client;
use stagehost_testbed::{Database, Host, Kind, Proxy, Setup, wait_for};
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::queue::Repo;
use crate::{Fault, PATIENCE, Plan, streams};

/// Short, so that many take-overs fit in a run.
pub(crate) const LEASE: Duration = Duration::from_secs(2);

/// How long a client waits before it tries another host.
const FOR_ANSWER: Duration = Duration::from_secs(1);

pub(crate) struct World {
    pub members: Vec<Member>,
    pub database: Database,
    pub repo: Repo,
    pub setup: Setup,
    /// The messages accepted so far.
    pub accepted: AtomicUsize,
}

pub(crate) struct Member {
    pub host: Host,
    /// To the database, unless that is a file.
    pub link: Option<Proxy>,
    /// Held from a fault until it is mended.
    trouble: Arc<Mutex<()>>,
}

/// The hosts that a fault strikes.
pub(crate) struct Victims {
    pub first: usize,
    _held: Vec<OwnedMutexGuard<()>>,
}

impl World {
    pub async fn start(plan: &Plan, folder: &Path) -> Result<Self> {
        let (database, repo) = (Database::start(plan.store).await?, Repo::create(folder).await?);
        let config = format!(
            "lease = '{LEASE:?}'\n{}{}",
            plan.setup.pipeline("ledger", &streams::STAGES),
            repo.config()
        );
        let mut members = Vec::new();
        for _ in 0..if plan.store == Kind::Sqlite { 1 } else { 3 } {
            let link = if plan.store == Kind::Sqlite {
                None
            } else {
                Some(Proxy::to(database.port).await?)
            };
            let url = database.url_at(link.as_ref().map_or(0, |link| link.port));
            members.push(Member {
                host: Host::new(&plan.setup, &url, &config, &[])?,
                link,
                trouble: Arc::default(),
            });
        }
        futures::future::try_join_all(members.iter().map(|member| member.host.run())).await?;
        Ok(Self {
            members,
            database,
            repo,
            setup: plan.setup.clone(),
            accepted: AtomicUsize::new(0),
        })
    }

    /// Makes a call on any host. `None` if its outcome is unknown.
    pub async fn call<T, E>(
        &self,
        random: &mut fastrand::Rng,
        call: impl AsyncFnOnce(&Client) -> Result<T, E>,
    ) -> Option<T> {
        let client = &self.members[random.usize(..self.members.len())].host.client;
        tokio::time::timeout(FOR_ANSWER, call(client)).await.ok()?.ok()
    }

    /// Faults overlap, but one host of several is always left to make progress until the next.
    pub fn reserve(&self, fault: Fault, seed: u64) -> Option<Victims> {
        let mut places: Vec<_> = (0..self.members.len()).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut places);
        let hold = |place: usize| {
            Some((place, self.members[place].trouble.clone().try_lock_owned().ok()?))
        };
        let mut free: Vec<_> = places.into_iter().filter_map(hold).collect();
        let strikes_all = fault == Fault::CrashDatabase;
        if free.len() < if strikes_all { self.members.len() } else { self.members.len().min(2) } {
            return None;
        }
        free.truncate(if strikes_all { usize::MAX } else { 1 });
        Some(Victims { first: free[0].0, _held: free.into_iter().map(|(_, held)| held).collect() })
    }

    /// Waits until a new message is accepted while others are unsettled.
    pub async fn work_in_flight(&self) -> Result<()> {
        let before = self.accepted.load(Relaxed);
        wait_for("work to be in flight", PATIENCE, || async {
            Ok((self.accepted.load(Relaxed) > before && self.unsettled().await? > 0).then_some(()))
        })
        .await
    }

    pub async fn unsettled(&self) -> Result<u64> {
        let count = |table| format!("(SELECT COUNT(*) FROM {table} WHERE pipeline = 'ledger')");
        Ok(self
            .database
            .sql(&format!("SELECT {} + {}", count("deliveries"), count("inbox")))
            .await?[0]
            .parse()?)
    }

    pub fn last_words(&self) -> String {
        self.members
            .iter()
            .map(|member| format!("--- a host's log ---\n{}", member.host.last_words()))
            .collect()
    }
}
