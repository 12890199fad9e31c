//! Scopes, delivery, commit and swap. It knows no merge queue.
//!
//! Each scope is run by one task ([`scope`]) on the host that has leased its shard ([`cluster`]). The task
//! hands published messages on in memory and passes every delivery's changes to one [`committer`]. Both
//! belong to a [`tenure`], which is thrown away whole, and begun again from the database, whenever the
//! store fails, the leases lapse or the wiring changes. A stage's version changes without that: see
//! [`swap`].

mod access;
pub mod bridge;
mod cache;
mod calls;
mod census;
mod clock;
pub mod cluster;
mod committer;
mod discovery;
mod engine;
mod expiry;
mod inspection;
mod memory;
mod message;
pub mod meters;
mod outcome;
mod pauses;
mod pipeline;
pub mod replay;
mod retention;
mod scope;
mod shard;
mod state;
pub mod swap;
mod tenure;
pub mod trace;
mod transaction;

pub use access::{Audited, Credentials};
pub use census::Counted;
pub use clock::time_of;
pub use engine::Engine;
pub use message::is_key;
pub use pipeline::{Pipeline, Wiring};
pub use scope::{Repair, Repaired};
use stagehost_contract::Problems;
use stagehost_runtime::Status;

/// Why a caller's request came to nothing.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    /// Trying again later may work.
    #[error("{0}")]
    Unavailable(String),
    #[error("the database failed: {0}")]
    Store(stagehost_store::Error),
    /// Nothing was done, and it will work once fewer calls wait.
    #[error("{0}; slow down, and try again")]
    Busy(String),
    /// Nothing was done.
    #[error("the daemon is shutting down; try again")]
    ShuttingDown,
    /// Nothing was done, and another host may do it.
    #[error("{0}")]
    Elsewhere(cluster::Wanted),
    /// Components or wiring have mistakes.
    #[error("{0}")]
    Refused(Problems),
    #[error("{0}")]
    Unimplemented(String),
    /// The stage gave no answer.
    #[error("{0}")]
    Failed(String),
    /// The stage's own answer.
    #[error("{}", .0.message)]
    Status(Status),
}

impl Error {
    /// Another host changed the versions first.
    fn is_conflict(&self) -> bool {
        matches!(self, Self::Store(stagehost_store::Error::Outdated))
    }
}

impl From<stagehost_store::Error> for Error {
    fn from(error: stagehost_store::Error) -> Self {
        Self::Store(error)
    }
}

impl From<Problems> for Error {
    fn from(problems: Problems) -> Self {
        Self::Refused(problems)
    }
}
