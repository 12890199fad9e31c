//! Finds the reminders that the happy path has left: after a crash, an outage or a refusal.
//!
//! The ids' keyspace is cut into a range for each shard of the pipeline, so the shards' leases are the
//! sweeper's too. They are no lock: at worst a reminder is sent twice, under the same id.

use std::sync::Arc;
use std::time::Duration;

use stagehost_brokers::BATCH;
use stagehost_store::{Reminder, ShardId};
use tokio::time::Instant;

use super::link::Wired;
use crate::cluster::SHARDS;
use crate::tenure::{Halt, Tenure};

/// From the end of one pass to the next. A pass that found much to skip waits longer.
const BETWEEN_PASSES: Duration = Duration::from_secs(1);

/// A pass reads past every fresh reminder, and nothing is sent meanwhile. So after one that found none
/// stale, a backlog on the happy path puts the next off by this much.
const BEHIND_BACKLOG: Duration = Duration::from_secs(9);

pub(super) struct Sweeper {
    pub due: Instant,
    pipeline: Arc<str>,
    class: Arc<str>,
    /// What is left of this pass, last first.
    spans: Vec<[String; 2]>,
    had_last_turn: bool,
    /// In this pass, or else in the last.
    has_found_any: bool,
}

impl Sweeper {
    pub fn new(Wired { registry, wiring, .. }: &Wired) -> Self {
        let (pipeline, class) = (registry.name.clone(), wiring.name.clone());
        Self {
            due: Instant::now(),
            pipeline,
            class,
            spans: Vec::new(),
            had_last_turn: false,
            has_found_any: true,
        }
    }

    /// While both have work, it takes turns with the happy path. `waiting` is how much that has at hand.
    pub fn has_turn(&mut self, waiting: usize) -> bool {
        let is_put_off = waiting >= BATCH && self.spans.is_empty() && !self.has_found_any;
        let due = if is_put_off { self.due + BEHIND_BACKLOG } else { self.due };
        self.had_last_turn = due <= Instant::now() && (waiting == 0 || !self.had_last_turn);
        self.had_last_turn
    }

    /// The next few stale reminders, if there are any.
    pub async fn step(&mut self, tenure: &Tenure) -> Result<Vec<Arc<Reminder>>, Halt> {
        if self.spans.is_empty() {
            self.spans = spans(|number| {
                tenure.shard(&ShardId { pipeline: self.pipeline.clone(), number }).is_some()
            });
            self.has_found_any = false;
            // What has been sent must be gone.
            tenure.committer.flush().await?;
        }
        let (started, mut stale) = (Instant::now(), Vec::new());
        if let Some([after, before]) = self.spans.pop() {
            let (of, now_ms) = ((&self.pipeline, &self.class), tenure.shared.clock.now_ms());
            let page = tenure
                .shared
                .store
                .stale_reminders(of, [&after, &before], now_ms, BATCH as u32)
                .await?;
            self.spans.extend(
                page.rows.last().filter(|_| !page.is_last).map(|last| [last.id.clone(), before]),
            );
            stale = page.rows;
            self.has_found_any |= !stale.is_empty();
        }
        if self.spans.is_empty() {
            self.due = Instant::now() + BETWEEN_PASSES.max(started.elapsed() * 10);
        }
        Ok(stale.into_iter().map(Arc::new).collect())
    }
}

/// The bounds of each run of leased ranges, last first. A bound is shorter than any id, and so is none.
fn spans(is_leased: impl Fn(u32) -> bool) -> Vec<[String; 2]> {
    let bound = |number| {
        if number == SHARDS { "g".to_owned() } else { format!("{:02x}", number * 256 / SHARDS) }
    };
    let leased: Vec<_> = (0..SHARDS).filter(|&number| is_leased(number)).collect();
    let runs = leased.chunk_by(|a, b| a + 1 == *b).rev();
    runs.map(|run| [bound(run[0]), bound(run[run.len() - 1] + 1)]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_id_lies_in_exactly_one_hosts_spans() {
        let mut random = fastrand::Rng::with_seed(1);
        for hosts in 1..6 {
            let owners: Vec<_> = (0..SHARDS).map(|_| random.u32(..hosts)).collect();
            let all: Vec<_> = (0..hosts)
                .flat_map(|host| spans(|number| owners[number as usize] == host))
                .collect();
            for id in (0..=255)
                .flat_map(|first| ["0", "f"].map(|rest| format!("{first:02x}{}", rest.repeat(30))))
            {
                assert_eq!(
                    all.iter().filter(|[after, before]| *after < id && id < *before).count(),
                    1,
                    "{id}"
                );
            }
        }
    }
}
