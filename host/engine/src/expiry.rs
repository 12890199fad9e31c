//! Finds the state that `[[expiry]]` says is too old, for each scope to delete.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use stagehost_store::{Holding, ScopeId};

use crate::clock::millis;
use crate::scope::Mail;
use crate::{Engine, Error, Pipeline};

/// A sweep reads every key under the prefixes, so it comes this often at most.
const SWEEPS_PER_LIFETIME: u32 = 8;
const LONGEST_PAUSE: Duration = Duration::from_secs(6 * 3600);
/// So that a daemon which is restarted often still sweeps.
const LONGEST_FIRST_PAUSE: Duration = Duration::from_secs(600);

pub(crate) async fn run(engine: Arc<Engine>) {
    // A reload makes another `Pipeline`, perhaps with other settings.
    let mut due: HashMap<Arc<str>, (Weak<Pipeline>, Instant)> = HashMap::new();
    let rounds = async {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let pipelines: Vec<_> = engine.wiring().running().cloned().collect();
            for pipeline in pipelines {
                let (name, own) = (&pipeline.registry.name, Arc::downgrade(&pipeline));
                let wait = match due.get(name).filter(|(known, _)| known.ptr_eq(&own)) {
                    None => pause(&pipeline).min(LONGEST_FIRST_PAUSE),
                    Some((_, at)) if *at > Instant::now() => continue,
                    Some(_) => {
                        if let Err(error) = sweep(&engine, &pipeline).await {
                            tracing::warn!(pipeline = &**name, %error, "expiry will try again");
                        }
                        pause(&pipeline)
                    }
                };
                due.insert(name.clone(), (own, Instant::now() + wait));
            }
        }
    };
    engine.shared.draining.run_until_cancelled(rounds).await;
}

fn pause(Pipeline { registry, settings, .. }: &Pipeline) -> Duration {
    let all =
        settings.declared_scopes().map(Some).chain([None]).filter_map(|scope| settings.of(scope));
    let lifetimes = all.flat_map(|own| registry.expiry.iter().map(|expiry| expiry.after_with(own)));
    lifetimes.map(|lifetime| lifetime / SWEEPS_PER_LIFETIME).fold(LONGEST_PAUSE, Duration::min)
}

async fn sweep(engine: &Engine, pipeline: &Pipeline) -> Result<(), Error> {
    let name = &pipeline.registry.name;
    let mut position = (!pipeline.registry.expiry.is_empty()).then(String::new);
    while let Some(after) = position {
        let page = engine.shared.store.scopes(name, Holding::State, &after).await?;
        position = page.rows.last().filter(|_| !page.is_last).cloned();
        for scope in page.rows {
            let id = ScopeId { pipeline: name.clone(), scope: scope.into() };
            if engine.tenure().shard_of(&id).is_some() {
                sweep_scope(engine, pipeline, &id).await?;
            }
        }
    }
    Ok(())
}

async fn sweep_scope(engine: &Engine, pipeline: &Pipeline, id: &ScopeId) -> Result<(), Error> {
    // A scope that is no longer declared keeps its state until it is back.
    let Some(settings) = pipeline.settings.of(Some(&id.scope)) else { return Ok(()) };
    for expiry in &pipeline.registry.expiry {
        let cutoff_ms = engine.now_ms().saturating_sub(millis(expiry.after_with(settings)));
        for prefix in &expiry.prefixes {
            let (mut start, end) = (prefix.clone(), format!("{prefix}{}", char::MAX));
            loop {
                let keys = engine.shared.store.old_keys(id, [&start, &end], cutoff_ms).await?.rows;
                let Some((first, last)) = keys.first().zip(keys.last()) else { break };
                let (range, (gate, tenure)) =
                    ([first.clone(), last.clone()], engine.enter().await?);
                engine
                    .ask((gate, &tenure), id, 0, |responder| {
                        Mail::Expire(range, cutoff_ms, responder)
                    })
                    .await?;
                start = format!("{last}\u{1}");
            }
        }
    }
    Ok(())
}
