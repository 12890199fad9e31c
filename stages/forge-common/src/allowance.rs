//! Keeps a scope's writes inside the code host's limits, with room left for those that matter most.
//!
//! A write takes two deliveries. The first counts it and stores a permit, with no request in between,
//! so deliveries that run side by side cannot all take the last place. The second uses the permit.

use stagehost_sdk::state;

use crate::{Forge, Step, Stop, millis, wait_until};

const KEY: &str = "allowance";

/// An older one was counted in a minute that has passed.
const PERMIT_LASTS_MS: i64 = 30_000;

/// With the percentage of each limit that it may fill.
#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    Progress = 40,
    /// It corrects something that would otherwise mislead.
    Tidying = 70,
    /// The reason for an ejection, or a change that a landing calls for.
    Needed = 95,
}

impl Forge {
    /// Allows one write. `holder` tells the callers that may run side by side apart.
    pub fn permit(&self, holder: &str, urgency: Urgency) -> Step<()> {
        let (limits, now_ms, key) =
            (self.own.write_limits(), self.api.now_ms, format!("permit/{holder}"));
        // Others may share the limit, so after meeting it, progress stays out of the way for a while.
        self.api.keep_still(if urgency == Urgency::Progress {
            millis(self.own.sweep) * 10
        } else {
            0
        })?;
        let Some(longest_ms) = limits.iter().map(|limit| millis(limit.per)).max() else {
            return Ok(());
        };
        if state::get::<i64>(&key)?.is_some_and(|at_ms| now_ms - at_ms < PERMIT_LASTS_MS) {
            return Ok(state::delete(&key)?);
        }
        let mut writes: Vec<i64> = state::get(KEY)?.unwrap_or_default();
        writes.retain(|at_ms| now_ms - at_ms < longest_ms);
        for limit in limits {
            let share = limit.most * urgency as usize / 100;
            if let Some(oldest_ms) = writes.iter().nth_back(share.saturating_sub(1)) {
                let reason =
                    "the queue has made as many changes on the code host as `write_limits` allows";
                wait_until(oldest_ms + millis(limit.per), now_ms, reason)?;
            }
        }
        writes.push(now_ms);
        state::put(KEY, &writes)?;
        self.keep_permit(holder)
    }

    /// Commits, and leaves the holder's permit for the next delivery.
    pub fn keep_permit(&self, holder: &str) -> Step<()> {
        if !self.own.write_limits().is_empty() {
            state::put(&format!("permit/{holder}"), &self.api.now_ms)?;
        }
        Stop::again()
    }
}
