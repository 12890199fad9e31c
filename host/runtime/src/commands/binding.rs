//! The functions of the `commands` interface.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::checkout::Source;
use super::environment::check_stage_variables;
use super::run::RunRequest;
use super::workspace::{ChangeSet, ChangeStates};
use super::{Run, file_name};
use crate::Runtime;
use crate::bindings::stagehost::stage::commands::{Checkout, Host, Lineage, RunStatus};
use crate::git::Mirror;
use crate::instance::Instance;

/// A stage that gives no lineage has its changes named by this and their commit.
const COMMIT_PREFIX: &str = "commit/";

/// The arguments of `start` or `start-build`.
struct StartCall {
    command: String,
    checkout: Option<Checkout>,
    lineage: Option<Lineage>,
    env: Vec<(String, String)>,
}

/// Scopes share no workspace that holds a checkout, since what has landed in one has not in another.
fn get_workspace_group(pipeline: &str, scope: &str, repository: &str, command: &str) -> String {
    file_name(&[pipeline, scope, repository, command])
}

fn start_run(
    runtime: Arc<Runtime>,
    owner: (Arc<str>, Arc<str>),
    name: String,
    StartCall { command, checkout, lineage, env }: StartCall,
) -> Result<(), String> {
    let config = runtime.commands.definition(&command)?.clone();
    check_stage_variables(&env)?;
    let mut request = RunRequest {
        sandbox: config.select_sandbox(checkout.is_some() || lineage.is_some()),
        workspace_group: file_name(&["", &command]),
        source: None,
        change_states: ChangeStates::default(),
        variables: env,
        log_path: runtime.commands.log_path(&name),
        command,
        config,
    };
    let has_lineage = lineage.is_some();
    if let Some(Checkout { repository, commit, baseline, is_foreign }) = checkout {
        let mirror = runtime.git.mirror(&repository).map_err(|error| error.to_string())?;
        let group = get_workspace_group(&owner.0, &owner.1, &repository, &request.command);
        request.workspace_group = if is_foreign { group + "-foreign" } else { group };
        let branch = lineage.as_ref().map(|lineage| lineage.branch.clone());
        request.source = Some(Source { mirror, commit, baseline, branch, is_foreign });
        if let Some(Lineage { included, landed, abandoned, .. }) = lineage {
            let [included, landed, abandoned] =
                [included, landed, abandoned].map(ChangeSet::from_iter);
            request.change_states = ChangeStates { included, landed, abandoned };
        }
    }
    let stop = CancellationToken::new();
    {
        let runs = &mut runtime.commands.runs.lock().by_name;
        if runs.contains_key(&name) {
            return Ok(());
        }
        runs.insert(
            name.clone(),
            Run { owner, status: RunStatus::Running, stop: stop.clone(), wake: None },
        );
    }
    tokio::spawn(async move {
        let executor = &runtime.commands.executor;
        if let Some(source) = request.source.as_ref().filter(|_| !has_lineage) {
            let earlier = executor.workspaces.list_changes(&request.workspace_group);
            request.change_states = derive_change_states(source, earlier).await;
        }
        let result = executor.execute_run(&runtime.git, request, &stop).await;
        runtime
            .commands
            .end(name, result.unwrap_or_else(|error| RunStatus::NotStarted(error.to_string())));
    });
    Ok(())
}

/// Judges the `earlier` changes by git's ancestry. A commit that was rebased counts as another change.
async fn derive_change_states(source: &Source, earlier: ChangeSet) -> ChangeStates {
    let mut states = ChangeStates::default();
    if source.commit != source.baseline {
        states.included.insert(format!("{COMMIT_PREFIX}{}", source.commit));
    }
    for change in earlier {
        let Some(commit) = change.strip_prefix(COMMIT_PREFIX) else { continue };
        if is_ancestor(&source.mirror, commit, &source.baseline).await {
            states.landed.insert(change);
        } else if is_ancestor(&source.mirror, commit, &source.commit).await {
            states.included.insert(change);
        } else {
            states.abandoned.insert(change);
        }
    }
    states
}

