//! Starts deliveries and calls, and sets aside those that wait on the outside world.

use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use futures::FutureExt;
use futures::future::BoxFuture;
use prost_reflect::DynamicMessage;
use stagehost_runtime::{Answer, Call, OutsideCall, Wake};
use stagehost_store::Delivery;
use tokio::sync::OwnedSemaphorePermit;

use super::partitions::{PartitionKey, Partitions};
use super::{Errand, Mail, Request, Scope};
use crate::outcome::{Outcome, Rules};
use crate::swap::Choice;
use crate::tenure::Halt;
use crate::transaction::{Answered, Transaction, Writes};

/// After running this often for nothing, a job makes conflicting writers wait for it.
const PATIENT_ROUNDS: u32 = 3;

/// Past this many jobs that wait for room to wait, or if memory is short, a delivery comes again later.
const MOST_QUEUEING: usize = 256;
const WHEN_TURNED_AWAY_MS: i64 = 1000;

pub(crate) struct Job {
    pub(super) input: Input,
    /// Chosen once, so that a job finishes on the version that it began with.
    pub(super) choice: Choice,
    pub(super) started: Instant,
    answers: Vec<Answered>,
    rounds: u32,
    /// Its places among the waiting jobs of the scope and of the host.
    places: Option<[OwnedSemaphorePermit; 2]>,
}

pub(super) enum Input {
    Delivery(Box<Delivered>),
    Call(Request),
}

pub(super) struct Delivered {
    pub turn: Turn,
    /// As the stage sees it.
    pub seen: stagehost_runtime::Delivery,
    pub payload: Arc<DynamicMessage>,
}

/// The head of a partition, and the stage that it is for: the partition's own, or one inserted before it.
pub(super) struct Turn {
    pub key: PartitionKey,
    pub stage: usize,
    pub delivery: Delivery,
    /// That of its partition.
    pub life: Option<u64>,
}

/// One round of a job.
struct Running {
    job: Job,
    transaction: Arc<Transaction>,
    guest: BoxFuture<'static, Outcome>,
}

pub(super) struct Waiting {
    running: Running,
    signature: String,
    is_stale: bool,
}

impl Job {
    pub(super) fn new(input: Input, choice: Choice) -> Self {
        Self {
            input,
            choice,
            started: Instant::now(),
            answers: Vec::new(),
            rounds: 0,
            places: None,
        }
    }

    /// An operator has changed its partition since it began. If its message is still there, that runs again.
    fn is_void(&self, partitions: &Partitions) -> bool {
        matches!(&self.input, Input::Delivery(own) if partitions.life(&own.turn.key) != own.turn.life)
    }
}

impl Running {
    /// Ends the round, keeping only the answers.
    fn abandon(self) -> Job {
        Job { answers: std::mem::take(&mut self.transaction.record.lock().answers), ..self.job }
    }
}

impl Scope {
    pub(super) async fn start(&mut self, mut job: Job) -> Result<(), Halt> {
        if job.is_void(&self.partitions) {
            return Ok(());
        }
        let now_ms = self.shared.clock.now_ms();
        let (component, registry) = (job.choice.component.clone(), self.pipeline.registry.clone());
        let answers = std::mem::take(&mut job.answers);
        let (transaction, guest): (_, BoxFuture<_>) = match &mut job.input {
            Input::Delivery(delivered) => {
                delivered.seen.now_ms = now_ms;
                let Delivered { turn: Turn { key, .. }, seen, payload } = &**delivered;
                let (address, sleeper) = (self.address.clone(), key.clone());
                let wake: Wake = Arc::new(move || drop(address.send(Mail::Wake(sleeper.clone()))));
                let transaction =
                    Transaction::new(&self.state, component.wiring(), Some(wake), answers);
                let (own, seen, topic, payload) =
                    (transaction.clone(), seen.clone(), key.topic, payload.clone());
                let guest = async move {
                    let decided = component.handle(own, seen, topic, &payload).await;
                    Rules { registry: &registry, stage: component.wiring(), now_ms }
                        .of_delivery(decided)
                };
                (transaction, Box::pin(guest))
            }
            Input::Call(Request { method, request, .. }) => {
                let host = self.tenure.wiring.runtime.host_name().to_owned();
                let call = Call { scope: Some(self.id.scope.to_string()), now_ms, host };
                let transaction = Transaction::new(&self.state, component.wiring(), None, answers);
                let (own, method, request) = (transaction.clone(), method.clone(), request.clone());
                let guest = async move {
                    let replied = component.call(Some(own), call, method.name(), &request).await;
                    Rules { registry: &registry, stage: component.wiring(), now_ms }
                        .of_call(replied)
                };
                (transaction, Box::pin(guest))
            }
        };
        self.drive(Running { job, transaction, guest }).await
    }

