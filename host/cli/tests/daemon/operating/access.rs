//! Tokens, roles, sessions, the proxy's sign-in and the audit log.

use std::collections::BTreeSet;

use futures::StreamExt;
use serde_json::{Value, json};
use stagehost_testbed::Kind;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;

use super::{ADMIN, each, get_as, post, post_as};
use crate::support::*;

const GATEWAY: &str = "uber.submitqueue.gateway.SubmitQueueGateway";

/// The role that each method needs.
const NEEDS: [(&str, &str); 5] = [
    (
        "read",
        "ListStages GetStage ListTopics GetTopic ListLags ListMessages CountMessages ScanState GetWiring ListRoutes \
         ListBridges GetSettings GetRunLog ListHosts WhoAmI SignIn SignOut Ping List ListQueues GetRequestSummaryByID \
         GetRequestSummaryByChangeURI GetRequestHistoryByID GetRequestHistoryByChangeURI Explain ListEndings ListRequests",
    ),
    ("submit", "Land Cancel Retry ResolveRef Resolve"),
    (
        "operate",
        "PauseStage ResumeStage Publish PublishBatch PurgeMessages RequeueMessages RewindMessages EvictHost ListAudit \
         SetMode Examine TryChecks",
    ),
    ("deploy", "Deploy Rollback Promote Abort Reload Record GetRecordings"),
    ("administrator", "CreateToken ListTokens RevokeToken RepairScope Notify CatchUp"),
];
/// They show nothing of any one queue.
const FOR_ANY_QUEUE: [&str; 6] = ["WhoAmI", "GetWiring", "SignIn", "SignOut", "Ping", "ListQueues"];

/// Every method of every service, from the contracts.
fn methods() -> Vec<(&'static str, String)> {
    let files = [
        (ADMIN, include_str!("../../../../../proto/stagehost/admin/v1/admin.proto")),
        (
            "stagehost.forge.v1.Forge",
            include_str!("../../../../../proto/stagehost/forge/v1/forge.proto"),
        ),
        (
            "stagehost.queue.v1.MergeQueue",
            include_str!("../../../../../proto/stagehost/queue/v1/queue.proto"),
        ),
        (GATEWAY, include_str!("../../../../../proto/uber/submitqueue/gateway/gateway.proto")),
    ];
    let of_file = |(service, text): (&'static str, &'static str)| {
        let names =
            text.lines().filter_map(|line| line.trim().strip_prefix("rpc ")?.split('(').next());
        names.map(move |name| (name, format!("{service}/{name}")))
    };
    files.into_iter().flat_map(of_file).collect()
}

#[tokio::test]
async fn every_endpoint_with_no_token_and_with_each_role() {
    let daemon = Daemon::start(FAKE).await;
    let listed: BTreeSet<_> =
        NEEDS.iter().flat_map(|(_, names)| names.split_whitespace()).collect();
    assert_eq!(listed, methods().iter().map(|(name, _)| *name).collect());
    let mut tokens = vec![("administrator", daemon.token())];
    for role in ["read", "submit", "operate", "deploy"] {
        tokens.push((role, daemon.new_token(&format!("{role} --role {role}")).await));
    }
    let limited = daemon.new_token("limited --role submit,operate --queue other").await;

    for (name, path) in methods() {
        assert_eq!(post(&daemon, &path, &[], "{}").await.0, 401, "{name}");
        assert_eq!(post_as(&daemon, "wrong", &path, "{}").await.0, 401, "{name}");
        let (needed, _) = NEEDS
            .iter()
            .find(|(_, names)| names.split_whitespace().any(|own| own == name))
            .unwrap();
        for (role, token) in &tokens {
            let is_allowed = *needed == "read" || role == needed || *role == "administrator";
            let (status, body) = post_as(&daemon, token, &path, "{}").await;
            assert!(
                status != 401 && (status != 403) == is_allowed,
                "{name} as {role}: {status} {body}"
            );
        }
        for body in [
            json!({}),
            json!({ "scope": "q" }),
            json!({ "queue": "q" }),
            json!({ "selection": { "scope": "q" } }),
        ] {
            let (status, answer) = post_as(&daemon, &limited, &path, &body).await;
            let is_stopped = status == 403 || answer.contains("unrecognized field name");
            assert!(
                is_stopped || FOR_ANY_QUEUE.contains(&name),
                "{name} {body}: {status} {answer}"
            );
        }
    }

    for (token, status) in
        [("", 401), (&limited, 403)].into_iter().chain(tokens.iter().map(|(_, own)| (&**own, 200)))
    {
        assert_eq!(get_as(&daemon, token, "metrics").await.0, status);
        let channel = tonic::transport::Endpoint::new(format!("http://{}", daemon.address()))
            .unwrap()
            .connect_lazy();
        let mut request =
            tonic::Request::new(futures::stream::iter([] as [ServerReflectionRequest; 0]));
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        assert_eq!(
            ServerReflectionClient::new(channel).server_reflection_info(request).await.is_ok(),
            status != 401
        );
    }
    for path in ["", "assets/main.js", "healthz", "readyz"] {
        assert_eq!(get_as(&daemon, "", path).await.0, 200, "{path}");
    }
    assert_eq!(get_as(&daemon, "", "assets/..%2Findex.html").await.0, 404);
    assert_eq!(post(&daemon, "webhooks/none", &[], "{}").await.0, 404);
}

