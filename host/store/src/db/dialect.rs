//! Where the three databases' SQL differs.

use std::time::Duration;

use sqlx::error::DatabaseError;
use sqlx::mysql::MySqlDatabaseError;
use sqlx::sqlite::SqliteError;

use super::{Sql, Value};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Dialect {
    Sqlite,
    /// MariaDB too.
    MySql,
    Postgres,
}

use Dialect::*;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cause {
    /// These particular rows are refused.
    Rows,
    /// The transaction was rolled back for the sake of another.
    Deadlock,
    Full,
    Away,
    /// A table, an index or a row is there already.
    Exists,
}

impl Dialect {
    /// Writes a migration's statement in this dialect.
    pub fn schema(self, statement: &str) -> String {
        // MySQL's text collations ignore trailing spaces or differ between versions, so keys are bytes.
        const MYSQL_TEXT: &str = "LONGTEXT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin";
        let words = [
            ("{key}", ["TEXT", "VARBINARY(255)", "TEXT COLLATE \"C\""]),
            ("{long key}", ["TEXT", "VARBINARY(1024)", "TEXT COLLATE \"C\""]),
            ("{text}", ["TEXT", MYSQL_TEXT, "TEXT"]),
            ("{bytes}", ["BLOB", "LONGBLOB", "BYTEA"]),
            ("{rowid}", ["INTEGER", "BIGINT", "BIGINT"]),
            ("{clustered}", ["WITHOUT ROWID", "", ""]),
        ];
        let statement = match (self, statement.split_once(" WHERE ")) {
            (MySql, Some((whole, _))) if statement.starts_with("CREATE INDEX") => whole.to_owned(),
            (MySql, _) if statement.starts_with("CREATE TABLE") => {
                format!("{statement} ENGINE = InnoDB ROW_FORMAT = DYNAMIC")
            }
            _ => statement.to_owned(),
        };
        words.iter().fold(statement, |text, (word, own)| text.replace(word, own[self as usize]))
    }

    /// A host that freezes inside a transaction holds locks. The server ends it after `idle_limit`.
    pub fn begin(self, idle_limit: Duration) -> String {
        match self {
            Sqlite => "BEGIN IMMEDIATE".to_owned(),
            MySql => "BEGIN".to_owned(),
            Postgres => format!(
                "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = {}",
                idle_limit.as_millis()
            ),
        }
    }

    /// MySQL sets the same things for a whole connection, and has no limit for transactions alone.
    pub fn greeting(self, idle_limit: Duration) -> Option<String> {
        let seconds = idle_limit.as_secs_f64().ceil();
        (self == MySql).then(|| {
            format!(
                "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; \
                 SET SESSION autocommit = 1, wait_timeout = {seconds}, net_read_timeout = {seconds}"
            )
        })
    }

    /// How long a connection may lie unused before the server, or a firewall, might have dropped it.
    pub fn shelf_life(self, idle_limit: Duration) -> Duration {
        match self {
            Sqlite => Duration::MAX,
            MySql => idle_limit / 2,
            Postgres => Duration::from_secs(60),
        }
    }

