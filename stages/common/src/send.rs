//! Publishing, with the partitions and ids of the wire contract.

use merge_queue_model::{Detail, Request, Strategy, ids};
use stagehost_sdk::Envelope;

use crate::messages::{Build, BuildSignal, Cancel, Conclude, Speculate};
use crate::runway::{ChangeDetail, MergeRequest, MergeStep};
use crate::{Context, Payload, WireChange, WireStrategy, history};

const LONGEST_ID: usize = 255;

/// An id names the entity and the cause. A message without one is never taken for a repeat.
pub fn to<'a>(
    cx: &'a mut Context,
    partition: &str,
    id: Option<&str>,
    payload: Payload,
) -> &'a mut Envelope {
    let queue = cx.scope.clone();
    let envelope = cx.publish(partition, payload);
    // A long queue name, or a caller's own id, may not fit.
    let fits = |id: &str| (1..=LONGEST_ID).contains(&id.len()) && !id.contains(char::is_control);
    envelope.id = id.map(|id| if fits(id) { id.to_owned() } else { ids::digest(&[id]) });
    envelope.metadata.push(("queue_name".to_owned(), queue));
    envelope
}

/// Publishes in the queue's own partition. `payload` is given the queue's name.
pub fn in_order<'a>(
    cx: &'a mut Context,
    id: Option<&str>,
    payload: impl FnOnce(String) -> Payload,
) -> &'a mut Envelope {
    let queue = cx.scope.clone();
    to(cx, &queue.clone(), id, payload(queue))
}

/// Has the queue planned again, on account of a batch if there is one. Wake-ups collapse, and so
/// need no ids.
pub fn speculate(cx: &mut Context, batch: Option<u64>) -> &mut Envelope {
    let id = batch.map(|batch| ids::batch(&cx.scope, batch)).unwrap_or_default();
    in_order(cx, None, |queue| Payload::Speculate(Speculate { id, queue }))
}

pub fn build(cx: &mut Context, batch: u64, candidate: String) {
    let (id, queue) = (ids::batch(&cx.scope, batch), cx.scope.clone());
    to(cx, &id.clone(), None, Payload::Build(Build { id, queue, candidate }));
}

pub fn build_signal(cx: &mut Context, build: &str) {
    let signal = BuildSignal { id: build.to_owned(), queue: cx.scope.clone() };
    to(cx, build, None, Payload::Buildsignal(signal));
}

/// With a `cause`, the message is sent once for it.
pub fn conclude<'a>(
    cx: &'a mut Context,
    batch: u64,
    cause: Option<&str>,
    candidate: String,
) -> &'a mut Envelope {
    let id = ids::batch(&cx.scope, batch);
    let message_id = cause.map(|cause| format!("{id}/conclude/{cause}"));
    in_order(cx, message_id.as_deref(), |queue| {
        Payload::Conclude(Conclude { id, queue, candidate })
    })
}

/// Asks Runway whether a request applies. `attempt` is 0 the first time.
pub fn check(
    cx: &mut Context,
    request: Request,
    attempt: i32,
) -> stagehost_sdk::Result<&mut Envelope> {
    let id = ids::request(&cx.scope, request.number);
    let message_id = if attempt == 0 { id.clone() } else { format!("{id}/{attempt}") };
    let (steps, known_tip) = (vec![step(cx, request)], crate::records::branch()?.tip);
    Ok(in_order(cx, Some(&message_id), |queue_name| {
        Payload::MergeConflictCheck(MergeRequest {
            id,
            queue_name,
            steps,
            tested: None,
            attempt,
            known_tip,
        })
    }))
}

/// Records the wish to withdraw a request.
pub fn cancel(cx: &mut Context, request: u64, reason: String) {
    history::status(cx, request, "cancelling").with("reason", &reason).log();
    let (id, queue) = (ids::request(&cx.scope, request), cx.scope.clone());
    to(cx, &id, Some(&id), Payload::Cancel(Cancel { id: id.clone(), queue, reason }));
}

/// The forge serves all queues of a pattern from one scope.
pub fn to_forge(cx: &mut Context, partition: &str, payload: Payload) {
    cx.publish(partition, payload).scope = stagehost_sdk::settings::declared_as();
}

pub fn step(cx: &Context, request: Request) -> MergeStep {
    let uris = request.applied_uris().to_vec();
    let Request { number, details, strategy, targets, .. } = request;
    let detail = |Detail { message, head_ref }| ChangeDetail { message, head_ref };
    MergeStep {
        step_id: ids::request(&cx.scope, number),
        change: Some(WireChange { uris }),
        strategy: wire_strategy(strategy),
        details: details.into_iter().map(detail).collect(),
        targets,
    }
}

pub fn wire_strategy(strategy: Strategy) -> WireStrategy {
    match strategy {
        Strategy::Rebase => WireStrategy::Rebase,
        Strategy::SquashRebase => WireStrategy::SquashRebase,
        Strategy::Merge => WireStrategy::Merge,
        Strategy::Promote => WireStrategy::Promote,
    }
}
