//! Deletes all that is kept of a request, once it has been over for the queue's `retention`.

use std::collections::BTreeSet;
use std::time::Duration;

use merge_queue_common::records::{self, Record};
use merge_queue_common::{Context, DONE, Payload, index, settings};
use merge_queue_model::{Request, Summary, ids};
use stagehost_sdk::{Delivery, Outcome, Result};

stagehost_sdk::stage!(merge_queue_common::contract, consumes: ["expiry"], publishes: [], handle: handle);

const PAGE: u32 = 100;
/// It stops looking behind this many pages of requests that have to stay.
const MOST_PAGES: usize = 200;
/// Roughly the keys that one delivery deletes, during which the queue waits.
const MOST_DELETED: u32 = 2000;

fn handle(cx: &mut Context, _: &Delivery, _: Payload) -> Result<Outcome> {
    // A pattern's own scope, or that of a queue which is no longer configured.
    let Ok(settings) = settings(cx) else { return DONE };
    let retention_ms = i64::try_from(settings.retention.as_millis()).unwrap_or(i64::MAX);
    let (cutoff_ms, mut from, mut room) = (cx.now_ms.saturating_sub(retention_ms), 0, MOST_DELETED);
    let mut needed = None;
    for _ in 0..MOST_PAGES {
        let page = records::summaries(from, PAGE)?;
        let Some(last) = page.last() else { break };
        from = last.number + 1;
        for summary in page {
            if summary.received_at_ms >= cutoff_ms {
                return DONE;
            } else if !summary.current.is_final() || summary.current.timestamp_ms >= cutoff_ms {
                continue;
            }
            let needed = match &mut needed {
                Some(needed) => needed,
                unread => unread.insert(needed_batches()?),
            };
            let request = records::find_request(cx, &ids::request(&cx.scope, summary.number))?;
            if !request.iter().filter_map(|own| own.batch).any(|batch| needed.contains(&batch)) {
                delete(summary, request, &mut room)?;
            }
            if room == 0 {
                return Ok(Outcome::Hold(Duration::ZERO, "more requests have expired".to_owned()));
            }
        }
    }
    DONE
}

/// Those that a verdict may still ask about.
fn needed_batches() -> Result<BTreeSet<u64>> {
    let funded = records::path_sets()?.into_iter();
    let funded = funded.flat_map(|set| set.paths.into_iter().map(move |path| (set.head, path)));
    let built = records::candidates()?.into_iter().map(|own| (own.id.head, own.path));
    let named =
        funded.chain(built).flat_map(|(head, path)| [path.base, path.without, vec![head]].concat());
    Ok(named.chain(records::memory().batches()).collect())
}

/// A history that is longer than `room` takes several deliveries.
fn delete(mut summary: Summary, request: Option<Request>, room: &mut u32) -> Result<()> {
    while summary.entries > 0 {
        if *room == 0 {
            return summary.save();
        }
        records::shorten_history(&mut summary)?;
        *room -= 1;
    }
    for uri in &summary.uris {
        if records::change(uri)?.is_some_and(|change| change.request == summary.number) {
            records::delete_change(uri)?;
        }
    }
    if let Some(request) = request {
        request
            .batch
            .map_or(Ok(None), records::stored_batch)?
            .iter()
            .try_for_each(Record::delete)?;
        request.delete()?;
    }
    *room = room.saturating_sub(4 + 2 * summary.uris.len() as u32);
    index::remove(&summary).and(summary.delete())
}
