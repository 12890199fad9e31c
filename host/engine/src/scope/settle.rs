//! Turns a job's outcome into changes: applied to memory now, and committed together later.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use stagehost_runtime::Fault;
use stagehost_store::{Change, Delivery, Recorded, Wait};

use super::job::{Delivered, Input, Job, Turn};
use super::{Request, Scope, spans};
use crate::Error;
use crate::message::{self, Publish, clip};
use crate::outcome::{Done, Outcome};
use crate::replay::{Finished, Recording};
use crate::swap::{Choice, check_writes};
use crate::tenure::Halt;
use crate::transaction::{Transaction, Writes};

/// How often a delivery is tried again that only another version can handle.
const FOR_ANOTHER_VERSION: Duration = Duration::from_secs(1);

/// A larger recording is not kept.
const LARGEST_RECORDING: usize = 1 << 20;

impl Scope {
    pub(super) async fn settle(
        &mut self,
        job: Job,
        transaction: &Transaction,
        outcome: Outcome,
        writes: Writes,
    ) -> Result<(), Halt> {
        let pipeline = self.pipeline.clone();
        let readers = pipeline.readers.read().await;
        let (mut outcome, unreadable) = match (outcome, check_writes(&readers, &writes)) {
            (Outcome::Done(_), Err(why)) => {
                (Outcome::Failed(Fault::Outdated(why.clone())), Some(why))
            }
            (outcome, _) => (outcome, None),
        };
        if matches!(outcome, Outcome::Done(_)) {
            job.choice.tally.count(std::mem::take(&mut transaction.record.lock().counts));
        }
        job.choice.tally.meter.add(outcome.ending(), job.started.elapsed());
        let span = self.span(&job, &outcome);
        match job.input {
            Input::Delivery(delivered) => {
                let recording =
                    self.observe(&job.choice, &delivered, transaction, &outcome, &writes).await?;
                // Only now, or a shadow would differ by it.
                spans::pass_on(span.as_ref(), &mut outcome);
                self.settle_delivery(delivered.turn, outcome, writes, recording).await
            }
            Input::Call(request) => {
                spans::pass_on(span.as_ref(), &mut outcome);
                let reply = unreadable
                    .map_or_else(|| outcome.into_reply(), |why| Err(Error::Unavailable(why)));
                self.settle_call(request, reply, writes).await
            }
        }
    }

