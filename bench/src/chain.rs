//! `chain`: messages through five stages, each of which writes one state key.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use stagehost_api::admin::{Payload, PublishRequest};
use stagehost_store::{Batch, Change, Message, ScopeId};
use stagehost_testbed::{Database, Kind, Setup};

use crate::daemon::{self, Daemon};
use crate::peers::{Peers, Work};
use crate::{Figure, RUNS, STORE_ALONE};

pub const STAGES: [&str; 5] = ["first", "second", "third", "fourth", "fifth"];
pub const SCOPES: u32 = 64;
pub const MESSAGES: u32 = 20_000;
/// In one call, as the peers get them, or in a call each.
pub const AT_ONCE: usize = 256;
const PAYLOAD_BYTES: usize = 100;

/// What is sent, and how.
#[derive(Clone)]
pub struct Load {
    pub numbers: Range<u32>,
    pub payload_bytes: usize,
    pub at_once: usize,
    pub has_ids: bool,
    pub is_batched: bool,
}

pub const USUAL: Load = Load {
    numbers: 0..MESSAGES,
    payload_bytes: PAYLOAD_BYTES,
    at_once: AT_ONCE,
    has_ids: false,
    is_batched: true,
};

pub async fn measure(setup: &Setup, store: Kind) -> Result<Vec<Figure>> {
    let (mut peers, mut floor) = (Peers::install(setup, store, Work::Chain)?, Vec::new());
    let mut kinds = [
        ("chain", String::new(), USUAL),
        ("chain-reuse", reuse(), USUAL),
        (
            "chain-ids",
            String::new(),
            Load { has_ids: true, numbers: MESSAGES..2 * MESSAGES, ..USUAL },
        ),
        ("chain-single", String::new(), Load { is_batched: false, ..USUAL }),
    ]
    .map(|kind| (kind, Vec::new()));
    let daemon = start(setup, store).await?;
    for _ in 0..RUNS {
        for ((_, more, load), samples) in &mut kinds {
            daemon.start_again(&(config(setup) + more)).await?;
            if load.has_ids {
                Load { numbers: 0..load.numbers.start, ..load.clone() }.rate(&daemon).await?;
                daemon.host.stop().await?;
                daemon.host.run().await?;
            }
            samples.push(load.checked_rate(&daemon).await?);
        }
        floor.push(USUAL.store_alone(&daemon.database).await?);
        peers.take_turns(&daemon.database).await?;
    }
    let (what, limit) = peers.fastest().unwrap_or((STORE_ALONE, floor.clone()));
    let own = kinds.map(|((name, ..), samples)| {
        Figure::new(name, "hops/s", samples).against(what, limit.clone())
    });
    let floor = Figure::new("chain-floor", "hops/s", floor);
    Ok(own.into_iter().chain([floor]).chain(peers.figures()).collect())
}

/// The rate while another client holds a snapshot open, and after it, as shares of that before.
pub async fn measure_snapshot(setup: &Setup, store: Kind) -> Result<Vec<Figure>> {
    let daemon = start(setup, store).await?;
    let round = |n| Load { numbers: n * MESSAGES..(n + 1) * MESSAGES, ..USUAL };
    let before = round(0).rate(&daemon).await?;
    let reader = daemon.database.hold_snapshot().await?;
    let during = round(1).rate(&daemon).await?;
    reader.close().await?;
    let after = round(2).rate(&daemon).await?;
    let figure = |name, rate: f64| Figure::new(name, "%", vec![100.0 * rate / before]);
    Ok(vec![figure("snapshot-during", during), figure("snapshot-after", after)])
}

pub async fn start(setup: &Setup, store: Kind) -> Result<Daemon> {
    Daemon::start(setup, store, &config(setup)).await
}

pub fn config(setup: &Setup) -> String {
    setup.pipeline("chain", &STAGES)
}

/// Follows [`config`].
pub fn reuse() -> String {
    STAGES.map(|stage| format!("stages.{stage}.reuse = true\n")).concat()
}

pub async fn publish(daemon: &Daemon, number: u32) -> Result<()> {
    let request = PublishRequest {
        pipeline: "chain".into(),
        scope: scope(number).scope.to_string(),
        topic: STAGES[0].into(),
        partition: "p".into(),
        payload: payload(number),
        ..PublishRequest::default()
    };
    Ok(daemon.host.client.admin().publish(request).await.map(drop)?)
}

