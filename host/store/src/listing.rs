//! What the checks at load read. These may go through a whole table.

use crate::db::sql;
use crate::read::{MESSAGE, message};
use crate::{Message, Page, Result, Store};

impl Store {
    /// The topics that have messages to deliver, each with the stage that they wait for. Those in an
    /// inbox have none yet.
    pub async fn waiting_topics(&self, pipeline: &str) -> Result<Vec<(String, Option<String>)>> {
        let topics = sql!(
            "SELECT topic, stage FROM deliveries WHERE pipeline = ? GROUP BY stage, topic \
             UNION ALL SELECT topic, NULL FROM inbox WHERE pipeline = ? GROUP BY topic",
            pipeline,
            pipeline
        );
        self.pools.scans.get().await?.all(topics, |row| Ok((row.text()?, row.optional()?))).await
    }

    /// The pipeline's messages that someone may yet read: unsettled, in an inbox, or dead letters.
    pub async fn unread(&self, pipeline: &str, after_offset: i64) -> Result<Page<Message>> {
        const LIMIT: u32 = 4096;
        let unread = sql!(
            "SELECT * FROM (SELECT {MESSAGE} FROM messages m WHERE seq > ? AND pipeline = ? \
                AND (kind = 2 OR EXISTS (SELECT 1 FROM deliveries d WHERE d.seq = m.seq)) \
                ORDER BY seq LIMIT {LIMIT}) kept \
             UNION ALL SELECT * FROM (SELECT {MESSAGE} FROM inbox m WHERE seq > ? AND pipeline = ? \
                ORDER BY seq LIMIT {LIMIT}) sent \
             ORDER BY 1",
            after_offset,
            pipeline,
            after_offset,
            pipeline
        );
        self.pools.scans.get().await?.page(unread, LIMIT, message).await
    }
}
