//! Bounds the bytes of the calls that are under way. A caller beyond that is told to slow down.
//!
//! Calls that wait for another host have room of their own, and each shard only a part of it, so a host
//! that is slow or gone keeps nobody else waiting. The engine does the same for each of its scopes.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use stagehost_engine::Error;
use stagehost_store::ShardId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const ALL_BYTES: usize = 128 << 20;
const SHARD_BYTES: usize = 32 << 20;

/// What a call counts as at least.
const SMALLEST: usize = 16 << 10;

pub(crate) struct Room {
    here: Arc<Semaphore>,
    elsewhere: Arc<Semaphore>,
    by_shard: Mutex<HashMap<ShardId, Arc<Semaphore>>>,
}

impl Default for Room {
    fn default() -> Self {
        Self { here: room(ALL_BYTES), elsewhere: room(ALL_BYTES), by_shard: Mutex::default() }
    }
}

impl Room {
    /// `shard` is that of a call which is for another host.
    pub fn enter(
        &self,
        shard: Option<ShardId>,
        bytes: usize,
    ) -> Result<Vec<OwnedSemaphorePermit>, Error> {
        let rooms = shard.map_or(vec![self.here.clone()], |shard| {
            let own =
                self.by_shard.lock().entry(shard).or_insert_with(|| room(SHARD_BYTES)).clone();
            vec![own, self.elsewhere.clone()]
        });
        let weight = bytes.clamp(SMALLEST, SHARD_BYTES) as u32;
        let places = rooms.into_iter().map(|room| room.try_acquire_many_owned(weight));
        places
            .collect::<Result<_, _>>()
            .map_err(|_| Error::Busy("too many calls are under way".to_owned()))
    }
}

fn room(bytes: usize) -> Arc<Semaphore> {
    Arc::new(Semaphore::new(bytes))
}
