//! Contracts and pipelines: which message a topic carries, how it is written as JSON, who reads it,
//! and what it looks like in WIT. Nothing here does I/O.

mod bridges;
mod contract;
pub mod json;
mod manifest;
mod problems;
mod registry;
mod routes;
mod routing;
pub mod wit;

pub use bridges::BridgeWiring;
pub use contract::Contract;
pub use manifest::{
    BridgeManifest, Capability, Definition, Expiry, Manifest, Periodic, Retry, StageManifest,
};
pub use problems::{Problems, suggest};
pub use registry::{
    FAILED_IN_BRIDGE, FAILED_IN_ROUTING, Registry, StageWiring, Topic, TopicId, no_stage,
};
pub use routes::{Destination, Route};
pub use routing::{Binding, Consumer, Exchange, ExchangeType, Unmatched};

/// Added to a topic's key, and to its name, for its dead letters.
pub const DEAD_LETTER_SUFFIX: &str = "_dlq";
