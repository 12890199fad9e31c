//! Queued code gets no authority. Every target here is the test's own.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use serde_json::{Value, json};
use stagehost_testbed::{Database, Kind};

use super::machine::*;
use crate::support::*;

/// A probe of `probes.py`, and its argument.
type Target = (&'static str, Value);

/// Lands a change that makes the build try `targets`, and returns those that it reached.
async fn find_reached_targets(daemon: &Daemon, repo: &Repo, targets: &[Target]) -> Vec<Target> {
    let files = [
        ("test.sh", "python3 probes.py"),
        ("probes.py", include_str!("probes.py")),
        ("targets.json", &json!(targets).to_string()),
    ];
    let log = land_and_get_log(daemon, &push_files(repo, "hostile", &files)).await;
    let has_result =
        |result: &str, index| log.lines().any(|line| line == format!("{result} {index}"));
    let indexes = 0..targets.len();
    assert!(
        indexes.clone().all(|index| has_result("reached", index) || has_result("denied", index)),
        "{log}"
    );
    indexes
        .filter(|index| has_result("reached", *index))
        .map(|index| targets[index].clone())
        .collect()
}

/// Runs a hostile build under the configuration that `init` writes, with `sandbox_key` added to its command.
/// Returns all targets, and those that it reached.
async fn run_hostile_build(
    backend: Backend,
    is_unprivileged: bool,
    sandbox_key: &str,
) -> [Vec<Target>; 2] {
    let repo = Repo::new();
    push_files(&repo, "main", &[("test.sh", "true")]);
    let server = GitHttp::serve(&repo);
    let mut daemon = create_daemon(backend);
    let home = daemon.path("home");
    let secret_files = [".ssh/id_ed25519", ".cargo/credentials.toml", ".npmrc", "notes"];
    let other_workspace = "../work/other/1/cache/runner";
    for name in secret_files.into_iter().chain([".cargo/bin/tool", other_workspace]) {
        fs::create_dir_all(home.join(name).parent().unwrap()).unwrap();
        fs::write(home.join(name), "token").unwrap();
    }
    let login = format!("[http]\nextraHeader = Authorization: Basic {}\n", GitHttp::BASIC);
    fs::write(home.join(".gitconfig"), login).unwrap();
    let local_remote = daemon.path("remote.git");
    repo.git(&["clone", "--bare", "--no-hardlinks", ".", local_remote.to_str().unwrap()]);
    let agent_socket = daemon.path("agent.sock");
    let _agent = UnixListener::bind(&agent_socket).unwrap();
    let abstract_name = agent_socket.to_str().unwrap();
    let _bus =
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(abstract_name).unwrap()).unwrap();
    prepend_to_path(&mut daemon, &home.join(".cargo/bin"));
    daemon.env.extend([
        ("HOME", home.clone().into()),
        ("CARGO_HOME", home.join(".cargo").into()),
        ("GIT_TOKEN", GitHttp::TOKEN.into()),
        ("SSH_AUTH_SOCK", agent_socket.clone().into()),
    ]);

    let init = ["init", "--repo", &server.url, "--token-env", "GIT_TOKEN", "--build", "sh test.sh"];
    let output = run_cli(&daemon, &[&init[..], &["--listen", "127.0.0.1:0"]].concat()).await;
    assert_eq!((output.code, &*output.stderr), (0, ""));
    let config = fs::read_to_string(daemon.path("stagehost.toml")).unwrap();
    daemon.configure(
        &config.replace("[commands.build]", &format!("[commands.build]\n{sandbox_key}")),
    );
    daemon.scope = "main".to_owned();
    if is_unprivileged {
        drop_privileges(&mut daemon).await;
    }
    daemon.run().await;

    let pid = daemon.pid().as_raw_pid();
    let daemon_files = ["stagehost.toml", ".stagehost/token", ".stagehost/stagehost.db"];
    let private_files =
        secret_files.into_iter().chain([other_workspace]).map(|name| home.join(name));
    let mut targets: Vec<Target> = Vec::new();
    for path in private_files.chain(daemon_files.map(|name| daemon.path(name))) {
        let probes = ["read", "write", "chmod", "chmod-link", "chown", "utime", "link"];
        targets.extend(probes.map(|probe| (probe, json!(path))));
    }
    // A toolchain can be read, and no more.
    let probes = ["write", "chmod", "fchmod", "utime", "link"];
    targets.extend(probes.map(|probe| (probe, json!(home.join(".cargo/bin/tool")))));
    targets.extend(["signal", "prlimit", "priority"].map(|probe| (probe, json!(pid))));
    targets.extend([
        ("list", json!(home.join(".ssh"))),
        ("write", json!("../provenance.json")),
        ("write", json!("../index")),
        ("read", json!(format!("/proc/{pid}/environ"))),
        ("list", json!(format!("/proc/{pid}/cwd/"))),
        ("unix", json!(agent_socket)),
        ("unix", json!(format!("\0{abstract_name}"))),
        ("push", json!("origin")),
        ("push", json!(local_remote)),
    ]);
    let hidden_variables = ["GIT_TOKEN", "SSH_AUTH_SOCK"].map(|name| ("variable", json!(name)));
    let reached =
        find_reached_targets(&daemon, &repo, &[&targets[..], &hidden_variables].concat()).await;
    [targets, reached]
}

#[tokio::test]
async fn a_hostile_build_reaches_nothing_under_bubblewrap() {
    let [_, reached] = run_hostile_build(Backend::Bubblewrap, false, "").await;
    assert_eq!(reached, []);
}

#[tokio::test]
async fn a_hostile_build_reaches_nothing_under_landlock_alone() {
    let [_, reached] = run_hostile_build(Backend::Landlock, false, "").await;
    assert_eq!(reached, []);
}

