//! `idle`: what the daemon takes to start, and to do nothing.

use std::time::{Duration, Instant};

use anyhow::Result;
use stagehost_testbed::{Kind, Setup};

use crate::daemon::Daemon;
use crate::{Figure, pipeline};

const STARTS: usize = 7;
const WATCHED: Duration = Duration::from_secs(20);

pub async fn measure(setup: &Setup, store: Kind) -> Result<Vec<Figure>> {
    let Daemon { host, database: _database } =
        Daemon::start(setup, store, pipeline::CONFIG).await?;
    let (client, mut starts) = (reqwest::Client::builder().no_proxy().build()?, Vec::new());
    for _ in 0..STARTS {
        host.stop().await?;
        let started = Instant::now();
        host.run().await?;
        while !client
            .get(format!("http://{}/readyz", host.address))
            .send()
            .await?
            .status()
            .is_success()
        {}
        starts.push(started.elapsed().as_secs_f64() * 1000.0);
    }
    let before = host.cpu_seconds()?;
    tokio::time::sleep(WATCHED).await;
    let share = (host.cpu_seconds()? - before) / WATCHED.as_secs_f64();
    Ok(vec![
        Figure::new("idle-ready", "ms", starts),
        Figure::new("idle", "% of core", vec![share * 100.0]),
        Figure::new("idle-memory", "MB", vec![host.memory()?]),
    ])
}
