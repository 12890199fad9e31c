//! Changing files, settings, wiring and contracts under a running daemon.

use std::cell::Cell;
use std::fs;

use serde_json::json;

use crate::support::*;

const GATE: &str = "[pipelines.probe.stages.third]\nbefore = 'first'\nconsumes = ['work']\nwrites = ['third/']\ncapabilities = ['git']\n";

#[tokio::test]
async fn a_changed_file_is_deployed_once_it_is_whole() {
    let probe = Probe::new();
    let mut daemon = probe.start().await;
    let original = daemon.serving("first").await;
    fs::write(probe.path("first.wasm"), &variant("saved")[..100_000]).unwrap();
    until("the refusal", async || daemon.log().contains("a reload was refused")).await;
    assert_eq!(daemon.served_by("p").await, "");
    daemon.kill();
    daemon.run().await;
    assert_eq!(daemon.served_by("p").await, "", "a restart does not trip over it either");

    fs::write(probe.path("first.wasm"), variant("saved")).unwrap();
    until("the deploy", async || daemon.serving("first").await != original).await;
    assert_eq!(daemon.served_by("p").await, "saved");
    assert!(daemon.stage("first").await.probation.is_some());
    daemon.ok("stage rollback first").await;
    assert_eq!(daemon.ok("reload").await, "nothing has changed\n");
}

#[tokio::test]
async fn the_plugins_folder_replaces_bundled_stages_and_adds_pipelines() {
    let (probe, mut daemon) = (Probe::new(), Daemon::stopped());
    fs::create_dir_all(daemon.path("plugins/merge-queue")).unwrap();
    daemon.configure(&format!("plugins = 'plugins'\n{FAKE}"));
    daemon.run().await;
    let (bundled, file) =
        (daemon.serving("speculate").await, daemon.path("plugins/merge-queue/speculate.wasm"));
    fs::copy(fixture("saboteur"), &file).unwrap();
    until("the deploy", async || daemon.serving("speculate").await != bundled).await;
    fs::remove_file(file).unwrap();
    until("the way back", async || daemon.serving("speculate").await == bundled).await;

    std::os::unix::fs::symlink(probe.path(""), daemon.path("plugins/probe")).unwrap();
    until("the refusal", async || daemon.log().contains("add it to `grant`")).await;
    daemon.configure(&format!("plugins = 'plugins'\n{FAKE}[pipelines.probe]\ngrant = ['git']"));
    assert_has(&daemon.ok("reload").await, "first serves");
    assert_eq!(daemon.served_by("p").await, "");
    daemon.lands(&daemon.land("a").await).await;
}

#[tokio::test]
async fn p2_the_next_delivery_sees_new_settings() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    for colour in ["red", "green"] {
        daemon.configure(&format!("{}settings = {{ colour = '{colour}' }}", probe.config()));
        daemon.ok("reload").await;
        daemon.served_by("p").await;
        assert_eq!(daemon.journal("first").await.pop().unwrap()["settings"]["colour"], colour);
    }
}

#[tokio::test]
async fn a_reload_adds_a_queue_or_is_refused_whole_and_builds_run_on() {
    let (repo, ci) = (Repo::new(), Ci::new());
    let mut daemon = Daemon::start(&ci.fake_queue()).await;
    let a = daemon.land("a").await;
    let build = ci.build("a").await;
    let more = ci.fake_queue() + &repo.queue().replace("queues.q", "queues.real");
    for (config, cause) in [
        (more.clone() + "budgte = 1", "budgte"),
        (format!("data = 'moved'\n{more}"), "`data` cannot change"),
    ] {
        daemon.configure(&config);
        let output = stagehost(
            &daemon.path(""),
            &["reload", "--addr", &daemon.address()],
            &[("SQ_TOKEN", &daemon.token())],
        )
        .await;
        assert_has(&output.stderr, cause);
        assert!(daemon.try_land("real", &["b"], 0).await.is_err());
    }
    daemon.configure(&more);
    daemon.ok("reload").await;
    build.end(0);
    daemon.lands(&a).await;
    daemon.scope = "real".into();
    ci.passing(daemon.lands(&daemon.land(&repo.branch("b", &["b=1"])).await)).await;
    assert_eq!(ci.builds().len(), 2);
}

#[tokio::test]
async fn rewiring_under_load_refuses_no_call_and_keeps_order() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    let (sent, is_over) = (Cell::new(0), Cell::new(false));
    let load = async {
        while !is_over.get() {
            daemon.publish("probe work p", json!({ "sequence": sent.get() })).await;
            sent.update(|sent| sent + 1);
        }
    };
    let reloads = async {
        for round in 0..20 {
            daemon.configure(&format!("{}settings = {{ round = {round} }}", probe.config()));
            assert_has(&daemon.ok("reload").await, "the new wiring and settings are live");
        }
        is_over.set(true);
    };
    tokio::join!(load, reloads);
    daemon.quiet().await;
    let stored = daemon.sql("SELECT value FROM state WHERE state_key LIKE '%/next/p' OR state_key LIKE '%/disorder'").await;
    assert_eq!(stored, [sent.get().to_string(), sent.get().to_string()]);
}

