//! `pipeline`: independent fake changes through the whole merge queue, from `Land` to `landed`.

use std::time::Instant;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use stagehost_api::admin::{ListStagesRequest, Stage};
use stagehost_testbed::{Kind, Setup};

use crate::daemon::Daemon;
use crate::{Figure, RUNS};

pub const CONFIG: &str = "[queues.q]\nfake = true\nlanes = 'file'\nbudget = 256";
const REQUESTS: u32 = 3000;
const CLIENTS: usize = 64;
const IDLE_REQUESTS: u32 = 101;

pub async fn measure(setup: &Setup, store: Kind) -> Result<Vec<Figure>> {
    let daemon = Daemon::start(setup, store, CONFIG).await?;
    let (latencies, mut fresh, mut reused) = (latencies(&daemon).await?, Vec::new(), Vec::new());
    let stages = daemon.host.client.admin().list_stages(ListStagesRequest::default()).await?;
    let reuse =
        |own: &Stage| format!("\n[pipelines.{}.stages.{}]\nreuse = true", own.pipeline, own.name);
    let reuse: String = stages.into_inner().stages.iter().map(reuse).collect();
    for _ in 0..RUNS {
        for (rates, more) in [(&mut fresh, ""), (&mut reused, &reuse)] {
            daemon.start_again(&(CONFIG.to_owned() + more)).await?;
            rates.push(throughput(&daemon).await?);
        }
    }
    Ok(vec![
        Figure::new("pipeline", "landed/s", fresh),
        Figure::new("pipeline-reuse", "landed/s", reused),
        Figure::new("pipeline-latency", "ms", latencies),
    ])
}

pub async fn throughput(daemon: &Daemon) -> Result<f64> {
    let started = Instant::now();
    let sqids = land_all(daemon, (0..REQUESTS).map(|number| ("q", number))).await?;
    daemon.settled().await?;
    let seconds = started.elapsed().as_secs_f64();
    for sqid in sqids {
        daemon.landed(&sqid).await?;
    }
    Ok(f64::from(REQUESTS) / seconds)
}

async fn latencies(daemon: &Daemon) -> Result<Vec<f64>> {
    let mut latencies = Vec::new();
    for number in 0..IDLE_REQUESTS {
        daemon.settled().await?;
        let started = Instant::now();
        daemon.landed(&daemon.land("q", uri(number)).await?).await?;
        latencies.push(started.elapsed().as_secs_f64() * 1000.0);
    }
    Ok(latencies)
}

/// Takes each change's queue and number.
pub async fn land_all(
    daemon: &Daemon,
    changes: impl Iterator<Item = (&str, u32)>,
) -> Result<Vec<String>> {
    let lands = stream::iter(changes).map(|(queue, number)| daemon.land(queue, uri(number)));
    lands.buffer_unordered(CLIENTS).try_collect().await
}

pub fn uri(number: u32) -> String {
    format!(
        "git://example.com/app/refs%2Fheads%2Fchange-{number}/{number:040x}?sq-files=src/{number}.rs"
    )
}

/// Of those that have not expired.
pub async fn count_landed(daemon: &Daemon) -> Result<u32> {
    let landed =
        "SELECT COUNT(*) FROM state WHERE state_key LIKE 'summary/%' AND value LIKE '%\"landed\"%'";
    Ok(daemon.database.sql(landed).await?[0].parse()?)
}
