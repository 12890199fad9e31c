//! The workloads that policies are compared on, and the sample of them that is reported.

use std::fmt;

use merge_queue_model::Settings;
use serde::Serialize;

use crate::{Arrivals, BatchTime, Estimate, OURS, Rival, Row, Runs, Stagehost, Synthetic};

const SAMPLE_SEED: u64 = 1;
const REPORTED: usize = 60;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Cell {
    pub workload: Synthetic,
    /// Workers, as a multiple of the offered load.
    pub supply: f64,
}

/// The report set. It is fixed, and `report-set.txt` lists it.
pub fn reported() -> Vec<Cell> {
    shuffled().drain(..REPORTED).collect()
}

/// Every other cell, in random order. The scheduler is tuned on these.
pub fn for_tuning() -> Vec<Cell> {
    shuffled().split_off(REPORTED)
}

fn shuffled() -> Vec<Cell> {
    use Arrivals::{Burst, Daily, Steady};

    let arrivals = [Steady(15.0), Steady(60.0), Steady(300.0), Daily(60.0), Burst(15.0)];
    let cell = |mut index: usize| {
        let mut digit = |base| (index % base, index /= base).0;
        let workload = Synthetic {
            arrivals: arrivals[digit(5)],
            median_minutes: [10.0, 30.0][digit(2)],
            batch_time: [BatchTime::Slowest, BatchTime::Lanes][digit(2)],
            bad: [0.02, 0.05, 0.1, 0.2][digit(4)],
            flaky: [0.0, 0.02, 0.1][digit(3)],
            pairs: 0.04,
            has_lanes: digit(2) == 1,
        };
        Cell { workload, supply: [0.5, 1.0, 2.0, 4.0][digit(4)] }
    };
    let mut cells: Vec<_> = (0..5 * 2 * 2 * 4 * 3 * 2 * 4).map(cell).collect();
    fastrand::Rng::with_seed(SAMPLE_SEED).shuffle(&mut cells);
    cells
}

/// How a cell came out.
pub struct Score {
    pub own: Row,
    pub rival: Row,
    /// For each seed, the logarithm of our p95 delay over the rival's; or, if its queue grows without
    /// bound, of its throughput over ours.
    pub log_ratios: Vec<f64>,
    /// The same ratio for a scheduler that knows every outcome.
    pub all_knowing: f64,
}

impl Score {
    pub fn ratio(&self) -> Estimate {
        Estimate::of(self.log_ratios.iter().copied()).exp()
    }
}

impl Cell {
    /// With the settings that `stagehost init` writes.
    pub fn score(&self, seeds: u64) -> Score {
        let (workloads, workers) =
            (Vec::from_iter((0..seeds).map(|seed| self.workload.workload(seed))), self.workers());
        let ours = |workload: &_| {
            Box::new(Stagehost::new(
                workload,
                workers,
                Settings::GOOD_MAX_BATCH,
                Settings::GOOD_RETRIES,
            )) as _
        };
        let (own, (name, rival, settings)) = rayon::join(
            || Runs::of(&workloads, workers, ours),
            || Rival::best_of(&Rival::ALL, &workloads, workers),
        );
        let foreseen: Vec<_> = workloads.iter().map(|workload| workload.foreseen()).collect();
        let all_knowing = Rival::best_of(&[Rival::FullChain], &foreseen, workers).1;
        Score {
            log_ratios: own.against(&rival),
            all_knowing: Estimate::of(all_knowing.against(&rival)).value.exp(),
            own: Row::new(OURS, String::new(), workers, &own),
            rival: Row::new(name.name(), settings, workers, &rival),
        }
    }

    pub fn workers(&self) -> usize {
        (self.supply * self.workload.offered_load()).round().max(1.0) as usize
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Synthetic { arrivals, median_minutes, batch_time, bad, flaky, has_lanes, .. } =
            self.workload;
        let lanes = match (has_lanes, batch_time) {
            (false, _) => "one lane",
            (true, BatchTime::Slowest) => "lanes",
            (true, BatchTime::Lanes) => "lanes that add time",
        };
        let (supply, [bad, flaky]) =
            (self.supply, [bad, flaky].map(|share| (share * 100.0).round()));
        write!(
            f,
            "{arrivals}, {median_minutes} min, {supply}x, {bad} % bad, {flaky} % flaky, {lanes}"
        )
    }
}
