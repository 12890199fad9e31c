//! Buildkite, against a fake of the build calls in its REST API reference.

use std::sync::{Arc, Mutex};

use axum::extract::Request;
use axum::http::StatusCode;
use serde_json::{Value, json};

use super::{Server, query_of};
use crate::support::*;

const BUILDS: &str = "/v2/organizations/org/pipelines/app/builds";

#[derive(Default)]
struct Pipeline {
    builds: Vec<Value>,
    /// The next build is made, and its answer lost.
    swallows: bool,
}

impl Pipeline {
    fn answer(&mut self, head: &axum::http::request::Parts, body: Value) -> Option<(u16, Value)> {
        if head.headers["authorization"] != "Bearer s3cret" {
            return Some((401, json!({ "message": "Authentication required" })));
        }
        let parts: Vec<_> = head.uri.path().strip_prefix(BUILDS)?.split('/').skip(1).collect();
        match (head.method.as_str(), &parts[..]) {
            ("POST", []) if body["commit"].is_string() && body["branch"].is_string() => {
                let (mut build, number) = (body, self.builds.len() + 1);
                (build["number"], build["state"], build["blocked"]) =
                    (json!(number), json!("scheduled"), json!(false));
                build["web_url"] = json!(format!("https://kite.invalid/org/app/builds/{number}"));
                Some((201, self.builds.push_mut(build).clone()))
            }
            ("GET", []) => {
                let field = |name: &str| format!("/{}", name.replace('[', "/").replace(']', ""));
                let fits = |build: &&Value| {
                    query_of(&head.uri)
                        .iter()
                        .all(|(name, value)| build.pointer(&field(name)) == Some(&json!(value)))
                };
                Some((200, self.builds.iter().rev().filter(fits).cloned().collect()))
            }
            (method, [number, rest @ ..]) => {
                let build = self.builds.get_mut(number.parse::<usize>().ok()? - 1)?;
                if (method, rest) == ("PUT", &["cancel"]) {
                    build["state"] = json!("canceled");
                }
                Some((200, build.clone()))
            }
            _ => None,
        }
    }
}

/// Serves `pipeline`, and starts a queue that builds on it.
async fn start_queue(pipeline: &Arc<Mutex<Pipeline>>) -> (Server, Repo, Daemon) {
    let own = pipeline.clone();
    let server = Server::start(axum::Router::new().fallback(async move |request: Request| {
        let (head, body) = request.into_parts();
        let body = serde_json::from_slice(&axum::body::to_bytes(body, usize::MAX).await.unwrap())
            .unwrap_or_default();
        let (status, body) = own
            .lock()
            .unwrap()
            .answer(&head, body)
            .unwrap_or((404, json!({ "message": "Not Found" })));
        if status == 201 && std::mem::take(&mut own.lock().unwrap().swallows) {
            std::future::pending::<()>().await;
        }
        (StatusCode::from_u16(status).unwrap(), body.to_string())
    }));
    let (repo, mut daemon, url) =
        (Repo::new(), Daemon::stopped(), server.url.clone() + BUILDS.trim_end_matches("/builds"));
    let queue = repo
        .queue()
        .replace("build = 'test'", &format!("buildkite = '{url}'\npoll = '100ms'\nbudget = 1"));
    daemon.configure(&format!(
        "{queue}[hosts.kite]\nurl = '{url}'\ntoken_env = 'KITE'\nstages = ['forge/forge-run']"
    ));
    daemon.env = vec![("KITE", "s3cret".into()), ("no_proxy", "127.0.0.1".into())];
    daemon.run().await;
    (server, repo, daemon)
}

