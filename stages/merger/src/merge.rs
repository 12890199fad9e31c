//! Landing. A first delivery checks the request against the branch and stores an [`Intent`]. Later ones
//! carry that out, and the last answers the request.

use std::time::Duration;

use merge_queue_common::repository::Repository;
use merge_queue_common::runway::{MergeRequest, Setback, Tested};
use merge_queue_common::{Context, DONE};
use stagehost_sdk::{Delivery, Error, Outcome, Result, state};

use crate::intent::{Failure, Intent, Progress};
use crate::request::{self, Answer};
use crate::{Applied, NOW, Refusal, Runway, Step, heads};

enum Prepared {
    Push(Intent),
    /// With where the branch is, if that is known.
    Answer(String, Answer),
}

pub fn merge(cx: &mut Context, delivery: &Delivery, request: MergeRequest) -> Result<Outcome> {
    let (runway, key) = (Runway::of(cx)?, intent_key(&request));
    let (tip, answer) = match state::get::<Intent>(&key)? {
        Some(mut intent) => match intent.advance(&runway, delivery.is_repeat, cx.now_ms)? {
            Progress::Hold(delay, reason) => {
                state::put(&key, &intent)?;
                return Ok(Outcome::Hold(delay, reason));
            }
            Progress::Landed { tip, pushed_onto } => {
                state::delete(&key)?;
                (tip, Answer::Succeeded { outputs: outputs(&runway, intent.steps)?, pushed_onto })
            }
            Progress::Failed { tip, failure } => {
                state::delete(&key)?;
                let setback = match failure {
                    Failure::BranchMoved => return again(&failure.to_string()),
                    Failure::CommitLost => Setback::TipMoved,
                    Failure::Refused(_) => Setback::Refused,
                };
                (tip, Answer::Setback(setback, failure.to_string()))
            }
        },
        None => match prepare(&runway, &request) {
            Ok(Prepared::Push(intent)) => {
                return state::put(&key, &intent).and(again("about to push"));
            }
            Ok(Prepared::Answer(tip, answer)) => (tip, answer),
            // Nothing was pushed, so the requests can wait in the queue, where a cancel works.
            Err(Error(fault)) if fault.retry && request.tested.is_some() => {
                (String::new(), Answer::Setback(Setback::Refused, fault.reason))
            }
            Err(error) => return Err(error),
        },
    };
    request::answer(cx, delivery, request, tip, answer);
    DONE
}

/// Answers a merge that was dead-lettered, truthfully if its push went through.
pub fn reconcile_merge(cx: &mut Context, delivery: &Delivery, request: MergeRequest) -> Result<()> {
    let key = intent_key(&request);
    let (mut tip, mut answer) = (String::new(), request::dead_lettered(delivery));
    if let Some(mut intent) = state::get::<Intent>(&key)? {
        let runway = Runway::of(cx)?;
        tip = runway.merger.tip()?;
        if runway.merger.contains(&tip, &intent.commit)? {
            answer = Answer::succeeded(outputs(&runway, intent.steps)?);
        } else {
            intent.restore_heads(&runway)?;
        }
        state::delete(&key)?;
    }
    request::answer(cx, delivery, request, tip, answer);
    Ok(())
}

fn intent_key(request: &MergeRequest) -> String {
    format!("push/{}/{}", merge_queue_model::ids::digest(&[&request.id]), request.attempt)
}

fn again(reason: &str) -> Result<Outcome> {
    Ok(Outcome::Hold(Duration::ZERO, reason.to_owned()))
}

fn prepare(runway: &Runway, request: &MergeRequest) -> Result<Prepared> {
    let refused = |tip: String, refusal| Ok(Prepared::Answer(tip, Answer::Failed(refusal)));
    if request.tested.is_none() && !runway.settings.allow_untested_merges {
        let reason = "the merge names no tested tree; set `allow_untested_merges` on the queue to permit that";
        return refused(String::new(), Refusal { step: String::new(), reason: reason.to_owned() });
    }
    let steps = match request::steps_to_merge(request, &runway.settings) {
        Ok(steps) => steps,
        Err(refusal) => return refused(String::new(), refusal),
    };
    let (tip, stale) = runway.merger.survey(&steps, NOW)?;
    if let Some(tested) = request.tested.as_ref().filter(|tested| tested.commit != tested.tip)
        && runway.merger.contains(&tip, &tested.commit)?
    {
        return Ok(Prepared::Answer(tip, Answer::succeeded(Vec::new())));
    }
    if let Some(refusal) = stale {
        return refused(tip, refusal);
    }
    let (applied, conflict) = runway.apply(&tip, &steps)?;
    let top = applied.last().filter(|_| conflict.is_none());
    if let Some(tested) = &request.tested
        && !top.map_or(Ok(false), |top| is_proved(runway, tested, &tip, &steps, top))?
    {
        let reason = format!("the branch is at {tip}, and the build assumed {}", tested.tip);
        return Ok(Prepared::Answer(tip, Answer::Setback(Setback::TipMoved, reason)));
    }
    match (top.map(|top| top.commit.clone()).filter(|commit| *commit != tip), conflict) {
        (_, Some(refusal)) => refused(tip, refusal),
        (None, None) => Ok(Prepared::Answer(tip, Answer::succeeded(outputs(runway, applied)?))),
        (Some(commit), None) => {
            runway.note_push(&tip, &commit, &steps)?;
            let heads = match Repository::of(&runway.settings) {
                Some(repository) if runway.settings.update_head_branch() => {
                    heads::plan_moves(&repository, &steps, &applied)?
                }
                _ => Vec::new(),
            };
            Ok(Prepared::Push(Intent::new(tip, commit, applied, heads)))
        }
    }
}

/// Whether the build that passed speaks for `top`, which stands on `tip`.
fn is_proved(
    runway: &Runway,
    tested: &Tested,
    tip: &str,
    steps: &[Step],
    top: &Applied,
) -> Result<bool> {
    if tip == tested.tip {
        return Ok(top.tree == tested.tree);
    }
    // A change that added nothing was never built.
    let was_empty = tested.commit == tested.tip;
    Ok((!was_empty || top.commit == tip)
        && runway.moved_elsewhere(
            tested,
            tip,
            steps,
            &[(&tested.tip, &tested.commit), (tip, &top.commit)],
        )?)
}

fn outputs(runway: &Runway, steps: Vec<Applied>) -> Result<Vec<Vec<String>>> {
    steps.into_iter().map(|step| runway.merger.outputs(step)).collect()
}
