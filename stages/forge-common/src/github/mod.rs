//! GitHub and GitHub Enterprise Server.

mod push_access;
mod rules;

use std::collections::BTreeMap;

use merge_queue_model::Strategy;
use merge_queue_model::uri::Location;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::{FIX, escaped, or_default};
use crate::checks::{CheckState, Report};
use crate::hosts::Host;
use crate::pulls::{Label, Time, User};
use crate::{Blocker, Event, Forge, Happening, Pull, Rules, Step, Stop, Vote};

pub(crate) struct GitHub;

#[derive(Deserialize)]
struct Id {
    id: u64,
}

impl Host for GitHub {
    fn headers(&self) -> &'static [(&'static str, &'static str)] {
        // Every Enterprise Server that is still supported knows this version.
        &[("accept", "application/vnd.github+json"), ("x-github-api-version", "2022-11-28")]
    }

    fn paging(&self) -> (&'static str, usize) {
        ("per_page=100", 100)
    }

    fn open_query(&self) -> &'static str {
        "state=open&sort=created&direction=asc"
    }

    fn uri(&self, forge: &Forge, pull: &Pull) -> String {
        let Location { host, repo } = Location::of_remote(&forge.remote);
        format!("github://{host}/{repo}/pull/{}/{}", pull.number, pull.head.sha)
    }

    fn events(&self, forge: &Forge, number: u64) -> Step<Vec<Event>> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Entry {
            event: String,
            #[serde(deserialize_with = "or_default")]
            id: u64,
            created_at: Option<Time>,
            #[serde(deserialize_with = "or_default")]
            actor: User,
            #[serde(deserialize_with = "or_default")]
            body: String,
            label: Option<Label>,
        }
        let event = |Entry { event, id, created_at, actor, body, label }| {
            let what = match &*event {
                "commented" => Happening::Comment { id, body },
                "labeled" | "unlabeled" => {
                    Happening::Label { name: label?.name, is_added: event == "labeled" }
                }
                "committed" | "head_ref_force_pushed" | "base_ref_changed" => Happening::Change,
                _ => return None,
            };
            let at_ms = created_at.map_or(0, |time| time.timestamp_millis());
            Some(Event { key: format!("{event}/{id}"), at_ms, user: actor.login, what })
        };
        Ok(forge
            .list(&format!("/issues/{number}/timeline"))?
            .into_iter()
            .filter_map(event)
            .collect())
    }

    /// The timeline has commits by their own dates.
    fn was_pushed_after(&self, forge: &Forge, pull: &Pull, at_ms: i64) -> Step<bool> {
        #[derive(Deserialize)]
        struct Push {
            after: String,
            timestamp: Time,
        }
        let path = forge.path(&format!("/activity?per_page=1&ref={}", escaped(&pull.head.branch)));
        let last = forge.api.get(&path)?.json_if_there::<Vec<Push>>()?.unwrap_or_default().pop();
        Ok(last.is_none_or(|push| {
            push.after != pull.head.sha || push.timestamp.timestamp_millis() > at_ms
        }))
    }

    fn rules(&self, forge: &Forge, branch: &str) -> Step<Rules> {
        rules::read(forge, branch)
    }

    fn votes(&self, forge: &Forge, number: u64) -> Step<Vec<Vote>> {
        #[derive(Deserialize)]
        struct Review {
            user: Option<User>,
            state: String,
            #[serde(deserialize_with = "or_default")]
            commit_id: String,
        }
        let mut last = BTreeMap::new();
        for Review { user, state, commit_id } in forge.list(&format!("/pulls/{number}/reviews"))? {
            let Some(User { login }) = user else { continue };
            match &*state {
                "APPROVED" => last.insert(login, Vote::Approves(commit_id)),
                "CHANGES_REQUESTED" => last.insert(login.clone(), Vote::Objects(login)),
                "DISMISSED" => last.remove(&login),
                _ => None,
            };
        }
        // Anyone can review a public repository.
        let counted =
            last.into_iter().map(|(user, vote)| Ok(forge.may_write(&user)?.then_some(vote)));
        counted.filter_map(Step::transpose).collect()
    }

    fn review_shortfalls(&self, forge: &Forge, number: u64, rules: &Rules) -> Step<Vec<String>> {
        rules::review_shortfalls(forge, number, rules)
    }

    fn reports(&self, forge: &Forge, commit: &str, with_apps: bool) -> Step<Vec<Report>> {
        #[derive(Deserialize)]
        struct Status {
            id: u64,
            context: String,
            state: String,
            target_url: Option<String>,
            #[serde(deserialize_with = "or_default")]
            creator: User,
        }
        #[derive(Deserialize)]
        struct Runs {
            check_runs: Vec<Run>,
        }
        #[derive(Deserialize)]
        struct Run {
            id: u64,
            name: String,
            status: String,
            conclusion: Option<String>,
            html_url: Option<String>,
            check_suite: Option<Id>,
            app: Option<Id>,
        }
        let mut apps: BTreeMap<_, _> =
            forge.own.app_ids.iter().map(|(slug, id)| (slug.clone(), Some(*id))).collect();
        let mut reports = Vec::new();
        for Status { id, context, state, target_url, creator } in
            forge.list(&format!("/commits/{commit}/statuses"))?
        {
            let slug = creator
                .login
                .strip_suffix("[bot]")
                .filter(|_| with_apps && context != crate::checks::OWN_CONTEXT);
            if let Some(slug) = slug.filter(|slug| !apps.contains_key(*slug)) {
                let reply = forge
                    .api
                    .get_within(forge.own.sweep * 60, &format!("/apps/{}", escaped(slug)))?;
                // A private app is hidden from other apps.
                apps.insert(slug.to_owned(), reply.json().ok().map(|app: Id| app.id));
            }
            let (app, url) = (slug.and_then(|slug| apps[slug]), target_url.unwrap_or_default());
            reports.push(Report {
                id,
                name: context,
                suite: None,
                app,
                state: CheckState::of(&state),
                url,
            });
        }
        let path = format!("/commits/{commit}/check-runs");
        let runs = forge.list_in(&path, 1, |page: Runs| page.check_runs);
        for run in runs.map_err(explain_check_runs_error)? {
            let conclusion = run.conclusion.filter(|_| run.status == "completed");
            reports.push(Report {
                id: run.id,
                name: run.name,
                suite: Some(run.check_suite.map_or(0, |suite| suite.id)),
                app: run.app.map(|app| app.id),
                state: CheckState::of(&conclusion.unwrap_or_default()),
                url: run.html_url.unwrap_or_default(),
            });
        }
        join_suites(forge, commit, &mut reports)?;
        Ok(reports)
    }

    fn label_key(&self, _: u64, name: &str) -> String {
        escaped(name)
    }

    fn mark_merged(&self, _: &Forge, _: u64, _: &str) -> Step<bool> {
        Ok(false)
    }

    fn cancel_runs(&self, forge: &Forge, branch: &str) -> Step<()> {
        let runs = workflow_runs(forge, &format!("branch={}", escaped(branch)))?;
        for WorkflowRun { id, .. } in
            runs.iter().filter(|run| run.status.as_deref() != Some("completed"))
        {
            forge
                .api
                .send("POST", &forge.path(&format!("/actions/runs/{id}/cancel")), &Value::Null)?
                .ok_or_moot()?;
        }
        Ok(())
    }

    /// GitHub's issue dependencies do not block a merge.
    fn list_blockers(&self, _: &Forge, _: u64) -> Step<Vec<Blocker>> {
        Ok(Vec::new())
    }

    fn list_disabled_strategies(&self, forge: &Forge) -> Step<Vec<Strategy>> {
        let repository: Value = forge.get_recent("")?;
        let settings = [
            ("merge", "allow_merge_commit"),
            ("squash", "allow_squash_merge"),
            ("rebase", "allow_rebase_merge"),
        ];
        let enabled = settings.iter().filter(|(_, setting)| repository[setting] != false);
        let methods: Vec<_> = enabled.map(|(method, _)| (*method).to_owned()).collect();
        Ok(rules::list_refused_strategies(&methods))
    }

    fn deletes_merged_branches(&self, forge: &Forge) -> Step<bool> {
        Ok(forge.get_recent::<Value>("")?["delete_branch_on_merge"] != false)
    }

    fn workflow_directories(&self) -> &'static [&'static str] {
        &[".github/workflows"]
    }

    fn problems(&self, forge: &Forge, branch: &str) -> Step<Vec<String>> {
        let mut problems = push_access::find_problems(forge, branch)?;
        if forge.settings.hosted().is_some() {
            // There is no such run, so this only finds out whether it would be allowed.
            let reply =
                forge.api.send("POST", &forge.path("/actions/runs/0/cancel"), &Value::Null)?;
            let fix = "it may not start or cancel workflow runs; give it write access to Actions";
            problems.extend((reply.status() == 403).then(|| fix.to_owned()));
        }
        Ok(problems)
    }
}

