//! Telling others what happened to a request: its log entries and its hook events.

use merge_queue_model::{Batch, Request, ids};

use crate::contract::uber_base_hook::HookEvent;
use crate::messages::Log;
use crate::{Context, Payload, send};

/// A log entry in the making.
#[must_use]
pub struct Entry<'a> {
    cx: &'a mut Context,
    log: Log,
    occurrence: Option<String>,
}

pub fn status<'a>(cx: &'a mut Context, request: u64, status: &str) -> Entry<'a> {
    entry(cx, request, "status", status, "")
}

pub fn event<'a>(cx: &'a mut Context, request: u64, event: &str) -> Entry<'a> {
    entry(cx, request, "event", "", event)
}

fn entry<'a>(
    cx: &'a mut Context,
    request: u64,
    kind: &str,
    status: &str,
    event: &str,
) -> Entry<'a> {
    let log = Log {
        request_id: ids::request(&cx.scope, request),
        queue: cx.scope.clone(),
        timestamp_ms: cx.now_ms,
        type_: kind.to_owned(),
        status: status.to_owned(),
        event: event.to_owned(),
        request_version: 0,
        last_error: String::new(),
        metadata: Vec::new(),
    };
    Entry { cx, log, occurrence: None }
}

impl Entry<'_> {
    pub fn version(mut self, version: i32) -> Self {
        self.log.request_version = version;
        self
    }

    pub fn error(mut self, error: &str) -> Self {
        self.log.last_error = error.to_owned();
        self
    }

    /// An empty value is left out.
    pub fn with(mut self, key: &str, value: &str) -> Self {
        self.log.metadata.extend((!value.is_empty()).then(|| (key.to_owned(), value.to_owned())));
        self
    }

    pub fn in_batch(self, batch: u64) -> Self {
        let id = ids::batch(&self.cx.scope, batch);
        self.with("batch_id", &id)
    }

    /// Lets the entry appear once for each occurrence, instead of once in all.
    pub fn occurrence(self, occurrence: &str) -> Self {
        Self { occurrence: Some(occurrence.to_owned()), ..self }
    }

    /// For the statuses that come again with each attempt at landing a batch.
    pub fn in_attempt(self, batch: &Batch) -> Self {
        let id = ids::batch(&self.cx.scope, batch.number);
        self.in_batch(batch.number).occurrence(&format!("{id}/{}", batch.attempts))
    }

    pub fn log(self) {
        let Log { request_id, status, event, .. } = &self.log;
        let occurrence =
            self.occurrence.map(|occurrence| format!("/{occurrence}")).unwrap_or_default();
        let (partition, id) =
            (request_id.clone(), format!("{request_id}/{status}{event}{occurrence}"));
        send::to(self.cx, &partition, Some(&id), Payload::Log(self.log));
    }
}

/// Sends an event for each of the request's URIs. `version` is 0 for one that no write caused.
pub fn hook(cx: &mut Context, request: &Request, kind: &str, version: i32) {
    let subject = ids::request(&cx.scope, request.number);
    for (ordinal, uri) in request.uris.iter().enumerate() {
        let id = match (version, ordinal) {
            (0, _) => format!("submitqueue/{kind}/{subject}/{subject}/{ordinal}"),
            (_, 0) => format!("submitqueue/{kind}/{subject}/{version}"),
            _ => format!("submitqueue/{kind}/{subject}/{version}/{ordinal}"),
        };
        let facts =
            serde_json::json!({ "queue": cx.scope, "request_id": subject, "change_uri": uri });
        let event = HookEvent {
            id: id.clone(),
            source: "submitqueue".to_owned(),
            type_: kind.to_owned(),
            timestamp_ms: cx.now_ms,
            version,
            payload: Some(facts.to_string()),
        };
        send::to(cx, &subject, Some(&id), Payload::Hook(event));
    }
}
