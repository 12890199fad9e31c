//! The queue's branch: where it is, whether it builds, and whether it is open.

use serde::{Deserialize, Serialize};

use crate::records::is_default;
use crate::{Candidate, CandidateState, Unknown};

const EARLIER_TIPS: usize = 32;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Branch {
    /// As Runway last reported it.
    pub tip: String,
    /// Its last few tips, as long as nothing but the queue has moved it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    earlier: Vec<String>,
    /// The landings that Runway has not answered yet.
    pub landings: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub mode: Mode,
    /// What the operator gave for the mode.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// When a build last showed it to be sound. `None` while that is in doubt.
    passed_at_ms: Option<i64>,
    /// A build from before this speaks only for the very commit that it stood on.
    doubted_at_ms: i64,
    /// A failure from before this may have been the branch's.
    was_red_at_ms: i64,
    /// How many controls have failed in a row.
    #[serde(skip_serializing_if = "is_default")]
    failures: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub red: Option<Red>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Open,
    /// It takes requests, but starts no build and lands nothing.
    Paused,
    /// It takes no requests, and finishes those that it has.
    Draining,
}

/// The branch alone fails its build.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Red {
    pub since_ms: i64,
    pub checked_at_ms: i64,
    pub reason: String,
}

impl Branch {
    pub fn at(tip: &str) -> Self {
        Self { tip: tip.to_owned(), ..Self::default() }
    }

    /// Takes Runway's word that the branch is at `seen`, unless a landing may have outdated that.
    /// `known` is the tip at the time of asking. Returns whether the tip changed.
    pub fn observe(&mut self, known: &str, seen: &str, now_ms: i64) -> bool {
        let is_news = self.landings == 0 && self.tip == known && !seen.is_empty() && seen != known;
        if is_news {
            self.move_unproved(seen, now_ms);
        }
        is_news
    }

    /// Someone else has pushed, perhaps a fault and perhaps a fix.
    pub fn move_unproved(&mut self, tip: &str, now_ms: i64) {
        if !tip.is_empty() && tip != self.tip {
            self.tip = tip.to_owned();
            self.earlier.clear();
            self.reset(None, now_ms);
            self.doubted_at_ms = now_ms;
        }
    }

    /// The candidate has landed, and moved the branch to `tip`.
    pub fn land(&mut self, candidate: &Candidate, tip: &str, now_ms: i64) {
        self.earlier.drain(..self.earlier.len().saturating_sub(EARLIER_TIPS));
        self.earlier.push(abbreviate(&std::mem::replace(&mut self.tip, tip.to_owned())).to_owned());
        if candidate.state == CandidateState::Passed
            && self.is_shown_by(candidate, candidate.commit())
        {
            if self.passed_at_ms.is_none() {
                // It may have been a fix, in other lanes than the failures that it cures.
                self.doubted_at_ms = now_ms;
            }
            if self.red.is_some() {
                self.earlier.clear();
            }
            self.reset(self.passed_at_ms.max(Some(candidate.ended_at_ms)), now_ms);
        }
    }

    /// Whether a candidate may be made on this commit. Landings can come between a plan and its builds.
    pub fn was_lately_at(&self, commit: &str) -> bool {
        commit == self.tip || self.earlier.iter().any(|tip| tip == abbreviate(commit))
    }

    /// Takes the result of a build. A flake does not make the branch red.
    pub fn hear(&mut self, built: &Candidate, retries: u32) {
        let (now_ms, has_passed) = (built.ended_at_ms, built.state == CandidateState::Passed);
        if !built.path.is_control {
            // While the branch is in doubt, a pass may be that of a fix.
            let is_in_doubt = self.passed_at_ms.is_none();
            if has_passed && !is_in_doubt && self.is_shown_by(built, Some(&built.path.tip)) {
                self.passed_at_ms = Some(now_ms);
            }
            return;
        } else if !self.is_shown_by(built, built.commit()) {
            return;
        } else if has_passed {
            return self.reset(Some(now_ms), built.started_at_ms);
        }
        (self.passed_at_ms, self.failures) = (None, self.failures + 1);
        if self.failures > retries || built.has_failed_for_sure() {
            let since_ms = self.red.as_ref().map_or(now_ms, |red| red.since_ms);
            self.red = Some(Red { since_ms, checked_at_ms: now_ms, reason: built.reason.clone() });
        }
    }

    fn reset(&mut self, passed_at_ms: Option<i64>, now_ms: i64) {
        (self.passed_at_ms, self.failures) = (passed_at_ms, 0);
        if self.red.take().is_some() {
            self.was_red_at_ms = now_ms;
        }
    }

    fn is_shown_by(&self, candidate: &Candidate, commit: Option<&str>) -> bool {
        candidate.started_at_ms > self.doubted_at_ms || commit == Some(&self.tip)
    }

    /// Whether a failure dates from a time when the branch may have been its cause.
    pub(crate) fn excuses(&self, failed: &Candidate) -> bool {
        let below = failed.commit_below(failed.path.base.len());
        let is_current =
            self.is_shown_by(failed, below) && failed.started_at_ms >= self.was_red_at_ms;
        !failed.has_conflict() && !is_current
    }

    /// Whether a build on the branch has passed since a failure began. A branch that nobody touches can
    /// still break, as when a credential expires.
    pub(crate) fn vouches_for(&self, failed: &Candidate) -> bool {
        failed.has_conflict()
            || self.passed_at_ms.is_some_and(|at_ms| at_ms >= failed.started_at_ms)
    }
}

fn abbreviate(commit: &str) -> &str {
    commit.get(..12).unwrap_or(commit)
}
