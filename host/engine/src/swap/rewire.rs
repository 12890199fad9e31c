//! Taking in new sources: at start, and again on a reload.
//!
//! If only components changed, that is an ordinary deploy. Anything else renumbers stages and topics,
//! so the scopes finish what they are doing, commit, and start again from the database. Calls wait
//! meanwhile, for a few milliseconds as a rule.

use std::collections::BTreeSet;
use std::sync::Arc;

use stagehost_contract::{Definition, Problems, Registry, json};
use stagehost_store::Store;

use super::consent::Consent;
use super::follow::AFTER_CONFLICTS;
use super::load::{Changed, load, may_wire, stored_definition};
use super::release::{self, Stamp, Step};
use super::{DEFAULT_PROBATION, PipelineSource, Rollout, Sources, Upload};
use crate::engine::Shared;
use crate::{Engine, Error, Pipeline, Wiring};

impl Wiring {
    /// If changed files are refused, their stages keep their versions, as they did while running.
    pub(crate) async fn at_start(shared: &Shared, sources: &Sources) -> Result<Self, Error> {
        let refusal = match Self::wire(shared, sources, Changed::Deploy).await {
            Err(refusal @ (Error::Refused(_) | Error::Invalid(_))) => refusal,
            result => return result,
        };
        let Ok(wiring) = Self::wire(shared, sources, Changed::Keep).await else {
            return Err(refusal);
        };
        tracing::error!(
            error = refusal.to_string(),
            "changed files were refused, and their stages keep their versions"
        );
        Ok(wiring)
    }

    async fn wire(shared: &Shared, sources: &Sources, changed: Changed) -> Result<Self, Error> {
        let mut conflicts = 0;
        loop {
            shared.set_last_deploy(shared.store.revisions().await?.deploys);
            let stamp = Stamp::new(shared, "start");
            let consent = Consent::new(shared, sources, None);
            let (wiring, steps) = load(shared, sources.clone(), &consent, &stamp, changed).await?;
            *shared.waiting.lock() = wiring.withheld(sources, &consent);
            match wiring.adopt(shared, &steps, &stamp).await {
                Err(error) if error.is_conflict() && conflicts < AFTER_CONFLICTS => conflicts += 1,
                adopted => return adopted.and(Ok(wiring)),
            }
        }
    }

    /// Checks the wiring against what is stored, and stores it. No scope may be running here.
    async fn adopt(&self, shared: &Shared, steps: &[Step], stamp: &Stamp) -> Result<(), Error> {
        let store = &shared.store;
        let mut definitions = Vec::new();
        for pipeline in self.pipelines.iter().filter(|pipeline| !pipeline.slots().is_empty()) {
            let own: Vec<_> =
                steps.iter().filter(|step| Arc::ptr_eq(&step.pipeline, pipeline)).collect();
            *pipeline.readers.write().await = release::readers(pipeline, &pipeline.slots(), &own)?;
            let stored = stored_definition(store, &pipeline.registry.name).await?;
            if stored.as_ref() == Some(&pipeline.definition) {
                continue;
            }
            check_waiting_topics(store, &pipeline.registry).await?;
            if let Some(stored) =
                stored.as_ref().filter(|stored| stored.files != pipeline.definition.files)
            {
                check_payloads(store, stored, &pipeline.registry).await?;
            }
            let definition = serde_json::json!(pipeline.definition).to_string();
            definitions.extend(
                pipeline.is_running().then(|| (pipeline.registry.name.to_string(), definition)),
            );
        }
        shared.set_last_deploy(release::store(shared, steps, stamp, definitions).await?);
        Ok(())
    }

    /// The pipelines whose files have to wait for other hosts.
    fn withheld(&self, sources: &Sources, consent: &Consent) -> BTreeSet<String> {
        let is_withheld = |source: &&PipelineSource| {
            let is_aside =
                self.pipeline(&source.manifest.name).is_ok_and(|own| own.why_aside().is_some());
            is_aside
                || !self.changed_files(source, |stage| !consent.to_file(source, stage)).is_empty()
        };
        let names =
            sources.pipelines.iter().filter(is_withheld).map(|source| source.manifest.name.clone());
        names
            .inspect(|pipeline| {
                tracing::info!(pipeline, "this host's files take over once every host has the same")
            })
            .collect()
    }

    fn changed_files(
        &self,
        source: &PipelineSource,
        is_chosen: impl Fn(&str) -> bool,
    ) -> Vec<Upload> {
        let files = source.components.iter().flatten().filter(|(stage, _)| is_chosen(stage));
        let uploads = files.map(|(stage, wasm)| Upload {
            stage: format!("{}/{stage}", source.manifest.name),
            wasm: wasm.clone(),
        });
        uploads
            .filter(|own| {
                self.slot(&own.stage).is_ok_and(|(.., slot)| slot.versions.wants(&own.wasm))
            })
            .collect()
    }

    fn is_wired_as(&self, sources: &Sources) -> bool {
        let is_same = |(own, source): (&Arc<Pipeline>, &PipelineSource)| {
            own.definition == source.definition && *own.settings == source.settings
        };
        Arc::ptr_eq(&self.runtime, &sources.runtime)
            && (self.bridges.values().map(Arc::as_ptr))
                .eq(sources.bridges.values().map(Arc::as_ptr))
            && self.pipelines.len() == sources.pipelines.len()
            && self.pipelines.iter().zip(&sources.pipelines).all(is_same)
    }
}

