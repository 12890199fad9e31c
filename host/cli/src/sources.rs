//! Keeps the engine in line with the configuration and the pipelines' files.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use stagehost_contract::suggest;
use stagehost_engine::swap::Sources;
use stagehost_engine::{Engine, Error};
use stagehost_runtime::{Named, Runtime};
use stagehost_server::Access;
use tokio::sync::{Mutex, watch};

use crate::bridges::Built;
use crate::config::Config;
use crate::pipelines::Reader;

/// Files are polled: there are few, and that also works on network and container mounts.
pub const POLL: Duration = Duration::from_millis(100);

/// What the engine was last given.
pub struct Loaded {
    config: Config,
    /// The pipelines to run, or none for all.
    only: Vec<String>,
    named: Named,
    bridges: Built,
    runtime: Arc<Runtime>,
    seen: Snapshot,
    pub access: watch::Sender<Arc<Access>>,
    pub is_behind_files: Arc<AtomicBool>,
}

/// Some files' sizes and times, as far as they exist.
#[derive(Clone, Default, PartialEq)]
pub struct Snapshot(Vec<(PathBuf, Option<(u64, SystemTime)>)>);

impl Snapshot {
    pub fn of(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let look = |path: &PathBuf| {
            path.metadata().and_then(|file| Ok((file.len(), file.modified()?))).ok()
        };
        Self(paths.into_iter().map(|path| (path.clone(), look(&path))).collect())
    }

    fn now(&self) -> Self {
        Self::of(self.0.iter().map(|(path, _)| path.clone()))
    }
}

impl Loaded {
    pub async fn first(
        config: Config,
        only: Vec<String>,
        runtime: Arc<Runtime>,
    ) -> Result<(Self, Sources)> {
        let mut loaded = Self {
            config: Config::default(),
            only,
            named: Named::default(),
            bridges: Built::default(),
            runtime,
            seen: Snapshot::default(),
            access: watch::Sender::new(Arc::new(config.access()?)),
            is_behind_files: Arc::default(),
        };
        let (named, bridges, sources) = loaded.read(&config).await?;
        Ok((Self { config, named, bridges, runtime: sources.runtime.clone(), ..loaded }, sources))
    }

    /// Reads the pipelines again, and the configuration too if asked. A refusal leaves all as it was.
    pub async fn reload(
        &mut self,
        engine: &Arc<Engine>,
        with_config: bool,
        actor: &str,
    ) -> Result<(bool, Vec<String>), Error> {
        let reloaded = self.try_reload(engine, with_config, actor).await;
        self.is_behind_files.store(reloaded.is_err(), Relaxed);
        reloaded
    }

    async fn try_reload(
        &mut self,
        engine: &Arc<Engine>,
        with_config: bool,
        actor: &str,
    ) -> Result<(bool, Vec<String>), Error> {
        let invalid = |error: anyhow::Error| Error::Invalid(format!("{error:#}"));
        let new = with_config.then(|| self.config.read_again()).transpose().map_err(invalid)?;
        let access = new.as_ref().map(Config::access).transpose().map_err(invalid)?;
        let config = std::mem::take(&mut self.config);
        let read = self.read(new.as_ref().unwrap_or(&config)).await;
        self.config = config;
        let (named, bridges, sources) = read.map_err(invalid)?;
        let runtime = sources.runtime.clone();
        let changed = engine.reload(sources, actor).await?;
        (self.named, self.bridges, self.runtime) = (named, bridges, runtime);
        new.into_iter().for_each(|new| self.config = new);
        access.map(|access| self.access.send_replace(Arc::new(access)));
        Ok(changed)
    }

    /// The same with no caller to answer, so the log and the audit log get the outcome.
    pub async fn reload_unasked(&mut self, engine: &Arc<Engine>, with_config: bool, actor: &str) {
        let reloaded =
            self.reload(engine, with_config, actor).await.map_err(|error| error.to_string());
        match &reloaded {
            Ok((is_rewired, deployed)) => tracing::info!(is_rewired, ?deployed, "reloaded"),
            Err(error) => tracing::error!(error, "a reload was refused, and nothing changed"),
        }
        if let Ok(entry) = engine.audit(actor, "Reload", "").await {
            engine.confirm_audit(&entry, reloaded.err().as_deref()).await.ok();
        }
    }

    async fn read(&mut self, config: &Config) -> Result<(Named, Built, Sources)> {
        // Looked at before they are read, so that a change in between is not missed.
        let before = self.seen.now();
        let mut reader = Reader::new(config);
        let named = config.named(&mut reader.problems);
        let pipelines =
            reader.read(|name| self.only.is_empty() || self.only.iter().any(|only| only == name));
        let names = || pipelines.iter().map(|source| source.manifest.name.as_str());
        for name in self.only.iter().filter(|only| !names().any(|name| name == *only)) {
            reader
                .problems
                .push(format!("there is no pipeline `{name}`; {}", suggest(name, names())));
        }
        let unseen =
            reader.paths.into_iter().filter(|path| before.0.iter().all(|(known, _)| known != path));
        self.seen = Snapshot([Snapshot::of(unseen).0, before.0.clone()].concat());
        let runtime = if named == self.named {
            self.runtime.clone()
        } else {
            self.runtime.with(named.clone()).await?
        };
        let built = self.bridges.again(config, &pipelines, &mut reader.problems);
        let sources =
            Sources { runtime, pipelines, bridges: built.bridges(), problems: reader.problems };
        Ok((named, built, sources))
    }
}

/// Takes in files that have changed and then stayed the same for a moment.
pub async fn watch(loaded: Arc<Mutex<Loaded>>, engine: Arc<Engine>) {
    let mut last = Snapshot::default();
    loop {
        tokio::time::sleep(POLL).await;
        let mut loaded = loaded.lock().await;
        let now = loaded.seen.now();
        if now != loaded.seen && now == last {
            loaded.reload_unasked(&engine, false, "a changed file").await;
        }
        last = now;
    }
}
