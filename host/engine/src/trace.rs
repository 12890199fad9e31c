//! Spans for calls, deliveries and bridges. A trace goes from one to the next in a message's `traceparent`
//! metadata, so it outlasts restarts and crosses hosts. Until [`enable`] is called, all of this is off.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::{Instant, SystemTime};

use opentelemetry::global::{self, BoxedTracer};
use opentelemetry::trace::{SpanBuilder, SpanKind, Status, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue};
use stagehost_brokers::label::TRACE;

static TRACER: OnceLock<BoxedTracer> = OnceLock::new();

/// It ends when it is dropped.
pub(crate) struct Span(Context);

/// Uses the global provider and propagator.
pub fn enable() {
    TRACER.get_or_init(|| global::tracer("stagehost"));
}

pub fn is_enabled() -> bool {
    TRACER.get().is_some()
}

impl Span {
    /// Without a parent it starts a trace.
    pub fn start(name: &str, kind: SpanKind, parent: Option<&str>, since: Instant) -> Option<Self> {
        let tracer = TRACER.get()?;
        let carrier: HashMap<_, _> =
            parent.map(|own| (TRACE.to_owned(), own.to_owned())).into_iter().collect();
        let parent = global::get_text_map_propagator(|own| own.extract(&carrier));
        let builder = SpanBuilder::from_name(name.to_owned()).with_kind(kind);
        let builder = builder.with_start_time(SystemTime::now() - since.elapsed());
        Some(Self(parent.with_span(tracer.build_with_context(builder, &parent))))
    }

    pub fn with<const N: usize>(self, attributes: [(&'static str, &str); N]) -> Self {
        self.0
            .span()
            .set_attributes(attributes.map(|(key, value)| KeyValue::new(key, value.to_owned())));
        self
    }

    pub fn fail(&self, error: String) {
        self.0.span().set_status(Status::error(error));
    }

    pub fn traceparent(&self) -> String {
        let mut carrier = HashMap::new();
        global::get_text_map_propagator(|own| own.inject_context(&self.0, &mut carrier));
        carrier.remove(TRACE).unwrap_or_default()
    }
}
