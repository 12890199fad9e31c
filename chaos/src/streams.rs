//! Numbered messages for the `ledger` pipeline. Each is sent until some host accepts it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use stagehost_api::admin::PublishRequest;
use tokio_util::sync::CancellationToken;

use crate::PATIENCE;
use crate::world::World;

pub(crate) const STAGES: [&str; 3] = ["first", "second", "third"];

const SCOPES: u64 = 12;
const PARTITIONS: u64 = 2;
const BETWEEN_MESSAGES_MS: u64 = 120;

/// The messages of one partition, numbered from 0.
pub(crate) struct Stream {
    pub scope: String,
    pub partition: String,
    pub accepted: u32,
}

pub(crate) async fn publish(
    world: &World,
    seed: u64,
    stop: &CancellationToken,
) -> Result<Vec<Stream>> {
    let run = async |place: u64| {
        let mut random = fastrand::Rng::with_seed(seed ^ (place << 32));
        let mut stream = Stream {
            scope: format!("s{}", place % SCOPES),
            partition: format!("p{}", place / SCOPES),
            accepted: 0,
        };
        while !stop.is_cancelled() {
            tokio::time::timeout(PATIENCE, stream.send_next(world, &mut random)).await?;
        }
        Ok(stream)
    };
    futures::future::try_join_all((0..SCOPES * PARTITIONS).map(run)).await
}

impl Stream {
    async fn send_next(&mut self, world: &World, random: &mut fastrand::Rng) {
        let request = PublishRequest {
            pipeline: "ledger".into(),
            scope: self.scope.clone(),
            topic: STAGES[0].into(),
            partition: self.partition.clone(),
            id: self.accepted.to_string(),
            payload: serde_json::json!({ "number": self.accepted }).to_string(),
            delay_ms: 0,
        };
        loop {
            tokio::time::sleep(Duration::from_millis(random.u64(..BETWEEN_MESSAGES_MS))).await;
            if world
                .call(random, async |client| client.admin().publish(request.clone()).await)
                .await
                .is_some()
            {
                self.accepted += 1;
                world.accepted.fetch_add(1, Relaxed);
                return;
            }
        }
    }
}
