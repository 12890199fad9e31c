//! Connections, kept for use again only if their last use ended cleanly.
//!
//! That is why this is not sqlx's pool, which takes back a connection that was dropped in the middle of
//! a statement and then waits for it, with no time limit. Here such a connection is closed, and the
//! server rolls its transaction back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::connection::{Raw, within};
use super::dialect::Dialect;
use super::{Connection, Location};
use crate::Result;

/// For work that grows with the data: migrations, copies and counts.
const PATIENCE: Duration = Duration::from_secs(3600);

/// Each kind of work has connections of its own, so that none can crowd another out.
#[derive(Clone)]
pub(crate) struct Pools {
    pub writes: Pool,
    pub reads: Pool,
    /// Reads that go through a whole table.
    pub scans: Pool,
    /// What operators read.
    pub lookups: Pool,
    pub leases: Pool,
}

#[derive(Clone)]
pub(crate) struct Pool {
    pub dialect: Dialect,
    /// How long a statement may take.
    pub(super) deadline: Duration,
    /// How long the server lets a transaction sit idle.
    pub(super) idle_limit: Duration,
    location: Arc<Location>,
    writes: bool,
    room: Arc<Semaphore>,
    /// The most recently used comes last.
    unused: Arc<Mutex<Vec<(Raw, Instant)>>>,
}

impl Pools {
    pub fn new(location: &Location, lease: Duration) -> Self {
        let one = Pool::patient(location);
        let lane = |pool: &Pool, size, deadline| Pool {
            room: Arc::new(Semaphore::new(size)),
            deadline,
            ..pool.clone()
        };
        if location.file().is_some() {
            // SQLite has one writer at a time; queueing for a connection beats polling for its lock.
            let (writes, reader) = (lane(&one, 1, PATIENCE), Pool::reader(location));
            let (reads, scans) = (lane(&reader, 4, PATIENCE), lane(&reader, 2, PATIENCE));
            let lookups = lane(&reader, 4, PATIENCE);
            return Self { leases: writes.clone(), writes, reads, scans, lookups };
        }
        let one = Pool { idle_limit: (lease / 2).max(Duration::from_secs(1)), ..one };
        Self {
            writes: lane(&one, 3, lease * 2),
            reads: lane(&one, 8, lease * 2),
            scans: lane(&one, 2, lease * 20),
            lookups: lane(&one, 3, lease * 20),
            leases: lane(&one, 1, lease),
        }
    }

    pub async fn close(&self) {
        // The last connection to close tidies a SQLite file up, if it may write.
        self.reads.close().await;
        self.writes.close().await;
    }
}

impl Pool {
    pub fn patient(location: &Location) -> Self {
        Self {
            dialect: location.dialect(),
            deadline: PATIENCE,
            idle_limit: PATIENCE,
            location: Arc::new(location.clone()),
            writes: true,
            room: Arc::new(Semaphore::new(2)),
            unused: Arc::default(),
        }
    }

    /// It creates and changes no file.
    pub fn reader(location: &Location) -> Self {
        Self { writes: false, ..Self::patient(location) }
    }

    pub async fn get(&self) -> Result<Connection> {
        const TO_CONNECT: Duration = Duration::from_secs(10);

        let place = self.room.clone().acquire_owned().await.map_err(|_| sqlx::Error::PoolClosed)?;
        let (shelf_life, deadline) = (self.dialect.shelf_life(self.idle_limit), self.deadline);
        let kept = {
            let mut unused = self.unused.lock();
            for (stale, _) in unused.extract_if(.., |(_, since)| since.elapsed() > shelf_life) {
                tokio::spawn(within(TO_CONNECT, stale.close()));
            }
            unused.pop()
        };
        if let Some((raw, _)) = kept {
            return Ok(Connection::new(raw, self.clone(), place));
        }
        let connect = async {
            let mut raw = self.location.connect(self.writes).await?;
            if let Some(greeting) = self.dialect.greeting(self.idle_limit) {
                raw.script(greeting).await?;
            }
            Ok(raw)
        };
        let raw = within(deadline.min(TO_CONNECT), Box::pin(connect)).await?;
        Ok(Connection::new(raw, self.clone(), place))
    }

    /// The transaction is rolled back unless [`Connection::commit`] is called.
    pub async fn begin(&self) -> Result<Connection> {
        self.get().await?.begin(self.dialect.begin(self.idle_limit)).await
    }

    pub async fn close(&self) {
        let unused = std::mem::take(&mut *self.unused.lock());
        for (raw, _) in unused {
            within(Duration::from_secs(5), raw.close()).await.ok();
        }
    }

    pub(super) fn keep(&self, raw: Raw) {
        self.unused.lock().push((raw, Instant::now()));
    }

    /// What broke one connection has probably broken the rest.
    pub(super) fn forget(&self) {
        self.unused.lock().clear();
    }
}
