//! Gives each stage its stored versions or its file, with one report for all that is wrong.

use std::sync::Arc;

use futures::future::join_all;
use stagehost_contract::{Definition, Problems, Registry};
use stagehost_runtime::{Component, Runtime};
use stagehost_store::Store;

use super::consent::Consent;
use super::deploy::check_owner;
use super::release::{Action, Stamp, Step, stored_versions};
use super::shadow::Shadow;
use super::slot::Probation;
use super::{DEFAULT_PROBATION, PipelineSource, Slot, Sources, Trial, Version, Versions, Wasm};
use crate::engine::Shared;
use crate::{Error, Pipeline, Wiring};

/// Loads the components of one stage.
pub(super) struct Loader<'a> {
    pub shared: &'a Shared,
    pub runtime: &'a Arc<Runtime>,
    pub pipeline: &'a Arc<Pipeline>,
    pub stage: usize,
}

/// What becomes of a stage whose file is not the one that it last deployed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Changed {
    Deploy,
    /// It keeps its stored version, unless the file comes with the binary.
    Keep,
}

/// Wires up the sources. Returns the steps by which that differs from what is stored.
pub(super) async fn load(
    shared: &Shared,
    sources: Sources,
    consent: &Consent,
    stamp: &Stamp,
    changed: Changed,
) -> Result<(Wiring, Vec<Step>), Error> {
    let (stored, mut steps) = (stored_versions(&shared.store).await?, Vec::new());
    let (wiring, mut problems) = sources.wire();
    for (pipeline, source) in wiring.pipelines.iter().zip(&sources.pipelines) {
        let is_aside = source.components.is_some() && !may_wire(shared, source, consent).await?;
        *pipeline.aside.lock() = is_aside.then(|| Pipeline::OTHER_WIRING.to_owned());
        let mut loads = Vec::new();
        for (stage, own) in pipeline.registry.stages.iter().enumerate() {
            let loader = Loader { shared, runtime: &wiring.runtime, pipeline, stage };
            let of = |name: &str| {
                stored.get(&(pipeline.registry.name.to_string(), name.to_owned())).cloned()
            };
            let versions = of(&own.name);
            // A new instance runs what its siblings do.
            let written = own.manifest.written_name(&own.name);
            let siblings = pipeline
                .registry
                .stages
                .iter()
                .filter(|own| own.manifest.written_name(&own.name) == written);
            let inherited = siblings.filter(|_| versions.is_none()).find_map(|own| of(&own.name));
            let inherited = inherited.map(|own| Versions { trial: None, ..own });
            // A file that could not be read is among the problems already.
            if let Some(file) = source.components.as_ref().and_then(|files| files.get(&*own.name)) {
                // A pipeline that stands aside is checked as it will run.
                let is_kept = !(is_aside || consent.to_file(source, &own.name))
                    || (changed == Changed::Keep && file.source != Wasm::BUNDLED);
                loads.push(loader.restore(versions, inherited, file.clone(), stamp, is_kept));
            }
        }
        let (mut slots, mut own) = (Vec::new(), Vec::new());
        for loaded in join_all(loads).await {
            match loaded {
                Ok((slot, step)) => {
                    slots.push(slot);
                    own.extend(step);
                }
                Err(Error::Refused(own)) => problems.merge(own),
                Err(error) => return Err(error),
            }
        }
        if slots.len() == pipeline.registry.stages.len() {
            check_owners(&pipeline.registry, &slots, &own, &mut problems);
        }
        steps.extend(own.into_iter().filter(|_| !is_aside));
        *pipeline.slots.write() = slots.into();
    }
    problems.or(())?;
    Ok((wiring, steps))
}

pub(super) async fn may_wire(
    shared: &Shared,
    source: &PipelineSource,
    consent: &Consent,
) -> Result<bool, Error> {
    if consent.to_wiring(source) {
        return Ok(true);
    }
    Ok(stored_definition(&shared.store, &source.manifest.name)
        .await?
        .is_none_or(|own| own == source.definition))
}

pub(super) async fn stored_definition(
    store: &Store,
    pipeline: &str,
) -> Result<Option<Definition>, Error> {
    Ok(store.definition(pipeline).await?.and_then(|json| serde_json::from_str(&json).ok()))
}

fn check_owners(registry: &Registry, slots: &[Slot], steps: &[Step], problems: &mut Problems) {
    let mut served: Vec<_> = slots.iter().map(|slot| &slot.versions.serving).collect();
    for step in steps {
        step.former.iter().for_each(|former| served[step.stage] = &former.serving);
    }
    for step in steps {
        check_owner(registry, &served, step.stage, &step.slot.versions.serving)
            .unwrap_or_else(|problem| problems.push(problem));
    }
}

