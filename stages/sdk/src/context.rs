//! What a handler is given to publish with, and what it answers.

use std::time::Duration;

use crate::Envelope;

const TRACE: &str = "traceparent";

/// One delivery or call. `P` is the contract's payload.
pub struct Context<P> {
    /// Empty for a call that has no scope.
    pub scope: String,
    pub now_ms: i64,
    publishes: Vec<(P, Envelope)>,
    trace: Option<String>,
}

/// Either way the handler's writes and publishes commit. To drop them, return an [`crate::Error`].
#[derive(Debug, PartialEq)]
pub enum Outcome {
    Done,
    /// Deliver again after the delay. The text tells operators what the stage waits for.
    Hold(Duration, String),
}

impl<P> Context<P> {
    pub fn new(scope: String, now_ms: i64) -> Self {
        Self { scope, now_ms, publishes: Vec::new(), trace: None }
    }

    /// Puts what it publishes from now on in the trace that [`crate::Delivery::trace`] gave earlier, in
    /// place of this delivery's own. It is for a stage that acts for several others at once.
    pub fn join_trace(&mut self, trace: &str) {
        self.trace = (!trace.is_empty()).then(|| trace.to_owned());
    }

    /// Publishes when the delivery commits. The envelope can be given an id, a delay and more.
    pub fn publish(&mut self, partition: &str, payload: P) -> &mut Envelope {
        let envelope = Envelope {
            scope: None,
            partition: partition.to_owned(),
            id: None,
            delay_ms: 0,
            metadata: self.trace.iter().map(|own| (TRACE.to_owned(), own.clone())).collect(),
        };
        &mut self.publishes.push_mut((payload, envelope)).1
    }

    pub fn into_publishes(self) -> impl Iterator<Item = (P, Envelope)> {
        self.publishes.into_iter()
    }
}

impl crate::Delivery {
    /// Empty unless the daemon sends traces.
    pub fn trace(&self) -> &str {
        self.metadata(TRACE).unwrap_or_default()
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.iter().find(|(own, _)| own == key).map(|(_, value)| value.as_str())
    }
}
