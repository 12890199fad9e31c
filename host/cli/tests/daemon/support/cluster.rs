//! Several daemons on one database server.

use std::collections::BTreeMap;

use stagehost_api::admin::ListHostsRequest;
use stagehost_testbed::{Database, Kind};

use super::{Daemon, Probe, until};

/// No lease expires and no poll comes in a test's time, so what happens was not left to either.
pub const LONG_LEASE: &str = "lease = '10m'\n";
pub const SHORT_LEASE: &str = "lease = '3s'\n";

pub struct Cluster {
    pub hosts: Vec<Daemon>,
    pub database: Database,
}

impl Cluster {
    /// It has no hosts yet. `None` if the server is not installed.
    pub async fn on(kind: Kind) -> Option<Self> {
        let test = std::thread::current().name().unwrap_or("a test").to_owned();
        let database = kind.is_installed(&test).then(|| Database::start(kind))?.await.unwrap();
        Some(Self { hosts: Vec::new(), database })
    }

    /// Starts hosts together that run only the probe, and waits until they have their shares.
    pub async fn of_probe(kind: Kind, probe: &Probe, count: usize, keys: &str) -> Option<Self> {
        let mut cluster = Self::on(kind).await?;
        for _ in 0..count {
            cluster.add(&format!("{keys}{}", probe.config())).args = vec!["--pipeline", "probe"];
        }
        cluster.run().await;
        cluster.balanced("probe", count).await;
        Some(cluster)
    }

    /// It is not running yet.
    pub fn add(&mut self, config: &str) -> &mut Daemon {
        let daemon = self.hosts.push_mut(Daemon::stopped());
        daemon.configure(&format!("database = '{}'\n{config}", self.database.url()));
        daemon
    }

    pub async fn run(&mut self) {
        futures::future::join_all(self.hosts.iter_mut().map(Daemon::run)).await;
    }

    /// How many of a pipeline's shards each host holds, most first.
    pub async fn shares(&self, pipeline: &str) -> Vec<usize> {
        let query = format!(
            "SELECT COUNT(*) FROM leases WHERE pipeline = '{pipeline}' GROUP BY host ORDER BY 1 DESC"
        );
        self.database
            .sql(&query)
            .await
            .unwrap()
            .iter()
            .map(|count| count.parse().unwrap())
            .collect()
    }

    pub async fn balanced(&self, pipeline: &str, hosts: usize) {
        let even: Vec<_> = (0..hosts).map(|place| (64 + hosts - 1 - place) / hosts).collect();
        until("even shares", async || self.shares(pipeline).await == even).await;
    }

    /// The place of the host that has leased a scope.
    pub async fn owner(&self, pipeline: &str, scope: &str) -> usize {
        use sha2::Digest;
        let shard = sha2::Sha256::digest(scope)[0] % 64;
        let query = format!(
            "SELECT address FROM hosts JOIN leases ON host = name WHERE pipeline = '{pipeline}' AND shard = {shard}"
        );
        let address =
            super::eventually("an owner", async || self.database.sql(&query).await.unwrap().pop())
                .await;
        self.hosts.iter().position(|host| host.address() == address).unwrap()
    }
}

impl Daemon {
    /// Each host that it knows of, by address, with its shards of a pipeline.
    pub async fn hosts(&self, pipeline: &str) -> BTreeMap<String, u32> {
        let hosts =
            self.client.admin().list_hosts(ListHostsRequest {}).await.unwrap().into_inner().hosts;
        hosts
            .into_iter()
            .map(|host| {
                (
                    host.address,
                    host.pipelines
                        .iter()
                        .filter(|own| own.name == pipeline)
                        .map(|own| own.shards)
                        .sum(),
                )
            })
            .collect()
    }
}
