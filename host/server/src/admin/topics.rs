//! What topics hold, and how far behind their stages are.

use stagehost_api::admin::*;
use stagehost_engine::{Error, time_of};
use stagehost_store::{self as store, Count};

use super::messages::{key_of, select, wait};
use super::{Context, Result, given};

pub async fn list_topics(
    cx: &Context<'_>,
    request: ListTopicsRequest,
) -> Result<ListTopicsResponse> {
    let (engine, scope, wiring) = (cx.engine, given(&request.scope), cx.engine.wiring());
    let (stored, dead, backlogs) = tokio::try_join!(
        engine.count_messages(scope),
        engine.count_dead_letters(scope),
        engine.backlogs(scope)
    )?;
    let mut topics = Vec::new();
    for registry in wiring.pipelines.iter().map(|own| &own.registry) {
        let sum = |counts: &[Count], name: &str| {
            counts
                .iter()
                .filter(|own| *own.pipeline == *registry.name && own.topic == name)
                .map(|own| own.count)
                .sum()
        };
        for topic in registry.topics() {
            let Some(letters) = topic.dead_letters.map(|own| registry.topic(own)) else { continue };
            let waiting = backlogs
                .rows
                .iter()
                .filter(|own| *own.pipeline == *registry.name && *own.topic == *topic.name);
            let readers = |own: &store::Backlog| {
                if own.stage.is_some() { 1 } else { topic.subscribers.len() as i64 }
            };
            let own = Topic {
                pipeline: registry.name.to_string(),
                key: topic.key.clone(),
                message: topic.message.full_name().to_owned(),
                subscribers: topic
                    .subscribers
                    .iter()
                    .map(|&own| registry.stages[own].name.to_string())
                    .collect(),
                stored: sum(&stored.rows, &topic.name),
                pending: waiting.map(|own| own.pending * readers(own)).sum(),
                dead_letters: sum(&dead.rows, &letters.name),
            };
            topics.push(own);
        }
    }
    Ok(ListTopicsResponse {
        topics,
        counted_ms_ago: stored.age.max(dead.age).max(backlogs.age).as_millis() as i64,
    })
}

pub async fn get_topic(
    cx: &Context<'_>,
    GetTopicRequest { pipeline, topic, scope }: GetTopicRequest,
) -> Result<GetTopicResponse> {
    let (wiring, store) = (cx.engine.wiring(), cx.engine.flushed_store().await?);
    let named = Selection {
        pipeline: pipeline.clone(),
        topic: topic.clone(),
        scope: scope.clone(),
        ..Selection::default()
    };
    let selection = select(&wiring, Some(named))?;
    let ListTopicsResponse { topics, counted_ms_ago } =
        list_topics(cx, ListTopicsRequest { scope }).await?;
    let found = topics.into_iter().find(|own| own.pipeline == pipeline && own.key == topic);
    let found = found.ok_or_else(|| {
        Error::Invalid("dead letters are counted with their topic; name that".to_owned())
    })?;
    let end = async |newest_first| {
        let places =
            store.places(&store::Selection { newest_first, ..selection.clone() }, 1).await?;
        Result::Ok(places.rows.first().map_or(0, |own| time_of(own.offset)))
    };
    Ok(GetTopicResponse {
        topic: Some(found),
        partitions: store.count_partitions(&selection).await?,
        oldest_at_ms: end(false).await?,
        newest_at_ms: end(true).await?,
        retention_ms: wiring.pipeline(&pipeline)?.registry.retention.as_millis() as i64,
        counted_ms_ago,
    })
}

pub async fn list_lags(cx: &Context<'_>, request: ListLagsRequest) -> Result<ListLagsResponse> {
    let (wiring, ListLagsRequest { mut pipeline, scope, topic, mut stage }) =
        (cx.engine.wiring(), request);
    if !stage.is_empty() {
        let (own, index) = wiring
            .stage(&given(&pipeline).map_or(stage.clone(), |own| format!("{own}/{stage}")))?;
        let found = &own.registry.stages[index];
        (pipeline, stage) = (own.registry.name.to_string(), found.position_holder().to_owned());
    }
    if !topic.is_empty() {
        wiring.pipeline(&pipeline)?.registry.by_key(&topic).map_err(Error::NotFound)?;
    }
    let (counted, fits) = (cx.engine.lags(given(&scope)).await?, |wanted: &str, own: &str| {
        wanted.is_empty() || wanted == own
    });
    let lags = counted
        .rows
        .iter()
        .filter(|own| fits(&pipeline, &own.scope.pipeline) && fits(&stage, &own.stage));
    let lags = lags.map(|own| Lag {
        pipeline: own.scope.pipeline.to_string(),
        scope: own.scope.scope.to_string(),
        topic: key_of(&wiring, &own.scope.pipeline, &own.topic),
        partition: own.partition.clone(),
        pending: own.pending,
        oldest_offset: own.oldest,
        newest_offset: own.newest,
        oldest_at_ms: time_of(own.oldest),
        wait: Some(wait(&own.stage, &own.wait)),
    });
    let lags = lags.filter(|own| fits(&topic, &own.topic)).collect();
    Ok(ListLagsResponse { lags, counted_ms_ago: counted.age.as_millis() as i64 })
}
