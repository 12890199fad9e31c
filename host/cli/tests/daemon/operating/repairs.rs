//! Finding a stuck message and fixing it, with the command line alone.

use std::process::Stdio;

use serde_json::json;
use stagehost_api::admin::{ChangeRequest, PublishRequest};
use stagehost_testbed::Kind;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::each;
use crate::support::*;

const ONE_ATTEMPT: &str = "[retry]\nattempts = 1";

#[tokio::test]
async fn a_dead_letter_is_shown_with_its_backtrace_and_goes_back_to_its_own_stage() {
    // `third` reads the topic too, and has no trouble with it.
    let third = "[stages.third]\nconsumes = ['work']\nwrites = ['third/']\ncapabilities = ['git']\n[stages.second]";
    let probe = Probe::new().with(ONE_ATTEMPT).edit("pipeline.toml", "[stages.second]", third);
    let daemon = probe.start().await;
    daemon.deploy("trap", "--probation 0").await;
    for name in ["a", "b", "c"] {
        daemon.publish(&format!("probe work p {name}"), json!({ "name": name })).await;
    }
    assert_eq!(daemon.dead_letters().await.len(), 3);
    let counts: Vec<_> = daemon
        .stages()
        .await
        .iter()
        .filter(|own| own.pipeline == "probe")
        .map(|own| own.dead_letters)
        .collect();
    assert_eq!(counts, [3, 0, 0]);

    let offsets = each(&daemon.json("dlq list").await["messages"], "offset");
    let shown = daemon.ok(&format!("dlq show {}", offsets[0])).await;
    for part in
        ["probe/work_dlq", "\"name\": \"a\"", "in first at", "after 1 attempt", "fixture_probe::"]
    {
        assert_has(&shown, part);
    }
    assert_has(
        &daemon.refused("dlq purge other/work --stage probe/first --yes").await,
        "name one pipeline",
    );
    assert_has(&daemon.ok("dlq list --stage third").await, "no such dead letters");

    daemon.ok("stage rollback first").await;
    daemon.publish("probe work p", json!({ "name": "later" })).await;
    assert_has(&daemon.exits_with(2, "dlq requeue").await, "Requeue 3 dead letters of any topic?");
    assert_has(
        &daemon.ok(&format!("dlq purge --offset {} --yes", offsets[1])).await,
        "deleted 1 dead letter",
    );
    assert_has(&daemon.ok("dlq requeue probe/work --yes").await, "requeued 2 dead letters");
    assert_eq!(daemon.handled("first", 3).await, ["later", "a", "c"]);
    assert_eq!(daemon.journal("first").await[1]["attempt"], 1);
    assert!(daemon.dead_letters().await.is_empty());
    assert_eq!(daemon.handled("third", 4).await, ["a", "b", "c", "later"]);
    assert_has(&daemon.refused(&format!("dlq show {}", offsets[0])).await, "no such message");
}

#[tokio::test]
async fn one_that_cannot_be_decoded_stays_and_says_why() {
    let probe = Probe::new();
    let mut daemon = probe.start().await;
    daemon.inject("probe work p", "'not json'").await;
    assert_eq!(daemon.dead_letters().await.len(), 1);
    assert_has(
        &daemon.refused("dlq requeue --yes").await,
        "its payload is not valid JSON for probe.Task",
    );
    assert_has(&daemon.ok("dlq purge --yes").await, "deleted 1 dead letter");
}

#[tokio::test]
async fn lag_points_at_a_stuck_message_and_a_purge_frees_its_partition() {
    let probe = Probe::new().with("[retry]\nattempts = 'unlimited'\nfirst = '1h'\nlongest = '1h'");
    let daemon = probe.start().await;
    daemon.publish("probe work p poison", json!({ "name": "poison", "retry": "cannot do" })).await;
    daemon.publish("probe work p", json!({ "name": "behind" })).await;
    daemon.retrying("first").await;
    let lag = daemon.json("topic lag --stage first").await["lags"][0].take();
    assert_eq!(
        (&lag["partition"], &lag["pending"], &lag["wait"]["failures"]),
        (&json!("p"), &json!("2"), &json!(1))
    );
    let offset = lag["oldest_offset"].as_str().unwrap();
    assert_has(
        &daemon.ok(&format!("topic peek probe/work --offset {offset}")).await,
        "first, failed 1 time, again in 59m",
    );
    let stats = daemon.json("topic stats probe/work").await;
    assert_eq!(
        (&stats["topic"]["stored"], &stats["topic"]["pending"], &stats["partitions"]),
        (&json!("2"), &json!("2"), &json!("1"))
    );

    assert_has(
        &daemon.ok(&format!("topic purge probe/work --offset {offset} --yes")).await,
        "deleted 1 message",
    );
    assert_eq!(daemon.handled("first", 1).await, ["behind"]);
    daemon.publish("probe work p poison", json!({ "name": "mended" })).await;
    assert_eq!(daemon.handled("first", 2).await, ["behind", "mended"], "its id is free again");
    assert_has(&daemon.ok("topic lag").await, "Nothing is waiting");

    let delayed =
        PublishRequest { delay_ms: 3_600_000, ..daemon.message("probe work p", &json!({})) };
    daemon.client.admin().publish(delayed).await.unwrap();
    assert_eq!(
        daemon.cli(&["topic", "purge", "probe/work", "--partition", "", "--yes"]).await.code,
        2
    );
    assert_has(&daemon.ok("topic purge probe/work --yes").await, "deleted 3 messages");
    assert_eq!(daemon.sql("SELECT seq FROM messages UNION SELECT seq FROM inbox").await, [""; 0]);
}

