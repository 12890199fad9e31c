//! A new version's probation: what counts for and against it, and what follows when it fails.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn three_strikes_roll_a_deploy_back_and_cost_no_attempt() {
    let probe = Probe::new().edit("pipeline.toml", "timeout = \"2s\"", "timeout = \"1s\"");
    let daemon = probe.start().await;
    let (first, second) = (daemon.serving("first").await, daemon.serving("second").await);
    daemon.save("fine");
    for (name, reason) in [
        ("trap", "this variant traps"),
        ("spin", "longer than its 1s"),
        ("error", "this variant errs"),
    ] {
        daemon.deploy(name, "second fine.wasm").await;
        for strikes in 0..3 {
            assert_eq!(daemon.stage("first").await.probation.unwrap().strikes, strikes);
            assert_eq!(daemon.served_by("p").await, "");
        }
        until("the rollback", async || daemon.serving("first").await == first).await;
        assert_eq!(daemon.serving("second").await, second, "what came with it goes with it");
        assert_has(&daemon.ok("stage show first").await, reason);
        assert_has(&daemon.ok("stage list").await, "taken back: `probe/first` had 3 strikes");
    }
    assert!(daemon.dead_letters().await.is_empty());
}

#[tokio::test]
async fn probation_ends_and_counts_only_what_the_previous_version_could_do() {
    let probe = Probe::new().with("retry = { attempts = 1 }");
    let daemon = probe.start().await;
    daemon.deploy("fine", "--probation 2").await;
    for _ in 0..4 {
        daemon.publish("probe work p", json!({ "misbehave": "TRAP" })).await;
    }
    assert_eq!(daemon.dead_letters().await.len(), 4);
    assert_eq!(daemon.stage("first").await.probation.unwrap().strikes, 0);
    assert_eq!(daemon.log().matches("a new version failed").count(), 4);
    for _ in 0..2 {
        assert_eq!(daemon.served_by("p").await, "fine");
    }
    until("its end", async || daemon.stage("first").await.probation.is_none()).await;
}

#[tokio::test]
async fn a_deliberate_reject_stands_but_a_stage_that_keeps_rejecting_is_held() {
    let probe = Probe::new();
    let mut daemon = probe.start().await;
    daemon.deploy("reject", "").await;
    for number in 0..25 {
        daemon.publish("probe work p", json!({ "name": number.to_string() })).await;
    }
    let held_with = async |daemon: &Daemon, letters: usize| {
        until("the hold", async || {
            daemon.stage("first").await.is_held && daemon.stage("first").await.retrying == 1
        })
        .await;
        assert_eq!(daemon.messages("probe", "work_dlq").await.len(), letters);
    };
    held_with(&daemon, 10).await;
    assert_has(&daemon.ok("stage list").await, "held after 10 dead letters in a row");
    assert!(daemon.journal("first").await.is_empty(), "the previous version was not asked");

    daemon.deploy("fine", "--shadow").await;
    assert_has(&daemon.refused("stage rollback first").await, "stage abort");
    daemon.ok("stage abort first").await;
    held_with(&daemon, 10).await;

    daemon.ok("stage resume first").await;
    until("more dead letters", async || daemon.messages("probe", "work_dlq").await.len() >= 20)
        .await;
    held_with(&daemon, 20).await;
    daemon.kill();
    daemon.run().await;
    daemon.publish("probe work other", json!({ "name": "other" })).await;
    until("a second hold", async || daemon.stage("first").await.retrying == 2).await;
    daemon.ok("stage rollback first").await;
    daemon.handled("first", 1).await;
    assert_eq!(daemon.messages("probe", "work_dlq").await.len(), 20);
}

#[tokio::test]
async fn a_speculate_that_always_traps_fails_no_request() {
    let ci = Ci::new();
    let daemon = Daemon::start(&ci.fake_queue()).await;
    let bundled = daemon.serving("speculate").await;
    let requests = daemon.land_each(["a", "b", "c", "d", "e"]).await;
    ci.build("a").await;
    daemon.ok(&format!("stage deploy speculate {}", fixture("saboteur").display())).await;
    for request in &requests {
        ci.passing(daemon.lands(request)).await;
    }
    until("the rollback", async || daemon.serving("speculate").await == bundled).await;
    assert_has(&daemon.stage("speculate").await.note, "told to trap");
    assert!(daemon.dead_letters().await.is_empty() && !daemon.log().contains("will be retried"));
}

#[tokio::test]
async fn bad_deploys_in_a_row_fall_back_on_the_last_version_that_passed() {
    let probe = Probe::new().with("retry = { attempts = 1 }");
    let daemon = probe.start().await;
    let first = daemon.serving("first").await;
    // More than a stage keeps.
    for name in ["trap", "error"].repeat(4) {
        daemon.deploy(name, "").await;
    }
    daemon.deploy("trap", "--canary-percent 100").await;
    until("the last rollback", async || {
        assert_eq!(daemon.served_by("p").await, "");
        daemon.serving("first").await == first
    })
    .await;
    assert!(daemon.dead_letters().await.is_empty());
}

#[tokio::test]
async fn a_message_that_is_held_again_and_again_passes_once() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    daemon.deploy("fine", "--probation 5").await;
    daemon.publish("probe work p", json!({ "hold": { "times": 8, "delay_ms": 1 } })).await;
    daemon.handled("first", 9).await;
    assert_eq!(daemon.stage("first").await.probation.unwrap().passed, 1);
    daemon.deploy("fine", "--probation 0").await;
    assert!(daemon.stage("first").await.probation.is_none());
}
