//! `reads`: every page and reading command, on a daemon that has much stored.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::Value;
use stagehost_testbed::{Browser, Kind, Setup, TOKEN};

use crate::daemon::Daemon;
use crate::{Figure, chain, pipeline, restart};

const REQUESTS: u32 = 100_000;
/// The queue gets so many at a time.
const WAVE: u32 = 2000;
const WAITING: u32 = 1000;
const DEAD_LETTERS: usize = 1000;
const TIMES: usize = 40;

/// `DEAD` stands for a dead letter's offset.
const COMMANDS: [&str; 24] = [
    "status --queue q",
    "status q/50000",
    "status q/100500",
    "list --queue q",
    "history q/50000",
    "logs real/1",
    "stage list",
    "stage show fourth",
    "topic list",
    "topic stats chain/fourth",
    "topic lag",
    "topic lag --scope scope-7",
    "topic peek chain/fourth",
    "topic peek merge-queue/cancel",
    "topic peek merge-queue/log --newest",
    "topic peek merge-queue/log --partition q/99999",
    "dlq list",
    "dlq show DEAD",
    "state get merge-queue branch --scope q",
    "state scan merge-queue summary/ --scope q",
    "hosts",
    "bridges",
    "audit",
    "audit --action Deploy",
];
const PAGES: [&str; 12] = [
    "",
    "queue/q",
    "request/q/q%2F50000",
    "request/real/real%2F1",
    "pipeline/merge-queue",
    "stage/chain/fourth",
    "topics",
    "topic/merge-queue/log",
    "dead-letters",
    "message/merge-queue/hook_dlq/DEAD",
    "hosts",
    "audit",
];

/// From the change of address until the page is drawn, in the page's own time.
const VISIT: &str = r#"
    const [address, done] = arguments;
    const started = performance.now();
    new MutationObserver((_, observer) => {
        const main = document.querySelector("main");
        if (main.dataset.key !== address) return;
        observer.disconnect();
        requestAnimationFrame(() => done([performance.now() - started, main.querySelector("h1").textContent]));
    }).observe(document.body, { childList: true, subtree: true });
    location.hash = address;"#;

pub async fn measure(setup: &Setup, store: Kind, report: impl Fn(Figure)) -> Result<()> {
    let real = "[commands.build]\nrun = 'seq 5000'\n[queues.real]\nfake = true\nbuild = 'build'";
    let config = format!(
        "{}\n{real}\n{}[pipelines.merge-queue.stages.hook]\nmost_rejections = {DEAD_LETTERS}",
        pipeline::CONFIG,
        chain::config(setup)
    );
    let daemon = Daemon::start(setup, store, &config).await?;
    let run = async |line: &str| {
        let mut command = tokio::process::Command::new(&setup.binary);
        let output = command
            .args(line.split(' '))
            .arg("--config")
            .arg(daemon.host.config())
            .output()
            .await?;
        ensure!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    };
    fill(&daemon, &run).await?;
    let stored: f64 = daemon.database.sql("SELECT COUNT(*) FROM messages").await?[0].parse()?;
    report(Figure::new("reads-stored", "messages", vec![stored]));
    let dead: Value = run("dlq list --json").await?.parse()?;
    let dead = dead["messages"][0]["offset"].as_str().unwrap_or_default();

    let p95 = |name: String, mut times: Vec<f64>| {
        times.sort_by(f64::total_cmp);
        report(Figure::new(&name, "ms, p95", vec![times[TIMES * 95 / 100 - 1]]));
    };
    for line in COMMANDS {
        let mut times = Vec::new();
        for _ in 0..TIMES {
            let started = Instant::now();
            run(&line.replace("DEAD", dead)).await?;
            times.push(started.elapsed().as_secs_f64() * 1000.0);
        }
        p95(format!("reads `{line}`"), times);
    }
    if !Browser::is_installed("the pages of `reads`") {
        return Ok(());
    }
    let browser = Browser::start().await?;
    browser.sign_in(&daemon.host.address, TOKEN).await?;
    for page in PAGES {
        let mut times = Vec::new();
        for visit in 0..TIMES {
            let address = format!("#/{}?visit={visit}", page.replace("DEAD", dead));
            let (ms, title): (f64, String) = serde_json::from_value(
                browser.client.execute_async(VISIT, vec![address.into()]).await?,
            )?;
            ensure!(title != "Nothing to show", "{page} has nothing to show");
            times.push(ms);
        }
        p95(format!("reads /{page}"), times);
    }
    Ok(())
}

async fn fill(daemon: &Daemon, run: &impl AsyncFn(&str) -> Result<String>) -> Result<()> {
    let land = async |numbers: std::ops::Range<u32>| {
        pipeline::land_all(daemon, numbers.map(|number| ("q", number))).await?;
        daemon.settled().await
    };
    for first in (0..REQUESTS).step_by(WAVE as usize) {
        land(first..first + WAVE).await?;
    }
    run("land --uri change --queue real --wait").await?;
    run("queue pause --queue q").await?;
    land(REQUESTS..REQUESTS + WAITING).await?;
    // An event without an id is rejected.
    run(&format!("topic publish merge-queue/hook [{}] --scope q", ["{}"; DEAD_LETTERS].join(",")))
        .await?;
    daemon.settled().await?;
    run("stage pause fourth").await?;
    daemon.host.kill();
    restart::fill(daemon, 64).await?;
    daemon.host.run().await
}
