//! Compares what each workflow does for a candidate with what it does for other events.

use std::collections::{BTreeMap, BTreeSet};

use forge_common::queue_branch;
use merge_queue_model::{Hosted, Settings};
use yaml_rust2::Yaml;

use super::branch_filter::selects_branch;
use super::expression::{Trigger, Truth, list_expressions};

/// Contexts whose value differs between two candidates, or may.
const PER_RUN_CONTEXTS: [&str; 6] =
    ["github.ref", "github.sha", "github.run_", "github.event.after", "head_commit", "needs."];

/// Returns the problems of `workflows`, which are keyed by path, for a queue that lands on `branch`.
pub fn find_problems(
    settings: &Settings,
    branch: &str,
    workflows: &BTreeMap<String, Yaml>,
) -> Vec<String> {
    let mut problems = Vec::new();
    let build_branch = queue_branch::name(settings, branch, "build-1");
    let is_pushed = |workflow: &Yaml| runs_on_push(workflow, &build_branch);
    let checks = match settings.hosted() {
        Some(Hosted::Checks(names)) => names,
        _ => &[],
    };
    for check in checks {
        let providers = workflows.iter().filter(|(_, workflow)| provides_check(workflow, check));
        let providers: Vec<_> =
            providers.filter(|(_, workflow)| has_event(workflow, "merge_group")).collect();
        let is_provided = workflows
            .values()
            .any(|workflow| is_pushed(workflow) && provides_check(workflow, check));
        if let Some((path, _)) = providers.first().filter(|_| !is_provided) {
            problems.push(format!(
                "{path}: `{check}` does not run on candidates; add \"{}/**\" to `on.push.branches`",
                settings.branch_prefix
            ));
        }
    }
    for (path, workflow) in workflows {
        let is_dispatched = matches!(settings.hosted(), Some(Hosted::Actions(actions))
            if path.rsplit('/').next() == Some(&actions.workflow));
        let events = [("push", is_pushed(workflow)), ("workflow_dispatch", is_dispatched)];
        for (event_name, _) in events.into_iter().filter(|(_, is_triggered)| *is_triggered) {
            let mut analysis = Analysis {
                settings,
                workflows,
                checks,
                branch,
                event_name,
                is_required: event_name == "workflow_dispatch"
                    || checks.iter().any(|check| provides_check(workflow, check)),
                has_merge_group: has_event(workflow, "merge_group"),
                visited_paths: BTreeSet::new(),
                problems: &mut problems,
            };
            analysis.check_path_filters(path, workflow);
            analysis.check_workflow(path);
        }
    }
    // A reusable workflow is analysed once for each caller.
    let mut reported = BTreeSet::new();
    problems.retain(|problem| reported.insert(problem.clone()));
    problems
}

/// The analysis of one workflow that a candidate triggers, and of the reusable workflows that it calls.
struct Analysis<'a> {
    settings: &'a Settings,
    workflows: &'a BTreeMap<String, Yaml>,
    checks: &'a [String],
    branch: &'a str,
    /// The event by which a candidate triggers it.
    event_name: &'a str,
    /// A candidate's result depends on it.
    is_required: bool,
    has_merge_group: bool,
    visited_paths: BTreeSet<String>,
    problems: &'a mut Vec<String>,
}

impl<'a> Analysis<'a> {
    fn new_trigger(&self, event_name: &'a str, git_ref: String) -> Trigger<'a> {
        Trigger { event_name, git_ref, target_branch: self.branch }
    }

    fn new_candidate_trigger(&self, build: &str) -> Trigger<'a> {
        let branch = queue_branch::name(self.settings, self.branch, build);
        self.new_trigger(self.event_name, format!("refs/heads/{branch}"))
    }