#[tokio::test]
async fn a_build_is_given_its_commit_found_after_a_crash_followed_and_cancelled() {
    let pipeline = Arc::new(Mutex::new(Pipeline { swallows: true, ..Pipeline::default() }));
    let (_server, repo, mut daemon) = start_queue(&pipeline).await;
    let build = async |number: usize| {
        eventually("a build", async || pipeline.lock().unwrap().builds.get(number - 1).cloned())
            .await
    };
    let set = async |number: usize, state: &str, is_blocked: bool| {
        build(number).await;
        let own = &mut pipeline.lock().unwrap().builds[number - 1];
        (own["state"], own["blocked"]) = (json!(state), json!(is_blocked));
    };

    let uri = repo.branch("a", &["a=1"]);
    let (a, first) = (daemon.land(&uri).await, build(1).await);
    let commit = repo.rev(first["branch"].as_str().unwrap());
    let env = json!({ "SQ_QUEUE": "q", "SQ_COMMIT": commit, "SQ_BASE_URIS": "[]", "SQ_HEAD_URIS": json!([uri]).to_string() });
    assert_eq!((&first["commit"], &first["env"]), (&json!(commit), &env));
    daemon.kill();
    daemon.run().await;
    set(1, "passed", true).await;
    until("it to be blocked", async || {
        daemon.ok("status").await.contains("Buildkite has it as `blocked`")
    })
    .await;
    set(1, "passed", false).await;
    daemon.lands(&a).await;
    assert_eq!((repo.rev("main"), pipeline.lock().unwrap().builds.len()), (commit, 1));

    let b = daemon.land(&repo.branch("b", &["b=1"])).await;
    set(2, "canceled", false).await;
    set(3, "failed", false).await;
    assert_eq!(build(4).await["env"]["SQ_HEAD_URIS"], "[]");
    set(4, "passed", false).await;
    assert_has(&daemon.fails(&b).await, "https://kite.invalid/org/app/builds/3");
    let c = daemon.land(&repo.branch("c", &["c=1"])).await;
    build(5).await;
    daemon.cancel(&c, "").await;
    until("it to be cancelled", async || build(5).await["state"] == "canceled").await;
    until("the queue branches to go", async || {
        repo.git(&["for-each-ref", "refs/heads/stagehost"]).is_empty()
    })
    .await;
}

#[tokio::test]
async fn final_block_step_passes_and_one_before_other_steps_fails_at_once() {
    let pipeline = Arc::new(Mutex::new(Pipeline::default()));
    let (_server, repo, daemon) = start_queue(&pipeline).await;
    let stop_at_block_step = async |number: usize, later_jobs: &[Value]| {
        until("a build", async || pipeline.lock().unwrap().builds.len() >= number).await;
        let jobs = [
            json!({ "type": "script", "state": "passed" }),
            json!({ "type": "waiter" }),
            json!({ "type": "manual", "state": "blocked", "label": "Release?" }),
        ];
        let build = &mut pipeline.lock().unwrap().builds[number - 1];
        build["jobs"] = json!([&jobs, later_jobs].concat());
        build["state"] = json!("passed");
        build["blocked"] = json!(true);
    };
    let complete = daemon.land(&repo.branch("a", &["a=1"])).await;
    stop_at_block_step(1, &[]).await;
    daemon.lands(&complete).await;

    let incomplete = daemon.land(&repo.branch("b", &["b=1"])).await;
    stop_at_block_step(2, &[json!({ "type": "script", "state": "blocked" })]).await;
    // The branch alone.
    stop_at_block_step(3, &[]).await;
    assert_has(&daemon.fails(&incomplete).await, "stopped at the block step `Release?`");
}

#[tokio::test]
async fn examination_finds_a_branch_named_like_the_prefix_without_a_code_host() {
    let (_server, repo, daemon) = start_queue(&Arc::default()).await;
    let examine = async || {
        let request = stagehost_api::forge::ExamineRequest { queue: "q".to_owned() };
        daemon.client.forge().examine(request).await.unwrap().into_inner().problems
    };
    assert_eq!(examine().await, [""; 0]);
    repo.git(&["branch", "stagehost/main", "main"]);
    assert_has(&examine().await.concat(), "the branch `stagehost/main` prevents the creation");
}
