//! The few numbers that belong to the store as a whole.

use crate::db::{Connection, Row, sql};
use crate::{Error, Result, Store};

/// The last fencing number given out.
pub(crate) const FENCE: &str = "fence";
/// The number of the last change to any stage's versions.
pub(crate) const DEPLOYS: &str = "deploys";
/// Grows with each pause and resume.
pub(crate) const PAUSES: &str = "pauses";
/// Grows with each change to the tokens or the sessions.
pub(crate) const TOKENS: &str = "tokens";
/// Above 0 once a token has been made.
pub(crate) const TOKENS_MADE: &str = "tokens_made";
pub(crate) const ID_FLOOR: &str = "id_floor";
/// 1 once the data has been moved to another database.
pub(crate) const MOVED: &str = "moved";

/// What a host compares with what it last saw, to learn of other hosts' changes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Revisions {
    pub deploys: i64,
    pub pauses: i64,
    pub tokens: i64,
}

impl Store {
    pub async fn revisions(&self) -> Result<Revisions> {
        revisions(&mut self.pools.reads.get().await?).await
    }

    pub(crate) async fn refuse_if_moved(&self) -> Result<()> {
        refuse_if_moved(&mut self.pools.reads.get().await?).await
    }
}

pub(crate) async fn refuse_if_moved(db: &mut Connection) -> Result<()> {
    let fix = "`stagehost migrate` has moved its data; set `database` to where it went";
    if get(db, MOVED).await? == 0 { Ok(()) } else { Err(Error::Unfit(fix.to_owned())) }
}

pub(crate) async fn revisions(db: &mut Connection) -> Result<Revisions> {
    let all = db.all(sql!("SELECT name, value FROM counters"), |row| Ok((row.text()?, row.int()?)));
    let all = all.await?;
    let of = |name| all.iter().find(|(own, _)| own == name).map_or(0, |(_, value)| *value);
    Ok(Revisions { deploys: of(DEPLOYS), pauses: of(PAUSES), tokens: of(TOKENS) })
}

pub(crate) async fn get(db: &mut Connection, name: &str) -> Result<i64> {
    let value = db.first(sql!("SELECT value FROM counters WHERE name = ?", name), Row::int);
    Ok(value.await?.unwrap_or(0))
}

pub(crate) async fn set(db: &mut Connection, name: &str, value: i64) -> Result<()> {
    db.execute(sql!("UPDATE counters SET value = ? WHERE name = ?", value, name)).await.map(drop)
}

/// Adds one and returns the sum. Others who do the same wait for this transaction.
pub(crate) async fn advance(db: &mut Connection, name: &str) -> Result<i64> {
    db.execute(sql!("UPDATE counters SET value = value + 1 WHERE name = ?", name)).await?;
    get(db, name).await
}
