//! The `http` capability, against servers on loopback.

use std::fs;
use std::sync::{Arc, Mutex};

use axum::extract::Request;
use serde_json::json;

use crate::support::*;

const TOKEN: &str = "s3cret-t0ken";

/// Answers `?to=URL` with a redirect, and all else by repeating the credentials. Returns its URL,
/// and the requests that it has had.
async fn serve() -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, seen) = (
        format!("http://{}", listener.local_addr().unwrap()),
        Arc::<Mutex<Vec<String>>>::default(),
    );
    let log = seen.clone();
    let answer = async move |request: Request| {
        let (head, body) = request.into_parts();
        let credentials: Vec<_> = head.headers.get_all("authorization").iter().collect();
        let line = format!(
            "{} {credentials:?} {:?}",
            head.uri.path(),
            axum::body::to_bytes(body, 100).await.unwrap()
        );
        log.lock().unwrap().push(line.clone());
        match head.uri.query().and_then(|query| query.strip_prefix("to=")) {
            Some(next) => {
                (axum::http::StatusCode::FOUND, [("location", next.to_owned())], String::new())
            }
            None => (axum::http::StatusCode::OK, [("set-cookie", "session=hush".to_owned())], line),
        }
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    (url, seen)
}

#[tokio::test]
async fn a_stage_reaches_only_its_granted_hosts_and_never_sees_their_credentials() {
    let ((granted, seen), (other, seen_by_other)) = (serve().await, serve().await);
    let probe = Probe::new()
        .with("[stages.third]\nconsumes = ['work']\nwrites = ['third/']\ncapabilities = ['http']");
    fs::copy(fixture("fetcher"), probe.path("third.wasm")).unwrap();
    assert_has(
        &Daemon::refusal(&probe.config()).await,
        "add \"probe/third\" to the `stages` of one of [hosts]",
    );

    let own = format!(
        "[hosts.api]\nurl = '{granted}/api'\nstages = ['probe/third']\ntoken_env = 'API_TOKEN'\n"
    );
    let mut daemon =
        probe.daemon(&format!("{own}[hosts.other]\nurl = '{other}'\nstages = ['probe/first']"));
    daemon.env = vec![("API_TOKEN", TOKEN.into()), ("no_proxy", "127.0.0.1".into())];
    daemon.run().await;
    daemon.ok("stage record third").await;
    let denied = "is not among the [hosts] granted to this stage";
    for (count, (url, answer)) in [
        (format!("{granted}/api/direct"), r#"/api/direct ["Bearer ************"] b"hello""#),
        (format!("{granted}/api/moved?to={granted}/api/new"), "/api/new"),
        (format!("{granted}/api/moved?to={other}/"), denied),
        (format!("{other}/api"), denied),
        (format!("{granted}/apix"), denied),
        (format!("{granted}/api/../admin"), denied),
        (format!("{granted}/api/%2e%2e%2fadmin"), denied),
    ]
    .into_iter()
    .enumerate()
    {
        daemon.publish("probe work p", json!({ "name": url })).await;
        assert_has(&daemon.handled("third", count + 1).await[count], answer);
    }
    let paths = ["direct", "moved", "new", "moved"];
    assert_eq!(
        *seen.lock().unwrap(),
        paths.map(|path| format!(r#"/api/{path} ["Bearer {TOKEN}"] b"hello""#))
    );
    assert!(seen_by_other.lock().unwrap().is_empty());

    daemon.ok("stage recordings third calls.json").await;
    let cache = [("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"))];
    let replay = stagehost(
        &daemon.path(""),
        &["plugin", "replay", "calls.json", fixture("fetcher").to_str().unwrap()],
        &cache,
    )
    .await;
    assert_eq!(
        (&*replay.stdout, seen.lock().unwrap().len()),
        ("7 same, 0 different\n", paths.len())
    );
    let kept = [
        fs::read_to_string(daemon.path("calls.json")).unwrap(),
        daemon.log(),
        daemon.handled("third", 0).await.concat(),
    ]
    .concat();
    assert!(!kept.contains(TOKEN) && !kept.contains("hush"));
}
