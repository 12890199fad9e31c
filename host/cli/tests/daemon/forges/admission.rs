//! What a pull request needs in order to enter the queue, and to stay in it.

use serde_json::json;

use super::hub::{Hub, QUICK};
use crate::support::*;

/// Waits until a request that is outside the queue says exactly what it lacks.
async fn lacks(daemon: &Daemon, sqid: &str, words: &str) {
    let is_so =
        async || Some(daemon.summary(sqid).await).filter(|own| own.last_error.contains(words));
    assert_eq!(eventually(words, is_so).await.status, "validating");
}

#[tokio::test]
async fn a_pull_request_waits_for_all_that_the_protection_asks_and_then_enters_by_itself() {
    let hub = Hub::new();
    hub.world().protection = Some(json!({
        "required_pull_request_reviews": { "required_approving_review_count": 1 },
        "required_status_checks": { "checks": [{ "context": "Lint", "app_id": null }, { "context": "stagehost", "app_id": -1 }] },
        "required_linear_history": { "enabled": false },
    }));
    hub.world().rules = vec![
        json!({ "type": "pull_request", "parameters": { "required_approving_review_count": 2 } }),
        json!({ "type": "required_status_checks", "parameters": { "required_status_checks": [{ "context": "scan", "integration_id": 5 }] } }),
        json!({ "type": "deletion" }),
    ];
    hub.world().exempt_queue();
    let (daemon, a) = (hub.daemon(QUICK).await, hub.open("a"));
    hub.review(a, "writer-early", "APPROVED");
    hub.push(a, "more", ("author", "more"));
    hub.world().edit(a).is_draft = true;
    (0..100).for_each(|_| hub.review(a, "stranger", "APPROVED"));
    hub.review(a, "writer-strict", "CHANGES_REQUESTED");
    hub.review(a, "writer-strict", "COMMENTED");
    let (sqid, head) = (daemon.land(&hub.uri(a)).await, hub.head(a));
    let all = format!(
        "it is a draft; writer-strict has asked for changes; it has 0 of 2 approvals for {head:.12}; checks `Lint`, `scan` (of app 5) not reported yet"
    );
    lacks(&daemon, &sqid, &all).await;
    hub.tells(a, &all).await;
    until("the status", async || hub.status(&head) == "pending").await;

    hub.world().edit(a).is_draft = false;
    hub.review(a, "writer-strict", "APPROVED");
    hub.review(a, "writer", "APPROVED");
    hub.report(&head, "lint", "failure");
    hub.report(&head, "scan", "success");
    hub.world().check_run(&head, (6, 1), "scan", Some("success"));
    lacks(&daemon, &sqid, "check `lint` failed; check `scan` (of app 5) not reported yet").await;
    assert!(hub.world().workflow_runs.is_empty());
    hub.report(&head, "LINT", "success");
    hub.world().status(&head, "app5[bot]", json!({ "context": "scan", "state": "success" }));
    let revision = daemon.lands(&sqid).await.metadata["revision"].clone();
    hub.merged(a).await;
    hub.tells(a, &format!("**Landed** as [{revision:.12}]({}/org/app/commit/{revision})", hub.url))
        .await;
    until("the status", async || hub.status(&head) == "success").await;
}

#[tokio::test]
async fn a_workflow_that_runs_again_replaces_its_result_and_another_with_the_same_job_does_not() {
    let hub = Hub::new();
    let (daemon, a) =
        (hub.daemon(&format!("{QUICK}forge.checks = ['unit']\n")).await, hub.open("a"));
    let run = |workflow: u64, suite: u64, conclusion| {
        let (head, mut world) = (hub.head(a), hub.world());
        let run = world.start_workflow("a", &head, "pull_request");
        (run["workflow_id"], run["check_suite_id"]) = (json!(workflow), json!(suite));
        world.check_run(&head, (1, suite), "unit", Some(conclusion));
    };
    run(1, 11, "failure");
    run(2, 12, "success");
    let sqid = daemon.land(&hub.uri(a)).await;
    lacks(&daemon, &sqid, "check `unit` failed").await;
    run(1, 13, "success");
    daemon.lands(&sqid).await;
}