#[tokio::test]
async fn a_limited_token_works_in_its_own_queues_only() {
    let (repo, secret) = (Repo::new(), Repo::new());
    repo.branch("fix", &["a.txt=1"]);
    let others =
        format!("[repositories.secret]\nurl = {:?}\n[queues.main]\nfake = true\n", secret.path());
    let daemon = Daemon::start(&(repo.tested_queue() + &others)).await;
    let token = daemon.new_token("team --role submit --queue q").await;
    assert_has(&daemon.cli_as(&token, "land fix --wait").await.stdout, "landed");
    assert_eq!(daemon.cli_as(&token, "logs q/1").await.code, 0);
    assert_has(
        &daemon.cli_as(&token, "topic peek merge-queue/start --queue q").await.stdout,
        "q/1",
    );

    for line in [
        "list --queue main",
        "topic peek merge-queue/start",
        "state scan merge-queue --queue main",
        "hosts",
        "queue pause",
    ] {
        assert_eq!(daemon.cli_as(&token, line).await.code, 4, "{line}");
    }
    let request = json!({ "pipeline": "merge-queue", "scope": "q", "repository": "secret", "ref": "refs/heads/main" });
    assert_eq!(post_as(&daemon, &token, &format!("{ADMIN}/ResolveRef"), request).await.0, 404);
    assert_has(
        &daemon.refused("token create wide --role deploy --queue q").await,
        "cannot be limited",
    );
}

