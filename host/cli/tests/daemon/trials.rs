//! Trying a version before it serves: shadows, canaries and replays.

use std::fs;

use serde_json::json;
use stagehost_api::admin::{Shadow, trial};

use crate::support::*;

/// Waits until the shadow of a stage has been shown this many deliveries.
async fn compared(daemon: &Daemon, stage: &str, count: u64) -> Shadow {
    eventually("the shadow", async || match daemon.stage(stage).await.trial?.kind? {
        trial::Kind::Shadow(report) if report.same + report.different >= count => Some(report),
        _ => None,
    })
    .await
}

#[tokio::test]
async fn a_shadow_shows_where_it_differs_and_causes_nothing() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    daemon.deploy("loud", "--shadow").await;
    assert_eq!(daemon.served_by("p").await, "");
    assert_eq!(compared(&daemon, "first", 1).await.different, 1);
    let report = daemon.ok("stage show first").await;
    for line in [
        r#"decision: "ack" -> "publish""#,
        "publishes[0]: nothing -> {",
        r#"writes.first/journal/00000001.variant: "" -> "loud""#,
    ] {
        assert_has(&report, line);
    }
    assert_eq!(
        (daemon.messages("probe", "work.next").await.len(), daemon.journal("first").await.len()),
        (0, 1)
    );

    daemon.ok("stage promote first").await;
    assert_eq!(daemon.served_by("p").await, "loud");
    assert_has(&daemon.refused("stage abort first").await, "no shadow or canary");
}

#[tokio::test]
async fn a_shadow_gets_the_same_reads_and_answers_and_makes_no_call() {
    let probe = Probe::new().edit("pipeline.toml", "timeout = \"2s\"", "timeout = \"1h\"");
    let daemon = Daemon::with_slow_remote(&probe).await;
    fs::write(daemon.path("open"), "").unwrap();
    daemon.handled("first", 1).await;
    let ask =
        async || daemon.publish("probe work p", json!({ "name": "again", "ask": "slow" })).await;
    daemon.deploy("", "--shadow").await;
    for _ in 0..5 {
        ask().await;
    }
    assert_eq!(compared(&daemon, "first", 5).await.same, 5);
    daemon.deploy("nosy", "--shadow").await;
    ask().await;
    compared(&daemon, "first", 1).await;
    assert_has(&daemon.ok("stage show first").await, "it made a new call: git.refs");
    assert_eq!(fs::read_to_string(daemon.path("calls")).unwrap().len(), 7);

    daemon.deploy("spin", "--shadow").await;
    for _ in 0..3 {
        assert_eq!(daemon.served_by("p").await, "");
    }
    daemon.ok("stage abort first").await;
    assert_eq!(daemon.stage("first").await.trial, None);
}

#[tokio::test]
async fn bundled_stages_agree_with_their_own_shadows() {
    let repo = Repo::new();
    let daemon = Daemon::start(&repo.tested_queue()).await;
    let stages = ["speculate", "validate", "runway-compose", "runway-merge", "buildsignal", "land"];
    daemon.ok(&format!("stage deploy {} bundled --shadow", stages.join(" bundled "))).await;
    let uris = ["a", "bad", "c"].map(|name| repo.branch(name, &[&format!("{name}=1")]));
    for request in daemon.land_each([&uris[0], &uris[1], &uris[2]]).await {
        daemon.ended(&request).await;
    }
    for stage in stages {
        assert_eq!(
            compared(&daemon, stage, 2).await.different,
            0,
            "{}",
            daemon.ok(&format!("stage show {stage}")).await
        );
    }
    assert_eq!(repo.log("%s"), ["a=1", "c=1"]);
}

#[tokio::test]
async fn a_canary_serves_its_scopes_until_it_is_promoted_or_aborted() {
    let probe = Probe::new();
    let mut daemon = probe.start().await;
    for (ending, elsewhere) in [("abort", ""), ("promote", "canary")] {
        daemon.deploy("canary", "--canary-scope chosen").await;
        daemon.kill();
        daemon.run().await;
        for (scope, served_by) in [("chosen", "canary"), ("other", "")] {
            daemon.scope = scope.into();
            assert_eq!(daemon.served_by("p").await, served_by);
        }
        daemon.ok(&format!("stage {ending} first")).await;
        for scope in ["chosen", "other"] {
            daemon.scope = scope.into();
            assert_eq!(daemon.served_by("p").await, elsewhere);
        }
    }
}

#[tokio::test]
async fn a_canary_keeps_to_its_share_of_partitions_and_is_struck_out_like_any_version() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    daemon.deploy("canary", "--canary-percent 25").await;
    for partition in (0..200).chain(0..200) {
        daemon.publish(&format!("probe work {partition}"), json!({})).await;
    }
    daemon.handled("first", 400).await;
    let mut counts = std::collections::BTreeMap::<String, u32>::new();
    for entry in daemon.journal("first").await.iter().filter(|entry| entry["variant"] == "canary") {
        *counts.entry(entry["partition"].to_string()).or_default() += 1;
    }
    assert!(
        (30..70).contains(&counts.len()) && counts.values().all(|&count| count == 2),
        "{counts:?}"
    );

    daemon.deploy("trap", "--canary-percent 100").await;
    for _ in 0..3 {
        assert_eq!(daemon.served_by("p").await, "");
    }
    until("the abort", async || daemon.stage("first").await.trial.is_none()).await;
    assert_has(&daemon.stage("first").await.note, "this variant traps");
}

#[tokio::test]
async fn recorded_deliveries_and_dead_letters_replay_offline() {
    let probe = Probe::new();
    let mut daemon = Daemon::with_slow_remote(&probe).await;
    assert_has(
        &daemon.refused("stage recordings first all.json").await,
        "stagehost stage record first",
    );
    daemon.ok("stage record first --count 2").await;
    fs::write(daemon.path("open"), "").unwrap();
    daemon.handled("first", 1).await;
    daemon.served_by("p").await;
    daemon.deploy("reject", "").await;
    daemon.publish("probe work p", json!({ "name": "poison" })).await;
    daemon.quiet().await;
    let offset = daemon.messages("probe", "work_dlq").await[0].offset;
    assert_has(&daemon.ok("stage recordings first all.json").await, "saved 2");
    assert_has(
        &daemon.ok(&format!("stage recordings first letter.json --offset {offset}")).await,
        "saved 1",
    );

    daemon.ok("stage rollback first").await;
    for _ in 0..2 {
        daemon.ok("stage record first").await;
        futures::future::join_all((0..100).map(|_| daemon.publish("probe work p", json!({}))))
            .await;
        daemon.quiet().await;
    }
    assert_has(&daemon.ok("stage recordings first bounded.json").await, "saved 100");

    daemon.kill();
    daemon.save("");
    let replay = async |file, component| {
        let cache = [("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"))];
        let output =
            stagehost(&daemon.path(""), &["plugin", "replay", file, component], &cache).await;
        (output.code, output.stdout)
    };
    assert_eq!(replay("all.json", ".wasm").await, (0, "2 same, 0 different\n".into()));
    assert_eq!(replay("letter.json", "reject.wasm").await.0, 0);
    let (code, report) = replay("letter.json", ".wasm").await;
    assert_eq!(code, 1);
    assert_has(&report, r#"decision: "reject" -> "ack""#);
    assert_eq!(fs::read_to_string(daemon.path("calls")).unwrap().len(), 1);
}
