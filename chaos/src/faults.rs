//! Each kind of fault, and how it is mended.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use futures::FutureExt;
use futures::future::BoxFuture;
use stagehost_api::admin::{ChangeRequest, Component, DeployRequest};
use stagehost_testbed::{Kind, Trap, limit_file_size};
use tokio::time::{sleep, timeout};

use crate::streams::STAGES;
use crate::world::{LEASE, Member, Victims, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Fault {
    /// SIGKILL, and a restart at once or after the lease has expired.
    Kill,
    /// SIGTERM, and a restart.
    Terminate,
    /// SIGSTOP, for longer than the lease if other hosts can take over.
    Freeze,
    /// A deploy or a rollback.
    Swap,
    /// Writes to the SQLite file fail for a while.
    FillDisk,
    /// The server is killed, and recovers from its log.
    CrashDatabase,
    /// All of a host's connections break.
    Cut,
    /// Nothing moves on a host's connections, for up to twice the lease.
    Stall,
    /// A connection breaks as a commit is sent.
    DropCommit,
    /// A commit arrives after its host has seen the connection break.
    OrphanCommit,
    /// A commit is held up, perhaps until the server gives up on it.
    DelayCommit,
    /// A host's leases are taken while it believes them good, as when the database's clock jumps.
    Revoke,
}

use Fault::*;

type Mend = BoxFuture<'static, Result<()>>;

/// A host that has no shards just now commits nothing.
const FOR_COMMIT: Duration = Duration::from_secs(1);

impl Fault {
    /// Each kind as often as it should come.
    pub(crate) fn deck(store: Kind, only: &[Self]) -> Vec<Self> {
        let weights: &[_] = match store {
            Kind::Sqlite => &[(Kill, 10), (Terminate, 2), (Freeze, 2), (Swap, 3), (FillDisk, 4)],
            _ => &[
                (Kill, 6),
                (Terminate, 2),
                (Freeze, 3),
                (Swap, 4),
                (CrashDatabase, 1),
                (Cut, 5),
                (Stall, 2),
                (DropCommit, 5),
                (OrphanCommit, 7),
                (DelayCommit, 2),
                (Revoke, 4),
            ],
        };
        let wanted = weights.iter().filter(|(fault, _)| only.is_empty() || only.contains(fault));
        wanted.flat_map(|&(fault, weight)| std::iter::repeat_n(fault, weight)).collect()
    }

    /// `None` if it missed, and has to be tried again.
    pub(crate) async fn inject(
        self,
        world: &Arc<World>,
        victims: Victims,
        seed: u64,
    ) -> Result<Option<Mend>> {
        let (mut random, Member { host, link, .. }) =
            (fastrand::Rng::with_seed(seed), &world.members[victims.first]);
        let (is_alone, link) =
            (link.is_none(), link.as_ref().context("the fault needs a database server"));
        let lasts = match self {
            Freeze | FillDisk if is_alone => LEASE.mul_f64(0.05 + random.f64() / 4.0),
            Freeze => LEASE.mul_f64(1.2 + random.f64() / 2.0),
            Kill if !is_alone && random.u8(..3) == 0 => LEASE.mul_f64(1.5),
            Stall => LEASE.mul_f64(2.0 * random.f64()),
            OrphanCommit => LEASE.mul_f64(0.4 * random.f64()),
            DelayCommit => LEASE.mul_f64(random.f64()),
            _ => Duration::ZERO,
        };
        let mut is_hit = true;
        match self {
            Kill => host.pid().map(|_| host.kill())?,
            Terminate => {}
            Freeze => host.freeze(true)?,
            Swap => is_hit = swap(world, &mut random).await?,
            FillDisk => limit_file_size(host.pid()?, Some(random.u64(..1 << 20)))?,
            CrashDatabase => world.database.crash(),
            Cut => link?.cut(),
            Stall => link?.stall(true),
            DropCommit => is_hit = timeout(FOR_COMMIT, link?.trap(Trap::Drop)).await.is_ok(),
            OrphanCommit => {
                is_hit = timeout(FOR_COMMIT, link?.trap(Trap::Orphan(lasts))).await.is_ok()
            }
            DelayCommit => {
                is_hit = timeout(FOR_COMMIT, link?.trap(Trap::Delay(lasts))).await.is_ok()
            }
            Revoke => is_hit = revoke(world, &host.address).await.unwrap_or(false),
        }
        let world = world.clone();
        let mend = async move {
            let (Member { host, link, .. }, _victims) = (&world.members[victims.first], victims);
            sleep(lasts).await;
            match self {
                Kill => host.run().await,
                Terminate => host.stop().await.and(host.run().await),
                Freeze => host.freeze(false),
                FillDisk => limit_file_size(host.pid()?, None),
                CrashDatabase => world.database.run().await,
                _ => {
                    link.iter().for_each(|link| link.stall(false));
                    Ok(())
                }
            }
        };
        Ok(is_hit.then(|| mend.boxed()))
    }
}

/// Returns whether the change was made.
async fn swap(world: &World, random: &mut fastrand::Rng) -> Result<bool> {
    let stage = format!("ledger/{}", STAGES[random.usize(..STAGES.len())]);
    if random.u8(..4) == 0 {
        let request = ChangeRequest { stages: vec![stage], ..Default::default() };
        return Ok(world
            .call(random, async |client| client.admin().rollback(request).await)
            .await
            .is_some());
    }
    // A custom section with an empty name makes it another version.
    let wasm =
        [std::fs::read(world.setup.component("ledger"))?, vec![0, 2, 0, random.u8(..8)]].concat();
    let request = DeployRequest {
        components: vec![Component { stage, wasm, source: String::new() }],
        ..Default::default()
    };
    Ok(world.call(random, async |client| client.admin().deploy(request).await).await.is_some())
}

/// Does what another host does on finding the leases expired.
async fn revoke(world: &World, address: &str) -> Result<bool> {
    let mut session = world.database.connect().await?;
    let name = session.sql(&format!("SELECT name FROM hosts WHERE address = '{address}'")).await?;
    let Some(name) = name.first() else { return Ok(false) };
    let evict = format!(
        "DELETE FROM hosts WHERE name = '{name}'; DELETE FROM leases WHERE host = '{name}'"
    );
    session.sql(&format!("BEGIN; {evict}; COMMIT")).await?;
    session.close().await.and(Ok(true))
}
