//! What the forge's stages share. A forge is a code host: GitHub, or Gitea and its fork Forgejo.
//!
//! Nothing here acts on what a webhook says. Each stage is nudged, reads how things stand now, and does
//! what is left to do. So a nudge may be lost, late or repeated.

mod allowance;
pub mod api;
pub mod checks;
mod gitea;
mod github;
mod hosts;
mod pulls;
pub mod queue_branch;
pub mod records;

use std::time::Duration;

pub use allowance::Urgency;
pub use hosts::{Blocker, Event, Forge, Happening, Rules, Vote};
use merge_queue_common::{Context, Payload};
pub use pulls::Pull;
use stagehost_sdk::{Error, Outcome, Result};

/// Why a delivery ends early. But for a fault, what it has written and published commits.
pub enum Stop {
    Wait(Duration, String),
    /// Something outside did not answer as it should.
    Away(String),
    Fault(Error),
}

pub type Step<T> = std::result::Result<T, Stop>;

impl Stop {
    /// Commits an intent, and goes on at once.
    pub fn again<T>() -> Step<T> {
        Err(Self::Wait(Duration::ZERO, String::new()))
    }

    /// The same, except that a wait gives no reason.
    pub fn quiet(self) -> Self {
        match self {
            Self::Wait(delay, _) => Self::Wait(delay, String::new()),
            other => other,
        }
    }

    /// What it waits for, if that is worth telling.
    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Wait(_, reason) | Self::Away(reason) => {
                Some(&**reason).filter(|own| !own.is_empty())
            }
            Self::Fault(_) => None,
        }
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Fault(error)
    }
}

/// Git's words.
impl From<String> for Stop {
    fn from(words: String) -> Self {
        Self::Away(words)
    }
}

/// `retry` is how long to leave something that is away.
pub fn outcome(step: Step<()>, retry: Duration) -> Result<Outcome> {
    match step {
        Ok(()) => Ok(Outcome::Done),
        Err(Stop::Wait(delay, reason)) => Ok(Outcome::Hold(delay, reason)),
        Err(Stop::Away(reason)) => Ok(Outcome::Hold(retry, reason)),
        Err(Stop::Fault(error)) => Err(error),
    }
}

/// Does the work if the scope has a code host that these stages know.
pub fn with_forge(
    cx: &mut Context,
    work: impl FnOnce(&mut Context, &Forge) -> Step<()>,
) -> Result<Outcome> {
    match Forge::of(&cx.scope, cx.now_ms)? {
        Some(forge) => outcome(work(cx, &forge), forge.settings.poll),
        None => Ok(Outcome::Done),
    }
}

/// Publishes to the merge queue.
pub fn tell(cx: &mut Context, queue: &str, partition: &str, payload: Payload) {
    cx.publish(partition, payload).scope = Some(queue.to_owned());
}

pub fn millis(duration: Duration) -> i64 {
    duration.as_millis().min(u32::MAX.into()) as i64
}

/// Stops until then, unless that has passed.
pub fn wait_until(due_ms: i64, now_ms: i64, reason: &str) -> Step<()> {
    if due_ms <= now_ms {
        return Ok(());
    }
    Err(Stop::Wait(Duration::from_millis(due_ms.abs_diff(now_ms)), reason.to_owned()))
}
