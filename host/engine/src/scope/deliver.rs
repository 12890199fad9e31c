//! Picks the next message, and the stage and version that get it.

use std::sync::Arc;

use stagehost_contract::json;

use super::Scope;
use super::job::{Delivered, Input, Job, Turn};
use super::partitions::{Head, PartitionKey, Pending};
use crate::message::{self, FailureRecord};
use crate::tenure::Halt;

impl Scope {
    /// Gives the next partition its turn. Returns false if none has anything to do.
    pub(super) async fn deliver_next(&mut self) -> Result<bool, Halt> {
        let now_ms = self.shared.clock.now_ms();
        self.receive_due(now_ms).await?;
        self.walk(now_ms).await?;
        let Some(key) = self.partitions.next(now_ms) else { return Ok(false) };
        let Some(Pending { delivery, payload }) = self.head(&key, now_ms).await? else {
            return Ok(true);
        };

        let registry = self.pipeline.registry.clone();
        let is_owed = |&inserted: &usize| {
            let inserted = &registry.stages[inserted];
            inserted.consumes.contains(&key.topic)
                && !delivery.cleared_by.split(' ').any(|name| *name == *inserted.name)
        };
        let stage =
            registry.stages[key.stage].inserted.iter().copied().find(is_owed).unwrap_or(key.stage);
        if self.shared.pauses.cover(&self.id, &registry.stages[stage].name, &key.partition) {
            self.partitions.pause(&key);
            return Ok(true);
        }

        let (life, message) = (self.partitions.life(&key), &delivery.message);
        let turn = Turn { key, stage, delivery: delivery.clone(), life };
        let refused = self.shared.culprits.lock().remove(&(delivery.stage.clone(), message.offset));
        if let Some(reason) = refused {
            return self.reject(turn, message::retry(reason), None).await.and(Ok(true));
        }
        let topic = registry.topic(turn.key.topic);
        let decode =
            || json::decode_payload(&topic.message, message.payload.as_bytes()).map(Arc::new);
        let payload =
            payload.map_or_else(decode, Ok).map_err(|error| format!("the payload is {error}"));
        let failure = message.failure.as_deref().map(FailureRecord::read).transpose();
        let (payload, failure) = match payload.and_then(|payload| Ok((payload, failure?))) {
            Ok(decoded) => decoded,
            Err(reason) => return self.set_aside(turn, reason).await.and(Ok(true)),
        };
        let seen = stagehost_runtime::Delivery {
            scope: self.id.scope.to_string(),
            topic: registry.topic(topic.source).key.clone(),
            partition: message.partition.to_string(),
            id: message.id.clone(),
            offset: message.offset,
            attempt: delivery.wait.failures.saturating_add(1),
            is_repeat: self.partitions.take_restored(&turn.key) || delivery.wait.failures > 0,
            published_at_ms: message.published_at_ms,
            now_ms,
            metadata: message::metadata(message),
            failure,
        };
        let choice = self.pipeline.slots()[stage].choose(&self.id.scope, &message.partition);
        self.start(Job::new(Input::Delivery(Box::new(Delivered { turn, seen, payload })), choice))
            .await
            .and(Ok(true))
    }

    async fn head(&mut self, key: &PartitionKey, now_ms: i64) -> Result<Option<Pending>, Halt> {
        let registry = self.pipeline.registry.clone();
        let (stage, topic) = (&registry.stages[key.stage].name, registry.topic(key.topic));
        loop {
            if topic.wakeups {
                let collapsed = self.partitions.collapse(key);
                self.submit(collapsed, None).await?;
            }
            match self.partitions.head(key, topic.wakeups, now_ms) {
                Head::Due(pending) => return Ok(Some(pending)),
                Head::Nothing => return Ok(None),
                Head::Stored { after_offset, limit, needs_commit } => {
                    if needs_commit {
                        self.tenure.committer.wait_for(self.ticket).await?;
                    }
                    let (store, name) = (&self.shared.store, &topic.name);
                    let stored = store.deliveries(
                        &self.id,
                        stage,
                        name,
                        &key.partition,
                        after_offset,
                        limit,
                    );
                    self.partitions.fill(key, stored.await?);
                }
            }
        }
    }
}
