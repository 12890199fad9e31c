//! Upgrades from the first release: its data opens whole, its pending work completes, and components
//! built against its WIT run. `fixture/README.md` describes the data.
//!
//! The storage format may change, so these tests assert through the API and the CLI only.

mod installation;
mod timestamps;

use std::collections::BTreeMap;

use serde_json::{Value, json};
use stagehost_testbed::Kind;

use self::installation::Installation;
use crate::support::*;

const ADMIN: &str = "stagehost.admin.v1.Admin";

#[tokio::test]
async fn released_data_opens_and_completes_on_sqlite() {
    check_upgrade(Kind::Sqlite).await;
}

#[tokio::test]
async fn released_data_opens_and_completes_on_mariadb() {
    check_upgrade(Kind::MariaDb).await;
}

#[tokio::test]
async fn released_data_opens_and_completes_on_postgres() {
    check_upgrade(Kind::Postgres).await;
}

#[tokio::test]
async fn released_requests_land_on_a_host_without_the_mirror() {
    let mut installation = Installation::restore(Kind::Sqlite).await;
    std::fs::remove_dir_all(installation.daemon.path(&installation.observed.mirror_path)).unwrap();
    installation.daemon.run().await;
    check_pending_requests_land(&installation).await;
}

async fn check_upgrade(kind: Kind) {
    if !kind.is_installed("released") {
        return;
    }
    let mut installation = Installation::restore(kind).await;
    installation.daemon.run().await;
    check_recorded_responses(&installation).await;
    check_tokens(&installation).await;
    check_recordings_replay(&installation.daemon).await;
    check_reminders_are_sent(&installation).await;
    check_pending_messages_complete(&installation).await;
    check_component_imports(&installation).await;
    check_pending_requests_land(&installation).await;
    check_interrupted_push_completes(&installation).await;
    check_paused_queue_resumes(&installation.daemon).await;
    check_rollbacks(&installation).await;
}

/// Each response still has everything that the released daemon returned before it stopped.
async fn check_recorded_responses(installation: &Installation) {
    for call in &installation.observed.calls {
        let response = installation.call(&call.method, &call.request).await;
        assert!(
            contains_json(&response, &call.response),
            "{} {}\nexpected at least: {:#}\nactual: {response:#}",
            call.method,
            call.request,
            call.response
        );
    }
}

/// Objects in `actual` may have more keys than in `expected`, and arrays more elements.
fn contains_json(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Object(actual), Value::Object(expected)) => expected.iter().all(|(key, value)| {
            actual.get(key).is_some_and(|actual_value| contains_json(actual_value, value))
        }),
        (Value::Array(actual), Value::Array(expected)) => {
            let mut remaining = actual.iter();
            expected.iter().all(|value| remaining.any(|element| contains_json(element, value)))
        }
        _ => actual == expected,
    }
}

async fn check_tokens(installation: &Installation) {
    let cancel = "uber.submitqueue.gateway.SubmitQueueGateway/Cancel";
    let list = "stagehost.queue.v1.MergeQueue/ListRequests";
    for (name, method, request, expected_status) in [
        ("reader", list, json!({ "queue": "main" }), 200),
        ("reader", cancel, json!({ "queue": "paused", "sqid": "paused/99" }), 403),
        ("session", list, json!({ "queue": "main" }), 200),
        ("submitter", cancel, json!({ "queue": "paused", "sqid": "paused/99" }), 404),
        ("submitter", list, json!({ "queue": "main" }), 403),
        ("expired", list, json!({ "queue": "main" }), 401),
        ("revoked", list, json!({ "queue": "main" }), 401),
    ] {
        let token = &installation.observed.tokens[name];
        let (status, response) = installation.call_with_token(token, method, &request).await;
        assert_eq!(status, expected_status, "{method} as {name}: {response}");
    }
}

