//! `drain`: stored messages through a stage that does nothing.

use std::time::Instant;

use anyhow::{Result, ensure};
use stagehost_testbed::{Kind, Setup};

use crate::daemon::{self, Daemon};
use crate::peers::{Peers, Work};
use crate::{Figure, RUNS, chain};

pub const JOBS: u32 = 128_000;
const BATCH: u32 = 1000;

pub async fn measure(setup: &Setup, store: Kind) -> Result<Vec<Figure>> {
    let (mut peers, mut recent, mut old) =
        (Peers::install(setup, store, Work::Drain)?, Vec::new(), Vec::new());
    let daemon = chain::start(setup, store).await?;
    for _ in 0..RUNS {
        recent.push(rate(setup, &daemon, "").await?);
        // They outlast a tenth of this retention, so settling writes each one's row again.
        old.push(rate(setup, &daemon, "retention = '1s'\n").await?);
        peers.take_turns(&daemon.database).await?;
    }
    let own = [("drain", recent), ("drain-old", old)].map(|(name, samples)| Figure {
        limits: peers.fastest().into_iter().collect(),
        ..Figure::new(name, "jobs/s", samples)
    });
    Ok(own.into_iter().chain(peers.figures()).collect())
}

async fn rate(setup: &Setup, daemon: &Daemon, while_filling: &str) -> Result<f64> {
    let config = chain::config(setup) + &chain::reuse();
    daemon.start_again(&(config.clone() + while_filling)).await?;
    daemon.set_paused("fifth", true).await?;
    for batch in 0..JOBS / BATCH {
        let numbers = batch * BATCH..(batch + 1) * BATCH;
        let payloads = daemon::payloads(numbers.map(|number| format!("{{\"number\":{number}}}")));
        let scope = format!("scope-{}", batch % chain::SCOPES);
        daemon.publish(["chain", &scope, "fifth"], payloads).await?;
    }
    // So that it has to read them, as the peers do.
    daemon.host.stop().await?;
    daemon.host.configure(&config)?;
    daemon.host.run().await?;
    let started = Instant::now();
    daemon.set_paused("fifth", false).await?;
    daemon::emptied(&daemon.database, "deliveries").await?;
    let rate = f64::from(JOBS) / started.elapsed().as_secs_f64();
    daemon.host.kill();
    let kept = daemon.database.sql("SELECT COUNT(*) FROM messages WHERE kind = 0").await?;
    ensure!(kept == [JOBS.to_string()], "{kept:?} of {JOBS} messages were settled");
    Ok(rate)
}
