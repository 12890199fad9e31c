//! `stagehost backup`, `restore` and `migrate`. They work on the database, not through the daemon.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Subcommand;
use stagehost_api::admin::{NotifyRequest, ReloadRequest};
use stagehost_store::{
    Error, Location, Purpose, copy, copy_access, has_data, mark_restored, refuse_if_moved,
};

use crate::Global;
use crate::client::Connection;
use crate::config::{Config, folder_of};
use crate::data::{Data, lock_database};
use crate::terminal::{self, Consent};

#[derive(Subcommand)]
pub enum Command {
    /// Copy one moment of the database into a new SQLite file. The daemon may be running.
    Backup { file: PathBuf },
    /// Put a backup in place of what the database has. On SQLite the daemon may be running.
    Restore {
        #[arg(required_unless_present = "in_place")]
        file: Option<PathBuf>,
        /// The database was restored by its own tools. Only make sure that no id is used again.
        #[arg(long, conflicts_with = "file")]
        in_place: bool,
        #[command(flatten)]
        consent: Consent,
    },
    /// Move all data to another database. No daemon may be running.
    Migrate {
        /// An empty database, as in postgres://USER:PASSWORD@HOST/NAME.
        #[arg(long, value_name = "URL", env = "STAGEHOST_MIGRATE_TO", hide_env_values = true)]
        to: String,
    },
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<()> {
        let config = Config::read(&global.config)?;
        let database = config.database()?;
        if let Self::Restore { file: Some(file), consent, .. } = &self {
            consent.ask(&format!("Replace the data in {database} with {}", file.display()))?;
        }
        let progress = terminal::Progress::spinner("copying");
        let (rows, outcome) = match self {
            Self::Backup { file } => {
                ensure!(!file.exists(), "{} exists already; name a new file", file.display());
                let back_up = async {
                    // A scheduled backup must not go on saving what is stale.
                    if has_data(existing(&database)?).await? {
                        refuse_if_moved(&database).await?;
                    }
                    copy_to_file(&database, &file, Purpose::Backup, || Ok(())).await
                };
                let rows = back_up.await.context("cannot back up")?;
                (rows, format!("Wrote {rows} rows to {}.", file.display()))
            }
            Self::Restore { file: Some(file), .. } => {
                restore(&file, &database, &config, global).await.context("cannot restore")?
            }
            Self::Restore { file: None, .. } => {
                let _lock = lock_database(existing(&database)?)?;
                mark_restored(&database)
                    .await
                    .with_context(|| format!("cannot change {database}"))?;
                (0, "New ids now start above any that were given out.".to_owned())
            }
            Self::Migrate { to } => {
                let to = Location::parse(&to, &std::env::current_dir()?)
                    .map_err(|why| anyhow!("--to: {why}"))?;
                ensure!(
                    to.to_string() != database.to_string(),
                    "--to names the database that is in use"
                );
                let _locks = (lock_database(existing(&database)?)?, lock_database(&to)?);
                let rows = copy(&database, &to, Purpose::Move).await;
                let rows = rows.with_context(|| format!("cannot move {database} to {to}"))?;
                let file = global.config.display();
                (
                    rows,
                    format!(
                        "Moved {rows} rows to {to}. Set `database` in {file} to it, and start the daemon."
                    ),
                )
            }
        };
        drop(progress);
        terminal::report(global.json, &serde_json::json!({ "rows": rows }), || {
            terminal::lines(&outcome)
        })
    }
}

