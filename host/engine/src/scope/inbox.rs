//! Messages that reach a scope by way of the store or the clock: those from other scopes and
//! pipelines, delayed ones, and periodic ones. Each takes its place in order when it is received.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use stagehost_runtime::{Envelope, Outgoing};
use stagehost_store::{Change, InboxEntry, Message, Page};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Scope;
use super::partitions::PartitionKey;
use crate::clock::millis;
use crate::committer::Ticket;
use crate::message::Publish;
use crate::state::RESERVED;
use crate::tenure::Halt;

const PAGE: usize = 256;

pub(super) struct Inbox {
    /// When the stored inbox next has something due.
    due_ms: Option<i64>,
    /// Entries that were received, but whose removal may not be committed yet.
    received: HashMap<i64, Ticket>,
    /// The last read was a full page, so the next would start with the same rows until they are gone.
    is_behind: bool,
    /// How many entries the last read had to leave, which the next must get past.
    left: usize,
    /// Oldest first.
    handed: VecDeque<Handed>,
    /// What was durable when the last read began.
    read_through: Ticket,
    /// When each periodic message is next due.
    ticks: Vec<i64>,
}

/// Copies of all that one commit added to an inbox, which spare its scope a read.
pub(crate) struct Handed {
    ticket: Ticket,
    messages: Vec<Message>,
    _room: OwnedSemaphorePermit,
}

impl Handed {
    /// For the whole host.
    pub const MOST_BYTES: usize = 4 << 20;

    /// `None` if one is delayed, or there is no room.
    pub fn new(entries: &[&InboxEntry], ticket: Ticket, room: &Arc<Semaphore>) -> Option<Self> {
        let weight = |own: &&InboxEntry| (own.due_at_ms == 0).then(|| 512 + own.message.size());
        let bytes = entries.iter().map(weight).sum::<Option<usize>>()?.try_into().ok()?;
        let _room = room.clone().try_acquire_many_owned(bytes).ok()?;
        let messages = entries.iter().map(|own| own.message.clone()).collect();
        Some(Self { ticket, messages, _room })
    }
}

impl Default for Inbox {
    fn default() -> Self {
        Self {
            due_ms: Some(0),
            received: HashMap::new(),
            is_behind: false,
            left: 0,
            handed: VecDeque::new(),
            read_through: Ticket::default(),
            ticks: Vec::new(),
        }
    }
}

impl Inbox {
    pub fn nudge(&mut self) {
        self.due_ms = Some(0);
    }

    pub fn take(&mut self, handed: Handed) {
        self.handed.push_back(handed);
    }

    pub fn next_due(&self) -> Option<i64> {
        self.ticks.iter().copied().chain(self.due_ms).chain(self.handed.front().map(|_| 0)).min()
    }
}

impl Scope {
    pub(super) async fn receive_due(&mut self, now_ms: i64) -> Result<(), Halt> {
        // A long stored inbox takes turns with deliveries.
        while self.receive(now_ms).await? && self.inbox.due_ms.is_none_or(|due_ms| due_ms > now_ms)
        {
        }
        while let Some(index) = self.inbox.ticks.iter().position(|due_ms| *due_ms <= now_ms) {
            self.tick(index, now_ms).await?;
        }
        Ok(())
    }

    /// A bridge's earlier messages may have come this way, and must not be overtaken.
    pub(super) async fn empty_inbox(&mut self) -> Result<(), Halt> {
        // Another host's nudge may still be on its way.
        if self.shared.store.is_shared {
            self.inbox.nudge();
        }
        let now_ms = self.shared.clock.now_ms();
        while self.receive(now_ms).await? {}
        Ok(())
    }

