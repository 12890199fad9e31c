//! The fixed types of the stage interface, to and from the dynamic values that carry them.

use prost_reflect::DynamicMessage;
use stagehost_contract::TopicId;
use wasmtime::component::Val;

use crate::codec::mismatch;
use crate::{Call, Code, Delivery, Envelope, Failure, Rejection, Status, Subject};

/// A stage's answer to a delivery.
pub enum Decision {
    /// An ack is this with no publishes.
    Publish(Vec<Outgoing>),
    Hold {
        delay_ms: u32,
        reason: String,
        publishes: Vec<Outgoing>,
    },
    Reject(Rejection),
}

pub struct Outgoing {
    pub topic: TopicId,
    pub payload: DynamicMessage,
    pub envelope: Envelope,
}

/// A stage's answer to a call that succeeded.
pub struct Reply {
    pub response: DynamicMessage,
    pub publishes: Vec<Outgoing>,
}

pub(crate) trait Lower {
    fn lower(self) -> Val;
}

pub(crate) trait Lift: Sized {
    fn lift(val: Val) -> Result<Self, String>;
}

/// A record's values, in the order of its fields.
pub(crate) fn fields<const N: usize>(val: Val) -> Result<[Val; N], String> {
    let values: Vec<Val> = match val {
        Val::Record(fields) => fields.into_iter().map(|(_, val)| val).collect(),
        Val::Tuple(values) => values,
        _ => Vec::new(),
    };
    values.try_into().map_err(|_| mismatch())
}

macro_rules! scalars {
    ($($ty:ty => $case:ident),*) => {$(
        impl Lower for $ty {
            fn lower(self) -> Val {
                Val::$case(self)
            }
        }

        impl Lift for $ty {
            fn lift(val: Val) -> Result<Self, String> {
                if let Val::$case(value) = val { Ok(value) } else { Err(mismatch()) }
            }
        }
    )*};
}

macro_rules! lower_records {
    ($($ty:ident { $($field:ident),* })*) => {$(
        impl Lower for $ty {
            fn lower(self) -> Val {
                Val::Record(vec![$((stringify!($field).replace('_', "-"), self.$field.lower())),*])
            }
        }
    )*};
}

macro_rules! lift_records {
    ($($ty:ident { $($field:ident),* })*) => {$(
        impl Lift for $ty {
            fn lift(val: Val) -> Result<Self, String> {
                let [$($field),*] = fields(val)?;
                Ok(Self { $($field: Lift::lift($field)?),* })
            }
        }
    )*};
}

scalars!(bool => Bool, u32 => U32, i64 => S64, String => String);

lower_records! {
    Delivery { scope, topic, partition, id, offset, attempt, is_repeat, published_at_ms, now_ms, metadata, failure }
    Failure { stage, attempts, failed_at_ms, reason, subjects, detail }
    Subject { kind, id }
    Call { scope, now_ms, host }
}

lift_records! {
    Envelope { scope, partition, id, delay_ms, metadata }
    Rejection { reason, retry, subjects, detail }
    Subject { kind, id }
    Status { code, message, details }
}

impl<T: Lower> Lower for Option<T> {
    fn lower(self) -> Val {
        Val::Option(self.map(|value| Box::new(value.lower())))
    }
}

impl<T: Lift> Lift for Option<T> {
    fn lift(val: Val) -> Result<Self, String> {
        let Val::Option(value) = val else { return Err(mismatch()) };
        value.map(|value| T::lift(*value)).transpose()
    }
}

impl<T: Lower> Lower for Vec<T> {
    fn lower(self) -> Val {
        Val::List(self.into_iter().map(T::lower).collect())
    }
}

impl<T: Lift> Lift for Vec<T> {
    fn lift(val: Val) -> Result<Self, String> {
        let Val::List(items) = val else { return Err(mismatch()) };
        items.into_iter().map(T::lift).collect()
    }
}

impl Lower for (String, String) {
    fn lower(self) -> Val {
        Val::Tuple(vec![self.0.lower(), self.1.lower()])
    }
}

impl Lift for (String, String) {
    fn lift(val: Val) -> Result<Self, String> {
        let [first, second] = fields(val)?;
        Ok((Lift::lift(first)?, Lift::lift(second)?))
    }
}

impl Lift for Code {
    fn lift(val: Val) -> Result<Self, String> {
        let Val::Enum(case) = val else { return Err(mismatch()) };
        Ok(match case.as_str() {
            "cancelled" => Self::Cancelled,
            "invalid-argument" => Self::InvalidArgument,
            "deadline-exceeded" => Self::DeadlineExceeded,
            "not-found" => Self::NotFound,
            "already-exists" => Self::AlreadyExists,
            "permission-denied" => Self::PermissionDenied,
            "resource-exhausted" => Self::ResourceExhausted,
            "failed-precondition" => Self::FailedPrecondition,
            "aborted" => Self::Aborted,
            "out-of-range" => Self::OutOfRange,
            "unimplemented" => Self::Unimplemented,
            "internal" => Self::Internal,
            "unavailable" => Self::Unavailable,
            "data-loss" => Self::DataLoss,
            "unauthenticated" => Self::Unauthenticated,
            _ => Self::Unknown,
        })
    }
}
