//! The command line, as a user types it.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::support::*;

/// Runs `init`, and then the daemon on what it wrote.
async fn initialized(args: &[&str]) -> Daemon {
    let mut daemon = Daemon::stopped();
    let init = daemon.cli(&[&["init", "--listen", "127.0.0.1:0"], args].concat()).await;
    assert_eq!((init.code, &*init.stderr), (0, ""));
    daemon.configure(&fs::read_to_string(daemon.path("stagehost.toml")).unwrap());
    daemon.run().await;
    daemon
}

#[track_caller]
fn assert_refused(output: &Output, cause: &str) {
    assert_eq!(output.code, 1, "{}", output.stdout);
    assert_has(&output.stderr, cause);
}

#[tokio::test]
async fn s49_watch_names_what_did_not_land() {
    let daemon = initialized(&["--fake"]).await;
    for uri in ["a", "b?sq-fake=build-fail"] {
        assert_eq!(daemon.cli(&["land", "--uri", uri]).await.code, 0);
    }
    let both = daemon.cli(&["watch"]).await;
    assert_refused(
        &both,
        "main/2 (b?sq-fake=build-fail) ended as error\n    build fake-build-fail-",
    );
    assert_has(&both.stdout, "main/1 a landed");
    assert!(!both.stderr.contains("main/1") && !(both.stdout + &both.stderr).contains('\x1b'));
    assert_eq!(daemon.cli(&["watch", "main/1"]).await.code, 0);
}

#[tokio::test]
async fn init_run_and_land_put_a_stack_on_the_default_branch() {
    let repo = Repo::new();
    repo.branch("lower", &["lower=1"]);
    repo.branch_from("lower", "topic/$(upper);x", &["upper=1"]);
    repo.git(&["branch", "--move", "main", "trunk"]);
    let daemon = initialized(&[
        "--repo",
        repo.path().to_str().unwrap(),
        "--build",
        "test -e 'upper' && echo \"ok\"",
    ])
    .await;
    let landed = daemon
        .cli(&["land", "lower", "topic/$(upper);x", "--strategy", "SQUASH_REBASE", "--wait"])
        .await;
    assert_eq!((landed.code, &*landed.stderr), (0, ""));
    assert_eq!(repo.git(&["rev-list", "--count", "trunk"]), "3");

    assert_has(
        &daemon.cli(&["status", "1"]).await.stdout,
        &format!("revision  {}", repo.rev("trunk")),
    );
    assert_has(&daemon.cli(&["history", "main/1"]).await.stdout, "main/build/1");
    assert_has(&daemon.cli(&["list"]).await.stdout, "lower, topic/$(upper);x");
    assert_eq!(daemon.cli(&["logs", "1"]).await.stdout, "ok\n");
    for (args, cause) in [
        (
            &["land", "nope"][..],
            "has no refs/heads/nope; check the name, and push the branch first",
        ),
        (&["land", "lower", "--queue", "mian"], "there is no queue `mian`; did you mean `main`?"),
        (&["land", "--uri", "git://localhost/app/main/abc"], "is not a change URI"),
        (&["status", "main/9"], "has no request for \"main/9\""),
        (&["stage", "pause", "speculat"], "did you mean `speculate`?"),
    ] {
        assert_refused(&daemon.cli(args).await, cause);
    }
    assert_eq!(daemon.cli(&["land"]).await.code, 2);
}

#[tokio::test]
async fn init_refuses_what_could_not_work_and_writes_nothing() {
    let (repo, folder) = (Repo::new(), Daemon::stopped());
    let server = GitHttp::serve(&repo);
    *server.allowed.lock().unwrap() = vec!["upload-pack"];
    let (bare, clone, missing) = (repo.path(), repo.beside("clone"), repo.beside("missing"));
    fs::write(clone.join("unsaved"), "work").unwrap();
    let [bare, clone, missing] = [&bare, &clone, &missing].map(|path| path.to_str().unwrap());
    for (args, cause) in [
        (&[clone][..], "is a working clone"),
        (&[missing], "cannot read"),
        (&[bare, "--branch", "nope"], "has no branch `nope`"),
        (&[bare, "--budget", "9999"], "`budget` must be at most"),
        (&[bare, "--listen", "8081"], "--listen must be a host and a port"),
        (&[&server.url.replace("//", "//me:hush@")], "--token-env"),
        (&[&server.url, "--token-env", "APP_TOKEN"], "cannot push to"),
    ] {
        let args = [&["init", "--build", "true", "--repo"], args].concat();
        let output = stagehost(
            &folder.path(""),
            &args,
            &[("APP_TOKEN", GitHttp::TOKEN), ("no_proxy", "localhost")],
        )
        .await;
        assert_refused(&output, cause);
        assert!(!output.stderr.contains("hush"));
        assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 0);
    }
    assert_eq!(repo.work(&["status", "--porcelain"]), "?? unsaved");
}

