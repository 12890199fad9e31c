//! `stagehost simulate`: this scheduler and models of others, on one workload and several budgets.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum, value_parser};
use merge_queue_model::Settings;
use stagehost_api::queue::{Ending, ListEndingsRequest};
use stagehost_simulator::{
    Arrivals, BatchTime, Change, MINUTE_MS, Row, Synthetic, Workload, chart, compare,
};

use crate::client::Connection;
use crate::{Global, terminal};

const MOST_WORKERS: u16 = 1024;
const MOST_CHANGES: usize = 20_000;
const FEWEST_ENDINGS: usize = 20;
const BAR_WIDTH: f64 = 24.0;

#[derive(Args)]
pub struct Simulate {
    /// The budgets to try, as in 4,8,16 [default: from half to four times the load].
    #[arg(long, value_delimiter = ',', value_name = "N", value_parser = value_parser!(u16).range(1..=i64::from(MOST_WORKERS)))]
    workers: Vec<u16>,
    /// Replay the requests that a running daemon's queue has recorded.
    #[arg(long, conflicts_with = "Made")]
    history: bool,
    /// [default: the only queue, or main]
    #[arg(long, requires = "history")]
    queue: Option<String>,
    /// As in stagehost.toml.
    #[arg(long, value_name = "N", default_value_t = Settings::GOOD_MAX_BATCH as u16, value_parser = value_parser!(u16).range(1..))]
    max_batch: u16,
    /// As in stagehost.toml.
    #[arg(long, value_name = "N", default_value_t = Settings::GOOD_RETRIES, value_parser = value_parser!(u32).range(..=5))]
    retries: u32,
    /// Runs of each policy. More narrow the intervals, and take longer.
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = value_parser!(u64).range(2..=100))]
    seeds: u64,
    /// Draw delay against workers in this SVG file.
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    #[command(flatten)]
    made: Made,
}

#[derive(Args)]
#[command(next_help_heading = "A synthetic workload")]
struct Made {
    /// Changes an hour; for `daily`, at the peak.
    #[arg(long, default_value_t = 15.0, value_name = "N")]
    arrivals: f64,
    #[arg(long, default_value = "steady")]
    pattern: Pattern,
    /// The median.
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration, value_name = "TIME")]
    build_time: Duration,
    /// Changes that fail on their own.
    #[arg(long, default_value = "5", value_parser = share, value_name = "PERCENT")]
    bad: f64,
    /// Builds that fail for no reason.
    #[arg(long, default_value = "2", value_parser = share, value_name = "PERCENT")]
    flaky: f64,
    /// Pairs in flight in one lane that fail only together.
    #[arg(long, default_value = "1", value_parser = share, value_name = "PERCENT")]
    pairs: f64,
    /// Spread the changes over lanes, so that about half overlap one in flight.
    #[arg(long)]
    lanes: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Pattern {
    Steady,
    /// A wave over each day.
    Daily,
    /// Steady, and 50 at once every eight hours.
    Burst,
}