async fn is_ancestor(mirror: &Mirror, ancestor: &str, commit: &str) -> bool {
    let base = mirror.merge_base(commit, &[ancestor.to_owned()]).await;
    base.is_ok_and(|base| base.as_deref() == Some(ancestor))
}

impl Instance {
    fn run_name(&self, key: &str) -> wasmtime::Result<String> {
        Ok(file_name(&[&self.host.pipeline, self.transaction()?.scope(), key]))
    }

    async fn start_command(
        &mut self,
        key: &str,
        call: StartCall,
    ) -> wasmtime::Result<Result<(), String>> {
        let name = self.run_name(key)?;
        let signature = format!("commands.start {name}");
        let owner = (self.host.pipeline.clone(), self.transaction()?.scope().clone());
        self.outside(signature, |runtime| async { start_run(runtime, owner, name, call) }).await
    }
}

impl Host for Instance {
    async fn fingerprint(&mut self, command: String) -> wasmtime::Result<Result<String, String>> {
        let config = self.host.runtime.commands.definition(&command);
        let fingerprint = config
            .and_then(|config| config.compute_fingerprint().map_err(|error| error.to_string()));
        self.look_up(format!("commands.fingerprint {command}"), fingerprint)
    }

    async fn has_sandbox(&mut self, command: String) -> wasmtime::Result<bool> {
        let config = self.host.runtime.commands.definition(&command);
        let has_sandbox = config.is_ok_and(|config| config.has_sandbox_table());
        self.look_up(format!("commands.has-sandbox {command}"), has_sandbox)
    }

    async fn list_cached_changes(
        &mut self,
        command: String,
        repository: String,
    ) -> wasmtime::Result<Vec<String>> {
        let group = get_workspace_group(
            &self.host.pipeline,
            self.transaction()?.scope(),
            &repository,
            &command,
        );
        let changes = self.host.runtime.commands.executor.workspaces.list_changes(&group);
        self.look_up(format!("commands.list-cached-changes {group}"), Vec::from_iter(changes))
    }

    async fn start(
        &mut self,
        key: String,
        command: String,
        checkout: Option<Checkout>,
        env: Vec<(String, String)>,
    ) -> wasmtime::Result<Result<(), String>> {
        self.start_command(&key, StartCall { command, checkout, lineage: None, env }).await
    }

    async fn start_build(
        &mut self,
        key: String,
        command: String,
        checkout: Option<Checkout>,
        lineage: Lineage,
        env: Vec<(String, String)>,
    ) -> wasmtime::Result<Result<(), String>> {
        self.start_command(&key, StartCall { command, checkout, lineage: Some(lineage), env }).await
    }

    async fn status(&mut self, key: String) -> wasmtime::Result<RunStatus> {
        let (name, wake) = (self.run_name(&key)?, self.transaction()?.wake());
        self.outside(format!("commands.status {name}"), |runtime| async move {
            let runs = &mut runtime.commands.runs.lock().by_name;
            runs.get_mut(&name).map_or(RunStatus::Lost, |run| {
                run.wake = wake.or(run.wake.take());
                run.status.clone()
            })
        })
        .await
    }

    async fn output(&mut self, key: String) -> wasmtime::Result<String> {
        let (pipeline, scope) = (self.host.pipeline.clone(), self.transaction()?.scope().clone());
        self.outside(format!("commands.output {key}"), |runtime| async move {
            runtime.commands.log(&pipeline, &scope, &key).await.unwrap_or_default()
        })
        .await
    }

    async fn cancel(&mut self, key: String) -> wasmtime::Result<()> {
        let name = self.run_name(&key)?;
        self.outside(format!("commands.cancel {name}"), |runtime| async move {
            if let Some(run) = runtime.commands.runs.lock().by_name.get(&name) {
                run.stop.cancel();
            }
        })
        .await
    }
}
