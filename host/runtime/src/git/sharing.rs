//! Passes commits between hosts through the remote, since each has a mirror of its own.
//!
//! A kept commit is pushed to `refs/stagehost/<day>/<commit>`. The day in the name lets any host tell
//! which refs are old enough to delete.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{SystemTime, UNIX_EPOCH};

use super::names::checked_id;
use super::pushing::push;
use super::{GitError, Mirror, Result};

const REFS: &str = "refs/stagehost/";

/// Longer than any build. A candidate that is wanted after that is composed again.
const DAYS_KEPT: u64 = 3;

/// What fits a command line.
const DELETED_AT_ONCE: usize = 500;

impl Mirror {
    /// Makes sure that the mirror has a commit, if another host has shared it.
    pub async fn obtain(&self, commit: &str) -> Result<()> {
        self.create_if_missing().await?;
        if self.is_shared.load(Relaxed) { self.read(commit).await.map(drop) } else { Ok(()) }
    }

    /// Returns whether it got the commit.
    pub(super) async fn fetch_shared(&self, commit: &str) -> Result<bool> {
        if !self.is_shared.load(Relaxed) {
            return Ok(false);
        }
        self.fetch_commits(&[checked_id(commit)?]).await
    }

    pub(super) async fn share(&self, commit: &str) -> Result<()> {
        let today =
            SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() / 86_400;
        // An empty file for each commit that was pushed today.
        let notes = self.path.join("shared").join(today.to_string());
        if !self.is_shared.load(Relaxed) || notes.join(commit).exists() {
            return Ok(());
        }
        let refspec = format!("{commit}:{REFS}{today}/{commit}");
        let finished = self.run_transport(|git, url| push(git, url, "--force", &[&refspec])).await;
        finished
            .and_then(|finished| finished.into_stdout())
            .map_err(|error| GitError::Sharing { prefix: REFS, source: error.into() })?;
        if !notes.exists() {
            std::fs::remove_dir_all(self.path.join("shared")).ok();
            let mirror = self.clone();
            tokio::spawn(async move {
                if let Err(error) = mirror.delete_shared_before(today - DAYS_KEPT).await {
                    tracing::warn!(%error, "cannot delete old refs under {REFS}");
                }
            });
        }
        // Without the note it is only pushed again.
        std::fs::create_dir_all(&notes).and_then(|()| std::fs::write(notes.join(commit), "")).ok();
        Ok(())
    }

    async fn delete_shared_before(&self, day: u64) -> Result<()> {
        let is_old = |name: &&str| {
            let own = name.strip_prefix(REFS).and_then(|rest| rest.split_once('/'));
            own.is_some_and(|(own, commit)| {
                own.parse().is_ok_and(|own: u64| own < day) && checked_id(commit).is_ok()
            })
        };
        let refs = self.refs(&[REFS.to_owned()]).await?;
        let old: Vec<_> = refs.iter().map(|(name, _)| name.as_str()).filter(is_old).collect();
        for names in old.chunks(DELETED_AT_ONCE) {
            self.run_transport(|git, url| push(git, url, "--delete", names))
                .await?
                .into_stdout()?;
        }
        Ok(())
    }
}
