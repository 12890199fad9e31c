//! Puts a commit in a workspace, with the caches that it may read, and decides whose fault a failure is.

mod error;
mod git_directory;
mod index;
mod tree;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub(super) use self::error::CheckoutError;
use self::git_directory::{Origin, write_origin};
use self::index::parse_paths;
pub(super) use self::tree::SubmoduleRule;
use self::tree::{Tree, TreeContext};
use super::files::FileError;
use super::workspace::Workspace;
use crate::git::{Git, Mirror, Program, checked_id};

pub(super) struct Source {
    pub mirror: Arc<Mirror>,
    pub commit: String,
    /// The tip of the branch that `commit` is meant for.
    pub baseline: String,
    pub branch: Option<String>,
    pub is_foreign: bool,
}

pub(super) struct SourceCheckout<'a> {
    source: &'a Source,
    keep: &'a [String],
    context: TreeContext<'a>,
}

impl<'a> SourceCheckout<'a> {
    pub fn new(
        git: &'a Git,
        workspace: &'a Workspace,
        source: &'a Source,
        keep: &'a [String],
        submodule_rule: SubmoduleRule,
    ) -> Self {
        let is_foreign = source.is_foreign;
        let is_fetching_new_submodule = AtomicBool::new(false);
        let context =
            TreeContext { git, workspace, submodule_rule, is_foreign, is_fetching_new_submodule };
        Self { source, keep, context }
    }

    /// Whether the checkout was last waiting for a server that the commit chose.
    pub fn is_fetching_new_submodule(&self) -> bool {
        self.context.is_fetching_new_submodule.load(Ordering::Relaxed)
    }

    /// Returns the object stores that the checkout borrows from.
    pub async fn write_checkout(&self) -> Result<Vec<PathBuf>, CheckoutError> {
        let Source { mirror, commit, baseline, branch, is_foreign } = self.source;
        let workspace = self.context.workspace;
        mirror.create_if_missing().await?;
        mirror.obtain(commit).await.map_err(CheckoutError::from_remote)?;
        if !workspace.is_reused() {
            // With no readable index, no file is kept.
            workspace
                .reset_caches(self.list_files(&["--cached"]).await.unwrap_or_default())
                .await?;
        }
        let (written, tags) = tokio::join!(self.write_commit(), mirror.update_tags());
        let object_stores = written?;
        if !is_foreign && workspace.is_snapshot_due() {
            workspace.take_snapshot(self.list_kept_paths().await?).await;
        }
        let is_valid = |name: &&String| {
            gix_validate::reference::name(format!("refs/heads/{name}").as_str().into()).is_ok()
        };
        let branch = branch.as_ref().filter(is_valid).zip(checked_id(baseline).ok());
        let origin = Origin {
            url: mirror.remote.location(),
            branch: branch.map(|(name, tip)| (name.clone(), tip.to_owned())),
            tags: tags
                .map_err(|error| CheckoutError::Remote(format!("cannot fetch tags: {error}")))?,
        };
        let written = workspace.run_blocking(move |layout, _| {
            let git_directory = layout.checkout().join(".git");
            write_origin(&git_directory, origin).map_err(FileError::at(&git_directory))
        });
        written.await?;
        Ok(object_stores)
    }

    /// A commit is at fault only if its content explains the failure, and the baseline has no such failure.
    async fn write_commit(&self) -> Result<Vec<PathBuf>, CheckoutError> {
        let Source { mirror, commit, baseline, .. } = self.source;
        let reason = match self.write_tree_with_retry(commit).await {
            Err(CheckoutError::Commit(reason)) => reason,
            Err(error @ CheckoutError::Local(_)) => {
                mirror.repair_if_corrupt().await;
                return Err(error);
            }
            result => return result,
        };
        match self.write_tree_with_retry(baseline).await {
            Ok(_) => Err(CheckoutError::Commit(reason)),
            Err(CheckoutError::Commit(reason)) => Err(CheckoutError::Remote(reason)),
            Err(error) => Err(error),
        }
    }

    /// The last command may have left anything at all, so a failure gets one try in an empty directory.
    async fn write_tree_with_retry(&self, commit: &str) -> Result<Vec<PathBuf>, CheckoutError> {
        let workspace = self.context.workspace;
        let tree = Tree {
            context: &self.context,
            mirror: &self.source.mirror,
            commit,
            baseline: Some(&self.source.baseline),
            depth: 0,
        };
        let directory = workspace.layout().checkout();
        let index = workspace.layout().index();
        match tree.write_files(&directory, &index, self.keep).await {
            Err(CheckoutError::Local(_)) => {}
            result => return result,
        }
        workspace.run_blocking(|layout, _| layout.empty_checkout()).await?;
        tree.write_files(&directory, &index, self.keep)
            .await
            .map_err(CheckoutError::blame_invalid_files)
    }

    /// After a checkout, whatever is untracked was kept.
    async fn list_kept_paths(&self) -> Result<Vec<PathBuf>, CheckoutError> {
        if self.keep.is_empty() {
            Ok(Vec::new())
        } else {
            self.list_files(&["--others", "--directory"]).await
        }
    }

    /// It uses the mirror as the repository, since the checkout's own may be as a command left it.
    async fn list_files(&self, options: &[&str]) -> Result<Vec<PathBuf>, CheckoutError> {
        let layout = self.context.workspace.layout();
        let git = Program::isolated(&self.source.mirror.path).work_tree(&layout.checkout());
        let list = git.env("GIT_INDEX_FILE", layout.index()).args(["ls-files", "-z"]).args(options);
        Ok(parse_paths(&list.output().await?))
    }
}