    fn new_merge_group_trigger(&self) -> Trigger<'a> {
        self.new_trigger(
            "merge_group",
            format!("refs/heads/gh-readonly-queue/{}/pr-1", self.branch),
        )
    }

    /// An expression that is true exactly for candidates.
    fn format_candidate_condition(&self) -> String {
        format!("`startsWith(github.ref_name, '{}/')`", self.settings.branch_prefix)
    }

    fn report(&mut self, location: &str, message: &str) {
        self.problems.push(format!("{location}: {message}"));
    }

    fn check_path_filters(&mut self, path: &str, workflow: &Yaml) {
        for key in ["paths", "paths-ignore"] {
            if self.is_required && !workflow["on"][self.event_name][key].is_badvalue() {
                let message = format!(
                    "`on.push.{key}` can skip a candidate, whose checks then never report; remove it"
                );
                self.report(path, &message);
            }
        }
    }

    fn check_workflow(&mut self, path: &str) {
        let workflows = self.workflows;
        let Some(workflow) = workflows.get(path) else { return };
        if !self.visited_paths.insert(path.to_owned()) {
            return;
        }
        self.check_concurrency(path, &workflow["concurrency"]);
        self.check_values(path, &workflow["env"]);
        for (id, job) in list_jobs(workflow) {
            let location = format!("{path}, job `{id}`");
            let mut checks = self.checks.iter();
            let check = checks.find(|check| is_check_of(workflow, id, job, check));
            if !self.check_condition(&location, &job["if"], check.map(String::as_str)) {
                continue;
            }
            self.check_concurrency(&location, &job["concurrency"]);
            for key in ["env", "with", "strategy", "outputs"] {
                self.check_values(&location, &job[key]);
            }
            if let Some(called_path) = job["uses"].as_str().and_then(|uses| uses.strip_prefix("./"))
            {
                self.check_workflow(called_path);
            }
            for (step, number) in job["steps"].as_vec().into_iter().flatten().zip(1..) {
                self.check_step(&format!("{location}, step {number}"), step);
            }
        }
    }

    fn check_step(&mut self, location: &str, step: &Yaml) {
        if !self.check_condition(location, &step["if"], None) {
            return;
        }
        for key in ["env", "with", "run"] {
            self.check_values(location, &step[key]);
        }
        let script = step["run"].as_str().unwrap_or_default().replace("HEAD^{", "");
        let diffs_last_commit = |line: &str| {
            line.contains("git diff") && (line.contains("HEAD^") || line.contains("HEAD~"))
        };
        if self.is_required && script.lines().any(diffs_last_commit) {
            let message = format!(
                "it diffs against a parent of `HEAD`, which misses the rest of a batch; diff `origin/{}...HEAD`",
                self.branch
            );
            self.report(location, &message);
        }
    }

    /// Checks the `if` of a job or step. `check` is the required check that the job reports, if any.
    /// Returns whether it may run on a candidate.
    fn check_condition(&mut self, location: &str, condition: &Yaml, check: Option<&str>) -> bool {
        let Some(condition) = condition.as_str() else { return condition.as_bool() != Some(false) };
        let evaluate = |trigger: Trigger| trigger.evaluate_condition(condition);
        let on_candidate = evaluate(self.new_candidate_trigger("build-1"));
        let on_merge_group = match self.has_merge_group || condition.contains("merge_group") {
            true => evaluate(self.new_merge_group_trigger()),
            false => Truth::Never,
        };
        let on_pull_request =
            evaluate(self.new_trigger("pull_request", "refs/pull/1/merge".to_owned()));
        let on_other_push = evaluate(self.new_trigger("push", "refs/heads/topic".to_owned()));
        let skippable = self.settings.forge.iter().flat_map(|forge| &forge.skippable);
        let must_run = check
            .is_some_and(|check| !skippable.clone().any(|name| name.eq_ignore_ascii_case(check)));

        let is_skipped = on_candidate < on_merge_group || must_run && on_candidate == Truth::Never;
        let is_push_only = on_pull_request == Truth::Never
            && on_merge_group == Truth::Never
            && on_other_push != Truth::Never;
        let is_candidate = self.format_candidate_condition();
        let condition = condition.split_whitespace().collect::<Vec<_>>().join(" ");
        if self.is_required && is_skipped {
            self.report(
                location,
                &format!("`if: {condition:.200}` skips it on candidates; test for {is_candidate}"),
            );
        } else if is_push_only && on_candidate != Truth::Never && check.is_none() {
            let message = format!(
                "`if: {condition:.200}` also runs it on candidates, which have not landed; test for \
                 `github.ref == 'refs/heads/{}'`, or for {is_candidate} if it is meant for them",
                self.branch
            );
            self.report(location, &message);
        }
        on_candidate != Truth::Never
    }

    /// Finds the expressions under `node` that single out GitHub's queue, and miss a candidate.
    fn check_values(&mut self, location: &str, node: &Yaml) {
        match node {
            Yaml::Array(items) => items.iter().for_each(|item| self.check_values(location, item)),
            Yaml::Hash(entries) => {
                entries.values().for_each(|value| self.check_values(location, value))
            }
            Yaml::String(text) if self.is_required => {
                for source in list_expressions(text).filter(|source| source.contains("merge_group"))
                {
                    let on_candidate = self.new_candidate_trigger("build-1").evaluate(source);
                    let on_merge_group = self.new_merge_group_trigger().evaluate(source);
                    let texts = on_candidate.to_text().zip(on_merge_group.to_text());
                    let is_lost = on_candidate.truth() == Truth::Never
                        && on_merge_group.truth() != Truth::Never;
                    if is_lost || texts.is_some_and(|(one, other)| one != other) {
                        let message = format!(
                            "`{source:.200}` relies on `merge_group`, which a candidate does not trigger; test for {}",
                            self.format_candidate_condition()
                        );
                        self.report(location, &message);
                    }
                }
            }
            _ => {}
        }
    }

    /// In a shared group, a new run cancels the pending one even without `cancel-in-progress`.
    fn check_concurrency(&mut self, location: &str, concurrency: &Yaml) {
        let Some(group) = concurrency.as_str().or(concurrency["group"].as_str()) else { return };
        let differs = |source: &str| {
            let first = self.new_candidate_trigger("build-1").evaluate(source).to_text();
            let second = self.new_candidate_trigger("build-2").evaluate(source).to_text();
            let is_per_run = PER_RUN_CONTEXTS.iter().any(|context| source.contains(context));
            first != second || first.is_none() && is_per_run
        };
        let queues_runs = concurrency["queue"].as_str() == Some("max");
        if self.is_required && !queues_runs && !list_expressions(group).any(differs) {
            let message = format!(
                "all candidates share the `concurrency` group `{group:.200}`, and would cancel each other; \
                 add `${{{{ github.ref }}}}` to it"
            );
            self.report(location, &message);
        }
    }
}

