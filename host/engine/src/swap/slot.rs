//! What a stage runs right now, and how a new version earns its place.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32};

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use stagehost_runtime::Component;
use tokio::sync::mpsc;

use super::shadow::{Report, Shadow};
use super::{Trial, Versions};
use crate::meters::StageMeter;
use crate::outcome::{Done, Outcome};

const STRIKES: u32 = 3;
const MOST_COUNTERS: usize = 100;
const LONGEST_COUNTER_NAME: usize = 64;

#[derive(Clone)]
pub struct Slot {
    pub versions: Arc<Versions>,
    pub(crate) serving: Arc<Component>,
    pub(crate) probation: Option<Arc<Probation>>,
    pub(crate) canary: Option<(Arc<Component>, Arc<Probation>)>,
    pub(crate) shadow: Option<Arc<Shadow>>,
    pub(crate) tally: Arc<Tally>,
}

/// A version whose errors are given to another, and counted against it if that one does better.
pub(crate) struct Probation {
    /// In the order that they are tried.
    pub(super) fallbacks: Vec<Arc<Component>>,
    /// `pipeline/stage`.
    pub(super) stage: String,
    pub(super) deploy: i64,
    pub(super) length: u32,
    pub(super) passed: AtomicU32,
    pub(super) strikes: AtomicU32,
    pub(super) verdicts: mpsc::UnboundedSender<Verdict>,
}

/// The end of a probation, for the engine to store and act on.
pub(crate) struct Verdict {
    pub stage: String,
    pub deploy: i64,
    /// The error behind the last strike, if it failed.
    pub error: Option<String>,
}

/// What a stage counts, whichever version it runs.
#[derive(Default)]
pub(crate) struct Tally {
    /// Its dead letters in a row, across all scopes.
    pub rejections: AtomicU32,
    pub is_held: AtomicBool,
    /// When it was last resumed, or given another version.
    pub hurried_at_ms: AtomicI64,
    /// How many more deliveries are to be recorded.
    pub to_record: AtomicU32,
    pub meter: StageMeter,
    counters: Mutex<BTreeMap<String, u64>>,
}

/// The version for one delivery or call.
#[derive(Clone)]
pub(crate) struct Choice {
    pub component: Arc<Component>,
    probation: Option<Arc<Probation>>,
    /// How many of the probation's fallbacks it has turned to.
    fallen: usize,
    /// Why the new version was left.
    failed_with: Option<String>,
    pub shadow: Option<Arc<Shadow>>,
    pub tally: Arc<Tally>,
}

/// How a stage's versions are doing, since the daemon started.
#[derive(Default)]
pub struct Standing {
    /// Deliveries passed, and strikes.
    pub probation: Option<(u32, u32)>,
    pub canary: Option<(u32, u32)>,
    pub shadow: Option<Report>,
    pub is_held: bool,
    pub counters: BTreeMap<String, u64>,
    pub meter: StageMeter,
}

impl Slot {
    pub(crate) fn choose(&self, scope: &str, partition: &str) -> Choice {
        let is_covered = |trial: &Trial| match trial {
            Trial::Canary { scopes, percent } => {
                let hash = Sha256::digest(format!("{scope}\0{partition}"));
                scopes.iter().any(|own| own == scope)
                    || u32::from(u16::from_be_bytes([hash[0], hash[1]])) % 100 < *percent
            }
            Trial::Shadow => false,
        };
        let canary = self
            .canary
            .as_ref()
            .filter(|_| self.versions.trial.iter().any(|(_, trial)| is_covered(trial)));
        let (component, probation) = match (canary, &self.probation) {
            (Some((canary, probation)), _) => (canary, Some(probation)),
            (None, Some(probation)) if probation.passed.load(Relaxed) < probation.length => {
                (&self.serving, Some(probation))
            }
            _ => (&self.serving, None),
        };
        let mut choice = Choice {
            component: component.clone(),
            probation: probation.cloned(),
            fallen: 0,
            failed_with: None,
            shadow: self.shadow.clone(),
            tally: self.tally.clone(),
        };
        // Storing the rollback takes a moment, but the version has had its last delivery.
        if probation.is_some_and(|probation| probation.strikes.load(Relaxed) >= STRIKES) {
            choice.fall_back();
        }
        choice
    }

    pub fn standing(&self) -> Standing {
        let score = |probation: &Arc<Probation>| {
            (probation.passed.load(Relaxed), probation.strikes.load(Relaxed))
        };
        Standing {
            probation: self.probation.as_ref().map(score),
            canary: self.canary.as_ref().map(|(_, probation)| score(probation)),
            shadow: self.shadow.as_ref().map(|shadow| shadow.report()),
            is_held: self.tally.is_held.load(Relaxed),
            counters: self.tally.counters.lock().clone(),
            meter: self.tally.meter.clone(),
        }
    }
}

impl Choice {
    /// Scores an outcome. Returns true if the job is to run again, on the version now chosen.
    pub fn is_retried_after(&mut self, outcome: &Outcome) -> bool {
        let Some(probation) = &self.probation else { return false };
        if let Some(error) = outcome.error() {
            if self.fallen < probation.fallbacks.len() {
                tracing::warn!(
                    stage = probation.stage,
                    error,
                    "a new version failed, and the previous one takes over"
                );
            }
            self.failed_with.get_or_insert(error);
            return self.fall_back();
        }
        match (&self.failed_with, outcome) {
            (Some(error), Outcome::Done(_)) => probation.strike(error),
            // One message that is held again and again would be a whole probation.
            (_, Outcome::Done(Done { hold: Some(_), .. })) => {}
            _ if self.fallen == 0 => probation.pass(),
            _ => {}
        }
        false
    }

    fn fall_back(&mut self) -> bool {
        let next = self.probation.as_ref().and_then(|own| own.fallbacks.get(self.fallen));
        next.map(|next| (self.component, self.fallen) = (next.clone(), self.fallen + 1)).is_some()
    }
}

impl Probation {
    fn pass(&self) {
        if self.passed.fetch_add(1, Relaxed).saturating_add(1) == self.length {
            self.end(None);
        }
    }

    /// The fallback managed what the new version could not.
    fn strike(&self, error: &str) {
        if self.strikes.fetch_add(1, Relaxed) + 1 == STRIKES {
            self.end(Some(format!("{STRIKES} strikes, the last for: {error}")));
        }
    }

    fn end(&self, error: Option<String>) {
        self.verdicts.send(Verdict { stage: self.stage.clone(), deploy: self.deploy, error }).ok();
    }
}

impl Tally {
    pub fn count(&self, counts: Vec<(String, u64)>) {
        for (name, amount) in
            counts.into_iter().filter(|(name, _)| name.len() <= LONGEST_COUNTER_NAME)
        {
            let mut counters = self.counters.lock();
            if counters.len() < MOST_COUNTERS || counters.contains_key(&name) {
                let counter = counters.entry(name).or_default();
                *counter = counter.saturating_add(amount);
            }
        }
    }

    /// Returns whether the stage was held.
    pub fn forgive(&self) -> bool {
        self.rejections.store(0, Relaxed);
        self.is_held.swap(false, Relaxed)
    }
}
