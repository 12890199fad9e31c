//! A bounded queue within the process, for programs that embed the host.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot};

use crate::{Away, BATCH, Broker, Parcel, Receipt, Transport, async_trait, for_all};

/// Clones share the queue. A parcel keeps its place in it until it is acknowledged.
#[derive(Clone)]
pub struct Channel(Arc<Shared>);

struct Shared {
    queue: Mutex<VecDeque<Entry>>,
    room: Arc<Semaphore>,
    arrived: Notify,
}

struct Entry {
    parcel: Parcel,
    acknowledged: Option<oneshot::Sender<()>>,
    _place: OwnedSemaphorePermit,
}

/// Dropping it gives back what it has not acknowledged.
pub struct End {
    channel: Channel,
    taken: Vec<Entry>,
}

impl Channel {
    pub fn new(capacity: NonZeroU32) -> Self {
        let room = Arc::new(Semaphore::new(capacity.get() as usize));
        Self(Arc::new(Shared { queue: Mutex::default(), room, arrived: Notify::new() }))
    }

    pub fn end(&self) -> End {
        End { channel: self.clone(), taken: Vec::new() }
    }

    /// Submits a parcel, and waits until it is acknowledged. A host does that once it has committed it.
    pub async fn hand_over(&self, parcel: Parcel) -> Result<(), Away> {
        let (acknowledged, wait) = oneshot::channel();
        self.push(parcel, Some(acknowledged)).await?;
        wait.await.map_err(Away::of)
    }

    async fn push(
        &self,
        parcel: Parcel,
        acknowledged: Option<oneshot::Sender<()>>,
    ) -> Result<(), Away> {
        let _place = self.0.room.clone().acquire_owned().await.map_err(Away::of)?;
        self.0.queue.lock().push_back(Entry { parcel, acknowledged, _place });
        self.0.arrived.notify_waiters();
        Ok(())
    }
}

#[async_trait]
impl Transport for Channel {
    async fn connect(&self) -> Result<Box<dyn Broker>, Away> {
        Ok(Box::new(self.end()))
    }

    fn is_local(&self) -> bool {
        true
    }
}

#[async_trait]
impl Broker for End {
    async fn submit(&mut self, parcels: &[Parcel]) -> Vec<Receipt> {
        let push_all = async {
            for parcel in parcels {
                self.channel.push(parcel.clone(), None).await?;
            }
            Ok(())
        };
        for_all(parcels, push_all.await)
    }

    async fn receive(&mut self) -> Result<Vec<Parcel>, Away> {
        self.give_back();
        let Shared { queue, arrived, .. } = &*self.channel.0;
        loop {
            let arrival = arrived.notified();
            self.taken = {
                let mut queue = queue.lock();
                let count = queue.len().min(BATCH);
                queue.drain(..count).collect()
            };
            if !self.taken.is_empty() {
                return Ok(self.taken.iter().map(|entry| entry.parcel.clone()).collect());
            }
            arrival.await;
        }
    }

    async fn acknowledge(&mut self) -> Result<(), Away> {
        for acknowledged in self.taken.drain(..).filter_map(|entry| entry.acknowledged) {
            acknowledged.send(()).ok();
        }
        Ok(())
    }

    async fn shut_down(self: Box<Self>) {}
}

impl End {
    fn give_back(&mut self) {
        if !self.taken.is_empty() {
            let mut queue = self.channel.0.queue.lock();
            self.taken.drain(..).rev().for_each(|entry| queue.push_front(entry));
            self.channel.0.arrived.notify_waiters();
        }
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.give_back();
    }
}
