//! What the queue has learned of its changes and its builds. Old results fade.

use serde::{Deserialize, Serialize};

/// What a result still counts for after each new one.
const FADE: f64 = 0.998;

/// Changes count as close if they were queued within this many builds of each other.
const CLOSE_BUILDS: f64 = 1.5;

/// However long a build has run, this share of a usual one is taken to be left.
pub(super) const LEAST_LEFT: f64 = 0.3;

/// Each starts from a guess that is worth a few results.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rates {
    /// That a change is bad on its own.
    bad: Tally,
    /// That two changes in one lane fail together: if they were queued far apart, and if close.
    pairs: [Tally; 2],
    flake: Tally,
    /// Logarithms: of a build's members, of its time, and their products with the former.
    times: [Tally; 4],
}

/// A sum, and how many it is over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Tally(f64, f64);

/// How many ways a build had to fail, of each kind.
#[derive(Clone, Copy, Default)]
pub(super) struct Risks {
    pub untried: u32,
    pub pairs: [u32; 2],
}

impl Default for Rates {
    fn default() -> Self {
        let guess = |rate: f64, worth: f64| Tally(rate * worth, worth);
        Self {
            bad: guess(0.1, 10.0),
            pairs: [guess(0.005, 50.0), guess(0.01, 30.0)],
            flake: guess(0.02, 25.0),
            times: Default::default(),
        }
    }
}

impl Rates {
    /// These are hazards, which add up where chances would multiply.
    pub(super) fn bad(&self) -> f64 {
        self.bad.mean().max(0.005)
    }

    pub(super) fn pairs(&self) -> [f64; 2] {
        self.pairs.map(|tally| tally.mean().max(0.0002))
    }

    /// Close changes were likely written without sight of each other, so they may clash more often.
    pub(super) fn close_ms(&self) -> u64 {
        self.build_ms(1).map_or(u64::MAX, |build_ms| (CLOSE_BUILDS * build_ms) as u64)
    }

    /// The share of sound trees whose build fails. Too few retries could hide it, so it is never zero.
    pub fn flake(&self) -> f64 {
        self.flake.mean().clamp(0.0002, 0.5)
    }

    /// A failure is shared out among the kinds of risk by how likely each was to cause it.
    pub(super) fn learn(&mut self, risks: Risks, has_failed: bool) {
        let hazards = [self.bad(), self.pairs()[0], self.pairs()[1]];
        let counts = [risks.untried, risks.pairs[0], risks.pairs[1]].map(f64::from);
        let total =
            self.flake() + hazards.iter().zip(counts).map(|(own, count)| own * count).sum::<f64>();
        let blame = if has_failed { 1.0 / chance(total) } else { 0.0 };
        for ((tally, hazard), count) in
            [&mut self.bad].into_iter().chain(&mut self.pairs).zip(hazards).zip(counts)
        {
            if count > 0.0 {
                tally.add(hazard * count * blame, count);
            }
        }
    }

    /// For a build of a tree that turned out to be sound.
    pub(super) fn learn_flake(&mut self, has_failed: bool) {
        self.flake.add(f64::from(has_failed), 1.0);
    }

    pub(super) fn learn_time(&mut self, members: usize, build_ms: i64) {
        let (size, time) = ((members as f64).ln(), (build_ms.max(1) as f64).ln());
        for (tally, value) in self.times.iter_mut().zip([size, time, size * size, size * time]) {
            tally.add(value, 1.0);
        }
    }

    /// A build's time goes with this power of the number of its requests.
    pub(super) fn growth(&self) -> f64 {
        let [size, time, size_squared, product] = self.times.map(Tally::mean);
        // Until builds of different sizes have been seen, size is taken to make no difference.
        ((product - size * time) / (size_squared - size * size + 0.1)).clamp(0.0, 1.0)
    }

    /// The median time of a build of this many requests, once any build has ended.
    pub(super) fn build_ms(&self, members: usize) -> Option<f64> {
        let [size, time, ..] = self.times.map(Tally::mean);
        (self.times[0].1 > 0.0)
            .then(|| (time + self.growth() * ((members as f64).ln() - size)).exp())
    }
}

/// The chance that at least one of some independent causes strikes, from the sum of their hazards.
pub(super) fn chance(hazard: f64) -> f64 {
    -(-hazard).exp_m1()
}

impl Tally {
    fn add(&mut self, sum: f64, count: f64) {
        *self = Self(self.0 * FADE + sum, self.1 * FADE + count);
    }

    fn mean(self) -> f64 {
        if self.1 > 0.0 { self.0 / self.1 } else { 0.0 }
    }
}
