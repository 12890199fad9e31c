//! Pushes to a protected branch on GitHub.

use serde_json::{Value, json};

use super::hub::{Hub, QUICK};
use crate::support::*;

fn require_classic_checks(hub: &Hub, checks: Value) {
    hub.world().protection = Some(json!({
        "required_pull_request_reviews": { "bypass_pull_request_allowances": { "users": [{ "login": "queue" }] } },
        "required_status_checks": { "checks": checks },
    }));
}

#[test]
fn fake_rejects_the_pushes_that_github_rejects() {
    let hub = Hub::new();
    let root = hub.repo.rev("main");
    let base = hub.commit("refs/heads/main", "main", "base", ("author", "base"));
    let linear = hub.commit("refs/heads/linear", "main", "linear", ("author", "linear"));
    let checked = hub.commit("refs/heads/checked", "main", "checked", ("author", "checked"));
    hub.world().check_run(&checked, (5, 1), "test", Some("success"));
    hub.world().check_run(&linear, (6, 1), "test", Some("success"));
    let merge =
        hub.repo.git(&["commit-tree", "-m", "merge", "-p", &base, "-p", &linear, "linear^{tree}"]);
    let push = |pusher: &str, commit: &str| {
        let result = hub.push_as(pusher, &format!("+{commit}:refs/heads/main"));
        hub.repo.git(&["update-ref", "refs/heads/main", &base]);
        result
    };

    let queue = json!({ "users": [{ "login": "queue" }] });
    let checks = json!({ "checks": [{ "context": "test", "app_id": 5 }] });
    let reviews = json!({ "bypass_pull_request_allowances": queue });
    // The protection, a push that it rejects, the message, and a commit that the queue may push.
    let classic_cases = [
        (json!({}), ("queue", &root), "Cannot force-push", Some(&merge)),
        (
            json!({ "required_pull_request_reviews": reviews }),
            ("writer", &linear),
            "through a pull request",
            Some(&linear),
        ),
        (
            json!({ "required_pull_request_reviews": reviews, "required_status_checks": checks }),
            ("queue", &linear),
            "Required status check \"test\" is expected",
            Some(&checked),
        ),
        (json!({ "restrictions": queue }), ("writer", &linear), "Cannot update", Some(&linear)),
        (
            json!({ "required_linear_history": { "enabled": true } }),
            ("queue", &merge),
            "merge commits",
            Some(&linear),
        ),
        (json!({ "lock_branch": { "enabled": true } }), ("queue", &linear), "Cannot update", None),
    ];
    for (protection, (pusher, commit), message, accepted) in classic_cases {
        hub.world().protection = Some(protection);
        let error = push(pusher, commit).unwrap_err();
        assert!(error.contains("GH006") && error.contains(message), "{error}");
        accepted.into_iter().for_each(|commit| push("queue", commit).unwrap());
    }
    hub.world().policy.is_queue_admin = true;
    push("queue", &linear).unwrap();
    hub.world().protection = Some(json!({ "enforce_admins": { "enabled": true } }));
    hub.world().policy.has_classic_merge_queue = true;
    assert_has(&push("queue", &linear).unwrap_err(), "through the merge queue");

    hub.world().protection = None;
    let checks = json!({ "required_status_checks": [{ "context": "test", "integration_id": 5 }] });
    let ruleset_cases = [
        ("pull_request", json!({}), &linear, "through a pull request"),
        ("required_status_checks", checks, &linear, "Required status check"),
        ("update", Value::Null, &linear, "Cannot update"),
        ("merge_queue", Value::Null, &linear, "through the merge queue"),
        ("required_linear_history", Value::Null, &merge, "merge commits"),
        ("non_fast_forward", Value::Null, &root, "Cannot force-push"),
    ];
    for ((rule_type, parameters, commit, message), id) in ruleset_cases.into_iter().zip(1..) {
        hub.world().rules =
            vec![json!({ "type": rule_type, "parameters": parameters, "ruleset_id": id })];
        let error = push("queue", commit).unwrap_err();
        assert!(error.contains("GH013") && error.contains(message), "{error}");
        hub.world().policy.bypassed_rulesets.insert(id);
        push("queue", commit).unwrap();
        assert_has(&push("writer", commit).unwrap_err(), message);
    }
}

