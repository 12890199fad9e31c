//! What the statuses and check runs on a commit say of the checks that it needs.

use std::collections::BTreeMap;

use merge_queue_model::ForgeType;
use wildmatch::WildMatch;

use crate::{Forge, Step};

/// The context of the queue's own status, which is never one of the checks.
pub const OWN_CONTEXT: &str = "stagehost";

pub const MISSING: &str = "not reported yet";

#[derive(Clone, Default)]
pub struct Required {
    pub name: String,
    /// The name is a pattern, and all that match it must pass.
    pub is_pattern: bool,
    /// Only this app's word counts.
    pub app: Option<u64>,
}

/// One status, or one check run.
pub struct Report {
    /// A later one with the same name and suite has a higher id.
    pub id: u64,
    pub name: String,
    /// A status has none.
    pub suite: Option<u64>,
    pub app: Option<u64>,
    pub state: CheckState,
    pub url: String,
}

/// Of several, the least speaks for all.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CheckState {
    Failed,
    Running,
    /// CI cancelled it, or gave up on it.
    Stopped,
    Skipped,
    Missing,
    Passed,
}

pub struct Check {
    pub name: String,
    /// The app that it is missing from.
    app: Option<u64>,
    pub state: CheckState,
    pub url: String,
}

impl Required {
    pub fn named(names: &[String]) -> Vec<Self> {
        names.iter().map(|name| Self { name: name.clone(), ..Self::default() }).collect()
    }

    /// Check names are case-insensitive.
    pub fn has_name(&self, name: &str) -> bool {
        self.name.to_lowercase() == name.to_lowercase()
    }

    fn is_met_by(&self, report: &Report) -> bool {
        let (own, other) = (self.name.to_lowercase(), report.name.to_lowercase());
        let is_named =
            if self.is_pattern { WildMatch::new(&own).matches(&other) } else { own == other };
        is_named && other != OWN_CONTEXT && self.app.is_none_or(|app| report.app == Some(app))
    }
}

impl Forge {
    /// The checks `names`, each restricted to the app that the rules of `branch` require it from.
    pub fn resolve_checks(&self, names: &[String], branch: &str) -> Step<Vec<Required>> {
        let mut checks = Required::named(names);
        // Only GitHub restricts a check to an app.
        if self.own.r#type != ForgeType::GitHub {
            return Ok(checks);
        }
        let mut restricted = self.host.rules(self, branch)?.checks;
        restricted
            .retain(|check| check.app.is_some() && names.iter().any(|name| check.has_name(name)));
        checks.retain(|check| !restricted.iter().any(|other| other.has_name(&check.name)));
        checks.extend(restricted);
        Ok(checks)
    }

    /// Those that have not passed, worst first.
    pub fn unmet(&self, required: &[Required], commit: &str) -> Step<Vec<Check>> {
        if required.is_empty() {
            return Ok(Vec::new());
        }
        let mut reports =
            self.host.reports(self, commit, required.iter().any(|own| own.app.is_some()))?;
        reports.sort_by_key(|report| report.id);
        let latest: BTreeMap<_, _> = reports
            .iter()
            .map(|own| ((own.name.to_lowercase(), own.suite, own.app), own))
            .collect();
        let check = |required: &Required| {
            let own = latest.values().filter(|report| required.is_met_by(report));
            let Some(worst) = own.min_by_key(|report| self.state_of(report)) else {
                return Check {
                    name: required.name.clone(),
                    app: required.app,
                    state: CheckState::Missing,
                    url: String::new(),
                };
            };
            // A job is skipped if one that it needs has failed.
            let is_cause = |other: &&&Report| {
                self.state_of(worst) == CheckState::Skipped
                    && other.state == CheckState::Failed
                    && worst.suite.is_some_and(|own| other.suite == Some(own))
            };
            let worst = latest.values().find(is_cause).unwrap_or(worst);
            Check {
                name: worst.name.clone(),
                app: None,
                state: self.state_of(worst),
                url: worst.url.clone(),
            }
        };
        let mut unmet: Vec<_> =
            required.iter().map(check).filter(|own| own.state != CheckState::Passed).collect();
        unmet.sort_by(|a, b| (a.state, &a.name).cmp(&(b.state, &b.name)));
        unmet.dedup_by(|a, b| a.name == b.name);
        Ok(unmet)
    }

    fn state_of(&self, report: &Report) -> CheckState {
        let may_skip = || {
            self.own.skippable.iter().any(|name| name.to_lowercase() == report.name.to_lowercase())
        };
        if report.state == CheckState::Skipped && may_skip() {
            CheckState::Passed
        } else {
            report.state
        }
    }
}

impl CheckState {
    /// From a status's state, or a finished run's conclusion.
    pub fn of(word: &str) -> Self {
        match word {
            "success" => Self::Passed,
            "" | "pending" => Self::Running,
            "skipped" | "neutral" => Self::Skipped,
            "cancelled" | "timed_out" | "stale" => Self::Stopped,
            _ => Self::Failed,
        }
    }
}

/// As in "check `lint` failed; checks `a`, `b` not reported yet".
pub fn describe(unmet: &[Check]) -> String {
    let group = |checks: &[Check]| {
        let app = |check: &Check| check.app.map(|id| format!(" (of app {id})")).unwrap_or_default();
        let names: Vec<_> =
            checks.iter().map(|check| format!("`{}`{}", check.name, app(check))).collect();
        let state = match checks[0].state {
            CheckState::Failed => "failed",
            CheckState::Running => "not finished",
            CheckState::Stopped => "cancelled",
            CheckState::Skipped => "skipped",
            CheckState::Missing | CheckState::Passed => MISSING,
        };
        format!("check{} {} {state}", if names.len() == 1 { "" } else { "s" }, names.join(", "))
    };
    unmet.chunk_by(|a, b| a.state == b.state).map(group).collect::<Vec<_>>().join("; ")
}
