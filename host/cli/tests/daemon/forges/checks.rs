//! Builds by `checks` and by GitHub Actions.

use serde_json::{Value, json};

use super::hub::{Hub, QUICK};
use crate::support::*;

const TWO: &str = "checks = ['test', 'lint']\npoll = '200ms'\nforge.sweep = '300ms'\n";

async fn waits_with(daemon: &Daemon, words: &str) {
    until(words, async || daemon.ok("status --queue q").await.contains(words)).await;
}

#[tokio::test]
async fn m9_a_check_that_is_skipped_absent_running_again_or_failed_on_a_later_page_is_no_pass() {
    let hub = Hub::new();
    hub.world().has_ci = false;
    let (daemon, a) = (hub.daemon(TWO).await, hub.queue("a"));
    let commit = hub.candidate("a").await;
    hub.report(&commit, "TEST", "success");
    waits_with(&daemon, "is running: check `lint` not reported yet").await;
    hub.world().check_run(&commit, (1, 1), "lint", Some("skipped"));
    waits_with(&daemon, "is running: check `lint` skipped").await;
    hub.report(&commit, "test", "pending");
    waits_with(&daemon, "is running: check `test` not finished; check `lint` skipped").await;
    hub.world().check_run(&commit, (1, 1), "lint", Some("success"));
    waits_with(&daemon, "is running: check `test` not finished\n").await;

    {
        let mut world = hub.world();
        (0..250).for_each(|number| {
            world.check_run(&commit, (1, 1), &format!("other {number}"), Some("success"))
        });
        world.check_run(&commit, (1, 2), "lint", Some("failure"));
        world.check_run(&commit, (1, 3), "lint", Some("success"));
        world.status(&commit, "writer", json!({ "context": "test", "state": "success" }));
    }
    let comment = hub.tells(a, "check `lint` failed").await;
    assert_has(&comment, "[The failing build](https://ci.invalid/runs/");
    until("its status and label", async || {
        hub.status(&hub.head(a)) == "failure" && !hub.with(a, |pull| pull.is_labelled)
    })
    .await;

    hub.say(a, "/land");
    let commit = hub.candidate("a").await;
    {
        let mut world = hub.world();
        world.status(&commit, "writer", json!({ "context": "lint", "state": "error" }));
        (0..250).for_each(|_| {
            drop(world.status(&commit, "writer", json!({ "context": "test", "state": "success" })))
        });
    }
    assert_has(&daemon.fails("q/2").await, "check `lint` failed");
    hub.tidy().await;
    assert_eq!(hub.repo.files(), ["shared"]);
}

#[tokio::test]
async fn m9_a_time_out_names_the_checks_that_never_reported_and_blames_nobody_for_ci() {
    let hub = Hub::new();
    let daemon = hub.daemon(&format!("{TWO}timeout = '500ms'\n")).await;
    hub.queue("a");
    waits_with(&daemon, "the branch alone fails its build").await;
    assert_has(&daemon.notice().await, "it timed out after 500ms: check `lint` never reported");
    let history = daemon.history("q/1").await;
    assert_has(
        &history.iter().find(|entry| entry.event == "interrupted").unwrap().last_error,
        "check `lint` never reported",
    );
    assert_eq!(daemon.status("q/1").await, "speculating");
}

#[tokio::test]
async fn m10_only_results_for_this_build_count() {
    let hub = Hub::new();
    hub.world().has_ci = false;
    let (daemon, a) = (hub.daemon(QUICK).await, hub.open("a"));
    let head = hub.head(a);
    hub.report(&head, "test", "success");
    // A promotion's candidate is the very commit that has passed.
    hub.say(a, "/land promote");
    let first = hub.candidate("a").await;
    hub.world().check_run(&first, (1, 1), "test", Some("cancelled"));
    let second = hub.candidate("a").await;
    assert!(first != head && second != head && hub.repo.files() == ["shared"]);
    hub.report(&second, "test", "success");
    daemon.lands("q/1").await;
    assert_eq!((hub.repo.rev("main"), daemon.count("q/1", "interrupted").await), (head, 1));
}

#[tokio::test]
async fn neither_a_skip_marker_nor_a_job_skipped_after_a_failure_waits_for_the_time_out() {
    let hub = Hub::new();
    hub.world().has_ci = false;
    let (_daemon, a) = (hub.daemon(QUICK).await, hub.open("a"));
    hub.push(a, "b", ("author", "Docs [Skip CI]"));
    hub.say(a, "/land");
    let commit = hub.candidate("a b").await;
    assert_eq!(hub.repo.git(&["log", "-1", "--format=%s", &commit]), "Merge queue build q/build/1");
    hub.world().check_run(&commit, (1, 1), "compile", Some("failure"));
    hub.world().check_run(&commit, (1, 1), "test", Some("skipped"));
    hub.tells(a, "check `compile` failed").await;
}

