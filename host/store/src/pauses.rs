//! Pauses, which are kept so that they outlast a restart and reach every host.

use crate::counters::{self, PAUSES};
use crate::db::{sql, values};
use crate::{Pause, Result, Store};

const KEY: &str = "pipeline, stage, scope, partition_key";

impl Store {
    pub async fn pauses(&self) -> Result<Vec<Pause>> {
        let mut db = self.pools.reads.get().await?;
        db.all(sql!("SELECT {KEY}, reason, paused_at_ms FROM pauses ORDER BY {KEY}"), |row| {
            Ok(Pause {
                pipeline: row.text()?,
                stage: row.text()?,
                scope: row.text()?,
                partition: row.text()?,
                reason: row.text()?,
                paused_at_ms: row.int()?,
            })
        })
        .await
    }

    pub async fn pause(&self, pause: &Pause) -> Result<()> {
        let Pause { pipeline, stage, scope, partition, reason, paused_at_ms } = pause;
        let row = values![pipeline, stage, scope, partition, reason, *paused_at_ms];
        let mut db = self.pools.writes.begin().await?;
        counters::advance(&mut db, PAUSES).await?;
        let into = format!("pauses ({KEY}, reason, paused_at_ms)");
        db.insert(&into, &db.dialect.on_conflict(KEY, &["reason"]), &[row]).await?;
        db.commit().await
    }

    /// Lifts the stage's pauses that lie `within` this one, and returns how many there were.
    pub async fn resume(&self, within: &Pause) -> Result<u64> {
        let Pause { pipeline, stage, scope, partition, .. } = within;
        let lift = sql!("DELETE FROM pauses WHERE pipeline = ? AND stage = ?", pipeline, stage)
            .and((!scope.is_empty()).then(|| sql!("AND scope = ?", scope)))
            .and((!partition.is_empty()).then(|| sql!("AND partition_key = ?", partition)));
        let mut db = self.pools.writes.begin().await?;
        counters::advance(&mut db, PAUSES).await?;
        let lifted = db.execute(lift).await?;
        db.commit().await.and(Ok(lifted))
    }
}