#[tokio::test]
async fn code_owners_and_conversations_count() {
    let hub = Hub::new();
    hub.world().protection = Some(json!({
        "required_pull_request_reviews": { "require_code_owner_reviews": true },
        "required_conversation_resolution": { "enabled": true },
    }));
    hub.world().exempt_queue();
    let (daemon, a) = (hub.daemon(QUICK).await, hub.open("a"));
    let set = |decision: Option<&str>, is_resolved: bool| {
        hub.world().edit(a).graph = json!({
            "reviewDecision": decision,
            "reviewThreads": { "nodes": [{ "isResolved": is_resolved }], "pageInfo": { "hasNextPage": false } },
        });
    };
    set(Some("REVIEW_REQUIRED"), true);
    let sqid = daemon.land(&hub.uri(a)).await;
    lacks(&daemon, &sqid, "approval of a code owner").await;
    set(None, false);
    lacks(&daemon, &sqid, "to `forge.ignore_rules`; it has an unresolved conversation").await;
    set(Some("APPROVED"), true);
    daemon.lands(&sqid).await;
}

#[tokio::test]
async fn a_protection_that_cannot_be_read_or_checked_lets_nothing_past() {
    let hub = Hub::new();
    hub.world().protection = Some(
        json!({ "lock_branch": { "enabled": true }, "restrictions": { "users": [{ "login": "writer" }] } }),
    );
    hub.world().rules = vec![
        json!({ "type": "required_signatures" }),
        json!({ "type": "required_linear_history" }),
    ];
    hub.world().exempt_queue();
    hub.door().forbidden = vec!["/protection"];
    let (mut daemon, a, b) = (hub.daemon(QUICK).await, hub.open("a"), hub.open("b"));
    let sqid = daemon.land(&hub.uri(a)).await;
    lacks(&daemon, &sqid, "give the queue read access to Administration").await;
    hub.door().forbidden.clear();
    let fix = r#"forge.ignore_rules = ["lock_branch", "required_signatures", "restrictions"]"#;
    lacks(&daemon, &sqid, fix).await;
    daemon.restart_with(&hub.config(&format!("{QUICK}{fix}"))).await;
    daemon.lands(&sqid).await;
    hub.say(b, "/land merge");
    hub.tells(b, "the rules of main do not allow the strategy `merge`").await;
}

#[tokio::test]
async fn no_way_in_skips_the_pull_request() {
    let hub = Hub::new();
    hub.repo.git(&["branch", "other", "main"]);
    let (daemon, a, b) = (hub.daemon(QUICK).await, hub.open("a"), hub.open_on("other", "b", "b"));
    let (head, own) = (hub.head(a), hub.uri(a));
    for (uri, reason) in [
        (
            format!("git://127.0.0.1/org/app/refs%2Fheads%2Fa/{head}"),
            "this queue lands only pull requests",
        ),
        (own.replace("/pull/1/", "/pull/9/"), "org/app has no pull request #9"),
        (own.replace("/app/", "/another/"), "is not in this queue's repository"),
        (own.replace(&head, &hub.head(b)), "#1 has new commits"),
        (hub.uri(b), "#2 is for other, and this queue lands on main"),
        ("phab://127.0.0.1/D1/1".to_owned(), "is not in this queue's repository"),
    ] {
        assert_has(&daemon.fails(&daemon.land(&uri).await).await, reason);
    }
    assert_eq!(hub.repo.files(), ["shared"]);
}

#[tokio::test]
async fn what_changes_during_the_build_is_seen_before_the_push_with_no_webhook_or_sweep() {
    let hub = Hub::new();
    hub.world().has_ci = false;
    let daemon = hub
        .daemon("checks = ['test']\npoll = '200ms'\nforge.sweep = '1h'\nforge.approvals = 1\n")
        .await;
    for (name, reason) in [
        ("a", "it is no longer ready: writer has asked for changes"),
        ("b", "#2 has new commits"),
        ("c", ""),
    ] {
        let number = hub.open(name);
        hub.review(number, "writer", "APPROVED");
        let (sqid, candidate) = (daemon.land(&hub.uri(number)).await, hub.candidate(name).await);
        match name {
            "a" => hub.review(number, "writer", "CHANGES_REQUESTED"),
            "b" => hub.push(number, "late", ("author", "late")),
            _ => hub.world().edit(number).is_closed = true,
        }
        hub.report(&candidate, "test", "success");
        assert_has(
            &daemon
                .ends_as(&sqid, if reason.is_empty() { "cancelled" } else { "error" })
                .await
                .last_error,
            reason,
        );
    }
    assert_eq!(hub.repo.files(), ["shared"]);
}

