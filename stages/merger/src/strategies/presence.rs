//! Whether the branch still has a change that it once had.

use std::collections::HashSet;

use merge_queue_common::repository;
use stagehost_sdk::Result;
use stagehost_sdk::git::{self, Commit, Merged};

use super::tip::{Tip, read_commit};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Presence {
    /// Applying it again would change nothing.
    Intact,
    /// The branch has changed its lines or renamed its files, and shows no sign of a revert.
    Edited,
    PartlyReverted,
    Reverted,
}

impl Presence {
    pub fn has_revert(self) -> bool {
        matches!(self, Self::PartlyReverted | Self::Reverted)
    }
}

/// Examines the net diff from the commit `base` to `head`.
pub(super) fn check_presence(tip: &Tip, base: &str, head: &Commit) -> Result<Presence> {
    let net_commit = write_probe(tip, &head.tree, base)?;
    let merged = tip.merge(&net_commit, &[base.to_owned()])?;
    if tip.equals(&merged) {
        return Ok(Presence::Intact);
    }
    let changed_paths = list_changed_paths(tip, base, &head.id)?;
    let mut reverted_paths = match &merged {
        Merged::Clean(tree) => {
            let reapplied = write_probe(tip, tree, &tip.applied.commit)?;
            list_changed_paths(tip, &tip.applied.commit, &reapplied)?
        }
        Merged::Conflict(_) => {
            &changed_paths - &list_changed_paths(tip, base, &tip.applied.commit)?
        }
    };
    let later_changes = git::diff(tip.repository, &head.id, &tip.applied.commit)?;
    for renamed_path in later_changes.into_iter().flatten().filter_map(|change| change.old_path) {
        reverted_paths.remove(&renamed_path);
    }

    // A conflict hides a revert whose lines were changed again, but the history shows it.
    let has_conflict = matches!(merged, Merged::Conflict(_));
    if (!reverted_paths.is_empty() && reverted_paths.len() >= changed_paths.len())
        || (has_conflict && has_inverse_patch(tip, base, head)?)
    {
        return Ok(Presence::Reverted);
    }
    let is_partly_reverted = match head.parents.first() {
        _ if !reverted_paths.is_empty() => true,
        Some(parent) if has_conflict && parent != base => has_inverse_patch(tip, parent, head)?,
        _ => false,
    };
    Ok(if is_partly_reverted { Presence::PartlyReverted } else { Presence::Edited })
}

/// Whether a commit in the tip's history has the patch that leads from `head` back to `base`.
fn has_inverse_patch(tip: &Tip, base: &str, head: &Commit) -> Result<bool> {
    let inverse = write_probe(tip, &read_commit(tip.repository, base)?.tree, &head.id)?;
    Ok(git::copied(tip.repository, &inverse, &tip.applied.commit)?.contains(&inverse))
}

/// Writes a commit that exists only to be compared.
fn write_probe(tip: &Tip, tree: &str, parent: &str) -> Result<String> {
    let committer = tip.committer();
    Ok(git::write(tip.repository, tree, &[parent.to_owned()], &committer, &committer, "")?)
}

/// Empty if there are too many to list, so that every path may then look reverted.
fn list_changed_paths(tip: &Tip, old: &str, new: &str) -> Result<HashSet<String>> {
    let changes = git::diff(tip.repository, old, new)?.unwrap_or_default();
    Ok(repository::paths(changes).into_iter().collect())
}
