//! Checks the scheduler's land verdict, groups the requests that it covers, and asks Runway to push.
//! A queue with a code host asks that for clearance first.

use std::time::Duration;

use merge_queue_common::candidates::{self, Review};
use merge_queue_common::forge::Clearance;
use merge_queue_common::messages::{Merge, Validate};
use merge_queue_common::records::{self, Record};
use merge_queue_common::runway::MergeRequest;
use merge_queue_common::{Context, DONE, Payload, landing, send, stage};
use merge_queue_model::{Batch, BatchState, Landing, ids};
use stagehost_sdk::{Delivery, Outcome, Result};

stage!("submitqueue-land" => SubmitqueueLand, publishes: ["runway-merge", "clearance", "validate", "speculate", "log"], handle: handle);

const RECHECK_POLL_INTERVAL: Duration = Duration::from_millis(250);

fn handle(cx: &mut Context, delivery: &Delivery, merge: Merge) -> Result<Outcome> {
    let mut head = records::named_batch(cx, &merge.id)?;
    if head.state != BatchState::Queued {
        return DONE;
    }
    // A refused verdict counts too, so that the next one has a new id.
    head.attempts += 1;
    let review = Review::of(cx, &head, &merge.candidate)?;
    let proof = review
        .as_ref()
        .and_then(|review| Some((review, review.facts().landable(&review.candidate)?)));
    let Some((review @ Review { candidate, branch, batches, settings, .. }, proof)) = proof else {
        send::speculate(cx, Some(head.number));
        return head.save().and(DONE);
    };
    let unchecked_ids = request_rechecks(cx, delivery, &proof.members)?;
    if !unchecked_ids.is_empty() {
        let reason = format!("`validate` has yet to check {} again", unchecked_ids.join(", "));
        return Ok(Outcome::Hold(RECHECK_POLL_INTERVAL, reason));
    }

    for member in proof.members.iter().map(|member| &batches[member]) {
        // While the remote keeps refusing, the summary stays on its words.
        if member.refusal.is_none() {
            landing::announce(cx, &head, member, candidate);
        }
        let landing = (member.number == head.number).then(|| Landing {
            members: proof.members.clone(),
            candidate: candidate.id,
            unknown: Default::default(),
        });
        Batch { state: BatchState::Landing, landing, ..member.clone() }.save()?;
    }
    let mut branch = branch.clone();
    branch.landings += 1;
    branch.save()?;

    let tested = Some(review.tested(cx, &proof));
    let (steps, attempt) = (candidates::steps(cx, &proof.members)?, head.attempts);
    let (id, queue_name) = (merge.id, cx.scope.clone());
    let request = MergeRequest {
        id,
        queue_name: queue_name.clone(),
        steps,
        tested,
        attempt,
        known_tip: branch.tip,
    };
    if settings.forge.is_some() {
        let clearance = Clearance { merge: Some(request), objection: None };
        send::to_forge(cx, &queue_name, Payload::Clearance(clearance));
    } else {
        landing::ask_runway(cx, request);
    }
    DONE
}

/// Asks `validate` to check each of `members` that needs it, once for this delivery. Returns the ids of
/// the requests whose check has not passed yet.
fn request_rechecks(cx: &mut Context, delivery: &Delivery, members: &[u64]) -> Result<Vec<String>> {
    let recheck_id = delivery.offset.to_string();
    let mut unchecked_ids = Vec::new();
    for &member in members {
        let request = records::request(records::batch(member)?.request)?;
        if request.recheck_id.is_some_and(|passed_id| passed_id != recheck_id) {
            let id = ids::request(&cx.scope, request.number);
            let payload = Payload::Validate(Validate { id: id.clone(), queue: cx.scope.clone() });
            let envelope = send::to(cx, &id, Some(&recheck_id), payload);
            envelope.metadata.push((landing::RECHECK_ID.to_owned(), recheck_id.clone()));
            unchecked_ids.push(id);
        }
    }
    Ok(unchecked_ids)
}
