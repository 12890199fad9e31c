//! Every policy on one workload.

use serde::Serialize;

use crate::{Estimate, Rival, Runs, Stagehost, Workload};

pub const OURS: &str = "Stagehost";

/// Means over the seeds, of the fields of [`crate::Run`].
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub policy: &'static str,
    pub settings: String,
    pub workers: usize,
    pub is_unbounded: bool,
    pub turnaround_p50: f64,
    pub turnaround_p95: f64,
    pub delay_p50: f64,
    pub delay_p95: Estimate,
    pub rejection_p95: f64,
    pub landed_per_hour: f64,
    pub worker_minutes_per_landed: f64,
    pub good_rejected: f64,
    pub red_tips: f64,
}

/// Ours first.
pub fn compare(workloads: &[Workload], workers: usize, max_batch: usize, retries: u32) -> Vec<Row> {
    let own = Runs::of(workloads, workers, |workload| {
        Box::new(Stagehost::new(workload, workers, max_batch, retries))
    });
    let rival = |rival| {
        let (rival, runs, settings) = Rival::best_of(&[rival], workloads, workers);
        Row::new(rival.name(), settings, workers, &runs)
    };
    let own = Row::new(OURS, format!("max_batch {max_batch}, retries {retries}"), workers, &own);
    [own].into_iter().chain(Rival::ALL.map(rival)).collect()
}

impl Row {
    pub(crate) fn new(policy: &'static str, settings: String, workers: usize, runs: &Runs) -> Self {
        Self {
            policy,
            settings,
            workers,
            is_unbounded: runs.is_unbounded(),
            turnaround_p50: runs.mean(|run| run.turnaround_p50).value,
            turnaround_p95: runs.mean(|run| run.turnaround_p95).value,
            delay_p50: runs.mean(|run| run.delay_p50).value,
            delay_p95: runs.mean(|run| run.delay_p95),
            rejection_p95: runs.mean(|run| run.rejection_p95).value,
            landed_per_hour: runs.mean(|run| run.landed_per_hour).value,
            worker_minutes_per_landed: runs.mean(|run| run.worker_minutes_per_landed).value,
            good_rejected: runs.mean(|run| run.good_rejected).value,
            red_tips: runs.mean(|run| run.red_tips).value,
        }
    }
}
