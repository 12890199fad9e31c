//! Publishing messages, and reading messages and state.

use std::time::Duration;

use prost_reflect::{DynamicMessage, MessageDescriptor};
use stagehost_api::admin::*;
use stagehost_contract::{DEAD_LETTER_SUFFIX, json};
use stagehost_engine::{Error, Wiring};
use stagehost_runtime::Envelope;
use stagehost_store::{self as store, ScopeId};

use super::{Context, Result, given, page_size};

const MOST_AT_ONCE: usize = 1000;

pub async fn publish(cx: &Context<'_>, request: PublishRequest) -> Result<PublishResponse> {
    let PublishRequest { pipeline, scope, topic, partition, id, payload, delay_ms } = request;
    let payload =
        json::decode_request(&message_of(cx, &pipeline, &topic, &scope)?, payload.as_bytes());
    let payload = payload.map_err(|error| Error::Invalid(format!("the payload is {error}")))?;
    let envelope = Envelope { delay_ms, ..envelope(&scope, &partition, &id) };
    send(cx, [&pipeline, &scope, &topic], vec![(payload, envelope)])
        .await
        .and(Ok(PublishResponse {}))
}

pub async fn publish_batch(
    cx: &Context<'_>,
    request: PublishBatchRequest,
) -> Result<PublishBatchResponse> {
    let PublishBatchRequest { pipeline, scope, topic, partition, payloads, is_trial } = request;
    if payloads.len() > MOST_AT_ONCE {
        return Err(Error::Invalid("a batch has at most 1,000 payloads".to_owned()));
    }
    let (message, mut problems, mut decoded) =
        (message_of(cx, &pipeline, &topic, &scope)?, Vec::new(), Vec::new());
    for (index, Payload { json, id }) in (0..).zip(&payloads) {
        match json::decode_request(&message, json.as_bytes()) {
            Ok(payload) => decoded.push((payload, envelope(&scope, &partition, id))),
            Err(error) => problems.push(PayloadProblem {
                index,
                line: error.line() as u32,
                message: error.without_line(),
            }),
        }
    }
    if !problems.is_empty() || is_trial {
        return Ok(PublishBatchResponse { problems, repeats: 0 });
    }
    let repeats = send(cx, [&pipeline, &scope, &topic], decoded).await?;
    Ok(PublishBatchResponse { problems, repeats })
}

fn message_of(
    cx: &Context<'_>,
    pipeline: &str,
    topic: &str,
    scope: &str,
) -> Result<MessageDescriptor> {
    let wiring = cx.engine.wiring();
    let pipeline = wiring.pipeline(pipeline)?;
    Ok(pipeline.registry.topic(pipeline.open_topic(topic, scope)?).message.clone())
}

fn envelope(scope: &str, partition: &str, id: &str) -> Envelope {
    let (scope, id) = (Some(scope.to_owned()), given(id).map(str::to_owned));
    Envelope { scope, partition: partition.to_owned(), id, delay_ms: 0, metadata: Vec::new() }
}

async fn send(
    cx: &Context<'_>,
    [pipeline, scope, topic]: [&str; 3],
    payloads: Vec<(DynamicMessage, Envelope)>,
) -> Result<u32> {
    let scope = ScopeId { pipeline: pipeline.into(), scope: scope.into() };
    cx.engine.publish(&scope, topic, payloads, cx.method.trace.as_deref()).await
}

pub async fn list_messages(
    cx: &Context<'_>,
    request: ListMessagesRequest,
) -> Result<ListMessagesResponse> {
    let (wiring, store) = (cx.engine.wiring(), cx.engine.flushed_store().await?);
    let mut selection = store::Selection {
        newest_first: request.newest_first,
        ..select(&wiring, request.selection)?
    };
    if request.older_than_ms > 0 {
        let end = cx.engine.offset_before(Duration::from_millis(request.older_than_ms.into()));
        selection.before_offset =
            Some(selection.before_offset).filter(|own| (1..end).contains(own)).unwrap_or(end);
    }
    let page = store.messages(&selection, page_size(request.limit)?).await?;
    let waits = store.waits(&Vec::from_iter(page.rows.iter().map(|(_, own)| own.offset))).await?;
    let messages = page.rows.into_iter().map(|(scope, mut message)| {
        if request.payload_bytes > 0 {
            message
                .payload
                .truncate(message.payload.floor_char_boundary(request.payload_bytes as usize));
        }
        let own = waits.iter().filter(|(offset, ..)| *offset == message.offset);
        Message {
            offset: message.offset,
            topic: key_of(&wiring, &scope.pipeline, &message.topic),
            pipeline: scope.pipeline.to_string(),
            scope: scope.scope.to_string(),
            partition: message.partition.to_string(),
            id: message.id.unwrap_or_default(),
            payload: message.payload,
            metadata: message
                .metadata
                .and_then(|json| serde_json::from_str(&json).ok())
                .unwrap_or_default(),
            published_at_ms: message.published_at_ms,
            failure: message.failure.unwrap_or_default(),
            waits: own.map(|(_, stage, own)| wait(stage, own)).collect(),
        }
    });
    Ok(ListMessagesResponse { messages: messages.collect(), may_have_more: !page.is_last })
}

