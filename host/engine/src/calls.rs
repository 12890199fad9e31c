//! Calls and publishes from outside. One for a scope that this host does not own is left for the server
//! to forward.

use std::sync::Arc;
use std::time::Instant;

use opentelemetry::trace::SpanKind;
use prost_reflect::prost::Message as _;
use prost_reflect::{DynamicMessage, MessageDescriptor, MethodDescriptor, ReflectMessage};
use stagehost_runtime::{Call, Envelope, Outgoing};
use stagehost_store::{ScopeId, Selection};
use tokio::sync::{RwLockReadGuard, oneshot};

use crate::cluster::{Wanted, shard_of};
use crate::message::{Publish, check_key};
use crate::outcome::Rules;
use crate::scope::{Mail, Request, Responder};
use crate::tenure::Tenure;
use crate::trace::{self, Span};
use crate::{Engine, Error, Pipeline, Repair, Repaired, Wiring};

impl Engine {
    /// Calls a method of the service that a stage implements. The reply waits for its commit.
    pub async fn call(
        &self,
        named: &MethodDescriptor,
        mut request: Arc<DynamicMessage>,
        trace: Option<String>,
    ) -> Result<DynamicMessage, Error> {
        let (gate, tenure) = self.enter().await?;
        let found =
            tenure.wiring.methods().find(|(method, ..)| method.full_name() == named.full_name());
        let (method, pipeline, stage) =
            found.ok_or_else(|| Error::Unimplemented(format!("{} is gone", named.full_name())))?;
        request = as_now_defined(request, method.input())?;
        let wiring = &pipeline.registry.stages[stage];
        let field = wiring.service.as_ref().map_or("", |(_, field)| field);
        let scope =
            request.get_field_by_name(field).and_then(|value| Some(value.as_str()?.to_owned()));
        let id = ScopeId {
            pipeline: pipeline.registry.name.clone(),
            scope: scope.as_deref().unwrap_or_default().into(),
        };
        if self.shared.pauses.cover(&id, &wiring.name, "") {
            let stage = &wiring.name;
            return Err(Error::Unavailable(format!(
                "`{stage}` is paused; run `stagehost stage resume {stage}`"
            )));
        }
        let Some(scope) = scope else {
            drop(gate);
            return self
                .call_without_scope(&tenure.wiring, pipeline, stage, &method, &request)
                .await;
        };
        check_key(&format!("`{field}`"), &scope).map_err(Error::Invalid)?;
        self.ask((gate, &tenure), &id, request.encoded_len(), |responder| {
            Mail::Call(stage, Box::new(Request { method, request, trace, responder }))
        })
        .await
    }

    async fn call_without_scope(
        &self,
        wiring: &Wiring,
        pipeline: &Pipeline,
        stage: usize,
        method: &MethodDescriptor,
        request: &DynamicMessage,
    ) -> Result<DynamicMessage, Error> {
        let choice = pipeline.slot(stage).map(|slot| slot.choose("", ""));
        let (mut choice, now_ms) =
            (choice.ok_or_else(|| pipeline.not_run())?, self.shared.clock.now_ms());
        let rules =
            Rules { registry: &pipeline.registry, stage: &pipeline.registry.stages[stage], now_ms };
        let call = || Call { scope: None, now_ms, host: wiring.runtime.host_name().to_owned() };
        let mut outcome =
            rules.of_call(choice.component.call(None, call(), method.name(), request).await);
        // Only failures are scored, or health checks alone would pass a probation.
        if outcome.error().is_some() {
            while choice.is_retried_after(&outcome) {
                outcome = rules
                    .of_call(choice.component.call(None, call(), method.name(), request).await);
            }
        }
        match outcome.into_reply()? {
            (response, publishes) if publishes.is_empty() => Ok(response),
            _ => {
                Err(Error::Failed(format!("{} has no scope, so it cannot publish", method.name())))
            }
        }
    }

    /// Publishes payloads from outside any stage, all or none. Returns once they are durable.
    /// Returns how many were dropped as repeats.
    pub async fn publish(
        &self,
        scope: &ScopeId,
        topic: &str,
        payloads: Vec<(DynamicMessage, Envelope)>,
        trace: Option<&str>,
    ) -> Result<u32, Error> {
        let (gate, tenure) = self.enter().await?;
        let (pipeline, now_ms) = (tenure.wiring.pipeline(&scope.pipeline)?, self.now_ms());
        let (registry, id) = (&pipeline.registry, pipeline.open_topic(topic, &scope.scope)?);
        let span = trace::is_enabled().then(|| {
            Span::start(&format!("publish {topic}"), SpanKind::Producer, trace, Instant::now())
        });
        let traceparent = span.as_ref().and_then(|span| Some(span.as_ref()?.traceparent()));
        let mut publishes = Vec::new();
        for (payload, envelope) in payloads {
            let payload = as_now_defined(Arc::new(payload), registry.topic(id).message.clone())?;
            let outgoing = Outgoing { topic: id, payload: Arc::unwrap_or_clone(payload), envelope };
            let publish = publishes
                .push_mut(Publish::new(registry, outgoing, now_ms).map_err(Error::Invalid)?);
            traceparent.iter().for_each(|own| publish.join_trace(own));
        }
        let bytes = publishes.iter().map(|publish| publish.message.size()).sum();
        self.ask((gate, &tenure), scope, bytes, |responder| Mail::Publish(publishes, responder))
            .await
    }

    /// Changes the selected messages of one scope, which waits meanwhile.
    pub async fn repair(&self, selection: Selection, repair: Repair) -> Result<Repaired, Error> {
        let (gate, tenure) = self.enter().await?;
        let id = ScopeId {
            pipeline: selection.pipeline.as_str().into(),
            scope: selection.scope.as_str().into(),
        };
        check_key("the scope", &id.scope).map_err(Error::Invalid)?;
        self.ask((gate, &tenure), &id, 0, |responder| {
            Mail::Repair(Box::new((selection, repair)), responder)
        })
        .await
    }

    pub(crate) async fn ask<T>(
        &self,
        (gate, tenure): (RwLockReadGuard<'_, ()>, &Arc<Tenure>),
        scope: &ScopeId,
        bytes: usize,
        mail: impl FnOnce(Responder<T>) -> Mail,
    ) -> Result<T, Error> {
        let (caller, reply) = oneshot::channel();
        let sent = tenure.shard_of(scope).and_then(|shard| {
            shard.ask(tenure, scope, bytes, |place| mail(Responder { caller, place }))
        });
        drop(gate);
        sent.ok_or_else(|| Error::Elsewhere(Wanted::Shard(shard_of(scope))))??;
        let (result, ticket, _place) = reply.await.map_err(|_| self.interrupted())?;
        // A refusal waits too: it may rest on state that is not durable yet.
        tenure.clear(ticket).await.map_err(|_| self.interrupted())?;
        result
    }
}

/// It may have been decoded just before a reload.
fn as_now_defined(
    message: Arc<DynamicMessage>,
    now: MessageDescriptor,
) -> Result<Arc<DynamicMessage>, Error> {
    if message.descriptor() == now {
        return Ok(message);
    }
    let decoded = DynamicMessage::decode(now, &message.encode_to_vec()[..]);
    decoded.map(Arc::new).map_err(|error| Error::Invalid(error.to_string()))
}
