//! Runs statements, each under a deadline, and reads their rows.

use std::borrow::Cow;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use sqlx::{AssertSqlSafe, Connection as _, Executor};
use tokio::sync::OwnedSemaphorePermit;

use super::dialect::Dialect;
use super::{Pool, Row, Sql, Value, on_any};
use crate::{Error, Result};

/// A page ends early once it holds this much, and two rows, which is what collapsing wake-ups takes.
const PAGE_BYTES: usize = 1 << 20;

// These keep a statement far below every database's limits on parameters and packets.
const MOST_ROWS: usize = 256;
const MOST_BYTES: usize = 1 << 20;
const LONGEST_ARRAY: usize = 4096;

pub struct Page<T> {
    pub rows: Vec<T>,
    /// There is nothing after these rows.
    pub is_last: bool,
}

pub(crate) struct Connection {
    pub dialect: Dialect,
    /// `None` only as it is dropped.
    raw: Option<Raw>,
    /// A statement was begun and did not end well.
    is_spoiled: bool,
    is_in_transaction: bool,
    pool: Pool,
    _place: OwnedSemaphorePermit,
}

pub(super) enum Raw {
    Sqlite(sqlx::SqliteConnection),
    MySql(sqlx::MySqlConnection),
    Postgres(sqlx::PgConnection),
}

macro_rules! bound {
    ($text:expr, $values:expr) => {
        $values.iter().fold(sqlx::query(AssertSqlSafe($text)), |query, value| match *value {
            Value::Int(number) => query.bind(number),
            Value::Text(text) => query.bind(text.map(without_nul)),
            Value::Bytes(bytes) => query.bind(bytes),
        })
    };
}

impl Connection {
    pub(super) fn new(raw: Raw, pool: Pool, place: OwnedSemaphorePermit) -> Self {
        let (dialect, raw) = (pool.dialect, Some(raw));
        Self { dialect, raw, is_spoiled: false, is_in_transaction: false, pool, _place: place }
    }

    pub async fn begin(mut self, statement: impl Into<String>) -> Result<Self> {
        self.is_in_transaction = true;
        self.script(statement).await.and(Ok(self))
    }

    /// After an error, the transaction may or may not have committed.
    pub async fn commit(mut self) -> Result<()> {
        self.script("COMMIT").await?;
        self.is_in_transaction = false;
        Ok(())
    }

    /// Runs statements that have no values.
    pub async fn script(&mut self, text: impl Into<String>) -> Result<()> {
        let deadline = self.pool.deadline;
        let result = within(deadline, self.start()?.script(text.into())).await;
        self.finish(result)
    }

    /// Returns the number of rows that it matched.
    pub async fn execute(&mut self, Sql { text, values }: Sql<'_>) -> Result<u64> {
        let (text, deadline) = (self.dialect.placeholders(text), self.pool.deadline);
        let result = on_any!(Raw, self.start()?, |raw| {
            within(deadline, raw.execute(bound!(text, values))).await.map(|own| own.rows_affected())
        });
        self.finish(result)
    }

    pub async fn all<T>(
        &mut self,
        sql: Sql<'_>,
        read: impl Fn(&mut Row) -> sqlx::Result<T>,
    ) -> Result<Vec<T>> {
        Ok(self.fetch(sql, usize::MAX, read).await?.rows)
    }

