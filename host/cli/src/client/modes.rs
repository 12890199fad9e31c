//! `stagehost queue`: pausing, draining and resuming.

use anyhow::Result;
use clap::{Args, Subcommand};
use stagehost_api::queue::{Mode, SetModeRequest};

use super::Connection;
use crate::terminal::{line, report};

#[derive(Subcommand)]
pub enum Command {
    /// Start no build and land nothing. Requests are still taken, and keep their order.
    Pause(Target),
    /// Take no more requests, and finish those that are queued.
    Drain(Target),
    /// End a pause or a drain.
    Resume {
        /// [default: the only queue, or main]
        #[arg(long)]
        queue: Option<String>,
    },
}

#[derive(Args)]
pub struct Target {
    /// [default: the only queue, or main]
    #[arg(long)]
    queue: Option<String>,
    /// Shown to those who wait.
    #[arg(long, default_value = "")]
    reason: String,
}

impl Command {
    pub async fn run(self, daemon: &Connection) -> Result<()> {
        let (mode, Target { queue, reason }) = match self {
            Self::Pause(target) => (Mode::Paused, target),
            Self::Drain(target) => (Mode::Draining, target),
            Self::Resume { queue } => (Mode::Open, Target { queue, reason: String::new() }),
        };
        let queue = daemon.queue(queue).await?;
        let request = SetModeRequest { queue: queue.clone(), mode: mode.into(), reason };
        let previous = daemon.client.queue().set_mode(request).await?.into_inner().previous();
        let value = serde_json::json!({ "queue": queue, "mode": mode, "previous": previous });
        report(daemon.as_json, &value, || {
            let already = if previous == mode { "already " } else { "" };
            line(&format!("{queue} is {already}{}", mode.as_str_name().to_lowercase()))
        })
    }
}
