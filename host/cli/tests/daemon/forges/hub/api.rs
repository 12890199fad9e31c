//! The operations of GitHub's API that the fake has.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::world::{BOT, World};

const OF_REPOSITORY: &str = "GET , GET /activity, GET /contents/{path}, GET /git/commits/{commit_sha}, \
    GET /pulls, GET /pulls/{pull_number}, PATCH /pulls/{pull_number}, \
    GET /pulls/{pull_number}/reviews, GET /issues/{issue_number}/timeline, POST /issues/{issue_number}/comments, \
    PATCH /issues/comments/{comment_id}, DELETE /issues/{issue_number}/labels/{name}, GET /branches/{branch}, \
    GET /branches/{branch}/protection, GET /rules/branches/{branch}, GET /rulesets/{ruleset_id}, \
    GET /collaborators/{username}/permission, GET /commits/{ref}/statuses, GET /commits/{ref}/check-runs, \
    POST /statuses/{sha}, GET /actions/runs, GET /actions/runs/{run_id}, POST /actions/runs/{run_id}/cancel, \
    GET /actions/workflows/{workflow_id}/runs, POST /actions/workflows/{workflow_id}/dispatches";

const REPOSITORY: &str = "/repos/{owner}/{repo}";
pub const SIGN_IN: &str = "/app/installations/{installation_id}/access_tokens";

fn operations() -> impl Iterator<Item = (&'static str, String)> {
    let own = OF_REPOSITORY.split(", ").filter_map(|entry| entry.split_once(' '));
    let others = [("POST", SIGN_IN.to_owned()), ("GET", "/apps/{app_slug}".to_owned())];
    own.map(|(method, rest)| (method, [REPOSITORY, rest].concat())).chain(others)
}

pub struct Call {
    pub method: &'static str,
    pub template: String,
    /// What stands in the template's places, after the repository.
    values: Vec<String>,
    pub query: Vec<(String, String)>,
    pub body: Value,
}

impl Call {
    pub fn of(method: &str, path: &str, query: Vec<(String, String)>, body: Value) -> Option<Self> {
        let mut path = path.replace("/repos/org/app", REPOSITORY);
        // A file's path and a branch's name may have slashes.
        if let Some((start, file)) = path.split_once("/contents/") {
            path = format!("{start}/contents/{}", file.replace('/', "%2F"));
        }
        let path = path.replace("/branches/release/", "/branches/release%2F");
        let fits = |template: &str| {
            let mut pairs = template.split('/').zip(path.split('/'));
            template.matches('/').count() == path.matches('/').count()
                && pairs.all(|(own, given)| own == given || own.starts_with('{'))
        };
        let (method, template) =
            operations().find(|(own, template)| *own == method && fits(template))?;
        let pairs = template.split('/').zip(path.split('/'));
        let values = pairs
            .filter(|(own, given)| own != given)
            .map(|(_, given)| given.replace("%2F", "/"))
            .collect();
        Some(Self { method, template, values, query, body })
    }

    fn parameter(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(own, _)| own == name).map(|(_, value)| &**value)
    }

    fn page(&self, all: impl IntoIterator<Item = Value>) -> Vec<Value> {
        let number = |name, usual| self.parameter(name).map_or(usual, |own| own.parse().unwrap());
        let size: usize = number("per_page", 30).min(100);
        all.into_iter().skip((number("page", 1) - 1) * size).take(size).collect()
    }

    /// Whether each filter that is given agrees with its field.
    fn admits(&self, entry: &Value, filters: &[(&str, &str)]) -> bool {
        filters.iter().all(|(name, field)| {
            self.parameter(name).is_none_or(|own| entry.pointer(field) == Some(&json!(own)))
        })
    }
}

pub fn refusal(status: u16, message: &str) -> Option<(u16, Value)> {
    Some((status, json!({ "message": message })))
}

fn reject_base(message: &str) -> Option<(u16, Value)> {
    let errors = json!([{ "field": "base", "code": "invalid", "message": message }]);
    Some((422, json!({ "message": "Validation Failed", "errors": errors })))
}

impl World {
    /// A file, or the list of a directory's files.
    fn get_contents(&self, commit: &str, path: &str) -> Option<Value> {
        let listing = self.repo.git(&["ls-tree", "-r", "--name-only", commit, path]);
        if listing == path {
            let encoded =
                BASE64_STANDARD.encode(self.repo.git(&["show", &format!("{commit}:{path}")]));
            let lines: Vec<_> =
                encoded.as_bytes().chunks(60).map(String::from_utf8_lossy).collect();
            return Some(
                json!({ "type": "file", "path": path, "encoding": "base64", "content": lines.join("\n") }),
            );
        }
        let entries = listing.lines().map(|path| json!({ "type": "file", "path": path }));
        (!listing.is_empty()).then(|| entries.collect())
    }

