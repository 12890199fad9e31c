//! Several hosts on one database.

use std::fs;

use rustix::process::Signal;
use serde_json::json;
use stagehost_api::Client;
use stagehost_api::admin::{ListStagesRequest, PublishRequest};
use stagehost_testbed::{Kind, patch_binary};

use crate::support::*;

/// Enough that each of a few hosts owns some.
fn scopes() -> impl Iterator<Item = String> {
    (0..16).map(|number| format!("s{number}"))
}

#[tokio::test]
async fn s47_shards_are_shared_evenly_and_a_dead_host_loses_all_of_its_own() {
    let probe = Probe::new();
    let Some(mut cluster) = Cluster::of_probe(Kind::MariaDb, &probe, 5, SHORT_LEASE).await else {
        return;
    };
    assert_eq!(cluster.shares("probe").await, [13, 13, 13, 13, 12]);
    assert_eq!(
        cluster.database.sql("SELECT COUNT(*) FROM deploys").await.unwrap(),
        ["2"],
        "one start deployed"
    );
    let dead = cluster.owner("probe", "q").await;
    cluster.hosts.remove(dead);
    // The call waits for the take-over.
    cluster.hosts[0].publish("probe work p", json!({ "name": "after" })).await;
    assert_eq!(cluster.hosts[1].handled("first", 1).await, ["after"]);
    cluster.balanced("probe", 4).await;
    until("the list", async || cluster.hosts[0].hosts("probe").await.into_values().eq([16; 4]))
        .await;
    assert_has(&cluster.hosts[0].ok("hosts").await, "  16");
}

#[tokio::test]
async fn s45_s46_and_s48_hold_when_a_shard_changes_hands() {
    let third = "retention = '1ms'\n[stages.third]\nconsumes = ['work']\nwrites = ['third/']\ncapabilities = ['git']";
    let probe = Probe::new().with(third);
    let Some(mut cluster) = Cluster::of_probe(Kind::Postgres, &probe, 2, SHORT_LEASE).await else {
        return;
    };
    let owner = cluster.owner("probe", "q").await;
    let (dying, heir) = (cluster.hosts.remove(owner), &cluster.hosts[0]);
    heir.pause("third").await;
    heir.pause_in("first", "q", "1").await;
    heir.publish("probe work 1", json!({ "name": "unsettled" })).await;
    heir.publish("probe work 2", json!({ "name": "rejected", "reject_in": "first" })).await;
    heir.publish("probe work 3", json!({ "name": "acked" })).await;
    heir.quiet().await;
    heir.handled("first", 1).await;
    heir.handled("second", 1).await;
    drop(dying);

    heir.resume("first").await;
    assert_eq!(heir.handled("first", 2).await, ["acked", "unsettled"]);
    assert_eq!(heir.dead_letters().await.len(), 1);
    assert_eq!(heir.messages("probe", "work").await.len(), 3, "one stage has yet to read them");
    heir.resume("third").await;
    assert_eq!(heir.handled("third", 3).await.len(), 3);

    until("a sweep", async || heir.messages("probe", "work").await.is_empty()).await;
    let left = "SELECT COUNT(*) FROM deliveries UNION ALL SELECT COUNT(*) FROM hosts UNION ALL SELECT COUNT(DISTINCT host) FROM leases";
    assert_eq!(heir.sql(left).await, ["0", "1", "1"]);
    heir.publish("probe work 3", json!({ "name": "again" })).await;
    assert_eq!(heir.handled("first", 3).await, ["acked", "unsettled", "again"]);
}

#[tokio::test]
async fn s1_a_message_that_commits_after_a_later_one_is_delivered() {
    let probe = Probe::new();
    let Some(cluster) = Cluster::of_probe(Kind::Postgres, &probe, 1, "").await else { return };
    let send = |offset, name| {
        format!(
            r#"INSERT INTO inbox VALUES ({offset}, 'probe', 'q', 'work', 'p', NULL, '{{"name":"{name}"}}', NULL, NULL, 0, 0)"#
        )
    };
    // As from a host that died before it could say so.
    let mut slow = cluster.database.connect().await.unwrap();
    slow.sql(&format!("BEGIN; {}", send(1, "lower"))).await.unwrap();
    cluster.database.sql(&send(2, "higher")).await.unwrap();
    cluster.hosts[0].handled("first", 1).await;
    slow.sql("COMMIT").await.unwrap();
    assert_eq!(cluster.hosts[0].handled("first", 2).await, ["higher", "lower"]);
}

