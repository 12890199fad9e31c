//! The task that owns one scope, and so the reason that its deliveries behave as if they ran one at
//! a time: they do.
//!
//! The task takes a [`job`] (a delivery or a call), runs it against a transaction, and
//! [`settle`]s the outcome in memory at once, while the committer catches up. The only overlap is a
//! job that waits on the outside world. It is set aside, and runs again if what it read changes.

mod deliver;
mod inbox;
mod job;
mod partitions;
mod publish;
mod reject;
mod repair;
mod settle;
mod spans;
mod walk;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use prost_reflect::{DynamicMessage, MethodDescriptor};
use stagehost_runtime::Answer;
use stagehost_store::{Change, MessageId, ScopeId, Selection};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::{Instant, sleep};

pub(crate) use self::inbox::Handed;
use self::inbox::Inbox;
use self::job::{Input, Job, Waiting};
use self::partitions::{PartitionKey, Partitions};
pub(crate) use self::publish::send_all;
pub use self::repair::{Repair, Repaired};
use crate::cache::Cache;
use crate::committer::{Author, Ticket};
use crate::discovery::LONGEST_WAIT;
use crate::engine::Shared;
use crate::message::Publish;
use crate::shard::Shard;
use crate::state::State;
use crate::tenure::{Halt, Tenure};
use crate::{Error, Pipeline};

/// A scope with nothing to do gives back its memory after this long.
const IDLE: Duration = Duration::from_secs(60);

/// How long a scope keeps a thread while other tasks, the committer among them, may be waiting.
const YIELD_EVERY: Duration = Duration::from_micros(250);

/// One scope's share of the jobs that may wait on the outside world at once.
const MOST_WAITING: usize = 64;

/// How long a busy scope stays open while others wait for its place.
const STAY: Duration = Duration::from_secs(10);

pub(crate) enum Mail {
    Call(usize, Box<Request>),
    Publish(Vec<Publish>, Responder<u32>),
    Repair(Box<(Selection, Repair)>, Responder<Repaired>),
    /// The first and the last of some keys that were last written before this time.
    Expire([String; 2], i64, Responder<()>),
    /// From a bridge, which bounds them itself.
    Receive(Vec<Publish>, oneshot::Sender<Ticket>),
    /// The outside world has answered a waiting job.
    Answer(u64, Answer),
    /// There is room now for a job to wait.
    Admitted(Box<Job>),
    /// The inbox has new entries.
    Inbox,
    /// The same, with copies of them.
    Handed(Handed),
    /// What a held delivery waits for has happened.
    Wake(PartitionKey),
    /// The stage was resumed or has a new version, so whatever it waits out is over.
    Hurry(usize),
    /// A pause was lifted.
    Unpause,
    /// Retention removed the messages with these ids and offsets.
    Expired(Vec<(MessageId, i64)>),
}

pub(crate) struct Request {
    pub method: MethodDescriptor,
    pub request: Arc<DynamicMessage>,
    /// The caller's `traceparent`.
    pub trace: Option<String>,
    pub responder: Responder<DynamicMessage>,
}

/// Takes a result, and the ticket that must be durable before it is passed on.
pub(crate) struct Responder<T> {
    pub caller: oneshot::Sender<(Result<T, Error>, Ticket, OwnedSemaphorePermit)>,
    /// Its place among the calls that wait for the scope.
    pub place: OwnedSemaphorePermit,
}

impl<T> Responder<T> {
    /// The caller may have gone; what it asked for has happened all the same.
    fn send(self, result: Result<T, Error>, ticket: Ticket) {
        self.caller.send((result, ticket, self.place)).ok();
    }
}

pub(crate) struct Scope {
    id: ScopeId,
    pipeline: Arc<Pipeline>,
    shard: Arc<Shard>,
    tenure: Arc<Tenure>,
    shared: Arc<Shared>,
    address: mpsc::UnboundedSender<Mail>,
    mailbox: mpsc::UnboundedReceiver<Mail>,
    state: Arc<State>,
    /// The offsets of the retained messages that have ids.
    ids: Cache<i64>,
    partitions: Partitions,
    inbox: Inbox,
    /// Dead letters in a row, for each stage that has any.
    rejections: HashMap<usize, u32>,
    /// Work other than new deliveries. It takes turns with them, and gets as much time.
    errands: VecDeque<Errand>,
    waiting: HashMap<u64, Waiting>,
    waiting_room: Arc<Semaphore>,
    next_waiting: u64,
    /// Jobs that wait for room to wait.
    queueing: usize,
    /// Jobs that would overwrite what a much-repeated waiting job has read.
    deferred: Vec<Job>,
    /// Covers every change that this scope has made.
    ticket: Ticket,
    /// What it last told the host that it holds.
    reported_bytes: usize,
}

