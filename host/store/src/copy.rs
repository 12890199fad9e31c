//! Copies all data from one database to another: a backup, a restore or a move.

use std::time::{SystemTime, UNIX_EPOCH};

use futures::TryStreamExt;

use crate::counters::{self, DEPLOYS, FENCE, ID_FLOOR, MOVED, PAUSES, TOKENS, TOKENS_MADE};
use crate::db::{Connection, Location, Pool, Row, Value, sql};
use crate::{Error, MIGRATIONS, Result, hosts, schema};

/// Each table with its columns. `#` marks a number and `*` bytes. Hosts, leases and sessions stay
/// behind.
const TABLES: [(&str, &str); 14] = [
    (
        "messages",
        "#seq pipeline scope topic partition_key id payload metadata failure #published_at_ms #settled_at_ms #kind failed_in",
    ),
    (
        "deliveries",
        "#seq stage pipeline scope topic partition_key #failures #due_at_ms waiting_for cleared_by",
    ),
    (
        "inbox",
        "#seq pipeline scope topic partition_key id payload metadata failure #published_at_ms #due_at_ms",
    ),
    (
        "reminders",
        "pipeline class id #fresh_until_ms #failures #created_at_ms scope labels content_type *payload",
    ),
    ("state", "pipeline scope state_key value #written_at_ms"),
    ("pauses", "pipeline stage scope partition_key reason #paused_at_ms"),
    ("pipelines", "pipeline definition"),
    ("stages", "pipeline stage versions"),
    ("components", "digest #part *bytes"),
    ("deploys", "pipeline stage #number action digest version actor #at_ms reason"),
    ("recordings", "pipeline stage #is_dead_letter #seq recording"),
    ("tokens", "name digest roles scopes #created_at_ms #expires_at_ms"),
    ("audit", "#seq #at_ms actor action detail error"),
    ("counters", "name #value"),
];

/// What is held in memory at once.
const CHUNK_BYTES: usize = 4 << 20;
const CHUNK_ROWS: usize = 4096;

/// 2026-01-01. Counting from here keeps an id within twelve digits.
const ID_EPOCH_MS: u128 = 1_767_225_600_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Hosts may be running on the source.
    Backup,
    /// It replaces what the target has. A host that is running on a SQLite file starts again from it.
    Restore,
    /// No host may use the source again.
    Move,
}

enum Cell {
    Int(i64),
    Text(Option<String>),
    Bytes(Vec<u8>),
}

/// Copies one moment of `from` into `to`, whole or not at all. Returns the number
/// of rows. Unless it is a backup, `from` is first migrated to today's schema.
pub async fn copy(from: &Location, to: &Location, purpose: Purpose) -> Result<u64> {
    let (source, target) = (Pool::reader(from), Pool::patient(to));
    let version = schema::version(&mut source.get().await?, MIGRATIONS).await?;
    match (version.filter(|version| *version > 0), purpose) {
        (None, _) => return Err(Error::Unfit(format!("{from} holds no data of stagehost's"))),
        (Some(older), Purpose::Backup) if older < MIGRATIONS.len() => {
            let fix = "back it up with the stagehost that runs on it";
            return Err(Error::Unfit(format!("{from} has an older schema; {fix}")));
        }
        (_, Purpose::Backup) => {}
        _ => schema::migrate(&Pool::patient(from), MIGRATIONS).await?,
    }
    if !schema::is_current(&target, MIGRATIONS).await? {
        schema::migrate(&target, MIGRATIONS).await?;
    }
    let mut written = shut_out_hosts(&target, to).await?;
    let mut former = Vec::new();
    for counter in [FENCE, DEPLOYS, PAUSES, ID_FLOOR, TOKENS] {
        former.push((counter, counters::get(&mut written, counter).await?));
    }
    if purpose != Purpose::Restore && (former[0].1 > 1 || former[1].1 > 0) {
        return Err(Error::Unfit(format!("{to} has been used; name a new, empty database")));
    }
    let mut abandoned = None;
    if purpose == Purpose::Move {
        let db = abandoned.insert(shut_out_hosts(&Pool::patient(from), from).await?);
        counters::refuse_if_moved(db).await?;
        counters::set(db, MOVED, 1).await?;
    }

    let mut read = source.get().await?.begin(source.dialect.begin_snapshot()).await?;
    let mut rows = 0;
    let has_tokens = counters::get(&mut written, TOKENS_MADE).await? > 0;
    for (table, columns) in TABLES {
        // A restore brings no revoked token back, and wipes nothing from the audit log.
        let ending = match table {
            "tokens" if has_tokens => continue,
            "audit" => written.dialect.on_conflict("seq", &[]),
            _ => written.execute(sql!("DELETE FROM {table}")).await.map(|_| String::new())?,
        };
        rows += copy_table(&mut read, &mut written, (table, columns), &ending).await?;
    }
    counters::set(&mut written, MOVED, 0).await?;
    if has_tokens {
        counters::advance(&mut written, TOKENS_MADE).await?;
    }
    if purpose == Purpose::Restore {
        // So that no host takes what it remembers for what is stored.
        for (counter, before) in former {
            let restored = counters::get(&mut written, counter).await?;
            counters::set(&mut written, counter, restored.max(before) + 1).await?;
        }
        raise_id_floor(&mut written).await?;
    }
    written.commit().await?;
    target.close().await;
    if let Some(abandoned) = abandoned {
        abandoned.commit().await?;
    }
    Ok(rows)
}

