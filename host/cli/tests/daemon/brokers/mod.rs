//! Bridges, through the real daemon and real brokers. The pipeline is that of `stages/fixtures/relay`.

mod configuring;
mod crashes;
mod embedding;
mod formats;
mod merge_queue;
mod outbox;
mod sink;
mod webhooks;

use std::path::Path;

use serde_json::json;
use stagehost_api::admin::{Bridge, ListBridgesRequest};
use stagehost_testbed::{BrokerKind, BrokerServer};

use crate::support::*;

const SECRET: &str = "whsec_YSBrZXkgb2YgdGhpcnR5LXR3byBieXRlcywgdGVzdCE=";

fn relay() -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../stages/fixtures/relay");
    format!(
        "[pipelines.relay]\npath = {folder:?}\nstages.relay.component = {:?}\n",
        fixture("relay")
    )
}

/// The bridge `out`, with these keys.
fn sending(keys: &str) -> String {
    format!("[bridges.out]\npipeline = 'relay'\nsend = ['second']\n{keys}\n")
}

/// The bridge `in`.
fn receiving(topic: &str, keys: &str) -> String {
    format!("[bridges.in]\npipeline = 'relay'\nreceive = ['{topic}']\n{keys}\n")
}

async fn broker(kind: BrokerKind) -> Option<BrokerServer> {
    Some(kind.is_installed("bridges").then(|| BrokerServer::start(kind))?.await.unwrap())
}

/// Runs one of the broker's own tools. `None` if it found nothing.
async fn tool(server: &BrokerServer, line: &str, input: &[u8]) -> Option<Vec<u8>> {
    let words: Vec<_> = line.split(' ').collect();
    let mut printed = server.tool(words[0], &words[1..], input).await.unwrap()?;
    printed.pop_if(|last| *last == b'\n' && server.kind == BrokerKind::Redis);
    Some(printed).filter(|printed| !printed.is_empty())
}

impl Daemon {
    async fn relaying(bridges: &str) -> Self {
        let mut daemon = Self::stopped();
        daemon.configure(&(relay() + bridges));
        daemon.run_relay().await;
        daemon
    }

    async fn run_relay(&mut self) {
        (self.args, self.env) = (vec!["--pipeline", "relay"], vec![("SECRET", SECRET.into())]);
        self.run().await;
    }

    /// Has the stage publish so many messages on `second`, numbered from 1.
    async fn emit(&self, partition: &str, count: usize, data: &str) {
        self.publish(&format!("relay first {partition}"), json!({ "number": count, "data": data }))
            .await;
    }

    async fn bridge(&self, name: &str) -> Bridge {
        let listed =
            self.client.admin().list_bridges(ListBridgesRequest {}).await.unwrap().into_inner();
        listed.bridges.into_iter().find(|own| own.name == name).unwrap()
    }

    async fn bridge_when(&self, name: &str, holds: impl Fn(&Bridge) -> bool) -> Bridge {
        eventually(&format!("the bridge `{name}`"), async || {
            Some(self.bridge(name).await).filter(&holds)
        })
        .await
    }

    /// Waits until the outbox has been emptied.
    async fn sent(&self) -> Bridge {
        self.quiet().await;
        self.bridge_when("out", |own| own.pending == 0).await
    }

    async fn received(&self, count: u64) {
        self.bridge_when("in", |own| own.received >= count).await;
        self.quiet().await;
    }
}