impl Engine {
    /// Brings the daemon in line with the sources, or else changes nothing. Returns whether the wiring
    /// changed, and the stages that were deployed.
    pub async fn reload(
        self: &Arc<Self>,
        sources: Sources,
        actor: &str,
    ) -> Result<(bool, Vec<String>), Error> {
        let take_in = |stamp| {
            let consent = Consent::new(&self.shared, &sources, Some(self.sources.lock().clone()));
            self.take_in(sources.clone(), consent, stamp)
        };
        let changed = self.change(actor, take_in).await;
        self.shared.membership.have_peers_look();
        changed
    }

    pub(super) async fn take_in(
        self: &Arc<Self>,
        sources: Sources,
        consent: Consent,
        stamp: Stamp,
    ) -> Result<(bool, Vec<String>), Error> {
        let (shared, current) = (&*self.shared, self.wiring());
        let mut is_rewired = !current.is_wired_as(&sources);
        for (pipeline, source) in current.pipelines.iter().zip(&sources.pipelines) {
            is_rewired |=
                pipeline.why_aside().is_some() && may_wire(shared, source, &consent).await?;
        }
        let deployed = if is_rewired {
            self.rewire(&sources, &consent, &stamp).await?
        } else {
            let pipelines = sources.problems.clone().or(&sources.pipelines)?.iter();
            let uploads = pipelines
                .flat_map(|own| current.changed_files(own, |stage| consent.to_file(own, stage)));
            let (uploads, rollout) =
                (uploads.collect::<Vec<_>>(), Rollout::File { probation: DEFAULT_PROBATION });
            if uploads.is_empty() {
                Vec::new()
            } else {
                self.deploy_as(uploads, &rollout, stamp).await?
            }
        };
        shared.waiting.lock().retain(|pipeline| !consent.is_agreed(pipeline));
        shared.membership.set_files(sources.digests());
        *self.sources.lock() = sources;
        Ok((is_rewired, deployed))
    }

    async fn rewire(
        self: &Arc<Self>,
        sources: &Sources,
        consent: &Consent,
        stamp: &Stamp,
    ) -> Result<Vec<String>, Error> {
        let (wiring, steps) =
            load(&self.shared, sources.clone(), consent, stamp, Changed::Deploy).await?;
        let _gate = self.gate.write().await;
        self.tenure().retire().await;
        let adopted = wiring.adopt(&self.shared, &steps, stamp).await;
        self.begin_tenure(if adopted.is_ok() { Arc::new(wiring) } else { self.wiring() }, None);
        self.tenure().reviewed.cancelled().await;
        adopted.map(|()| steps.iter().map(Step::name).collect())
    }
}

/// Refuses wiring in which stored messages have no topic or no reader.
async fn check_waiting_topics(store: &Store, registry: &Registry) -> Result<(), Error> {
    let (pipeline, mut problems) = (&*registry.name, Problems::default());
    for (name, stage) in store.waiting_topics(pipeline).await? {
        let Some(topic) = registry.by_name(&name) else {
            problems.push(format!(
                "pipeline `{pipeline}`: messages wait on the topic `{name}`, which it no longer has; \
                 keep the topic until they are delivered"
            ));
            continue;
        };
        let reads = |stage: &String| {
            registry
                .stage(stage)
                .is_ok_and(|stage| registry.topic(topic).subscribers.contains(&stage))
        };
        if let Some(stage) = stage.filter(|stage| !reads(stage)) {
            problems.push(format!(
                "pipeline `{pipeline}`: messages on `{name}` wait for the stage `{stage}`, which no longer reads them; \
                 keep the stage and its bindings, and resume it if it is paused, until they are delivered"
            ));
        }
    }
    problems.or(()).map_err(|problems| Error::Invalid(problems.to_string()))
}

/// Refuses a contract under which a message that is still to be read would lose or change anything.
async fn check_payloads(store: &Store, stored: &Definition, new: &Registry) -> Result<(), Error> {
    let Some(old) = Registry::wire(&[stored.compile()?], &mut Problems::default()).pop() else {
        return Ok(());
    };
    let mut after_offset = Some(i64::MIN);
    while let Some(after) = after_offset {
        let page = store.unread(&new.name, after).await?;
        for message in &page.rows {
            let descriptor = |registry: &Registry| {
                Some(registry.topic(registry.by_name(&message.topic)?).message.clone())
            };
            let Some((old, new_message)) = descriptor(&old).zip(descriptor(new)) else { continue };
            // What the old contract could not read is not the new one's loss.
            let known = json::decode_payload(&old, message.payload.as_bytes())
                .and_then(|known| json::encode_payload(&known));
            if let Ok(Err(error)) =
                known.map(|known| json::decode_request(&new_message, known.as_bytes()))
            {
                return Err(Error::Invalid(format!(
                    "pipeline `{}`: the message at offset {} on `{}` would not survive the new contract, being {error}; \
                     keep the field as it was",
                    new.name, message.offset, message.topic
                )));
            }
        }
        after_offset = page.rows.last().filter(|_| !page.is_last).map(|last| last.offset);
    }
    Ok(())
}
