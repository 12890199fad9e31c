//! What `doctor` finds in the workflows of GitHub Actions.

use super::hub::{Hub, QUICK};
use crate::support::*;

const QUEUE_EVENTS: &str =
    "{ pull_request: , merge_group: , push: { branches: [main, 'stagehost/**'] } }";

/// A workflow, and a part of the one problem that it has, if any.
struct Case {
    workflow: String,
    expected: Option<&'static str>,
}

/// `keys` are more top-level keys, and `jobs` are more jobs besides the required `test`.
fn new_case(events: &str, keys: &str, jobs: &str, expected: Option<&'static str>) -> Case {
    let workflow =
        format!("on: {events}\n{keys}\njobs:\n  test: {{ steps: [run: make] }}\n  {jobs}\n");
    Case { workflow, expected }
}

fn new_condition_case(condition: &str, expected: Option<&'static str>) -> Case {
    new_case(QUEUE_EVENTS, "", &format!("job: {{ if: {condition:?} }}"), expected)
}

fn new_concurrency_case(group: &str, expected: Option<&'static str>) -> Case {
    new_case(QUEUE_EVENTS, &format!("concurrency: {{ group: {group:?} }}"), "", expected)
}

/// A workflow with the `push` filters `filters`, whose job `deploy` runs for any push.
fn new_filter_case(filters: &str, is_triggered: bool) -> Case {
    let job = "deploy: { if: github.event_name == 'push' }";
    let workflow = format!("on: {{ pull_request: , push: {filters} }}\njobs:\n  {job}\n");
    Case { workflow, expected: is_triggered.then_some("also runs it on candidates") }
}

/// Commits `cases`, runs `doctor` for a queue with `queue_keys`, and compares the problems of each file.
async fn check_cases(queue_keys: &str, cases: &[Case]) {
    let hub = Hub::new();
    let paths: Vec<_> =
        (0..cases.len()).map(|index| format!(".github/workflows/{index}.yml")).collect();
    let files: Vec<_> =
        paths.iter().zip(cases).map(|(path, case)| (&**path, &*case.workflow)).collect();
    hub.commit_files("main", &files);
    let daemon = Daemon::stopped();
    daemon.configure(&hub.config(queue_keys));
    let output = hub.run_command(&daemon, "doctor").await.stdout;
    assert!(!output.contains("cannot read the workflows"), "{output}");
    for (path, Case { workflow, expected }) in paths.iter().zip(cases) {
        let problems: Vec<_> = output.lines().filter(|line| line.contains(path)).collect();
        assert_eq!(problems.len(), usize::from(expected.is_some()), "{workflow}{problems:#?}");
        problems.iter().zip(expected).for_each(|(problem, expected)| assert_has(problem, expected));
    }
}

#[tokio::test]
async fn doctor_finds_workflows_that_skip_cancel_or_deploy_a_candidate() {
    let skips = Some("skips it on candidates");
    let deploys = Some("also runs it on candidates");
    let cancels = Some("would cancel each other");
    let cases = [
        new_condition_case("github.event_name == 'merge_group'", skips),
        new_condition_case("${{ always() && github.event_name == 'Merge_Group' }}", skips),
        new_condition_case("github.event.merge_group || needs.plan.outputs.full", skips),
        new_condition_case(
            "contains(fromJSON('[\"pull_request\", \"merge_group\"]'), github.event_name)",
            skips,
        ),
        new_condition_case("startsWith(github.ref, 'refs/heads/gh-readonly-queue/')", skips),
        new_condition_case("github.event_name != 'push'", skips),
        new_condition_case("github.event_name == 'push'", deploys),
        new_condition_case(
            "github.event_name == 'push' && github.repository == 'org/app'",
            deploys,
        ),
        new_condition_case(
            "!(github.event_name == 'pull_request' || github.event_name == 'merge_group')",
            deploys,
        ),
        new_condition_case("github.event_name == 'push' && github.ref == 'refs/heads/main'", None),
        new_condition_case(
            "github.ref == format('refs/heads/{0}', github.event.repository.default_branch)",
            None,
        ),
        new_condition_case(
            "github.event_name == 'merge_group' || startsWith(github.ref_name, 'stagehost/')",
            None,
        ),
        new_condition_case(
            "github.event_name == 'push' && startsWith(github.ref_name, 'stagehost/')",
            None,
        ),
        new_condition_case(
            "github.event_name == 'push' || github.event.pull_request.head.repo.fork",
            None,
        ),
        new_condition_case("github.event_name == 'pull_request'", None),
        new_condition_case("github.event_name != 'pull_request'", None),
        new_case(
            QUEUE_EVENTS,
            "",
            "job: { steps: [{ if: github.event_name == 'merge_group' }] }",
            Some("job `job`, step 1: `if:"),
        ),
        new_case(
            QUEUE_EVENTS,
            "env: { BASE: '${{ github.event.merge_group.base_sha }}' }",
            "",
            Some("relies on `merge_group`"),
        ),
        new_case(
            QUEUE_EVENTS,
            "",
            "job: { steps: [run: git diff --name-only HEAD^] }",
            Some("misses the rest of a batch"),
        ),
        new_case(
            "{ push: { paths: [src/**] } }",
            "",
            "",
            Some("`on.push.paths` can skip a candidate"),
        ),
        new_case("{ push: { paths-ignore: [docs/**] } }", "", "", Some("`on.push.paths-ignore`")),
        new_case("{ push: { branches: [main], paths: [src/**] } }", "", "", None),
        new_concurrency_case("ci", cancels),
        new_concurrency_case(
            "${{ github.workflow }}-${{ github.event.pull_request.number }}",
            cancels,
        ),
        new_concurrency_case("${{ github.head_ref || 'main' }}", cancels),
        new_concurrency_case(
            "${{ github.workflow }}-${{ github.head_ref || github.run_id }}",
            None,
        ),
        new_concurrency_case("${{ github.event.pull_request.number || github.ref }}", None),
        new_case("[push]", "", "job: { concurrency: database }", cancels),
        new_case("push", "concurrency: { group: ci, queue: max }", "", None),
        new_filter_case("", true),
        new_filter_case("{ branches: ['**'] }", true),
        new_filter_case("{ branches: ['stage[a-z]+/*/builds?-[0-9]'] }", true),
        new_filter_case("{ branches-ignore: [main] }", true),
        new_filter_case("{ branches: ['*', 'stagehost/*'] }", false),
        new_filter_case("{ branches: ['**', '!stagehost/**'] }", false),
        new_filter_case("{ branches-ignore: ['stagehost/**'] }", false),
        new_filter_case("{ tags: ['**'] }", false),
        Case { workflow: "on: [push".into(), expected: Some("is not valid YAML") },
    ];
    check_cases(QUICK, &cases).await;
}

#[tokio::test]
async fn doctor_follows_a_reusable_workflow_and_finds_a_required_job_that_is_skipped() {
    let called = "on: workflow_call\njobs:\n  unit: { if: github.event_name == 'merge_group' }";
    let cases = [
        new_case("push", "", "call: { uses: ./.github/workflows/1.yml }", None),
        Case { workflow: called.into(), expected: Some("job `unit`") },
        Case {
            workflow: "on: push\njobs:\n  all: { name: Test, if: github.head_ref }".into(),
            expected: Some("skips it on candidates"),
        },
    ];
    check_cases(QUICK, &cases).await;
}

#[tokio::test]
async fn doctor_reads_a_dispatched_workflow() {
    let cases =
        [new_case("workflow_dispatch", "concurrency: ci", "", Some("would cancel each other"))];
    check_cases("actions.workflow = '0.yml'", &cases).await;
}
