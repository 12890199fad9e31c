//! Answering a call in a queue's scope: the checks on its fields, and the statuses that fail it.

use merge_queue_model::uri::is_ref_name;
use serde_json::json;
use stagehost_sdk::{Call, Code, Status, settings};

use crate::Context;
use crate::contract::topics::Outgoing;

/// Leaves room for a counter in a request id.
pub const LONGEST_QUEUE: usize = 235;
pub const LONGEST_ID: usize = 255;
pub const LONGEST_REASON: usize = 4096;

pub type Reply<T> = Result<(T, Vec<Outgoing>), Status>;

pub fn reply<T>(call: Call, answer: impl FnOnce(&mut Context) -> Result<T, Status>) -> Reply<T> {
    let mut cx = Context::new(call.scope.unwrap_or_default(), call.now_ms);
    let response = answer(&mut cx)?;
    Ok((
        response,
        cx.into_publishes().map(|(payload, envelope)| Outgoing { payload, envelope }).collect(),
    ))
}

pub fn invalid(message: impl std::fmt::Display) -> Status {
    Status::new(Code::InvalidArgument, message)
}

pub fn check_text(field: &str, text: &str, longest: usize) -> Result<(), Status> {
    match text.len() {
        0 => Err(invalid(format!("{field} must not be empty"))),
        length if length > longest => {
            Err(invalid(format!("{field} has {length} bytes, and the limit is {longest}")))
        }
        _ => Ok(()),
    }
}

pub fn check_configured(cx: &Context) -> Result<(), Status> {
    if settings::declared_as().is_some_and(|name| !name.contains('*')) {
        return Ok(());
    } else if let Some(pattern) = settings::declared_as() {
        let (queue, own) = (&cx.scope, crate::settings(cx)?);
        let fix = format!(
            "{queue:?} is no queue of `{pattern}`; put the rest of a branch's name for the `*`"
        );
        return if is_ref_name(own.branch()) && *queue != pattern {
            Ok(())
        } else {
            Err(invalid(fix))
        };
    }
    let known: Vec<String> = settings::scopes().into_iter().take(20).collect();
    let message = format!(
        "there is no queue {:?}; add it to stagehost.toml, or use one of: {}",
        cx.scope,
        known.join(", ")
    );
    let detail = json!({ "error": { "message": message }, "queue": cx.scope });
    Err(with_detail(invalid(message), "UnrecognizedQueueError", &detail))
}

/// One of `sqid` and `change_uri` is empty.
pub fn not_found(cx: &Context, sqid: &str, change_uri: &str) -> Status {
    let message = format!(
        "queue {:?} has no request for {:?}; check both names",
        cx.scope,
        [sqid, change_uri].concat()
    );
    let detail = json!({ "error": { "message": message }, "sqid": sqid, "change_uri": change_uri });
    with_detail(Status::new(Code::NotFound, message), "RequestNotFoundError", &detail)
}

fn with_detail(status: Status, name: &str, detail: &serde_json::Value) -> Status {
    Status {
        details: vec![(format!("uber.submitqueue.gateway.{name}"), detail.to_string())],
        ..status
    }
}
