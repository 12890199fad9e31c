//! The merge queue's records and rules. There is no I/O here, so the same code runs in the stages
//! and natively.
//!
//! Each request waits in a [`Batch`]. The [`scheduler`] funds paths: guesses about which requests
//! will land together. Each becomes a [`Candidate`], a real commit that CI builds. The rules in
//! [`verdict`] then say what a result proves, and are applied again by stages that the scheduler
//! cannot replace.

mod branch;
mod candidate;
mod forge;
mod freeze;
pub mod ids;
mod lanes;
pub mod markers;
mod records;
pub mod scheduler;
mod scorer;
mod settings;
mod summary;
pub mod uri;
pub mod verdict;

pub use branch::{Branch, Mode, Red};
pub use candidate::{Blame, Candidate, CandidateId, CandidateState, Path, PathSet};
pub use forge::{Actions, Forge, ForgeType, WriteLimit};
pub use freeze::{Freeze, Frozen};
pub use lanes::{Footprint, Lanes};
pub use records::{
    Batch, BatchState, Build, BuildStatus, Change, Detail, Landing, Priority, Request,
    RequestState, Strategy,
};
pub use scorer::Scorer;
pub use settings::{Hosted, Settings};
pub use summary::{Entry, Summary, Terms, is_terminal};

/// The fields of a shared record that this version does not know. They are written back as they were
/// read, so that rolling a stage back loses nothing that a newer one stored.
pub type Unknown = serde_json::Map<String, serde_json::Value>;