fn list_strings(node: &Yaml) -> Vec<&str> {
    match node {
        Yaml::Array(items) => items.iter().filter_map(Yaml::as_str).collect(),
        _ => Vec::from_iter(node.as_str()),
    }
}

fn has_event(workflow: &Yaml, event_name: &str) -> bool {
    !workflow["on"][event_name].is_badvalue() || list_strings(&workflow["on"]).contains(&event_name)
}

fn runs_on_push(workflow: &Yaml, branch: &str) -> bool {
    let filters = &workflow["on"]["push"];
    let has_filter = |key: &str| !filters[key].is_badvalue();
    if has_filter("branches") {
        selects_branch(&list_strings(&filters["branches"]), branch)
    } else if has_filter("branches-ignore") {
        !selects_branch(&list_strings(&filters["branches-ignore"]), branch)
    } else {
        has_event(workflow, "push") && !has_filter("tags") && !has_filter("tags-ignore")
    }
}

fn list_jobs(workflow: &Yaml) -> impl Iterator<Item = (&str, &Yaml)> {
    let jobs = workflow["jobs"].as_hash().into_iter().flatten();
    jobs.filter_map(|(id, job)| Some((id.as_str()?, job)))
}

fn provides_check(workflow: &Yaml, check: &str) -> bool {
    list_jobs(workflow).any(|(id, job)| is_check_of(workflow, id, job, check))
}

/// Whether the job with this `id` reports `check`. GitHub appends a matrix's values or a called
/// workflow's job to the name. Gitea also prepends the workflow's name.
fn is_check_of(workflow: &Yaml, id: &str, job: &Yaml, check: &str) -> bool {
    let name = job["name"].as_str().unwrap_or(id).to_lowercase();
    let check = check.to_lowercase();
    let workflow_prefix =
        format!("{} / ", workflow["name"].as_str().unwrap_or_default().to_lowercase());
    let is_named = |check: &str| match name.split_once("${{") {
        Some((start, _)) => {
            let end = name.rsplit_once("}}").map_or("", |(_, end)| end);
            // A name that is only an expression could match any check.
            start.len() + end.len() > 0 && check.starts_with(start) && check.contains(end)
        }
        None => check.strip_prefix(&name).is_some_and(|rest| {
            rest.is_empty() || rest.starts_with(" (") || rest.starts_with(" / ")
        }),
    };
    is_named(&check) || check.strip_prefix(&workflow_prefix).is_some_and(is_named)
}
