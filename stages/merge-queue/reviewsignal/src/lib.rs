//! Acts on what a code host says of a request: lets it in, lets it land, or ends it.

use merge_queue_common::forge::{Clearance, Review, Ruling};
use merge_queue_common::records::{self, Record};
use merge_queue_common::runway::{ChangeDetail, MergeRequest, MergeResult, Setback};
use merge_queue_common::{Context, DONE, Payload, check_queue, endings, history, landing, send};
use merge_queue_model::{BatchState, Detail, RequestState};
use stagehost_sdk::{Delivery, Outcome, Result};

stagehost_sdk::stage!(
    merge_queue_common::contract,
    consumes: ["review", "clearance-signal"],
    publishes: ["merge-conflict-check", "runway-merge", "cancel", "speculate", "buildsignal", "conclude", "log", "hook"],
    handle: handle,
);

fn handle(cx: &mut Context, delivery: &Delivery, payload: Payload) -> Result<Outcome> {
    check_queue(delivery, &payload)?;
    match payload {
        Payload::Review(review) => heed(cx, delivery, review)?,
        Payload::ClearanceSignal(Clearance { merge: Some(merge), objection }) => {
            clear(cx, delivery, merge, objection)?
        }
        _ => {}
    }
    DONE
}

fn heed(cx: &mut Context, delivery: &Delivery, review: Review) -> Result<()> {
    let mut request = records::named_request(cx, &review.id)?;
    let is_outside = request.state == RequestState::Started && request.details.is_empty();
    let (ending, error, metadata) = match review.ruling {
        Ruling::Waiting if is_outside => {
            let entry = history::status(cx, request.number, "validating").error(&review.reason);
            entry.occurrence(&delivery.offset.to_string()).log();
            return Ok(());
        }
        Ruling::Admitted if is_outside => {
            let detail = |ChangeDetail { message, head_ref }| Detail { message, head_ref };
            request.details = review.details.into_iter().map(detail).collect();
            request.details.resize_with(request.uris.len(), Detail::default);
            request.save()?;
            return send::check(cx, request, 0).map(drop);
        }
        Ruling::Withdrawn => (RequestState::Cancelled, "", None),
        Ruling::Refused => (RequestState::Error, &*review.reason, None),
        Ruling::Merged => {
            (RequestState::Landed, "", Some(("revision".to_owned(), review.reason.clone())))
        }
        _ => return Ok(()),
    };
    match request.batch.map(records::batch).transpose()? {
        _ if request.state.is_terminal() => return Ok(()),
        // The landing decides. If it falls through, the next clearance hears this again.
        Some(batch) if !matches!(batch.state, BatchState::Creating | BatchState::Queued) => {
            return Ok(());
        }
        _ if ending == RequestState::Cancelled => {
            send::cancel(cx, request.number, review.reason);
            return Ok(());
        }
        // Not as `Succeeded` even if it was merged: the candidates that hold it are not on the branch.
        Some(mut batch) => endings::leave_queue(cx, &mut batch, BatchState::Failed)?,
        None => {}
    }
    endings::end_request(cx, request, ending, error, metadata.as_slice())
}

fn clear(
    cx: &mut Context,
    delivery: &Delivery,
    merge: MergeRequest,
    objection: Option<Review>,
) -> Result<()> {
    let head = records::named_batch(cx, &merge.id)?;
    let Some(under_way) = landing::under_way(&head, merge.attempt) else { return Ok(()) };
    let members: Vec<_> =
        under_way.members.iter().map(|&own| records::batch(own)).collect::<Result<_>>()?;
    let failure = landing::failure(&merge);
    match objection {
        None if !members.iter().any(|member| member.cancel_waits) => {
            landing::ask_runway(cx, merge);
            Ok(())
        }
        Some(Review { ruling: Ruling::Waiting, reason, .. }) => landing::settle(
            cx,
            &head,
            &MergeResult { setback: Setback::Refused, reason, ..failure },
        ),
        objection => {
            landing::settle(cx, &head, &MergeResult { setback: Setback::TipMoved, ..failure })?;
            objection.map_or(Ok(()), |review| heed(cx, delivery, review))
        }
    }
}