    pub async fn first<T>(
        &mut self,
        sql: Sql<'_>,
        read: impl Fn(&mut Row) -> sqlx::Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.all(sql, read).await?.into_iter().next())
    }

    pub async fn page<T>(
        &mut self,
        sql: Sql<'_>,
        limit: u32,
        read: impl Fn(&mut Row) -> sqlx::Result<T>,
    ) -> Result<Page<T>> {
        self.page_of(PAGE_BYTES, sql, limit, read).await
    }

    /// The same, for pages of another size.
    pub async fn page_of<T>(
        &mut self,
        bytes: usize,
        sql: Sql<'_>,
        limit: u32,
        read: impl Fn(&mut Row) -> sqlx::Result<T>,
    ) -> Result<Page<T>> {
        let page = self.fetch(sql.and(super::sql!("LIMIT ?", limit)), bytes, read).await?;
        Ok(Page { is_last: page.is_last && page.rows.len() < limit as usize, ..page })
    }

    /// The rows as they come, with no deadline. The connection is not used again.
    pub fn stream(&mut self, sql: Sql<'_>) -> Result<BoxStream<'_, sqlx::Result<Row>>> {
        let (text, values) = (self.dialect.placeholders(sql.text), sql.values);
        Ok(on_any!(Raw, self.start()?, |raw| {
            raw.fetch(bound!(text, values)).map_ok(Row::from).boxed()
        }))
    }

    /// Inserts rows, in as few statements as fit. `ending` may say what to do about a conflict.
    pub async fn insert<'a, R: AsRef<[Value<'a>]>>(
        &mut self,
        into: &str,
        ending: &str,
        mut rows: &[R],
    ) -> Result<()> {
        let (verb, has_arrays) = (self.dialect.insert(), self.dialect.has_arrays());
        while let Some(first) = rows.first() {
            let (width, mut bytes) = (first.as_ref().len(), 0);
            let (marks, most) =
                (vec!["?"; width].join(","), if has_arrays { LONGEST_ARRAY } else { MOST_ROWS });
            let fitting = rows.iter().take(most).take_while(|row| {
                bytes += row.as_ref().iter().map(Value::size).sum::<usize>();
                bytes <= MOST_BYTES
            });
            let fitting = fitting.count().max(1);
            // Or in powers of two, so that a few prepared statements serve every size.
            let (chunk, rest) =
                rows.split_at(if has_arrays { fitting } else { 1 << fitting.ilog2() });
            if has_arrays {
                let column = |place| chunk.iter().map(|row| row.as_ref()[place]).collect();
                let insert = super::sql!("{verb} {into} SELECT * FROM UNNEST({marks}) {ending}");
                self.execute_on_arrays(insert, (0..width).map(column).collect()).await?;
            } else {
                let tuples = vec![format!("({marks})"); chunk.len()].join(",");
                let values = chunk.iter().flat_map(AsRef::as_ref).copied().collect();
                let text = format!("{verb} {into} VALUES {tuples} {ending}");
                self.execute(Sql { text, values }).await?;
            }
            rows = rest;
        }
        Ok(())
    }

    /// Runs the statement that `head` starts, ending it with `IN (keys)`.
    pub async fn for_each_in<'a>(&mut self, head: Sql<'a>, keys: &[Value<'a>]) -> Result<()> {
        let has_arrays = self.dialect.has_arrays();
        for chunk in keys.chunks(if has_arrays { LONGEST_ARRAY } else { MOST_ROWS }) {
            if has_arrays {
                let statement = head.clone().and(super::sql!("= ANY(?)"));
                self.execute_on_arrays(statement, vec![chunk.to_vec()]).await?;
            } else {
                // Repeating a key changes nothing, and keeps the number of prepared statements small.
                let keys = chunk.iter().cycle().take(chunk.len().next_power_of_two()).copied();
                self.execute(head.clone().and(Sql::among(keys))).await?;
            }
        }
        Ok(())
    }

    /// The arrays follow the statement's own values. Each holds values of one kind.
    async fn execute_on_arrays(&mut self, sql: Sql<'_>, arrays: Vec<Vec<Value<'_>>>) -> Result<()> {
        let (text, deadline) = (self.dialect.placeholders(sql.text), self.pool.deadline);
        let mut query = bound!(text, sql.values);
        for array in arrays {
            let (mut numbers, mut texts, mut blobs) = (Vec::new(), Vec::new(), Vec::new());
            for value in array {
                match value {
                    Value::Int(number) => numbers.push(number),
                    Value::Text(text) => texts.push(text.map(without_nul)),
                    Value::Bytes(bytes) => blobs.push(bytes),
                }
            }
            query = match (numbers.is_empty(), texts.is_empty()) {
                (false, _) => query.bind(numbers),
                (_, false) => query.bind(texts),
                _ => query.bind(blobs),
            };
        }
        let Raw::Postgres(raw) = self.start()? else {
            return Err(Error::Unfit("it has no arrays".to_owned()));
        };
        let result = within(deadline, raw.execute(query)).await;
        self.finish(result.map(drop))
    }

    async fn fetch<T>(
        &mut self,
        sql: Sql<'_>,
        most_bytes: usize,
        read: impl Fn(&mut Row) -> sqlx::Result<T>,
    ) -> Result<Page<T>> {
        let (deadline, mut stored) = (self.pool.deadline, self.stream(sql)?);
        let fetch = async move {
            let (mut rows, mut bytes) = (Vec::new(), 0);
            while let Some(mut row) = stored.try_next().await? {
                if bytes >= most_bytes && rows.len() >= 2 {
                    return Ok(Page { rows, is_last: false });
                }
                rows.push(read(&mut row)?);
                bytes += row.bytes_read;
            }
            Ok(Page { rows, is_last: true })
        };
        let result = within(deadline, fetch).await;
        let page = self.finish(result)?;
        // A server would go on sending the rest.
        self.is_spoiled = !page.is_last && self.dialect != Dialect::Sqlite;
        Ok(page)
    }

    fn start(&mut self) -> Result<&mut Raw> {
        self.is_spoiled = true;
        self.raw.as_mut().ok_or(Error::Sql(sqlx::Error::PoolClosed))
    }

    fn finish<T>(&mut self, result: Result<T>) -> Result<T> {
        match &result {
            Ok(_) => self.is_spoiled = false,
            Err(error) if error.is_away() => self.pool.forget(),
            Err(_) => {}
        }
        result
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(raw) = self.raw.take().filter(|_| !self.is_spoiled && !self.is_in_transaction) {
            self.pool.keep(raw);
        }
    }
}

impl Raw {
    pub async fn script(&mut self, text: String) -> sqlx::Result<()> {
        on_any!(Self, self, |raw| raw.execute(AssertSqlSafe(text)).await.map(drop))
    }

    pub async fn close(self) -> sqlx::Result<()> {
        on_any!(Self, self, |raw| raw.close().await)
    }
}

pub(super) async fn within<T>(
    deadline: Duration,
    work: impl Future<Output = sqlx::Result<T>>,
) -> Result<T> {
    Ok(tokio::time::timeout(deadline, work).await.map_err(|_| Error::Silent(deadline))??)
}

/// PostgreSQL's text cannot hold NUL, and the others must not store what it could not.
fn without_nul(text: &str) -> Cow<'_, str> {
    if text.contains('\0') { text.replace('\0', "\u{fffd}").into() } else { text.into() }
}
