//! The records that several of the forge's stages read.

use merge_queue_common::records::Record;
use merge_queue_common::repository::Repository;
use merge_queue_common::{Context, Payload};
use merge_queue_model::{Strategy, Unknown};
use serde::{Deserialize, Serialize};
use stagehost_sdk::{Result, state};

use crate::Forge;

/// Why a request is cancelled when its label goes.
pub const LABEL_REMOVED: &str = "its label was removed";

/// A request that has not ended.
#[derive(Default, Serialize, Deserialize)]
pub struct Tracked {
    pub id: String,
    pub queue: String,
    pub pins: Vec<Pin>,
    pub strategy: Strategy,
    /// Its key in its queue's line, once it has a place there.
    pub place: Option<String>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// A pull request, and the head that it was queued with.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Pin {
    pub number: u64,
    pub head: String,
    pub uri: String,
}

/// What a pull request's author is to be told.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    pub pin: Pin,
    /// The id of its latest request, or else the key of the command that was declined.
    pub cause: String,
    pub queue: String,
    pub strategy: Strategy,
    pub phase: Phase,
    /// From 1. It is 0 far back in the queue.
    pub position: usize,
    /// What it waits for, or why it left.
    pub note: String,
    pub build_url: String,
    /// The answer to a command that changed nothing.
    pub remark: String,
    /// The last commit that its request became.
    pub revision: String,
    pub keeps_label: bool,
    pub is_landing: bool,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    #[default]
    Waiting,
    Queued,
    Landed,
    Ejected,
    Cancelled,
    /// Its command made no request.
    Declined,
    /// The same, for someone without write access.
    Forbidden,
}

impl Record for Tracked {
    fn key(&self) -> String {
        format!("request/{}", self.id)
    }
}

impl Tracked {
    pub fn find(id: &str) -> Result<Option<Self>> {
        state::get(&format!("request/{id}"))
    }
}

impl Record for Standing {
    fn key(&self) -> String {
        format!("standing/{}", self.pin.number)
    }
}

impl Standing {
    pub fn find(number: u64) -> Result<Option<Self>> {
        state::get(&format!("standing/{number}"))
    }

    pub fn is_active(&self) -> bool {
        matches!(self.phase, Phase::Waiting | Phase::Queued)
    }

    pub fn announce(&self, cx: &mut Context) -> Result<()> {
        cx.publish(&self.pin.number.to_string(), Payload::ReportNudge);
        self.save()
    }
}

impl Forge {
    /// `None` unless all of them are pull requests of this repository.
    pub fn pins(&self, uris: &[String]) -> Result<Option<Vec<Pin>>> {
        let repository = Repository { name: self.repository.clone(), target: String::new() };
        let pin = |uri: &String| {
            let pinned = repository.pin(uri)?.ok();
            Ok(pinned.and_then(|own| {
                Some(Pin { number: own.pull()?, head: own.commit, uri: uri.clone() })
            }))
        };
        uris.iter().map(pin).collect()
    }
}

/// Holds the id of the request that waits for the checks on a commit.
pub fn head_key(commit: &str) -> String {
    format!("head/{commit:.64}")
}

/// Holds the id of the last build of a commit, and when that began.
pub fn built_key(commit: &str) -> String {
    format!("built/{commit:.64}")
}

/// Is there from when the queue removes a pull request's label, until the label's next change is read.
pub fn unlabelled_key(number: u64) -> String {
    format!("unlabelled/{number}")
}

/// Holds the time of the scope's first sweep.
pub const SINCE_KEY: &str = "since";
