//! `swap`: how soon a stage that the daemon has never seen is live, and what that costs deliveries.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use stagehost_api::admin::{Component, DeployRequest};
use stagehost_testbed::{Kind, Setup};

use crate::daemon::Daemon;
use crate::{Figure, chain, now_ms};

const SWAPS: u32 = 20;

/// Makes 2,500 hops a second.
const MESSAGE_EVERY: Duration = Duration::from_millis(2);

const BETWEEN_SWAPS: Duration = Duration::from_millis(500);

pub async fn measure(setup: &Setup, store: Kind) -> Result<Vec<Figure>> {
    let daemon = chain::start(setup, store).await?;
    let is_over = Cell::new(false);
    let (due, swaps) = tokio::try_join!(load(&daemon, &is_over), async {
        let swaps = swap_in_turn(&daemon, setup).await;
        is_over.set(true);
        swaps
    })?;
    daemon.settled().await?;
    let hops = chain::committed_hops(&daemon).await?;

    // Each message counts from when it was due, so a stall cannot hide by slowing the load.
    let (mut during, mut between) = (Vec::new(), Vec::new());
    for (number, due_ms) in due.into_iter().enumerate() {
        let at_ms = *hops.get(&format!("fifth/{number:08}")).context("a message was lost")? as f64;
        let is_during = swaps.iter().any(|(start, end)| at_ms >= *start && due_ms <= *end);
        if is_during { &mut during } else { &mut between }.push(at_ms - due_ms.floor());
    }
    let [during, between] = [during, between].map(|mut waits| {
        waits.sort_by(f64::total_cmp);
        waits.get(waits.len() * 99 / 100).copied().unwrap_or_default()
    });
    let figure = |name, samples| Figure::new(name, "ms", samples);
    Ok(vec![
        figure("swap", swaps.iter().map(|(start, end)| end - start).collect()),
        figure("swap-p99-between", vec![between]),
        figure("swap-p99-added", vec![during - between]),
    ])
}

/// Publishes at a steady rate. Returns when each message was due.
async fn load(daemon: &Daemon, is_over: &Cell<bool>) -> Result<Vec<f64>> {
    let (started, started_ms) = (Instant::now(), now_ms());
    let numbers = stream::iter(0..).take_while(|_| std::future::ready(!is_over.get()));
    let due = numbers.then(async |number| {
        tokio::time::sleep_until((started + MESSAGE_EVERY * number).into()).await;
        number
    });
    let publish = async |number| {
        chain::publish(daemon, number).await?;
        Ok(started_ms + (MESSAGE_EVERY * number).as_secs_f64() * 1000.0)
    };
    due.map(publish).buffered(1024).try_collect().await
}

/// Deploys a stage of the chain again and again, as new to the compile cache each time.
/// Returns when each deploy was asked for, and when it was live.
async fn swap_in_turn(daemon: &Daemon, setup: &Setup) -> Result<Vec<(f64, f64)>> {
    let mut swaps = Vec::new();
    for _ in 0..SWAPS {
        tokio::time::sleep(BETWEEN_SWAPS).await;
        let (wasm, salt) = (std::fs::read(setup.component("chain"))?, now_ms().to_le_bytes());
        // A custom section with an empty name.
        let wasm = [&wasm[..], &[0, 9, 0], &salt].concat();
        let components =
            vec![Component { stage: "chain/third".into(), wasm, source: String::new() }];
        let start = now_ms();
        daemon
            .host
            .client
            .admin()
            .deploy(DeployRequest { components, ..DeployRequest::default() })
            .await?;
        swaps.push((start, now_ms()));
    }
    Ok(swaps)
}
