//! A database of any kind, and plain SQL on it.

use std::fmt;
use std::path::PathBuf;
use std::process::Child;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use sqlx::{AssertSqlSafe, Connection, Executor, Row};
use tempfile::TempDir;

use crate::sandbox::{PASSWORD, skip};
use crate::servers::Server;
use crate::{free_port, scratch, wait_for};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Sqlite,
    MariaDb,
    /// Only where `STAGEHOST_MYSQLD` names the server's program.
    MySql,
    Postgres,
}

const NAMES: [(Kind, &str); 4] = [
    (Kind::Sqlite, "sqlite"),
    (Kind::MariaDb, "mariadb"),
    (Kind::MySql, "mysql"),
    (Kind::Postgres, "postgres"),
];

/// With the server's own settings for durability.
pub struct Database {
    pub kind: Kind,
    pub port: u16,
    server: Option<Server>,
    process: Mutex<Option<Child>>,
    folder: TempDir,
}

/// One connection.
pub enum Session {
    Sqlite(sqlx::SqliteConnection),
    MySql(sqlx::MySqlConnection),
    Postgres(sqlx::PgConnection),
}

impl Kind {
    /// If not, it says which suite is skipped. CI has every server but MySQL, so there it panics.
    pub fn is_installed(self, suite: &str) -> bool {
        Server::find(self).inspect_err(|fix| skip(suite, fix, self != Self::MySql)).is_ok()
    }
}

impl Database {
    pub async fn start(kind: Kind) -> Result<Self> {
        Self::start_with(kind, false).await
    }

    /// It takes only TLS, and has a certificate for `localhost` from the CA in [`Self::ca`].
    pub async fn start_with_tls(kind: Kind) -> Result<Self> {
        Self::start_with(kind, true).await
    }

    async fn start_with(kind: Kind, has_tls: bool) -> Result<Self> {
        let (server, folder) = (Server::find(kind)?, scratch()?);
        if let Some(server) = &server {
            server.install(folder.path(), has_tls).await?;
        }
        let database = Self { kind, port: free_port(), server, process: Mutex::default(), folder };
        database.run().await?;
        database.reset().await.and(Ok(database))
    }

    pub fn url(&self) -> String {
        self.url_at(self.port)
    }

    /// For a proxy in front of it.
    pub fn url_at(&self, port: u16) -> String {
        self.url_of(port, "stagehost")
    }

    pub fn file(&self) -> PathBuf {
        self.folder.path().join("stagehost.db")
    }

    pub fn ca(&self) -> PathBuf {
        self.folder.path().join("ca.pem")
    }

    /// Makes it new and empty.
    pub async fn reset(&self) -> Result<()> {
        if self.kind == Kind::Sqlite {
            for part in ["db", "db-wal", "db-shm"] {
                std::fs::remove_file(self.file().with_extension(part)).ok();
            }
            return Ok(());
        }
        let force = if self.kind == Kind::Postgres { "WITH (FORCE)" } else { "" };
        let mut session = self.administer().await?;
        session.sql(&format!("DROP DATABASE IF EXISTS stagehost {force}")).await?;
        session.sql("CREATE DATABASE stagehost").await?;
        session.close().await
    }

    /// Ends the server at once, so that it has to recover from its log.
    pub fn crash(&self) {
        if let Some(mut process) = self.process.lock().take() {
            // PostgreSQL passes this on to its other processes, and writes nothing more.
            let signal = if self.kind == Kind::Postgres { Signal::QUIT } else { Signal::KILL };
            kill_process(Pid::from_child(&process), signal).ok();
            process.wait().ok();
        }
    }

    /// Starts the server, and waits until it answers.
    pub async fn run(&self) -> Result<()> {
        let Some(server) = &self.server else { return Ok(()) };
        *self.process.lock() = Some(server.spawn(self.folder.path(), self.port)?);
        let session = wait_for("the database to start", Duration::from_secs(120), || async {
            if self
                .process
                .lock()
                .as_mut()
                .is_some_and(|own| own.try_wait().is_ok_and(|own| own.is_some()))
            {
                bail!(
                    "{} exited:\n{}",
                    self.kind,
                    std::fs::read_to_string(self.folder.path().join("log"))?
                );
            }
            Ok(self.administer().await.ok())
        });
        session.await?.close().await
    }

