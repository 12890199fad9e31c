//! Priorities, pauses, drains and freezes, and what `status` says of them.

use serde_json::Value;

use crate::support::*;

#[tokio::test]
async fn a_hotfix_goes_first_and_restarts_only_its_own_lanes() {
    let (daemon, ci) = with_ci("budget = 2\nlanes = 'file'").await;
    let [a, b] = daemon.land_each(["a?sq-files=x", "b?sq-files=y"]).await;
    let in_its_way = ci.build("a").await;
    ci.build("b").await;
    let hotfix = daemon.land_with("--uri hot?sq-files=x --priority hotfix").await;
    in_its_way.asked_to_stop().await;
    ci.pass("hot").await;
    daemon.lands(&hotfix).await;
    ci.passing(daemon.lands(&a)).await;
    ci.passing(daemon.lands(&b)).await;
    assert_eq!(daemon.count(&b, "building").await, 1);
}

#[tokio::test]
async fn a_high_priority_passes_those_waiting_even_beyond_the_window_and_restarts_nothing() {
    let (daemon, ci) = with_ci("budget = 1\nwindow = 2").await;
    let [a, ..] = daemon.land_each(["a", "b", "c", "d"]).await;
    let running = ci.build("a").await;
    let high = daemon.land_with("--uri high --priority high").await;
    daemon.waits_for(&high, "a free slot").await;
    // Or `a` could land first, and the next build would be of `high` alone.
    daemon.pause("land").await;
    running.end(0);
    ci.pass("a+high").await;
    daemon.resume("land").await;
    daemon.lands(&a).await;
    daemon.lands(&high).await;
    assert_eq!(daemon.status("q/2").await, "speculating");
}

#[tokio::test]
async fn a_pause_outlasts_a_restart_and_keeps_the_order() {
    let repo = Repo::new();
    let mut daemon = Daemon::start(&repo.tested_queue()).await;
    assert_has(&daemon.ok("queue pause --reason release").await, "q is paused");
    let uris = ["a", "b", "c"].map(|name| repo.branch(name, &[&format!("{name}=1")]));
    let [a, b, c] = daemon.land_each(uris.each_ref().map(String::as_str)).await;
    daemon.kill();
    daemon.run().await;
    daemon.waits_for(&c, "resumed").await;
    daemon.cancel(&b, "").await;
    daemon.ends_as(&b, "cancelled").await;
    assert_has(&daemon.ok(&format!("status {a}")).await, "the queue is paused: release");
    assert_eq!(daemon.count(&a, "building").await, 0);
    daemon.ok("queue resume").await;
    daemon.lands(&c).await;
    assert_eq!(repo.log("%s"), ["a=1", "c=1"]);
}

#[tokio::test]
async fn a_drain_refuses_new_requests_and_finishes_the_rest() {
    let (daemon, ci) = with_ci("").await;
    let a = daemon.land("a").await;
    daemon.ok("queue drain --reason moving").await;
    assert_has(&daemon.refused("land --uri b").await, "the queue is draining (moving)");
    daemon
        .publish("merge-queue order q", serde_json::json!({ "queue": "q", "uri": "labelled" }))
        .await;
    ci.passing(daemon.lands(&a)).await;
    assert_has(&daemon.fails("q/2").await, "the queue is draining");
    daemon.ok("queue resume").await;
    ci.passing(daemon.lands(&daemon.land("b").await)).await;
    assert_has(&daemon.refused("queue drain --queue nope").await, "there is no queue");
}

#[tokio::test]
async fn a_freeze_lets_only_a_hotfix_land_and_keeps_the_order() {
    let repo = Repo::new();
    let freeze = "freezes = [{ from = '2020-01-01', until = '2999-01-01 09:00', zone = 'Asia/Tokyo', reason = 'launch' }]";
    let daemon = Daemon::start(&(repo.tested_queue() + freeze)).await;
    let uris = ["a", "b", "hot"].map(|name| repo.branch(name, &[&format!("{name}=1")]));
    let [_, b] = daemon.land_each([&uris[0], &uris[1]]).await;
    daemon.waits_for(&b, "the freeze").await;
    assert_eq!(daemon.notice().await, "the queue is frozen until Tue 2999-01-01 09:00 JST: launch");
    daemon.lands(&daemon.land_with("hot --priority hotfix").await).await;
    daemon.waits_for(&b, "the freeze").await;
    daemon.configure(&repo.tested_queue());
    daemon.ok("reload").await;
    daemon.lands(&b).await;
    assert_eq!(repo.log("%s"), ["hot=1", "a=1", "b=1"]);
}

#[tokio::test]
async fn status_says_what_each_request_waits_for_and_when_it_may_land() {
    let (daemon, ci) = with_ci("budget = 2").await;
    ci.passing(daemon.lands(&daemon.land("timed").await)).await;
    let [a, b, c] = daemon.land_each(["a", "b", "c"]).await;
    let own = ci.build("a").await;
    ci.build("a+b").await;
    daemon.waits_for(&c, "a free slot").await;
    let status: Value = daemon.ok("status --json").await.parse().unwrap();
    let times: Vec<i64> = (0..3)
        .map(|place| status["standings"][place]["likely_at_ms"].as_str().unwrap().parse().unwrap())
        .collect();
    assert!(times[0] > 0 && times.is_sorted() && times[1] < times[2], "{times:?}");

    ci.pass("a+b").await;
    daemon.waits_for(&b, &a).await;
    let text = daemon.ok(&format!("status {a}")).await;
    for part in [
        "place     1\n",
        "waits for its build\n",
        &format!("build     {} (q/2) has run for", own.id),
        "(q/2 + q/3) passed",
        "lands     in about",
    ] {
        assert_has(&text, part);
    }
    assert_has(&daemon.ok("status").await, "of 2 builds are running");
}
