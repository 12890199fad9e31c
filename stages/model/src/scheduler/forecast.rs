//! What each request waits for, which builds matter to it, and when it is likely to land.

use super::beliefs::Beliefs;
use super::board::Board;
use super::outlook::Outlook;
use super::rates::LEAST_LEFT;
use super::trials::{Trial, Trials};
use super::worlds::share;
use super::{Memory, Plan, Queue, survey};
use crate::{BatchState, Candidate, Mode};

const MOST_BUILDS: usize = 5;

pub struct Forecast<'a> {
    pub batch: u64,
    pub wait: Wait,
    pub builds: Vec<Prospect<'a>>,
    /// That it lands at all.
    pub chance: f64,
    /// `None` before any build has been timed, and while the queue waits for a person.
    pub likely_at_ms: Option<i64>,
}

#[derive(Debug, PartialEq)]
pub enum Wait {
    Push,
    Resume,
    Thaw,
    Fix,
    Control,
    Retry,
    Build,
    Slot,
    Verdict,
    /// These batches, which are ahead of it.
    Others(Vec<u64>),
}

pub struct Prospect<'a> {
    pub candidate: Option<&'a Candidate>,
    pub members: Vec<u64>,
    pub result: Option<bool>,
    /// That it passes.
    pub chance: f64,
}

/// In the queue's order.
pub fn forecast<'a>(queue: &'a Queue<'a>, mut memory: Memory) -> Vec<Forecast<'a>> {
    let (board, mut trials) = survey(queue, &mut memory, &mut Plan::default());
    let beliefs = Beliefs::new(&board, &memory);
    let outlook = Outlook::of(&board, &beliefs, &mut trials, &[]);
    let mut own = vec![Vec::new(); board.seats.len()];
    for trial in trials.live().filter(|trial| trial.missed == 0) {
        trial.members.iter().for_each(|&member| own[member].push(trial));
    }
    let (mut forecasts, mut unfunded): (Vec<Forecast>, _) = (Vec::new(), 0);
    for (place, mut own) in own.into_iter().enumerate() {
        own.sort_by_key(|trial| {
            (trial.head != board.number(place), trial.settles == 0.0, trial.members.len())
        });
        let ahead: Vec<_> = board.seats[place].ahead.difference(&beliefs.suspects).collect();
        let chance = share(
            outlook.lands[place] | !(beliefs.bad[place] | beliefs.blamed_with(&ahead, place)),
        );
        let is_funded = share(outlook.lands[place]) > chance / 2.0;
        unfunded += usize::from(!is_funded);
        let after_ms = ahead.iter().filter_map(|&ahead| forecasts[ahead].likely_at_ms).max();
        let likely_at_ms = likely_at_ms(
            &outlook,
            place,
            own.iter().copied().filter(|_| is_funded),
            after_ms,
            unfunded,
        );
        let prospect = |trial: &&Trial<'a>| Prospect {
            candidate: trial.candidate,
            members: trial.members.iter().map(|&member| board.number(member)).collect(),
            result: trial.result(),
            chance: trial.result().map_or_else(|| share(beliefs.sound(&trial.members)), f64::from),
        };
        let (wait, builds) = (
            wait(&board, &trials, place, &own, &ahead),
            own.iter().take(MOST_BUILDS).map(prospect).collect(),
        );
        forecasts.push(Forecast { batch: board.number(place), wait, builds, chance, likely_at_ms });
    }
    forecasts
}

fn wait(board: &Board, trials: &Trials, place: usize, own: &[&Trial], ahead: &[usize]) -> Wait {
    let (facts, batch) = (board.facts, board.seats[place].batch);
    let has = |result| own.iter().any(|trial| trial.result() == result);
    let has_passed = own.iter().any(|trial| {
        trial.result() == Some(true) && (trial.head == batch.number || board.may_overtake)
    });
    let accusation =
        own.iter().filter_map(|trial| trial.candidate).find(|own| facts.accuses(own).is_some());
    match accusation {
        _ if batch.state == BatchState::Landing => Wait::Push,
        _ if facts.branch.mode == Mode::Paused => Wait::Resume,
        Some(_) if facts.branch.red.is_some() => Wait::Fix,
        _ if has_passed && thaw_ms(board, place).is_some() => Wait::Thaw,
        Some(_) if ahead.is_empty() && has(None) => Wait::Retry,
        Some(failed) if ahead.is_empty() && facts.blamable(failed).is_none() => Wait::Control,
        _ if has(None) && !has_passed => Wait::Build,
        _ if own.is_empty() && (ahead.is_empty() || trials.slots().0 == 0) => Wait::Slot,
        _ if ahead.is_empty() => Wait::Verdict,
        _ => Wait::Others(ahead.iter().map(|&ahead| board.number(ahead)).collect()),
    }
}

fn thaw_ms(board: &Board, place: usize) -> Option<i64> {
    let frozen = board.facts.settings.frozen(board.facts.now_ms)?;
    (!board.seats[place].batch.passes_freeze()).then_some(frozen.until_ms)
}

/// `unfunded` counts the requests up to this one that no build is likely to land.
fn likely_at_ms<'t>(
    outlook: &Outlook,
    place: usize,
    own: impl Iterator<Item = &'t Trial<'t>>,
    after_ms: Option<i64>,
    unfunded: usize,
) -> Option<i64> {
    let (facts, rates) = (outlook.board.facts, &outlook.beliefs.rates);
    let build_ms = rates
        .build_ms(1)
        .filter(|_| facts.branch.mode != Mode::Paused && facts.branch.red.is_none())?;
    let left_ms = |trial: &Trial| match (trial.result(), rates.build_ms(trial.path.size)) {
        (None, Some(usual_ms)) => {
            Some((usual_ms - trial.spent_ms(facts.now_ms) as f64).max(LEAST_LEFT * usual_ms))
        }
        (result, _) => (result == Some(true)).then_some(0.0),
    };
    let after_ms = after_ms.map_or(0, |at_ms| at_ms - facts.now_ms) as f64;
    let wait_ms = own
        .filter(|trial| trial.settles > 0.0)
        .filter_map(left_ms)
        .min_by(f64::total_cmp)
        .unwrap_or_else(|| {
            // A build lands a run of sound changes, and a lane gets as far as its next failure.
            let run = 1.0 / rates.bad();
            let pace =
                facts.settings.budget() as f64 * run.clamp(1.0, facts.settings.max_batch as f64);
            (build_ms * (1.0 + unfunded as f64 / pace)).max(after_ms + build_ms / run.min(pace))
        });
    Some(
        (facts.now_ms + wait_ms.max(after_ms) as i64)
            .max(thaw_ms(outlook.board, place).unwrap_or(0)),
    )
}
