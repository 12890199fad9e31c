//! The commands that change a stage's versions.

use anyhow::{Context, Result, ensure};
use clap::Args;
use stagehost_api::admin::deploy_request::Rollout;
use stagehost_api::admin::{
    Canary, ChangeResponse, Component, DeployRequest, ReloadRequest, Shadow,
};
use stagehost_engine::swap::Wasm;

use super::{Connection, oci, stages};
use crate::pipelines;
use crate::terminal::{line, report};

#[derive(Args, Default)]
pub struct Deploy {
    /// Stages, each with its component: a file, oci://REGISTRY/NAME@sha256:DIGEST, or `bundled`.
    /// Several go together or not at all.
    #[arg(required = true, value_names = ["NAME", "FILE"], num_args = 2..)]
    pub pairs: Vec<String>,
    /// For how many deliveries its errors fall back on the previous version [default: 100].
    #[arg(long, value_name = "DELIVERIES", conflicts_with_all = ["shadow", "canary_scope", "canary_percent"])]
    probation: Option<u32>,
    /// Only show it live deliveries, and report where it would differ.
    #[arg(long, conflicts_with_all = ["canary_scope", "canary_percent"])]
    shadow: bool,
    /// Let it serve only this scope. A queue is a scope.
    #[arg(long, value_name = "SCOPE")]
    canary_scope: Vec<String>,
    /// Let it serve only this share of the partitions.
    #[arg(long, value_name = "PERCENT")]
    canary_percent: Option<u32>,
}

impl Deploy {
    pub fn of(stage: String, file: String) -> Self {
        Self { pairs: vec![stage, file], ..Self::default() }
    }

    pub async fn run(self, daemon: &Connection) -> Result<()> {
        show(daemon, &self.send(daemon).await?)
    }

    pub async fn send(self, daemon: &Connection) -> Result<ChangeResponse> {
        let (pairs, odd) = self.pairs.as_chunks();
        ensure!(odd.is_empty(), "give a file for each stage: NAME FILE [NAME FILE]...");
        let mut components = Vec::new();
        for [stage, source] in pairs {
            let wasm = match source.strip_prefix("oci://") {
                Some(reference) => oci::pull(reference).await?,
                None if source == Wasm::BUNDLED => pipelines::bundled(stage)
                    .with_context(|| format!("`{stage}` is not bundled"))?
                    .bytes()
                    .to_vec(),
                None => std::fs::read(source).with_context(|| format!("cannot read {source}"))?,
            };
            components.push(Component { stage: stage.clone(), wasm, source: source.clone() });
        }
        let rollout = match (self.shadow, self.canary_percent) {
            (true, _) => Some(Rollout::Shadow(Shadow::default())),
            (_, None) if self.canary_scope.is_empty() => self.probation.map(Rollout::Probation),
            (_, percent) => Some(Rollout::Canary(Canary {
                scopes: self.canary_scope,
                percent: percent.unwrap_or(0),
            })),
        };
        Ok(daemon
            .client
            .admin()
            .deploy(DeployRequest { components, actor: actor(), rollout })
            .await?
            .into_inner())
    }
}

pub async fn reload(daemon: &Connection) -> Result<()> {
    show(daemon, daemon.client.admin().reload(ReloadRequest { actor: actor() }).await?.get_ref())
}

pub fn show(daemon: &Connection, change: &ChangeResponse) -> Result<()> {
    report(daemon.as_json, change, || {
        let rewired = change.is_rewired.then(|| "the new wiring and settings are live".to_owned());
        let stages = change.stages.iter().map(|stage| {
            let standing = stages::standing(stage).into_iter().map(|part| format!("; {part}"));
            line(&format!(
                "{} serves {}{}",
                stage.name,
                stages::version(stage.serving.as_ref()),
                standing.collect::<String>()
            ))
        });
        let lines: Vec<_> = rewired.into_iter().chain(stages).collect();
        if lines.is_empty() { "nothing has changed".to_owned() } else { lines.join("\n") }
    })
}

/// Who is asking, by their own word.
pub fn actor() -> String {
    let user =
        std::env::var("USER").unwrap_or_else(|_| rustix::process::getuid().as_raw().to_string());
    format!("{user}@{}", rustix::system::uname().nodename().to_string_lossy())
}