#[tokio::test]
async fn s2_a_held_or_failing_partition_stays_in_order_while_others_flow() {
    let probe = Probe::new().with("[retry]\nattempts = 'unlimited'");
    let Some(cluster) = Cluster::of_probe(Kind::MariaDb, &probe, 1, "").await else { return };
    let host = &cluster.hosts[0];
    host.publish(
        "probe work held",
        json!({ "name": "held", "hold": { "times": 1, "delay_ms": 3_600_000 } }),
    )
    .await;
    host.publish("probe work failing", json!({ "retry": "no" })).await;
    for (partition, name) in
        [("held", "behind"), ("failing", "behind"), ("free", "one"), ("free", "two")]
    {
        host.publish(&format!("probe work {partition}"), json!({ "name": name })).await;
    }
    assert_eq!(host.handled("first", 3).await, ["held", "one", "two"]);
    assert_eq!(host.stage("first").await.pending, 4);
}

#[tokio::test]
async fn s3_a_host_that_wakes_after_its_lease_commits_nothing() {
    let probe = Probe::new();
    let Some(mut cluster) = Cluster::of_probe(Kind::MariaDb, &probe, 2, SHORT_LEASE).await else {
        return;
    };
    let owner = cluster.owner("probe", "q").await;
    let (frozen, heir) = (cluster.hosts.remove(owner), &cluster.hosts[0]);
    // Its timer goes off while it is frozen, so it wakes with a delivery to make.
    heir.publish(
        "probe work p",
        json!({ "name": "held", "hold": { "times": 1, "delay_ms": 2000 } }),
    )
    .await;
    heir.handled("first", 1).await;
    frozen.signal(Signal::STOP);
    cluster.balanced("probe", 1).await;
    // Until the heir runs the scope, it may still forward a call to the frozen host.
    heir.handled("first", 2).await;
    heir.publish("probe work p", json!({ "name": "next" })).await;
    heir.handled("first", 3).await;
    let state = heir.sql("SELECT value FROM state ORDER BY state_key").await;

    frozen.signal(Signal::CONT);
    cluster.balanced("probe", 2).await;
    assert_has(&frozen.log(), "leases have lapsed");
    assert_eq!(heir.sql("SELECT value FROM state ORDER BY state_key").await, state);
    frozen.publish("probe work p", json!({ "name": "last" })).await;
    assert_eq!(heir.handled("first", 4).await, ["held", "held", "next", "last"]);
}

#[tokio::test]
async fn neither_sigterm_nor_a_restart_waits_for_a_lease() {
    let probe = Probe::new();
    let Some(mut cluster) = Cluster::of_probe(Kind::Postgres, &probe, 2, LONG_LEASE).await else {
        return;
    };
    let owner = cluster.owner("probe", "q").await;
    cluster.hosts.swap(0, owner);
    cluster.hosts[0].kill();
    cluster.hosts[0].run().await;
    cluster.hosts[0].publish("probe work p", json!({ "sequence": 0 })).await;

    // No call through the other host fails meanwhile.
    let [leaving, staying] = &mut cluster.hosts[..] else { unreachable!() };
    let is_over = std::cell::Cell::new(false);
    let (sent, ()) = tokio::join!(
        async {
            let mut sent = 1;
            while !is_over.get() {
                staying.publish("probe work p", json!({ "sequence": sent })).await;
                sent += 1;
            }
            sent
        },
        async {
            leaving.send_sigterm();
            assert!(leaving.exited().await.success());
            is_over.set(true);
        }
    );
    staying.publish("probe work p", json!({ "sequence": sent })).await;
    staying.quiet().await;
    let counted = staying.sql("SELECT value FROM state").await;
    assert_eq!(counted, vec![(sent + 1).to_string(); 2]);
    cluster.balanced("probe", 1).await;
}

#[tokio::test]
async fn deploys_rollbacks_pauses_and_reloads_reach_every_host() {
    let probe = Probe::new();
    let Some(mut cluster) = Cluster::of_probe(Kind::Postgres, &probe, 3, LONG_LEASE).await else {
        return;
    };
    let all_serve = async |host: &mut Daemon, variant: &str| {
        for scope in scopes() {
            host.scope = scope;
            assert_eq!(host.served_by("p").await, variant);
        }
    };
    let [a, b, c] = &mut cluster.hosts[..] else { unreachable!() };
    a.deploy("one", "").await;
    all_serve(b, "one").await;
    assert_has(&c.ok("stage show first").await, "16 of 100 passed");
    tokio::join!(b.deploy("two", ""), c.deploy("three", ""));
    a.ok("stage rollback first").await;
    c.ok("stage rollback first").await;
    all_serve(b, "one").await;

    a.pause("first").await;
    for scope in scopes() {
        b.scope = scope;
        b.publish("probe work p", json!({})).await;
    }
    assert_eq!(c.stage("first").await.pending, 16);
    c.resume("first").await;
    until("the backlog to go", async || a.stage("first").await.pending == 0).await;

    // Three strikes on one host take the version back on all.
    let serving = a.serving("first").await;
    a.deploy("trap", "").await;
    for _ in 0..3 {
        assert_eq!(b.served_by("p").await, "one");
    }
    for host in [&a, &b, &c] {
        until("the rollback", async || host.serving("first").await == serving).await;
    }

    fs::write(
        c.path("stagehost.toml"),
        fs::read_to_string(c.path("stagehost.toml")).unwrap() + "grant = []",
    )
    .unwrap();
    assert_has(&a.refused("reload").await, &format!("the one at {} said", c.address()));
}

