//! The stored pauses, as every scope consults them before a delivery.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLock;
use stagehost_store::{Pause, Result, ScopeId, Store};

#[derive(Default)]
pub(crate) struct Pauses {
    current: RwLock<Vec<Pause>>,
    revision: AtomicI64,
    /// Keeps an older reading from overwriting a newer one.
    reloading: tokio::sync::Mutex<()>,
}

impl Pauses {
    /// Returns those that were lifted.
    pub async fn reload(&self, store: &Store) -> Result<Vec<Pause>> {
        let _reloading = self.reloading.lock().await;
        let (revision, stored) = (store.revisions().await?.pauses, store.pauses().await?);
        let mut former = std::mem::replace(&mut *self.current.write(), stored.clone());
        self.revision.store(revision, Relaxed);
        former.retain(|pause| !stored.iter().any(|own| own.is_in_place_of(pause)));
        Ok(former)
    }

    pub fn is_behind(&self, revision: i64) -> bool {
        self.revision.load(Relaxed) != revision
    }

    pub fn all(&self) -> Vec<Pause> {
        self.current.read().clone()
    }

    pub fn cover(&self, scope: &ScopeId, stage: &str, partition: &str) -> bool {
        let pauses = self.current.read();
        pauses.iter().any(|pause| pause.covers(&scope.pipeline, stage, &scope.scope, partition))
    }
}
