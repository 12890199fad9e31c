//! What the store can commit of a bridge's rows, with no daemon.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use stagehost::brokers::label;
use stagehost_store::{Batch, Change, Message, Reminder, ReminderIds, ScopeId};
use stagehost_testbed::Database;

use super::{BATCH, MESSAGES, id, rate};
use crate::{chain, daemon};

/// A message with an id for each that comes in. For each that goes out a reminder, which the next
/// commit deletes.
pub async fn store_alone(database: &Database, is_inbound: bool) -> Result<f64> {
    let (store, fence) = daemon::store(database).await?;
    let scope = ScopeId { pipeline: "relay".into(), scope: "scope-1".into() };
    let labels = [
        (label::TOPIC, "second"),
        (label::SCOPE, "scope-1"),
        (label::PARTITION, "1"),
        (label::OFFSET, "460000000000000000"),
    ];
    let (labels, ids) = (serde_json::to_string(&BTreeMap::from(labels))?, ReminderIds::default());
    let change = |number: usize| match is_inbound {
        true => Change::Publish(Arc::new(Message {
            id: Some(id()),
            ..chain::message("third", number as u32, number as i64)
        })),
        false => Change::Remind(Arc::new(Reminder {
            class: "bridge".into(),
            id: ids.next(crate::now_ms() as i64).unwrap_or_else(|_| id()),
            fresh_until_ms: 1_790_000_030_000,
            failures: 0,
            created_at_ms: 1_790_000_000_000,
            scope: scope.clone(),
            labels: labels.clone(),
            content_type: "application/json".into(),
            payload: chain::payload(number as u32).into(),
        })),
    };
    let commit_all = async {
        let mut sent = Vec::new();
        for first in (0..=MESSAGES).step_by(BATCH) {
            let mut batch = Batch::default();
            let changes = (first..MESSAGES.min(first + BATCH)).map(change);
            sent.into_iter()
                .map(|own: Arc<Reminder>| Change::Forget(own.id.clone()))
                .chain(changes)
                .for_each(|own| batch.push(&scope, own));
            store.commit(&fence, &batch, 0).await?;
            sent = batch.reminders;
        }
        Ok(())
    };
    let rate = rate(commit_all).await;
    store.close().await;
    rate
}
