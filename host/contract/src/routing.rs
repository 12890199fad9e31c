//! Exchanges, queues and instances.
//!
//! A topic's key is its routing key, and a contract has only so many. So all matching is done at load,
//! and comes down to which stages subscribe to each topic.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Deserialize;

use crate::registry::check_name;
use crate::{Contract, Manifest, Problems, StageManifest, suggest};

/// Stands for an instance's id.
const ID: &str = "{id}";

/// Each one is compiled and scheduled as a stage of its own.
const MOST_INSTANCES: usize = 256;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exchange {
    pub r#type: ExchangeType,
    /// The keys that are published through it.
    pub topics: Vec<String>,
    #[serde(default)]
    pub unmatched: Unmatched,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ExchangeType {
    Topic,
    Direct,
    Fanout,
}

/// What becomes of a key that no binding matches. The one that keeps most comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unmatched {
    #[default]
    Refuse,
    DeadLetter,
    Discard,
}

/// A stage's hold on one queue.
#[derive(Clone, Debug)]
pub struct Consumer {
    pub queue: String,
    pub tag: String,
    pub bindings: Vec<Binding>,
}

#[derive(Clone, Debug)]
pub struct Binding {
    pub exchange: String,
    pub r#type: ExchangeType,
    pub key: String,
    /// The exchange's topics that it matches.
    pub topics: Vec<String>,
}

impl ExchangeType {
    /// Whether a binding takes a routing key, as RabbitMQ decides that.
    pub fn matches(self, binding: &str, key: &str) -> bool {
        match self {
            Self::Topic => matches_words(&words(binding), &words(key)),
            Self::Direct => binding == key,
            Self::Fanout => true,
        }
    }
}

impl fmt::Display for ExchangeType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["topic", "direct", "fanout"][*self as usize])
    }
}

/// The empty text has none, but a stray dot makes an empty word.
fn words(text: &str) -> Vec<&str> {
    text.split('.').filter(|_| !text.is_empty()).collect()
}

/// It follows every way through the pattern at once, so its time is the product of the two lengths.
fn matches_words(pattern: &[&str], key: &[&str]) -> bool {
    // Whether the pattern so far matches the key's first so many words.
    let mut reached: Vec<_> = (0..=key.len()).map(|count| count == 0).collect();
    for &word in pattern {
        if word == "#" {
            (1..=key.len()).for_each(|count| reached[count] |= reached[count - 1]);
        } else {
            for (count, &own) in key.iter().enumerate().rev() {
                reached[count + 1] = reached[count] && (word == "*" || word == own);
            }
            reached[0] = false;
        }
    }
    reached[key.len()]
}

/// Replaces each stage that has `instances` by those.
pub(crate) fn with_instances(
    stages: BTreeMap<String, StageManifest>,
) -> Result<BTreeMap<String, StageManifest>, Problems> {
    let (mut all, mut problems) = (BTreeMap::new(), Problems::default());
    for (name, mut stage) in stages {
        let mut own = Problems::default();
        match stage.instances.take() {
            None if stage.writes.iter().any(|prefix| prefix.contains(ID)) => {
                own.push(format!("its `writes` has {ID}, which only a stage with `instances` has"));
            }
            None if all.insert(name.clone(), stage.clone()).is_none() => {}
            None => own.push("it is an instance, and has the keys of its stage; set them there, with {id} for what differs"),
            Some(ids) if (1..=MOST_INSTANCES).contains(&ids.len()) => {
                for id in ids {
                    check_name(&id, &mut own);
                    if all.insert(format!("{name}.{id}"), instance(&stage, &name, &id)).is_some() {
                        own.push(format!("the instance `{id}` is named twice"));
                    }
                }
            }
            Some(_) => own.push(format!("`instances` must name 1 to {MOST_INSTANCES}")),
        }
        problems.extend(&format!("stage `{name}`"), own);
    }
    problems.or(all)
}

fn instance(stage: &StageManifest, name: &str, id: &str) -> StageManifest {
    fn fill(value: &mut toml::Value, id: &str) {
        match value {
            toml::Value::String(text) => *text = text.replace(ID, id),
            toml::Value::Array(items) => items.iter_mut().for_each(|item| fill(item, id)),
            toml::Value::Table(table) => table.iter_mut().for_each(|(_, own)| fill(own, id)),
            _ => {}
        }
    }
    let mut own = StageManifest { instance: Some((name.into(), id.into())), ..stage.clone() };
    own.writes.iter_mut().chain(&mut own.consumes).for_each(|text| *text = text.replace(ID, id));
    own.settings.iter_mut().flatten().for_each(|(_, value)| fill(value, id));
    own
}

