//! Hosts, and their leases on shards.
//!
//! A host has one row, which holds its fencing number and the expiry of all its leases. Whatever it
//! commits ends by locking that row and finding its number there. Leases are taken from a host only by
//! deleting the row, and a host that joins again changes the number. Either waits for a commit that has
//! passed the check, and fails every later one. So once that is done, the database shows all that the
//! old holder will ever write, even if the answer to its last commit was lost.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::counters::{self, FENCE, ID_FLOOR, Revisions};
use crate::db::{Connection, Row, Sql, sql, values};
use crate::{Error, Result, Store};

pub const MOST_HOSTS: i64 = 256;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    /// The same after a restart, so that the host need not wait for its own leases to expire.
    pub name: String,
    /// Where other hosts reach it.
    pub address: String,
    /// Those that it takes shards of.
    pub pipelines: Vec<Arc<str>>,
    /// For each pipeline that it was told to run, a digest of its own wiring and components.
    pub files: BTreeMap<String, String>,
    /// The SHA-256 of its token, in hex.
    pub token_digest: String,
}

/// Proof of having joined. It stops working when the host is evicted, leaves or joins again.
#[derive(Clone, Debug)]
pub struct Fence {
    host: String,
    number: i64,
    /// Below [`MOST_HOSTS`], and no other host's.
    pub seat: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShardId {
    pub pipeline: Arc<str>,
    pub number: u32,
}

#[derive(Debug, Default)]
pub struct Cluster {
    /// In the order of their names, each with whether its leases have expired.
    pub hosts: Vec<(Host, bool)>,
    /// Each with the name of its host.
    pub leases: Vec<(ShardId, String)>,
    /// As of after the leases were read.
    pub revisions: Revisions,
}

impl Host {
    /// Its pipelines and its files, as they are stored.
    fn lists(&self) -> [String; 2] {
        let files: Vec<_> =
            self.files.iter().map(|(name, digest)| format!("{name}={digest}")).collect();
        [self.pipelines.join(" "), files.join(" ")]
    }
}

impl Store {
    /// A host that is still there under this name is fenced off, and its leases are kept.
    pub async fn join(&self, host: &Host) -> Result<Fence> {
        let mut db = self.pools.leases.begin().await?;
        let number = counters::advance(&mut db, FENCE).await?;
        counters::refuse_if_moved(&mut db).await?;
        let others = sql!("SELECT seat FROM hosts WHERE name <> ?", &host.name);
        let taken = db.all(others, Row::int).await?;
        let seat = (0..MOST_HOSTS).find(|seat| !taken.contains(seat)).ok_or_else(|| {
            Error::Unfit(format!("it has {MOST_HOSTS} hosts, which is the limit; stop one"))
        })?;
        let now = db.dialect.now_ms();
        let now_ms = db.first(sql!("SELECT {now}"), Row::int).await?.unwrap_or(0);
        let columns =
            ["fence", "seat", "address", "pipelines", "files", "token_digest", "expires_at_ms"];
        let ([pipelines, files], expiry) = (host.lists(), now_ms + millis(self.lease));
        let Host { name, address, token_digest, .. } = host;
        let row = values![name, number, seat, address, &pipelines, &files, token_digest, expiry];
        let into = format!("hosts (name, {})", columns.join(", "));
        db.insert(&into, &db.dialect.on_conflict("name", &columns), &[row]).await?;
        // It may have been restored since this host started.
        self.id_floor.store(counters::get(&mut db, ID_FLOOR).await?.unsigned_abs(), Relaxed);
        db.commit().await?;
        Ok(Fence { host: name.clone(), number, seat })
    }

    /// Extends the host's leases, and updates its pipelines and files.
    pub async fn renew(&self, fence: &Fence, host: &Host) -> Result<()> {
        let (mut db, [pipelines, files]) = (self.pools.leases.get().await?, host.lists());
        let now = db.dialect.now_ms();
        let renew = sql!(
            "UPDATE hosts SET expires_at_ms = {now} + ?, pipelines = ?, files = ? WHERE name = ? AND fence = ?",
            millis(self.lease),
            &pipelines,
            &files,
            &fence.host,
            fence.number
        );
        if db.execute(renew).await? == 1 { Ok(()) } else { Err(Error::Fenced) }
    }

