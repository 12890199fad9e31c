//! `stagehost demo`: a real repository, a real test script, and a dozen branches through the queue.

mod project;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use console::style;
use merge_queue_model::is_terminal;
use stagehost_api::Client;

use self::project::{BRANCHES, Project};
use crate::client::deploy::Deploy;
use crate::client::land::Land;
use crate::client::{Connection, RequestId, watch};
use crate::config::Config;
use crate::daemon::Daemon;
use crate::pipelines;
use crate::terminal::print;

/// The pause stands in for a real suite's running time, so that there is something to watch. The code is
/// the demo's own, so it needs no sandbox, and runs on a machine that has none.
const CONFIG: &str = r#"
listen = "127.0.0.1:0"
work = "work"

[repositories.shop]
url = "shop.git"

[commands.test]
run = "sleep 1 && sh test.sh"
sandbox = false

[queues.main]
repository = "shop"
build = "test"
budget = 6
"#;

pub async fn run() -> Result<()> {
    let folder = tempfile::Builder::new().prefix("stagehost-demo-").tempdir()?;
    heading(&format!(
        "Making a repository with {} branches, and starting a daemon",
        BRANCHES.len()
    ))?;
    let project = Project::create(folder.path())?;
    let config = folder.path().join("stagehost.toml");
    std::fs::write(&config, CONFIG)?;
    let daemon = Daemon::start(Config::read(&config)?, Vec::new()).await?;
    let client =
        Client::new(&daemon.address.to_string(), &daemon.token).map_err(anyhow::Error::msg)?;
    let shown = tokio::select! {
        shown = show(folder.path(), &project, Connection { client, as_json: false }) => shown,
        interrupted = tokio::signal::ctrl_c() => interrupted.map_err(Into::into),
    };
    daemon.stop().await;
    shown
}

async fn show(folder: &Path, project: &Project, daemon: Connection) -> Result<()> {
    heading("Queueing all of them; each is tested on top of those ahead of it")?;
    let mut ids = Vec::new();
    for branch in BRANCHES {
        ids.push(
            Land { branches: vec![branch.name.to_owned()], ..Land::default() }
                .submit(&daemon)
                .await?
                .0,
        );
    }
    let (requests, swapped) =
        tokio::try_join!(watch::follow(&daemon, &ids), swap(folder, &daemon, &ids))?;
    heading("Meanwhile, a stage was swapped")?;
    print(&swapped)?;
    heading("Why some did not land")?;
    print(&watch::reasons(&requests).join("\n"))?;
    heading("git log main")?;
    print(project.log()?.trim_end())?;
    for (branch, request) in BRANCHES.iter().zip(&requests) {
        ensure!(
            branch.lands == (request.status == "landed"),
            "{} should not have ended as {}",
            branch.name,
            request.status
        );
    }
    print("\nTo use it on your own repository: stagehost init --repo URL --build 'COMMAND'")
}

/// Deploys another build of the scheduler once the first change has landed.
async fn swap(folder: &Path, daemon: &Connection, ids: &[RequestId]) -> Result<String> {
    const STAGE: &str = "speculate";
    // A custom section named `demo` changes the digest, and nothing else.
    let file = folder.join("speculate.wasm");
    std::fs::write(
        &file,
        [pipelines::bundled(STAGE).context("it has no scheduler")?.bytes(), b"\0\x05\x04demo"]
            .concat(),
    )?;
    while !is_terminal(&daemon.summary(ids[0].clone()).await?.status) {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let started = Instant::now();
    let deployed =
        Deploy::of(STAGE.to_owned(), file.to_string_lossy().into_owned()).send(daemon).await?;
    let (took, mut in_flight) = (started.elapsed().as_millis(), 0);
    for id in ids {
        in_flight += usize::from(!is_terminal(&daemon.summary(id.clone()).await?.status));
    }
    let digest = deployed
        .stages
        .iter()
        .flat_map(|stage| &stage.serving)
        .map(|version| &*version.digest)
        .next();
    Ok(format!(
        "{STAGE} {:.12} was live after {took} ms, on probation, with {in_flight} requests in flight",
        digest.unwrap_or_default()
    ))
}

fn heading(text: &str) -> Result<()> {
    print(&format!("\n{}", style(text).bold()))
}
