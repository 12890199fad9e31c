//! Refuses duplicates, looks a request's changes up, and asks Runway whether they apply. In a
//! queue with a code host, that has to admit the request first. A Phabricator revision has to be accepted.

mod acceptance;
mod conduit;
mod phabricator;
mod prefetch;
mod provider;

use std::time::Duration;

use merge_queue_common::messages::Validate;
use merge_queue_common::records::{self, Record};
use merge_queue_common::repository::{Judged, Repository};
use merge_queue_common::{
    Context, DONE, check_settings, endings, history, landing, send, settings, stage,
};
use merge_queue_model::{Change, Request, RequestState, Settings, ids};
use stagehost_sdk::{Delivery, Outcome, Result};

stage!(
    "validate" => Validate,
    publishes: ["validate", "merge-conflict-check", "speculate", "buildsignal", "log", "hook"],
    handle: handle,
    check: |json| check_settings(json, |settings| Repository::check(&settings).into_iter().collect()),
);

fn handle(cx: &mut Context, delivery: &Delivery, Validate { id, .. }: Validate) -> Result<Outcome> {
    let mut request = records::named_request(cx, &id)?;
    if let Some(recheck_id) = delivery.metadata(landing::RECHECK_ID) {
        return acceptance::recheck(cx, request, recheck_id);
    }
    if request.state != RequestState::Started {
        return DONE;
    }
    let settings = settings(cx)?;
    if acceptance::is_poll(delivery) {
        return acceptance::admit(cx, delivery, &settings, request).and(DONE);
    }
    if let Some(repository) = Repository::of(&settings)
        && prefetch::plan(&repository, &request)?
    {
        return Ok(Outcome::Hold(Duration::ZERO, "about to fetch".to_owned()));
    }
    history::status(cx, request.number, "validating").log();
    let found = match look_up(cx, &settings, &request, delivery.published_at_ms)? {
        Ok(found) => found,
        Err(reason) => {
            return endings::end_request(cx, request, RequestState::Error, &reason, &[]).and(DONE);
        }
    };
    for (uri, change) in request.uris.iter().zip(found.changes) {
        records::save_change(uri, &Change { request: request.number, ..change })?;
    }
    if found.is_foreign || !found.staged_uris.is_empty() {
        (request.is_foreign, request.staged_uris) = (found.is_foreign, found.staged_uris);
        request.save()?;
    }
    if settings.forge.is_some() {
        history::event(cx, request.number, "reviewing")
            .with("strategy", request.strategy.word())
            .log();
    } else if acceptance::is_required(&settings, &request) {
        acceptance::admit(cx, delivery, &settings, request)?;
    } else {
        send::check(cx, request, 0)?;
    }
    DONE
}

fn look_up(
    cx: &Context,
    settings: &Settings,
    request: &Request,
    asked_at_ms: i64,
) -> Judged<provider::Found> {
    for uri in &request.uris {
        let holder = records::change(uri)?
            .map(|change| change.request)
            .filter(|holder| *holder != request.number);
        if let Some(holder) = holder
            && !records::request(holder)?.state.is_terminal()
        {
            let holder = ids::request(&cx.scope, holder);
            return Ok(Err(format!(
                "{uri} is already queued as {holder}; wait for that, or cancel it"
            )));
        }
    }
    provider::route(settings, &request.uris, asked_at_ms)
}
