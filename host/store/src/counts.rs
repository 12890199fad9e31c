//! Counts of what is stored. Each goes through every row that it counts, so [`Store::has_many`] says
//! beforehand whether it will be slow.

use std::sync::Arc;

use crate::db::{Row, Sql, sql};
use crate::selection::scope;
use crate::{Result, ScopeId, Store, Wait};

/// Any database counts this many in a few tens of milliseconds.
const MANY: u32 = 10_000;
/// For each stage and topic.
const MOST_LAGS: u32 = 50;

/// What is counted.
#[derive(Clone, Debug)]
pub struct Reach {
    pub pipelines: Vec<Arc<str>>,
    pub scope: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rows {
    Waiting,
    DeadLetters,
    Messages,
}

/// The messages of one topic that are yet to be settled.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Backlog {
    pub pipeline: String,
    /// `None` for those that are due in an inbox, and so wait for every stage that reads the topic.
    pub stage: Option<String>,
    pub topic: String,
    pub pending: i64,
    pub held: i64,
    pub retrying: i64,
    /// Why one is retrying, or else why one is held.
    pub waiting_for: Option<String>,
    /// The offset of the oldest that is not itself held, or 0.
    pub oldest: i64,
}

#[derive(Debug, PartialEq)]
pub struct Count {
    pub pipeline: String,
    pub topic: String,
    /// Only for dead letters.
    pub failed_in: String,
    pub count: i64,
}

/// One stage's unsettled messages in one partition.
#[derive(Clone, Debug, PartialEq)]
pub struct Lag {
    pub scope: ScopeId,
    pub stage: String,
    pub topic: String,
    pub partition: String,
    pub pending: i64,
    pub oldest: i64,
    pub newest: i64,
    /// That of the oldest.
    pub wait: Wait,
}

impl Store {
    pub async fn has_many(&self, rows: Rows, reach: &Reach) -> Result<bool> {
        let tables = match rows {
            Rows::Waiting => vec![reach.of("deliveries"), reach.of("inbox")],
            Rows::DeadLetters => vec![self.dead_letters_within(reach)],
            // No index leads to one scope's.
            Rows::Messages => vec![sql!("FROM messages")],
        };
        let mut db = self.pools.lookups.get().await?;
        for from in tables {
            let beyond = sql!("SELECT 1").and(from).and(sql!("LIMIT 1 OFFSET {MANY}"));
            if db.first(beyond, |_| Ok(())).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// As of one moment.
    pub async fn backlogs(&self, reach: &Reach, now_ms: i64) -> Result<Vec<Backlog>> {
        let backlogs = sql!(
            "SELECT pipeline, stage, topic, COUNT(*), \
                 COUNT(CASE WHEN failures = 0 THEN waiting_for END), \
                 COUNT(CASE WHEN failures > 0 THEN 1 END), \
                 COALESCE(MAX(CASE WHEN failures > 0 THEN waiting_for END), MAX(waiting_for)), \
                 COALESCE(MIN(CASE WHEN failures > 0 OR waiting_for IS NULL THEN seq END), 0)"
        );
        let backlogs = (backlogs.and(reach.of("deliveries")))
            .and(sql!("GROUP BY pipeline, stage, topic UNION ALL"))
            .and(sql!("SELECT pipeline, NULL, topic, COUNT(*), 0, 0, NULL, COALESCE(MIN(CASE WHEN due_at_ms = 0 THEN seq END), 0)"))
            .and(reach.of("inbox"))
            .and(sql!("AND due_at_ms <= ? GROUP BY pipeline, topic", now_ms));
        let mut db = self.pools.lookups.get().await?;
        db.all(backlogs, |row| {
            Ok(Backlog {
                pipeline: row.text()?,
                stage: row.optional()?,
                topic: row.text()?,
                pending: row.int()?,
                held: row.int()?,
                retrying: row.int()?,
                waiting_for: row.optional()?,
                oldest: row.int()?,
            })
        })
        .await
    }

    /// Oldest first. For each stage and topic it has those that fail, and then the oldest, up to 50.
    pub async fn lags(&self, reach: &Reach) -> Result<Vec<Lag>> {
        let lags = sql!(
            "SELECT p.pipeline, p.scope, p.stage, p.topic, p.partition_key, pending, oldest, newest, \
                 d.failures, d.due_at_ms, d.waiting_for FROM ( \
             SELECT pipeline, scope, stage, topic, partition_key, COUNT(*) AS pending, \
                 MIN(seq) AS oldest, MAX(seq) AS newest, ROW_NUMBER() OVER ( \
                     PARTITION BY pipeline, stage, topic \
                     ORDER BY CASE WHEN MAX(failures) > 0 THEN 0 ELSE 1 END, MIN(seq) \
                 ) AS place"
        );
        let lags = lags.and(reach.of("deliveries")).and(sql!(
            "GROUP BY pipeline, scope, stage, topic, partition_key \
             ) p JOIN deliveries d ON d.seq = p.oldest AND d.stage = p.stage \
             WHERE place <= {MOST_LAGS} ORDER BY oldest"
        ));
        let mut db = self.pools.lookups.get().await?;
        db.all(lags, |row| {
            Ok(Lag {
                scope: scope(row)?,
                stage: row.text()?,
                topic: row.text()?,
                partition: row.text()?,
                pending: row.int()?,
                oldest: row.int()?,
                newest: row.int()?,
                wait: Wait::read(row)?,
            })
        })
        .await
    }

    pub async fn count_messages(&self, reach: &Reach) -> Result<Vec<Count>> {
        let index = self.pools.lookups.dialect.insisting_on("messages_by_topic");
        let counts = sql!("SELECT pipeline, topic, NULL, COUNT(*)")
            .and(reach.of(&format!("messages {index}")));
        self.counts(counts.and(sql!("GROUP BY pipeline, topic"))).await
    }

    pub async fn count_dead_letters(&self, reach: &Reach) -> Result<Vec<Count>> {
        let counts = sql!("SELECT pipeline, topic, failed_in, COUNT(*)")
            .and(self.dead_letters_within(reach));
        self.counts(counts.and(sql!("GROUP BY pipeline, topic, failed_in"))).await
    }

    async fn counts(&self, counts: Sql<'_>) -> Result<Vec<Count>> {
        let read = |row: &mut Row| {
            Ok(Count {
                pipeline: row.text()?,
                topic: row.text()?,
                failed_in: row.text()?,
                count: row.int()?,
            })
        };
        self.pools.lookups.get().await?.all(counts, read).await
    }

    fn dead_letters_within<'a>(&self, reach: &'a Reach) -> Sql<'a> {
        let index = self.pools.lookups.dialect.insisting_on("messages_by_id");
        reach.of(&format!("messages {index}")).and(sql!("AND kind = 2"))
    }
}

impl Reach {
    fn of(&self, table: &str) -> Sql<'_> {
        let scope = self.scope.as_ref().map(|scope| sql!("AND scope = ?", scope));
        sql!("FROM {table} WHERE pipeline").and(Sql::among(&self.pipelines)).and(scope)
    }
}
