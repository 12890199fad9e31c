//! Group commit.
//!
//! A delivery's changes join the open batch whole, and batches commit in order, so the store always
//! holds a prefix of each scope's history. Nobody waits for a commit unless something is about to
//! leave the process; that caller presents its [`Ticket`], which also hurries the batch along.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use stagehost_store::{Batch, Change, Fence, ScopeId};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::engine::Shared;

/// How long a batch that nobody waits for stays open. Longer makes for fewer and cheaper commits,
/// and for more work to repeat after a crash.
const LINGER: Duration = Duration::from_millis(10);

/// The same for a batch that only deletes reminders. Nothing waits for that, and the next batch with work
/// takes them along.
const LINGER_TO_TIDY: Duration = Duration::from_millis(200);

/// Past this many bytes, submitters wait for the batch, which keeps memory bounded.
pub(crate) const FULL: usize = 8 << 20;

/// The number of the batch that holds some changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

/// The stage and offset of the delivery that made some changes.
pub(crate) type Author = (Arc<str>, i64);

/// The committer has stopped, and the changes may never be stored.
#[derive(Debug)]
pub(crate) struct Stopped;

pub(crate) struct Failed {
    pub error: stagehost_store::Error,
    /// Known only if the delivery committed alone.
    pub author: Option<Author>,
}

impl From<stagehost_store::Error> for Failed {
    fn from(error: stagehost_store::Error) -> Self {
        Self { error, author: None }
    }
}

pub(crate) struct Committer {
    open: Mutex<Open>,
    changed: Notify,
    progress: watch::Sender<Progress>,
    /// Until then each submission commits alone, to find the one that the store refuses.
    singly_until: Option<Instant>,
    alone: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Open {
    batch: Batch,
    ticket: Ticket,
    is_urgent: bool,
    /// It does more than delete reminders.
    has_work: bool,
    author: Option<Author>,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    durable: Ticket,
    is_stopped: bool,
}

impl Committer {
    pub fn new(singly_until: Option<Instant>) -> Self {
        Self {
            open: Mutex::new(Open { ticket: Ticket(1), ..Open::default() }),
            changed: Notify::new(),
            progress: watch::Sender::default(),
            singly_until,
            alone: tokio::sync::Mutex::new(()),
        }
    }

    /// Adds changes that must commit together. There must be at least one.
    pub async fn submit(
        &self,
        scope: &ScopeId,
        changes: Vec<Change>,
        author: Option<Author>,
    ) -> Result<Ticket, Stopped> {
        let alone = match self.singly_until {
            Some(until) if Instant::now() < until => Some(self.alone.lock().await),
            _ => None,
        };
        let (ticket, is_full) = self.add(scope, changes, author);
        if is_full || alone.is_some() {
            self.wait_for(ticket).await?;
        }
        Ok(ticket)
    }

    /// The same with no waiting, for changes that only follow from earlier commits. Says if the batch is full.
    pub fn add(
        &self,
        scope: &ScopeId,
        changes: Vec<Change>,
        author: Option<Author>,
    ) -> (Ticket, bool) {
        let mut open = self.open.lock();
        let is_first = open.batch.weight() == 0;
        // Another scope, or a broker, sees a message only after its commit.
        let is_urgent =
            changes.iter().any(|change| matches!(change, Change::Send(..) | Change::Remind(_)));
        let has_work = changes.iter().any(|change| !matches!(change, Change::Forget(_)));
        if is_first || (is_urgent && !open.is_urgent) || (has_work && !open.has_work) {
            self.changed.notify_one();
        }
        open.is_urgent |= is_urgent;
        open.has_work |= has_work;
        open.author = author.filter(|_| is_first);
        changes.into_iter().for_each(|change| open.batch.push(scope, change));
        (open.ticket, open.batch.weight() > FULL)
    }

    pub fn durable(&self) -> Ticket {
        self.progress.borrow().durable
    }

    pub async fn wait_for(&self, ticket: Ticket) -> Result<(), Stopped> {
        {
            let mut open = self.open.lock();
            if open.ticket == ticket && !std::mem::replace(&mut open.is_urgent, true) {
                self.changed.notify_one();
            }
        }
        let mut progress = self.progress.subscribe();
        let reached = progress.wait_for(|now| now.durable >= ticket || now.is_stopped).await;
        reached.is_ok_and(|now| now.durable >= ticket).then_some(()).ok_or(Stopped)
    }

    /// Waits for everything submitted so far.
    pub async fn flush(&self) -> Result<(), Stopped> {
        let latest = {
            let open = self.open.lock();
            Ticket(open.ticket.0 - u64::from(open.batch.weight() == 0))
        };
        self.wait_for(latest).await
    }

    /// Commits batches until one fails.
    pub async fn run(
        &self,
        shared: &Shared,
        fence: &Fence,
        grace_ms: i64,
        committed: impl Fn(&Batch, Ticket),
    ) -> Failed {
        let Shared { store, clock, commit_seconds, .. } = shared;
        loop {
            let (mut open, started) = (self.close_batch().await, Instant::now());
            open.batch.grace_ms = grace_ms;
            if let Err(error) = store.commit(fence, &open.batch, clock.now_ms()).await {
                return Failed { error, author: open.author };
            }
            commit_seconds.observe(started.elapsed().as_secs_f64());
            // First, so that whoever waited finds its reminders queued and its recipients nudged.
            committed(&open.batch, open.ticket);
            self.progress.send_modify(|progress| progress.durable = open.ticket);
        }
    }

    /// Fails all who wait.
    pub fn stop(&self) {
        self.progress.send_modify(|progress| progress.is_stopped = true);
    }

    async fn close_batch(&self) -> Open {
        self.until(|open| open.batch.weight() > 0).await;
        let is_due = timeout(LINGER_TO_TIDY, self.until(|open| open.has_work || open.is_urgent))
            .await
            .is_err();
        tokio::select! {
            biased;
            () = self.until(|open| open.is_urgent || is_due) => {}
            () = sleep(LINGER) => {}
        }
        let mut open = self.open.lock();
        let next = Open { ticket: Ticket(open.ticket.0 + 1), ..Open::default() };
        std::mem::replace(&mut open, next)
    }

    async fn until(&self, holds: impl Fn(&Open) -> bool) {
        while !holds(&self.open.lock()) {
            self.changed.notified().await;
        }
    }
}
