//! The changes that arrive, and the truth about them. No policy sees the truth.

use std::f64::consts::TAU;
use std::fmt;
use std::ops::Range;

use fastrand::Rng;
use serde::Serialize;

pub const MINUTE_MS: f64 = 60_000.0;
pub const HOUR_MS: f64 = 60.0 * MINUTE_MS;

/// A synthetic run has this many equal periods. The first warms up, and the last lets changes end.
const PERIODS: usize = 5;

const SIGMA: f64 = 0.5;
const BURST: usize = 50;
const BURST_PERIOD_MS: f64 = 8.0 * HOUR_MS;
const DAILY_SWING: f64 = 0.8;
const SHARE_WITH_TWO_LANES: f64 = 0.25;

/// A change's place in the order of arrival.
pub type ChangeId = usize;

#[derive(Clone, Debug, Default)]
pub struct Change {
    pub arrival_ms: i64,
    pub build_ms: i64,
    pub is_bad: bool,
    /// Never empty.
    pub lanes: Vec<u32>,
    /// The changes that it fails together with.
    pub foes: Vec<ChangeId>,
}

#[derive(Clone, Debug, Default)]
pub struct Workload {
    /// In the order of arrival.
    pub changes: Vec<Change>,
    /// The share of builds that fail for no reason.
    pub flaky: f64,
    pub batch_time: BatchTime,
    /// Keys the flakes.
    pub seed: u64,
    /// The arrivals that are measured.
    pub measured_ms: Range<i64>,
    pub end_ms: i64,
    /// A policy plans at most this often, as wake-ups collapse in the daemon.
    pub tick_ms: i64,
}

/// How long a build of several changes that have not landed takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum BatchTime {
    #[default]
    Slowest,
    /// The slowest, and a tenth more for each lane after the first.
    Lanes,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Arrivals {
    /// Poisson, at this many an hour.
    Steady(f64),
    /// A sine wave that peaks at this many an hour, and falls to a ninth of it.
    Daily(f64),
    /// Steady, and 50 at once every eight hours.
    Burst(f64),
}

/// Makes a workload for each seed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Synthetic {
    pub arrivals: Arrivals,
    pub median_minutes: f64,
    pub batch_time: BatchTime,
    /// These three are shares.
    pub bad: f64,
    pub flaky: f64,
    /// Of the pairs that share a lane, where one arrives within the other's own build time.
    pub pairs: f64,
    /// Zipf-distributed, so that about half the changes overlap one in flight.
    pub has_lanes: bool,
}

impl Arrivals {
    pub fn mean_per_hour(self) -> f64 {
        match self {
            Self::Steady(rate) => rate,
            Self::Daily(peak) => peak / (1.0 + DAILY_SWING),
            Self::Burst(rate) => rate + BURST as f64 * HOUR_MS / BURST_PERIOD_MS,
        }
    }

    fn times(self, end_ms: f64, random: &mut Rng) -> Vec<i64> {
        let (Self::Steady(rate) | Self::Daily(rate) | Self::Burst(rate)) = self;
        let (mut times, mut now_ms) = (Vec::new(), 0.0);
        loop {
            now_ms -= (1.0 - random.f64()).ln() * HOUR_MS / rate;
            if now_ms >= end_ms {
                break;
            }
            let wave = 1.0 - DAILY_SWING * (TAU * now_ms / (24.0 * HOUR_MS)).cos();
            if !matches!(self, Self::Daily(_)) || random.f64() < wave / (1.0 + DAILY_SWING) {
                times.push(now_ms as i64);
            }
        }
        if matches!(self, Self::Burst(_)) {
            let at = |period| ((period as f64 + 0.25) * BURST_PERIOD_MS) as i64;
            times.extend((0..PERIODS).flat_map(|period| [at(period); BURST]));
            times.sort_unstable();
        }
        times
    }
}

impl Synthetic {
    /// The workers that it would keep busy with one build for each change.
    pub fn offered_load(&self) -> f64 {
        self.arrivals.mean_per_hour() * self.median_minutes / 60.0 * (SIGMA * SIGMA / 2.0).exp()
    }

