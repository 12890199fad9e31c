//! The engine's handle: starting, stopping, and what operators can ask of it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::metrics::histogram::Histogram;
use stagehost_store::{Host, Pause, Store};
use tokio::sync::{RwLock, RwLockReadGuard, mpsc};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::access::Keyring;
use crate::census::Censuses;
use crate::clock::Clock;
use crate::cluster::{Membership, View};
use crate::committer::{Author, Failed};
use crate::message::{check_key, clip};
use crate::pauses::Pauses;
use crate::swap::{Sources, Verdict};
use crate::tenure::Tenure;
use crate::{Error, Wiring, census, expiry, meters, retention};

/// The least time from the start of one tenure to that of the next.
const RESTART_DELAY: Duration = Duration::from_millis(250);

pub struct Engine {
    pub(crate) shared: Arc<Shared>,
    /// Held through each change of versions or wiring, so that they come one at a time.
    pub(crate) changing: tokio::sync::Mutex<()>,
    /// Shut while one tenure gives way to the next, so that callers wait instead of being refused.
    pub(crate) gate: RwLock<()>,
    /// What it was last given.
    pub(crate) sources: Mutex<Sources>,
    tenure: Mutex<Arc<Tenure>>,
    tasks: TaskTracker,
}

/// What outlasts a tenure.
pub(crate) struct Shared {
    pub store: Store,
    pub clock: Clock,
    pub pauses: Pauses,
    pub keyring: Keyring,
    pub censuses: Censuses,
    pub commit_seconds: Histogram,
    pub membership: Membership,
    /// For the messages and state that scopes keep at hand.
    pub memory_bytes: usize,
    /// Deliveries whose changes the store refused. Each counts as failed when it next comes up.
    pub culprits: Mutex<HashMap<Author, String>>,
    /// The pipelines whose files were different at the start, and wait for every host to have the same.
    pub waiting: Mutex<BTreeSet<String>>,
    pub verdicts: mpsc::UnboundedSender<Verdict>,
    pub draining: CancellationToken,
    last_deploy: AtomicI64,
}

impl Shared {
    /// The number of the last change of versions that this host has taken in.
    pub fn last_deploy(&self) -> i64 {
        self.last_deploy.load(Acquire)
    }

    pub fn set_last_deploy(&self, number: i64) {
        self.last_deploy.store(number, Release);
    }
}

impl Engine {
    /// Refuses sources with mistakes before a message moves, naming all of them.
    pub async fn start(
        store: Store,
        host: Host,
        memory_bytes: usize,
        sources: Sources,
    ) -> Result<Arc<Self>, Error> {
        let (verdicts, to_judge) = mpsc::unbounded_channel();
        let mut cluster = store.cluster().await?;
        cluster.hosts.retain(|(_, has_expired)| store.is_shared && !has_expired);
        let shared = Arc::new(Shared {
            store,
            clock: Clock::default(),
            pauses: Pauses::default(),
            keyring: Keyring::default(),
            censuses: Censuses::default(),
            commit_seconds: meters::seconds(),
            membership: Membership::new(host, sources.digests(), View::of(cluster)),
            memory_bytes,
            culprits: Mutex::default(),
            waiting: Mutex::default(),
            verdicts,
            draining: CancellationToken::new(),
            last_deploy: AtomicI64::new(0),
        });
        let tenure =
            Tenure::new(&shared, Arc::new(Wiring::at_start(&shared, &sources).await?), None);
        let engine = Arc::new(Self {
            shared,
            changing: Default::default(),
            gate: RwLock::default(),
            sources: Mutex::new(sources),
            tenure: Mutex::new(tenure.clone()),
            tasks: TaskTracker::new(),
        });
        engine.tasks.spawn(engine.clone().follow_all());
        engine.tasks.spawn(engine.clone().judge_all(to_judge));
        engine.tasks.spawn(retention::run(engine.clone()));
        engine.tasks.spawn(expiry::run(engine.clone()));
        engine.tasks.spawn(census::keep_warm(engine.clone()));
        engine.supervise(tenure.clone());
        tenure.reviewed.cancelled().await;
        Ok(engine)
    }

    /// Starts no more deliveries, lets those under way finish, commits, and hands every shard over.
    pub async fn shut_down(&self) {
        let Shared { store, membership, draining, .. } = &*self.shared;
        let tenure = {
            let _gate = self.gate.write().await;
            draining.cancel();
            self.tenure()
        };
        membership.look.notify_one();
        tenure.retire().await;
        if let Some(fence) = tenure.fence.get() {
            // If this fails, the leases expire.
            timeout(store.lease / 2, store.leave(fence)).await.ok();
            membership.have_peers_look();
        }
        self.tasks.close();
        timeout(store.lease, self.tasks.wait()).await.ok();
        store.close().await;
    }

