//! Carries out a stored intent to land: this commit, onto this tip.
//!
//! Each phase is a delivery of its own, and may be repeated after a crash. A push that is repeated first
//! asks whether the commit is already there, so one that succeeded is never reported as anything else.

use std::time::Duration;

use merge_queue_common::repository::Repository;
use serde::{Deserialize, Serialize};
use stagehost_sdk::Result;
use stagehost_sdk::git::Pushed;

use crate::heads::{self, HeadMove};
use crate::{Applied, Runway};

/// As long as the host lets a push run.
const PUSH_TIMEOUT_MS: i64 = 600_000;
const IN_DOUBT_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// After this the landing goes on, and the pull request may be closed instead of shown as merged.
const HEAD_VISIBILITY_TIMEOUT_MS: i64 = 30_000;
const HEAD_POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
pub(crate) struct Intent {
    tip: String,
    pub commit: String,
    pub steps: Vec<Applied>,
    heads: Vec<HeadMove>,
    /// Until then an earlier push, whose answer was lost, may still go through.
    in_doubt_until_ms: i64,
    #[serde(default)]
    phase: Phase,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Phase {
    MoveHeads,
    AwaitHeads {
        deadline_ms: i64,
    },
    #[default]
    PushTarget,
    RestoreHeads(Failure),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Failure {
    /// The merge has to be prepared again.
    BranchMoved,
    /// The mirror that had the commit is gone.
    CommitLost,
    Refused(String),
}

pub(crate) enum Progress {
    /// The intent is to be stored, and the delivery held for this long and for this reason.
    Hold(Duration, String),
    /// `pushed_onto` is empty unless the branch is at the intent's commit.
    Landed { tip: String, pushed_onto: String },
    /// No ref of the remote has changed.
    Failed { tip: String, failure: Failure },
}

impl Intent {
    pub fn new(tip: String, commit: String, steps: Vec<Applied>, heads: Vec<HeadMove>) -> Self {
        let phase = if heads.is_empty() { Phase::PushTarget } else { Phase::MoveHeads };
        Self { tip, commit, steps, heads, in_doubt_until_ms: 0, phase }
    }

    /// Runs the current phase. `is_repeat` means that it may have run before, without committing.
    pub fn advance(&mut self, runway: &Runway, is_repeat: bool, now_ms: i64) -> Result<Progress> {
        match (self.phase.clone(), Repository::of(&runway.settings)) {
            (Phase::MoveHeads, Some(repository)) => self.move_heads(runway, &repository, now_ms),
            (Phase::AwaitHeads { deadline_ms }, Some(repository)) => {
                if now_ms < deadline_ms && !heads::are_all_visible(&repository, &self.heads)? {
                    let reason = "the code host has not yet shown the new heads".to_owned();
                    return Ok(Progress::Hold(HEAD_POLL_INTERVAL, reason));
                }
                Ok(self.enter(Phase::PushTarget, "about to push"))
            }
            (Phase::RestoreHeads(failure), Some(_)) => {
                self.restore_heads(runway)?;
                if matches!(failure, Failure::Refused(_)) {
                    heads::count_refusal()?;
                }
                Ok(self.fail(failure, now_ms))
            }
            _ => {
                if is_repeat {
                    self.in_doubt_until_ms = now_ms + PUSH_TIMEOUT_MS;
                }
                self.push_target(runway, now_ms)
            }
        }
    }

    pub fn restore_heads(&mut self, runway: &Runway) -> Result<()> {
        let moves = std::mem::take(&mut self.heads);
        match Repository::of(&runway.settings) {
            Some(repository) if !moves.is_empty() => heads::restore_all(&repository, &moves),
            _ => Ok(()),
        }
    }

    fn move_heads(
        &mut self,
        runway: &Runway,
        repository: &Repository,
        now_ms: i64,
    ) -> Result<Progress> {
        let failure = if runway.merger.tip()? != self.tip {
            Failure::BranchMoved
        } else if !runway.merger.has(&self.commit)? {
            Failure::CommitLost
        } else {
            match heads::move_all(repository, &mut self.heads)? {
                Pushed::Done => {
                    let deadline_ms = now_ms + HEAD_VISIBILITY_TIMEOUT_MS;
                    return Ok(self.enter(Phase::AwaitHeads { deadline_ms }, "about to push"));
                }
                refusal => Failure::from_refusal(refusal),
            }
        };
        Ok(self.fail(failure, now_ms))
    }

    fn push_target(&mut self, runway: &Runway, now_ms: i64) -> Result<Progress> {
        let merger = &runway.merger;
        // The push is a compare-and-swap, so a first one need not ask where the branch is.
        let is_first = self.in_doubt_until_ms == 0 && merger.has(&self.commit)?;
        let mut tip = if is_first { self.tip.clone() } else { merger.tip()? };
        let mut pushed = Pushed::Moved;
        if tip == self.tip {
            if !merger.has(&self.commit)? {
                return Ok(self.fail(Failure::CommitLost, now_ms));
            }
            pushed = merger.push(&self.tip, &self.commit)?;
            // A push from before a crash may have won the race, and a lost race can look like a refusal.
            tip =
                if matches!(pushed, Pushed::Done) { self.commit.clone() } else { merger.tip()? };
        }
        if merger.contains(&tip, &self.commit)? {
            if runway.settings.update_head_branch() {
                heads::reset_refusal_count()?;
            }
            let pushed_onto = if tip == self.commit { self.tip.clone() } else { String::new() };
            return Ok(Progress::Landed { tip, pushed_onto });
        }
        let failure =
            if tip == self.tip { Failure::from_refusal(pushed) } else { Failure::BranchMoved };
        Ok(self.fail(failure, now_ms))
    }

    /// Reports `failure` once the heads are restored and no earlier push can still go through.
    fn fail(&mut self, failure: Failure, now_ms: i64) -> Progress {
        if !self.heads.is_empty() {
            return self.enter(Phase::RestoreHeads(failure), "about to restore the head branches");
        }
        if now_ms < self.in_doubt_until_ms && !matches!(failure, Failure::BranchMoved) {
            self.phase = Phase::PushTarget;
            let reason = format!("an earlier push may still go through, though {failure}");
            return Progress::Hold(IN_DOUBT_POLL_INTERVAL, reason);
        }
        Progress::Failed { tip: self.tip.clone(), failure }
    }

    fn enter(&mut self, phase: Phase, reason: &str) -> Progress {
        self.phase = phase;
        Progress::Hold(Duration::ZERO, reason.to_owned())
    }
}

impl Failure {
    fn from_refusal(pushed: Pushed) -> Self {
        Self::Refused(match pushed {
            Pushed::Refused(message) => message,
            _ => "a ref was not where the remote had said; does it read from a mirror that lags?"
                .to_owned(),
        })
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::BranchMoved => write!(formatter, "the branch moved"),
            Self::CommitLost => write!(formatter, "the commit was made on a host that is gone"),
            Self::Refused(message) => write!(formatter, "the remote refused the push:\n{message}"),
        }
    }
}