pub async fn count_messages(
    cx: &Context<'_>,
    request: CountMessagesRequest,
) -> Result<CountMessagesResponse> {
    let selection = store::Selection {
        with_inbox: request.with_inbox,
        ..select(&cx.engine.wiring(), request.selection)?
    };
    let (count, last) = cx.engine.flushed_store().await?.count(&selection).await?;
    Ok(CountMessagesResponse { count, end_offset: last + 1 })
}

pub async fn scan_state(cx: &Context<'_>, request: ScanStateRequest) -> Result<ScanStateResponse> {
    let ScanStateRequest { pipeline, scope, prefix, start, limit } = request;
    let id = ScopeId {
        pipeline: cx.engine.wiring().pipeline(&pipeline)?.registry.name.clone(),
        scope: scope.into(),
    };
    let page = cx
        .engine
        .flushed_store()
        .await?
        .state(&id, (&start).max(&prefix), page_size(limit)?)
        .await?;
    let is_over = page.is_last || page.rows.last().is_none_or(|(key, _)| !key.starts_with(&prefix));
    let within = page.rows.into_iter().take_while(|(key, _)| key.starts_with(&prefix));
    let entries: Vec<_> =
        within.map(|(key, value)| StateEntry { key, value: value.to_string() }).collect();
    let next_start = entries.last().filter(|_| !is_over).map(|last| format!("{}\u{1}", last.key));
    Ok(ScanStateResponse { next_start: next_start.unwrap_or_default(), entries })
}

/// Checks a selection, and gives its topic the stored name.
pub fn select(wiring: &Wiring, selection: Option<Selection>) -> Result<store::Selection> {
    let Selection {
        pipeline,
        scope,
        mut topic,
        dead_letters,
        partition,
        id,
        offsets,
        after_offset,
        before_offset,
        failed_in,
    } = selection.unwrap_or_default();
    let only_dead_letters = dead_letters || topic.ends_with(DEAD_LETTER_SUFFIX);
    let registry =
        given(&pipeline).map(|name| wiring.pipeline(name)).transpose()?.map(|own| &own.registry);
    match (registry, given(&topic)) {
        _ if offsets.len() > MOST_AT_ONCE => {
            return Err(Error::Invalid("name at most 1,000 offsets".to_owned()));
        }
        (Some(registry), Some(key)) => {
            let own = registry.topic(registry.by_key(key).map_err(Error::NotFound)?);
            topic = own
                .dead_letters
                .filter(|_| dead_letters)
                .map_or(own, |id| registry.topic(id))
                .name
                .to_string();
        }
        (_, None) if dead_letters => {}
        _ => return Err(Error::Invalid("name a pipeline and a topic".to_owned())),
    }
    Ok(store::Selection {
        pipeline,
        scope,
        topic,
        partition,
        id,
        offsets,
        after_offset,
        before_offset,
        only_dead_letters,
        failed_in,
        ..store::Selection::default()
    })
}

/// A topic that is gone keeps its stored name.
pub fn key_of(wiring: &Wiring, pipeline: &str, name: &str) -> String {
    let mut registries =
        wiring.pipelines.iter().map(|own| &own.registry).filter(|own| *own.name == *pipeline);
    registries.find_map(|own| Some(&*own.topic(own.by_name(name)?).key)).unwrap_or(name).to_owned()
}

pub fn wait(stage: &str, store::Wait { failures, due_at_ms, reason }: &store::Wait) -> Wait {
    Wait {
        stage: stage.to_owned(),
        failures: *failures,
        due_at_ms: *due_at_ms,
        reason: reason.clone().unwrap_or_default(),
    }
}
