//! Deliveries with everything that they read, and running them again where they can cause nothing.
//! A shadow does that beside the live stage, and an author does it offline.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use prost_reflect::DynamicMessage;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use stagehost_contract::{Definition, Registry, TopicId, json as protojson};
use stagehost_runtime::{Component, Delivery, Failure};
use stagehost_store::{ScopeId, Store};

use crate::message::{self, clip};
use crate::outcome::{Outcome, Rules};
use crate::state::State;
use crate::transaction::{Answered, Range, Transaction, Writes};
use crate::{Engine, Error};

/// What `stagehost stage recordings` writes: enough to replay with no daemon.
#[derive(Serialize, Deserialize)]
pub struct Bundle {
    pub definition: Definition,
    pub stage: String,
    pub recordings: Vec<Recording>,
}

/// Every field has a default, so that a test case can be written by hand. It holds no secret, since
/// a stage is never shown one.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recording {
    pub scope: String,
    /// With `_dlq` for a dead letter.
    pub topic: String,
    pub partition: String,
    pub id: Option<String>,
    pub offset: i64,
    pub attempt: u32,
    pub is_repeat: bool,
    pub published_at_ms: i64,
    pub now_ms: i64,
    pub metadata: BTreeMap<String, String>,
    pub failure: Option<Failure>,
    pub payload: Value,
    pub settings: Option<Value>,
    pub state: BTreeMap<String, Value>,
    /// The keys that it asked for in vain.
    absent: Vec<String>,
    /// The ranges of which `state` has every key.
    ranges: Vec<Range>,
    /// Each capability call with its answer.
    answers: Vec<(String, Value)>,
    /// The `decision`, and its `reason`, `publishes` and `writes`.
    pub outcome: Value,
}

/// A delivery that has just run, before its writes are applied.
pub(crate) struct Finished<'a> {
    pub registry: &'a Registry,
    pub component: &'a Component,
    pub topic: TopicId,
    pub delivery: &'a Delivery,
    pub payload: &'a DynamicMessage,
    pub transaction: &'a Transaction,
    pub outcome: &'a Outcome,
    pub writes: &'a Writes,
}

fn parse(json: &str) -> Value {
    json.parse().unwrap_or_default()
}

impl Engine {
    /// Records the stage's next `count` deliveries.
    pub fn record(&self, stage: &str, count: u32) -> Result<(), Error> {
        if count > Store::RECORDINGS_KEPT {
            return Err(Error::Invalid(format!(
                "a stage keeps its last {} recordings",
                Store::RECORDINGS_KEPT
            )));
        }
        self.wiring().slot(stage)?.2.tally.to_record.store(count, Relaxed);
        Ok(())
    }

    /// The stage's recorded deliveries, or else its dead letters'; one of those if an offset is given.
    pub async fn recordings(
        &self,
        stage: &str,
        of_dead_letters: bool,
        offset: Option<i64>,
    ) -> Result<Bundle, Error> {
        let wiring = self.wiring();
        let (pipeline, stage) = wiring.stage(stage)?;
        let stage = pipeline.registry.stages[stage].name.to_string();
        let stored = self
            .flushed_store()
            .await?
            .recordings(&pipeline.registry.name, &stage, of_dead_letters)
            .await?;
        let wanted = stored.iter().filter(|(own, _)| offset.is_none_or(|offset| offset == *own));
        let recordings = wanted.filter_map(|(_, json)| serde_json::from_str(json).ok()).collect();
        Ok(Bundle { definition: pipeline.definition.clone(), stage, recordings })
    }
}

impl Recording {
    /// Reads the state again instead of noting it down on every delivery. It has not changed.
    pub(crate) async fn of(finished: Finished<'_>) -> stagehost_store::Result<Self> {
        let Finished {
            registry,
            component,
            topic,
            delivery,
            payload,
            transaction,
            outcome,
            writes,
        } = finished;
        let (keys, ranges, answers) = transaction.reads();
        let (mut state, mut absent) = (BTreeMap::new(), Vec::new());
        // Another version may read what this one only wrote, and must not see the new value.
        for key in keys.into_iter().chain(writes.keys().cloned()).collect::<BTreeSet<_>>() {
            match transaction.state.get(&key).await? {
                Some(value) => drop(state.insert(key, parse(&value))),
                None => absent.push(key),
            }
        }
        for range in &ranges {
            let found = transaction
                .state
                .scan(&range.prefix, &range.start, range.limit)
                .await?
                .into_iter()
                .flatten();
            state.extend(found.map(|(key, value)| (key, parse(&value))));
        }
        Ok(Self {
            scope: delivery.scope.clone(),
            topic: registry.topic(topic).key.clone(),
            partition: delivery.partition.clone(),
            id: delivery.id.clone(),
            offset: delivery.offset,
            attempt: delivery.attempt,
            is_repeat: delivery.is_repeat,
            published_at_ms: delivery.published_at_ms,
            now_ms: delivery.now_ms,
            metadata: delivery.metadata.iter().cloned().collect(),
            failure: delivery.failure.clone(),
            payload: parse(&protojson::encode_payload(payload).unwrap_or_default()),
            settings: component.settings().of(Some(&delivery.scope)).map(parse),
            state,
            absent,
            ranges,
            answers: answers.into_iter().map(|(call, answer)| (call, parse(&answer))).collect(),
            outcome: describe(registry, outcome, writes),
        })
    }

