//! What this host has done since it started, for metrics.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use prometheus_client::metrics::histogram::Histogram;

use crate::Engine;

/// What came of a delivery or a call.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Done,
    Held,
    Rejected,
    /// It trapped, or broke a limit.
    Failed,
}

#[derive(Clone)]
pub struct StageMeter {
    counts: Arc<[AtomicU64; 4]>,
    pub seconds: Histogram,
}

impl Ending {
    pub const ALL: [Self; 4] = [Self::Done, Self::Held, Self::Rejected, Self::Failed];

    pub fn word(self) -> &'static str {
        ["done", "held", "rejected", "failed"][self as usize]
    }
}

impl Default for StageMeter {
    fn default() -> Self {
        Self { counts: Arc::default(), seconds: seconds() }
    }
}

impl StageMeter {
    pub fn count(&self, ending: Ending) -> u64 {
        self.counts[ending as usize].load(Relaxed)
    }

    pub(crate) fn add(&self, ending: Ending, took: Duration) {
        self.counts[ending as usize].fetch_add(1, Relaxed);
        self.seconds.observe(took.as_secs_f64());
    }
}

/// For anything from a delivery that only computes to one that waits on a remote.
pub fn seconds() -> Histogram {
    Histogram::new([0.0001, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0])
}

impl Engine {
    pub fn commit_seconds(&self) -> Histogram {
        self.shared.commit_seconds.clone()
    }
}
