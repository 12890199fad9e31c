//! The engine's delivery rules, seen through the probe pipeline.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

fn task(name: &str) -> Value {
    json!({ "name": name })
}

fn holding(name: &str, times: u32, delay_ms: u32) -> Value {
    json!({ "name": name, "hold": { "times": times, "delay_ms": delay_ms } })
}

const FOR_EVER: u32 = 3_600_000;

const THIRD: &str =
    "[stages.third]\nconsumes = ['work']\nwrites = ['third/']\ncapabilities = ['git']";

#[tokio::test]
async fn s41_a_repeated_id_is_dropped_within_its_partition() {
    let probe = Probe::new();
    let mut daemon = probe.start().await;
    for (route, name) in [
        ("work p id", "kept"),
        ("work p id", "repeat"),
        ("work other id", "apart"),
        ("work.next p id", "elsewhere"),
    ] {
        daemon.publish(&format!("probe {route}"), task(name)).await;
        daemon.quiet().await;
    }
    daemon
        .publish("probe work p", json!({ "name": "once", "forward": { "count": 3, "id": "sent" } }))
        .await;
    daemon.quiet().await;
    daemon.kill();
    daemon.run().await;
    daemon.publish("probe work p id", task("repeat")).await;
    daemon.publish("probe work.next p sent", task("repeat")).await;
    daemon.quiet().await;
    assert_eq!(daemon.handled("first", 0).await, ["kept", "apart", "once"]);
    assert_eq!(daemon.handled("second", 0).await, ["elsewhere", "once"]);
}

#[tokio::test]
async fn s42_a_blocked_partition_stays_in_order_and_delays_no_other() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    daemon.pause_in("first", "q", "blocked").await;
    // More than a blocked partition keeps in memory, and more than is read back at once.
    let names = |partition: &str| (0..300).map(|n| format!("{partition}-{n}")).collect::<Vec<_>>();
    for (blocked, free) in names("blocked").iter().zip(names("free")) {
        tokio::join!(
            daemon.publish("probe work blocked", task(blocked)),
            daemon.publish("probe work free", task(&free))
        );
    }
    assert_eq!(daemon.handled("first", 300).await, names("free"));
    daemon.resume("first").await;
    assert_eq!(daemon.handled("first", 600).await[300..], names("blocked"));
}

#[tokio::test]
async fn s43_a_failing_message_backs_off_keeps_its_place_and_is_dead_lettered() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    let failing = json!({ "name": "failing", "retry": "try" });
    daemon.publish("probe work p its-id", failing.clone()).await;
    daemon.publish("probe work p", task("behind")).await;
    assert_eq!(daemon.handled("first", 1).await, ["behind"], "its own writes were dropped");

    let [letter] = &daemon.messages("probe", "work_dlq").await[..] else {
        panic!("not one dead letter")
    };
    let failure: Value = letter.failure.parse().unwrap();
    assert_eq!(
        (letter.payload.parse::<Value>().unwrap(), &*letter.id, &*letter.partition),
        (failing, "its-id", "p")
    );
    assert_eq!(
        (&failure["attempts"], &failure["stage"], &failure["topic"]),
        (&json!(3), &json!("first"), &json!("work"))
    );
    assert_eq!(failure["subjects"], json!([{ "type": "task", "id": "failing" }]));
    assert_has(failure["reason"].as_str().unwrap(), "try 3 at");

    let log = daemon.log();
    let [first, second, third] = [1, 2, 3].map(|attempt| -> i64 {
        log.split_once(&format!("try {attempt} at "))
            .unwrap()
            .1
            .split('.')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    });
    assert!(second - first >= 1000 && third - second >= 2000);
    assert!(daemon.journal("first").await[0]["now_ms"].as_i64().unwrap() >= third);
    daemon.handled("second", 1).await;
    assert_eq!(daemon.journal("second").await[0]["failure"]["attempts"], 3);
}

#[tokio::test]
async fn s44_holds_use_no_attempts_and_stop_their_partition() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    daemon.publish("probe work p", holding("held", 10, 20)).await;
    daemon.publish("probe work p", task("behind")).await;
    assert_eq!(daemon.handled("first", 12).await, [&["held"; 11][..], &["behind"]].concat());
    let journal = daemon.journal("first").await;
    assert!(journal.iter().all(|entry| entry["attempt"] == 1));
    assert!(
        journal[..11]
            .windows(2)
            .all(|pair| pair[1]["now_ms"].as_i64() >= pair[0]["now_ms"].as_i64().map(|ms| ms + 20))
    );
    assert!(daemon.dead_letters().await.is_empty());
}

