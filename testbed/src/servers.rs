//! Finding, setting up and starting each database server.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Child;

use anyhow::{Context, Result, ensure};

use crate::Kind;
use crate::sandbox::{self, PASSWORD};

pub(crate) struct Server {
    kind: Kind,
    program: PathBuf,
}

impl Server {
    /// SQLite needs none.
    pub fn find(kind: Kind) -> Result<Option<Self>> {
        let look = |name: &str, folders: Vec<PathBuf>| {
            let mut places = folders.into_iter().map(|folder| folder.join(name));
            let found = which::which(name).ok().or_else(|| places.rfind(|file| file.exists()));
            found.with_context(|| format!("{kind} is not installed; run `cargo xtask setup`"))
        };
        let program = match kind {
            Kind::Sqlite => return Ok(None),
            Kind::MariaDb => look("mariadbd", vec!["/usr/sbin".into()])?,
            Kind::Postgres => {
                let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
                let mut folders: Vec<_> = versions.map(|own| own.path().join("bin")).collect();
                folders.sort();
                look("postgres", folders)?
            }
            Kind::MySql => std::env::var_os("STAGEHOST_MYSQLD")
                .context("set STAGEHOST_MYSQLD to the mysqld of MySQL 8 or later")?
                .into(),
        };
        Ok(Some(Self { kind, program: program.canonicalize()? }))
    }

    pub async fn install(&self, folder: &Path, has_tls: bool) -> Result<()> {
        let account = "stagehost@'%'";
        let grant = format!(
            "CREATE USER IF NOT EXISTS {account} IDENTIFIED BY '{PASSWORD}' {};\nGRANT ALL ON *.* TO {account};\n",
            if has_tls { "REQUIRE SSL" } else { "" }
        );
        fs::write(folder.join("grant.sql"), grant)?;
        fs::write(folder.join("password"), PASSWORD)?;
        fs::write(
            folder.join("hba"),
            format!("host{} all all all scram-sha-256", if has_tls { "ssl" } else { "" }),
        )?;
        if has_tls {
            sandbox::write_certificates(folder)?;
        }
        sandbox::give_away(folder)?;
        let data = format!("--datadir={}/data", folder.display());
        let (program, args) = match self.kind {
            Kind::Postgres => (
                self.program.with_file_name("initdb"),
                "-D data -U stagehost --pwfile=password -E UTF8 --no-locale --no-sync",
            ),
            Kind::MySql => (self.program.clone(), "--no-defaults --initialize-insecure"),
            _ => (
                which::which("mariadb-install-db")?,
                "--no-defaults --skip-test-db --skip-name-resolve --innodb-flush-method=nosync",
            ),
        };
        let mut command = sandbox::command(&program, folder)?;
        command.args(args.split(' ')).args((self.kind != Kind::Postgres).then_some(data));
        let status = tokio::process::Command::from(command).status().await?;
        ensure!(
            status.success(),
            "cannot set {} up:\n{}",
            self.kind,
            fs::read_to_string(folder.join("log"))?
        );
        Ok(())
    }

    pub fn spawn(&self, folder: &Path, port: u16) -> Result<Child> {
        let (has_tls, at) = (folder.join("ca.pem").exists(), folder.display());
        let (args, tls) = match self.kind {
            Kind::Postgres => (
                format!(
                    "-D data -p {port} -h 127.0.0.1 --unix_socket_directories= --hba_file={at}/hba"
                ),
                format!("--ssl=on --ssl_cert_file={at}/cert.pem --ssl_key_file={at}/key.pem"),
            ),
            _ => (
                format!(
                    "--no-defaults --datadir={at}/data --port={port} --bind-address=127.0.0.1 --socket={at}/socket \
                     --skip-name-resolve --init-file={at}/grant.sql --loose-mysqlx=OFF"
                ),
                format!("--ssl-cert={at}/cert.pem --ssl-key={at}/key.pem"),
            ),
        };
        let args = args.split(' ').chain(tls.split(' ').filter(|_| has_tls));
        Ok(sandbox::command(&self.program, folder)?.args(args).spawn()?)
    }
}
