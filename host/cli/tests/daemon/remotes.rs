//! Remotes over HTTP and SSH, and what happens while they are away.

use std::fs;

use crate::support::*;

const PASS: &str = "[commands.test]\nrun = 'true'\n";

#[tokio::test]
async fn an_expired_token_holds_the_queue_and_shows_nowhere() {
    let (repo, mut daemon) = (Repo::new(), Daemon::stopped());
    let server = GitHttp::serve(&repo);
    daemon.configure(&format!(
        "{PASS}{}",
        Repo::queue_at(&format!("url = '{}'\ntoken_env = 'APP_TOKEN'", server.url))
    ));
    daemon.env = vec![("APP_TOKEN", GitHttp::TOKEN.into()), ("no_proxy", "localhost".into())];
    daemon.run().await;
    let allow = |services: &[&'static str]| *server.allowed.lock().unwrap() = services.into();
    let uris = ["a", "b", "c"].map(|name| repo.branch(name, &[&format!("{name}=1")]));

    allow(&[]);
    let [a, b] = daemon.land_each([&uris[0], &uris[1]]).await;
    assert_has(&daemon.retrying("validate").await, "the token has expired");
    assert_has(
        &daemon.cli(&["status"]).await.stdout,
        "waiting: validate: remote: the token has expired",
    );
    daemon.cancel(&b, "").await;
    daemon.ends_as(&b, "cancelled").await;

    // It can read again but not push, which is known to have changed nothing.
    allow(&["upload-pack"]);
    assert_has(&daemon.held_back(&a).await, "the token has expired");
    daemon.cancel(&a, "").await;
    daemon.ends_as(&a, "cancelled").await;

    let c = daemon.land(&uris[2]).await;
    daemon.held_back(&c).await;
    allow(&["upload-pack", "receive-pack"]);
    daemon.lands(&c).await;
    assert_eq!(repo.files(), ["c", "shared"]);
    let stored =
        daemon.sql("SELECT payload FROM messages UNION ALL SELECT value FROM state").await.concat();
    assert!(
        ![GitHttp::TOKEN, GitHttp::BASIC]
            .iter()
            .any(|secret| stored.contains(secret) || daemon.log().contains(secret))
    );
}

/// A daemon whose `ssh` runs `before`, and then the remote's side on this machine.
async fn over_ssh(repo: &Repo, before: &str) -> Daemon {
    let mut daemon = Daemon::stopped();
    write_script(
        &repo.beside("ssh"),
        &format!("cd \"$(dirname \"$0\")\"\nfor last; do :; done\n{before}\nexec sh -c \"$last\""),
    );
    daemon.configure(&format!("{PASS}{}", Repo::queue_at("url = 'git@localhost:app.git'")));
    daemon.env = vec![("GIT_SSH_COMMAND", repo.beside("ssh").into())];
    daemon.run().await;
    daemon
}

#[tokio::test]
async fn a_push_whose_answer_is_lost_holds_until_the_remote_can_be_asked() {
    let repo = Repo::new();
    let a = repo.branch("a", &["a=1"]);
    // The connection dies once the ref has moved, and the remote stays away.
    repo.hook(
        "reference-transaction",
        r#"[ "$1" != committed ] || { touch ../away; kill -9 $PPID; }"#,
    );
    let daemon =
        over_ssh(&repo, "[ ! -e away ] || { echo 'connection refused' >&2; exit 255; }").await;
    let a = daemon.land(&a).await;
    daemon.retrying("runway-merge").await;
    daemon.cancel(&a, "").await;
    until("another try", async || {
        daemon.retrying("runway-merge").await.contains("connection refused")
    })
    .await;
    assert_eq!(daemon.status(&a).await, "cancelling");
    fs::remove_file(repo.beside("away")).unwrap();
    daemon.lands(&a).await;
    assert_eq!(repo.log("%s"), ["a=1"]);
}

#[tokio::test]
async fn a_remote_that_is_away_before_the_push_lets_a_cancel_through() {
    let repo = Repo::new();
    let daemon =
        over_ssh(&repo, "[ ! -e away ] || { echo 'no route to host' >&2; exit 255; }").await;
    daemon.pause("runway-merge").await;
    let a = daemon.land(&repo.branch("a", &["a=1"])).await;
    daemon.parked_at("runway-merge").await;
    fs::write(repo.beside("away"), "").unwrap();
    daemon.resume("runway-merge").await;
    assert_has(&daemon.held_back(&a).await, "no route to host");
    daemon.cancel(&a, "").await;
    daemon.ends_as(&a, "cancelled").await;
}

#[tokio::test]
async fn a_missing_target_branch_holds_the_queue_until_it_exists() {
    let repo = Repo::new();
    let daemon = Daemon::start(&(repo.tested_queue() + "branch = 'trunk'")).await;
    let a = daemon.land(&repo.branch("a", &["a=1"])).await;
    assert_has(
        &daemon.retrying("validate").await,
        "has no refs/heads/trunk; create it, or correct `branch`",
    );
    repo.git(&["branch", "trunk", "main"]);
    daemon.lands(&a).await;
    assert_eq!(repo.rev("trunk^{tree}"), repo.rev("a^{tree}"));
}

#[tokio::test]
async fn a_push_that_outlives_a_crash_is_not_taken_for_refused() {
    let repo = Repo::new();
    let mut daemon = Daemon::start(&repo.tested_queue()).await;
    let a = repo.branch("a", &["a=1"]);
    repo.hook("pre-receive", "mkdir busy || exit 1; while [ -e busy ]; do sleep 0.02; done");
    let a = daemon.land(&a).await;
    until("the push", async || repo.path().join("busy").exists()).await;
    daemon.cancel(&a, "").await;
    daemon.kill();
    daemon.run().await;
    until("the doubt", async || {
        daemon.stage("runway-merge").await.waiting_for.contains("may still go through")
    })
    .await;
    repo.hook("pre-receive", "exit 1");
    fs::remove_dir(repo.path().join("busy")).unwrap();
    daemon.lands(&a).await;
    assert_eq!(repo.log("%s"), ["a=1"]);
}

#[tokio::test]
async fn a_check_that_keeps_failing_goes_back_to_its_request() {
    let repo = Repo::new();
    let mut daemon =
        over_ssh(&repo, "[ ! -e away ] || { echo 'no route to host' >&2; exit 255; }").await;
    daemon.pause("runway-check").await;
    let a = daemon.land(&repo.branch("a", &["a=1"])).await;
    daemon.parked_at("runway-check").await;
    // Otherwise the check may get by on what the remote has just said.
    daemon.kill();
    fs::write(repo.beside("away"), "").unwrap();
    daemon.run().await;
    daemon.resume("runway-check").await;
    until("the words", async || daemon.summary(&a).await.last_error.contains("no route to host"))
        .await;
    assert_eq!(daemon.status(&a).await, "validating");
    fs::remove_file(repo.beside("away")).unwrap();
    daemon.lands(&a).await;
}

#[tokio::test]
async fn a_burst_is_checked_with_few_calls_and_a_missing_commit_fails_alone() {
    let repo = Repo::new();
    let daemon = over_ssh(&repo, r#"case "$last" in *upload-pack*) echo >> calls; esac"#).await;
    let calls = || fs::read(repo.beside("calls")).unwrap_or_default().len();
    let names: Vec<_> = (0..20).map(|number| format!("b{number}")).collect();
    let uris: Vec<_> =
        names.iter().map(|name| repo.branch(name, &[&format!("{name}=1")])).collect();
    daemon.ok("queue pause").await;
    daemon.pause("validate").await;
    daemon.pause("runway-check").await;
    let mut sqids = Vec::new();
    for uri in &uris[..16] {
        sqids.push(daemon.land(uri).await);
    }
    for (stage, most_calls) in [("validate", 8), ("runway-check", 12)] {
        until("all to wait", async || daemon.stage(stage).await.pending == 16).await;
        daemon.resume(stage).await;
        until("all to pass", async || daemon.stage(stage).await.pending == 0).await;
        assert!(calls() <= most_calls, "{} calls after {stage}", calls());
    }

    daemon.pause("validate").await;
    let missing = format!("git://localhost/app/refs%2Fheads%2Fnone/{}", "1".repeat(40));
    let [first, missing, last] = daemon.land_each([&uris[16], &missing, &uris[17]]).await;
    daemon.resume("validate").await;
    daemon.ok("queue resume").await;
    assert_has(&daemon.fails(&missing).await, "the remote has no commit");
    for sqid in sqids.iter().chain([&first, &last]) {
        daemon.lands(sqid).await;
    }
    assert_eq!(repo.log("%s").len(), 18);
    let mirror = fs::read_dir(daemon.path(".stagehost/repositories")).unwrap().next().unwrap();
    for folder in [repo.path(), mirror.unwrap().path()] {
        repo.git(&["--git-dir", folder.to_str().unwrap(), "fsck", "--strict"]);
    }
}

#[tokio::test]
async fn a_branch_that_was_pushed_again_a_moment_ago_is_not_stale() {
    let repo = Repo::new();
    let daemon = Daemon::start(&repo.tested_queue()).await;
    daemon.ok("queue pause").await;
    let old = daemon.land(&repo.branch("a", &["a=1"])).await;
    daemon.shows(&old, "batched").await;
    let new = daemon.land(&repo.branch("a", &["a=2"])).await;
    daemon.shows(&new, "batched").await;
    daemon.ok("queue resume").await;
    assert_has(&daemon.fails(&old).await, "is stale");
    daemon.lands(&new).await;
}

#[tokio::test]
async fn a_fetch_that_hangs_keeps_no_request_from_being_cancelled() {
    let repo = Repo::new();
    let uris: Vec<_> = ["a", "b", "c", "d", "e", "f"]
        .map(|name| repo.branch(name, &[&format!("{name}=1")]))
        .into();
    // Each call waits for a file of its own.
    let gate = r#"case "$last" in *upload-pack*) until touch asking; rm go 2>/dev/null || [ -e open ] || [ ! -d app.git ]; do sleep 0.02; done; esac"#;
    let daemon = over_ssh(&repo, gate).await;
    let mut sqids = vec![daemon.land(&uris[0]).await];
    for uri in &uris[1..] {
        until("a call", async || fs::remove_file(repo.beside("asking")).is_ok()).await;
        daemon.shows(sqids.push_mut(daemon.land(uri).await), "started").await;
        if sqids.len() < uris.len() {
            fs::write(repo.beside("go"), "").unwrap();
        }
    }
    let last = sqids.pop().unwrap();
    daemon.cancel(&last, "").await;
    daemon.ends_as(&last, "cancelled").await;
    fs::write(repo.beside("open"), "").unwrap();
    for sqid in &sqids {
        daemon.lands(sqid).await;
    }
}
