//! `REBASE`, which makes what `git rebase` makes.

use merge_queue_common::judged;
use merge_queue_common::repository::Judged;
use stagehost_sdk::Result;
use stagehost_sdk::git::{self, Commit, Merged};

use super::change::{Change, MAX_COMMIT_COUNT, is_empty_commit};
use super::presence::Presence;
use super::tip::{Tip, describe_conflict};

/// `is_up_to_date` means that the change has the tip in its history.
pub(super) fn rebase<'a>(tip: Tip<'a>, change: &Change, is_up_to_date: bool) -> Judged<Tip<'a>> {
    if tip.applied.outputs.len() + change.commits.len() > MAX_COMMIT_COUNT {
        return Ok(Err(format!(
            "{} has more than {MAX_COMMIT_COUNT} commits; land it with MERGE or SQUASH_REBASE",
            change.label
        )));
    }
    let copied = if is_up_to_date { Vec::new() } else { find_copied_commits(&tip, change)? };
    let mut rebased = judged!(replay(tip.clone(), change, &copied));
    let adds_nothing = |rebased: &Tip| rebased.applied.commit == tip.applied.commit;

    // Git skips a commit that the branch has had, even if the branch has reverted it.
    if let Some(last_copied) = copied.last() {
        let presence = change.check_presence_up_to(&tip, last_copied)?;
        if presence.has_revert() && adds_nothing(&rebased) {
            if let Ok(reapplied) = replay(tip.clone(), change, &[])?
                && reapplied.equals(&change.merge_into(&tip)?)
            {
                rebased = reapplied;
            }
        } else if presence == Presence::Reverted && !rebased.equals(&change.merge_into(&tip)?) {
            return Ok(Err(format!(
                "the branch has had {} up to commit {:.12} and has reverted it, so it is unclear \
                 whether those commits should land again; run `git rebase` to drop them or \
                 `git rebase --reapply-cherry-picks` to keep them, and queue it again",
                change.label, last_copied.id
            )));
        }
    }

    let has_merges = change.commits.iter().any(|commit| commit.parents.len() > 1);
    if has_merges || adds_nothing(&rebased) {
        judged!(check_nothing_is_lost(&tip, change, &rebased));
    }
    Ok(Ok(rebased))
}

/// Returns the commits whose patch is already in the tip's history. As in git, an empty one never is.
fn find_copied_commits<'c>(tip: &Tip, change: &'c Change) -> Result<Vec<&'c Commit>> {
    let ids = git::copied(tip.repository, &change.head.id, &tip.applied.commit)?;
    let mut copied = Vec::new();
    for commit in change.commits.iter().filter(|commit| ids.contains(&commit.id)) {
        if !is_empty_commit(tip.repository, commit)? {
            copied.push(commit);
        }
    }
    Ok(copied)
}

/// Cherry-picks the change's ordinary commits, and drops those that become empty.
fn replay<'a>(mut tip: Tip<'a>, change: &Change, skipped: &[&Commit]) -> Judged<Tip<'a>> {
    for commit in change.ordinary_commits() {
        if skipped.iter().any(|skipped| skipped.id == commit.id) {
            continue;
        }
        match tip.cherry_pick(commit)? {
            Merged::Clean(tree) => {
                if tree != tip.applied.tree || is_empty_commit(tip.repository, commit)? {
                    tip.add_copy(commit, tree)?;
                }
            }
            Merged::Conflict(paths) => {
                let subject = format!("commit {:.12} of {}", commit.id, change.label);
                return Ok(Err(describe_conflict(&subject, &paths)));
            }
        }
    }
    Ok(Ok(tip))
}

/// Refuses a result that git would accept, but with which the status `landed` would be false.
fn check_nothing_is_lost(tip: &Tip, change: &Change, rebased: &Tip) -> Judged<()> {
    let label = change.label;
    let adds_nothing = rebased.applied.commit == tip.applied.commit;
    let net_merge = change.merge_into(tip)?;
    if adds_nothing && change.has_empty_diff(tip)? {
        return Ok(Err(change.describe_empty_diff()));
    }
    if rebased.equals(&net_merge) {
        return Ok(Ok(()));
    }
    for merge in change.commits.iter().filter(|commit| commit.parents.len() > 1) {
        if has_own_changes(tip, merge)? {
            let alternative = match net_merge {
                Merged::Clean(_) => ", or land it with MERGE",
                Merged::Conflict(_) => "",
            };
            return Ok(Err(format!(
                "{label} has a merge commit with changes of its own, {:.12}, which a rebase would \
                 drop; rebase it yourself and keep those changes{alternative}",
                merge.id
            )));
        }
    }
    if adds_nothing {
        return Ok(Err(format!(
            "the branch has had every commit of {label}, and has changed their lines since, so \
             nothing is left to land; to restore those lines, queue a new commit"
        )));
    }
    Ok(Ok(()))
}

/// Whether `merge` differs from what git makes of its parents.
fn has_own_changes(tip: &Tip, merge: &Commit) -> Result<bool> {
    let [ours, theirs] = &merge.parents[..] else { return Ok(true) };
    let remerged = git::merge(tip.repository, ours, theirs, &[])?;
    Ok(!matches!(remerged, Merged::Clean(tree) if tree == merge.tree))
}
