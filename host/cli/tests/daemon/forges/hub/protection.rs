//! The pushes that GitHub rejects: by classic branch protection, by rulesets, and for their content.
//!
//! The repository's `pre-receive` hook asks the fake, so a push meets the state that the API shows.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::{Value, json};

use super::world::{BOT, World};

/// Push protection rejects a commit that adds this.
pub const LEAKED_SECRET: &str = "a-leaked-credential";

/// Settings besides `World::protection` and `World::rules`.
#[derive(Default)]
pub struct Policy {
    /// The ids of the rulesets that have the queue on their bypass list.
    pub bypassed_rulesets: BTreeSet<u64>,
    /// Ruleset rules that target every branch.
    pub rules_for_all_branches: Vec<Value>,
    /// "Require merge queue" of the classic protection, which the REST API does not show.
    pub has_classic_merge_queue: bool,
    /// The repository has classic protection turned off altogether.
    pub is_classic_protection_disabled: bool,
    pub has_push_protection: bool,
    pub is_queue_admin: bool,
    /// The queue signs in as a GitHub App, and not as a user.
    pub is_queue_app: bool,
    pub lacks_workflow_permission: bool,
}

/// One ref update, as the `pre-receive` hook gets it.
pub struct Push<'a> {
    pub pusher: &'a str,
    /// Where the pushed objects are until the push is accepted.
    pub quarantine_directory: &'a str,
    pub old: &'a str,
    pub new: &'a str,
    pub ref_name: &'a str,
}

impl Push<'_> {
    fn is_creation(&self) -> bool {
        self.old.bytes().all(|digit| digit == b'0')
    }

    fn is_deletion(&self) -> bool {
        self.new.bytes().all(|digit| digit == b'0')
    }

    fn is_update(&self) -> bool {
        !self.is_creation() && !self.is_deletion()
    }
}

pub fn get_ruleset_id(rule: &Value) -> u64 {
    rule["ruleset_id"].as_u64().unwrap_or_default()
}

impl World {
    /// Lets the queue push past the current protection and rulesets.
    pub fn exempt_queue(&mut self) {
        self.policy.is_queue_admin = true;
        self.policy.bypassed_rulesets.extend(self.rules.iter().map(get_ruleset_id));
    }

    pub fn list_rules(&self, branch: &str) -> impl Iterator<Item = &Value> {
        let is_main = branch == "main";
        self.rules.iter().filter(move |_| is_main).chain(&self.policy.rules_for_all_branches)
    }

    pub fn dismisses_stale_approvals(&self) -> bool {
        let classic = self.protection.as_ref().is_some_and(|protection| {
            protection["required_pull_request_reviews"]["dismiss_stale_reviews"] == true
        });
        classic
            || self
                .rules
                .iter()
                .any(|rule| rule["parameters"]["dismiss_stale_reviews_on_push"] == true)
    }

    /// Returns GitHub's message if it would reject `push`.
    pub fn check_push(&self, push: &Push) -> Result<(), String> {
        self.check_content(push)?;
        let Some(branch) = push.ref_name.strip_prefix("refs/heads/") else { return Ok(()) };
        let reject = |headline: &str, violations: Vec<String>| match violations.is_empty() {
            true => Ok(()),
            false => Err(format!(
                "error: {headline} for {}.\n- {}",
                push.ref_name,
                violations.join("\n- ")
            )),
        };
        let is_enforced = |rule: &&Value| {
            push.pusher != BOT || !self.policy.bypassed_rulesets.contains(&get_ruleset_id(rule))
        };
        let rules = self.list_rules(branch).filter(is_enforced);
        let violations = rules.filter_map(|rule| self.find_violation(rule, push)).collect();
        reject("GH013: Repository rule violations found", violations)?;
        let Some(protection) = self.protection.as_ref().filter(|_| branch == "main") else {
            return Ok(());
        };
        let rules = self.convert_classic_protection(protection, push.pusher);
        let violations = rules.iter().filter_map(|rule| self.find_violation(rule, push)).collect();
        reject("GH006: Protected branch update failed", violations)
    }

    fn check_content(&self, push: &Push) -> Result<(), String> {
        if push.is_deletion() {
            return Ok(());
        }
        let has_new_commit = |filter: &[&str]| {
            let arguments =
                [&["log", "--format=%H", push.new, "--not", "--branches"], filter].concat();
            !self.run_git(push, &arguments).is_empty()
        };
        if self.policy.has_push_protection && has_new_commit(&["-S", LEAKED_SECRET]) {
            return Err(
                "error: GH013: Repository rule violations found.\n- Push cannot contain secrets"
                    .into(),
            );
        }
        if self.policy.lacks_workflow_permission
            && push.pusher == BOT
            && has_new_commit(&["--", ".github/workflows"])
        {
            return Err("refusing to allow a GitHub App to create or update workflow without `workflows` permission".into());
        }
        Ok(())
    }