/// Each stage's consumers, in the order of the stages.
pub(crate) fn consumers(
    manifest: &Manifest,
    contract: &Contract,
    problems: &mut Problems,
) -> Vec<Vec<Consumer>> {
    for (name, exchange) in &manifest.exchanges {
        for key in exchange.topics.iter().filter(|key| !contract.topics().contains_key(*key)) {
            let fix = suggest(key, contract.topics().keys().map(String::as_str));
            problems.push(format!("exchange `{name}`: the contract has no topic `{key}`; {fix}"));
        }
    }
    let (mut all, mut read) = (Vec::new(), BTreeSet::new());
    let mut readers = BTreeMap::<String, (&String, &StageManifest)>::new();
    for (name, stage) in &manifest.stages {
        let fill = |text: &str| {
            stage.instance.as_ref().map_or(text.into(), |(_, id)| text.replace(ID, id))
        };
        let (own, written) = (all.push_mut(Vec::new()), stage.written_name(name));
        for consumer in &stage.consumers {
            let queue = fill(&consumer.queue);
            let Some(bound) = manifest.queues.get(&consumer.queue) else {
                let fix = suggest(&consumer.queue, manifest.queues.keys().map(String::as_str));
                problems.push(format!(
                    "stage `{written}`: there is no queue `{}`; {fix}",
                    consumer.queue
                ));
                continue;
            };
            read.insert(&consumer.queue);
            match readers.insert(queue.clone(), (name, stage)) {
                _ if queue.contains(ID) => problems.push(format!(
                    "stage `{name}`: the queue `{queue}` is one for each instance; give the stage `instances`"
                )),
                None => {}
                Some((other, _)) if other == name => {
                    problems.push(format!("stage `{name}`: it names the queue `{queue}` twice"));
                }
                Some((other, own)) if own.written_name(other) == written => problems.push(format!(
                    "stage `{written}`: its instances would compete for the queue `{queue}`; put {ID} in its name"
                )),
                Some((other, _)) => problems.push(format!(
                    "stages `{other}` and `{name}` would compete for the queue `{queue}`, and each miss \
                     messages; give each a queue of its own"
                )),
            }
            let mut found = Problems::default();
            let bindings = bindings(manifest, bound, fill, &mut found);
            problems.extend(&format!("queue `{}`", consumer.queue), found);
            own.push(Consumer {
                queue,
                tag: fill(consumer.tag.as_ref().unwrap_or(name)),
                bindings,
            });
        }
    }
    for queue in manifest.queues.keys().filter(|queue| !read.contains(queue)) {
        problems
            .push(format!("queue `{queue}`: no stage reads it; add it to the `consumers` of one"));
    }
    all
}

fn bindings(
    manifest: &Manifest,
    bound: &BTreeMap<String, Vec<String>>,
    fill: impl Fn(&str) -> String,
    problems: &mut Problems,
) -> Vec<Binding> {
    let mut bindings = Vec::new();
    if bound.is_empty() {
        problems.push("it is bound to nothing; write it like { EXCHANGE = [\"KEY\"] }");
    }
    for (name, keys) in bound {
        let Some(Exchange { r#type, topics, .. }) = manifest.exchanges.get(name) else {
            let fix = suggest(name, manifest.exchanges.keys().map(String::as_str));
            problems.push(format!("there is no exchange `{name}`; {fix}"));
            continue;
        };
        let keys: Vec<_> = match r#type {
            ExchangeType::Fanout => vec![String::new()],
            _ => keys.iter().map(|key| fill(key)).collect(),
        };
        if keys.is_empty() {
            problems.push(format!("`{name}` is a {type} exchange, so its binding needs a key"));
        }
        for key in keys {
            let matched: Vec<_> =
                topics.iter().filter(|own| r#type.matches(&key, own)).cloned().collect();
            if *r#type == ExchangeType::Direct
                && words(&key).iter().any(|word| ["*", "#"].contains(word))
            {
                problems.push(format!(
                    "`{key}` has a wildcard, but `{name}` is a direct exchange and compares whole keys; \
                     list the keys, or make it a topic exchange"
                ));
            } else if matched.is_empty() {
                let fix = suggest(&key, topics.iter().map(String::as_str));
                problems.push(format!("`{key}` matches no topic of the exchange `{name}`; {fix}"));
            }
            bindings.push(Binding {
                exchange: name.clone(),
                r#type: *r#type,
                key,
                topics: matched,
            });
        }
    }
    bindings
}
