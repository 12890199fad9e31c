//! One suite, run unchanged on each database. The cases of a database share its server, and each starts
//! on an empty one.

mod copies;
mod hosts;
mod locations;
mod operating;
mod rows;
mod schema;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use stagehost_store::*;
use stagehost_testbed::{Database, Kind};

const LEASE: Duration = Duration::from_secs(20);

macro_rules! suite {
    ($($case:path,)*) => {
        async fn conform(kind: Kind) {
            if kind.is_installed("the conformance suite") {
                let database = Database::start(kind).await.unwrap();
                $(
                    println!("{}", stringify!($case));
                    database.reset().await.unwrap();
                    $case(&database).await;
                )*
            }
        }
    };
}

suite![
    rows::keys_are_bytes,
    rows::text_comes_back_as_it_went_in,
    rows::the_largest_rows_and_batches_fit,
    rows::deliveries_wait_until_they_are_settled,
    rows::ids_and_retention,
    rows::retention_never_counts_from_before_the_settling,
    rows::many_ids_are_looked_up_together,
    rows::walks_find_every_scope_and_partition,
    rows::a_refused_row_fails_the_whole_batch,
    rows::releases_build_on_each_other,
    rows::recordings_and_pauses,
    rows::reminders_are_found_by_range_once_they_are_stale,
    operating::messages_are_selected_counted_and_repaired,
    operating::old_state_and_audit_entries_are_found,
    operating::a_restore_keeps_the_tokens_and_the_audit_log,
    hosts::a_fence_stands_until_its_host_is_replaced,
    hosts::a_shard_goes_to_one_host,
    hosts::s1_an_entry_that_commits_late_is_still_found,
    hosts::s4_abandoned_commits_leave_no_transaction_open,
    hosts::deadlocks_are_retried,
    hosts::joining_again_settles_a_commit_whose_answer_was_lost,
    hosts::a_frozen_transaction_does_not_block_a_take_over,
    schema::migrations_run_once_and_keep_the_rows,
    schema::foreign_tables_are_left_alone,
    copies::everything_survives_a_move_out_and_back,
    copies::a_backup_is_one_moment,
];

#[tokio::test]
async fn sqlite() {
    conform(Kind::Sqlite).await;
}

#[tokio::test]
async fn mariadb() {
    conform(Kind::MariaDb).await;
}

#[tokio::test]
async fn mysql() {
    conform(Kind::MySql).await;
}

#[tokio::test]
async fn postgres() {
    conform(Kind::Postgres).await;
}

fn location(url: &str) -> Location {
    Location::parse(url, Path::new("")).unwrap()
}

/// A host's connection to the store.
struct Member {
    store: Store,
    fence: Fence,
}

impl Member {
    async fn join(database: &Database) -> Self {
        Self::join_as("host", &database.url(), LEASE).await
    }

    async fn join_as(name: &str, url: &str, lease: Duration) -> Self {
        let store = Store::open(&location(url), lease).await.unwrap();
        Self { fence: store.join(&host(name)).await.unwrap(), store }
    }

    async fn try_commit(
        &self,
        scope: &str,
        changes: impl IntoIterator<Item = Change>,
    ) -> Result<()> {
        let mut batch = Batch::default();
        changes.into_iter().for_each(|change| batch.push(&id(scope), change));
        self.store.commit(&self.fence, &batch, 1000).await
    }

    async fn commit(&self, scope: &str, changes: impl IntoIterator<Item = Change>) {
        self.try_commit(scope, changes).await.unwrap();
    }

    async fn keys(&self, scope: &str, start: &str) -> Vec<String> {
        let page = self.store.state(&id(scope), start, 10_000).await.unwrap();
        page.rows.into_iter().map(|(key, _)| key).collect()
    }
}

fn host(name: &str) -> Host {
    Host {
        name: name.into(),
        pipelines: vec!["p".into()],
        files: [("p".into(), "f".into())].into(),
        ..Host::default()
    }
}

fn id(scope: &str) -> ScopeId {
    ScopeId { pipeline: "p".into(), scope: scope.into() }
}

fn put(key: &str, value: &str) -> Change {
    Change::State(key.into(), Some(value.into()))
}

fn message(offset: i64, partition: &str) -> Message {
    let (topic, partition, payload) = ("t".into(), partition.into(), "{}".into());
    Message {
        offset,
        topic,
        partition,
        id: None,
        payload,
        metadata: None,
        failure: None,
        published_at_ms: 7,
    }
}

fn delivery(stage: &str, message: &Message) -> Delivery {
    let (stage, message) = (stage.into(), Arc::new(message.clone()));
    Delivery { stage, message, wait: Wait::default(), cleared_by: String::new() }
}

/// Publishes a message to the stage `s`.
fn deliver(message: Message) -> [Change; 2] {
    [Change::Deliver(delivery("s", &message)), Change::Publish(Arc::new(message))]
}

fn reach(scope: Option<&str>) -> Reach {
    Reach { pipelines: vec!["p".into()], scope: scope.map(str::to_owned) }
}

fn topic(name: &str) -> Selection {
    Selection { pipeline: "p".into(), topic: name.into(), ..Selection::default() }
}

async fn stored_in(store: &Store, name: &str) -> Vec<Message> {
    let stored = store.messages(&topic(name), 10).await.unwrap().rows;
    stored.into_iter().map(|(_, message)| message).collect()
}
