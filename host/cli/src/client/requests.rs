//! The commands that show or cancel requests.

use anyhow::{Context, Result};
use console::style;
use merge_queue_model::uri::ChangeUri;
use serde_json::json;
use stagehost_api::admin::GetRunLogRequest;
use stagehost_api::gateway::{
    CancelRequest, GetRequestHistoryByIdRequest, GetRequestSummaryByIdRequest, HistoryEvent,
    RequestSummary,
};

use super::{Connection, PIPELINE, Recent, RequestId};
use crate::terminal::{self, indented, line, report};

impl Connection {
    pub async fn summary(
        &self,
        RequestId { queue, sqid }: RequestId,
    ) -> tonic::Result<RequestSummary> {
        let reply = self
            .client
            .gateway()
            .get_request_summary_by_id(GetRequestSummaryByIdRequest { sqid, queue })
            .await?;
        Ok(reply.into_inner().request.unwrap_or_default())
    }

    pub async fn history(
        &self,
        RequestId { queue, sqid }: RequestId,
    ) -> tonic::Result<Vec<HistoryEvent>> {
        let reply = self
            .client
            .gateway()
            .get_request_history_by_id(GetRequestHistoryByIdRequest { sqid, queue })
            .await?;
        Ok(reply.into_inner().events)
    }
}

pub async fn cancel(daemon: &Connection, id: RequestId, reason: String) -> Result<()> {
    let RequestId { queue, sqid } = id.clone();
    daemon.client.gateway().cancel(CancelRequest { sqid, reason, queue }).await?;
    let summary = daemon.summary(id).await?;
    report(daemon.as_json, &summary, || match summary.status.as_str() {
        status @ ("landed" | "error") => {
            line(&format!("{} has already ended as {status}", summary.sqid))
        }
        _ => line(&format!(
            "cancelling {}; a landing that is under way still goes through",
            summary.sqid
        )),
    })
}

pub async fn list(daemon: &Connection, recent: &Recent) -> Result<()> {
    let requests = daemon.recent(recent).await?;
    report(daemon.as_json, &json!({ "requests": requests }), || table(&requests))
}

pub async fn history(daemon: &Connection, id: &RequestId) -> Result<()> {
    let events = daemon.history(id.clone()).await?;
    let row = |event: &HistoryEvent| {
        let what = if event.r#type == "event" {
            format!("  {}", line(&event.event))
        } else {
            status_cell(&event.status)
        };
        let facts = ["build_id", "revision", "reason"]
            .into_iter()
            .filter_map(|key| event.metadata.get(key));
        let detail: Vec<_> =
            facts.map(String::as_str).chain(event.last_error.lines().next()).collect();
        [terminal::time(event.timestamp_ms), what, line(&detail.join(": "))]
    };
    report(daemon.as_json, &json!({ "events": events }), || {
        terminal::table(["TIME", "STATUS", "DETAIL"], events.iter().map(row))
    })
}

pub async fn logs(daemon: &Connection, id: &RequestId, build: Option<String>) -> Result<()> {
    let events = daemon.history(id.clone()).await?;
    let builds: Vec<&String> =
        events.iter().filter_map(|event| event.metadata.get("build_id")).collect();
    // The build that ended a request need not be the last that started.
    let error = events.last().map_or("", |event| &event.last_error);
    let blamed = builds.iter().find(|build| error.starts_with(&format!("build {build} ")));
    let key = build.or(blamed.or(builds.last()).map(|build| build.to_string()));
    let key =
        key.with_context(|| format!("{} has had no build; see `stagehost history {0}`", id.sqid))?;
    let own = events.iter().filter(|event| event.metadata.get("build_id") == Some(&key));
    if let Some(url) = own.rev().find_map(|event| event.metadata.get("build_url")) {
        let text = || line(&format!("{key} ran on hosted CI: {url}"));
        return report(daemon.as_json, &json!({ "build_id": key, "url": url }), text);
    }
    let request =
        GetRunLogRequest { pipeline: PIPELINE.into(), scope: id.queue.clone(), key: key.clone() };
    let log = daemon.client.admin().get_run_log(request).await?.into_inner().log;
    report(daemon.as_json, &json!({ "build_id": key, "log": log }), || indented(&log, 0))
}

fn table(requests: &[RequestSummary]) -> String {
    let row = |request: &RequestSummary| {
        let age = terminal::elapsed(request.received_at_ms, terminal::now_ms());
        [
            line(&request.sqid),
            changes_cell(&request.change_uris),
            age,
            status_cell(&request.status),
            error_cell(request),
        ]
    };
    terminal::table(["REQUEST", "CHANGES", "AGE", "STATUS", "DETAIL"], requests.iter().map(row))
}

/// A git change goes by its branch.
pub fn changes_cell(uris: &[String]) -> String {
    let short = |uri: &String| match ChangeUri::parse(uri) {
        Ok(ChangeUri::Git(pinned)) => match pinned.pull() {
            Some(number) => format!("{}#{number}", pinned.repository.repo),
            None => pinned.r#ref.trim_start_matches("refs/heads/").to_owned(),
        },
        Ok(ChangeUri::GitHub(pinned)) => pinned.label,
        _ => uri.clone(),
    };
    line(&uris.iter().map(short).collect::<Vec<_>>().join(", "))
}

pub fn status_cell(status: &str) -> String {
    let cell = style(line(status));
    let cell = match status {
        "landed" => cell.green(),
        "error" => cell.red(),
        "cancelling" | "cancelled" => cell.yellow(),
        _ => cell,
    };
    cell.to_string()
}

pub fn error_cell(request: &RequestSummary) -> String {
    let detail = request.metadata.get("reason").unwrap_or(&request.last_error);
    terminal::brief(detail, 120)
}
