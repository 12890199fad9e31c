//! Recorded deliveries. A stage keeps its latest, and as many of its latest dead letters'.

use std::collections::BTreeSet;

use crate::db::{Connection, Row, Sql, sql, values};
use crate::{Recorded, Result, ScopeId, Store};

impl Store {
    pub const RECORDINGS_KEPT: u32 = 100;

    /// Oldest first, with their offsets.
    pub async fn recordings(
        &self,
        pipeline: &str,
        stage: &str,
        of_dead_letters: bool,
    ) -> Result<Vec<(i64, String)>> {
        let all = sql!("SELECT seq, recording").and(of_kind(pipeline, stage, of_dead_letters));
        let mut db = self.pools.scans.get().await?;
        db.all(all.and(sql!("ORDER BY seq")), |row| Ok((row.int()?, row.text()?))).await
    }
}

pub(crate) async fn write(db: &mut Connection, recorded: &[(ScopeId, Recorded)]) -> Result<()> {
    let rows = recorded.iter().map(|(scope, Recorded { stage, is_dead_letter, offset, json })| {
        values![&scope.pipeline, stage, *is_dead_letter, *offset, json]
    });
    let rows: Vec<_> = rows.collect();
    db.insert("recordings (pipeline, stage, is_dead_letter, seq, recording)", "", &rows).await?;
    let kinds: BTreeSet<_> =
        recorded.iter().map(|(scope, r)| (&*scope.pipeline, &*r.stage, r.is_dead_letter)).collect();
    for (pipeline, stage, is_dead_letter) in kinds {
        let own = of_kind(pipeline, stage, is_dead_letter);
        let beyond = sql!("ORDER BY seq DESC LIMIT 1 OFFSET ?", Store::RECORDINGS_KEPT);
        if let Some(surplus) =
            db.first(sql!("SELECT seq").and(own.clone()).and(beyond), Row::int).await?
        {
            db.execute(sql!("DELETE").and(own).and(sql!("AND seq <= ?", surplus))).await?;
        }
    }
    Ok(())
}

fn of_kind<'a>(pipeline: &'a str, stage: &'a str, is_dead_letter: bool) -> Sql<'a> {
    sql!(
        "FROM recordings WHERE pipeline = ? AND stage = ? AND is_dead_letter = ?",
        pipeline,
        stage,
        is_dead_letter
    )
}
