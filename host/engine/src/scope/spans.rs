//! The span of a delivery or a call.

use opentelemetry::trace::SpanKind;
use stagehost_brokers::label::TRACE;

use super::Scope;
use super::job::{Input, Job};
use crate::message::clip;
use crate::outcome::{Done, Outcome};
use crate::trace::{self, Span};

impl Scope {
    /// A call that publishes starts a trace. Anything else only continues one.
    pub(super) fn span(&self, job: &Job, outcome: &Outcome) -> Option<Span> {
        if !trace::is_enabled() {
            return None;
        }
        let publishes = matches!(outcome, Outcome::Done(own) if !own.publishes.is_empty());
        let (stage, since) = (&*job.choice.component.wiring().name, job.started);
        let span = match &job.input {
            // A stage that polls would fill its trace with these.
            Input::Delivery(_)
                if !publishes && matches!(outcome, Outcome::Done(Done { hold: Some(_), .. })) =>
            {
                None
            }
            Input::Delivery(delivered) => {
                let seen = &delivered.seen;
                let (_, parent) = seen.metadata.iter().find(|(key, _)| key == TRACE)?;
                Some(Span::start(stage, SpanKind::Consumer, Some(parent), since)?.with([
                    ("messaging.destination.name", &seen.topic),
                    ("messaging.destination.partition.id", &seen.partition),
                    ("stagehost.offset", &seen.offset.to_string()),
                    ("stagehost.attempt", &seen.attempt.to_string()),
                ]))
            }
            Input::Call(call) if publishes || call.trace.is_some() => {
                Span::start(call.method.name(), SpanKind::Server, call.trace.as_deref(), since)
            }
            Input::Call(_) => None,
        }?;
        match outcome {
            Outcome::Rejected(rejection) => span.fail(clip(&rejection.reason)),
            other => other.error().into_iter().for_each(|error| span.fail(clip(&error))),
        }
        Some(span.with([
            ("stagehost.pipeline", &self.id.pipeline),
            ("stagehost.stage", stage),
            ("stagehost.scope", &self.id.scope),
            ("stagehost.outcome", outcome.ending().word()),
        ]))
    }
}

pub(super) fn pass_on(span: Option<&Span>, outcome: &mut Outcome) {
    if let (Some(span), Outcome::Done(Done { publishes, .. })) = (span, outcome) {
        let traceparent = span.traceparent();
        publishes.iter_mut().for_each(|publish| publish.join_trace(&traceparent));
    }
}