    fn has_commit(&self, commit: &str) -> bool {
        self.check_runs.contains_key(commit)
            || self.pulls.iter().any(|pull| pull.head == commit)
            || !self.repo.git(&["rev-list", "--ignore-missing", "--no-walk", commit]).is_empty()
    }

    /// The `data` for one of the queue's GraphQL queries.
    pub fn answer_graphql(&self, body: &Value) -> Option<Value> {
        if let Some(number) = body["variables"]["number"].as_u64() {
            let pull = self.pulls.get(number as usize - 1)?;
            return Some(json!({ "repository": { "pullRequest": pull.graph } }));
        }
        let has_merge_queue = self.policy.has_classic_merge_queue
            || self.rules.iter().any(|rule| rule["type"] == "merge_queue");
        let suffix = if self.policy.is_queue_app { "[bot]" } else { "" };
        Some(json!({
            "viewer": { "login": format!("{BOT}{suffix}") },
            "repository": {
                "mergeQueue": has_merge_queue.then(|| json!({ "id": "MQ_1" })),
                "ref": { "branchProtectionRule": { "requiresDeployments": false } },
            },
        }))
    }

    /// `None` if there is no such thing.
    pub fn answer(&mut self, call: &Call) -> Option<(u16, Value)> {
        let value = call.values.first().map_or("", |own| own);
        let number: usize = value.parse().unwrap_or(0);
        let pull = number.checked_sub(1).and_then(|index| self.pulls.get(index));
        let ok = |body: Value| Some((200, body));
        match (call.method, call.template.trim_start_matches(REPOSITORY)) {
            ("GET", "") => {
                let mut repository = self.settings.clone();
                repository["full_name"] = json!("org/app");
                repository["permissions"] = json!({ "admin": self.policy.is_queue_admin });
                ok(repository)
            }
            ("GET", "/contents/{path}") => ok(self.get_contents(call.parameter("ref")?, value)?),
            ("GET", "/git/commits/{commit_sha}") => {
                self.has_commit(value).then(|| (200, json!({ "sha": value })))
            }
            ("GET", "/activity") => {
                let own =
                    self.pulls.iter().rfind(|pull| Some(&*pull.branch) == call.parameter("ref"))?;
                ok(json!([{ "after": own.head, "timestamp": own.pushed_at }]))
            }
            ("GET", "/pulls") => {
                let is_closed = call.parameter("state") == Some("closed");
                let all = self.pulls.iter().filter(|pull| {
                    pull.is_closed == is_closed
                        && call.parameter("base").is_none_or(|base| base == pull.base)
                });
                ok(call.page(all.map(|pull| pull.json())).into())
            }
            ("GET", "/pulls/{pull_number}") => {
                let mut own = pull?.json();
                (own["merged"], own["comments"]) =
                    (json!(pull?.merged_as.is_some()), json!(pull?.comments().count()));
                ok(own)
            }
            ("PATCH", "/pulls/{pull_number}") => {
                let pull = pull?;
                match call.body["base"].as_str() {
                    Some(_) if pull.is_stacked => {
                        return reject_base(
                            "Cannot change the base branch because the pull request is part of a stack.",
                        );
                    }
                    Some(base)
                        if self
                            .repo
                            .git(&["rev-list", "-1", &format!("{base}..{}", pull.head)])
                            .is_empty() =>
                    {
                        return reject_base(
                            "There are no new commits between the base and head branches",
                        );
                    }
                    Some(base) => self.retarget(number, BOT, base),
                    None => self.edit(number).is_closed = call.body["state"] == "closed",
                }
                ok(self.pulls[number - 1].json())
            }
            ("GET", "/pulls/{pull_number}/reviews") => ok(call.page(pull?.reviews.clone()).into()),
            ("GET", "/issues/{issue_number}/timeline") => {
                ok(call.page(pull?.timeline.clone()).into())
            }
            ("POST", "/issues/{issue_number}/comments") => {
                pull?;
                Some((201, json!({ "id": self.comment(number, BOT, call.body["body"].as_str()?) })))
            }
            ("PATCH", "/issues/comments/{comment_id}") => {
                let own = self
                    .pulls
                    .iter()
                    .position(|pull| pull.comments().any(|own| own["id"] == number))?;
                self.edit(own + 1).timeline.iter_mut().find(|own| own["id"] == number)?["body"] =
                    call.body["body"].clone();
                ok(json!({ "id": number }))
            }
            ("DELETE", "/issues/{issue_number}/labels/{name}") => {
                pull.filter(|pull| pull.is_labelled)?;
                self.label(number, BOT, false);
                ok(json!([]))
            }
            ("GET", "/branches/{branch}") => {
                let tip = std::fs::read_to_string(self.repo.path().join("refs/heads").join(value))
                    .ok()?;
                let is_protected = value == "guarded"
                    || value == "main" && (self.protection.is_some() || !self.rules.is_empty());
                ok(
                    json!({ "name": value, "commit": { "sha": tip.trim() }, "protected": is_protected }),
                )
            }
            ("GET", "/branches/{branch}/protection")
                if self.policy.is_classic_protection_disabled =>
            {
                refusal(404, "Branch protection has been disabled on this repository.")
            }
            ("GET", "/branches/{branch}/protection") => {
                self.protection.clone().map_or(refusal(404, "Branch not protected"), ok)
            }
            ("GET", "/rules/branches/{branch}") => {
                ok(call.page(self.list_rules(value).cloned()).into())
            }
            ("GET", "/rulesets/{ruleset_id}") => {
                let is_bypassed = self.policy.bypassed_rulesets.contains(&(number as u64));
                let bypass = if is_bypassed { "always" } else { "never" };
                ok(json!({ "name": format!("rules-{number}"), "current_user_can_bypass": bypass }))
            }
            ("GET", "/collaborators/{username}/permission") if value.ends_with("%5Bbot%5D") => {
                ok(json!({ "permission": "none" }))
            }
            ("GET", "/collaborators/{username}/permission") => ok(
                json!({ "permission": if value.starts_with("writer") || value == BOT { "write" } else { "read" } }),
            ),
            ("GET", "/commits/{ref}/statuses" | "/commits/{ref}/check-runs")
                if !self.has_commit(value) =>
            {
                refusal(422, "No commit found for SHA")
            }
            ("GET", "/commits/{ref}/statuses") => {
                ok(call.page(self.statuses.get(value).cloned().unwrap_or_default()).into())
            }
            ("GET", "/commits/{ref}/check-runs") => {
                let all = self.check_runs.get(value).cloned().unwrap_or_default();
                ok(json!({ "total_count": all.len(), "check_runs": call.page(all) }))
            }
            ("POST", "/statuses/{sha}") if !self.has_commit(value) => {
                refusal(422, "No commit found for SHA")
            }
            ("POST", "/statuses/{sha}") => Some((201, self.status(value, BOT, call.body.clone()))),
            ("GET", "/actions/runs" | "/actions/workflows/{workflow_id}/runs") => {
                let filters =
                    [("branch", "/head_branch"), ("head_sha", "/head_sha"), ("event", "/event")];
                let all: Vec<_> = self
                    .workflow_runs
                    .iter()
                    .filter(|run| call.admits(run, &filters))
                    .cloned()
                    .collect();
                ok(json!({ "total_count": all.len(), "workflow_runs": call.page(all) }))
            }
            ("GET", "/actions/runs/{run_id}") => {
                ok(self.workflow_runs.iter().find(|run| run["id"] == number)?.clone())
            }
            ("POST", "/actions/runs/{run_id}/cancel") => {
                let run = self.workflow_runs.iter_mut().find(|run| run["id"] == number)?;
                (run["status"], run["conclusion"]) = (json!("completed"), json!("cancelled"));
                Some((202, json!({})))
            }
            ("POST", "/actions/workflows/{workflow_id}/dispatches") => {
                // As Enterprise Server does up to 3.20.
                if call.body.get("return_run_details").is_some() {
                    return refusal(
                        422,
                        "Invalid request. \"return_run_details\" is not a permitted key.",
                    );
                }
                let branch = call.body["ref"].as_str()?;
                let commit = self.queue_branches.get(branch)?.clone();
                self.dispatches.push(call.body.clone());
                self.start_workflow(branch, &commit, "workflow_dispatch");
                Some((204, Value::Null))
            }
            ("GET", "/apps/{app_slug}") => {
                ok(json!({ "id": value.strip_prefix("app")?.parse::<u64>().ok()? }))
            }
            other => panic!("{other:?}"),
        }
    }
}
