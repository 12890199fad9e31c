//! The requests that are planned for, by their places in the queue, and how they stand to each other.

use std::collections::HashMap;
use std::ops::Range;

use fixedbitset::FixedBitSet;

use super::memory::Known;
use super::{Memory, Queue};
use crate::verdict::Facts;
use crate::{Batch, Lanes, Priority};

/// A request gives up its place in a lane that has this many fewer ahead of it than another of its lanes.
const SLACK: usize = 3;

/// Waiting adds weight, which shortens the longest waits.
const WEIGHT_PER_BUILD: f64 = 0.13;
const MOST_BUILDS_COUNTED: f64 = 5.0;

/// A suspect's weight has doubled once it has been overtaken for this long, and grows on without bound.
const OVERTAKEN_BUILDS: f64 = 20.0;

pub(super) struct Board<'a> {
    pub facts: Facts<'a>,
    pub seats: Vec<Seat<'a>>,
    pub lane_count: usize,
    /// Batches and their places, by batch.
    places: Vec<(u64, usize)>,
    /// Whether a request that has failed may be passed.
    pub may_overtake: bool,
}

pub(super) struct Seat<'a> {
    pub batch: &'a Batch,
    /// Its place in the memory.
    pub index: usize,
    pub lanes: Vec<usize>,
    /// The lanes in which it keeps its place. It lets others by in the rest while it is held up here.
    pub claims: Vec<usize>,
    /// Those that share a lane with it.
    pub overlaps: FixedBitSet,
    /// Those of them that it must not pass.
    pub ahead: FixedBitSet,
    /// The indexes of those that were queued at about the same time.
    close: Range<usize>,
    /// Whether those behind it may pass it if it is likely to be bad.
    pub may_yield: bool,
    /// What its verdict is worth.
    pub weight: f64,
}

impl<'a> Board<'a> {
    pub fn new(queue: &Queue<'a>, memory: &Memory) -> Self {
        let Facts { settings, batches, .. } = queue.facts;
        let (may_overtake, close_ms) = (settings.max_batch > 1, memory.rates.close_ms());
        let (mut lanes, mut depths, mut seats) = (HashMap::new(), vec![0], Vec::new());
        let mut known: Vec<_> = memory
            .batches()
            .enumerate()
            .filter_map(|(index, batch)| Some((index, batches.get(&batch)?)))
            .collect();
        if settings.frozen(queue.facts.now_ms).is_some() {
            known.sort_by_key(|(_, batch)| !batch.passes_freeze());
        }
        for (index, batch) in known {
            let footprint = batch.lanes.0.as_ref().filter(|_| settings.lanes != Lanes::All);
            let mut number = |lane: &u32| {
                *lanes.entry(*lane).or_insert_with(|| (depths.len(), depths.push(depths[0])).0)
            };
            // Lane 0 stands for every lane that nobody ahead is in.
            let own: Option<Vec<usize>> =
                footprint.map(|own| own.iter().map(&mut number).collect());
            let is_everywhere = own.is_none();
            let own = own.unwrap_or_else(|| (0..depths.len()).collect());
            let depth = own.iter().map(|&lane| depths[lane]).max().unwrap_or(0);
            let is_claimed =
                |lane: &usize| is_everywhere || !may_overtake || depths[*lane] + SLACK >= depth;
            let claims: Vec<_> = own.iter().copied().filter(is_claimed).collect();
            claims.iter().for_each(|&lane| depths[lane] += 1);
            let (overlaps, ahead) = Default::default();
            let (rank_ms, known) = (memory.known[index].rank_ms, &memory.known);
            let is_far = |other: &Known| other.rank_ms.abs_diff(rank_ms) > close_ms;
            let close = known[..index].partition_point(is_far)
                ..index + known[index..].partition_point(|other| !is_far(other));
            seats.push(Seat {
                close,
                batch,
                index,
                lanes: own,
                claims,
                overlaps,
                ahead,
                may_yield: false,
                weight: 1.0,
            });
        }
        let mut places: Vec<_> =
            seats.iter().enumerate().map(|(place, seat)| (seat.batch.number, place)).collect();
        places.sort_unstable();
        let mut board =
            Self { facts: queue.facts, seats, lane_count: depths.len(), places, may_overtake };
        board.relate();
        board
    }

    /// Whether those in these places were queued at about the same time.
    pub fn are_close(&self, one: usize, other: usize) -> bool {
        self.seats[one].close.contains(&self.seats[other].index)
    }