impl Simulate {
    pub async fn run(self, global: &Global) -> Result<()> {
        let workloads = if self.history {
            self.recorded(global).await?
        } else {
            self.made.workloads(self.seeds)?
        };
        let load = workloads[0].offered_load();
        let mut workers: Vec<_> = self.workers.iter().copied().map(usize::from).collect();
        if workers.is_empty() {
            workers.extend(
                [0.5, 1.0, 2.0, 4.0]
                    .map(|times| (times * load).ceil().clamp(1.0, MOST_WORKERS.into()) as usize),
            );
        }
        workers.sort_unstable();
        workers.dedup();
        let rows: Vec<Row> = workers
            .into_iter()
            .flat_map(|count| compare(&workloads, count, self.max_batch.into(), self.retries))
            .collect();
        if let Some(path) = &self.chart {
            std::fs::write(path, chart(&rows)?)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        let value = serde_json::json!({ "offered_load": load, "seeds": self.seeds, "rows": rows });
        terminal::report(global.json, &value, || {
            format!(
                "One build for each change would keep {load:.1} workers busy. Times are in minutes.\n\n{}\n\n{}",
                table(&rows),
                "Delay is the wait to land, less the change's own build; the bars are logarithmic.\n\
                 The others are models of documented algorithms, each at its best settings."
            )
        })
    }

    async fn recorded(&self, global: &Global) -> Result<Vec<Workload>> {
        let daemon = Connection::open(global)?;
        let queue = daemon.queue(self.queue.clone()).await?;
        let request = ListEndingsRequest { queue: queue.clone(), limit: 5000 };
        let listed = daemon.client.queue().list_endings(request).await?.into_inner();
        let (count, timed) =
            (listed.endings.len(), listed.endings.iter().any(|own| own.build_ms > 0));
        ensure!(
            count >= FEWEST_ENDINGS && timed,
            "{queue} has ended {count} requests, and a replay needs {FEWEST_ENDINGS}, one of them built alone; leave out --history for a synthetic workload"
        );
        let change = |Ending { queued_at_ms, has_landed, build_ms, lanes, is_in_every_lane }| {
            (
                Change {
                    arrival_ms: queued_at_ms,
                    build_ms,
                    is_bad: !has_landed,
                    lanes,
                    foes: Vec::new(),
                },
                is_in_every_lane,
            )
        };
        let changes: Vec<_> = listed.endings.into_iter().map(change).collect();
        Ok((0..self.seeds)
            .map(|seed| Workload::recorded(changes.clone(), listed.flaky, seed))
            .collect())
    }
}

impl Made {
    fn workloads(&self, seeds: u64) -> Result<Vec<Workload>> {
        let Self { arrivals, bad, flaky, pairs, lanes: has_lanes, .. } = *self;
        let median_minutes = self.build_time.as_secs_f64() / 60.0;
        ensure!(
            (0.1..=10_000.0).contains(&arrivals),
            "--arrivals must be from 0.1 to 10,000 an hour"
        );
        ensure!((1.0..=1440.0).contains(&median_minutes), "--build-time must be from 1m to 24h");
        let arrivals = match self.pattern {
            Pattern::Steady => Arrivals::Steady(arrivals),
            Pattern::Daily => Arrivals::Daily(arrivals),
            Pattern::Burst => Arrivals::Burst(arrivals),
        };
        let synthetic = Synthetic {
            arrivals,
            median_minutes,
            batch_time: BatchTime::Slowest,
            bad,
            flaky,
            pairs,
            has_lanes,
        };
        let count = arrivals.mean_per_hour() * synthetic.run_ms() / (60.0 * MINUTE_MS);
        ensure!(
            count <= MOST_CHANGES as f64,
            "each run would have {count:.0} changes, and the limit is {MOST_CHANGES}; lower --arrivals or --build-time"
        );
        Ok((0..seeds).map(|seed| synthetic.workload(seed)).collect())
    }
}

fn share(percent: &str) -> Result<f64, &'static str> {
    let percent =
        percent.trim_end_matches('%').trim().parse().ok().filter(|own| (0.0..=90.0).contains(own));
    percent.map(|percent: f64| percent / 100.0).ok_or("give a percentage from 0 to 90")
}

fn table(rows: &[Row]) -> String {
    let longest = rows
        .iter()
        .filter(|row| !row.is_unbounded)
        .map(|row| row.delay_p95.value)
        .fold(2.0, f64::max);
    let cells = |row: &Row| {
        let bar =
            "█".repeat(1 + (BAR_WIDTH * row.delay_p95.value.min(longest).log(longest)) as usize);
        [
            row.workers.to_string(),
            row.policy.to_owned(),
            format!("{:.0} / {:.0}", row.turnaround_p50, row.turnaround_p95),
            format!("{:.1}", row.landed_per_hour),
            format!("{:.0}", row.worker_minutes_per_landed),
            format!("{:.2} %", 100.0 * row.good_rejected),
            format!("{:.0} ± {:.0}", row.delay_p95.value, row.delay_p95.high - row.delay_p95.value),
            if row.is_unbounded { "grows without bound".to_owned() } else { bar },
        ]
    };
    let header = [
        "WORKERS",
        "POLICY",
        "WAIT P50 / P95",
        "LANDED/H",
        "CI/LANDED",
        "GOOD LOST",
        "DELAY P95",
        "",
    ];
    terminal::table(header, rows.iter().map(cells))
}
