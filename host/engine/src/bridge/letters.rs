//! Turns messages into reminders and parcels, parcels into messages, and either into dead letters.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use opentelemetry::trace::SpanKind;
use prost_reflect::{DynamicMessage, Value};
use sha2::{Digest, Sha256};
use stagehost_brokers::{Parcel, label};
use stagehost_contract::{FAILED_IN_BRIDGE, Topic, TopicId, json};
use stagehost_runtime::{Envelope, Outgoing};
use stagehost_store::{Change, Message, Reminder, ScopeId};

use super::Pick;
use super::link::Wired;
use crate::clock::{Clock, millis};
use crate::message::{self, FailureRecord, Publish, is_key};
use crate::tenure::Tenure;
use crate::trace::{self, Span};

const DEFAULT: &str = "default";

/// Longer bytes make several dead letters, since each must fit a payload.
const BYTES_IN_LETTER: usize = 2 << 20;

/// Prepares a message for the bridge `class`.
pub(crate) fn reminder(
    tenure: &Tenure,
    class: &Arc<str>,
    scope: &ScopeId,
    topic: &Topic,
    message: &Message,
) -> Result<Reminder, String> {
    let (bridge, clock) =
        (tenure.wiring.bridges.get(&**class).ok_or("it is not configured")?, &tenure.shared.clock);
    let mut labels = BTreeMap::from_iter(message::metadata(message));
    labels.retain(|name, _| !name.starts_with(label::PREFIX));
    let own = [
        (label::TOPIC, topic.key.clone()),
        (label::SCOPE, scope.scope.to_string()),
        (label::PARTITION, message.partition.to_string()),
        (label::OFFSET, clock.offset().to_string()),
    ];
    labels.extend(own.map(|(name, value)| (name.to_owned(), value)));
    let created_at_ms = clock.now_ms();
    let id = Some(tenure.outbox.ids.next(created_at_ms).map_err(|error| error.to_string())?);
    let mut parcel = Parcel { id, labels, created_at_ms, ..Parcel::of(message.payload.as_bytes()) };
    bridge.encoder.encode(&mut parcel, &topic.message)?;
    let fresh_ms =
        if tenure.outbox.has_room(class, created_at_ms) { millis(bridge.fresh) } else { 0 };
    Ok(Reminder {
        class: class.clone(),
        id: parcel.id.unwrap_or_default(),
        fresh_until_ms: created_at_ms.saturating_add(fresh_ms),
        failures: 0,
        created_at_ms,
        scope: scope.clone(),
        labels: serde_json::to_string(&parcel.labels).map_err(|error| error.to_string())?,
        content_type: parcel.content_type,
        payload: parcel.body,
    })
}

pub(super) fn parcel(reminder: &Reminder) -> Parcel {
    Parcel {
        id: Some(reminder.id.clone()),
        body: reminder.payload.clone(),
        content_type: reminder.content_type.clone(),
        labels: serde_json::from_str(&reminder.labels).unwrap_or_default(),
        created_at_ms: reminder.created_at_ms,
        defect: None,
    }
}

impl Wired {
    /// The publish always names its scope.
    pub fn open(&self, parcel: &mut Parcel, now_ms: i64) -> Result<Publish, String> {
        let payload = self.decode(parcel)?;
        if let Some(span) = self.span("receive", SpanKind::Consumer, parcel) {
            parcel.labels.insert(label::TRACE.to_owned(), span.traceparent());
        }
        let metadata = parcel.labels.iter().filter(|(name, _)| !name.starts_with(label::PREFIX));
        let envelope = Envelope {
            scope: Some(self.bridge.scope.pick(label::SCOPE, parcel, &payload)?),
            partition: self.bridge.partition.pick(label::PARTITION, parcel, &payload)?,
            id: id_of(parcel),
            delay_ms: 0,
            metadata: metadata.map(|(name, value)| (name.clone(), value.clone())).collect(),
        };
        Publish::new(
            &self.registry,
            Outgoing { topic: self.topic_of(parcel)?, payload, envelope },
            now_ms,
        )
    }

