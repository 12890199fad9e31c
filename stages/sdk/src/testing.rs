//! Runs a handler natively, with no daemon. Each test's thread has a scope of its own, which
//! [`crate::state`] reads and writes. Capabilities are not there; `stagehost plugin test` can replay those.

use std::cell::RefCell;
use std::collections::BTreeMap;

use crate::{Context, Delivery, Envelope, Outcome, Result};

#[derive(Clone, Default)]
struct Scope {
    state: BTreeMap<String, String>,
    settings: Option<String>,
    counters: BTreeMap<String, u64>,
}

thread_local! {
    static SCOPE: RefCell<Scope> = RefCell::default();
}

pub fn set_settings(json: &str) {
    SCOPE.with_borrow_mut(|scope| scope.settings = Some(json.to_owned()));
}

pub fn counter(name: &str) -> u64 {
    SCOPE.with_borrow(|scope| scope.counters.get(name).copied().unwrap_or(0))
}

/// Delivers a payload, and returns the outcome with what was published. An error drops the writes.
pub fn deliver<P>(
    handle: impl FnOnce(&mut Context<P>, &Delivery, P) -> Result<Outcome>,
    payload: P,
) -> Result<(Outcome, Vec<(P, Envelope)>)> {
    let delivery = Delivery {
        scope: "test".into(),
        topic: "test".into(),
        partition: "test".into(),
        id: None,
        offset: 1,
        attempt: 1,
        is_repeat: false,
        published_at_ms: 0,
        now_ms: 0,
        metadata: Vec::new(),
        failure: None,
    };
    let (before, mut context) =
        (SCOPE.with_borrow(Scope::clone), Context::new(delivery.scope.clone(), delivery.now_ms));
    let outcome = handle(&mut context, &delivery, payload).inspect_err(|_| SCOPE.set(before))?;
    Ok((outcome, context.into_publishes().collect()))
}

/// The host's interfaces, as the generated bindings have them.
pub(crate) mod host {
    pub mod state {
        use crate::testing::SCOPE;

        pub fn get(key: &str) -> Option<String> {
            SCOPE.with_borrow(|scope| scope.state.get(key).cloned())
        }

        pub fn put(key: &str, value: &str) -> Result<(), String> {
            SCOPE.with_borrow_mut(|scope| scope.state.insert(key.to_owned(), value.to_owned()));
            Ok(())
        }

        pub fn delete(key: &str) -> Result<(), String> {
            SCOPE.with_borrow_mut(|scope| scope.state.remove(key));
            Ok(())
        }

        pub fn id_floor() -> u64 {
            0
        }

        pub fn scan(prefix: &str, start: &str, limit: u32) -> Vec<(String, String)> {
            SCOPE.with_borrow(|scope| {
                let entries = scope
                    .state
                    .range(start.max(prefix).to_owned()..)
                    .take_while(|(key, _)| key.starts_with(prefix));
                entries
                    .take(limit as usize)
                    .map(|(key, value)| (key.clone(), value.clone()))
                    .collect()
            })
        }
    }

    pub mod settings {
        pub fn get() -> Option<String> {
            crate::testing::SCOPE
                .with_borrow(|scope| scope.settings.clone().or(Some("{}".to_owned())))
        }

        pub fn declared_as() -> Option<String> {
            scopes().pop()
        }

        pub fn scopes() -> Vec<String> {
            vec!["test".to_owned()]
        }
    }

    pub mod log {
        pub use crate::bindings::stagehost::stage::log::Level;

        pub fn write(level: Level, text: &str) {
            println!("{level:?}: {text}");
        }
    }

    pub mod metrics {
        pub fn add(name: &str, amount: u64) {
            crate::testing::SCOPE.with_borrow_mut(|scope| {
                *scope.counters.entry(name.to_owned()).or_default() += amount
            });
        }
    }
}
