//! Follows the steps of `docs/from-github.md`, with the workflow and the commands that it shows.

use std::process::Command;

use serde_json::{Value, json};

use super::hub::Hub;
use crate::support::*;

const GUIDE: &str = include_str!("../../../../../docs/from-github.md");

const WORKFLOW_PATH: &str = ".github/workflows/ci.yml";

/// A typical workflow for GitHub's merge queue.
const OLD_WORKFLOW: &str = "\
on: { pull_request: , merge_group: , push: { branches: [main] } }
jobs:
  integration: { if: github.event_name == 'merge_group', steps: [run: make integration] }
  test: { needs: integration, if: always(), steps: [run: make test] }
  deploy: { if: github.event_name == 'push', steps: [run: make deploy] }
";

/// The guide's first code block in `language`.
fn get_code_block(language: &str) -> &'static str {
    let (_, rest) = GUIDE.split_once(&format!("```{language}\n")).unwrap();
    rest.split_once("```").unwrap().0
}

/// The arguments of the guide's `stagehost` command that starts with `subcommand`.
fn get_arguments(subcommand: &str) -> String {
    let script = get_code_block("sh").replace("\\\n", " ");
    let mut commands = script.lines().filter_map(|line| line.strip_prefix("stagehost "));
    commands.find(|command| command.starts_with(subcommand)).unwrap().to_owned()
}

fn new_checks_rule(ruleset_id: u64) -> Value {
    let checks = json!([{ "context": "test", "integration_id": 1 }, { "context": "stagehost" }]);
    json!({ "type": "required_status_checks", "ruleset_id": ruleset_id, "parameters": { "required_status_checks": checks } })
}

fn open_ready_pull_request(hub: &Hub, name: &str) -> usize {
    let number = hub.open(name);
    let head = hub.head(number);
    hub.world().check_run(&head, (1, 1), "test", Some("success"));
    hub.review(number, "writer", "APPROVED");
    number
}

/// Follows the guide on a protected `hub`. `allow_pushes` carries out step 3, before which `doctor`
/// must report `expected_problems`.
async fn follow_guide(hub: &Hub, expected_problems: &[&str], allow_pushes: impl FnOnce()) {
    let mut daemon = Daemon::stopped();
    hub.commit_files("main", &[(WORKFLOW_PATH, OLD_WORKFLOW)]);
    let unchecked = hub.open("unchecked");
    open_ready_pull_request(hub, "earlier");

    // Step 1.
    hub.create_app(&daemon.path("app.pem"));

    // Step 4 comes early, to show that `doctor` notices the steps that are left out.
    let init = get_arguments("init")
        .replace("https://github.com", &hub.url)
        .replace("123456", "7")
        .replace("WEBHOOK_SECRET", "SECRET");
    let output =
        hub.run_command(&daemon, &format!("{init} --forge github --listen 127.0.0.1:0")).await;
    assert_eq!(output.code, 0, "{}", output.stderr);
    let problems = hub.run_command(&daemon, "doctor").await.stdout;
    assert_has(&problems, "`test` does not run on candidates");
    expected_problems.iter().for_each(|expected| assert_has(&problems, expected));

    // Step 2. The trigger alone is not enough.
    hub.commit_files(
        "main",
        &[(WORKFLOW_PATH, &OLD_WORKFLOW.replace("[main]", "[main, 'stagehost/**']"))],
    );
    let problems = hub.run_command(&daemon, "doctor").await.stdout;
    assert_has(
        &problems,
        "job `integration`: `if: github.event_name == 'merge_group'` skips it on candidates",
    );
    assert_has(
        &problems,
        "job `deploy`: `if: github.event_name == 'push'` also runs it on candidates",
    );
    hub.commit_files("main", &[(WORKFLOW_PATH, get_code_block("yaml"))]);

    // Steps 3 and 4.
    allow_pushes();
    let output = hub.run_command(&daemon, &get_arguments("doctor")).await;
    assert_eq!(output.code, 0, "{}", output.stdout);

    // Steps 5 and 6. Only webhooks can announce these pull requests before the test times out.
    let config = std::fs::read_to_string(daemon.path("stagehost.toml")).unwrap();
    daemon.configure(&(config.replace("label = \"land\"", "sweep = '1h'") + "poll = '200ms'\n"));
    daemon.env = hub.env().into_iter().map(|(name, value)| (name, value.into())).collect();
    daemon.run().await;
    assert_has(GUIDE, "`/webhooks/github`");
    hub.send_webhooks_to_url(format!("http://{}/webhooks/github", daemon.address()));
    let numbers = ["a", "b", "c"].map(|name| open_ready_pull_request(hub, name));
    hub.push(numbers[2], "docs", ("author", "Docs [skip ci]"));
    let head = hub.head(numbers[2]);
    hub.world().check_run(&head, (1, 1), "test", Some("success"));
    hub.review(numbers[2], "writer", "APPROVED");
    for number in [unchecked].into_iter().chain(numbers) {
        hub.say(number, "/land");
    }
    for number in numbers {
        hub.merged(number).await;
    }
    hub.tells(unchecked, "0 of 1 approvals").await;
    assert_eq!(hub.repo.files(), [WORKFLOW_PATH, "a", "b", "c", "docs", "shared"]);

    let by_hand = open_ready_pull_request(hub, "by-hand");
    let error =
        hub.push_as("writer", &format!("{}:refs/heads/main", hub.head(by_hand))).unwrap_err();
    assert_has(&error, "Required status check \"stagehost\" is expected");
}

