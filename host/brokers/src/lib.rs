//! Carries messages to and from outside systems. It knows nothing of the store or of stages.
//!
//! A [`Transport`] opens connections, each a [`Broker`], and an [`Encoder`] says what the bytes look
//! like. Neither retries anything: the engine drops a connection that fails, and opens another.

pub mod amqp;
pub mod channel;
pub mod encoding;
pub mod redis;
pub mod webhook;

use std::collections::BTreeMap;
use std::error::Error;

pub use async_trait::async_trait;
pub use encoding::Encoder;

/// The most parcels that are handled together.
pub const BATCH: usize = 1024;

/// A batch ends once it has this many bytes.
pub const BATCH_BYTES: usize = 8 << 20;

/// The labels that the host gives every message. Any other is the message's metadata.
pub mod label {
    pub const PREFIX: &str = "stagehost-";
    pub const TOPIC: &str = "stagehost-topic";
    pub const SCOPE: &str = "stagehost-scope";
    pub const PARTITION: &str = "stagehost-partition";
    /// It grows within a partition, so a receiver can put messages back in order.
    pub const OFFSET: &str = "stagehost-offset";
    /// The name of the payload's message, as an envelope gives it.
    pub const TYPE: &str = "stagehost-type";
    /// The metadata that names a message's place in a trace, as W3C Trace Context has it.
    pub const TRACE: &str = "traceparent";
}

/// A message on its way. Each transport carries the body, and as much of the rest as it can.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Parcel {
    /// The same on every repeat.
    pub id: Option<String>,
    pub body: Vec<u8>,
    pub content_type: String,
    pub labels: BTreeMap<String, String>,
    pub created_at_ms: i64,
    /// Why what arrived is no usable message.
    pub defect: Option<String>,
}

/// What became of a parcel that was submitted.
#[derive(Clone, Debug, PartialEq)]
pub enum Receipt {
    /// The other side has it, as durably as it is set up to.
    Taken,
    /// Its turn did not come.
    NotTried,
    /// The connection or the whole receiver failed. The parcel may or may not have arrived.
    Away(Away),
    /// This one was refused for now.
    Transient(String),
    /// This one will always be refused.
    Fatal(String),
}

/// The connection is of no more use.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Away(pub String);

/// One connection, for sending or for receiving.
#[async_trait]
pub trait Broker: Send {
    /// Sends the parcels of each partition in order. Returns a receipt for each.
    async fn submit(&mut self, parcels: &[Parcel]) -> Vec<Receipt>;

    /// Waits for at least one parcel. They come again, on another connection, unless they are
    /// acknowledged. If it is cancelled, only `shut_down` may follow.
    async fn receive(&mut self) -> Result<Vec<Parcel>, Away>;

    /// Settles what the last `receive` returned.
    async fn acknowledge(&mut self) -> Result<(), Away>;

    /// Gives back whatever is not acknowledged, and waits for that.
    async fn shut_down(self: Box<Self>);
}

#[async_trait]
pub trait Transport: Send + Sync {
    async fn connect(&self) -> Result<Box<dyn Broker>, Away>;

    /// Whether each host has a source of its own. Otherwise one host at a time receives.
    fn is_local(&self) -> bool {
        false
    }
}

impl Parcel {
    pub fn of(body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..Self::default() }
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels.get(name).map(String::as_str)
    }
}

impl Away {
    /// Libraries keep the telling words at the end of the chain.
    fn of(error: impl Error + 'static) -> Self {
        let chain = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
        let (first, last) = (error.to_string(), chain.last().map(ToString::to_string));
        Self(match last.filter(|last| !first.contains(last)) {
            Some(last) => format!("{first}: {last}"),
            None => first,
        })
    }
}

/// The same receipt for all of a batch.
fn for_all(parcels: &[Parcel], result: Result<(), Away>) -> Vec<Receipt> {
    vec![result.map_or_else(Receipt::Away, |()| Receipt::Taken); parcels.len()]
}
