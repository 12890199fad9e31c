//! `payloads` and `scans`: how the cost of a delivery grows with what it carries and reads.

use std::time::Instant;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use stagehost_testbed::{Kind, Setup};

use crate::chain::{self, Load, USUAL};
use crate::daemon::{self, Daemon};
use crate::{Figure, RUNS, STORE_ALONE};

const MB: usize = 1_000_000;
const SCANS: usize = 100;

pub async fn measure_payloads(setup: &Setup, store: Kind) -> Result<Vec<Figure>> {
    let (daemon, mut figures) = (chain::start(setup, store).await?, Vec::new());
    for (name, load) in [
        ("payloads-1kb", Load { numbers: 0..10_000, payload_bytes: 1000, ..USUAL }),
        ("payloads-1mb", Load { numbers: 0..64, payload_bytes: MB, at_once: 1, ..USUAL }),
    ] {
        let (mut own, mut floor) = (Vec::new(), Vec::new());
        for _ in 0..RUNS {
            daemon.start_again(&chain::config(setup)).await?;
            own.push(load.checked_rate(&daemon).await?);
            floor.push(load.store_alone(&daemon.database).await?);
        }
        figures.push(Figure::new(name, "hops/s", own).against(STORE_ALONE, floor));
    }
    daemon
        .start_again(&(setup.pipeline("probe", &["first", "second"]) + "grant = ['git']"))
        .await?;
    let mut rates = Vec::new();
    for _ in 0..RUNS {
        rates.push(echo_bytes(&daemon).await?);
    }
    figures.push(Figure::new("payloads-1mb-bytes", "hops/s", rates));
    Ok(figures)
}

/// A `bytes` field crosses into a stage as a value for each byte.
async fn echo_bytes(daemon: &Daemon) -> Result<f64> {
    const MESSAGES: u32 = 32;
    let json = format!("{{\"raw\":\"{}\"}}", BASE64_STANDARD.encode(vec![7; MB]));
    let started = Instant::now();
    for _ in 0..MESSAGES {
        daemon.publish(["probe", "scope", "kinds"], daemon::payloads([json.clone()])).await?;
    }
    daemon.settled().await?;
    Ok(f64::from(MESSAGES) / started.elapsed().as_secs_f64())
}

pub async fn measure_scans(setup: &Setup, store: Kind) -> Result<Vec<Figure>> {
    let (daemon, mut figures) = (chain::start(setup, store).await?, Vec::new());
    let send = async |payloads: Vec<String>| {
        let started = Instant::now();
        daemon.publish(["chain", "scope", "fifth"], daemon::payloads(payloads)).await?;
        daemon::emptied(&daemon.database, "deliveries").await?;
        anyhow::Ok(started.elapsed().as_secs_f64() * 1000.0)
    };
    for first in (0..100_000).step_by(1000) {
        send((first..first + 1000).map(chain::payload).collect()).await?;
    }
    // With none, it is the cost of the message and of watching for its end.
    for entries in [0, 100, 10_000] {
        let (scan, mut cold, mut warm) =
            (format!("{{\"number\":{entries},\"data\":\"scan\"}}"), Vec::new(), Vec::new());
        for _ in 0..RUNS {
            daemon.host.stop().await?;
            daemon.host.run().await?;
            cold.push(send(vec![scan.clone()]).await?);
            warm.push(send(vec![scan.clone(); SCANS]).await? / SCANS as f64);
        }
        let found = "SELECT value FROM state WHERE state_key = 'fifth/scanned'";
        let found = daemon.database.sql(found).await?;
        ensure!(found == [entries.to_string()], "a scan found {found:?} of {entries} entries");
        figures.push(Figure::new(&format!("scans-{entries}"), "ms", warm));
        figures.push(Figure::new(&format!("scans-{entries}-cold"), "ms", cold));
    }
    Ok(figures)
}
