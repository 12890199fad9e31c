//! Finds each pipeline's files, in the binary or on disk, and gathers its settings.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, include_dir};
use stagehost_contract::{
    BridgeManifest, Capability, Definition, Manifest, Problems, StageManifest, suggest,
};
use stagehost_engine::swap::{PipelineSource, Wasm};
use stagehost_runtime::{HttpHost, Settings};

use crate::config::{Config, KEYS, PipelineConfig};

struct Bundled {
    name: &'static str,
    manifest: &'static str,
    /// Each stage's name, file and digest.
    components: &'static [(&'static str, &'static [u8], &'static str)],
}

static BUNDLED: &[Bundled] = include!(concat!(env!("OUT_DIR"), "/bundled.rs"));
static PROTO: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../proto");

/// Every contract can import the `topic_keys` option without having a copy.
const OPTION_FILE: &str = "uber/base/messagequeue/messagequeue.proto";

const MANIFEST: &str = "pipeline.toml";

enum Origin {
    Bundled(&'static Bundled),
    Folder(PathBuf),
}

pub struct Reader<'a> {
    config: &'a Config,
    pub problems: Problems,
    /// Every path that was read or looked for. What was read holds until one of them changes.
    pub paths: Vec<PathBuf>,
}

/// The component that is built in for a stage.
pub fn bundled(stage: &str) -> Option<Wasm> {
    let mut components = BUNDLED.iter().flat_map(|pipeline| pipeline.components);
    let (_, bytes, digest) =
        components.find(|(name, ..)| Some(*name) == stage.rsplit('/').next())?;
    Some(Wasm::bundled(bytes, digest))
}

/// A built-in folder's files, at any depth, with their paths.
pub fn files_in(folder: &'static Dir) -> Vec<(&'static Path, &'static str)> {
    let own = folder.files().filter_map(|file| Some((file.path(), file.contents_utf8()?)));
    own.chain(folder.dirs().flat_map(files_in)).collect()
}

impl<'a> Reader<'a> {
    pub fn new(config: &'a Config) -> Self {
        Self { config, problems: Problems::default(), paths: Vec::new() }
    }

    /// Reads every pipeline, and the components of those that are to run.
    pub fn read(&mut self, is_run: impl Fn(&str) -> bool) -> Vec<PipelineSource> {
        let mut sources = Vec::new();
        for (name, origin) in self.origins() {
            let mut own = Problems::default();
            match self.pipeline(&name, &origin, is_run(&name), &mut own) {
                Ok(source) => sources.push(source),
                Err(error) => own.push(format!("{error:#}")),
            }
            self.problems.extend(&format!("pipeline `{name}`"), own);
        }
        let known =
            || sources.iter().filter_map(|source| source.manifest.scopes.as_deref()).chain(KEYS);
        for key in self.config.tables.keys().filter(|key| !known().any(|known| known == *key)) {
            let source =
                [&["stagehost.toml".to_owned()], &*self.config.overrides].concat().join(" or ");
            self.problems
                .push(format!("{source} has an unknown key `{key}`; {}", suggest(key, known())));
        }
        let full_names = |source: &PipelineSource| {
            source
                .manifest
                .stages
                .keys()
                .map(|stage| format!("{}/{stage}", source.manifest.name))
                .collect::<Vec<_>>()
        };
        let stages: Vec<String> = sources.iter().flat_map(full_names).collect();
        let is_unknown =
            |entry: &&String| !stages.iter().any(|stage| HttpHost::names(entry, stage));
        for stage in self.config.http_stages().filter(is_unknown) {
            self.problems
                .push(format!("[hosts]: there is no stage `{stage}`; name it as `pipeline/stage`"));
        }
        sources
    }

