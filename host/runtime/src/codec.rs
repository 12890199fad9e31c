//! Converts between protobuf messages and a component's own values.
//!
//! A [`Codec`] is made once, at load, by matching the component's types to the descriptors by name.
//! It follows the component, so fields that were added to the contract later are simply not passed.

use prost_reflect::{
    DynamicMessage, EnumDescriptor, FieldDescriptor, Kind, MapKey, MessageDescriptor,
    OneofDescriptor, Value,
};
use stagehost_contract::{json, wit};
use wasmtime::component::{Type, Val};

pub(crate) enum Codec {
    Scalar,
    Bytes,
    Enum(EnumDescriptor, Vec<(String, Option<i32>)>),
    Json(MessageDescriptor),
    Record(MessageDescriptor, Vec<(String, Member)>),
    /// A message of which the component knows no field.
    Empty(MessageDescriptor),
}

pub(crate) enum Member {
    Plain(FieldDescriptor, Codec),
    Optional(FieldDescriptor, Codec),
    List(FieldDescriptor, Codec),
    Map(FieldDescriptor, Codec),
    Oneof(OneofDescriptor, Vec<(String, FieldDescriptor, Content)>),
}

/// What a variant's case, a request or a response carries. An empty message is no value at all.
pub(crate) struct Content {
    codec: Codec,
    is_present: bool,
}

/// Names what the component cannot take, or gave wrongly.
type Result<T> = std::result::Result<T, String>;

impl Content {
    pub fn plan(ty: Option<&Type>, kind: &Kind, place: &str) -> Result<Self> {
        match (ty, kind) {
            (Some(ty), _) => Ok(Self { codec: Codec::plan(ty, kind, place)?, is_present: true }),
            (None, Kind::Message(message)) => {
                Ok(Self { codec: Codec::Empty(message.clone()), is_present: false })
            }
            (None, _) => {
                Err(format!("{place} has a value in the contract but none in the component"))
            }
        }
    }

    pub fn is_present(&self) -> bool {
        self.is_present
    }

    pub fn lower_message(&self, message: &DynamicMessage) -> Result<Option<Val>> {
        self.is_present.then(|| self.codec.lower_message(message)).transpose()
    }

    pub fn lift_message(&self, val: Option<Val>) -> Result<DynamicMessage> {
        match self.lift(val)? {
            Value::Message(message) => Ok(message),
            _ => Err(mismatch()),
        }
    }

    fn lift(&self, val: Option<Val>) -> Result<Value> {
        self.codec.lift(val.unwrap_or(Val::Tuple(Vec::new())))
    }
}

impl Codec {
    fn plan(ty: &Type, kind: &Kind, place: &str) -> Result<Self> {
        Ok(match (ty, kind) {
            (Type::Bool, Kind::Bool)
            | (Type::String, Kind::String)
            | (Type::Float32, Kind::Float)
            | (Type::Float64, Kind::Double)
            | (Type::S32, Kind::Int32 | Kind::Sint32 | Kind::Sfixed32)
            | (Type::S64, Kind::Int64 | Kind::Sint64 | Kind::Sfixed64)
            | (Type::U32, Kind::Uint32 | Kind::Fixed32)
            | (Type::U64, Kind::Uint64 | Kind::Fixed64) => Self::Scalar,
            (Type::List(list), Kind::Bytes) if list.ty() == Type::U8 => Self::Bytes,
            (Type::Enum(cases), Kind::Enum(values)) => {
                let number = |case| values.values().find(|v| wit::name(v.name()) == case);
                let cases =
                    cases.names().map(|case| (case.into(), number(case).map(|v| v.number())));
                Self::Enum(values.clone(), cases.collect())
            }
            (Type::String, Kind::Message(message)) if wit::crosses_as_json(message) => {
                Self::Json(message.clone())
            }
            (Type::Enum(cases), Kind::Message(message)) if cases.names().eq(["empty"]) => {
                Self::Empty(message.clone())
            }
            (Type::Record(record), Kind::Message(message)) => {
                let members = record.fields().map(|field| {
                    Ok((field.name.to_owned(), Member::plan(field.name, &field.ty, message)?))
                });
                Self::Record(message.clone(), members.collect::<Result<_>>()?)
            }
            _ => return Err(contradiction(place, &format!("{kind:?}"), ty)),
        })
    }

