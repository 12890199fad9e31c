//! Tries each command's sandbox, and each queue's build on its branch.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use merge_queue_model::Settings;
use stagehost_runtime::{
    Folders, Named, Runtime, SandboxConfig, TrialBuild, TrialError, find_retired_workspaces,
    probe_sandbox,
};
use tokio_util::sync::CancellationToken;

use super::Finding;
use crate::config::Config;
use crate::terminal;

/// A queue with a local build, whose remote answered.
pub(super) struct BuildTarget<'a> {
    pub queue: &'a str,
    pub command: &'a str,
    pub repository: &'a str,
    pub branch: String,
}

pub(super) async fn check_sandboxes(
    named: &Named,
    queues: &BTreeMap<String, Settings>,
) -> Vec<Finding> {
    let builds = queues.values().flat_map(|settings| [&settings.build, &settings.targets]);
    let builds: BTreeSet<_> = builds.flatten().collect();
    let mut findings = Vec::new();
    for (name, command) in &named.commands {
        let Some(sandbox) = command.select_sandbox(builds.contains(name)) else { continue };
        let subject = format!("the sandbox of [commands.{name}]");
        findings.push(match probe_sandbox(command, &sandbox, &named.protected).await {
            Ok(backend) => {
                Finding { subject: format!("{subject}, under {backend}"), problems: Vec::new() }
            }
            Err(error) => Finding { subject, problems: vec![error.to_string()] },
        });
    }
    findings
}

pub(super) fn check_workspaces(config: &Config) -> Result<Option<Finding>> {
    let describe = |path: std::path::PathBuf| {
        format!(
            "a build left files that the daemon cannot delete; delete {} as root",
            path.display()
        )
    };
    let problems: Vec<_> =
        find_retired_workspaces(&config.work()?).into_iter().map(describe).collect();
    Ok((!problems.is_empty()).then(|| Finding { subject: "the workspaces".to_owned(), problems }))
}

/// It uses a mirror and a workspace of its own, on the daemon's file system, so a daemon can run meanwhile.
pub(super) async fn check_builds(
    config: &Config,
    named: &Named,
    targets: &[BuildTarget<'_>],
) -> Result<Vec<Finding>> {
    if targets.is_empty() {
        return Ok(Vec::new());
    }
    let scratch = tempfile::TempDir::with_prefix_in("doctor-", config.work()?)
        .context("cannot create a directory under `work`")?;
    let [mirrors, work, logs] = ["mirrors", "work", "logs"].map(|name| scratch.path().join(name));
    let runtime =
        Runtime::new(Folders { compile_cache: config.compile_cache()?, mirrors, work, logs })?;
    let runtime = runtime.with(named.clone()).await?;
    // Ctrl-C ends the build first, so that its files are deleted.
    let stop = CancellationToken::new();
    let stop_on_interrupt = stop.clone();
    tokio::spawn(async move {
        tokio::signal::ctrl_c().await.ok();
        stop_on_interrupt.cancel();
    });
    let mut findings = Vec::new();
    for BuildTarget { queue, command, repository, branch } in targets {
        terminal::remark(&format!(
            "Building {branch} with [commands.{command}]; --skip-build leaves this out"
        ));
        let variables = [
            ("SQ_QUEUE", *queue),
            ("SQ_BUILD_ID", "doctor"),
            ("SQ_BASE_URIS", "[]"),
            ("SQ_HEAD_URIS", "[]"),
        ];
        let variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        let build = TrialBuild { command, repository, branch, variables };
        let result = runtime.commands.run_trial_build(&runtime.git, build, &stop).await;
        if stop.is_cancelled() {
            bail!("interrupted");
        }
        let mut problems = Vec::from_iter(result.as_ref().err().map(ToString::to_string));
        if let Err(TrialError::Failed { .. } | TrialError::TimedOut) = result {
            let sandbox =
                named.commands.get(*command).and_then(|config| config.select_sandbox(true));
            if let (Some(sandbox), Some(problem)) = (sandbox, problems.first_mut()) {
                *problem += &describe_sandbox_settings(command, &sandbox, &named.protected.ports);
            }
        }
        findings
            .push(Finding { subject: format!("the build of `{queue}`, on {branch}"), problems });
    }
    Ok(findings)
}

fn describe_sandbox_settings(
    command: &str,
    sandbox: &SandboxConfig,
    protected_ports: &[u16],
) -> String {
    let network = if sandbox.network { "network = true, " } else { "" };
    let mut text = format!(
        "\nIt ran in the sandbox of [commands.{command}]. If it passes elsewhere and needs"
    );
    if !sandbox.network {
        text += "\n  the network: set `sandbox = { network = true }`";
    }
    text += &format!(
        "\n  a file outside the system and its toolchains: set `sandbox = {{ {network}read = [\"PATH\"] }}`"
    );
    if sandbox.network && !protected_ports.is_empty() {
        text += &format!(
            "\n  one of the TCP ports {protected_ports:?}: add it to `ports` in `sandbox`"
        );
    }
    text + "\n  to write outside its checkout and $STAGEHOST_CACHE, or Docker: set `sandbox = false`"
}
