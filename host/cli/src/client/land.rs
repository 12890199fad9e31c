//! `stagehost land`: pins branches or pull requests to their commits, and queues them.

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use merge_queue_model::uri::{ChangeUri, Location, pull_request};
use stagehost_api::admin::{GetSettingsRequest, ResolveRefRequest};
use stagehost_api::forge::ResolveRequest;
use stagehost_api::gateway::LandRequest;
use stagehost_api::queue::Priority;
use stagehost_api::{Change, Strategy};
use stagehost_contract::suggest;
use tonic::Code;

use super::{Connection, PIPELINE, RequestId, watch};
use crate::terminal;

#[derive(Args, Default)]
pub struct Land {
    /// Branches that have been pushed to the queue's repository, or the web addresses of pull requests.
    #[arg(value_name = "BRANCH", required_unless_present = "uris")]
    pub branches: Vec<String>,
    /// A change URI. These go on top of the branches.
    #[arg(long = "uri", value_name = "URI")]
    pub uris: Vec<String>,
    /// [default: the one for a pull request's base, or else the only queue, or main]
    #[arg(long)]
    pub queue: Option<String>,
    /// [default: the queue's own]
    #[arg(long, ignore_case = true)]
    pub strategy: Option<StrategyName>,
    #[arg(long, ignore_case = true, default_value = "normal")]
    pub priority: PriorityName,
    /// A build target that it affects, for a queue whose lanes go by targets.
    #[arg(long = "target", value_name = "TARGET")]
    pub targets: Vec<String>,
    /// Follow the request, and exit 1 unless it lands.
    #[arg(long)]
    pub wait: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum StrategyName {
    Default,
    Rebase,
    #[value(alias = "squash_rebase", alias = "squash")]
    SquashRebase,
    Merge,
    Promote,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum PriorityName {
    #[default]
    Normal,
    /// Ahead of the requests that no build has yet.
    High,
    /// Ahead of those being built as well. With the role `operate`, also through a freeze.
    Hotfix,
}

impl Land {
    pub async fn run(self, daemon: &Connection) -> Result<()> {
        let (id, uris) = self.submit(daemon).await?;
        if !(self.wait && daemon.as_json) {
            let queued =
                serde_json::json!({ "sqid": id.sqid, "queue": id.queue, "change_uris": uris });
            terminal::report(daemon.as_json, &queued, || {
                terminal::lines(&format!("{}\nqueued as {}", uris.join("\n"), id.sqid))
            })?;
        }
        if self.wait { watch::until_landed(daemon, &[id]).await } else { Ok(()) }
    }

    pub async fn submit(&self, daemon: &Connection) -> Result<(RequestId, Vec<String>)> {
        let (queue, uris) = if self.branches.iter().any(|own| own.contains("://")) {
            self.pin_pull_requests(daemon).await?
        } else {
            self.pin_branches(daemon).await?
        };
        self.queue_up(daemon, queue, uris).await
    }

    /// Each queue is asked whether a pull request is for it.
    async fn pin_pull_requests(&self, daemon: &Connection) -> Result<(String, Vec<String>)> {
        let (declared, mut queue, mut uris) =
            (daemon.queues().await?, self.queue.clone(), Vec::new());
        for url in &self.branches {
            pull_request(url).with_context(|| {
                format!("{url:?} is not a pull request's web address; pass a change URI with --uri")
            })?;
            let mut found = None;
            for name in &declared {
                match daemon
                    .client
                    .forge()
                    .resolve(ResolveRequest { queue: name.clone(), url: url.clone() })
                    .await
                {
                    Ok(resolved)
                        if queue.as_ref().is_none_or(|own| *own == resolved.get_ref().queue) =>
                    {
                        found = Some(resolved.into_inner());
                        break;
                    }
                    Err(status)
                        if ![Code::NotFound, Code::PermissionDenied].contains(&status.code()) =>
                    {
                        return Err(status.into());
                    }
                    _ => {}
                }
            }
            let found = found.with_context(|| match &queue {
                Some(queue) => format!("{url} is not for the queue `{queue}`"),
                None => {
                    format!("no queue with a `forge` lands on the repository and base of {url}")
                }
            })?;
            queue = Some(found.queue);
            uris.push(found.uri);
        }
        Ok((queue.unwrap_or_default(), [uris, self.uris.clone()].concat()))
    }

    async fn pin_branches(&self, daemon: &Connection) -> Result<(String, Vec<String>)> {
        let queue = daemon.queue(self.queue.clone()).await?;
        let mut admin = daemon.client.admin();
        let settings = admin
            .get_settings(GetSettingsRequest { pipeline: PIPELINE.into(), scope: queue.clone() })
            .await;
        let settings: serde_json::Value = match settings {
            Ok(settings) => serde_json::from_str(&settings.into_inner().settings)?,
            Err(status) if status.code() == Code::NotFound => {
                bail!(
                    "there is no queue `{queue}`; {}",
                    suggest(&queue, daemon.queues().await?.iter().map(String::as_str))
                )
            }
            Err(status) => return Err(status.into()),
        };
        let repository = settings["repository"].as_str();

        let mut uris = Vec::new();
        for branch in &self.branches {
            let repository = repository.with_context(|| {
                format!("`{queue}` is a fake queue, with no branches; use --uri")
            })?;
            let name = if branch.starts_with("refs/") {
                branch.clone()
            } else {
                format!("refs/heads/{branch}")
            };
            let request = ResolveRefRequest {
                repository: repository.to_owned(),
                r#ref: name.clone(),
                pipeline: PIPELINE.into(),
                scope: queue.clone(),
            };
            let resolved = admin.resolve_ref(request).await?.into_inner();
            uris.push(Location::of_remote(&resolved.location).uri(&name, &resolved.commit));
        }
        for uri in self.uris.iter().filter(|_| repository.is_some()) {
            ChangeUri::parse(uri).map_err(anyhow::Error::msg)?;
        }
        Ok((queue, [uris, self.uris.clone()].concat()))
    }

    async fn queue_up(
        &self,
        daemon: &Connection,
        queue: String,
        uris: Vec<String>,
    ) -> Result<(RequestId, Vec<String>)> {
        let strategy = match self.strategy.unwrap_or(StrategyName::Default) {
            StrategyName::Default => Strategy::Default,
            StrategyName::Rebase => Strategy::Rebase,
            StrategyName::SquashRebase => Strategy::SquashRebase,
            StrategyName::Merge => Strategy::Merge,
            StrategyName::Promote => Strategy::Promote,
        };
        let priority = match self.priority {
            PriorityName::Normal => Priority::Normal,
            PriorityName::High => Priority::High,
            PriorityName::Hotfix => Priority::Hotfix,
        };
        let request = LandRequest {
            queue: queue.clone(),
            change: Some(Change { uris: uris.clone() }),
            strategy: strategy.into(),
            priority: priority.into(),
            targets: self.targets.clone(),
            ..LandRequest::default()
        };
        let sqid = daemon.client.gateway().land(request).await?.into_inner().sqid;
        Ok((RequestId { queue, sqid }, uris))
    }
}
