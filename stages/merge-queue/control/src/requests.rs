//! Listing the requests that matter now, and queueing ended ones again.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use merge_queue_common::intake::{self, Submission};
use merge_queue_common::queue::{ListRequestsResponse, RequestBrief, Retried};
use merge_queue_common::service::{invalid, not_found};
use merge_queue_common::{Context, index, records, send};
use merge_queue_model::{Request, Summary, ids};
use stagehost_sdk::{Result, Status};

const MOST_LISTED: usize = 200;
const MOST_COUNTED: u32 = 10_000;
const MOST_RETRIED: usize = 1000;

pub fn list(cx: &Context) -> Result<ListRequestsResponse> {
    let briefs = |numbers: &[u64]| {
        let found = numbers.iter().filter_map(|&number| records::summary(number).transpose());
        found.map(|summary| Ok(brief(cx, summary?))).collect::<Result<Vec<_>>>()
    };
    let (open, mut ended) = (index::open(MOST_COUNTED)?, index::ended()?);
    ended.sort_unstable();
    let mut ended = briefs(&ended)?;
    ended.reverse();
    ended.sort_by_key(|own| Reverse(own.changed_at_ms));
    let open_count = open.len() as u32;
    Ok(ListRequestsResponse {
        open: briefs(&open[..open.len().min(MOST_LISTED)])?,
        open_count,
        ended,
    })
}

fn brief(
    cx: &Context,
    Summary { number, uris, received_at_ms, current, .. }: Summary,
) -> RequestBrief {
    let detail = current.metadata.get("reason").unwrap_or(&current.last_error);
    RequestBrief {
        sqid: ids::request(&cx.scope, number),
        change_uris: uris,
        detail: detail.lines().next().unwrap_or_default().to_owned(),
        status: current.status,
        received_at_ms,
        changed_at_ms: current.timestamp_ms,
    }
}

pub fn retry(
    cx: &mut Context,
    sqids: &[String],
    caller_roles: &[String],
) -> std::result::Result<Vec<Retried>, Status> {
    if !(1..=MOST_RETRIED).contains(&sqids.len()) {
        return Err(invalid("`sqids` must name 1 to 1,000 requests"));
    }
    intake::check_open()?;
    let mut in_order = BTreeMap::new();
    for sqid in sqids {
        let summary = records::find_summary(cx, sqid)?.ok_or_else(|| not_found(cx, sqid, ""))?;
        in_order.insert(summary.number, summary);
    }
    let retried = in_order.into_values().map(|summary| {
        let (sqid, reason) = (ids::request(&cx.scope, summary.number), objection(cx, &summary)?);
        if let Some(reason) = reason {
            return Ok(Retried { sqid, new_sqid: String::new(), reason });
        }
        let Request { uris, strategy, priority, targets, .. } = records::request(summary.number)?;
        let (strategy, priority) = (send::wire_strategy(strategy), intake::wire_priority(priority));
        let submission =
            Submission { uris, strategy, priority, targets, caller_roles: caller_roles.to_vec() };
        if let Some(reason) = submission.find_freeze_refusal(cx)? {
            return Ok(Retried { sqid, new_sqid: String::new(), reason });
        }
        let new_sqid = intake::accept(cx, submission, None)?;
        Ok(Retried { sqid, new_sqid, reason: String::new() })
    });
    retried.collect()
}

fn objection(cx: &Context, summary: &Summary) -> Result<Option<String>> {
    match summary.current.status.as_str() {
        "error" | "cancelled" => {}
        "landed" => return Ok(Some("it has landed".to_owned())),
        _ => return Ok(Some("it is still in the queue".to_owned())),
    }
    let top = summary.uris.last().map_or("", String::as_str);
    let later = index::by_uri(top, summary.number + 1, 1)?.pop();
    Ok(later.map(|later| format!("it was queued again as {}", ids::request(&cx.scope, later))))
}
