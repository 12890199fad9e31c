//! Records what a batch touches and puts it in the queue. Its dependencies are never stored: they
//! follow from that and from the queue's order.

mod targets;

use std::time::Duration;

use merge_queue_common::messages::DependencyAnalysis;
use merge_queue_common::records::{self, Record};
use merge_queue_common::{Context, DONE, check_settings, history, send, settings, stage};
use merge_queue_model::{BatchState, RequestState, ids, markers};
use stagehost_sdk::{Delivery, Error, Outcome, Result, commands};

stage!(
    "dependency-analysis" => DependencyAnalysis,
    publishes: ["speculate", "log"],
    handle: handle,
    check: |json| check_settings(json, |settings| {
        settings.targets.iter().filter_map(|command| commands::fingerprint(command).err()).collect()
    }),
);

/// The command's end wakes this stage, so polling only finds one lost in a restart.
const POLL: Duration = Duration::from_secs(2);

fn handle(cx: &mut Context, _: &Delivery, message: DependencyAnalysis) -> Result<Outcome> {
    let mut batch = records::named_batch(cx, &message.id)?;
    let mut request = records::request(batch.request)?;
    if batch.state != BatchState::Creating || request.state != RequestState::Validated {
        return DONE;
    }
    let settings = settings(cx)?;
    if settings.fail_analysis {
        return Err(Error::dead_letter("the analyzer was told to fail").about("batch", &message.id));
    }
    let changes = request.uris.iter().map(|uri| Ok(records::change(uri)?.unwrap_or_default()));
    let changes = changes.collect::<Result<Vec<_>>>()?;
    let is_unscorable = settings.fake && markers::fake(&request.uris) == Some("score-error");
    batch.lines = (!is_unscorable).then(|| changes.iter().map(|change| change.lines).sum());
    if let Some(command) = settings.targets.as_ref().filter(|_| request.targets.is_empty()) {
        let Some(targets) = targets::list(cx, &settings, command, &request)? else {
            let reason = format!(
                "`{command}` is listing the targets of {}",
                ids::request(&cx.scope, request.number)
            );
            return Ok(Outcome::Hold(POLL, reason));
        };
        request.targets = targets;
    }
    let paths: Option<Vec<_>> = changes.into_iter().map(|change| change.paths).collect();
    batch.lanes =
        settings.lanes.footprint(paths.map(|paths| paths.concat()).as_deref(), &request.targets);
    (batch.state, batch.queued_at_ms) = (BatchState::Queued, cx.now_ms);
    batch.save()?;
    (request.state, request.version) = (RequestState::Batched, request.version + 1);
    request.save()?;
    history::status(cx, request.number, "batched").in_batch(batch.number).log();
    send::speculate(cx, Some(batch.number));
    DONE
}