/// Sends a GraphQL query about the repository, which it gets as the variables `owner` and `name`.
/// Returns the whole reply, which may have both `data` and `errors`.
fn query_graphql(forge: &Forge, query: &str, mut variables: Value) -> Step<Value> {
    let url = format!("{}/graphql", forge.api.root.trim_end_matches("/v3"));
    let (owner, name) = forge.full_name.split_once('/').unwrap_or_default();
    variables["owner"] = owner.into();
    variables["name"] = name.into();
    forge.api.send("POST", &url, &json!({ "query": query, "variables": variables }))?.json()
}

fn explain_check_runs_error(stop: Stop) -> Stop {
    let Stop::Away(reason) = &stop else { return stop };
    let fix = if reason.contains("not accessible by personal access token") {
        "a fine-grained personal access token cannot read check runs; use a GitHub App or a classic token"
    } else if reason.contains("not accessible by integration") {
        "give the App read access to Checks"
    } else {
        return stop;
    };
    Stop::Away(format!("{}; {fix}", reason.trim_end_matches(FIX)))
}

#[derive(Deserialize)]
struct WorkflowRun {
    id: u64,
    workflow_id: u64,
    event: String,
    status: Option<String>,
    check_suite_id: Option<u64>,
}

fn workflow_runs(forge: &Forge, filter: &str) -> Step<Vec<WorkflowRun>> {
    #[derive(Deserialize)]
    struct Page {
        workflow_runs: Vec<WorkflowRun>,
    }
    forge.list_in(&format!("/actions/runs?{filter}"), 1, |page: Page| page.workflow_runs)
}

/// Each start of a workflow makes a suite. Those of one workflow and event become one, so that a later
/// run replaces an earlier one, and a job of the same name in another workflow does not.
fn join_suites(forge: &Forge, commit: &str, reports: &mut [Report]) -> Step<()> {
    let last_ids: BTreeMap<_, _> =
        reports.iter().filter(|own| own.suite.is_some()).map(|own| (&own.name, own.id)).collect();
    let has_twin = |own: &Report| own.suite.is_some() && last_ids[&own.name] != own.id;
    if !reports.iter().any(has_twin) || reports.iter().all(|own| own.state == CheckState::Passed) {
        return Ok(());
    }
    let (runs, mut first) = (workflow_runs(forge, &format!("head_sha={commit}"))?, BTreeMap::new());
    for report in reports {
        if let Some(run) = runs
            .iter()
            .find(|run| run.check_suite_id.is_some() && run.check_suite_id == report.suite)
        {
            report.suite = *first.entry((run.workflow_id, &run.event)).or_insert(report.suite);
        }
    }
    Ok(())
}
