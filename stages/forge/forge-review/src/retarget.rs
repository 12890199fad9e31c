//! Moves the pull requests that are stacked on a landing one onto the queue's branch.
//!
//! Retargeting changes a pull request's diff and may dismiss its approvals, so it follows the landing
//! where it can. It has to precede the push for a pull request that is part of the landing, which
//! otherwise would not show as merged, and where the code host deletes the merged branch at once. It
//! is then undone if the request does not land.

use forge_common::records::{Phase, Pin, Standing, Tracked};
use forge_common::{Forge, Pull, Rules, Step, Stop, Urgency, Vote};
use merge_queue_common::records::Record;
use serde::{Deserialize, Serialize};
use stagehost_sdk::{Result, state};

/// The intent to retarget one pull request. It is committed before the base changes.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Retarget {
    number: u64,
    head: String,
    /// The pull request that it is stacked on.
    parent: Pin,
    old_base: String,
    new_base: String,
    approvals: Approvals,
    /// The code host's message, if it refused. The request is not repeated.
    refusal: Option<String>,
}

/// The approvals that a head had before retargeting dismissed them.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Approvals {
    pub count: usize,
    pub has_required_reviewers: bool,
}

impl Record for Retarget {
    fn key(&self) -> String {
        format!("retarget/{}", self.number)
    }
}

impl Retarget {
    fn find(number: u64) -> Result<Option<Self>> {
        state::get(&format!("retarget/{number}"))
    }

    /// Stores the intent to move `pull` from the branch of `parent` to the queue's branch. Returns
    /// whether the stored record changed.
    pub fn plan(forge: &Forge, rules: &Rules, pull: &Pull, parent: &Pin) -> Step<bool> {
        let stored = Self::find(pull.number)?;
        let is_current = |stored: &Self| stored.head == pull.head.sha && stored.parent == *parent;
        let mut retarget = stored.clone().filter(is_current).unwrap_or_else(|| Self {
            number: pull.number,
            head: pull.head.sha.clone(),
            parent: parent.clone(),
            old_base: pull.base.branch.clone(),
            new_base: forge.settings.branch().to_owned(),
            ..Self::default()
        });
        if rules.retargeting_dismisses_approvals {
            let current = read_approvals(forge, rules, pull)?;
            retarget.approvals.count = retarget.approvals.count.max(current.count);
            retarget.approvals.has_required_reviewers |= current.has_required_reviewers;
        }
        let is_changed = stored.as_ref() != Some(&retarget);
        if is_changed {
            retarget.save()?;
        }
        Ok(is_changed)
    }

    /// Retargets `pull` as planned. `permit_holder` identifies the caller to [`Forge::permit`].
    pub fn apply(forge: &Forge, pull: &Pull, permit_holder: &str) -> Step<()> {
        match Self::find(pull.number)? {
            Some(retarget) => retarget.move_base(forge, pull, true, permit_holder),
            None => Ok(()),
        }
    }

    /// Completes or undoes the retargeting of pull request `number`, once its parent's request has ended.
    pub fn finish(forge: &Forge, number: u64, permit_holder: &str) -> Step<()> {
        let Some(retarget) = Self::find(number)? else { return Ok(()) };
        let Some(pull) = forge.pull(number)?.filter(Pull::is_open) else { return Ok(()) };
        let has_landed = retarget.has_parent_landed()?;
        // A closed parent is no base to go back to.
        if !has_landed
            && !forge.pull(retarget.parent.number)?.is_some_and(|parent| parent.is_open())
        {
            return Ok(());
        }
        retarget.move_base(forge, &pull, has_landed, permit_holder)
    }

    fn move_base(
        mut self,
        forge: &Forge,
        pull: &Pull,
        is_forward: bool,
        permit_holder: &str,
    ) -> Step<()> {
        let (from, to) = match is_forward {
            true => (&self.old_base, &self.new_base),
            false => (&self.new_base, &self.old_base),
        };
        if pull.base.branch != *from || self.refusal.is_some() || pull.native_stack_base().is_some()
        {
            return Ok(());
        }
        forge.permit(permit_holder, Urgency::Needed)?;
        self.refusal = forge.set_base(self.number, to)?;
        if self.refusal.is_some() {
            self.save()?;
            return Stop::again();
        }
        Ok(())
    }

    fn has_parent_landed(&self) -> Result<bool> {
        let standing = Standing::find(self.parent.number)?;
        Ok(standing.is_some_and(|standing| {
            standing.phase == Phase::Landed && standing.pin.head == self.parent.head
        }))
    }

    /// The approvals of `pin` that the queue's retargeting dismissed. They cover the diff against the
    /// parent, so they count only if that has landed or is part of `request`.
    pub fn get_approvals(request: &Tracked, pin: &Pin) -> Result<Approvals> {
        let Some(retarget) = Self::find(pin.number)?.filter(|stored| stored.head == pin.head)
        else {
            return Ok(Approvals::default());
        };
        let is_valid = request.pins.contains(&retarget.parent) || retarget.has_parent_landed()?;
        Ok(if is_valid { retarget.approvals } else { Approvals::default() })
    }

    /// Explains why `pull` belongs on `branch` and still has another base, with no open pull request
    /// for that base. `None` if it does not belong on `branch`.
    pub fn explain_stale_base(pull: &Pull, branch: &str) -> Result<Option<String>> {
        let base = &pull.base.branch;
        if pull.native_stack_base() == Some(branch) {
            return Ok(Some(format!(
                "its base is {base}, and GitHub does not let the queue retarget a member of a stack; \
                 unstack it and change its base to {branch}"
            )));
        }
        let is_pending = |stored: &Self| stored.old_base == *base && stored.new_base == branch;
        let Some(retarget) = Self::find(pull.number)?.filter(is_pending) else { return Ok(None) };
        let parent = Standing::find(retarget.parent.number)?;
        if !parent.is_some_and(|parent| parent.is_active() || parent.phase == Phase::Landed) {
            return Ok(None);
        }
        Ok(Some(match retarget.refusal {
            Some(refusal) => {
                format!(
                    "the code host refused to retarget it ({refusal}); change its base to {branch}"
                )
            }
            None => format!("its base is being changed from {base} to {branch}"),
        }))
    }
}

fn read_approvals(forge: &Forge, rules: &Rules, pull: &Pull) -> Step<Approvals> {
    let votes = forge.host.votes(forge, pull.number)?;
    let approves_head =
        |vote: &&Vote| matches!(vote, Vote::Approves(commit) if *commit == pull.head.sha);
    let reviewer_rules = Rules { needs_reviewers: true, ..Rules::default() };
    let has_required_reviewers = rules.needs_reviewers
        && forge.host.review_shortfalls(forge, pull.number, &reviewer_rules)?.is_empty();
    Ok(Approvals { count: votes.iter().filter(approves_head).count(), has_required_reviewers })
}