    pub async fn cluster(&self) -> Result<Cluster> {
        let mut db = self.pools.leases.get().await?;
        let leases = db.all(sql!("SELECT pipeline, shard, host FROM leases"), |row| {
            let (pipeline, number) = (row.text()?.into(), row.int()? as u32);
            Ok((ShardId { pipeline, number }, row.text()?))
        });
        let leases = leases.await?;
        let hosts = hosts(&mut db).await?;
        Ok(Cluster { hosts, leases, revisions: counters::revisions(&mut db).await? })
    }

    /// Gives up some leases, and takes those of `claimed` that are free.
    pub async fn trade(
        &self,
        fence: &Fence,
        released: &[ShardId],
        claimed: &[ShardId],
    ) -> Result<()> {
        let mut db = self.pools.leases.begin().await?;
        check(&mut db, fence).await?;
        for shards in released.chunk_by(|a, b| a.pipeline == b.pipeline) {
            let numbers: Vec<_> = shards.iter().map(|shard| shard.number.into()).collect();
            let (host, pipeline) = (&fence.host, &shards[0].pipeline);
            let head = sql!(
                "DELETE FROM leases WHERE host = ? AND pipeline = ? AND shard",
                host,
                pipeline
            );
            db.for_each_in(head, &numbers).await?;
        }
        let rows: Vec<_> = claimed
            .iter()
            .map(|shard| values![&shard.pipeline, shard.number, &fence.host])
            .collect();
        let keep = db.dialect.on_conflict("pipeline, shard", &[]);
        db.insert("leases (pipeline, shard, host)", &keep, &rows).await?;
        db.commit().await
    }

    /// Frees a host's shards if its leases have expired. Returns whether they had.
    pub async fn evict(&self, host: &str) -> Result<bool> {
        let now = self.pools.leases.dialect.now_ms();
        // The lock on a SQLite file proves that every other host is gone.
        let has_expired =
            if self.is_shared { sql!("expires_at_ms < {now}") } else { sql!("1 = 1") };
        self.remove(host, has_expired).await
    }

    /// The same before they have expired.
    pub async fn expel(&self, host: &str) -> Result<bool> {
        self.remove(host, sql!("1 = 1")).await
    }

    /// Each host's name, and how long its leases have left.
    pub async fn leases_left_ms(&self) -> Result<Vec<(String, i64)>> {
        let (mut db, now) = (self.pools.lookups.get().await?, self.pools.lookups.dialect.now_ms());
        db.all(sql!("SELECT name, expires_at_ms - {now} FROM hosts"), |row| {
            Ok((row.text()?, row.int()?))
        })
        .await
    }

    /// Frees the host's shards at once.
    pub async fn leave(&self, fence: &Fence) -> Result<()> {
        self.remove(&fence.host, sql!("fence = ?", fence.number)).await.map(drop)
    }

    async fn remove(&self, host: &str, condition: Sql<'_>) -> Result<bool> {
        let mut db = self.pools.leases.begin().await?;
        let remove = sql!("DELETE FROM hosts WHERE name = ? AND", host).and(condition);
        let is_removed = db.execute(remove).await? == 1;
        if is_removed {
            db.execute(sql!("DELETE FROM leases WHERE host = ?", host)).await?;
        }
        db.commit().await.and(Ok(is_removed))
    }
}

/// Fails unless the fence still stands, and keeps it standing until the transaction ends.
pub(crate) async fn check(db: &mut Connection, fence: &Fence) -> Result<()> {
    let lock = db.dialect.for_update();
    let own =
        sql!("SELECT 1 FROM hosts WHERE name = ? AND fence = ? {lock}", &fence.host, fence.number);
    db.first(own, Row::int).await?.map(drop).ok_or(Error::Fenced)
}

pub(crate) async fn hosts(db: &mut Connection) -> Result<Vec<(Host, bool)>> {
    let now = db.dialect.now_ms();
    let all = sql!(
        "SELECT name, address, pipelines, files, token_digest, expires_at_ms - {now} FROM hosts ORDER BY name"
    );
    db.all(all, |row| {
        let host = Host {
            name: row.text()?,
            address: row.text()?,
            pipelines: row.text()?.split_whitespace().map(Arc::from).collect(),
            files: (row.text()?.split(' ').filter_map(|pair| pair.split_once('=')))
                .map(|(name, digest)| (name.to_owned(), digest.to_owned()))
                .collect(),
            token_digest: row.text()?,
        };
        Ok((host, row.int()? < 0))
    })
    .await
}

fn millis(duration: Duration) -> i64 {
    duration.as_millis() as i64
}
