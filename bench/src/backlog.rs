//! `backlog`: the daemon's processor time for a request, as the queue or the number of queues grows.

use anyhow::{Result, ensure};
use stagehost_testbed::{Kind, Setup};

use crate::daemon::Daemon;
use crate::{Figure, RUNS, pipeline};

pub async fn measure(setup: &Setup, store: Kind) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for (name, cases) in [
        ("backlog", [("100-waiting", 1, 100, 30), ("10000-waiting", 1, 10_000, 1)]),
        ("backlog-queues", [("10-queues", 10, 10, 30), ("1000-queues", 1000, 10, 1)]),
    ] {
        let mut costs = [Vec::new(), Vec::new()];
        for _ in 0..RUNS {
            for ((_, queues, waiting, rounds), own) in cases.into_iter().zip(&mut costs) {
                own.push(cost_ms(setup, store, queues, waiting, rounds).await?);
            }
        }
        let [small, large] = costs.each_ref().map(|own| own.iter().map(|ms| 1000.0 / ms).collect());
        for ((case, ..), own) in cases.into_iter().zip(costs) {
            figures.push(Figure::new(&format!("backlog-{case}"), "ms", own));
        }
        figures.push(Figure::new(name, "per CPU s", large).against("the small case", small));
    }
    Ok(figures)
}

/// In each round, requests gather before the scheduler sees any.
async fn cost_ms(
    setup: &Setup,
    store: Kind,
    queues: u32,
    waiting: u32,
    rounds: u32,
) -> Result<f64> {
    let names: Vec<_> = (0..queues).map(|number| format!("q{number}")).collect();
    let table = |name| pipeline::CONFIG.replace("queues.q", &format!("queues.{name}")) + "\n";
    let daemon = Daemon::start(setup, store, &names.iter().map(table).collect::<String>()).await?;
    let before = daemon.host.cpu_seconds()?;
    for round in 0..rounds {
        daemon.set_paused("speculate", true).await?;
        let numbers = round * waiting..(round + 1) * waiting;
        let changes = numbers.flat_map(|number| names.iter().map(move |name| (&**name, number)));
        pipeline::land_all(&daemon, changes).await?;
        daemon.set_paused("speculate", false).await?;
        daemon.settled().await?;
    }
    let (seconds, all) = (daemon.host.cpu_seconds()? - before, queues * waiting * rounds);
    let landed = pipeline::count_landed(&daemon).await?;
    ensure!(landed == all, "{landed} of {all} requests landed");
    Ok(seconds * 1000.0 / f64::from(all))
}