    /// Runs it on a component, and returns the outcome in the recorded form. State that it does not
    /// hold comes from `store`, or else is absent. A call that it has no answer for ends the run.
    pub async fn replay(
        &self,
        registry: &Registry,
        component: &Component,
        store: Option<Store>,
    ) -> Result<Value, String> {
        let topic = registry.by_key(&self.topic)?;
        let payload =
            if self.payload.is_null() { "{}".to_owned() } else { self.payload.to_string() };
        let payload = protojson::decode_request(&registry.topic(topic).message, payload.as_bytes());
        let payload = payload.map_err(|error| format!("the payload is {error}"))?;
        let or_test = |text: &str| if text.is_empty() { "test" } else { text }.to_owned();
        let delivery = Delivery {
            scope: or_test(&self.scope),
            topic: registry.topic(registry.topic(topic).source).key.clone(),
            partition: or_test(&self.partition),
            id: self.id.clone(),
            offset: self.offset,
            attempt: self.attempt.max(1),
            is_repeat: self.is_repeat,
            published_at_ms: self.published_at_ms,
            now_ms: self.now_ms,
            metadata: self.metadata.clone().into_iter().collect(),
            failure: self.failure.clone(),
        };
        let state = State::new(
            ScopeId { pipeline: registry.name.clone(), scope: delivery.scope.as_str().into() },
            store,
        );
        {
            let mut cache = state.cache.lock();
            self.state
                .iter()
                .for_each(|(key, value)| cache.set(key.clone(), Some(value.to_string().into())));
            self.absent.iter().for_each(|key| cache.set(key.clone(), None));
            self.ranges.iter().for_each(|range| cache.know(range.start.clone(), Some(range.end())));
        }
        let answers = self
            .answers
            .iter()
            .map(|(call, answer)| Answered::new(call.clone(), answer.to_string().into()));
        let transaction = Transaction::new(&state, component.wiring(), None, answers.collect());

        let mut guest =
            std::pin::pin!(component.handle(transaction.clone(), delivery, topic, &payload));
        let step = std::future::poll_fn(|context| match guest.as_mut().poll(context) {
            Poll::Ready(decided) => Poll::Ready(Ok(decided)),
            Poll::Pending => transaction.take_call(context).map(Err),
        });
        Ok(match step.await {
            Ok(decided) => {
                let outcome = Rules { registry, stage: component.wiring(), now_ms: self.now_ms }
                    .of_delivery(decided);
                describe(registry, &outcome, &transaction.record.lock().writes)
            }
            Err(call) => {
                json!({ "decision": "unknown", "reason": clip(&format!("it made a new call: {}", call.signature)) })
            }
        })
    }
}

fn describe(registry: &Registry, outcome: &Outcome, writes: &Writes) -> Value {
    let done = match outcome {
        Outcome::Done(done) => done,
        Outcome::Rejected(rejection) => {
            return json!({ "decision": if rejection.retry { "retry" } else { "reject" }, "reason": clip(&rejection.reason) });
        }
        failed => {
            return json!({ "decision": "fail", "reason": clip(&failed.error().unwrap_or_default()) });
        }
    };
    let publishes = done.publishes.iter().map(|publish| {
        json!({
            "topic": registry.topic(publish.topic).key,
            "scope": publish.scope,
            "partition": publish.message.partition,
            "id": publish.message.id,
            "delay_ms": publish.delay.as_millis() as u64,
            "metadata": BTreeMap::from_iter(message::metadata(&publish.message)),
            "payload": parse(&publish.message.payload),
        })
    });
    let writes: BTreeMap<_, _> = writes
        .iter()
        .map(|(key, value)| (key, value.as_ref().map(|value: &Arc<str>| parse(value))))
        .collect();
    let mut described = json!({
        "decision": if done.hold.is_some() { "hold" } else if done.publishes.is_empty() { "ack" } else { "publish" },
        "publishes": publishes.collect::<Vec<_>>(),
        "writes": writes,
    });
    if let Some((delay, reason)) = &done.hold {
        (described["delay_ms"], described["reason"]) =
            (json!(delay.as_millis() as u64), json!(reason));
    }
    described
}

/// A line for each place where `actual` is not as `expected`. Unless `is_exact`, it may have fields
/// that `expected` does not mention, though an empty object means none.
pub fn differences(expected: &Value, actual: &Value, is_exact: bool) -> Vec<String> {
    const MOST: usize = 20;
    let mut lines = Vec::new();
    let mut places = vec![(String::new(), Some(expected), Some(actual))];
    while let Some((place, expected, actual)) = places.pop().filter(|_| lines.len() < MOST) {
        match (expected, actual) {
            _ if expected == actual => {}
            // A payload leaves out the fields that have their default.
            (Some(expected), None)
                if !is_exact && place.contains(".payload.") && is_default(expected) => {}
            (Some(Value::Object(expected)), Some(Value::Object(actual))) => {
                let is_exact = is_exact || expected.is_empty();
                let keys: BTreeSet<_> =
                    expected.keys().chain(actual.keys().filter(|_| is_exact)).collect();
                let inner = |key: &String| {
                    if place.is_empty() { key.clone() } else { format!("{place}.{key}") }
                };
                places.extend(
                    keys.into_iter()
                        .rev()
                        .map(|key| (inner(key), expected.get(key), actual.get(key))),
                );
            }
            (Some(Value::Array(expected)), Some(Value::Array(actual))) => {
                let indexes = (0..expected.len().max(actual.len())).rev();
                places.extend(indexes.map(|index| {
                    (format!("{place}[{index}]"), expected.get(index), actual.get(index))
                }));
            }
            _ => {
                let show = |value: Option<&Value>| {
                    value
                        .map_or("nothing".to_owned(), |value| format!("{:.300}", value.to_string()))
                };
                lines.push(format!("{place}: {} -> {}", show(expected), show(actual)));
            }
        }
    }
    lines
}

fn is_default(value: &Value) -> bool {
    [json!(0), json!("0"), json!(""), json!(false), json!([])].contains(value)
}