#[tokio::test]
async fn guide_works_with_classic_protection() {
    let hub = Hub::new();
    let mut protection = json!({
        "required_pull_request_reviews": { "required_approving_review_count": 1, "dismiss_stale_reviews": true },
        "required_status_checks": { "checks": [{ "context": "test", "app_id": 1 }] },
        "restrictions": { "apps": [] },
        "required_linear_history": { "enabled": true },
        "enforce_admins": { "enabled": true },
    });
    hub.world().protection = Some(protection.clone());
    hub.world().policy.has_classic_merge_queue = true;
    let settings = [
        "Require a pull request before merging",
        "Require status checks to pass before merging",
        "Restrict who can push to matching branches",
        "Require merge queue",
    ];
    settings.iter().for_each(|setting| assert_has(GUIDE, setting));
    follow_guide(&hub, &settings, || {
        let app = json!({ "apps": [{ "slug": "queue" }] });
        protection["required_pull_request_reviews"]["bypass_pull_request_allowances"] = app.clone();
        protection["restrictions"] = app;
        protection.as_object_mut().unwrap().remove("required_status_checks");
        let mut world = hub.world();
        world.protection = Some(protection);
        world.rules = vec![new_checks_rule(1)];
        world.policy.bypassed_rulesets.insert(1);
        world.policy.has_classic_merge_queue = false;
    })
    .await;
}

#[tokio::test]
async fn guide_works_with_rulesets() {
    let hub = Hub::new();
    let reviews =
        json!({ "required_approving_review_count": 1, "dismiss_stale_reviews_on_push": true });
    hub.world().rules = vec![
        json!({ "type": "pull_request", "ruleset_id": 1, "parameters": reviews }),
        json!({ "type": "merge_queue", "ruleset_id": 1, "parameters": {} }),
        new_checks_rule(2),
        json!({ "type": "required_linear_history", "ruleset_id": 3 }),
        json!({ "type": "non_fast_forward", "ruleset_id": 3 }),
    ];
    let problems = ["the ruleset \"rules-1\" would refuse", "the ruleset \"rules-2\" would refuse"];
    follow_guide(&hub, &problems, || {
        let mut world = hub.world();
        world.rules.retain(|rule| rule["type"] != "merge_queue");
        world.policy.bypassed_rulesets.extend([1, 2]);
    })
    .await;
}

#[tokio::test]
async fn guide_diff_command_lists_the_changes_of_a_whole_batch() {
    let hub = Hub::new();
    hub.world().has_ci = false;
    let daemon = hub.daemon(super::hub::QUICK).await;
    let uris = ["a", "b"].map(|name| hub.uri(hub.open(name)));
    daemon.land_each(uris.each_ref().map(String::as_str)).await;
    let candidate = hub.candidate("a b").await;
    hub.repo.work(&["fetch", "origin"]);
    hub.repo.work(&["checkout", "--detach", &candidate]);
    let mut lines = get_code_block("yaml").lines();
    let command = lines.find_map(|line| line.find("git diff").map(|start| &line[start..])).unwrap();
    let clone = hub.repo.beside("clone");
    assert!(
        Command::new("sh").args(["-c", command]).current_dir(&clone).status().unwrap().success()
    );
    assert_eq!(std::fs::read_to_string(clone.join("changed.txt")).unwrap(), "a\nb\n");
}