#[tokio::test]
async fn m11_a_queue_with_no_check_and_no_other_build_is_refused() {
    let queue =
        "[repositories.app]\nurl = 'https://hub.invalid/org/app'\n[queues.q]\nrepository = 'app'\n";
    for (keys, words) in [
        (
            "forge.type = 'github'\nchecks = []",
            "list in `checks` what CI must report, or set `build`",
        ),
        ("forge.type = 'gitea'\nchecks = [' ']", "each of `checks` must be a check's name"),
        ("checks = ['test']", "`checks` are read from a code host; set `forge`"),
        (
            "forge.type = 'gitea'\nactions.workflow = 'ci.yml'",
            "`actions` needs a `forge` of type \"github\"",
        ),
        (
            "forge.type = 'github'\nchecks = ['a']\nbuildkite = 'https://x.invalid'",
            "set only one of",
        ),
        (
            "forge.type = 'github'\nchecks = ['a']\nforge.message = '{titel}'",
            "can name only {title}",
        ),
        ("forge.type = 'gitlab'\nchecks = ['a']", "unknown variant `gitlab`"),
    ] {
        assert_has(&Daemon::refusal(&format!("{queue}{keys}")).await, words);
    }
}

#[tokio::test]
async fn a_dispatch_that_is_repeated_after_a_crash_finds_its_run() {
    let hub = Hub::new();
    hub.door().swallowed = Some("/dispatches");
    let keys = "actions = { workflow = 'ci.yml', inputs = { size = 'large', sq_queue = 'no' } }\nbudget = 1\npoll = '200ms'\nforge.sweep = '300ms'\n";
    let (mut daemon, a) = (hub.daemon(keys).await, hub.queue("a"));
    let dispatch = eventually("a dispatch", async || hub.world().dispatches.first().cloned()).await;
    let commit = hub.repo.rev(dispatch["ref"].as_str().unwrap());
    let uris = json!([hub.uri(a)]).to_string();
    let inputs = json!({ "size": "large", "sq_queue": "q", "sq_commit": commit, "sq_base_uris": "[]", "sq_head_uris": uris });
    assert_eq!(dispatch["inputs"], inputs);
    daemon.kill();
    daemon.run().await;

    let is_open =
        |run: &&mut Value| run["event"] == "workflow_dispatch" && run["status"] == "in_progress";
    let end = async |conclusion: &str| {
        let end = async || {
            let mut world = hub.world();
            let run = world.workflow_runs.iter_mut().find(is_open)?;
            (run["status"], run["conclusion"]) = (json!("completed"), json!(conclusion));
            run["html_url"].as_str().map(str::to_owned)
        };
        eventually("a run", end).await
    };
    let url = end("success").await;
    assert_eq!(daemon.lands("q/1").await.metadata["revision"], commit);
    assert_eq!(hub.world().dispatches.len(), 1);
    assert_has(&daemon.ok("logs q/1").await, &url);

    let b = hub.queue("b");
    end("cancelled").await;
    let url = end("failure").await;
    // The branch alone.
    end("success").await;
    assert_has(&hub.tells(b, "ci.yml ended as `failure`").await, &url);
    hub.say(b, "/land");
    until("a fifth run", async || hub.world().dispatches.len() == 5).await;
    hub.say(b, "/land cancel");
    until("it to be cancelled", async || {
        !hub.world().workflow_runs.iter_mut().any(|run| is_open(&run))
    })
    .await;
    hub.tidy().await;
}

#[tokio::test]
async fn candidate_check_counts_only_from_the_required_app() {
    let hub = Hub::new();
    hub.world().has_ci = false;
    let checks = json!({ "required_status_checks": [{ "context": "Test", "integration_id": 5 }] });
    hub.world().rules = vec![json!({ "type": "required_status_checks", "parameters": checks })];
    hub.world().exempt_queue();
    let daemon = hub.daemon(QUICK).await;
    let number = hub.open("a");
    let head = hub.head(number);
    hub.world().check_run(&head, (5, 1), "test", Some("success"));
    hub.say(number, "/land");
    let commit = hub.candidate("a").await;
    hub.report(&commit, "test", "success");
    hub.world().check_run(&commit, (6, 2), "test", Some("success"));
    waits_with(&daemon, "is running: check `Test` (of app 5) not reported yet").await;
    hub.world().check_run(&commit, (6, 2), "test", Some("failure"));
    hub.world().check_run(&commit, (5, 3), "test", Some("success"));
    daemon.lands("q/1").await;
}

#[tokio::test]
async fn skip_markers_of_other_ci_systems_are_built_as_copies() {
    let hub = Hub::new();
    hub.world().has_ci = false;
    let daemon = hub.daemon(QUICK).await;
    for (marker, name) in [("[skip-ci]", "a"), ("[CI-Skip]", "b"), ("***NO_CI***", "c")] {
        let number = hub.open(name);
        hub.push(number, "docs", ("author", &format!("Docs {marker}")));
        // Otherwise the candidate is the head itself, which is copied in any case.
        hub.commit("refs/heads/main", "main", "shared", ("other", name));
        let sqid = daemon.land_as(stagehost_api::Strategy::Rebase, &[&hub.uri(number)]).await;
        let commit = hub.candidate(&format!("{name} docs")).await;
        assert_has(&hub.repo.git(&["log", "-1", "--format=%s", &commit]), "Merge queue build");
        daemon.cancel(&sqid, "").await;
        hub.tidy().await;
    }
}
