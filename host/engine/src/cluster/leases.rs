//! Keeps a tenure's leases: renews them, evicts hosts whose own have expired, and trades shards.
//!
//! A shard is given up only once its scopes have stopped and all that they did is committed. One that
//! is taken is opened only once this host has every deploy and pause that its last owner had.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use stagehost_store::{Error, Fence, Host, Result, ScopeId, ShardId};
use tokio::time::{Instant, sleep, sleep_until};

use super::balance::{self, Trade};
use super::{SHARDS, View, shard_of};
use crate::tenure::Tenure;

/// So that several renewals can fail before the leases lapse.
const REVIEWS_PER_LEASE: u32 = 6;

/// However often it is asked for.
const BETWEEN_REVIEWS: Duration = Duration::from_millis(20);

/// After a review that failed, or that left a shard unopened.
const SOON: Duration = Duration::from_millis(100);

impl Tenure {
    /// Fences off whatever this host did before.
    pub(crate) async fn join(&self) -> Result<Fence> {
        let (shared, asked_at) = (&self.shared, Instant::now());
        let fence = shared.store.join(&self.host()).await?;
        shared.clock.take_seat(fence.seat);
        self.extend_lease(asked_at);
        Ok(fence)
    }

    /// Returns once the leases are lost.
    pub(crate) async fn keep_leases(self: &Arc<Self>, fence: &Fence) -> Error {
        let lapse = async {
            while self.holds_leases() {
                let until = *self.leased_until.lock();
                sleep_until(until).await;
            }
        };
        tokio::select! {
            () = lapse, if self.shared.store.is_shared => {}
            () = self.review_until_fenced(fence) => {}
        }
        Error::Fenced
    }

    pub(crate) fn holds_leases(&self) -> bool {
        !self.shared.store.is_shared || Instant::now() < *self.leased_until.lock()
    }

    /// Counts from before the database was asked, and allows for a clock that runs slow.
    fn extend_lease(&self, asked_at: Instant) {
        *self.leased_until.lock() = asked_at + self.shared.store.lease.mul_f64(0.9);
    }

    /// What this host tells the others.
    fn host(&self) -> Host {
        let running = self.wiring.running().filter(|_| !self.shared.draining.is_cancelled());
        let (pipelines, membership) =
            (running.map(|own| own.registry.name.clone()).collect(), &self.shared.membership);
        Host { pipelines, files: membership.files(), ..membership.host.clone() }
    }

    async fn review_until_fenced(self: &Arc<Self>, fence: &Fence) {
        let (store, membership) = (&self.shared.store, &self.shared.membership);
        // After an outage everyone's leases have expired. The others get time to come back.
        let grace = if self.follows_outage { store.lease / 3 } else { Duration::ZERO };
        let evicts_from = Instant::now() + grace;
        loop {
            let reviewed = self.review(fence, Instant::now() >= evicts_from).await;
            if let Err(Error::Fenced) = reviewed {
                return;
            }
            membership.set_trouble(reviewed.as_ref().err());
            if reviewed.is_ok() && !self.reviewed.is_cancelled() {
                membership.have_peers_look();
                self.reviewed.cancel();
            }
            let wait = match reviewed {
                Ok(true) if store.is_shared => store.lease / REVIEWS_PER_LEASE,
                Ok(true) => Duration::MAX,
                _ => SOON,
            };
            let asked = tokio::time::timeout(wait, membership.look.notified());
            let _ = tokio::join!(asked, sleep(BETWEEN_REVIEWS));
        }
    }

    /// Returns whether this host now runs all that it should.
    async fn review(self: &Arc<Self>, fence: &Fence, may_evict: bool) -> Result<bool> {
        let (store, membership) = (&self.shared.store, &self.shared.membership);
        let asked_at = Instant::now();
        store.renew(fence, &self.host()).await?;
        self.extend_lease(asked_at);

        let (mut cluster, mut has_freed) = (store.cluster().await?, false);
        for (host, has_expired) in &cluster.hosts {
            let is_gone = (*has_expired && may_evict) || !store.is_shared;
            if is_gone && host.name != membership.host.name && store.evict(&host.name).await? {
                tracing::warn!(
                    host = host.address,
                    "a host is gone, and its shards are taken over"
                );
                has_freed = true;
            }
        }
        if has_freed {
            cluster = store.cluster().await?;
        }
        let mut view = View::of(cluster);
        let (released, claimed) = self.plan(&view);
        if !released.is_empty() || !claimed.is_empty() {
            store.trade(fence, &released, &claimed).await?;
            view = View::of(store.cluster().await?);
        }

        if self.shared.pauses.is_behind(view.revisions.pauses) {
            self.reload_pauses().await?;
        }
        self.shared.keyring.catch_up(store, view.revisions.tokens).await?;
        let is_own = |shard: &ShardId| {
            view.owners.get(shard).is_some_and(|own| own.name == membership.host.name)
        };
        let unopened: Vec<_> =
            view.owners.keys().filter(|id| is_own(id) && self.shard(id).is_none()).collect();
        let is_current = self.shared.last_deploy() == view.revisions.deploys;
        if is_current && !unopened.is_empty() {
            self.shared.clock.skip_to(store.next_offset().await?);
            unopened.into_iter().for_each(|id| self.open_shard(id));
            self.discovery.search_at(Instant::now());
        }
        let runtime = &self.wiring.runtime;
        // The new owner counts such a run as lost, and starts its own.
        runtime.commands.stop_unless(|pipeline, scope| {
            is_own(&shard_of(&ScopeId { pipeline: pipeline.clone(), scope: scope.clone() }))
        });
        if view.hosts.len() > 1 {
            runtime.git.share();
        }
        let is_settled = is_current && claimed.iter().all(is_own);
        membership.view.send_replace(Arc::new(view));
        if has_freed || !released.is_empty() || !claimed.is_empty() {
            membership.have_peers_look();
        }
        Ok(is_settled)
    }

    /// Starts to stop the shards that this host has too many of. Returns those that have stopped, and
    /// those to claim.
    fn plan(&self, view: &View) -> (Vec<ShardId>, Vec<ShardId>) {
        let (mut released, mut claimed, name) =
            (Vec::new(), Vec::new(), &self.shared.membership.host.name);
        if self.draining.is_cancelled() && !self.shared.draining.is_cancelled() {
            // The next tenure takes the leases over as they are.
            return (released, claimed);
        }
        let leased = view.owners.keys().map(|shard| &shard.pipeline);
        let running = self.wiring.running().map(|pipeline| &pipeline.registry.name);
        for pipeline in leased.chain(running).collect::<BTreeSet<_>>() {
            let id = |number| ShardId { pipeline: pipeline.clone(), number };
            let (mut held, mut free, mut stopping) = (Vec::new(), Vec::new(), Vec::new());
            for number in 0..SHARDS {
                let is_stopping =
                    || self.shard(&id(number)).is_some_and(|own| own.draining.is_cancelled());
                match view.owners.get(&id(number)) {
                    None => free.push(number),
                    Some(owner) if owner.name != *name => {}
                    Some(_) if is_stopping() => stopping.push(number),
                    Some(_) => held.push(number),
                }
            }
            let hosts: Vec<_> = view.running(pipeline).collect();
            let place = hosts.iter().position(|host| host.name == *name);
            let Trade { give, take } = balance::trade(place, hosts.len(), &held, &free);
            released
                .extend(give.into_iter().chain(stopping).map(id).filter(|id| self.close_shard(id)));
            claimed.extend(take.into_iter().map(id));
        }
        (released, claimed)
    }
}