#[tokio::test]
async fn another_code_host_needs_only_the_exported_topics() {
    let hub = Hub::new();
    let config = hub
        .config("build = 'test'\n[commands.test]\nrun = 'true'\n")
        .replace("'github'", "'plugin'");
    let mut daemon = hub.daemon(QUICK).await;
    daemon.restart_with(&config).await;
    let sqid =
        daemon.land_as(stagehost_api::Strategy::SquashRebase, &[&hub.uri(hub.open("a"))]).await;
    let heard = async |topic| daemon.payloads("forge", topic).await.pop();
    assert_eq!(
        eventually("progress", async || heard("progress").await).await["entry"]["event"],
        "reviewing"
    );
    let review = json!({ "id": sqid, "queue": "q", "ruling": "ADMITTED", "details": [{ "message": "Its own words" }] });
    daemon.publish("forge review q", review).await;
    daemon
        .publish(
            "forge clearance-signal q",
            eventually("a clearance", async || heard("clearance").await).await,
        )
        .await;
    daemon.lands(&sqid).await;
    assert_eq!(hub.repo.log("%s"), ["Its own words"]);
}

#[tokio::test]
async fn a_private_app_is_known_by_the_settings_and_a_request_does_not_wait_for_a_forge_that_is_gone()
 {
    let hub = Hub::new();
    hub.world().protection = Some(
        json!({ "required_status_checks": { "checks": [{ "context": "scan", "app_id": 5 }] } }),
    );
    hub.world().exempt_queue();
    let (mut daemon, a, b) = (hub.daemon(QUICK).await, hub.open("a"), hub.open("b"));
    let head = hub.head(a);
    hub.world().status(&head, "private[bot]", json!({ "context": "scan", "state": "success" }));
    let [a, b] = daemon.land_each([&hub.uri(a), &hub.uri(b)]).await;
    lacks(&daemon, &a, "`scan` (of app 5) not reported yet").await;
    daemon.restart_with(&hub.config(&format!("{QUICK}forge.app_ids.private = 5"))).await;
    daemon.lands(&a).await;
    daemon
        .restart_with(
            &hub.config("build = 'test'\n[commands.test]\nrun = 'true'")
                .replace("forge.type = 'github'", ""),
        )
        .await;
    assert_has(&daemon.fails(&b).await, "the queue lost its `forge`");
}

#[tokio::test]
async fn rulesets_apply_where_classic_protection_is_disabled() {
    let hub = Hub::new();
    hub.world().policy.is_classic_protection_disabled = true;
    hub.world().rules = vec![
        json!({ "type": "pull_request", "parameters": { "required_approving_review_count": 1 } }),
    ];
    hub.world().exempt_queue();
    let daemon = hub.daemon(QUICK).await;
    let number = hub.queue("a");
    hub.tells(number, "0 of 1 approvals").await;
    hub.review(number, "writer", "APPROVED");
    daemon.lands("q/1").await;
}

#[tokio::test]
async fn merge_method_disabled_in_the_repository_is_refused() {
    let hub = Hub::new();
    hub.world().settings = json!({ "allow_merge_commit": false, "allow_rebase_merge": false });
    let mut daemon = hub.daemon(QUICK).await;
    assert_has(
        &hub.run_command(&daemon, "doctor").await.stdout,
        "main does not allow the strategy `rebase`; set `strategy` to one of [\"squash\"]",
    );
    let number = hub.open("a");
    hub.say(number, "/land merge");
    hub.tells(number, "the rules of main do not allow the strategy `merge`").await;
    daemon
        .restart_with(&hub.config(&format!("{QUICK}forge.ignore_rules = ['merge_methods']")))
        .await;
    hub.say(number, "/land merge");
    hub.merged(number).await;
}
