//! Runs the queue's hooks for each event. Nothing in the pipeline waits for them.

use std::time::Duration;

use merge_queue_common::contract::uber_base_hook::HookEvent;
use merge_queue_common::{Context, DONE, check_settings, settings, stage};
use serde::{Deserialize, Serialize};
use stagehost_sdk::commands::{self, RunStatus};
use stagehost_sdk::log::{self, Level};
use stagehost_sdk::{Delivery, Error, Outcome, Result, state};

stage!(
    "hook" => Hook,
    publishes: [],
    handle: handle,
    check: |json| check_settings(json, |settings| {
        settings.hooks.iter().filter_map(|command| commands::fingerprint(command).err()).collect()
    }),
);

const TRIES: u32 = 3;

/// How far one event has got.
#[derive(Default, Serialize, Deserialize)]
struct Progress {
    hooks_done: usize,
    failures: u32,
}

fn handle(cx: &mut Context, delivery: &Delivery, event: HookEvent) -> Result<Outcome> {
    if [&event.id, &event.source, &event.type_].iter().any(|field| field.is_empty()) {
        return Err(Error::dead_letter("a hook event needs an id, a source and a type"));
    }
    let hooks = settings(cx)?.hooks;
    if hooks.is_empty() {
        return DONE;
    }
    let env = [
        ("SQ_QUEUE", cx.scope.clone()),
        ("SQ_EVENT_ID", event.id.clone()),
        ("SQ_EVENT_TYPE", event.type_),
        ("SQ_EVENT_PAYLOAD", event.payload.unwrap_or_else(|| "{}".to_owned())),
    ]
    .map(|(name, value)| (name.to_owned(), value));
    let key = format!("hook/{}", delivery.offset);
    let mut progress: Progress = state::get(&key)?.unwrap_or_default();
    while let Some(hook) = hooks.get(progress.hooks_done) {
        let run = format!("{key}/{}/{}", progress.hooks_done, progress.failures);
        commands::start(&run, hook, None, &env)?;
        let hold = match commands::status(&run) {
            RunStatus::Exited((0, _)) => None,
            RunStatus::Running => Some(format!("hook `{hook}` is running")),
            failure if progress.failures + 1 < TRIES => {
                progress.failures += 1;
                Some(format!("hook `{hook}` failed: {failure:?}"))
            }
            failure => {
                log::write(
                    Level::Error,
                    &format!("hook `{hook}` gave up on {}: {failure:?}", event.id),
                );
                None
            }
        };
        if let Some(reason) = hold {
            return state::put(&key, &progress)
                .and(Ok(Outcome::Hold(Duration::from_secs(2), reason)));
        }
        progress = Progress { hooks_done: progress.hooks_done + 1, failures: 0 };
    }
    state::delete(&key).and(DONE)
}
