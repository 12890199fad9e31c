//! Spends the budget on the builds that gain most.

use super::Plan;
use super::outlook::{Effect, Outlook};
use super::proposals::Opening;
use super::rates::LEAST_LEFT;
use super::trials::{Trial, Trials, key};
use super::worlds::{NONE, share};
use crate::{BatchState, Priority, Red};

/// A slot stays free sooner than go to a build that is worth less, in landings.
const LEAST_WORTH: f64 = 0.035;

/// To take a running build's slot, another has to be worth this many times as much, and this on top.
const PREEMPT_FACTOR: f64 = 4.0;
const PREEMPT_COST: f64 = 0.15;

/// How many requests get proposals made for each slot, once there is one worth funding.
const MOST_OPENINGS: usize = 8;

/// A red branch is built again after as long as it has been red, within these.
const SOONEST_RECHECK_MS: i64 = 1000;
const LATEST_RECHECK_MS: i64 = 300_000;

struct Proposal {
    members: Vec<usize>,
    effect: Effect,
    /// Its gain for the time that it takes.
    worth: f64,
    /// The trial that is this tree already. It gains more now that others are funded.
    existing: Option<usize>,
}

struct Funder<'a, 't> {
    outlook: Outlook<'a>,
    trials: &'a mut Trials<'t>,
    /// For each request, what it promised when its proposals were last made, and what they were worth.
    tried: Vec<(f64, f64)>,
    hotfixes: Vec<usize>,
}

/// `accused` is a request whose failure needs a control.
pub(super) fn fund<'a>(
    outlook: Outlook<'a>,
    trials: &'a mut Trials,
    accused: Option<usize>,
    plan: &mut Plan,
) {
    let (board, has_news) = (outlook.board, trials.has_changed() || !plan.notes.is_empty());
    let hotfixes = (0..board.seats.len())
        .filter(|&place| board.seats[place].batch.priority == Priority::Hotfix)
        .collect();
    let mut funder =
        Funder { outlook, trials, hotfixes, tried: vec![(0.0, 0.0); board.seats.len()] };
    funder.drop_useless();
    let red = board.facts.branch.red.as_ref();
    let due_ms = red.map_or(0, |Red { since_ms, checked_at_ms, .. }| {
        checked_at_ms + (checked_at_ms - since_ms).clamp(SOONEST_RECHECK_MS, LATEST_RECHECK_MS)
    });
    let is_checking = funder.trials.live().any(|trial| trial.path.is_control);
    match accused.filter(|_| !is_checking) {
        Some(_) if due_ms > board.facts.now_ms => plan.wake_at(due_ms),
        Some(head) if funder.trials.slots().0 > 0 => funder.trials.fund(board, head, Vec::new(), 0),
        _ => {}
    }
    if red.is_some() {
        return funder.look_for_a_fix();
    }
    funder.fund(has_news);
    if plan.lands.is_empty() && plan.again_at_ms.is_none() {
        funder.keep_moving();
    }
}

impl Funder<'_, '_> {
    fn drop_useless(&mut self) {
        let is_useless = |trial: &Trial| {
            trial.missed > 0 && trial.result().is_none() && trial.shows < LEAST_WORTH
        };
        self.trials.all.iter_mut().for_each(|trial| trial.is_dropped |= is_useless(trial));
    }

    /// Behind one slow build, quick ones would otherwise pile up results without end. Dropping some
    /// would only have them funded again.
    fn least_worth(&self) -> f64 {
        let settings = self.outlook.board.facts.settings;
        let results = self.trials.live().filter(|trial| trial.result().is_some()).count();
        if results > settings.window() + 2 * settings.budget() { 0.5 } else { LEAST_WORTH }
    }

    /// Whatever the outlook holds, a queue with nothing under way builds its first request.
    fn keep_moving(&mut self) {
        let (board, beliefs) = (self.outlook.board, self.outlook.beliefs);
        let is_decisive = |trial: &Trial| match trial.result() {
            None => true,
            Some(has_passed) => {
                trial.members == [0]
                    && trial.missed == 0
                    && (has_passed || self.trials.convicts(trial, beliefs))
            }
        };
        let is_idle = board.facts.branch.landings == 0
            && self.trials.slots() == (board.facts.settings.budget(), 0);
        if is_idle
            && board.seats.first().is_some_and(|first| first.batch.state == BatchState::Queued)
            && !self.trials.live().any(is_decisive)
        {
            self.trials.fund(board, 0, vec![0], 1);
        }
    }

    /// On a red branch a failure shows nothing, so each request gets one build of its own. The fix is
    /// likely among the newest.
    fn look_for_a_fix(&mut self) {
        let board = self.outlook.board;
        let mut untried = board.nobody();
        untried.insert_range(..);
        for trial in self.trials.all.iter_mut().filter(|trial| !trial.is_dropped) {
            match trial.members[..] {
                [] => {}
                [alone] if trial.missed == 0 => untried.remove(alone),
                _ => trial.is_dropped = trial.result().is_none(),
            }
        }
        let mut untried: Vec<_> = untried.ones().collect();
        untried.sort_by_key(|&place| {
            std::cmp::Reverse((board.seats[place].batch.priority, board.number(place)))
        });
        for request in untried.into_iter().take(self.trials.slots().0) {
            self.trials.fund(board, request, vec![request], 1);
        }
    }

