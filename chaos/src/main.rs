//! `cargo xtask chaos`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use stagehost_chaos::{Fault, Plan};
use stagehost_testbed::{Kind, Setup};

/// Injects faults into real hosts, and checks that nothing is lost, repeated or out of order.
#[derive(Parser)]
#[command(bin_name = "cargo xtask chaos")]
struct Args {
    /// sqlite, mariadb, postgres or mysql.
    #[arg(default_values = ["sqlite", "mariadb", "postgres"])]
    stores: Vec<Kind>,
    /// For each store.
    #[arg(long, default_value_t = 100)]
    faults: usize,
    /// The most time to spend on each store's faults.
    #[arg(long, default_value_t = 30)]
    minutes: u64,
    /// [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// Inject only this kind.
    #[arg(long, value_name = "FAULT")]
    only: Vec<Fault>,
    /// Plant a fault in the daemon, for the checker to catch.
    #[arg(long)]
    skip_fence: bool,
    /// The folder of the built fixture components.
    #[arg(long, hide = true)]
    fixtures: PathBuf,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let (seed, mut is_clean) = (args.seed.unwrap_or_else(|| fastrand::u64(..1_000_000)), true);
    for &store in &args.stores {
        println!("{store}, seed {seed}");
        let plan = Plan {
            setup: Setup::beside_this_program(&args.fixtures)?,
            store,
            seed,
            faults: args.faults,
            limit: Duration::from_secs(args.minutes.saturating_mul(60)),
            only: args.only.clone(),
            skips_fence: args.skip_fence,
        };
        // Dropping the run ends its processes, the frozen ones too.
        let report = tokio::select! {
            report = stagehost_chaos::run(plan) => report?,
            _ = tokio::signal::ctrl_c() => bail!("interrupted"),
        };
        println!("{report}");
        is_clean &= report.violations.is_empty();
    }
    ensure!(is_clean, "the checker found violations");
    Ok(())
}
