//! No failure of the machine blames a change, and no change stalls the machine.

use std::fs;
use std::io::Read;
use std::net::{TcpListener, TcpStream};

use super::machine::*;
use crate::checkouts::add_submodule;
use crate::support::*;

/// The daemon gets 4 MiB for `work`, in a mount namespace of its own. Its build runs `script` if that exists.
#[cfg(target_os = "linux")]
async fn start_on_small_disk(repo: &Repo) -> Daemon {
    let mut daemon = Daemon::stopped();
    daemon.binary = daemon.path("stagehost");
    let mount = "mkdir work && mount -t tmpfs -o size=4m tmpfs work && exec \"$@\"";
    write_script(
        &daemon.binary,
        &format!("exec unshare -Urm sh -c '{mount}' sh {BINARY:?} \"$@\""),
    );
    let command = "run = 'test ! -e script || sh ./script'";
    daemon.configure(&format!("{}[commands.test]\n{command}", repo.queue()));
    daemon.run().await;
    daemon
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_build_that_filled_the_disk_leaves_no_files() {
    let repo = Repo::new();
    let daemon = start_on_small_disk(&repo).await;
    let filling = daemon.land(&push_files(&repo, "filling", &[("script", "yes >output")])).await;
    wait_for_cause(&daemon, "is full; free some space").await;
    daemon.cancel(&filling, "").await;
    daemon.ends_as(&filling, "cancelled").await;
    let work = format!("/proc/{}/cwd/work", daemon.pid().as_raw_pid());
    until("the space to be free", async || {
        let disk = rustix::fs::statvfs(&work).unwrap();
        disk.f_bavail * disk.f_frsize > 2 << 20
    })
    .await;
    land_and_get_log(&daemon, &push_files(&repo, "next", &[])).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_holds_the_queue_and_says_so() {
    let large = "x".repeat(600_000);
    let write_large = "head -c 600000 /dev/zero >output || { rm output; exit 1; }";
    for file in [("large", &*large), ("script", write_large)] {
        let repo = Repo::new();
        let daemon = start_on_small_disk(&repo).await;
        land_and_get_log(&daemon, &push_files(&repo, "first", &[])).await;
        let filler = format!("/proc/{}/cwd/work/filler", daemon.pid().as_raw_pid());
        fs::write(&filler, "").unwrap();
        let disk = rustix::fs::statvfs(&filler).unwrap();
        fs::write(&filler, vec![1; (disk.f_bavail * disk.f_frsize) as usize - (256 << 10)])
            .unwrap();

        let request = daemon.land(&push_files(&repo, "second", &[file])).await;
        wait_for_cause(&daemon, "is full; free some space").await;
        fs::remove_file(filler).unwrap();
        daemon.lands(&request).await;
    }
}

/// Queues a change that adds a submodule on `server`, which accepts and never replies. Returns the request,
/// and the connection of the first fetch.
async fn queue_stalled_submodule(
    daemon: &Daemon,
    repo: &Repo,
    server: &TcpListener,
) -> (String, TcpStream) {
    repo.branch("stalled", &[]);
    let url = format!("http://{}/library.git", server.local_addr().unwrap());
    add_submodule(repo, "library", &url, &"1".repeat(40));
    let request = daemon.land(&repo.push("stalled")).await;
    server.set_nonblocking(true).unwrap();
    let (connection, _) = eventually("a fetch", async || server.accept().ok()).await;
    (request, connection)
}

#[tokio::test]
async fn cancel_stops_a_checkout_that_waits_for_a_submodule() {
    let repo = Repo::new();
    let repository = format!("url = {:?}\nstall_timeout = '1h'", repo.path());
    let daemon = Daemon::start(&format!(
        "{}budget = 1\n[commands.test]\nrun = 'true'",
        Repo::queue_at(&repository)
    ))
    .await;
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let (request, mut connection) = queue_stalled_submodule(&daemon, &repo, &server).await;
    daemon.cancel(&request, "").await;
    daemon.ends_as(&request, "cancelled").await;
    connection.set_nonblocking(true).unwrap();
    until("git to hang up", async || matches!(connection.read(&mut [0; 4096]), Ok(0))).await;
    land_and_get_log(&daemon, &push_files(&repo, "next", &[])).await;
}

#[tokio::test]
async fn the_timeout_ends_a_checkout_that_waits_for_a_submodule() {
    let repo = Repo::new();
    let daemon =
        Daemon::start(&format!("{}[commands.test]\nrun = 'true'\ntimeout = '2s'", repo.queue()))
            .await;
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let (request, _connection) = queue_stalled_submodule(&daemon, &repo, &server).await;
    let next = daemon.land(&push_files(&repo, "next", &[])).await;
    assert_has(&daemon.fails(&request).await, "it timed out");
    daemon.lands(&next).await;
}

/// Only root can make a directory that the daemon's user cannot delete, as a container does.
#[tokio::test]
async fn a_workspace_that_cannot_be_cleaned_is_retired_with_a_notice() {
    if !is_root() {
        return eprintln!("skipped: it needs root");
    }
    let repo = Repo::new();
    let server = GitHttp::serve(&repo);
    let mut daemon = Daemon::stopped();
    let repository = format!("url = '{}'\ntoken_env = 'GIT_TOKEN'", server.url);
    daemon.configure(&format!(
        "{}budget = 1\n[commands.test]\nrun = 'true'",
        Repo::queue_at(&repository)
    ));
    daemon.env.push(("GIT_TOKEN", GitHttp::TOKEN.into()));
    drop_privileges(&mut daemon).await;
    daemon.run().await;
    land_and_get_log(&daemon, &push_files(&repo, "first", &[])).await;
    let output_directory = find_first_workspace(&daemon).unwrap().join("checkout/output");
    fs::create_dir(&output_directory).unwrap();
    fs::write(output_directory.join("file"), "").unwrap();

    let request = daemon.land(&push_files(&repo, "second", &[])).await;
    wait_for_cause(&daemon, "the workspace is retired").await;
    daemon.lands(&request).await;
    let findings = run_cli(&daemon, &["doctor", "--skip-build"]).await.stdout;
    assert_has(&findings, ".retired as root");
}

#[tokio::test]
async fn a_list_of_uris_too_long_for_a_variable_is_in_a_file() {
    let run =
        r#"if test -n "$SQ_BASE_URIS_FILE"; then grep -o change- "$SQ_BASE_URIS_FILE" | wc -l; fi"#;
    let daemon =
        Daemon::start(&format!("[commands.test]\nrun = '{run}'\n{FAKE}build = 'test'\nbudget = 8"))
            .await;
    daemon.pause("land").await;
    let mut last_request = String::new();
    for request_index in 0..7 {
        let uris: Vec<_> =
            (0..100).map(|index| format!("change-{request_index}-{index:0240}")).collect();
        let uris: Vec<_> = uris.iter().map(String::as_str).collect();
        last_request = daemon.land_as(stagehost_api::Strategy::Default, &uris).await;
    }
    daemon.shows(&last_request, "built").await;
    daemon.resume("land").await;
    daemon.lands(&last_request).await;
    assert_eq!(daemon.ok(&format!("logs {last_request}")).await.trim(), "600");
}
