//! Records what Runway made of a candidate, and schedules its build unless the result is known.

use merge_queue_common::endings::FAILURE_REASON;
use merge_queue_common::records::{self, Record};
use merge_queue_common::runner::Runner;
use merge_queue_common::runway::{ComposeResult, Composition};
use merge_queue_common::{Context, DONE, candidates, send, stage};
use merge_queue_model::{Blame, CandidateState};
use stagehost_sdk::{Delivery, Outcome, Result};

stage!("compose-signal" => ComposeSignal, publishes: ["build", "speculate", "conclude"], handle: handle);

fn handle(cx: &mut Context, _: &Delivery, result: ComposeResult) -> Result<Outcome> {
    let Some(mut candidate) = records::find_candidate(&result.id)? else { return DONE };
    let is_composing = candidate.state == CandidateState::Composing;
    if !is_composing && candidate.blame != Blame::Asked {
        return DONE;
    }
    candidates::observe_tip(cx, &result.known_tip, &result.tip)?;
    match result.outcome {
        _ if candidate.path.is_control && !result.tip.is_empty() => {
            candidate.commits = vec![result.tip];
            return Runner::of(cx)?.schedule(cx, candidate).and(DONE);
        }
        Composition::Composed if is_composing => {
            (candidate.commits, candidate.tree) = (result.commits, result.tree);
            let runner = Runner::of(cx)?;
            if candidate.commit() == candidate.commit_below(candidate.path.base.len()) {
                candidate.state = CandidateState::Empty;
            } else if let Some(build) = records::pass(&candidate.tree, &runner.settings()?)? {
                (candidate.state, candidate.build, candidate.settings) =
                    (CandidateState::Passed, build, runner.settings()?);
            } else {
                return runner.schedule(cx, candidate).and(DONE);
            }
        }
        Composition::Conflict if is_composing => {
            (candidate.state, candidate.commits, candidate.reason) =
                (CandidateState::Failed, result.commits, result.reason);
        }
        Composition::Confirmed if !is_composing => {
            candidate.blame = Blame::Confirmed;
            let conclude = send::conclude(cx, candidate.id.head, None, result.id);
            conclude.metadata.push((FAILURE_REASON.to_owned(), candidate.reason.clone()));
            return candidate.save().and(DONE);
        }
        Composition::Stale => candidate.state = CandidateState::Stale,
        _ => return DONE,
    }
    send::speculate(cx, Some(candidate.id.head));
    candidate.save().and(DONE)
}
