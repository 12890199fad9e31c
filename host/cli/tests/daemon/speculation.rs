//! Which builds run, and what their results decide.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn s09_a_request_goes_through_each_status_once() {
    let daemon = Daemon::start(FAKE).await;
    let a = daemon.land("a").await;
    assert_eq!(daemon.lands(&a).await.metadata["batch_id"], "q/batch/1");
    let story = "accepted started validating validated batching batched speculating building built speculated landing landed";
    assert_eq!(daemon.story(&a).await.join(" "), story);
    assert!(daemon.dead_letters().await.is_empty());

    let events = daemon.payloads("merge-queue", "hook").await;
    assert_eq!(
        events.iter().map(|event| &event["type"]).collect::<Vec<_>>(),
        ["request.received", "request.landed"]
    );
    assert_eq!(events[1]["id"], "submitqueue/request.landed/q/1/4");
    assert_eq!(
        events[1]["payload"],
        json!({ "queue": "q", "request_id": "q/1", "change_uri": "a" })
    );
}

#[tokio::test]
async fn s10_a_red_build_ends_its_request() {
    let daemon = Daemon::start(FAKE).await;
    let a = daemon.land("a?sq-fake=build-fail").await;
    assert_has(&daemon.fails(&a).await, "failed with exit code 1");
    assert_eq!((daemon.count(&a, "building").await, daemon.count(&a, "built").await), (1, 0));
    assert_eq!(daemon.messages("runway", "runway-merge").await, []);
    let concluded = daemon.messages("merge-queue", "conclude").await.pop().unwrap();
    assert_has(&concluded.metadata["failure_reason"], "failed with exit code 1");
}

#[tokio::test]
async fn s11_a_conflict_ends_its_request_before_any_build() {
    let daemon = Daemon::start(FAKE).await;
    let a = daemon.land("a?sq-fake=merge-conflict").await;
    assert_has(&daemon.fails(&a).await, "conflict");
    assert_eq!(daemon.story(&a).await, ["accepted", "started", "validating", "error"]);
    assert!(daemon.dead_letters().await.is_empty());
}

#[tokio::test]
async fn s12_a_change_is_in_the_queue_only_once() {
    let (daemon, ci) = with_ci("").await;
    let a = daemon.land("a").await;
    let b = daemon.land_as(Default::default(), &["other", "a"]).await;
    assert_has(&daemon.fails(&b).await, "already queued as q/1");
    ci.passing(daemon.lands(&a)).await;
    ci.passing(daemon.lands(&daemon.land("a").await)).await;
}

#[tokio::test]
async fn s13_a_dependent_follows_its_base_without_another_build() {
    let (daemon, ci) = with_ci("budget = 2").await;
    daemon.pause("runway-merge").await;
    let [a, b] = daemon.land_each(["a", "b"]).await;
    ci.build("a+b").await;
    ci.pass("a").await;
    daemon.parked_at("runway-merge").await;
    ci.pass("a+b").await;
    daemon.shows(&b, "waiting").await;
    daemon.resume("runway-merge").await;
    daemon.lands(&a).await;
    daemon.lands(&b).await;
    assert_eq!(ci.builds().len(), 2);
}

#[tokio::test]
async fn s14_a_pass_on_a_failed_base_is_invalidated() {
    let (daemon, ci) = with_ci("").await;
    let [a, b] = daemon.land_each(["a", "b"]).await;
    ci.pass("a+b").await;
    daemon.shows(&b, "waiting").await;
    ci.fail("a").await;
    daemon.fails(&a).await;
    daemon.shows(&b, "invalidated").await;
    assert_eq!(daemon.status(&b).await, "speculating");
    ci.pass("b").await;
    daemon.lands(&b).await;
    for once in ["speculating", "speculated", "waiting", "invalidated"] {
        assert_eq!(daemon.count(&b, once).await, 1, "{once}");
    }
}

#[tokio::test]
async fn s15_a_pass_without_an_unsettled_dependency_is_not_enough() {
    let (daemon, ci) = with_ci("").await;
    let [a, b] = daemon.land_each(["a", "b"]).await;
    ci.pass("b").await;
    daemon.shows(&b, "waiting").await;
    for _ in 0..3 {
        daemon.publish("merge-queue speculate q", json!({ "id": "q/batch/2", "queue": "q" })).await;
        daemon.quiet().await;
    }
    let with_a = ci.build("a+b").await;
    ci.pass("a").await;
    daemon.lands(&a).await;
    daemon.quiet().await;
    assert_eq!(daemon.status(&b).await, "speculating");
    with_a.end(0);
    daemon.lands(&b).await;
}

#[tokio::test]
async fn s16_a_request_that_passes_either_way_lands_ahead() {
    let (daemon, ci) = with_ci("").await;
    let [a, b] = daemon.land_each(["a", "b"]).await;
    let outdated = ci.build("a").await;
    ci.pass("a+b").await;
    ci.pass("b").await;
    daemon.lands(&b).await;
    assert_eq!(daemon.status(&a).await, "speculating");
    // What it was building is no longer what it would land as.
    outdated.asked_to_stop().await;
    ci.passing(daemon.lands(&a)).await;
}

