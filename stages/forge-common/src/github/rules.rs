//! A branch's protection on GitHub, which has two kinds: branch protection rules, and rulesets.

use merge_queue_model::Strategy;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::escaped;
use crate::checks::Required;
use crate::{Forge, Rules, Step};

/// They say nothing of what may land by a fast-forward. The queue stands in for GitHub's own.
const BESIDE_THE_POINT: [&str; 7] = [
    "creation",
    "deletion",
    "non_fast_forward",
    "merge_queue",
    "copilot_code_review",
    "branch_name_pattern",
    "tag_name_pattern",
];

/// The REST API knows neither who owns a file nor whether a thread is resolved.
const REVIEW_QUERY: &str = "query($owner: String!, $name: String!, $number: Int!, $after: String) {
  repository(owner: $owner, name: $name) { pullRequest(number: $number) {
    reviewDecision
    reviewThreads(first: 100, after: $after) { nodes { isResolved } pageInfo { hasNextPage endCursor } }
  } }
}";

#[derive(Deserialize)]
pub(super) struct Rule {
    pub r#type: String,
    /// `None` for a part of a classic branch protection rule.
    pub ruleset_id: Option<u64>,
    #[serde(default)]
    parameters: Parameters,
}

/// Of a rule of either kind.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Parameters {
    required_approving_review_count: usize,
    #[serde(alias = "require_code_owner_reviews")]
    require_code_owner_review: bool,
    require_last_push_approval: bool,
    #[serde(alias = "dismiss_stale_reviews")]
    dismiss_stale_reviews_on_push: bool,
    required_reviewers: Vec<Value>,
    required_review_thread_resolution: bool,
    allowed_merge_methods: Option<Vec<String>>,
    #[serde(alias = "checks")]
    required_status_checks: Vec<Context>,
}

#[derive(Deserialize)]
struct Context {
    context: String,
    /// Null or -1 for any app.
    #[serde(alias = "app_id")]
    integration_id: Option<i64>,
}

impl Parameters {
    fn list_checks(&self) -> Vec<Required> {
        let to_required = |check: &Context| Required {
            name: check.context.clone(),
            is_pattern: false,
            app: check.integration_id.and_then(|id| id.try_into().ok()),
        };
        self.required_status_checks.iter().map(to_required).collect()
    }
}