/// Kills the daemon, and returns the time of each committed hop by its key.
pub async fn committed_hops(daemon: &Daemon) -> Result<HashMap<String, i64>> {
    daemon.host.kill();
    let mut session = daemon.database.connect().await?;
    let rows = session.rows("SELECT state_key, value FROM state").await?;
    // Left to close by itself, it would delete the log of the next database of that name.
    session.close().await?;
    rows.into_iter().map(|row| Ok((row[0].clone(), row[1].parse()?))).collect()
}

impl Load {
    /// Kills the daemon, and counts only if every hop since the first number was committed.
    pub async fn checked_rate(&self, daemon: &Daemon) -> Result<f64> {
        let rate = self.rate(daemon).await?;
        let (committed, all) =
            (committed_hops(daemon).await?.len(), self.numbers.end as usize * STAGES.len());
        ensure!(committed == all, "{committed} of {all} hops were committed");
        Ok(rate)
    }

    pub async fn rate(&self, daemon: &Daemon) -> Result<f64> {
        let started = Instant::now();
        if self.is_batched {
            for numbers in self.batches() {
                let payload = |&number: &u32| Payload {
                    json: sized_payload(number, self.payload_bytes),
                    id: match self.has_ids {
                        true => format!("{:032x}", fastrand::u128(..)),
                        false => String::new(),
                    },
                };
                let payloads = numbers.iter().map(payload).collect();
                daemon.publish(["chain", &scope(numbers[0]).scope, STAGES[0]], payloads).await?;
            }
        } else {
            let publishes = stream::iter(self.numbers.clone()).map(|own| publish(daemon, own));
            publishes.buffer_unordered(self.at_once).try_collect::<()>().await?;
        }
        daemon.settled().await?;
        Ok(self.per_second(started))
    }

    /// The same rows on an empty database, with a commit for all hops of a batch, and no wasm or gRPC.
    pub async fn store_alone(&self, database: &Database) -> Result<f64> {
        database.reset().await?;
        let (store, fence) = daemon::store(database).await?;
        let (started, mut offsets) = (Instant::now(), 1..);
        for numbers in by_scope(self.numbers.clone()).chunks(self.at_once) {
            let mut batch = Batch::default();
            for &number in numbers {
                for (stage, offset) in STAGES.into_iter().zip(&mut offsets) {
                    let payload = sized_payload(number, self.payload_bytes);
                    let message = Message { payload, ..message(stage, number, offset) };
                    let (key, value) = (format!("{stage}/{number:08}"), "1790000000000".into());
                    batch.push(&scope(number), Change::Publish(Arc::new(message)));
                    batch.push(&scope(number), Change::State(key, Some(value)));
                }
            }
            store.commit(&fence, &batch, 0).await?;
        }
        let rate = self.per_second(started);
        store.close().await;
        Ok(rate)
    }

    /// The numbers of each are of one scope.
    fn batches(&self) -> Vec<Vec<u32>> {
        let numbers = by_scope(self.numbers.clone());
        let scopes = numbers.chunk_by(|a, b| a % SCOPES == b % SCOPES);
        scopes.flat_map(|own| own.chunks(self.at_once).map(Vec::from)).collect()
    }

    fn per_second(&self, started: Instant) -> f64 {
        (self.numbers.len() * STAGES.len()) as f64 / started.elapsed().as_secs_f64()
    }
}

/// The order in which the daemon and the peers are sent them.
pub fn by_scope(numbers: Range<u32>) -> Vec<u32> {
    let mut numbers: Vec<_> = numbers.collect();
    numbers.sort_by_key(|number| number % SCOPES);
    numbers
}

pub fn message(topic: &str, number: u32, offset: i64) -> Message {
    let (topic, partition, payload) = (topic.into(), "p".into(), payload(number));
    Message {
        offset,
        topic,
        partition,
        id: None,
        payload,
        metadata: None,
        failure: None,
        published_at_ms: 0,
    }
}

fn scope(number: u32) -> ScopeId {
    ScopeId { pipeline: "chain".into(), scope: format!("scope-{}", number % SCOPES).into() }
}

pub fn payload(number: u32) -> String {
    sized_payload(number, PAYLOAD_BYTES)
}

fn sized_payload(number: u32, bytes: usize) -> String {
    let start = format!("{{\"number\":{number},\"data\":\"");
    format!("{start}{}\"}}", "x".repeat(bytes - start.len() - 2))
}