#[tokio::test]
async fn an_inserted_stage_passes_on_holds_or_ends_a_message_and_can_be_taken_out() {
    let probe = Probe::new();
    let mut daemon = probe.start().await;
    daemon.pause("first").await;
    daemon.publish("probe work p", json!({ "name": "earlier" })).await;
    daemon.configure(&(probe.config() + GATE));
    daemon.ok("reload").await;
    // Having passed it on, the inserted stage does not get it again.
    daemon.handled("third", 1).await;
    daemon.kill();
    daemon.run().await;
    daemon.resume("first").await;
    daemon.publish("probe work p", json!({ "name": "ended", "reject_in": "third" })).await;
    daemon
        .publish(
            "probe work p",
            json!({ "name": "held", "hold": { "times": 1, "delay_ms": 3_600_000 } }),
        )
        .await;
    assert_eq!(daemon.dead_letters().await[0]["stage"], "third");
    assert_eq!(
        (daemon.handled("third", 2).await, daemon.handled("first", 1).await),
        (vec!["earlier".into(), "held".into()], vec!["earlier".into()])
    );
    assert_eq!(daemon.stage("first").await.waiting_for, "`third`: holding held");

    daemon.pause("third").await;
    daemon.publish("probe work other", json!({ "name": "freed" })).await;
    daemon.configure(&probe.config());
    daemon.ok("reload").await;
    assert_eq!(daemon.handled("first", 2).await, ["earlier", "freed"]);
}

#[tokio::test]
async fn a_contract_grows_live_but_never_past_its_stored_messages() {
    let probe =
        Probe::new().edit("probe.proto", "string name = 1;", "string name = 1; string note = 50;");
    let daemon = probe.start().await;
    daemon.pause("first").await;
    daemon.publish("probe work p", json!({ "name": "stored", "note": "keep me" })).await;

    let mut probe = probe;
    for (old, new) in [("string note", "string remark"), ("string remark", "int32 note")] {
        probe = probe.edit("probe.proto", old, new);
        assert_has(&daemon.refused("reload").await, "would not survive the new contract");
    }
    let probe = probe.edit("probe.proto", "int32 note", "string note").edit(
        "probe.proto",
        "string name = 1;",
        "int32 name = 1;",
    );
    assert_has(
        &daemon.refused("reload").await,
        "probe.Task.name is int32 in the contract but string in the component",
    );

    let topic = "option (uber.base.messagequeue.topic_keys) = \"added\";";
    let _probe = probe.edit(
        "probe.proto",
        "int32 name = 1;",
        &format!("string name = 1; bool urgent = 51; {topic}"),
    );
    daemon.ok("reload").await;
    daemon.publish("probe added p", json!({})).await;
    daemon.publish("probe work p", json!({ "name": "newer", "urgent": true })).await;
    daemon.resume("first").await;
    assert_eq!(daemon.handled("first", 2).await, ["stored", "newer"]);
}

#[tokio::test]
async fn a_file_that_was_refused_is_neither_deployed_by_a_restart_nor_prevents_it() {
    let (probe, mut daemon) = (Probe::new(), Daemon::stopped());
    fs::create_dir_all(daemon.path("plugins/merge-queue")).unwrap();
    daemon.configure(&format!("plugins = 'plugins'\n{FAKE}{}", probe.config()));
    daemon.run().await;
    daemon.deploy("v2", "").await;
    daemon.publish("probe work p", json!({ "tally": {} })).await;
    daemon.quiet().await;
    daemon.ok(&format!("stage deploy conclude {}", fixture("saboteur").display())).await;
    let serving = (daemon.serving("first").await, daemon.serving("start").await);
    for (file, wasm, cause) in [
        (probe.path("first.wasm"), variant("unready"), "cannot read: version 2"),
        (
            daemon.path("plugins/merge-queue/start.wasm"),
            fs::read(fixture("saboteur")).unwrap(),
            "is the component of `conclude`",
        ),
    ] {
        fs::write(file, wasm).unwrap();
        assert_has(&daemon.refused("reload").await, cause);
        daemon.kill();
        daemon.run().await;
        assert_eq!((daemon.serving("first").await, daemon.serving("start").await), serving);
        fs::write(probe.path("first.wasm"), variant("v2")).unwrap();
    }
}

#[tokio::test]
async fn a_stage_cannot_be_taken_away_from_its_waiting_messages() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    daemon.pause("first").await;
    daemon.publish("probe work p", json!({ "name": "waiting" })).await;
    fs::copy(probe.path("first.wasm"), probe.path("renamed.wasm")).unwrap();
    let _probe = probe.edit("pipeline.toml", "[stages.first]", "[stages.renamed]");
    assert_has(&daemon.refused("reload").await, "wait for the stage `first`");
    daemon.resume("first").await;
    assert_eq!(daemon.handled("first", 1).await, ["waiting"]);
}
