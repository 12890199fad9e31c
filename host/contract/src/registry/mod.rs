//! A pipeline's wiring, checked: each topic's message, stored name, settings and readers.

mod wire;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use prost_reflect::{DynamicMessage, MessageDescriptor, ServiceDescriptor};

use crate::{
    BridgeWiring, Consumer, Contract, DEAD_LETTER_SUFFIX, Expiry, Periodic, Problems, Retry,
    StageManifest, Unmatched, suggest,
};

#[derive(Debug)]
pub struct Registry {
    pub name: Arc<str>,
    pub contract: Contract,
    pub retention: Duration,
    pub stages: Vec<Arc<StageWiring>>,
    pub bridges: Vec<Arc<BridgeWiring>>,
    pub periodic: Vec<(Periodic, TopicId, DynamicMessage)>,
    pub expiry: Vec<Expiry>,
    topics: Vec<Topic>,
    keys: BTreeMap<String, TopicId>,
}

/// A topic's place in its own registry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicId(usize);

#[derive(Debug)]
pub struct Topic {
    pub key: String,
    /// What storage calls it.
    pub name: Arc<str>,
    pub message: MessageDescriptor,
    pub wakeups: bool,
    pub retry: Retry,
    /// Where its dead letters go. A dead-letter topic has no such place.
    pub dead_letters: Option<TopicId>,
    /// The topic whose payloads it carries: itself, or the source of its dead letters.
    pub source: TopicId,
    /// The stages that read it, by their place in [`Registry::stages`].
    pub subscribers: Vec<usize>,
    /// The other pipelines that read it, each with its own name for the topic.
    pub importers: Vec<(Arc<str>, Arc<str>)>,
    /// Those that send it outside.
    pub bridges: Vec<Arc<str>>,
    /// Set if it is published to an exchange, and nothing takes it.
    pub unmatched: Option<Unmatched>,
}

#[derive(Clone, Debug)]
pub struct StageWiring {
    pub name: Arc<str>,
    /// Its `consumes` includes what is routed to it.
    pub manifest: StageManifest,
    pub consumers: Vec<Consumer>,
    pub consumes: Vec<TopicId>,
    pub publishes: Vec<TopicId>,
    /// The stages that stand in front of it, in the order in which they see a message.
    pub inserted: Vec<usize>,
    /// The service that it implements, and the request field that holds the scope.
    pub service: Option<(ServiceDescriptor, String)>,
}

impl Registry {
    pub fn topics(&self) -> &[Topic] {
        &self.topics
    }

    pub(crate) fn topic_mut(&mut self, id: TopicId) -> &mut Topic {
        &mut self.topics[id.0]
    }

    pub fn topic(&self, id: TopicId) -> &Topic {
        &self.topics[id.0]
    }

    pub fn find(&self, key: &str) -> Option<TopicId> {
        self.keys.get(key).copied()
    }

    pub fn by_key(&self, key: &str) -> Result<TopicId, String> {
        self.find(key).ok_or_else(|| {
            let dead = key.ends_with(DEAD_LETTER_SUFFIX);
            let known = self.keys.keys().filter(|key| key.ends_with(DEAD_LETTER_SUFFIX) == dead);
            format!("the contract has no topic `{key}`; {}", suggest(key, known.map(|key| &**key)))
        })
    }

    pub fn stage(&self, name: &str) -> Result<usize, String> {
        let names = || self.stages.iter().map(|stage| &*stage.name);
        names().position(|own| own == name).ok_or_else(|| no_stage(name, self.stages.iter()))
    }

    pub fn by_name(&self, name: &str) -> Option<TopicId> {
        self.topics.iter().position(|topic| &*topic.name == name).map(TopicId)
    }
}

impl StageWiring {
    /// The stage under whose name its position is stored: itself, or the one that it stands before.
    pub fn position_holder(&self) -> &str {
        self.manifest.before.as_deref().unwrap_or(&self.name)
    }
}

/// Why `name` is none of these stages, and the fix.
pub fn no_stage<'a>(
    name: &str,
    stages: impl Iterator<Item = &'a Arc<StageWiring>> + Clone,
) -> String {
    let instances = stages.clone().filter(|own| own.manifest.written_name(&own.name) == name);
    match &instances.map(|own| &*own.name).collect::<Vec<_>>()[..] {
        [] => {
            format!("there is no stage `{name}`; {}", suggest(name, stages.map(|own| &*own.name)))
        }
        names => format!("`{name}` has instances; name one of: {}", names.join(", ")),
    }
}

/// In place of the stage in a failure record, when no binding matched the message.
pub const FAILED_IN_ROUTING: &str = "routing";
/// In place of the stage in a failure record, followed by the name of the bridge that failed.
pub const FAILED_IN_BRIDGE: &str = "bridge ";

pub(crate) fn check_name(name: &str, problems: &mut Problems) {
    let allowed = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '_' | '-');
    if name.is_empty() || name.len() > 64 || !name.chars().all(allowed) {
        problems.push(format!("the name {name:?} must have 1 to 64 of a-z, 0-9, `_` and `-`"));
    }
}
