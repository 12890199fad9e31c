//! Records a cancel, which interrupts Runway's work on that request.

use merge_queue_common::{Context, DONE, Payload, check_queue};
use stagehost_sdk::{Delivery, Outcome, Result};

stagehost_sdk::stage!(
    merge_queue_common::contract,
    consumes: ["cancel"],
    publishes: [],
    handle: handle,
);

fn handle(_: &mut Context, delivery: &Delivery, payload: Payload) -> Result<Outcome> {
    // The merge queue dead-letters its own copy of a cancel that names another queue.
    if let (Payload::Cancel(cancel), Ok(())) = (&payload, check_queue(delivery, &payload)) {
        runway_merger::record_cancel(&cancel.id)?;
    }
    DONE
}
