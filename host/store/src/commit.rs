//! Writes a batch as one transaction of multi-row statements.

use std::collections::BTreeMap;

use foldhash::HashSet;

use crate::batch::DeliveryRow;
use crate::db::dialect::Cause;
use crate::db::{Connection, Value, sql, values};
use crate::{Batch, Fence, Message, Result, ScopeId, Store, audit, hosts, recordings, reminders};

const MESSAGE_COLUMNS: &str =
    "seq, pipeline, scope, topic, partition_key, id, payload, metadata, failure, published_at_ms";

const AFTER_DEADLOCKS: usize = 5;

impl Store {
    /// Returns once the whole batch is fsynced. After an error it is stored whole or not at all, and
    /// only joining again settles which.
    pub async fn commit(&self, fence: &Fence, batch: &Batch, now_ms: i64) -> Result<()> {
        for _ in 0..AFTER_DEADLOCKS {
            match self.try_commit(fence, batch, now_ms).await {
                Err(error) if error.cause() == Some(Cause::Deadlock) => {}
                result => return result,
            }
        }
        self.try_commit(fence, batch, now_ms).await
    }

    async fn try_commit(&self, fence: &Fence, batch: &Batch, now_ms: i64) -> Result<()> {
        let mut db = self.pools.writes.begin().await?;
        write_messages(&mut db, batch, now_ms).await?;
        write_deliveries(&mut db, batch, now_ms).await?;
        write_repairs(&mut db, batch, now_ms).await?;
        write_state(&mut db, batch, now_ms).await?;
        audit::write(&mut db, batch).await?;
        reminders::write(&mut db, batch).await?;
        recordings::write(&mut db, &batch.recorded).await?;
        // Last, so that the host's row is locked only while the commit is synced.
        hosts::check(&mut db, fence).await?;
        db.commit().await
    }
}

async fn write_messages(db: &mut Connection, batch: &Batch, now_ms: i64) -> Result<()> {
    let culprits: Vec<_> = batch.messages.iter().map(|(_, message)| message.failed_in()).collect();
    let unsettled: HashSet<_> = batch.deliveries.keys().map(|(offset, _)| offset).collect();
    let rows = batch.messages.iter().zip(&culprits).map(|((scope, message), failed_in)| {
        let kind = if message.failure.is_some() { 2 } else { i64::from(message.id.is_some()) };
        // An id must not block a repeat for longer than its retention.
        let has_grace = message.id.is_none() && unsettled.contains(&message.offset);
        let grace_ms = if has_grace { batch.grace_ms } else { 0 };
        row(scope, message, &values![now_ms + grace_ms, kind, failed_in])
    });
    let into = format!("messages ({MESSAGE_COLUMNS}, settled_at_ms, kind, failed_in)");
    db.insert(&into, "", &rows.collect::<Vec<_>>()).await?;

    let rows = batch.sent.iter().map(|(to, sent)| row(to, &sent.message, &values![sent.due_at_ms]));
    let rows: Vec<_> = rows.collect();
    db.insert(&format!("inbox ({MESSAGE_COLUMNS}, due_at_ms)"), "", &rows).await?;

    db.for_each_in(sql!("DELETE FROM inbox WHERE seq"), &numbers(&batch.received)).await
}

async fn write_repairs(db: &mut Connection, batch: &Batch, now_ms: i64) -> Result<()> {
    for (stage, offsets) in &batch.rewound {
        let statements = [
            // First, so that retention either has the message already or leaves it.
            sql!("UPDATE messages SET settled_at_ms = ? WHERE seq", now_ms),
            sql!("DELETE FROM deliveries WHERE stage = ? AND seq", stage),
            sql!(
                "INSERT INTO deliveries (seq, stage, pipeline, scope, topic, partition_key, failures, due_at_ms, cleared_by) \
                 SELECT seq, ?, pipeline, scope, topic, partition_key, 0, 0, '' FROM messages WHERE seq",
                stage
            ),
        ];
        for statement in statements {
            db.for_each_in(statement, &numbers(offsets)).await?;
        }
    }
    for table in
        ["deliveries", "messages", "inbox"].into_iter().filter(|_| !batch.removed.is_empty())
    {
        db.for_each_in(sql!("DELETE FROM {table} WHERE seq"), &numbers(&batch.removed)).await?;
    }
    Ok(())
}

fn numbers(offsets: &[i64]) -> Vec<Value<'static>> {
    offsets.iter().map(|&offset| offset.into()).collect()
}

fn row<'a>(scope: &'a ScopeId, message: &'a Message, more: &[Value<'a>]) -> Vec<Value<'a>> {
    let Message { offset, topic, partition, id, payload, metadata, failure, published_at_ms } =
        message;
    let place = values![*offset, &scope.pipeline, &scope.scope, topic, partition];
    [&place, &values![id, payload, metadata, failure, *published_at_ms], more].concat()
}

async fn write_deliveries(db: &mut Connection, batch: &Batch, now_ms: i64) -> Result<()> {
    let mut written = Vec::new();
    let mut settled: BTreeMap<&str, Vec<Value>> = BTreeMap::new();
    for ((offset, stage), row) in &batch.deliveries {
        match row {
            DeliveryRow::Delete => settled.entry(stage).or_default().push((*offset).into()),
            DeliveryRow::Write { scope, delivery, .. } => written.push(values![
                *offset,
                stage,
                &scope.pipeline,
                &scope.scope,
                &delivery.message.topic,
                &delivery.message.partition,
                delivery.wait.failures,
                delivery.wait.due_at_ms,
                &delivery.wait.reason,
                &delivery.cleared_by,
            ]),
        }
    }
    let changing = ["failures", "due_at_ms", "waiting_for", "cleared_by"];
    let into = format!(
        "deliveries (seq, stage, pipeline, scope, topic, partition_key, {})",
        changing.join(", ")
    );
    db.insert(&into, &db.dialect.on_conflict("seq, stage", &changing), &written).await?;
    for (&stage, offsets) in &settled {
        db.for_each_in(sql!("DELETE FROM deliveries WHERE stage = ? AND seq", stage), offsets)
            .await?;
    }
    let offsets: Vec<_> = settled.into_values().flatten().collect();
    let late = sql!(
        "UPDATE messages SET settled_at_ms = ? WHERE settled_at_ms < ? AND seq",
        now_ms,
        now_ms
    );
    db.for_each_in(late, &offsets).await
}

async fn write_state(db: &mut Connection, batch: &Batch, now_ms: i64) -> Result<()> {
    let mut written = Vec::new();
    for (ScopeId { pipeline, scope }, entries) in &batch.state {
        let mut deleted = Vec::new();
        for (key, value) in entries {
            match value {
                Some(value) => written.push(values![pipeline, scope, key, value, now_ms]),
                None => deleted.push(key.into()),
            }
        }
        let head = sql!(
            "DELETE FROM state WHERE pipeline = ? AND scope = ? AND state_key",
            pipeline,
            scope
        );
        db.for_each_in(head, &deleted).await?;
    }
    let replace = db.dialect.on_conflict("pipeline, scope, state_key", &["value", "written_at_ms"]);
    db.insert("state (pipeline, scope, state_key, value, written_at_ms)", &replace, &written).await
}
