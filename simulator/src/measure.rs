//! What one run came to, and what the runs of several seeds say together.

use rayon::prelude::*;
use serde::Serialize;

use crate::workload::{HOUR_MS, MINUTE_MS};
use crate::{Policy, Workload, World};

/// A delay below this counts as this.
const LEAST_DELAY_MINUTES: f64 = 1.0;

/// A queue grows without bound if it gains more than this share of what arrives.
const MOST_GROWTH: f64 = 0.02;

/// Times are in minutes.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Run {
    /// From arrival to landing.
    pub turnaround_mean: f64,
    pub turnaround_p50: f64,
    pub turnaround_p95: f64,
    /// Turnaround less the change's own build time.
    pub delay_p50: f64,
    pub delay_p95: f64,
    /// From arrival to rejection.
    pub rejection_p95: f64,
    pub landed_per_hour: f64,
    /// Aborted builds count too.
    pub worker_minutes_per_landed: f64,
    /// As a share of the changes that ended.
    pub good_rejected: f64,
    pub red_tips: f64,
    /// What the queue gained in the second half of the run, as a share of what arrived.
    pub growth: f64,
}

impl Run {
    pub fn of(workload: &Workload, workers: usize, policy: &mut dyn Policy) -> Self {
        let World { endings, worker_ms, red_tips, .. } = World::run(workload, workers, policy);
        let Workload { changes, measured_ms, end_ms, .. } = workload;
        let (mut turnarounds, mut delays, mut rejections) = (Vec::new(), Vec::new(), Vec::new());
        let all = || changes.iter().zip(&endings);
        for (change, ending) in all().filter(|(change, _)| measured_ms.contains(&change.arrival_ms))
        {
            // One that is still waiting counts with the time that it has waited.
            let (at_ms, lands) =
                ending.map_or((*end_ms, !change.is_bad), |own| (own.at_ms, own.has_landed));
            let minutes = (at_ms - change.arrival_ms) as f64 / MINUTE_MS;
            if lands {
                turnarounds.push(minutes);
                delays.push(minutes - change.build_ms as f64 / MINUTE_MS);
            } else {
                rejections.push(minutes);
            }
        }
        let ended = || endings.iter().flatten();
        let landed = || ended().filter(|ending| ending.has_landed);
        let warm_hours = (end_ms - measured_ms.start) as f64 / HOUR_MS;
        // The last period against the middle one, so that a daily curve is at the same hours in both.
        let period_ms = (end_ms - measured_ms.end).max(1);
        let waiting_in = |from_ms: i64| {
            let times = all().map(|(change, ending)| {
                let until_ms = ending.map_or(*end_ms, |own| own.at_ms).min(from_ms + period_ms);
                (until_ms - change.arrival_ms.max(from_ms)).max(0)
            });
            times.sum::<i64>() as f64 / period_ms as f64
        };
        let gained = waiting_in(measured_ms.end) - waiting_in(measured_ms.end - 2 * period_ms);
        let share = |part: usize, whole: usize| part as f64 / whole.max(1) as f64;
        Self {
            turnaround_mean: turnarounds.iter().sum::<f64>() / turnarounds.len().max(1) as f64,
            turnaround_p50: percentile(&mut turnarounds, 50),
            turnaround_p95: percentile(&mut turnarounds, 95),
            delay_p50: percentile(&mut delays, 50).max(LEAST_DELAY_MINUTES),
            delay_p95: percentile(&mut delays, 95).max(LEAST_DELAY_MINUTES),
            rejection_p95: percentile(&mut rejections, 95),
            landed_per_hour: landed().filter(|own| own.at_ms >= measured_ms.start).count() as f64
                / warm_hours,
            worker_minutes_per_landed: worker_ms as f64
                / MINUTE_MS
                / landed().count().max(1) as f64,
            good_rejected: share(
                ended().filter(|own| own.was_good && !own.has_landed).count(),
                ended().count(),
            ),
            red_tips: red_tips.into(),
            growth: gained * *end_ms as f64 / (2 * period_ms) as f64 / changes.len().max(1) as f64,
        }
    }
}

pub fn percentile(values: &mut [f64], percent: usize) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    values.get((values.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or(0.0)
}

/// One policy on one workload, a run for each seed.
#[derive(Clone, Debug)]
pub struct Runs(pub Vec<Run>);

impl Runs {
    pub fn of(
        workloads: &[Workload],
        workers: usize,
        policy: impl Fn(&Workload) -> Box<dyn Policy> + Sync,
    ) -> Self {
        Self(
            workloads
                .par_iter()
                .map(|workload| Run::of(workload, workers, &mut *policy(workload)))
                .collect(),
        )
    }

    pub fn mean(&self, figure: impl Fn(&Run) -> f64) -> Estimate {
        Estimate::of(self.0.iter().map(figure))
    }

    pub fn is_unbounded(&self) -> bool {
        self.mean(|run| run.growth).value > MOST_GROWTH
    }

    /// Lower is better: any bounded queue by its delay, and then the others by their throughput.
    pub fn rank(&self) -> f64 {
        if self.is_unbounded() {
            1e9 / (1.0 + self.mean(|run| run.landed_per_hour).value)
        } else {
            self.mean(|run| run.delay_p95).value
        }
    }

    /// The logarithm of how this fares against a rival, seed by seed. Below zero is better.
    pub fn against(&self, rival: &Self) -> Vec<f64> {
        let pairs = || self.0.iter().zip(&rival.0);
        if rival.is_unbounded() {
            let landed = |run: &Run| run.landed_per_hour.max(0.01);
            pairs().map(|(own, rival)| (landed(rival) / landed(own)).ln()).collect()
        } else {
            pairs().map(|(own, rival)| (own.delay_p95 / rival.delay_p95).ln()).collect()
        }
    }
}

/// A mean, with its 95 % confidence interval.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Estimate {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let samples: Vec<f64> = samples.into_iter().collect();
        let (count, freedom) = (samples.len().max(1) as f64, samples.len().max(2) as f64 - 1.0);
        let value = samples.iter().sum::<f64>() / count;
        let variance = samples.iter().map(|sample| (sample - value).powi(2)).sum::<f64>() / freedom;
        // The first terms of the expansion of Student's t about the normal quantile.
        let quantile = 1.96 + 2.372 / freedom + 2.823 / freedom.powi(2) + 2.556 / freedom.powi(3);
        let margin = quantile * (variance / count).sqrt();
        Self { value, low: value - margin, high: value + margin }
    }

    /// Turns a mean of logarithms into a geometric mean.
    pub fn exp(self) -> Self {
        Self { value: self.value.exp(), low: self.low.exp(), high: self.high.exp() }
    }
}
