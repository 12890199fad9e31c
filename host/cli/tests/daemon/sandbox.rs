//! What a component can and cannot do, and the types that cross into it.

use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn p3_p4_each_misbehaviour_costs_only_its_own_delivery() {
    let probe = Probe::new().with("retry = { attempts = 1 }");
    let daemon = probe.start().await;
    let cases = [
        (json!({ "misbehave": "TRAP" }), "told to trap"),
        (json!({ "misbehave": "SPIN" }), "longer than its 2s"),
        (json!({ "misbehave": "SLEEP" }), "longer than its 2s"),
        (json!({ "misbehave": "GROW" }), "more than its 16 MiB"),
        (json!({ "write": "second/theirs" }), "may not write \"second/theirs\""),
        (json!({ "write": format!("first/{}", "x".repeat(1024)) }), "the limit is 1024"),
        (json!({ "forward": { "topic": "work" } }), "may not publish to `work`"),
        (json!({ "forward": { "count": 10_001 } }), "at most 10000 messages"),
        (json!({ "forward": { "scope": "" } }), "the scope must not be empty"),
    ];
    for (task, _) in &cases {
        daemon.publish("probe work p", task.clone()).await;
    }
    for _ in 0..2 {
        daemon.publish("probe work p", json!({ "name": "snoop", "misbehave": "SNOOP" })).await;
    }
    assert_eq!(daemon.handled("first", 2).await, ["snoop", "snoop"]);
    let letters = daemon.dead_letters().await;
    assert_eq!(letters.len(), cases.len());
    letters
        .iter()
        .zip(cases)
        .for_each(|(letter, (_, cause))| assert_has(letter["reason"].as_str().unwrap(), cause));
    assert_has(letters[0]["reason"].as_str().unwrap(), "at fixture_probe::misbehave");
    assert_has(&daemon.log(), "at fixture_probe::misbehave");
    assert_eq!(daemon.messages("probe", "work.next").await, []);
}

#[tokio::test]
async fn p5_guests_that_spin_on_every_core_stall_no_other_scope() {
    let probe = Probe::new().edit("pipeline.toml", "timeout = \"2s\"", "timeout = \"1h\"");
    let mut daemon = probe.start().await;
    daemon.pause("first").await;
    for scope in 0..=std::thread::available_parallelism().unwrap().get() {
        daemon.scope = format!("spinning-{scope}");
        daemon.publish("probe work p", json!({ "misbehave": "SPIN" })).await;
    }
    daemon.resume("first").await;
    daemon.scope = "calm".into();
    daemon.publish("probe work p", json!({ "name": "calm" })).await;
    assert_eq!(daemon.handled("first", 1).await, ["calm"]);
    let ready = reqwest::Client::builder()
        .no_proxy()
        .build()
        .unwrap()
        .get(format!("http://{}/readyz", daemon.address()));
    assert_eq!(ready.send().await.unwrap().status(), 200);
}

#[tokio::test]
async fn an_operator_can_set_each_limit_of_a_stage() {
    let probe = Probe::new().with("retry = { attempts = 1 }");
    for (limit, task, cause) in [
        ("most_publishes = 2", json!({ "forward": { "count": 3 } }), "raise `most_publishes`"),
        (
            "output_mib = 1",
            json!({ "name": "x".repeat(600_000), "forward": { "count": 2 } }),
            "raise `output_mib`",
        ),
        ("most_writes = 3", json!({ "write": "first/one-more" }), "at most 3 keys"),
        (
            "state_mib = 1",
            json!({ "name": "x".repeat(600_000), "write": "first/again" }),
            "and 1 MiB",
        ),
        ("log_kib = 0", json!({ "misbehave": "TRAP" }), "it panicked\n  at fixture_probe"),
    ] {
        let mut daemon = probe.daemon(&format!("[pipelines.probe.stages.first]\n{limit}"));
        daemon.run().await;
        daemon.publish("probe work p", task).await;
        assert_has(daemon.dead_letters().await[0]["reason"].as_str().unwrap(), cause);
    }
}

