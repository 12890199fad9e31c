//! Build commands: where they run, what they see, and how they end.

mod caches;
#[cfg(target_os = "linux")]
mod doctor;
mod failures;
#[cfg(target_os = "linux")]
mod hostile;
#[cfg(target_os = "linux")]
mod limits;
mod machine;
#[cfg(target_os = "linux")]
mod toolchains;

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

fn fake_queue(command: &str) -> String {
    format!("[commands.test]\n{command}\n[queues.q]\nfake = true\nbuild = 'test'\nbudget = 1\n")
}

/// A build that records the id of a child process which ignores SIGTERM, and never ends.
async fn with_stubborn_child() -> (Daemon, String, String) {
    let mut daemon = Daemon::stopped();
    let file = daemon.path("child");
    daemon.configure(&fake_queue(&format!(
        "sandbox = false\nrun = '(trap \"\" TERM; exec sleep 600) & echo $! >{}; wait'",
        file.display()
    )));
    daemon.run().await;
    let request = daemon.land("a").await;
    let child = eventually("the build", async || {
        fs::read_to_string(&file).ok().filter(|pid| pid.ends_with('\n'))
    })
    .await;
    assert!(is_alive(&child));
    (daemon, request, child)
}

#[tokio::test]
async fn m7_a_build_that_is_killed_or_lost_runs_again() {
    let ci = Ci::new();
    let mut daemon = Daemon::start(&(ci.fake_queue() + "budget = 1")).await;
    let a = daemon.land("a").await;
    let killed = ci.build("a").await;
    kill_process(Pid::from_raw(killed.pid.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    daemon.shows(&a, "interrupted").await;
    // Restarts are no fault of the change, however many there are.
    for _ in 0..3 {
        let lost = ci.build("a").await;
        daemon.quiet().await;
        daemon.kill();
        until("the build to die with the daemon", async || !lost.is_running()).await;
        daemon.run().await;
    }
    let last = ci.build("a").await;
    last.end(0);
    daemon.lands(&a).await;
    let built = daemon.history(&a).await.into_iter().find(|entry| entry.event == "built").unwrap();
    assert_eq!((&built.metadata["build_id"], &*built.metadata["attempt"]), (&last.id, "5"));
}

#[tokio::test]
async fn m7_a_build_that_hangs_times_out_and_gives_its_slot_back() {
    let hang = r#"case $SQ_HEAD_URIS in *always*) sleep 600;; *once*) ! mkdir "$STAGEHOST_CACHE/hung" || sleep 600;; esac"#;
    let daemon = Daemon::start(&fake_queue(&format!("run = '{hang}'\ntimeout = '1s'"))).await;
    let [once, always, behind] = daemon.land_each(["once", "always", "behind"]).await;
    daemon.lands(&once).await;
    assert!(daemon.count(&once, "interrupted").await > 0);
    assert_has(&daemon.fails(&always).await, "did not finish in 3 tries: it timed out");
    daemon.lands(&behind).await;
}

#[tokio::test]
async fn m8_an_unwanted_build_is_stopped_with_its_children() {
    let (daemon, request, child) = with_stubborn_child().await;
    daemon.cancel(&request, "").await;
    daemon.ends_as(&request, "cancelled").await;
    until("the child to die", async || !is_alive(&child)).await;
}

#[tokio::test]
async fn m8_a_build_on_a_failed_base_is_stopped_and_keeps_its_slot_until_then() {
    let ci = Ci::new();
    let daemon = Daemon::start(&(ci.fake_queue() + "budget = 2")).await;
    ci.linger();
    let [a, _, c] = daemon.land_each(["a", "b", "c"]).await;
    let refuted = ci.build("a+b").await;
    daemon.shows(&c, "speculating").await;
    ci.fail("a").await;
    daemon.fails(&a).await;
    refuted.asked_to_stop().await;
    daemon.quiet().await;
    assert_eq!(daemon.stage("buildsignal").await.pending, 2);
    refuted.end(1);
    ci.passing(daemon.lands(&c)).await;
}

#[tokio::test]
async fn no_build_outlives_the_daemon() {
    for is_crash in [true, false] {
        let (mut daemon, _, child) = with_stubborn_child().await;
        if is_crash {
            daemon.kill();
        } else {
            daemon.send_sigterm();
            assert!(daemon.exited().await.success());
        }
        until("the child to die", async || !is_alive(&child)).await;
    }
}

#[tokio::test]
async fn a_build_gets_a_clean_checkout_lasting_caches_and_no_secrets() {
    let (repo, mut daemon) = (Repo::new(), Daemon::stopped());
    let script = r#"
        set -eu
        echo "at $(pwd -P) on $(git rev-parse HEAD), dirty: [$(git status --porcelain)], shared: $(cat shared)"
        echo "kept: [$(ls target 2>/dev/null)] cached: [$(ls "$STAGEHOST_CACHE")]"
        env
        mkdir -p target junk && touch target/built junk/file "$STAGEHOST_CACHE/warm"
        echo tampered >shared && touch .git/index.lock"#;
    let command = format!(
        "[commands.test]\nrun = '''{script}'''\nkeep = ['target']\npass_env = ['LISTED']\nenv = {{ GIVEN = 'yes' }}\n"
    );
    daemon.configure(&(command + &repo.queue()));
    let variables = [
        ("SQ_TOKEN", "hush"),
        ("AWS_SECRET_ACCESS_KEY", "hush"),
        ("CARGO_REGISTRY_TOKEN", "hush"),
        ("LISTED", "yes"),
        ("RUSTUP_HOME", "/c"),
        ("LC_TIME", "C"),
    ];
    daemon.env = variables.map(|(name, value)| (name, value.into())).into();
    daemon.run().await;
    for (name, dirty, warmth) in
        [("a", "", "kept: [] cached: []"), ("b", "?? target/", "kept: [built] cached: [warm]")]
    {
        let request = daemon.land(&repo.branch(name, &[&format!("{name}=1")])).await;
        daemon.lands(&request).await;
        let log = daemon.cli(&["logs", &request]).await.stdout;
        assert_has(&log, &format!(" on {}, dirty: [{dirty}], shared: one", repo.rev("main")));
        for part in [
            warmth,
            "LISTED=yes",
            "GIVEN=yes",
            "RUSTUP_HOME=/c",
            "LC_TIME=C",
            "\nPATH=",
            "HOME=",
            "CI=true",
        ] {
            assert_has(&log, part);
        }
        assert!(
            !log.contains("hush") && !log.contains(&daemon.token()) && !log.contains("/.stagehost"),
            "{log}"
        );
    }
}

#[tokio::test]
async fn a_long_log_keeps_its_two_ends_and_cannot_drive_a_terminal() {
    let run = r#"run = "echo first; yes | head -c 20000000; printf '\\033]0;title\\007\\033[31mlast\\n'; test $SQ_HEAD_URIS = [] || exit 3""#;
    let daemon = Daemon::start(&fake_queue(run)).await;
    let a = daemon.land("a").await;
    assert_has(&daemon.fails(&a).await, "exit code 3");
    let log = daemon.cli(&["logs", &a]).await.stdout;
    assert!(log.starts_with("first\n") && log.ends_with("last\n") && log.len() < 3 << 20);
    assert_has(&log, "bytes left out");
    for output in [
        log,
        daemon.cli(&["status", &a]).await.stdout,
        daemon.cli(&["list"]).await.stdout,
        daemon.cli(&["watch"]).await.stderr,
    ] {
        assert!(output.contains("last") && !output.contains(['\x1b', '\x07']));
    }
}

#[tokio::test]
async fn a_lost_mirror_is_made_again() {
    let (repo, ci) = (Repo::new(), Ci::new());
    let mut daemon = Daemon::start(&(ci.command() + &repo.queue())).await;
    daemon.pause("land").await;
    let a = daemon.land(&repo.branch("a", &["a=1"])).await;
    ci.pass("a").await;
    daemon.parked_at("land").await;
    daemon.kill();
    fs::remove_dir_all(daemon.path(".stagehost/repositories")).unwrap();
    daemon.run().await;
    daemon.resume("land").await;
    daemon.lands(&a).await;
    assert_eq!((repo.log("%s"), ci.builds().len()), (vec!["a=1".into()], 1));
}

#[tokio::test]
async fn a_damaged_mirror_is_made_again_and_ends_no_request() {
    for stage in ["validate", "runway-compose", "buildsignal", "runway-merge"] {
        let repo = Repo::new();
        let daemon = Daemon::start(&repo.tested_queue()).await;
        daemon.lands(&daemon.land(&repo.branch("a", &["a=1"])).await).await;
        daemon.pause(stage).await;
        let b = daemon.land(&repo.branch("b", &["b=1"])).await;
        daemon.parked_at(stage).await;
        // As a disk that ignores fsync leaves them after a crash.
        let truncate = "find */objects -type f -exec sh -c 'rm -f $0 && : >$0' {} ';'";
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", truncate]).current_dir(daemon.path(".stagehost/repositories"));
        assert!(shell.status().unwrap().success());
        daemon.resume(stage).await;
        daemon.lands(&b).await;
        assert_eq!(repo.log("%s"), ["a=1", "b=1"], "{stage}");
        assert_has(&daemon.log(), "a mirror is damaged");
    }
}

#[tokio::test]
async fn hooks_get_each_event_and_delay_nothing() {
    let mut daemon = Daemon::stopped();
    let file = daemon.path("events");
    let record = format!(
        "[commands.record]\nrun = 'echo \"$SQ_EVENT_TYPE $SQ_EVENT_PAYLOAD\" >>{}'\n",
        file.display()
    );
    let flaky = "[commands.flaky]\nrun = '! mkdir \"$STAGEHOST_CACHE/failed\"'\n";
    daemon.configure(&format!("{record}{flaky}{FAKE}hooks = ['flaky', 'record']"));
    daemon.run().await;
    daemon.pause("hook").await;
    daemon.lands(&daemon.land("a").await).await;
    daemon.resume("hook").await;
    let events = eventually("both events", async || {
        fs::read_to_string(&file).ok().filter(|text| text.lines().count() == 2)
    })
    .await;
    let facts = r#"{"change_uri":"a","queue":"q","request_id":"q/1"}"#;
    let parsed = |line: &str| {
        line.split_once(' ')
            .map(|(kind, json)| format!("{kind} {}", json.parse::<serde_json::Value>().unwrap()))
    };
    assert_eq!(
        events.lines().filter_map(parsed).collect::<Vec<_>>(),
        ["received", "landed"].map(|kind| format!("request.{kind} {facts}"))
    );
}

#[tokio::test]
async fn nothing_that_a_build_does_to_its_checkout_reaches_the_next() {
    let repo = Repo::new();
    repo.work(&[
        "update-index",
        "--add",
        "--cacheinfo",
        &format!("160000,{},sub", repo.rev("main")),
    ]);
    repo.work(&["commit", "-m", "submodule"]);
    fs::create_dir(repo.beside("clone/sub")).unwrap();
    repo.push("main");
    let run = "grep one shared && test ! -e sub/left && git update-index --skip-worktree shared && echo two >shared && touch sub/left";
    let daemon = Daemon::start(&format!("[commands.test]\nrun = '{run}'\n{}", repo.queue())).await;
    for name in ["a", "b"] {
        daemon.lands(&daemon.land(&repo.branch(name, &[&format!("{name}=1")])).await).await;
    }
}

#[tokio::test]
async fn a_change_that_cannot_be_checked_out_fails_and_blocks_nobody() {
    let repo = Repo::new();
    let daemon = Daemon::start(&repo.tested_queue()).await;
    let good = repo.branch("good", &["good=1"]);
    repo.work(&[
        "update-index",
        "--add",
        "--cacheinfo",
        &format!("100644,{},{}", repo.rev("main:shared"), "x".repeat(300)),
    ]);
    repo.work(&["commit", "-m", "long name"]);
    let [long, good] = daemon.land_each([&repo.push("long"), &good]).await;
    assert_has(&daemon.fails(&long).await, "it cannot be checked out");
    daemon.lands(&good).await;
}

#[tokio::test]
async fn a_missing_tool_holds_the_queue_unless_the_change_removed_it() {
    let repo = Repo::new();
    let config = |run: &str| format!("[commands.test]\nrun = '{run}'\n{}", repo.queue());
    let mut daemon = Daemon::start(&config("no-such-tool")).await;
    let a = daemon.land(&repo.branch("a", &["a=1"])).await;
    assert_has(&daemon.notice().await, "exit code 127");
    daemon.restart_with(&config("test ! -e bad || no-such-tool")).await;
    daemon.lands(&a).await;
    assert_has(
        &daemon.fails(&daemon.land(&repo.branch("b", &["bad=1"])).await).await,
        "exit code 127",
    );
}

#[tokio::test]
async fn a_result_does_not_outlive_its_build_command() {
    let fails = "test $SQ_HEAD_URIS = []";
    for (before, judge, after, ending) in
        [("true", "land", fails, "error"), (fails, "conclude", "true", "landed")]
    {
        let mut daemon = Daemon::start(&fake_queue(&format!("run = '{before}'"))).await;
        daemon.pause(judge).await;
        let a = daemon.land("a").await;
        daemon.parked_at(judge).await;
        daemon.restart_with(&fake_queue(&format!("run = '{after}'"))).await;
        daemon.resume(judge).await;
        daemon.ends_as(&a, ending).await;
    }
}
