//! Which changes' code has written to a workspace's caches, and which builds may therefore read them.
//!
//! A build may read what was written by changes that have landed or are in its own candidate. Changes are
//! named by the stage, and a name stays the same however often its change is rebased.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

pub(in crate::commands) type ChangeSet = BTreeSet<String>;

/// What a stage says about the changes of one run, and about those that ran before it.
#[derive(Default)]
pub(in crate::commands) struct ChangeStates {
    /// In the checkout, and not on the branch.
    pub included: ChangeSet,
    pub landed: ChangeSet,
    /// They ended without landing.
    pub abandoned: ChangeSet,
}

/// It is stored in the workspace. The default, which also stands for a missing file, trusts nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Provenance {
    /// The changes that have run here and are not known to have landed. `None` if anything may have.
    pub changes: Option<ChangeSet>,
    /// A copy of the caches that only landed code has written to.
    pub landed_snapshot: Option<Snapshot>,
    /// A later copy, which replaces that one when its changes land. A busy queue starts each build before
    /// the last has landed, so it would otherwise never take a snapshot.
    pub pending_snapshot: Option<Snapshot>,
    /// A process of an earlier run may still be able to write to the workspace's directories.
    pub may_have_processes: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Snapshot {
    pub directory_name: String,
    pub changes: ChangeSet,
}

impl Provenance {
    /// The changes whose state decides what can be reused.
    pub fn list_changes(&self) -> impl Iterator<Item = &String> {
        let in_snapshot = self.pending_snapshot.iter().map(|snapshot| &snapshot.changes);
        self.changes.iter().chain(in_snapshot).flatten()
    }

    pub fn apply_states(&mut self, states: &ChangeStates) {
        let in_snapshot = self.pending_snapshot.iter_mut().map(|snapshot| &mut snapshot.changes);
        for changes in self.changes.iter_mut().chain(in_snapshot) {
            changes.retain(|change| !states.landed.contains(change));
        }
        self.pending_snapshot.take_if(|snapshot| !snapshot.changes.is_disjoint(&states.abandoned));
        if let Some(snapshot) =
            self.pending_snapshot.take_if(|snapshot| snapshot.changes.is_empty())
        {
            self.landed_snapshot = Some(snapshot);
        }
    }

    pub fn is_reusable(&self, states: &ChangeStates) -> bool {
        !self.may_have_processes
            && self.changes.as_ref().is_some_and(|changes| changes.is_subset(&states.included))
    }

    /// Whether no later candidate can reuse the caches as they are.
    pub fn is_obsolete(&self, states: &ChangeStates) -> bool {
        self.changes.as_ref().is_none_or(|changes| !changes.is_disjoint(&states.abandoned))
    }

    /// The latest snapshot that the run may read.
    pub fn select_snapshot(&self, states: &ChangeStates) -> Option<&Snapshot> {
        let pending = self.pending_snapshot.as_ref();
        let pending = pending.filter(|snapshot| snapshot.changes.is_subset(&states.included));
        pending.or(self.landed_snapshot.as_ref())
    }

    /// A pending snapshot is not replaced by another, or none would last until its changes land.
    pub fn accepts_snapshot(&self) -> bool {
        (self.changes.as_ref())
            .is_some_and(|changes| changes.is_empty() || self.pending_snapshot.is_none())
    }

    /// Records a snapshot of the caches as they are now.
    pub fn add_snapshot(&mut self, directory_name: String) {
        let Some(changes) = self.changes.clone() else { return };
        if changes.is_empty() {
            self.landed_snapshot = Some(Snapshot { directory_name, changes });
            self.pending_snapshot = None;
        } else {
            self.pending_snapshot = Some(Snapshot { directory_name, changes });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_changes(names: &str) -> ChangeSet {
        names.chars().map(String::from).collect()
    }

    fn build_states(included: &str, landed: &str, abandoned: &str) -> ChangeStates {
        let [included, landed, abandoned] = [included, landed, abandoned].map(parse_changes);
        ChangeStates { included, landed, abandoned }
    }

    #[test]
    fn caches_are_reused_only_if_each_writer_has_landed_or_is_included() {
        for (included, landed, expected) in [
            ("abc", "", true),
            ("b", "a", true),
            ("", "ab", true),
            ("bc", "", false),
            ("", "a", false),
        ] {
            let mut provenance =
                Provenance { changes: Some(parse_changes("ab")), ..Default::default() };
            let states = build_states(included, landed, "");
            provenance.apply_states(&states);
            assert_eq!(provenance.is_reusable(&states), expected, "{included} {landed}");
        }
        assert!(!Provenance::default().is_reusable(&build_states("a", "", "")));
    }

    #[test]
    fn a_pending_snapshot_serves_others_only_after_its_changes_land() {
        let mut provenance = Provenance { changes: Some(ChangeSet::new()), ..Default::default() };
        provenance.add_snapshot("old".into());
        provenance.changes = Some(parse_changes("ab"));
        provenance.add_snapshot("new".into());
        assert!(!provenance.accepts_snapshot());
        for (included, landed, abandoned, expected) in [
            ("c", "", "", "old"),
            ("c", "a", "", "old"),
            ("c", "a", "b", "old"),
            ("bc", "a", "", "new"),
            ("c", "ab", "", "new"),
        ] {
            let mut provenance = provenance.clone();
            let states = build_states(included, landed, abandoned);
            provenance.apply_states(&states);
            assert_eq!(provenance.select_snapshot(&states).unwrap().directory_name, expected);
        }
    }
}
