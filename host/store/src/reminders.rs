//! The outbox's rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::db::{Connection, Value, sql, values};
use crate::{Batch, Page, Result, ScopeId, Store};

const COLUMNS: &str =
    "id, fresh_until_ms, failures, created_at_ms, scope, labels, content_type, payload";

/// A message for an outside system, ready to send.
#[derive(Clone, Debug, PartialEq)]
pub struct Reminder {
    /// The bridge that sends it.
    pub class: Arc<str>,
    /// From [`ReminderIds`].
    pub id: String,
    /// Until then the sweeper leaves it alone.
    pub fresh_until_ms: i64,
    pub failures: u32,
    pub created_at_ms: i64,
    pub scope: ScopeId,
    /// A JSON object, which takes a fifth of the memory of a map.
    pub labels: String,
    pub content_type: String,
    pub payload: Vec<u8>,
}

/// The reminders of one class.
#[derive(Debug, PartialEq)]
pub struct Outstanding {
    pub pipeline: String,
    pub class: String,
    pub count: i64,
    pub oldest_created_at_ms: i64,
}

/// Makes ids of 32 hex digits that are spread evenly over all such ids. Those of one millisecond count up
/// from one random start, so that a burst touches a few pages of the index and not one each.
#[derive(Default)]
pub struct ReminderIds(Mutex<(i64, u128)>);

impl ReminderIds {
    pub fn next(&self, now_ms: i64) -> std::result::Result<String, getrandom::Error> {
        let (made_at_ms, last) = &mut *self.0.lock();
        if *made_at_ms != now_ms {
            let mut start = [0; 16];
            getrandom::fill(&mut start)?;
            (*made_at_ms, *last) = (now_ms, u128::from_ne_bytes(start));
        }
        *last = last.wrapping_add(1);
        Ok(format!("{last:032x}"))
    }
}

impl Reminder {
    /// Roughly the memory that it takes.
    pub fn size(&self) -> usize {
        256 + self.payload.capacity() + self.labels.capacity()
    }
}

impl Store {
    /// The first reminders between two ids, both left out, that are no longer fresh.
    pub async fn stale_reminders(
        &self,
        (pipeline, class): (&Arc<str>, &Arc<str>),
        [after, before]: [&str; 2],
        now_ms: i64,
        limit: u32,
    ) -> Result<Page<Reminder>> {
        let stale = sql!(
            "SELECT {COLUMNS} FROM reminders \
             WHERE pipeline = ? AND class = ? AND id > ? AND id < ? AND fresh_until_ms <= ? ORDER BY id",
            pipeline,
            class,
            after,
            before,
            now_ms
        );
        let mut db = self.pools.scans.get().await?;
        db.page(stale, limit, |row| {
            Ok(Reminder {
                class: class.clone(),
                id: row.text()?,
                fresh_until_ms: row.int()?,
                failures: row.int()? as u32,
                created_at_ms: row.int()?,
                scope: ScopeId { pipeline: pipeline.clone(), scope: row.text()?.into() },
                labels: row.text()?,
                content_type: row.text()?,
                payload: row.bytes()?.unwrap_or_default().to_vec(),
            })
        })
        .await
    }

    pub async fn outstanding(&self) -> Result<Vec<Outstanding>> {
        let all = sql!(
            "SELECT pipeline, class, COUNT(*), MIN(created_at_ms) FROM reminders GROUP BY pipeline, class"
        );
        let mut db = self.pools.scans.get().await?;
        db.all(all, |row| {
            let (pipeline, class) = (row.text()?, row.text()?);
            Ok(Outstanding { pipeline, class, count: row.int()?, oldest_created_at_ms: row.int()? })
        })
        .await
    }
}

pub(crate) async fn write(db: &mut Connection, batch: &Batch) -> Result<()> {
    let rows = batch.reminders.iter().map(|own| {
        let Reminder {
            class,
            id,
            fresh_until_ms,
            failures,
            created_at_ms,
            scope,
            content_type,
            payload,
            labels,
        } = &**own;
        values![
            &scope.pipeline,
            class,
            id,
            *fresh_until_ms,
            *failures,
            *created_at_ms,
            &scope.scope,
            labels,
            content_type,
            &payload[..]
        ]
    });
    db.insert(&format!("reminders (pipeline, class, {COLUMNS})"), "", &rows.collect::<Vec<_>>())
        .await?;

    let mut groups = BTreeMap::<_, Vec<Value>>::new();
    for (id, until_ms) in &batch.tried {
        groups.entry(*until_ms).or_default().push(id.into());
    }
    for (until_ms, ids) in groups {
        let change = until_ms.map_or(sql!("DELETE FROM reminders"), |until_ms| {
            sql!("UPDATE reminders SET failures = failures + 1, fresh_until_ms = ?", until_ms)
        });
        db.for_each_in(change.and(sql!("WHERE id")), &ids).await?;
    }
    Ok(())
}
