//! Which requests a run reads. One lane's backlog is set aside, so that it cannot fill the window.

use std::collections::{BTreeMap, HashMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::verdict::Facts;
use crate::{Batch, Lanes, Priority, Settings};

/// The window has room for this many lanes with a backlog, but gives each at least this many places.
const FULL_LANES: usize = 16;
const LEAST_DEPTH: usize = 28;

/// What a run needs besides the first of the batches that have a priority.
pub struct Reading {
    /// These, whatever has become of them.
    pub batches: Vec<u64>,
    /// And this many more of the queue, from this number on.
    pub count: usize,
    pub from: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Siding {
    /// In order, by the lane that each waits for.
    lanes: BTreeMap<u32, VecDeque<u64>>,
    /// Their turn has come, and the next run reads them.
    pub recalled: Vec<u64>,
    /// Everything before this is known, or is here.
    pub next: u64,
}

/// How many of the known requests each lane has.
pub(super) struct Depths {
    counts: HashMap<u32, usize>,
    most: usize,
}

impl Depths {
    pub fn of<'a>(
        Facts { settings, branch, .. }: Facts,
        known: impl Iterator<Item = &'a Batch>,
    ) -> Self {
        let keeps_order = settings.max_batch == 1 || settings.lanes == Lanes::All;
        let most = if keeps_order {
            usize::MAX
        } else if branch.red.is_some() {
            Settings::LARGEST_WINDOW
        } else {
            (settings.window() / FULL_LANES).max(LEAST_DEPTH)
        };
        let mut depths = Self { counts: HashMap::new(), most };
        known.filter(|_| !keeps_order).for_each(|batch| depths.add(batch));
        depths
    }

    pub fn add(&mut self, batch: &Batch) {
        batch.lanes.0.iter().flatten().for_each(|&lane| *self.counts.entry(lane).or_default() += 1);
    }

    fn room(&self, lane: u32) -> usize {
        self.most.saturating_sub(self.counts.get(&lane).copied().unwrap_or(0))
    }
}

impl Siding {
    /// Returns whether the batch has to wait here.
    pub fn take(&mut self, batch: &Batch, depths: &Depths) -> bool {
        if batch.priority != Priority::Normal {
            return false;
        }
        self.next = self.next.max(batch.number + 1);
        let is_behind =
            |lane: &u32| self.lanes.get(lane).is_some_and(|own| own.front() < Some(&batch.number));
        let full =
            batch.lanes.0.iter().flatten().find(|lane| depths.room(**lane) == 0 || is_behind(lane));
        let Some(waiting) = full.map(|&lane| self.lanes.entry(lane).or_default()) else {
            return false;
        };
        waiting.insert(waiting.partition_point(|&other| other < batch.number), batch.number);
        true
    }

    pub fn recall(&mut self, depths: &Depths) {
        self.recalled.clear();
        self.lanes.retain(|&lane, waiting| {
            self.recalled.extend(waiting.drain(..depths.room(lane).min(waiting.len())));
            !waiting.is_empty()
        });
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty() && self.recalled.is_empty()
    }
}
