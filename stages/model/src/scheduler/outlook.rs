//! What will have been settled in each world, once the funded builds have ended.

use fixedbitset::FixedBitSet;

use super::beliefs::Beliefs;
use super::board::Board;
use super::probes::Probes;
use super::trials::{Trial, Trials};
use super::worlds::{ALL, NONE, Worlds, join, sample, share};
use crate::{BatchState, Priority};

/// Against a landing.
pub(super) const WORTH_OF_A_BLAME: f64 = 0.6;

/// That a build of a suspect alone ends before the branch next moves.
const RACE_CHANCE: f64 = 0.5;

pub(super) struct Outlook<'a> {
    pub board: &'a Board<'a>,
    pub beliefs: &'a Beliefs<'a>,
    pub probes: Probes<'a>,
    /// For each request: where it lands; where it lands or is blamed; and where others may go on without it.
    pub lands: Vec<Worlds>,
    pub ends: Vec<Worlds>,
    pub yields: Vec<Worlds>,
    /// Each landing and where it happens, in order.
    pub landings: Vec<(usize, Worlds)>,
    /// Those that land anywhere, and where each first comes in `landings`.
    pub landing: FixedBitSet,
    pub first: Vec<usize>,
    on_their_way: FixedBitSet,
}

/// The verdicts that one more build would add.
#[derive(Default)]
pub(super) struct Effect {
    lands: Worlds,
    /// Where it fails with nobody but its head to blame, and whether that is the last word.
    accuses: Worlds,
    is_final: bool,
    pub gain: f64,
}

impl<'a> Outlook<'a> {
    /// Also gives each trial its gain. `proposed` are about to land.
    pub fn of(
        board: &'a Board<'a>,
        beliefs: &'a Beliefs<'a>,
        trials: &mut Trials,
        proposed: &[usize],
    ) -> Self {
        let nowhere = vec![NONE; board.seats.len()];
        let mut outlook = Self {
            board,
            beliefs,
            lands: nowhere.clone(),
            ends: nowhere.clone(),
            yields: (0..board.seats.len())
                .map(|place| if beliefs.suspects[place] { ALL } else { NONE })
                .collect(),
            probes: Probes::new(board, beliefs),
            landings: Vec::new(),
            landing: board.nobody(),
            on_their_way: board.nobody(),
            first: vec![usize::MAX; board.seats.len()],
        };
        let under_way = board.seats.iter().filter(|seat| seat.batch.state == BatchState::Landing);
        let members = under_way
            .filter_map(|seat| seat.batch.landing.as_ref())
            .flat_map(|landing| &landing.members);
        for member in
            members.filter_map(|&batch| board.place_of(batch)).chain(proposed.iter().copied())
        {
            outlook.land(member, ALL);
        }
        outlook.on_their_way = outlook.landing.clone();
        let mut idle = Vec::new();
        for index in 0..trials.all.len() {
            let trial = &trials.all[index];
            if trial.is_dropped || trial.members.is_empty() {
                continue;
            }
            let (effect, mut news) = (outlook.effect_of(trial, trials), 0.0);
            outlook.apply(&trial.members, &effect);
            if trial.result().is_none() {
                let passes = beliefs.passes(&trial.members, trial.path.number);
                news = outlook.probes.worth(&trial.members, passes);
                outlook.probes.add(&trial.members, passes);
            }
            idle.extend((effect.gain == 0.0).then_some(index));
            (trials.all[index].settles, trials.all[index].shows) = (effect.gain, news);
        }
        // A trial may rest on one that was funded after it.
        for index in idle {
            let effect = outlook.effect_of(&trials.all[index], trials);
            outlook.apply(&trials.all[index].members, &effect);
            trials.all[index].settles = effect.gain;
        }
        outlook
    }

    pub fn effect_of(&self, trial: &Trial, trials: &Trials) -> Effect {
        let members = &trial.members[..];
        match trial.result() {
            _ if trial.missed > 0 => Effect::default(),
            None => self.effect_of_running(
                members,
                self.beliefs.passes(members, trial.path.number),
                trial.waits,
            ),
            Some(true) => self.effect(members, self.stands(members), NONE, trial.waits),
            Some(false) if trials.convicts(trial, self.beliefs) => {
                self.effect(members, NONE, self.accuses(members, self.stands(members)), 0)
            }
            // Others make no plans without it where that was a flake.
            Some(false) => {
                let fails = self.stands(members) & !self.beliefs.sound(members);
                Effect { accuses: self.accuses(members, fails), ..Effect::default() }
            }
        }
    }

    pub fn effect_of_running(&self, members: &[usize], passes: Worlds, waits: usize) -> Effect {
        // A flake's failure is no verdict.
        let (stands, fails) = (self.stands(members), !self.beliefs.sound(members));
        let mut accuses = self.accuses(members, stands & fails);
        if let [alone] = *members
            && self.is_old_suspect(alone)
        {
            accuses |=
                fails & !self.ends[alone] & sample(RACE_CHANCE, join(self.board.number(alone), 1));
        }
        self.effect(members, stands & passes, accuses, waits)
    }

