//! One scope's state: the cache, and the store behind it.

use std::sync::Arc;

use parking_lot::Mutex;
use stagehost_store::{Page, Result, ScopeId, Store};

use crate::cache::{Cache, Miss};

/// Starts the keys that the host keeps for itself.
pub(crate) const RESERVED: &str = ".stagehost/";

/// A miss reads this many rows at least, since their neighbours are wanted next.
pub(crate) const READ_AHEAD: u32 = 16;

/// What a scan returns is held in the host's memory, outside the guest's own limit.
pub(crate) const LARGEST_SCAN: usize = 64 << 20;

pub(crate) struct State {
    pub scope: ScopeId,
    pub cache: Mutex<Cache<Arc<str>>>,
    /// A replay has none, and then what the cache lacks does not exist.
    store: Option<Store>,
}

impl State {
    pub fn new(scope: ScopeId, store: Option<Store>) -> Arc<Self> {
        Arc::new(Self { scope, store, cache: Mutex::default() })
    }

    pub fn id_floor(&self) -> u64 {
        self.store.as_ref().map_or(0, Store::id_floor)
    }

    pub async fn get(&self, key: &str) -> Result<Option<Arc<str>>> {
        self.read(READ_AHEAD, |cache| cache.get(key)).await
    }

    /// `None` if it would be larger than [`LARGEST_SCAN`].
    pub async fn scan(
        &self,
        prefix: &str,
        start: &str,
        limit: usize,
    ) -> Result<Option<Vec<(String, Arc<str>)>>> {
        let page = u32::try_from(limit).unwrap_or(u32::MAX).clamp(READ_AHEAD, 256);
        let most_cached = self.cache.lock().bytes() + 2 * LARGEST_SCAN;
        let found = self.read(page, |cache| match cache.scan(prefix, start, limit) {
            Err(Miss(_)) if cache.bytes() > most_cached => Ok(None),
            scanned => scanned.map(Some),
        });
        Ok(found.await?.filter(|found| {
            found.iter().map(|(_, value)| value.len()).sum::<usize>() <= LARGEST_SCAN
        }))
    }

    async fn read<T>(
        &self,
        page: u32,
        read: impl Fn(&Cache<Arc<str>>) -> std::result::Result<T, Miss>,
    ) -> Result<T> {
        loop {
            let start = match read(&self.cache.lock()) {
                Ok(found) => return Ok(found),
                Err(Miss(start)) => start,
            };
            let Page { rows, is_last } = match &self.store {
                Some(store) => store.state(&self.scope, &start, page).await?,
                None => Page { rows: Vec::new(), is_last: true },
            };
            self.cache.lock().load(start, rows, is_last);
        }
    }
}
