//! Headless Chromium, driven as a person would use it.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
pub use fantoccini::key::Key;
use fantoccini::{Client, ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{free_port, sandbox, scratch, wait_for, wait_for_port};

const PATIENCE: Duration = Duration::from_secs(90);
/// Only loopback can be reached.
const FLAGS: [&str; 10] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--window-size=1440,1100",
];

pub struct Browser {
    pub client: Client,
    _driver: Driver,
}

/// It leads a process group, which the browser joins.
struct Driver {
    process: Child,
    _folder: TempDir,
}

impl Browser {
    /// If not, this says which suite is skipped, or under CI panics.
    pub fn is_installed(suite: &str) -> bool {
        let found = which::which("chromedriver")
            .context("Chromium and its driver are not installed; run `cargo xtask setup`");
        found.inspect_err(|fix| sandbox::skip(suite, fix, true)).is_ok()
    }

    pub async fn start() -> Result<Self> {
        let (folder, port, mut command) = (scratch()?, free_port(), Command::new("chromedriver"));
        command.arg(format!("--port={port}")).env("TMPDIR", folder.path()).process_group(0);
        let driver = Driver {
            process: command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?,
            _folder: folder,
        };
        wait_for_port("chromedriver", PATIENCE, port).await?;
        // It does not start as root with its sandbox.
        let flags: Vec<_> =
            FLAGS.into_iter().chain(sandbox::is_root().then_some("--no-sandbox")).collect();
        let capabilities =
            [("goog:chromeOptions".to_owned(), json!({ "args": flags }))].into_iter().collect();
        let client = ClientBuilder::new(HttpConnector::new())
            .capabilities(capabilities)
            .connect(&format!("http://127.0.0.1:{port}"))
            .await?;
        Ok(Self { client, _driver: driver })
    }

    /// Opens the dashboard at this host and port, and signs in from the keyboard.
    pub async fn sign_in(&self, address: &str, token: &str) -> Result<()> {
        self.client.goto(&format!("http://{address}/")).await?;
        self.sees("h1", "Sign in").await?;
        self.press(&format!("{token}{}", Key::Enter)).await?;
        self.sees("h1", "Overview").await
    }

    /// Types into whatever has the focus.
    pub async fn press(&self, keys: &str) -> Result<()> {
        Ok(self.client.active_element().await?.send_keys(keys).await?)
    }

    /// Clicks the first link or button that starts with these words, once there is one. `within` is a tag, or
    /// any other step of an XPath.
    pub async fn click(&self, within: &str, words: &str) -> Result<()> {
        let path = format!(
            "//{within}//*[local-name()='a' or self::button or self::label][starts-with(normalize-space(), '{words}')]"
        );
        let click = || async {
            Ok(async { self.client.find(Locator::XPath(&path)).await?.click().await }.await.ok())
        };
        self.with_page(wait_for(&format!("{words:?} to click"), PATIENCE, click).await).await
    }

    /// Waits until an element that the CSS selector fits holds this text.
    pub async fn sees(&self, selector: &str, text: &str) -> Result<()> {
        let look = || async {
            Ok(self.texts(selector).await?.iter().any(|own| own.contains(text)).then_some(()))
        };
        self.with_page(wait_for(&format!("{text:?} in {selector}"), PATIENCE, look).await).await
    }

    pub async fn texts(&self, selector: &str) -> Result<Vec<String>> {
        let script =
            "return [...document.querySelectorAll(arguments[0])].map((own) => own.textContent)";
        Ok(serde_json::from_value(self.client.execute(script, vec![selector.into()]).await?)?)
    }

    pub async fn run(&self, script: &str) -> Result<Value> {
        Ok(self.client.execute(script, Vec::new()).await?)
    }

    pub async fn photograph(&self, file: &Path) -> Result<()> {
        std::fs::create_dir_all(file.parent().unwrap_or(file))?;
        Ok(std::fs::write(file, self.client.screenshot().await?)?)
    }

    async fn with_page(&self, result: Result<()>) -> Result<()> {
        let Err(error) = result else { return Ok(()) };
        Err(error.context(format!(
            "the page says: {}",
            self.run("return document.body.innerText").await?
        )))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        kill_process_group(Pid::from_child(&self.process), Signal::KILL).ok();
        self.process.wait().ok();
    }
}
