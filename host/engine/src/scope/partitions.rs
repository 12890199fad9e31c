//! Which message comes next. Each stage's partition is strictly in order, and partitions take turns.
//!
//! Memory holds a bounded number of messages, and the rest are read back when their turn comes. It also
//! holds a bounded number of partitions. Past that, each is let go as its turn ends, and the [`Walk`]
//! finds it again.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use prost_reflect::DynamicMessage;
use stagehost_contract::TopicId;
use stagehost_store::{Change, Delivery, Page, Wait};

use super::walk::Walk;

/// Roughly what a partition takes without its messages.
const PARTITION_BYTES: usize = 320;

/// It keeps this many, however little room there is.
const FEWEST_KEPT: usize = 8;

/// How many of a partition's messages are read back at once, while there is room for them.
const PAGE: u32 = 512;

/// A partition that is going nowhere leaves the memory to those that are.
const MOST_WHILE_BLOCKED: usize = 16;

/// How long a busy partition keeps the turn. Work that moves in runs collapses more wake-ups, but
/// the other partitions wait for it.
const TURN: Duration = Duration::from_millis(5);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PartitionKey {
    pub stage: usize,
    pub topic: TopicId,
    pub partition: Arc<str>,
}

#[derive(Clone)]
pub(super) struct Pending {
    pub delivery: Delivery,
    /// Kept from the publisher, so that a hand-off needs no decoding.
    pub payload: Option<Arc<DynamicMessage>>,
}

#[derive(Default)]
pub(super) struct Partitions {
    all: HashMap<PartitionKey, Partition>,
    ready: VecDeque<PartitionKey>,
    asleep: BTreeSet<(i64, PartitionKey)>,
    paused: Vec<PartitionKey>,
    turn: Option<(PartitionKey, Instant)>,
    bytes: usize,
    most_bytes: usize,
    /// How many partitions may stay after their turn. Twice as many may have one coming.
    most_kept: usize,
    /// How often it has waited for the store to catch up with memory.
    flushes: u64,
    /// How many partitions it has had.
    lives: u64,
    pub walk: Walk,
}

#[derive(Default)]
struct Partition {
    /// Tells it from an earlier one of the same key, which was forgotten with a job under way.
    life: u64,
    queue: VecDeque<Pending>,
    /// The store has messages behind those in the queue.
    has_more: bool,
    /// The store has all that memory left to it once there have been this many flushes.
    stored_after: u64,
    /// The last offset settled, whose row the store may still have.
    settled: i64,
    /// Its first message may have been under way when the last tenure ended.
    is_restored: bool,
    /// Its hold should end, or not begin.
    is_woken: bool,
    phase: Phase,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    /// Waiting for its turn, or having it.
    #[default]
    Active,
    Asleep(i64),
    Paused,
}

/// What a partition whose turn it is has to offer.
pub(super) enum Head {
    Due(Pending),
    /// Its next messages have to be read and given to [`Partitions::fill`].
    Stored {
        after_offset: i64,
        limit: u32,
        needs_commit: bool,
    },
    /// Nothing for now; the turn is over.
    Nothing,
}

