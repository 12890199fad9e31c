//! Which of the verdicts that the results allow to propose now.

use fixedbitset::FixedBitSet;

use super::Plan;
use super::beliefs::Beliefs;
use super::board::Board;
use super::trials::{Trial, Trials};
use crate::{BatchState, Blame};

/// A pass waits for the older builds that it would outdate if they promise this much of what it does.
const PATIENCE: f64 = 0.8;

/// Nothing else wakes the queue when a reload lifts a freeze.
const WHILE_FROZEN_MS: i64 = 5000;

#[derive(Default)]
pub(super) struct Decided {
    /// Those proposed for landing, in order.
    pub landing: Vec<usize>,
    /// One whose failure may be the branch's.
    pub accused: Option<usize>,
}

pub(super) fn decide(
    board: &Board,
    beliefs: &Beliefs,
    trials: &Trials,
    plan: &mut Plan,
) -> Decided {
    let (facts, mut decided) = (board.facts, Decided::default());
    let standing = |result| {
        trials.live().filter(move |trial| {
            trial.missed == 0 && !trial.members.is_empty() && trial.result() == result
        })
    };
    // Whatever moves the branch in their lanes has to wait for these.
    let mut ending = board.nobody();
    ending.extend(
        (0..board.seats.len())
            .filter(|&place| board.seats[place].batch.state == BatchState::Landing),
    );

    let mut blamed = board.nobody();
    let mut accusing: Vec<_> =
        standing(Some(false)).filter(|trial| trial.members.len() == 1).collect();
    accusing.sort_by_key(|trial| (trial.members[0], trial.path.number));
    for own in accusing.chunk_by(|one, other| one.head == other.head) {
        let (head, seat) = (own[0].members[0], &board.seats[own[0].members[0]]);
        // One ahead of it may be what it needs.
        let is_its_turn = seat.ahead.ones().all(|ahead| blamed[ahead] || beliefs.suspects[ahead])
            && seat.overlaps.is_disjoint(&ending);
        // The first of several may have begun just as the branch broke, beside a build that still passed.
        let later = &own[usize::from(own.len() > 1)..];
        let failures = || {
            later
                .iter()
                .filter_map(|trial| trial.candidate)
                .filter(|own| facts.accuses(own).is_some())
        };
        if !is_its_turn || failures().next().is_none() {
            continue;
        }
        let is_convicted = later.iter().any(|trial| trials.convicts(trial, beliefs));
        match failures().find(|own| facts.blamable(own).is_some()) {
            Some(proof) if is_convicted => {
                blamed.insert(head);
                plan.blames.extend((proof.blame != Blame::Asked).then_some(proof.id));
            }
            // Beside the retry if there is room, and otherwise only once it is needed.
            None if is_convicted || trials.slots().0 > 1 || facts.branch.red.is_some() => {
                decided.accused = decided.accused.or(Some(head))
            }
            _ => {}
        }
    }
    ending.union_with(&blamed);

    let mut passed: Vec<_> = standing(Some(true)).collect();
    passed.sort_by_key(|trial| std::cmp::Reverse(trial.members.len()));
    for (trial, candidate) in passed.into_iter().filter_map(|trial| Some((trial, trial.candidate?)))
    {
        let members = &trial.members;
        let near = board.around(members, |seat| &seat.overlaps);
        let is_free = near.is_disjoint(&ending) && members.iter().all(|&member| !ending[member]);
        if !is_free
            || facts.landable(candidate).is_none()
            || !is_its_turn(board, beliefs, trials, trial, &near)
        {
            continue;
        }
        match members.iter().map(|&member| board.seats[member].batch.not_before_ms).max() {
            Some(due_ms) if due_ms > facts.now_ms => plan.wake_at(due_ms),
            _ => {
                plan.lands.push(candidate.id);
                decided.landing.extend(members);
            }
        }
        ending.extend(members.iter().copied());
    }
    if let Some(frozen) = facts.settings.frozen(facts.now_ms).filter(|_| !board.seats.is_empty()) {
        plan.wake_at(frozen.until_ms.min(facts.now_ms + WHILE_FROZEN_MS));
    }
    decided
}

fn is_its_turn(
    board: &Board,
    beliefs: &Beliefs,
    trials: &Trials,
    passed: &Trial,
    near: &FixedBitSet,
) -> bool {
    let ahead = board.around(&passed.members, |seat| &seat.ahead);
    if board.facts.branch.red.is_some() || passes_whatever_happens(trials, passed, &ahead) {
        return true;
    } else if !ahead.ones().all(|place| beliefs.suspects[place]) {
        return false;
    }
    let mut own: f64 = passed.members.iter().map(|&member| board.seats[member].weight).sum();
    let mut lost = 0.0;
    for other in trials.live().filter(|other| other.missed == 0 && other.result().is_none()) {
        if other.members.starts_with(&passed.members) {
            own += other.settles;
        } else if other.path.number < passed.path.number
            && other.members.iter().any(|&member| near[member])
        {
            lost += other.settles;
        }
    }
    lost <= PATIENCE * own || !board.may_overtake
}

/// Whether a request has passed with and without each of those ahead of it.
fn passes_whatever_happens(trials: &Trials, passed: &Trial, ahead: &FixedBitSet) -> bool {
    let count = ahead.count_ones(..);
    if passed.members.len() > 1 || !(1..16).contains(&count) {
        return false;
    }
    let own = trials.live().filter(|trial| {
        trial.head == passed.head && trial.missed == 0 && trial.result() == Some(true)
    });
    let assumed = |trial: &Trial| {
        ahead.ones().map(|place| trial.members.contains(&place)).collect::<Vec<_>>()
    };
    own.map(assumed).collect::<std::collections::BTreeSet<_>>().len() == 1 << count
}
