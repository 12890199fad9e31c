//! The mirror's own refs. Each is one file, never packed, whose modification time is its last use.

use std::fs::File;
use std::time::SystemTime;

use futures::future::try_join_all;
use sha2::{Digest, Sha256};

use super::mirror::TRANSPORT_REFS;
use super::names::{checked_id, checked_ref};
use super::writing::loose_object_path;
use super::{GitError, Mirror, Result};

/// Refs under this prefix expire when they have not been used for `retention.refs`.
pub(super) const EXPIRING_REFS: &str = "refs/stagehost";

impl Mirror {
    pub async fn keep(&self, name: &str, commit: &Option<String>) -> Result<()> {
        let name = format!("{EXPIRING_REFS}/{name}");
        let path = self.path.join(checked_ref(&name)?);
        let Some(commit) = commit else {
            return match tokio::fs::remove_file(&path).await {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
                removed => removed.map_err(GitError::from_write(&path)),
            };
        };
        if !self.touch_ref(&name, checked_id(commit)?) {
            // A ref to a missing object would fail `git gc`, and the cache lags while that prunes.
            let is_known = self.path.join(loose_object_path(commit)).exists()
                && self.memory.lock().commit(commit).is_some();
            if !is_known {
                self.git(["cat-file", "-e", &format!("{commit}^{{commit}}")]).output().await?;
            }
            self.write_ref(&name, commit).await?;
        }
        self.memory.lock().kept.insert(commit.clone(), name);
        self.share(commit).await
    }

    /// Whether the mirror has all objects of `commit`, whose id has been checked. An interrupted fetch
    /// can leave a commit without its tree, so only a ref, which is written afterwards, shows that.
    pub(super) fn is_fetched(&self, commit: &str) -> bool {
        let kept_name = self.memory.lock().kept.get(commit).cloned();
        self.touch_ref(&fetched_ref(commit), commit)
            || kept_name.is_some_and(|name| self.touch_ref(&name, commit))
    }

    pub(super) async fn mark_fetched(&self, commits: &[&str]) -> Result<()> {
        let mut refs: Vec<_> = commits.iter().map(|&id| (fetched_ref(id), id)).collect();
        // An id's first digit selects one of 16 transport refs to replace.
        refs.extend(commits.last().map(|&id| (format!("{TRANSPORT_REFS}/fetched/{id:.1}"), id)));
        try_join_all(refs.iter().map(|(name, id)| self.write_ref(name, id))).await?;
        Ok(())
    }

    /// Keeps a transport ref for each target branch, so that no fetch repeats its history.
    pub(super) async fn mark_pushed(&self, branch: &str, commit: &str) {
        let name = format!("{TRANSPORT_REFS}/pushed/{}", hex::encode(&Sha256::digest(branch)[..8]));
        // The push has succeeded, and must be reported so.
        if let Err(error) = self.write_ref(&name, commit).await {
            tracing::warn!(%error, "cannot record a pushed commit in the mirror");
        }
    }

    pub(super) fn has_transport_refs(&self) -> bool {
        self.path.join(TRANSPORT_REFS).join("fetched").exists()
    }

    async fn write_ref(&self, name: &str, commit: &str) -> Result<()> {
        self.write_file(name, format!("{commit}\n").into()).await?;
        self.count_ref_write();
        Ok(())
    }

    /// Returns whether the ref `name` points to `commit`, and if so records a use of it.
    fn touch_ref(&self, name: &str, commit: &str) -> bool {
        let touch = || {
            let file = File::open(self.path.join(name))?;
            let is_match = std::io::read_to_string(&file)?.trim() == commit;
            if is_match {
                file.set_modified(SystemTime::now())?;
            }
            std::io::Result::Ok(is_match)
        };
        touch().unwrap_or(false)
    }
}

fn fetched_ref(commit: &str) -> String {
    format!("{EXPIRING_REFS}/fetched/{commit}")
}
