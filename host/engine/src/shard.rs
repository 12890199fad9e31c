//! The open scopes of one leased shard. They stop together, so that the lease can pass to another host.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use parking_lot::Mutex;
use stagehost_store::ScopeId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::scope::{Mail, Scope};
use crate::tenure::{Halt, Tenure};
use crate::{Error, Pipeline};

/// How long a hand-over or a reload waits for deliveries that wait on the outside world. The rest run
/// again.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);

/// With no other host to take over, nobody is kept waiting.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(30);

/// The bytes of calls that may wait for one scope. Each counts as [`SMALLEST_CALL`] at least.
const MAILBOX_BYTES: u32 = 32 << 20;
const SMALLEST_CALL: u32 = 16 << 10;

pub(crate) struct Shard {
    pub pipeline: Arc<Pipeline>,
    /// It takes no more mail. Its scopes start no more deliveries, and close once those under way are done.
    pub draining: CancellationToken,
    scopes: Mutex<HashMap<Arc<str>, Mailbox>>,
    tasks: TaskTracker,
    ended: CancellationToken,
    /// Its scopes are gone, and all that they did is committed.
    has_stopped: AtomicBool,
}

struct Mailbox {
    address: mpsc::UnboundedSender<Mail>,
    room: Arc<Semaphore>,
}

impl Shard {
    pub fn open(tenure: &Arc<Tenure>, pipeline: &Arc<Pipeline>) -> Arc<Self> {
        let shard = Arc::new(Self {
            pipeline: pipeline.clone(),
            draining: tenure.draining.child_token(),
            scopes: Mutex::default(),
            tasks: TaskTracker::new(),
            ended: CancellationToken::new(),
            has_stopped: AtomicBool::new(false),
        });
        tenure.spawn(shard.clone().drain(tenure.clone()));
        shard
    }

    /// Starts to drain. Returns true once that is over.
    pub fn stop(&self) -> bool {
        self.draining.cancel();
        self.has_stopped.load(Acquire)
    }

    /// Runs a task for no longer than the shard.
    pub fn spawn(
        &self,
        tenure: &Tenure,
        task: impl Future<Output = Result<(), Halt>> + Send + 'static,
    ) {
        let task =
            self.tasks.track_future(self.ended.clone().run_until_cancelled_owned(Box::pin(task)));
        tenure.spawn(async { task.await.unwrap_or(Ok(())) });
    }

    /// Hands mail to a scope, opening the scope if need be.
    pub fn send(self: &Arc<Self>, tenure: &Arc<Tenure>, scope: &ScopeId, mail: Mail) {
        self.offer(tenure, scope, || mail);
    }

    /// The same, unless the shard takes no more. The mail is then never made.
    pub fn offer(
        self: &Arc<Self>,
        tenure: &Arc<Tenure>,
        scope: &ScopeId,
        mail: impl FnOnce() -> Mail,
    ) -> bool {
        self.with_mailbox(tenure, scope, |mailbox| mailbox.address.send(mail()).ok()).is_some()
    }

    /// The same for a call of some size, which keeps its place until it is answered. `None` if the shard
    /// takes no more.
    pub fn ask(
        self: &Arc<Self>,
        tenure: &Arc<Tenure>,
        scope: &ScopeId,
        bytes: usize,
        mail: impl FnOnce(OwnedSemaphorePermit) -> Mail,
    ) -> Option<Result<(), Error>> {
        let weight = u32::try_from(bytes).unwrap_or(u32::MAX).clamp(SMALLEST_CALL, MAILBOX_BYTES);
        self.with_mailbox(tenure, scope, |Mailbox { address, room }| {
            let place = room.clone().try_acquire_many_owned(weight).map_err(|_| {
                Error::Busy(format!("too many calls wait for the scope `{}`", scope.scope))
            })?;
            // If the scope is gone so is the tenure, and the caller sees its reply dropped.
            address.send(mail(place)).ok();
            Ok(())
        })
    }

    pub fn send_if_open(&self, scope: &ScopeId, mail: Mail) -> bool {
        self.scopes.lock().get(&scope.scope).is_some_and(|own| own.address.send(mail).is_ok())
    }

    pub fn broadcast(&self, mail: impl Fn() -> Mail) {
        self.scopes.lock().values().for_each(|mailbox| drop(mailbox.address.send(mail())));
    }

    /// Forgets a scope, unless mail has just come for it.
    pub fn close(&self, scope: &ScopeId, mailbox: &mpsc::UnboundedReceiver<Mail>) -> bool {
        let mut scopes = self.scopes.lock();
        mailbox.is_empty() && scopes.remove(&scope.scope).is_some()
    }

    fn with_mailbox<T>(
        self: &Arc<Self>,
        tenure: &Arc<Tenure>,
        id: &ScopeId,
        using: impl FnOnce(&Mailbox) -> T,
    ) -> Option<T> {
        let mut scopes = self.scopes.lock();
        if self.draining.is_cancelled() {
            return None;
        }
        Some(using(scopes.entry(id.scope.clone()).or_insert_with(|| {
            let (address, mailbox) = mpsc::unbounded_channel();
            self.spawn(
                tenure,
                Scope::new(id.clone(), self, tenure, address.clone(), mailbox).run(),
            );
            Mailbox { address, room: Arc::new(Semaphore::new(MAILBOX_BYTES as usize)) }
        })))
    }

    async fn drain(self: Arc<Self>, tenure: Arc<Tenure>) -> Result<(), Halt> {
        self.draining.cancelled().await;
        // Whoever is opening a scope just now gets to finish that.
        drop(self.scopes.lock());
        self.tasks.close();
        let limit = if tenure.shared.draining.is_cancelled()
            && tenure.shared.membership.peers().is_empty()
        {
            SHUTDOWN_LIMIT
        } else {
            DRAIN_LIMIT
        };
        if tokio::time::timeout(limit, self.tasks.wait()).await.is_err() {
            tracing::warn!("some deliveries did not finish in time, and will run again");
            self.ended.cancel();
            self.tasks.wait().await;
        }
        tenure.committer.flush().await?;
        if !tenure.shared.membership.peers().is_empty() {
            tenure.outbox.catch_up(tenure.shared.clock.now_ms()).await;
        }
        self.has_stopped.store(true, Release);
        tenure.shared.membership.look.notify_one();
        Ok(())
    }
}
