//! Reads a `MergeRequest`, and answers it.

use merge_queue_common::runway::{
    MergeRequest, MergeResult, MergeStep, Outcome, Setback, StepOutput, StepResult,
};
use merge_queue_common::{Context, Payload, landing, send, strategy};
use merge_queue_model::{Settings, Strategy};
use stagehost_sdk::Delivery;

use crate::{Refusal, Step};

/// The steps, if each can be applied at all.
pub(crate) fn steps(wire: &[MergeStep], settings: &Settings) -> Result<Vec<Step>, Refusal> {
    let step = |step: &MergeStep| {
        let refuse =
            |reason: &str| Refusal { step: step.step_id.clone(), reason: reason.to_owned() };
        let uris = step.change.as_ref().map(|change| change.uris.clone()).unwrap_or_default();
        match strategy(step.strategy, settings) {
            None => Err(refuse("its strategy is unknown")),
            _ if uris.is_empty() => Err(refuse("it has no change URI")),
            Some(Strategy::Promote) if uris.len() > 1 => {
                Err(refuse("PROMOTE takes one URI; give only the top of the stack"))
            }
            Some(strategy) => Ok(Step {
                id: step.step_id.clone(),
                uris,
                strategy,
                details: step.details.clone(),
                targets: step.targets.clone(),
            }),
        }
    };
    match wire {
        [] => Err(Refusal { step: String::new(), reason: "the request has no steps".to_owned() }),
        _ => wire.iter().map(step).collect(),
    }
}

/// The steps of a check or a merge. A candidate may hold a promotion among others; these may not.
pub(crate) fn steps_to_merge(
    request: &MergeRequest,
    settings: &Settings,
) -> Result<Vec<Step>, Refusal> {
    let steps = steps(&request.steps, settings)?;
    match steps.iter().find(|step| step.strategy == Strategy::Promote).filter(|_| steps.len() > 1) {
        Some(step) => Err(Refusal {
            step: step.id.clone(),
            reason: "PROMOTE must be the only step".to_owned(),
        }),
        None => Ok(steps),
    }
}

pub(crate) enum Answer {
    Succeeded {
        /// Of the steps, as far as they have any.
        outputs: Vec<Vec<String>>,
        /// Empty unless the branch is at what was pushed.
        pushed_onto: String,
    },
    Failed(Refusal),
    Setback(Setback, String),
}

impl Answer {
    pub fn succeeded(outputs: Vec<Vec<String>>) -> Self {
        Self::Succeeded { outputs, pushed_onto: String::new() }
    }
}

/// Publishes the one result of a request, in the partition that it came in. `tip` may be empty.
pub(crate) fn answer(
    cx: &mut Context,
    delivery: &Delivery,
    request: MergeRequest,
    tip: String,
    answer: Answer,
) {
    let failed = MergeResult { tip, ..landing::failure(&request) };
    let MergeRequest { id, steps, attempt, .. } = request;
    let suffixes = [
        (attempt != 0).then(|| format!("/{attempt}")),
        delivery.failure.as_ref().map(|_| "/dlq".into()),
    ];
    let message_id: String = [id].into_iter().chain(suffixes.into_iter().flatten()).collect();
    let result = match answer {
        Answer::Failed(Refusal { step, reason }) => {
            MergeResult { reason, failed_step_id: step, ..failed }
        }
        Answer::Setback(setback, reason) => MergeResult { reason, setback, ..failed },
        Answer::Succeeded { outputs, pushed_onto } => {
            let mut outputs = outputs.into_iter();
            let step = |step: MergeStep| StepResult {
                step_id: step.step_id,
                outputs: outputs.next().into_iter().flatten().map(|id| StepOutput { id }).collect(),
                reason: String::new(),
            };
            MergeResult {
                outcome: Outcome::Succeeded,
                pushed_onto,
                steps: steps.into_iter().map(step).collect(),
                ..failed
            }
        }
    };
    let signal = if delivery.topic == "runway-merge" {
        Payload::MergeSignal
    } else {
        Payload::MergeConflictCheckSignal
    };
    send::to(cx, &delivery.partition, Some(&message_id), signal(result));
}

/// Answers a check that was dead-lettered.
pub fn reconcile_check(cx: &mut Context, delivery: &Delivery, request: MergeRequest) {
    answer(cx, delivery, request, String::new(), dead_lettered(delivery));
}

pub(crate) fn dead_lettered(delivery: &Delivery) -> Answer {
    let reason = delivery.failure.as_ref().map_or("", |failure| &failure.reason);
    Answer::Failed(Refusal { step: String::new(), reason: format!("dead-lettered: {reason}") })
}
