//! One unbroken spell of running scopes, under one fencing number, with all the memory that is ahead of
//! the database.
//!
//! Scopes run ahead of their commits, so after a store error or a lost lease nothing in memory can be
//! trusted. The tenure then ends, and the next starts from what is stored. No message spends an attempt
//! on it.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use parking_lot::{Mutex, RwLock};
use stagehost_store::{Batch, Fence, ScopeId, ShardId};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::bridge::Outbox;
use crate::cluster::shard_of;
use crate::committer::{self, Committer, Failed, Stopped, Ticket};
use crate::discovery::Discovery;
use crate::engine::Shared;
use crate::memory::Memory;
use crate::scope::{Handed, Mail};
use crate::shard::Shard;
use crate::{Pipeline, Wiring, retention};

/// How long deliveries commit one by one after the store has refused a batch.
const SEARCH_FOR_CULPRIT: std::time::Duration = std::time::Duration::from_secs(10);

pub(crate) struct Tenure {
    pub shared: Arc<Shared>,
    pub wiring: Arc<Wiring>,
    pub committer: Committer,
    pub discovery: Discovery,
    pub memory: Memory,
    pub outbox: Outbox,
    /// Scopes start no more deliveries, and stop once those under way are done.
    pub draining: CancellationToken,
    /// Deliveries that wait on the outside world keep their instances. Half stay free for the rest.
    pub waiting_room: Arc<Semaphore>,
    pub fence: OnceLock<Fence>,
    pub leased_until: Mutex<Instant>,
    /// The last tenure ended because the database was away, perhaps for every host.
    pub follows_outage: bool,
    /// It has taken what shards it could, or has ended.
    pub reviewed: CancellationToken,
    follows_full_disk: bool,
    handing_room: Arc<Semaphore>,
    shards: RwLock<HashMap<ShardId, Arc<Shard>>>,
    tasks: TaskTracker,
    read_error: Arc<Mutex<Option<stagehost_store::Error>>>,
    ended: CancellationToken,
    /// None of its tasks is left.
    gone: CancellationToken,
}

/// Why a scope cannot go on.
#[derive(Debug)]
pub(crate) enum Halt {
    Store(stagehost_store::Error),
    Stopped,
}

impl From<stagehost_store::Error> for Halt {
    fn from(error: stagehost_store::Error) -> Self {
        Self::Store(error)
    }
}

impl From<Stopped> for Halt {
    fn from(_: Stopped) -> Self {
        Self::Stopped
    }
}

impl Tenure {
    /// `after` is the error that ended the last one.
    pub fn new(
        shared: &Arc<Shared>,
        wiring: Arc<Wiring>,
        after: Option<&stagehost_store::Error>,
    ) -> Arc<Self> {
        let refused = after.filter(|error| !error.is_transient());
        let ended = CancellationToken::new();
        Arc::new(Self {
            shared: shared.clone(),
            outbox: Outbox::new(&wiring),
            wiring,
            committer: Committer::new(refused.map(|_| Instant::now() + SEARCH_FOR_CULPRIT)),
            discovery: Discovery::default(),
            memory: Memory::new(shared.memory_bytes),
            draining: shared.draining.child_token(),
            waiting_room: Arc::new(Semaphore::new(stagehost_runtime::MOST_INSTANCES as usize / 2)),
            fence: OnceLock::new(),
            leased_until: Mutex::new(Instant::now()),
            follows_outage: after.is_some_and(|error| error.is_transient()),
            reviewed: ended.child_token(),
            follows_full_disk: after.is_some_and(|error| error.is_full()),
            handing_room: Arc::new(Semaphore::new(Handed::MOST_BYTES)),
            shards: RwLock::default(),
            tasks: TaskTracker::new(),
            read_error: Arc::default(),
            ended,
            gone: CancellationToken::new(),
        })
    }

    /// Returns once the tenure has ended and none of its tasks is left.
    pub async fn run(self: &Arc<Self>) -> Result<(), Failed> {
        let result = self.ended.run_until_cancelled(self.work()).await;
        let read_error = self.read_error.lock().take().map(Failed::from);
        let failed = result.or(read_error);
        if let Some(Failed { error, .. }) = &failed {
            self.shared.membership.set_trouble(Some(error));
        }
        self.ended.cancel();
        self.committer.stop();
        self.tasks.close();
        self.tasks.wait().await;
        self.outbox.finish().await;
        self.gone.cancel();
        failed.map_or(Ok(()), Err)
    }

    /// A commit that this is dropped in the middle of is settled by the next tenure's joining.
    async fn work(self: &Arc<Self>) -> Failed {
        let store = &self.shared.store;
        // Joining alone can work on a disk that has no room for a batch.
        if self.follows_full_disk
            && let Err(error) = store.check_room(committer::FULL).await
        {
            return error.into();
        }
        let fence = match self.join().await {
            Ok(fence) => self.fence.get_or_init(|| fence),
            Err(error) => return error.into(),
        };
        self.spawn(self.clone().discover());
        self.outbox.start(self);
        self.start_local_receivers();
        tokio::select! {
            failed = self.committer.run(&self.shared, fence, retention::grace_ms(&self.wiring), |batch, ticket| self.announce(batch, ticket)) => failed,
            lost = self.keep_leases(fence) => lost.into(),
        }
    }

