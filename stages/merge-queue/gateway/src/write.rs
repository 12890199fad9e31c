//! Land and Cancel, from a caller or from a code host.

use merge_queue_common::intake::{self, Submission};
use merge_queue_common::queue::Priority;
use merge_queue_common::{
    Context, DONE, Payload, WireChange, WireStrategy, check_queue, index, records, send,
};
use merge_queue_model::{Lanes, is_terminal};
use stagehost_sdk::{Code, Delivery, Error, Outcome, Status};

use crate::api;
use merge_queue_common::service::{
    LONGEST_ID, LONGEST_QUEUE, LONGEST_REASON, check_configured, check_text, invalid, not_found,
};

/// Far above any real stack, and low enough that every later message about it fits.
const MOST_URIS: usize = 100;
const MOST_CANCELLED: u32 = 10_000;

pub fn land(cx: &mut Context, request: api::LandRequest) -> Result<String, Status> {
    intake::check_open()?;
    accept(cx, request, None)
}

/// With a `refusal`, the request ends at once with that reason.
fn accept(
    cx: &mut Context,
    request: api::LandRequest,
    refusal: Option<String>,
) -> Result<String, Status> {
    if request.strategy == WireStrategy::Unrecognized {
        return Err(invalid("`strategy` must be DEFAULT, REBASE, SQUASH_REBASE, MERGE or PROMOTE"));
    }
    check_text("`queue`", &cx.scope, LONGEST_QUEUE)?;
    let uris = request.change.as_ref().map(|change| change.uris.clone()).unwrap_or_default();
    if !(1..=MOST_URIS).contains(&uris.len()) {
        return Err(invalid(format!(
            "`change.uris` must have 1 to {MOST_URIS} URIs, not {}",
            uris.len()
        )));
    }
    for (index, uri) in uris.iter().enumerate() {
        check_text("a change URI", uri, LONGEST_ID)?;
        if uris[..index].contains(uri) {
            return Err(invalid(format!("{uri:?} is given twice; name each change once")));
        }
    }
    if request.priority == Priority::Unrecognized {
        return Err(invalid("`priority` must be NORMAL, HIGH or HOTFIX"));
    } else if request.targets.len() > Lanes::MOST_PATHS {
        return Err(invalid(
            "`targets` takes at most 1,000; give none for a change that affects more",
        ));
    }
    request.targets.iter().try_for_each(|target| check_text("a target", target, LONGEST_ID))?;
    check_configured(cx)?;

    let api::LandRequest { strategy, priority, targets, caller_roles, .. } = request;
    let submission = Submission { uris, strategy, priority, targets, caller_roles };
    if let Some(reason) = submission.find_freeze_refusal(cx)? {
        return Err(Status::new(Code::PermissionDenied, reason));
    }
    Ok(intake::accept(cx, submission, refusal)?)
}

pub fn cancel(
    cx: &mut Context,
    api::CancelRequest { sqid, reason, queue }: api::CancelRequest,
) -> Result<(), Status> {
    check_text("`queue`", &queue, LONGEST_QUEUE)?;
    check_text("`sqid`", &sqid, usize::MAX)?;
    if !reason.is_empty() {
        check_text("`reason`", &reason, LONGEST_REASON)?;
    }
    let summary = records::find_summary(cx, &sqid)?.ok_or_else(|| not_found(cx, &sqid, ""))?;
    send::cancel(cx, summary.number, reason);
    Ok(())
}

pub fn obey(cx: &mut Context, delivery: &Delivery, payload: Payload) -> Result<Outcome, Error> {
    check_queue(delivery, &payload)?;
    let Payload::Order(order) = payload else { return DONE };
    if order.cancel.is_empty() {
        let (queue, change) = (order.queue, Some(WireChange { uris: vec![order.uri] }));
        let (strategy, priority, targets) = (order.strategy, Priority::Normal, Vec::new());
        // Nobody waits for an answer to an order, so only a request's ending reaches its author.
        let request = api::LandRequest {
            queue,
            change,
            strategy,
            priority,
            targets,
            caller_roles: Vec::new(),
        };
        return match accept(cx, request, intake::refusal()?) {
            Ok(_) => DONE,
            Err(refusal) if refusal.code == Code::InvalidArgument => {
                Err(Error::dead_letter(refusal.message))
            }
            Err(fault) => Err(Error::retry(fault.message)),
        };
    }
    for number in index::by_uri(&order.uri, 0, MOST_CANCELLED)? {
        if records::summary(number)?.is_some_and(|own| !is_terminal(&own.current.status)) {
            send::cancel(cx, number, order.cancel.clone());
        }
    }
    DONE
}
