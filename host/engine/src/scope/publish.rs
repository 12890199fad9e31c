//! Routes a message: straight into this scope's partitions and the outbox, or into an inbox.

use std::sync::Arc;

use prost_reflect::DynamicMessage;
use stagehost_contract::{
    FAILED_IN_BRIDGE, FAILED_IN_ROUTING, Registry, Topic, TopicId, Unmatched,
};
use stagehost_store::{Change, Delivery, InboxEntry, Message, MessageId, Page, ScopeId, Wait};

use super::Scope;
use super::partitions::{PartitionKey, Pending};
use crate::bridge::reminder;
use crate::cache::Miss;
use crate::clock::Clock;
use crate::message::{self, FailureRecord, Publish};
use crate::state::READ_AHEAD;
use crate::tenure::Halt;

/// Sorts below everything that the parts of an id may hold, so the joined keys keep the index's order.
const SEPARATOR: &str = "\u{1f}";

const SINGLE_READS: usize = 8;

impl Scope {
    /// They commit together. Returns how many were dropped as repeats.
    pub(super) async fn publish_all(&mut self, publishes: Vec<Publish>) -> Result<u32, Halt> {
        self.look_up_ids(publishes.iter().map(|own| &own.message).collect()).await?;
        let (mut changes, mut repeats) = (Vec::new(), 0);
        for publish in publishes {
            repeats += u32::from(self.publish(publish, &mut changes).await?);
        }
        self.submit(changes, None).await.and(Ok(repeats))
    }

    /// Returns whether it was dropped as a repeat.
    pub(super) async fn publish(
        &mut self,
        publish: Publish,
        changes: &mut Vec<Change>,
    ) -> Result<bool, Halt> {
        let (registry, clock) = (&self.pipeline.registry, &self.shared.clock);
        let scope = publish.scope.as_deref().map_or(self.id.scope.clone(), Arc::from);
        let is_direct = scope == self.id.scope && publish.delay.is_zero();
        if send_all(registry, &scope, &publish, is_direct, clock, changes) {
            return self
                .admit(publish.topic, publish.message, Some(publish.payload), changes)
                .await;
        }
        Ok(false)
    }

    /// Gives a message to this scope's subscribers and bridges, unless it is a repeat. Returns whether it is one.
    pub(super) async fn admit(
        &mut self,
        topic: TopicId,
        message: Message,
        payload: Option<Arc<DynamicMessage>>,
        changes: &mut Vec<Change>,
    ) -> Result<bool, Halt> {
        let key = key_of(&message);
        if let Some(key) = &key
            && self.is_retained(key, &message).await?
        {
            return Ok(true);
        }
        let registry = self.pipeline.registry.clone();
        let own = registry.topic(topic);
        match own.unmatched {
            None => self.remind(own, &message, changes),
            Some(Unmatched::Discard) => return Ok(false),
            Some(_) => {
                self.bury(
                    own,
                    message,
                    FAILED_IN_ROUTING,
                    "no binding matches its key".to_owned(),
                    changes,
                );
                return Ok(false);
            }
        }
        // One that only goes outside is stored as its reminder, unless its id has to be kept.
        if own.bridges.is_empty() || !own.subscribers.is_empty() || key.is_some() {
            self.append_anew(topic, message, payload, &own.subscribers, changes);
        }
        Ok(false)
    }

    /// As [`Self::append`], and from then on its id blocks repeats.
    pub(super) fn append_anew(
        &mut self,
        topic: TopicId,
        message: Message,
        payload: Option<Arc<DynamicMessage>>,
        stages: &[usize],
        changes: &mut Vec<Change>,
    ) {
        let key = key_of(&message);
        let offset = self.append(topic, message, payload, stages, changes);
        key.into_iter().for_each(|key| self.ids.set(key, Some(offset)));
    }

    fn remind(&mut self, topic: &Topic, message: &Message, changes: &mut Vec<Change>) {
        for class in &topic.bridges {
            match reminder(&self.tenure, class, &self.id, topic, message) {
                Ok(reminder) => changes.push(Change::Remind(Arc::new(reminder))),
                Err(reason) => {
                    let by = format!("{FAILED_IN_BRIDGE}{class}");
                    self.bury(topic, message.clone(), &by, reason, changes)
                }
            }
        }
    }

    /// Keeps a message for the operator, as a dead letter that no stage gets.
    fn bury(
        &mut self,
        topic: &Topic,
        message: Message,
        by: &str,
        reason: String,
        changes: &mut Vec<Change>,
    ) {
        let Some(letters) = topic.dead_letters else { return };
        let failure = FailureRecord::write(
            by,
            &topic.key,
            1,
            self.shared.clock.now_ms(),
            message::retry(reason),
        );
        let name = self.pipeline.registry.topic(letters).name.clone();
        self.append(
            letters,
            Message { topic: name, failure: Some(failure), ..message },
            None,
            &[],
            changes,
        );
    }

