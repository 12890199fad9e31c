//! Fetches commits into a mirror.
//!
//! A fetch by id writes no ref through git, so any number can run at once, and one that stalls delays
//! no other.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use hashlink::LruCache;
use tokio::sync::Mutex;

use super::names::{checked_id, checked_ref};
use super::{GitError, Mirror, Result};

/// The first fetch is a whole clone.
pub(super) const FETCH_TIMEOUT: Duration = Duration::from_secs(3600);

const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_PREFETCH_COUNT: usize = 256;
const MAX_STALLED_FETCH_COUNT: usize = 1024;

/// Git has no exit code for a remote that answers and lacks what was requested. Under `LC_ALL=C` it
/// prints one of these.
const NOT_FOUND_MESSAGES: [&str; 3] =
    ["not our ref", "unadvertised object", "couldn't find remote ref"];

pub(super) struct FetchState {
    /// Held by a fetch that reads or writes the mirror's own refs. Git would fail a second writer, and
    /// a second fetch into an empty mirror would repeat the whole clone.
    exclusive: Mutex<()>,
    /// The next stall timeout of each fetch that has stalled, by its first refspec. It doubles, since
    /// git reports no progress in some phases, which are long in a large repository.
    stall_timeouts: parking_lot::Mutex<LruCache<String, Duration>>,
}

impl Default for FetchState {
    fn default() -> Self {
        Self {
            exclusive: Mutex::default(),
            stall_timeouts: LruCache::new(MAX_STALLED_FETCH_COUNT).into(),
        }
    }
}

impl Mirror {
    pub async fn prefetch(&self, commits: &[String]) -> Result<()> {
        let mut missing = BTreeSet::new();
        for commit in commits.iter().take(MAX_PREFETCH_COUNT) {
            if !self.is_fetched(checked_id(commit)?) {
                missing.insert(commit.as_str());
            }
        }
        let missing = Vec::from_iter(missing);
        if !missing.is_empty() && self.fetch_commits(&missing).await? {
            self.read_existing(&missing).await?;
        }
        Ok(())
    }

    pub async fn fetch(&self, commit: &str, name: &str) -> Result<bool> {
        if self.is_fetched(checked_id(commit)?) || self.fetch_commits(&[commit]).await? {
            return Ok(true);
        }
        // Some servers send only what a ref names. After that, git finds the id locally.
        Ok(self.run_fetch(&self.transport_dir(), &[checked_ref(name)?]).await?
            && self.fetch_commits(&[commit]).await?)
    }

    /// Fetches `commits`, whose ids have been checked. Returns false if the remote lacks one.
    pub(super) async fn fetch_commits(&self, commits: &[&str]) -> Result<bool> {
        let mut git_dir = self.transport_dir();
        let mut _exclusive = None;
        if !self.has_transport_refs() {
            let guard = self.fetches.exclusive.lock().await;
            if !self.has_transport_refs() {
                // Any history that the mirror has is found through its own refs.
                git_dir = self.path.clone();
                _exclusive = Some(guard);
            }
        }
        let is_found = self.run_fetch(&git_dir, commits).await?;
        if is_found {
            self.mark_fetched(commits).await?;
        }
        Ok(is_found)
    }

    /// Fetches into the mirror's own refs. Its cost grows with their number, so it is for rare use.
    /// Returns false if the remote lacks a source.
    pub(super) async fn fetch_refspecs(&self, refspecs: &[&str]) -> Result<bool> {
        let _exclusive = self.fetches.exclusive.lock().await;
        self.run_fetch(&self.path, refspecs).await
    }

    async fn run_fetch(&self, git_dir: &Path, refspecs: &[&str]) -> Result<bool> {
        let Some(&first_refspec) = refspecs.first() else { return Ok(true) };
        let extended = self.fetches.stall_timeouts.lock().get(first_refspec).copied();
        let stall_timeout = extended.or(self.remote.stall_timeout).unwrap_or(DEFAULT_STALL_TIMEOUT);

        let mut download = self.begin_object_write();
        let fetch = self.run_transport_in(git_dir, |git, url| {
            git.args(["fetch", "--progress", "--no-tags", "--no-write-fetch-head", "--no-auto-gc"])
                .args(["--no-recurse-submodules", "--", url])
                .args(refspecs)
                .timeout(FETCH_TIMEOUT)
                .stall_timeout(stall_timeout)
        });
        let finished = fetch.await.inspect_err(|error| {
            if matches!(error, GitError::Stalled { .. }) {
                let mut stall_timeouts = self.fetches.stall_timeouts.lock();
                stall_timeouts.insert(first_refspec.to_owned(), stall_timeout.saturating_mul(2));
            }
        })?;
        let is_found = finished.code == Some(0);
        if !is_found && !NOT_FOUND_MESSAGES.iter().any(|text| finished.stderr.contains(text)) {
            return Err(finished.into_error());
        }
        download.mark_complete();
        Ok(is_found)
    }
}
