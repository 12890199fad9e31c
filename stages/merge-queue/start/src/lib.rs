//! Creates a request that the gateway has accepted.

use merge_queue_common::endings::{self, FAILURE_REASON};
use merge_queue_common::messages::{Start, Validate};
use merge_queue_common::records::{self, Record};
use merge_queue_common::{Context, DONE, Payload, history, intake, send, stage};
use merge_queue_model::{Request, RequestState};
use stagehost_sdk::{Delivery, Outcome, Result};

stage!("start" => Start, publishes: ["validate", "log", "hook"], handle: handle);

fn handle(cx: &mut Context, delivery: &Delivery, start: Start) -> Result<Outcome> {
    let number = records::named_summary(cx, &start.id)?.number;
    // A cancel may have come first.
    if records::find_request(cx, &start.id)?.is_some() {
        return DONE;
    }
    // From the message, which a stage that was inserted before this one may have changed.
    let uris = start.change.map(|change| change.uris).unwrap_or_default();
    let terms = intake::terms(cx, start.land_strategy, start.priority, &start.targets)?;
    let trace = delivery.trace().to_owned();
    let request = Request { version: 1, trace, ..Request::new(number, uris, terms) };
    request.save()?;
    history::status(cx, number, "started").version(request.version).log();
    history::hook(cx, &request, "request.received", 0);
    if let Some(refusal) = delivery.metadata(FAILURE_REASON) {
        return endings::end_request(cx, request, RequestState::Error, refusal, &[]).and(DONE);
    }
    send::in_order(cx, Some(&start.id), |queue| {
        Payload::Validate(Validate { id: start.id.clone(), queue })
    });
    DONE
}