    pub(super) async fn resume(&mut self, id: u64, answer: Answer) -> Result<(), Halt> {
        let Some(Waiting { running, signature, is_stale }) = self.waiting.remove(&id) else {
            return Ok(());
        };
        if running.job.rounds >= PATIENT_ROUNDS {
            self.errands.extend(self.deferred.drain(..).map(Errand::Run));
        }
        running.transaction.give(signature, answer);
        if !is_stale {
            return self.drive(running).await;
        }
        let job = running.abandon();
        self.start(Job { rounds: job.rounds + 1, ..job }).await
    }

    /// Runs the guest until it answers, or until it can be left waiting.
    async fn drive(&mut self, mut running: Running) -> Result<(), Halt> {
        let step = std::future::poll_fn(|context| match running.guest.poll_unpin(context) {
            Poll::Ready(outcome) => Poll::Ready(Ok(outcome)),
            Poll::Pending => running.transaction.take_call(context).map(Err),
        });
        match step.await {
            Ok(outcome) => self.finish(running, outcome).await,
            Err(call) => {
                self.set_waiting(running, call);
                Ok(())
            }
        }
    }

    fn set_waiting(&mut self, mut running: Running, OutsideCall { signature, work }: OutsideCall) {
        let (address, rooms) =
            (self.address.clone(), [self.waiting_room.clone(), self.tenure.waiting_room.clone()]);
        let try_places = || {
            Some([
                rooms[0].clone().try_acquire_owned().ok()?,
                rooms[1].clone().try_acquire_owned().ok()?,
            ])
        };
        running.job.places = running.job.places.take().or_else(try_places);
        if running.job.places.is_none() {
            // It gives its instance back, and starts again once there is room.
            let (job, [scope, host]) = (running.abandon(), rooms);
            let is_short = self.partitions.is_full() || self.tenure.memory.is_crowded();
            if let Input::Delivery(delivered) = &job.input
                && (is_short || self.queueing >= MOST_QUEUEING)
            {
                let due_ms = delivered.seen.now_ms + WHEN_TURNED_AWAY_MS;
                return self.partitions.put_off(
                    &delivered.turn.key,
                    due_ms,
                    delivered.seen.is_repeat,
                );
            }
            self.queueing += 1;
            return self.shard.spawn(&self.tenure, async move {
                let places = scope.acquire_owned().await.ok().zip(host.acquire_owned().await.ok());
                address
                    .send(Mail::Admitted(Box::new(Job { places: places.map(Into::into), ..job })))
                    .ok();
                Ok(())
            });
        }
        self.next_waiting += 1;
        let (id, tenure, ticket) = (self.next_waiting, self.tenure.clone(), self.ticket);
        self.waiting.insert(id, Waiting { running, signature, is_stale: false });
        self.shard.spawn(&self.tenure, async move {
            tenure.clear(ticket).await?;
            address.send(Mail::Answer(id, work.await)).ok();
            Ok(())
        });
    }

    async fn finish(&mut self, mut running: Running, outcome: Outcome) -> Result<(), Halt> {
        let writes = {
            let mut record = running.transaction.record.lock();
            record.store_error.take().map_or_else(|| Ok(std::mem::take(&mut record.writes)), Err)?
        };
        let is_done = matches!(outcome, Outcome::Done(_));
        let is_harmed = |other: &Running| {
            other.job.rounds >= PATIENT_ROUNDS && other.transaction.has_read_any(&writes)
        };
        if is_done && self.waiting.values().any(|waiting| is_harmed(&waiting.running)) {
            self.deferred.push(running.abandon());
            return Ok(());
        }
        if running.job.choice.is_retried_after(&outcome) {
            self.errands.push_front(Errand::Run(running.abandon()));
            return Ok(());
        }
        let Running { job, transaction, .. } = running;
        self.settle(job, &transaction, outcome, writes).await
    }

    pub(super) fn drop_void_jobs(&mut self) {
        self.waiting.retain(|_, waiting| !waiting.running.job.is_void(&self.partitions));
        // They may have been waiting for one of those.
        self.errands.extend(self.deferred.drain(..).map(Errand::Run));
    }

    /// Marks the waiting jobs whose reads these writes outdate.
    pub(super) fn outdate_readers(&mut self, writes: &Writes) {
        for waiting in self.waiting.values_mut() {
            waiting.is_stale |= waiting.running.transaction.has_read_any(writes);
        }
    }
}
