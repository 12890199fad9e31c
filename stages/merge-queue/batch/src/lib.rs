//! Gives a validated request its batch, whose number is its place in the queue.

use merge_queue_common::messages::{self, DependencyAnalysis};
use merge_queue_common::records::{self, Record};
use merge_queue_common::{Context, DONE, Payload, history, send, stage};
use merge_queue_model::{Batch, RequestState, ids};
use stagehost_sdk::{Delivery, Outcome, Result, state};

stage!("batch" => Batch, publishes: ["dependency-analysis", "log"], handle: handle);

fn handle(cx: &mut Context, _: &Delivery, message: messages::Batch) -> Result<Outcome> {
    let mut request = records::named_request(cx, &message.id)?;
    if request.state != RequestState::Validated || request.batch.is_some() {
        return DONE;
    }
    let number = state::next_id("counter/batch")?;
    let (strategy, priority, trace) = (request.strategy, request.priority, request.trace.clone());
    let waits_for_freeze = records::named_summary(cx, &message.id)?.waits_for_freeze;
    Batch {
        number,
        request: request.number,
        strategy,
        priority,
        waits_for_freeze,
        trace,
        ..Batch::default()
    }
    .save()?;
    request.batch = Some(number);
    request.save()?;
    history::status(cx, request.number, "batching").version(request.version).in_batch(number).log();
    let id = ids::batch(&cx.scope, number);
    send::in_order(cx, Some(&id), |queue| {
        Payload::DependencyAnalysis(DependencyAnalysis { id: id.clone(), queue })
    });
    DONE
}
