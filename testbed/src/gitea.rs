//! A Gitea server with no users but its administrator, `admin`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::sandbox::{self, PASSWORD};
use crate::{free_port, scratch, wait_for, wait_for_port};

pub struct Gitea {
    pub url: String,
    process: Child,
    folder: TempDir,
}

impl Gitea {
    /// On the path, or where `cargo xtask setup` puts it. If it is in neither, this says which suite is
    /// skipped, or under CI panics.
    pub fn find(target_tmp: &Path, suite: &str) -> Option<PathBuf> {
        let found =
            which::which("gitea").or_else(|_| which::which(target_tmp.join("gitea/bin/gitea")));
        let found = found.ok().context("Gitea is not installed; run `cargo xtask setup`");
        found.inspect_err(|fix| sandbox::skip(suite, fix, true)).ok()
    }

    pub async fn start(program: &Path) -> Result<Self> {
        let (folder, port) = (scratch()?, free_port());
        let (at, url) = (folder.path(), format!("http://127.0.0.1:{port}"));
        let config = format!(
            "WORK_PATH = {}\n[server]\nHTTP_ADDR = 127.0.0.1\nHTTP_PORT = {port}\nROOT_URL = {url}/\nDISABLE_SSH = true\n\
             OFFLINE_MODE = true\nLFS_START_SERVER = true\n[database]\nDB_TYPE = sqlite3\nSQLITE_JOURNAL_MODE = WAL\n\
             SQLITE_TIMEOUT = 60000\n[security]\nINSTALL_LOCK = true\nPASSWORD_HASH_ALGO = pbkdf2_v1\n\
             [webhook]\nALLOWED_HOST_LIST = loopback\n[cron.update_checker]\nENABLED = false\n[log]\nLEVEL = Warn\n",
            at.display()
        );
        fs::write(at.join("app.ini"), config)?;
        // The server's user may not reach the original, and its hooks run it again.
        fs::copy(program, at.join("gitea"))?;
        sandbox::give_away(at)?;
        let command = |args: &str| -> Result<Command> {
            let mut command = sandbox::command(&at.join("gitea"), at)?;
            command.env("HOME", at).args(args.split(' ')).arg("--config").arg(at.join("app.ini"));
            Ok(command)
        };
        let admin = format!(
            "admin user create --admin --username admin --email admin@example.invalid --password {PASSWORD}"
        );
        for args in ["migrate", &admin] {
            // A child that another thread is starting may still have the copy open.
            let run =
                || async { Ok(tokio::process::Command::from(command(args)?).status().await.ok()) };
            let status = wait_for("Gitea to run", Duration::from_secs(10), run).await?;
            ensure!(
                status.success(),
                "cannot set Gitea up:\n{}",
                fs::read_to_string(at.join("log"))?
            );
        }
        let server = Self { url, process: command("web")?.spawn()?, folder };
        wait_for_port("Gitea to listen", Duration::from_secs(120), port)
            .await
            .with_context(|| server.log())?;
        Ok(server)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }
}

impl Drop for Gitea {
    fn drop(&mut self) {
        self.process.kill().and(self.process.wait()).ok();
    }
}
