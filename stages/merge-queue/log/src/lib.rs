//! Adds an entry to a request's history, brings its summary up to date, and tells its code host.

use merge_queue_common::forge::Progress;
use merge_queue_common::messages::Log;
use merge_queue_common::records::{self, Record};
use merge_queue_common::{Context, DONE, Payload, index, send, settings, stage};
use merge_queue_model::{Entry, is_terminal};
use stagehost_sdk::{Delivery, Error, Outcome, Result, metrics};

stage!("log" => Log, publishes: ["progress"], handle: handle);

fn handle(cx: &mut Context, _: &Delivery, log: Log) -> Result<Outcome> {
    let mut summary = records::named_summary(cx, &log.request_id)?;
    summary.is_reviewed |= log.event == "reviewing";
    let is_early_ending =
        || log.status == "error" && settings(cx).is_ok_and(|own| own.forge.is_some());
    if summary.is_reviewed || is_early_ending() {
        let progress = Progress { entry: Some(log.clone()), uris: summary.uris.clone() };
        send::to_forge(cx, &log.request_id, Payload::Progress(progress));
    }
    let entry = Entry {
        timestamp_ms: log.timestamp_ms,
        r#type: if log.type_.is_empty() { "status".to_owned() } else { log.type_ },
        status: log.status,
        event: log.event,
        request_version: log.request_version,
        last_error: log.last_error,
        metadata: log.metadata.into_iter().collect(),
    };
    // Any stage may log, but none may show an ending that the request does not have.
    if entry.r#type == "status" && is_terminal(&entry.status) {
        let request = records::find_request(cx, &log.request_id)?;
        if request.is_none_or(|request| request.state.status() != entry.status) {
            return Err(Error::dead_letter(format!(
                "{} has not ended as `{}`",
                log.request_id, entry.status
            )));
        }
    }
    records::append_history(&mut summary, &entry)?;
    if entry.replaces(&summary.current) {
        if is_terminal(&entry.status) && !is_terminal(&summary.current.status) {
            index::note_ending(summary.number)?;
            metrics::add(&entry.status, 1);
        }
        summary.current = entry;
    }
    summary.save().and(DONE)
}
