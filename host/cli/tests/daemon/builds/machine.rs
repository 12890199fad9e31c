//! Sets a daemon up as if on another machine: without user namespaces, or as an unprivileged user.

#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use crate::support::*;

const NOBODY: u32 = 65_534;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Bubblewrap,
    Landlock,
}

/// Returns a stopped daemon whose builds will run under `backend`.
pub fn create_daemon(backend: Backend) -> Daemon {
    let mut daemon = Daemon::stopped();
    if backend == Backend::Landlock {
        let directory = daemon.path("programs");
        fs::create_dir(&directory).unwrap();
        let refusal = "echo 'bwrap: No permissions to create new namespace' >&2; exit 1";
        write_script(&directory.join("bwrap"), refusal);
        prepend_to_path(&mut daemon, &directory);
    }
    daemon
}

pub fn prepend_to_path(daemon: &mut Daemon, directory: &Path) {
    let configured =
        daemon.env.iter().rfind(|(name, _)| *name == "PATH").map(|(_, path)| path.clone());
    let path = configured.or(std::env::var_os("PATH")).unwrap();
    let directories = [directory.to_owned()].into_iter().chain(std::env::split_paths(&path));
    daemon.env.push(("PATH", std::env::join_paths(directories).unwrap()));
}

/// Runs a command in the environment that the daemon has.
pub async fn run_cli(daemon: &Daemon, args: &[&str]) -> Output {
    let env: Vec<_> =
        daemon.env.iter().map(|(name, value)| (*name, value.to_str().unwrap())).collect();
    stagehost(&daemon.path(""), args, &env).await
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Gives a configured daemon and its directory to `nobody`. A test that is not root is unprivileged already.
pub async fn drop_privileges(daemon: &mut Daemon) {
    if !is_root() {
        return;
    }
    // `check` touches the compiled components that the daemon needs. Compiling them again would be slow.
    let started = SystemTime::now();
    assert_eq!(run_cli(daemon, &["check"]).await.stderr, "");
    let compile_cache = daemon.path("compiled");
    fs::create_dir(&compile_cache).unwrap();
    let shared_cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stagehost/compiled");
    for entry in shared_cache.read_dir().unwrap().flatten() {
        if entry
            .metadata()
            .and_then(|metadata| metadata.modified())
            .is_ok_and(|time| time >= started)
        {
            fs::copy(entry.path(), compile_cache.join(entry.file_name())).ok();
        }
    }
    daemon.env.push(("STAGEHOST__COMPILE_CACHE", compile_cache.into()));
    daemon.env.push(("HOME", daemon.path("home").into()));
    let owner = format!("{NOBODY}:{NOBODY}");
    assert!(
        Command::new("chown").args(["-R", &owner]).arg(daemon.path("")).status().unwrap().success()
    );
    // The target directory may be closed to other users.
    daemon.binary = daemon.path("stagehost");
    if fs::hard_link(BINARY, &daemon.binary).is_err() {
        assert!(Command::new("cp").arg(BINARY).arg(&daemon.binary).status().unwrap().success());
    }
    daemon.user = Some(NOBODY);
}

/// The workspace of builds that run one at a time.
pub fn find_first_workspace(daemon: &Daemon) -> Option<PathBuf> {
    let groups = daemon.path("work").read_dir().ok()?.flatten();
    groups.map(|group| group.path().join("1")).find(|workspace| workspace.join("checkout").exists())
}

/// Pushes a branch from `main` with one commit that writes `files`, and returns its URI.
pub fn push_files(repo: &Repo, branch: &str, files: &[(&str, &str)]) -> String {
    repo.branch(branch, &[]);
    for (name, content) in files {
        let path = repo.beside("clone").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    repo.commit(&format!("branch-{branch}=1"));
    repo.push(branch)
}

/// Waits for the change to land, and returns the log of its build.
pub async fn land_and_get_log(daemon: &Daemon, uri: &str) -> String {
    let request = daemon.land(uri).await;
    let ended = async || {
        assert_eq!(daemon.explain().await.notices, Vec::<String>::new());
        Some(daemon.summary(&request).await)
            .filter(|summary| merge_queue_model::is_terminal(&summary.status))
    };
    let summary = eventually("the request to end", ended).await;
    assert_eq!(summary.status, "landed", "{}", summary.last_error);
    daemon.ok(&format!("logs {request}")).await
}

/// Waits until `stagehost status` gives `cause` as a reason why work waits.
pub async fn wait_for_cause(daemon: &Daemon, cause: &str) {
    until(cause, async || daemon.ok("status").await.contains(cause)).await;
}
