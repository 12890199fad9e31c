//! Benchmarks of the `stagehost` binary beside this one, as users run it: fsync on, and only committed
//! work counted. `docs/performance.md` gives the method.

mod authoring;
mod backlog;
mod bridges;
mod chain;
mod daemon;
mod drain;
mod figure;
mod gateway;
mod git;
mod idle;
mod peers;
mod pipeline;
mod reads;
mod restart;
mod scheduler;
mod sizes;
mod soak;
mod swap;
mod takeover;

use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use figure::Figure;
use stagehost_testbed::{Kind, Setup};

/// The daemon's own, so that the floor is a fair one.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const RUNS: usize = 3;

const STORE_ALONE: &str = "the store alone";

#[derive(Parser)]
#[command(after_help = Name::list())]
struct Args {
    /// Each may end in -sqlite, -mysql or -postgres, for that store alone [default: all].
    #[arg(value_parser = wanted)]
    names: Vec<(Name, Option<Kind>)>,
    /// How long `restart` may go on working its messages off.
    #[arg(long, default_value_t = 20)]
    restart_seconds: u64,
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    soak_minutes: u32,
    /// Only those figures of `bridges` whose names start with this, such as `redis` or `webhook-in`.
    #[arg(long, default_value = "")]
    bridge: String,
    /// One line of JSON for each figure.
    #[arg(long)]
    json: bool,
    /// The folder of the built fixture components.
    #[arg(long)]
    fixtures: PathBuf,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Name {
    Chain,
    Drain,
    Pipeline,
    Swap,
    Restart,
    Snapshot,
    Takeover,
    Bridges,
    Reads,
    // From here on they run on SQLite, unless a store is named.
    Backlog,
    Gateway,
    Payloads,
    Scans,
    Authoring,
    Git,
    Monorepo,
    Idle,
    Soak,
    Scheduler,
    Planning,
    Fidelity,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let setup = Setup::beside_this_program(&args.fixtures)?;
    let all: Vec<_> = Name::value_variants().iter().map(|&name| (name, None)).collect();
    for &(name, named) in if args.names.is_empty() { &all } else { &args.names } {
        let stores = match named {
            None if name as u8 >= Name::Backlog as u8 => vec![None],
            None => [Kind::Sqlite, mysql(), Kind::Postgres].map(Some).into(),
            named => vec![named],
        };
        for store in stores {
            let suffix = store.map(|store| format!("-{store}").replace("mariadb", "mysql"));
            let report = |mut figure: Figure| {
                figure.name.extend(suffix.as_deref());
                figure.print(args.json);
            };
            let store = store.unwrap_or(Kind::Sqlite);
            if store.is_installed("its benchmarks") {
                measure(name, &setup, store, &args, &report).await?.into_iter().for_each(report);
            }
        }
    }
    Ok(())
}

/// Those that take long `report` as they go.
async fn measure(
    name: Name,
    setup: &Setup,
    store: Kind,
    args: &Args,
    report: &dyn Fn(Figure),
) -> Result<Vec<Figure>> {
    match name {
        Name::Chain => chain::measure(setup, store).await,
        Name::Drain => drain::measure(setup, store).await,
        Name::Pipeline => pipeline::measure(setup, store).await,
        Name::Swap => swap::measure(setup, store).await,
        Name::Restart => {
            let limit = Duration::from_secs(args.restart_seconds);
            restart::measure(setup, store, 1, limit).await?.into_iter().for_each(report);
            restart::measure(setup, store, 100_000, limit).await
        }
        Name::Snapshot => chain::measure_snapshot(setup, store).await,
        Name::Takeover => takeover::measure(setup, store).await,
        Name::Bridges => {
            bridges::measure(setup, store, &args.bridge, report).await.map(|()| Vec::new())
        }
        Name::Reads => reads::measure(setup, store, report).await.map(|()| Vec::new()),
        Name::Backlog => backlog::measure(setup, store).await,
        Name::Gateway => gateway::measure(setup, store).await,
        Name::Payloads => sizes::measure_payloads(setup, store).await,
        Name::Scans => sizes::measure_scans(setup, store).await,
        Name::Authoring => authoring::measure(setup, store).await,
        Name::Git => git::measure(setup, store).await,
        Name::Monorepo => git::measure_monorepo(setup, store).await,
        Name::Idle => idle::measure(setup, store).await,
        Name::Soak => soak::measure(setup, store, args.soak_minutes).await,
        Name::Scheduler => Ok(scheduler::measure()),
        Name::Planning => scheduler::planning::measure(setup, store).await,
        Name::Fidelity => scheduler::fidelity::measure(setup, store).await,
    }
}

impl Name {
    fn list() -> String {
        let names = Self::value_variants().iter().filter_map(Self::to_possible_value);
        format!(
            "Names: {}",
            names.map(|own| own.get_name().to_owned()).collect::<Vec<_>>().join(", ")
        )
    }
}

fn wanted(text: &str) -> Result<(Name, Option<Kind>), String> {
    let (name, store) = match text.split_once('-') {
        Some((name, "mysql")) => (name, Some(mysql())),
        Some((name, store)) => (name, Some(store.parse()?)),
        None => (text, None),
    };
    Ok((Name::from_str(name, false).map_err(|_| Name::list())?, store))
}

/// MariaDB, unless the variable names another server.
fn mysql() -> Kind {
    if std::env::var_os("STAGEHOST_MYSQLD").is_some() { Kind::MySql } else { Kind::MariaDb }
}

fn now_ms() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64() * 1000.0
}
