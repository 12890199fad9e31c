//! Other queues on PostgreSQL, from their registries, each doing our work on our server.

mod pgmq;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use stagehost_testbed::{Database, Kind, Setup};

use crate::{Figure, chain, drain};

/// Graphile Worker needs a newer Node than Debian has.
const INSTALL: &str = r#"mkdir -p "$1" && cd "$1" && cp "$0"/* . &&
    { test -d node || micromamba create --yes --quiet --channel conda-forge nodejs=22 --prefix "$PWD/node"; } &&
    PATH="$PWD/node/bin:$PATH" npm install --silent --no-audit --no-fund --omit=dev &&
    { test -d pgmq || { python3 -m venv venv && venv/bin/pip install --quiet --no-deps --target . pgmq==1.1.4; }; }"#;

const STATE: &str = r#"CREATE TABLE state (
    scope TEXT COLLATE "C", key TEXT COLLATE "C", value TEXT NOT NULL, PRIMARY KEY (scope, key))"#;

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Chain,
    Drain,
}

pub struct Peers {
    work: Work,
    folder: PathBuf,
    /// Each set-up's name, its messages, and its rates so far.
    setups: Vec<(&'static str, u32, Vec<f64>)>,
}

impl Peers {
    /// There are none on the other stores.
    pub fn install(setup: &Setup, store: Kind, work: Work) -> Result<Self> {
        let folder = setup.fixtures.join("peers");
        let setups: &[_] = match work {
            _ if store != Kind::Postgres => &[],
            // The slow ones get less to do.
            Work::Chain => &[
                ("graphile-default", chain::MESSAGES / 40),
                ("graphile-batched", chain::MESSAGES / 40),
                ("graphile-grouped", chain::MESSAGES),
                ("pgmq", chain::MESSAGES),
            ],
            Work::Drain => &[("graphile-batched", drain::JOBS), ("pgmq", drain::JOBS)],
        };
        if !setups.is_empty() {
            let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("peers");
            let output =
                Command::new("sh").args(["-c", INSTALL]).args([&sources, &folder]).output()?;
            ensure!(
                output.status.success(),
                "cannot install the peers: {}",
                String::from_utf8_lossy(&output.stderr)
            );
        }
        let setups = setups.iter().map(|&(name, count)| (name, count, Vec::new())).collect();
        Ok(Self { work, folder, setups })
    }

    /// Runs each once, on an empty database.
    pub async fn take_turns(&mut self, database: &Database) -> Result<()> {
        let hops = if self.work == Work::Chain { chain::STAGES.len() as u32 } else { 1 };
        for (name, count, rates) in &mut self.setups {
            database.reset().await?;
            database.sql(STATE).await?;
            let seconds = match name.strip_prefix("graphile-") {
                Some(style) => {
                    let mut node = Command::new(self.folder.join("node/bin/node"));
                    node.arg("graphile.js").args([
                        &database.url(),
                        self.work.name(),
                        style,
                        &count.to_string(),
                    ]);
                    let output = node.current_dir(&self.folder).output()?;
                    ensure!(
                        output.status.success(),
                        "{name}: {}",
                        String::from_utf8_lossy(&output.stderr)
                    );
                    String::from_utf8(output.stdout)?.trim().parse()?
                }
                None => {
                    pgmq::run(database, &self.folder.join("pgmq/sql/pgmq.sql"), self.work, *count)
                        .await?
                }
            };
            let written: u32 = database.sql("SELECT COUNT(*) FROM state").await?[0].parse()?;
            ensure!(
                self.work == Work::Drain || written == *count * hops,
                "{name} wrote {written} keys"
            );
            rates.push(f64::from(*count * hops) / seconds);
        }
        Ok(())
    }

    pub fn fastest(&self) -> Option<(&'static str, Vec<f64>)> {
        let all = self.setups.iter().zip(self.figures());
        let ((name, ..), best) = all.max_by(|(_, a), (_, b)| a.median().total_cmp(&b.median()))?;
        Some((name, best.samples))
    }

    pub fn figures(&self) -> impl Iterator<Item = Figure> {
        let unit = if self.work == Work::Chain { "hops/s" } else { "jobs/s" };
        self.setups.iter().map(move |(name, _, rates)| {
            Figure::new(&format!("{}-{name}", self.work.name()), unit, rates.clone())
        })
    }
}

impl Work {
    fn name(self) -> &'static str {
        if self == Self::Chain { "chain" } else { "drain" }
    }
}
