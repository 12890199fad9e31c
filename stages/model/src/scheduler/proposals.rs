//! Trees that may be worth building for a request.

use super::outlook::{Outlook, WORTH_OF_A_BLAME};
use super::worlds::{ALL, NONE, Worlds, share};
use crate::BatchState;

/// Bounds the size of a candidate's record, and the work of composing it.
const MOST_MEMBERS: usize = 128;

/// A slow build costs more than its slot, as everything in it waits too.
const COST_OF_TIME: f64 = 1.3;

/// Half a world, so that a long batch is not picked for its luck in one.
const LUCK: f64 = 0.002;

/// A request that the funded builds leave something to settle for.
pub(super) struct Opening {
    pub request: usize,
    /// Where a build could end it.
    worlds: Worlds,
    /// About the most that a build of it alone can gain by a verdict, and by what it shows.
    pub verdict: f64,
    pub news: f64,
}

impl Outlook<'_> {
    pub fn openings(&self) -> Vec<Opening> {
        // For each lane, where all so far have landed or made way.
        let mut lanes = vec![ALL; self.board.lane_count];
        let mut openings = Vec::new();
        for (request, seat) in self.board.seats.iter().enumerate() {
            let (open, bad) = (!self.ends[request], self.beliefs.bad[request]);
            let worlds = seat.lanes.iter().fold(open, |own, &lane| own & lanes[lane]);
            seat.claims
                .iter()
                .for_each(|&lane| lanes[lane] &= self.lands[request] | self.yields[request]);
            let worth = || share(worlds & !bad) + WORTH_OF_A_BLAME * share(worlds & bad);
            let verdict = if worlds == NONE { 0.0 } else { seat.weight * worth() };
            let news = if open == NONE { 0.0 } else { self.probes.promise(request) };
            if verdict + news > 0.0 {
                openings.push(Opening { request, worlds, verdict, news });
            }
        }
        openings
    }

    /// `strangers` is how many from other lanes may share a build with it, and `batch` how many in all.
    pub fn proposals(&self, opening: &Opening, batch: usize, strangers: usize) -> Vec<Vec<usize>> {
        let (request, mut proposals) = (opening.request, Vec::new());
        let (mut line, worlds) = self.likeliest_line(
            request,
            if opening.worlds == NONE { !self.ends[request] } else { opening.worlds },
        );
        line.push(request);
        if opening.worlds != NONE && batch > 1 {
            proposals.extend(self.batch(line.clone(), worlds, batch, strangers));
        }
        if opening.news > 0.0 {
            let is_open = |other: usize| self.board.seats[other].batch.state == BatchState::Queued;
            proposals.push(self.probes.propose(
                request,
                self.board.facts.settings.max_batch,
                strangers,
                is_open,
            ));
        }
        if line.len() > 1 && self.is_old_suspect(request) {
            proposals.push(vec![request]);
        }
        proposals.push(line);
        proposals.retain(|members| members.len() <= MOST_MEMBERS);
        proposals
    }

    /// Those that most likely land before the request, in these worlds; and the worlds where they do.
    fn likeliest_line(&self, request: usize, mut worlds: Worlds) -> (Vec<usize>, Worlds) {
        let (mut line, mut asked) = (self.board.nobody(), self.board.set_of(&[request]));
        let mut pending = vec![request];
        while let Some(member) = pending.pop() {
            for other in self.landing.intersection(&self.board.seats[member].overlaps) {
                if (member != request && self.first[other] > self.first[member]) || asked.put(other)
                {
                    continue;
                }
                let [with, without] = [worlds & self.lands[other], worlds & !self.lands[other]];
                if with.count() >= without.count() {
                    line.insert(other);
                    pending.push(other);
                }
                worlds = if line[other] { with } else { without };
            }
        }
        let world = worlds.one();
        let in_order =
            self.landings.iter().filter(|(other, own)| *own & world != NONE && line[*other]);
        (in_order.map(|(other, _)| *other).collect(), worlds)
    }

    /// Adds waiting requests for as long as that raises how many land for the time spent.
    fn batch(
        &self,
        mut members: Vec<usize>,
        worlds: Worlds,
        most: usize,
        mut strangers: usize,
    ) -> Option<Vec<usize>> {
        let (seats, start) = (&self.board.seats, members.len());
        let (mut worlds, mut weight) =
            (worlds & self.beliefs.sound(&members), seats[members[start - 1]].weight);
        let landing = start - self.size(&members);
        let value = |worlds: Worlds, weight: f64, count| {
            (share(worlds) - LUCK) * weight / self.cost(count - landing)
        };
        let (mut latest, mut set) = (value(worlds, weight, start), self.board.set_of(&members));
        let mut best = (latest, start);
        let mut near = self.board.around(&members[start - 1..], |seat| &seat.overlaps);
        // In a single lane, nobody gets past one that is left out and does not yield.
        let mut obstacle = None;
        for (next, seat) in seats.iter().enumerate() {
            let is_blocked = self.board.lane_count == 1 && obstacle.is_some_and(|own| !set[own]);
            if is_blocked || members.len() + 1 - start >= most || latest <= 0.7 * best.0 {
                break;
            } else if set[next] || !(near[next] || strangers > 0) {
                continue;
            }
            let (mut fits, count) = (worlds & !self.ends[next], worlds.count());
            let is_enough = |own: Worlds| 2 * own.count() > count;
            let may_skip = is_enough(worlds & self.yields[next]);
            let is_doubtful = |fails| may_skip && share(fails) > 0.5;
            obstacle = (!may_skip).then_some(next);
            if !is_enough(fits) || is_doubtful(self.beliefs.bad[next]) {
                continue;
            }
            for ahead in seat.ahead.difference(&set) {
                fits &= if is_enough(fits) { self.yields[ahead] } else { break };
            }
            for other in self.landing.intersection(&seat.overlaps).filter(|&other| !set[other]) {
                fits &= if is_enough(fits) { !self.lands[other] } else { break };
            }
            if !is_enough(fits) {
                continue;
            }
            let fails = self.beliefs.bad[next] | self.beliefs.clashes(&members, next);
            if share(fails) > 0.9
                || is_doubtful(self.beliefs.bad[next] | self.beliefs.blamed_with(&members, next))
            {
                continue;
            }
            strangers -= usize::from(!near[next]);
            (worlds, weight) = (fits & !fails, weight + seat.weight);
            members.push(next);
            set.insert(next);
            near.union_with(&seat.overlaps);
            latest = value(worlds, weight, members.len());
            if latest > best.0 {
                best = (latest, members.len());
            }
        }
        members.truncate(best.1);
        (best.1 > start).then_some(members)
    }

    /// Of a build of this many, against a build of one.
    pub fn cost(&self, members: usize) -> f64 {
        (members as f64).powf(self.beliefs.rates.growth() * COST_OF_TIME)
    }
}