#[tokio::test]
async fn data_and_the_token_stay_out_of_commits() {
    let repo = Repo::new();
    let (clone, bare) = (repo.beside("clone"), repo.path());
    let init = ["init", "--repo", bare.to_str().unwrap(), "--build", "true"];
    assert_eq!(stagehost(&clone, &init, &[]).await.code, 0);
    assert_eq!(repo.work(&["status", "--porcelain", "--untracked-files=all"]), "?? stagehost.toml");
    let token = stagehost(&clone, &["token"], &[]).await.stdout;
    assert!(
        token.len() > 32
            && !fs::read_to_string(clone.join("stagehost.toml")).unwrap().contains(token.trim())
    );
    assert_eq!(
        fs::metadata(clone.join(".stagehost/token")).unwrap().permissions().mode() & 0o077,
        0
    );
    assert_refused(&stagehost(&clone, &init, &[]).await, "exists already");
}

#[tokio::test]
async fn every_report_has_a_json_form() {
    let daemon = Daemon::start(FAKE).await;
    let json = async |args: &[&str]| {
        daemon.cli(&[args, &["--json"]].concat()).await.stdout.parse::<Value>().unwrap()
    };
    assert_eq!(json(&["land", "--uri", "a", "--wait"]).await["requests"][0]["status"], "landed");
    json(&["stage", "pause", "land", "--reason", "release day"]).await;
    assert_eq!(json(&["land", "--uri", "b"]).await["sqid"], "q/2");
    daemon.parked_at("land").await;
    assert_eq!(json(&["status"]).await["waiting_for"][0], "land: paused: release day");
    let stages = json(&["stage", "list"]).await;
    let land =
        stages["stages"].as_array().unwrap().iter().find(|stage| stage["name"] == "land").unwrap();
    assert_eq!(
        (&land["pending"], &land["pauses"][0]["reason"]),
        (&"1".into(), &"release day".into())
    );
    assert_eq!(json(&["cancel", "q/2", "--reason", "later"]).await["sqid"], "q/2");
    assert_eq!(json(&["watch", "q/2"]).await["requests"][0]["metadata"]["reason"], "later");
    assert_eq!(json(&["stage", "resume", "merge-queue/land"]).await["lifted"], 1);
    assert_eq!(json(&["list", "--limit", "1"]).await["requests"].as_array().unwrap().len(), 1);
    assert_eq!(json(&["history", "q/1"]).await["events"][0]["status"], "accepted");
    assert_eq!(json(&["token"]).await["token"], daemon.token());
}

#[tokio::test]
async fn a_client_elsewhere_needs_the_address_and_the_token() {
    let (mut daemon, elsewhere) = (Daemon::start(FAKE).await, tempfile::tempdir().unwrap());
    let (address, token) = (daemon.address(), daemon.token());
    let list = ["list", "--addr", &address];
    assert_refused(&stagehost(elsewhere.path(), &["list"], &[]).await, "run `stagehost init`");
    assert_refused(&stagehost(elsewhere.path(), &list, &[]).await, "SQ_TOKEN");
    let guessed = stagehost(elsewhere.path(), &list, &[("SQ_TOKEN", "guess")]).await;
    assert!(
        guessed.code == 4 && guessed.stderr.contains("the token is wrong"),
        "{}",
        guessed.stderr
    );
    assert_eq!(stagehost(elsewhere.path(), &list, &[("SQ_TOKEN", &token)]).await.code, 0);
    daemon.kill();
    assert_has(&daemon.exits_with(3, "list").await, "start it with `stagehost run`");
}

#[tokio::test]
async fn the_demo_runs_in_an_empty_folder() {
    let folder = tempfile::tempdir().unwrap();
    let cache = [("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"))];
    let demo = stagehost(folder.path(), &["demo"], &cache).await;
    assert_eq!((demo.code, &*demo.stderr), (0, ""));
    for part in [
        "FAIL tests/total.sh",
        "FAIL tests/gross.sh",
        "conflict in HOURS",
        "ms, on probation, with",
        " Round cash to five\n",
    ] {
        assert_has(&demo.stdout, part);
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[tokio::test]
async fn watch_follows_more_requests_than_list_shows() {
    let daemon = Daemon::start(FAKE).await;
    daemon.fails(&daemon.land("a?sq-fake=merge-conflict").await).await;
    for number in 0..50 {
        daemon.land(&format!("b{number}")).await;
    }
    assert_eq!(daemon.json("list").await["requests"].as_array().unwrap().len(), 50);
    assert_eq!(daemon.cli(&["watch"]).await.code, 1);
}
