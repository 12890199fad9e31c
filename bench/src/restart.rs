//! `restart`: how soon a host that starts on a million waiting messages delivers, and in how much memory.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use stagehost_store::{Batch, Change, Delivery, ScopeId, Wait};
use stagehost_testbed::{Kind, Setup, wait_for};

use crate::daemon::{self, Daemon};
use crate::{Figure, chain};

const MESSAGES: u32 = 1_000_000;
const PARTITIONS: u32 = 100_000;

/// With `scopes` to share the partitions. It stops once the backlog is gone, or after `limit`.
pub async fn measure(
    setup: &Setup,
    store: Kind,
    scopes: u32,
    limit: Duration,
) -> Result<Vec<Figure>> {
    let daemon = chain::start(setup, store).await?;
    daemon.host.kill();
    fill(&daemon, scopes).await?;

    let has = async |table| {
        Ok::<_, anyhow::Error>(
            !daemon.database.sql(&format!("SELECT 1 FROM {table} LIMIT 1")).await?.is_empty(),
        )
    };
    let started = Instant::now();
    daemon.host.run().await?;
    wait_for("a delivery", Duration::from_secs(60), || async {
        Ok(has("state").await?.then_some(()))
    })
    .await?;
    let until_delivering = started.elapsed();
    while started.elapsed() < limit && has("deliveries").await? {
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    let (peak, seconds) = (daemon.host.peak_memory()?, started.elapsed().as_secs_f64());
    daemon.host.kill();
    let hops: f64 = daemon.database.sql("SELECT COUNT(*) FROM state").await?[0].parse()?;

    let figure =
        |what, unit, sample| Figure::new(&format!("restart-{scopes}-{what}"), unit, vec![sample]);
    Ok(vec![
        figure("start", "ms", until_delivering.as_secs_f64() * 1000.0),
        figure("memory", "MB", peak),
        figure("rate", "hops/s", hops / seconds),
    ])
}

/// The messages wait for the fourth stage, so each is also handed on once.
pub async fn fill(daemon: &Daemon, scopes: u32) -> Result<()> {
    let (store, fence) = daemon::store(&daemon.database).await?;
    let now_ms = crate::now_ms() as i64;
    for numbers in (0..MESSAGES).collect::<Vec<_>>().chunks(10_000) {
        let mut batch = Batch::default();
        for &number in numbers {
            let partition = number % PARTITIONS;
            let scope = ScopeId {
                pipeline: "chain".into(),
                scope: format!("scope-{}", partition % scopes).into(),
            };
            let mut message = chain::message("fourth", number, i64::from(number) + 1);
            (message.partition, message.published_at_ms) = (format!("p{partition}").into(), now_ms);
            let (message, stage) = (Arc::new(message), "fourth".into());
            batch.push(&scope, Change::Publish(message.clone()));
            batch.push(
                &scope,
                Change::Deliver(Delivery {
                    stage,
                    message,
                    wait: Wait::default(),
                    cleared_by: String::new(),
                }),
            );
        }
        store.commit(&fence, &batch, now_ms).await?;
    }
    store.leave(&fence).await?;
    store.close().await;
    Ok(())
}
