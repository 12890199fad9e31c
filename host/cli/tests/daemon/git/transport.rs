//! Stalled remotes, and where a credential may go.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use crate::support::*;

const PASSING_BUILD: &str = "[commands.test]\nrun = 'true'\n";

/// Starts a daemon whose remote hangs, ignoring SIGTERM, in each fetch that requests `commit`. The id of each
/// hung process is appended to the file `stalled`.
async fn start_with_stalling_fetch(repo: &Repo, commit: &str, stall_timeout: &str) -> Daemon {
    let directory = repo.beside("").display().to_string();
    let hook = format!(
        r#"request=$(cat)
        if [ ! -e {directory}/open ] && echo "$request" | head -1 | grep -q {commit}; then
            trap '' TERM; echo $$ >>{directory}/stalled
            while [ -d {directory} ]; do sleep 0.05; done
        fi
        echo "$request" | "$@""#
    );
    write_script(&repo.beside("pack-objects"), &hook);
    let config = format!("[uploadpack]\npackObjectsHook = {directory}/pack-objects\n");
    fs::write(repo.beside("gitconfig"), config).unwrap();
    let repository = format!("url = {:?}\nstall_timeout = '{stall_timeout}'", repo.path());
    let other_queue = "[queues.other]\nrepository = 'app'\nbuild = 'test'\nbranch = 'release'\n";
    let mut daemon = Daemon::stopped();
    daemon.configure(&[PASSING_BUILD, &Repo::queue_at(&repository), other_queue].concat());
    daemon.env = vec![("GIT_CONFIG_GLOBAL", repo.beside("gitconfig").into())];
    daemon.run().await;
    daemon
}

async fn wait_for_stalled_process(repo: &Repo) -> String {
    eventually("a stalled fetch", async || {
        fs::read_to_string(repo.beside("stalled")).ok()?.lines().next().map(str::to_owned)
    })
    .await
}

#[tokio::test]
async fn stalled_fetch_delays_no_other_queue() {
    let repo = Repo::new();
    repo.branch("release", &["release=1"]);
    let stalling = repo.branch("a", &["a=1"]);
    let daemon = start_with_stalling_fetch(&repo, &repo.rev("a"), "1h").await;
    daemon.land(&stalling).await;
    let process = wait_for_stalled_process(&repo).await;
    let other = repo.branch_from("release", "b", &["b=1"]);
    daemon.lands(&daemon.try_land("other", &[&other], 0).await.unwrap()).await;
    assert!(is_alive(&process));
}

#[tokio::test]
async fn stalled_fetch_times_out_with_a_reason_and_its_processes_end() {
    let repo = Repo::new();
    let stalling = repo.branch("a", &["a=1"]);
    let daemon = start_with_stalling_fetch(&repo, &repo.rev("a"), "1s").await;
    let request = daemon.land(&stalling).await;
    let process = wait_for_stalled_process(&repo).await;
    until("the reason", async || daemon.ok("status --queue q").await.contains("git fetch stalled"))
        .await;
    until("the stalled process to end", async || !is_alive(&process)).await;
    fs::write(repo.beside("open"), "").unwrap();
    daemon.lands(&request).await;
}

#[tokio::test]
async fn stopping_the_daemon_ends_the_children_of_git() {
    let repo = Repo::new();
    let script = format!("echo $$ >{:?}; exec sleep 600", repo.beside("stalled"));
    write_script(&repo.beside("ssh"), &script);
    let mut daemon = Daemon::stopped();
    daemon.configure(&[PASSING_BUILD, &Repo::queue_at("url = 'git@localhost:app.git'")].concat());
    daemon.env =
        vec![("GIT_SSH_COMMAND", repo.beside("ssh").into()), ("GIT_SSH_VARIANT", "simple".into())];
    daemon.run().await;
    daemon.land(&repo.branch("a", &["a=1"])).await;
    let ssh = wait_for_stalled_process(&repo).await;
    daemon.send_sigterm();
    until("the drain", async || daemon.log().contains("draining")).await;
    daemon.send_sigterm();
    daemon.exited().await;
    until("ssh to end", async || !is_alive(&ssh)).await;
}

/// Answers every request with `respond(path)`. Returns the port, and the header lines that it has got.
fn serve(respond: impl Fn(&str) -> String + Send + 'static) -> (u16, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let received = Arc::new(Mutex::new(Vec::new()));
    let log = received.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = lines.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default();
            let response = respond(path);
            log.lock().unwrap().extend(lines);
            write!(stream, "HTTP/1.1 {response}\r\nConnection: close\r\n\r\n").ok();
        }
    });
    (port, received)
}

async fn start_over_http(repository: &str) -> Daemon {
    let mut daemon = Daemon::stopped();
    daemon.configure(&[PASSING_BUILD, &Repo::queue_at(repository)].concat());
    daemon.env = vec![("APP_TOKEN", GitHttp::TOKEN.into()), ("no_proxy", "localhost".into())];
    daemon.run().await;
    daemon
}

#[tokio::test]
async fn credential_does_not_follow_a_redirect_to_another_server() {
    let repo = Repo::new();
    let (other_port, received) =
        serve(|_| "401 Unauthorized\r\nWWW-Authenticate: Basic".to_owned());
    let (port, _) =
        serve(move |path| format!("302 Found\r\nLocation: http://localhost:{other_port}{path}"));
    for repository in [
        format!("url = 'http://localhost:{port}/app.git'\ntoken_env = 'APP_TOKEN'"),
        format!("url = 'http://user:password@localhost:{port}/app.git'"),
        format!("url = 'http://token@localhost:{port}/app.git'"),
    ] {
        let daemon = start_over_http(&repository).await;
        daemon.land(&repo.branch("a", &["a=1"])).await;
        let expected =
            format!("redirects to another server, http://localhost:{other_port}/app.git,");
        assert_has(&daemon.retrying("validate").await, &expected);
    }
    assert_eq!(*received.lock().unwrap(), [""; 0]);
}

#[tokio::test]
async fn redirect_on_the_same_server_is_followed() {
    let repo = Repo::new();
    let url = GitHttp::serve(&repo).url.replace("/app.git", GitHttp::RENAMED_PATH);
    let daemon = start_over_http(&format!("url = '{url}'\ntoken_env = 'APP_TOKEN'")).await;
    repo.branch("a", &["a=1"]);
    daemon.lands(&daemon.land_with("a").await).await;
}

#[tokio::test]
async fn password_in_the_url_is_on_no_command_line() {
    let repo = Repo::new();
    let url = GitHttp::serve(&repo).url;
    let password = GitHttp::TOKEN.replace('-', "%2D");
    let url = url.replace("://", &format!("://x-access-token:{password}@"));
    let mut daemon = Daemon::stopped();
    daemon.configure(&[PASSING_BUILD, &Repo::queue_at(&format!("url = '{url}'"))].concat());
    // It records the arguments of git and of its children.
    let trace = repo.beside("trace");
    daemon.env = vec![("GIT_TRACE2_EVENT", trace.clone().into()), ("no_proxy", "localhost".into())];
    daemon.env.push(("GIT_TRACE2_REDACT", "0".into()));
    daemon.run().await;
    daemon.lands(&daemon.land(&repo.branch("a", &["a=1"])).await).await;
    let trace = fs::read_to_string(trace).unwrap();
    assert_has(&trace, "remote-http");
    for secret in [&password, GitHttp::TOKEN, GitHttp::BASIC] {
        assert!(!trace.contains(secret) && !daemon.log().contains(secret));
    }
}
