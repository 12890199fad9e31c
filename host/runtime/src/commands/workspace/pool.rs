//! Leases workspaces to runs. A *group* is the directory of the numbered workspaces of one command, for one
//! repository and scope.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::layout::Layout;
use super::provenance::{ChangeSet, ChangeStates, Provenance};
use crate::commands::files::remove_path;

/// The extension of a directory that was a workspace, and could not be deleted.
const RETIRED_EXTENSION: &str = "retired";

const MAX_IDLE_TIME: Duration = Duration::from_secs(30 * 86_400);

pub(in crate::commands) struct WorkspacePool {
    root: PathBuf,
    groups: Mutex<HashMap<String, Vec<Slot>>>,
}

#[derive(Default)]
pub(super) struct Slot {
    pub provenance: Provenance,
    /// No snapshot is taken before this.
    pub next_snapshot_time: Option<Instant>,
    is_leased: bool,
    is_retired: bool,
}

/// The sole use of one workspace, until it is dropped.
pub(in crate::commands) struct Lease {
    pub layout: Layout,
    pool: Arc<WorkspacePool>,
    group: String,
    index: usize,
}

impl WorkspacePool {
    pub fn new(root: PathBuf) -> Self {
        Self { root, groups: Mutex::default() }
    }

    /// The changes that have run in the group's workspaces, and are not known to have landed.
    pub fn list_changes(&self, group: &str) -> ChangeSet {
        self.with_slots(group, |slots| {
            slots.iter().flat_map(|slot| slot.provenance.list_changes()).cloned().collect()
        })
    }

    /// Prefers a workspace that the run can reuse, then one that nobody can, and then the lowest number.
    pub fn acquire_lease(self: &Arc<Self>, group: &str, states: &ChangeStates) -> Lease {
        let index = self.with_slots(group, |slots| {
            slots.iter_mut().for_each(|slot| slot.provenance.apply_states(states));
            let free =
                slots.iter().enumerate().filter(|(_, slot)| !slot.is_leased && !slot.is_retired);
            let best = free.min_by_key(|(_, Slot { provenance, .. })| {
                (!provenance.is_reusable(states), !provenance.is_obsolete(states))
            });
            let index = best.map_or(slots.len(), |(index, _)| index);
            if index == slots.len() {
                slots.push(Slot::default());
            }
            slots[index].is_leased = true;
            index
        });
        Lease {
            layout: self.get_layout(group, index),
            pool: self.clone(),
            group: group.to_owned(),
            index,
        }
    }

    /// Deletes the workspaces that no run has used for [`MAX_IDLE_TIME`]. It blocks.
    pub fn remove_idle_workspaces(self: &Arc<Self>) {
        let is_idle = |layout: &Layout| {
            let modified = layout.root.metadata().and_then(|metadata| metadata.modified());
            layout.checkout().is_dir()
                && modified.is_ok_and(|time| time.elapsed().is_ok_and(|idle| idle > MAX_IDLE_TIME))
        };
        for entry in self.root.read_dir().into_iter().flatten().flatten() {
            let Ok(group) = entry.file_name().into_string() else { continue };
            for index in 0..self.with_slots(&group, |slots| slots.len()) {
                let layout = self.get_layout(&group, index);
                let acquire =
                    |slots: &mut Vec<Slot>| !std::mem::replace(&mut slots[index].is_leased, true);
                if is_idle(&layout) && self.with_slots(&group, acquire) {
                    let lease = Lease { layout, pool: self.clone(), group: group.clone(), index };
                    lease.with_slot(|slot| slot.provenance = Provenance::default());
                    remove_path(&lease.layout.root).ok();
                }
            }
        }
    }

    /// Deletes the workspaces of a group that no run is using. It blocks.
    pub fn remove_group(&self, group: &str) {
        self.with_slots(group, |slots| {
            slots.iter_mut().for_each(|slot| slot.provenance = Provenance::default())
        });
        remove_path(&self.root.join(group)).ok();
    }

    fn get_layout(&self, group: &str, index: usize) -> Layout {
        Layout { root: self.root.join(group).join((index + 1).to_string()) }
    }

    /// The first use of a group reads its workspaces' provenance from disk.
    fn with_slots<T>(&self, group: &str, operation: impl FnOnce(&mut Vec<Slot>) -> T) -> T {
        let load_slots = || {
            let layouts = (0..).map(|index| self.get_layout(group, index));
            let existing = layouts.take_while(|layout| layout.root.exists());
            existing
                .map(|layout| Slot { provenance: layout.load_provenance(), ..Slot::default() })
                .collect()
        };
        operation(self.groups.lock().entry(group.to_owned()).or_insert_with(load_slots))
    }
}

impl Lease {
    pub(super) fn with_slot<T>(&self, operation: impl FnOnce(&mut Slot) -> T) -> T {
        self.pool.with_slots(&self.group, |slots| operation(&mut slots[self.index]))
    }

    /// Takes a workspace that cannot be cleaned out of use, and returns where its files now are. It blocks.
    pub fn retire_workspace(&self) -> PathBuf {
        let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let retired = self.layout.root.with_extension(format!("{seconds}.{RETIRED_EXTENSION}"));
        let is_moved = fs::rename(&self.layout.root, &retired).is_ok();
        self.with_slot(|slot| {
            *slot = Slot { is_leased: true, is_retired: !is_moved, ..Slot::default() }
        });
        if !is_moved {
            return self.layout.root.clone();
        }
        // This frees all but the files that are the cause.
        remove_path(&retired).ok();
        retired
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.with_slot(|slot| slot.is_leased = false);
    }
}

/// Returns the directories under `work` that the daemon could not delete.
pub fn find_retired_workspaces(work: &Path) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(work).min_depth(2).max_depth(2).into_iter().flatten();
    let paths = entries.map(walkdir::DirEntry::into_path);
    paths.filter(|path| path.extension().is_some_and(|name| name == RETIRED_EXTENSION)).collect()
}
