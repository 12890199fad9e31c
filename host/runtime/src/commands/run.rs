//! One run, from leasing a workspace to the command's exit.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use humantime::format_duration;
use tokio_util::sync::CancellationToken;

use super::checkout::{CheckoutError, Source, SourceCheckout, SubmoduleRule};
use super::config::{CommandConfig, ProtectedResources, SandboxConfig};
use super::environment::Environment;
use super::files::{FileError, is_disk_full, recreate_directory};
use super::isolation::BackendDetector;
use super::process::{Invocation, SpawnError, run_process};
use super::sandbox::{Backend, Policy, SandboxError, WritableDirectories};
use super::workspace::{ChangeStates, Layout, Workspace, WorkspacePool};
use crate::bindings::stagehost::stage::commands::RunStatus;
use crate::git::Git;

/// The exit code that stands for a commit which cannot be checked out.
const CHECKOUT_FAILURE_CODE: i32 = 128;

/// What all runs of one configuration share.
#[derive(Clone)]
pub(super) struct Executor {
    pub workspaces: Arc<WorkspacePool>,
    pub protected: Arc<ProtectedResources>,
    pub backend_detector: Arc<BackendDetector>,
}

pub(super) struct RunRequest {
    pub command: String,
    pub config: CommandConfig,
    pub sandbox: Option<SandboxConfig>,
    pub workspace_group: String,
    pub source: Option<Source>,
    pub change_states: ChangeStates,
    pub variables: Vec<(String, String)>,
    pub log_path: PathBuf,
}

