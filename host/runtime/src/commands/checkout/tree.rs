//! Writes one commit's files to a directory, with its large files and its submodules.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::error::CheckoutError;
use super::git_directory::{enable_large_files, write_repository};
use super::index::IndexSummary;
use crate::commands::files::{FileError, is_disk_full, recreate_directory};
use crate::commands::workspace::Workspace;
use crate::git::{Git, GitError, Mirror, Program, checked_id};

/// A submodule can name its own parent.
const MAX_SUBMODULE_DEPTH: usize = 8;

/// Which submodules outside `[repositories]` the daemon fetches. A commit chooses their URLs, which must
/// not get it out of a sandbox.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::commands) enum SubmoduleRule {
    Any,
    /// None that a change adds from this machine's files, unless it is next to its parent.
    NoLocalPaths,
    NamedOnly,
}

/// What is the same for a commit and for its submodules.
pub(super) struct TreeContext<'a> {
    pub git: &'a Git,
    pub workspace: &'a Workspace,
    pub submodule_rule: SubmoduleRule,
    pub is_foreign: bool,
    /// Set during a fetch from a URL that the branch does not use.
    pub is_fetching_new_submodule: AtomicBool,
}

pub(super) struct Tree<'a> {
    pub context: &'a TreeContext<'a>,
    pub mirror: &'a Mirror,
    pub commit: &'a str,
    /// What the branch has in its place. An outage of something that this needs too is no fault of the
    /// commit. For anything else, waiting would let one mistyped URL stop the queue.
    pub baseline: Option<&'a str>,
    pub depth: usize,
}

