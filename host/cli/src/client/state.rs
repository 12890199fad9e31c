//! `stagehost state`.

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use stagehost_api::admin::{ScanStateRequest, ScanStateResponse, StateEntry};

use super::{Connection, at_most};
use crate::terminal::{self, brief, line, report};

#[derive(Subcommand)]
pub enum Command {
    /// Print one key's value, as JSON.
    Get {
        #[command(flatten)]
        place: Place,
        key: String,
    },
    /// Show keys and their values, in order.
    Scan {
        #[command(flatten)]
        place: Place,
        /// Only the keys that start with this.
        prefix: Option<String>,
        /// Begin at this key.
        #[arg(long, value_name = "KEY")]
        start: Option<String>,
        /// The most to show; 0 for all.
        #[arg(long, default_value_t = 50)]
        limit: usize,
    },
}

#[derive(Args)]
pub struct Place {
    pipeline: String,
    /// A queue is a scope [default: the pipeline's only one, or main, or default].
    #[arg(long, visible_alias = "queue")]
    scope: Option<String>,
}

impl Command {
    pub async fn run(self, daemon: &Connection) -> Result<()> {
        match self {
            Self::Get { place, key } => {
                let found = scan(daemon, place, key.clone(), String::new(), 1).await?.entries.pop();
                let entry = found.filter(|own| own.key == key).with_context(|| {
                    format!("there is no key {key:?}; see `stagehost state scan`")
                })?;
                terminal::print(&terminal::pretty(&entry.value))
            }
            Self::Scan { place, prefix, start, limit } => {
                let limit = at_most(limit);
                let found = scan(
                    daemon,
                    place,
                    prefix.unwrap_or_default(),
                    start.unwrap_or_default(),
                    limit,
                )
                .await?;
                let row = |own: &StateEntry| [line(&own.key), brief(&own.value, 200)];
                report(daemon.as_json, &found, || {
                    terminal::table(["KEY", "VALUE"], found.entries.iter().map(row))
                })
            }
        }
    }
}

async fn scan(
    daemon: &Connection,
    Place { pipeline, scope }: Place,
    prefix: String,
    start: String,
    limit: usize,
) -> Result<ScanStateResponse> {
    let (scope, mut entries) = (daemon.scope(&pipeline, scope).await?, Vec::new());
    let mut request = ScanStateRequest { pipeline, scope, prefix, start, limit: 0 };
    loop {
        request.limit = (limit - entries.len()).min(1000) as u32;
        let page = daemon.client.admin().scan_state(request.clone()).await?.into_inner();
        entries.extend(page.entries);
        if entries.is_empty() {
            super::names::check_scope(daemon, &request.pipeline, &request.scope).await?;
        }
        if page.next_start.is_empty() || entries.len() >= limit {
            return Ok(ScanStateResponse { entries, next_start: page.next_start });
        }
        request.start = page.next_start;
    }
}
