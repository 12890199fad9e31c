//! The work that pushes nothing: conflict checks, candidates, and confirming a failure.

use merge_queue_common::runway::{
    ComposeRequest, ComposeResult, Composition, MergeRequest, Setback, Tested,
};
use merge_queue_common::{Context, DONE, Payload, send};
use stagehost_sdk::{Delivery, Error, Outcome, Result};

use crate::cancellation::is_cancellation;
use crate::request::{self, Answer};
use crate::{NOW, Runway, Step};

/// A fault that outlasts this many attempts goes back to the caller. It may be peculiar to one change,
/// which must not block the others.
const ATTEMPTS: u32 = 3;

/// Checks the steps against the branch alone, not against other queued changes.
pub fn check(cx: &mut Context, delivery: &Delivery, request: MergeRequest) -> Result<Outcome> {
    let runway = Runway::of(cx)?;
    let as_of = |steps: &[Step], since_ms| -> Result<_> {
        Ok(match runway.merger.survey(steps, since_ms)? {
            (tip, None) => (tip.clone(), runway.apply(&tip, steps)?.1),
            refused => refused,
        })
    };
    let checked = || match request::steps_to_merge(&request, &runway.settings) {
        Err(refusal) => Ok((String::new(), Some(refusal))),
        Ok(steps) => match as_of(&steps, delivery.published_at_ms)? {
            // A refusal ends the request, so it must not rest on two hosts' clocks.
            (_, Some(_)) => as_of(&steps, NOW),
            passed => Ok(passed),
        },
    };
    let (tip, answer) = match lasting(checked(), delivery)? {
        Ok((tip, refusal)) => (tip, refusal.map_or(Answer::succeeded(Vec::new()), Answer::Failed)),
        Err(fault) => (String::new(), Answer::Setback(Setback::Refused, fault)),
    };
    request::answer(cx, delivery, request, tip, answer);
    DONE
}

/// Turns a cancel, or a fault that has had its attempts, into a message for the caller.
fn lasting<T>(result: Result<T>, delivery: &Delivery) -> Result<std::result::Result<T, String>> {
    match result {
        Err(Error(fault)) if fault.retry && delivery.attempt >= ATTEMPTS => Ok(Err(fault.reason)),
        Err(error) if is_cancellation(&error) => Ok(Err(error.0.reason)),
        other => other.map(Ok),
    }
}

pub fn compose(cx: &mut Context, delivery: &Delivery, request: ComposeRequest) -> Result<Outcome> {
    let runway = Runway::of(cx)?;
    let ComposeRequest { id, queue_name, steps, tip, confirm, known_tip } = request;
    let mut result = ComposeResult {
        id,
        queue_name,
        outcome: Composition::Stale,
        commits: Vec::new(),
        tree: String::new(),
        reason: String::new(),
        tip: String::new(),
        known_tip,
    };
    let steps = request::steps(&steps, &runway.settings);
    match (confirm, steps) {
        (Some(tested), steps) => {
            result.tip = runway.merger.tip()?;
            if still_fails(&runway, &tested, &result.tip, &steps.unwrap_or_default())? {
                result.outcome = Composition::Confirmed;
            }
        }
        (None, Err(refusal)) => {
            (result.outcome, result.reason) = (Composition::Conflict, refusal.reason)
        }
        (None, Ok(_)) if !runway.merger.has(&tip)? => result.tip = runway.merger.tip()?,
        (None, Ok(steps)) => {
            let Ok((applied, refusal)) = lasting(runway.apply(&tip, &steps), delivery)? else {
                send::to(cx, &delivery.partition, None, Payload::ComposeSignal(result));
                return DONE;
            };
            result.tree = applied.last().map(|last| last.tree.clone()).unwrap_or_default();
            result.commits = applied.into_iter().map(|applied| applied.commit).collect();
            (result.outcome, result.reason) = match refusal {
                Some(refusal) => (Composition::Conflict, refusal.reason),
                None => (Composition::Composed, String::new()),
            };
        }
    }
    send::to(cx, &delivery.partition, None, Payload::ComposeSignal(result));
    DONE
}

fn still_fails(runway: &Runway, tested: &Tested, tip: &str, steps: &[Step]) -> Result<bool> {
    if tested.tip == tip {
        Ok(true)
    } else if tested.commit.is_empty() {
        Ok(runway.apply(tip, steps)?.1.is_some())
    } else {
        runway.moved_elsewhere(tested, tip, steps, &[(&tested.tip, &tested.commit)])
    }
}
