//! Which database, and how to connect to it.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sqlx::ConnectOptions;
use sqlx::mysql::{MySqlConnectOptions, MySqlSslMode};
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use url::Url;

use super::connection::Raw;
use super::dialect::Dialect;

const FORMS: &str = "write it like sqlite:FILE, mysql://USER:PASSWORD@HOST/NAME or postgres://USER:PASSWORD@HOST/NAME";

const MYSQL_OPTIONS: &str =
    "ssl-mode, sslmode, ssl-ca, sslca, ssl-cert, sslcert, ssl-key, sslkey, socket";
const POSTGRES_OPTIONS: &str = "sslmode, ssl-mode, sslrootcert, ssl-root-cert, ssl-ca, sslcert, ssl-cert, sslkey, ssl-key, \
    host, hostaddr, port, user, password, options";

/// It may hold a password, which its `Display` leaves out.
#[derive(Clone)]
pub struct Location(Kind);

#[derive(Clone)]
enum Kind {
    Sqlite(PathBuf),
    MySql(Box<MySqlConnectOptions>),
    Postgres(Box<PgConnectOptions>),
}

impl Location {
    pub fn sqlite(file: impl Into<PathBuf>) -> Self {
        Self(Kind::Sqlite(file.into()))
    }

    /// A file's path starts from `folder`. An error never repeats the URL.
    pub fn parse(url: &str, folder: &Path) -> Result<Self, String> {
        let url = url.trim();
        if let Some(path) = url.strip_prefix("sqlite://").or(url.strip_prefix("sqlite:")) {
            let is_file = !path.is_empty() && !path.contains([':', '?']);
            let location = is_file.then(|| Self::sqlite(folder.join(path)));
            return location.ok_or_else(|| format!("it names no SQLite file; {FORMS}"));
        }
        let escape = "and percent-encode the password";
        let url = Url::parse(url).map_err(|_| format!("it is no URL; {FORMS}, {escape}"))?;
        if url.path().len() < 2 || url.path().contains('@') || url.fragment().is_some() {
            return Err(format!("it names no database; {FORMS}, {escape}"));
        }
        let invalid = |error: sqlx::Error| error.to_string();
        let keys: Vec<_> = url.query_pairs().map(|(key, _)| key.replace('-', "")).collect();
        let has = |names: &[&str]| keys.iter().any(|key| names.contains(&key.as_str()));
        let (has_mode, has_ca) = (has(&["sslmode"]), has(&["sslca", "sslrootcert"]));
        // The drivers pass over a misspelt one, which could mean going without TLS.
        let known =
            if url.scheme().starts_with("postgres") { POSTGRES_OPTIONS } else { MYSQL_OPTIONS };
        if url.query_pairs().any(|(key, _)| !known.split(", ").any(|own| own == key)) {
            return Err(format!("it has an option that is none of: {known}"));
        }
        // A driver's own default takes any certificate, and plain text too.
        let must_verify = |host: &str| {
            let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
            let is_local = host == "localhost" || address.is_ok_and(|ip| ip.is_loopback());
            !has_mode && (has_ca || !is_local) && !host.starts_with('/')
        };
        Ok(Self(match url.scheme() {
            "mysql" | "mariadb" => {
                let mut options = MySqlConnectOptions::from_url(&url).map_err(invalid)?;
                if options.get_socket().is_none() && must_verify(options.get_host()) {
                    options = options.ssl_mode(MySqlSslMode::VerifyIdentity);
                }
                let options = options.pipes_as_concat(false).no_engine_substitution(false);
                Kind::MySql(Box::new(options.disable_statement_logging()))
            }
            "postgres" | "postgresql" => {
                let mut options = PgConnectOptions::from_url(&url).map_err(invalid)?;
                if options.get_socket().is_none() && must_verify(options.get_host()) {
                    options = options.ssl_mode(PgSslMode::VerifyFull);
                }
                // Poolers refuse start-up parameters that they do not know.
                let options = options.extra_float_digits(None).application_name("stagehost");
                Kind::Postgres(Box::new(options.disable_statement_logging()))
            }
            _ => return Err(format!("it is no database that stagehost knows; {FORMS}")),
        }))
    }

    /// `None` for a server.
    pub fn file(&self) -> Option<&Path> {
        match &self.0 {
            Kind::Sqlite(file) => Some(file),
            _ => None,
        }
    }

    /// Whether it connects only over TLS, to a server that proves its name.
    pub fn is_verified(&self) -> bool {
        match &self.0 {
            Kind::Sqlite(_) => false,
            Kind::MySql(options) => matches!(options.get_ssl_mode(), MySqlSslMode::VerifyIdentity),
            Kind::Postgres(options) => matches!(options.get_ssl_mode(), PgSslMode::VerifyFull),
        }
    }

    pub(crate) fn dialect(&self) -> Dialect {
        match self.0 {
            Kind::Sqlite(_) => Dialect::Sqlite,
            Kind::MySql(_) => Dialect::MySql,
            Kind::Postgres(_) => Dialect::Postgres,
        }
    }

    pub(super) async fn connect(&self, writes: bool) -> sqlx::Result<Raw> {
        Ok(match &self.0 {
            Kind::MySql(options) => Raw::MySql(options.connect().await?),
            Kind::Postgres(options) => Raw::Postgres(options.connect().await?),
            Kind::Sqlite(file) => {
                let options = SqliteConnectOptions::new()
                    .filename(file)
                    .create_if_missing(writes)
                    .read_only(!writes)
                    .synchronous(SqliteSynchronous::Full)
                    // On macOS a plain fsync leaves the data in the drive's cache.
                    .pragma("fullfsync", "ON")
                    .pragma("wal_autocheckpoint", "4096")
                    .pragma("journal_size_limit", "67108864")
                    // Rows can be large, and a page may end before its limit.
                    .row_buffer_size(16)
                    .busy_timeout(Duration::from_secs(5))
                    .disable_statement_logging();
                let options = match writes {
                    true => {
                        // The journal of each large statement would otherwise be written to a file.
                        let options = options.pragma("temp_store", "MEMORY");
                        options.journal_mode(SqliteJournalMode::Wal).pragma("cache_size", "-32768")
                    }
                    false => options,
                };
                Raw::Sqlite(options.connect().await?)
            }
        })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, host, port, name) = match &self.0 {
            Kind::Sqlite(file) => return file.display().fmt(f),
            Kind::MySql(own) => ("mysql", own.get_host(), own.get_port(), own.get_database()),
            Kind::Postgres(own) => ("postgres", own.get_host(), own.get_port(), own.get_database()),
        };
        write!(f, "{scheme}://{host}:{port}/{}", name.unwrap_or_default())
    }
}
