//! Protobuf JSON, as payloads are stored and as methods are called over HTTP.

use std::borrow::Cow;
use std::fmt;

use prost_reflect::{
    DeserializeOptions, DynamicMessage, FieldDescriptor, Kind, MessageDescriptor, SerializeOptions,
};
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_path_to_error::Track;

#[derive(Debug, thiserror::Error)]
#[error("not valid JSON for {message}: {}{cause}", self.place())]
pub struct Error {
    message: String,
    /// The path of the field at fault, if one is.
    field: Option<String>,
    cause: serde_json::Error,
}

impl Error {
    /// From 1.
    pub fn line(&self) -> usize {
        self.cause.line().max(1)
    }

    /// The field and the cause, for a caller that knows the line in a larger file.
    pub fn without_line(&self) -> String {
        let (cause, line, column) =
            (self.cause.to_string(), self.cause.line(), self.cause.column());
        self.place() + cause.trim_end_matches(&format!(" at line {line} column {column}"))
    }

    fn place(&self) -> String {
        self.field.as_ref().map(|field| format!("field `{field}`: ")).unwrap_or_default()
    }
}

/// Writes a queue payload: proto field names, with defaults left out.
pub fn encode_payload(message: &DynamicMessage) -> Result<String, Error> {
    encode(message, &SerializeOptions::new().use_proto_field_name(true))
}

/// Writes a reply, with the lowerCamelCase names that Connect clients expect.
pub fn encode_reply(message: &DynamicMessage, with_defaults: bool) -> Result<String, Error> {
    encode(message, &SerializeOptions::new().skip_default_fields(!with_defaults))
}

/// Reads a queue payload. Unknown fields and enum names are ignored, since its writer may be newer.
pub fn decode_payload(
    descriptor: &MessageDescriptor,
    json: &[u8],
) -> Result<DynamicMessage, Error> {
    decode(descriptor, json, &DeserializeOptions::new().deny_unknown_fields(false))
}

/// Reads a caller's request. Unknown names are refused, since they are most likely typed wrong.
pub fn decode_request(
    descriptor: &MessageDescriptor,
    json: &[u8],
) -> Result<DynamicMessage, Error> {
    decode(descriptor, json, &DeserializeOptions::new())
}

fn encode(message: &DynamicMessage, options: &SerializeOptions) -> Result<String, Error> {
    struct Json<'a>(&'a DynamicMessage, &'a SerializeOptions);
    impl serde::Serialize for Json<'_> {
        fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            self.0.serialize_with_options(serializer, self.1)
        }
    }
    serde_json::to_string(&Json(message, options)).map_err(|cause| Error {
        message: prost_reflect::ReflectMessage::descriptor(message).full_name().to_owned(),
        field: None,
        cause,
    })
}

fn decode(
    descriptor: &MessageDescriptor,
    json: &[u8],
    options: &DeserializeOptions,
) -> Result<DynamicMessage, Error> {
    let read = || {
        let mut reader = serde_json::Deserializer::from_slice(json);
        let message =
            DynamicMessage::deserialize_with_options(descriptor.clone(), &mut reader, options)?;
        reader.end()?;
        NoRepeats::Message(descriptor.clone())
            .deserialize(&mut serde_json::Deserializer::from_slice(json))?;
        Ok(message)
    };
    read().map_err(|cause| {
        // Tracking the path costs time, so only a second reading does it.
        let (mut reader, mut track) = (serde_json::Deserializer::from_slice(json), Track::new());
        let tracked = serde_path_to_error::Deserializer::new(&mut reader, &mut track);
        DynamicMessage::deserialize_with_options(descriptor.clone(), tracked, options).ok();
        let path = track.path().to_string();
        let field = Some(path).filter(|path| !matches!(&**path, "." | "?") && path.len() <= 200);
        Error { message: descriptor.full_name().to_owned(), field, cause }
    })
}

/// Refuses a field that is given twice, under either of its names. prost-reflect keeps the last.
#[derive(Clone)]
enum NoRepeats {
    Message(MessageDescriptor),
    List(MessageDescriptor),
    Map(MessageDescriptor),
    Anything,
}

impl NoRepeats {
    fn of(field: &FieldDescriptor) -> Self {
        let (kind, wrap): (_, fn(_) -> _) = match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                (entry.map_entry_value_field().kind(), Self::Map)
            }
            kind if field.is_list() => (kind, Self::List),
            kind => (kind, Self::Message),
        };
        match kind {
            // Well-known types have JSON forms of their own.
            Kind::Message(message) if message.package_name() != "google.protobuf" => wrap(message),
            _ => Self::Anything,
        }
    }
}

impl<'de> DeserializeSeed<'de> for NoRepeats {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        match &self {
            Self::Message(message) if message.package_name() != "google.protobuf" => {
                json.deserialize_any(self)
            }
            Self::List(_) | Self::Map(_) => json.deserialize_any(self),
            _ => json.deserialize_ignored_any(IgnoredAny).map(drop),
        }
    }
}

impl<'de> Visitor<'de> for NoRepeats {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object, a list or null")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let item = if let Self::List(item) = self { Self::Message(item) } else { Self::Anything };
        while items.next_element_seed(item.clone())?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let mut seen = Vec::new();
        while let Some(name) = entries.next_key::<Cow<str>>()? {
            let value = match &self {
                Self::Message(message) => {
                    let field = message.get_field_by_name(&name);
                    match field.or_else(|| message.get_field_by_json_name(&name)) {
                        Some(field) if seen.contains(&field.number()) => {
                            let name = field.name();
                            return Err(de::Error::custom(format!("`{name}` is given twice")));
                        }
                        Some(field) => {
                            seen.push(field.number());
                            Self::of(&field)
                        }
                        None => Self::Anything,
                    }
                }
                Self::Map(value) => Self::Message(value.clone()),
                Self::List(_) | Self::Anything => Self::Anything,
            };
            entries.next_value_seed(value)?;
        }
        Ok(())
    }
}
