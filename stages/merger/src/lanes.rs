//! Whether a result still holds for a branch that has moved since.

use merge_queue_common::runway::Tested;
use merge_queue_model::Lanes;
use serde::{Deserialize, Serialize};
use stagehost_sdk::{Result, state};

use crate::{Runway, Step};

/// A result from before this many pushes is taken to be outdated.
const MOST_PUSHES: usize = 2000;

/// Git knows the paths that a push changed, but not its targets.
#[derive(Serialize, Deserialize)]
struct Push {
    onto: String,
    /// Each step's id and targets.
    steps: Vec<(String, Vec<String>)>,
}

impl Runway {
    /// Whether the branch has come to `tip` outside the lanes of these steps. `changes` are the commits
    /// before and after them, wherever they were applied.
    pub(crate) fn moved_elsewhere(
        &self,
        tested: &Tested,
        tip: &str,
        steps: &[Step],
        changes: &[(&str, &str)],
    ) -> Result<bool> {
        let lanes = &self.settings.lanes;
        if *lanes == Lanes::All {
            return Ok(false);
        }
        let mut paths = Some(Vec::new());
        for (before, after) in changes {
            if !self.merger.has(before)? || !self.merger.has(after)? {
                return Ok(false);
            }
            paths = paths
                .zip(self.merger.paths_between(before, after)?)
                .map(|(own, more)| [own, more].concat());
        }
        let moved = self.merger.paths_between(&tested.tip, tip)?;
        if *lanes != Lanes::Targets {
            return Ok(!lanes
                .footprint(paths.as_deref(), &[])
                .overlaps(&lanes.footprint(moved.as_deref(), &[])));
        }
        let own: Vec<_> =
            steps.iter().map(|step| lanes.footprint(paths.as_deref(), &step.targets)).collect();
        let is_apart = |targets: &Vec<String>| {
            own.iter().all(|own| !own.overlaps(&lanes.footprint(Some(&[]), targets)))
        };
        let files = [paths, moved].map(|paths| Lanes::File.footprint(paths.as_deref(), &[]));
        Ok(!files[0].overlaps(&files[1])
            && targets_since(tested, tip)?.is_some_and(|since| since.iter().all(is_apart)))
    }

    pub(crate) fn note_push(&self, onto: &str, commit: &str, steps: &[Step]) -> Result<()> {
        if self.settings.lanes != Lanes::Targets {
            return Ok(());
        }
        let steps = steps.iter().map(|step| (step.id.clone(), step.targets.clone())).collect();
        state::put(&key(commit), &Push { onto: onto.to_owned(), steps })
    }
}

/// The targets of each step that has landed and that the build lacked. `None` if someone else has pushed.
fn targets_since(tested: &Tested, tip: &str) -> Result<Option<Vec<Vec<String>>>> {
    let (mut commit, mut since) = (tip.to_owned(), Vec::new());
    for _ in 0..MOST_PUSHES {
        if commit == tested.made_on {
            return Ok(Some(since));
        }
        let Some(Push { onto, steps }) = state::get(&key(&commit))? else { break };
        since.extend(
            steps
                .into_iter()
                .filter(|(id, _)| !tested.landed_step_ids.contains(id))
                .map(|(_, targets)| targets),
        );
        commit = onto;
    }
    Ok(None)
}

fn key(commit: &str) -> String {
    format!("landed/{commit}")
}
