//! The branches on which hosted CI finds candidates. Each holds one commit, for one build.

use merge_queue_model::Settings;
use stagehost_sdk::git::{self, Person, Pushed};

use crate::Step;

/// The queue branch for `build`, which is the end of a build's id, on the `target` branch.
pub fn name(settings: &Settings, target: &str, build: &str) -> String {
    format!("{}/{target}/{}", settings.branch_prefix, build.replace('/', "-"))
}

/// Whether a commit's message might keep CI from building it. Each CI has its own variants of
/// `[skip ci]`, and a false positive only costs a copy of the commit.
pub fn skips_ci(message: &str) -> bool {
    const MARKERS: [&str; 5] = ["[no ci]", "skip-checks:", "***no_ci***", "--skip-ci", "--ci-skip"];
    let message = message.to_lowercase();
    let mut bracketed = message.split('[').skip(1).filter_map(|rest| rest.split_once(']'));
    bracketed.any(|(text, _)| text.contains("skip"))
        || MARKERS.iter().any(|marker| message.contains(marker))
}

/// Returns an error message if an existing branch makes `branch` impossible: git cannot store both
/// `a` and `a/b`.
pub fn find_name_conflict(repository: &str, branch: &str) -> Step<Option<String>> {
    let parents =
        branch.match_indices('/').map(|(end, _)| format!("refs/heads/{}", &branch[..end]));
    let conflict = git::refs(repository, &parents.collect::<Vec<_>>())?.pop();
    Ok(conflict.map(|(name, _)| {
        format!(
            "the branch `{}` prevents the creation of queue branches such as {branch}; rename it, or \
             set the queue's `branch_prefix`",
            name.trim_start_matches("refs/heads/")
        )
    }))
}

/// Another commit with the same tree, on which nothing has reported yet.
pub fn twin(
    repository: &str,
    settings: &Settings,
    commit: &str,
    mark: &str,
) -> Step<Option<String>> {
    let Some(own) = git::read(repository, commit)? else { return Ok(None) };
    let committer = Person {
        name: settings.committer_name.clone(),
        email: settings.committer_email.clone(),
        date: None,
    };
    let message = format!("Merge queue build {mark}\n\nIt has the tree of {commit}.\n");
    let twin = git::write(repository, &own.tree, &own.parents, &own.author, &committer, &message)?;
    git::keep(repository, &format!("candidates/{twin}"), Some(&twin))?;
    Ok(Some(twin))
}

/// Like [`try_point`], with a refusal as an error.
pub fn point(repository: &str, branch: &str, was: &str, commit: &str) -> Step<()> {
    match try_point(repository, branch, was, commit)? {
        None => Ok(()),
        Some(refusal) => Err(refusal.into()),
    }
}

/// Moves `branch` to `commit`, or deletes it if `commit` is empty. Returns an error message if the
/// remote refuses.
pub fn try_point(repository: &str, branch: &str, was: &str, commit: &str) -> Step<Option<String>> {
    let name = format!("refs/heads/{branch}");
    let mut pushed = git::push(repository, &name, was, commit, true)?;
    if matches!(pushed, Pushed::Moved) {
        let now = git::refs(repository, std::slice::from_ref(&name))?.pop().unwrap_or_default().1;
        pushed = if now == commit {
            Pushed::Done
        } else {
            git::push(repository, &name, &now, commit, true)?
        };
    }
    match pushed {
        Pushed::Done => Ok(None),
        Pushed::Moved => Err(format!("someone else is pushing to {branch}").into()),
        Pushed::Refused(message) => Ok(Some(format!("the remote refused {branch}:\n{message}"))),
    }
}