#[tokio::test]
async fn tokens_are_stored_hashed_and_end_on_every_host_with_their_sessions() {
    let probe = Probe::new();
    let Some(cluster) = Cluster::of_probe(Kind::Postgres, &probe, 2, LONG_LEASE).await else {
        return;
    };
    let [here, there] = &cluster.hosts[..] else { unreachable!() };
    let (token, who) = (here.new_token("ci --role read").await, format!("{ADMIN}/WhoAmI"));
    let sign_in = async || {
        let answer: Value =
            post_as(there, &token, &format!("{ADMIN}/SignIn"), "{}").await.1.parse().unwrap();
        answer["session"].as_str().unwrap().to_owned()
    };
    let (kept, left) = (sign_in().await, sign_in().await);
    assert_has(&post_as(here, &kept, &who, "{}").await.1, r#""name":"ci","roles":["read"]"#);
    assert_eq!(
        post_as(here, &kept, &format!("{ADMIN}/SignIn"), "{}").await.0,
        400,
        "a session must not renew itself"
    );
    assert_eq!(post_as(here, &left, &format!("{ADMIN}/SignOut"), "{}").await.0, 200);
    assert_eq!(post_as(there, &left, &who, "{}").await.0, 401);

    let stored = "SELECT tokens::text FROM tokens UNION SELECT sessions::text FROM sessions UNION SELECT audit::text FROM audit";
    let seen = [
        here.sql(stored).await.concat(),
        here.ok("token list --json").await,
        here.log(),
        there.log(),
    ]
    .concat();
    assert!(![&token, &kept, &here.token()].iter().any(|secret| seen.contains(*secret)), "{seen}");
    assert_has(&here.refused("token create ci --role read").await, "there is a token `ci`");

    assert_has(&here.exits_with(2, "token revoke ci").await, "pass --yes");
    here.ok("token revoke ci --yes").await;
    for secret in [&token, &kept] {
        assert_eq!(post_as(there, secret, &who, "{}").await.0, 401);
    }
    let brief = here.new_token("brief --role read --expires 1s").await;
    until("it to expire", async || post_as(there, &brief, &who, "{}").await.0 == 401).await;
}

#[tokio::test]
async fn a_proxy_vouches_for_its_users_but_not_for_other_sites() {
    let mut daemon = Daemon::stopped();
    daemon.configure(&format!(
        "[proxy]\nuser_header = 'x-user'\nsecret_env = 'PROXY'\n\
         users = {{ '*@example.com' = {{ roles = ['read'] }}, 'ops@example.com' = {{ roles = ['operate'] }} }}\n{FAKE}"
    ));
    daemon.env = vec![("PROXY", "sixteen-or-more-letters".into())];
    daemon.run().await;
    let (secret, ops) =
        (("stagehost-proxy-secret", "sixteen-or-more-letters"), ("x-user", "ops@example.com"));
    let own_origin = format!("http://{}", daemon.address());
    for (headers, status) in [
        (&[secret, ops][..], 200),
        (&[secret, ops, ("sec-fetch-site", "same-origin")], 200),
        (&[secret, ops, ("origin", &own_origin)], 200),
        (&[secret, ("x-user", "dev@example.com")], 403),
        (&[secret, ("x-user", "ops@example.org")], 403),
        (&[ops], 401),
        (&[("stagehost-proxy-secret", "a-guess"), ops], 401),
        (&[secret], 401),
        (&[secret, ops, ("x-user", "dev@example.com")], 401),
        (&[secret, ops, ("sec-fetch-site", "cross-site")], 403),
        (&[secret, ops, ("sec-fetch-site", "same-site")], 403),
        (&[secret, ops, ("origin", "http://127.0.0.1:1")], 403),
        (&[secret, ops, ("origin", "null")], 403),
    ] {
        let (got, body) =
            post(&daemon, &format!("{ADMIN}/PauseStage"), headers, json!({ "stage": "hook" }))
                .await;
        assert_eq!(got, status, "{headers:?}: {body}");
    }
    let actors = each(&daemon.json("audit --action PauseStage").await["entries"], "actor");
    assert_eq!(
        actors,
        [
            "user:dev@example.com",
            "user:ops@example.com",
            "user:ops@example.com",
            "user:ops@example.com"
        ]
    );
}

#[tokio::test]
async fn the_audit_log_has_every_change_under_the_true_name_and_outlasts_a_crash() {
    let probe = Probe::new();
    let mut daemon = Daemon::start(&(probe.config() + FAKE)).await;
    let token = daemon.new_token("oncall --role submit,operate,deploy").await;
    daemon.save("two");
    for line in [
        "land --uri a",
        "queue pause --reason release",
        r#"topic publish probe/work {"name":"private"}"#,
        r#"topic publish probe/work {"name":"private"}"#,
        "stage deploy first two.wasm",
        "stage list",
        "stage rollback second",
        "token list",
        "token revoke oncall --yes",
    ] {
        daemon.cli_as(&token, line).await;
    }
    let forged = [("authorization", &*format!("Bearer {token}")), ("stagehost-forwarded", "x")];
    assert_ne!(
        post(&daemon, &format!("{ADMIN}/PauseStage"), &forged, json!({ "stage": "hook" })).await.0,
        200
    );
    daemon.kill();
    daemon.run().await;

    let entries = daemon.json("audit --actor oncall").await["entries"].take();
    assert_eq!(
        each(&entries, "action"),
        ["RevokeToken", "Rollback", "Deploy", "PublishBatch", "SetMode", "Land"]
    );
    assert_eq!(
        each(&entries, "error").iter().map(|own| !own.is_empty()).collect::<Vec<_>>(),
        [true, true, false, false, false, false]
    );
    let details = each(&entries, "detail").concat();
    assert!(
        details.contains("release")
            && details.contains("two.wasm")
            && !details.contains("private")
            && details.len() < 1000,
        "{details}"
    );
    assert!(
        each(&daemon.json("stage show first").await["history"], "actor")[0].starts_with("oncall (")
    );
}

#[tokio::test]
async fn past_a_limit_the_refusal_names_it() {
    let daemon = Daemon::start(&format!("calls_per_second = 1\n{FAKE}")).await;
    let (token, who) = (daemon.new_token("eager --role read").await, format!("{ADMIN}/WhoAmI"));
    let answers: Vec<_> = futures::stream::iter(0..200)
        .map(|_| post_as(&daemon, &token, &who, "{}"))
        .buffered(20)
        .collect()
        .await;
    let (_, words) = answers.iter().find(|(status, _)| *status == 429).unwrap();
    assert_has(words, "`eager` may make 1 calls a second");
    assert!(answers.iter().filter(|(status, _)| *status == 200).count() >= 5);

    let deep = format!(r#"{{"payload":{}1{}}}"#, r#"{"a":"#.repeat(100_000), "}".repeat(100_000));
    let hook = json!({ "pipeline": "merge-queue", "scope": "q", "topic": "hook", "partition": "p", "payload": deep });
    let uris: Vec<_> = (0..101).map(|number| number.to_string()).collect();
    for (path, body, words) in [
        (format!("{ADMIN}/Publish"), hook, "recursion limit exceeded"),
        (
            format!("{GATEWAY}/Land"),
            json!({ "queue": "q", "change": { "uris": uris } }),
            "1 to 100 URIs",
        ),
        (
            format!("{ADMIN}/ListMessages"),
            json!({ "selection": { "deadLetters": true }, "limit": 1001 }),
            "at most 1,000",
        ),
    ] {
        let (status, answer) = post_as(&daemon, &daemon.token(), &path, body).await;
        assert!(
            status == 400 && answer.contains(words) && answer.len() < 1000,
            "{status} {answer:.500}"
        );
    }
}

#[tokio::test]
async fn lifting_the_pause_of_one_scope_lifts_no_hold() {
    let probe = Probe::new().with("[retry]\nattempts = 1");
    let daemon = probe.start().await;
    for number in 0..15 {
        let task = json!({ "name": number.to_string(), "rejectIn": "first" });
        daemon.publish("probe work p", task).await;
    }
    until("the hold", async || daemon.stage("first").await.is_held).await;
    let token = daemon.new_token("team --role operate --queue r").await;
    for line in [
        "stage pause first --scope r",
        r#"topic publish probe/work {"name":"r","retry":"no"} --scope r"#,
        "stage resume first --scope r",
    ] {
        assert_eq!(daemon.cli_as(&token, line).await.code, 0, "{line}");
    }
    until("both scopes to be held", async || daemon.stage("first").await.retrying == 2).await;
    assert_eq!(daemon.messages("probe", "work_dlq").await.len(), 10);
}

#[tokio::test]
async fn the_audit_log_tells_publishes_apart_and_cannot_be_flooded() {
    let daemon = Daemon::start(&format!("{FAKE}[queues.r]\nfake = true")).await;
    daemon.refused(r#"topic publish merge-queue/hook {"nothing":1} --queue q"#).await;
    for queue in ["q", "r", "r"] {
        daemon.ok(&format!("topic publish merge-queue/hook {{}} --queue {queue}")).await;
        post_as(&daemon, &daemon.token(), &format!("{ADMIN}/SignOut"), "{}").await;
    }
    let entries = daemon.json("audit").await["entries"].take();
    assert_eq!(
        each(&entries, "action"),
        ["PublishBatch", "SignOut", "PublishBatch", "PublishBatch"]
    );
    assert_eq!(each(&entries, "error"), ["", "", "", "its payloads had problems"]);
}