    /// Only news is a reason to preempt. Otherwise each run could undo the one before it.
    fn fund(&mut self, has_news: bool) {
        let (mut free, mut stopping) = self.trials.slots();
        let least_worth = self.least_worth();
        let mut running = if has_news { self.running() } else { Vec::new() };
        loop {
            let victim =
                running.iter().position(|(_, index)| self.may_preempt(&self.trials.all[*index]));
            let least = match victim {
                _ if free + stopping > 0 => least_worth,
                Some(victim) => PREEMPT_FACTOR * running[victim].0 + PREEMPT_COST,
                None => return,
            };
            let Some(Proposal { members, effect, existing, .. }) =
                self.best(least, free + stopping)
            else {
                return;
            };
            if let Some(victim) = victim.filter(|_| free + stopping == 0 && existing.is_none())
                && let own = &self.trials.all[running[victim].1]
                && own.settles > 0.0
                && members.starts_with(&own.members)
            {
                // It rests on the very build that it would stop.
                running.remove(victim);
                continue;
            }
            self.outlook.apply(&members, &effect);
            members.iter().for_each(|&member| self.tried[member] = (0.0, 0.0));
            if let Some(index) = existing {
                running.retain(|(_, other)| *other != index);
                continue;
            }
            let passes = self.outlook.beliefs.passes(&members, self.trials.next_number());
            self.outlook.probes.add(&members, passes);
            if free > 0 {
                free -= 1;
                let size = self.outlook.size(&members);
                self.trials.fund(self.outlook.board, members[members.len() - 1], members, size);
            } else if stopping > 0 {
                // It starts when the slot is free, if it is still the best.
                stopping -= 1;
            } else if let Some(victim) = victim {
                self.trials.all[running.remove(victim).1].is_dropped = true;
            }
        }
    }

    /// Each running trial's gain for the time that it still takes, and its index. The least comes first.
    fn running(&self) -> Vec<(f64, usize)> {
        let Outlook { board, beliefs, .. } = self.outlook;
        let worth = |(index, trial): (usize, &Trial)| {
            let usual_ms = beliefs.rates.build_ms(trial.path.size).unwrap_or(f64::INFINITY);
            let left = (1.0 - trial.spent_ms(board.facts.now_ms) as f64 / usual_ms).max(LEAST_LEFT);
            ((trial.settles + trial.shows) / self.outlook.cost(trial.path.size) / left, index)
        };
        let is_running = |(_, trial): &(usize, &Trial)| {
            !trial.is_dropped && !trial.members.is_empty() && trial.result().is_none()
        };
        let mut running: Vec<_> =
            self.trials.all.iter().enumerate().filter(is_running).map(worth).collect();
        running.sort_by(|a, b| a.0.total_cmp(&b.0));
        running
    }

    /// A build that is likely to be needed gives way only to a hotfix that has none.
    fn may_preempt(&self, trial: &Trial) -> bool {
        trial.settles < 0.5
            || self.hotfixes.iter().any(|&hotfix| share(self.outlook.ends[hotfix]) < 0.5)
    }

    /// The best proposal that is worth more than `least`.
    fn best(&mut self, least: f64, slots: usize) -> Option<Proposal> {
        let (outlook, settings) = (&self.outlook, self.outlook.board.facts.settings);
        let waiting =
            outlook.ends.iter().filter(|&&ends| ends == NONE || share(ends) < 0.5).count();
        // A shared build is slower and likelier to fail, so it has to be needed.
        let batch = if waiting <= slots { 1 } else { settings.max_batch };
        // Lanes share builds as the backlog outgrows the budget.
        let strangers = (1.4 * waiting.saturating_sub(slots) as f64
            / (settings.budget() as f64).powf(1.1)) as usize;
        let promise = |opening: &Opening| {
            let (own, (before, worth)) =
                (opening.verdict + opening.news, self.tried[opening.request]);
            if own > before { own } else { own.min(worth) }
        };
        let mut openings: Vec<_> =
            outlook.openings().into_iter().map(|opening| (promise(&opening), opening)).collect();
        openings.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut best: Option<Proposal> = None;
        for (count, (promise, opening)) in openings.iter().enumerate() {
            let bar = best.as_ref().map_or(least, |best| best.worth);
            // A batch can gain many times what its first request promises.
            let is_first = count < 2 && *promise * batch as f64 > bar;
            if (!is_first && *promise <= bar)
                || (count >= MOST_OPENINGS && (best.is_some() || slots == 0))
            {
                break;
            }
            let proposals = outlook
                .proposals(opening, batch, strangers)
                .into_iter()
                .filter_map(|members| self.appraise(members));
            let own = proposals.max_by(|a, b| a.worth.total_cmp(&b.worth));
            self.tried[opening.request] =
                (opening.verdict + opening.news, own.as_ref().map_or(0.0, |own| own.worth));
            best = own.filter(|own| own.worth > bar).or(best);
        }
        best
    }

    fn appraise(&self, members: Vec<usize>) -> Option<Proposal> {
        let (outlook, key, mut copies) = (&self.outlook, key(self.outlook.board, &members), 0);
        let same = self
            .trials
            .all
            .iter()
            .enumerate()
            .filter(|(_, trial)| trial.key == key && trial.missed == 0 && !trial.is_dropped);
        for (index, trial) in same {
            let effect = outlook.effect_of(trial, self.trials);
            if outlook.is_changed_by(&members, &effect) {
                return Some(Proposal { members, effect, worth: f64::MAX, existing: Some(index) });
            }
            copies += if trial.result() == Some(true) { return None } else { 1 };
        }
        let passes = outlook.beliefs.passes(&members, self.trials.next_number());
        let effect = outlook.effect_of_running(&members, passes, 0);
        let worth = (effect.gain + outlook.probes.worth(&members, passes))
            / outlook.cost(outlook.size(&members));
        (copies <= outlook.board.facts.settings.retries).then_some(Proposal {
            members,
            effect,
            worth,
            existing: None,
        })
    }
}
