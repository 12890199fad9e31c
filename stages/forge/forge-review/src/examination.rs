//! Looks for what would go wrong with a queue's code host, and changes nothing there.

use std::slice;

use forge_common::checks::{CheckState, Required};
use forge_common::{Forge, Pull, Step, Stop, queue_branch};
use merge_queue_model::{Hosted, Settings, Strategy, ids};
use serde_json::json;
use stagehost_sdk::git;

use crate::{admission, workflows};

/// How many pull requests are searched for the checks.
const SAMPLE: usize = 5;

#[derive(Default)]
pub struct Examined {
    pub problems: Vec<String>,
    pub required_checks: Vec<String>,
}

/// The newest branch that the queue lands on, and its tip.
pub fn branch_of(repository: &str, settings: &Settings) -> Step<(String, String)> {
    let pattern = settings.branch();
    let fitting = git::refs(repository, &["refs/heads/".to_owned()])?.into_iter().filter_map(
        |(name, tip)| {
            Some((ids::carry_over(name.strip_prefix("refs/heads/")?, pattern, pattern)?, tip))
        },
    );
    Ok(fitting.max().ok_or(format!("the repository has no branch {pattern}"))?)
}

/// Returns a message if the queue builds on hosted CI, and an existing branch blocks its queue branches.
pub fn find_branch_conflict(settings: &Settings) -> Step<Option<String>> {
    let (Some(repository), Some(_)) = (&settings.repository, settings.hosted()) else {
        return Ok(None);
    };
    let (branch, _) = branch_of(repository, settings)?;
    queue_branch::find_name_conflict(repository, &queue_branch::name(settings, &branch, "build-1"))
}

pub fn examine(forge: &Forge) -> Step<Examined> {
    forge.api.get(&forge.path(""))?.ok()?;
    let ((branch, tip), mut found) =
        (branch_of(&forge.repository, &forge.settings)?, Examined::default());
    let problems = &mut found.problems;
    let open = attempt(problems, "read pull requests", forge.open_pulls())?.unwrap_or_default();
    let user = open
        .last()
        .map_or(forge.full_name.split('/').next().unwrap_or_default(), |pull| &pull.user.login);
    attempt(problems, "see who has write access", forge.may_write(user))?;
    // Nothing has these names, so this only finds out whether it would be allowed.
    for (what, method, path, body) in [
        (
            "set commit statuses",
            "POST",
            format!("/statuses/{:040}", 0),
            json!({ "state": "pending" }),
        ),
        (
            "change pull requests",
            "PATCH",
            format!("/pulls/{}", i32::MAX),
            json!({ "state": "open" }),
        ),
    ] {
        let is_refused = forge
            .api
            .send(method, &forge.path(&path), &body)
            .is_ok_and(|reply| reply.status() == 403);
        problems
            .extend(is_refused.then(|| format!("it may not {what}; give it write access to them")));
    }
    let own = attempt(problems, "read the branch", forge.host.problems(forge, &branch))?;
    problems.extend(own.into_iter().flatten());

    let rules = attempt(problems, "apply the branch's rules", admission::rules(forge, &branch))?
        .unwrap_or_default();
    if rules.refused_strategies.contains(&forge.settings.strategy) {
        let all = [Strategy::Rebase, Strategy::SquashRebase, Strategy::Merge, Strategy::Promote];
        let allowed = all.iter().filter(|strategy| !rules.refused_strategies.contains(strategy));
        let allowed: Vec<_> = allowed.map(|strategy| strategy.word()).collect();
        problems.push(format!(
            "{branch} does not allow the strategy `{}`; set `strategy` to one of {allowed:?}",
            forge.settings.strategy.word()
        ));
    }
    problems.extend(find_branch_conflict(&forge.settings)?);
    let in_workflows = workflows::find_problems(forge, &branch, &tip);
    let in_workflows = attempt(problems, "read the workflows", in_workflows)?;
    problems.extend(in_workflows.into_iter().flatten());
    found.required_checks = rules.checks.iter().map(|check| check.name.clone()).collect();
    let of_candidates = match forge.settings.hosted() {
        Some(Hosted::Checks(names)) => Required::named(names),
        _ => Vec::new(),
    };
    let silent =
        silent_checks(forge, rules.checks.into_iter().chain(of_candidates).collect(), &tip, &open);
    for name in attempt(problems, "read checks", silent)?.into_iter().flatten() {
        problems.push(format!("the check `{name}` has not reported on {branch} or on a recent pull request; is that its name?"));
    }
    Ok(found)
}

fn attempt<T>(problems: &mut Vec<String>, what: &str, step: Step<T>) -> Step<Option<T>> {
    match step {
        Err(Stop::Away(reason)) => {
            problems.push(format!(
                "it cannot {what}: {}",
                reason.trim_end_matches(forge_common::api::FIX)
            ));
            Ok(None)
        }
        other => other.map(Some),
    }
}

fn silent_checks(
    forge: &Forge,
    mut silent: Vec<Required>,
    tip: &str,
    open: &[Pull],
) -> Step<Vec<String>> {
    let closed: Option<Vec<Pull>> = forge.get_recent("/pulls?state=closed")?;
    let heads = open.iter().rev().take(SAMPLE).chain(closed.iter().flatten().take(SAMPLE));
    for commit in [tip].into_iter().chain(heads.map(|pull| &*pull.head.sha)) {
        let mut still = Vec::new();
        for check in silent {
            let unmet = forge.unmet(slice::from_ref(&check), commit)?;
            still.extend(unmet.iter().any(|own| own.state == CheckState::Missing).then_some(check));
        }
        silent = still;
    }
    let names: std::collections::BTreeSet<_> = silent.into_iter().map(|check| check.name).collect();
    Ok(Vec::from_iter(names))
}