/// An unsettled message stops its partition, so the three are in one each.
#[tokio::test]
async fn s45_after_a_crash_only_the_unsettled_message_comes_again() {
    let probe = Probe::new();
    let mut daemon = probe.start().await;
    daemon.pause_in("first", "", "1").await;
    daemon.publish("probe work 1", task("unsettled")).await;
    daemon.publish("probe work 2", json!({ "name": "rejected", "reject_in": "first" })).await;
    daemon.publish("probe work 3", task("acked")).await;
    daemon.handled("first", 1).await;
    daemon.kill();
    daemon.run().await;
    daemon.resume("first").await;
    assert_eq!(daemon.dead_letters().await.len(), 1);
    assert_eq!(daemon.handled("first", 2).await, ["acked", "unsettled"]);
}

#[tokio::test]
async fn s46_stages_read_a_topic_independently_and_retention_waits_for_all() {
    let probe = Probe::new().with(&format!("retention = '1ms'\n{THIRD}"));
    let daemon = probe.start().await;
    daemon.pause("third").await;
    daemon.publish("probe work p a", task("a")).await;
    daemon.publish("probe work p b", json!({ "name": "b", "reject_in": "first" })).await;
    daemon.publish("probe work.next p", task("swept")).await;
    until("a sweep", async || daemon.messages("probe", "work.next").await.is_empty()).await;
    assert_eq!(daemon.messages("probe", "work").await.len(), 2);

    daemon.resume("third").await;
    assert_eq!(
        daemon.handled("third", 2).await,
        ["a", "b"],
        "one stage's rejection takes nothing from another"
    );
    until("a sweep", async || daemon.messages("probe", "work").await.is_empty()).await;
    assert_eq!(daemon.messages("probe", "work_dlq").await.len(), 1);
    // The id is free again with its message.
    until("the id to be forgotten", async || {
        daemon.publish("probe work p a", task("again")).await;
        daemon.handled("first", 1).await.contains(&"again".into())
    })
    .await;
}

#[tokio::test]
async fn retention_runs_on_a_topic_that_is_never_idle() {
    let probe = Probe::new().with("retention = '50ms'");
    let daemon = probe.start().await;
    daemon.publish("probe work p oldest", task("oldest")).await;
    let keep_busy = async {
        loop {
            daemon.publish("probe work p", task("more")).await;
        }
    };
    let swept = until("a sweep", async || {
        daemon.messages("probe", "work").await.first().is_some_and(|first| first.id.is_empty())
    });
    tokio::select! { () = swept => {}, () = keep_busy => {} }
}

#[tokio::test]
async fn wake_ups_collapse_and_end_a_hold() {
    let probe = Probe::new();
    let mut daemon = probe.start().await;
    daemon
        .publish(
            "probe work p",
            json!({ "name": "burst", "forward": { "topic": "wake", "count": 500 } }),
        )
        .await;
    daemon.quiet().await;
    daemon.publish("probe wake p", holding("asleep", 1, FOR_EVER)).await;
    daemon.quiet().await;
    daemon.publish("probe wake p", holding("woken", 1, FOR_EVER)).await;
    daemon.quiet().await;
    // The same holds for those that were stored meanwhile.
    daemon.pause("first").await;
    daemon.publish("probe wake p", task("older")).await;
    daemon.publish("probe wake p", task("newest")).await;
    daemon.kill();
    daemon.run().await;
    daemon.resume("first").await;
    daemon.quiet().await;
    assert_eq!(daemon.handled("first", 0).await, ["burst", "burst", "asleep", "woken", "newest"]);
    assert_eq!(daemon.stage("first").await.pending, 0);
}

#[tokio::test]
async fn a_delayed_message_outlasts_a_crash_and_delays_no_other() {
    let probe = Probe::new();
    let mut daemon = probe.start().await;
    for (name, delay_ms) in [("never", FOR_EVER), ("later", 1500)] {
        daemon
            .publish("probe work p", json!({ "name": name, "forward": { "delay_ms": delay_ms } }))
            .await;
    }
    daemon.publish("probe work.next p", task("now")).await;
    daemon.handled("first", 2).await;
    daemon.kill();
    daemon.run().await;
    assert_eq!(daemon.handled("second", 2).await, ["now", "later"]);
    let at = async |stage| daemon.journal(stage).await[1]["now_ms"].as_i64().unwrap();
    assert!(at("second").await - at("first").await >= 1500);
}

#[tokio::test]
async fn periodic_messages_reach_each_scope_and_missed_ticks_collapse() {
    let probe = Probe::new().with(
        "scopes = 'shops'\n[[periodic]]\ntopic = 'tick'\npartition = 'clock'\nevery = '20ms'",
    );
    let mut daemon = probe.daemon("[shops.q]\n[shops.other]");
    daemon.run().await;
    daemon.pause_in("first", "q", "").await;
    daemon.parked_at("first").await;
    daemon.scope = "other".into();
    let before = daemon.handled("first", 0).await.len();
    daemon.handled("first", before + 10).await;
    assert_eq!(daemon.sql("SELECT stage FROM deliveries WHERE scope = 'q'").await, ["first"]);
}

