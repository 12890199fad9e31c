//! The last review before a push, and the changes on the code host that have to precede the push.

use std::time::Duration;

use forge_common::records::Tracked;
use forge_common::{Forge, Pull, Rules, Step, Stop, outcome, tell};
use merge_queue_common::forge::{Clearance, Review, Ruling};
use merge_queue_common::runway::{MergeRequest, MergeStep};
use merge_queue_common::{Context, DONE, Payload, settings_of, strategy};
use stagehost_sdk::{Outcome, Result, state};

use crate::admission::{self, Case, Finding, new_review};
use crate::push_checks;
use crate::retarget::Retarget;

/// A request of the landing that is still ready.
struct Member {
    request: Tracked,
    case: Case,
    pulls: Vec<Pull>,
}

impl Member {
    fn save_case(&self) -> Result<()> {
        state::put(&Case::key(&self.request.id), &self.case)
    }
}

/// It answers even while the code host is away, so that the requests wait in the queue, where a cancel works.
pub fn answer_clearance(cx: &mut Context, merge: MergeRequest) -> Result<Outcome> {
    let queue = merge.queue_name.clone();
    let judged = match Forge::of(&queue, cx.now_ms)? {
        Some(forge) => find_objection(&forge, &merge),
        // A plugin answers.
        None if settings_of(&queue)?.forge.is_some() => return DONE,
        None => Ok(None),
    };
    let objection = match judged {
        Ok(objection) => objection,
        Err(stop) => match stop.reason() {
            Some(reason) => Some(new_review(&Tracked::default(), Ruling::Waiting, reason)),
            None => return outcome(Err(stop), Duration::ZERO),
        },
    };
    tell(cx, &queue, &queue, Payload::ClearanceSignal(Clearance { merge: Some(merge), objection }));
    DONE
}

fn find_objection(forge: &Forge, merge: &MergeRequest) -> Step<Option<Review>> {
    let mut members = Vec::new();
    for MergeStep { step_id, change, strategy: wire, .. } in &merge.steps {
        let pins = forge.pins(change.as_ref().map_or(&[], |change| &change.uris))?;
        let request = Tracked {
            id: step_id.clone(),
            queue: merge.queue_name.clone(),
            pins: pins.unwrap_or_default(),
            strategy: strategy(*wire, &forge.settings).unwrap_or_default(),
            ..Tracked::default()
        };
        let mut case = Case::of(step_id, forge.api.now_ms)?;
        match admission::judge(forge, &request, &mut case)? {
            Finding::Ready(pulls) => members.push(Member { request, case, pulls }),
            // It came in before the queue had a code host.
            Finding::Unready(reason) => {
                return Ok(Some(new_review(&request, Ruling::Refused, &reason)));
            }
            Finding::Over(ruling, reason) => {
                return Ok(Some(new_review(&request, ruling, &reason)));
            }
        }
    }
    let rules = admission::rules(forge, forge.settings.branch())?;
    let commit = merge.tested.as_ref().map(|tested| &*tested.commit).filter(|id| !id.is_empty());
    // The first push is always attempted, since the queue cannot tell every way of being exempt.
    let was_pushed =
        |commit: &&str| members.iter().any(|member| member.case.cleared_commit == *commit);
    if let Some(commit) = commit.filter(was_pushed)
        && let Some(reason) =
            push_checks::describe_missing_checks(forge, &rules.push_checks, commit)?
    {
        return Err(reason.into());
    }
    for member in &mut members {
        retarget_dependents(forge, &rules, member)?;
    }
    if let Some(commit) = commit {
        push_checks::set_own_status(forge, &rules.push_checks, commit, &merge.queue_name)?;
    }
    for member in &mut members {
        member.case.is_cleared = true;
        member.case.cleared_commit = commit.unwrap_or_default().to_owned();
        member.save_case()?;
    }
    Ok(None)
}

/// Plans to retarget the pull requests stacked on those of `member`, and retargets those that
/// cannot wait until it has landed.
fn retarget_dependents(forge: &Forge, rules: &Rules, member: &mut Member) -> Step<()> {
    let mut dependents = Vec::new();
    let mut is_plan_changed = false;
    let parents = member.pulls.iter().zip(&member.request.pins);
    for (parent, pin) in parents.filter(|(parent, _)| !parent.is_fork()) {
        let stacked = forge.pulls_above(parent)?;
        if stacked.is_empty() || !forge.has_own_branch(parent)? {
            continue;
        }
        for pull in stacked {
            is_plan_changed |= Retarget::plan(forge, rules, &pull, pin)?;
            if !member.case.dependents.contains(&pull.number) {
                member.case.dependents.push(pull.number);
                member.save_case()?;
                is_plan_changed = true;
            }
            dependents.push(pull);
        }
    }
    if is_plan_changed {
        return Stop::again();
    }
    for pull in &dependents {
        let is_landing = member.request.pins.iter().any(|pin| pin.number == pull.number);
        if is_landing || forge.host.deletes_merged_branches(forge)? {
            Retarget::apply(forge, pull, &member.request.queue)?;
        }
    }
    Ok(())
}
