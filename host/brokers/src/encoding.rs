//! What a message's bytes look like outside.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use prost_reflect::prost::Message as _;
use prost_reflect::{DynamicMessage, MessageDescriptor, ReflectMessage};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use stagehost_contract::json;

use crate::{Parcel, label};

const JSON: &str = "application/json";

/// Finds the message that a parcel holds, by its labels.
pub type MessageOf<'a> = &'a dyn Fn(&Parcel) -> Result<MessageDescriptor, String>;

pub trait Encoder: Send + Sync {
    /// Takes a parcel whose body is the protobuf JSON of `message`, and sets its body and content type.
    fn encode(&self, parcel: &mut Parcel, message: &MessageDescriptor) -> Result<(), String>;

    /// It may find an id and labels in the body, and leaves the body as it is.
    fn decode(&self, parcel: &mut Parcel, message_of: MessageOf) -> Result<DynamicMessage, String>;
}

/// Protobuf JSON, with proto field names.
pub struct Json;

/// Binary protobuf.
pub struct Protobuf;

/// Protobuf JSON inside an object that also has the id and the labels, for transports that carry neither.
pub struct Envelope;

impl Encoder for Json {
    fn encode(&self, parcel: &mut Parcel, _: &MessageDescriptor) -> Result<(), String> {
        parcel.content_type = JSON.to_owned();
        Ok(())
    }

    fn decode(&self, parcel: &mut Parcel, message_of: MessageOf) -> Result<DynamicMessage, String> {
        read_json(&message_of(parcel)?, without_mark(&parcel.body))
    }
}

impl Encoder for Protobuf {
    fn encode(&self, parcel: &mut Parcel, message: &MessageDescriptor) -> Result<(), String> {
        parcel.body = json::decode_payload(message, &parcel.body)
            .map_err(|error| error.to_string())?
            .encode_to_vec();
        parcel.content_type = "application/x-protobuf".to_owned();
        Ok(())
    }

    fn decode(&self, parcel: &mut Parcel, message_of: MessageOf) -> Result<DynamicMessage, String> {
        let message = message_of(parcel)?;
        match DynamicMessage::decode(message.clone(), &parcel.body[..]) {
            Ok(read) if is_blank(&read) && read.unknown_fields().next().is_some() => {
                Err(none_known(&message))
            }
            read => {
                read.map_err(|error| format!("it is no binary {}: {error}", message.full_name()))
            }
        }
    }
}

const CORRELATION_ID: &str = "correlation_id";

#[derive(Deserialize)]
struct Opened<'a> {
    message_id: Option<String>,
    correlation_id: Option<String>,
    message_type: Option<String>,
    headers: Option<BTreeMap<String, Value>>,
    #[serde(borrow)]
    payload: &'a RawValue,
}

impl Encoder for Envelope {
    fn encode(&self, parcel: &mut Parcel, message: &MessageDescriptor) -> Result<(), String> {
        let created = UNIX_EPOCH + Duration::from_millis(parcel.created_at_ms.unsigned_abs());
        let mut head = json!({
            "message_id": parcel.id,
            "correlation_id": parcel.label(CORRELATION_ID).or(parcel.id.as_deref()),
            "message_type": message.name(),
            "version": "1.0",
            "timestamp": humantime::format_rfc3339_millis(created).to_string(),
            "headers": parcel.labels,
        });
        head["headers"]["retry_count"] = 0.into();
        let mut head = head.to_string();
        head.pop();
        parcel.body = [head.as_bytes(), b",\"payload\":", &parcel.body, b"}"].concat();
        parcel.content_type = JSON.to_owned();
        Ok(())
    }

    fn decode(&self, parcel: &mut Parcel, message_of: MessageOf) -> Result<DynamicMessage, String> {
        let opened: Opened = serde_json::from_slice(without_mark(&parcel.body))
            .map_err(|error| format!("it is no JSON envelope: {error}"))?;
        // An id that was made up here would differ on each repeat.
        parcel.id = opened.message_id.filter(|id| !id.is_empty()).or(parcel.id.take());
        let headers =
            opened.headers.into_iter().flatten().filter_map(|(name, value)| match value {
                Value::Null => None,
                Value::String(text) => Some((name, text)),
                other => Some((name, other.to_string())),
            });
        let named = [(CORRELATION_ID, opened.correlation_id), (label::TYPE, opened.message_type)];
        parcel.labels.extend(headers);
        parcel.labels.extend(named.into_iter().filter_map(|(name, own)| Some((name.into(), own?))));
        read_json(&message_of(parcel)?, opened.payload.get().as_bytes())
    }
}

/// Unknown fields are ignored, unless that would lose the whole message.
fn read_json(message: &MessageDescriptor, text: &[u8]) -> Result<DynamicMessage, String> {
    let read = json::decode_payload(message, text).map_err(|error| format!("it is {error}"))?;
    if !is_blank(&read) && memchr::memmem::find(text, b"\"message_id\"").is_none() {
        return Ok(read);
    }
    let keys: BTreeMap<String, IgnoredAny> = serde_json::from_slice(text).unwrap_or_default();
    let is_known = |key: &str| {
        message.get_field_by_name(key).or(message.get_field_by_json_name(key)).is_some()
    };
    let is_foreign = |key: &str| keys.contains_key(key) && !is_known(key);
    if keys.contains_key("payload") && ["message_id", "message_type"].into_iter().any(is_foreign) {
        Err("it looks like an envelope; set `encoding = \"envelope\"`".to_owned())
    } else if is_blank(&read) && !keys.is_empty() && !keys.keys().any(|key| is_known(key)) {
        Err(none_known(message))
    } else {
        Ok(read)
    }
}

/// It could hold something, and does not.
fn is_blank(read: &DynamicMessage) -> bool {
    read.fields().next().is_none() && read.descriptor().fields().len() > 0
}

fn none_known(message: &MessageDescriptor) -> String {
    format!(
        "none of its fields is one of {}; check their names, and the `encoding`",
        message.full_name()
    )
}

/// Editors on Windows put a byte order mark in front of a saved message.
fn without_mark(body: &[u8]) -> &[u8] {
    body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)
}
