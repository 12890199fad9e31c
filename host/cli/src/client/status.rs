//! `stagehost status`: what a request or a queue waits for, and when it is likely to land.

use anyhow::Result;
use merge_queue_model::is_terminal;
use serde_json::json;
use stagehost_api::queue::{
    ExplainRequest, ExplainResponse, ListRequestsRequest, Priority, RequestBrief, Standing, Trial,
};

use super::requests::{changes_cell, status_cell};
use super::{Connection, RequestId, stages};
use crate::terminal::{self, indented, line, report};

/// The scheduler's account, and what holds the queue or one of its stages.
async fn explain(daemon: &Connection, queue: &str) -> Result<(ExplainResponse, Vec<String>)> {
    let explained = daemon
        .client
        .queue()
        .explain(ExplainRequest { queue: queue.to_owned() })
        .await?
        .into_inner();
    let waits = [explained.notices.clone(), stages::waits(daemon, queue).await?].concat();
    Ok((explained, waits))
}

pub async fn request(daemon: &Connection, id: &RequestId) -> Result<()> {
    let summary = daemon.summary(id.clone()).await?;
    let (explained, waits) = if is_terminal(&summary.status) {
        Default::default()
    } else {
        explain(daemon, &id.queue).await?
    };
    let found = explained.requests.iter().enumerate().find(|(_, own)| own.sqid == summary.sqid);
    let mut value = serde_json::to_value(&summary)?;
    value["waiting_for"] = json!(waits);
    value["standing"] = json!(found.map(|(_, standing)| standing));
    report(daemon.as_json, &value, || {
        let mut fields = vec![("request", summary.sqid.clone()), ("queue", summary.queue.clone())];
        fields.push(("status", summary.status.clone()));
        fields.push(("error", summary.last_error.clone()));
        fields.extend(summary.change_uris.iter().map(|uri| ("change", uri.clone())));
        fields.extend(
            ["reason", "revision"]
                .map(|key| (key, summary.metadata.get(key).cloned().unwrap_or_default())),
        );
        if let Some((place, standing)) = found {
            fields.push(("place", format!("{}{}", place + 1, priority(standing))));
            fields.push(("waits for", standing.waits_for.clone()));
            fields.extend(standing.builds.iter().map(|trial| ("build", build(trial))));
            fields.push(("lands", likely(standing)));
        }
        fields.extend(waits.iter().map(|wait| ("waiting", wait.clone())));
        terminal::fields(fields)
    })
}

pub async fn queue(daemon: &Connection, queue: Option<String>) -> Result<()> {
    let mut others = if queue.is_none() { daemon.queues().await? } else { Vec::new() };
    let queue = daemon.queue(queue).await?;
    others.retain(|other| *other != queue);
    let listed = daemon
        .client
        .queue()
        .list_requests(ListRequestsRequest { queue: queue.clone() })
        .await?
        .into_inner();
    let (mut requests, open_count) = (listed.open, listed.open_count);
    let (ExplainResponse { requests: standings, budget, running_builds, .. }, waits) =
        explain(daemon, &queue).await?;
    let place = |request: &RequestBrief| standings.iter().position(|own| own.sqid == request.sqid);
    requests.sort_by_cached_key(|request| place(request).unwrap_or(usize::MAX));
    let value = json!({
        "queue": queue, "requests": requests, "open_count": open_count, "standings": standings, "waiting_for": waits,
        "budget": budget, "running_builds": running_builds,
    });
    report(daemon.as_json, &value, || {
        let rows = requests
            .iter()
            .map(|request| row(request, place(request).map(|place| &standings[place])));
        let table =
            terminal::table(["REQUEST", "CHANGES", "AGE", "STATUS", "LANDS", "WAITS FOR"], rows);
        let requests = if requests.is_empty() {
            line(&format!("{queue} is empty"))
        } else {
            let more = open_count as usize - requests.len();
            let more = if more > 0 { format!("and {more} more\n") } else { String::new() };
            format!("{table}\n{more}{running_builds} of {budget} builds are running")
        };
        let waits = waits.iter().map(|wait| format!("\nwaiting: {}", indented(wait, 2)));
        let named = terminal::brief(&others.join(", "), 200);
        let hint = (!others.is_empty()).then(|| format!("\n--queue shows another: {named}"));
        requests + &waits.chain(hint).collect::<String>()
    })
}

fn row(request: &RequestBrief, standing: Option<&Standing>) -> [String; 6] {
    let waits_for = match standing {
        _ if !request.detail.is_empty() => terminal::brief(&request.detail, 120),
        Some(standing) => line(&standing.waits_for),
        None if request.status == "batched" => "its turn".to_owned(),
        None => String::new(),
    };
    [
        line(&request.sqid) + &standing.map(priority).unwrap_or_default(),
        changes_cell(&request.change_uris),
        terminal::elapsed(request.received_at_ms, terminal::now_ms()),
        status_cell(&request.status),
        standing.map(likely).unwrap_or_default(),
        waits_for,
    ]
}

fn priority(standing: &Standing) -> String {
    match standing.priority() {
        Priority::Normal => String::new(),
        other => format!(" ({})", other.as_str_name().to_lowercase()),
    }
}

fn likely(Standing { chance, likely_at_ms, .. }: &Standing) -> String {
    let chance = format!("{:.0} % likely", (chance * 100.0).clamp(1.0, 99.0));
    match likely_at_ms {
        0 => chance,
        at_ms => format!("in about {}, {chance}", terminal::elapsed(terminal::now_ms(), *at_ms)),
    }
}

fn build(Trial { build_id, sqids, state, chance, started_at_ms }: &Trial) -> String {
    let members = match &sqids[..] {
        [first, _, _, _, .., last] => format!("{} requests, {first} to {last}", sqids.len()),
        few => few.join(" + "),
    };
    let chance = (chance * 100.0).clamp(1.0, 99.0);
    match (state.as_str(), started_at_ms) {
        ("running", 0) => format!("being composed ({members})"),
        ("running", at_ms) => {
            format!(
                "{build_id} ({members}) has run for {}; {chance:.0} % likely to pass",
                terminal::elapsed(*at_ms, terminal::now_ms())
            )
        }
        _ => format!("{build_id} ({members}) {state}").trim_start().to_owned(),
    }
}
