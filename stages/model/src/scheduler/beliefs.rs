//! Which changes are bad, and which pairs fail together, in each world.
//!
//! The worlds are drawn from the learned rates. Then each failure is put to them: a world that has no
//! cause for it is given one, or calls it a flake, in proportion to how likely each is.

use std::cell::RefCell;
use std::collections::HashMap;

use fixedbitset::FixedBitSet;

use super::board::Board;
use super::rates::chance;
use super::worlds::{ALL, NONE, Worlds, join, sample, share};
use super::{Memory, Rates};

/// A failure is tried again while the odds of a flake are above these. In a busy queue a retry takes a
/// slot from someone else.
const DOUBT_WHEN_IDLE: f64 = 0.001;
const DOUBT_AFTER_ONE: f64 = 0.01;
const DOUBT_AFTER_MORE: f64 = 0.1;

pub(super) struct Beliefs<'a> {
    board: &'a Board<'a>,
    pub rates: Rates,
    /// Of each request's failing on the branch, before its own failures are counted.
    hazards: Vec<f64>,
    /// Where each request fails on the branch.
    pub bad: Vec<Worlds>,
    /// For each, those in its lanes that it has not passed with.
    pub untried: Vec<FixedBitSet>,
    /// For each, the partners that a failure was put down to.
    pub foes: Vec<Vec<(usize, Worlds)>>,
    /// How many failures have nobody else to be put down to.
    strikes: Vec<u32>,
    pair_chances: [f64; 2],
    /// Those that have failed and are likely to again. Nobody waits for them.
    pub suspects: FixedBitSet,
    /// Where a tree is sound, by the key of its members.
    sound: RefCell<HashMap<u64, Worlds>>,
}

impl<'a> Beliefs<'a> {
    pub fn new(board: &'a Board<'a>, memory: &Memory) -> Self {
        let (rates, scorer) = (&memory.rates, board.facts.settings.scorer.as_ref());
        let hazard = |seat: &super::board::Seat| {
            let known = &memory.known[seat.index];
            let score =
                scorer.zip(seat.batch.lines).and_then(|(scorer, lines)| scorer.score(lines));
            let own = if known.has_passed {
                0.0
            } else {
                score.map_or(rates.bad(), |score| -score.clamp(0.01, 0.999).ln())
            };
            own + rates
                .pairs()
                .iter()
                .zip(known.drift)
                .map(|(hazard, count)| hazard * f64::from(count))
                .sum::<f64>()
        };
        let hazards: Vec<f64> = board.seats.iter().map(hazard).collect();
        let mut beliefs = Self {
            board,
            rates: rates.clone(),
            bad: hazards
                .iter()
                .enumerate()
                .map(|(place, &own)| sample(chance(own), board.number(place)))
                .collect(),
            hazards,
            untried: board.seats.iter().map(|seat| seat.overlaps.clone()).collect(),
            foes: vec![Vec::new(); board.seats.len()],
            strikes: vec![0; board.seats.len()],
            pair_chances: rates.pairs().map(chance),
            suspects: board.nobody(),
            sound: RefCell::default(),
        };
        for pass in &memory.passes {
            let members: Vec<_> = pass.iter().filter_map(|&batch| board.place_of(batch)).collect();
            let set = board.set_of(&members);
            members.iter().for_each(|&member| beliefs.untried[member].difference_with(&set));
        }
        for failure in &memory.failures {
            if let Some(members) = failure
                .members
                .iter()
                .map(|&batch| board.place_of(batch))
                .collect::<Option<Vec<_>>>()
            {
                beliefs.explain(&members, failure.builds);
            }
        }
        for place in (0..board.seats.len()).filter(|&place| board.seats[place].may_yield) {
            let ahead = beliefs.foes[place]
                .iter()
                .filter(|(foe, _)| *foe < place && !beliefs.suspects[*foe]);
            let fails = ahead.fold(beliefs.bad[place], |all, (_, worlds)| all | *worlds);
            // Each time that it is overtaken it needs another build, which is another chance to pass.
            let is_suspect = match beliefs.strikes[place] {
                0 => share(fails) > 0.5,
                strikes => strikes <= board.facts.settings.retries + 1,
            };
            beliefs.suspects.set(place, is_suspect);
        }
        beliefs
    }

    /// A queue that may not retry takes every failure as it stands.
    pub fn flake_chance(&self) -> f64 {
        if self.board.facts.settings.retries == 0 { 0.0 } else { self.rates.flake() }
    }

