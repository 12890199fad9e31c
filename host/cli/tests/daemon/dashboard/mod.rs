//! The dashboard, in Chromium. Each test leaves its screenshots in `target/tmp/screenshots`.

mod flows;
mod safety;
mod sources;

use std::path::Path;

use anyhow::Result;
use stagehost_testbed::Browser;

use crate::support::Daemon;

/// `None` if there is no Chromium.
async fn open(daemon: &Daemon, token: &str) -> Result<Option<Browser>> {
    if !Browser::is_installed("a test of the dashboard") {
        return Ok(None);
    }
    let browser = Browser::start().await?;
    browser.sign_in(&daemon.address(), token).await.and(Ok(Some(browser)))
}

/// Clicks a button of the page, and the one of the same name that confirms it.
async fn confirm(browser: &Browser, label: &str, outcome: &str) -> Result<()> {
    browser.click("main", label).await?;
    browser.click("dialog", label).await?;
    browser.sees(".toast", outcome).await
}

async fn photograph(browser: &Browser, name: &str) -> Result<()> {
    browser
        .photograph(&Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("screenshots/{name}.png")))
        .await
}
