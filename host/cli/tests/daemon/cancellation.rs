//! Cancelling a request, at each point of its way.

use crate::support::*;

#[tokio::test]
async fn s22_a_request_cancelled_during_its_check_goes_no_further() {
    let daemon = Daemon::start(FAKE).await;
    daemon.pause("runway-check").await;
    let a = daemon.land("a").await;
    daemon.parked_at("runway-check").await;
    daemon.cancel(&a, "changed my mind").await;
    daemon.resume("runway-check").await;
    assert_eq!(daemon.ends_as(&a, "cancelled").await.metadata["reason"], "changed my mind");
    daemon.quiet().await;
    assert_eq!(
        daemon.story(&a).await,
        ["accepted", "started", "validating", "cancelling", "cancelled"]
    );
}

#[tokio::test]
async fn s23_a_cancelled_build_is_stopped_and_its_dependents_go_on() {
    let ci = Ci::new();
    let daemon = Daemon::start(&ci.fake_queue()).await;
    ci.linger();
    let [a, b] = daemon.land_each(["a", "b"]).await;
    let build = ci.build("a").await;
    daemon.cancel(&a, "").await;
    build.asked_to_stop().await;
    assert_eq!(daemon.status(&a).await, "cancelling");
    build.end(0);
    daemon.ends_as(&a, "cancelled").await;
    ci.pass("b").await;
    daemon.lands(&b).await;
}

#[tokio::test]
async fn s24_a_cancel_is_too_late_for_a_landing() {
    let daemon = Daemon::start(FAKE).await;
    daemon.pause("runway-merge").await;
    let a = daemon.land("a").await;
    daemon.parked_at("runway-merge").await;
    daemon.cancel(&a, "").await;
    daemon.quiet().await;
    daemon.resume("runway-merge").await;
    daemon.lands(&a).await;
}

#[tokio::test]
async fn s25_cancelling_a_landed_request_changes_nothing() {
    let daemon = Daemon::start(FAKE).await;
    let a = daemon.land("a").await;
    daemon.lands(&a).await;
    daemon.cancel(&a, "").await;
    daemon.cancel(&a, "again").await;
    daemon.quiet().await;
    assert_eq!(daemon.status(&a).await, "landed");
}

#[tokio::test]
async fn a_cancel_works_whichever_stage_is_paused() {
    let daemon = Daemon::start(FAKE).await;
    let stages = "start validate landconflictsignal batch dependency-analysis speculate build runway-compose composesignal land";
    for stage in stages.split(' ') {
        daemon.pause(stage).await;
        let request = daemon.land("a").await;
        daemon.parked_at(stage).await;
        daemon.cancel(&request, stage).await;
        assert_eq!(daemon.ends_as(&request, "cancelled").await.metadata["reason"], stage);
        daemon.resume(stage).await;
        daemon.quiet().await;
        assert_eq!(daemon.story(&request).await.pop().unwrap(), "cancelled", "{stage}");
    }
    assert_eq!(daemon.messages("runway", "runway-merge").await, []);
    assert!(daemon.dead_letters().await.is_empty());
    // No slot of the budget was lost on the way.
    assert!(
        daemon
            .sql("SELECT state_key FROM state WHERE state_key LIKE 'candidate/%'")
            .await
            .is_empty()
    );
}

#[tokio::test]
async fn a_waiting_cancel_takes_effect_when_the_landing_does_not() {
    let repo = Repo::new();
    let daemon = Daemon::start(&repo.tested_queue()).await;
    daemon.pause("runway-merge").await;
    let a = daemon.land(&repo.branch("a", &["a=1"])).await;
    daemon.parked_at("runway-merge").await;
    daemon.cancel(&a, "").await;
    daemon.quiet().await;
    repo.branch("main", &["outside=1"]);
    daemon.resume("runway-merge").await;
    daemon.ends_as(&a, "cancelled").await;
    assert_eq!(repo.files(), ["outside", "shared"]);
}
