//! Ordinary projects build in the default sandbox, with their commands as typed.

use std::process::Command;

use super::machine::*;
use crate::support::*;

/// Lands a project and then a change to it, under each backend. Returns the logs of each backend's two builds.
async fn build_project(command: &str, keep: &str, files: &[(&str, &str)]) -> Vec<[String; 2]> {
    let mut logs = Vec::new();
    for backend in [Backend::Bubblewrap, Backend::Landlock] {
        let repo = Repo::new();
        let mut daemon = create_daemon(backend);
        daemon.configure(&format!(
            "{}[commands.test]\nrun = '{command}'\nkeep = [{keep}]",
            repo.queue()
        ));
        daemon.run().await;
        let first = land_and_get_log(&daemon, &push_files(&repo, "project", files)).await;
        let second = land_and_get_log(&daemon, &push_files(&repo, "change", &[])).await;
        logs.push([first, second]);
    }
    logs
}

#[tokio::test]
async fn cargo_test_passes_and_stays_warm() {
    let manifest =
        "[package]\nname = 'app'\nedition = '2021'\n[dependencies]\nitoa = '1'\n[workspace]";
    let source = "#[test]\nfn formats() { assert_eq!(itoa::Buffer::new().format(7), \"7\"); }";
    let files = [("Cargo.toml", manifest), ("src/lib.rs", source)];
    for [first, second] in build_project("cargo test", "'target'", &files).await {
        assert_has(&first, "Compiling itoa");
        assert_has(&second, "test formats ... ok");
        assert!(!second.contains("Compiling") && !second.contains("Downloaded"), "{second}");
    }
}

#[tokio::test]
async fn npm_ci_and_npm_test_pass() {
    // A dependency with a program, which npm has to link and make executable.
    let manifest = r#"{ "scripts": { "test": "semver 1.2.3 -i minor" }, "dependencies": { "semver": "7.6.3" } }"#;
    let project = tempfile::tempdir().unwrap();
    std::fs::write(project.path().join("package.json"), manifest).unwrap();
    let mut install = Command::new("npm");
    install.args(["install", "--package-lock-only", "--no-audit"]).current_dir(&project);
    assert!(install.output().unwrap().status.success());
    let lock = std::fs::read_to_string(project.path().join("package-lock.json")).unwrap();
    let files = [("package.json", manifest), ("package-lock.json", &lock)];
    for log in build_project("npm ci && npm test", "", &files).await.concat() {
        assert_has(&log, "\n1.3.0\n");
    }
}

#[tokio::test]
async fn pytest_passes_in_a_virtual_environment() {
    let test = "import os, shutil\n\
        def test_copy(tmp_path):\n    \
        os.chmod(shutil.copy2(__file__, tmp_path), 0o700)\n    \
        os.utime(tmp_path / 'test_app.py', (1, 2))\n    \
        status = os.stat(tmp_path / 'test_app.py')\n    \
        assert (status.st_mode & 0o777, status.st_mtime) == (0o700, 2)";
    let command = "test -d .venv || python3 -m venv .venv; . .venv/bin/activate && pip install pytest && pytest";
    for [first, second] in build_project(command, "'.venv'", &[("test_app.py", test)]).await {
        assert_has(&first, "1 passed");
        assert_has(&second, "Requirement already satisfied: pytest");
    }
}

#[tokio::test]
async fn an_existing_virtual_environment_on_the_path_works_with_no_network() {
    for backend in [Backend::Bubblewrap, Backend::Landlock] {
        let repo = Repo::new();
        let mut daemon = create_daemon(backend);
        let environment = daemon.path("venv");
        let mut create = Command::new("python3");
        assert!(
            create
                .args(["-m", "venv", "--without-pip"])
                .arg(&environment)
                .status()
                .unwrap()
                .success()
        );
        prepend_to_path(&mut daemon, &environment.join("bin"));
        let command =
            "run = 'python -c \"import sys; print(sys.prefix)\"; cargo --version'\nsandbox = {}";
        daemon.configure(&format!("{}[commands.test]\n{command}", repo.queue()));
        daemon.run().await;
        let log = land_and_get_log(&daemon, &push_files(&repo, "a", &[])).await;
        assert_has(&log, &format!("{}\ncargo 1.", environment.display()));
    }
}

#[tokio::test]
async fn tar_extracts_files_of_another_owner() {
    let command = "tar --owner=1234 -cf archive shared && rm shared && tar -xvf archive";
    for log in build_project(command, "", &[]).await.concat() {
        assert_has(&log, "shared");
    }
}
