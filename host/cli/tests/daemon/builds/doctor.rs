//! What `init` and `doctor` say about builds and their sandbox.

use std::fs;
use std::net::TcpListener;

use super::machine::*;
use crate::support::*;

/// Runs its arguments as on a kernel without Landlock: seccomp fails `landlock_create_ruleset` with ENOSYS.
const WITHOUT_LANDLOCK: &str = r#"
import ctypes, os, struct, sys
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (6, 0, 0, 0x50026), (6, 0, 0, 0x7fff0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0
assert libc.prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)), 0, 0) == 0
os.execv(sys.argv[1], sys.argv[1:])
"#;

#[tokio::test]
async fn doctor_builds_the_branch_in_the_sandbox_and_names_the_setting_that_it_lacks() {
    let repo = Repo::new();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    for (backend, name) in [(Backend::Bubblewrap, "bubblewrap"), (Backend::Landlock, "Landlock")] {
        let mut daemon = create_daemon(backend);
        fs::create_dir(daemon.path("home")).unwrap();
        fs::write(daemon.path("home/fixture"), "").unwrap();
        daemon.env.push(("HOME", daemon.path("home").into()));
        let connect = format!(
            "python3 -c \"import socket; socket.create_connection(('127.0.0.1', {port}))\""
        );
        let run_doctor = async |sandbox: &str, args: &[&str]| {
            let command =
                format!("run = '''cat shared ~/fixture && {connect} '''\nsandbox = {sandbox}");
            daemon.configure(&format!("{}[commands.test]\n{command}", repo.queue()));
            run_cli(&daemon, &[&["doctor"], args].concat()).await
        };

        for (sandbox, cause, fix) in [
            (
                "true",
                "fixture: No such file",
                "set `sandbox = { network = true, read = [\"PATH\"] }`",
            ),
            (
                "{ read = ['~/fixture'] }",
                "Error: [Errno",
                "the network: set `sandbox = { network = true }`",
            ),
            ("{ read = ['~/mistyped'] }", "~/mistyped, which does not exist", "`read`"),
        ] {
            let output = run_doctor(sandbox, &[]).await;
            assert_eq!(output.code, 1, "{}", output.stdout);
            for part in
                ["FAIL  the build of `q`, on main", "the sandbox of [commands.test]", cause, fix]
            {
                assert_has(&output.stdout, part);
            }
        }
        assert_eq!(run_doctor("{}", &["--skip-build"]).await.code, 0);
        let output = run_doctor("{ network = true, read = ['~/fixture'] }", &[]).await;
        assert_has(&output.stdout, &format!("ok    the sandbox of [commands.test], under {name}"));
        assert_has(&output.stdout, "ok    the build of `q`, on main");
        assert_eq!(daemon.path("work").read_dir().unwrap().count(), 0);
    }
}

#[tokio::test]
async fn where_nothing_can_isolate_a_build_it_waits_and_init_and_doctor_say_so() {
    const CAUSE: &str = "this machine cannot isolate commands";
    let repo = Repo::new();
    let mut daemon = create_daemon(Backend::Landlock);
    let launcher = daemon.path("launcher.py");
    fs::write(&launcher, WITHOUT_LANDLOCK).unwrap();
    daemon.binary = daemon.path("stagehost");
    // A version manager's shim would put its own directories ahead of the stand-in for bubblewrap.
    let python = "$(python3 -c 'import sys; print(sys.executable)')";
    write_script(&daemon.binary, &format!("exec {python} {launcher:?} {BINARY:?} \"$@\""));
    let run_command = async |args: &[&str]| {
        let mut command = tokio::process::Command::new(&daemon.binary);
        command.args(args).envs(daemon.env.clone()).current_dir(daemon.path(""));
        let output = command.output().await.unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };

    let (is_success, output) =
        run_command(&["init", "--build", "true", "--repo", repo.path().to_str().unwrap()]).await;
    assert!(is_success, "{output}");
    assert_has(&output, &format!("will wait: {CAUSE}"));
    daemon.configure(&repo.tested_queue());
    let (is_success, output) = run_command(&["doctor"]).await;
    assert!(!is_success, "{output}");
    for part in [CAUSE, "No permissions to create new namespace", "Linux 6.12", "`sandbox = false`"]
    {
        assert_has(&output, part);
    }

    daemon.run().await;
    let request = daemon.land(&repo.branch("a", &["a=1"])).await;
    wait_for_cause(&daemon, CAUSE).await;
    daemon
        .restart_with(&format!("{}[commands.test]\nrun = 'true'\nsandbox = false", repo.queue()))
        .await;
    daemon.lands(&request).await;
}
