//! What a scope's owner reads. Each read goes by an index, takes no longer for a large backlog, and
//! sees every commit that finished before it began.

use std::sync::Arc;

use crate::db::{Row, Sql, sql, values};
use crate::{
    Delivery, InboxEntry, Message, MessageId, Page, PartitionId, Result, ScopeId, Store, Wait,
};

pub(crate) const MESSAGE: &str =
    "m.seq, m.topic, m.partition_key, m.id, m.payload, m.metadata, m.failure, m.published_at_ms";

/// The rows that one step of a walk looks at. It then jumps past those that share the last one's key.
const STEP: u32 = 512;

/// What a scope can have.
#[derive(Clone, Copy, PartialEq)]
pub enum Holding {
    Deliveries,
    Inbox,
    State,
}

impl Store {
    /// The first offset above every stored one.
    pub async fn next_offset(&self) -> Result<i64> {
        let last = sql!(
            "SELECT COALESCE((SELECT MAX(seq) FROM messages), 0), COALESCE((SELECT MAX(seq) FROM inbox), 0)"
        );
        let mut db = self.pools.reads.get().await?;
        Ok(db.first(last, |row| Ok(row.int()?.max(row.int()?))).await?.unwrap_or(0) + 1)
    }

    /// The next few scopes, in order, that have something. The first page comes after `""`.
    pub async fn scopes(&self, pipeline: &str, with: Holding, after: &str) -> Result<Page<String>> {
        let mut db = self.pools.reads.get().await?;
        let (table, index) = match with {
            Holding::Deliveries => ("deliveries", "deliveries_by_partition"),
            Holding::Inbox => ("inbox", "inbox_by_scope"),
            Holding::State => ("state", "PRIMARY"),
        };
        let index = db.dialect.using(index);
        let scopes = sql!(
            "SELECT scope FROM {table} {index} WHERE pipeline = ? AND scope > ? ORDER BY scope",
            pipeline,
            after
        );
        let mut page = db.page(scopes, STEP, Row::text).await?;
        page.rows.dedup();
        Ok(page)
    }

    /// State in key order, from `start` on.
    pub async fn state(
        &self,
        scope: &ScopeId,
        start: &str,
        limit: u32,
    ) -> Result<Page<(String, Arc<str>)>> {
        // No key holds NUL, so this starts at the same key.
        let start =
            start.split_once('\0').map_or(start.to_owned(), |(head, _)| format!("{head}\u{1}"));
        let state = sql!("SELECT state_key, value FROM state WHERE").and(within(scope));
        let state = state.and(sql!("AND state_key >= ? ORDER BY state_key", &start));
        let mut db = self.pools.reads.get().await?;
        db.page(state, limit, |row| Ok((row.text()?, row.text()?.into()))).await
    }

    /// The ids that block a repeat, in order from `start` on, each with its message's offset.
    pub async fn ids(
        &self,
        scope: &ScopeId,
        start: &MessageId,
        limit: u32,
    ) -> Result<Page<(MessageId, i64)>> {
        let mut db = self.pools.reads.get().await?;
        let (index, start) = (
            db.dialect.using("messages_by_id"),
            values![&start.topic, &start.partition, &start.id],
        );
        let ids =
            sql!("SELECT topic, partition_key, id, seq FROM messages {index} WHERE kind = 1 AND")
                .and(within(scope))
                .and(sql!("AND"))
                .and(db.dialect.beyond(["topic", "partition_key", "id"], ">=", start))
                .and(sql!("ORDER BY topic, partition_key, id"));
        db.page(ids, limit, |row| {
            Ok((
                MessageId { topic: row.text()?, partition: row.text()?, id: row.text()? },
                row.int()?,
            ))
        })
        .await
    }

    /// The offset of each of these ids that blocks a repeat.
    pub async fn offsets_of(&self, scope: &ScopeId, ids: &[MessageId]) -> Result<Vec<Option<i64>>> {
        // One lookup after another is the only form that every planner takes by the index.
        const AT_ONCE: usize = 64;
        let (mut db, mut offsets) = (self.pools.reads.get().await?, Vec::new());
        let index = db.dialect.using("messages_by_id");
        for chunk in ids.chunks(AT_ONCE) {
            let lookups = chunk.iter().cycle().take(AT_ONCE).enumerate().map(|(place, own)| {
                let joint = if place == 0 { "" } else { "UNION ALL" };
                let of = sql!(
                    "AND topic = ? AND partition_key = ? AND id = ?",
                    &own.topic,
                    &own.partition,
                    &own.id
                );
                // With a bare number, PostgreSQL's column would have four bytes.
                sql!(
                    "{joint} SELECT seq, seq * 0 + {place} FROM messages {index} WHERE kind = 1 AND"
                )
                .and(within(scope))
                .and(of)
            });
            let found = db
                .all(lookups.fold(sql!(""), Sql::and), |row| Ok((row.int()?, row.int()?)))
                .await?;
            let offset_at =
                |place| found.iter().find(|(_, own)| *own == place).map(|(offset, _)| *offset);
            offsets.extend((0..chunk.len() as i64).map(offset_at));
        }
        Ok(offsets)
    }

