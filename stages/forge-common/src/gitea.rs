//! Gitea and Forgejo.

mod protected_files;

use std::collections::{BTreeMap, BTreeSet};

use merge_queue_model::Strategy;
use merge_queue_model::uri::Location;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::api::{escaped, or_default};
use crate::checks::{CheckState, Report, Required};
use crate::hosts::Host;
use crate::pulls::{Label, Time, User};
use crate::{Blocker, Event, Forge, Happening, Pull, Rules, Step, Vote};

pub(crate) struct Gitea;

/// The `block_on_*` settings of a protection that the queue applies, or replaces with its build.
const SUPPORTED_BLOCKS: [&str; 3] =
    ["block_on_rejected_reviews", "block_on_official_review_requests", "block_on_outdated_branch"];

/// From this version on, an owner can require workflows on protected branches. No API lists them.
const REQUIRED_WORKFLOWS_VERSION: (u32, u32) = (1, 27);

#[derive(Deserialize)]
struct Branch {
    protected: bool,
    user_can_push: bool,
    /// Only a repository's administrators get it.
    effective_branch_protection_name: String,
}

#[derive(Deserialize)]
struct Review {
    id: u64,
    /// A request may be of a team.
    user: Option<User>,
    state: String,
    commit_id: String,
    /// The branch's protection counts it.
    official: bool,
    dismissed: bool,
}

fn reviews(forge: &Forge, number: u64) -> Step<Vec<Review>> {
    let mut reviews: Vec<Review> = forge.list(&format!("/pulls/{number}/reviews"))?;
    reviews.sort_by_key(|review| review.id);
    Ok(reviews)
}

fn may_require_workflows(forge: &Forge) -> Step<bool> {
    if forge.get_recent::<Value>("")?["has_actions"] != true {
        return Ok(false);
    }
    let reply: Value = forge.api.get_within(forge.own.sweep, "/version")?.json()?;
    // Forgejo appends the version of Gitea that it is compatible with: `11.0.1+gitea-1.22.0`.
    let version = reply["version"].as_str().unwrap_or_default();
    let version = version.rsplit_once("+gitea-").map_or(version, |(_, compatible)| compatible);
    let mut numbers = version.split('.').map_while(|number| number.parse().ok());
    Ok(numbers.next().zip(numbers.next()).is_none_or(|found| found >= REQUIRED_WORKFLOWS_VERSION))
}

/// Gitea Actions reports a cancelled job as `failure`, and up to 1.24 a skipped one as `success`.
/// Only the description distinguishes them.
fn parse_check_state(status: &str, description: &str) -> CheckState {
    let is_cancelled =
        description == "Has been cancelled" || description.starts_with("Canceled after ");
    match status {
        "success" if description == "Has been skipped" => CheckState::Skipped,
        "failure" if is_cancelled => CheckState::Stopped,
        _ => CheckState::of(status),
    }
}

