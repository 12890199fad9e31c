//! The store's rows, as the engine sees them.

use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ScopeId {
    pub pipeline: Arc<str>,
    pub scope: Arc<str>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// Unique in the store, and growing within a partition.
    pub offset: i64,
    /// The topic's stored name.
    pub topic: Arc<str>,
    pub partition: Arc<str>,
    pub id: Option<String>,
    /// Protobuf JSON.
    pub payload: String,
    /// A JSON object, if there is any.
    pub metadata: Option<String>,
    /// A dead letter's failure record, as JSON.
    pub failure: Option<String>,
    pub published_at_ms: i64,
}

impl Message {
    /// The stage or the bridge that made it a dead letter.
    pub fn failed_in(&self) -> Option<String> {
        let record: serde_json::Value = self.failure.as_ref()?.parse().ok()?;
        Some(record["stage"].as_str()?.to_owned())
    }

    /// The bytes of the parts that can be large.
    pub fn size(&self) -> usize {
        self.payload.len()
            + self.metadata.iter().chain(&self.failure).map(String::len).sum::<usize>()
    }
}

/// What makes two messages of a scope duplicates. The order is that of the index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MessageId {
    pub topic: String,
    pub partition: String,
    pub id: String,
}

/// One stage's view of a partition. The order is that of the index.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PartitionId {
    pub stage: String,
    pub topic: String,
    pub partition: String,
}

/// A message that a stage has yet to settle.
#[derive(Clone, Debug, PartialEq)]
pub struct Delivery {
    pub stage: Arc<str>,
    pub message: Arc<Message>,
    pub wait: Wait,
    /// The inserted stages that have passed it on, with spaces between.
    pub cleared_by: String,
}

/// Why a delivery is not due: a hold if nothing has failed, and otherwise a retry.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wait {
    pub failures: u32,
    pub due_at_ms: i64,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct InboxEntry {
    pub message: Message,
    /// 0 unless the message was delayed.
    pub due_at_ms: i64,
}

/// An empty scope or partition means all of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pause {
    pub pipeline: String,
    pub stage: String,
    pub scope: String,
    pub partition: String,
    pub reason: String,
    pub paused_at_ms: i64,
}

impl Pause {
    pub fn covers(&self, pipeline: &str, stage: &str, scope: &str, partition: &str) -> bool {
        let matches = |paused: &str, value: &str| paused.is_empty() || paused == value;
        self.stage == stage
            && self.pipeline == pipeline
            && matches(&self.scope, scope)
            && matches(&self.partition, partition)
    }

    /// Whether the two cover the same messages.
    pub fn is_in_place_of(&self, other: &Self) -> bool {
        (&self.pipeline, &self.stage, &self.scope, &self.partition)
            == (&other.pipeline, &other.stage, &other.scope, &other.partition)
    }
}

/// A delivery with all that it read, for replay.
#[derive(Clone, Debug, PartialEq)]
pub struct Recorded {
    pub stage: Arc<str>,
    /// If so, the offset is the dead letter's.
    pub is_dead_letter: bool,
    pub offset: i64,
    pub json: String,
}

/// One entry in a stage's history.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Deploy {
    pub pipeline: String,
    pub stage: String,
    pub number: i64,
    pub action: String,
    pub digest: String,
    pub version: String,
    pub actor: String,
    pub at_ms: i64,
    pub reason: String,
}
