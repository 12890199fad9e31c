//! What follows from Runway's answer to a landing.

use merge_queue_model::{Batch, BatchState, Candidate, CandidateState, Landing, ids};
use stagehost_sdk::Result;

use crate::endings::{self, FAILURE_REASON};
use crate::records::{self, Record};
use crate::runway::{MergeRequest, MergeResult, Outcome, Setback};
use crate::{Context, Payload, history, send};

/// The metadata key that marks a `validate` message as a recheck before a landing. Its value is the
/// recheck's id.
pub const RECHECK_ID: &str = "recheck_id";

const LONGEST_BACKOFF_MS: i64 = 30_000;

/// Logs that a member of `head`'s landing is on its way.
pub fn announce(cx: &mut Context, head: &Batch, member: &Batch, candidate: &Candidate) {
    cx.join_trace(&member.trace);
    let entry = history::status(cx, member.request, "speculated").in_attempt(head);
    entry.with("build_id", &candidate.build).with("build_url", &candidate.build_url).log();
    history::status(cx, member.request, "landing").in_attempt(head).log();
}

/// The batch's landing, if it is that attempt.
pub fn under_way(head: &Batch, attempt: i32) -> Option<&Landing> {
    head.landing
        .as_ref()
        .filter(|_| head.state == BatchState::Landing && [0, head.attempts].contains(&attempt))
}

/// An answer to `request` that says only that it failed.
pub fn failure(request: &MergeRequest) -> MergeResult {
    MergeResult {
        id: request.id.clone(),
        outcome: Outcome::Failed,
        reason: String::new(),
        steps: Vec::new(),
        queue_name: request.queue_name.clone(),
        tip: String::new(),
        attempt: request.attempt,
        known_tip: request.known_tip.clone(),
        setback: Setback::NoSetback,
        failed_step_id: String::new(),
        pushed_onto: String::new(),
    }
}

pub fn ask_runway(cx: &mut Context, request: MergeRequest) {
    send::in_order(cx, Some(&format!("{}/{}", request.id, request.attempt)), |_| {
        Payload::RunwayMerge(request)
    });
}

/// Does nothing unless the result answers the landing that is under way.
pub fn settle(cx: &mut Context, head: &Batch, result: &MergeResult) -> Result<()> {
    let Some(landing) = under_way(head, result.attempt) else { return Ok(()) };
    let mut branch = records::branch()?;
    branch.landings = branch.landings.saturating_sub(1);
    let candidate = records::candidate(landing.candidate)?;
    match candidate.as_ref().filter(|_| !result.pushed_onto.is_empty()) {
        Some(candidate) => {
            branch.move_unproved(&result.pushed_onto, cx.now_ms);
            branch.land(candidate, &result.tip, cx.now_ms);
        }
        None => branch.move_unproved(&result.tip, cx.now_ms),
    }
    branch.save()?;

    let members: Vec<Batch> =
        landing.members.iter().map(|&member| records::batch(member)).collect::<Result<_>>()?;
    match (result.outcome, result.setback) {
        (Outcome::Succeeded, _) => {
            succeed(cx, head, members, &candidate.unwrap_or_default(), result)
        }
        (_, Setback::NoSetback) => fail(cx, head, members, result),
        (_, setback) => {
            if let Some(mut candidate) = candidate.filter(|_| setback == Setback::TipMoved) {
                candidate.state = CandidateState::Stale;
                candidate.save()?;
            }
            let refusal = (setback != Setback::TipMoved).then_some(&*result.reason);
            members.into_iter().try_for_each(|member| requeue(cx, head, member, refusal))
        }
    }
}

fn succeed(
    cx: &mut Context,
    head: &Batch,
    members: Vec<Batch>,
    candidate: &Candidate,
    result: &MergeResult,
) -> Result<()> {
    for mut member in members {
        member.build_ms = candidate.solo_build_ms().filter(|_| member.number == head.number);
        if member.refusal.take().is_some() {
            announce(cx, head, &member, candidate);
        }
        let id = ids::request(&cx.scope, member.request);
        let steps = result.steps.iter().filter(|step| step.step_id == id);
        member.revisions =
            steps.flat_map(|step| &step.outputs).map(|output| output.id.clone()).collect();
        endings::leave_queue(cx, &mut member, BatchState::Succeeded)?;
    }
    send::conclude(cx, head.number, Some("landed"), String::new());
    Ok(())
}

/// Fails the member that Runway names. If it names none of several, each tries again alone.
fn fail(cx: &mut Context, head: &Batch, members: Vec<Batch>, result: &MergeResult) -> Result<()> {
    let culprit = ids::request_number(&cx.scope, &result.failed_step_id);
    let reason = if result.reason.is_empty() { "land failed" } else { &result.reason };
    let is_unclear = culprit.is_none() && members.len() > 1;
    for mut member in members {
        member.failed_in_group |= is_unclear;
        if is_unclear || culprit.is_some_and(|culprit| culprit != member.request) {
            requeue(cx, head, member, None)?;
            continue;
        }
        member.landing = None;
        endings::leave_queue(cx, &mut member, BatchState::Failed)?;
        let reason = reason[..reason.floor_char_boundary(4096)].to_owned();
        let conclude = send::conclude(cx, member.number, Some("landed"), String::new());
        conclude.metadata.push((FAILURE_REASON.to_owned(), reason));
    }
    Ok(())
}

/// Sends a member back to speculating, where a waiting cancel takes effect.
fn requeue(cx: &mut Context, head: &Batch, mut member: Batch, refusal: Option<&str>) -> Result<()> {
    member.landing = None;
    if member.cancel_waits {
        return endings::withdraw(cx, &mut member);
    }
    // A remote that goes on refusing in the same words adds nothing to the history.
    if refusal.is_none() || refusal != member.refusal.as_deref() {
        let entry = history::status(cx, member.request, "speculating").in_attempt(head);
        entry.error(refusal.unwrap_or_default()).log();
    }
    if refusal.is_some() {
        member.not_before_ms =
            cx.now_ms + (500 << head.attempts.clamp(1, 6)).min(LONGEST_BACKOFF_MS);
    }
    (member.state, member.refusal) = (BatchState::Queued, refusal.map(str::to_owned));
    send::speculate(cx, Some(member.number));
    member.save()
}
