//! Merge queues on virtual time. `docs/simulator.md` gives the method.

mod chart;
mod compare;
pub mod grid;
mod measure;
mod rivals;
mod stagehost;
mod workload;
mod world;

pub use chart::chart;
pub use compare::{OURS, Row, compare};
pub use measure::{Estimate, Run, Runs, percentile};
pub use rivals::Rival;
pub use stagehost::Stagehost;
pub use workload::{
    Arrivals, BatchTime, Change, ChangeId, HOUR_MS, MINUTE_MS, Synthetic, Workload, pairs_in_flight,
};
pub use world::{BuildId, Policy, World};
