//! Sweeps away settled messages on a timer, so that a topic which is never idle is swept too.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use stagehost_contract::Registry;
use stagehost_store::ScopeId;

use crate::clock::millis;
use crate::scope::Mail;
use crate::{Engine, Wiring};

/// How much longer than its retention a message may be kept, to spare a second write of its row.
pub(crate) fn grace_ms(wiring: &Wiring) -> i64 {
    const LONGEST: Duration = Duration::from_secs(600);
    let tenths = wiring.pipelines.iter().map(|own| own.registry.retention / 10);
    millis(tenths.fold(LONGEST, Duration::min))
}

pub(crate) async fn run(engine: Arc<Engine>) {
    let mut swept_at = HashMap::new();
    loop {
        let wiring = engine.wiring();
        // A reload may shorten a pipeline's retention at any time.
        let mut pause = Duration::from_secs(1);
        for pipeline in wiring.pipelines.iter().filter(|pipeline| pipeline.is_running()) {
            let registry = &pipeline.registry;
            let interval =
                (registry.retention / 4).clamp(Duration::from_millis(100), Duration::from_secs(60));
            pause = pause.min(interval);
            if swept_at.entry(registry.name.clone()).or_insert_with(Instant::now).elapsed()
                >= interval
            {
                swept_at.insert(registry.name.clone(), Instant::now());
                if engine.is_ready().await
                    && let Err(error) = sweep(&engine, registry).await
                {
                    tracing::warn!(pipeline = &*registry.name, %error, "retention will try again");
                }
            }
        }
        drop(wiring);
        if engine.shared.draining.run_until_cancelled(tokio::time::sleep(pause)).await.is_none() {
            return;
        }
    }
}

async fn sweep(engine: &Engine, registry: &Registry) -> stagehost_store::Result<()> {
    let shared = &engine.shared;
    let cutoff_ms = shared.clock.now_ms().saturating_sub(millis(registry.retention));
    let mut position = Some(0);
    while let Some(after) = position.filter(|_| !shared.draining.is_cancelled()) {
        // Only a scope's owner, since it remembers the ids.
        let tenure = engine.tenure();
        let is_own =
            |scope: &ScopeId| scope.pipeline == registry.name && tenure.shard_of(scope).is_some();
        let sweep = shared.store.sweep(is_own, cutoff_ms, after).await?;
        position = sweep.resume_after;
        let mut by_scope: HashMap<_, Vec<_>> = HashMap::new();
        for expired in sweep.expired {
            by_scope.entry(expired.scope).or_default().push((expired.id, expired.offset));
        }
        for (scope, ids) in by_scope {
            engine
                .tenure()
                .shard_of(&scope)
                .map(|shard| shard.send_if_open(&scope, Mail::Expired(ids)));
        }
    }
    Ok(())
}
