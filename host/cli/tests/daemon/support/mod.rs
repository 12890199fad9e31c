mod automation;
mod ci;
mod cluster;
mod daemon;
mod git_http;
mod probe;
mod queue;
mod repo;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use automation::Automation;
pub use ci::{Ci, with_ci};
pub use cluster::{Cluster, LONG_LEASE, SHORT_LEASE};
pub use daemon::{BINARY, Daemon, Output, command, stagehost};
pub use git_http::GitHttp;
pub use probe::{Probe, variant};
pub use repo::Repo;

/// Only a failing test waits this long. It covers compiling every component on a slow machine.
const PATIENCE: Duration = Duration::from_secs(300);

pub const FAKE: &str = "[queues.q]\nfake = true\n";

/// Polls until there is a value.
pub async fn eventually<T>(what: &str, mut poll: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = poll().await {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(15)).await;
    }
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(())).await;
}

pub fn fixture(name: &str) -> PathBuf {
    let path = Path::new(env!("STAGEHOST_GUESTS")).join(format!("fixture_{name}.wasm"));
    assert!(path.exists(), "the fixtures are not built; run `cargo xtask test`");
    path
}

/// Configuration that runs the saboteur in place of a bundled stage.
pub fn sabotaged(pipeline: &str, stage: &str) -> String {
    format!("[pipelines.{pipeline}.stages.{stage}]\ncomponent = {:?}\n", fixture("saboteur"))
}

pub fn write_script(path: &Path, body: &str) {
    use std::os::unix::fs::PermissionsExt;
    // Through a child process: a file that this one has open, as it forks, cannot be executed.
    let write = std::process::Command::new("sh")
        .args(["-c", r#"printf '#!/bin/sh\n%s\n' "$1" >"$0.new""#])
        .arg(path)
        .arg(body)
        .status();
    assert!(write.unwrap().success());
    let new = path.with_added_extension("new");
    std::fs::set_permissions(&new, std::fs::Permissions::from_mode(0o755)).unwrap();
    std::fs::rename(new, path).unwrap();
}

/// A zombie counts as gone, since a container may have nothing that reaps it.
pub fn is_alive(pid: &str) -> bool {
    let ps =
        std::process::Command::new("ps").args(["-o", "stat=", "-p", pid.trim()]).output().unwrap();
    ps.status.success() && !ps.stdout.trim_ascii().starts_with(b"Z")
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