    /// The ruleset rules that are equivalent to a classic `protection` for `pusher`.
    fn convert_classic_protection(&self, protection: &Value, pusher: &str) -> Vec<Value> {
        let is_enabled = |setting: &str| protection[setting]["enabled"] == true;
        let is_admin = pusher == BOT && self.policy.is_queue_admin;
        let includes_pusher = |actors: &Value| {
            let is_app = pusher == BOT && self.policy.is_queue_app;
            let (kind, key) = if is_app { ("apps", "slug") } else { ("users", "login") };
            actors[kind].as_array().into_iter().flatten().any(|actor| actor[key] == pusher)
        };
        let mut rules = Vec::new();
        let mut add = |applies: bool, rule_type: &str, parameters: Value| {
            rules.extend(applies.then(|| json!({ "type": rule_type, "parameters": parameters })));
        };
        add(!is_enabled("allow_force_pushes"), "non_fast_forward", Value::Null);
        add(!is_enabled("allow_deletions"), "deletion", Value::Null);
        if is_admin && !is_enabled("enforce_admins") {
            return rules;
        }
        let reviews = &protection["required_pull_request_reviews"];
        let needs_pull_request =
            reviews.is_object() && !includes_pusher(&reviews["bypass_pull_request_allowances"]);
        add(needs_pull_request, "pull_request", reviews.clone());
        // No allowance covers these.
        let checks = &protection["required_status_checks"]["checks"];
        add(
            checks.is_array(),
            "required_status_checks",
            json!({ "required_status_checks": checks }),
        );
        let restrictions = &protection["restrictions"];
        add(
            restrictions.is_object() && !includes_pusher(restrictions) && !is_admin,
            "update",
            Value::Null,
        );
        add(is_enabled("lock_branch"), "update", Value::Null);
        add(is_enabled("required_linear_history"), "required_linear_history", Value::Null);
        add(is_enabled("required_signatures"), "required_signatures", Value::Null);
        add(self.policy.has_classic_merge_queue, "merge_queue", Value::Null);
        rules
    }

    fn find_violation(&self, rule: &Value, push: &Push) -> Option<String> {
        let parameters = &rule["parameters"];
        let has_commits = |option: &str, from: &str, to: &str| {
            !self.run_git(push, &["rev-list", option, &format!("{from}..{to}")]).is_empty()
        };
        let message = match rule["type"].as_str()? {
            "creation" if push.is_creation() => {
                "Cannot create ref due to creations being restricted."
            }
            "deletion" if push.is_deletion() => "Cannot delete this branch",
            _ if !push.is_update() => return None,
            "update" => "Cannot update this protected ref.",
            "merge_queue" => "Changes must be made through the merge queue",
            "non_fast_forward" if has_commits("-1", push.new, push.old) => {
                "Cannot force-push to this branch"
            }
            "required_linear_history" if has_commits("--merges", push.old, push.new) => {
                "This branch must not contain merge commits."
            }
            "required_signatures"
                if !self.run_git(push, &["cat-file", "commit", push.new]).contains("\ngpgsig ") =>
            {
                "Commits must have verified signatures."
            }
            "pull_request" if !self.is_approved_head(push.new, parameters) => {
                "Changes must be made through a pull request."
            }
            "required_status_checks" => {
                let mut checks = parameters["required_status_checks"].as_array()?.iter();
                let missing = checks.find(|check| !self.has_passed(push.new, check))?;
                return Some(format!("Required status check {} is expected.", missing["context"]));
            }
            _ => return None,
        };
        Some(message.to_owned())
    }

    fn is_approved_head(&self, commit: &str, parameters: &Value) -> bool {
        let required_count =
            parameters["required_approving_review_count"].as_u64().unwrap_or_default();
        let mut pulls = self
            .pulls
            .iter()
            .filter(|pull| !pull.is_closed && pull.base == "main" && pull.head == commit);
        pulls.any(|pull| {
            let approvals = pull.reviews.iter().filter(|review| review["state"] == "APPROVED");
            approvals.count() as u64 >= required_count
        })
    }

    /// Whether `check` has reported on `commit`. If both a status and a check run have, both must pass.
    fn has_passed(&self, commit: &str, check: &Value) -> bool {
        let has_name =
            |name: &Value| name.to_string().eq_ignore_ascii_case(&check["context"].to_string());
        let app_id = check["app_id"].as_u64().or(check["integration_id"].as_u64());
        let status = self.statuses.get(commit).into_iter().flatten().find(|status| {
            has_name(&status["context"])
                && app_id.is_none_or(|id| status["creator"]["login"] == format!("app{id}[bot]"))
        });
        let run =
            self.check_runs.get(commit).into_iter().flatten().rfind(|run| {
                has_name(&run["name"]) && app_id.is_none_or(|id| run["app"]["id"] == id)
            });
        let results = status
            .map(|status| &status["state"])
            .into_iter()
            .chain(run.map(|run| &run["conclusion"]));
        let results: Vec<_> = results.map(Value::as_str).collect();
        !results.is_empty()
            && results
                .iter()
                .all(|result| matches!(result, Some("success" | "skipped" | "neutral")))
    }

    /// Runs git in the repository, with the objects of `push`.
    fn run_git(&self, push: &Push, arguments: &[&str]) -> String {
        let mut git = Command::new("git");
        git.current_dir(self.repo.path())
            .env("GIT_ALTERNATE_OBJECT_DIRECTORIES", push.quarantine_directory);
        let output = git.args(arguments).output().unwrap();
        assert!(
            output.status.success(),
            "git {arguments:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).into_owned()
    }
}
