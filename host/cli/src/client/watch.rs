//! Follows requests to their end: a live table on a terminal, and a line for each change elsewhere.

use std::collections::BTreeSet;
use std::error::Error;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use console::Term;
use futures::{StreamExt, TryStreamExt, stream};
use merge_queue_model::is_terminal;
use stagehost_api::gateway::{HistoryEvent, RequestSummary};
use tonic::Code;

use super::requests::{changes_cell, error_cell, status_cell};
use super::{Connection, RequestId, stages};
use crate::terminal::{self, indented, line};

/// Quick at first, since a request may fail at once, and slower while builds run.
const FIRST_POLL: Duration = Duration::from_millis(20);
const SLOWEST_POLL: Duration = Duration::from_millis(500);

/// How long the daemon may be away, as for a restart, before the watch gives up.
const PATIENCE: Duration = Duration::from_secs(60);

/// What a queue waits for is news only once nothing has moved for this long.
const STALLED: Duration = Duration::from_secs(3);

#[derive(Clone, Default, PartialEq)]
struct Row {
    summary: RequestSummary,
    latest: HistoryEvent,
}

/// Fails, naming them with their reasons, unless every request lands.
pub async fn until_landed(daemon: &Connection, ids: &[RequestId]) -> Result<()> {
    let requests = follow(daemon, ids).await?;
    if daemon.as_json {
        terminal::report(true, &serde_json::json!({ "requests": requests }), String::new)?;
    }
    let reasons = reasons(&requests);
    if !reasons.is_empty() {
        bail!("{} of {} did not land\n{}", reasons.len(), requests.len(), reasons.join("\n"));
    }
    Ok(())
}

/// A paragraph for each request that did not land.
pub fn reasons(requests: &[RequestSummary]) -> Vec<String> {
    let reason = |request: &RequestSummary| {
        let why = request.metadata.get("reason").unwrap_or(&request.last_error);
        let (id, changes, status) =
            (line(&request.sqid), changes_cell(&request.change_uris), line(&request.status));
        format!("{id} ({changes}) ended as {status}\n    {}", indented(why, 4))
            .trim_end()
            .to_owned()
    };
    requests.iter().filter(|request| request.status != "landed").map(reason).collect()
}

/// Returns the requests once all have ended.
pub async fn follow(daemon: &Connection, ids: &[RequestId]) -> Result<Vec<RequestSummary>> {
    let mut screen = Screen { terminal: Term::stdout(), height: 0 };
    let (mut rows, mut waits) = (vec![Row::default(); ids.len()], Vec::new());
    let (mut answered_at, mut moved_at, mut pause) = (None, Instant::now(), FIRST_POLL);
    loop {
        let is_stalled = moved_at.elapsed() > STALLED;
        match poll(daemon, ids, &rows, is_stalled).await {
            Ok((now, now_waits)) => {
                let is_over = now.iter().all(Row::has_ended);
                match (daemon.as_json, screen.terminal.is_term()) {
                    (true, _) => {}
                    (false, true) => screen.draw(&now, &now_waits, is_over)?,
                    (false, false) => {
                        append(&rows, &now, now_waits.iter().filter(|wait| !waits.contains(*wait)))?
                    }
                }
                if is_over {
                    return Ok(now.into_iter().map(|row| row.summary).collect());
                } else if now != rows {
                    moved_at = Instant::now();
                }
                (rows, waits, answered_at) = (now, now_waits, Some(Instant::now()));
            }
            Err(status) => {
                let is_away = matches!(status.code(), Code::Unavailable | Code::ResourceExhausted)
                    || status.source().is_some();
                if !is_away || answered_at.is_none_or(|at| at.elapsed() > PATIENCE) {
                    return Err(status.into());
                }
            }
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 5 / 4).min(SLOWEST_POLL);
    }
}

async fn poll(
    daemon: &Connection,
    ids: &[RequestId],
    rows: &[Row],
    is_stalled: bool,
) -> tonic::Result<(Vec<Row>, Vec<String>)> {
    let read = async |(id, row): (&RequestId, &Row)| -> tonic::Result<Row> {
        if row.has_ended() {
            return Ok(row.clone());
        }
        let summary = daemon.summary(id.clone()).await?;
        Ok(Row { summary, latest: daemon.history(id.clone()).await?.pop().unwrap_or_default() })
    };
    let rows = stream::iter(ids.iter().zip(rows)).map(read).buffered(16).try_collect().await?;
    let mut waits = Vec::new();
    for queue in ids.iter().filter(|_| is_stalled).map(|id| &id.queue).collect::<BTreeSet<_>>() {
        waits.extend(
            stages::waits(daemon, queue)
                .await?
                .iter()
                .map(|wait| format!("waiting: {}", line(wait))),
        );
    }
    Ok((rows, waits))
}

fn append<'a>(before: &[Row], now: &[Row], waits: impl Iterator<Item = &'a String>) -> Result<()> {
    for (_, row) in before.iter().zip(now).filter(|(before, now)| before.text() != now.text()) {
        terminal::print(&row.text())?;
    }
    waits.into_iter().try_for_each(|wait| terminal::print(wait))
}

impl Row {
    fn has_ended(&self) -> bool {
        is_terminal(&self.summary.status)
    }

    fn detail(&self) -> String {
        match self.latest.event.as_str() {
            _ if self.has_ended() || !self.summary.last_error.is_empty() => {
                error_cell(&self.summary)
            }
            "waiting" => "passed; waiting for those ahead".to_owned(),
            "invalidated" => "one ahead has left; building again".to_owned(),
            event => line(&[event, &self.latest.last_error].join(" ")),
        }
    }

    fn text(&self) -> String {
        line(
            &[
                self.summary.sqid.clone(),
                changes_cell(&self.summary.change_uris),
                self.summary.status.clone(),
                self.detail(),
            ]
            .join(" "),
        )
    }
}

struct Screen {
    terminal: Term,
    /// The lines drawn last time.
    height: usize,
}

impl Screen {
    fn draw(&mut self, rows: &[Row], waits: &[String], is_last: bool) -> Result<()> {
        let (height, width) = self.terminal.size();
        // Lines that scrolled away cannot be redrawn, so a long table shows what still moves.
        let room =
            if is_last { usize::MAX } else { usize::from(height).saturating_sub(waits.len() + 2) };
        let shown = rows.iter().filter(|row| rows.len() <= room || !row.has_ended()).take(room);
        let cells = |row: &Row| {
            let Row { summary, latest } = row;
            let until_ms = if row.has_ended() { latest.timestamp_ms } else { terminal::now_ms() };
            let elapsed = terminal::elapsed(summary.received_at_ms, until_ms);
            [
                line(&summary.sqid),
                changes_cell(&summary.change_uris),
                elapsed,
                status_cell(&summary.status),
                row.detail(),
            ]
        };
        let table = terminal::table(
            ["REQUEST", "CHANGES", "ELAPSED", "STATUS", "DETAIL"],
            shown.map(cells),
        );
        let lines = table.lines().chain(waits.iter().map(String::as_str));
        let lines: Vec<_> = lines
            .map(|line| console::truncate_str(line, usize::from(width).saturating_sub(1), "…"))
            .collect();
        self.terminal.clear_last_lines(self.height)?;
        self.height = lines.len();
        terminal::print(&lines.join("\n"))
    }
}
