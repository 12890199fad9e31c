//! A stage's project: its `plugin.toml`, and the pipeline that it belongs to.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use include_dir::{Dir, include_dir};
use serde::Deserialize;
use stagehost_contract::{Capability, Registry, StageWiring, suggest, wit};
use stagehost_runtime::Settings;

use super::language::Language;
use crate::config::{Config, PipelineConfig};
use crate::pipelines::{Reader, files_in};

pub const FILE: &str = "plugin.toml";

/// The folders that builds and tools make at the top of a project.
pub const GENERATED: [&str; 5] = ["wit", "sdk", "bindings", "target", "node_modules"];

static SDK: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../stages/sdk");

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    language: Language,
    pipeline: String,
    stage: String,
    /// The folder of its `pipeline.toml`, unless the pipeline is bundled.
    path: Option<PathBuf>,
    /// What the operator's configuration says of the stage.
    wiring: Option<toml::Table>,
}

pub struct Project {
    pub folder: PathBuf,
    pub language: Language,
    pub registry: Registry,
    pub stage: Arc<StageWiring>,
    pub settings: Settings,
    /// Where the daemon looks for it.
    component: PathBuf,
}

impl Project {
    pub fn here() -> Result<Self> {
        let here = std::env::current_dir()?;
        let folder = here.ancestors().find(|folder| folder.join(FILE).exists());
        Self::at(folder.with_context(|| {
            format!("there is no {FILE} here; make a project with `stagehost plugin new`")
        })?)
    }

    pub fn at(folder: &Path) -> Result<Self> {
        let text =
            fs::read_to_string(folder.join(FILE)).with_context(|| format!("cannot read {FILE}"))?;
        let File { language, pipeline, stage, path, wiring } =
            toml::from_str(&text).context(FILE)?;
        let (own_pipeline, is_wired_here) = (path.clone(), wiring.is_some());
        let stages = wiring.map(|keys| (stage.clone(), keys)).into_iter().collect();
        let mut config = Config::default();
        config.folder = folder.to_owned();
        config
            .pipelines
            .insert(pipeline.clone(), PipelineConfig { path, stages, ..PipelineConfig::default() });

        let mut reader = Reader::new(&config);
        let sources = reader.read(|_| false);
        let compiled: Vec<_> = sources
            .iter()
            .map(|source| (source.manifest.clone(), source.contract.clone()))
            .collect();
        let registries = Registry::wire(&compiled, &mut reader.problems);
        let mut pipelines = reader.problems.or(registries)?.into_iter().zip(sources);
        let (registry, source) =
            pipelines.find(|(registry, _)| *registry.name == *pipeline).with_context(|| {
                format!(
                    "there is no pipeline `{pipeline}`; {}",
                    suggest(&pipeline, compiled.iter().map(|(own, _)| &*own.name))
                )
            })?;
        // Any instance will do.
        let first =
            registry.stages.iter().position(|own| own.manifest.written_name(&own.name) == stage);
        let place = first.map_or_else(|| registry.stage(&stage), Ok).map_err(anyhow::Error::msg)?;
        let stage = registry.stages[place].clone();
        let named = own_pipeline.filter(|_| !is_wired_here).zip(stage.manifest.component.as_ref());
        let usual = || format!("{}.wasm", stage.manifest.written_name(&stage.name)).into();
        let component = folder.join(named.map_or_else(usual, |(path, file)| path.join(file)));
        Ok(Self {
            folder: folder.to_owned(),
            language,
            registry,
            stage,
            settings: source.settings,
            component,
        })
    }

    pub fn full_name(&self) -> String {
        format!("{}/{}", self.registry.name, self.stage.name)
    }

    pub fn bindings(&self) -> Result<()> {
        let package = wit::name(&self.registry.name);
        for (path, text) in files_in(&SDK) {
            if let Ok(name) = path.strip_prefix("wit") {
                self.write(&Path::new("wit/deps/stage").join(name), text)?;
            }
            if self.language == Language::Rust {
                self.write(&Path::new("sdk").join(path), text)?;
            }
        }
        self.write(
            "wit/deps/contract/contract.wit".as_ref(),
            &wit::generate(&package, &self.registry.contract)?,
        )?;
        // An interpreter imports all that its world has, so that may hold only what is granted.
        let granted = self
            .stage
            .manifest
            .capabilities
            .iter()
            .filter(|capability| **capability != Capability::Http);
        let mut items: Vec<_> = granted
            .map(|capability| format!("import stagehost:stage/{capability}@0.1.0"))
            .collect();
        items.push(format!("include contract:%{package}/stage"));
        items.extend(self.stage.service.iter().map(|(service, _)| {
            format!("include contract:%{package}/{}-service", wit::name(service.name()))
        }));
        let items: String = items.iter().map(|item| format!("    {item};\n")).collect();
        self.write(
            "wit/plugin.wit".as_ref(),
            &format!("package local:plugin;\n\nworld plugin {{\n{items}}}\n"),
        )?;
        if self.language == Language::Rust {
            let (module, paths) =
                (package.replace('-', "_"), r#"["wit/deps/stage", "wit/deps/contract"]"#);
            let call = format!(
                "stagehost_sdk::contract!({module}, \"contract:%{package}/stage\", {paths});"
            );
            self.write("bindings/contract.rs".as_ref(), &format!("{call}\n"))?;
        }
        self.language.bindings(&self.folder)
    }

    /// Returns the component's file, which is replaced in one step, since a daemon may be watching it.
    pub fn build(&self) -> Result<PathBuf> {
        self.bindings()?;
        let built = self.folder.join("bindings/built.wasm");
        self.language.build(
            &self.folder,
            self.stage.manifest.capabilities.contains(&Capability::Http),
            &built,
        )?;
        fs::rename(built, &self.component)
            .with_context(|| format!("cannot write {}", self.component.display()))?;
        Ok(self.component.clone())
    }

    /// Leaves a file that is current alone, so that nothing is rebuilt for it.
    fn write(&self, path: &Path, text: &str) -> Result<()> {
        let path = self.folder.join(path);
        if fs::read_to_string(&path).is_ok_and(|old| old == text) {
            return Ok(());
        }
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))
    }
}

/// The files that the author writes.
pub fn sources(folder: &Path) -> Vec<PathBuf> {
    let is_own = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let is_made = name.starts_with('.')
            || name.ends_with(".wasm")
            || matches!(&*name, "Cargo.lock" | "package-lock.json" | "__pycache__")
            || entry.depth() == 1 && GENERATED.contains(&&*name);
        entry.depth() == 0 || !is_made
    };
    let entries = walkdir::WalkDir::new(folder)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(is_own)
        .flatten();
    entries.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path).collect()
}
