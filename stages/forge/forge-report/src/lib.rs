//! Follows each request through the queue, and tells its pull requests' authors: in one comment and one
//! status, edited in place.

mod posting;
mod tracking;
mod wording;

use forge_common::records::Standing;
use forge_common::with_forge;
use merge_queue_common::forge::Progress;
use merge_queue_common::{Context, Payload};
use stagehost_sdk::{Delivery, Outcome, Result};

stagehost_sdk::stage!(
    merge_queue_common::contract,
    consumes: ["progress", "report-nudge"],
    publishes: ["review-nudge", "report-nudge"],
    handle: handle,
);

fn handle(cx: &mut Context, delivery: &Delivery, payload: Payload) -> Result<Outcome> {
    with_forge(cx, |cx, forge| match payload {
        Payload::Progress(Progress { entry: Some(entry), uris }) => {
            let pins = forge.pins(&uris)?.unwrap_or_default();
            Ok(tracking::note(cx, &entry, pins)?)
        }
        _ => match delivery.partition.parse().map_or(Ok(None), Standing::find)? {
            Some(standing) => posting::post(forge, &standing),
            None => Ok(()),
        },
    })
}