    /// Begins a transaction in which every read sees the same moment.
    pub fn begin_snapshot(self) -> &'static str {
        match self {
            Sqlite => "BEGIN",
            MySql => "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; BEGIN",
            Postgres => "BEGIN ISOLATION LEVEL REPEATABLE READ",
        }
    }

    pub fn now_ms(self) -> &'static str {
        match self {
            Sqlite => "CAST(unixepoch('subsec') * 1000 AS INTEGER)",
            MySql => "CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS SIGNED)",
            Postgres => "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT)",
        }
    }

    /// A SQLite transaction has the whole file.
    pub fn for_update(self) -> &'static str {
        if self == Sqlite { "" } else { "FOR UPDATE" }
    }

    /// No transaction goes on after an error, so SQLite need not copy pages to undo one statement.
    pub fn insert(self) -> &'static str {
        if self == Sqlite { "INSERT OR ROLLBACK INTO" } else { "INSERT INTO" }
    }

    /// PostgreSQL sets up each row of a `VALUES` list anew, and takes an array for each column far faster.
    pub fn has_arrays(self) -> bool {
        self == Postgres
    }

    /// Ends an insert so that a row with the same `key` takes the new `columns`, which may be none.
    pub fn on_conflict(self, key: &str, columns: &[&str]) -> String {
        let set =
            |assign: fn(&&str) -> String| columns.iter().map(assign).collect::<Vec<_>>().join(", ");
        match (self, columns) {
            (MySql, []) => {
                let first = key.split(',').next().unwrap_or(key);
                format!("ON DUPLICATE KEY UPDATE {first} = {first}")
            }
            (MySql, _) => {
                format!("ON DUPLICATE KEY UPDATE {}", set(|c| format!("{c} = VALUES({c})")))
            }
            (_, []) => format!("ON CONFLICT ({key}) DO NOTHING"),
            _ => format!(
                "ON CONFLICT ({key}) DO UPDATE SET {}",
                set(|c| format!("{c} = excluded.{c}"))
            ),
        }
    }

    /// `(a, b, c) > (…)` or `>=`, written so that an index serves it.
    pub fn beyond<'a>(self, [a, b, c]: [&str; 3], op: &str, values: [Value<'a>; 3]) -> Sql<'a> {
        let [x, y, z] = values;
        match self {
            MySql => Sql {
                text: format!("({a} > ? OR ({a} = ? AND ({b} > ? OR ({b} = ? AND {c} {op} ?))))"),
                values: vec![x, x, y, y, z],
            },
            _ => Sql { text: format!("({a}, {b}, {c}) {op} (?, ?, ?)"), values: values.into() },
        }
    }

    /// Names the index for MySQL, which may otherwise read a whole range for the first few rows.
    pub fn using(self, index: &str) -> String {
        if self == MySql { format!("FORCE INDEX ({index})") } else { String::new() }
    }

    /// The same for SQLite too, which has no statistics to tell a rare value from a common one.
    pub fn insisting_on(self, index: &str) -> String {
        if self == Sqlite { format!("INDEXED BY {index}") } else { self.using(index) }
    }

    pub fn list_tables(self) -> String {
        let schema = match self {
            Sqlite => return "SELECT name FROM sqlite_schema".to_owned(),
            MySql => "DATABASE()",
            Postgres => "current_schema()",
        };
        format!("SELECT table_name FROM information_schema.tables WHERE table_schema = {schema}")
    }

    /// Queries that give a row if the server would lose or refuse data, each with the fix.
    pub fn objections(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Sqlite => &[],
            MySql => &[(
                "SELECT 1 FROM DUAL WHERE @@max_allowed_packet < 16777216",
                "a large message would not fit; set the server's max_allowed_packet to 16M or more",
            )],
            Postgres => &[(
                "SELECT 1 WHERE current_setting('server_encoding') NOT IN ('UTF8', 'SQL_ASCII')",
                "it cannot hold all text; create the database with ENCODING 'UTF8'",
            )],
        }
    }

    /// A query that gives a row if the server answers a commit before it is on disk.
    pub fn lacks_durability(self) -> Option<&'static str> {
        match self {
            Sqlite => None,
            MySql => {
                Some("SELECT 1 FROM DUAL WHERE @@innodb_flush_log_at_trx_commit NOT IN (1, 3)")
            }
            Postgres => Some(
                "SELECT 1 WHERE 'off' IN (current_setting('fsync', true), current_setting('synchronous_commit', true))",
            ),
        }
    }

    /// No statement has a `?` that is not a placeholder.
    pub fn placeholders(self, text: String) -> String {
        use std::fmt::Write;

        if self != Postgres {
            return text;
        }
        let mut numbered = String::with_capacity(2 * text.len());
        for (number, part) in text.split('?').enumerate() {
            if number > 0 {
                write!(numbered, "${number}").ok();
            }
            numbered += part;
        }
        numbered
    }
}

pub(crate) fn cause(error: &dyn DatabaseError) -> Option<Cause> {
    let code = error.code()?;
    if error.try_downcast_ref::<SqliteError>().is_some() {
        return match code.parse::<u32>().ok()? & 0xff {
            // TOOBIG, CONSTRAINT and MISMATCH.
            18..=20 => Some(Cause::Rows),
            // IOERR, as a quota gives, and FULL.
            10 | 13 => Some(Cause::Full),
            _ => None,
        };
    }
    match error.try_downcast_ref::<MySqlDatabaseError>().map(MySqlDatabaseError::number) {
        Some(1021 | 1114) => return Some(Cause::Full),
        // A lock was held for too long.
        Some(1205) => return Some(Cause::Away),
        Some(1050 | 1060 | 1061) => return Some(Cause::Exists),
        _ => {}
    }
    // The rest go by their SQLSTATE.
    match (&*code, code.get(..2)?) {
        ("40001" | "40P01", _) => Some(Cause::Deadlock),
        ("53100", _) => Some(Cause::Full),
        ("42P07" | "42710", _) => Some(Cause::Exists),
        (_, "22" | "23" | "45" | "54" | "P0") => Some(Cause::Rows),
        (_, "08" | "53" | "57") => Some(Cause::Away),
        _ => None,
    }
}
