//! What a message may hold, and the JSON forms of its metadata and its failure record.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use prost_reflect::DynamicMessage;
use serde::{Deserialize, Serialize};
use stagehost_brokers::label::TRACE;
use stagehost_contract::{Registry, TopicId, json};
use stagehost_runtime::{Failure, Outgoing, Rejection, Subject};
use stagehost_store::Message;

const LONGEST_KEY: usize = 255;
const LARGEST_PAYLOAD: usize = 4 << 20;
const LARGEST_METADATA: usize = 64 << 10;
const LONGEST_REASON: usize = 4 << 10;
const MOST_SUBJECTS: usize = 1000;

/// A publish that has passed every check, so that applying it cannot fail.
pub(crate) struct Publish {
    pub topic: TopicId,
    /// `None` is the publisher's own.
    pub scope: Option<String>,
    pub delay: Duration,
    pub payload: Arc<DynamicMessage>,
    /// It gets its offset where it joins a partition or an inbox.
    pub message: Message,
}

impl Publish {
    pub fn new(registry: &Registry, outgoing: Outgoing, now_ms: i64) -> Result<Self, String> {
        let Outgoing { topic, payload, envelope } = outgoing;
        let check = || {
            check_key("the partition", &envelope.partition)?;
            envelope.scope.iter().try_for_each(|scope| check_key("the scope", scope))?;
            envelope.id.iter().try_for_each(|id| check_key("the id", id))?;
            let text = json::encode_payload(&payload).map_err(|error| error.to_string())?;
            let pairs: BTreeMap<_, _> = envelope.metadata.iter().map(|(k, v)| (k, v)).collect();
            let metadata = serde_json::to_string(&pairs).map_err(|error| error.to_string())?;
            check_size("the payload", &text, LARGEST_PAYLOAD)?;
            check_size("the metadata", &metadata, LARGEST_METADATA)?;
            Ok((text, (!pairs.is_empty()).then_some(metadata)))
        };
        let key = &registry.topic(topic).key;
        let (text, metadata) =
            check().map_err(|why: String| format!("cannot publish to `{key}`: {why}"))?;
        let message = Message {
            offset: 0,
            topic: registry.topic(topic).name.clone(),
            partition: envelope.partition.into(),
            id: envelope.id,
            payload: text,
            metadata,
            failure: None,
            published_at_ms: now_ms,
        };
        let delay = Duration::from_millis(envelope.delay_ms.into());
        Ok(Self { topic, scope: envelope.scope, delay, payload: Arc::new(payload), message })
    }

    /// Makes it the next step of a trace, unless its publisher has named another.
    pub fn join_trace(&mut self, traceparent: &str) {
        let mut pairs = BTreeMap::from_iter(metadata(&self.message));
        pairs.entry(TRACE.to_owned()).or_insert_with(|| traceparent.to_owned());
        self.message.metadata = Some(serde_json::json!(pairs).to_string());
    }
}

/// Whether it could be a scope, a partition or an id.
pub fn is_key(key: &str) -> bool {
    check_key("", key).is_ok()
}

/// Checks a scope, a partition or an id.
pub(crate) fn check_key(what: &str, key: &str) -> Result<(), String> {
    if key.is_empty() {
        Err(format!("{what} must not be empty"))
    } else if key.contains(char::is_control) {
        Err(format!("{what} must not hold control characters"))
    } else {
        check_size(what, key, LONGEST_KEY)
    }
}

pub(crate) fn check_size(what: &str, text: &str, limit: usize) -> Result<(), String> {
    match text.len() {
        size if size > limit => Err(format!("{what} has {size} bytes, and the limit is {limit}")),
        _ => Ok(()),
    }
}

pub(crate) fn metadata(message: &Message) -> Vec<(String, String)> {
    let pairs = message.metadata.as_deref().map(serde_json::from_str::<BTreeMap<String, String>>);
    pairs.into_iter().flatten().flatten().collect()
}

/// What a stage that gave no usable answer is taken to have said.
pub(crate) fn retry(reason: String) -> Rejection {
    Rejection { reason, retry: true, subjects: Vec::new(), detail: None }
}

/// Makes a stage's words fit to store.
pub(crate) fn clip(reason: &str) -> String {
    clip_to(LONGEST_REASON, reason)
}

pub(crate) fn clip_to(limit: usize, text: &str) -> String {
    text[..text.floor_char_boundary(limit)].replace('\0', "\u{fffd}")
}

#[derive(Serialize, Deserialize)]
pub(crate) struct FailureRecord {
    stage: String,
    topic: String,
    attempts: u32,
    failed_at_ms: i64,
    reason: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    subjects: Vec<SubjectRecord>,
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<serde_json::Value>,
}

#[derive(Serialize, Deserialize)]
struct SubjectRecord {
    r#type: String,
    id: String,
}

impl FailureRecord {
    pub fn write(
        stage: &str,
        topic: &str,
        attempts: u32,
        failed_at_ms: i64,
        why: Rejection,
    ) -> String {
        let subjects = why.subjects.iter().take(MOST_SUBJECTS);
        let detail = why.detail.filter(|detail| detail.len() <= LARGEST_METADATA);
        let record = Self {
            stage: stage.to_owned(),
            topic: topic.to_owned(),
            attempts,
            failed_at_ms,
            reason: clip(&why.reason),
            subjects: subjects
                .map(|s| SubjectRecord {
                    r#type: clip_to(LONGEST_KEY, &s.kind),
                    id: clip_to(LONGEST_KEY, &s.id),
                })
                .collect(),
            detail: detail.map(|detail| serde_json::from_str(&detail).unwrap_or(detail.into())),
        };
        serde_json::json!(record).to_string()
    }

    pub fn read(json: &str) -> Result<Failure, String> {
        let record: Self = serde_json::from_str(json).map_err(|error| error.to_string())?;
        Ok(Failure {
            stage: record.stage,
            attempts: record.attempts,
            failed_at_ms: record.failed_at_ms,
            reason: record.reason,
            subjects: record
                .subjects
                .into_iter()
                .map(|s| Subject { kind: s.r#type, id: s.id })
                .collect(),
            detail: record.detail.map(|detail| detail.to_string()),
        })
    }
}
