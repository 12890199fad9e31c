//! Keeps every stage able to read its state while shapes change.
//!
//! A deploy first adds its readers to the pipeline's, which from then on holds any delivery that
//! writes what they cannot read. It then commits and looks through what is stored. So nothing can
//! slip in between the look and the swap.

use serde::Deserialize;
use stagehost_store::{Holding, ScopeId, Store};

use super::{Trial, Version, Versions};
use crate::Error;
use crate::transaction::Writes;

#[derive(Clone, PartialEq)]
pub(crate) struct Reader {
    stage: String,
    prefix: String,
    reads: Vec<u32>,
}

impl Version {
    fn reads(&self, prefix: &str) -> &[u32] {
        self.shapes.iter().find(|shape| shape.prefix == prefix).map_or(&[1], |shape| &shape.reads)
    }

    /// Whether it could take over from `other` at any moment.
    pub(super) fn can_stand_in_for(&self, other: &Self) -> bool {
        other.shapes.iter().all(|shape| self.reads(&shape.prefix).contains(&shape.writes))
    }
}

impl Versions {
    /// The versions whose writes commit.
    fn live(&self) -> impl Iterator<Item = &Version> {
        let canary = self
            .trial
            .iter()
            .filter(|(_, trial)| *trial != Trial::Shadow)
            .map(|(version, _)| version);
        [&self.serving].into_iter().chain(canary)
    }

    /// What these versions need, under each prefix that they or the `former` ones declare.
    pub(super) fn readers(&self, stage: &str, former: Option<&Self>) -> Vec<Reader> {
        let declared = self
            .live()
            .chain(former.into_iter().flat_map(Self::live))
            .flat_map(|version| &version.shapes);
        let readers = declared.flat_map(|shape| {
            let reader = |version: &Version| Reader {
                stage: stage.to_owned(),
                prefix: shape.prefix.clone(),
                reads: version.reads(&shape.prefix).to_vec(),
            };
            self.live().map(reader)
        });
        readers.collect()
    }

    /// Refuses versions that would write what one of `readers` cannot read.
    pub(super) fn check_writers(&self, stage: &str, readers: &[Reader]) -> Result<(), Error> {
        for shape in self.live().flat_map(|version| &version.shapes) {
            if let Some(reader) = readers
                .iter()
                .find(|r| r.prefix == shape.prefix && !r.reads.contains(&shape.writes))
            {
                let unreadable = reader.cannot_read(shape.writes);
                return Err(Error::Invalid(format!(
                    "`{stage}` would write state that {unreadable}; first deploy a version that reads both"
                )));
            }
        }
        Ok(())
    }
}

impl Reader {
    fn cannot_read(&self, version: u32) -> String {
        format!(
            "a version of `{}` cannot read: version {version} under {:?}",
            self.stage, self.prefix
        )
    }

    /// Refuses a reader that cannot read what these versions of `stage` write.
    pub(super) fn check_lagging(&self, stage: &str, versions: &Versions) -> Result<(), Error> {
        let writes = |version: &Version| {
            let declared = version.shapes.iter().find(|shape| shape.prefix == self.prefix);
            declared.map(|shape| shape.writes).or((stage == self.stage).then_some(1))
        };
        versions.live().filter_map(writes).find(|own| !self.reads.contains(own)).map_or(Ok(()), |own| {
            let unreadable = self.cannot_read(own);
            Err(Error::Invalid(format!(
                "other hosts may be writing state that {unreadable}; use a version that reads it"
            )))
        })
    }

    /// Refuses a reader that cannot read what is stored. What `former` could read needs no look.
    pub(super) async fn check_stored(
        &self,
        store: &Store,
        pipeline: &str,
        former: Option<&Versions>,
    ) -> Result<(), Error> {
        if former.is_some_and(|former| {
            former.serving.reads(&self.prefix).iter().all(|old| self.reads.contains(old))
        }) {
            return Ok(());
        }
        let mut position = Some(String::new());
        while let Some(after) = position {
            let page = store.scopes(pipeline, Holding::State, &after).await?;
            position = page.rows.last().filter(|_| !page.is_last).cloned();
            for scope in page.rows {
                self.check_scope(
                    store,
                    &ScopeId { pipeline: pipeline.into(), scope: scope.into() },
                )
                .await?;
            }
        }
        Ok(())
    }

    async fn check_scope(&self, store: &Store, id: &ScopeId) -> Result<(), Error> {
        let mut start = Some(self.prefix.clone());
        while let Some(from) = start.filter(|from| from.starts_with(&self.prefix)) {
            let page = store.state(id, &from, 1024).await?;
            let own = page.rows.iter().filter(|(key, _)| key.starts_with(&self.prefix));
            let mut versions = own.map(|(_, value)| version_of(value));
            if let Some(version) = versions.find(|version| !self.reads.contains(version)) {
                let (scope, unreadable) = (&id.scope, self.cannot_read(version));
                return Err(Error::Invalid(format!(
                    "scope `{scope}` has state that {unreadable}; use a version that reads it"
                )));
            }
            start =
                page.rows.last().filter(|_| !page.is_last).map(|(key, _)| format!("{key}\u{1}"));
        }
        Ok(())
    }
}

pub(crate) fn check_writes(readers: &[Reader], writes: &Writes) -> Result<(), String> {
    for reader in readers {
        let own = writes
            .range(reader.prefix.clone()..)
            .take_while(|(key, _)| key.starts_with(&reader.prefix));
        let mut versions = own.filter_map(|(_, value)| value.as_deref()).map(version_of);
        if let Some(version) = versions.find(|version| !reader.reads.contains(version)) {
            return Err(format!("it writes state that {}", reader.cannot_read(version)));
        }
    }
    Ok(())
}

fn version_of(value: &str) -> u32 {
    #[derive(Deserialize)]
    struct Tagged {
        #[serde(rename = "$v")]
        version: u32,
    }
    // Serde would also read a struct from a list.
    let tagged =
        value.trim_start().starts_with('{').then(|| serde_json::from_str::<Tagged>(value).ok());
    tagged.flatten().map_or(1, |tagged| tagged.version)
}