#[tokio::test]
async fn a_stage_with_reuse_keeps_its_instance_until_a_fault() {
    let probe = Probe::new().with("retry = { attempts = 1 }");
    let mut daemon = probe.daemon("[pipelines.probe.stages.first]\nreuse = true");
    daemon.run().await;
    // A snoop panics in an instance that has had one before.
    for (scope, name, how) in [
        ("q", "a", "SNOOP"),
        ("r", "b", "SNOOP"),
        ("q", "c", "SNOOP"),
        ("q", "d", "SPIN"),
        ("q", "e", "SNOOP"),
    ] {
        daemon.scope = scope.into();
        daemon.publish("probe work p", json!({ "name": name, "misbehave": how })).await;
        daemon.quiet().await;
    }
    assert_eq!(daemon.handled("first", 3).await, ["a", "c", "e"]);
    let letters = daemon.dead_letters().await;
    assert_has(letters[0]["reason"].as_str().unwrap(), "was used before");
    assert_has(letters[1]["reason"].as_str().unwrap(), "longer than its 2s");
    daemon.scope = "r".into();
    assert!(daemon.journal("first").await.is_empty());
}

async fn echo(daemon: &Daemon, payload: &Value) -> Value {
    daemon.publish("probe kinds p", payload.clone()).await;
    daemon.quiet().await;
    daemon.payloads("probe", "echoed").await.pop().unwrap()
}

#[tokio::test]
async fn every_kind_of_field_crosses_and_comes_back() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    let full = json!({
        "flag": true, "small": -7, "large": "-9007199254740993", "unsigned_small": 4_000_000_000u32,
        "unsigned_large": "18446744073709551615", "single": 0.5, "precise": 1e-300, "raw": "AP8=",
        "type": "keyword \u{0} ünï", "maybe": "", "colours": ["RED", "COLOUR_UNSPECIFIED"],
        "by_number": { "-1": { "times": 1 }, "2": {} }, "tree": { "children": [{ "label": "leaf" }] },
        "facts": { "list": [1.5, null, { "a": "b" }] }, "at": "2027-01-02T03:04:05.006Z", "nothing": {},
        "line_2": "x", "count": 0,
    });
    for payload in [full, json!({}), json!({ "none": {} }), json!({ "type": "x".repeat(1 << 20) })]
    {
        assert_eq!(echo(&daemon, &payload).await, payload);
    }
    for (payload, cause) in [
        (json!({ "type": "x".repeat(4 << 20) }), "the limit is 4194304"),
        (json!({ "flag": 1 }), "invalid type"),
        (json!({ "flga": true }), "flga"),
    ] {
        assert_has(
            daemon
                .client
                .admin()
                .publish(daemon.message("probe kinds p", &payload))
                .await
                .unwrap_err()
                .message(),
            cause,
        );
    }
}

#[tokio::test]
async fn a_component_outlives_additions_to_its_contract_and_never_guesses() {
    let probe = Probe::new()
        .edit("probe.proto", "bool flag = 1;", "bool flag = 1; string later = 99;")
        .edit(
            "probe.proto",
            "= \"tick\";",
            "= \"tick\"; option (uber.base.messagequeue.topic_keys) = \"aaa\"; int32 n = 1;",
        )
        .edit("probe.proto", "RED = 1;", "RED = 1; GREEN = 2;")
        .edit("probe.proto", "int32 count = 19;", "int32 count = 19; string word = 20;");
    let daemon = probe.start().await;
    assert_eq!(
        echo(&daemon, &json!({ "flag": true, "later": "x" })).await,
        json!({ "flag": true })
    );
    for (partition, payload, lacking) in [
        ("1", json!({ "colours": ["GREEN"] }), "Colour GREEN"),
        ("2", json!({ "word": "w" }), "Kinds.word"),
    ] {
        daemon.publish(&format!("probe kinds {partition}"), payload).await;
        daemon.quiet().await;
        let held = daemon
            .sql(&format!("SELECT waiting_for FROM deliveries WHERE partition_key = '{partition}'"))
            .await;
        assert_has(&held[0], lacking);
    }
    assert_eq!(
        (daemon.stage("first").await.held, daemon.messages("probe", "echoed").await.len()),
        (2, 1)
    );
}
