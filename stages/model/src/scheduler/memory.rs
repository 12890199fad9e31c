//! What the scheduler keeps from one run to the next. It steers builds and proves nothing, so losing
//! it costs only time.

use serde::{Deserialize, Serialize};

use super::window::{Depths, Reading, Siding};
use super::{Note, Plan, Queue, Rates};
use crate::records::is_default;
use crate::{Batch, BatchState, Branch, Priority, Settings};

/// A priority is a head start and no more, so nobody waits for ever behind a stream of them.
const HIGH_HEAD_START_MS: i64 = 3_600_000;
const HOTFIX_HEAD_START_MS: i64 = 86_400_000;

const MOST_RESULTS: usize = 512;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub rates: Rates,
    /// The number of the last path.
    pub(super) funded: u64,
    /// The admitted batches, in the queue's order.
    pub(super) known: Vec<Known>,
    /// Sorted lists of batches that passed together, less those that have left.
    pub(super) passes: Vec<Vec<u64>>,
    pub(super) failures: Vec<Failure>,
    siding: Siding,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Known {
    pub batch: u64,
    /// When it was queued, less its head start.
    pub rank_ms: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub is_started: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub has_passed: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub has_failed: bool,
    /// How many have landed in its lanes that it has not passed with: queued far from it, and close.
    #[serde(skip_serializing_if = "is_default")]
    pub drift: [u32; 2],
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overtaken_at_ms: Option<i64>,
}

/// A failure that nothing has explained yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Failure {
    /// Sorted, less those that have landed.
    pub members: Vec<u64>,
    /// How many builds it stands for, or none for a conflict.
    pub builds: u32,
}

impl Memory {
    pub fn reading(&self, settings: &Settings, branch: &Branch) -> Reading {
        let batches = self.batches().chain(self.siding.recalled.iter().copied()).collect();
        // Nobody leaves a red queue, and the fix may be anywhere in it.
        let window =
            if branch.red.is_some() { Settings::LARGEST_WINDOW } else { settings.window() };
        // From the start whenever that is cheap, so that nothing can be missed for good.
        let (from, known) =
            if self.siding.is_empty() { (0, 0) } else { (self.siding.next, self.known.len()) };
        Reading { batches, count: window.saturating_sub(known), from }
    }

    /// Those that are admitted, in the queue's order.
    pub fn batches(&self) -> impl Iterator<Item = u64> {
        self.known.iter().map(|known| known.batch)
    }

