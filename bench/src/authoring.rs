//! `authoring`: the project that `plugin new` makes in each language, from its first build to its deliveries.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use stagehost_testbed::{Kind, Setup};
use tokio::process::Command;

use crate::daemon::{self, Daemon};
use crate::{Figure, RUNS};

/// Each with its source file, and how many messages it gets at a time.
const LANGUAGES: [(&str, &str, usize); 3] =
    [("rust", "src/lib.rs", 50_000), ("python", "app.py", 2000), ("js", "app.js", 2000)];
const SCOPES: usize = 50;
const PATIENCE: Duration = Duration::from_secs(300);

pub async fn measure(setup: &Setup, store: Kind) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for (language, source, messages) in LANGUAGES {
        let daemon = Daemon::start(setup, store, "").await?;
        let project = daemon.host.config().with_file_name("orders");
        let plugin = |folder: &Path, line: &str| {
            let mut command = Command::new(&setup.binary);
            command.arg("plugin").args(line.split(' ')).current_dir(folder).kill_on_drop(true);
            command.stdout(Stdio::null()).stderr(Stdio::null());
            command
        };
        let started = Instant::now();
        let new = format!("new orders --lang {language}");
        for mut command in [plugin(&project.with_file_name(""), &new), plugin(&project, "build")] {
            ensure!(command.status().await?.success(), "{command:?} failed");
        }
        let mut note = |name, unit, samples| {
            figures.push(Figure::new(&format!("authoring-{language}{name}"), unit, samples))
        };
        note("-first-build", "s", vec![started.elapsed().as_secs_f64()]);

        for (name, reuse) in [("-reuse", true), ("", false)] {
            let config =
                format!("[pipelines.orders]\npath = 'orders'\nstages.orders.reuse = {reuse}");
            daemon.start_again(&config).await?;
            let mut rates = Vec::new();
            for _ in 0..RUNS {
                rates.push(rate(&daemon, messages).await?);
            }
            note(name, "hops/s", rates);
        }
        let _dev = plugin(&project, "dev --config ../stagehost.toml").spawn()?;
        let mut loops = Vec::new();
        for _ in 0..=RUNS {
            // An author thinks between two edits, and the daemon is idle by then.
            tokio::time::sleep(Duration::from_secs(2)).await;
            loops.push(edit_to_swap(&daemon, &project.join(source)).await?);
        }
        // The first may have had to wait for the build that `dev` starts with.
        note("-edit-to-swap", "s", loops.split_off(1));
    }
    Ok(figures)
}

async fn rate(daemon: &Daemon, messages: usize) -> Result<f64> {
    let started = Instant::now();
    for scope in 0..SCOPES {
        let orders =
            (0..messages / SCOPES).map(|own| format!(r#"{{"customer":"c{own}","items":1}}"#));
        daemon.publish(["orders", &scope.to_string(), "placed"], daemon::payloads(orders)).await?;
    }
    daemon.settled().await?;
    Ok(messages as f64 / started.elapsed().as_secs_f64())
}

/// Changes the key that the stage writes, and returns the seconds until a version that was built since serves.
async fn edit_to_swap(daemon: &Daemon, source: &Path) -> Result<f64> {
    const DEPLOYS: &str = "SELECT COUNT(DISTINCT digest) FROM deploys WHERE stage = 'orders'";
    let (text, mut session) = (std::fs::read_to_string(source)?, daemon.database.connect().await?);
    let (before, started) = (session.sql(DEPLOYS).await?, Instant::now());
    std::fs::write(source, text.replacen("total/", &format!("total/{}", fastrand::u32(..)), 1))?;
    while session.sql(DEPLOYS).await? == before {
        ensure!(started.elapsed() < PATIENCE, "an edit was not swapped in");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let seconds = started.elapsed().as_secs_f64();
    session.close().await.and(Ok(seconds))
}
