//! Bridges to outside systems. SQL stays the record, and no stage knows of them.
//!
//! What goes out commits as a reminder, which the [`outbox`] sends and then deletes. What comes in is
//! committed and then acknowledged ([`inbound`]). A crash between two such steps repeats a message, so
//! each has an id.

mod inbound;
mod letters;
mod link;
mod outbox;
mod sweeper;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use letters::reminder;
pub(crate) use outbox::Outbox;
use parking_lot::Mutex;
use stagehost_brokers::webhook::Inlet;
use stagehost_brokers::{Encoder, Transport};
use stagehost_store::Outstanding;

use crate::{Engine, Error};

/// By name. The pipelines' manifests say which topics each carries.
pub type Bridges = BTreeMap<String, Arc<Bridge>>;

pub struct Bridge {
    pub transport: Arc<dyn Transport>,
    pub encoder: Arc<dyn Encoder>,
    /// Set if the server is to take webhooks for it.
    pub inlet: Option<Inlet>,
    /// How long a reminder is left to the host that made it.
    pub fresh: Duration,
    pub scope: Pick,
    pub partition: Pick,
    pub meter: Mutex<Meter>,
}

/// Where an inbound message's scope or partition comes from.
pub enum Pick {
    /// Its label, or else `default`.
    Label,
    Fixed(String),
    /// This field of its payload.
    Field(String),
}

/// What a bridge has done on this host since it was configured.
#[derive(Clone, Default)]
pub struct Meter {
    /// From memory, straight after the commit.
    pub sent_happy: u64,
    pub sent_by_sweep: u64,
    /// Messages that were refused for now.
    pub refusals: u64,
    pub received: u64,
    pub dead_letters: u64,
    /// Why the last thing that it tried failed, if it did.
    pub trouble: Option<String>,
}

impl Bridge {
    /// Logs each change once, however long it lasts.
    fn set_trouble(&self, name: &str, new: Option<&str>) {
        let old = std::mem::replace(&mut self.meter.lock().trouble, new.map(str::to_owned));
        match new {
            _ if old.as_deref() == new => {}
            Some(error) => tracing::warn!(bridge = name, error, "a bridge failed; trying again"),
            None => tracing::info!(bridge = name, "a bridge works again"),
        }
    }
}

impl Engine {
    /// What the outbox holds, for bridges that are gone too.
    pub async fn outstanding(&self) -> Result<Vec<Outstanding>, Error> {
        Ok(self.flushed_store().await?.outstanding().await?)
    }
}
