//! Pushes candidates to queue branches, and decides whether a refusal is the candidate's fault.

use forge_common::{Step, queue_branch};
use merge_queue_model::Settings;
use stagehost_sdk::git;
use stagehost_sdk::log::{self, Level};

use crate::Run;

/// Pushes `run.commit` to `run.branch`. Returns the remote's message if it refuses that commit but
/// accepts the target branch's content. Any other refusal is an error, so the build waits.
pub fn push_candidate(settings: &Settings, run: &Run) -> Step<Option<String>> {
    let repository = settings.repository.as_deref().unwrap_or_default();
    let push = || queue_branch::try_point(repository, &run.branch, "", &run.commit);
    let Some(refusal) = push()? else { return Ok(None) };
    if let Some(conflict) = queue_branch::find_name_conflict(repository, &run.branch)? {
        return Err(conflict.into());
    }
    if run.head_uris.is_empty() || !accepts_target_content(settings, run)? {
        return Err(refusal.into());
    }
    // The first refusal may have been transient.
    push()
}

/// Pushes a copy of the target branch's tip to a queue branch that CI skips, and deletes it again.
fn accepts_target_content(settings: &Settings, run: &Run) -> Step<bool> {
    let repository = settings.repository.as_deref().unwrap_or_default();
    let Some((target, tip)) = git::refs(repository, &[settings.target()])?.pop() else {
        return Ok(false);
    };
    git::fetch(repository, &tip, &target)?;
    let mark = format!("{} [skip ci]", run.id);
    let Some(probe) = queue_branch::twin(repository, settings, &tip, &mark)? else {
        return Ok(false);
    };
    let branch = format!("{}-probe", run.branch);
    let is_accepted = queue_branch::try_point(repository, &branch, "", &probe)?.is_none();
    git::keep(repository, &format!("candidates/{probe}"), None)?;
    if is_accepted {
        delete_branch(settings, &branch, &probe)?;
    }
    Ok(is_accepted)
}

/// Deletes a queue branch. A refusal is logged and not retried.
pub fn delete_branch(settings: &Settings, branch: &str, commit: &str) -> Step<()> {
    let repository = settings.repository.as_deref().unwrap_or_default();
    if let Some(refusal) = queue_branch::try_point(repository, branch, commit, "")? {
        log::write(Level::Warn, &format!("cannot delete a queue branch: {refusal}"));
    }
    Ok(())
}
