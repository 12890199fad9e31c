//! Makes a change of versions real: checks it against the state, stores it at once, and swaps.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use stagehost_runtime::Component;
use stagehost_store::{Deploy, Release, Store};

use super::{Reader, Slot, Version, Versions, Wasm};
use crate::engine::Shared;
use crate::message::clip;
use crate::{Engine, Error, Pipeline};

/// Who is making a change, when, and under which number.
#[derive(Clone)]
pub(super) struct Stamp {
    pub number: i64,
    actor: String,
    at_ms: i64,
}

/// One stage's part in a change.
pub(super) struct Step {
    pub(super) pipeline: Arc<Pipeline>,
    pub(super) stage: usize,
    pub(super) former: Option<Versions>,
    pub(super) slot: Slot,
    pub(super) wasm: Option<Wasm>,
    /// For the history. The end of a probation has none.
    pub(super) action: Option<Action>,
}

pub(super) struct Action {
    pub name: &'static str,
    pub version: Version,
    pub reason: String,
}

impl Engine {
    pub(super) async fn install(
        &self,
        steps: Vec<Step>,
        stamp: &Stamp,
    ) -> Result<Vec<String>, Error> {
        let mut swaps = Vec::new();
        for pipeline in &self.wiring().pipelines {
            let mut slots = pipeline.slots().to_vec();
            let own: Vec<_> =
                steps.iter().filter(|step| Arc::ptr_eq(&step.pipeline, pipeline)).collect();
            own.iter().for_each(|step| slots[step.stage] = step.slot.clone());
            let readers = readers(pipeline, &slots, &own)?;
            swaps.extend((!own.is_empty()).then(|| (pipeline.clone(), slots, readers)));
        }
        let mut former = Vec::new();
        for (pipeline, _, readers) in &swaps {
            let mut both = pipeline.readers.write().await;
            former.push(both.len());
            both.extend_from_slice(readers);
        }
        let stored = async {
            self.flushed_store().await?;
            store(&self.shared, &steps, stamp, Vec::new()).await
        };
        let stored = stored.await;
        for ((pipeline, slots, readers), former) in swaps.into_iter().zip(former) {
            let mut both = pipeline.readers.write().await;
            match stored {
                Ok(_) => (*both, *pipeline.slots.write()) = (readers, slots.into()),
                Err(_) => both.truncate(former),
            }
        }
        self.shared.set_last_deploy(stored?);
        // A held stage goes on only with other code, or it would just make more dead letters.
        let is_replaced = |step: &&Step| {
            step.former.iter().all(|old| old.serving.digest != step.slot.versions.serving.digest)
        };
        for step in steps.iter().filter(is_replaced) {
            self.tenure().hurry(&step.pipeline, step.stage);
        }
        Ok(steps.iter().map(Step::name).collect())
    }
}

impl Stamp {
    pub fn new(shared: &Shared, actor: &str) -> Self {
        Self { number: shared.last_deploy() + 1, actor: clip(actor), at_ms: shared.clock.now_ms() }
    }

    pub(super) fn version(&self, wasm: &Wasm, component: &Component) -> Version {
        let description = &component.description;
        Version {
            digest: wasm.digest().to_owned(),
            name: clip(&description.name),
            version: clip(&description.version),
            shapes: description.shapes.clone(),
            source: clip(&wasm.source),
            deploy: self.number,
            probation: 0,
            actor: self.actor.clone(),
            at_ms: self.at_ms,
        }
    }
}

impl Step {
    pub(super) fn name(&self) -> String {
        self.pipeline.full_name(self.stage)
    }
}

/// What the slots need of the state. Fails if one of them would write what another cannot read.
pub(super) fn readers(
    pipeline: &Pipeline,
    slots: &[Slot],
    steps: &[&Step],
) -> Result<Vec<Reader>, Error> {
    let former = |place| steps.iter().find(|step| step.stage == place)?.former.as_ref();
    let readers = readers_of(pipeline, slots, former);
    for (stage, slot) in pipeline.registry.stages.iter().zip(slots) {
        slot.versions.check_writers(&stage.name, &readers)?;
    }
    Ok(readers)
}