    /// Shows the delivery to the stage's shadow, and records it if asked to. Returns its recording if
    /// it failed, in case it becomes a dead letter.
    async fn observe(
        &mut self,
        choice: &Choice,
        Delivered { turn, seen, payload }: &Delivered,
        transaction: &Transaction,
        outcome: &Outcome,
        writes: &Writes,
    ) -> Result<Option<Recorded>, Halt> {
        let shadow = choice.shadow.as_ref().and_then(|shadow| shadow.reserve());
        let is_asked = choice
            .tally
            .to_record
            .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1))
            .is_ok();
        let has_failed = !matches!(outcome, Outcome::Done(_));
        if shadow.is_none() && !is_asked && !has_failed {
            return Ok(None);
        }
        let (registry, component, topic) =
            (&self.pipeline.registry, &choice.component, turn.key.topic);
        let finished = Finished {
            registry,
            component,
            topic,
            delivery: seen,
            payload,
            transaction,
            outcome,
            writes,
        };
        let recording = Recording::of(finished).await?;
        let json = (is_asked || has_failed).then(|| serde_json::json!(recording).to_string());
        let recorded = json.filter(|json| json.len() <= LARGEST_RECORDING).map(|json| Recorded {
            stage: component.wiring().name.clone(),
            is_dead_letter: false,
            offset: self.shared.clock.offset(),
            json,
        });
        if let Some(room) = shadow {
            room.send(recording);
        }
        self.submit(
            recorded.iter().filter(|_| is_asked).cloned().map(Change::Record).collect(),
            None,
        )
        .await?;
        Ok(recorded.filter(|_| has_failed))
    }

    async fn settle_call(
        &mut self,
        request: Request,
        reply: Result<(prost_reflect::DynamicMessage, Vec<Publish>), Error>,
        writes: Writes,
    ) -> Result<(), Halt> {
        let result = match reply {
            Ok((response, publishes)) => {
                let changes = self.apply(writes, publishes).await?;
                self.submit(changes, None).await.map(|()| Ok(response))?
            }
            Err(error) => Err(error),
        };
        request.responder.send(result, self.ticket);
        Ok(())
    }

    async fn settle_delivery(
        &mut self,
        turn: Turn,
        outcome: Outcome,
        writes: Writes,
        recording: Option<Recorded>,
    ) -> Result<(), Halt> {
        match outcome {
            Outcome::Done(Done { publishes, hold, .. }) => {
                let mut changes = self.apply(writes, publishes).await?;
                self.clear_rejections(turn.stage, &mut changes);
                match hold {
                    Some((delay, reason)) => self.postpone(turn, 0, delay, &reason, changes).await,
                    None if turn.stage != turn.key.stage => self.pass_on(turn, changes).await,
                    None => self.close(turn, changes).await,
                }
            }
            Outcome::Failed(fault @ Fault::Outdated(_)) => {
                self.postpone(turn, 0, FOR_ANOTHER_VERSION, &fault.to_string(), Vec::new()).await
            }
            Outcome::Rejected(rejection) => self.reject(turn, rejection, recording).await,
            failed => {
                self.reject(turn, message::retry(failed.error().unwrap_or_default()), recording)
                    .await
            }
        }
    }

    async fn apply(
        &mut self,
        writes: Writes,
        publishes: Vec<Publish>,
    ) -> Result<Vec<Change>, Halt> {
        let mut changes = Vec::new();
        self.write(writes, &mut changes);
        for publish in publishes {
            self.publish(publish, &mut changes).await?;
        }
        Ok(changes)
    }

    pub(super) fn write(&mut self, writes: Writes, changes: &mut Vec<Change>) {
        self.outdate_readers(&writes);
        for (key, value) in writes {
            self.state.cache.lock().set(key.clone(), value.clone());
            changes.push(Change::State(key, value));
        }
    }

    /// Keeps the message at the head of its partition for later.
    pub(super) async fn postpone(
        &mut self,
        turn: Turn,
        failures: u32,
        delay: Duration,
        reason: &str,
        changes: Vec<Change>,
    ) -> Result<(), Halt> {
        let reason = match turn.stage == turn.key.stage {
            true => clip(reason),
            false => {
                clip(&format!("`{}`: {reason}", self.pipeline.registry.stages[turn.stage].name))
            }
        };
        let wait =
            Wait { failures, due_at_ms: self.shared.clock.after(delay), reason: Some(reason) };
        let delivery = Delivery { wait, ..turn.delivery };
        self.partitions.postpone(&turn.key, delivery.clone(), false);
        self.end_turn(&delivery, Change::Postpone(delivery.clone()), changes).await
    }

    /// Lets the message go from an inserted stage to the next, which gets it at once.
    async fn pass_on(&mut self, turn: Turn, changes: Vec<Change>) -> Result<(), Halt> {
        let cleared_by = format!(
            "{} {}",
            turn.delivery.cleared_by, self.pipeline.registry.stages[turn.stage].name
        );
        let delivery = Delivery { wait: Wait::default(), cleared_by, ..turn.delivery };
        self.partitions.postpone(&turn.key, delivery.clone(), true);
        self.end_turn(&delivery.clone(), Change::Postpone(delivery), changes).await
    }

    /// Settles the message for the partition's stage.
    pub(super) async fn close(
        &mut self,
        Turn { key, delivery, .. }: Turn,
        changes: Vec<Change>,
    ) -> Result<(), Halt> {
        self.partitions.settle(&key);
        let settled =
            Change::Settle { stage: delivery.stage.clone(), offset: delivery.message.offset };
        self.end_turn(&delivery, settled, changes).await
    }

    /// What becomes of the message goes in one submission with the rest.
    async fn end_turn(
        &mut self,
        delivery: &Delivery,
        last: Change,
        mut changes: Vec<Change>,
    ) -> Result<(), Halt> {
        changes.push(last);
        self.submit(changes, Some((delivery.stage.clone(), delivery.message.offset))).await
    }
}