    fn explain(&mut self, members: &[usize], builds: u32) {
        if let [alone] = members {
            self.strikes[*alone] = builds;
        }
        let mut left = members.iter().fold(ALL, |left, &member| left & !self.bad[member]);
        for count in 1..members.len() {
            left &= if left == NONE {
                return;
            } else {
                !self.clashes(&members[..count], members[count])
            };
        }
        let pairs = || {
            members
                .iter()
                .enumerate()
                .flat_map(|(count, &one)| members[..count].iter().map(move |&other| (one, other)))
        };
        let pairs = pairs().filter(|&(one, other)| self.untried[one][other]);
        let pairs: Vec<_> =
            pairs.map(|(one, other)| (one, other, self.pair_chance(one, other))).collect();
        let flake = if builds == 0 { 0.0 } else { self.flake_chance().powi(builds as i32) };
        // A change may need another, so even one that has passed can be the cause.
        let own = |member: usize| self.hazards[member] + 1e-4;
        let mut total = flake
            + members.iter().map(|&member| own(member)).sum::<f64>()
            + pairs.iter().map(|(.., chance)| chance).sum::<f64>();
        let mut key = members.iter().fold(1, |key, &member| join(key, self.board.number(member)));
        let mut take = |weight: f64| {
            key = join(key, 0);
            let taken = left & sample(weight / total + 1e-9, key);
            (left, total) = (left & !taken, total - weight);
            taken
        };
        for (one, other, chance) in pairs {
            let taken = take(chance);
            if taken != NONE {
                for (own, foe) in [(one, other), (other, one)] {
                    match self.foes[own].iter_mut().find(|(known, _)| *known == foe) {
                        Some((_, worlds)) => *worlds |= taken,
                        None => self.foes[own].push((foe, taken)),
                    }
                }
            }
        }
        for &member in members {
            self.bad[member] |= take(own(member));
        }
    }

    pub fn pair_chance(&self, one: usize, other: usize) -> f64 {
        self.pair_chances[usize::from(self.board.are_close(one, other))]
    }

    /// Where a request fails together with one of these.
    pub fn clashes(&self, others: &[usize], request: usize) -> Worlds {
        let number = self.board.number(request);
        let key = |other: u64| number.min(other) << 32 ^ !number.max(other);
        let untried = others.iter().filter(|&&other| self.untried[request][other]);
        untried.fold(self.blamed_with(others, request), |all, &other| {
            all | sample(self.pair_chance(request, other), key(self.board.number(other)))
        })
    }

    /// The part of that which failures point to.
    pub fn blamed_with(&self, others: &[usize], request: usize) -> Worlds {
        self.foes[request]
            .iter()
            .filter(|(foe, _)| others.contains(foe))
            .fold(NONE, |all, (_, own)| all | *own)
    }

    /// Where the build of the path with this number passes.
    pub fn passes(&self, members: &[usize], number: u64) -> Worlds {
        self.sound(members) & !sample(self.flake_chance(), join(number, 0))
    }

    /// Where a tree of these has no fault.
    pub fn sound(&self, members: &[usize]) -> Worlds {
        let extend = |key: &mut u64, member: &usize| {
            *key = join(*key, self.board.number(*member));
            Some(*key)
        };
        let (keys, mut known) =
            (Vec::from_iter(members.iter().scan(0, extend)), self.sound.borrow_mut());
        let longest = keys
            .iter()
            .enumerate()
            .rev()
            .find_map(|(last, key)| Some((last + 1, *known.get(key)?)));
        let (count, mut worlds) = longest.unwrap_or((0, ALL));
        for count in count..members.len() {
            if worlds != NONE {
                worlds &=
                    !self.bad[members[count]] & !self.clashes(&members[..count], members[count]);
            }
            known.insert(keys[count], worlds);
        }
        worlds
    }

    /// Whether a request that has failed this often on top of others is not worth a retry.
    pub fn is_convicted(&self, request: usize, alone: u32, on_others: u32) -> bool {
        let failures = self.strikes[request].max(alone) + on_others;
        let flake = self.flake_chance().powi(failures as i32) * (-self.hazards[request]).exp();
        let is_busy = self.board.seats.len() > 2 * self.board.facts.settings.budget();
        let doubt = match failures {
            _ if !is_busy => DOUBT_WHEN_IDLE,
            1 => DOUBT_AFTER_ONE,
            _ => DOUBT_AFTER_MORE,
        };
        failures > self.board.facts.settings.retries
            || flake < doubt * chance(self.hazards[request])
    }
}
