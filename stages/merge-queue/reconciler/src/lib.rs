//! Turns a dead letter into a visible ending.
//!
//! The pipeline retries every outside fault without limit, so a dead letter means that a stage
//! rejected the message on purpose. If it names a request or a batch, that is taken to be at fault.

use merge_queue_common::endings::{self, FAILURE_REASON};
use merge_queue_common::messages::{
    Batch, Build, Cancel, DependencyAnalysis, Merge, Start, Validate,
};
use merge_queue_common::records::{self, Record};
use merge_queue_common::runway::MergeResult;
use merge_queue_common::{Context, DONE, Payload, check_queue, landing, send};
use merge_queue_model::{BatchState, RequestState};
use stagehost_sdk::log::{self, Level};
use stagehost_sdk::{Delivery, Failure, Outcome, Result};

stagehost_sdk::stage!(
    merge_queue_common::contract,
    consumes: [
        "start_dlq", "cancel_dlq", "validate_dlq", "merge-conflict-check-signal_dlq", "batch_dlq",
        "dependency-analysis_dlq", "speculate_dlq", "build_dlq", "buildsignal_dlq", "submitqueue-land_dlq",
        "merge-signal_dlq", "conclude_dlq", "hook_dlq",
    ],
    publishes: ["speculate", "buildsignal", "conclude", "log", "hook"],
    handle: handle,
);

/// Keeps a scheduler that rejects everything from spinning.
const REPLAN_DELAY_MS: u32 = 1000;

struct DeadLetter<'a> {
    reason: &'a str,
    metadata: Vec<(String, String)>,
}

fn handle(cx: &mut Context, delivery: &Delivery, payload: Payload) -> Result<Outcome> {
    let Some(failure) = &delivery.failure else { return DONE };
    let letter =
        DeadLetter { reason: &failure.reason, metadata: metadata(&delivery.topic, failure) };
    match payload {
        // It may stand for collapsed wake-ups. Only recorded results can blame a request, never the
        // scheduler's word, so whatever it names stays in the queue.
        Payload::Speculate(_) => send::speculate(cx, None).delay_ms = REPLAN_DELAY_MS,
        // It says nothing about this queue's requests.
        _ if check_queue(delivery, &payload).is_err() => {}
        Payload::Start(Start { id, .. })
        | Payload::Cancel(Cancel { id, .. })
        | Payload::Validate(Validate { id, .. })
        | Payload::Batch(Batch { id, .. })
        | Payload::MergeConflictCheckSignal(MergeResult { id, .. }) => {
            letter.fail_request(cx, &id)?
        }
        Payload::DependencyAnalysis(DependencyAnalysis { id, .. })
        | Payload::SubmitqueueLand(Merge { id, .. }) => {
            letter.fail_batch(cx, records::find_batch(cx, &id)?)?
        }
        Payload::Build(Build { id, candidate, .. }) => {
            records::find_candidate(&candidate)?.iter().try_for_each(Record::delete)?;
            letter.fail_batch(cx, records::find_batch(cx, &id)?)?;
        }
        Payload::Buildsignal(signal) => {
            if let Some(build) = records::find_build(&signal.id)? {
                // Nothing follows its build any more, so it would keep its slot for good.
                build.delete()?;
                records::candidate(build.candidate)?.iter().try_for_each(Record::delete)?;
                letter.fail_batch(cx, Some(records::batch(build.candidate.head)?))?;
            }
        }
        // The push may have happened, so the result stands whoever could not handle it.
        Payload::MergeSignal(result) => {
            records::find_batch(cx, &result.id)?
                .iter()
                .try_for_each(|head| landing::settle(cx, head, &result))?;
        }
        Payload::Conclude(conclude) => {
            if let Some(batch) = records::find_batch(cx, &conclude.id)? {
                let reason = delivery.metadata(FAILURE_REASON).unwrap_or(letter.reason);
                endings::conclude(cx, batch, reason, &letter.metadata)?;
            }
        }
        _ => log::write(
            Level::Warn,
            &format!("a message on `{}` was dropped: {}", delivery.topic, letter.reason),
        ),
    }
    DONE
}

impl DeadLetter<'_> {
    fn fail_request(&self, cx: &mut Context, id: &str) -> Result<()> {
        match records::accepted_request(cx, id)? {
            Some(request) if request.batch.is_none() => {
                endings::end_request(cx, request, RequestState::Error, self.reason, &self.metadata)
            }
            _ => Ok(()),
        }
    }

    /// Leaves a landing batch to Runway's answer, and a cancelled one cancelled.
    fn fail_batch(&self, cx: &mut Context, batch: Option<merge_queue_model::Batch>) -> Result<()> {
        let Some(mut batch) = batch else { return Ok(()) };
        match batch.state {
            BatchState::Creating | BatchState::Queued => {
                endings::leave_queue(cx, &mut batch, BatchState::Failed)?
            }
            _ => drop(send::speculate(cx, Some(batch.number))),
        }
        endings::conclude(cx, batch, self.reason, &self.metadata)
    }
}

fn metadata(topic: &str, failure: &Failure) -> Vec<(String, String)> {
    let mut metadata = std::collections::BTreeMap::from([
        ("dlq.original_topic".to_owned(), topic.to_owned()),
        ("dlq.failure_count".to_owned(), failure.attempts.to_string()),
        ("dlq.failed_at".to_owned(), failure.failed_at_ms.to_string()),
    ]);
    for subject in &failure.subjects {
        let ids = metadata.entry(format!("dlq.subject.{}", subject.kind));
        ids.and_modify(|ids| *ids += &format!(",{}", subject.id))
            .or_insert_with(|| subject.id.clone());
    }
    let detail = failure.detail.as_deref().and_then(|detail| serde_json::from_str(detail).ok());
    let mut details: Vec<(String, serde_json::Value)> =
        Vec::from_iter(detail.map(|detail| ("dlq.detail".into(), detail)));
    while let Some((key, value)) = details.pop() {
        match value {
            serde_json::Value::Object(inner) => {
                details.extend(inner.into_iter().map(|(k, v)| (format!("{key}.{k}"), v)))
            }
            serde_json::Value::String(text) => drop(metadata.insert(key, text)),
            other => drop(metadata.insert(key, other.to_string())),
        }
    }
    metadata.into_iter().collect()
}
