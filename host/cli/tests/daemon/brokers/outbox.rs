//! The happy path, the sweeper, and what becomes of failures.

use std::collections::HashSet;

use serde_json::json;
use stagehost_testbed::Kind;

use super::sink::{Post, Sink};
use super::{relay, sending};
use crate::support::*;

#[tokio::test]
async fn the_happy_path_keeps_each_partitions_order_through_an_outage() {
    let sink = Sink::start().await;
    let daemon = Daemon::relaying(&sending(&(sink.keys() + "fresh = '1h'"))).await;
    sink.answer(&[(":40,", 503)]);
    for partition in ["a", "ü%"] {
        daemon.emit(partition, 100, "x").await;
    }
    let stuck = daemon.bridge_when("out", |own| !own.trouble.is_empty() && own.pending > 0).await;
    assert_eq!(stuck.trouble, "the receiver answered 503 Service Unavailable: so it goes");
    let columns = "id || ' ' || class || ' ' || (fresh_until_ms - created_at_ms) || ' ' || CAST(payload AS TEXT)";
    let row = daemon
        .sql(&format!("SELECT {columns} FROM reminders WHERE CAST(payload AS TEXT) LIKE '%:100,%'"))
        .await
        .remove(0);
    assert_eq!(&row[32..], r#" out 3600000 {"number":100,"data":"x"}"#);

    sink.answer(&[]);
    let done = daemon.sent().await;
    assert_eq!((done.sent_happy, done.sent_by_sweep, &*done.trouble), (200, 0, ""));
    let posts = sink.taken();
    for partition in ["a", "%C3%BC%25"] {
        let own: Vec<_> =
            posts.iter().filter(|post| post.header("stagehost-partition") == partition).collect();
        assert!(own.iter().map(|post| post.number()).eq(1..=100));
        assert!(
            own.is_sorted_by_key(|post| post.header("stagehost-offset").parse::<u64>().unwrap())
        );
    }
    let ids: HashSet<_> = posts.iter().map(|post| post.header("webhook-id")).collect();
    assert!(ids.len() == 200 && ids.contains(&row[..32]));

    // Those of one burst lie together.
    for _ in 0..100 {
        daemon.emit("b", 1, "x").await;
        daemon.sent().await;
    }
    let starts: HashSet<_> =
        sink.taken().iter().map(|post| post.header("webhook-id")[..1].to_owned()).collect();
    assert!(starts.len() > 12, "the ids are not spread");
}

#[tokio::test]
async fn a_refusal_backs_off_and_a_fatal_one_becomes_a_dead_letter() {
    let sink = Sink::start().await;
    let daemon = Daemon::relaying(&sending(&(sink.keys() + "encoding = 'envelope'"))).await;
    sink.answer(&[(r#""number":2"#, 500), (r#""number":3"#, 422)]);
    daemon.emit("p", 4, "x").await;
    let later = "SELECT fresh_until_ms - created_at_ms FROM reminders WHERE failures >= 2";
    let wait = eventually("a second refusal", async || daemon.sql(later).await.pop()).await;
    assert!(wait.parse::<u64>().unwrap() >= 1000 + 2000);

    sink.answer(&[]);
    let done = daemon.sent().await;
    assert_eq!((done.sent_happy, done.sent_by_sweep, done.dead_letters), (2, 1, 1));
    let tries: Vec<_> =
        sink.posts().into_iter().filter(|post| post.body["payload"]["number"] == 2).collect();
    assert_eq!(tries.len() as u64, done.refusals + 1);
    assert!(tries.iter().all(|post| post.header("webhook-id") == tries[0].body["message_id"]));

    assert_eq!(daemon.payloads("relay", "second_dlq").await, [json!({ "number": 3, "data": "x" })]);
    let letter = daemon.dead_letters().await.remove(0);
    assert_eq!(letter["stage"], "bridge out");
    assert_eq!(letter["reason"], "the receiver answered 422 Unprocessable Entity: so it goes");
    assert_has(&daemon.ok("bridges").await, "3 sent, 1 of them swept");
}

#[tokio::test]
async fn the_sweeper_leaves_fresh_reminders_alone_and_none_is_dropped_with_its_bridge() {
    let sink = Sink::start().await;
    let bridge = sending(&(sink.keys() + "fresh = '1h'"));
    let mut daemon = Daemon::relaying(&bridge).await;
    sink.answer(&[("", 503)]);
    daemon.emit("p", 2, "x").await;
    daemon.bridge_when("out", |own| own.pending == 2).await;
    daemon.restart_with(&relay()).await;
    assert_has(&daemon.ok("bridges").await, "it is not configured; its messages wait");

    sink.answer(&[]);
    daemon
        .sql("UPDATE reminders SET fresh_until_ms = 0 WHERE CAST(payload AS TEXT) LIKE '%2%'")
        .await;
    daemon.configure(&(relay() + &bridge));
    daemon.ok("reload").await;
    let swept = daemon.bridge_when("out", |own| own.pending == 1).await;
    assert_eq!(
        (swept.sent_by_sweep, Vec::from_iter(sink.taken().iter().map(Post::number))),
        (1, vec![2])
    );
}

#[tokio::test]
async fn a_repeated_id_is_sent_once_and_nothing_before_its_commit() {
    let sink = Sink::start().await;
    let daemon = Daemon::relaying(&sending(&sink.keys())).await;
    for number in [1, 2] {
        daemon.publish("relay second p same", json!({ "number": number })).await;
    }
    daemon
        .sql(
            "CREATE TRIGGER refuse BEFORE INSERT ON reminders BEGIN SELECT RAISE(ABORT, 'no'); END",
        )
        .await;
    daemon
        .client
        .admin()
        .publish(daemon.message("relay second p", &json!({ "number": 3 })))
        .await
        .unwrap_err();
    daemon.sql("DROP TRIGGER refuse").await;
    until("the daemon to resume", async || daemon.is_ready().await).await;
    daemon.publish("relay second p", json!({ "number": 4 })).await;
    until("the last", async || sink.posts().last().is_some_and(|post| post.number() == 4)).await;
    // The first may have been sent again, under its id.
    let sent: HashSet<_> = sink
        .posts()
        .iter()
        .map(|post| (post.number(), post.header("webhook-id").to_owned()))
        .collect();
    assert!(sent.len() == 2 && sent.iter().all(|(number, _)| [1, 4].contains(number)));
}

#[tokio::test]
async fn a_shutdown_sends_what_is_in_memory() {
    let sink = Sink::start().await;
    let mut daemon = Daemon::relaying(&sending(&(sink.keys() + "fresh = '1h'"))).await;
    daemon.emit("p", 50, "x").await;
    until("the first", async || !sink.posts().is_empty()).await;
    daemon.send_sigterm();
    assert!(daemon.exited().await.success());
    assert!(sink.posts().iter().map(Post::number).eq(1..=50));
    assert!(daemon.sql("SELECT id FROM reminders").await.is_empty());
}

#[tokio::test]
async fn several_hosts_sweep_what_a_dead_one_left() {
    let (Some(mut cluster), sink) = (Cluster::on(Kind::Postgres).await, Sink::start().await) else {
        return;
    };
    for _ in 0..3 {
        cluster
            .add(&format!("{SHORT_LEASE}{}{}", relay(), sending(&(sink.keys() + "fresh = '1s'"))))
            .run_relay()
            .await;
    }
    cluster.balanced("relay", 3).await;
    sink.answer(&[("", 503)]);
    let owner = cluster.owner("relay", "q").await;
    cluster.hosts[owner].emit("p", 300, "x").await;
    cluster.hosts[owner].bridge_when("out", |own| own.pending == 300).await;
    cluster.hosts.remove(owner);
    sink.answer(&[]);
    until("the outbox to empty", async || {
        cluster.hosts[0].sql("SELECT id FROM reminders").await.is_empty()
    })
    .await;
    assert_eq!(sink.taken().iter().map(Post::number).collect::<HashSet<_>>().len(), 300);
}

#[tokio::test]
async fn a_scopes_next_owner_does_not_overtake_what_the_last_has_yet_to_send() {
    let (Some(mut cluster), sink) = (Cluster::on(Kind::Postgres).await, Sink::start().await) else {
        return;
    };
    for _ in 0..2 {
        cluster
            .add(&format!("{LONG_LEASE}{}{}", relay(), sending(&(sink.keys() + "fresh = '1h'"))))
            .run_relay()
            .await;
    }
    cluster.balanced("relay", 2).await;
    let mut owner = cluster.hosts.remove(cluster.owner("relay", "q").await);
    *sink.pace.lock().unwrap() = std::time::Duration::from_millis(50);
    owner.emit("p", 20, "before").await;
    until("the first", async || !sink.posts().is_empty()).await;
    owner.send_sigterm();
    until("the drain", async || owner.log().contains("draining")).await;
    let (after, heir) = (json!({ "number": 21 }), &cluster.hosts[0]);
    until("the other host", async || {
        heir.client.admin().publish(heir.message("relay second p last", &after)).await.is_ok()
    })
    .await;
    heir.sent().await;
    assert!(owner.exited().await.success() && sink.posts().iter().map(Post::number).eq(1..=21));
}
