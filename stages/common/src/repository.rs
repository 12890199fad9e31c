//! A queue's git repository, as both the change provider and the merger read it.

use merge_queue_model::Settings;
use merge_queue_model::uri::{ChangeUri, Location, Pinned};
use stagehost_sdk::git::{self, Commit, FileChange};
use stagehost_sdk::{Error, Result};

/// The outer error is a fault to retry. The inner one is a fault of the change, in words for its author.
pub type Judged<T> = Result<std::result::Result<T, String>>;

/// Returns a change's fault from a function that returns [`Judged`].
#[macro_export]
macro_rules! judged {
    ($judged:expr) => {
        match $judged? {
            Ok(value) => value,
            Err(reason) => return Ok(Err(reason)),
        }
    };
}

/// For a listing of refs that may rest on no earlier one.
pub const NOW: i64 = i64::MAX;

pub struct Repository {
    pub name: String,
    /// The full name of the queue's branch.
    pub target: String,
}

impl Repository {
    /// `None` for a fake queue.
    pub fn of(settings: &Settings) -> Option<Self> {
        Some(Self { name: settings.repository.clone()?, target: settings.target() })
    }

    /// The problem with the queue's `repository`, if there is one.
    pub fn check(settings: &Settings) -> Option<String> {
        git::location(settings.repository.as_ref()?).err()
    }

    /// Asks the remote where the branch is, and fetches that commit.
    pub fn tip(&self) -> Result<String> {
        self.tip_among(&git::refs(&self.name, std::slice::from_ref(&self.target))?)
    }

    pub fn tip_among(&self, refs: &[(String, String)]) -> Result<String> {
        let Self { name, target } = self;
        match refs.iter().find(|(found, _)| found == target) {
            Some((_, tip)) if git::fetch(name, tip, target)? => Ok(tip.clone()),
            Some(_) => Err(Error::retry(format!("{target} moved while it was being fetched"))),
            None => Err(Error::retry(format!(
                "repository `{name}` has no {target}; create it, or correct `branch`"
            ))),
        }
    }

    /// Reads a URI, which has to name this repository.
    pub fn pin(&self, uri: &str) -> Judged<Pinned> {
        let own = Location::of_remote(&git::location(&self.name)?);
        Ok(ChangeUri::parse(uri).and_then(|parsed| match parsed {
            ChangeUri::Git(pinned) | ChangeUri::GitHub(pinned)
                if pinned.repository.is_same(&own) =>
            {
                Ok(pinned)
            }
            _ => Err(format!(
                "{uri:?} is not in this queue's repository, whose URIs start with {}",
                own.prefix()
            )),
        }))
    }

    pub fn fetch(&self, pinned: &Pinned) -> Judged<Commit> {
        let Pinned { commit, r#ref, .. } = pinned;
        let mut found = None;
        // Twice, as a damaged mirror may be emptied between the two calls.
        for _ in 0..2 {
            if found.is_some() || !git::fetch(&self.name, commit, r#ref)? {
                break;
            }
            found = git::read(&self.name, commit)?;
        }
        Ok(found.ok_or_else(|| {
            format!("the remote has no commit {commit} (from {ref}); push it, and queue it again")
        }))
    }
}

/// The paths that changes touch. Both sides of a rename count.
pub fn paths(changes: Vec<FileChange>) -> Vec<String> {
    changes
        .into_iter()
        .flat_map(|change| change.old_path.into_iter().chain([change.path]))
        .collect()
}