impl Partitions {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty() && self.walk.is_over()
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.bytes > self.most_bytes
    }

    pub fn footprint(&self) -> usize {
        self.bytes + self.all.len() * PARTITION_BYTES
    }

    pub fn set_room(&mut self, bytes: usize) {
        self.most_bytes = bytes / 2;
        self.most_kept = (bytes / 6 / PARTITION_BYTES).max(FEWEST_KEPT);
        while self.all.len() > 2 * self.most_kept
            && let Some((due_ms, key)) =
                self.paused.pop().map(|key| (i64::MAX, key)).or_else(|| self.asleep.pop_last())
        {
            self.let_go(&key, due_ms);
        }
    }

    /// The walk has room of its own, so that new messages cannot keep older ones out.
    pub fn room_to_restore(&self) -> usize {
        (3 * self.most_kept).saturating_sub(self.all.len())
    }

    pub fn contains(&self, key: &PartitionKey) -> bool {
        self.all.contains_key(key)
    }

    pub fn life(&self, key: &PartitionKey) -> Option<u64> {
        self.all.get(key).map(|partition| partition.life)
    }

    /// Drops all that it knows of some partitions, and reads them from the store again.
    pub fn forget(&mut self, keys: &HashSet<PartitionKey>) {
        self.ready.retain(|key| !keys.contains(key));
        self.asleep.retain(|(_, key)| !keys.contains(key));
        self.paused.retain(|key| !keys.contains(key));
        keys.iter().for_each(|key| self.let_go(key, 0));
    }

    /// True once for each restored partition.
    pub fn take_restored(&mut self, key: &PartitionKey) -> bool {
        self.all.get_mut(key).is_some_and(|partition| std::mem::take(&mut partition.is_restored))
    }

    pub fn next_due(&self) -> Option<i64> {
        let walk = self.walk.next_due().filter(|_| self.room_to_restore() > 0);
        self.asleep.first().map(|(due_ms, _)| *due_ms).into_iter().chain(walk).min()
    }

    /// Notes a partition that may have messages in the store.
    pub fn restore(&mut self, key: PartitionKey) {
        self.all.entry(key).or_insert_with_key(|key| {
            self.ready.push_back(key.clone());
            // Memory may have had it before, and settled some of those messages.
            let stored_after = self.flushes + 1;
            self.lives += 1;
            Partition {
                life: self.lives,
                has_more: true,
                is_restored: true,
                stored_after,
                ..Partition::default()
            }
        });
    }

    pub fn push(&mut self, key: PartitionKey, pending: Pending) {
        let is_full = self.all.len() >= 2 * self.most_kept;
        if (is_full || !self.walk.is_over()) && !self.all.contains_key(&key) {
            return if is_full { self.walk.come_back(0) } else { self.restore(key) };
        }
        let partition = self.all.entry(key).or_insert_with_key(|key| {
            self.ready.push_back(key.clone());
            self.lives += 1;
            Partition { life: self.lives, ..Partition::default() }
        });
        let is_blocked =
            partition.phase != Phase::Active && partition.queue.len() >= MOST_WHILE_BLOCKED;
        partition.has_more |= is_blocked || self.bytes > self.most_bytes;
        if partition.has_more {
            partition.stored_after = self.flushes + 1;
        } else {
            self.bytes += pending.weight();
            partition.queue.push_back(pending);
        }
    }

    /// Takes the oldest stored messages, in place of any that memory has.
    pub fn fill(&mut self, key: &PartitionKey, stored: Page<Delivery>) {
        let Some(partition) = self.all.get_mut(key) else { return };
        self.bytes -= partition.queue.iter().map(Pending::weight).sum::<usize>();
        (partition.queue, partition.has_more) = (VecDeque::new(), !stored.is_last);
        for pending in stored.rows.into_iter().map(|delivery| Pending { delivery, payload: None }) {
            // Collapsing needs two.
            if self.bytes > self.most_bytes && partition.queue.len() >= 2 {
                partition.has_more = true;
                break;
            }
            self.bytes += pending.weight();
            partition.queue.push_back(pending);
        }
    }

    /// The partition whose turn it is. It gets no other until it is settled, postponed or paused.
    pub fn next(&mut self, now_ms: i64) -> Option<PartitionKey> {
        while let Some((_, key)) =
            self.asleep.first().filter(|(due_ms, _)| *due_ms <= now_ms).cloned()
        {
            self.activate(key);
        }
        let key = self.ready.pop_front()?;
        if self.turn.as_ref().is_none_or(|(current, _)| *current != key) {
            self.turn = Some((key.clone(), Instant::now()));
            self.walk.count_turn();
        }
        Some(key)
    }

    /// Settles all but the newest message in memory. That ends a hold, but a retry's count and
    /// backoff carry over.
    pub fn collapse(&mut self, key: &PartitionKey) -> Vec<Change> {
        let Some(Partition { queue, settled, .. }) = self.all.get_mut(key) else {
            return Vec::new();
        };
        let dropped: Vec<Pending> = queue.drain(..queue.len().saturating_sub(1)).collect();
        self.bytes -= dropped.iter().map(Pending::weight).sum::<usize>();
        *settled = dropped.last().map_or(*settled, |last| last.delivery.message.offset);
        let retry = dropped.first().filter(|oldest| oldest.delivery.wait.failures > 0);
        let carried = retry.zip(queue.front_mut()).map(|(oldest, newest)| {
            newest.delivery.wait = oldest.delivery.wait.clone();
            Change::Postpone(newest.delivery.clone())
        });
        let settled = dropped.into_iter().map(|Pending { delivery, .. }| Change::Settle {
            stage: delivery.stage,
            offset: delivery.message.offset,
        });
        settled.chain(carried).collect()
    }

    pub fn head(&mut self, key: &PartitionKey, is_wakeups: bool, now_ms: i64) -> Head {
        let Some(partition) = self.all.get_mut(key) else { return Head::Nothing };
        if partition.has_more && (is_wakeups || partition.queue.is_empty()) {
            // Collapsing needs two. A carried retry is lost with the queue unless it is committed.
            let limit = if self.bytes < self.most_bytes { PAGE } else { 1 + u32::from(is_wakeups) };
            let needs_commit = partition.stored_after > self.flushes || is_wakeups;
            self.flushes += u64::from(needs_commit);
            return Head::Stored { after_offset: partition.settled, limit, needs_commit };
        }
        let Some(head) = partition.queue.front() else {
            self.all.remove(key);
            return Head::Nothing;
        };
        let Wait { failures, due_at_ms, .. } = head.delivery.wait;
        let is_woken = std::mem::take(&mut partition.is_woken);
        if due_at_ms <= now_ms || (is_woken && failures == 0) {
            return Head::Due(head.clone());
        }
        self.block(key, Phase::Asleep(due_at_ms));
        Head::Nothing
    }

    pub fn settle(&mut self, key: &PartitionKey) {
        let Some(partition) = self.all.get_mut(key) else { return };
        if let Some(head) = partition.queue.pop_front() {
            self.bytes -= head.weight();
            partition.settled = head.delivery.message.offset;
        }
        if partition.queue.is_empty() && !partition.has_more {
            self.all.remove(key);
        } else if self
            .turn
            .as_ref()
            .is_some_and(|(current, since)| current == key && since.elapsed() < TURN)
        {
            // A wake-up that came during the delivery goes to the back, where more can join it.
            if std::mem::take(&mut partition.is_woken) {
                self.ready.push_back(key.clone());
            } else {
                self.ready.push_front(key.clone());
            }
        } else if self.all.len() > self.most_kept && !self.walk.is_over() {
            self.let_go(key, 0);
        } else {
            self.ready.push_back(key.clone());
        }
    }

    /// Keeps the head, as it now is. Whether it is due is looked at on the partition's next turn.
    pub fn postpone(&mut self, key: &PartitionKey, delivery: Delivery, keeps_turn: bool) {
        if let Some(head) = self.all.get_mut(key).and_then(|partition| partition.queue.front_mut())
        {
            head.delivery = delivery;
        }
        if keeps_turn {
            self.ready.push_front(key.clone())
        } else {
            self.ready.push_back(key.clone())
        }
    }

    pub fn wake(&mut self, key: &PartitionKey) {
        let Some(partition) = self.all.get_mut(key) else { return };
        partition.is_woken = true;
        if matches!(partition.phase, Phase::Asleep(_)) {
            self.activate(key.clone());
        }
    }

    /// Has the head delivered again later, as if this time had not been.
    pub fn put_off(&mut self, key: &PartitionKey, due_ms: i64, is_repeat: bool) {
        self.all.entry(key.clone()).and_modify(|partition| partition.is_restored = is_repeat);
        self.block(key, Phase::Asleep(due_ms));
    }

    pub fn pause(&mut self, key: &PartitionKey) {
        self.block(key, Phase::Paused);
    }

    /// Ends the backoff of some stages' retries, and has every pause looked at again.
    pub fn hurry(&mut self, is_meant: impl Fn(usize) -> bool) {
        self.walk.hurry();
        let mut woken = std::mem::take(&mut self.paused);
        for (_, key) in self.asleep.iter().filter(|(_, key)| is_meant(key.stage)) {
            let head = self.all.get_mut(key).and_then(|partition| partition.queue.front_mut());
            if let Some(retry) =
                head.map(|head| &mut head.delivery.wait).filter(|wait| wait.failures > 0)
            {
                retry.due_at_ms = 0;
                woken.push(key.clone());
            }
        }
        woken.into_iter().for_each(|key| self.activate(key));
    }

    /// The partition must be in none of the lists.
    fn let_go(&mut self, key: &PartitionKey, due_ms: i64) {
        let queue = self.all.remove(key).map(|partition| partition.queue).unwrap_or_default();
        self.bytes -= queue.iter().map(Pending::weight).sum::<usize>();
        self.walk.come_back(due_ms);
    }

    fn block(&mut self, key: &PartitionKey, phase: Phase) {
        if self.asleep.len() + self.paused.len() >= self.most_kept {
            return self
                .let_go(key, if let Phase::Asleep(due_ms) = phase { due_ms } else { i64::MAX });
        }
        let Some(partition) = self.all.get_mut(key) else { return };
        partition.phase = phase;
        let kept = if self.bytes > self.most_bytes { 0 } else { MOST_WHILE_BLOCKED };
        if partition.queue.len() > kept {
            self.bytes -=
                partition.queue.drain(kept..).map(|pending| pending.weight()).sum::<usize>();
            (partition.has_more, partition.stored_after) = (true, self.flushes + 1);
        }
        match phase {
            Phase::Asleep(due_ms) => drop(self.asleep.insert((due_ms, key.clone()))),
            _ => self.paused.push(key.clone()),
        }
    }

    fn activate(&mut self, key: PartitionKey) {
        let phase = self.all.get_mut(&key).map(|partition| std::mem::take(&mut partition.phase));
        if let Some(Phase::Asleep(due_ms)) = phase {
            self.asleep.remove(&(due_ms, key.clone()));
        }
        self.ready.push_back(key);
    }
}

impl Pending {
    /// The text, its decoded copy, and what holds them.
    fn weight(&self) -> usize {
        512 + 2 * self.delivery.message.size()
    }
}
