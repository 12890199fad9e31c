//! Which commits a change consists of.
//!
//! Git knows that a commit has landed only by its id. The queue also knows which heads it has rebased
//! or squashed, so a change that was cut from one of those brings only its own commits.

use stagehost_sdk::git::{self, Commit, Merged, Person};
use stagehost_sdk::{Result, state};

use super::presence::{Presence, check_presence};
use super::tip::{Tip, read_commit};
use crate::{Applied, Step, cancellation};

/// The most commits that one step may replay, and the most that are read of any change.
pub(super) const MAX_COMMIT_COUNT: usize = 1000;

/// A change with more commits takes long enough that a cancel should interrupt it.
const MAX_UNINTERRUPTED_COMMIT_COUNT: usize = 8;

/// The limit of one scan of state.
const MAX_REWRITE_COUNT: u32 = 10_000;

pub(super) struct Change<'a> {
    pub head: &'a Commit,
    pub label: &'a str,
    /// Commits whose content the tip has, though they are not in its history.
    pub contained: Vec<String>,
    /// Those that neither the tip nor `contained` reaches, parents first. If there are more than
    /// [`MAX_COMMIT_COUNT`], it holds one more than that.
    pub commits: Vec<Commit>,
}

/// Records the commit that each head of a step has become. Most such commits never land.
pub(crate) fn record_rewrites(applied: &Applied) -> Result<()> {
    for (head, commit) in &applied.rewritten {
        state::put(&(rewrite_prefix(head) + commit), &())?;
    }
    Ok(())
}

fn rewrite_prefix(head: &str) -> String {
    format!("applied/head/{head}/")
}

impl<'a> Change<'a> {
    /// `lower_heads` are the heads of the changes below it in its stack.
    pub fn read(
        tip: &Tip,
        step: &Step,
        head: &'a Commit,
        label: &'a str,
        lower_heads: &[String],
    ) -> Result<Self> {
        let mut change = Self { head, label, contained: lower_heads.to_vec(), commits: Vec::new() };
        change.commits = change.list_commits(tip)?;
        if change.commits.len() > MAX_UNINTERRUPTED_COMMIT_COUNT {
            cancellation::fail_if_cancelled(step)?;
        }
        for landed_head in find_landed_heads(tip, &change.commits)? {
            let is_contained = match change.check_presence_up_to(tip, &landed_head)? {
                Presence::Intact => true,
                // A change on top of a landed one must expect that. The landed one itself must not.
                Presence::Edited => landed_head.id != head.id,
                Presence::PartlyReverted | Presence::Reverted => false,
            };
            if is_contained {
                change.contained.push(landed_head.id);
            }
        }
        if change.contained.len() > lower_heads.len() {
            change.commits = change.list_commits(tip)?;
        }
        Ok(change)
    }

    fn list_commits(&self, tip: &Tip) -> Result<Vec<Commit>> {
        let limit = MAX_COMMIT_COUNT as u32 + 1;
        Ok(git::commits(tip.repository, &self.head.id, &self.list_exclusions(tip), limit)?)
    }

    fn list_exclusions(&self, tip: &Tip) -> Vec<String> {
        [&self.contained[..], std::slice::from_ref(&tip.applied.commit)].concat()
    }

    /// Its commits that are not merges.
    pub fn ordinary_commits(&self) -> impl Iterator<Item = &Commit> {
        self.commits.iter().filter(|commit| commit.parents.len() < 2)
    }

    /// Whoever began it, and not whoever last fixed it or merged the branch into it.
    pub fn author(&self) -> &Person {
        &self.ordinary_commits().next().unwrap_or(self.head).author
    }

    /// Merges its net diff into the tip.
    pub fn merge_into(&self, tip: &Tip) -> Result<Merged> {
        tip.merge(&self.head.id, &self.contained)
    }

    /// Examines the part of the change that ends at `commit`, which the branch once had.
    pub fn check_presence_up_to(&self, tip: &Tip, commit: &Commit) -> Result<Presence> {
        match git::merge_base(tip.repository, &commit.id, &self.list_exclusions(tip))? {
            Some(base) => check_presence(tip, &base, commit),
            None => Ok(Presence::Edited),
        }
    }

    /// Whether its head has the tree of its merge base, so that it brings only history.
    pub fn has_empty_diff(&self, tip: &Tip) -> Result<bool> {
        match git::merge_base(tip.repository, &self.head.id, &self.list_exclusions(tip))? {
            Some(base) => Ok(read_commit(tip.repository, &base)?.tree == self.head.tree),
            None => Ok(false),
        }
    }

    pub fn describe_empty_diff(&self) -> String {
        format!(
            "{} changes no file, so this strategy would add no commit; to record its history, land it \
             with MERGE",
            self.label
        )
    }
}

/// Returns those of `commits` that the queue has rewritten into the tip's history, in their order.
fn find_landed_heads(tip: &Tip, commits: &[Commit]) -> Result<Vec<Commit>> {
    let mut rewrites = Vec::new();
    for commit in commits {
        let prefix = rewrite_prefix(&commit.id);
        for (key, ()) in state::scan(&prefix, "", MAX_REWRITE_COUNT)? {
            rewrites.push((commit, key[prefix.len()..].to_owned()));
        }
    }
    if rewrites.is_empty() {
        return Ok(Vec::new());
    }
    let candidates: Vec<_> = rewrites.iter().map(|(_, rewrite)| rewrite.clone()).collect();
    let landed = git::find_ancestors(tip.repository, &tip.applied.commit, &candidates)?;
    rewrites.retain(|(_, rewrite)| landed.contains(rewrite));
    rewrites.dedup_by_key(|(head, _)| head.id.clone());
    Ok(rewrites.into_iter().map(|(head, _)| head.clone()).collect())
}

/// Whether `commit` has the tree of its only parent.
pub(super) fn is_empty_commit(repository: &str, commit: &Commit) -> Result<bool> {
    match &commit.parents[..] {
        [parent] => Ok(read_commit(repository, parent)?.tree == commit.tree),
        _ => Ok(false),
    }
}
