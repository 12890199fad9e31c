//! Detects a corrupt mirror and replaces it. All that it holds can be fetched or composed again.
//!
//! An error's text proves nothing, since a remote or a commit can choose it. An error only prompts a
//! check, in which git reads the mirror.

use std::time::{Duration, Instant};

use super::fetching::FETCH_TIMEOUT;
use super::memory::Memory;
use super::{GitError, Mirror, Program, Result};

const MIN_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// An outage prompts check after check. The interval is this multiple of a check's duration.
const CHECK_INTERVAL_FACTOR: u32 = 20;

/// `git fsck` is not used, as it also fails on the malformed commits that old histories have.
const CHECKS: [&[&str]; 2] = [
    // Every object that a ref reaches exists, and has its hash.
    &["rev-list", "--all", "--objects", "--verify-objects", "--quiet"],
    // Every other object can be opened. Git would not write a damaged one again.
    &["cat-file", "--batch-all-objects", "--batch-check", "--unordered", "--buffer"],
];

#[derive(Default)]
pub(super) struct IntegrityChecks {
    /// The earliest time for the next scheduled check. It is locked during a check.
    next_at: tokio::sync::Mutex<Option<Instant>>,
}

impl Mirror {
    /// Runs `operation` on a mirror that exists, and schedules a check if it fails.
    pub(super) async fn run_monitored<T>(
        &self,
        operation: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let result = match self.create_if_missing().await {
            Ok(()) => operation.await,
            Err(error) => Err(error),
        };
        if result.as_ref().is_err_and(GitError::may_be_corruption) {
            self.schedule_integrity_check();
        }
        result
    }

    /// Checks the mirror in the background, unless a check is running or was recent.
    pub(super) fn schedule_integrity_check(&self) {
        let is_due = |next_at: &Option<Instant>| next_at.is_none_or(|at| at <= Instant::now());
        if self.integrity_checks.next_at.try_lock().is_ok_and(|next_at| is_due(&next_at)) {
            let mirror = self.clone();
            tokio::spawn(async move {
                if let Ok(mut next_at) = mirror.integrity_checks.next_at.try_lock() {
                    mirror.check_and_repair(&mut next_at).await;
                }
            });
        }
    }

    /// Checks the mirror now, and returns whether it was corrupt. If so, it is now empty.
    pub(crate) async fn repair_if_corrupt(&self) -> bool {
        let mut next_at = self.integrity_checks.next_at.lock().await;
        self.check_and_repair(&mut next_at).await
    }

    async fn check_and_repair(&self, next_at: &mut Option<Instant>) -> bool {
        let started_at = Instant::now();
        let corruption = self.find_corruption().await;
        let interval = (started_at.elapsed() * CHECK_INTERVAL_FACTOR).max(MIN_CHECK_INTERVAL);
        *next_at = Some(Instant::now() + interval);

        let path = self.path.display();
        match corruption {
            Ok(None) => false,
            Ok(Some(report)) => {
                tracing::warn!(mirror = %path, report, "a mirror is damaged, and is fetched again");
                if let Err(error) = self.recreate().await {
                    tracing::error!(mirror = %path, %error, "cannot replace a damaged mirror");
                }
                true
            }
            Err(error) => {
                tracing::warn!(mirror = %path, %error, "cannot check a mirror's integrity");
                false
            }
        }
    }

    /// Returns git's report if the mirror is corrupt.
    async fn find_corruption(&self) -> Result<Option<String>> {
        self.create_if_missing().await?;
        // Objects that are being repacked or pruned would look lost.
        let _no_gc = self.upkeep.gc_lock.lock().await;
        let transport_check = Program::isolated(&self.transport_dir()).args(["for-each-ref"]);
        let checks = CHECKS.map(|args| self.git(args.iter().copied()));
        for check in checks.into_iter().chain([transport_check]) {
            let finished = check.discard_stdout().timeout(FETCH_TIMEOUT).finish().await?;
            let has_error = finished.stderr.lines().any(|line| line.starts_with("error:"));
            match finished.code {
                Some(0) if !has_error => {}
                Some(_) => return Ok(Some(format!("{:.1000}", finished.stderr))),
                None => return Err(finished.into_error()),
            }
        }
        Ok(None)
    }

    async fn recreate(&self) -> Result<()> {
        let discarded = self.discarded_dir();
        {
            let _replacing = self.creation_lock.lock().await;
            tokio::fs::remove_dir_all(&discarded).await.ok();
            // A rename is atomic, so no command sees a mirror that is partly deleted.
            std::fs::rename(&self.path, &discarded).map_err(GitError::from_write(&self.path))?;
            *self.memory.lock() = Memory::default();
        }
        tokio::fs::remove_dir_all(&discarded).await.ok();
        self.create_if_missing().await
    }

    pub(super) fn discarded_dir(&self) -> std::path::PathBuf {
        self.path.with_added_extension("discarded")
    }
}
