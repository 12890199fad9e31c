//! The four strategies. Each makes what one git command would make, from objects alone.
//! `docs/merge-queue.md` lists each deliberate difference from git, with its reason.

mod change;
mod message;
mod net_diff;
mod presence;
mod rebase;
mod tip;

use merge_queue_common::judged;
use merge_queue_common::repository::{Judged, Repository};
use merge_queue_model::{Settings, Strategy};
use stagehost_sdk::Result;
use stagehost_sdk::git::{self, Commit};

use self::change::Change;
pub(crate) use self::change::record_rewrites;
use self::presence::check_presence;
use self::tip::{MAX_SEARCHED_COMMIT_COUNT, Tip, read_commit};
use crate::{Applied, Step};

/// Applies each change of `step` in turn, starting at the commit `onto`.
pub(crate) fn apply(
    repository: &Repository,
    settings: &Settings,
    onto: &str,
    step: &Step,
) -> Judged<Applied> {
    let applied = apply_nothing(repository, onto)?;
    let mut tip = Tip { repository: &repository.name, settings, target: onto, applied };
    let mut lower_heads = Vec::new();
    for (index, uri) in step.uris.iter().enumerate() {
        let pinned = judged!(repository.pin(uri));
        let head = judged!(repository.fetch(&pinned));
        let previous_commit = tip.applied.commit.clone();
        tip = judged!(apply_change(tip, step, index, &head, &pinned.label, &lower_heads));
        if step.strategy.rewrites() && tip.applied.commit != previous_commit {
            tip.applied.rewritten.push((head.id.clone(), tip.applied.commit.clone()));
        }
        lower_heads.push(head.id);
    }
    Ok(Ok(tip.applied))
}

/// The result of a step that adds no commit to `onto`.
pub(crate) fn apply_nothing(repository: &Repository, onto: &str) -> Result<Applied> {
    let onto = read_commit(&repository.name, onto)?;
    Ok(Applied { commit: onto.id, tree: onto.tree, ..Applied::default() })
}

fn apply_change<'a>(
    mut tip: Tip<'a>,
    step: &Step,
    index: usize,
    head: &Commit,
    label: &str,
    lower_heads: &[String],
) -> Judged<Tip<'a>> {
    let tip_commit = tip.applied.commit.clone();
    let base = git::merge_base(tip.repository, &head.id, std::slice::from_ref(&tip_commit))?;
    let allows_unrelated =
        step.strategy == Strategy::Merge && tip.settings.allow_unrelated_histories;
    if base.is_none() && !allows_unrelated {
        return Ok(Err(format!(
            "{label} shares no history with the branch; base it on the branch"
        )));
    }
    let is_on_branch = base.as_ref() == Some(&head.id);
    let is_up_to_date = base.as_ref() == Some(&tip_commit);
    if is_on_branch && is_reverted(&tip, head)? {
        return Ok(Err(format!(
            "{label} is already in the branch's history, and the branch has undone its changes since; \
             to land them again, queue a new commit, such as a revert of the revert"
        )));
    }
    if step.strategy == Strategy::Promote {
        if is_up_to_date {
            tip.applied.commit = head.id.clone();
            tip.applied.tree = head.tree.clone();
        } else if !is_on_branch {
            return Ok(Err(format!(
                "{label} has diverged from the branch; rebase it to promote it"
            )));
        }
        tip.applied.outputs = vec![head.id.clone()];
        return Ok(Ok(tip));
    }
    if is_on_branch {
        return Ok(Ok(tip));
    }

    let change = Change::read(&tip, step, head, label, lower_heads)?;
    let message = step.message(index);
    match step.strategy {
        _ if change.commits.is_empty() => Ok(Ok(tip)),
        Strategy::SquashRebase => net_diff::squash(tip, &change, message),
        Strategy::Merge => {
            let default_message = format!("merge: {} ({label})", step.id);
            net_diff::merge(tip, &change, message.unwrap_or(&default_message))
        }
        _ => rebase::rebase(tip, &change, is_up_to_date),
    }
}

/// Whether the branch has reverted any of `head`, which is in its history.
fn is_reverted(tip: &Tip, head: &Commit) -> Result<bool> {
    let excluded = std::slice::from_ref(&head.id);
    let later_commits =
        git::commits(tip.repository, &tip.applied.commit, excluded, MAX_SEARCHED_COMMIT_COUNT)?;
    let merge = later_commits.iter().find(|commit| commit.parents.get(1) == Some(&head.id));
    let base = match merge {
        Some(merge) => git::merge_base(tip.repository, &head.id, &merge.parents[..1])?,
        // After a fast-forward, nothing shows where the change began.
        None => head.parents.first().cloned(),
    };
    match base {
        Some(base) => Ok(check_presence(tip, &base, head)?.has_revert()),
        None => Ok(false),
    }
}
