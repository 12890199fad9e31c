//! Removes messages that every subscriber settled long enough ago, and finds state that has expired.

use crate::db::{Row, sql};
use crate::{MessageId, Page, Result, ScopeId, Store};

/// One step of a walk through the messages, oldest first.
#[derive(Debug, Default)]
pub struct Sweep {
    /// The ids that no longer block a repeat.
    pub expired: Vec<Expired>,
    /// Where the next step starts, unless the walk is over.
    pub resume_after: Option<i64>,
}

#[derive(Debug)]
pub struct Expired {
    pub scope: ScopeId,
    pub id: MessageId,
    pub offset: i64,
}

/// Small enough that commits do not queue for long behind a step.
const STEP: usize = 1024;

impl Store {
    /// Deletes the messages of chosen scopes that were settled before `cutoff_ms`, among the next few
    /// after `after_offset`. Dead letters stay.
    pub async fn sweep(
        &self,
        is_chosen: impl Fn(&ScopeId) -> bool,
        cutoff_ms: i64,
        after_offset: i64,
    ) -> Result<Sweep> {
        let step = sql!(
            "SELECT pipeline, scope, topic, partition_key, id, seq, settled_at_ms, \
                CASE WHEN kind = 2 THEN 1 ELSE (SELECT COUNT(*) FROM deliveries d WHERE d.seq = m.seq) END \
             FROM messages m WHERE seq > ? ORDER BY seq LIMIT {STEP}",
            after_offset
        );
        let mut db = self.pools.scans.get().await?;
        let rows = db.all(step, |row| {
            let scope = ScopeId { pipeline: row.text()?.into(), scope: row.text()?.into() };
            let id = MessageId { topic: row.text()?, partition: row.text()?, id: row.text()? };
            Ok((Expired { scope, id, offset: row.int()? }, row.int()? < cutoff_ms, row.int()? == 0))
        });
        let rows = rows.await?;
        drop(db);

        // A step without one old message is taken as the end, since offsets follow time. Should
        // it be a backlog settled of late, whatever lies behind it goes once that is old too.
        let any_old = rows.iter().any(|(_, is_old, _)| *is_old);
        let resume_after = rows.get(STEP - 1).filter(|_| any_old).map(|(last, ..)| last.offset);
        let due = rows.into_iter().filter(|(_, is_old, is_settled)| *is_old && *is_settled);
        let mut expired: Vec<_> =
            due.map(|(message, ..)| message).filter(|message| is_chosen(&message.scope)).collect();
        if !expired.is_empty() {
            let offsets: Vec<_> = expired.iter().map(|message| message.offset.into()).collect();
            let mut db = self.pools.writes.begin().await?;
            // It may have been rewound meanwhile.
            let delete = sql!("DELETE FROM messages WHERE settled_at_ms < ? AND seq", cutoff_ms);
            db.for_each_in(delete, &offsets).await?;
            db.commit().await?;
        }
        expired.retain(|message| !message.id.id.is_empty());
        Ok(Sweep { expired, resume_after })
    }

    /// The next few keys, from `start` up to `end`, that were last written before `cutoff_ms`.
    pub async fn old_keys(
        &self,
        scope: &ScopeId,
        [start, end]: [&str; 2],
        cutoff_ms: i64,
    ) -> Result<Page<String>> {
        let keys = sql!(
            "SELECT state_key FROM state WHERE pipeline = ? AND scope = ? AND state_key >= ? AND state_key <= ? \
             AND written_at_ms < ? ORDER BY state_key",
            &scope.pipeline,
            &scope.scope,
            start,
            end,
            cutoff_ms
        );
        self.pools.lookups.get().await?.page(keys, STEP as u32, Row::text).await
    }
}
