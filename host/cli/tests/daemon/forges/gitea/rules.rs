//! Gitea's merge settings, dependencies, statuses and workflows.

use axum::extract::Request;
use serde_json::{Value, json};

use super::Team;
use crate::forges::Server;
use crate::support::*;

pub fn shorten_intervals(config: String) -> String {
    config.replace("label = \"land\"", "sweep = '1s'") + "poll = '500ms'\n"
}

/// Forwards to `url`, and adds what later versions of Gitea have to the replies of this one.
fn start_newer_gitea_proxy(url: String) -> Server {
    Server::start(axum::Router::new().fallback(async move |request: Request| {
        let (mut head, body) = request.into_parts();
        head.headers.remove("host");
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let forwarded =
            client.request(head.method, format!("{url}{}", head.uri)).headers(head.headers);
        let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
        let response = forwarded.body(body).send().await.unwrap();
        let status = response.status();
        let mut body: Value = response.json().await.unwrap_or_default();
        if head.uri.path().ends_with("/version") {
            body["version"] = json!("1.28.0");
        } else if head.uri.path().contains("/branch_protections/") {
            body["block_on_codeowner_reviews"] = json!(true);
        }
        (status, body.to_string())
    }))
}

#[tokio::test]
async fn merge_styles_dependencies_protected_files_and_skipped_jobs_are_enforced() {
    let Some(team) = Team::start().await else { return };
    let settings = json!({ "has_pull_requests": true, "allow_manual_merge": true, "allow_merge_commits": false });
    team.call("admin", "PATCH .", settings).await;
    let protection = json!({ "rule_name": "main", "enable_push": true, "protected_file_patterns": "*.md; CI/**.y?l" });
    team.call("admin", "POST ./branch_protections", protection).await;
    team.local.branch("a", &["a=1 docs/a.md=1"]);
    team.open("author", "main", "a").await;
    let mut daemon = team.init("--check test", shorten_intervals).await;
    daemon.run().await;
    team.say("author", 1, "/land merge").await;
    team.tells(1, "the rules of main do not allow the strategy `merge`").await;

    team.call("admin", "POST ./issues", json!({ "title": "Decide first" })).await;
    let blocker = json!({ "owner": "admin", "repo": "app", "index": 2 });
    team.call("admin", "POST ./issues/1/dependencies", blocker).await;
    team.say("author", 1, "/land squash").await;
    team.tells(1, "it depends on #2, which is open").await;
    team.call("admin", "PATCH ./issues/2", json!({ "state": "closed" })).await;

    let candidate = eventually("a queue branch", async || {
        let line = team.local.work(&["ls-remote", "origin", "refs/heads/stagehost/*"]);
        line.split_once('\t').map(|(commit, _)| commit.to_owned())
    })
    .await;
    // As Gitea Actions reports a skipped job up to 1.24.
    let skipped =
        json!({ "context": "test", "state": "success", "description": "Has been skipped" });
    team.call("admin", &format!("POST ./statuses/{candidate}"), skipped).await;
    until("the skipped check", async || daemon.ok("status").await.contains("check `test` skipped"))
        .await;
    team.report(&candidate, "success").await;
    team.tells(1, "**Landed**").await;
    assert_eq!(team.subjects(), ["Add a (#1)"]);

    team.local.branch("b", &["ci/jobs/test.yml=1"]);
    team.open("author", "main", "b").await;
    team.say("author", 3, "/land").await;
    team.tells(3, "it changes the protected file ci/jobs/test.yml").await;

    team.call("admin", "PATCH .", json!({ "name": "renamed" })).await;
    let refusal = daemon.refused(&format!("land {}/admin/app/pulls/1", team.server.url)).await;
    assert_has(&refusal, "renamed or transferred");
}

#[tokio::test]
async fn unreadable_rules_of_later_versions_hold_the_queue() {
    let Some(team) = Team::start().await else { return };
    let directory = team.local.beside("clone/.gitea/workflows");
    std::fs::create_dir_all(&directory).unwrap();
    let workflow = "name: CI\non: { push: { paths: [src/**] } }\njobs:\n  test: { runs-on: any, steps: [run: make] }\n";
    std::fs::write(directory.join("ci.yml"), workflow).unwrap();
    team.local.commit("checks=1");
    team.local.push("main");
    team.call("admin", "PATCH .", json!({ "has_actions": true })).await;
    let protection =
        json!({ "rule_name": "main", "enable_push": true, "block_on_outdated_branch": true });
    team.call("admin", "POST ./branch_protections", protection).await;
    team.local.branch("a", &["a=1"]);
    team.open("author", "main", "a").await;

    let proxy = start_newer_gitea_proxy(team.server.url.clone());
    let edit =
        |config: String| shorten_intervals(config).replace("[\"test\"]", "['CI / test (push)']");
    let mut daemon = team.init(&format!("--check test --api {}/api/v1", proxy.url), edit).await;
    let fix = r#"forge.ignore_rules = ["block_on_codeowner_reviews", "required_workflows"]"#;
    let problems = team.stagehost(&daemon, "doctor").await.stdout;
    assert_has(&problems, fix);
    assert_has(&problems, ".gitea/workflows/ci.yml: `on.push.paths` can skip a candidate");
    daemon.run().await;
    team.say("author", 1, "/land").await;
    team.tells(1, fix).await;
}
