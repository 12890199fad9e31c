//! Steps in a candidate's life that several stages take.

use std::collections::BTreeMap;

use merge_queue_model::verdict::{Facts, Proof};
use merge_queue_model::{Batch, Branch, Candidate, CandidateId, CandidateState, Settings, ids};
use stagehost_sdk::Result;

use crate::records::{self, Record};
use crate::runner::Runner;
use crate::runway::{ComposeRequest, MergeStep, Tested};
use crate::{Context, Payload, send};

/// Drops a candidate. One whose build may have started stays, and keeps its slot, until that stops.
pub fn release(cx: &mut Context, mut candidate: Candidate) -> Result<()> {
    match candidate.state {
        _ if candidate.is_unwanted => return Ok(()),
        CandidateState::Building => send::build_signal(cx, &candidate.build),
        CandidateState::Composed => {}
        _ => return candidate.delete(),
    }
    candidate.is_unwanted = true;
    candidate.save()
}

/// Notes where Runway saw the branch, and wakes the queue if that is news.
pub fn observe_tip(cx: &mut Context, known: &str, seen: &str) -> Result<()> {
    let mut branch = records::branch()?;
    if branch.observe(known, seen, cx.now_ms) {
        send::speculate(cx, None);
        branch.save()?;
    }
    Ok(())
}

/// Has Runway apply these batches to `tip`; or, with `confirm`, say whether that is still the branch.
pub fn ask_runway(
    cx: &mut Context,
    id: CandidateId,
    batches: &[u64],
    tip: String,
    confirm: Option<Tested>,
) -> Result<()> {
    let (id, steps, known_tip) = (id.to_string(), steps(cx, batches)?, records::branch()?.tip);
    send::in_order(cx, None, |queue_name| {
        Payload::RunwayCompose(ComposeRequest { id, queue_name, steps, tip, confirm, known_tip })
    });
    Ok(())
}

/// A step for each of these batches.
pub fn steps(cx: &Context, batches: &[u64]) -> Result<Vec<MergeStep>> {
    let step = |&batch: &u64| Ok(send::step(cx, records::request_of_batch(batch)?));
    batches.iter().map(step).collect()
}

/// The stored facts about one candidate, read afresh so that no verdict rests on the scheduler's word.
pub struct Review {
    pub settings: Settings,
    pub branch: Branch,
    pub batches: BTreeMap<u64, Batch>,
    pub candidate: Candidate,
    now_ms: i64,
}

impl Review {
    /// `None` unless the batch has such a candidate, with a result that is good for today's build.
    pub fn of(cx: &mut Context, head: &Batch, candidate: &str) -> Result<Option<Self>> {
        let found =
            records::find_candidate(candidate)?.filter(|found| found.id.head == head.number);
        let Some(candidate) = found else { return Ok(None) };
        let is_built = matches!(candidate.state, CandidateState::Passed | CandidateState::Failed)
            && !candidate.settings.is_empty();
        if is_built && candidate.settings != Runner::of(cx)?.settings()? {
            send::speculate(cx, Some(head.number));
            return Candidate { state: CandidateState::Stale, ..candidate }.save().and(Ok(None));
        }
        let mut batches = BTreeMap::from([(head.number, head.clone())]);
        records::add_batches(&candidate.path.base, &mut batches)?;
        Ok(Some(Self {
            settings: crate::settings(cx)?,
            branch: records::branch()?,
            batches,
            candidate,
            now_ms: cx.now_ms,
        }))
    }

    pub fn facts(&self) -> Facts<'_> {
        Facts {
            settings: &self.settings,
            branch: &self.branch,
            batches: &self.batches,
            now_ms: self.now_ms,
        }
    }

    /// What Runway is to check the branch against.
    pub fn tested(&self, cx: &Context, proof: &Proof) -> Tested {
        let Candidate { path, tree, .. } = &self.candidate;
        let landed = path
            .base
            .iter()
            .filter(|batch| !proof.members.contains(batch))
            .filter_map(|batch| self.batches.get(batch));
        Tested {
            tip: proof.tip.to_owned(),
            commit: self.candidate.commit().unwrap_or_default().to_owned(),
            tree: tree.clone(),
            made_on: path.tip.clone(),
            landed_step_ids: landed.map(|batch| ids::request(&cx.scope, batch.request)).collect(),
        }
    }
}