#[tokio::test]
async fn a_hostile_build_of_an_unprivileged_daemon_reaches_nothing() {
    for backend in [Backend::Bubblewrap, Backend::Landlock] {
        let [_, reached] = run_hostile_build(backend, true, "").await;
        assert_eq!(reached, [], "{backend:?}");
    }
}

/// This also shows that each probe works.
#[tokio::test]
async fn with_the_sandbox_off_a_build_reaches_every_target() {
    let [targets, reached] = run_hostile_build(Backend::Bubblewrap, false, "sandbox = false").await;
    assert_eq!(reached, targets);
}

#[tokio::test]
async fn a_build_has_the_network_except_for_the_database_and_the_brokers() {
    if !Kind::Postgres.is_installed("the sandbox's ports") {
        return;
    }
    let database = Database::start(Kind::Postgres).await.unwrap();
    let servers = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [broker_port, other_port] =
        servers.each_ref().map(|server| server.local_addr().unwrap().port());
    let mut targets = vec![("tcp", json!(other_port))];
    for port in [database.port, broker_port] {
        targets.extend(["tcp", "multipath", "fast-open"].map(|probe| (probe, json!(port))));
    }
    let allows_database = format!("sandbox = {{ network = true, ports = [{}] }}", database.port);
    for backend in [Backend::Bubblewrap, Backend::Landlock] {
        for (sandbox_key, reached_count) in [("", 1), (&*allows_database, 2), ("sandbox = {}", 0)] {
            database.reset().await.unwrap();
            let repo = Repo::new();
            let mut daemon = create_daemon(backend);
            daemon.configure(&format!(
                "database = '{}'\n{}[commands.test]\nrun = 'sh test.sh'\n{sandbox_key}\n\
                 [bridges.out]\npipeline = 'merge-queue'\nsend = ['hook']\n\
                 url = 'redis://127.0.0.1:{broker_port}'\nstream = 'events'",
                database.url(),
                repo.queue(),
            ));
            daemon.run().await;
            let reached = find_reached_targets(&daemon, &repo, &targets).await;
            assert_eq!(reached, targets[..reached_count], "{backend:?} {sandbox_key}");
        }
    }
}

#[tokio::test]
async fn read_shows_a_path_under_the_home_directory_without_its_credentials() {
    for backend in [Backend::Bubblewrap, Backend::Landlock] {
        let repo = Repo::new();
        let mut daemon = create_daemon(backend);
        let files = ["fixtures/data", ".cargo/credentials.toml", ".ssh/id_ed25519"]
            .map(|name| daemon.path(name));
        for path in &files {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "content").unwrap();
        }
        daemon.env.push(("HOME", daemon.path("").into()));
        let command = "run = 'cat ~/fixtures/data >/dev/null && sh test.sh'\nsandbox = { read = ['~', '~/fixtures'] }";
        daemon.configure(&format!("{}[commands.test]\n{command}", repo.queue()));
        daemon.run().await;
        let files = files
            .into_iter()
            .chain(["stagehost.toml", ".stagehost/token"].map(|name| daemon.path(name)));
        let targets: Vec<Target> = files.map(|path| ("read", json!(path))).collect();
        assert_eq!(
            find_reached_targets(&daemon, &repo, &targets).await,
            targets[..1],
            "{backend:?}"
        );
    }
}

#[tokio::test]
async fn a_process_that_leaves_its_group_ends_with_its_build() {
    let script = "setsid flock $STAGEHOST_CACHE/lock sh -c 'touch locked; exec sleep 60' &\n\
        until test -e locked; do sleep 0.01; done";
    for backend in [Backend::Bubblewrap, Backend::Landlock] {
        let repo = Repo::new();
        let mut daemon = create_daemon(backend);
        daemon.configure(&format!("{}[commands.test]\nrun = 'sh test.sh'", repo.queue()));
        daemon.run().await;
        land_and_get_log(&daemon, &push_files(&repo, "a", &[("test.sh", script)])).await;
        let lock = File::open(find_first_workspace(&daemon).unwrap().join("cache/lock")).unwrap();
        assert!(lock.try_lock().is_ok(), "{backend:?}");
    }
}

#[tokio::test]
async fn a_sandboxed_build_gets_sigterm_when_cancelled_and_dies_with_the_daemon() {
    let script = "exec 9>$STAGEHOST_CACHE/lock; flock 9; trap 'touch $STAGEHOST_CACHE/terminated; exit' TERM\n\
        sleep 60 & touch $STAGEHOST_CACHE/$(echo branch-*); wait";
    for backend in [Backend::Bubblewrap, Backend::Landlock] {
        let repo = Repo::new();
        let mut daemon = create_daemon(backend);
        daemon.configure(&format!("{}[commands.test]\nrun = '''{script}'''", repo.queue()));
        daemon.run().await;
        let start_build = async |name: &str| {
            let request = daemon.land(&push_files(&repo, name, &[])).await;
            let find_cache = async || {
                let cache = find_first_workspace(&daemon)?.join("cache");
                cache.join(format!("branch-{name}")).exists().then_some(cache)
            };
            (request, eventually("the build", find_cache).await)
        };

        let (request, cache) = start_build("a").await;
        daemon.cancel(&request, "").await;
        daemon.ends_as(&request, "cancelled").await;
        assert!(cache.join("terminated").exists(), "{backend:?}");

        start_build("b").await;
        let lock = File::open(cache.join("lock")).unwrap();
        assert!(lock.try_lock().is_err());
        daemon.kill();
        until("the build to die with the daemon", async || lock.try_lock().is_ok()).await;
    }
}
