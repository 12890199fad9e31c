//! Real databases, brokers, browsers and hosts, each in a temporary folder and on a free loopback port, for tests,
//! benchmarks and chaos. Dropping one stops its process.

mod broker;
mod browser;
mod database;
mod gitea;
mod host;
mod proxy;
mod sandbox;
mod servers;

use std::net::TcpListener;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
pub use broker::{BrokerKind, BrokerServer};
pub use browser::{Browser, Key};
pub use database::{Database, Kind, Session};
pub use gitea::Gitea;
pub use host::{Host, Setup, TOKEN, limit_file_size, patch_binary};
pub use proxy::{Proxy, Trap, Way};
pub use sandbox::{PASSWORD, write_certificates};
use tempfile::TempDir;

/// Polls until there is a value.
pub async fn wait_for<T, F: Future<Output = Result<Option<T>>>>(
    what: &str,
    patience: Duration,
    mut poll: impl FnMut() -> F,
) -> Result<T> {
    let started = Instant::now();
    loop {
        if let Some(value) = poll().await? {
            return Ok(value);
        }
        ensure!(started.elapsed() < patience, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

async fn wait_for_port(what: &str, patience: Duration, port: u16) -> Result<()> {
    let listens = || async { Ok(tokio::net::TcpStream::connect(("127.0.0.1", port)).await.ok()) };
    wait_for(what, patience, listens).await.map(drop)
}

/// Under /var/tmp, which unlike /tmp is on a real disk, and which a server's own user can reach.
pub fn scratch() -> Result<TempDir> {
    Ok(TempDir::with_prefix_in("stagehost-", Path::new("/var/tmp"))?)
}

/// Below the ports that the kernel hands out, so that it is still free after a restart.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    loop {
        let count =
            std::process::id().wrapping_mul(397).wrapping_add(NEXT.fetch_add(1, Ordering::Relaxed));
        let port = 20_000 + (count % 12_000) as u16;
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}
