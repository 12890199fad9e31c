//! What a candidate proves. These rules do not depend on which builds the scheduler chose.
//!
//! They judge by the branch as it was last seen. Runway has the last word on that: a landing is a
//! compare-and-swap, and a blame is confirmed against the remote first.

use std::collections::BTreeMap;

use crate::{Batch, BatchState, Branch, Candidate, CandidateState, Lanes, Mode, Path, Settings};

/// What a path is judged against. `batches` holds its head and its base.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub settings: &'a Settings,
    pub branch: &'a Branch,
    pub batches: &'a BTreeMap<u64, Batch>,
    pub now_ms: i64,
}

/// The requests that a candidate has a result for, and what it applied them to.
#[derive(Debug, PartialEq)]
pub struct Proof<'a> {
    pub members: Vec<u64>,
    pub tip: &'a str,
}

impl Facts<'_> {
    /// The part of a path's base that has not landed yet, or `None` if the path is refuted.
    pub fn unlanded_base(&self, path: &Path, candidate: Option<&Candidate>) -> Option<Vec<u64>> {
        let mut unlanded = Vec::new();
        let mut landed_prefix = 0;
        for number in &path.base {
            match self.batches.get(number)?.state {
                BatchState::Succeeded if unlanded.is_empty() => landed_prefix += 1,
                BatchState::Succeeded if self.settings.lanes != Lanes::All => {}
                state if state.is_in_queue() => unlanded.push(*number),
                _ => return None,
            }
        }
        let below = match candidate {
            Some(candidate) if candidate.state == CandidateState::Stale => return None,
            Some(candidate)
                if candidate.state == CandidateState::Failed && self.branch.excuses(candidate) =>
            {
                return None;
            }
            Some(candidate) if candidate.state != CandidateState::Composing => {
                Some(candidate.commit_below(landed_prefix)?)
            }
            _ => (landed_prefix == 0).then_some(&*path.tip),
        };
        // Only Runway can tell where else the branch has moved.
        let stands =
            self.settings.lanes != Lanes::All || below.is_none_or(|below| below == self.branch.tip);
        stands.then_some(unlanded)
    }

    /// What may land on the strength of this candidate.
    pub fn landable<'c>(&self, candidate: &'c Candidate) -> Option<Proof<'c>> {
        let proof = self.proof(candidate)?;
        let members = || proof.members.iter().filter_map(|member| self.batches.get(member));
        let most = match candidate.state {
            CandidateState::Passed if !members().any(Batch::lands_alone) => self.settings.max_batch,
            CandidateState::Passed | CandidateState::Empty => 1,
            _ => 0,
        };
        let passes_freeze = members().all(Batch::passes_freeze);
        let is_open = self.branch.mode != Mode::Paused
            && (passes_freeze || self.settings.frozen(self.now_ms).is_none());
        (is_open && proof.members.len() <= most).then_some(proof)
    }

    /// Whether the tree with the head failed, and the tree without it is the branch.
    pub fn accuses<'c>(&self, candidate: &'c Candidate) -> Option<Proof<'c>> {
        self.proof(candidate)
            .filter(|proof| candidate.state == CandidateState::Failed && proof.members.len() == 1)
    }

    /// The same, and the branch alone is known to pass.
    pub fn blamable<'c>(&self, candidate: &'c Candidate) -> Option<Proof<'c>> {
        self.accuses(candidate).filter(|_| self.branch.vouches_for(candidate))
    }

    fn proof<'c>(&self, candidate: &'c Candidate) -> Option<Proof<'c>> {
        let Candidate { id, path, .. } = candidate;
        let mut members = self.unlanded_base(path, Some(candidate)).filter(|_| !path.is_control)?;
        let landed = path.base.strip_suffix(&members[..])?.len();
        members.push(id.head);
        let are_waiting = members.iter().all(|&member| self.is(member, BatchState::Queued));
        Some(Proof { members, tip: candidate.commit_below(landed).filter(|_| are_waiting)? })
    }

    fn is(&self, number: u64, state: BatchState) -> bool {
        self.batches.get(&number).is_some_and(|batch| batch.state == state)
    }
}
