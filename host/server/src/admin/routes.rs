//! The wiring, routes and bridges.

use stagehost_api::admin::*;
use stagehost_contract::{Destination, Registry, StageWiring};
use stagehost_engine::bridge::Meter;
use stagehost_engine::{Error, Wiring};

use super::{Context, Result, given};

/// As in AMQP.
const LONGEST_KEY: usize = 255;

pub async fn get_wiring(cx: &Context<'_>, _: GetWiringRequest) -> Result<GetWiringResponse> {
    let wiring = cx.engine.wiring();
    let pipelines = wiring.pipelines.iter().map(|own| Pipeline {
        name: own.registry.name.to_string(),
        scopes: own
            .settings
            .declared_scopes()
            .filter(|scope| cx.method.caller.reaches(scope))
            .map(str::to_owned)
            .collect(),
        takes_any_scope: own.settings.scopes.is_none(),
        stages: own
            .registry
            .stages
            .iter()
            .map(|stage| wired(&wiring, &own.registry, stage))
            .collect(),
    });
    Ok(GetWiringResponse { pipelines: pipelines.collect() })
}

fn wired(wiring: &Wiring, registry: &Registry, stage: &StageWiring) -> WiredStage {
    let link = |key: &str, to: &Registry| Link {
        topic: key.to_owned(),
        pipeline: to.name.to_string(),
        ..Link::default()
    };
    let mut feeds = Vec::new();
    // An inserted stage passes on what it settles.
    for (behind, key) in stage.manifest.before.iter().zip(&stage.manifest.consumes) {
        feeds.push(Link { stage: behind.clone(), ..link(key, registry) });
    }
    for id in stage.manifest.publishes.iter().filter_map(|key| registry.find(key)) {
        let topic = registry.topic(id);
        let imported = topic.importers.iter().filter_map(|(pipeline, name)| {
            let to = &*wiring.pipeline(pipeline).ok()?.registry;
            Some((to, to.by_name(name)?))
        });
        for (to, id) in [(registry, id)].into_iter().chain(imported) {
            for reader in to.topic(id).subscribers.iter().map(|&own| &to.stages[own]) {
                let guard = reader
                    .inserted
                    .iter()
                    .map(|&own| &to.stages[own])
                    .find(|own| own.consumes.contains(&id));
                feeds.push(Link {
                    stage: guard.unwrap_or(reader).name.to_string(),
                    ..link(&topic.key, to)
                });
            }
        }
        feeds.extend(
            topic
                .bridges
                .iter()
                .map(|own| Link { bridge: own.to_string(), ..link(&topic.key, registry) }),
        );
    }
    let inbound = registry.bridges.iter().filter(|own| own.is_inbound);
    let fed_by = inbound.filter_map(|own| {
        let topic = own.topics.iter().find(|topic| stage.consumes.contains(topic))?;
        Some(Link { bridge: own.name.to_string(), ..link(&registry.topic(*topic).key, registry) })
    });
    let service =
        stage.service.as_ref().map(|(own, _)| own.full_name().to_owned()).unwrap_or_default();
    WiredStage { name: stage.name.to_string(), service, feeds, fed_by: fed_by.collect() }
}

pub async fn list_routes(
    cx: &Context<'_>,
    request: ListRoutesRequest,
) -> Result<ListRoutesResponse> {
    if request.key.as_ref().is_some_and(|key| key.len() > LONGEST_KEY) {
        return Err(Error::Invalid(format!("a routing key has at most {LONGEST_KEY} bytes")));
    }
    let wiring = cx.engine.wiring();
    let only = given(&request.pipeline).map(|name| wiring.pipeline(name)).transpose()?;
    let pipelines = only.map_or(&wiring.pipelines[..], std::slice::from_ref);
    let routes = pipelines.iter().flat_map(|own| routes(&own.registry, request.key.as_deref()));
    Ok(ListRoutesResponse { routes: routes.collect() })
}

fn routes<'a>(registry: &'a Registry, key: Option<&str>) -> impl Iterator<Item = Route> + use<'a> {
    registry.routes(key).into_iter().map(|stagehost_contract::Route { to, through, topics }| {
        let (kind, to) = match &to {
            Destination::Stage(name) => ("stage", &**name),
            Destination::Pipeline(name) => ("pipeline", &**name),
            Destination::Bridge(name) => ("bridge", &**name),
            Destination::DeadLetters => ("dead-letter", ""),
            Destination::Nowhere => ("discard", ""),
        };
        let through = through.map(|(consumer, binding)| Route {
            exchange: binding.exchange.clone(),
            exchange_type: binding.r#type.to_string(),
            binding: binding.key.clone(),
            queue: consumer.queue.clone(),
            tag: consumer.tag.clone(),
            ..Route::default()
        });
        let pipeline = registry.name.to_string();
        Route { pipeline, topics, kind: kind.into(), to: to.into(), ..through.unwrap_or_default() }
    })
}

pub async fn list_bridges(
    cx: &Context<'_>,
    request: ListBridgesRequest,
) -> Result<ListBridgesResponse> {
    let stored = if cx.is_forwarded { Vec::new() } else { cx.engine.outstanding().await? };
    let (wiring, mut bridges) = (cx.engine.wiring(), Vec::new());
    for registry in wiring.pipelines.iter().map(|pipeline| &pipeline.registry) {
        for own in &registry.bridges {
            let meter = wiring.bridges.get(&*own.name).map(|own| own.meter.lock().clone());
            let Meter { sent_happy, sent_by_sweep, refusals, received, dead_letters, trouble } =
                meter.unwrap_or_default();
            let keys = own.topics.iter().map(|&topic| registry.topic(topic).key.clone());
            let (receive, send) = keys.partition(|_| own.is_inbound);
            bridges.push(Bridge {
                name: own.name.to_string(),
                pipeline: registry.name.to_string(),
                send,
                receive,
                sent_happy,
                sent_by_sweep,
                refusals,
                received,
                dead_letters,
                trouble: trouble.unwrap_or_default(),
                ..Bridge::default()
            });
        }
    }
    let others: Vec<ListBridgesResponse> = cx.gather("ListBridges", &request).await;
    for other in others.into_iter().flat_map(|answer| answer.bridges) {
        let Some(own) = bridges.iter_mut().find(|own| own.name == other.name) else { continue };
        own.sent_happy += other.sent_happy;
        own.sent_by_sweep += other.sent_by_sweep;
        own.refusals += other.refusals;
        own.received += other.received;
        own.dead_letters += other.dead_letters;
        if own.trouble.is_empty() {
            own.trouble = other.trouble;
        }
    }
    for stored in stored {
        let is_its = |own: &Bridge| {
            own.name == stored.class && own.pipeline == stored.pipeline && !own.send.is_empty()
        };
        let own = match bridges.iter().position(is_its) {
            Some(place) => &mut bridges[place],
            None => bridges.push_mut(Bridge {
                name: stored.class,
                pipeline: stored.pipeline,
                trouble: "it is not configured; its messages wait for a bridge of this name"
                    .to_owned(),
                ..Bridge::default()
            }),
        };
        (own.pending, own.oldest_created_at_ms) = (stored.count, stored.oldest_created_at_ms);
    }
    Ok(ListBridgesResponse { bridges })
}
