//! A daemon on a database of its own.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use stagehost_api::Change;
use stagehost_api::admin::{
    ListStagesRequest, PauseStageRequest, Payload, PublishBatchRequest, ResumeStageRequest,
};
use stagehost_api::gateway::{GetRequestSummaryByIdRequest, LandRequest};
use stagehost_store::{Fence, Location, Store};
use stagehost_testbed::{Database, Host, Kind, Setup};

const PATIENCE: Duration = Duration::from_secs(300);

pub struct Daemon {
    pub host: Host,
    pub database: Database,
}

impl Daemon {
    pub async fn start(setup: &Setup, store: Kind, config: &str) -> Result<Self> {
        let database = Database::start(store).await?;
        let host = Host::new(setup, &database.url(), config, &[])?;
        host.run().await.and(Ok(Self { host, database }))
    }

    /// On the same server, with nothing stored.
    pub async fn start_again(&self, config: &str) -> Result<()> {
        self.host.kill();
        self.database.reset().await?;
        self.host.configure(config)?;
        self.host.run().await
    }

    /// In one call, to one partition.
    pub async fn publish(
        &self,
        [pipeline, scope, topic]: [&str; 3],
        payloads: Vec<Payload>,
    ) -> Result<()> {
        let request = PublishBatchRequest {
            pipeline: pipeline.into(),
            scope: scope.into(),
            topic: topic.into(),
            partition: "p".into(),
            payloads,
            is_trial: false,
        };
        let problems = self.host.client.admin().publish_batch(request).await?.into_inner().problems;
        ensure!(problems.is_empty(), "{problems:?}");
        Ok(())
    }

    /// Queues a change, and returns its id.
    pub async fn land(&self, queue: &str, uri: String) -> Result<String> {
        let request = LandRequest {
            queue: queue.into(),
            change: Some(Change { uris: vec![uri] }),
            ..LandRequest::default()
        };
        Ok(self.host.client.gateway().land(request).await?.into_inner().sqid)
    }

    /// Asks in a tight loop.
    pub async fn landed(&self, sqid: &str) -> Result<()> {
        let (queue, _) = sqid.split_once('/').unwrap_or_default();
        let (request, started) = (
            GetRequestSummaryByIdRequest { sqid: sqid.into(), queue: queue.into() },
            Instant::now(),
        );
        loop {
            let answer =
                self.host.client.gateway().get_request_summary_by_id(request.clone()).await?;
            let own = answer.into_inner().request.unwrap_or_default();
            if own.status == "landed" {
                return Ok(());
            }
            ensure!(
                own.status != "error" && started.elapsed() < PATIENCE,
                "{sqid} did not land: {own:?}"
            );
            if started.elapsed() > Duration::from_millis(30) {
                // From here on the asking would cost more than the rounding.
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
    }

    /// Stops a stage everywhere, or lets it go on.
    pub async fn set_paused(&self, stage: &str, is_paused: bool) -> Result<()> {
        let (mut admin, stage) = (self.host.client.admin(), stage.to_owned());
        if is_paused {
            admin.pause_stage(PauseStageRequest { stage, ..Default::default() }).await?;
        } else {
            admin.resume_stage(ResumeStageRequest { stage, ..Default::default() }).await?;
        }
        Ok(())
    }

    /// Returns once the database shows no unsettled message.
    pub async fn settled(&self) -> Result<()> {
        let started = Instant::now();
        loop {
            let listed = self.host.client.admin().list_stages(ListStagesRequest::default()).await?;
            let stages = listed.into_inner().stages;
            ensure!(stages.iter().all(|stage| stage.retrying == 0), "a delivery failed");
            if stages.iter().all(|stage| stage.pending == 0) {
                return Ok(());
            }
            tokio::time::sleep(pause(started)).await;
        }
    }
}

pub fn payloads(texts: impl IntoIterator<Item = String>) -> Vec<Payload> {
    texts.into_iter().map(|json| Payload { json, id: String::new() }).collect()
}

/// The store with no daemon, as a host that runs nothing.
pub async fn store(database: &Database) -> Result<(Store, Fence)> {
    let location = Location::parse(&database.url(), Path::new("")).map_err(anyhow::Error::msg)?;
    let store = Store::open(&location, Duration::from_secs(60)).await?;
    let fence =
        store.join(&stagehost_store::Host { name: "bench".into(), ..Default::default() }).await?;
    Ok((store, fence))
}

/// Returns once a table has no row.
pub async fn emptied(database: &Database, table: &str) -> Result<()> {
    let (mut session, started) = (database.connect().await?, Instant::now());
    while !session.sql(&format!("SELECT 1 FROM {table} LIMIT 1")).await?.is_empty() {
        tokio::time::sleep(pause(started)).await;
    }
    session.close().await
}

/// Between two looks at something that is awaited: often enough for a short wait, and cheap in a long one.
fn pause(started: Instant) -> Duration {
    (started.elapsed() / 10).min(Duration::from_millis(50))
}