enum Errand {
    Run(Job),
    Publish(Vec<Publish>, Responder<u32>),
    Repair(Box<(Selection, Repair)>, Responder<Repaired>),
    Expire([String; 2], i64, Responder<()>),
    Receive(Vec<Publish>, oneshot::Sender<Ticket>),
    Resume(u64, Answer),
    Hurry(usize),
}

impl Scope {
    pub fn new(
        id: ScopeId,
        shard: &Arc<Shard>,
        tenure: &Arc<Tenure>,
        address: mpsc::UnboundedSender<Mail>,
        mailbox: mpsc::UnboundedReceiver<Mail>,
    ) -> Self {
        tenure.memory.enter();
        Self {
            state: State::new(id.clone(), Some(tenure.shared.store.clone())),
            id,
            pipeline: shard.pipeline.clone(),
            shard: shard.clone(),
            tenure: tenure.clone(),
            shared: tenure.shared.clone(),
            address,
            mailbox,
            ids: Cache::default(),
            partitions: Partitions::default(),
            inbox: Inbox::default(),
            rejections: HashMap::new(),
            errands: VecDeque::new(),
            waiting: HashMap::new(),
            waiting_room: Arc::new(Semaphore::new(MOST_WAITING)),
            next_waiting: 0,
            queueing: 0,
            deferred: Vec::new(),
            ticket: Ticket::default(),
            reported_bytes: 0,
        }
    }

    pub async fn run(mut self) -> Result<(), Halt> {
        self.trim().await?;
        self.walk(0).await?;
        self.restore_rejections().await?;
        self.restore_ticks().await?;
        let (opened_at, mut yielded_at) = (Instant::now(), Instant::now());
        let mut last_delivery = Duration::ZERO;
        loop {
            while let Ok(mail) = self.mailbox.try_recv() {
                self.sort(mail);
            }
            let is_draining = self.shard.draining.is_cancelled();
            let (errands_end, ran_errand) =
                (Instant::now() + last_delivery, self.run_errand().await?);
            while Instant::now() < errands_end && self.run_errand().await? {}
            let started = Instant::now();
            let delivered = !is_draining && self.deliver_next().await?;
            last_delivery = started.elapsed();
            let should_close = if ran_errand || delivered {
                self.trim().await?;
                if yielded_at.elapsed() > YIELD_EVERY {
                    tokio::task::yield_now().await;
                    yielded_at = Instant::now();
                }
                started - opened_at > STAY && self.should_give_way()
            } else {
                !self.wait_for_work(is_draining).await
            };
            if should_close && self.close_scope().await? {
                return Ok(());
            }
        }
    }

    fn sort(&mut self, mail: Mail) {
        match mail {
            Mail::Call(stage, request) => {
                let choice = self.pipeline.slots()[stage].choose(&self.id.scope, "");
                self.errands.push_back(Errand::Run(Job::new(Input::Call(*request), choice)));
            }
            Mail::Publish(publish, responder) => {
                self.errands.push_back(Errand::Publish(publish, responder))
            }
            Mail::Receive(publishes, caller) => {
                self.errands.push_back(Errand::Receive(publishes, caller))
            }
            Mail::Repair(order, responder) => {
                self.errands.push_back(Errand::Repair(order, responder))
            }
            Mail::Expire(range, cutoff_ms, responder) => {
                self.errands.push_back(Errand::Expire(range, cutoff_ms, responder))
            }
            Mail::Answer(id, answer) => self.errands.push_back(Errand::Resume(id, answer)),
            Mail::Admitted(job) => {
                self.queueing -= 1;
                self.errands.push_back(Errand::Run(*job));
            }
            Mail::Inbox => self.inbox.nudge(),
            Mail::Handed(handed) => self.inbox.take(handed),
            Mail::Wake(key) => self.partitions.wake(&key),
            Mail::Hurry(stage) => self.errands.push_back(Errand::Hurry(stage)),
            Mail::Unpause => self.partitions.hurry(|_| false),
            Mail::Expired(ids) => ids.iter().for_each(|(id, offset)| self.forget_id(id, *offset)),
        }
    }

