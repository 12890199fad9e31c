//! A row from any of the databases, which gives its columns one after another.

use sqlx::mysql::MySqlRow;
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{Result, Row as _};

use super::on_any;

pub(crate) struct Row {
    raw: Raw,
    next: usize,
    pub bytes_read: usize,
}

enum Raw {
    Sqlite(SqliteRow),
    MySql(MySqlRow),
    Postgres(PgRow),
}

impl Row {
    pub fn int(&mut self) -> Result<i64> {
        self.next += 1;
        on_any!(Raw, &self.raw, |row| row.try_get_unchecked(self.next - 1))
    }

    pub fn bytes(&mut self) -> Result<Option<&[u8]>> {
        self.next += 1;
        let bytes: Option<&[u8]> =
            on_any!(Raw, &self.raw, |row| row.try_get_unchecked(self.next - 1))?;
        self.bytes_read += bytes.map_or(0, <[u8]>::len);
        Ok(bytes)
    }

    /// Bytes that are not text must reach the dead letters instead of failing every read.
    pub fn optional(&mut self) -> Result<Option<String>> {
        Ok(self.bytes()?.map(|bytes| String::from_utf8_lossy(bytes).into_owned()))
    }

    pub fn text(&mut self) -> Result<String> {
        Ok(self.optional()?.unwrap_or_default())
    }
}

macro_rules! convert {
    ($($case:ident($row:ty)),*) => {$(
        impl From<$row> for Row {
            fn from(row: $row) -> Self {
                Self { raw: Raw::$case(row), next: 0, bytes_read: 0 }
            }
        }
    )*};
}

convert!(Sqlite(SqliteRow), MySql(MySqlRow), Postgres(PgRow));
