//! Builds a branch as a queue would, for `stagehost doctor`.

use tokio_util::sync::CancellationToken;

use super::checkout::Source;
use super::run::RunRequest;
use super::workspace::ChangeStates;
use super::{Commands, file_name};
use crate::bindings::stagehost::stage::commands::RunStatus;
use crate::git::Git;

pub struct TrialBuild<'a> {
    pub command: &'a str,
    pub repository: &'a str,
    pub branch: &'a str,
    /// Beside `SQ_TIP` and `SQ_COMMIT`.
    pub variables: Vec<(String, String)>,
}

#[derive(Debug, thiserror::Error)]
pub enum TrialError {
    #[error("it cannot run: {0}")]
    NotStarted(String),
    #[error("it failed with exit code {code}\n{last_lines}")]
    Failed { code: i32, last_lines: String },
    #[error("it timed out; raise the command's `timeout` if it needs longer")]
    TimedOut,
    #[error("it was stopped before its end")]
    Interrupted,
}

impl Commands {
    /// Runs a command in a checkout of the branch's tip, in the command's sandbox.
    pub async fn run_trial_build(
        &self,
        git: &Git,
        TrialBuild { command, repository, branch, mut variables }: TrialBuild<'_>,
        stop: &CancellationToken,
    ) -> Result<(), TrialError> {
        let config = self.definition(command).map_err(TrialError::NotStarted)?.clone();
        let fetch_tip = async {
            let mirror = git.mirror(repository)?;
            mirror.create_if_missing().await?;
            let name = format!("refs/heads/{branch}");
            let Some(tip) = git.resolve(repository, &name).await? else { return Ok(None) };
            mirror.fetch(&tip, &name).await.map(|is_found| is_found.then_some((mirror, tip)))
        };
        let fetched = stop.run_until_cancelled(fetch_tip).await.ok_or(TrialError::Interrupted)?;
        let (mirror, tip) =
            fetched.map_err(|error| TrialError::NotStarted(error.to_string()))?.ok_or_else(
                || TrialError::NotStarted(format!("the remote has no branch `{branch}`")),
            )?;
        variables.extend(["SQ_TIP", "SQ_COMMIT"].map(|name| (name.to_owned(), tip.clone())));
        let name = file_name(&[repository, branch, command]);
        let branch = Some(branch.to_owned());
        let request = RunRequest {
            command: command.to_owned(),
            sandbox: config.select_sandbox(true),
            config,
            source: Some(Source {
                mirror,
                commit: tip.clone(),
                baseline: tip,
                branch,
                is_foreign: false,
            }),
            change_states: ChangeStates::default(),
            variables,
            log_path: self.log_path(&name),
            workspace_group: name.clone(),
        };
        let result = self.executor.execute_run(git, request, stop).await;
        let workspaces = self.executor.workspaces.clone();
        tokio::task::spawn_blocking(move || workspaces.remove_group(&name)).await.ok();
        match result {
            Ok(RunStatus::Exited((0, _))) => Ok(()),
            Ok(RunStatus::Exited((code, last_lines))) => {
                Err(TrialError::Failed { code, last_lines })
            }
            Ok(RunStatus::TimedOut) => Err(TrialError::TimedOut),
            Ok(_) => Err(TrialError::Interrupted),
            Err(error) => Err(TrialError::NotStarted(error.to_string())),
        }
    }
}
