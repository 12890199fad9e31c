//! How requests and batches leave the queue.

use merge_queue_model::{Batch, BatchState, CandidateState, Request, RequestState, ids};
use stagehost_sdk::Result;

use crate::records::{self, Record};
use crate::{Context, candidates, history, send};

/// The metadata key under which a failed batch's reason travels to `conclude`.
pub const FAILURE_REASON: &str = "failure_reason";

/// Ends a request, unless it has ended already.
pub fn end_request(
    cx: &mut Context,
    mut request: Request,
    state: RequestState,
    error: &str,
    metadata: &[(String, String)],
) -> Result<()> {
    if request.state.is_terminal() {
        return Ok(());
    }
    cx.join_trace(&request.trace);
    (request.state, request.version) = (state, request.version + 1);
    let reason = request.cancel_reason.as_deref().filter(|_| state == RequestState::Cancelled);
    let entry =
        history::status(cx, request.number, state.status()).version(request.version).error(error);
    let entry = entry.with("reason", reason.unwrap_or_default());
    metadata.iter().fold(entry, |entry, (key, value)| entry.with(key, value)).log();
    match state {
        RequestState::Landed => history::hook(cx, &request, "request.landed", request.version),
        RequestState::Error => history::hook(cx, &request, "request.failed", request.version),
        _ => {}
    }
    request.save()
}

/// Takes a batch out of the queue, stops its builds, and wakes those behind it.
pub fn leave_queue(cx: &mut Context, batch: &mut Batch, state: BatchState) -> Result<()> {
    batch.state = state;
    for candidate in records::candidates_of(batch.number)? {
        candidates::release(cx, candidate)?;
    }
    send::speculate(cx, Some(batch.number));
    batch.save()
}

/// Cancels a batch. It does not wait for the scheduler, so it works while that is broken.
pub fn withdraw(cx: &mut Context, batch: &mut Batch) -> Result<()> {
    send::conclude(cx, batch.number, None, String::new());
    leave_queue(cx, batch, BatchState::Cancelling)
}

/// Ends the requests of a batch that has an outcome. A cancelled one has it once its builds have stopped.
pub fn conclude(
    cx: &mut Context,
    mut batch: Batch,
    reason: &str,
    metadata: &[(String, String)],
) -> Result<()> {
    if batch.state == BatchState::Cancelling {
        if records::candidates_of(batch.number)?.iter().any(|c| c.state == CandidateState::Building)
        {
            return Ok(());
        }
        batch.state = BatchState::Cancelled;
        batch.save()?;
    }
    let (state, error) = match batch.state {
        BatchState::Succeeded => (RequestState::Landed, ""),
        BatchState::Cancelled => (RequestState::Cancelled, ""),
        BatchState::Failed if reason.is_empty() => (RequestState::Error, "its batch failed"),
        BatchState::Failed => (RequestState::Error, reason),
        _ => return Ok(()),
    };
    for member in batch.landing.map_or(vec![batch.number], |landing| landing.members) {
        let mut member = records::batch(member)?;
        let own = [
            ("batch_id".to_owned(), ids::batch(&cx.scope, batch.number)),
            ("revision".to_owned(), member.revisions.pop().unwrap_or_default()),
        ];
        end_request(
            cx,
            records::request(member.request)?,
            state,
            error,
            &[&own, metadata].concat(),
        )?;
    }
    Ok(())
}
