//! Runway's work: applying steps to a queue's branch. Its stages are thin shells around this.

mod cancellation;
mod compose;
mod fake;
mod git;
mod heads;
mod intent;
mod lanes;
mod merge;
mod request;
mod restored;
mod strategies;

pub use cancellation::record_cancel;
pub use compose::{check, compose};
pub use merge::{merge, reconcile_merge};
use merge_queue_common::repository::{Judged, NOW, Repository};
use merge_queue_common::runway::ChangeDetail;
use merge_queue_common::{Context, settings};
use merge_queue_model::{Settings, Strategy};
pub use request::reconcile_check;
use serde::{Deserialize, Serialize};
use stagehost_sdk::Result;
use stagehost_sdk::git::Pushed;

/// A branch and the means to change it.
trait Merger {
    /// Where the branch is now.
    fn tip(&self) -> Result<String>;

    /// The same as of some time after `since_ms`, and the first step that is invalid or has gone stale.
    fn survey(&self, steps: &[Step], since_ms: i64) -> Result<(String, Option<Refusal>)>;

    /// Gives the same commit every time, so that a candidate builds on its parent's.
    fn apply(&self, onto: &str, step: &Step) -> Judged<Applied>;

    fn has(&self, commit: &str) -> Result<bool>;

    fn contains(&self, tip: &str, commit: &str) -> Result<bool>;

    /// `None` if there are too many to list.
    fn paths_between(&self, old: &str, new: &str) -> Result<Option<Vec<String>>>;

    fn push(&self, from: &str, to: &str) -> Result<Pushed>;

    /// The revisions to report for a step that has landed.
    fn outputs(&self, applied: Applied) -> Result<Vec<String>> {
        Ok(applied.outputs)
    }
}

struct Step {
    id: String,
    uris: Vec<String>,
    strategy: Strategy,
    /// Empty, or one for each URI.
    details: Vec<ChangeDetail>,
    targets: Vec<String>,
}

impl Step {
    fn message(&self, place: usize) -> Option<&str> {
        self.details.get(place).map(|detail| &*detail.message).filter(|message| !message.is_empty())
    }
}

/// A step, applied.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Applied {
    commit: String,
    tree: String,
    /// The new commits, oldest first.
    outputs: Vec<String>,
    /// Each pinned commit that was rewritten, with the last commit that it became.
    rewritten: Vec<(String, String)>,
}

/// A fault of the request itself.
struct Refusal {
    /// Empty if no one step is at fault.
    step: String,
    reason: String,
}

struct Runway {
    settings: Settings,
    merger: Box<dyn Merger>,
}

impl Runway {
    fn of(cx: &Context) -> Result<Self> {
        let settings = settings(cx)?;
        let merger: Box<dyn Merger> = match Repository::of(&settings) {
            Some(repository) => Box::new(git::Git { repository, settings: settings.clone() }),
            None => Box::new(fake::Fake),
        };
        Ok(Self { settings, merger })
    }

    /// Applies steps in order until one does not apply.
    fn apply(&self, tip: &str, steps: &[Step]) -> Result<(Vec<Applied>, Option<Refusal>)> {
        let mut applied: Vec<Applied> = Vec::new();
        for step in steps {
            match self.merger.apply(applied.last().map_or(tip, |below| &below.commit), step)? {
                Ok(next) => applied.push(next),
                Err(reason) => {
                    return Ok((applied, Some(Refusal { step: step.id.clone(), reason })));
                }
            }
        }
        Ok((applied, None))
    }
}

/// The problems in a queue's settings that Runway can see.
pub fn check_settings(json: &str) -> Vec<String> {
    merge_queue_common::check_settings(json, |settings| {
        settings.problems().into_iter().chain(Repository::check(&settings)).collect()
    })
}
