//! All of the host's SQL. It stores rows and knows nothing of wasm or of what payloads mean.
//!
//! Writes arrive as a [`Batch`], which is one transaction under a [`Fence`]. Each statement is written
//! once, and [`db`] holds what differs between SQLite, MySQL and PostgreSQL. No statement needs
//! auto-increment ids, `RETURNING`, advisory locks or anything else that a pooler or a distributed
//! engine may lack.

mod audit;
mod batch;
mod commit;
mod copy;
mod counters;
mod counts;
mod db;
mod error;
mod hosts;
mod listing;
mod pauses;
mod read;
mod recordings;
mod reminders;
mod retention;
mod rows;
mod schema;
mod selection;
mod tokens;
mod versions;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub use audit::AuditEntry;
pub use batch::{Batch, Change};
pub use copy::{Purpose, copy, copy_access, has_data, mark_restored, refuse_if_moved};
pub use counters::Revisions;
pub use counts::{Backlog, Count, Lag, Reach, Rows};
pub use db::{Location, Page};
use db::{Pool, Pools};
pub use error::{Error, Result};
pub use hosts::{Cluster, Fence, Host, MOST_HOSTS, ShardId};
pub use read::Holding;
pub use reminders::{Outstanding, Reminder, ReminderIds};
pub use retention::{Expired, Sweep};
pub use rows::{
    Delivery, Deploy, InboxEntry, Message, MessageId, PartitionId, Pause, Recorded, ScopeId, Wait,
};
pub use schema::MIGRATIONS;
pub use selection::{Place, Selection};
pub use tokens::{Session, Token};
pub use versions::Release;

#[derive(Clone)]
pub struct Store {
    pools: Pools,
    /// How long a host's leases outlast its last word. A database that is slower is given up on.
    pub lease: Duration,
    /// Other hosts may be using it.
    pub is_shared: bool,
    id_floor: Arc<AtomicU64>,
}

impl Store {
    /// Opens a database for a host to run on, creating and migrating its tables as needed.
    pub async fn open(location: &Location, lease: Duration) -> Result<Self> {
        let store = Self::open_with(location, lease, MIGRATIONS).await?;
        store.refuse_if_moved().await.and(Ok(store))
    }

    /// The same, as a binary with these migrations would.
    pub async fn open_with(
        location: &Location,
        lease: Duration,
        migrations: &[&str],
    ) -> Result<Self> {
        let (pools, is_shared) = (Pools::new(location, lease), location.file().is_none());
        // Only a migration may take long.
        if !schema::is_current(&pools.writes, migrations).await? {
            schema::migrate(&Pool::patient(location), migrations).await?;
        }
        Ok(Self { pools, lease, is_shared, id_floor: Arc::default() })
    }

    /// Above every id that a stage gave out before the last restore, or 0. As of the last joining.
    pub fn id_floor(&self) -> u64 {
        self.id_floor.load(Ordering::Relaxed)
    }

    pub async fn close(&self) {
        self.pools.close().await;
    }
}
