//! Keeps this host in step with the stored versions, which any host may change.
//!
//! A pipeline has one wiring and one set of versions at a time. A host that has other wiring, or cannot
//! run those versions, stands aside: it gives its shards up and only forwards calls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::consent::Consent;
use super::load::{Loader, stored_definition};
use super::release::{self, Stamp, stored_versions};
use super::{Slot, Versions};
use crate::{Engine, Error, Pipeline, Wiring};

/// How often a change is made again after another host's got in first.
pub(super) const AFTER_CONFLICTS: usize = 8;

const AFTER_REFUSAL: Duration = Duration::from_secs(30);

impl Engine {
    /// Makes a change on top of the latest versions. Changes come one at a time, among all hosts.
    pub(super) async fn change<T, F: Future<Output = Result<T, Error>>>(
        &self,
        actor: &str,
        make: impl Fn(Stamp) -> F,
    ) -> Result<T, Error> {
        let _changing = self.changing.lock().await;
        let mut conflicts = 0;
        loop {
            self.follow().await?;
            match make(Stamp::new(&self.shared, actor)).await {
                Err(error) if error.is_conflict() && conflicts < AFTER_CONFLICTS => conflicts += 1,
                result => return result,
            }
        }
    }

    /// Follows other hosts, and takes in this one's own files as soon as it may.
    pub(crate) async fn follow_all(self: Arc<Self>) {
        let (mut views, mut next_try) = (self.view(), Instant::now());
        while let Some(Ok(())) = self.shared.draining.run_until_cancelled(views.changed()).await {
            let stored = views.borrow_and_update().revisions.deploys;
            // An error is the database's, and the next view brings another try.
            if stored != self.shared.last_deploy() {
                let _changing = self.changing.lock().await;
                self.follow().await.ok();
            }
            if Instant::now() < next_try || !self.may_have_more_to_take_in() {
                continue;
            }
            let take_in = |stamp| {
                let (sources, waiting) =
                    (self.sources.lock().clone(), self.shared.waiting.lock().clone());
                let consent = Consent::new(&self.shared, &sources, None).only(&waiting);
                self.take_in(sources, consent, stamp)
            };
            match self.change("upgrade", take_in).await {
                Ok((false, deployed)) if deployed.is_empty() => {}
                Ok(_) => self.shared.membership.have_peers_look(),
                Err(Error::Store(_) | Error::Unavailable(_) | Error::ShuttingDown) => {}
                Err(error) => {
                    tracing::error!(%error, "this host's files were refused");
                    next_try = Instant::now() + AFTER_REFUSAL;
                }
            }
        }
    }

    fn may_have_more_to_take_in(&self) -> bool {
        let (membership, waiting) = (&self.shared.membership, self.shared.waiting.lock());
        let is_agreed =
            |(name, own): (&String, &String)| waiting.contains(name) && membership.agree(name, own);
        membership.files().iter().any(is_agreed)
            || self.wiring().pipelines.iter().any(|own| own.why_aside().is_some())
    }

    /// The caller holds `changing`.
    pub(crate) async fn follow(&self) -> Result<(), Error> {
        let (shared, wiring) = (&*self.shared, self.wiring());
        let latest = shared.store.revisions().await?.deploys;
        if latest == shared.last_deploy() {
            return Ok(());
        }
        let mut swaps = Vec::new();
        for pipeline in wiring.running() {
            match self.stored_slots(&wiring, pipeline).await {
                Ok(slots) => swaps.push((pipeline, slots)),
                Err(Error::Refused(problems)) => pipeline.stand_aside(&problems.to_string()),
                Err(error) => return Err(error),
            }
        }
        for (pipeline, slots) in swaps {
            let former = pipeline.slots();
            let mut readers = pipeline.readers.write().await;
            *readers = release::readers_of(pipeline, &slots, |stage| Some(&former[stage].versions));
            *pipeline.slots.write() = slots.into();
            for (stage, (old, new)) in former.iter().zip(&*pipeline.slots()).enumerate() {
                if old.versions.serving.digest != new.versions.serving.digest {
                    self.tenure().hurry(pipeline, stage);
                }
            }
        }
        shared.set_last_deploy(latest);
        shared.membership.look.notify_one();
        Ok(())
    }

    async fn stored_slots(
        &self,
        wiring: &Wiring,
        pipeline: &Arc<Pipeline>,
    ) -> Result<Vec<Slot>, Error> {
        let (shared, registry) = (&*self.shared, &pipeline.registry);
        if stored_definition(&shared.store, &registry.name).await?.as_ref()
            != Some(&pipeline.definition)
        {
            return Err(Error::Refused(Pipeline::OTHER_WIRING.to_owned().into()));
        }
        let (mut stored, mut slots) =
            (stored_versions(&shared.store).await?, pipeline.slots().to_vec());
        for (stage, slot) in slots.iter_mut().enumerate() {
            let versions = stored
                .remove(&(registry.name.to_string(), registry.stages[stage].name.to_string()));
            let is_new =
                |own: &Versions| serde_json::json!(own) != serde_json::json!(slot.versions);
            if let Some(versions) = versions.filter(is_new) {
                let loader = Loader { shared, runtime: &wiring.runtime, pipeline, stage };
                *slot = loader.slot(versions, None, Some(slot)).await?;
            }
        }
        Ok(slots)
    }
}