    /// The next few partitions, in order, that have unsettled messages. Each has its oldest offset.
    pub async fn partitions(
        &self,
        scope: &ScopeId,
        after: &PartitionId,
    ) -> Result<Page<(PartitionId, i64)>> {
        let mut db = self.pools.reads.get().await?;
        let index = db.dialect.using("deliveries_by_partition");
        let after = values![&after.stage, &after.topic, &after.partition];
        let partitions =
            sql!("SELECT stage, topic, partition_key, seq FROM deliveries {index} WHERE")
                .and(within(scope))
                .and(sql!("AND"))
                .and(db.dialect.beyond(["stage", "topic", "partition_key"], ">", after))
                .and(sql!("ORDER BY stage, topic, partition_key, seq"));
        let page = db.page(partitions, STEP, |row| {
            let id = PartitionId { stage: row.text()?, topic: row.text()?, partition: row.text()? };
            Ok((id, row.int()?))
        });
        let mut page = page.await?;
        page.rows.dedup_by(|(later, _), (first, _)| later == first);
        Ok(page)
    }

    /// The oldest messages of a partition that a stage has not settled.
    pub async fn deliveries(
        &self,
        scope: &ScopeId,
        stage: &Arc<str>,
        topic: &str,
        partition: &str,
        after_offset: i64,
        limit: u32,
    ) -> Result<Page<Delivery>> {
        let mut db = self.pools.reads.get().await?;
        let index = db.dialect.using("deliveries_by_partition");
        // The inner limit keeps every planner from starting with the messages.
        let deliveries = sql!(
            "SELECT {MESSAGE}, d.failures, d.due_at_ms, d.waiting_for, d.cleared_by FROM ( \
                SELECT seq, failures, due_at_ms, waiting_for, cleared_by FROM deliveries {index} \
                WHERE pipeline = ? AND scope = ? AND stage = ? AND topic = ? AND partition_key = ? AND seq > ? \
                ORDER BY seq LIMIT {limit} \
             ) d JOIN messages m ON m.seq = d.seq ORDER BY d.seq",
            &scope.pipeline,
            &scope.scope,
            stage,
            topic,
            partition,
            after_offset
        );
        db.page(deliveries, limit, |row| {
            let message = Arc::new(message(row)?);
            let wait = Wait::read(row)?;
            Ok(Delivery { stage: stage.clone(), message, wait, cleared_by: row.text()? })
        })
        .await
    }

    /// The inbox entries that come due first.
    pub async fn inbox(&self, scope: &ScopeId, limit: u32) -> Result<Page<InboxEntry>> {
        let mut db = self.pools.reads.get().await?;
        let index = db.dialect.using("inbox_by_scope");
        let inbox =
            sql!("SELECT {MESSAGE}, m.due_at_ms FROM inbox m {index} WHERE").and(within(scope));
        db.page(inbox.and(sql!("ORDER BY due_at_ms, seq")), limit, |row| {
            Ok(InboxEntry { message: message(row)?, due_at_ms: row.int()? })
        })
        .await
    }
}

impl Wait {
    pub(crate) fn read(row: &mut Row) -> sqlx::Result<Self> {
        Ok(Self { failures: row.int()? as u32, due_at_ms: row.int()?, reason: row.optional()? })
    }
}

fn within(scope: &ScopeId) -> Sql<'_> {
    sql!("pipeline = ? AND scope = ?", &scope.pipeline, &scope.scope)
}

pub(crate) fn message(row: &mut Row) -> sqlx::Result<Message> {
    Ok(Message {
        offset: row.int()?,
        topic: row.text()?.into(),
        partition: row.text()?.into(),
        id: row.optional()?,
        payload: row.text()?,
        metadata: row.optional()?,
        failure: row.optional()?,
        published_at_ms: row.int()?,
    })
}
