//! The commit that a step has reached, and the operations that strategies perform on it.

use merge_queue_model::Settings;
use stagehost_sdk::git::{self, Commit, Merged, Person};
use stagehost_sdk::{Error, Result};

use crate::Applied;

/// A conflict's message names at most this many paths, in at most this many bytes.
const MAX_CONFLICT_PATH_COUNT: usize = 20;
const MAX_CONFLICT_PATH_BYTES: usize = 2048;

/// How far back the branch's history is searched for a commit.
pub(super) const MAX_SEARCHED_COMMIT_COUNT: u32 = 2000;

#[derive(Clone)]
pub(super) struct Tip<'a> {
    pub repository: &'a str,
    pub settings: &'a Settings,
    /// The commit that the step is applied to. Its `.gitattributes` select the merge drivers, so a
    /// request cannot select its own.
    pub target: &'a str,
    pub applied: Applied,
}

impl Tip<'_> {
    /// Merges `commit` into the tip, as if the tip's history included `contained`.
    pub fn merge(&self, commit: &str, contained: &[String]) -> Result<Merged> {
        let ours = &self.applied.commit;
        Ok(git::merge_for_target(self.repository, ours, commit, contained, self.target)?)
    }

    pub fn cherry_pick(&self, commit: &Commit) -> Result<Merged> {
        match &commit.parents[..] {
            [parent] if *parent == self.applied.commit => Ok(Merged::Clean(commit.tree.clone())),
            parents => self.merge(&commit.id, parents),
        }
    }

    /// Whether `merged` is clean and equals the tip's tree.
    pub fn equals(&self, merged: &Merged) -> bool {
        matches!(merged, Merged::Clean(tree) if *tree == self.applied.tree)
    }

    /// Adds a commit with `tree`, and with the author and message of `original`.
    pub fn add_copy(&mut self, original: &Commit, tree: String) -> Result<()> {
        let parents = [self.applied.commit.clone()];
        let committer = self.committer();
        let commit = git::copy_commit(self.repository, &original.id, &tree, &parents, &committer)?;
        self.advance(commit, tree);
        Ok(())
    }

    /// Adds a new commit with `tree`, dated now.
    pub fn add_commit(
        &mut self,
        tree: String,
        second_parent: Option<&str>,
        author: &Person,
        message: &str,
    ) -> Result<()> {
        let mut parents = vec![self.applied.commit.clone()];
        parents.extend(second_parent.map(str::to_owned));
        let author = Person { date: None, ..author.clone() };
        let commit =
            git::write(self.repository, &tree, &parents, &author, &self.committer(), message)?;
        self.advance(commit, tree);
        Ok(())
    }

    pub fn committer(&self) -> Person {
        let Settings { committer_name, committer_email, .. } = self.settings;
        Person { name: committer_name.clone(), email: committer_email.clone(), date: None }
    }

    fn advance(&mut self, commit: String, tree: String) {
        self.applied.outputs.push(commit.clone());
        self.applied.commit = commit;
        self.applied.tree = tree;
    }
}

pub(super) fn read_commit(repository: &str, id: &str) -> Result<Commit> {
    git::read(repository, id)?.ok_or_else(|| Error::retry(format!("the mirror has no commit {id}")))
}

/// `subject` names the change or the commit that conflicts.
pub(super) fn describe_conflict(subject: &str, paths: &[String]) -> String {
    let mut listed = paths[..paths.len().min(MAX_CONFLICT_PATH_COUNT)].join(", ");
    listed.truncate(listed.floor_char_boundary(MAX_CONFLICT_PATH_BYTES));
    if paths.len() > MAX_CONFLICT_PATH_COUNT {
        listed += &format!(" and {} more", paths.len() - MAX_CONFLICT_PATH_COUNT);
    }
    // A conflict between directory renames has no path.
    let location = if paths.is_empty() { "renamed directories" } else { &listed };
    format!(
        "conflict in {location}: {subject} does not apply to the branch; rebase it and queue it again"
    )
}
