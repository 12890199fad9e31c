//! The audit log. Its entries commit with the deliveries, so that one costs no commit of its own.

use crate::db::{Connection, Row, sql, values};
use crate::{Batch, Result, Store};

const COLUMNS: &str = "seq, at_ms, actor, action, detail, error";
const DELETED_AT_ONCE: u32 = 1024;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AuditEntry {
    pub offset: i64,
    pub at_ms: i64,
    pub actor: String,
    pub action: String,
    pub detail: String,
    /// Empty unless it was refused or failed.
    pub error: String,
}

impl Store {
    /// Newest first. An empty `actor` or `action` stands for any.
    pub async fn audit(
        &self,
        [actor, action]: [&str; 2],
        before_offset: i64,
        limit: u32,
    ) -> Result<Vec<AuditEntry>> {
        let entries = sql!("SELECT {COLUMNS} FROM audit WHERE seq < ?", before_offset)
            .and((!actor.is_empty()).then(|| sql!("AND actor = ?", actor)))
            .and((!action.is_empty()).then(|| sql!("AND action = ?", action)))
            .and(sql!("ORDER BY seq DESC LIMIT ?", limit));
        let mut db = self.pools.lookups.get().await?;
        db.all(entries, |row| {
            Ok(AuditEntry {
                offset: row.int()?,
                at_ms: row.int()?,
                actor: row.text()?,
                action: row.text()?,
                detail: row.text()?,
                error: row.text()?,
            })
        })
        .await
    }

    pub async fn shorten_audit(&self, before_offset: i64) -> Result<()> {
        loop {
            let last = sql!(
                "SELECT COALESCE(MAX(seq), 0) FROM (SELECT seq FROM audit WHERE seq < ? ORDER BY seq LIMIT {DELETED_AT_ONCE}) own",
                before_offset
            );
            let last = self.pools.scans.get().await?.first(last, Row::int).await?;
            let Some(last) = last.filter(|last| *last > 0) else { return Ok(()) };
            self.pools
                .writes
                .get()
                .await?
                .execute(sql!("DELETE FROM audit WHERE seq <= ?", last))
                .await?;
        }
    }
}

pub(crate) async fn write(db: &mut Connection, batch: &Batch) -> Result<()> {
    let rows =
        batch.audit.values().map(|AuditEntry { offset, at_ms, actor, action, detail, error }| {
            values![*offset, *at_ms, actor, action, detail, error]
        });
    let replace = db.dialect.on_conflict("seq", &["error"]);
    db.insert(&format!("audit ({COLUMNS})"), &replace, &rows.collect::<Vec<_>>()).await
}
