//! Keeps a request in `validating` until each of its Phabricator revisions is accepted, and checks
//! that again before it lands.

use merge_queue_common::messages::Validate;
use merge_queue_common::records::{self, Record};
use merge_queue_common::{Context, DONE, Payload, endings, history, send};
use merge_queue_model::uri::ChangeUri;
use merge_queue_model::{BatchState, Request, RequestState, Settings, ids};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use stagehost_sdk::{Delivery, Error, Outcome, Result};

use crate::conduit;

/// The metadata key that marks a `validate` message as a poll. Its value is the reason last logged.
const WAIT_REASON: &str = "wait_reason";

enum Acceptance {
    Accepted,
    /// The queued diffs may still be accepted.
    Pending(String),
    /// The queued diffs can never be accepted.
    Refused(String),
}

#[derive(Deserialize)]
struct SearchResult<T> {
    data: Vec<T>,
}

#[derive(Deserialize)]
struct Revision {
    id: u64,
    fields: RevisionFields,
}

#[derive(Deserialize)]
struct RevisionFields {
    status: RevisionStatus,
    /// The current diff, to which `status` applies.
    #[serde(rename = "diffPHID")]
    diff_phid: Option<String>,
}

#[derive(Deserialize)]
struct RevisionStatus {
    value: String,
    name: String,
}

#[derive(Deserialize)]
struct Diff {
    id: u64,
    phid: String,
}

struct QueuedDiff {
    revision_id: u64,
    diff_id: u64,
}

pub fn is_required(settings: &Settings, request: &Request) -> bool {
    settings.phabricator.is_some() && !parse_diffs(request).is_empty()
}

pub fn is_poll(delivery: &Delivery) -> bool {
    delivery.metadata(WAIT_REASON).is_some()
}

/// Sends `request` to the conflict check, schedules another poll, or ends it.
pub fn admit(
    cx: &mut Context,
    delivery: &Delivery,
    settings: &Settings,
    mut request: Request,
) -> Result<()> {
    // A failed query only postpones the request, with the error as its reason.
    let acceptance = fetch_acceptance(settings, &request)
        .unwrap_or_else(|Error(rejection)| Acceptance::Pending(rejection.reason));
    match acceptance {
        Acceptance::Accepted => {
            request.recheck_id = Some(String::new());
            request.save()?;
            send::check(cx, request, 0).map(drop)
        }
        Acceptance::Refused(reason) => {
            endings::end_request(cx, request, RequestState::Error, &reason, &[])
        }
        Acceptance::Pending(reason) => {
            if delivery.metadata(WAIT_REASON) != Some(&reason) {
                let entry = history::status(cx, request.number, "validating").error(&reason);
                entry.occurrence(&delivery.offset.to_string()).log();
            }
            let id = ids::request(&cx.scope, request.number);
            let payload = Payload::Validate(Validate { id: id.clone(), queue: cx.scope.clone() });
            // In the request's partition, so that a slow poll delays no other request.
            let poll = send::to(cx, &id, None, payload);
            poll.delay_ms = settings.poll.as_millis().try_into().unwrap_or(u32::MAX);
            poll.metadata.push((WAIT_REASON.to_owned(), reason));
            Ok(())
        }
    }
}

/// Lets the landing of `request` go on, or ends the request. One that waited here would block the queue.
pub fn recheck(cx: &mut Context, mut request: Request, recheck_id: &str) -> Result<Outcome> {
    let batch = request.batch.map(records::batch).transpose()?;
    let Some(mut batch) = batch.filter(|batch| batch.state == BatchState::Queued) else {
        return DONE;
    };
    let settings = merge_queue_common::settings(cx)?;
    let reason = match fetch_acceptance(&settings, &request) {
        Ok(Acceptance::Accepted) => {
            request.recheck_id = Some(recheck_id.to_owned());
            request.save()?;
            return DONE;
        }
        Ok(Acceptance::Pending(reason)) => format!("{reason}; queue it again"),
        Ok(Acceptance::Refused(reason)) => reason,
        Err(Error(rejection)) => {
            let entry = history::status(cx, request.number, "speculating").error(&rejection.reason);
            entry.occurrence(recheck_id).log();
            return Ok(Outcome::Hold(settings.poll, rejection.reason));
        }
    };
    endings::leave_queue(cx, &mut batch, BatchState::Failed)?;
    endings::end_request(cx, request, RequestState::Error, &reason, &[])?;
    DONE
}

fn fetch_acceptance(settings: &Settings, request: &Request) -> Result<Acceptance> {
    let Some(server) = &settings.phabricator else {
        let reason = "the queue no longer has `phabricator`; set it, and queue the diff again";
        return Ok(Acceptance::Refused(reason.to_owned()));
    };
    let queued_diffs = parse_diffs(request);
    let diff_ids = queued_diffs.iter().map(|queued| queued.diff_id);
    let diffs: Vec<Diff> = search(server, "differential.diff.search", diff_ids)?;
    let revision_ids = queued_diffs.iter().map(|queued| queued.revision_id);
    let revisions: Vec<Revision> = search(server, "differential.revision.search", revision_ids)?;

    let mut acceptance = Acceptance::Accepted;
    for queued in &queued_diffs {
        match evaluate_diff(queued, &revisions, &diffs) {
            refused @ Acceptance::Refused(_) => return Ok(refused),
            other if matches!(acceptance, Acceptance::Accepted) => acceptance = other,
            _ => {}
        }
    }
    Ok(acceptance)
}

fn evaluate_diff(queued: &QueuedDiff, revisions: &[Revision], diffs: &[Diff]) -> Acceptance {
    let QueuedDiff { revision_id, diff_id } = *queued;
    let revision = revisions.iter().find(|revision| revision.id == revision_id);
    let diff = diffs.iter().find(|diff| diff.id == diff_id);
    let (Some(revision), Some(diff)) = (revision, diff) else {
        return Acceptance::Refused(format!(
            "diff {diff_id} of D{revision_id} does not exist, or the token's user cannot see it"
        ));
    };
    let RevisionStatus { value, name } = &revision.fields.status;
    // The field `closed` is also true for an accepted revision, with `differential.close-on-accept`.
    if matches!(value.as_str(), "abandoned" | "published") {
        Acceptance::Refused(format!("D{revision_id} has the status {name:?}; reopen it to land it"))
    } else if revision.fields.diff_phid.as_ref() != Some(&diff.phid) {
        Acceptance::Refused(format!(
            "the request is stale: diff {diff_id} is not the current diff of D{revision_id}; queue the current one"
        ))
    } else if value != "accepted" {
        Acceptance::Pending(format!("D{revision_id} is not accepted: its status is {name:?}"))
    } else {
        Acceptance::Accepted
    }
}

/// One page has 100 results, which is also the limit on a request's URIs.
fn search<T: DeserializeOwned>(
    server: &str,
    method: &str,
    ids: impl Iterator<Item = u64>,
) -> Result<Vec<T>> {
    let result = conduit::call(server, method, "constraints%5Bids%5D", ids)?;
    Ok(serde_json::from_value::<SearchResult<T>>(result)?.data)
}

fn parse_diffs(request: &Request) -> Vec<QueuedDiff> {
    let parse_diff = |uri: &String| match ChangeUri::parse(uri) {
        Ok(ChangeUri::Phabricator { revision, diff, .. }) => {
            Some(QueuedDiff { revision_id: revision, diff_id: diff })
        }
        _ => None,
    };
    request.uris.iter().filter_map(parse_diff).collect()
}