    /// Takes in the next few entries. Returns false if none is due.
    async fn receive(&mut self, now_ms: i64) -> Result<bool, Halt> {
        // The store comes first, as it has the older entries and the handed ones too.
        let messages = if self.inbox.due_ms.is_some_and(|due_ms| due_ms <= now_ms) {
            self.read_inbox(now_ms).await?
        } else {
            let Inbox { handed, received, read_through, .. } = &mut self.inbox;
            let mut unread = std::iter::from_fn(|| handed.pop_front());
            let Some(Handed { ticket, messages, .. }) =
                unread.find(|own| own.ticket > *read_through)
            else {
                return Ok(false);
            };
            // No later than this commit, since a read may have been ahead of the copies that follow.
            received.retain(|_, removal| *removal > ticket);
            messages
        };
        self.look_up_ids(messages.iter().collect()).await?;
        for message in messages {
            let offset = message.offset;
            if self.inbox.received.contains_key(&offset) {
                continue;
            }
            let mut changes = vec![Change::Receive { offset }];
            let Some(topic) = self.pipeline.registry.by_name(&message.topic) else {
                // It is from a host with newer wiring, and waits for this one's reload.
                self.inbox.left += 1;
                self.inbox.due_ms = self.inbox.due_ms.map(|due_ms| due_ms.max(now_ms + 1000));
                continue;
            };
            self.admit(topic, message, None, &mut changes).await?;
            self.submit(changes, None).await?;
            self.inbox.received.insert(offset, self.ticket);
        }
        Ok(true)
    }

    /// A page of the stored entries that are due.
    async fn read_inbox(&mut self, now_ms: i64) -> Result<Vec<Message>, Halt> {
        if self.inbox.is_behind {
            self.tenure.committer.wait_for(self.ticket).await?;
        }
        let durable = self.tenure.committer.durable();
        self.inbox.received.retain(|_, ticket| *ticket > durable);
        self.inbox.read_through = durable;
        self.inbox.handed.retain(|own| own.ticket > durable);
        let limit = PAGE + self.inbox.received.len() + std::mem::take(&mut self.inbox.left);
        let Page { rows: entries, is_last } =
            self.shared.store.inbox(&self.id, limit as u32).await?;
        let later = entries.iter().map(|entry| entry.due_at_ms).find(|due_ms| *due_ms > now_ms);
        self.inbox.due_ms = later.or((!is_last).then_some(0));
        self.inbox.is_behind = !is_last && later.is_none();

        let due = entries.into_iter().filter(|entry| entry.due_at_ms <= now_ms);
        Ok(due.map(|entry| entry.message).collect())
    }

    pub(super) async fn restore_ticks(&mut self) -> Result<(), Halt> {
        let pipeline = self.pipeline.clone();
        let Some(settings) = pipeline.settings_if_ticking(&self.id.scope) else { return Ok(()) };
        for (index, (periodic, ..)) in pipeline.registry.periodic.iter().enumerate() {
            if !periodic.is_sent_with(settings) {
                self.inbox.ticks.push(i64::MAX);
                continue;
            }
            let last = self.state.get(&self.tick_key(index)).await?;
            let last: Option<i64> = last.and_then(|last| last.parse().ok());
            self.inbox
                .ticks
                .push(last.map_or(0, |last| last.saturating_add(millis(periodic.every))));
        }
        Ok(())
    }

    async fn tick(&mut self, index: usize, now_ms: i64) -> Result<(), Halt> {
        let pipeline = self.pipeline.clone();
        let (periodic, topic, payload) = &pipeline.registry.periodic[index];
        self.inbox.ticks[index] = now_ms.saturating_add(millis(periodic.every));
        // A stage that has not dealt with the last tick gets no second one.
        let mut stages = pipeline.registry.topic(*topic).subscribers.clone();
        let partition: Arc<str> = periodic.partition.as_str().into();
        stages.retain(|&stage| {
            !self.partitions.contains(&PartitionKey {
                stage,
                topic: *topic,
                partition: partition.clone(),
            })
        });
        let envelope = Envelope {
            scope: None,
            partition: periodic.partition.clone(),
            id: None,
            delay_ms: 0,
            metadata: Vec::new(),
        };
        let outgoing = Outgoing { topic: *topic, payload: payload.clone(), envelope };
        let mut changes = Vec::new();
        match Publish::new(&pipeline.registry, outgoing, now_ms) {
            Ok(_) if stages.is_empty() => {}
            Ok(Publish { message, payload, .. }) => {
                self.append(*topic, message, Some(payload), &stages, &mut changes);
                self.write(
                    [(self.tick_key(index), Some(now_ms.to_string().into()))].into(),
                    &mut changes,
                );
            }
            Err(reason) => tracing::error!(
                pipeline = &*self.id.pipeline,
                reason,
                "cannot send a periodic message"
            ),
        }
        self.submit(changes, None).await
    }

    fn tick_key(&self, index: usize) -> String {
        let (periodic, ..) = &self.pipeline.registry.periodic[index];
        format!(
            "{RESERVED}tick/{}/{}/{}",
            periodic.topic,
            millis(periodic.every),
            periodic.partition
        )
    }
}
