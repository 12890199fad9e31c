//! Decides whether a request's pull requests may land: before it enters the queue, whenever one of them
//! changes, and once more just before the push.

mod admission;
mod clearance;
mod examination;
mod markdown;
mod push_checks;
mod retarget;
mod service;
mod workflows;

use forge_common::records::Tracked;
use forge_common::{Forge, Step, Stop, millis, outcome, tell, with_forge};
use merge_queue_common::forge::{Clearance, Review, Ruling};
use merge_queue_common::{Context, DONE, Payload, settings_of};
use stagehost_sdk::{Delivery, Outcome, Result, state};

use self::admission::{Case, Finding, new_review};
use self::retarget::Retarget;

stagehost_sdk::stage!(
    merge_queue_common::contract,
    consumes: ["review-nudge", "clearance"],
    publishes: ["review", "clearance-signal"],
    handle: handle,
);

const NO_FORGE: &str = "the queue lost its `forge` before this was admitted; queue it again";

fn handle(cx: &mut Context, delivery: &Delivery, payload: Payload) -> Result<Outcome> {
    if let Payload::Clearance(Clearance { merge: Some(merge), .. }) = payload {
        return clearance::answer_clearance(cx, merge);
    }
    let id = &delivery.partition;
    let Some(request) = Tracked::find(id)? else { return close_case(cx, id) };
    let Some(forge) = Forge::of(&request.queue, cx.now_ms)? else {
        if settings_of(&request.queue)?.forge.is_none() && !Case::of(id, cx.now_ms)?.is_admitted {
            let refusal = new_review(&request, Ruling::Refused, NO_FORGE);
            tell(cx, &request.queue, id, Payload::Review(refusal));
        }
        return DONE;
    };
    let before = Case::of(id, cx.now_ms)?;
    let mut case = before.clone();
    let step = watch(cx, &forge, &request, &mut case);
    if let Some(reason) =
        step.as_ref().err().and_then(Stop::reason).filter(|own| *own != case.waits_for)
    {
        case.waits_for = reason.to_owned();
        let review = new_review(&request, Ruling::Waiting, reason);
        tell(cx, &request.queue, id, Payload::Review(review));
    }
    if case != before {
        state::put(&Case::key(id), &case)?;
    }
    outcome(step, forge.settings.poll)
}

fn watch(cx: &mut Context, forge: &Forge, request: &Tracked, case: &mut Case) -> Step<()> {
    let review = match admission::judge(forge, request, case)? {
        Finding::Ready(_) if case.is_admitted => return Ok(()),
        Finding::Ready(pulls) => {
            let details: Vec<_> = pulls
                .iter()
                .map(|pull| admission::detail(forge, request, pull))
                .collect::<Step<_>>()?;
            case.is_admitted = true;
            case.has_movable_head = details.iter().any(|detail| !detail.head_ref.is_empty());
            Review { details, ..new_review(request, Ruling::Admitted, "") }
        }
        // Not all that it may wait for shows in a sweep. The longer it has waited, the less that is looked for.
        Finding::Unready(reason) => {
            let longest_ms = millis(forge.own.sweep) * 5;
            let delay_ms =
                ((cx.now_ms - case.since_ms) / 10).min(longest_ms).max(millis(forge.settings.poll));
            return forge_common::wait_until(cx.now_ms + delay_ms, cx.now_ms, &reason);
        }
        Finding::Over(ruling, reason) => new_review(request, ruling, &reason),
    };
    tell(cx, &request.queue, &request.id, Payload::Review(review));
    Ok(())
}

/// Completes or undoes the retargeting that request `id` planned, and deletes its record.
fn close_case(cx: &mut Context, id: &str) -> Result<Outcome> {
    let dependents = Case::of(id, cx.now_ms)?.dependents;
    if !dependents.is_empty() {
        let outcome = with_forge(cx, |_, forge| {
            dependents.iter().try_for_each(|number| Retarget::finish(forge, *number, id))
        })?;
        if !matches!(outcome, Outcome::Done) {
            return Ok(outcome);
        }
    }
    state::delete(&Case::key(id))?;
    DONE
}