/// Starts a new database off with another's tokens and audit log, which a restore into it then keeps.
pub async fn copy_access(from: &Location, to: &Location) -> Result<()> {
    let target = Pool::patient(to);
    schema::migrate(&target, MIGRATIONS).await?;
    let (mut read, mut written) = (Pool::reader(from).get().await?, target.begin().await?);
    counters::set(&mut written, TOKENS_MADE, counters::get(&mut read, TOKENS_MADE).await?).await?;
    for table in TABLES.into_iter().filter(|(name, _)| ["tokens", "audit"].contains(name)) {
        copy_table(&mut read, &mut written, table, "").await?;
    }
    written.commit().await?;
    target.close().await;
    Ok(())
}

/// Whether stagehost has made its tables there.
pub async fn has_data(location: &Location) -> Result<bool> {
    let version = schema::version(&mut Pool::reader(location).get().await?, MIGRATIONS).await?;
    Ok(version.is_some_and(|version| version > 0))
}

/// Fails for a database that a move has left behind.
pub async fn refuse_if_moved(location: &Location) -> Result<()> {
    counters::refuse_if_moved(&mut Pool::reader(location).get().await?).await
}

/// Does what a restore does besides copying, for a database that its own tools have taken back in time.
pub async fn mark_restored(location: &Location) -> Result<()> {
    schema::migrate(&Pool::patient(location), MIGRATIONS).await?;
    let mut db = shut_out_hosts(&Pool::patient(location), location).await?;
    raise_id_floor(&mut db).await?;
    db.commit().await
}

/// Begins a transaction during which no host can commit or join.
async fn shut_out_hosts(pool: &Pool, location: &Location) -> Result<Connection> {
    let mut db = pool.begin().await?;
    counters::advance(&mut db, FENCE).await?;
    // A SQLite host does not renew its leases, and only a lock tells whether it runs.
    let is_running = |(_, has_expired): &(_, bool)| !has_expired && location.file().is_none();
    if let Some((host, _)) = hosts::hosts(&mut db).await?.into_iter().find(is_running) {
        let address = host.address;
        return Err(Error::Unfit(format!(
            "the host at {address} is using {location}; stop it first"
        )));
    }
    db.script("DELETE FROM hosts; DELETE FROM leases").await?;
    Ok(db)
}

/// The ids given out since the backup are unknown, but fewer than the milliseconds that have passed.
async fn raise_id_floor(db: &mut Connection) -> Result<()> {
    let now_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
    let floor = counters::get(db, ID_FLOOR).await?.max(now_ms.saturating_sub(ID_EPOCH_MS) as i64);
    counters::set(db, ID_FLOOR, floor).await
}

async fn copy_table(
    from: &mut Connection,
    to: &mut Connection,
    (table, columns): (&str, &str),
    ending: &str,
) -> Result<u64> {
    let names = columns.replace(['#', '*'], "").replace(' ', ", ");
    let mut stored = from.stream(sql!("SELECT {names} FROM {table}"))?;
    let (mut chunk, mut bytes, mut copied) = (Vec::<Vec<Cell>>::new(), 0, 0);
    loop {
        let mut next = stored.try_next().await?;
        if let Some(row) = &mut next {
            chunk.push(
                columns.split(' ').map(|column| Cell::read(row, column)).collect::<Result<_>>()?,
            );
            (bytes, copied) = (bytes + row.bytes_read, copied + 1);
        }
        if next.is_none() || bytes >= CHUNK_BYTES || chunk.len() >= CHUNK_ROWS {
            let rows: Vec<Vec<_>> =
                chunk.iter().map(|row| row.iter().map(Cell::value).collect()).collect();
            to.insert(&format!("{table} ({names})"), ending, &rows).await?;
            (chunk, bytes) = (Vec::new(), 0);
        }
        if next.is_none() {
            return Ok(copied);
        }
    }
}

impl Cell {
    fn read(row: &mut Row, column: &str) -> Result<Self> {
        Ok(match column.as_bytes().first() {
            Some(b'#') => Self::Int(row.int()?),
            Some(b'*') => Self::Bytes(row.bytes()?.unwrap_or_default().to_vec()),
            _ => Self::Text(row.optional()?),
        })
    }

    fn value(&self) -> Value<'_> {
        match self {
            Self::Int(number) => Value::Int(*number),
            Self::Text(text) => text.into(),
            Self::Bytes(bytes) => Value::Bytes(bytes),
        }
    }
}