    pub async fn is_ready(&self) -> bool {
        self.enter().await.is_ok()
    }

    pub fn wiring(&self) -> Arc<Wiring> {
        self.tenure.lock().wiring.clone()
    }

    pub fn pauses(&self) -> Vec<Pause> {
        self.shared.pauses.all()
    }

    pub async fn pause(&self, pause: Pause) -> Result<(), Error> {
        for (what, key) in [("the scope", &pause.scope), ("the partition", &pause.partition)] {
            if !key.is_empty() {
                check_key(what, key).map_err(Error::Invalid)?;
            }
        }
        let pause = Pause {
            reason: clip(&pause.reason),
            paused_at_ms: self.shared.clock.now_ms(),
            ..pause
        };
        self.shared.store.pause(&pause).await?;
        Ok(self.tenure().reload_pauses().await?)
    }

    /// Lifts pauses. Returns how many there were.
    pub async fn resume(&self, within: Pause) -> Result<u64, Error> {
        let lifted = self.shared.store.resume(&within).await?;
        self.tenure().reload_pauses().await?;
        Ok(lifted)
    }

    /// Ends whatever a stage is waiting out on this host. Returns whether it was held.
    pub fn hurry(&self, stage: &str) -> bool {
        let tenure = self.tenure();
        tenure.wiring.stage(stage).is_ok_and(|(pipeline, stage)| tenure.hurry(pipeline, stage))
    }

    pub(crate) fn tenure(&self) -> Arc<Tenure> {
        self.tenure.lock().clone()
    }

    /// The tenure, which does not retire while the guard is held.
    pub(crate) async fn enter(&self) -> Result<(RwLockReadGuard<'_, ()>, Arc<Tenure>), Error> {
        let (gate, tenure) = (self.gate.read().await, self.tenure());
        if self.shared.draining.is_cancelled() {
            Err(Error::ShuttingDown)
        } else if tenure.has_ended() || self.shared.membership.trouble().is_some() {
            Err(self.interrupted())
        } else {
            Ok((gate, tenure))
        }
    }

    pub(crate) fn interrupted(&self) -> Error {
        Error::Unavailable(match self.shared.membership.trouble() {
            Some(error) => format!("the database failed: {error}; try again"),
            None => "the host had to stop what it was doing; try again".to_owned(),
        })
    }

    /// The caller holds the gate.
    pub(crate) fn begin_tenure(
        self: &Arc<Self>,
        wiring: Arc<Wiring>,
        after: Option<&stagehost_store::Error>,
    ) {
        if !self.shared.draining.is_cancelled() {
            let tenure = Tenure::new(&self.shared, wiring, after);
            *self.tenure.lock() = tenure.clone();
            self.supervise(tenure);
        }
    }

    /// Runs a tenure, and begins the next if it ends without being retired.
    fn supervise(self: &Arc<Self>, tenure: Arc<Tenure>) {
        let engine = self.clone();
        self.tasks.spawn(async move {
            let next_from = Instant::now() + RESTART_DELAY;
            let failed = tenure.run().await.err();
            if let Some(Failed { error, author: Some(author) }) = &failed
                && !error.is_transient()
            {
                let reason = format!("the database refused its changes: {error}");
                engine.shared.culprits.lock().insert(author.clone(), reason);
            }
            tenure.draining.run_until_cancelled(tokio::time::sleep_until(next_from)).await;
            let _gate = engine.gate.read().await;
            if !tenure.draining.is_cancelled() {
                engine.begin_tenure(tenure.wiring.clone(), failed.as_ref().map(|own| &own.error));
            }
        });
    }

    async fn judge_all(self: Arc<Self>, mut verdicts: mpsc::UnboundedReceiver<Verdict>) {
        let draining = &self.shared.draining;
        while let Some(Some(verdict)) = draining.run_until_cancelled(verdicts.recv()).await {
            match self.judge(&verdict).await {
                Ok(()) => self.shared.membership.have_peers_look(),
                Err(Error::Store(_) | Error::Unavailable(_)) => {
                    draining.run_until_cancelled(sleep(RESTART_DELAY)).await;
                    self.shared.verdicts.send(verdict).ok();
                }
                Err(error) => tracing::error!(%error, "cannot store the end of a probation"),
            }
        }
    }
}
