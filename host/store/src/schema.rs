//! Creates and migrates the tables, once, however many hosts start together.
//!
//! The hosts queue for the one row of `schema_version`. MySQL commits at each change of schema, so
//! there the lock is held on a second connection, and a migration that was cut short is run again from
//! its start. Each statement must allow that; what already exists is passed over.

use crate::db::dialect::{Cause, Dialect};
use crate::db::{Connection, Pool, Row, Sql, sql, values};
use crate::{Error, Result};

/// A released migration never changes. The schema's version is the number that have run.
pub const MIGRATIONS: &[&str] = &[include_str!("../migrations/0001_initial.sql")];

/// Fails for a database that cannot be used at all.
pub(crate) async fn is_current(pool: &Pool, migrations: &[&str]) -> Result<bool> {
    let mut db = pool.get().await?;
    check_server(&mut db).await?;
    Ok(version(&mut db, migrations).await? == Some(migrations.len()))
}

pub(crate) async fn migrate(pool: &Pool, migrations: &[&str]) -> Result<()> {
    let result = run(pool, migrations).await;
    pool.close().await;
    result
}

async fn run(pool: &Pool, migrations: &[&str]) -> Result<()> {
    let (mut db, dialect) = (pool.get().await?, pool.dialect);
    match version(&mut db, migrations).await? {
        Some(version) if version == migrations.len() => return Ok(()),
        Some(_) => {}
        None => {
            let create = "CREATE TABLE IF NOT EXISTS schema_version (id BIGINT PRIMARY KEY, version BIGINT NOT NULL)";
            // In PostgreSQL the slower of two hosts can fail at this, but only once the table is there.
            if db.script(dialect.schema(create)).await.is_err() {
                db.script(dialect.schema(create)).await?;
            }
        }
    }
    db.insert(
        "schema_version (id, version)",
        &dialect.on_conflict("id", &[]),
        &[values![1_i64, 0_i64]],
    )
    .await?;
    drop(db);

    let (mut locked, lock) = (pool.begin().await?, dialect.for_update());
    let done = locked.first(sql!("SELECT version FROM schema_version {lock}"), Row::int).await?;
    let done = checked(done.unwrap_or(0), migrations)?;
    let mut apart = if dialect == Dialect::MySql { Some(pool.get().await?) } else { None };
    for statement in
        migrations[done..].iter().flat_map(|script| statements(script)).collect::<Vec<_>>()
    {
        let result = apart.as_mut().unwrap_or(&mut locked).script(dialect.schema(&statement)).await;
        let exists = |error: &Error| {
            let is_duplicate = statement.starts_with("INSERT") && !error.is_transient();
            is_duplicate || error.cause() == Some(Cause::Exists)
        };
        result
            .or_else(|error| if apart.is_some() && exists(&error) { Ok(()) } else { Err(error) })?;
    }
    let latest = migrations.len() as i64;
    locked.execute(sql!("UPDATE schema_version SET version = ?", latest)).await?;
    locked.commit().await
}

/// `None` for a database that stagehost has never used.
pub(crate) async fn version(db: &mut Connection, migrations: &[&str]) -> Result<Option<usize>> {
    let list = Sql { text: db.dialect.list_tables(), values: Vec::new() };
    let tables = db.all(list, Row::text).await?;
    if tables.iter().any(|table| table == "schema_version") {
        let stored = db.first(sql!("SELECT version FROM schema_version"), Row::int).await?;
        return checked(stored.unwrap_or(0), migrations).map(Some);
    }
    let is_needed = |table: &&String| {
        migrations.iter().any(|script| script.contains(&format!("CREATE TABLE {table} (")))
    };
    tables.iter().find(is_needed).map_or(Ok(None), |table| {
        Err(Error::Unfit(format!(
            "it has a table `{table}` that stagehost did not make; give stagehost a database of its own"
        )))
    })
}

fn checked(version: i64, migrations: &[&str]) -> Result<usize> {
    usize::try_from(version).ok().filter(|version| *version <= migrations.len()).ok_or_else(|| {
        Error::Unfit(format!(
            "its schema (version {version}) is from a newer stagehost; upgrade this one"
        ))
    })
}

async fn check_server(db: &mut Connection) -> Result<()> {
    for (query, fix) in db.dialect.objections() {
        if db.first(sql!("{query}"), Row::int).await?.is_some() {
            return Err(Error::Unfit(fix.to_string()));
        }
    }
    if let Some(query) = db.dialect.lacks_durability()
        && db.first(sql!("{query}"), Row::int).await?.is_some()
    {
        tracing::warn!(
            "the database is set to answer commits before they are on disk, so its crash can lose messages"
        );
    }
    Ok(())
}

fn statements(script: &str) -> Vec<String> {
    let lines: Vec<_> =
        script.lines().filter(|line| !line.trim_start().starts_with("--")).collect();
    let script = lines.join("\n");
    script.split(';').map(str::trim).filter(|own| !own.is_empty()).map(str::to_owned).collect()
}
