//! Repeated, lost and dead-lettered messages, and stages that are broken or lie.

use serde_json::json;

use crate::support::*;

/// A daemon whose queue is named for how the saboteur behaves in place of `stage`.
async fn with_saboteur(behaviour: &str, pipeline: &str, stage: &str) -> (Daemon, String) {
    let sound = format!("[queues.{behaviour}]\nfake = true\n");
    let mut daemon = Daemon::start(&format!("{sound}{}", sabotaged(pipeline, stage))).await;
    daemon.scope = behaviour.to_owned();
    (daemon, sound)
}

#[tokio::test]
async fn s26_repeated_messages_change_nothing() {
    let ci = Ci::new();
    let daemon = Daemon::start(&ci.fake_queue()).await;
    let a = daemon.land("a").await;
    ci.build("a").await;
    for topic in ["start", "validate", "batch"] {
        daemon
            .publish(&format!("merge-queue {topic} q again"), json!({ "id": a, "queue": "q" }))
            .await;
    }
    for topic in ["dependency-analysis", "build", "submitqueue-land", "conclude"] {
        daemon
            .publish(
                &format!("merge-queue {topic} q again"),
                json!({ "id": "q/batch/1", "queue": "q" }),
            )
            .await;
    }
    for (topic, id) in [("merge-conflict-check-signal", "q/1"), ("merge-signal", "q/batch/1")] {
        daemon
            .publish(
                &format!("merge-queue {topic} q again"),
                json!({ "id": id, "queue_name": "q", "outcome": "FAILED" }),
            )
            .await;
    }
    daemon.quiet().await;
    ci.pass("a").await;
    daemon.lands(&a).await;
    assert_eq!((daemon.count(&a, "batching").await, daemon.count(&a, "batched").await), (1, 1));
    assert_eq!((daemon.messages("runway", "runway-merge").await.len(), ci.builds().len()), (1, 1));
}

#[tokio::test]
async fn s27_a_lost_wake_up_is_made_good_by_the_next() {
    let mut daemon = Daemon::start(FAKE).await;
    daemon.pause("speculate").await;
    let a = daemon.land("a").await;
    daemon.shows(&a, "batched").await;
    daemon.kill();
    daemon.sql("DELETE FROM deliveries WHERE stage = 'speculate'").await;
    daemon.run().await;
    daemon.resume("speculate").await;
    daemon.quiet().await;
    assert_eq!(daemon.status(&a).await, "batched");
    let b = daemon.land("b").await;
    daemon.lands(&a).await;
    daemon.lands(&b).await;
}

#[tokio::test]
async fn s28_a_fault_of_the_request_ends_it_and_frees_those_behind() {
    let daemon =
        Daemon::start(&format!("{FAKE}budget = 1\n[queues.r]\nfake = true\nfail_analysis = true"))
            .await;
    for (queue, marker, topic) in [
        ("q", "provider-error", "validate"),
        ("q", "trigger-error", "build"),
        ("q", "build-error", "buildsignal"),
        ("r", "none", "dependency-analysis"),
    ] {
        let request = daemon.try_land(queue, &[&format!("a?sq-fake={marker}")], 0).await.unwrap();
        let behind = daemon.land("b").await;
        let summary = daemon.ends_as(&request, "error").await;
        assert_has(&summary.last_error, "was told to fail");
        assert_eq!(
            (&*summary.metadata["dlq.original_topic"], &*summary.metadata["dlq.failure_count"]),
            (topic, "1")
        );
        daemon.lands(&behind).await;
    }
    assert_eq!(daemon.dead_letters().await.len(), 4, "reconciling keeps the dead letters");
}

/// The scheduler's word is no proof, so the batch that its dead letter names is not failed for it.
#[tokio::test]
async fn s29_a_dead_letter_of_the_scheduler_wakes_the_queue_and_blames_nobody() {
    let (mut daemon, sound) = with_saboteur("reject", "merge-queue", "speculate").await;
    daemon.pause("reconciler").await;
    let [y, x] = daemon.land_each(["y", "x"]).await;
    assert_eq!(
        daemon.dead_letters().await[0]["subjects"],
        json!([{ "type": "batch", "id": "reject/batch/1" }])
    );
    daemon.restart_with(&sound).await;
    daemon.quiet().await;
    assert_eq!(daemon.status(&x).await, "batched");
    daemon.resume("reconciler").await;
    daemon.lands(&x).await;
    daemon.lands(&y).await;
}