impl Loader<'_> {
    async fn restore(
        self,
        stored: Option<Versions>,
        inherited: Option<Versions>,
        file: Wasm,
        stamp: &Stamp,
        is_kept: bool,
    ) -> Result<(Slot, Option<Step>), Error> {
        let step = |slot: &Slot, wasm, action| Step {
            pipeline: self.pipeline.clone(),
            stage: self.stage,
            former: stored.clone(),
            slot: slot.clone(),
            wasm,
            action,
        };
        let known = stored.clone().or(inherited);
        if let Some(versions) = known.clone().filter(|own| is_kept || !own.wants(&file)) {
            // That saves reading the same bytes from the database.
            let at_hand = match versions.serving.digest == file.digest() {
                true => Some((file.digest(), self.compile(&file).await?)),
                false => None,
            };
            let slot = self.slot(versions, at_hand, None).await?;
            let step = stored.is_none().then(|| step(&slot, None, None));
            return Ok((slot, step));
        }
        let component = self.compile(&file).await?;
        let version = stamp.version(&file, &component);
        let mut versions = known.unwrap_or_else(|| Versions::first(version.clone()));
        versions.serve(version.clone(), DEFAULT_PROBATION);
        versions.file = file.digest().to_owned();
        let slot = self.slot(versions, Some((file.digest(), component)), None).await?;
        let action = Action { name: "deploy", reason: file.source.clone(), version };
        let step = step(&slot, Some(file), Some(action));
        Ok((slot, Some(step)))
    }

    pub async fn compile(&self, wasm: &Wasm) -> Result<Arc<Component>, Problems> {
        self.pipeline.compile(self.runtime, self.stage, wasm).await
    }

    /// Makes a slot that runs `versions`, keeping what `old` has compiled and counted.
    pub async fn slot(
        &self,
        versions: Versions,
        new: Option<(&str, Arc<Component>)>,
        old: Option<&Slot>,
    ) -> Result<Slot, Error> {
        let mut at_hand = old.map(Slot::components).unwrap_or_default();
        at_hand.extend(new);
        let registry = &self.pipeline.registry;
        let stage = self.pipeline.full_name(self.stage);
        let probation = |fallbacks, deploy, length| {
            let (stage, verdicts) = (stage.clone(), self.shared.verdicts.clone());
            Arc::new(Probation {
                fallbacks,
                stage,
                deploy,
                length,
                passed: 0.into(),
                strikes: 0.into(),
                verdicts,
            })
        };
        let serving = self.obtain(&versions.serving.digest, &at_hand).await??;
        let tally = old.map(|old| old.tally.clone()).unwrap_or_default();
        let mut slot = Slot {
            versions: Arc::new(versions),
            serving,
            probation: None,
            canary: None,
            shadow: None,
            tally,
        };
        let versions = slot.versions.clone();

        let mut fallbacks = Vec::new();
        for Version { digest, .. } in versions.fallbacks() {
            // A version that does not fit today's wiring is no fallback, nor is any before it.
            let Ok(component) = self.obtain(digest, &at_hand).await? else { break };
            fallbacks.push(component);
        }
        if !fallbacks.is_empty() {
            let Version { deploy, probation: length, .. } = versions.serving;
            let running =
                old.and_then(|old| old.probation.clone()).filter(|own| own.deploy == deploy);
            slot.probation = running.or_else(|| Some(probation(fallbacks.clone(), deploy, length)));
        }
        if let Some((version, trial)) = &versions.trial {
            match old.filter(|old| {
                old.versions.trial.as_ref().is_some_and(|(own, _)| own.deploy == version.deploy)
            }) {
                Some(old) => (slot.canary, slot.shadow) = (old.canary.clone(), old.shadow.clone()),
                None => match (self.obtain(&version.digest, &at_hand).await?, trial) {
                    (Ok(shadow), Trial::Shadow) => {
                        slot.shadow =
                            Some(Shadow::new(shadow, registry.clone(), self.shared.store.clone()))
                    }
                    (Ok(canary), _) => {
                        fallbacks.insert(0, slot.serving.clone());
                        slot.canary = Some((canary, probation(fallbacks, version.deploy, 0)))
                    }
                    (Err(problems), _) => {
                        tracing::error!(stage, %problems, "a trial no longer fits, and does not run")
                    }
                },
            }
        }
        Ok(slot)
    }

    async fn obtain(
        &self,
        digest: &str,
        at_hand: &[(&str, Arc<Component>)],
    ) -> Result<Result<Arc<Component>, Problems>, Error> {
        if let Some((_, component)) = at_hand.iter().find(|(own, _)| *own == digest) {
            return Ok(Ok(component.clone()));
        }
        Ok(self.compile(&Wasm::new(self.shared.store.component(digest).await?, "")).await)
    }
}

impl Slot {
    /// What it has compiled, by digest.
    fn components(&self) -> Vec<(&str, Arc<Component>)> {
        let Versions { serving, trial, .. } = &*self.versions;
        let tried = self
            .canary
            .as_ref()
            .map(|(canary, _)| canary)
            .or(self.shadow.as_ref().map(|shadow| &shadow.component));
        let fallbacks = self.probation.iter().flat_map(|probation| &probation.fallbacks);
        [(serving, &self.serving)]
            .into_iter()
            .chain(self.versions.fallbacks().zip(fallbacks))
            .chain(trial.as_ref().map(|(version, _)| version).zip(tried))
            .map(|(version, component)| (&*version.digest, component.clone()))
            .collect()
    }
}
