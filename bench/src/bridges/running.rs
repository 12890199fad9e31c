//! A daemon with one bridge, on the pipeline of `stages/fixtures/relay`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use stagehost::brokers::channel::Channel;
use stagehost_api::Client;
use stagehost_api::admin::{Bridge, ListBridgesRequest, PublishRequest};
use stagehost_testbed::{Database, Host};

use super::{BATCH, Bench, MESSAGES, SCOPES, http};

pub struct Running<'a> {
    pub address: String,
    client: Client,
    database: &'a Database,
    _host: Host,
    _embedded: Option<Embedded>,
}

/// A daemon in this process, on threads of its own.
struct Embedded(Option<(tokio::runtime::Runtime, stagehost::Daemon)>);

impl Drop for Embedded {
    /// Its connections must be closed before the database is reset.
    fn drop(&mut self) {
        if let Some((runtime, daemon)) = self.0.take() {
            std::thread::spawn(move || runtime.block_on(daemon.stop())).join().ok();
        }
    }
}

fn host(bench: &Bench, is_inbound: bool, keys: &str) -> Result<Host> {
    let topics = if is_inbound { "receive = ['third']" } else { "send = ['second']" };
    let config = format!(
        "{}[bridges.bridge]\npipeline = 'relay'\n{topics}\n{keys}",
        bench.setup.pipeline("relay", &["relay"])
    );
    Host::new(bench.setup, &bench.database.url(), &config, &["--pipeline", "relay"])
}

impl<'a> Running<'a> {
    pub async fn apart(bench: &'a Bench<'_>, is_inbound: bool, keys: &str) -> Result<Self> {
        let mut host = host(bench, is_inbound, keys)?;
        host.env = vec![("SECRET", http::secret())];
        host.run().await.and(Ok(Self::of(bench, host, None)))
    }

    pub async fn embedded(
        bench: &'a Bench<'_>,
        is_inbound: bool,
        channel: &Channel,
    ) -> Result<Self> {
        let (host, runtime) = (host(bench, is_inbound, "")?, tokio::runtime::Runtime::new()?);
        let config =
            stagehost::Config::read(&host.config())?.with_transport("bridge", channel.clone());
        let daemon =
            runtime.spawn(stagehost::Daemon::start(config, vec!["relay".into()])).await??;
        Ok(Self::of(bench, host, Some(Embedded(Some((runtime, daemon))))))
    }

    fn of(bench: &'a Bench<'_>, host: Host, _embedded: Option<Embedded>) -> Self {
        let (address, client) = (host.address.clone(), host.client.clone());
        Self { address, client, database: &bench.database, _host: host, _embedded }
    }

    pub async fn publish(&self, topic: &str, round: usize, payload: String) -> Result<()> {
        let (scope, partition) = (format!("scope-{}", round % SCOPES), "*".to_owned());
        let request = PublishRequest {
            pipeline: "relay".into(),
            scope,
            topic: topic.into(),
            partition,
            payload,
            ..Default::default()
        };
        Ok(self.client.admin().publish(request).await.map(drop)?)
    }

    /// Has the stage publish every message, a batch at each delivery. Returns the rate up to the moment
    /// that the last reminder is deleted. The daemon is not asked about that until `arrival` ends.
    pub async fn send_all(self, arrival: impl Future<Output = ()>) -> Result<f64> {
        let (started, order) =
            (Instant::now(), serde_json::json!({ "number": BATCH, "data": "x".repeat(76) }));
        try_join_all(
            (0..MESSAGES / BATCH).map(|round| self.publish("first", round, order.to_string())),
        )
        .await?;
        tokio::time::timeout(Duration::from_secs(120), arrival)
            .await
            .context("messages are missing")?;
        self.until(|own| {
            own.pending == 0 && (own.sent_happy + own.sent_by_sweep) as usize >= MESSAGES
        })
        .await?;
        Ok(MESSAGES as f64 / started.elapsed().as_secs_f64())
    }

    /// What came in before the daemon served does not count.
    pub async fn receive_all(self, feed: impl Future<Output = Result<()>>) -> Result<f64> {
        let (before, started) = (self.until(|_| true).await?.received as usize, Instant::now());
        feed.await?;
        self.until(|own| own.received as usize >= MESSAGES).await?;
        let (rate, database) =
            ((MESSAGES - before) as f64 / started.elapsed().as_secs_f64(), self.database);
        drop(self);
        let stored = database.sql("SELECT COUNT(*) FROM messages WHERE topic = 'third'").await?;
        ensure!(stored == [MESSAGES.to_string()], "{stored:?} of {MESSAGES} messages were stored");
        Ok(rate)
    }

    async fn until(&self, holds: impl Fn(&Bridge) -> bool) -> Result<Bridge> {
        loop {
            let mut listed =
                self.client.admin().list_bridges(ListBridgesRequest {}).await?.into_inner();
            let bridge = listed.bridges.pop().context("there is no bridge")?;
            ensure!(
                bridge.trouble.is_empty() && bridge.dead_letters == 0,
                "the bridge failed: {bridge:?}"
            );
            if holds(&bridge) {
                return Ok(bridge);
            }
            // Counting a full outbox is work for the daemon, so it is asked less often while the end is far off.
            tokio::time::sleep(Duration::from_micros(10_000 + 4 * bridge.pending.unsigned_abs()))
                .await;
        }
    }
}
