//! `soak`: whether throughput, memory and the database stay level under a steady load.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use stagehost_testbed::{Kind, Setup};

use crate::daemon::Daemon;
use crate::{Figure, pipeline};

const SHORT: &str = "[retention]\naudit = '20s'
[pipelines.merge-queue]\nretention = '20s'\nsettings.retention = '20s'
[pipelines.runway]\nretention = '20s'\nsettings.retention = '20s'
[pipelines.forge]\nretention = '20s'\n";

/// The load comes in this many parts a second.
const TICKS: u32 = 10;
const ENDED: &str = "SELECT value FROM state WHERE state_key = 'counter/ended'";

pub async fn measure(setup: &Setup, store: Kind, minutes: u32) -> Result<Vec<Figure>> {
    ensure!(store == Kind::Sqlite, "`soak` measures the size of SQLite's file");
    let config = SHORT.to_owned() + pipeline::CONFIG;
    let full = pipeline::throughput(&Daemon::start(setup, store, &config).await?).await?;
    let (daemon, each) = (Daemon::start(setup, store, &config).await?, full as u32 / 2 / TICKS);

    let (mut ticks, mut numbers) = (tokio::time::interval(Duration::from_secs(1) / TICKS), 0..);
    let (mut quarters, mut ended) = (Vec::new(), 0.0);
    for _ in 0..4 {
        let (started, mut memory) = (Instant::now(), 0.0_f64);
        for _ in 0..minutes * 15 * TICKS {
            ticks.tick().await;
            let changes = numbers.by_ref().take(each as usize).map(|number| ("q", number));
            pipeline::land_all(&daemon, changes).await?;
            memory = memory.max(daemon.host.memory()?);
        }
        let before = std::mem::replace(&mut ended, daemon.database.sql(ENDED).await?[0].parse()?);
        let size = daemon.database.file().metadata()?.len() as f64 / 1e6;
        quarters.push([(ended - before) / started.elapsed().as_secs_f64(), memory, size]);
    }
    let kinds = [("soak", "ended/s"), ("soak-memory", "MB"), ("soak-database", "MB")];
    let figures = kinds.into_iter().enumerate().flat_map(|(place, (name, unit))| {
        let of =
            |name: &str, quarter: usize| Figure::new(name, unit, vec![quarters[quarter][place]]);
        [of(&format!("{name}-halfway"), 1), of(name, 3)]
    });
    Ok(figures.collect())
}
