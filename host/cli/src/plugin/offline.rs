//! Runs a component with no daemon: against its wiring, its test cases, or recorded deliveries.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::json;
use stagehost_contract::{Problems, Registry, StageWiring};
use stagehost_engine::replay::{Bundle, Recording, differences};
use stagehost_runtime::{Component, Folders, Runtime, Settings, Wasm};

use super::project::Project;
use crate::config::Config;
use crate::terminal::{indented, report};

struct Bench<'a> {
    runtime: Arc<Runtime>,
    registry: &'a Registry,
    stage: &'a Arc<StageWiring>,
    wasm: Wasm,
}

pub async fn check(project: &Project, component: &Path) -> Result<()> {
    let component = Bench::new(&project.registry, &project.stage, component)?
        .load(project.settings.clone())
        .await?;
    let mut problems = Problems::default();
    component
        .check_settings()
        .await
        .into_iter()
        .for_each(|(_, problem)| problems.push(format!("settings: {problem}")));
    Ok(problems.or(())?)
}

/// A case is a recording written by hand, whose outcome names only what matters.
pub async fn test(project: &Project, component: &Path, as_json: bool) -> Result<()> {
    let files = project
        .folder
        .join("tests")
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let mut files: Vec<_> = files
        .filter(|file| file.extension().is_some_and(|extension| extension == "json"))
        .collect();
    files.sort();
    let mut cases = Vec::new();
    for file in files {
        let (name, mut case) =
            (file.strip_prefix(&project.folder)?.display().to_string(), read::<Recording>(&file)?);
        ensure!(
            case.outcome.get("decision").is_some(),
            "{name} expects nothing; give it an `outcome` with a `decision`"
        );
        case.settings = case.settings.or(project
            .settings
            .pipeline
            .parse()
            .ok()
            .filter(|_| project.stage.manifest.settings.is_none()));
        cases.push((name, case));
    }
    Bench::new(&project.registry, &project.stage, component)?.compare(cases, false, as_json).await
}

pub async fn replay(file: &Path, component: &Path, as_json: bool) -> Result<()> {
    let Bundle { definition, stage, recordings } = read(file)?;
    // The pipelines that it shares topics with are not here, and are not needed.
    let registry = Registry::wire(&[definition.compile()?], &mut Problems::default()).remove(0);
    let stage = &registry.stages[registry.stage(&stage).map_err(anyhow::Error::msg)?];
    let named = |recording: Recording| {
        (format!("{} at offset {}", recording.topic, recording.offset), recording)
    };
    Bench::new(&registry, stage, component)?
        .compare(recordings.into_iter().map(named).collect(), true, as_json)
        .await
}

impl<'a> Bench<'a> {
    fn new(registry: &'a Registry, stage: &'a Arc<StageWiring>, component: &Path) -> Result<Self> {
        let wasm =
            fs::read(component).with_context(|| format!("cannot read {}", component.display()))?;
        let wasm = Wasm::new(wasm, component.to_string_lossy());
        // No capability runs here, so no other folder is ever used.
        let folders = Folders {
            compile_cache: Config::default().compile_cache()?,
            mirrors: "".into(),
            work: "".into(),
            logs: "".into(),
        };
        Ok(Self { runtime: Runtime::new(folders)?, registry, stage, wasm })
    }

    async fn load(&self, settings: Settings) -> Result<Component> {
        Ok(Component::load(
            &self.runtime,
            self.registry,
            self.stage,
            &Arc::new(settings),
            &self.wasm,
        )
        .await?)
    }

    async fn compare(
        &self,
        cases: Vec<(String, Recording)>,
        is_exact: bool,
        as_json: bool,
    ) -> Result<()> {
        let loaded = self.load(Settings { pipeline: "{}".to_owned(), scopes: None }).await?;
        let mut results = Vec::new();
        for (name, case) in cases {
            let own = case.settings.as_ref().map(|settings| {
                loaded.with_settings(Settings { pipeline: settings.to_string(), scopes: None })
            });
            let outcome = case.replay(self.registry, own.as_ref().unwrap_or(&loaded), None).await;
            let outcome = outcome.map_err(anyhow::Error::msg).with_context(|| name.clone())?;
            let mut lines = differences(&case.outcome, &outcome, is_exact);
            lines.extend(
                outcome["reason"]
                    .as_str()
                    .filter(|_| !lines.is_empty())
                    .map(|reason| format!("it said: {reason}")),
            );
            results.push((name, lines));
        }
        let different = results.iter().filter(|(_, lines)| !lines.is_empty()).count();
        let value: Vec<_> = results
            .iter()
            .map(|(name, lines)| json!({ "name": name, "differences": lines }))
            .collect();
        report(as_json, &json!({ "cases": value }), || {
            let shown = results.iter().filter(|(_, lines)| !lines.is_empty());
            let shown = shown.map(|(name, lines)| {
                indented(&format!("{name} (expected -> got)\n{}", lines.join("\n")), 2) + "\n"
            });
            format!(
                "{}{} same, {different} different",
                shown.collect::<String>(),
                results.len() - different
            )
        })?;
        ensure!(different == 0, "{different} of {} came out differently", results.len());
        Ok(())
    }
}

fn read<T: DeserializeOwned>(file: &Path) -> Result<T> {
    let text =
        fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .with_context(|| file.display().to_string())
}
