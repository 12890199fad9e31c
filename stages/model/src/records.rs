//! The records that several stages share. `docs/merge-queue.md` lists their keys.

use serde::{Deserialize, Serialize};

use crate::{CandidateId, Footprint, Terms, Unknown};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Request {
    pub number: u64,
    pub uris: Vec<String>,
    pub strategy: Strategy,
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: Priority,
    /// The build targets that it affects, if its caller or the queue's command has reported them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub targets: Vec<String>,
    pub state: RequestState,
    /// From 1, and one more with each change of state.
    pub version: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cancel_reason: Option<String>,
    /// It has code from someone who cannot push to the repository.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_foreign: bool,
    /// What Runway applies, where `uris` name no commits.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub staged_uris: Vec<String>,
    /// One for each URI, once a code host has admitted it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub details: Vec<Detail>,
    /// Set if `validate` must check the request again before each landing. The value is the id of the
    /// last recheck that passed, and is empty before the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recheck_id: Option<String>,
    /// The `traceparent` of its trace, if the daemon sends traces.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub trace: String,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl Request {
    pub fn new(number: u64, uris: Vec<String>, terms: Terms) -> Self {
        let Terms { strategy, priority, targets } = terms;
        Self { number, uris, strategy, priority, targets, ..Self::default() }
    }

    /// What Runway applies.
    pub fn applied_uris(&self) -> &[String] {
        if self.staged_uris.is_empty() { &self.uris } else { &self.staged_uris }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Priority {
    #[default]
    Normal,
    /// Ahead of those that no build has yet.
    High,
    /// Ahead of those being built as well. See also [`Batch::passes_freeze`].
    Hotfix,
}

/// As `ChangeDetail` in the contract.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Detail {
    pub message: String,
    pub head_ref: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(extend("enum" = ["REBASE", "SQUASH_REBASE", "MERGE", "PROMOTE", "rebase", "squash_rebase", "squash", "merge", "promote"])))]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Strategy {
    #[default]
    #[serde(alias = "rebase")]
    Rebase,
    #[serde(alias = "squash_rebase", alias = "squash")]
    SquashRebase,
    #[serde(alias = "merge")]
    Merge,
    #[serde(alias = "promote")]
    Promote,
}

impl Strategy {
    /// As people type it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Rebase => "rebase",
            Self::SquashRebase => "squash",
            Self::Merge => "merge",
            Self::Promote => "promote",
        }
    }

    pub fn from_word(word: &str) -> Option<Self> {
        serde_json::from_value(word.into()).ok()
    }

    /// Whether a change's own commits stay off the branch.
    pub fn rewrites(self) -> bool {
        matches!(self, Self::Rebase | Self::SquashRebase)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RequestState {
    #[default]
    Started,
    Validated,
    Batched,
    Cancelling,
    Landed,
    Error,
    Cancelled,
}

impl RequestState {
    /// The status that a history shows for it.
    pub fn status(self) -> &'static str {
        match self {
            Self::Started => "started",
            Self::Validated => "validated",
            Self::Batched => "batched",
            Self::Cancelling => "cancelling",
            Self::Landed => "landed",
            Self::Error => "error",
            Self::Cancelled => "cancelled",
        }
    }

    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Landed | Self::Error | Self::Cancelled)
    }
}

/// What the change provider said of one URI.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Change {
    /// The last request that carried it.
    pub request: u64,
    pub author_name: String,
    pub author_email: String,
    /// Both sides of a rename. `None` if there are too many to keep.
    pub paths: Option<Vec<String>>,
    /// Added and deleted.
    pub lines: u64,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// A request's place in the queue. At the land verdict, batches join the last one's [`Landing`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    /// Gives the queue its order.
    pub number: u64,
    pub request: u64,
    pub state: BatchState,
    #[serde(default, skip_serializing_if = "is_default")]
    pub lanes: Footprint,
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: Priority,
    /// It is a hotfix from a caller without the role `operate`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub waits_for_freeze: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub queued_at_ms: i64,
    /// How long the build took that decided it, if that was of it alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub build_ms: Option<i64>,
    /// What a scorer goes by.
    pub lines: Option<u64>,
    pub strategy: Strategy,
    /// How often it was proposed for landing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempts: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub landing: Option<Landing>,
    /// It was cancelled while landing, which takes effect if the landing does not.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cancel_waits: bool,
    /// What the remote said if it refused the last landing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
    /// It was in a landing of several that failed, and Runway did not say whose fault that was.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failed_in_group: bool,
    /// No landing is tried before this time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_before_ms: i64,
    /// The commits that it became on the branch, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub revisions: Vec<String>,
    /// The `traceparent` of its request's trace, if the daemon sends traces.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub trace: String,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl Batch {
    /// Whether it may land during a freeze.
    pub fn passes_freeze(&self) -> bool {
        self.priority == Priority::Hotfix && !self.waits_for_freeze
    }

    pub(crate) fn lands_alone(&self) -> bool {
        self.strategy == Strategy::Promote || self.failed_in_group
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BatchState {
    #[default]
    Creating,
    Queued,
    Landing,
    Cancelling,
    Succeeded,
    Failed,
    Cancelled,
}

impl BatchState {
    /// Whether it may yet land.
    pub fn is_in_queue(self) -> bool {
        matches!(self, Self::Queued | Self::Landing)
    }
}

/// The batches that go to the branch in one push.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Landing {
    /// In order, ending with the batch that holds this record.
    pub members: Vec<u64>,
    pub candidate: CandidateId,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// One attempt at building one tree, for as long as it is under way.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Build {
    pub id: String,
    pub candidate: CandidateId,
    pub tree: String,
    /// Stands for the build settings that it ran with.
    pub settings: String,
    pub attempt: u32,
    pub status: BuildStatus,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BuildStatus {
    Accepted,
    Running,
    /// It could not run, and waits to be tried again.
    NotStarted,
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