/// A replay matches capability calls by their stored signatures.
async fn check_recordings_replay(daemon: &Daemon) {
    for (flags, expected_count) in [("", 7), (" --dead-letters", 1)] {
        let file = format!("recordings-{expected_count}.json");
        daemon.ok(&format!("stage recordings worker {file}{flags}")).await;
        let args = ["plugin", "replay", &file, "plugin/worker.wasm"];
        let env = [("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"))];
        let replay = stagehost(&daemon.path(""), &args, &env).await;
        let expected = format!("{expected_count} same, 0 different\n");
        assert_eq!(replay.stdout, expected, "{}", replay.stderr);
    }
}

async fn check_reminders_are_sent(installation: &Installation) {
    let expected = &installation.observed.webhooks;
    until("the reminders", async || installation.webhooks().len() >= expected.len()).await;
    assert_eq!(installation.webhooks(), *expected);
}

async fn check_pending_messages_complete(installation: &Installation) {
    let daemon = &installation.daemon;
    // The id of a settled message still blocks a repeat.
    daemon.client.admin().publish(build_task("settled", json!({}))).await.unwrap();
    daemon.client.admin().publish(build_task("repair", json!({ "repair": true }))).await.unwrap();
    wait_for_journal(installation, 2).await;
    daemon.ok("dlq requeue released/task --yes").await;
    wait_for_journal(installation, 3).await;
    for (partition, entry_count) in [("held", 5), ("delayed", 6), ("retrying", 7)] {
        daemon.ok(&format!("stage resume worker --queue tasks --partition {partition}")).await;
        wait_for_journal(installation, entry_count).await;
    }
    let expected = [
        ("settled", 1),
        ("repair", 1),
        ("dead", 1),
        ("held", 1),
        ("behind-held", 1),
        ("delayed", 1),
        ("retrying", 2),
    ];
    let expected =
        expected.map(|(name, attempt)| json!({ "$v": 2, "name": name, "attempt": attempt }));
    assert_eq!(wait_for_journal(installation, expected.len()).await, expected);

    // These two are not due yet.
    for (partition, expected_count) in [("held-for-30-days", 1), ("delayed-for-30-days", 0)] {
        let selection = json!({ "pipeline": "released", "topic": "task", "partition": partition });
        let method = format!("{ADMIN}/ListMessages");
        let listed = installation.call(&method, &json!({ "selection": selection })).await;
        assert_eq!(listed["messages"].as_array().map_or(0, Vec::len), expected_count);
        let request = json!({ "selection": selection, "with_inbox": true });
        let counted = installation.call(&format!("{ADMIN}/CountMessages"), &request).await;
        assert_eq!(counted["count"], "1", "{partition}");
    }
}

fn build_task(name: &str, mut payload: Value) -> stagehost_api::admin::PublishRequest {
    payload["name"] = name.into();
    stagehost_api::admin::PublishRequest {
        pipeline: "released".into(),
        scope: "tasks".into(),
        topic: "task".into(),
        partition: name.into(),
        id: name.into(),
        payload: payload.to_string(),
        ..Default::default()
    }
}

/// Returns the journal of the scope `tasks` once it has at least `entry_count` entries.
async fn wait_for_journal(installation: &Installation, entry_count: usize) -> Vec<Value> {
    eventually(&format!("{entry_count} journal entries"), async || {
        let journal = scan_state(installation, "tasks", "journal/").await;
        (journal.len() >= entry_count).then(|| journal.into_values().collect())
    })
    .await
}

async fn scan_state(
    installation: &Installation,
    scope: &str,
    prefix: &str,
) -> BTreeMap<String, Value> {
    let request = json!({ "pipeline": "released", "scope": scope, "prefix": prefix });
    let response = installation.call(&format!("{ADMIN}/ScanState"), &request).await;
    let parse_entry = |entry: &Value| {
        let value = entry["value"].as_str().unwrap().parse().unwrap();
        (entry["key"].as_str().unwrap().to_owned(), value)
    };
    response["entries"].as_array().into_iter().flatten().map(parse_entry).collect()
}

