//! `stagehost doctor`: tries what a configuration relies on outside the daemon.

mod builds;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use console::style;
use merge_queue_model::{ForgeType, Hosted, Settings};
use serde::Serialize;
use stagehost_api::Client;
use stagehost_api::forge::{ExamineRequest, ExamineResponse, TryChecksRequest};
use stagehost_contract::Problems;
use tempfile::TempDir;

use self::builds::BuildTarget;
use crate::config::Config;
use crate::daemon::Daemon;
use crate::{Global, check, terminal};

#[derive(Args)]
pub struct Doctor {
    /// Also push a copy of each branch's tip to a queue branch, and wait this long for its `checks` to start.
    #[arg(long, value_name = "TIME", num_args = 0..=1, default_missing_value = "5m", value_parser = humantime::parse_duration)]
    try_ci: Option<Duration>,
    /// Do not run each queue's `build` on its branch.
    #[arg(long)]
    skip_build: bool,
}

#[derive(Serialize)]
struct Finding {
    subject: String,
    problems: Vec<String>,
}

/// A daemon of its own, which only the forge's service runs in.
pub struct Examiner {
    client: Client,
    daemon: Daemon,
    _scratch: TempDir,
}

impl Doctor {
    pub async fn run(self, global: &Global) -> Result<()> {
        let read = || Config::read(&global.config);
        check::check(read()?).await?;
        let config = read()?;
        let (named, queues) = (config.named(&mut Problems::default()), queues(&config)?);
        let mut findings = builds::check_sandboxes(&named, &queues).await;
        findings.extend(builds::check_workspaces(&config)?);
        let mut note = |subject, problems| findings.push(Finding { subject, problems });
        let mut build_targets = Vec::new();
        let has_forge = |own: &Settings| {
            own.forge.as_ref().is_some_and(|forge| forge.r#type != ForgeType::Plugin)
        };
        let mut examiner = None;
        for (queue, settings) in &queues {
            let Some(remote) =
                settings.repository.as_ref().and_then(|name| named.repositories.get(name))
            else {
                continue;
            };
            let branch = Some(settings.branch()).filter(|_| !queue.contains('*'));
            let reached = remote.probe(branch, TempDir::new()?.path()).await;
            let problem = reached.as_ref().err().map(ToString::to_string);
            note(format!("the remote of `{queue}`"), Vec::from_iter(problem));
            if let (Ok(branch), Some(command), Some(repository)) =
                (&reached, &settings.build, &settings.repository)
                && !self.skip_build
            {
                build_targets.push(BuildTarget {
                    queue,
                    command,
                    repository,
                    branch: branch.clone(),
                });
            }
            let is_examined =
                has_forge(settings) || (settings.forge.is_none() && settings.hosted().is_some());
            if !is_examined || reached.is_err() {
                continue;
            }
            let examiner = match &mut examiner {
                Some(examiner) => examiner,
                unstarted => unstarted.insert(Examiner::start(read()?).await?),
            };
            note(format!("the code host of `{queue}`"), examiner.examine(queue).await.problems);
            if let Some((timeout, Hosted::Checks(_))) = self.try_ci.zip(settings.hosted()) {
                let tried = examiner.try_checks(queue, settings, timeout).await;
                note(
                    format!("the checks of `{queue}`"),
                    tried.unwrap_or_else(|status| vec![status.message().to_owned()]),
                );
            }
        }
        if let Some(examiner) = examiner {
            examiner.stop().await;
        }
        findings.extend(builds::check_builds(&config, &named, &build_targets).await?);
        terminal::report(global.json, &serde_json::json!({ "findings": findings }), || {
            let configuration =
                Finding { subject: "the configuration".to_owned(), problems: Vec::new() };
            [&configuration]
                .into_iter()
                .chain(&findings)
                .map(Finding::text)
                .collect::<Vec<_>>()
                .join("\n")
        })?;
        let count: usize = findings.iter().map(|finding| finding.problems.len()).sum();
        ensure!(count == 0, "found {}", terminal::counted(count as i64, "problem"));
        Ok(())
    }
}

impl Finding {
    fn text(&self) -> String {
        let mark =
            if self.problems.is_empty() { style("ok  ").green() } else { style("FAIL").red() };
        let problems = self
            .problems
            .iter()
            .map(|problem| format!("\n      - {}", terminal::indented(problem, 8)));
        format!("{mark}  {}{}", terminal::line(&self.subject), problems.collect::<String>())
    }
}

fn queues(config: &Config) -> Result<BTreeMap<String, Settings>> {
    let shared =
        config.pipelines.get("merge-queue").map(|own| own.settings.clone()).unwrap_or_default();
    let declared =
        config.tables.get("queues").and_then(toml::Value::as_table).into_iter().flatten();
    let settings = |(queue, own): (&String, &toml::Value)| {
        let merged: toml::Table =
            shared.clone().into_iter().chain(own.as_table().cloned().unwrap_or_default()).collect();
        Ok((queue.clone(), merged.try_into()?))
    };
    declared.map(settings).collect()
}

impl Examiner {
    pub async fn start(config: Config) -> Result<Self> {
        let scratch = TempDir::new().context("cannot make a temporary folder")?;
        let daemon =
            Daemon::start(config.passive(scratch.path()), vec!["forge".to_owned()]).await?;
        let client =
            Client::new(&daemon.address.to_string(), &daemon.token).map_err(anyhow::Error::msg)?;
        Ok(Self { client, daemon, _scratch: scratch })
    }

    pub async fn stop(self) {
        drop(self.client);
        self.daemon.stop().await;
    }

    pub async fn examine(&self, queue: &str) -> ExamineResponse {
        match self.client.forge().examine(ExamineRequest { queue: queue.to_owned() }).await {
            Ok(response) => response.into_inner(),
            Err(status) => ExamineResponse {
                problems: vec![status.message().to_owned()],
                ..Default::default()
            },
        }
    }

    async fn try_checks(
        &self,
        queue: &str,
        settings: &Settings,
        timeout: Duration,
    ) -> tonic::Result<Vec<String>> {
        let (started, mut commit) = (Instant::now(), String::new());
        loop {
            let is_last = started.elapsed() >= timeout;
            let request = TryChecksRequest { queue: queue.to_owned(), commit, is_last };
            let tried = self.client.forge().try_checks(request).await?.into_inner();
            if is_last || tried.silent_checks.is_empty() {
                let branch = &tried.branch;
                let prefix = &settings.branch_prefix;
                let problem = |name| {
                    format!(
                        "`{name}` did not report on {branch}; have CI build pushes to {prefix}/**"
                    )
                };
                return Ok(tried.silent_checks.iter().map(problem).collect());
            }
            commit = tried.commit;
            tokio::time::sleep(settings.poll / 4).await;
        }
    }
}