#[tokio::test]
async fn s17_red_builds_blame_nobody_while_a_dependency_is_unsettled() {
    let (daemon, ci) = with_ci("").await;
    let [a, b] = daemon.land_each(["a", "b"]).await;
    ci.fail("a+b").await;
    ci.fail("b").await;
    until("both results", async || daemon.stage("buildsignal").await.pending == 1).await;
    daemon.quiet().await;
    assert_eq!(daemon.status(&b).await, "speculating");
    ci.pass("a").await;
    daemon.lands(&a).await;
    assert_has(&daemon.fails(&b).await, "the result is 1");
    assert_eq!(ci.builds().len(), 3);
}

#[tokio::test]
async fn s18_no_more_builds_run_than_the_budget_allows() {
    let (daemon, ci) = with_ci("budget = 2").await;
    let requests = daemon.land_each(["a", "b", "c", "d", "e", "f"]).await;
    daemon.quiet().await;
    ci.build("a").await;
    ci.build("a+b").await;
    assert_eq!((daemon.stage("buildsignal").await.pending, ci.builds().len()), (2, 2));
    for request in &requests {
        ci.passing(until("a landing", async || {
            assert!(daemon.stage("buildsignal").await.held <= 2);
            daemon.status(request).await == "landed"
        }))
        .await;
    }
}

#[tokio::test]
async fn s19_lanes_let_independent_changes_pass_each_other() {
    for (lanes, sibling_waits) in [("file", false), ("directory", true)] {
        let (daemon, ci) = with_ci(&format!("lanes = '{lanes}'\nbudget = 16")).await;
        let [a, b, c] =
            daemon.land_each(["a?sq-files=x/1", "b?sq-files=y/1", "c?sq-files=x%2F1"]).await;
        let on_a = ci.build("a+c").await;
        ci.pass("b").await;
        daemon.lands(&b).await;

        let sibling = daemon.land("sibling?sq-files=x/2").await;
        ci.pass(if sibling_waits { "a+c+sibling" } else { "sibling" }).await;
        daemon.shows(&sibling, if sibling_waits { "waiting" } else { "landed" }).await;
        // Their results survive the branch moving in other lanes.
        on_a.end(0);
        ci.pass("a").await;
        daemon.lands(&a).await;
        daemon.lands(&c).await;
        assert_eq!(daemon.count(&a, "building").await, 1);
    }
}

#[tokio::test]
async fn s20_a_failing_scorer_fails_no_request() {
    let daemon = Daemon::start(FAKE).await;
    daemon.pause("speculate").await;
    let [a, b] = daemon.land_each(["a?sq-fake=score-error", "b"]).await;
    daemon.shows(&b, "batched").await;
    daemon.resume("speculate").await;
    daemon.lands(&a).await;
    daemon.lands(&b).await;
}

#[tokio::test]
async fn s21_queues_share_a_runner_and_nothing_else() {
    let (daemon, ci) = with_ci("[queues.r]\nfake = true\nbuild = 'test'").await;
    let a = daemon.land("a").await;
    assert_eq!(ci.build("a").await.queue, "q");
    daemon.pause_in("land", "q", "").await;
    let b = daemon.try_land("r", &["b"], 0).await.unwrap();
    assert_eq!(ci.build("b").await.queue, "r");
    ci.pass("a").await;
    ci.passing(daemon.lands(&b)).await;
    daemon.parked_at("land").await;
    assert_eq!(daemon.status(&a).await, "speculating");
}

#[tokio::test]
async fn a_batch_of_three_lands_as_one_merge_with_a_step_for_each() {
    let (daemon, ci) = with_ci("max_batch = 3").await;
    let requests = daemon.land_each(["a", "b", "c"]).await;
    let alone = ci.build("a").await;
    ci.pass("a+b+c").await;
    for request in &requests {
        assert_eq!(daemon.lands(request).await.metadata["batch_id"], "q/batch/3");
    }
    alone.asked_to_stop().await;
    let [merge] = &daemon.payloads("runway", "runway-merge").await[..] else {
        panic!("not one merge")
    };
    let step =
        |id, uri| json!({ "step_id": id, "change": { "uris": [uri] }, "strategy": "REBASE" });
    assert_eq!(
        (&merge["id"], &merge["steps"]),
        (&json!("q/batch/3"), &json!([step("q/1", "a"), step("q/2", "b"), step("q/3", "c")]))
    );
}

#[tokio::test]
async fn the_scorer_decides_what_is_built_ahead() {
    for (score, second) in [(0.9, "a+b"), (0.1, "b")] {
        let scorer =
            format!("scorer = {{ type = 'heuristic', buckets = [{{ score = {score} }}] }}");
        let (daemon, ci) = with_ci(&format!("budget = 2\n{scorer}")).await;
        daemon.land_each(["a", "b"]).await;
        ci.build(second).await;
        ci.build("a").await;
        assert_eq!(ci.builds().len(), 2);
    }
}

#[tokio::test]
async fn requests_beyond_the_window_wait_their_turn() {
    let (daemon, ci) = with_ci("window = 1").await;
    let [a, b] = daemon.land_each(["a", "b"]).await;
    daemon.quiet().await;
    assert_eq!(
        (daemon.status(&a).await, daemon.status(&b).await),
        ("speculating".into(), "batched".into())
    );
    ci.passing(daemon.lands(&b)).await;
}
