//! `SQUASH_REBASE` and `MERGE`, which make what `git merge --squash` and `git merge --no-ff` make.
//! Both land the change's net diff.

use merge_queue_common::judged;
use merge_queue_common::repository::Judged;
use stagehost_sdk::Result;
use stagehost_sdk::git::{self, Commit, Merged};

use super::change::{Change, is_empty_commit};
use super::message;
use super::tip::{MAX_SEARCHED_COMMIT_COUNT, Tip, describe_conflict};

/// A message of this length was truncated by the host.
const TRUNCATED_MESSAGE_BYTES: usize = (64 << 10) - 3;

/// `description` is the code host's message for the change.
pub(super) fn squash<'a>(
    mut tip: Tip<'a>,
    change: &Change,
    description: Option<&str>,
) -> Judged<Tip<'a>> {
    let tree = judged!(merge_net_diff(&tip, change));
    if tree == tip.applied.tree {
        let is_refused = change.has_empty_diff(&tip)?;
        return Ok(if is_refused { Err(change.describe_empty_diff()) } else { Ok(tip) });
    }
    let mut commits: Vec<_> = change.ordinary_commits().collect();
    if commits.is_empty() {
        commits.push(change.head);
    }
    if let (None, [only]) = (description, &commits[..]) {
        tip.add_copy(only, tree)?;
        return Ok(Ok(tip));
    }
    let truncated = commits.iter().find(|commit| commit.message.len() >= TRUNCATED_MESSAGE_BYTES);
    if let (None, Some(commit)) = (description, truncated) {
        return Ok(Err(format!(
            "commit {:.12} of {} has a message of 64 KiB or more, which cannot be joined with the \
             others; shorten it",
            commit.id, change.label
        )));
    }
    let message = message::compose_squash_message(description, change.author(), &commits);
    tip.add_commit(tree, None, change.author(), &message)?;
    Ok(Ok(tip))
}

pub(super) fn merge<'a>(mut tip: Tip<'a>, change: &Change, message: &str) -> Judged<Tip<'a>> {
    let tree = judged!(merge_net_diff(&tip, change));
    if tree != tip.applied.tree || brings_history(&tip, change)? {
        tip.add_commit(tree, Some(&change.head.id), change.author(), &format!("{message}\n"))?;
    }
    Ok(Ok(tip))
}

/// Whether the change is more than a duplicate of content that the branch has.
fn brings_history(tip: &Tip, change: &Change) -> Result<bool> {
    for commit in &change.commits {
        if commit.parents.len() > 1 || is_empty_commit(tip.repository, commit)? {
            return Ok(true);
        }
    }
    change.has_empty_diff(tip)
}

/// Returns the merged tree.
fn merge_net_diff(tip: &Tip, change: &Change) -> Judged<String> {
    let tree = match change.merge_into(tip)? {
        Merged::Clean(tree) => tree,
        Merged::Conflict(paths) => return Ok(Err(describe_conflict(change.label, &paths))),
    };
    match find_ambiguous_commit(tip, change, &tree)? {
        None => Ok(Ok(tree)),
        Some(commit) => Ok(Err(format!(
            "the branch already has the content of {} up to commit {:.12}, and later commits undo \
             some of it, so it is unclear whether the branch should keep that; rebase it, keep only \
             the commits that should land, and queue it again",
            change.label, commit.id
        ))),
    }
}

/// A change may begin with commits that reached the branch without the queue, and then revert some of
/// them. Its net diff omits the revert. That is right if the author cherry-picked those commits, and wrong
/// if the revert is the purpose. Returns the last of such commits if either is possible.
fn find_ambiguous_commit<'c>(
    tip: &Tip,
    change: &'c Change,
    net_tree: &str,
) -> Result<Option<&'c Commit>> {
    let earlier_commits = &change.commits[..change.commits.len() - 1];
    for (index, commit) in earlier_commits.iter().enumerate() {
        match tip.merge(&commit.id, &change.contained)? {
            Merged::Clean(tree) if tree == tip.applied.tree => {}
            Merged::Clean(_) => break,
            // A later commit may rewrite these lines into what the branch has.
            Merged::Conflict(_) => continue,
        }
        let contained = [&change.contained[..], std::slice::from_ref(&commit.id)].concat();
        let rest_merged = tip.merge(&change.head.id, &contained)?;
        if matches!(rest_merged, Merged::Clean(tree) if tree == net_tree) {
            continue;
        }
        let is_cherry_picked = net_tree != tip.applied.tree
            && are_cherry_picks(tip, change, &change.commits[..=index])?;
        return Ok((!is_cherry_picked).then_some(commit));
    }
    Ok(None)
}

/// Whether each of `commits` has the author, date and subject of a commit on the branch.
fn are_cherry_picks(tip: &Tip, change: &Change, commits: &[Commit]) -> Result<bool> {
    fn identify(commit: &Commit) -> (&str, Option<&str>, Option<&str>) {
        (&commit.author.email, commit.author.date.as_deref(), commit.message.lines().next())
    }
    let excluded = std::slice::from_ref(&change.head.id);
    let on_branch =
        git::commits(tip.repository, &tip.applied.commit, excluded, MAX_SEARCHED_COMMIT_COUNT)?;
    Ok(commits
        .iter()
        .all(|commit| on_branch.iter().any(|other| identify(other) == identify(commit))))
}
