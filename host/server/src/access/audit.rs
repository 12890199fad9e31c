//! What the audit log says of a call.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prost_reflect::{DynamicMessage, Value};
use stagehost_contract::json;
use stagehost_engine::Wiring;
use tonic::Status;

const WINDOW: Duration = Duration::from_secs(60);

/// Publishes, sign-ins and refusals can come by the thousand, so each kind is noted about once a minute.
pub(crate) struct Repeats(Mutex<(Instant, HashSet<String>)>);

impl Default for Repeats {
    fn default() -> Self {
        Self(Mutex::new((Instant::now(), HashSet::new())))
    }
}

impl Repeats {
    pub fn has(&self, kind: &str) -> bool {
        let (since, seen) = &mut *self.0.lock();
        if since.elapsed() > WINDOW {
            (*since, *seen) = (Instant::now(), HashSet::new());
        }
        seen.contains(kind)
    }

    pub fn add(&self, kind: String) {
        self.0.lock().1.insert(kind);
    }
}

/// A scope counts where the pipeline declares them, as there are then few.
pub(crate) fn kind_of_publish(wiring: &Wiring, request: &DynamicMessage) -> String {
    let fields = ["pipeline", "topic", "scope"].map(|name| request.get_field_by_name(name));
    let [pipeline, topic, scope] =
        fields.each_ref().map(|own| own.as_ref().and_then(|own| own.as_str()).unwrap_or_default());
    let is_declared = wiring.pipeline(pipeline).is_ok_and(|own| own.settings.scopes.is_some());
    format!("{pipeline}/{topic}\n{}", if is_declared { scope } else { "" })
}

/// A batch with problems is answered, but not published.
pub(crate) fn error(answer: &Result<DynamicMessage, Status>) -> Option<&str> {
    let has_problems = |own: &DynamicMessage| own.has_field_by_name("problems");
    match answer {
        Ok(answer) => has_problems(answer).then_some("its payloads had problems"),
        Err(status) => Some(status.message()),
    }
}

/// Without payloads, which may be anybody's data, and without bytes.
pub(crate) fn detail(request: &DynamicMessage) -> String {
    let mut request = request.clone();
    for name in ["payload", "payloads"] {
        request.clear_field_by_name(name);
    }
    request.fields_mut().for_each(|(_, value)| drop_bytes(value));
    json::encode_payload(&request).unwrap_or_default()
}

fn drop_bytes(value: &mut Value) {
    match value {
        Value::Bytes(bytes) => bytes.clear(),
        Value::List(items) => items.iter_mut().for_each(drop_bytes),
        Value::Message(message) => message.fields_mut().for_each(|(_, value)| drop_bytes(value)),
        _ => {}
    }
}