    fn origins(&mut self) -> BTreeMap<String, Origin> {
        let mut origins: BTreeMap<_, _> =
            BUNDLED.iter().map(|own| (own.name.to_owned(), Origin::Bundled(own))).collect();
        if let Some(plugins) = self.plugins() {
            self.paths.push(plugins.clone());
            let entries = plugins.read_dir().map_err(|error| {
                self.problems.push(format!("cannot read {}: {error}", plugins.display()))
            });
            for entry in entries.into_iter().flatten().flatten() {
                if self.exists(&entry.path().join(MANIFEST)) {
                    origins.insert(
                        entry.file_name().to_string_lossy().into_owned(),
                        Origin::Folder(entry.path()),
                    );
                }
            }
        }
        for (name, own) in &self.config.pipelines {
            match &own.path {
                Some(path) => drop(
                    origins.insert(name.clone(), Origin::Folder(self.config.folder.join(path))),
                ),
                None if origins.contains_key(name) => {}
                None => self.problems.push(format!(
                    "[pipelines.{name}]: set `path` to the folder of its {MANIFEST}"
                )),
            }
        }
        origins
    }

    fn pipeline(
        &mut self,
        name: &str,
        origin: &Origin,
        is_run: bool,
        problems: &mut Problems,
    ) -> Result<PipelineSource> {
        let own = self.config.pipelines.get(name).cloned().unwrap_or_default();
        let text = match origin {
            Origin::Bundled(bundled) => bundled.manifest.to_owned(),
            Origin::Folder(folder) => self.text(&folder.join(MANIFEST))?,
        };
        let written: Manifest = toml::from_str(&text).context(MANIFEST)?;
        ensure!(
            written.name == name,
            "its {MANIFEST} calls it `{}`; use one name in both",
            written.name
        );
        ensure!(
            written.bridges.is_empty(),
            "bridges are the operator's; move them to stagehost.toml"
        );
        let bridges = self.config.bridges.iter().filter(|(_, own)| own.pipeline == name);
        let definition = Definition {
            manifest: amended(
                &text,
                &own,
                bridges.map(|(name, own)| (name, own.manifest())).collect(),
            )?,
            files: self.proto_files(origin, &written)?,
        };
        let (mut manifest, contract) = definition.compile()?;
        manifest.periodic.retain(|_| !self.config.is_passive);
        let settings = settings(self.config, &manifest, &own)?;
        let mut components = BTreeMap::new();
        for (stage, wiring) in manifest.stages.iter().filter(|_| is_run) {
            let (own_name, stage) = (stage, wiring.written_name(stage));
            match self.component(origin, name, stage, wiring, own.stages.get(stage)) {
                Ok(wasm) => drop(components.insert(own_name.clone(), wasm)),
                Err(error) => problems.push(format!("stage `{stage}`: {error:#}")),
            }
            // The bundled wiring comes with its grants, and what the operator wrote is one.
            let is_written =
                own.stages.get(stage).is_some_and(|keys| keys.contains_key("capabilities"));
            let is_bundled = matches!(origin, Origin::Bundled(_)) && !is_written;
            let full_name = format!("{name}/{own_name}");
            let has_host =
                self.config.http_stages().any(|entry| HttpHost::names(entry, &full_name));
            for capability in &wiring.capabilities {
                let fix = match capability {
                    _ if is_bundled || own.grant.contains(capability) => continue,
                    Capability::Http if has_host => continue,
                    Capability::Http => {
                        format!("add \"{full_name}\" to the `stages` of one of [hosts]")
                    }
                    _ if is_written => continue,
                    _ => format!("add it to `grant` in [pipelines.{name}]"),
                };
                problems.push(format!("stage `{stage}` asks for `{capability}`; {fix}"));
            }
        }
        Ok(PipelineSource {
            definition,
            manifest,
            contract,
            settings,
            components: is_run.then_some(components),
        })
    }

    fn proto_files(
        &mut self,
        origin: &Origin,
        manifest: &Manifest,
    ) -> Result<BTreeMap<String, String>> {
        let built_in = files_in(&PROTO)
            .into_iter()
            .map(|(path, text)| (path.to_string_lossy().into_owned(), text.to_owned()));
        let Origin::Folder(folder) = origin else {
            return Ok(built_in
                .filter(|(path, _)| !path.starts_with("stagehost/admin/"))
                .collect());
        };
        let mut files: BTreeMap<_, _> = built_in.filter(|(path, _)| path == OPTION_FILE).collect();
        let root = folder.join(&manifest.contract.root);
        self.paths.push(root.clone());
        for entry in walkdir::WalkDir::new(&root).follow_links(true) {
            let path = entry?.into_path();
            if path.extension().is_some_and(|extension| extension == "proto") {
                files.insert(
                    path.strip_prefix(&root)?.to_string_lossy().into_owned(),
                    self.text(&path)?,
                );
            }
        }
        Ok(files)
    }