    pub fn run_ms(&self) -> f64 {
        let period_ms = match self.arrivals {
            Arrivals::Steady(rate) => {
                (8.0 * self.median_minutes * MINUTE_MS).max(120.0 * HOUR_MS / rate)
            }
            Arrivals::Daily(_) => 24.0 * HOUR_MS,
            Arrivals::Burst(_) => BURST_PERIOD_MS,
        };
        PERIODS as f64 * period_ms
    }

    pub fn workload(&self, seed: u64) -> Workload {
        let (mut random, median_ms) = (Rng::with_seed(seed), self.median_minutes * MINUTE_MS);
        let (end_ms, period_ms) = (self.run_ms(), self.run_ms() / PERIODS as f64);
        let lanes =
            if self.has_lanes { Zipf::half_overlapping(self.offered_load()) } else { Zipf::of(1) };
        let change = |arrival_ms| {
            let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (TAU * random.f64()).cos();
            let count = 1 + usize::from(random.f64() < SHARE_WITH_TWO_LANES);
            let mut lanes: Vec<_> = (0..count).map(|_| lanes.draw(&mut random)).collect();
            lanes.dedup();
            let build_ms = (median_ms * (SIGMA * normal).exp()) as i64;
            Change {
                arrival_ms,
                build_ms,
                is_bad: random.f64() < self.bad,
                lanes,
                foes: Vec::new(),
            }
        };
        let times = self.arrivals.times(end_ms, &mut Rng::with_seed(!seed));
        let mut changes: Vec<_> = times.into_iter().map(change).collect();
        for (one, other) in pairs_in_flight(&changes) {
            if random.f64() < self.pairs {
                changes[one].foes.push(other);
                changes[other].foes.push(one);
            }
        }
        Workload {
            changes,
            flaky: self.flaky,
            batch_time: self.batch_time,
            seed,
            measured_ms: period_ms as i64..(end_ms - period_ms) as i64,
            end_ms: end_ms as i64,
            tick_ms: (median_ms / 60.0) as i64,
        }
    }
}

/// Those that share a lane. Going by their own build times makes them the same for every policy.
pub fn pairs_in_flight(changes: &[Change]) -> Vec<(ChangeId, ChangeId)> {
    let pairs_of = |(one, first): (usize, &Change)| {
        let later = changes.iter().enumerate().skip(one + 1);
        let later =
            later.take_while(|(_, other)| other.arrival_ms < first.arrival_ms + first.build_ms);
        later
            .filter(|(_, other)| first.overlaps(other))
            .map(|(other, _)| (one, other))
            .collect::<Vec<_>>()
    };
    changes.iter().enumerate().flat_map(pairs_of).collect()
}

impl Change {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.lanes.iter().any(|lane| other.lanes.contains(lane))
    }
}

impl Workload {
    /// Each change comes with whether it is in every lane. A build time of zero is unknown, and is drawn
    /// from the others.
    pub fn recorded(mut changes: Vec<(Change, bool)>, flaky: f64, seed: u64) -> Self {
        changes.sort_by_key(|(change, _)| change.arrival_ms);
        let mut lanes: Vec<u32> =
            changes.iter().flat_map(|(change, _)| change.lanes.clone()).collect();
        lanes.sort_unstable();
        lanes.dedup();
        let times: Vec<_> =
            changes.iter().map(|(change, _)| change.build_ms).filter(|&own| own > 0).collect();
        let (mut random, start_ms) =
            (Rng::with_seed(seed), changes.first().map_or(0, |(first, _)| first.arrival_ms));
        let mut spare = lanes.len() as u32..;
        for (change, is_in_every_lane) in &mut changes {
            change.arrival_ms -= start_ms;
            change.build_ms = Some(change.build_ms)
                .filter(|&own| own > 0)
                .or_else(|| random.choice(&times).copied())
                .unwrap_or(1);
            change
                .lanes
                .iter_mut()
                .for_each(|own| *own = lanes.partition_point(|other| other < own) as u32);
            if change.lanes.is_empty() && !*is_in_every_lane {
                change.lanes.extend(spare.next());
            }
        }
        let spread = |(change, is_in_every_lane): (Change, bool)| {
            if is_in_every_lane {
                Change { lanes: (0..spare.start.max(1)).collect(), ..change }
            } else {
                change
            }
        };
        let mut workload = Self {
            changes: changes.into_iter().map(spread).collect(),
            flaky,
            seed,
            ..Self::default()
        };
        let (span_ms, build_ms) = (
            workload.changes.last().map_or(0, |last| last.arrival_ms) + 1,
            workload.mean_build_ms(),
        );
        (workload.measured_ms, workload.tick_ms) = (0..span_ms, build_ms / 60);
        // Time for the last to end, even if all came at once.
        workload.end_ms = span_ms + (span_ms / 4).max(100 * build_ms);
        workload
    }

