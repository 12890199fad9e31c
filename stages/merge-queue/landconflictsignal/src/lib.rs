//! Lets a request go on if it applies to the branch, and ends it if not.

use merge_queue_common::messages::Batch;
use merge_queue_common::records::{self, Record};
use merge_queue_common::runway::{self, MergeResult};
use merge_queue_common::{Context, DONE, Payload, candidates, endings, history, send, stage};
use merge_queue_model::{RequestState, ids};
use stagehost_sdk::{Delivery, Outcome, Result};

stage!(
    "merge-conflict-check-signal" => MergeConflictCheckSignal,
    publishes: ["batch", "merge-conflict-check", "speculate", "log", "hook"],
    handle: handle,
);

const RECHECK_DELAY_MS: u32 = 5000;

fn handle(cx: &mut Context, _: &Delivery, result: MergeResult) -> Result<Outcome> {
    let mut request = records::named_request(cx, &result.id)?;
    if request.state != RequestState::Started {
        return DONE;
    }
    candidates::observe_tip(cx, &result.known_tip, &result.tip)?;
    if result.setback != runway::Setback::NoSetback {
        let occurrence = ids::digest(&[&result.reason]);
        history::status(cx, request.number, "validating")
            .error(&result.reason)
            .occurrence(&occurrence)
            .log();
        send::check(cx, request, result.attempt.saturating_add(1))?.delay_ms = RECHECK_DELAY_MS;
        return DONE;
    } else if result.outcome != runway::Outcome::Succeeded {
        let reason =
            if result.reason.is_empty() { "the conflict check failed" } else { &result.reason };
        endings::end_request(cx, request, RequestState::Error, reason, &[])?;
        return DONE;
    }
    (request.state, request.version) = (RequestState::Validated, request.version + 1);
    request.save()?;
    history::status(cx, request.number, "validated").version(request.version).log();
    send::in_order(cx, Some(&result.id), |queue| {
        Payload::Batch(Batch { id: result.id.clone(), queue })
    });
    DONE
}