/// Every imported function returns to the component what the released host returned.
async fn check_component_imports(installation: &Installation) {
    let daemon = &installation.daemon;
    assert!(scan_state(installation, "imports-after", "").await.is_empty());
    daemon.ok("stage resume worker --queue imports-after").await;
    until("the task that calls the imports", async || {
        let dead_letters = daemon.json("dlq list").await.to_string();
        assert!(!dead_letters.contains("imports-after"), "{dead_letters}");
        !scan_state(installation, "imports-after", "journal/").await.is_empty()
    })
    .await;
    assert_eq!(
        scan_state(installation, "imports-after", "").await,
        scan_state(installation, "imports-before", "").await
    );

    let method = "released.Inspector/GetValue";
    let request = json!({ "scope": "imports-after", "key": "scratch/b" });
    assert_eq!(installation.call(method, &request).await, json!({ "value": "2" }));
    let request = json!({ "scope": "imports-after", "key": "missing" });
    let (status, error) = installation.call_with_token(&daemon.token(), method, &request).await;
    assert_eq!((status, &error["message"]), (404, &json!("imports-after has no key missing")));
}

async fn check_pending_requests_land(installation: &Installation) {
    let daemon = &installation.daemon;
    let tip_before_upgrade = installation.run_git("rev-parse main");
    for stage in ["validate", "buildsignal", "runway-merge"] {
        daemon.resume(stage).await;
    }
    for sqid in ["main/4", "main/5", "main/6", "main/7", "main/8"] {
        daemon.lands(sqid).await;
    }
    assert_eq!(
        installation.run_git("ls-tree --name-only main"),
        "merged\nrebased\nshared\nslow\nsquashed\nunvalidated"
    );
    // Two commits of `main/4`, and one for each other request.
    let range = format!("{tip_before_upgrade}..main");
    assert_eq!(installation.run_git(&format!("rev-list --count --first-parent {range}")), "6");
    assert_eq!(installation.run_git("rev-parse main~6"), tip_before_upgrade);
    assert_eq!(
        installation.run_git("rev-parse main~2^2"),
        installation.run_git("rev-parse merged")
    );
}

/// The released daemon had moved the change's branch, and was pushing the target branch.
async fn check_interrupted_push_completes(installation: &Installation) {
    installation.daemon.lands("release/1").await;
    assert_eq!(
        installation.run_git("log --format=%s release"),
        "backport=1 on backport\nrelease=1 on release\nshared=1 on main"
    );
    assert_eq!(
        installation.run_git("rev-parse backport"),
        installation.run_git("rev-parse release")
    );
}

async fn check_paused_queue_resumes(daemon: &Daemon) {
    assert_has(&daemon.ok("status paused/3").await, "the queue is paused: upgrade");
    daemon.ok("queue resume --queue paused").await;
    daemon.lands("paused/3").await;
}

async fn check_rollbacks(installation: &Installation) {
    let daemon = &installation.daemon;
    let worker = daemon.stage("worker").await;
    daemon.ok("stage abort worker").await;
    daemon.ok("stage rollback worker").await;
    assert_eq!(daemon.serving("worker").await, worker.previous.unwrap().digest);

    // The new binary has deployed its own `batch`, with the released one as the previous version.
    let batch = daemon.stage("batch").await;
    let released_digest = batch.previous.unwrap().digest;
    assert_eq!(released_digest, installation::get_component_digest("batch.wasm.gz"));
    assert_eq!(batch.serving.unwrap().source, "bundled");
    daemon.ok("stage rollback batch").await;
    assert_eq!(daemon.serving("batch").await, released_digest);
    let sqid = daemon.try_land("paused", &["after-rollback"], 0).await.unwrap();
    assert_eq!(sqid, "paused/4");
    daemon.lands(&sqid).await;
}
