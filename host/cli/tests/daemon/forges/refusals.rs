//! Requests and pushes that the code host refuses, and whose fault each refusal is.

use serde_json::json;

use super::hub::{Hub, LEAKED_SECRET, QUICK};
use crate::support::*;

async fn wait_for_status_text(daemon: &Daemon, text: &str) {
    until(text, async || daemon.ok("status --queue q").await.contains(text)).await;
}

/// Opens a pull request from a fork, whose commit no push to the repository has been checked for.
fn open_fork_with_file(hub: &Hub, name: &str, file: (&str, &str)) -> usize {
    let number = hub.open(name);
    let head = hub.commit_files("scratch", &[file]);
    hub.world().set_head(number, &head);
    hub.repo.git(&["update-ref", "-d", "refs/heads/scratch"]);
    number
}

#[tokio::test]
async fn refused_candidate_push_ends_only_its_request_with_the_remote_message() {
    let hub = Hub::new();
    hub.world().policy.has_push_protection = true;
    hub.world().policy.lacks_workflow_permission = true;
    let daemon = hub.daemon(&format!("{QUICK}budget = 2\nmax_batch = 8\nretries = 1\n")).await;
    let secret = open_fork_with_file(&hub, "fork-secret", ("key", LEAKED_SECRET));
    let first = hub.open("a");
    let workflow =
        open_fork_with_file(&hub, "fork-workflow", (".github/workflows/ci.yml", "on: push"));
    let uris = [secret, first, workflow, hub.open("b")].map(|number| hub.uri(number));
    let sqids = daemon.land_each(uris.each_ref().map(String::as_str)).await;
    assert_has(&daemon.fails(&sqids[0]).await, "Push cannot contain secrets");
    assert_has(&daemon.fails(&sqids[2]).await, "without `workflows` permission");
    daemon.lands(&sqids[1]).await;
    daemon.lands(&sqids[3]).await;
    assert_has(&hub.tells(secret, "Push cannot contain secrets").await, "[remote rejected]");
    assert_eq!(hub.repo.files(), ["a", "b", "shared"]);
    until("the queue branches to be deleted", async || {
        hub.repo.git(&["for-each-ref", "refs/heads/stagehost"]).is_empty()
    })
    .await;
}

#[tokio::test]
async fn refusal_of_every_queue_branch_holds_the_queue_and_blames_nobody() {
    let hub = Hub::new();
    hub.world().policy.rules_for_all_branches =
        vec![json!({ "type": "creation", "ruleset_id": 2 })];
    let daemon = hub.daemon(QUICK).await;
    let sqid = daemon.land(&hub.uri(hub.open("a"))).await;
    wait_for_status_text(&daemon, "the remote refused stagehost/main/build-1").await;
    hub.world().policy.bypassed_rulesets.insert(2);
    daemon.lands(&sqid).await;
    assert_eq!(daemon.count(&sqid, "building").await, 1);
}

#[tokio::test]
async fn branch_named_like_the_prefix_is_reported_and_the_prefix_is_a_setting() {
    let hub = Hub::new();
    hub.repo.git(&["branch", "stagehost", "main"]);
    hub.report(&hub.repo.rev("main"), "test", "success");
    let mut daemon = hub.daemon(QUICK).await;
    let message = "the branch `stagehost` prevents the creation of queue branches";
    assert_has(&hub.run_command(&daemon, "doctor").await.stdout, message);
    let sqid = daemon.land(&hub.uri(hub.open("a"))).await;
    wait_for_status_text(&daemon, message).await;

    hub.world().queue_branch_prefix = "ci/queue/";
    daemon.restart_with(&hub.config(&format!("{QUICK}branch_prefix = 'ci/queue'"))).await;
    daemon.lands(&sqid).await;
    assert_eq!(hub.run_command(&daemon, "doctor --try-ci").await.code, 0);
    let refusal = Daemon::refusal("[queues.q]\nfake = true\nbranch_prefix = 'queue/'").await;
    assert_has(&refusal, "`branch_prefix` must be a valid branch name");
}

#[tokio::test]
async fn renamed_repository_is_named_as_the_cause() {
    let hub = Hub::new();
    hub.door().is_renamed = true;
    let daemon = hub.daemon(QUICK).await;
    let sqid = daemon.land(&hub.uri(hub.open("a"))).await;
    let message = "renamed or transferred, update `url`";
    until(message, async || daemon.summary(&sqid).await.last_error.contains(message)).await;
    assert_has(&hub.run_command(&daemon, "doctor").await.stdout, message);
    hub.door().is_renamed = false;
    daemon.lands(&sqid).await;
}

#[tokio::test]
async fn fine_grained_token_is_named_as_the_cause() {
    let hub = Hub::new();
    hub.door().is_fine_grained = true;
    let daemon = hub.daemon(QUICK).await;
    let message = "a fine-grained personal access token cannot read check runs";
    assert_has(&hub.run_command(&daemon, "doctor").await.stdout, message);
    hub.queue("a");
    wait_for_status_text(&daemon, message).await;
}