/// Why a run has no result.
#[derive(Debug, thiserror::Error)]
pub(super) enum RunError {
    #[error("it has code from a fork; give [commands.{0}] `sandbox = {{}}`")]
    ForeignCode(String),
    #[error(transparent)]
    Checkout(#[from] CheckoutError),
    #[error(
        "the checkout did not finish in {}; check the remote, or raise the command's `timeout`",
        format_duration(*.0)
    )]
    CheckoutTimeout(Duration),
    #[error("the disk of {} is full; free some space there", .0.display())]
    DiskFull(PathBuf),
    #[error("{cause}; the workspace is retired, so delete {} as root", path.display())]
    Retired { cause: FileError, path: PathBuf },
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Sandbox(#[from] SandboxError),
    #[error(transparent)]
    Spawn(#[from] SpawnError),
}

impl Executor {
    pub async fn execute_run(
        &self,
        git: &Git,
        mut request: RunRequest,
        stop: &CancellationToken,
    ) -> Result<RunStatus, RunError> {
        if request.is_foreign() && !request.config.has_sandbox_table() {
            return Err(RunError::ForeignCode(request.command));
        }
        let states = std::mem::take(&mut request.change_states);
        let workspace = Workspace::acquire(&self.workspaces, &request.workspace_group, states);
        let result = self.run_in_workspace(git, request, &workspace, stop).await;
        let message = match &result {
            Err(error) => error.to_string(),
            Ok(RunStatus::Exited((code, last_lines))) if *code != 0 => last_lines.clone(),
            Ok(_) => return result,
        };
        let root = &workspace.layout().root;
        let has_filled_disk =
            matches!(result, Err(RunError::DiskFull(_))) || is_disk_full(root, &message);
        match result {
            Err(
                RunError::File(cause @ FileError::Undeletable { .. })
                | RunError::Checkout(CheckoutError::File(cause @ FileError::Undeletable { .. })),
            ) => {
                let error = RunError::Retired { cause, path: workspace.retire().await };
                tracing::warn!("{error}");
                Err(error)
            }
            _ if has_filled_disk => {
                // The run's own output may be the cause, and must not block the runs after it.
                workspace.remove_all_files().await?;
                Err(RunError::DiskFull(root.clone()))
            }
            result => result,
        }
    }

    async fn run_in_workspace(
        &self,
        git: &Git,
        request: RunRequest,
        workspace: &Workspace,
        stop: &CancellationToken,
    ) -> Result<RunStatus, RunError> {
        let submodule_rule = match &request.sandbox {
            None => SubmoduleRule::Any,
            Some(_) if request.config.has_sandbox_table() => SubmoduleRule::NamedOnly,
            Some(_) => SubmoduleRule::NoLocalPaths,
        };
        let checkout = (request.source.as_ref()).map(|source| {
            SourceCheckout::new(git, workspace, source, &request.config.keep, submodule_rule)
        });
        let preparation = self.prepare_workspace(&request, workspace, checkout.as_ref());
        let preparation = tokio::time::timeout(request.config.timeout, preparation);
        let Some(prepared) = stop.run_until_cancelled(preparation).await else {
            return Ok(RunStatus::Cancelled);
        };
        let (backend, object_stores) = match prepared {
            Ok(Ok(prepared)) => prepared,
            Ok(Err(RunError::Checkout(CheckoutError::Commit(reason)))) => {
                let reason = format!("it cannot be checked out: {reason:.1000}");
                return Ok(RunStatus::Exited((CHECKOUT_FAILURE_CODE, reason)));
            }
            Ok(Err(error)) => return Err(error),
            Err(_) if checkout.as_ref().is_some_and(SourceCheckout::is_fetching_new_submodule) => {
                return Ok(RunStatus::TimedOut);
            }
            Err(_) => return Err(RunError::CheckoutTimeout(request.config.timeout)),
        };

        // Namespaces end with the daemon. Under Landlock alone a process can leave the group.
        let can_outlive_daemon = backend == Some(Backend::Landlock);
        if request.source.is_some() {
            workspace.record_start(can_outlive_daemon).await?;
        }
        let RunRequest { config, sandbox, variables, log_path, .. } = request;
        let script = config.run.clone();
        let timeout = config.timeout;
        let protected = self.protected.clone();
        let build_policy = move |layout: &Layout, _: &CancellationToken| {
            let mut environment = build_environment(layout, &config, &variables)?;
            let policy = sandbox.map(|sandbox| {
                let writable = WritableDirectories {
                    checkout: layout.checkout(),
                    cache: layout.cache(),
                    temporary: layout.temporary(),
                };
                Policy::prepare(
                    &config,
                    &sandbox,
                    &protected,
                    writable,
                    object_stores,
                    &mut environment,
                )
            });
            Ok((environment, policy))
        };
        let (environment, policy) = workspace.run_blocking(build_policy).await?;
        let invocation = Invocation {
            script: &script,
            timeout,
            environment,
            directory: &workspace.layout().checkout(),
            sandbox: backend.zip(policy),
            log_path: &log_path,
        };
        let completion = run_process(invocation, stop).await;
        // Deleting the temporary files frees space, so the disk is looked at first.
        let root = &workspace.layout().root;
        let has_filled_disk = matches!(
            completion.as_ref().map(|completion| &completion.status),
            Ok(RunStatus::Exited((code, last_lines))) if *code != 0 && is_disk_full(root, last_lines)
        );
        workspace
            .record_end(completion.as_ref().is_ok_and(|ended| ended.has_surviving_processes))
            .await;
        if has_filled_disk {
            return Err(RunError::DiskFull(root.clone()));
        }
        Ok(completion?.status)
    }

    /// Returns the sandbox's backend, and the object stores that the checkout borrows from.
    async fn prepare_workspace(
        &self,
        request: &RunRequest,
        workspace: &Workspace,
        checkout: Option<&SourceCheckout<'_>>,
    ) -> Result<(Option<Backend>, Vec<PathBuf>), RunError> {
        if request.is_foreign() {
            workspace.remove_all_files().await?;
        }
        let has_checkout = checkout.is_some();
        let create_directories = move |layout: &Layout, _: &CancellationToken| {
            if !has_checkout {
                layout.empty_checkout()?;
            }
            recreate_directory(&layout.temporary())?;
            create_directory(&layout.checkout())?;
            create_directory(&layout.cache())
        };
        workspace.run_blocking(create_directories).await?;
        let mut backend = None;
        if request.sandbox.is_some() {
            let scratch = workspace.layout().temporary();
            backend = Some(self.backend_detector.get_backend(&scratch).await?);
        }
        let object_stores = match checkout {
            Some(checkout) => checkout.write_checkout().await?,
            None => Vec::new(),
        };
        Ok((backend, object_stores))
    }
}

impl RunRequest {
    fn is_foreign(&self) -> bool {
        self.source.as_ref().is_some_and(|source| source.is_foreign)
    }
}

fn create_directory(path: &Path) -> Result<(), FileError> {
    std::fs::create_dir_all(path).map_err(FileError::at(path))
}

fn build_environment(
    layout: &Layout,
    config: &CommandConfig,
    variables: &[(String, String)],
) -> Result<Environment, FileError> {
    let temporary = layout.temporary();
    // This dates the start of the run, for counting the files that it writes.
    let touch = File::open(&temporary).and_then(|file| file.set_modified(SystemTime::now()));
    touch
        .and_then(|()| Environment::build(config, variables, &layout.cache(), &temporary))
        .map_err(FileError::at(&temporary))
}
