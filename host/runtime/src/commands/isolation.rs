//! Finds the sandbox backend that works on this machine, by running a command in each.

use std::path::Path;
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use super::config::{CommandConfig, Limits, ProtectedResources, SandboxConfig};
use super::environment::Environment;
use super::process::{Invocation, SpawnError, run_process};
use super::sandbox::{Backend, Policy, SandboxError, WritableDirectories};
use crate::bindings::stagehost::stage::commands::RunStatus;

/// Under Landlock this also tries the supervisor.
const PROBE_SCRIPT: &str = "PATH=/usr/bin:/bin:$PATH; chmod u+x .";
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);

/// It remembers only a success, so builds start as soon as the machine can isolate them.
#[derive(Default)]
pub(super) struct BackendDetector(OnceCell<Backend>);

impl BackendDetector {
    /// `scratch` is a directory in which it may create others.
    pub async fn get_backend(&self, scratch: &Path) -> Result<Backend, SandboxError> {
        self.0.get_or_try_init(|| detect_backend(scratch)).await.cloned()
    }
}

/// Returns the backend that `config` would run under, or why it could not run.
pub async fn probe_sandbox(
    config: &CommandConfig,
    sandbox: &SandboxConfig,
    protected: &ProtectedResources,
) -> Result<Backend, SandboxError> {
    let home = std::env::home_dir().unwrap_or_default();
    for path in &sandbox.read {
        if !path.strip_prefix("~").map_or(path.clone(), |relative| home.join(relative)).exists() {
            return Err(SandboxError::MissingReadPath(path.clone()));
        }
    }
    let scratch = std::env::temp_dir();
    let backend = detect_backend(&scratch).await?;
    run_probe(backend.clone(), config, sandbox, protected, &scratch).await?;
    Ok(backend)
}

async fn detect_backend(scratch: &Path) -> Result<Backend, SandboxError> {
    let config = CommandConfig {
        run: String::new(),
        timeout: PROBE_TIMEOUT,
        env: Default::default(),
        pass_env: Vec::new(),
        keep: Vec::new(),
        sandbox: None,
        limits: Limits::default(),
    };
    let sandbox = SandboxConfig { network: true, ..SandboxConfig::default() };
    let protected = ProtectedResources::default();
    let bubblewrap = which::which("bwrap").ok().map(Backend::Bubblewrap);
    let mut reasons = Vec::new();
    if bubblewrap.is_none() {
        reasons.push("bubblewrap: it is not on PATH".to_owned());
    }
    for backend in bubblewrap.into_iter().chain([Backend::Landlock]) {
        match run_probe(backend.clone(), &config, &sandbox, &protected, scratch).await {
            Ok(()) => return Ok(backend),
            Err(SandboxError::Setup(reason)) => reasons.push(format!("{backend}: {reason}")),
            Err(error) => return Err(error),
        }
    }
    Err(SandboxError::Unavailable { reasons: reasons.join("; ") })
}

async fn run_probe(
    backend: Backend,
    config: &CommandConfig,
    sandbox: &SandboxConfig,
    protected: &ProtectedResources,
    scratch: &Path,
) -> Result<(), SandboxError> {
    let directory = tempfile::tempdir_in(scratch).map_err(SandboxError::Scratch)?;
    let [checkout, cache, temporary] =
        ["checkout", "cache", "tmp"].map(|name| directory.path().join(name));
    for path in [&checkout, &cache, &temporary] {
        std::fs::create_dir(path).map_err(SandboxError::Scratch)?;
    }
    let mut environment = Environment::build(config, &[], &cache, &temporary)?;
    let writable = WritableDirectories { checkout: checkout.clone(), cache, temporary };
    let policy =
        Policy::prepare(config, sandbox, protected, writable, Vec::new(), &mut environment);
    let invocation = Invocation {
        script: PROBE_SCRIPT,
        timeout: PROBE_TIMEOUT,
        environment,
        directory: &checkout,
        sandbox: Some((backend, policy)),
        log_path: &directory.path().join("log"),
    };
    match run_process(invocation, &CancellationToken::new())
        .await
        .map(|completion| completion.status)
    {
        Ok(RunStatus::Exited((0, _))) => Ok(()),
        Ok(RunStatus::Exited((_, last_lines))) => Err(SandboxError::Setup(last_lines)),
        Ok(_) => Err(SandboxError::Setup("a trial command did not finish".to_owned())),
        Err(SpawnError::Sandbox(error)) => Err(error),
        Err(SpawnError::Log { source, .. } | SpawnError::Shell(source)) => {
            Err(SandboxError::Scratch(source))
        }
    }
}
