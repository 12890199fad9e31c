//! The messages that an operator picks out, to look at or to repair.

use crate::db::{Row, Sql, sql};
use crate::read::{MESSAGE, message};
use crate::{Message, Page, Result, ScopeId, Store, Wait};

const PAGE_BYTES: usize = 16 << 20;
/// How many of a topic's latest messages its partitions are counted among.
const SAMPLE: u32 = 10_000;

/// Whatever is empty or 0 leaves nothing out.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub pipeline: String,
    pub scope: String,
    /// The stored name.
    pub topic: String,
    pub partition: String,
    pub id: String,
    pub offsets: Vec<i64>,
    pub after_offset: i64,
    pub before_offset: i64,
    pub only_dead_letters: bool,
    pub failed_in: String,
    /// Those that have yet to join their partition count too, except for [`Store::messages`].
    pub with_inbox: bool,
    pub newest_first: bool,
}

/// Where a message is.
#[derive(Debug, PartialEq)]
pub struct Place {
    pub offset: i64,
    pub scope: ScopeId,
    pub topic: String,
    pub partition: String,
}

impl Store {
    pub async fn messages(
        &self,
        selection: &Selection,
        limit: u32,
    ) -> Result<Page<(ScopeId, Message)>> {
        let mut db = self.pools.lookups.get().await?;
        let messages = sql!("SELECT pipeline, scope, {MESSAGE}")
            .and(self.stored(selection))
            .and(selection.order());
        db.page_of(PAGE_BYTES, messages, limit, |row| Ok((scope(row)?, message(row)?))).await
    }

    pub async fn places(&self, selection: &Selection, limit: u32) -> Result<Page<Place>> {
        let first = |from| {
            let own =
                sql!("SELECT * FROM (SELECT seq, pipeline, scope, topic, partition_key").and(from);
            own.and(selection.order()).and(sql!("LIMIT {limit}) own"))
        };
        let sent = selection.inbox().map(|from| sql!("UNION ALL").and(first(from)));
        let places = first(self.stored(selection)).and(sent).and(selection.order());
        let mut db = self.pools.lookups.get().await?;
        db.page(places, limit, |row| {
            Ok(Place {
                offset: row.int()?,
                scope: scope(row)?,
                topic: row.text()?,
                partition: row.text()?,
            })
        })
        .await
    }

    /// How many there are, and the last one's offset.
    pub async fn count(&self, selection: &Selection) -> Result<(i64, i64)> {
        let (mut db, mut total) = (self.pools.scans.get().await?, (0, 0));
        for from in [self.stored(selection)].into_iter().chain(selection.inbox()) {
            let count = sql!("SELECT COUNT(*), COALESCE(MAX(seq), 0)").and(from);
            let own =
                db.first(count, |row| Ok((row.int()?, row.int()?))).await?.unwrap_or_default();
            total = (total.0 + own.0, total.1.max(own.1));
        }
        Ok(total)
    }

    pub async fn scopes_among(&self, selection: &Selection) -> Result<Vec<ScopeId>> {
        let scopes = sql!("SELECT DISTINCT pipeline, scope").and(self.stored(selection));
        self.pools.scans.get().await?.all(scopes, scope).await
    }

    /// Among the latest 10,000.
    pub async fn count_partitions(&self, selection: &Selection) -> Result<i64> {
        let count = sql!("SELECT COUNT(*) FROM (SELECT DISTINCT scope, partition_key FROM (SELECT scope, partition_key")
            .and(self.stored(selection))
            .and(sql!("ORDER BY seq DESC LIMIT {SAMPLE}) latest) own"));
        Ok(self.pools.lookups.get().await?.first(count, Row::int).await?.unwrap_or(0))
    }

    /// The stages that have yet to settle these messages, each with the message's offset.
    pub async fn waits(&self, offsets: &[i64]) -> Result<Vec<(i64, String, Wait)>> {
        let waits =
            sql!("SELECT seq, stage, failures, due_at_ms, waiting_for FROM deliveries WHERE seq");
        let waits = waits.and(Sql::among(offsets.iter().copied())).and(sql!("ORDER BY seq, stage"));
        let mut db = self.pools.lookups.get().await?;
        db.all(waits, |row| Ok((row.int()?, row.text()?, Wait::read(row)?))).await
    }

    fn stored<'a>(&self, selection: &'a Selection) -> Sql<'a> {
        let Selection { topic, offsets, only_dead_letters, failed_in, .. } = selection;
        let dialect = self.pools.lookups.dialect;
        let index = match (offsets.is_empty(), topic.is_empty()) {
            (true, false) => dialect.insisting_on("messages_by_topic"),
            (true, true) if *only_dead_letters => dialect.insisting_on("messages_by_id"),
            _ => String::new(),
        };
        (sql!("FROM messages m {index}").and(selection.conditions()))
            .and(only_dead_letters.then(|| sql!("AND kind = 2")))
            .and((!failed_in.is_empty()).then(|| sql!("AND failed_in = ?", failed_in)))
    }
}

impl Selection {
    fn inbox(&self) -> Option<Sql<'_>> {
        let is_wanted = self.with_inbox && !self.only_dead_letters && self.failed_in.is_empty();
        is_wanted.then(|| sql!("FROM inbox m").and(self.conditions()))
    }

    fn conditions(&self) -> Sql<'_> {
        let Self { pipeline, scope, topic, partition, id, offsets, .. } = self;
        let columns = ["pipeline", "scope", "topic", "partition_key", "id"];
        let given = columns.into_iter().zip([pipeline, scope, topic, partition, id]);
        let before = if self.before_offset > 0 { self.before_offset } else { i64::MAX };
        (given.filter(|(_, value)| !value.is_empty()))
            .map(|(column, value)| sql!("AND {column} = ?", value))
            .fold(sql!("WHERE seq > ? AND seq < ?", self.after_offset, before), Sql::and)
            .and(
                (!offsets.is_empty())
                    .then(|| sql!("AND seq").and(Sql::among(offsets.iter().copied()))),
            )
    }

    fn order(&self) -> Sql<'static> {
        if self.newest_first { sql!("ORDER BY seq DESC") } else { sql!("ORDER BY seq") }
    }
}

pub(crate) fn scope(row: &mut Row) -> sqlx::Result<ScopeId> {
    Ok(ScopeId { pipeline: row.text()?.into(), scope: row.text()?.into() })
}
