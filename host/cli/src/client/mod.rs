//! The commands that talk to a daemon. They decide nothing: that is for the stages.

mod connection;
mod dead_letters;
pub mod deploy;
mod hosts;
pub mod land;
mod messages;
mod modes;
mod names;
mod oci;
mod publish;
mod repairs;
mod requests;
mod retry;
mod routes;
mod stages;
mod state;
mod status;
pub mod tokens;
mod topics;
pub mod watch;

use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use stagehost_api::gateway::RequestSummary;

pub use self::connection::{Connection, explain};
use crate::{Global, terminal};

const PIPELINE: &str = "merge-queue";

#[derive(Subcommand)]
pub enum Command {
    /// Queue a change. Several branches or URIs form one stack, bottom first.
    Land(land::Land),
    /// Withdraw a request, unless it is already landing.
    Cancel {
        #[command(flatten)]
        request: Named,
        /// Shown in the request's history.
        #[arg(long, default_value = "")]
        reason: String,
    },
    /// Queue requests again that have ended without landing, in their first order.
    Retry(retry::Retry),
    /// Explain a request, or else a queue: what each waits for, and when it is likely to land.
    Status {
        /// A request id, such as main/7.
        request: Option<String>,
        #[arg(long)]
        queue: Option<String>,
    },
    /// Show everything that happened to a request.
    History(Named),
    /// Print the output of a request's latest build.
    Logs {
        #[command(flatten)]
        request: Named,
        /// Another of its builds, by the id in its history.
        #[arg(long)]
        build: Option<String>,
    },
    /// List a queue's requests, newest first.
    List(Recent),
    /// Follow requests until they end. Exits 1 unless all of them land.
    Watch {
        /// Request ids [default: those of the last 15 minutes].
        requests: Vec<String>,
        #[command(flatten)]
        recent: Recent,
    },
    /// Pause, drain and resume a queue.
    #[command(subcommand)]
    Queue(modes::Command),
    /// Show, deploy, roll back and pause stages.
    #[command(subcommand)]
    Stage(stages::Command),
    /// Look into topics, publish to them, and repair them.
    #[command(subcommand)]
    Topic(topics::Command),
    /// Look into dead letters, and requeue or delete them.
    #[command(subcommand)]
    Dlq(dead_letters::Command),
    /// Read what stages have stored.
    #[command(subcommand)]
    State(state::Command),
    /// Show who changed what, newest first.
    Audit(tokens::Audit),
    /// Show what each bridge has sent and received, and what it waits for.
    Bridges,
    /// Show the running hosts, and how they share the work.
    Hosts(hosts::Hosts),
    /// Have each host read its configuration and pipelines again, and take all of it in or none.
    Reload,
}

#[derive(Args)]
pub struct Named {
    /// A request id, such as main/7.
    request: String,
    /// [default: the one in the id]
    #[arg(long)]
    queue: Option<String>,
}

#[derive(Args)]
pub struct Recent {
    /// [default: the only queue, or main]
    #[arg(long)]
    queue: Option<String>,
    /// Only requests this recent, as in 90s or 2h.
    #[arg(long, value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    /// The most requests; 0 for all [default: 50 to list, and all to watch].
    #[arg(long)]
    limit: Option<usize>,
}

#[derive(Clone)]
pub struct RequestId {
    pub queue: String,
    pub sqid: String,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<()> {
        let daemon = Connection::open(global)?;
        let named = async |Named { request, queue }| daemon.request_id(request, queue).await;
        match self {
            Self::Land(land) => land.run(&daemon).await,
            Self::Cancel { request, reason } => {
                requests::cancel(&daemon, named(request).await?, reason).await
            }
            Self::Status { request: Some(request), queue } => {
                status::request(&daemon, &named(Named { request, queue }).await?).await
            }
            Self::Status { request: None, queue } => status::queue(&daemon, queue).await,
            Self::History(request) => requests::history(&daemon, &named(request).await?).await,
            Self::Logs { request, build } => {
                requests::logs(&daemon, &named(request).await?, build).await
            }
            Self::List(recent) => {
                requests::list(&daemon, &Recent { limit: recent.limit.or(Some(50)), ..recent })
                    .await
            }
            Self::Watch { requests, recent } => {
                let mut ids = Vec::new();
                for request in requests {
                    ids.push(daemon.request_id(request, recent.queue.clone()).await?);
                }
                if ids.is_empty() {
                    let since = recent.since.or(Some(Duration::from_secs(15 * 60)));
                    let found = daemon.recent(&Recent { since, ..recent }).await?.into_iter().rev();
                    ids.extend(
                        found.map(|RequestSummary { queue, sqid, .. }| RequestId { queue, sqid }),
                    );
                }
                watch::until_landed(&daemon, &ids).await
            }
            Self::Queue(command) => command.run(&daemon).await,
            Self::Topic(command) => command.run(&daemon).await,
            Self::Bridges => routes::bridges(&daemon).await,
            Self::Hosts(hosts) => hosts.run(&daemon).await,
            Self::Retry(retry) => retry.run(&daemon).await,
            Self::Dlq(command) => command.run(&daemon).await,
            Self::State(command) => command.run(&daemon).await,
            Self::Audit(audit) => audit.run(&daemon).await,
            Self::Reload => deploy::reload(&daemon).await,
            Self::Stage(command) => command.run(&daemon).await,
        }
    }
}

/// A `--limit` of 0 means all.
fn at_most(limit: usize) -> usize {
    if limit == 0 { usize::MAX } else { limit }
}

fn remark_on_age(counted_ms_ago: i64) {
    if counted_ms_ago >= 1000 {
        terminal::remark(&format!(
            "There is much to count, so these counts are {} old.",
            terminal::elapsed(0, counted_ms_ago)
        ));
    }
}
