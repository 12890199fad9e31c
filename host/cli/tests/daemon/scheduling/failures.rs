//! Failures that are not the change's: flakes, and a red branch.

use crate::support::*;

#[tokio::test]
async fn a_flake_is_tried_again() {
    let (daemon, ci) = with_ci("retries = 2").await;
    let a = daemon.land("a").await;
    ci.fail("a").await;
    daemon.waits_for(&a, "another try").await;
    ci.pass("a").await;
    daemon.lands(&a).await;
    assert_eq!(ci.builds().len(), 2);
}

#[tokio::test]
async fn a_change_that_keeps_failing_gets_no_more_tries_than_the_limit() {
    let (daemon, ci) = with_ci("retries = 1\nmax_batch = 8").await;
    let a = daemon.land("a").await;
    ci.fail("a").await;
    ci.fail("a").await;
    assert_has(&ci.passing(daemon.fails(&a)).await, "the result is 1");
    assert_eq!(ci.builds().len(), 2);
}

#[tokio::test]
async fn a_later_pass_clears_an_earlier_failure() {
    let (daemon, ci) = with_ci("retries = 2\nmax_batch = 8\nbudget = 8").await;
    let a = daemon.land("a").await;
    let alone = ci.build("a").await;
    let b = daemon.land("b").await;
    let together = ci.build("a+b").await;
    alone.end(1);
    daemon.waits_for(&a, "another try").await;
    together.end(0);
    for request in [&a, &b] {
        assert_eq!(daemon.lands(request).await.metadata["batch_id"], "q/batch/2");
    }
}

#[tokio::test]
async fn a_suspect_does_not_hold_up_those_behind_it() {
    let (daemon, ci) = with_ci("retries = 2\nmax_batch = 8").await;
    let [a, b] = daemon.land_each(["a", "b"]).await;
    let without = ci.build("b").await;
    ci.fail("a").await;
    daemon.waits_for(&a, "another try").await;
    without.end(0);
    daemon.lands(&b).await;
    ci.passing(daemon.lands(&a)).await;
}

#[tokio::test]
async fn a_red_branch_blames_nobody_and_lets_a_fix_through() {
    for (settings, is_queued) in [
        ("window = 2", true),
        ("max_batch = 8\nretries = 1", true),
        ("lanes = 'file'", true),
        ("lanes = 'file'", false),
    ] {
        let repo = Repo::new();
        let daemon = Daemon::start(&(repo.tested_queue() + settings)).await;
        daemon.lands(&daemon.land(&repo.branch("first", &["first=1"])).await).await;
        repo.branch("main", &["bad=1"]);
        let [a, b] = ["a", "b"].map(|name| repo.branch(name, &[&format!("{name}=1")]));
        let [a, b] = daemon.land_each([&a, &b]).await;
        assert_has(&daemon.notice().await, "the branch alone fails its build");
        daemon.waits_for(&a, "a fix").await;

        repo.branch("fix", &[]);
        repo.work(&["revert", "--no-edit", "HEAD"]);
        if is_queued {
            daemon.lands(&daemon.land(&repo.push("fix")).await).await;
        } else {
            repo.push("main");
        }
        daemon.lands(&a).await;
        daemon.lands(&b).await;
        assert_eq!(daemon.explain().await.notices, [""; 0], "{settings}");
        daemon.fails(&daemon.land(&repo.branch("again", &["bad=2"])).await).await;
    }
}

#[tokio::test]
async fn a_branch_that_breaks_and_heals_by_itself_blames_nobody() {
    let (daemon, ci) = with_ci("").await;
    ci.passing(daemon.lands(&daemon.land("just-before").await)).await;
    ci.set_red(true);
    let a = daemon.land("a").await;
    ci.fail("a").await;
    daemon.waits_for(&a, "a fix").await;
    assert_has(&daemon.ok("status").await, "waiting: the branch alone fails its build");
    ci.set_red(false);
    ci.pass("a").await;
    daemon.lands(&a).await;
}
