//! Keeps a mirror small: expires refs, packs objects, and removes what interrupted commands left.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::SystemTime;

use parking_lot::Mutex;
use walkdir::{DirEntry, WalkDir};

use super::fetching::FETCH_TIMEOUT;
use super::memory::Memory;
use super::refs::EXPIRING_REFS;
use super::{Git, Mirror, Result};

/// After this many new refs, git is asked whether there are enough loose objects or packs to repack.
const REF_WRITES_PER_AUTO_GC: usize = 2000;

#[derive(Default)]
pub(super) struct Upkeep {
    has_expired_refs: AtomicBool,
    ref_write_count: AtomicUsize,
    pub gc_lock: tokio::sync::Mutex<()>,
    object_writers: Mutex<ObjectWriters>,
}

#[derive(Default)]
struct ObjectWriters {
    active_count: usize,
    has_temporary_files: bool,
}

/// A fetch or a repack. If it is dropped before it is complete, its temporary files are removed as
/// soon as no other is active, since git's names do not show whose they are.
pub(super) struct ObjectWrite<'a> {
    mirror: &'a Mirror,
    is_complete: bool,
}

impl ObjectWrite<'_> {
    pub fn mark_complete(&mut self) {
        self.is_complete = true;
    }
}

impl Drop for ObjectWrite<'_> {
    fn drop(&mut self) {
        let mut writers = self.mirror.upkeep.object_writers.lock();
        writers.active_count -= 1;
        writers.has_temporary_files |= !self.is_complete;
        if writers.active_count == 0 && std::mem::take(&mut writers.has_temporary_files) {
            remove_temporary_objects(&self.mirror.path);
        }
    }
}

impl Git {
    /// Deletes the refs that were last used before `cutoff`, and the objects that nothing reaches.
    pub async fn tidy(&self, cutoff: SystemTime) {
        let unnamed: Vec<_> = self.unnamed.lock().await.values().cloned().collect();
        for mirror in self.mirrors.values().map(|mirror| &**mirror).chain(&unnamed) {
            // Objects go one round after their refs, which preserves one that was used at the last moment.
            mirror.collect_garbage(mirror.upkeep.has_expired_refs.swap(false, Relaxed)).await;
            mirror.expire_refs(cutoff).await;
        }
    }
}

impl Mirror {
    pub(super) fn begin_object_write(&self) -> ObjectWrite<'_> {
        self.upkeep.object_writers.lock().active_count += 1;
        ObjectWrite { mirror: self, is_complete: false }
    }

    pub(super) fn count_ref_write(&self) {
        let count = self.upkeep.ref_write_count.fetch_add(1, Relaxed) + 1;
        if count.is_multiple_of(REF_WRITES_PER_AUTO_GC) {
            let mirror = self.clone();
            tokio::spawn(async move { mirror.collect_garbage(false).await });
        }
    }

    async fn collect_garbage(&self, is_forced: bool) {
        let _collecting = self.upkeep.gc_lock.lock().await;
        if let Err(error) = self.run_monitored(self.run_gc(is_forced)).await {
            tracing::warn!(mirror = %self.path.display(), %error, "git gc failed");
        }
    }

    async fn run_gc(&self, is_forced: bool) -> Result<()> {
        let mut repack = self.begin_object_write();
        let mode = if is_forced { "--no-auto" } else { "--auto" };
        let git = self.git(["-c", "gc.packRefs=false", "-c", "gc.autoDetach=false"]);
        // The day preserves objects that are being written, and those of running builds.
        let gc = git.args(["gc", "--quiet", mode, "--prune=1.day.ago"]).timeout(FETCH_TIMEOUT);
        let result = gc.output().await;
        *self.memory.lock() = Memory::default();
        result?;
        repack.mark_complete();
        Ok(())
    }

    async fn expire_refs(&self, cutoff: SystemTime) {
        let root = self.path.join(EXPIRING_REFS);
        let is_expired = move |file: &DirEntry| {
            let last_use = file.metadata().ok().and_then(|metadata| metadata.modified().ok());
            last_use.is_some_and(|last_use| last_use < cutoff)
        };
        let expire = move || remove_files(WalkDir::new(root).into_iter().flatten(), is_expired);
        if tokio::task::spawn_blocking(expire).await.is_ok_and(|removed_count| removed_count > 0) {
            self.upkeep.has_expired_refs.store(true, Relaxed);
        }
    }

    /// Removes lock files, which would fail every later write, and temporary files, which can fill the disk.
    pub(super) async fn remove_stale_files(&self) {
        let mirror = self.clone();
        let remove = move || {
            std::fs::remove_dir_all(mirror.discarded_dir()).ok();
            for entry in mirror.tmp_dir().read_dir().into_iter().flatten().flatten() {
                let path = entry.path();
                std::fs::remove_file(&path).or_else(|_| std::fs::remove_dir_all(&path)).ok();
            }
            remove_temporary_objects(&mirror.path);
            let pack_dir = mirror.path.join("objects/pack");
            // Git leaves a `.keep` file beside a pack until the fetch has ended.
            let is_lock = |file: &DirEntry| {
                let extension = file.path().extension().unwrap_or_default();
                extension == "lock" || (extension == "keep" && file.path().starts_with(&pack_dir))
            };
            remove_files(WalkDir::new(&mirror.path).into_iter().flatten(), is_lock);
        };
        tokio::task::spawn_blocking(remove).await.ok();
    }
}

fn remove_temporary_objects(mirror_path: &Path) {
    let is_temporary = |file: &DirEntry| {
        let name = file.file_name().as_encoded_bytes();
        name.starts_with(b"tmp_") || name.starts_with(b".tmp-")
    };
    remove_files(WalkDir::new(mirror_path.join("objects")).into_iter().flatten(), is_temporary);
}

/// Returns how many files it removed.
fn remove_files(
    entries: impl Iterator<Item = DirEntry>,
    is_selected: impl Fn(&DirEntry) -> bool,
) -> usize {
    let files = entries.filter(|entry| entry.file_type().is_file() && is_selected(entry));
    files.filter(|file| std::fs::remove_file(file.path()).is_ok()).count()
}