    /// The file that the operator named, or else the one in the plugins folder, or else the pipeline's own.
    fn component(
        &mut self,
        origin: &Origin,
        pipeline: &str,
        stage: &str,
        wiring: &StageManifest,
        own: Option<&toml::Table>,
    ) -> Result<Wasm> {
        let usual = PathBuf::from(format!("{stage}.wasm"));
        let named = own
            .and_then(|keys| keys.get("component")?.as_str())
            .map(|file| self.config.folder.join(file));
        let dropped_in = self
            .plugins()
            .map(|plugins| plugins.join(pipeline).join(&usual))
            .filter(|file| self.exists(file));
        let file = match (named.or(dropped_in), origin) {
            (Some(file), _) => file,
            (None, Origin::Folder(folder)) => {
                folder.join(wiring.component.as_ref().unwrap_or(&usual))
            }
            (None, Origin::Bundled(_)) => {
                return bundled(stage).context("set its `component` to a .wasm file");
            }
        };
        self.paths.push(file.clone());
        let bytes =
            std::fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
        Ok(Wasm::new(bytes, file.to_string_lossy()))
    }

    fn plugins(&self) -> Option<PathBuf> {
        self.config.plugins.as_ref().map(|plugins| self.config.folder.join(plugins))
    }

    fn exists(&mut self, path: &Path) -> bool {
        self.paths.push_mut(path.to_owned()).exists()
    }

    fn text(&mut self, path: &Path) -> Result<String> {
        std::fs::read_to_string(self.paths.push_mut(path.to_owned()))
            .with_context(|| format!("cannot read {}", path.display()))
    }
}

/// The manifest with the operator's bridges, and keys for its stages. Where a component lies is no part of it.
fn amended(
    manifest: &str,
    own: &PipelineConfig,
    bridges: BTreeMap<&String, BridgeManifest>,
) -> Result<String> {
    let mut manifest: toml::Table = toml::from_str(manifest)?;
    manifest.insert("bridges".to_owned(), toml::Value::try_from(bridges)?);
    if let Some(retention) = &own.retention {
        humantime::parse_duration(retention).context("`retention` in stagehost.toml")?;
        manifest.insert("retention".to_owned(), retention.as_str().into());
    }
    let stages = manifest
        .get_mut("stages")
        .and_then(toml::Value::as_table_mut)
        .context("it has no stages")?;
    for (name, keys) in &own.stages {
        keys.clone()
            .try_into::<StageManifest>()
            .with_context(|| format!("[stages.{name}] in stagehost.toml"))?;
        if let Some(stage) = stages.entry(name).or_insert(toml::Table::new().into()).as_table_mut()
        {
            stage.extend(keys.clone().into_iter().filter(|(key, _)| key != "component"));
        }
    }
    Ok(manifest.to_string())
}

/// A scope's keys replace the operator's for the pipeline, which replace those of `pipeline.toml`.
fn settings(config: &Config, manifest: &Manifest, own: &PipelineConfig) -> Result<Settings> {
    let mut shared = manifest.settings.clone();
    shared.extend(own.settings.clone());
    let of_scopes = |table: &String| -> Result<BTreeMap<String, String>> {
        let declared = config.tables.get(table).cloned().unwrap_or(toml::Table::new().into());
        let declared: BTreeMap<String, toml::Table> = (declared.try_into()).with_context(|| {
            format!("[{table}] must hold a table for each name, such as [{table}.main]")
        })?;
        let of_scope = |(scope, keys)| {
            let merged: toml::Table = shared.clone().into_iter().chain(keys).collect();
            Ok((scope, serde_json::to_string(&merged)?))
        };
        declared.into_iter().map(of_scope).collect()
    };
    Ok(Settings {
        pipeline: serde_json::to_string(&shared)?,
        scopes: manifest.scopes.as_ref().map(of_scopes).transpose()?,
    })
}
