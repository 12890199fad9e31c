//! Passing a freeze needs the role `operate`, however the request is made.

use serde_json::{Value, json};
use stagehost_api::Client;
use stagehost_api::gateway::LandRequest;
use stagehost_api::queue::Priority;
use stagehost_testbed::Kind;
use tonic::Code;

use crate::support::*;

const FREEZE: &str = "freezes = [{ from = '2020-01-01', until = '2999-01-01' }]\n";
const REFUSAL: &str = "a hotfix during a freeze needs the role `operate`";

async fn start_frozen_daemon() -> Daemon {
    Daemon::start(&format!("{FAKE}{FREEZE}")).await
}

/// Calls `Land` over gRPC, with a claim to the role `operate` in the request.
async fn land_hotfix(daemon: &Daemon, token: &str, uri: &str) -> tonic::Result<String> {
    let request = LandRequest {
        queue: "q".into(),
        change: Some(stagehost_api::Change { uris: vec![uri.into()] }),
        priority: Priority::Hotfix.into(),
        caller_roles: vec!["operate".into()],
        ..LandRequest::default()
    };
    let client = Client::new(&daemon.address(), token).unwrap();
    Ok(client.gateway().land(request).await?.into_inner().sqid)
}

async fn post_json(daemon: &Daemon, token: &str, method: &str, request: Value) -> (u16, String) {
    let url = format!("http://{}/{method}", daemon.address());
    let request = reqwest::Client::new().post(url).bearer_auth(token).json(&request);
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

#[tokio::test]
async fn a_hotfix_during_a_freeze_needs_operate_over_grpc_json_and_the_cli() {
    let daemon = start_frozen_daemon().await;
    let submitter = daemon.new_token("submitter --role submit").await;

    let status = land_hotfix(&daemon, &submitter, "a").await.unwrap_err();
    assert_eq!(status.code(), Code::PermissionDenied);
    assert_has(status.message(), REFUSAL);
    for priority in [json!("HOTFIX"), json!(2)] {
        let request = json!({
            "queue": "q",
            "change": { "uris": ["a"] },
            "priority": priority,
            "callerRoles": ["operate"],
        });
        let method = "uber.submitqueue.gateway.SubmitQueueGateway/Land";
        let (status, body) = post_json(&daemon, &submitter, method, request).await;
        assert_eq!(status, 403, "{body}");
        assert_has(&body, REFUSAL);
    }
    let output = daemon.cli_as(&submitter, "land --uri a --priority hotfix").await;
    assert_eq!(output.code, 4);
    assert_has(&output.stderr, REFUSAL);
    assert_has(&daemon.ok("audit --action Land --json").await, REFUSAL);

    assert_eq!(daemon.cli_as(&submitter, "land --uri a --priority high").await.code, 0);
    daemon.waits_for("q/1", "the freeze").await;
    let operator = daemon.new_token("operator --role submit,operate --queue q").await;
    daemon.lands(&land_hotfix(&daemon, &operator, "b").await.unwrap()).await;
    daemon.waits_for("q/1", "the freeze").await;
}

#[tokio::test]
async fn a_submitters_hotfix_lands_outside_a_freeze_and_waits_for_one_that_starts_later() {
    let daemon = Daemon::start(FAKE).await;
    let submitter = daemon.new_token("submitter --role submit").await;
    daemon.lands(&land_hotfix(&daemon, &submitter, "a").await.unwrap()).await;

    daemon.pause("land").await;
    let waiting = land_hotfix(&daemon, &submitter, "b").await.unwrap();
    daemon.parked_at("land").await;
    let passing = land_hotfix(&daemon, &daemon.token(), "c").await.unwrap();
    daemon.configure(&format!("{FAKE}{FREEZE}"));
    daemon.ok("reload").await;
    daemon.resume("land").await;
    daemon.lands(&passing).await;
    daemon.waits_for(&waiting, "the freeze").await;

    daemon.configure(FAKE);
    daemon.ok("reload").await;
    daemon.lands(&waiting).await;
}

#[tokio::test]
async fn a_retried_hotfix_has_the_roles_of_the_caller_who_retries() {
    let daemon = start_frozen_daemon().await;
    let submitter = daemon.new_token("submitter --role submit").await;
    daemon.ok("queue pause").await;
    for uri in ["a", "b"] {
        let sqid = land_hotfix(&daemon, &daemon.token(), uri).await.unwrap();
        daemon.cancel(&sqid, "").await;
        daemon.ends_as(&sqid, "cancelled").await;
    }
    let output = daemon.cli_as(&submitter, "retry q/1").await;
    assert_eq!(output.code, 1);
    assert_has(&output.stdout, REFUSAL);
    let request = json!({ "queue": "q", "sqids": ["q/1"], "caller_roles": ["operate"] });
    let (_, body) =
        post_json(&daemon, &submitter, "stagehost.queue.v1.MergeQueue/Retry", request).await;
    assert_has(&body, REFUSAL);

    daemon.configure(FAKE);
    daemon.ok("reload").await;
    assert_has(&daemon.cli_as(&submitter, "retry q/1").await.stdout, "queued as q/3");
    daemon.configure(&format!("{FAKE}{FREEZE}"));
    daemon.ok("reload").await;
    assert_has(&daemon.ok("retry q/2").await, "queued as q/4");
    daemon.ok("queue resume").await;
    daemon.lands("q/4").await;
    daemon.waits_for("q/3", "the freeze").await;
}

#[tokio::test]
async fn neither_a_submitters_publish_nor_a_bridge_can_start_a_hotfix() {
    let daemon = start_frozen_daemon().await;
    let submitter = daemon.new_token("submitter --role submit").await;
    let start =
        json!({ "id": "q/1", "queue": "q", "change": { "uris": ["a"] }, "priority": "HOTFIX" });
    let request = json!({
        "pipeline": "merge-queue",
        "scope": "q",
        "topic": "start",
        "partition": "q",
        "payload": start.to_string(),
    });
    let (status, body) =
        post_json(&daemon, &submitter, "stagehost.admin.v1.Admin/Publish", request).await;
    assert_eq!(status, 403, "{body}");

    // A bridge can receive `order`, which has no priority.
    daemon.publish("merge-queue order q", json!({ "queue": "q", "uri": "a" })).await;
    daemon.waits_for("q/1", "the freeze").await;
    let bridge = "[bridges.in]\npipeline = 'merge-queue'\nreceive = ['start']\nurl = 'redis://127.0.0.1:1'\nstream = 's'";
    assert_has(&Daemon::refusal(&format!("{FAKE}{bridge}")).await, "`start`");
}

#[tokio::test]
async fn a_forwarded_hotfix_keeps_the_roles_of_its_caller() {
    let Some(mut cluster) = Cluster::on(Kind::Postgres).await else { return };
    for _ in 0..2 {
        cluster.add(&format!("{FAKE}{FREEZE}"));
    }
    cluster.run().await;
    let submitter = cluster.hosts[0].new_token("submitter --role submit").await;
    let operator = cluster.hosts[0].new_token("operator --role submit,operate").await;
    cluster.balanced("merge-queue", 2).await;
    // One of the hosts does not own the queue.
    for (host, uri) in cluster.hosts.iter().zip(["a", "b"]) {
        let status = land_hotfix(host, &submitter, uri).await.unwrap_err();
        assert_has(status.message(), REFUSAL);
        host.lands(&land_hotfix(host, &operator, uri).await.unwrap()).await;
    }
}

#[tokio::test]
async fn a_roles_key_that_names_no_repeated_string_field_is_refused() {
    for field_name in ["caller_role", "queue"] {
        let service = format!(
            "{{ name = 'stagehost.queue.v1.MergeQueue', scope = 'queue', roles = '{field_name}' }}"
        );
        let config = format!("{FAKE}[pipelines.merge-queue.stages.control]\nservice = {service}");
        assert_has(&Daemon::refusal(&config).await, "`roles` must name a repeated string field");
    }
}
