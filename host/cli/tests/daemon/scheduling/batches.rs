//! Skipping prefixes, bisecting and preempting.

use crate::support::*;

#[tokio::test]
async fn a_failed_batch_is_narrowed_down_and_the_rest_land_in_few_pushes() {
    let repo = Repo::new();
    let daemon = Daemon::start(&(repo.tested_queue() + "budget = 1\nmax_batch = 32")).await;
    daemon.ok("queue pause").await;
    let names = ["a", "b", "c", "d", "bad", "e", "f", "g", "h", "i", "j", "k"];
    let uris = names.map(|name| repo.branch(name, &[&format!("{name}=1")]));
    let requests = daemon.land_each(uris.each_ref().map(String::as_str)).await;
    daemon.shows(&requests[11], "speculating").await;
    daemon.ok("queue resume").await;
    for (name, request) in names.iter().zip(&requests) {
        daemon.ends_as(request, if *name == "bad" { "error" } else { "landed" }).await;
    }
    assert_eq!(repo.log("%s").len(), 11);
    assert!(repo.tips().len() <= 6, "{:?}", repo.tips());
    let builds = daemon.state("counter/build").await.remove(0).replace("counter/build=", "");
    assert!(builds.parse::<u32>().unwrap() < 12);
    assert!(!repo.files().contains(&"bad".to_owned()));
    // One that landed on another's build still leads to it.
    daemon.ok(&format!("logs {}", requests[0])).await;
}

#[tokio::test]
async fn a_fake_marker_fails_whichever_batch_holds_it() {
    let daemon = Daemon::start(&format!("{FAKE}budget = 1\nmax_batch = 8")).await;
    daemon.ok("queue pause").await;
    let [a, bad, c] = daemon.land_each(["a", "bad?sq-fake=build-fail", "c"]).await;
    daemon.shows(&c, "speculating").await;
    daemon.ok("queue resume").await;
    daemon.lands(&a).await;
    daemon.fails(&bad).await;
    daemon.lands(&c).await;
}

#[tokio::test]
async fn a_change_that_needs_the_one_ahead_is_not_blamed_for_failing_alone() {
    let (daemon, ci) = with_ci("max_batch = 8").await;
    let [a, b] = daemon.land_each(["a", "b"]).await;
    ci.fail("b").await;
    until("the failure", async || {
        daemon.explain().await.requests[1].builds.iter().any(|own| own.state == "failed")
    })
    .await;
    daemon.quiet().await;
    ci.passing(daemon.lands(&a)).await;
    ci.passing(daemon.lands(&b)).await;
}

#[tokio::test]
async fn an_unlikely_build_gives_its_slot_to_a_likely_one() {
    let (daemon, ci) = with_ci("budget = 3").await;
    daemon.land_each(["a", "b"]).await;
    let unlikely = ci.build("b").await;
    daemon.land("c").await;
    unlikely.asked_to_stop().await;
    ci.build("a+b+c").await;
    assert_eq!(ci.builds().len(), 4);
}

#[tokio::test]
async fn a_change_that_adds_nothing_vouches_for_nobody_under_it() {
    let repo = Repo::new();
    let daemon =
        Daemon::start(&(repo.tested_queue() + "budget = 1\nmax_batch = 8\nretries = 2")).await;
    daemon.ok("queue pause").await;
    let uris = [("bad", "bad=1"), ("nothing", ""), ("a", "a=1"), ("same", "a=1")];
    let uris =
        uris.map(|(name, edit)| repo.branch(name, &Vec::from_iter(edit.split_terminator(' '))));
    let [bad, rest @ ..] = daemon.land_each(uris.each_ref().map(String::as_str)).await;
    daemon.shows(&rest[2], "speculating").await;
    daemon.ok("queue resume").await;
    daemon.fails(&bad).await;
    for request in &rest {
        daemon.lands(request).await;
    }
    assert_eq!(repo.log("%s"), ["a=1"]);
}

#[tokio::test]
async fn a_landing_that_fails_with_nobody_named_is_tried_again_singly() {
    let daemon = Daemon::start(&format!("{FAKE}budget = 1\nmax_batch = 8")).await;
    daemon.ok("queue pause").await;
    daemon.pause("land").await;
    let requests = daemon.land_each(["a", "b"]).await;
    daemon.shows(&requests[1], "speculating").await;
    daemon.ok("queue resume").await;
    daemon.parked_at("land").await;
    daemon.pause("landsignal").await;
    let failure = serde_json::json!({ "id": "q/batch/2", "queue_name": "q", "outcome": "FAILED", "reason": "no" });
    daemon.publish("merge-queue merge-signal q", failure).await;
    daemon.resume("land").await;
    daemon.shows(&requests[1], "landing").await;
    daemon.resume("landsignal").await;
    for (request, batch) in requests.iter().zip(["q/batch/1", "q/batch/2"]) {
        assert_eq!(daemon.lands(request).await.metadata["batch_id"], batch);
    }
}