    fn lower(&self, value: &Value) -> Result<Val> {
        Ok(match (self, value) {
            (Self::Enum(values, cases), &Value::EnumNumber(number)) => {
                let defined = values.get_value(number);
                let case = cases.iter().find(|(case, known)| match defined {
                    Some(_) => *known == Some(number),
                    None => case == wit::UNRECOGNIZED,
                });
                let (case, _) = case.ok_or_else(|| {
                    let value = defined.map_or(number.to_string(), |value| value.name().to_owned());
                    format!("the component has no case for {} {value}", values.full_name())
                })?;
                Val::Enum(case.clone())
            }
            (_, Value::Message(message)) => self.lower_message(message)?,
            (_, Value::Bytes(bytes)) => Val::List(bytes.iter().copied().map(Val::U8).collect()),
            (_, Value::String(text)) => Val::String(text.clone()),
            (_, &Value::Bool(value)) => Val::Bool(value),
            (_, &Value::I32(value)) => Val::S32(value),
            (_, &Value::I64(value)) => Val::S64(value),
            (_, &Value::U32(value)) => Val::U32(value),
            (_, &Value::U64(value)) => Val::U64(value),
            (_, &Value::F32(value)) => Val::Float32(value),
            (_, &Value::F64(value)) => Val::Float64(value),
            _ => return Err(mismatch()),
        })
    }

    fn lower_message(&self, message: &DynamicMessage) -> Result<Val> {
        match self {
            Self::Record(_, members) => {
                let fields = members.iter().map(|(name, m)| Ok((name.clone(), m.lower(message)?)));
                Ok(Val::Record(fields.collect::<Result<_>>()?))
            }
            Self::Json(_) => {
                json::encode_payload(message).map(Val::String).map_err(|e| e.to_string())
            }
            _ => Ok(Val::Enum("empty".to_owned())),
        }
    }

    fn lift(&self, val: Val) -> Result<Value> {
        Ok(match (self, val) {
            (Self::Empty(message), _) => Value::Message(DynamicMessage::new(message.clone())),
            (Self::Record(descriptor, members), Val::Record(fields)) => {
                let mut message = DynamicMessage::new(descriptor.clone());
                for ((_, member), (_, val)) in members.iter().zip(fields) {
                    if let Some((field, value)) = member.lift(val)? {
                        message.try_set_field(field, value).map_err(|error| error.to_string())?;
                    }
                }
                Value::Message(message)
            }
            (Self::Json(message), Val::String(text)) => Value::Message(
                json::decode_payload(message, text.as_bytes())
                    .map_err(|error| error.to_string())?,
            ),
            (Self::Enum(values, cases), Val::Enum(case)) => {
                let number = cases.iter().find(|(known, _)| *known == case).and_then(|case| case.1);
                let undefined = || format!("{} has no value `{case}`", values.full_name());
                Value::EnumNumber(number.ok_or_else(undefined)?)
            }
            (Self::Bytes, Val::List(bytes)) => {
                let byte = |val| if let Val::U8(byte) = val { Ok(byte) } else { Err(mismatch()) };
                Value::Bytes(bytes.into_iter().map(byte).collect::<Result<_>>()?)
            }
            (_, Val::String(text)) => Value::String(text),
            (_, Val::Bool(value)) => Value::Bool(value),
            (_, Val::S32(value)) => Value::I32(value),
            (_, Val::S64(value)) => Value::I64(value),
            (_, Val::U32(value)) => Value::U32(value),
            (_, Val::U64(value)) => Value::U64(value),
            (_, Val::Float32(value)) => Value::F32(value),
            (_, Val::Float64(value)) => Value::F64(value),
            _ => return Err(mismatch()),
        })
    }
}

impl Member {
    fn plan(name: &str, ty: &Type, message: &MessageDescriptor) -> Result<Self> {
        if let Some(oneof) =
            message.oneofs().find(|o| !o.is_synthetic() && wit::name(o.name()) == name)
        {
            return Self::plan_oneof(ty, oneof);
        }
        let field =
            message.fields().find(|field| wit::name(field.name()) == name).ok_or_else(|| {
                format!("the component has a field `{name}` that {} lacks", message.full_name())
            })?;
        let (kind, place) = (field.kind(), field.full_name());
        let (member, codec): (fn(_, _) -> _, _) = match (ty, &kind) {
            (_, Kind::Message(entry)) if field.is_map() => {
                let pair = match ty {
                    Type::List(list) => tuple(&list.ty()),
                    _ => Vec::new(),
                };
                let [key, value] = &pair[..] else { return Err(contradiction(place, "a map", ty)) };
                Codec::plan(key, &entry.map_entry_key_field().kind(), place)?;
                (Self::Map, Codec::plan(value, &entry.map_entry_value_field().kind(), place)?)
            }
            (Type::List(list), _) if field.is_list() => {
                (Self::List, Codec::plan(&list.ty(), &kind, place)?)
            }
            _ if field.is_list() => return Err(contradiction(place, "repeated", ty)),
            (Type::Option(option), _) if field.supports_presence() => {
                (Self::Optional, Codec::plan(&option.ty(), &kind, place)?)
            }
            _ if field.supports_presence() => return Err(contradiction(place, "optional", ty)),
            _ => (Self::Plain, Codec::plan(ty, &kind, place)?),
        };
        Ok(member(field, codec))
    }