pub(super) fn read(forge: &Forge, branch: &str) -> Step<Rules> {
    let mut rules = Rules::default();
    let protection = get_classic_protection(forge, branch)?.unwrap_or_default();
    let classic_rules = parse_classic_rules(&protection, branch)?;
    let mut classic_checks =
        classic_rules.iter().flat_map(|rule| rule.parameters.list_checks()).peekable();
    if classic_checks.peek().is_some() && !is_exempt_from(forge, &protection)? {
        rules.push_checks = classic_checks.collect();
    }
    for Rule { r#type: kind, parameters: own, .. } in
        classic_rules.into_iter().chain(list_ruleset_rules(forge, branch)?)
    {
        match &*kind {
            "pull_request" | "required_pull_request_reviews" => {
                rules.approvals = rules.approvals.max(own.required_approving_review_count);
                rules.needs_reviewers |=
                    own.require_code_owner_review || own.require_last_push_approval;
                rules.needs_resolved_threads |= own.required_review_thread_resolution;
                rules.unchecked.extend(
                    (!own.required_reviewers.is_empty()).then(|| "required_reviewers".to_owned()),
                );
                rules.retargeting_dismisses_approvals |=
                    own.dismiss_stale_reviews_on_push || own.require_last_push_approval;
                if let Some(methods) = &own.allowed_merge_methods {
                    rules.refused_strategies.extend(list_refused_strategies(methods));
                }
            }
            "required_status_checks" => rules.checks.extend(own.list_checks()),
            "required_conversation_resolution" => rules.needs_resolved_threads = true,
            "required_linear_history" => {
                rules.refused_strategies.extend([Strategy::Merge, Strategy::Promote])
            }
            known if BESIDE_THE_POINT.contains(&known) => {}
            _ => drop(rules.unchecked.insert(kind)),
        }
    }
    Ok(rules)
}

/// The strategies that need a merge method which is not among `allowed_methods`.
pub(super) fn list_refused_strategies(allowed_methods: &[String]) -> Vec<Strategy> {
    let is_allowed = |method: &str| allowed_methods.iter().any(|allowed| allowed == method);
    let is_refused = |strategy: &Strategy| match strategy {
        // A promotion may bring merge commits, or none.
        Strategy::Promote => !is_allowed("merge") || !is_allowed("rebase"),
        _ => !is_allowed(strategy.word()),
    };
    let all = [Strategy::Rebase, Strategy::SquashRebase, Strategy::Merge, Strategy::Promote];
    all.into_iter().filter(is_refused).collect()
}

/// The classic branch protection rule that applies to `branch`, if there is one.
pub(super) fn get_classic_protection(forge: &Forge, branch: &str) -> Step<Option<Value>> {
    #[derive(Deserialize)]
    struct Branch {
        protected: bool,
    }
    let path = Forge::branch_path(branch);
    if !forge.get_recent::<Branch>(&path)?.protected {
        return Ok(None);
    }
    let reply =
        forge.api.get_within(forge.own.sweep, &forge.path(&format!("{path}/protection")))?;
    // A ruleset alone makes a branch `protected`, also where classic protection is turned off.
    let is_absent = |message: String| {
        message.contains("not protected") || message.contains("protection has been disabled")
    };
    match reply.status() {
        404 if is_absent(reply.message()) => Ok(None),
        403 | 404 => Err(format!(
            "cannot read the protection of {branch}; give the queue read access to Administration"
        )
        .into()),
        _ => reply.json(),
    }
}

/// Whether the queue is an administrator, and `protection` does not apply to administrators.
pub(super) fn is_exempt_from(forge: &Forge, protection: &Value) -> Step<bool> {
    Ok(protection["enforce_admins"]["enabled"] != true && is_administrator(forge)?)
}

pub(super) fn is_administrator(forge: &Forge) -> Step<bool> {
    Ok(forge.get_recent::<Value>("")?["permissions"]["admin"] == true)
}

/// The parts of a classic `protection` that are in force, each as a rule of a ruleset.
fn parse_classic_rules(protection: &Value, branch: &str) -> Step<Vec<Rule>> {
    let is_in_force = |(name, part): &(String, Value)| match &**name {
        // One that admits only apps leaves landing to the queue.
        "restrictions" => ["users", "teams"].iter().any(|who| part[who].get(0).is_some()),
        "lock_branch" => part["enabled"] == true,
        _ => name.starts_with("required_") && part.is_object() && part["enabled"] != false,
    };
    let rule = |(r#type, part): (String, Value)| {
        let parameters = serde_json::from_value(part)
            .map_err(|error| format!("cannot read the protection of {branch}: {error}"))?;
        Ok(Rule { r#type, ruleset_id: None, parameters })
    };
    let parts = protection.as_object().cloned().unwrap_or_default();
    parts.into_iter().filter(is_in_force).map(rule).collect()
}

pub(super) fn list_ruleset_rules(forge: &Forge, branch: &str) -> Step<Vec<Rule>> {
    let path = format!("/rules/branches/{}", escaped(branch));
    let first = forge
        .api
        .get_within(forge.own.sweep, &forge.path(&format!("{path}?per_page=100&page=1")))?;
    // A plan without rulesets.
    if first.status() == 403 && first.message().starts_with("Upgrade to") {
        return Ok(Vec::new());
    }
    let rules: Vec<Rule> = first.json()?;
    if rules.len() < 100 { Ok(rules) } else { forge.list(&path) }
}

pub(super) fn review_shortfalls(forge: &Forge, number: u64, rules: &Rules) -> Step<Vec<String>> {
    if !rules.needs_reviewers && !rules.needs_resolved_threads {
        return Ok(Vec::new());
    }
    let mut after = Value::Null;
    loop {
        let variables = json!({ "number": number, "after": after });
        let answer = super::query_graphql(forge, REVIEW_QUERY, variables)?;
        let pull = &answer["data"]["repository"]["pullRequest"];
        if !pull.is_object() || answer["errors"].is_array() {
            return Err(format!(
                "GitHub's GraphQL API answered {:.300}",
                answer["errors"][0]["message"].to_string()
            )
            .into());
        }
        let (decision, threads) = (pull["reviewDecision"].as_str(), &pull["reviewThreads"]);
        let are_resolved = threads["nodes"]
            .as_array()
            .is_some_and(|all| all.iter().all(|own| own["isResolved"] == true));
        let is_unresolved = rules.needs_resolved_threads && !are_resolved;
        if is_unresolved
            || threads["pageInfo"]["hasNextPage"] != true
            || threads["pageInfo"]["endCursor"] == after
        {
            let lacks = [
                (
                    rules.needs_reviewers && decision.is_none(),
                    "GitHub does not say whether code owners have approved; have the branch require an approval, or add \"reviewers\" to `forge.ignore_rules`",
                ),
                (
                    rules.needs_reviewers && decision.is_some_and(|own| own != "APPROVED"),
                    "it needs the approval of a code owner, or of someone other than who pushed last",
                ),
                (is_unresolved, "it has an unresolved conversation"),
            ];
            return Ok(lacks
                .into_iter()
                .filter(|(is_so, _)| *is_so)
                .map(|(_, words)| words.to_owned())
                .collect());
        }
        after = threads["pageInfo"]["endCursor"].clone();
    }
}