#[tokio::test]
async fn any_host_answers_and_a_caller_reads_its_own_writes() {
    let Some(mut cluster) = Cluster::on(Kind::MariaDb).await else { return };
    let queues: String = scopes().map(|scope| format!("[queues.{scope}]\nfake = true\n")).collect();
    for _ in 0..2 {
        cluster.add(&queues);
    }
    cluster.run().await;
    let [a, b] = &cluster.hosts[..] else { unreachable!() };
    for queue in scopes() {
        let request = a.try_land(&queue, &["change"], 0).await.unwrap();
        assert_eq!(b.summary(&request).await.change_uris, ["change"]);
        b.lands(&request).await;
        let refusal = b.cli(&["status", &format!("{queue}/9")]).await.stderr;
        assert_eq!(a.cli(&["status", &format!("{queue}/9")]).await.stderr, refusal);
    }
    let list = async |token: &str| {
        Client::new(&a.address(), token)
            .unwrap()
            .admin()
            .list_stages(ListStagesRequest::default())
            .await
    };
    assert!(list(&b.token()).await.is_ok());
    assert_eq!(list("").await.unwrap_err().code(), tonic::Code::Unauthenticated);
    assert!(
        !cluster.database.sql("SELECT token_digest FROM hosts").await.unwrap().contains(&a.token())
    );
    assert_has(&a.cli(&["run"]).await.stderr, "give each host a `data` folder of its own");
}

#[tokio::test]
async fn runway_runs_apart_and_builds_outlast_their_hosts() {
    let Some(mut cluster) = Cluster::on(Kind::Postgres).await else { return };
    let (repo, ci) = (Repo::new(), Ci::new());
    let old = format!("refs/stagehost/1/{}", repo.rev("main"));
    repo.git(&["update-ref", &old, "main"]);
    for pipeline in ["merge-queue", "merge-queue", "runway"] {
        cluster.add(&format!("{SHORT_LEASE}{}{}", ci.command(), repo.queue())).args =
            vec!["--pipeline", pipeline];
    }
    cluster.run().await;
    cluster.balanced("merge-queue", 2).await;
    let request = cluster.hosts[2].land(&repo.branch("a", &["a=1"])).await;

    // First a restart of each host in turn, and then a crash.
    for round in 0..4 {
        let (build, owner) = (ci.build("a").await, cluster.owner("merge-queue", "q").await);
        let host = &mut cluster.hosts[if round < 3 { round } else { owner }];
        if round < 3 {
            host.send_sigterm();
            assert!(host.exited().await.success());
            host.run().await;
            cluster.balanced("merge-queue", 2).await;
        } else {
            host.kill();
        }
        if round == 3 || round == owner {
            until("the old build to stop", async || !build.is_running()).await;
        }
        until("one build", async || ci.running().len() == 1).await;
    }
    let runway = &cluster.hosts[2];
    ci.passing(runway.lands(&request)).await;
    assert_eq!(repo.files(), ["a", "shared"]);
    assert!(runway.count(&request, "interrupted").await >= 2);
    assert_has(&runway.ok(&format!("logs {request}")).await, "the result is 0");
    assert_has(&runway.ok("stage deploy log bundled").await, "log serves");
    until("the old ref to go", async || repo.git(&["for-each-ref", &old]).is_empty()).await;
}

