//! A request as its author sees it: a history, and the summary that follows from it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::records::is_default;
use crate::{Priority, Strategy, Unknown};

/// A status or an event. Both are open sets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    pub timestamp_ms: i64,
    pub r#type: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub status: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub event: String,
    #[serde(skip_serializing_if = "is_default")]
    pub request_version: i32,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub last_error: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub number: u64,
    pub uris: Vec<String>,
    /// For a request that ends before `start` has made its record.
    #[serde(default, skip_serializing_if = "is_default")]
    pub terms: Terms,
    pub received_at_ms: i64,
    /// The entry that says where the request is.
    pub current: Entry,
    /// The length of its history.
    pub entries: u32,
    /// Its history goes to the queue's code host.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_reviewed: bool,
    /// It is a hotfix from a caller without the role `operate`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub waits_for_freeze: bool,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// How its author asked for it to land.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub strategy: Strategy,
    pub priority: Priority,
    pub targets: Vec<String>,
}

pub fn is_terminal(status: &str) -> bool {
    matches!(status, "landed" | "error" | "cancelled")
}

impl Entry {
    /// Whether it records the request's ending.
    pub fn is_final(&self) -> bool {
        self.r#type == "status" && is_terminal(&self.status) && self.request_version > 0
    }

    /// Whether it takes over from `current`, having arrived later. Late and repeated entries never
    /// move a summary backwards.
    pub fn replaces(&self, current: &Self) -> bool {
        if self.r#type != "status" || (self.status == "accepted" && current.status != "accepted") {
            return false;
        }
        let rank =
            |entry: &Self| (entry.is_final().then_some(entry.request_version), entry.timestamp_ms);
        rank(self) >= rank(current)
    }
}
