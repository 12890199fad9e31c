//! `fidelity`: the same changes through the simulator, and through a daemon with time scaled down.

use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use merge_queue_model::Settings;
use stagehost_api::gateway::GetRequestHistoryByIdRequest;
use stagehost_simulator::{
    Arrivals, BatchTime, Change, MINUTE_MS, Run, Stagehost, Synthetic, percentile,
};
use stagehost_testbed::{Kind, Setup};

use crate::Figure;
use crate::daemon::Daemon;

/// Ten minutes take a second.
const SCALE: i64 = 600;
const WORKERS: usize = 6;
const CHANGES: usize = 300;

const WORKLOAD: Synthetic = Synthetic {
    arrivals: Arrivals::Steady(15.0),
    median_minutes: 10.0,
    batch_time: BatchTime::Slowest,
    bad: 0.1,
    flaky: 0.0,
    pairs: 0.0,
    has_lanes: false,
};

/// It takes its slowest member's time, and a scaled minute to stop.
const BUILD: &str = r#"
uris=$SQ_BASE_URIS$SQ_HEAD_URIS
trap 'sleep 0.1; exit 1' TERM
sleep $(echo "$uris" | grep -o 's=[0-9.]*' | cut -c3- | sort -n | tail -1 | grep . || echo 1.1) & wait
case "$uris" in *bad*) exit 1; esac
"#;

pub async fn measure(setup: &Setup, store: Kind) -> Result<Vec<Figure>> {
    let (max_batch, retries) = (Settings::GOOD_MAX_BATCH, Settings::GOOD_RETRIES);
    let mut workload = WORKLOAD.workload(0);
    workload.changes.truncate(CHANGES);
    (workload.measured_ms.start, workload.tick_ms) = (0, 0);
    let simulated =
        Run::of(&workload, WORKERS, &mut Stagehost::new(&workload, WORKERS, max_batch, retries));

    let queue = format!(
        "fake = true\nbuild = 'test'\nbudget = {WORKERS}\nmax_batch = {max_batch}\nretries = {retries}"
    );
    let daemon = Daemon::start(
        setup,
        store,
        &format!("[commands.test]\nrun = '''{BUILD}'''\n[queues.q]\n{queue}"),
    )
    .await?;
    let arrive = async |(number, change): (usize, &Change)| {
        tokio::time::sleep(Duration::from_millis((change.arrival_ms / SCALE) as u64)).await;
        let (kind, seconds) =
            (if change.is_bad { "bad" } else { "good" }, (change.build_ms / SCALE) as f64 / 1000.0);
        daemon.land("q", format!("{kind}-{number}?s={seconds}")).await
    };
    let sqids = try_join_all(workload.changes.iter().enumerate().map(arrive)).await?;
    daemon.settled().await?;
    let (mut turnarounds, mut delays) = (Vec::new(), Vec::new());
    for (sqid, change) in sqids.into_iter().zip(&workload.changes) {
        let request = GetRequestHistoryByIdRequest { sqid, queue: "q".into() };
        let events = daemon
            .host
            .client
            .gateway()
            .get_request_history_by_id(request)
            .await?
            .into_inner()
            .events;
        if let Some(landed) = events.iter().find(|event| event.status == "landed") {
            let turnaround_ms = (landed.timestamp_ms - events[0].timestamp_ms) * SCALE;
            turnarounds.push(turnaround_ms as f64 / MINUTE_MS);
            delays.push((turnaround_ms - change.build_ms) as f64 / MINUTE_MS);
        }
    }
    let figure = |name, real, simulated| Figure {
        limits: vec![("the simulator's", vec![simulated])],
        ..Figure::new(name, "minutes", vec![real])
    };
    Ok(vec![
        figure(
            "fidelity-turnaround-p50",
            percentile(&mut turnarounds, 50),
            simulated.turnaround_p50,
        ),
        figure(
            "fidelity-turnaround-p95",
            percentile(&mut turnarounds, 95),
            simulated.turnaround_p95,
        ),
        figure("fidelity-delay-p95", percentile(&mut delays, 95), simulated.delay_p95),
    ])
}