#[tokio::test]
async fn a_new_binarys_stages_take_over_once_every_host_has_them() {
    let Some(mut cluster) = Cluster::on(Kind::Postgres).await else { return };
    for _ in 0..2 {
        cluster.add(&format!("{LONG_LEASE}{FAKE}"));
    }
    cluster.run().await;
    let (newer, older) =
        (cluster.hosts[0].path("newer"), cluster.hosts[0].serving("gateway").await);
    // A binary holds each stage's digest as well.
    let (said, says) = ("name each change once", "name each change ONCE");
    let stage = cluster.hosts[0].path("gateway.wasm");
    let built = concat!(env!("STAGEHOST_GUESTS"), "/stage_gateway.wasm");
    patch_binary(built.as_ref(), &stage, said, says).unwrap();
    let stage = stagehost_runtime::Wasm::new(fs::read(stage).unwrap(), "");
    patch_binary(BINARY.as_ref(), &newer, said, says).unwrap();
    patch_binary(&newer, &newer, &older, stage.digest()).unwrap();
    for place in 0..2 {
        assert_eq!(cluster.hosts[0].serving("gateway").await, older);
        let host = &mut cluster.hosts[place];
        host.send_sigterm();
        host.exited().await;
        // With the other host still on the old binary, the first round must change nothing.
        host.binary.clone_from(&newer);
        host.run().await;
        cluster.balanced("merge-queue", 2).await;
    }
    for host in &cluster.hosts {
        until("the upgrade", async || host.serving("gateway").await != older).await;
        assert!(host.stage("gateway").await.probation.is_some());
        assert_has(host.try_land("q", &["a", "a"], 0).await.unwrap_err().message(), "ONCE");
    }
}

#[tokio::test]
async fn a_host_with_stale_files_undoes_nothing() {
    let Some(mut cluster) = Cluster::on(Kind::Postgres).await else { return };
    let (fresh, stale) = (Probe::new(), Probe::new());
    for probe in [&fresh, &stale] {
        cluster.add(&format!("{LONG_LEASE}{}", probe.config())).args = vec!["--pipeline", "probe"];
    }
    cluster.run().await;
    cluster.balanced("probe", 2).await;
    let restart = async |host: &mut Daemon| {
        host.send_sigterm();
        host.exited().await;
        host.run().await;
    };
    let older = cluster.hosts[1].serving("first").await;
    fs::write(fresh.path("first.wasm"), variant("new")).unwrap();
    until("the deploy", async || cluster.hosts[1].serving("first").await != older).await;
    cluster.hosts[0].ok("reload").await;
    restart(&mut cluster.hosts[1]).await;
    cluster.balanced("probe", 2).await;
    assert_eq!(cluster.hosts[1].served_by("p").await, "new");

    // It would deliver past the inserted stage, so it runs no scope at all.
    let guard = "[stages.third]\nbefore = 'first'\nwrites = ['third/']\ncapabilities = ['git']\nconsumes = ['work']";
    let _fresh = fresh.with(guard);
    cluster.balanced("probe", 1).await;
    assert_has(&cluster.hosts[0].refused("reload").await, "give every host the same files");
    restart(&mut cluster.hosts[1]).await;
    assert_has(&cluster.hosts[1].ok("hosts").await, "0, standing aside");
    for scope in scopes() {
        cluster.hosts[1].scope = scope;
        cluster.hosts[1].served_by("p").await;
        assert_eq!(cluster.hosts[1].handled("third", 1).await, ["task"]);
    }
    let _stale = stale.with(guard);
    cluster.balanced("probe", 2).await;
}

#[tokio::test]
async fn wiring_that_comes_with_a_restart_waits_for_every_host() {
    let old = Probe::new();
    let new = Probe::new()
        .with("[stages.third]\nconsumes = ['work']\nwrites = ['third/']\ncapabilities = ['git']");
    let Some(mut cluster) = Cluster::of_probe(Kind::Postgres, &old, 2, LONG_LEASE).await else {
        return;
    };
    let config = format!("database = '{}'\n{LONG_LEASE}{}", cluster.database.url(), new.config());
    cluster.hosts[0].restart_with(&config).await;
    cluster.hosts[0].served_by("p").await;
    assert_eq!(cluster.shares("probe").await, [64]);
    cluster.hosts[1].restart_with(&config).await;
    cluster.balanced("probe", 2).await;
    cluster.hosts[0].publish("probe work p", json!({ "name": "new" })).await;
    assert_eq!(cluster.hosts[0].handled("third", 1).await, ["new"]);
}

#[tokio::test]
async fn hosts_that_advertise_one_address_are_told_so() {
    let (Some(mut cluster), probe) = (Cluster::on(Kind::Postgres).await, Probe::new()) else {
        return;
    };
    cluster.add(&format!("{SHORT_LEASE}{}", probe.config())).run().await;
    let advertise = format!("advertise = '{}'\n", cluster.hosts[0].address());
    cluster.add(&format!("{advertise}{SHORT_LEASE}{}", probe.config())).run().await;
    cluster.balanced("probe", 2).await;
    let host = &cluster.hosts[0];
    let publishes = scopes().map(|scope| async move {
        let request = PublishRequest { scope, ..host.message("probe work p", &json!({})) };
        host.client.admin().publish(request).await.err()
    });
    let refusal = futures::future::join_all(publishes).await.into_iter().flatten().next().unwrap();
    assert_has(refusal.message(), "set `advertise` on each host");
}
