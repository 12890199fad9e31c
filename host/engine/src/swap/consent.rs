//! Which of this host's files may change what every host runs.
//!
//! One that changes while the host runs was changed on purpose, and takes effect at once. One that is
//! found different at a start may just as well be stale, so it waits until every host has the same.

use std::collections::{BTreeMap, BTreeSet};

use sha2::{Digest, Sha256};

use super::{PipelineSource, Sources};
use crate::engine::Shared;

pub(super) struct Consent {
    /// The pipelines whose files no other host has otherwise.
    agreed: BTreeSet<String>,
    /// What this host was last given.
    former: Option<Sources>,
}

impl Sources {
    /// For each pipeline that is to run here, a digest of its wiring and its components.
    pub(crate) fn digests(&self) -> BTreeMap<String, String> {
        let digest = |source: &PipelineSource| {
            let wiring = Sha256::new_with_prefix(serde_json::json!(source.definition).to_string());
            let all = source
                .components
                .as_ref()?
                .values()
                .fold(wiring, |hash, own| hash.chain_update(own.digest()));
            Some((source.manifest.name.clone(), hex::encode(&all.finalize()[..4])))
        };
        self.pipelines.iter().filter_map(digest).collect()
    }
}

impl Consent {
    pub fn new(shared: &Shared, sources: &Sources, former: Option<Sources>) -> Self {
        let agreed =
            sources.digests().into_iter().filter(|(name, own)| shared.membership.agree(name, own));
        Self { agreed: agreed.map(|(name, _)| name).collect(), former }
    }

    /// With nobody asking, only what has been waiting may take effect.
    pub fn only(mut self, waiting: &BTreeSet<String>) -> Self {
        self.agreed.retain(|name| waiting.contains(name));
        self
    }

    pub fn is_agreed(&self, pipeline: &str) -> bool {
        self.agreed.contains(pipeline)
    }

    pub fn to_wiring(&self, source: &PipelineSource) -> bool {
        self.given(source, |former| former.definition != source.definition)
    }

    pub fn to_file(&self, source: &PipelineSource, stage: &str) -> bool {
        let digest = |source: &PipelineSource| {
            Some(source.components.as_ref()?.get(stage)?.digest().to_owned())
        };
        self.given(source, |former| digest(former) != digest(source))
    }

    fn given(
        &self,
        source: &PipelineSource,
        has_changed: impl Fn(&PipelineSource) -> bool,
    ) -> bool {
        let name = &source.manifest.name;
        let is_new = |former: &Sources| {
            former.pipelines.iter().find(|own| own.manifest.name == *name).is_none_or(&has_changed)
        };
        self.is_agreed(name) || self.former.as_ref().is_some_and(is_new)
    }
}