async fn restore(
    backup: &Path,
    database: &Location,
    config: &Config,
    global: &Global,
) -> Result<(u64, String)> {
    Data::open(&config.data)?;
    // An older backup is migrated, and the operator's file must stay as it is.
    let (scratch, name) = (tempfile::tempdir_in(&config.data)?, backup.display());
    let own = scratch.path().join(backup.file_name().unwrap_or("backup".as_ref()));
    std::io::copy(
        &mut File::open(backup).with_context(|| format!("cannot read {name}"))?,
        &mut File::create(&own)?,
    )?;
    ensure!(
        !with_suffix(backup, "-wal").metadata().is_ok_and(|log| log.len() > 0),
        "{name} is a database with a log beside it; name a file that `stagehost backup` wrote"
    );
    let source = Location::sqlite(own);
    ensure!(has_data(&source).await?, "{name} holds no data of stagehost's");

    // What is there may be all that is left of the time since the backup.
    let now_ms = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis();
    let aside = config.data.join(format!("before-restore-{now_ms}.db"));
    let rows = match (database.file(), lock_database(database)) {
        // It may be too damaged to read, so it is moved as it is.
        (Some(file), Ok(_lock)) => {
            let aside = file.with_file_name(aside.file_name().unwrap_or_default());
            let set_aside = || {
                let parts = ["", "-wal", "-shm"]
                    .map(|part| [file, &aside].map(|own| with_suffix(own, part)));
                parts
                    .iter()
                    .filter(|[old, _]| old.exists())
                    .try_for_each(|[old, new]| fs::rename(old, new))
            };
            return Ok(restored(
                copy_to_file(&source, file, Purpose::Restore, set_aside).await?,
                database,
                &aside,
            ));
        }
        _ => {
            if has_data(database).await? {
                copy_to_file(database, &aside, Purpose::Backup, || Ok(())).await?;
            }
            let copied = copy(&source, database, Purpose::Restore).await;
            // After a refusal nothing has changed.
            copied.inspect_err(|error| {
                drop(matches!(error, Error::Unfit(_)).then(|| fs::remove_file(&aside)))
            })?
        }
    };
    if database.file().is_some() {
        rouse(global)
            .await
            .context("the data is restored, but the daemon did not take it in; restart it")?;
    }
    Ok(restored(rows, database, &aside))
}

fn restored(rows: u64, database: &Location, aside: &Path) -> (u64, String) {
    let former = aside.exists().then(|| format!(" What was there is now in {}.", aside.display()));
    (rows, format!("Restored {rows} rows to {database}.{}", former.unwrap_or_default()))
}

/// The daemon is fenced off and can commit nothing, but would answer from memory until it found that out.
async fn rouse(global: &Global) -> Result<()> {
    let mut admin = Connection::open(global)?.client.admin();
    admin.notify(NotifyRequest { look: true, scopes: Vec::new() }).await?;
    // Its files may differ from the backup's, as at a start.
    let (request, started) = (ReloadRequest { actor: "restore".to_owned() }, Instant::now());
    loop {
        match admin.reload(request.clone()).await {
            Err(status)
                if status.code() == tonic::Code::Unavailable
                    && started.elapsed().as_secs() < 30 =>
            {
                tokio::time::sleep(Duration::from_millis(100)).await
            }
            reloaded => return Ok(reloaded.map(drop)?),
        }
    }
}

/// The file appears only once it is whole and on disk, and only its owner can read it.
async fn copy_to_file(
    from: &Location,
    file: &Path,
    purpose: Purpose,
    make_way: impl FnOnce() -> std::io::Result<()>,
) -> Result<u64> {
    let folder = folder_of(file)?;
    let scratch = tempfile::tempdir_in(&folder)
        .with_context(|| format!("cannot write in {}", folder.display()))?;
    let new = tempfile::NamedTempFile::new_in(&scratch)?.into_temp_path();
    let to = Location::sqlite(&*new);
    if purpose == Purpose::Restore
        && file.exists()
        && let Err(error) = copy_access(&Location::sqlite(file), &to).await
    {
        tracing::warn!(%error, "the tokens and the audit log will be the backup's; check `stagehost token list`");
    }
    let rows = copy(from, &to, purpose).await?;
    ensure!(
        !with_suffix(&new, "-wal").exists(),
        "cannot finish {}; is the disk full?",
        file.display()
    );
    make_way()?;
    new.persist(file)?;
    File::open(folder)?.sync_all()?;
    Ok(rows)
}

fn existing(database: &Location) -> Result<&Location> {
    ensure!(
        database.file().is_none_or(Path::exists),
        "there is no {database}; has the daemon run yet?"
    );
    Ok(database)
}

fn with_suffix(file: &Path, suffix: &str) -> PathBuf {
    let mut name = file.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
