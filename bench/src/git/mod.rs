//! `git` and `monorepo`: the merge queue on a local repository, with builds that take no time.

mod repository;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use repository::{Repository, Size};
use stagehost_testbed::{Kind, Setup};

use crate::daemon::Daemon;
use crate::{Figure, RUNS};

const SINGLES: usize = 21;
const AT_ONCE: usize = 100;
const IN_MONOREPO: u32 = 6;

pub async fn measure(setup: &Setup, store: Kind) -> Result<Vec<Figure>> {
    let (commits, changes) = (200, (SINGLES + RUNS * AT_ONCE) as u32);
    let repository = Repository::generate(Size { files: 1000, commits, changes })?;
    let daemon = start(setup, store, &repository, "true").await?;
    let (singles, rest) = repository.uris.split_at(SINGLES);
    let (mut latencies, mut rates) = (Vec::new(), Vec::new());
    for uri in singles {
        latencies.push(land(&daemon, std::slice::from_ref(uri)).await? * 1000.0);
    }
    for uris in rest.chunks(AT_ONCE) {
        rates.push(AT_ONCE as f64 / land(&daemon, uris).await?);
    }
    ensure!(repository.commits_on_main()? == commits + changes, "a change is not on the branch");
    Ok(vec![Figure::new("git", "landed/s", rates), Figure::new("git-latency", "ms", latencies)])
}

pub async fn measure_monorepo(setup: &Setup, store: Kind) -> Result<Vec<Figure>> {
    let repository =
        Repository::generate(Size { files: 200_000, commits: 50_000, changes: IN_MONOREPO })?;
    let daemon = start(setup, store, &repository, "touch $STAGEHOST_CACHE/started").await?;
    let first = land(&daemon, &repository.uris[..1]).await?;
    let stamp = find_first_cache(&daemon)?.join("started");
    let last = async |topic: &str| {
        let sql = format!("SELECT MAX(published_at_ms) FROM messages WHERE topic = '{topic}'");
        daemon.database.sql(&sql).await?[0].parse::<f64>().with_context(|| format!("no {topic}"))
    };
    let (mut composing, mut starting, mut landing) = (Vec::new(), Vec::new(), Vec::new());
    for uri in &repository.uris[1..] {
        landing.push(land(&daemon, std::slice::from_ref(uri)).await? * 1000.0);
        // The check for conflicts makes the commit that composing then finds, so both count.
        let checking =
            last("merge-conflict-check-signal").await? - last("merge-conflict-check").await?;
        let composed_ms = last("compose-signal").await?;
        composing.push(checking + composed_ms - last("runway-compose").await?);
        let started = stamp.metadata()?.modified()?.duration_since(std::time::UNIX_EPOCH)?;
        starting.push(started.as_secs_f64() * 1000.0 - composed_ms);
    }
    Ok(vec![
        Figure::new("monorepo", "ms", composing),
        Figure::new("monorepo-build-start", "ms", starting),
        Figure::new("monorepo-latency", "ms", landing),
        Figure::new("monorepo-first", "s", vec![first]),
    ])
}

/// Builds that run one at a time all use the first workspace.
fn find_first_cache(daemon: &Daemon) -> Result<PathBuf> {
    let mut groups = daemon.host.config().with_file_name("work").read_dir()?;
    Ok(groups.next().context("no build has run")??.path().join("1/cache"))
}

/// With the settings that `init` writes.
async fn start(setup: &Setup, store: Kind, repository: &Repository, build: &str) -> Result<Daemon> {
    let config = format!(
        "[repositories.app]\nurl = {:?}\n[commands.build]\nrun = {build:?}\n\
         [queues.q]\nrepository = 'app'\nbuild = 'build'\nmax_batch = 32\nretries = 2",
        repository.path("app")
    );
    Daemon::start(setup, store, &config).await
}

/// Returns the seconds until all have landed.
async fn land(daemon: &Daemon, uris: &[String]) -> Result<f64> {
    let started = Instant::now();
    let lands = stream::iter(uris).map(|uri| daemon.land("q", uri.clone())).buffered(AT_ONCE);
    let sqids: Vec<_> = lands.try_collect().await?;
    if uris.len() > 1 {
        daemon.settled().await?;
    }
    for sqid in sqids {
        daemon.landed(&sqid).await?;
    }
    let seconds = started.elapsed().as_secs_f64();
    daemon.settled().await.and(Ok(seconds))
}