    fn effect(&self, members: &[usize], passes: Worlds, accuses: Worlds, waits: usize) -> Effect {
        let weight = |member: usize| self.board.seats[member].weight;
        let lands = members[..self.must_land_first(members).max(waits)]
            .iter()
            .fold(passes, |worlds, &member| worlds & self.lands[member]);
        let landed = members
            .iter()
            .take_while(|_| lands != NONE)
            .map(|&member| weight(member) * share(lands & !self.ends[member]));
        let gain = landed.sum::<f64>()
            + WORTH_OF_A_BLAME * weight(members[members.len() - 1]) * share(accuses);
        Effect { lands, accuses, is_final: true, gain }
    }

    /// Of the worlds where a tree fails, those where its base lands and it is its head's turn.
    fn accuses(&self, members: &[usize], fails: Worlds) -> Worlds {
        let (base, head) = (&members[..members.len() - 1], members[members.len() - 1]);
        let mut worlds = base
            .iter()
            .fold(fails & !self.ends[head], |worlds, &member| worlds & self.lands[member]);
        for ahead in self.board.seats[head].ahead.ones() {
            worlds &= if worlds == NONE { break } else { self.ends[ahead] | self.yields[ahead] };
        }
        worlds
    }

    /// Whether nobody ahead of it stands between a suspect and its verdict.
    pub fn is_old_suspect(&self, request: usize) -> bool {
        self.beliefs.suspects[request]
            && self.board.seats[request].ahead.is_subset(&self.beliefs.suspects)
    }

    /// Where a tree of these is still the branch and some that are free to land.
    fn stands(&self, members: &[usize]) -> Worlds {
        let mut worlds = ALL;
        let (set, head) = (self.board.set_of(members), members[members.len() - 1]);
        for ahead in self.board.around(members, |seat| &seat.ahead).ones() {
            worlds &=
                if worlds == NONE { return NONE } else { self.yields[ahead] | self.lands[ahead] };
        }
        let mut others = self.landing.clone();
        others.difference_with(&set);
        for &member in [head].iter().chain(members) {
            // What lands after a member has no bearing on it.
            for other in others.intersection(&self.board.seats[member].overlaps) {
                let is_later = member != head && self.first[member] < self.first[other];
                worlds &= !self.lands[other] | if is_later { self.lands[member] } else { NONE };
            }
            if member == head {
                others.difference_with(&self.board.seats[head].overlaps);
            }
            if worlds == NONE || others.is_clear() {
                break;
            }
        }
        let is_blamed = |member: usize| self.ends[member] & !self.lands[member];
        let in_turn = members
            .windows(2)
            .map(|pair| (self.lands[pair[0]] | !self.lands[pair[1]]) & !is_blamed(pair[0]));
        in_turn.fold(worlds & !is_blamed(head), |worlds, own| worlds & own)
    }

    /// How many of the first cannot land in one push with the last.
    fn must_land_first(&self, members: &[usize]) -> usize {
        let batch = |member: &usize| self.board.seats[*member].batch;
        // A hotfix may pass a freeze, which nothing else in its push may.
        let is_apart = |member: &usize| {
            batch(member).lands_alone() || batch(member).priority == Priority::Hotfix
        };
        let alone = members
            .iter()
            .rposition(is_apart)
            .map_or(0, |place| (place + 1).min(members.len() - 1));
        alone.max(members.len().saturating_sub(self.board.facts.settings.max_batch))
    }

    /// How many of these a build would have to prove.
    pub fn size(&self, members: &[usize]) -> usize {
        members.iter().filter(|&&member| !self.on_their_way[member]).count().max(1)
    }

    pub fn is_changed_by(&self, members: &[usize], effect: &Effect) -> bool {
        let head = members[members.len() - 1];
        let settled = if effect.is_final { self.ends[head] } else { self.yields[head] };
        effect.lands & !self.lands[head] != NONE || effect.accuses & !settled != NONE
    }

    pub fn apply(&mut self, members: &[usize], effect: &Effect) {
        for &member in members {
            self.land(member, effect.lands);
        }

        let head = members[members.len() - 1];
        self.yields[head] |= effect.accuses;
        if effect.is_final {
            self.ends[head] |= effect.accuses;
        }
    }

    fn land(&mut self, request: usize, worlds: Worlds) {
        let worlds = worlds & !self.lands[request];
        if worlds != NONE {
            self.lands[request] |= worlds;
            self.ends[request] |= worlds;
            self.first[request] = self.first[request].min(self.landings.len());
            self.landing.insert(request);
            self.landings.push((request, worlds));
        }
    }
}