    /// Lets deliveries under way finish, commits, and ends.
    pub async fn retire(&self) {
        self.draining.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.outbox.finish().await;
        // The deletions of what it sent.
        self.committer.flush().await.ok();
        self.ended.cancel();
        self.gone.cancelled().await;
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    /// Waits until something that rests on these changes may leave the process.
    pub async fn clear(&self, ticket: Ticket) -> Result<(), Stopped> {
        self.committer.wait_for(ticket).await?;
        // Even with nothing to commit, what was read is true only under a lease.
        self.holds_leases().then_some(()).ok_or(Stopped)
    }

    /// Runs a task for no longer than the tenure, which its failure ends.
    pub fn spawn(&self, task: impl Future<Output = Result<(), Halt>> + Send + 'static) {
        self.tasks.spawn(self.bounded(task));
    }

    pub fn bounded<T>(&self, task: T) -> impl Future<Output = ()> + use<T>
    where
        T: Future<Output = Result<(), Halt>>,
    {
        let (ended, read_error) = (self.ended.clone(), self.read_error.clone());
        async move {
            match ended.run_until_cancelled(AssertUnwindSafe(task).catch_unwind()).await {
                None | Some(Ok(Ok(()))) => return,
                Some(Ok(Err(Halt::Store(error)))) => *read_error.lock() = Some(error),
                Some(Ok(Err(Halt::Stopped)) | Err(_)) => {}
            }
            ended.cancel();
        }
    }

    pub fn shard(&self, id: &ShardId) -> Option<Arc<Shard>> {
        self.shards.read().get(id).cloned()
    }

    /// The scope's shard, if this host runs it.
    pub fn shard_of(&self, scope: &ScopeId) -> Option<Arc<Shard>> {
        self.shard(&shard_of(scope))
    }

    pub fn open_shard(self: &Arc<Self>, id: &ShardId) {
        if let Some(pipeline) = self.wiring.running().find(|own| own.registry.name == id.pipeline) {
            let shard = Shard::open(self, pipeline);
            self.shards.write().insert(id.clone(), shard.clone());
            self.start_receivers_of(id, &shard);
        }
    }

    /// Has a shard stop. Returns true once it has, and its lease can go.
    pub fn close_shard(&self, id: &ShardId) -> bool {
        let mut shards = self.shards.write();
        let has_stopped = shards.get(id).is_none_or(|shard| shard.stop());
        if has_stopped {
            shards.remove(id);
        }
        has_stopped
    }

    /// Tells a scope that its inbox has entries. Returns false if it is another host's.
    pub fn nudge(self: &Arc<Self>, scope: &ScopeId) -> bool {
        self.tell(scope, Mail::Inbox)
    }

    fn tell(self: &Arc<Self>, scope: &ScopeId, news: Mail) -> bool {
        let Some(shard) = self.shard_of(scope) else { return false };
        if !self.memory.is_crowded() {
            shard.send(self, scope, news);
        } else if !shard.send_if_open(scope, news) {
            self.discovery.search_at(Instant::now());
        }
        true
    }

    /// Ends whatever a stage is waiting out. Returns whether it was held.
    pub fn hurry(&self, pipeline: &Pipeline, stage: usize) -> bool {
        let was_held = pipeline.slot(stage).is_some_and(|slot| {
            slot.tally.hurried_at_ms.store(self.shared.clock.now_ms(), Ordering::Relaxed);
            slot.tally.forgive()
        });
        self.rouse(pipeline, || Mail::Hurry(stage));
        was_held
    }

    fn rouse(&self, pipeline: &Pipeline, mail: impl Fn() -> Mail + Copy) {
        let shards = self.shards.read();
        let own = shards.iter().filter(|(id, _)| id.pipeline == pipeline.registry.name);
        own.for_each(|(_, shard)| shard.broadcast(mail));
        // Scopes that gave way to others may be waiting for this.
        if self.discovery.is_due_later() {
            self.discovery.search_at(Instant::now());
        }
    }

    pub async fn reload_pauses(&self) -> stagehost_store::Result<()> {
        for lifted in self.shared.pauses.reload(&self.shared.store).await? {
            if let Ok((pipeline, stage)) =
                self.wiring.stage(&format!("{}/{}", lifted.pipeline, lifted.stage))
            {
                // Whoever may pause one scope must not lift a hold, which is on them all.
                if lifted.scope.is_empty() {
                    self.hurry(pipeline, stage);
                } else {
                    self.rouse(pipeline, || Mail::Unpause);
                }
            }
        }
        Ok(())
    }

    fn announce(self: &Arc<Self>, batch: &Batch, ticket: Ticket) {
        self.outbox.offer(batch);
        let Shared { membership, store, .. } = &*self.shared;
        for (to, entries) in batch.recipients() {
            // With other hosts about, the inbox may hold earlier entries that nobody has announced yet.
            let handed =
                (!store.is_shared).then(|| Handed::new(&entries, ticket, &self.handing_room));
            if !self.tell(to, handed.flatten().map_or(Mail::Inbox, Mail::Handed))
                && let Some(owner) = membership.view().owners.get(&shard_of(to))
            {
                membership.notify(owner, |notice| notice.scopes.extend([to.clone()]));
            }
        }
    }
}
