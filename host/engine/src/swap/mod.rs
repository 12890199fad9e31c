//! Changing what runs while messages move.
//!
//! Each stage has a [`Slot`]. A delivery takes its component from the slot as it starts and keeps
//! it, so replacing the slot is the whole swap: nothing is paused, and so nothing can be lost,
//! repeated or reordered. Everything slow or fallible comes first, off the delivery path: [`load`]
//! compiles and checks, [`shapes`] makes sure that stored state stays readable, and [`release`] stores
//! the result, which other hosts then [`follow`]. Only a change of wiring needs more, which [`rewire`] does.

mod check;
mod consent;
mod deploy;
mod follow;
mod load;
mod release;
mod rewire;
mod shadow;
mod shapes;
mod slot;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use deploy::{Rollout, Upload};
use serde::{Deserialize, Serialize};
pub use shadow::Report;
pub(crate) use shapes::{Reader, check_writes};
pub(crate) use slot::{Choice, Verdict};
pub use slot::{Slot, Standing};
use stagehost_contract::{Contract, Definition, Manifest, Problems};
pub use stagehost_runtime::Wasm;
use stagehost_runtime::{Runtime, Settings, Shape};

use crate::bridge::Bridges;

/// For how many deliveries a new version's errors fall back on the previous one, unless told otherwise.
pub const DEFAULT_PROBATION: u32 = 100;

/// How many versions a stage can go back.
const EARLIER_KEPT: usize = 5;

/// What the configuration and the files say should run.
#[derive(Clone)]
pub struct Sources {
    pub runtime: Arc<Runtime>,
    pub pipelines: Vec<PipelineSource>,
    pub bridges: Bridges,
    /// Those found while reading, to be reported with the rest.
    pub problems: Problems,
}

#[derive(Clone)]
pub struct PipelineSource {
    pub definition: Definition,
    pub manifest: Manifest,
    pub contract: Contract,
    pub settings: Settings,
    /// Each stage's own component. `None` if this host does not run the pipeline, and only routes to it.
    pub components: Option<BTreeMap<String, Wasm>>,
}

/// A stage's versions, as they are stored.
#[derive(Clone, Serialize, Deserialize)]
pub struct Versions {
    pub serving: Version,
    /// What it can go back to, oldest first.
    pub earlier: Vec<Version>,
    pub trial: Option<(Version, Trial)>,
    /// Why the host took a version back by itself, until the next deploy.
    pub note: String,
    /// The digest that the stage's own file had when it was last seen. Only a change deploys it.
    file: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Version {
    pub digest: String,
    /// As the component describes itself.
    pub name: String,
    pub version: String,
    pub shapes: Vec<Shape>,
    pub source: String,
    /// The deploy that brought it. Stages that went together share the number.
    pub deploy: i64,
    /// The length of its probation, or 0 once that is over.
    pub probation: u32,
    pub actor: String,
    pub at_ms: i64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Trial {
    Shadow,
    /// It serves these scopes, and this share of the other scopes' partitions.
    Canary {
        scopes: Vec<String>,
        percent: u32,
    },
}

impl Versions {
    fn first(version: Version) -> Self {
        let file = version.digest.clone();
        Self { serving: version, earlier: Vec::new(), trial: None, note: String::new(), file }
    }

    /// Puts a version in service, which ends any trial.
    fn serve(&mut self, version: Version, probation: u32) {
        (self.trial, self.note) = (None, String::new());
        if version.digest == self.serving.digest {
            // It is no part of this deploy, and must not be taken back with it.
            self.serving.source = version.source;
            if probation == 0 {
                self.serving.probation = 0;
            }
            return;
        }
        self.make_way_for(&version);
        self.earlier.push(std::mem::replace(&mut self.serving, Version { probation, ..version }));
        if self.earlier.len() > EARLIER_KEPT {
            // The last version that passed stays, however many come after it.
            let is_needed = self.earlier[1..].iter().all(|version| version.probation > 0);
            self.earlier.remove(usize::from(is_needed));
        }
    }

    fn try_out(&mut self, version: Version, trial: Trial) {
        if trial != Trial::Shadow {
            self.make_way_for(&version);
        }
        (self.trial, self.note) = (Some((version, trial)), String::new());
    }

    /// Ends the probation if a fallback could not read what `next` is about to write.
    fn make_way_for(&mut self, next: &Version) {
        if !self.fallbacks().all(|fallback| fallback.can_stand_in_for(next)) {
            self.serving.probation = 0;
        }
    }

    /// What stands behind the serving version: the one before it, and so on back to one that passed.
    fn fallbacks(&self) -> impl Iterator<Item = &Version> {
        let later = [&self.serving].into_iter().chain(self.earlier.iter().rev());
        let pairs = self.earlier.iter().rev().zip(later);
        pairs
            .take_while(|(own, later)| later.probation > 0 && own.can_stand_in_for(later))
            .map(|(own, _)| own)
    }

    /// Whether the stage's own file is to be deployed. A new binary does not undo an operator's deploy.
    fn wants(&self, file: &Wasm) -> bool {
        let is_replaced = self.serving.digest != self.file && self.serving.source != Wasm::BUNDLED;
        file.digest() != self.file && !(file.source == Wasm::BUNDLED && is_replaced)
    }

    fn digests(&self) -> impl Iterator<Item = &str> {
        let tried = self.trial.iter().map(|(version, _)| version);
        self.earlier.iter().chain([&self.serving]).chain(tried).map(|version| &*version.digest)
    }
}