#[tokio::test]
async fn required_queue_status_is_set_on_the_pushed_commit() {
    let hub = Hub::new();
    let own_check = json!({ "context": "stagehost", "app_id": null });
    require_classic_checks(&hub, json!([own_check, { "context": "test", "app_id": 1 }]));
    let daemon = hub.daemon(&format!("{QUICK}strategy = 'squash'\n")).await;
    let plain = hub.queue("a");
    let head = hub.head(plain);
    hub.world().check_run(&head, (1, 1), "test", Some("success"));
    hub.merged(plain).await;

    require_classic_checks(&hub, json!([own_check]));
    // Only a copy of this one's commit is built, so GitHub has not seen the commit itself.
    let skipping = hub.open("fork");
    hub.world().edit(skipping).title = "Docs [skip ci]".into();
    daemon.lands(&daemon.land(&hub.uri(skipping)).await).await;
    assert_eq!(hub.repo.log("%s"), ["Add a (#1)", "Docs [skip ci] (#2)"]);
    assert_eq!(hub.repo.git(&["for-each-ref", "refs/stagehost"]), "");
    assert_eq!(
        hub.run_command(&daemon, "doctor").await.stdout.matches("branch protection").count(),
        0
    );
}

#[tokio::test]
async fn classic_check_that_passed_only_on_a_copy_holds_the_queue_and_names_the_setting() {
    let hub = Hub::new();
    hub.world().has_ci = false;
    require_classic_checks(&hub, json!([{ "context": "test", "app_id": 1 }]));
    let daemon = hub.daemon(&format!("{QUICK}strategy = 'squash'\nretries = 2\n")).await;
    let number = hub.open("a");
    let head = hub.head(number);
    hub.world().check_run(&head, (1, 1), "test", Some("success"));
    hub.say(number, "/land");
    let flaky = hub.candidate("a").await;
    hub.world().check_run(&flaky, (1, 1), "test", Some("failure"));
    let copy = hub.candidate("a").await;
    hub.world().check_run(&copy, (1, 1), "test", Some("success"));
    let comment =
        hub.tells(number, "\"Require status checks to pass before merging\" rejects").await;
    assert_has(&comment, &format!("commit {flaky:.12} (check `test` failed)"));

    let checks = json!({ "required_status_checks": [{ "context": "test", "integration_id": 1 }] });
    {
        let mut world = hub.world();
        world.protection = None;
        world.rules = vec![
            json!({ "type": "required_status_checks", "ruleset_id": 1, "parameters": checks }),
        ];
        world.policy.bypassed_rulesets.insert(1);
    }
    daemon.lands("q/1").await;
    assert_eq!(hub.repo.log("%s"), ["Add a (#1)"]);
}

#[tokio::test]
async fn doctor_names_each_setting_that_would_reject_a_push() {
    let hub = Hub::new();
    let daemon = Daemon::stopped();
    daemon.configure(
        &hub.config(&format!("{QUICK}forge.ignore_rules = ['lock_branch', 'restrictions']")),
    );
    hub.report(&hub.repo.rev("main"), "test", "success");
    let others = json!({ "users": [{ "login": "writer" }], "apps": [{ "slug": "queue" }] });
    hub.world().protection = Some(json!({
        "required_pull_request_reviews": { "bypass_pull_request_allowances": others },
        "required_status_checks": { "checks": [{ "context": "test", "app_id": null }, { "context": "stagehost", "app_id": null }] },
        "restrictions": others,
        "lock_branch": { "enabled": true },
    }));
    hub.world().policy.has_classic_merge_queue = true;
    let checks = json!({ "required_status_checks": [{ "context": "test" }] });
    hub.world().rules =
        vec![json!({ "type": "required_status_checks", "ruleset_id": 1, "parameters": checks })];
    hub.world().policy.rules_for_all_branches =
        vec![json!({ "type": "creation", "ruleset_id": 2 })];
    let output = hub.run_command(&daemon, "doctor").await;
    for expected in [
        "\"Require a pull request before merging\" would refuse its pushes to main",
        "\"Require status checks to pass before merging\" would refuse its pushes to main; it applies to every pushed commit that lacks `test`, and",
        "\"Restrict who can push to matching branches\"",
        "\"Require merge queue\"",
        "\"Lock branch\"",
        "the ruleset \"rules-1\" would refuse its pushes to main",
        "the ruleset \"rules-2\" would refuse its pushes to stagehost/main/build-1",
    ] {
        assert_has(&output.stdout, expected);
    }
    assert_eq!(output.stderr, "error: found 7 problems\n");

    hub.world().exempt_queue();
    hub.world().policy.bypassed_rulesets.insert(2);
    let output = hub.run_command(&daemon, "doctor").await;
    assert_eq!(output.code, 0, "{}", output.stdout);
}
