//! Paths, which the scheduler writes, and the candidates made from them, which it cannot.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::records::is_default;
use crate::{Unknown, ids};

/// What the scheduler has funded with one batch as the head.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PathSet {
    pub head: u64,
    pub paths: Vec<Path>,
    /// The paths whose results the scheduler has learned from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub seen: Vec<u64>,
    /// The paths that are built only for what they will show, each with the landings that it lacks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outdated: Vec<(u64, u32)>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// A guess at which batches will land before its head, made when the branch was at `tip`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Path {
    /// Counts up within the queue.
    pub number: u64,
    pub tip: String,
    /// The batches assumed to land, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub base: Vec<u64>,
    /// The batches ahead of the head that it leaves out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub without: Vec<u64>,
    /// How many of its batches were not yet on their way to the branch, for learning build times.
    #[serde(default)]
    pub size: usize,
    /// It builds the tip alone, to show whether the head's failure is the branch's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_control: bool,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// A path's base and head, applied to its tip, and what CI made of that.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Candidate {
    pub id: CandidateId,
    pub path: Path,
    pub state: CandidateState,
    /// The commit after each member. A conflict leaves it short.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub commits: Vec<String>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub tree: String,
    /// The latest build's id. It is chosen before the build is triggered.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub build: String,
    /// Where that passed, if on hosted CI.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub build_url: String,
    /// Stands for the build settings that its result is good for.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub settings: String,
    /// How many builds it has had.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempts: u32,
    /// How many of them timed out or were killed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unfinished: u32,
    /// When its latest build was scheduled, and when that ended. Zero if it had none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub started_at_ms: i64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ended_at_ms: i64,
    /// Why it failed.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub blame: Blame,
    /// It is kept only until its build has stopped.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_unwanted: bool,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// In the order of how much is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CandidateState {
    /// Runway found that it no longer stands on the branch.
    Stale,
    #[default]
    Composing,
    /// Its build is about to be triggered.
    Composed,
    Building,
    /// Its build failed, or it could not be composed.
    Failed,
    /// Its head adds nothing, so there is nothing to build.
    Empty,
    Passed,
}

/// How far a failure has come towards ending its request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Blame {
    #[default]
    Suspect,
    /// Runway was asked whether the tree without the head is still the branch.
    Asked,
    Confirmed,
}

impl CandidateState {
    /// Whether it takes a slot of the budget.
    pub fn is_unfinished(self) -> bool {
        matches!(self, Self::Composing | Self::Composed | Self::Building)
    }
}

impl Candidate {
    /// A tree whose builds time out or are killed this often has failed. Without a limit, a change that
    /// loops for ever would block its queue.
    pub const MOST_UNFINISHED: u32 = 3;

    /// The commit that CI tests, once every member has applied.
    pub fn commit(&self) -> Option<&str> {
        self.commits.get(self.path.base.len()).map(String::as_str)
    }

    /// Whether it failed because a member does not apply.
    pub fn has_conflict(&self) -> bool {
        self.state == CandidateState::Failed && self.commit().is_none()
    }

    /// Whether it has failed in a way that is no flake.
    pub fn has_failed_for_sure(&self) -> bool {
        self.has_conflict() || self.unfinished >= Self::MOST_UNFINISHED
    }

    /// How long its build took, if it had one that has ended.
    pub fn build_ms(&self) -> Option<i64> {
        (self.ended_at_ms > 0).then_some(self.ended_at_ms - self.started_at_ms)
    }

    /// The same, if the build was of its head alone.
    pub fn solo_build_ms(&self) -> Option<i64> {
        self.build_ms().filter(|_| self.path.size == 1)
    }

    /// The commit that the member at `index` was applied to.
    pub fn commit_below(&self, index: usize) -> Option<&str> {
        index
            .checked_sub(1)
            .map_or(Some(&self.path.tip), |below| self.commits.get(below))
            .map(String::as_str)
    }
}

/// The head's batch, and a number that the queue never uses again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct CandidateId {
    pub head: u64,
    pub serial: u64,
}

impl fmt::Display for CandidateId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.head, self.serial)
    }
}

impl FromStr for CandidateId {
    type Err = &'static str;

    fn from_str(id: &str) -> Result<Self, Self::Err> {
        let parts = id
            .split_once('/')
            .and_then(|(head, serial)| ids::number(head).zip(ids::number(serial)));
        parts.map(|(head, serial)| Self { head, serial }).ok_or("not a candidate id")
    }
}

impl From<CandidateId> for String {
    fn from(id: CandidateId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for CandidateId {
    type Error = &'static str;

    fn try_from(id: String) -> Result<Self, Self::Error> {
        id.parse()
    }
}