    fn plan_oneof(ty: &Type, oneof: OneofDescriptor) -> Result<Self> {
        let inner = if let Type::Option(option) = ty { Some(option.ty()) } else { None };
        let Some(Type::Variant(variant)) = inner else {
            return Err(contradiction(oneof.full_name(), "a oneof", ty));
        };
        let cases = variant.cases().map(|case| {
            let field = oneof.fields().find(|field| wit::name(field.name()) == case.name);
            let field = field.ok_or_else(|| {
                format!("the component has a case `{}` that {} lacks", case.name, oneof.full_name())
            })?;
            let content = Content::plan(case.ty.as_ref(), &field.kind(), field.full_name())?;
            Ok((case.name.to_owned(), field, content))
        });
        let cases = cases.collect::<Result<_>>()?;
        Ok(Self::Oneof(oneof, cases))
    }

    fn lower(&self, message: &DynamicMessage) -> Result<Val> {
        Ok(match self {
            Self::Plain(field, codec) => codec.lower(&message.get_field(field))?,
            Self::Optional(field, codec) => {
                let value =
                    message.has_field(field).then(|| codec.lower(&message.get_field(field)));
                Val::Option(value.transpose()?.map(Box::new))
            }
            Self::List(field, codec) => {
                let list = message.get_field(field);
                let items = list.as_list().unwrap_or_default().iter().map(|item| codec.lower(item));
                Val::List(items.collect::<Result<_>>()?)
            }
            Self::Map(field, codec) => {
                let map = message.get_field(field);
                let mut entries: Vec<(&MapKey, _)> = map.as_map().into_iter().flatten().collect();
                entries.sort_by_key(|entry| entry.0);
                let pairs = entries.into_iter().map(|(key, value)| {
                    Ok(Val::Tuple(vec![
                        Codec::Scalar.lower(&key.clone().into())?,
                        codec.lower(value)?,
                    ]))
                });
                Val::List(pairs.collect::<Result<_>>()?)
            }
            Self::Oneof(oneof, cases) => {
                let Some(set) = oneof.fields().find(|field| message.has_field(field)) else {
                    return Ok(Val::Option(None));
                };
                let (case, _, content) = (cases.iter().find(|case| case.1 == set))
                    .ok_or_else(|| format!("the component has no case for {}", set.full_name()))?;
                let value =
                    content.is_present.then(|| content.codec.lower(&message.get_field(&set)));
                let variant = Val::Variant(case.clone(), value.transpose()?.map(Box::new));
                Val::Option(Some(Box::new(variant)))
            }
        })
    }

    fn lift(&self, val: Val) -> Result<Option<(&FieldDescriptor, Value)>> {
        Ok(Some(match (self, val) {
            (Self::Plain(field, codec), val) => (field, codec.lift(val)?),
            (_, Val::Option(None)) => return Ok(None),
            (Self::Optional(field, codec), Val::Option(Some(val))) => (field, codec.lift(*val)?),
            (Self::List(field, codec), Val::List(items)) => {
                let items = items.into_iter().map(|item| codec.lift(item));
                (field, Value::List(items.collect::<Result<_>>()?))
            }
            (Self::Map(field, codec), Val::List(pairs)) => {
                let entries = pairs.into_iter().map(|pair| {
                    let Val::Tuple(pair) = pair else { return Err(mismatch()) };
                    let [key, value] = pair.try_into().map_err(|_| mismatch())?;
                    let key = Codec::Scalar.lift(key)?.into_map_key().ok_or_else(mismatch)?;
                    Ok((key, codec.lift(value)?))
                });
                (field, Value::Map(entries.collect::<Result<_>>()?))
            }
            (Self::Oneof(_, cases), Val::Option(Some(variant))) => {
                let Val::Variant(name, val) = *variant else { return Err(mismatch()) };
                let (_, field, content) =
                    cases.iter().find(|case| case.0 == name).ok_or_else(mismatch)?;
                (field, content.lift(val.map(|val| *val))?)
            }
            _ => return Err(mismatch()),
        }))
    }
}

/// A tuple's types, or none if this is no tuple.
pub(crate) fn tuple(ty: &Type) -> Vec<Type> {
    if let Type::Tuple(tuple) = ty { tuple.types().collect() } else { Vec::new() }
}

pub(crate) fn mismatch() -> String {
    "a value does not have the type that stagehost:stage gives it".to_owned()
}

fn contradiction(place: &str, expected: &str, found: &Type) -> String {
    let found = format!("{found:?}").to_lowercase();
    let found = found.split('(').next().unwrap_or_default();
    format!("{place} is {expected} in the contract but {found} in the component")
}