    fn relate(&mut self) {
        let (mut within, mut claiming) =
            (vec![self.nobody(); self.lane_count], vec![self.nobody(); self.lane_count]);
        let (nobody, every_lane) = (self.nobody(), 0..self.lane_count);
        for (place, seat) in self.seats.iter_mut().enumerate() {
            if seat.lanes.first() == Some(&0) {
                (seat.lanes, seat.claims) =
                    (every_lane.clone().collect(), every_lane.clone().collect());
            }
            (seat.overlaps, seat.ahead) = (nobody.clone(), nobody.clone());
            for &lane in &seat.lanes {
                seat.ahead.union_with(&claiming[lane]);
                within[lane].insert(place);
            }
            seat.claims.iter().for_each(|&lane| claiming[lane].insert(place));
        }
        for (place, seat) in self.seats.iter_mut().enumerate() {
            seat.lanes.iter().for_each(|&lane| seat.overlaps.union_with(&within[lane]));
            seat.overlaps.remove(place);
        }
    }

    /// Takes in what the latest results have changed.
    pub fn refresh(&mut self, memory: &Memory) {
        let (now_ms, build_ms) =
            (self.facts.now_ms, memory.rates.build_ms(1).unwrap_or(f64::INFINITY));
        for seat in &mut self.seats {
            let Known { has_failed, overtaken_at_ms, .. } = memory.known[seat.index];
            let builds_since = |at_ms: i64| (now_ms - at_ms).max(0) as f64 / build_ms;
            seat.may_yield =
                self.may_overtake && has_failed && seat.batch.priority != Priority::Hotfix;
            let urgency = match seat.batch.priority {
                Priority::Normal => 1.0,
                Priority::High => 4.0,
                Priority::Hotfix => 1000.0,
            };
            seat.weight = urgency
                * (1.0
                    + WEIGHT_PER_BUILD
                        * builds_since(seat.batch.queued_at_ms).min(MOST_BUILDS_COUNTED));
            seat.weight *=
                1.0 + (overtaken_at_ms.map_or(0.0, builds_since) / OVERTAKEN_BUILDS).powi(2);
        }
    }

    pub fn place_of(&self, batch: u64) -> Option<usize> {
        self.places
            .binary_search_by_key(&batch, |(batch, _)| *batch)
            .ok()
            .map(|found| self.places[found].1)
    }

    pub fn number(&self, place: usize) -> u64 {
        self.seats[place].batch.number
    }

    pub fn nobody(&self) -> FixedBitSet {
        FixedBitSet::with_capacity(self.seats.len())
    }

    pub fn set_of(&self, places: &[usize]) -> FixedBitSet {
        let mut set = self.nobody();
        set.extend(places.iter().copied());
        set
    }

    /// Everyone else who stands so to one of these.
    pub fn around(
        &self,
        members: &[usize],
        relation: for<'s> fn(&'s Seat) -> &'s FixedBitSet,
    ) -> FixedBitSet {
        let mut set = self.nobody();
        members.iter().for_each(|&member| set.union_with(relation(&self.seats[member])));
        members.iter().for_each(|&member| set.remove(member));
        set
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::scheduler::Plan;
    use crate::{BatchState, Branch};

    #[test]
    fn a_hotfix_that_passes_a_freeze_changes_nobodys_neighbours() {
        const WEEK_MS: i64 = 7 * 86_400_000;
        let settings = json!({ "freezes": [{ "from": "1970-01-01", "until": "1971-01-01" }] });
        let batches =
            [(1, 0, Priority::Normal), (2, 1, Priority::Normal), (3, WEEK_MS, Priority::Hotfix)]
                .map(|(number, queued_at_ms, priority)| {
                    let state = BatchState::Queued;
                    (number, Batch { number, queued_at_ms, priority, state, ..Batch::default() })
                });
        let facts = Facts {
            settings: &serde_json::from_value(settings).unwrap(),
            branch: &Branch::at("0"),
            batches: &batches.into(),
            now_ms: WEEK_MS,
        };
        let (queue, mut memory) =
            (Queue { facts, path_sets: &[], candidates: &[] }, Memory::default());
        memory.rates.learn_time(1, 60_000);
        memory.follow(&queue, &mut Plan::default());

        let board = Board::new(&queue, &memory);
        assert_eq!([0, 1, 2].map(|place| board.number(place)), [3, 1, 2]);
        let neighbours = |one| [0, 1, 2].map(|other| board.are_close(one, other));
        assert_eq!(neighbours(0), [true, false, false]);
        assert_eq!([1, 2].map(neighbours), [[false, true, true]; 2]);
    }
}