impl Tree<'_> {
    /// Leaves exactly its files and the `keep` paths in `directory`. `index` lets git skip unchanged files.
    /// Returns the object stores that the directory borrows from.
    pub async fn write_files(
        &self,
        directory: &Path,
        index: &Path,
        keep: &[String],
    ) -> Result<Vec<PathBuf>, CheckoutError> {
        let commit = checked_id(self.commit)?;
        let git_directory = directory.join(".git");
        let objects = self.mirror.path.join("objects");
        self.create_repository(git_directory.clone(), objects.clone()).await?;
        let git =
            || Program::isolated(&git_directory).work_tree(directory).env("GIT_INDEX_FILE", index);
        git().args(["reset", "--quiet", "--hard", commit]).output().await?;

        // Neither writes the index, so they run at once.
        let keep = keep.iter().map(|pattern| format!("--exclude={pattern}"));
        let clean = git().args(["clean", "--quiet", "-ffdx"]).args(keep).output();
        let (cleaned, summary) = tokio::join!(clean, self.inspect_index(git(), directory, index));
        cleaned?;
        let summary = summary?;

        if !summary.attributes.is_empty() && self.mirror.has_large_files(commit).await? {
            enable_large_files(&git_directory).map_err(FileError::at(&git_directory))?;
            self.write_large_files(git).await?;
        }
        let mut object_stores = vec![objects];
        if !summary.submodules.is_empty() {
            object_stores
                .extend(Box::pin(self.write_submodules(directory, &summary.submodules)).await?);
        }
        let index_copy = git_directory.join("index");
        if index != index_copy {
            tokio::fs::copy(index, &index_copy).await.map_err(FileError::at(&index_copy))?;
        }
        Ok(object_stores)
    }

    async fn create_repository(
        &self,
        git_directory: PathBuf,
        objects: PathBuf,
    ) -> Result<(), CheckoutError> {
        let commit = self.commit.to_owned();
        let created = self.context.workspace.run_blocking(move |_, _| {
            recreate_directory(&git_directory)?;
            write_repository(&git_directory, &objects, &commit)
                .map_err(FileError::at(&git_directory))
        });
        // The last command may have locked the checkout.
        created.await.map_err(|error| CheckoutError::Local(error.to_string()))
    }

    async fn inspect_index(
        &self,
        git: Program,
        directory: &Path,
        index: &Path,
    ) -> Result<IndexSummary, CheckoutError> {
        let listing = git.args(["ls-files", "--stage", "-z"]).output().await?;
        let directory = directory.to_owned();
        let index = index.to_owned();
        let inspected = self.context.workspace.run_blocking(move |_, _| {
            let summary = IndexSummary::parse(&listing);
            summary.check_stale_files(&directory, &index).map_err(FileError::at(&directory))?;
            // Git cleans nothing inside a submodule's directory.
            for (path, _) in &summary.submodules {
                recreate_directory(&directory.join(path))?;
            }
            Ok(summary)
        });
        inspected.await.map_err(|error| CheckoutError::Local(error.to_string()))
    }

    async fn write_large_files(&self, git: impl Fn() -> Program) -> Result<(), CheckoutError> {
        let missing_reason = match (self.mirror.fetch_large(self.commit, "").await, self.baseline) {
            (Ok(missing_reason), _) => missing_reason,
            (Err(error), Some(baseline)) if self.mirror.has_large_files(baseline).await? => {
                return Err(CheckoutError::from_remote(error));
            }
            (Err(error), _) => return Err(CheckoutError::Commit(error.to_string())),
        };
        let storage = format!("lfs.storage={}", self.mirror.path.join("lfs").display());
        let settings = ["-c", &storage, "-c", "lfs.fetchinclude=", "-c", "lfs.fetchexclude="];
        let written = git().args(settings).args(["lfs", "checkout"]).output().await;
        let Some(missing_reason) = missing_reason else { return Ok(written.map(drop)?) };
        // The fetch also asks for any text that looks like a pointer.
        let find_pointers = ["grep", "--quiet", "-I", "^oid sha256:", "--", ":(attr:filter=lfs)"];
        let found = git().args(find_pointers).finish().await?;
        match found.code {
            Some(0) => Err(CheckoutError::Commit(format!(
                "a Git LFS file cannot be fetched: {missing_reason}"
            ))),
            Some(1) => Ok(()),
            _ => Err(found.into_error().into()),
        }
    }

    async fn write_submodules(
        &self,
        directory: &Path,
        submodules: &[(PathBuf, String)],
    ) -> Result<Vec<PathBuf>, CheckoutError> {
        let urls = self.mirror.submodule_urls(self.commit).await?;
        let mut baseline_urls = Vec::new();
        if let Some(baseline) = self.baseline {
            baseline_urls.extend(self.mirror.submodule_urls(baseline).await?.into_values());
        }
        let mut object_stores = Vec::new();
        for (path, commit) in submodules {
            // Git too leaves the others empty.
            let Some(url) = urls.get(path) else { continue };
            let is_new = !baseline_urls.contains(url);
            let mirror = self.fetch_submodule(path, url, commit, is_new).await?;
            let mut baseline = None;
            if let Some(parent_baseline) = self.baseline.filter(|_| !is_new) {
                baseline = self.mirror.submodule_commit(parent_baseline, path).await;
            }
            if let Some(baseline) = &baseline {
                mirror.fetch_submodule(baseline).await.map_err(CheckoutError::from_remote)?;
            }
            let tree = Tree {
                context: self.context,
                mirror: &mirror,
                commit,
                baseline: baseline.as_deref(),
                depth: self.depth + 1,
            };
            let directory = directory.join(path);
            let written = tree.write_files(&directory, &directory.join(".git/index"), &[]).await;
            if matches!(written, Err(CheckoutError::Local(_))) {
                mirror.repair_if_corrupt().await;
            }
            object_stores.extend(written?);
        }
        Ok(object_stores)
    }

    /// Returns a mirror that has `commit`. `is_new` says that the branch does not use `url`.
    async fn fetch_submodule(
        &self,
        path: &Path,
        url: &str,
        commit: &str,
        is_new: bool,
    ) -> Result<Arc<Mirror>, CheckoutError> {
        let TreeContext { git, submodule_rule, is_foreign, is_fetching_new_submodule, .. } =
            self.context;
        let refuse = |reason: &str| {
            Err(CheckoutError::Commit(format!(
                "the submodule {}, at {url}, {reason}",
                path.display()
            )))
        };
        let is_allowed_path =
            || !is_new || is_network_url(url) || is_sibling(url, &self.mirror.remote.url);
        let mirror = match (git.named_at(url), submodule_rule) {
            _ if self.depth == MAX_SUBMODULE_DEPTH => return refuse("is nested too deeply"),
            _ if *is_foreign && is_new => return refuse("is new, and a fork may not add one"),
            (Some(named), _) => named,
            (None, SubmoduleRule::NamedOnly) => {
                return refuse("is not among the [repositories], as it has to be for a sandbox");
            }
            (None, SubmoduleRule::NoLocalPaths) if !is_allowed_path() => {
                return refuse(
                    "is a path on the queue's host; name it in [repositories] to allow it",
                );
            }
            (None, _) => git.unnamed_at(url, &self.mirror.remote).await,
        };
        is_fetching_new_submodule.store(is_new, Ordering::Relaxed);
        let fetched = mirror.fetch_submodule(commit).await;
        is_fetching_new_submodule.store(false, Ordering::Relaxed);
        match fetched {
            Ok(true) => Ok(mirror),
            Ok(false) => refuse(&format!("has no commit {commit}; push it there")),
            Err(error) if is_new && !is_local_failure(&error, &mirror) => {
                refuse(&format!("cannot be fetched: {error}"))
            }
            Err(error) => Err(CheckoutError::from_remote(error)),
        }
    }
}

fn is_local_failure(error: &GitError, mirror: &Mirror) -> bool {
    matches!(error, GitError::Spawn(_) | GitError::Write { .. } | GitError::Credential(_))
        || is_disk_full(&mirror.path, &error.to_string())
}

fn is_network_url(url: &str) -> bool {
    match url.split_once(':') {
        Some((scheme, rest)) if rest.starts_with("//") => {
            ["http", "https", "ssh", "git"].contains(&scheme)
        }
        // `host:path`, and not a remote helper's `name::address`.
        Some((host, path)) => !host.contains('/') && !path.starts_with(':'),
        None => false,
    }
}

fn is_sibling(path: &str, parent_path: &str) -> bool {
    let path = Path::new(path);
    path.is_absolute()
        && path.file_name().is_some()
        && path.parent() == Path::new(parent_path).parent()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_paths_are_told_from_network_urls() {
        for url in ["https://example.com/a.git", "git@example.com:a.git", "ssh://example.com/a"] {
            assert!(is_network_url(url), "{url}");
        }
        for url in ["/home/a", "file:///home/a", "a/b:c", "ext::sh -c true", "~/a"] {
            assert!(!is_network_url(url), "{url}");
        }
        assert!(is_sibling("/srv/lib.git", "/srv/app.git"));
        assert!(!is_sibling("/srv/..", "/srv/app.git") && !is_sibling("/srv/../a", "/srv/app.git"));
    }
}