    pub async fn connect(&self) -> Result<Session> {
        Session::open(&self.url()).await
    }

    /// Runs statements, and returns the first column of their rows.
    pub async fn sql(&self, statements: &str) -> Result<Vec<String>> {
        Session::once(&self.url(), statements).await
    }

    /// A reader that keeps every row as it now is from being cleaned up, until it is closed.
    pub async fn hold_snapshot(&self) -> Result<Session> {
        let level =
            if self.kind == Kind::Postgres { "ISOLATION LEVEL REPEATABLE READ" } else { "" };
        let mut reader = self.connect().await?;
        reader.sql(&format!("BEGIN {level}; SELECT COUNT(*) FROM counters")).await.and(Ok(reader))
    }

    async fn administer(&self) -> Result<Session> {
        Session::open(
            &self.url_of(self.port, if self.kind == Kind::Postgres { "postgres" } else { "mysql" }),
        )
        .await
    }

    fn url_of(&self, port: u16, name: &str) -> String {
        // A proxy has to see the statements.
        let has_tls = self.ca().exists();
        let (scheme, plain) = match self.kind {
            Kind::Sqlite => return format!("sqlite:{}", self.file().display()),
            Kind::MariaDb | Kind::MySql => ("mysql", "?ssl-mode=disabled"),
            Kind::Postgres => ("postgres", "?sslmode=disable"),
        };
        format!(
            "{scheme}://stagehost:{PASSWORD}@127.0.0.1:{port}/{name}{}",
            if has_tls { "" } else { plain }
        )
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.crash();
    }
}

macro_rules! on_any {
    ($session:expr, |$own:ident| $body:expr) => {
        match $session {
            Session::Sqlite($own) => $body,
            Session::MySql($own) => $body,
            Session::Postgres($own) => $body,
        }
    };
}

impl Session {
    pub async fn open(url: &str) -> Result<Self> {
        Ok(match url.split_once(':').unwrap_or_default().0 {
            "sqlite" => {
                Self::Sqlite(sqlx::SqliteConnection::connect(&format!("{url}?mode=rwc")).await?)
            }
            "mysql" => Self::MySql(sqlx::MySqlConnection::connect(url).await?),
            _ => Self::Postgres(sqlx::PgConnection::connect(url).await?),
        })
    }

    pub async fn once(url: &str, statements: &str) -> Result<Vec<String>> {
        let mut session = Self::open(url).await?;
        let rows = session.sql(statements).await?;
        session.close().await.and(Ok(rows))
    }

    /// The first column of each row.
    pub async fn sql(&mut self, statements: &str) -> Result<Vec<String>> {
        let rows = self.rows(statements).await?.into_iter();
        Ok(rows.filter_map(|row| row.into_iter().next()).collect())
    }

    /// Every value comes as text, and NULL as empty text.
    pub async fn rows(&mut self, statements: &str) -> Result<Vec<Vec<String>>> {
        on_any!(self, |own| {
            let rows = own.fetch_all(AssertSqlSafe(statements)).await;
            let rows = rows.with_context(|| format!("{statements:.200}"))?;
            let read = rows.iter().map(|row| {
                let cell = |place| row.try_get_unchecked::<Option<String>, usize>(place);
                (0..row.len()).map(|place| Ok(cell(place)?.unwrap_or_default())).collect()
            });
            read.collect()
        })
    }

    pub async fn close(self) -> Result<()> {
        Ok(on_any!(self, |own| own.close().await)?)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES[*self as usize].1)
    }
}

impl FromStr for Kind {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let found = NAMES.iter().find(|(_, own)| *own == name);
        found.map(|(kind, _)| *kind).ok_or("expected sqlite, mariadb, mysql or postgres")
    }
}
