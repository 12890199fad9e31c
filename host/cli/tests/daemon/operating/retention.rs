//! What is old goes, so that the disk does not fill.

use std::fs;

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn nothing_is_left_of_an_old_request_and_a_waiting_one_stays_whole() {
    let repo = Repo::new();
    let uris = [
        repo.branch("good", &["a.txt=1"]),
        repo.branch("clash", &["a.txt=2"]),
        repo.branch("later", &["b.txt=1"]),
    ];
    let short = "[retention]\nlogs = '1s'\nrefs = '1s'\naudit = '1s'\n[pipelines.merge-queue.settings]\nretention = '3s'\n[pipelines.runway.settings]\nretention = '3s'\n";
    let daemon = Daemon::start(&(short.to_owned() + &repo.tested_queue())).await;
    daemon.lands(&daemon.land(&uris[0]).await).await;
    daemon.fails(&daemon.land(&uris[1]).await).await;
    daemon.ok("queue pause").await;
    let waiting = daemon.land(&uris[2]).await;
    daemon.shows(&waiting, "batched").await;

    let mirror = fs::read_dir(daemon.path(".stagehost/repositories"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let is_empty = |folder| fs::read_dir(folder).into_iter().flatten().count() == 0;
    until("everything to expire", async || {
        // It comes by itself once a minute.
        daemon.publish("merge-queue expiry requests", json!({})).await;
        let old = "SELECT state_key FROM state WHERE state_key LIKE '%/000000000001%' OR state_key LIKE '%/000000000002%' AND state_key NOT LIKE 'queue/%' \
                   AND state_key NOT LIKE 'paths/%' OR state_key LIKE 'passed/%' OR state_key LIKE 'applied/%' OR state_key LIKE 'build/%'";
        daemon.sql(old).await.is_empty()
            && is_empty(daemon.path(".stagehost/logs"))
            && is_empty(mirror.join("refs/stagehost/candidates"))
            && daemon.sql("SELECT action FROM audit").await.is_empty()
    })
    .await;
    for prefix in ["summary/", "request/", "received/", "uri/", "change/", "open/"] {
        assert_eq!(daemon.state(prefix).await.len(), 1, "{prefix}");
    }
    assert_has(&daemon.refused("status q/1").await, "has no request");
    assert_eq!(daemon.json("list").await["requests"].as_array().unwrap().len(), 1);

    daemon.ok("queue resume").await;
    daemon.lands(&waiting).await;
    assert!(daemon.dead_letters().await.is_empty());
}

#[tokio::test]
async fn state_expires_only_under_its_prefix_and_the_stage_sees_it_gone() {
    let probe = Probe::new().with("[[expiry]]\nprefixes = ['first/count']\nafter = '1s'");
    let daemon = probe.start().await;
    daemon.served_by("p").await;
    until("the count to expire", async || daemon.state("first/count").await.is_empty()).await;
    assert_eq!(daemon.handled("first", 1).await, ["task"]);
    daemon.publish("probe work p", json!({ "name": "anew" })).await;
    until("it to count from 1 again", async || daemon.handled("first", 1).await == ["anew"]).await;

    let stray = Probe::new().with("[[expiry]]\nprefixes = ['frist/']\nafter = '1s'");
    assert_has(
        &Daemon::refusal(&stray.config()).await,
        "\"frist/\" must start with one of a stage's `writes`",
    );
}

#[tokio::test]
async fn an_operator_sets_how_long_a_bundled_pipeline_keeps_its_messages() {
    let config = |retention| format!("[pipelines.merge-queue]\nretention = '{retention}'\n{FAKE}");
    let daemon = Daemon::start(&config("1s")).await;
    daemon.lands(&daemon.land("a").await).await;
    until("them to go", async || daemon.messages("merge-queue", "log").await.is_empty()).await;
    daemon.configure(&config("soon"));
    assert_has(&daemon.refused("reload").await, "`retention` in stagehost.toml");
}
