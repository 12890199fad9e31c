//! Acts on Runway's answer to a landing.

use merge_queue_common::runway::MergeResult;
use merge_queue_common::{Context, DONE, landing, records, stage};
use stagehost_sdk::{Delivery, Outcome, Result};

stage!("merge-signal" => MergeSignal, publishes: ["conclude", "speculate", "buildsignal", "log"], handle: handle);

fn handle(cx: &mut Context, _: &Delivery, result: MergeResult) -> Result<Outcome> {
    let head = records::named_batch(cx, &result.id)?;
    landing::settle(cx, &head, &result).and(DONE)
}