#[tokio::test]
async fn messages_cross_scopes_in_order_and_state_does_not() {
    let probe = Probe::new();
    let mut daemon = probe.start().await;
    let names: Vec<String> = (0..20).map(|n| n.to_string()).collect();
    for name in &names {
        daemon
            .publish("probe work p", json!({ "name": name, "forward": { "scope": "far" } }))
            .await;
    }
    daemon.quiet().await;
    assert!(daemon.journal("second").await.is_empty());
    daemon.scope = "far".into();
    assert_eq!(daemon.handled("second", 20).await, names);
    assert!(daemon.journal("first").await.is_empty());
}

#[tokio::test]
async fn a_delivery_that_waits_outside_runs_again_with_its_answer_if_its_reads_change() {
    let probe = Probe::new();
    let daemon = Daemon::with_slow_remote(&probe).await;
    daemon.publish("probe work other", task("meanwhile")).await;
    daemon.handled("first", 1).await;
    fs::write(daemon.path("open"), "").unwrap();
    assert_eq!(daemon.handled("first", 2).await, ["meanwhile", "asker"]);
    assert_eq!(
        daemon.sql("SELECT value FROM state WHERE state_key = 'first/seen/asker'").await,
        ["1"]
    );
    assert_eq!(daemon.journal("first").await[1]["attempt"], 1);
    assert_eq!(fs::read_to_string(daemon.path("calls")).unwrap(), "\n");
}

#[tokio::test]
async fn more_waiting_deliveries_than_there_is_room_for_stall_nothing() {
    let probe = Probe::new();
    let daemon = Daemon::with_slow_remote(&probe).await;
    for partition in 0..70 {
        daemon
            .publish(
                &format!("probe work {partition}"),
                json!({ "name": partition.to_string(), "ask": "slow" }),
            )
            .await;
    }
    daemon.publish("probe work other", task("meanwhile")).await;
    assert_eq!(daemon.handled("first", 1).await, ["meanwhile"]);
    fs::write(daemon.path("open"), "").unwrap();
    daemon.handled("first", 72).await;
    assert_eq!(fs::read_to_string(daemon.path("calls")).unwrap().len(), 71);
}

#[tokio::test]
async fn a_backlog_larger_than_memory_is_delivered_in_order() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    daemon.pause("first").await;
    for number in 0..120 {
        let ballast = json!({ "name": number.to_string(), "reject_in": "x".repeat(300_000) });
        daemon.publish(&format!("probe work {}", number % 40), ballast).await;
    }
    daemon.resume("first").await;
    let mut numbers: Vec<usize> =
        daemon.handled("first", 120).await.iter().map(|name| name.parse().unwrap()).collect();
    numbers.sort_by_key(|number| number % 40);
    assert_eq!(
        numbers,
        (0..40).flat_map(|first| [first, first + 40, first + 80]).collect::<Vec<_>>()
    );
}

#[tokio::test]
async fn sigterm_finishes_what_is_under_way_and_refuses_more() {
    let probe = Probe::new();
    let mut daemon = Daemon::with_slow_remote(&probe).await;
    daemon.send_sigterm();
    let refusal = async || {
        daemon.client.admin().publish(daemon.message("probe work waits", &task("late"))).await.err()
    };
    assert_eq!(eventually("a refusal", refusal).await.code(), tonic::Code::Unavailable);
    fs::write(daemon.path("open"), "").unwrap();
    assert!(daemon.exited().await.success());
    assert_eq!(daemon.handled("first", 0).await, ["asker"]);
}

#[tokio::test]
async fn a_delivery_that_the_database_refuses_fails_alone() {
    let probe = Probe::new().with("retry = { attempts = 1 }");
    let daemon = probe.start().await;
    let trigger = "BEFORE INSERT ON state WHEN NEW.state_key = 'first/poison' BEGIN SELECT RAISE(ABORT, 'no poison'); END";
    daemon.sql(&format!("CREATE TRIGGER refuse {trigger}")).await;
    daemon.pause("first").await;
    for payload in
        [task("before"), json!({ "name": "culprit", "write": "first/poison" }), task("after")]
    {
        daemon.publish("probe work p", payload).await;
    }
    daemon.resume("first").await;
    assert_eq!(daemon.handled("first", 2).await, ["before", "after"]);
    assert_has(daemon.dead_letters().await[0]["reason"].as_str().unwrap(), "no poison");
}

#[tokio::test]
async fn large_stored_wake_ups_collapse_too() {
    let probe = Probe::new();
    let mut daemon = probe.start().await;
    daemon.pause("first").await;
    for name in ["x".repeat(2 << 20), "y".repeat(2 << 20), "z".repeat(2 << 20), "newest".into()] {
        daemon.publish("probe wake p", task(&name)).await;
    }
    daemon.kill();
    daemon.run().await;
    daemon.resume("first").await;
    assert_eq!(daemon.handled("first", 1).await, ["newest"]);
}