impl Host for Gitea {
    fn headers(&self) -> &'static [(&'static str, &'static str)] {
        &[("accept", "application/json")]
    }

    /// The server chooses the largest page, and leaves out what the caller may not see.
    fn paging(&self) -> (&'static str, usize) {
        ("limit=100", 1)
    }

    fn open_query(&self) -> &'static str {
        "state=open&sort=oldest"
    }

    fn uri(&self, forge: &Forge, pull: &Pull) -> String {
        Location::of_remote(&forge.remote)
            .uri(&format!("refs/pull/{}/head", pull.number), &pull.head.sha)
    }

    fn events(&self, forge: &Forge, number: u64) -> Step<Vec<Event>> {
        #[derive(Deserialize)]
        struct Entry {
            id: u64,
            r#type: String,
            created_at: Time,
            #[serde(deserialize_with = "or_default")]
            user: User,
            body: String,
            label: Option<Label>,
        }
        let event = |Entry { id, r#type: kind, created_at, user, body, label }| {
            let what = match &*kind {
                "comment" => Happening::Comment { id, body },
                "label" => Happening::Label { name: label?.name, is_added: body == "1" },
                "pull_push" | "change_target_branch" => Happening::Change,
                _ => return None,
            };
            Some(Event {
                key: id.to_string(),
                at_ms: created_at.timestamp_millis(),
                user: user.login,
                what,
            })
        };
        // A long review's comments take up pages, which then come back empty.
        let entries =
            forge.list_in(&format!("/issues/{number}/timeline"), 2, Option::unwrap_or_default)?;
        Ok(entries.into_iter().filter_map(event).collect())
    }

    fn was_pushed_after(&self, _: &Forge, _: &Pull, _: i64) -> Step<bool> {
        Ok(false)
    }

    /// Gitea itself holds a push to its rule on signatures.
    fn rules(&self, forge: &Forge, branch: &str) -> Step<Rules> {
        #[derive(Deserialize)]
        struct Protection {
            required_approvals: usize,
            enable_status_check: bool,
            #[serde(deserialize_with = "or_default")]
            status_check_contexts: Vec<String>,
            block_on_official_review_requests: bool,
            enable_merge_whitelist: bool,
            protected_file_patterns: String,
            #[serde(flatten)]
            other_settings: Map<String, Value>,
        }
        let own: Branch = forge.get_recent(&Forge::branch_path(branch))?;
        if !own.protected {
            return Ok(Rules::default());
        } else if own.effective_branch_protection_name.is_empty() {
            return Err(format!("cannot read the protection of {branch}; make the queue's user an administrator of the repository").into());
        }
        let mut own: Protection = forge.get_recent(&format!(
            "/branch_protections/{}",
            escaped(&own.effective_branch_protection_name)
        ))?;
        if own.status_check_contexts.is_empty() {
            own.status_check_contexts.push("*".to_owned());
        }
        let mut unchecked = BTreeSet::new();
        if own.enable_merge_whitelist {
            unchecked.insert("merge_allowlist".to_owned());
        }
        for (name, value) in own.other_settings {
            if name.starts_with("block_on_") && value == true && !SUPPORTED_BLOCKS.contains(&&*name)
            {
                unchecked.insert(name);
            }
        }
        if may_require_workflows(forge)? {
            unchecked.insert("required_workflows".to_owned());
        }
        let checks = own.status_check_contexts.into_iter().filter(|_| own.enable_status_check);
        Ok(Rules {
            approvals: own.required_approvals,
            checks: checks.map(|name| Required { name, is_pattern: true, app: None }).collect(),
            needs_reviewers: own.block_on_official_review_requests,
            protected_files: own.protected_file_patterns,
            unchecked,
            ..Rules::default()
        })
    }

    fn votes(&self, forge: &Forge, number: u64) -> Step<Vec<Vote>> {
        let mut last = BTreeMap::new();
        for Review { user, state, commit_id, official, dismissed, .. } in reviews(forge, number)? {
            let Some(User { login }) = user else { continue };
            match &*state {
                "APPROVED" if official && !dismissed => {
                    last.insert(login, Vote::Approves(commit_id))
                }
                "REQUEST_CHANGES" if !dismissed && (official || forge.may_write(&login)?) => {
                    last.insert(login.clone(), Vote::Objects(login))
                }
                "APPROVED" | "REQUEST_CHANGES" => last.remove(&login),
                _ => None,
            };
        }
        Ok(last.into_values().collect())
    }

    fn review_shortfalls(&self, forge: &Forge, number: u64, rules: &Rules) -> Step<Vec<String>> {
        let is_open = |review: &Review| review.state == "REQUEST_REVIEW" && review.official;
        let is_awaited = rules.needs_reviewers && reviews(forge, number)?.iter().any(is_open);
        let mut shortfalls = Vec::new();
        if is_awaited {
            shortfalls.push("a review that was asked for has not come".to_owned());
        }
        if let Some(path) = protected_files::find_changed(forge, number, &rules.protected_files)? {
            shortfalls.push(format!("it changes the protected file {path:.200}"));
        }
        Ok(shortfalls)
    }

    fn reports(&self, forge: &Forge, commit: &str, _: bool) -> Step<Vec<Report>> {
        #[derive(Deserialize)]
        struct Status {
            id: u64,
            context: String,
            status: String,
            description: String,
            target_url: String,
        }
        let report = |Status { id, context, status, description, target_url }| {
            // Its own CI gives a path.
            let server = target_url
                .starts_with('/')
                .then(|| forge.api.root.splitn(4, '/').take(3).collect::<Vec<_>>().join("/"));
            let url = server.unwrap_or_default() + &target_url;
            Report {
                id,
                name: context,
                suite: None,
                app: None,
                state: parse_check_state(&status, &description),
                url,
            }
        };
        // By their ids, which unlike their times cannot tie.
        Ok(forge
            .list(&format!("/statuses/{commit}?sort=highestindex"))?
            .into_iter()
            .map(report)
            .collect())
    }

    fn label_key(&self, id: u64, _: &str) -> String {
        id.to_string()
    }

    fn mark_merged(&self, forge: &Forge, number: u64, commit: &str) -> Step<bool> {
        let body = json!({ "Do": "manually-merged", "MergeCommitID": commit });
        // It refuses if manual merges are off, and for a moment while it looks at a push.
        Ok(forge
            .api
            .send("POST", &forge.path(&format!("/pulls/{number}/merge")), &body)?
            .ok()
            .is_ok())
    }

    fn cancel_runs(&self, _: &Forge, _: &str) -> Step<()> {
        Ok(())
    }

    fn list_blockers(&self, forge: &Forge, number: u64) -> Step<Vec<Blocker>> {
        let path = format!("/issues/{number}/dependencies");
        // The reply is 404 if dependencies are turned off.
        let first_page: Option<Vec<Value>> = forge.api.get(&forge.path(&path))?.json_if_there()?;
        if first_page.is_none_or(|issues| issues.is_empty()) {
            return Ok(Vec::new());
        }
        let issues: Vec<Value> = forge.list(&path)?;
        let to_blocker = |issue: &Value| Blocker {
            repository: issue["repository"]["full_name"].as_str().unwrap_or_default().to_owned(),
            number: issue["number"].as_u64().unwrap_or_default(),
        };
        Ok(issues.iter().filter(|issue| issue["state"] != "closed").map(to_blocker).collect())
    }

    fn list_disabled_strategies(&self, forge: &Forge) -> Step<Vec<Strategy>> {
        let repository: Value = forge.get_recent("")?;
        let allows_merge = repository["allow_merge_commits"] != false;
        let allows_rebase = repository["allow_rebase"] != false;
        // A promotion is a fast-forward, which may or may not bring merge commits.
        let allows_promote =
            repository["allow_fast_forward_only_merge"] == true || allows_merge && allows_rebase;
        let strategies = [
            (Strategy::Rebase, allows_rebase),
            (Strategy::SquashRebase, repository["allow_squash_merge"] != false),
            (Strategy::Merge, allows_merge),
            (Strategy::Promote, allows_promote),
        ];
        let disabled = strategies.into_iter().filter(|(_, is_allowed)| !is_allowed);
        Ok(disabled.map(|(strategy, _)| strategy).collect())
    }

    fn deletes_merged_branches(&self, _: &Forge) -> Step<bool> {
        Ok(false)
    }

    fn workflow_directories(&self) -> &'static [&'static str] {
        &[".forgejo/workflows", ".gitea/workflows", ".github/workflows"]
    }

    fn problems(&self, forge: &Forge, branch: &str) -> Step<Vec<String>> {
        let own: Branch = forge.get_recent(&Forge::branch_path(branch))?;
        let repository: Value = forge.get_recent("")?;
        let found = [
            (!own.user_can_push, format!("it may not push to {branch}; add its user to the protection's push allowlist")),
            (
                repository["allow_manual_merge"] == false,
                "landed pull requests would show as closed; allow \"Manually merged\" in the repository's settings".to_owned(),
            ),
        ];
        Ok(found.into_iter().filter(|(is_so, _)| *is_so).map(|(_, fix)| fix).collect())
    }
}
