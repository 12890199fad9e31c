//! The changes of many deliveries, reduced to what one transaction has to write.
//!
//! Under load most messages are published and settled within a batch, and most state keys are
//! written more than once. Neither the delivery row nor the earlier value then reaches the database.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;

use crate::{AuditEntry, Delivery, InboxEntry, Message, Recorded, Reminder, ScopeId};

#[derive(Debug)]
pub enum Change {
    /// Writes a state key, or deletes it.
    State(String, Option<Arc<str>>),
    Publish(Arc<Message>),
    /// Gives a stage a message that the same changes publish.
    Deliver(Delivery),
    Postpone(Delivery),
    Settle {
        stage: Arc<str>,
        offset: i64,
    },
    /// Gives a stage a stored message again, with fresh attempts.
    Rewind {
        stage: Arc<str>,
        offset: i64,
    },
    /// Deletes a stored message with its deliveries, or an inbox entry.
    Remove {
        offset: i64,
    },
    Record(Recorded),
    /// Replaces an entry of the same offset.
    Audit(AuditEntry),
    /// Adds to a scope's inbox.
    Send(ScopeId, InboxEntry),
    /// Removes an entry from this scope's inbox.
    Receive {
        offset: i64,
    },
    /// Adds to the outbox.
    Remind(Arc<Reminder>),
    /// Has a reminder wait after a failure, unless it is gone.
    Snooze {
        id: String,
        until_ms: i64,
    },
    /// Deletes the reminder with this id.
    Forget(String),
}

#[derive(Debug, Default)]
pub struct Batch {
    pub(crate) state: HashMap<ScopeId, BTreeMap<String, Option<Arc<str>>>>,
    pub(crate) messages: Vec<(ScopeId, Arc<Message>)>,
    pub(crate) deliveries: HashMap<(i64, Arc<str>), DeliveryRow>,
    pub(crate) sent: Vec<(ScopeId, InboxEntry)>,
    pub(crate) received: Vec<i64>,
    pub(crate) rewound: BTreeMap<Arc<str>, Vec<i64>>,
    pub(crate) removed: Vec<i64>,
    pub(crate) audit: BTreeMap<i64, AuditEntry>,
    pub(crate) recorded: Vec<(ScopeId, Recorded)>,
    /// In the order in which they were made.
    pub reminders: Vec<Arc<Reminder>>,
    /// Their ids, each with the time until which it is snoozed, or `None` to delete it.
    pub(crate) tried: Vec<(String, Option<i64>)>,
    /// A message without an id that is stored unsettled counts as settled this much later. Only if it
    /// takes longer than that is its row written again.
    pub grace_ms: i64,
    weight: usize,
}

#[derive(Debug)]
pub(crate) enum DeliveryRow {
    Write { scope: ScopeId, delivery: Delivery, is_new: bool },
    Delete,
}

impl Batch {
    pub fn push(&mut self, scope: &ScopeId, change: Change) {
        const ROW_OVERHEAD: usize = 256;
        self.weight += ROW_OVERHEAD;
        match change {
            Change::State(key, value) => {
                self.weight += value.as_deref().map_or(0, str::len);
                self.state.entry(scope.clone()).or_default().insert(key, value);
            }
            Change::Publish(message) => {
                self.weight += message.size();
                self.messages.push((scope.clone(), message));
            }
            Change::Deliver(delivery) => self.write(scope, delivery, true),
            Change::Postpone(delivery) => self.write(scope, delivery, false),
            Change::Settle { stage, offset } => match self.deliveries.entry((offset, stage)) {
                Entry::Occupied(row) if row.get().is_new() => drop(row.remove()),
                row => drop(row.insert_entry(DeliveryRow::Delete)),
            },
            Change::Rewind { stage, offset } => self.rewound.entry(stage).or_default().push(offset),
            Change::Remove { offset } => self.removed.push(offset),
            Change::Audit(entry) => {
                self.weight += entry.detail.len();
                self.audit.insert(entry.offset, entry);
            }
            Change::Record(recorded) => {
                self.weight += recorded.json.len();
                self.recorded.push((scope.clone(), recorded));
            }
            Change::Send(to, entry) => {
                self.weight += entry.message.size();
                self.sent.push((to, entry));
            }
            Change::Receive { offset } => self.received.push(offset),
            Change::Remind(reminder) => {
                self.weight += reminder.size();
                self.reminders.push(reminder);
            }
            Change::Snooze { id, until_ms } => self.tried.push((id, Some(until_ms))),
            Change::Forget(id) => self.tried.push((id, None)),
        }
    }

    /// Roughly the bytes that were pushed.
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// What each scope's inbox gains, in order.
    pub fn recipients(&self) -> HashMap<&ScopeId, Vec<&InboxEntry>> {
        let mut all = HashMap::<_, Vec<_>>::default();
        self.sent.iter().for_each(|(scope, entry)| all.entry(scope).or_default().push(entry));
        all
    }

    fn write(&mut self, scope: &ScopeId, delivery: Delivery, is_new: bool) {
        let key = (delivery.message.offset, delivery.stage.clone());
        let is_new = is_new || self.deliveries.get(&key).is_some_and(DeliveryRow::is_new);
        self.deliveries.insert(key, DeliveryRow::Write { scope: scope.clone(), delivery, is_new });
    }
}

impl DeliveryRow {
    fn is_new(&self) -> bool {
        matches!(self, Self::Write { is_new: true, .. })
    }
}
