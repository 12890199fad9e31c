//! The directories that commands run in. A workspace is used again and again, so that a checkout only has
//! to write what changed, and paths stay the same for the caches that depend on them.
//!
//! Its [`provenance`] says who has written to those caches. When a run may not read them, they go back to a
//! [`snapshot`].

mod layout;
mod pool;
mod provenance;
mod snapshot;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use tokio_util::sync::CancellationToken;

pub(super) use self::layout::Layout;
use self::pool::Lease;
pub(super) use self::pool::WorkspacePool;
pub use self::pool::find_retired_workspaces;
use self::provenance::Provenance;
pub(super) use self::provenance::{ChangeSet, ChangeStates};
use super::files::{FileError, recreate_directory, remove_path};

/// After a snapshot, the next waits this many times as long as it took. So they cost at most 5 % of the time.
const SNAPSHOT_INTERVAL_FACTOR: u32 = 20;

pub(super) struct Workspace {
    lease: Arc<Lease>,
    states: ChangeStates,
    /// Whether the caches hold an earlier run's work, and not just a snapshot.
    is_reused: bool,
}

impl Workspace {
    pub fn acquire(pool: &Arc<WorkspacePool>, group: &str, states: ChangeStates) -> Self {
        let lease = pool.acquire_lease(group, &states);
        let is_reused = lease.with_slot(|slot| slot.provenance.is_reusable(&states));
        Self { lease: Arc::new(lease), states, is_reused }
    }

    pub fn layout(&self) -> &Layout {
        &self.lease.layout
    }

    /// If not, call [`Self::reset_caches`] before anything runs here.
    pub fn is_reused(&self) -> bool {
        self.is_reused
    }

    /// Runs `operation` on a blocking thread. If the future is dropped, the token is cancelled, and the
    /// workspace stays leased until `operation` returns.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&Layout, &CancellationToken) -> Result<T, FileError> + Send + 'static,
    ) -> Result<T, FileError> {
        let lease = self.lease.clone();
        let cancellation = CancellationToken::new();
        let _cancel_on_drop = cancellation.clone().drop_guard();
        let task = tokio::task::spawn_blocking(move || operation(&lease.layout, &cancellation));
        task.await.map_err(|error| FileError::at(&self.layout().root)(error.into()))?
    }

    /// Leaves nothing of any earlier run, not even a snapshot.
    pub async fn remove_all_files(&self) -> Result<(), FileError> {
        self.run_blocking(|layout, _| recreate_directory(&layout.root)).await?;
        let provenance = Provenance { changes: Some(ChangeSet::new()), ..Provenance::default() };
        self.lease.with_slot(|slot| slot.provenance = provenance);
        Ok(())
    }

    /// Removes all that earlier runs wrote, and restores the latest snapshot that this run may read.
    /// `tracked_paths` are the files in the workspace's index.
    pub async fn reset_caches(&self, tracked_paths: Vec<PathBuf>) -> Result<(), FileError> {
        let previous = self.lease.with_slot(|slot| slot.provenance.clone());
        let snapshot = previous.select_snapshot(&self.states).cloned();
        self.update_provenance(|provenance| provenance.changes = None).await?;
        let reset = move |layout: &Layout, cancellation: &CancellationToken| {
            // A surviving process has rights to the old directories, and not to new ones at the same paths.
            if previous.may_have_processes {
                layout.empty_checkout()?;
            }
            snapshot::remove_command_output(layout, &tracked_paths)?;
            recreate_directory(&layout.cache())?;
            let Some(snapshot) = snapshot else { return Ok(ChangeSet::new()) };
            if let Err(error) =
                snapshot::restore_snapshot(layout, &snapshot.directory_name, cancellation)
            {
                tracing::warn!(workspace = %layout.root.display(), %error, "cannot restore the caches");
                layout.empty_checkout()?;
                recreate_directory(&layout.cache())?;
            }
            Ok(snapshot.changes)
        };
        let changes = self.run_blocking(reset).await?;
        self.lease.with_slot(|slot| {
            slot.provenance.changes = Some(changes);
            slot.provenance.may_have_processes = false;
        });
        Ok(())
    }

    pub fn is_snapshot_due(&self) -> bool {
        self.is_reused
            && self.lease.with_slot(|slot| {
                slot.provenance.accepts_snapshot()
                    && slot.next_snapshot_time.is_none_or(|time| time <= Instant::now())
            })
    }

    /// A failure only makes a later build slower, so it is logged. `kept_paths` are relative to the checkout.
    pub async fn take_snapshot(&self, kept_paths: Vec<PathBuf>) {
        let started = Instant::now();
        let created = self.run_blocking(move |layout, cancellation| {
            snapshot::create_snapshot(layout, &kept_paths, cancellation)
                .map_err(FileError::at(&layout.snapshots()))
        });
        match created.await {
            Ok(name) => self.lease.with_slot(|slot| slot.provenance.add_snapshot(name)),
            Err(error) => tracing::warn!(%error, "cannot take a snapshot of the caches"),
        }
        let next_time = Instant::now() + started.elapsed() * SNAPSHOT_INTERVAL_FACTOR;
        self.lease.with_slot(|slot| slot.next_snapshot_time = Some(next_time));
    }

    /// Records, durably, that the run's changes are about to write here.
    pub async fn record_start(&self, can_outlive_daemon: bool) -> Result<(), FileError> {
        self.update_provenance(|provenance| {
            if let Some(changes) = &mut provenance.changes {
                changes.extend(self.states.included.iter().cloned());
            }
            provenance.may_have_processes = can_outlive_daemon;
        })
        .await
    }

    /// Also deletes the run's temporary files. If either fails, the next run finds out.
    pub async fn record_end(&self, has_surviving_processes: bool) {
        if self.lease.with_slot(|slot| slot.provenance.may_have_processes)
            != has_surviving_processes
        {
            let update = |provenance: &mut Provenance| {
                provenance.may_have_processes = has_surviving_processes
            };
            self.update_provenance(update).await.ok();
        }
        self.run_blocking(|layout, _| remove_path(&layout.temporary())).await.ok();
    }

    /// Returns where the workspace's files now are.
    pub async fn retire(self) -> PathBuf {
        let root = self.layout().root.clone();
        tokio::task::spawn_blocking(move || self.lease.retire_workspace()).await.unwrap_or(root)
    }

    async fn update_provenance(
        &self,
        update: impl FnOnce(&mut Provenance),
    ) -> Result<(), FileError> {
        let provenance = self.lease.with_slot(|slot| {
            update(&mut slot.provenance);
            slot.provenance.clone()
        });
        self.run_blocking(move |layout, _| layout.save_provenance(&provenance)).await
    }
}
