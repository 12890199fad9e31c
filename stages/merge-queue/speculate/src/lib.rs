//! Runs the scheduler. It writes only path sets and its own memory: its verdicts are proposals, which `land` and
//! `conclude` check against records that it cannot touch.

use std::time::{Duration, Instant};

use merge_queue_common::messages::{Merge, Speculate};
use merge_queue_common::records::{self, Record};
use merge_queue_common::window::Window;
use merge_queue_common::{Context, DONE, Payload, history, send, stage};
use merge_queue_model::scheduler::{Note, plan};
use merge_queue_model::{Batch, ids};
use stagehost_sdk::log::{self, Level};
use stagehost_sdk::{Delivery, Outcome, Result};

stage!("speculate" => Speculate, publishes: ["build", "submitqueue-land", "conclude", "log"], handle: handle);

fn handle(cx: &mut Context, _: &Delivery, _: Speculate) -> Result<Outcome> {
    let started = Instant::now();
    let mut memory = records::memory();
    let (window, before) = (Window::read(cx, &memory)?, memory.clone());
    let (plan, batches) = (plan(&window.queue(), &mut memory), &window.batches);
    if memory != before {
        memory.save()?;
    }
    plan.changed
        .iter()
        .try_for_each(|set| if set.paths.is_empty() { set.delete() } else { set.save() })?;
    // What follows is for one request each, whichever of them woke the stage.
    let act_for = |cx: &mut Context, head: u64| {
        cx.join_trace(batches.get(&head).map_or("", |batch| &batch.trace));
    };
    for (head, note) in plan.notes {
        act_for(cx, head);
        tell(cx, &batches[&head], note);
    }
    for candidate in plan.lands {
        act_for(cx, candidate.head);
        let id = ids::batch(&cx.scope, candidate.head);
        // The same verdict is reached on every run until `land` has acted; the id drops the repeats.
        let message_id = format!("{id}/land-dispatch/{}", batches[&candidate.head].attempts + 1);
        let candidate = candidate.to_string();
        send::in_order(cx, Some(&message_id), |queue| {
            Payload::SubmitqueueLand(Merge { id, queue, candidate })
        });
    }
    for candidate in plan.blames {
        act_for(cx, candidate.head);
        send::conclude(cx, candidate.head, None, candidate.to_string());
    }
    for head in plan.builds {
        act_for(cx, head);
        send::build(cx, head, String::new());
    }
    let (count, taken_ms) = (memory.batches().count(), started.elapsed().as_secs_f64() * 1000.0);
    log::write(Level::Debug, &format!("planned {count} requests in {taken_ms:.2} ms"));
    let Some(again_at_ms) = plan.again_at_ms else { return DONE };
    let reason = batches
        .values()
        .find_map(|batch| batch.refusal.clone().filter(|_| batch.state.is_in_queue()));
    Ok(Outcome::Hold(
        Duration::from_millis(again_at_ms.abs_diff(cx.now_ms)),
        reason.unwrap_or_default(),
    ))
}

fn tell(cx: &mut Context, batch: &Batch, note: Note) {
    let (event, path) = match note {
        Note::Admitted => {
            return history::status(cx, batch.request, "speculating").in_attempt(batch).log();
        }
        Note::Waiting(path) => ("waiting", path),
        Note::Invalidated(path) => ("invalidated", path),
    };
    let path = ids::path(&cx.scope, batch.number, &path);
    history::event(cx, batch.request, event)
        .in_batch(batch.number)
        .with("path_id", &path)
        .occurrence(&path)
        .log();
}