pub(super) fn readers_of<'a>(
    pipeline: &Pipeline,
    slots: &[Slot],
    former: impl Fn(usize) -> Option<&'a Versions>,
) -> Vec<Reader> {
    let stages = pipeline.registry.stages.iter().zip(slots).enumerate();
    stages
        .flat_map(|(place, (stage, slot))| slot.versions.readers(&stage.name, former(place)))
        .collect()
}

pub(super) async fn stored_versions(
    store: &Store,
) -> Result<BTreeMap<(String, String), Versions>, Error> {
    let read = |(pipeline, stage, json): (String, String, String)| match serde_json::from_str(&json)
    {
        Ok(versions) => Ok(((pipeline, stage), versions)),
        Err(error) => Err(Error::Failed(format!(
            "cannot read the stored versions of `{pipeline}/{stage}`: {error}"
        ))),
    };
    store.stages().await?.into_iter().map(read).collect()
}

/// Stores the steps in one transaction, if each can read the state that is there. Returns the number of
/// the last change that is stored.
pub(super) async fn store(
    shared: &Shared,
    steps: &[Step],
    stamp: &Stamp,
    pipelines: Vec<(String, String)>,
) -> Result<i64, Error> {
    if steps.is_empty() && pipelines.is_empty() {
        return Ok(stamp.number - 1);
    }
    let (store, peers) = (&shared.store, shared.membership.peers());
    let mut all = stored_versions(store).await?;
    let mut unused: BTreeSet<String> =
        all.values().flat_map(Versions::digests).map(str::to_owned).collect();
    let mut release = Release { number: stamp.number, pipelines, ..Release::default() };
    for Step { pipeline, stage, former, slot, wasm, action } in steps {
        let (pipeline, stage) =
            (pipeline.registry.name.to_string(), pipeline.registry.stages[*stage].name.to_string());
        for reader in slot.versions.readers(&stage, former.as_ref()) {
            // Other hosts run the former versions for a moment more, past the look at what is stored.
            if peers.iter().any(|peer| peer.pipelines.iter().any(|own| **own == pipeline)) {
                for step in steps.iter().filter(|step| *step.pipeline.registry.name == pipeline) {
                    let name = &step.pipeline.registry.stages[step.stage].name;
                    step.former.iter().try_for_each(|former| reader.check_lagging(name, former))?;
                }
            }
            reader.check_stored(store, &pipeline, former.as_ref()).await?;
        }
        release.components.extend(wasm.iter().map(|wasm| (wasm.digest(), wasm.bytes())));
        release.stages.push((
            pipeline.clone(),
            stage.clone(),
            serde_json::json!(slot.versions).to_string(),
        ));
        release.history.extend(action.iter().map(|Action { name, version, reason }| Deploy {
            pipeline: pipeline.clone(),
            stage: stage.clone(),
            number: stamp.number,
            action: name.to_string(),
            digest: version.digest.clone(),
            version: version.version.clone(),
            actor: stamp.actor.clone(),
            at_ms: stamp.at_ms,
            reason: clip(reason),
        }));
        all.insert((pipeline, stage), Versions::clone(&slot.versions));
    }
    for digest in all.values().flat_map(Versions::digests) {
        unused.remove(digest);
    }
    release.unused = unused.into_iter().collect();
    store.release(&release).await?;
    for (step, Deploy { action, digest, actor, .. }) in steps
        .iter()
        .filter(|step| step.action.is_some())
        .zip(&release.history)
        .filter(|(step, _)| step.former.is_some())
    {
        tracing::info!(
            stage = step.name(),
            action,
            digest = digest.get(..12),
            actor,
            "a stage's versions changed"
        );
    }
    Ok(stamp.number)
}