    /// What is left for a scheduler that knows every outcome: it rejects for free, and no build fails.
    pub fn foreseen(&self) -> Self {
        let mut lands = Vec::new();
        for change in &self.changes {
            lands.push(
                !change.is_bad && change.foes.iter().all(|&foe| lands.get(foe) != Some(&true)),
            );
        }
        let landing = self.changes.iter().zip(lands).filter(|(_, lands)| *lands);
        let changes =
            landing.map(|(change, _)| Change { foes: Vec::new(), ..change.clone() }).collect();
        Self { changes, flaky: 0.0, ..self.clone() }
    }

    /// The workers that it would keep busy with one build for each change.
    pub fn offered_load(&self) -> f64 {
        let measured =
            self.changes.iter().filter(|change| self.measured_ms.contains(&change.arrival_ms));
        let span_ms = (self.measured_ms.end - self.measured_ms.start).max(self.mean_build_ms());
        measured.map(|change| change.build_ms).sum::<i64>() as f64 / span_ms.max(1) as f64
    }

    pub fn lane_count(&self) -> usize {
        self.changes
            .iter()
            .flat_map(|change| &change.lanes)
            .max()
            .map_or(1, |&last| last as usize + 1)
    }

    pub fn mean_build_ms(&self) -> i64 {
        self.changes.iter().map(|change| change.build_ms).sum::<i64>()
            / self.changes.len().max(1) as i64
    }
}

/// Running totals of the lanes' weights.
struct Zipf(Vec<f64>);

impl Zipf {
    fn of(lanes: usize) -> Self {
        let add = |total: &mut f64, rank| {
            *total += 1.0 / rank as f64;
            Some(*total)
        };
        Self((1..=lanes).scan(0.0, add).collect())
    }

    fn half_overlapping(in_flight: f64) -> Self {
        let overlapping = |lanes: usize| {
            let (total, draws) =
                (Self::of(lanes).0[lanes - 1], in_flight * (1.0 + SHARE_WITH_TWO_LANES));
            let shares = (1..=lanes).map(|rank| 1.0 / (rank as f64 * total));
            let alone: f64 = shares.map(|share| share * (-draws * share).exp()).sum();
            1.0 - alone * (1.0 - SHARE_WITH_TWO_LANES + SHARE_WITH_TWO_LANES * alone)
        };
        let mut counts = std::iter::successors(Some(2), |lanes| Some(lanes + 1 + lanes / 8));
        Self::of(counts.find(|&lanes| overlapping(lanes) <= 0.5).unwrap_or(1))
    }

    fn draw(&self, random: &mut Rng) -> u32 {
        let point = random.f64() * self.0[self.0.len() - 1];
        self.0.partition_point(|&total| total < point) as u32
    }
}

impl fmt::Display for Arrivals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Steady(rate) => write!(f, "{rate}/h"),
            Self::Daily(_) => write!(f, "daily"),
            Self::Burst(_) => write!(f, "burst"),
        }
    }
}