#[tokio::test]
async fn a_message_that_is_purged_in_mid_delivery_commits_nothing() {
    let probe = Probe::new();
    let daemon = Daemon::with_slow_remote(&probe).await;
    daemon.publish("probe work waits", json!({ "name": "behind" })).await;
    let offset = each(&daemon.json("topic peek probe/work").await["messages"], "offset").remove(0);
    daemon.ok(&format!("topic purge probe/work --offset {offset} --yes")).await;
    assert_eq!(daemon.handled("first", 1).await, ["behind"]);
    std::fs::write(daemon.path("open"), "").unwrap();
    daemon.publish("probe work waits", json!({ "name": "last", "ask": "slow" })).await;
    assert_eq!(daemon.handled("first", 2).await, ["behind", "last"]);
}

#[tokio::test]
async fn a_rewind_comes_in_order_before_what_was_waiting_and_state_shows_it() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    for name in ["a", "b", "c"] {
        daemon.publish("probe work p", json!({ "name": name })).await;
    }
    daemon.handled("first", 3).await;
    daemon.pause("first").await;
    daemon.publish("probe work p", json!({ "name": "d" })).await;
    let offset = each(&daemon.json("topic peek probe/work").await["messages"], "offset").remove(0);
    assert_has(
        &daemon.refused("topic rewind probe/work --stage second --yes").await,
        "name one of: first",
    );
    assert_has(
        &daemon.ok(&format!("topic rewind probe/work --stage first --after {offset} --yes")).await,
        "gets 3 messages again",
    );
    daemon.resume("first").await;
    assert_eq!(daemon.handled("first", 6).await, ["a", "b", "c", "b", "c", "d"]);

    assert_eq!(daemon.ok("state get probe first/count --scope q").await, "6\n");
    assert_has(&daemon.refused("state get probe first/cou --scope q").await, "there is no key");
    let scanned = daemon
        .json("state scan probe first/journal/ --scope q --start first/journal/00000005")
        .await;
    assert_eq!(
        each(&scanned["entries"], "key"),
        ["first/journal/00000005", "first/journal/00000006"]
    );
}

#[tokio::test]
async fn repairs_reach_every_host_and_take_several_steps() {
    let probe = Probe::new();
    let Some(mut cluster) = Cluster::of_probe(Kind::MariaDb, &probe, 2, LONG_LEASE).await else {
        return;
    };
    let host = &cluster.hosts[0];
    let numbers: String = (0..300).map(|number| format!("{{\"sequence\":{number}}}\n")).collect();
    std::fs::write(host.path("tasks.jsonl"), numbers).unwrap();
    for scope in 0..8 {
        host.ok(&format!("topic publish probe/work tasks.jsonl --scope s{scope}")).await;
    }
    host.quiet().await;
    assert_has(
        &host.ok("topic rewind probe/work.next --stage second --yes").await,
        "gets 2400 messages again",
    );
    let counts = "SELECT value FROM state WHERE state_key = 'second/next/default'";
    until("the second round", async || host.sql(counts).await == ["600"; 8]).await;
    assert_has(&host.ok("topic purge probe/work --yes").await, "deleted 2400 messages");
    let topics = host.json("topic list probe").await;
    let stored = each(&topics["topics"], "key").into_iter().zip(each(&topics["topics"], "stored"));
    assert_eq!(
        Vec::from_iter(stored.filter(|(_, count)| count != "0")),
        [("work.next".into(), "2400".into())]
    );

    let evict = format!("hosts evict {} --yes", cluster.hosts[1].address());
    assert_has(&host.refused(&evict).await, "still answers");
    cluster.hosts[1].kill();
    cluster.hosts[0].ok(&evict).await;
    cluster.balanced("probe", 1).await;
}

#[tokio::test]
async fn tail_shows_the_last_messages_and_then_the_new_ones() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    daemon.publish("probe work p", json!({ "name": "old" })).await;
    let mut tail = tokio::process::Command::from(command(&daemon.path("")));
    let mut tail = tail
        .args(["topic", "tail", "probe/work"])
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(tail.stdout.take().unwrap()).lines();
    assert_has(&lines.next_line().await.unwrap().unwrap(), r#"q p {"name":"old"}"#);
    daemon.publish("probe work p", json!({ "name": "new" })).await;
    assert_has(&lines.next_line().await.unwrap().unwrap(), "new");
}

