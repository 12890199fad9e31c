//! Installs the programs that tests run, where they are missing.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, bail, ensure};

use crate::execute;

/// A shell command that succeeds if the program is there, and its package for apt and for Homebrew.
const PROGRAMS: [(&str, &str, &str); 16] = [
    ("command -v git", "git", "git"),
    ("command -v curl", "curl", "curl"),
    ("command -v ps", "procps", ""),
    ("command -v npm", "npm", "node"),
    ("python3 -c 'import ensurepip, venv'", "python3-venv", "python"),
    ("command -v docker-registry", "docker-registry", ""),
    ("command -v mariadb-install-db", "mariadb-server", "mariadb"),
    ("command -v postgres || ls /usr/lib/postgresql/*/bin/postgres", "postgresql", "postgresql"),
    ("command -v redis-server", "redis-server", "redis"),
    ("command -v rabbitmq-server || ls /usr/lib/rabbitmq/bin", "rabbitmq-server", "rabbitmq"),
    ("command -v amqp-get", "amqp-tools", "rabbitmq-c"),
    ("command -v chromedriver", "chromium-driver", "chromedriver"),
    ("command -v openssl", "openssl", "openssl"),
    ("command -v git-lfs", "git-lfs", "git-lfs"),
    ("command -v ssh-keygen", "openssh-client", ""),
    ("command -v bwrap || test $(uname) != Linux", "bubblewrap", ""),
];

/// Debian has none of these. Each goes into a folder of its own under `target/tmp`.
const FROM_CONDA: [(&str, &str); 3] =
    [("gitea", "gitea=1.25"), ("cargo-deny", "cargo-deny"), ("ruff", "ruff=0.16")];

pub fn install(target_dir: &Path) -> Result<()> {
    install_packages()?;
    for (program, package) in FROM_CONDA {
        let prefix = target_dir.join("tmp").join(program);
        if !succeeds(&format!("command -v {program}")) && !prefix.join("bin").join(program).exists()
        {
            ensure!(
                succeeds("command -v micromamba"),
                "put {package} on the PATH, or install micromamba"
            );
            let create =
                ["create", "--yes", "--quiet", "--channel", "conda-forge", package, "--prefix"];
            execute(Command::new("micromamba").args(create).arg(prefix))?;
        }
    }
    println!("everything is installed");
    Ok(())
}

fn install_packages() -> Result<()> {
    let missing = || PROGRAMS.into_iter().filter(|(check, ..)| !succeeds(check));
    let (apt, mut brew): (Vec<_>, Vec<_>) = missing().map(|(_, apt, brew)| (apt, brew)).unzip();
    brew.retain(|package| !package.is_empty());
    if apt.is_empty() {
        Ok(())
    } else if succeeds("command -v apt-get") {
        let apt_get = || {
            let mut command =
                Command::new(if succeeds("test $(id -u) = 0") { "env" } else { "sudo" });
            command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get"]);
            command
        };
        execute(apt_get().arg("update"))?;
        execute(apt_get().args(["install", "--yes"]).args(apt))
    } else if succeeds("command -v brew") && !brew.is_empty() {
        execute(Command::new("brew").arg("install").args(brew))
    } else {
        bail!("install what Debian calls: {}", apt.join(", "))
    }
}

fn succeeds(script: &str) -> bool {
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).stdout(Stdio::null()).stderr(Stdio::null());
    shell.status().is_ok_and(|status| status.success())
}