    async fn run_errand(&mut self) -> Result<bool, Halt> {
        match self.errands.pop_front() {
            None => return Ok(false),
            Some(Errand::Run(job)) => self.start(job).await?,
            Some(Errand::Resume(id, answer)) => self.resume(id, answer).await?,
            Some(Errand::Hurry(stage)) => {
                let stages = &self.pipeline.registry.stages;
                self.partitions.hurry(|own| own == stage || stages[own].inserted.contains(&stage));
                let mut changes = Vec::new();
                self.clear_rejections(stage, &mut changes);
                self.submit(changes, None).await?;
            }
            Some(Errand::Publish(publishes, responder)) => {
                let repeats = self.publish_all(publishes).await?;
                responder.send(Ok(repeats), self.ticket);
            }
            Some(Errand::Receive(publishes, caller)) => {
                self.empty_inbox().await?;
                self.publish_all(publishes).await?;
                caller.send(self.ticket).ok();
            }
            Some(Errand::Repair(order, responder)) => {
                let repaired = Box::pin(self.repair(order.0, order.1)).await?;
                // It may have deleted entries of which there are copies.
                self.inbox.nudge();
                responder.send(repaired, self.ticket);
            }
            Some(Errand::Expire(range, cutoff_ms, responder)) => {
                Box::pin(self.expire(range, cutoff_ms)).await?;
                responder.send(Ok(()), self.ticket);
            }
        }
        Ok(true)
    }

    /// Returns false once the scope should close.
    async fn wait_for_work(&mut self, is_draining: bool) -> bool {
        let wait = self.until_due().filter(|_| !is_draining);
        let is_due = wait.is_some_and(|wait| wait.is_zero());
        if (is_draining && self.waiting.is_empty()) || (!is_due && self.should_give_way()) {
            return false;
        }
        let tenure = self.tenure.clone();
        tokio::select! {
            biased;
            Some(mail) = self.mailbox.recv() => self.sort(mail),
            () = self.shard.draining.cancelled(), if !is_draining => {}
            () = tokio::task::yield_now(), if is_due => {}
            () = tenure.memory.crowded.notified() => return !self.is_at_rest(),
            () = sleep(wait.unwrap_or(IDLE).min(IDLE)), if !is_due => {
                return wait.is_some() || !self.partitions.is_empty() || !self.is_at_rest();
            }
        }
        true
    }

    /// How long until a message, or a step of the walk, is due.
    fn until_due(&self) -> Option<Duration> {
        let due_ms = self.partitions.next_due().into_iter().chain(self.inbox.next_due()).min()?;
        let left = due_ms.saturating_sub(self.shared.clock.now_ms());
        Some(Duration::from_millis(left.try_into().unwrap_or(0)))
    }

    /// No job is under way.
    fn is_at_rest(&self) -> bool {
        self.waiting.is_empty() && self.errands.is_empty() && self.queueing == 0
    }

    fn should_give_way(&self) -> bool {
        self.tenure.memory.is_crowded() && self.is_at_rest()
    }

    /// Returns false if mail has come meanwhile.
    async fn close_scope(&mut self) -> Result<bool, Halt> {
        self.tenure.committer.wait_for(self.ticket).await?;
        let is_closed = self.shard.close(&self.id, &self.mailbox);
        let wait = self.until_due().or((!self.partitions.is_empty()).then_some(LONGEST_WAIT));
        if let Some(wait) = wait.filter(|_| is_closed && !self.shard.draining.is_cancelled()) {
            let wait = if self.partitions.has_ready() { Duration::ZERO } else { wait };
            self.tenure
                .discovery
                .search_at(Instant::now() + wait.clamp(Duration::from_secs(1), LONGEST_WAIT));
        }
        Ok(is_closed)
    }

    async fn submit(&mut self, changes: Vec<Change>, author: Option<Author>) -> Result<(), Halt> {
        if !changes.is_empty() {
            self.ticket = self.tenure.committer.submit(&self.id, changes, author).await?;
        }
        Ok(())
    }

    /// Keeps within its share of memory: half for caches, and half for partitions.
    async fn trim(&mut self) -> Result<(), Halt> {
        let mut cached = self.state.cache.lock().bytes() + self.ids.bytes();
        let share = self.report(cached) / 2;
        self.partitions.set_room(share);
        if cached > share {
            // Until then the caches are the only place that has the latest writes.
            self.tenure.committer.wait_for(self.ticket).await?;
            (*self.state.cache.lock(), self.ids, cached) = Default::default();
            self.report(cached);
        }
        Ok(())
    }

    fn report(&mut self, cached: usize) -> usize {
        let held = cached + self.partitions.footprint();
        self.tenure.memory.report(std::mem::replace(&mut self.reported_bytes, held), held)
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.tenure.memory.leave(self.reported_bytes);
    }
}