#[tokio::test]
async fn retry_queues_ended_requests_again_in_their_order_and_only_once() {
    let daemon = Daemon::start(FAKE).await;
    daemon.ok("queue pause").await;
    let first = daemon.land_with("--uri a --strategy merge --priority high").await;
    let [second, third] = daemon.land_each(["b", "c"]).await;
    for request in [&second, &first] {
        daemon.cancel(request, "").await;
        daemon.ends_as(request, "cancelled").await;
    }
    assert_eq!(daemon.ok("retry q/2 q/1").await, "q/1 is queued as q/4\nq/2 is queued as q/5\n");
    let again = daemon.cli(&["retry", "q/1", &third]).await;
    assert_eq!(
        (again.code, &*again.stdout),
        (
            1,
            "q/1 is left out: it was queued again as q/4\nq/3 is left out: it is still in the queue\n"
        )
    );
    daemon.ok("queue resume").await;
    assert_eq!(daemon.lands("q/4").await.change_uris, ["a"]);
    let record = daemon.json("state get merge-queue request/000000000004").await;
    assert_eq!((&record["strategy"], &record["priority"]), (&json!("MERGE"), &json!("high")));

    daemon.fails(&daemon.land("d?sq-fake=build-fail").await).await;
    daemon.fails(&daemon.land("e?sq-fake=merge-conflict").await).await;
    assert_eq!(
        daemon.ok("retry --since 1h --matching conflict --yes").await,
        "q/7 is queued as q/8\n"
    );
}

#[tokio::test]
async fn retry_keeps_the_terms_of_a_request_that_ended_before_it_started() {
    let daemon = Daemon::start(&format!("{FAKE}strategy = 'squash'")).await;
    for (options, terms) in [
        ("--uri a", json!(["SQUASH_REBASE", null])),
        ("--uri b --strategy merge --priority high", json!(["MERGE", "high"])),
    ] {
        daemon.pause("start").await;
        let request = daemon.land_with(options).await;
        daemon.cancel(&request, "").await;
        daemon.ends_as(&request, "cancelled").await;
        daemon.resume("start").await;
        let retried = daemon.ok(&format!("retry {request}")).await;
        let number = retried.trim().rsplit('/').next().unwrap();
        daemon.lands(&format!("q/{number}")).await;
        let record = daemon.json(&format!("state get merge-queue request/{number:0>12}")).await;
        assert_eq!(json!([record["strategy"], record["priority"]]), terms);
    }
}

#[tokio::test]
async fn a_slip_of_the_hand_is_not_taken_for_success() {
    let daemon = Daemon::start(&format!("{FAKE}[queues.other]\nfake = true")).await;
    for line in [
        "dlq list --stage valdate",
        "dlq requeue --stage valdate --yes",
        "topic lag --queue othr",
        "topic purge merge-queue/log --queue othr --yes",
        "state scan merge-queue --queue othr",
    ] {
        assert_has(&daemon.refused(line).await, "did you mean");
    }

    daemon.ok("stage pause land --queue q --reason flood").await;
    daemon.ok("stage pause land --queue other --reason fire").await;
    assert_has(&daemon.exits_with(2, "stage resume land").await, "in other, fire; in q, flood");
    daemon.ok("stage resume land --yes").await;
    daemon.ok("stage pause land").await;
    assert_has(&daemon.refused("stage resume land --queue q").await, "has a wider pause");

    let publish = "topic publish merge-queue/hook [{},{}] --queue q --id same";
    assert_eq!(daemon.ok(publish).await, "published 2 messages\n");
    assert_has(&daemon.ok(publish).await, "published 0 messages, and dropped 2");

    for queue in ["q", "other"] {
        daemon
            .cli(&["land", "--uri", "a?sq-fake=merge-conflict", "--queue", queue, "--wait"])
            .await;
    }
    let asked = daemon.exits_with(2, "retry --since 1h").await;
    assert_has(&asked, "1 request of other and 1 request of q");
}

#[tokio::test]
async fn a_version_that_has_been_replaced_meanwhile_is_not_rolled_back() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    daemon.deploy("two", "--probation 0").await;
    let digest = daemon.stage("first").await.serving.unwrap().digest;
    daemon.deploy("fine", "--probation 0").await;
    let request = ChangeRequest { stages: vec!["first".into()], digest, ..Default::default() };
    let refusal = daemon.client.admin().rollback(request.clone()).await.unwrap_err();
    assert_has(refusal.message(), "has changed meanwhile");
    daemon.ok("stage rollback first").await;
    daemon.client.admin().rollback(request).await.unwrap();
}
