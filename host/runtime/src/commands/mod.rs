//! The `commands` capability: the operator's shell commands, run in the background.

mod binding;
mod checkout;
mod config;
mod environment;
mod files;
mod isolation;
mod log;
mod process;
mod run;
mod sandbox;
mod trial;
mod workspace;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use stagehost_contract::suggest;
use tokio_util::sync::CancellationToken;

pub use self::config::{CommandConfig, Limits, ProtectedResources, SandboxConfig, SandboxSetting};
pub use self::isolation::probe_sandbox;
use self::run::Executor;
pub use self::sandbox::{Backend, SandboxError};
pub use self::trial::{TrialBuild, TrialError};
use self::workspace::WorkspacePool;
pub use self::workspace::find_retired_workspaces;
use crate::Wake;
use crate::bindings::stagehost::stage::commands::RunStatus;

/// An older run reads as lost, which only makes its stage start it again.
const ENDED_RUNS_KEPT: usize = 10_000;

#[derive(Clone)]
pub struct Commands {
    definitions: BTreeMap<String, CommandConfig>,
    executor: Executor,
    logs: PathBuf,
    runs: Arc<Mutex<Runs>>,
}

#[derive(Default)]
struct Runs {
    by_name: HashMap<String, Run>,
    ended: VecDeque<String>,
}

struct Run {
    /// Its pipeline and scope.
    owner: (Arc<str>, Arc<str>),
    status: RunStatus,
    stop: CancellationToken,
    wake: Option<Wake>,
}

impl Commands {
    pub(crate) fn new(work: PathBuf, logs: PathBuf) -> Self {
        let executor = Executor {
            workspaces: Arc::new(WorkspacePool::new(work)),
            protected: Arc::default(),
            backend_detector: Arc::default(),
        };
        Self { definitions: BTreeMap::new(), executor, logs, runs: Arc::default() }
    }

    /// The sandbox's backend is detected again, so a reload picks up a newly installed bubblewrap.
    pub(crate) fn with(
        &self,
        definitions: BTreeMap<String, CommandConfig>,
        protected: ProtectedResources,
    ) -> Self {
        let executor = Executor {
            workspaces: self.executor.workspaces.clone(),
            protected: Arc::new(protected),
            backend_detector: Arc::default(),
        };
        Self { definitions, executor, ..self.clone() }
    }

    /// What a run has printed so far.
    pub async fn log(&self, pipeline: &str, scope: &str, key: &str) -> std::io::Result<String> {
        let log = tokio::fs::read(self.log_path(&file_name(&[pipeline, scope, key]))).await?;
        Ok(String::from_utf8_lossy(&log).into_owned())
    }

    /// Deletes the logs that were last written before `cutoff`, and the workspaces that have long been idle.
    pub async fn expire_logs(&self, cutoff: SystemTime) {
        let folder = self.logs.clone();
        let workspaces = self.executor.workspaces.clone();
        let delete = move || {
            workspaces.remove_idle_workspaces();
            for log in folder.read_dir().into_iter().flatten().flatten() {
                if log
                    .metadata()
                    .and_then(|own| own.modified())
                    .is_ok_and(|written| written < cutoff)
                {
                    std::fs::remove_file(log.path()).ok();
                }
            }
        };
        tokio::task::spawn_blocking(delete).await.ok();
    }

    /// Stops the runs of every pipeline and scope that is no longer this host's.
    pub fn stop_unless(&self, is_own: impl Fn(&Arc<str>, &Arc<str>) -> bool) {
        let runs = self.runs.lock();
        let running = runs.by_name.values().filter(|run| matches!(run.status, RunStatus::Running));
        running.filter(|run| !is_own(&run.owner.0, &run.owner.1)).for_each(|run| run.stop.cancel());
    }

    fn log_path(&self, run: &str) -> PathBuf {
        self.logs.join(format!("{run}.log"))
    }

    fn definition(&self, name: &str) -> Result<&CommandConfig, String> {
        self.definitions.get(name).ok_or_else(|| {
            let fix = suggest(name, self.definitions.keys().map(String::as_str));
            format!("stagehost.toml has no [commands.{name}]; {fix}")
        })
    }

    fn end(&self, name: String, status: RunStatus) {
        let mut runs = self.runs.lock();
        let wake = runs.by_name.get_mut(&name).and_then(|run| {
            run.status = status;
            run.wake.take()
        });
        runs.ended.push_back(name);
        if runs.ended.len() > ENDED_RUNS_KEPT
            && let Some(oldest) = runs.ended.pop_front()
        {
            runs.by_name.remove(&oldest);
        }
        drop(runs);
        wake.into_iter().for_each(|wake| wake());
    }
}

/// A name that is safe in a path, whatever the parts hold.
pub(crate) fn file_name(parts: &[&str]) -> String {
    let readable = parts.last().into_iter().flat_map(|part| part.chars().take(40));
    let readable: String =
        readable.map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect();
    format!("{readable}-{}", digest(&format!("{parts:?}")))
}

fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..8])
}
