//! Summaries, histories and lists.

use merge_queue_common::{Context, index, records};
use merge_queue_model::{Summary, ids};
use stagehost_sdk::{Code, Status};

use crate::api;
use merge_queue_common::service::{
    LONGEST_ID, LONGEST_QUEUE, check_configured, check_text, invalid, not_found,
};

const MOST_MATCHES: u32 = 100;

pub fn by_id(cx: &Context, sqid: &str) -> Result<Summary, Status> {
    check_text("`queue`", &cx.scope, LONGEST_QUEUE)?;
    check_text("`sqid`", sqid, LONGEST_ID)?;
    records::find_summary(cx, sqid)?.ok_or_else(|| not_found(cx, sqid, ""))
}

/// Oldest first.
pub fn by_uri(cx: &Context, uri: &str) -> Result<Vec<Summary>, Status> {
    check_text("`queue`", &cx.scope, LONGEST_QUEUE)?;
    check_text("`change_uri`", uri, LONGEST_ID)?;
    let numbers = index::by_uri(uri, 0, MOST_MATCHES + 1)?;
    if numbers.is_empty() {
        return Err(not_found(cx, "", uri));
    } else if numbers.len() > MOST_MATCHES as usize {
        let message = format!(
            "more than {MOST_MATCHES} requests have that URI; look them up by id, or use List"
        );
        return Err(Status::new(Code::ResourceExhausted, message));
    }
    numbers.into_iter().map(indexed).collect()
}

pub fn list(cx: &Context, request: &api::ListRequest) -> Result<api::ListResponse, Status> {
    check_configured(cx)?;
    let range = request.received_at_or_after_ms..request.received_before_ms;
    if range.is_empty() {
        return Err(invalid("`received_at_or_after_ms` must be below `received_before_ms`"));
    }
    let size = match request.page_size {
        0 => 50,
        size @ 1..=200 => size.cast_unsigned(),
        _ => return Err(invalid("`page_size` must be from 0 to 200")),
    };
    let query = format!("{} {range:?} ", ids::digest(&[&cx.scope]));
    let token =
        hex::decode(&request.page_token).ok().and_then(|token| String::from_utf8(token).ok());
    let position = token
        .as_deref()
        .and_then(|token| token.strip_prefix(&query).or(token.is_empty().then_some("")));
    let position = position.ok_or_else(|| {
        invalid("`page_token` was not issued for this queue and range; start again without it")
    })?;

    let mut page = index::by_time(range, position, size + 1)?;
    let next = page.split_off(page.len().min(size as usize)).pop();
    let requests = page.into_iter().map(|(_, number)| Ok(summary(cx, indexed(number)?)));
    Ok(api::ListResponse {
        requests: requests.collect::<Result<_, Status>>()?,
        next_page_token: next
            .map(|(position, _)| hex::encode(query + &position))
            .unwrap_or_default(),
    })
}

fn indexed(number: u64) -> Result<Summary, Status> {
    records::summary(number)?
        .ok_or_else(|| Status::new(Code::Internal, format!("request {number} has no summary")))
}

pub fn summary(cx: &Context, summary: Summary) -> api::RequestSummary {
    api::RequestSummary {
        sqid: ids::request(&cx.scope, summary.number),
        queue: cx.scope.clone(),
        change_uris: summary.uris,
        received_at_ms: summary.received_at_ms,
        status: summary.current.status,
        last_error: summary.current.last_error,
        metadata: summary.current.metadata.into_iter().collect(),
    }
}

/// By time, and within a millisecond by arrival.
pub fn history(cx: &Context, summary: &Summary) -> Result<api::RequestHistory, Status> {
    let mut entries = records::history(summary.number)?;
    entries.sort_by_key(|entry| entry.timestamp_ms);
    let events = entries.into_iter().map(|entry| api::HistoryEvent {
        timestamp_ms: entry.timestamp_ms,
        status: entry.status,
        last_error: entry.last_error,
        metadata: entry.metadata.into_iter().collect(),
        type_: entry.r#type,
        event: entry.event,
    });
    Ok(api::RequestHistory {
        sqid: ids::request(&cx.scope, summary.number),
        events: events.collect(),
    })
}
