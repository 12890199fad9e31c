//! Withdraws a request, wherever it has got to.

use merge_queue_common::messages::Cancel;
use merge_queue_common::records::{self, Record};
use merge_queue_common::{Context, DONE, endings, stage};
use merge_queue_model::{BatchState, RequestState};
use stagehost_sdk::{Delivery, Error, Outcome, Result};

stage!("cancel" => Cancel, publishes: ["speculate", "buildsignal", "conclude", "log", "hook"], handle: handle);

fn handle(cx: &mut Context, _: &Delivery, cancel: Cancel) -> Result<Outcome> {
    // This message can overtake `Start`.
    let request = records::accepted_request(cx, &cancel.id)?;
    let mut request = request
        .ok_or_else(|| Error::dead_letter(format!("there is no request {:?}", cancel.id)))?;
    if request.state.is_terminal() || request.state == RequestState::Cancelling {
        return DONE;
    }
    (request.state, request.version) = (RequestState::Cancelling, request.version + 1);
    request.cancel_reason = Some(cancel.reason);
    request.save()?;

    let Some(mut batch) = request.batch.map(records::batch).transpose()? else {
        endings::end_request(cx, request, RequestState::Cancelled, "", &[])?;
        return DONE;
    };
    match batch.state {
        BatchState::Creating | BatchState::Queued => endings::withdraw(cx, &mut batch)?,
        BatchState::Landing => {
            batch.cancel_waits = true;
            batch.save()?;
        }
        // It is too late: the batch's outcome decides.
        _ => {}
    }
    DONE
}