    /// Puts a message at the end of its partition for each of `stages`. Returns its offset.
    pub(super) fn append(
        &mut self,
        topic: TopicId,
        message: Message,
        payload: Option<Arc<DynamicMessage>>,
        stages: &[usize],
        changes: &mut Vec<Change>,
    ) -> i64 {
        let message = Arc::new(Message { offset: self.shared.clock.offset(), ..message });
        changes.push(Change::Publish(message.clone()));
        let registry = &self.pipeline.registry;
        for &stage in stages {
            let name = registry.stages[stage].name.clone();
            let delivery = Delivery {
                stage: name,
                message: message.clone(),
                wait: Wait::default(),
                cleared_by: String::new(),
            };
            changes.push(Change::Deliver(delivery.clone()));
            let key = PartitionKey { stage, topic, partition: message.partition.clone() };
            self.partitions.push(key.clone(), Pending { delivery, payload: payload.clone() });
            if registry.topic(topic).wakeups {
                self.partitions.wake(&key);
            }
        }
        message.offset
    }

    pub(super) fn forget_id(&mut self, id: &MessageId, offset: i64) {
        let key = id_key(&id.topic, &id.partition, &id.id);
        // The id may have been used again since.
        if self.ids.get(&key).is_ok_and(|known| known == Some(offset)) {
            self.ids.set(key, None);
        }
    }

    /// Looks up the ids of many messages together. Random ones would take a read each.
    pub(super) async fn look_up_ids(&mut self, messages: Vec<&Message>) -> Result<(), Halt> {
        let (mut reads, mut keys, mut ids) = (0, Vec::new(), Vec::new());
        for message in messages {
            let Some(key) = key_of(message).filter(|key| self.ids.get(key).is_err()) else {
                continue;
            };
            // In a scope with few ids, or with ids that count up, these soon answer for the rest.
            if reads < SINGLE_READS {
                reads += 1;
                self.is_retained(&key, message).await?;
            } else {
                keys.push(key);
                ids.push(message_id(message));
            }
        }
        if !ids.is_empty() {
            let offsets = self.shared.store.offsets_of(&self.id, &ids).await?;
            keys.into_iter().zip(offsets).for_each(|(key, offset)| self.ids.set(key, offset));
        }
        Ok(())
    }

    async fn is_retained(&mut self, key: &str, message: &Message) -> Result<bool, Halt> {
        if let Err(Miss(start)) = self.ids.get(key) {
            let Page { rows, is_last } =
                self.shared.store.ids(&self.id, &message_id(message), READ_AHEAD).await?;
            let rows =
                rows.iter().map(|(id, offset)| (id_key(&id.topic, &id.partition, &id.id), *offset));
            self.ids.load(start, rows.collect(), is_last);
        }
        Ok(matches!(self.ids.get(key), Ok(Some(_))))
    }
}

/// Adds the inbox entries that a publish makes. Returns whether it is also to be admitted directly.
pub(crate) fn send_all(
    registry: &Registry,
    scope: &Arc<str>,
    Publish { topic, delay, message, .. }: &Publish,
    is_direct: bool,
    clock: &Clock,
    changes: &mut Vec<Change>,
) -> bool {
    let topic = registry.topic(*topic);
    // A topic that only other pipelines read is stored with them alone.
    let is_kept =
        !topic.subscribers.is_empty() || !topic.bridges.is_empty() || topic.importers.is_empty();
    let own = (is_kept && !is_direct).then(|| (registry.name.clone(), topic.name.clone()));
    for (pipeline, name) in topic.importers.iter().cloned().chain(own) {
        let message = Message { offset: clock.offset(), topic: name, ..message.clone() };
        let to = ScopeId { pipeline, scope: scope.clone() };
        changes.push(Change::Send(to, InboxEntry { message, due_at_ms: clock.after(*delay) }));
    }
    is_kept && is_direct
}

fn message_id(Message { topic, partition, id, .. }: &Message) -> MessageId {
    MessageId {
        topic: topic.to_string(),
        partition: partition.to_string(),
        id: id.clone().unwrap_or_default(),
    }
}

fn key_of(message: &Message) -> Option<String> {
    message.id.as_ref().map(|id| id_key(&message.topic, &message.partition, id))
}

fn id_key(topic: &str, partition: &str, id: &str) -> String {
    [topic, partition, id].join(SEPARATOR)
}
