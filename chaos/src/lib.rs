//! Runs real hosts on a real database, injects [`Fault`]s while they work, and checks what came of it.
//! `docs/chaos.md` gives the method.
//!
//! The seed fixes which faults come, in which order. Where each one meets the work is up to the machine.

mod checker;
mod faults;
mod queue;
mod streams;
mod world;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
pub use faults::Fault;
use stagehost_testbed::{Kind, Setup, patch_binary, scratch, wait_for};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::world::World;

/// How long the hosts may go without progress, or take to finish once the faults are over.
const PATIENCE: Duration = Duration::from_secs(180);

/// The most time from one fault to the next, besides the wait for progress.
const BETWEEN_FAULTS_MS: u64 = 300;

pub struct Plan {
    pub setup: Setup,
    pub store: Kind,
    pub seed: u64,
    pub faults: usize,
    /// No more faults are injected after this long.
    pub limit: Duration,
    /// Empty for every kind that suits the store.
    pub only: Vec<Fault>,
    /// Runs a copy of the daemon in which every fence check passes. The checker should object.
    pub skips_fence: bool,
}

#[derive(Default)]
pub struct Report {
    pub faults: BTreeMap<Fault, usize>,
    pub messages: usize,
    pub requests: usize,
    pub tips: usize,
    pub violations: Vec<String>,
}

pub async fn run(mut plan: Plan) -> Result<Report> {
    let folder = scratch()?;
    if plan.skips_fence {
        let check = "SELECT 1 FROM hosts WHERE name = ? AND fence = ? ";
        let passes = "SELECT 1 FROM counters WHERE name<>? AND 0<? -- ";
        let copy = folder.path().join("stagehost");
        patch_binary(
            &plan.setup.binary,
            &copy,
            check,
            &format!("{passes:width$}", width = check.len()),
        )?;
        plan.setup.binary = copy;
    }
    let (world, stop) =
        (Arc::new(World::start(&plan, folder.path()).await?), CancellationToken::new());
    let work = async {
        let (streams, requests, faults) = tokio::try_join!(
            streams::publish(&world, plan.seed, &stop),
            queue::land(&world, plan.seed, &stop),
            async { inject(&world, &plan).await.inspect(|_| stop.cancel()) },
        )?;
        let report = checker::check(&world, &streams, &requests).await?;
        anyhow::Ok(Report { faults, ..report })
    };
    work.await.map_err(|error| anyhow::anyhow!("{error:#}\n{}", world.last_words()))
}

async fn inject(world: &Arc<World>, plan: &Plan) -> Result<BTreeMap<Fault, usize>> {
    let mut order = fastrand::Rng::with_seed(plan.seed);
    let mut random = order.fork();
    let (started, mut injected, mut mending) = (Instant::now(), BTreeMap::new(), JoinSet::new());
    let mut deck = Vec::new();
    while injected.values().sum::<usize>() < plan.faults && started.elapsed() < plan.limit {
        if deck.is_empty() {
            deck = Fault::deck(plan.store, &plan.only);
            order.shuffle(&mut deck);
        }
        let (fault, seed) =
            (*deck.last().context("no such fault suits this store")?, random.u64(..));
        tokio::time::sleep(Duration::from_millis(random.u64(..BETWEEN_FAULTS_MS))).await;
        while let Some(mended) = mending.try_join_next() {
            mended??;
        }
        let victims =
            wait_for("a host to recover", PATIENCE, || async { Ok(world.reserve(fault, seed)) })
                .await?;
        world.work_in_flight().await?;
        if let Some(mend) = fault.inject(world, victims, seed).await? {
            mending.spawn(mend);
            deck.pop();
            *injected.entry(fault).or_default() += 1;
        }
    }
    mending.join_all().await.into_iter().collect::<Result<()>>().and(Ok(injected))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds: Vec<_> =
            self.faults.iter().map(|(fault, count)| format!("{count} {fault:?}")).collect();
        writeln!(f, "{} faults: {}", self.faults.values().sum::<usize>(), kinds.join(", "))?;
        let Self { messages, requests, tips, violations, .. } = self;
        write!(
            f,
            "{messages} messages, {requests} requests, {tips} tips: {} violations",
            violations.len()
        )?;
        violations.iter().take(20).try_for_each(|violation| write!(f, "\n- {violation}"))
    }
}
