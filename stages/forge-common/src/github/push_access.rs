//! Finds the settings on GitHub that would reject the queue's pushes.

use std::collections::BTreeSet;

use merge_queue_model::Lanes;
use serde_json::{Value, json};

use super::rules::{get_classic_protection, is_administrator, is_exempt_from, list_ruleset_rules};
use crate::checks::OWN_CONTEXT;
use crate::{Forge, Step, Stop, queue_branch};

/// Ruleset rules that a commit made by the queue cannot be relied on to satisfy.
const BLOCKING_RULES: [&str; 9] = [
    "pull_request",
    "update",
    "merge_queue",
    "required_status_checks",
    "required_deployments",
    "workflows",
    "code_scanning",
    "code_quality",
    "code_coverage",
];

/// Rules that, in addition, prevent the creation or deletion of a queue branch.
const LIFECYCLE_RULES: [&str; 2] = ["creation", "deletion"];

/// What the REST API omits: an App's own login, and two settings of classic protection.
const ACCESS_QUERY: &str = "query($owner: String!, $name: String!, $branch: String!) {
  viewer { login }
  repository(owner: $owner, name: $name) {
    mergeQueue(branch: $branch) { id }
    ref(qualifiedName: $branch) { branchProtectionRule { requiresDeployments } }
  }
}";

/// Returns a message, with its fix, for each setting that would reject a push for `branch`.
pub(super) fn find_problems(forge: &Forge, branch: &str) -> Step<Vec<String>> {
    let mut problems = find_ruleset_problems(forge, branch, &BLOCKING_RULES)?;
    if forge.settings.hosted().is_some() {
        let build_branch = queue_branch::name(&forge.settings, branch, "build-1");
        let rule_types = [&BLOCKING_RULES[..], &LIFECYCLE_RULES].concat();
        problems.extend(find_ruleset_problems(forge, &build_branch, &rule_types)?);
    }
    match get_classic_protection(forge, branch) {
        Ok(Some(protection)) if !is_exempt_from(forge, &protection)? => {
            problems.extend(find_classic_problems(forge, branch, &protection)?);
        }
        // An unreadable protection is reported when the branch's rules are read.
        Ok(_) | Err(Stop::Away(_)) => {}
        Err(stop) => return Err(stop),
    }
    Ok(problems)
}

fn find_ruleset_problems(forge: &Forge, branch: &str, rule_types: &[&str]) -> Step<Vec<String>> {
    let rules = list_ruleset_rules(forge, branch)?;
    let blocking = rules.iter().filter(|rule| rule_types.contains(&&*rule.r#type));
    let ruleset_ids: BTreeSet<_> = blocking.filter_map(|rule| rule.ruleset_id).collect();
    let mut problems = Vec::new();
    for id in ruleset_ids {
        let ruleset: Value = forge.get_recent(&format!("/rulesets/{id}"))?;
        if matches!(
            ruleset["current_user_can_bypass"].as_str(),
            Some("never" | "pull_requests_only")
        ) {
            problems.push(format!(
                "the ruleset {} would refuse its pushes to {branch}; add it to the bypass list, with \"Always allow\"",
                ruleset["name"]
            ));
        }
    }
    Ok(problems)
}

fn find_classic_problems(forge: &Forge, branch: &str, protection: &Value) -> Step<Vec<String>> {
    let reply = super::query_graphql(forge, ACCESS_QUERY, json!({ "branch": branch }))?;
    let login = reply["data"]["viewer"]["login"].as_str();
    let repository = &reply["data"]["repository"];
    let mut problems = Vec::new();
    let mut report = |setting: &str, fix: &str| {
        problems.push(format!(
            "the branch protection setting \"{setting}\" would refuse its pushes to {branch}; {fix}"
        ));
    };

    let reviews = &protection["required_pull_request_reviews"];
    if reviews.is_object() && !may_include(&reviews["bypass_pull_request_allowances"], login) {
        report(
            "Require a pull request before merging",
            "add it under \"Allow specified actors to bypass required pull requests\"",
        );
    }
    let restrictions = &protection["restrictions"];
    if restrictions.is_object() && !may_include(restrictions, login) && !is_administrator(forge)? {
        report("Restrict who can push to matching branches", "add it to that list");
    }
    // The queue sets its own status on the commit that it pushes. With lanes, that commit is not known
    // before the push.
    let can_set_status = forge.settings.lanes == Lanes::All;
    let checks = protection["required_status_checks"]["checks"].as_array().into_iter().flatten();
    let check_names: Vec<_> = checks
        .filter_map(|check| check["context"].as_str())
        .filter(|name| !(can_set_status && name.eq_ignore_ascii_case(OWN_CONTEXT)))
        .map(|name| format!("`{name}`"))
        .collect();
    if !check_names.is_empty() {
        let fix = format!(
            "it applies to every pushed commit that lacks {}, and has no bypass list, so require \
             the same in a ruleset that the queue may bypass instead",
            check_names.join(", ")
        );
        report("Require status checks to pass before merging", &fix);
    }
    let has_ruleset_queue =
        list_ruleset_rules(forge, branch)?.iter().any(|rule| rule.r#type == "merge_queue");
    if repository["mergeQueue"].is_object() && !has_ruleset_queue {
        report("Require merge queue", "turn it off");
    }
    if repository["ref"]["branchProtectionRule"]["requiresDeployments"] == true {
        report("Require deployments to succeed before merging", "turn it off");
    }
    if protection["lock_branch"]["enabled"] == true {
        report("Lock branch", "turn it off");
    }
    Ok(problems)
}

/// Whether the users, teams and apps in `actors` may include `login`. Team membership is not
/// readable with the queue's permissions, so any team counts for a user.
fn may_include(actors: &Value, login: Option<&str>) -> bool {
    let list = |kind: &str| actors[kind].as_array().map_or(&[][..], Vec::as_slice);
    let Some(login) = login else {
        return ["users", "teams", "apps"].iter().any(|kind| !list(kind).is_empty());
    };
    match login.strip_suffix("[bot]") {
        Some(slug) => list("apps").iter().any(|app| app["slug"] == slug),
        None => {
            list("users").iter().any(|user| user["login"] == login) || !list("teams").is_empty()
        }
    }
}
