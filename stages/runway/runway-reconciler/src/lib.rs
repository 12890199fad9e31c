//! Gives a dead-lettered check or merge the result that its caller waits for.

use merge_queue_common::{Context, DONE, Payload, check_queue};
use runway_merger::{reconcile_check, reconcile_merge};
use stagehost_sdk::{Delivery, Outcome, Result};

stagehost_sdk::stage!(
    merge_queue_common::contract,
    consumes: ["merge-conflict-check_dlq", "runway-merge_dlq"],
    publishes: ["merge-conflict-check-signal", "merge-signal"],
    handle: handle,
);

fn handle(cx: &mut Context, delivery: &Delivery, payload: Payload) -> Result<Outcome> {
    match payload {
        // No caller in this queue waits for it.
        _ if check_queue(delivery, &payload).is_err() => {}
        Payload::MergeConflictCheck(request) => reconcile_check(cx, delivery, request),
        Payload::RunwayMerge(request) => reconcile_merge(cx, delivery, request)?,
        _ => {}
    }
    DONE
}