    /// Takes in who has left the queue and who has come. Returns those that have landed.
    pub(super) fn follow<'a>(&mut self, queue: &Queue<'a>, plan: &mut Plan) -> Vec<&'a Batch> {
        let (batches, mut landed, count) = (queue.facts.batches, Vec::new(), self.known.len());
        let queued = |batch: u64| batches.get(&batch).filter(|own| own.state.is_in_queue());
        for gone in self.batches().filter(|&batch| queued(batch).is_none()).collect::<Vec<_>>() {
            if let Some(batch) = batches.get(&gone).filter(|own| own.state == BatchState::Succeeded)
            {
                self.land(queue, batch);
                landed.push(batch);
            }
            self.known.retain(|known| known.batch != gone);
            self.failures.retain(|failure| !failure.members.contains(&gone));
            self.passes.iter_mut().for_each(|pass| pass.retain(|&member| member != gone));
            self.passes.retain(|pass| pass.len() > 1);
        }
        let mut known: Vec<u64> = self.batches().collect();
        known.sort_unstable();
        let (mut depths, mut has_set_aside) =
            (Depths::of(queue.facts, known.iter().filter_map(|&batch| queued(batch))), false);
        for batch in batches
            .values()
            .filter(|own| own.state.is_in_queue() && known.binary_search(&own.number).is_err())
        {
            if self.siding.take(batch, &depths) {
                has_set_aside = true;
            } else {
                self.admit(batch);
                depths.add(batch);
                plan.notes.push((batch.number, Note::Admitted));
            }
        }
        let was_reading_on = !self.siding.is_empty();
        self.siding.recall(&depths);
        // There may be room for more than this run has read.
        if has_set_aside
            || !self.siding.recalled.is_empty()
            || (was_reading_on && known.len() < count)
        {
            plan.wake_at(queue.facts.now_ms);
        }
        landed
    }

    fn admit(&mut self, batch: &Batch) {
        let last = |is_ahead: &dyn Fn(&Known) -> bool| {
            self.known.iter().rfind(|known| is_ahead(known)).map_or(i64::MIN, |known| known.rank_ms)
        };
        let rank_ms = match batch.priority {
            // Clocks may step back.
            Priority::Normal => batch.queued_at_ms.max(last(&|known| known.batch < batch.number)),
            Priority::High => {
                (batch.queued_at_ms - HIGH_HEAD_START_MS).max(last(&|known| known.is_started))
            }
            Priority::Hotfix => batch.queued_at_ms - HOTFIX_HEAD_START_MS,
        };
        let place = self.known.partition_point(|known| known.rank_ms <= rank_ms);
        self.known.insert(place, Known { batch: batch.number, rank_ms, ..Known::default() });
    }

    fn land(&mut self, queue: &Queue, batch: &Batch) {
        let passes = self.passes.iter().filter(|pass| pass.contains(&batch.number));
        let mut passed_with: Vec<u64> = passes.flatten().copied().collect();
        passed_with.sort_unstable();
        let (mut is_ahead, close_ms) = (true, self.rates.close_ms());
        for known in &mut self.known {
            is_ahead &= known.batch != batch.number;
            if let Some(own) =
                queue.facts.batches.get(&known.batch).filter(|own| own.lanes.overlaps(&batch.lanes))
            {
                known.drift
                    [usize::from(own.queued_at_ms.abs_diff(batch.queued_at_ms) <= close_ms)] +=
                    u32::from(passed_with.binary_search(&known.batch).is_err());
                if is_ahead && known.has_failed {
                    known.overtaken_at_ms.get_or_insert(queue.facts.now_ms);
                }
            }
        }
        for mut failure in self
            .failures
            .extract_if(.., |failure| failure.members.contains(&batch.number))
            .collect::<Vec<_>>()
        {
            failure.members.retain(|&member| member != batch.number);
            self.fail(failure);
        }
    }

    pub(super) fn fail(&mut self, failure: Failure) {
        if failure.members.is_empty() {
            return (0..failure.builds).for_each(|_| self.rates.learn_flake(true));
        }
        // The smallest say most, so they are read first and kept longest.
        let key = (failure.members.len(), &failure.members);
        match self.failures.binary_search_by(|own| (own.members.len(), &own.members).cmp(&key)) {
            Ok(place) => {
                let own = &mut self.failures[place].builds;
                *own = if failure.builds.min(*own) == 0 { 0 } else { *own + failure.builds };
            }
            Err(place) => self.failures.insert(place, failure),
        }
        self.failures.truncate(2 * MOST_RESULTS);
    }

    /// A pass that lacks no landing clears each failure within it.
    pub(super) fn pass(&mut self, members: Vec<u64>, is_current: bool) {
        let is_within = |part: &[u64], whole: &[u64]| {
            part.iter().all(|member| whole.binary_search(member).is_ok())
        };
        self.rates.learn_flake(false);
        for flake in self
            .failures
            .extract_if(.., |failure| is_current && is_within(&failure.members, &members))
        {
            (0..flake.builds).for_each(|_| self.rates.learn_flake(true));
        }
        if members.len() > 1 && !self.passes.iter().any(|pass| is_within(&members, pass)) {
            self.passes.retain(|pass| !is_within(pass, &members));
            self.passes.drain(..self.passes.len().saturating_sub(MOST_RESULTS));
            self.passes.push(members);
        }
    }
}