#[tokio::test]
async fn s30_runways_reason_ends_the_request() {
    let daemon = Daemon::start(FAKE).await;
    daemon.pause("runway-merge").await;
    let a = daemon.land("a").await;
    daemon.parked_at("runway-merge").await;
    let result =
        json!({ "id": "q/batch/1", "queue_name": "q", "outcome": "FAILED", "reason": "no room" });
    daemon.publish("runway merge-signal q", result).await;
    assert_eq!(daemon.fails(&a).await, "no room");
    assert_eq!(
        daemon.messages("merge-queue", "conclude").await[0].metadata["failure_reason"],
        "no room"
    );
}

#[tokio::test]
async fn a_message_that_names_nothing_or_another_queue_ends_no_request() {
    let ci = Ci::new();
    let daemon = Daemon::start(&ci.fake_queue()).await;
    let a = daemon.land("a").await;
    for (topic, id, queue) in [
        ("validate", "q/9", "q"),
        ("start", "q/2", "q"),
        ("cancel", "q/1", "r"),
        ("build", "q/batch/1", ""),
    ] {
        daemon
            .publish(&format!("merge-queue {topic} q"), json!({ "id": id, "queue": queue }))
            .await;
    }
    daemon.publish("merge-queue hook q", json!({ "id": "no-source" })).await;
    assert_eq!(daemon.dead_letters().await.len(), 5);
    ci.passing(daemon.lands(&a)).await;
}

#[tokio::test]
async fn a_dead_lettered_start_ends_its_request() {
    let (daemon, _) = with_saboteur("reject", "merge-queue", "start").await;
    let summary = daemon.ends_as(&daemon.land("a").await, "error").await;
    assert_eq!(summary.last_error, "told to reject");
    assert_eq!(
        (&*summary.metadata["dlq.subject.batch"], &*summary.metadata["dlq.detail.cause.code"]),
        ("reject/batch/1", "7")
    );
}

#[tokio::test]
async fn a_request_that_was_pushed_lands_whatever_is_dead_lettered_afterwards() {
    for stage in ["landsignal", "conclude"] {
        let (daemon, _) = with_saboteur("reject", "merge-queue", stage).await;
        daemon.lands(&daemon.land("a").await).await;
        assert_eq!(daemon.dead_letters().await[0]["stage"], stage);
    }
}

#[tokio::test]
async fn a_stage_that_traps_holds_the_queue_visibly_and_ends_nothing() {
    let (mut daemon, sound) = with_saboteur("trap", "merge-queue", "speculate").await;
    let [a, b] = daemon.land_each(["a", "b"]).await;
    until("more attempts than a stage usually gets", async || daemon.log().contains("attempt=4"))
        .await;
    assert_has(&daemon.cli(&["status", &a]).await.stdout, "told to trap");
    daemon.cancel(&b, "").await;
    daemon.ends_as(&b, "cancelled").await;
    daemon.restart_with(&sound).await;
    daemon.lands(&a).await;
    assert!(daemon.dead_letters().await.is_empty());
}

#[tokio::test]
async fn a_queue_that_leaves_the_configuration_keeps_its_requests() {
    let mut daemon = Daemon::start(FAKE).await;
    daemon.pause("validate").await;
    let a = daemon.land("a").await;
    daemon.parked_at("validate").await;
    daemon.restart_with("").await;
    daemon.resume("validate").await;
    assert_has(&daemon.retrying("validate").await, "has no [queues.q]");
    daemon.restart_with(FAKE).await;
    daemon.lands(&a).await;
}

#[tokio::test]
async fn a_lying_scheduler_can_neither_land_a_bad_change_nor_blame_a_good_one() {
    let repo = Repo::new();
    let config = repo.tested_queue().replace("queues.q", "queues.lie")
        + &sabotaged("merge-queue", "speculate");
    let mut daemon = Daemon::start(&config).await;
    daemon.scope = "lie".into();
    let uris = ["before", "bad", "after"].map(|name| repo.branch(name, &[&format!("{name}=1")]));
    daemon.pause("speculate").await;
    let [before, bad, after] = daemon.land_each([&uris[0], &uris[1], &uris[2]]).await;
    daemon.shows(&after, "batched").await;
    daemon.resume("speculate").await;
    daemon.lands(&before).await;
    daemon.fails(&bad).await;
    daemon.lands(&after).await;
    assert_eq!(repo.log("%s"), ["before=1", "after=1"]);
}