    /// Keeps a parcel for the operator: as its payload if it can be read, and otherwise as its bytes.
    /// No stage gets it, since none is at fault.
    pub fn dead_letters(
        &self,
        mut parcel: Parcel,
        (reason, attempts): (&str, u32),
        clock: &Clock,
    ) -> (ScopeId, Vec<Change>) {
        let Wired { registry, wiring, bridge } = self;
        tracing::error!(
            bridge = &*wiring.name,
            reason = message::clip(reason),
            "a message is dead-lettered"
        );
        bridge.meter.lock().dead_letters += 1;
        let sent = (!wiring.is_inbound)
            .then(|| json::encode_payload(&self.decode(&mut parcel).ok()?).ok());
        let bytes =
            |part: &[u8]| serde_json::json!({ "base64": BASE64_STANDARD.encode(part) }).to_string();
        let payloads = match sent.flatten() {
            Some(payload) => vec![payload],
            None if parcel.body.is_empty() => vec![bytes(&[])],
            None => parcel.body.chunks(BYTES_IN_LETTER).map(bytes).collect(),
        };
        let topic = registry.topic(self.topic_of(&parcel).unwrap_or(wiring.topics[0]));
        let key = |pick: &Pick, name| match pick {
            Pick::Fixed(key) => key.as_str().into(),
            _ => parcel.label(name).filter(|key| is_key(key)).unwrap_or(DEFAULT).into(),
        };
        let (count, now_ms, name) =
            (payloads.len(), clock.now_ms(), format!("{FAILED_IN_BRIDGE}{}", wiring.name));
        let letter = |(payload, place)| {
            let part =
                if count > 1 { format!("(part {place} of {count}) ") } else { String::new() };
            let why = message::retry(part + reason);
            Change::Publish(Arc::new(Message {
                offset: clock.offset(),
                topic: topic.dead_letters.map_or(topic, |own| registry.topic(own)).name.clone(),
                partition: key(&bridge.partition, label::PARTITION),
                id: id_of(&parcel),
                payload,
                metadata: None,
                failure: Some(FailureRecord::write(&name, &topic.key, attempts, now_ms, why)),
                published_at_ms: now_ms,
            }))
        };
        let scope =
            ScopeId { pipeline: registry.name.clone(), scope: key(&bridge.scope, label::SCOPE) };
        (scope, payloads.into_iter().zip(1..).map(letter).collect())
    }

    /// What comes in starts a trace if it has none.
    pub fn span(&self, verb: &str, kind: SpanKind, parcel: &Parcel) -> Option<Span> {
        let parent = parcel.label(label::TRACE);
        if !trace::is_enabled() || (parent.is_none() && !self.wiring.is_inbound) {
            return None;
        }
        let span =
            Span::start(&format!("{verb} {}", self.wiring.name), kind, parent, Instant::now())?;
        Some(span.with([
            ("stagehost.pipeline", &self.registry.name),
            ("stagehost.bridge", &self.wiring.name),
        ]))
    }

    fn decode(&self, parcel: &mut Parcel) -> Result<DynamicMessage, String> {
        parcel.defect.clone().map_or(Ok(()), Err)?;
        let message_of =
            |parcel: &Parcel| Ok(self.registry.topic(self.topic_of(parcel)?).message.clone());
        self.bridge.encoder.decode(parcel, &message_of)
    }

    /// By its key, or else by its message. With only one topic, names that the contract lacks do not matter.
    fn topic_of(&self, parcel: &Parcel) -> Result<TopicId, String> {
        let (registry, topics) = (&self.registry, &self.wiring.topics);
        let (key, name) = (parcel.label(label::TOPIC), parcel.label(label::TYPE));
        let keyed = key.and_then(|key| registry.find(key));
        if let Some(topic) = keyed.filter(|topic| topics.contains(topic)) {
            return Ok(topic);
        }
        let named = || registry.topics().iter().find(|own| Some(own.message.name()) == name);
        let message = keyed.map(|own| registry.topic(own)).or_else(named).map(|own| &own.message);
        let mut fitting = topics
            .iter()
            .filter(|&&own| message.is_none_or(|message| registry.topic(own).message == *message));
        match (fitting.next(), fitting.next(), key.or(name)) {
            (Some(&only), None, _) => Ok(only),
            (.., Some(given)) => {
                Err(format!("it is for `{given}`, which is no topic that the bridge receives"))
            }
            (.., None) => Err(format!("it names no topic; give it `{}`", label::TOPIC)),
        }
    }
}

impl Pick {
    fn pick(
        &self,
        name: &str,
        parcel: &Parcel,
        payload: &DynamicMessage,
    ) -> Result<String, String> {
        let field = match self {
            Self::Label => return Ok(parcel.label(name).unwrap_or(DEFAULT).to_owned()),
            Self::Fixed(key) => return Ok(key.clone()),
            Self::Field(field) => field,
        };
        match payload.get_field_by_name(field).as_deref() {
            Some(Value::String(text)) if !text.is_empty() => Ok(text.clone()),
            Some(Value::I32(number)) => Ok(number.to_string()),
            Some(Value::I64(number)) => Ok(number.to_string()),
            Some(Value::U32(number)) => Ok(number.to_string()),
            Some(Value::U64(number)) => Ok(number.to_string()),
            _ => Err(format!("it has no `{field}`")),
        }
    }
}

/// One that could not be stored still has to stop its repeats.
fn id_of(parcel: &Parcel) -> Option<String> {
    let id = parcel.id.as_ref()?;
    Some(if is_key(id) { id.clone() } else { hex::encode(Sha256::digest(id)) })
}
