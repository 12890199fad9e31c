//! Receives from a broker: commit, and then acknowledge.
//!
//! One host at a time reads a broker, which keeps its order: the one whose shard the bridge's name hashes
//! to. Webhooks and channels are read on every host.

use std::collections::BTreeMap;
use std::sync::Arc;

use stagehost_brokers::Parcel;
use stagehost_store::{ScopeId, ShardId};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::link::{Link, Wired};
use crate::cluster::shard_of;
use crate::committer::Ticket;
use crate::scope::{Mail, send_all};
use crate::shard::Shard;
use crate::tenure::{Halt, Tenure};

impl Tenure {
    pub(crate) fn start_local_receivers(self: &Arc<Self>) {
        for wired in self.receivers().filter(|own| own.bridge.transport.is_local()) {
            // Webhooks that are under way together have no order, so some are read while others commit.
            for _ in 0..if wired.bridge.inlet.is_some() { 3 } else { 1 } {
                self.spawn(self.clone().receive_all(wired.clone(), self.draining.clone()));
            }
        }
    }

    pub(crate) fn start_receivers_of(self: &Arc<Self>, id: &ShardId, shard: &Shard) {
        for wired in self.receivers().filter(|own| !own.bridge.transport.is_local()) {
            let home =
                ScopeId { pipeline: wired.registry.name.clone(), scope: wired.wiring.name.clone() };
            if shard_of(&home) == *id {
                shard.spawn(self, self.clone().receive_all(wired, shard.draining.clone()));
            }
        }
    }

    fn receivers(&self) -> impl Iterator<Item = Wired> {
        self.wiring.wired_bridges().filter(|own| own.wiring.is_inbound)
    }

    async fn receive_all(
        self: Arc<Self>,
        wired: Wired,
        stop: CancellationToken,
    ) -> Result<(), Halt> {
        let mut link = Link::new(&wired);
        while let Some(received) =
            stop.run_until_cancelled(async { link.open().await.receive().await }).await
        {
            let acknowledged = match received {
                Ok(parcels) => {
                    self.take_in(&wired, parcels).await?;
                    link.open().await.acknowledge().await
                }
                Err(away) => Err(away),
            };
            match acknowledged {
                Ok(()) => link.has_worked(),
                Err(away) => link.fail(&away),
            }
        }
        link.shut_down().await;
        Ok(())
    }

    /// Returns once each parcel is durable, as a message or as a dead letter.
    async fn take_in(self: &Arc<Self>, wired: &Wired, parcels: Vec<Parcel>) -> Result<(), Halt> {
        let (clock, count, mut ticket) = (&self.shared.clock, parcels.len(), Ticket::default());
        let (pipeline, now_ms) = (self.wiring.pipeline(&wired.registry.name), clock.now_ms());
        let (pipeline, mut by_scope) =
            (pipeline.map_err(|_| Halt::Stopped)?, BTreeMap::<_, Vec<_>>::new());
        for mut parcel in parcels {
            let opened = wired.open(&mut parcel, now_ms).and_then(|publish| {
                let declared = pipeline.settings_of(publish.scope.as_deref());
                declared.map_err(|error| error.to_string()).and(Ok(publish))
            });
            match opened {
                Ok(publish) => by_scope.entry(publish.scope.clone()).or_default().push(publish),
                Err(reason) => {
                    let (scope, letters) = wired.dead_letters(parcel, (&reason, 1), clock);
                    ticket = self.committer.submit(&scope, letters, None).await?;
                }
            }
        }
        let mut answers = Vec::new();
        for (scope, publishes) in by_scope {
            let id = ScopeId {
                pipeline: wired.registry.name.clone(),
                scope: scope.unwrap_or_default().into(),
            };
            let (caller, answer) = oneshot::channel();
            let mut publishes = Some(publishes);
            let mail = || Mail::Receive(publishes.take().unwrap_or_default(), caller);
            if self.shard_of(&id).is_some_and(|shard| shard.offer(self, &id, mail)) {
                answers.push(answer);
            }
            // The scope is another host's, or about to be.
            for publish in publishes.into_iter().flatten() {
                let mut changes = Vec::new();
                send_all(&wired.registry, &id.scope, &publish, false, clock, &mut changes);
                ticket = self.committer.submit(&id, changes, None).await?;
            }
        }
        for answer in answers {
            ticket = ticket.max(answer.await.map_err(|_| Halt::Stopped)?);
        }
        self.clear(ticket).await?;
        wired.bridge.meter.lock().received += count as u64;
        Ok(())
    }
}
