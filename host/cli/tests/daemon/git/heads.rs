//! A request that does not land leaves its author's branch as it was.

use std::fs;

use serde_json::json;

use crate::runway;
use crate::support::*;

const REFUSE_TARGET: &str = r#"[ "$1" != refs/heads/main ] || { echo >>refusals; exit 1; }"#;

/// Queues two changes so that they land in one push, and returns their requests and heads.
async fn queue_batch(daemon: &Daemon, repo: &Repo, ci: &Ci) -> ([String; 2], [String; 2]) {
    let uris = ["a", "b"].map(|name| repo.branch(name, &[&format!("{name}=1")]));
    let heads = ["a", "b"].map(|name| repo.rev(name));
    let requests = daemon.land_each([&uris[0], &uris[1]]).await;
    ci.pass("a+b").await;
    (requests, heads)
}

async fn start() -> (Daemon, Repo, Ci) {
    let repo = Repo::new();
    let ci = Ci::new();
    let config = ci.command() + &repo.queue() + "update_head_branch = true\nmax_batch = 2";
    (Daemon::start(&config).await, repo, ci)
}

fn count_moves(repo: &Repo, branch: &str) -> usize {
    repo.git(&["reflog", "--format=%H", branch]).lines().count() - 1
}

#[tokio::test]
async fn refused_landing_restores_every_head() {
    let (daemon, repo, ci) = start().await;
    repo.hook("update", REFUSE_TARGET);
    let (requests, heads) = queue_batch(&daemon, &repo, &ci).await;
    daemon.held_back(&requests[1]).await;
    for request in &requests {
        daemon.cancel(request, "").await;
        daemon.ends_as(request, "cancelled").await;
    }
    assert!(count_moves(&repo, "b") >= 2);
    assert_eq!(["a", "b"].map(|name| repo.rev(name)), heads);

    repo.hook("update", "true");
    ci.passing(daemon.lands(&daemon.land_with("b").await)).await;
    assert_eq!(repo.files(), ["b", "shared"]);
}

#[tokio::test]
async fn heads_are_restored_after_a_crash_between_the_pushes() {
    for blocked_branch in ["b", "main"] {
        let (mut daemon, repo, ci) = start().await;
        let block = format!(
            r#"if [ "$1" = refs/heads/{blocked_branch} ] && [ "$2" != {zero} ] && mkdir blocked; then
                until [ -e crashed ] || [ ! -e hooks ]; do sleep 0.02; done; exit 1
            fi
            {REFUSE_TARGET}"#,
            zero = "0".repeat(40)
        );
        repo.hook("update", &block);
        let (_, heads) = queue_batch(&daemon, &repo, &ci).await;
        until("the blocked push", async || repo.path().join("blocked").exists()).await;
        assert_ne!(repo.rev("a"), heads[0]);
        daemon.kill();
        fs::write(repo.path().join("crashed"), "").unwrap();
        daemon.run().await;
        until("the heads to be restored", async || {
            repo.path().join("refusals").exists() && ["a", "b"].map(|name| repo.rev(name)) == heads
        })
        .await;
    }
}

#[tokio::test]
async fn heads_are_restored_when_another_push_wins_the_race() {
    let (daemon, repo, ci) = start().await;
    repo.branch("outside", &["outside=1"]);
    let race =
        r#"[ "$1" != refs/heads/main ] || ! mkdir raced || git update-ref refs/heads/main outside"#;
    repo.hook("update", race);
    let (requests, heads) = queue_batch(&daemon, &repo, &ci).await;
    daemon.shows(&requests[1], "landing").await;
    until("the landing to fall through", async || daemon.status(&requests[1]).await != "landing")
        .await;
    assert_eq!(["a", "b"].map(|name| repo.rev(name)), heads);
    ci.passing(daemon.lands(&requests[1])).await;
    assert_eq!(repo.rev("b"), repo.rev("main"));
}

#[tokio::test]
async fn heads_stop_moving_while_the_target_keeps_refusing() {
    let repo = Repo::new();
    let daemon = Daemon::start(&(repo.tested_queue() + "update_head_branch = true")).await;
    let change = repo.branch("a", &["a=1"]);
    repo.hook("update", REFUSE_TARGET);
    let request = daemon.land(&change).await;
    let count_refusals = || fs::read(repo.path().join("refusals")).unwrap_or_default().len();
    until("a fourth refusal", async || count_refusals() >= 4).await;
    assert_eq!(count_moves(&repo, "a"), 6);
    daemon.cancel(&request, "").await;
    daemon.ends_as(&request, "cancelled").await;

    // The first landing that succeeds shows that moves are worthwhile again.
    repo.hook("update", "true");
    for name in ["b", "c"] {
        daemon.lands(&daemon.land(&repo.branch(name, &[&format!("{name}=1")])).await).await;
        assert_eq!(count_moves(&repo, name), usize::from(name == "c"));
    }
}

#[tokio::test]
async fn target_is_pushed_once_the_code_host_shows_the_new_head() {
    let (daemon, repo) = runway::with_repo("update_head_branch = true").await;
    let uri = repo.branch("a", &["a=1"]).replace("heads%2Fa", "pull%2F1%2Fhead");
    repo.git(&["update-ref", "refs/pull/1/head", "a"]);
    let tip = repo.rev("main");
    let details = json!([{ "head_ref": "refs/heads/a" }]);
    let steps = json!([{ "step_id": "step", "change": { "uris": [uri] }, "details": details }]);
    let request = json!({ "id": "id", "queue_name": "q", "steps": steps });
    daemon.publish("runway runway-merge q", request).await;
    until("the wait for the code host", async || {
        daemon.stage("runway-merge").await.waiting_for.contains("has not yet shown the new heads")
    })
    .await;
    assert_ne!(repo.rev("a"), repo.rev("refs/pull/1/head"));
    assert_eq!(repo.rev("main"), tip);
    repo.git(&["update-ref", "refs/pull/1/head", "a"]);
    until("the push", async || repo.rev("main") == repo.rev("a")).await;
}
