//! `planning`: one run of the `speculate` component, with 500 requests in flight and a budget of 100.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use stagehost_api::queue::{Mode, SetModeRequest};
use stagehost_simulator::percentile;
use stagehost_testbed::{Database, Host, Kind, Setup};

use crate::Figure;
use crate::daemon::Daemon;

const QUEUE: &str = r#"
[commands.test]
run = 'sleep $((4 + $$ % 8)); case "$SQ_BASE_URIS$SQ_HEAD_URIS" in *bad*) exit 1; esac'
[queues.q]
fake = true
build = 'test'
budget = 100
window = 500
retries = 2
"#;

/// Enough to keep the window full.
const REQUESTS: u32 = 1500;
const RUN: Duration = Duration::from_secs(25);

pub async fn measure(setup: &Setup, store: Kind) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for (name, settings) in
        [("", "max_batch = 32"), ("-lanes", "max_batch = 32\nlanes = 'file'"), ("-unbatched", "")]
    {
        let mut times = times_ms(setup, store, settings).await?;
        ensure!(!times.is_empty(), "the daemon logged no planning run with a full window");
        let slow = percentile(&mut times, 95);
        figures.push(Figure::new(&format!("planning{name}"), "ms", times));
        figures.push(Figure::new(&format!("planning{name}-p95"), "ms", vec![slow]));
    }
    Ok(figures)
}

/// As the stage measures them, from its first read to its last write.
async fn times_ms(setup: &Setup, store: Kind, settings: &str) -> Result<Vec<f64>> {
    let database = Database::start(store).await?;
    let mut host = Host::new(setup, &database.url(), &[QUEUE, settings].concat(), &[])?;
    host.env.push(("RUST_LOG", "warn,stage=debug".into()));
    host.run().await?;
    let daemon = Daemon { host, database };
    let set_mode = async |mode: Mode| {
        daemon
            .host
            .client
            .queue()
            .set_mode(SetModeRequest {
                queue: "q".into(),
                mode: mode.into(),
                reason: String::new(),
            })
            .await
    };
    set_mode(Mode::Paused).await?;
    let uri = |number| {
        format!(
            "{}-{number}?sq-files={}",
            if number % 20 == 7 { "bad" } else { "good" },
            number * 7 % 61
        )
    };
    stream::iter(0..REQUESTS)
        .map(|number| daemon.land("q", uri(number)))
        .buffered(16)
        .try_collect::<Vec<_>>()
        .await?;
    daemon.settled().await?;
    let paused = daemon.host.log().len();
    set_mode(Mode::Open).await?;
    tokio::time::sleep(RUN).await;
    let time = |line: &str| {
        let (count, rest) = line.split_once("planned ")?.1.split_once(" requests in ")?;
        rest.split_once(" ms")?
            .0
            .parse()
            .ok()
            .filter(|_| count.parse().is_ok_and(|count: u32| count >= 490))
    };
    Ok(daemon.host.log()[paused..].lines().filter_map(time).collect())
}
