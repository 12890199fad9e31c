//! Runs builds on hosted CI: pushes each candidate to a queue branch, has it built, and tidies up.

mod actions;
mod buildkite;
mod checks;
mod pushing;

use forge_common::records::built_key;
use forge_common::{Forge, Step, Stop, millis, outcome, queue_branch, tell, wait_until};
use merge_queue_common::forge::{RunRequest, RunResult, RunState};
use merge_queue_common::records::Record;
use merge_queue_common::{Context, DONE, Payload, settings_of};
use merge_queue_model::{Hosted, Settings};
use serde::{Deserialize, Serialize};
use stagehost_sdk::log::{self, Level};
use stagehost_sdk::{Delivery, Outcome, Result, git, state};

stagehost_sdk::stage!(
    merge_queue_common::contract,
    consumes: ["run-request", "run-nudge"],
    publishes: ["run-result", "run-nudge"],
    handle: handle,
);

/// For this long it is remembered that a commit has been built.
const REMEMBERED_MS: i64 = 7 * 86_400_000;

const TRIES_TO_TIDY: u32 = 3;

/// After this many failures, a queue branch that the remote refuses to delete is left there.
const MAX_DELETION_ATTEMPTS: u32 = 10;

const LOST: &str = "its commit was made on a host that is gone";

trait Runner {
    /// Does nothing if the run has been started, and returns CI's own id for it if there is one.
    fn start(&self, run: &mut Run) -> Step<Option<u64>>;

    /// The state, with what the run waits for or why it did not pass.
    fn look(&self, run: &mut Run) -> Step<(RunState, String)>;

    fn cancel(&self, run: &Run) -> Step<()>;
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Run {
    id: String,
    queue: String,
    /// The candidate, or its twin.
    commit: String,
    base_uris: Vec<String>,
    head_uris: Vec<String>,
    is_cancelled: bool,
    phase: Phase,
    branch: String,
    started_ms: i64,
    /// A trigger whose answer was lost may not show in CI's list before then.
    in_doubt_until_ms: i64,
    number: Option<u64>,
    /// Why CI would not start it.
    refusal: Option<String>,
    url: String,
    /// What the queue was last told.
    waits_for: String,
    /// CI may still be at work on it.
    is_unfinished: bool,
    failures_to_tidy: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Phase {
    #[default]
    Asked,
    /// Its commit and branch are chosen.
    Planned,
    Pushed,
    Started,
    /// The queue has its result.
    Over,
}

impl Record for Run {
    fn key(&self) -> String {
        format!("run/{}", self.id)
    }
}

fn handle(cx: &mut Context, delivery: &Delivery, payload: Payload) -> Result<Outcome> {
    let found = state::get::<Run>(&format!("run/{}", delivery.partition))?;
    if let Payload::RunRequest(RunRequest { id, queue, commit, base_uris, head_uris, cancel }) =
        payload
    {
        match found {
            Some(run) => Run { is_cancelled: cancel, ..run }.save()?,
            None if cancel => return DONE,
            None => Run { id, queue, commit, base_uris, head_uris, ..Run::default() }.save()?,
        }
        cx.publish(&delivery.partition, Payload::RunNudge);
        return DONE;
    }
    let Some(before) = found else { return DONE };
    let (settings, forge) = (settings_of(&before.queue)?, Forge::of(&before.queue, cx.now_ms)?);
    let runner: Option<Box<dyn Runner>> = match (settings.hosted(), &forge) {
        (Some(Hosted::Buildkite(url)), _) => {
            Some(Box::new(buildkite::Buildkite::at(url, cx.now_ms)))
        }
        (Some(Hosted::Checks(names)), Some(forge)) => {
            Some(Box::new(checks::Checks { forge, names }))
        }
        (Some(Hosted::Actions(own)), Some(forge)) => {
            Some(Box::new(actions::Actions { forge, own }))
        }
        // A plugin answers for its code host.
        (Some(_), None) => return before.delete().and(DONE),
        (None, _) => None,
    };
    let mut run = before.clone();
    if delivery.is_repeat && run.phase == Phase::Pushed {
        run.in_doubt_until_ms = cx.now_ms + millis(settings.poll);
    }
    let step = follow(cx, &settings, runner.as_deref(), &mut run);
    match &step {
        Ok(()) => run.delete()?,
        Err(_) if run != before => run.save()?,
        Err(_) => {}
    }
    // The queue shows what a build waits for.
    outcome(step.map_err(Stop::quiet), settings.poll)
}

fn follow(
    cx: &mut Context,
    settings: &Settings,
    runner: Option<&dyn Runner>,
    run: &mut Run,
) -> Step<()> {
    if run.phase != Phase::Over {
        let ended = match runner.filter(|_| !run.is_cancelled) {
            Some(runner) => advance(settings, runner, run, cx.now_ms),
            None => Ok((RunState::Stopped, String::new())),
        };
        let (state, reason) = ended.inspect_err(|stop| {
            if let Some(reason) = stop.reason().filter(|reason| *reason != run.waits_for) {
                run.waits_for = reason.to_owned();
                report(cx, run, RunState::Running, reason.to_owned());
            }
        })?;
        report(cx, run, state, reason);
        (run.phase, run.is_unfinished) = (Phase::Over, state != RunState::Passed);
        // The result must not wait for the tidying.
        return Stop::again();
    }
    match tidy(settings, runner, run, cx.now_ms) {
        Err(Stop::Away(reason))
            if run.failures_to_tidy + 1 >= TRIES_TO_TIDY && run.is_unfinished =>
        {
            log::write(Level::Warn, &format!("cannot stop build {}: {reason}", run.id));
            run.is_unfinished = false;
            Stop::again()
        }
        step => step
            .inspect_err(|stop| run.failures_to_tidy += u32::from(matches!(stop, Stop::Away(_)))),
    }
}

fn report(cx: &mut Context, run: &Run, state: RunState, reason: String) {
    let result = RunResult {
        id: run.id.clone(),
        queue: run.queue.clone(),
        state,
        reason,
        url: run.url.clone(),
    };
    tell(cx, &run.queue, &run.id, Payload::RunResult(result));
}

fn advance(
    settings: &Settings,
    runner: &dyn Runner,
    run: &mut Run,
    now_ms: i64,
) -> Step<(RunState, String)> {
    let repository = settings.repository.as_deref().unwrap_or_default();
    match run.phase {
        Phase::Asked => {
            // Only results for this build may count, and a commit keeps all that it ever had.
            let has_a_past = run.head_uris.last().is_none_or(|uri| uri.contains(&run.commit))
                || state::get::<(String, i64)>(&built_key(&run.commit))?.is_some();
            let skips_ci = || {
                Ok::<_, String>(
                    git::read(repository, &run.commit)?
                        .is_some_and(|own| queue_branch::skips_ci(&own.message)),
                )
            };
            if has_a_past || skips_ci()? {
                let twin = queue_branch::twin(repository, settings, &run.commit, &run.id)?;
                let Some(twin) = twin else { return Ok((RunState::Interrupted, LOST.to_owned())) };
                run.commit = twin;
            }
            remember(run, now_ms)?;
            run.phase = Phase::Planned;
            run.branch = run.format_branch_name(settings);
            Stop::again()
        }
        // `branch_prefix` has changed, as it must if the old one is taken.
        Phase::Planned if run.branch != run.format_branch_name(settings) => {
            pushing::delete_branch(settings, &run.branch, &run.commit)?;
            run.branch = run.format_branch_name(settings);
            Stop::again()
        }
        Phase::Planned if git::read(repository, &run.commit)?.is_none() => {
            Ok((RunState::Interrupted, LOST.to_owned()))
        }
        Phase::Planned => {
            if let Some(refusal) = pushing::push_candidate(settings, run)? {
                // CI has not seen the commit, and there is no branch to delete.
                state::delete(&built_key(&run.commit))?;
                run.branch.clear();
                return Ok((RunState::Failed, refusal));
            }
            (run.phase, run.started_ms) = (Phase::Pushed, now_ms);
            Stop::again()
        }
        Phase::Pushed => {
            wait_until(run.in_doubt_until_ms, now_ms, "")?;
            run.number = runner
                .start(run)
                .inspect_err(|_| run.in_doubt_until_ms = now_ms + millis(settings.poll))?;
            if let Some(refusal) = run.refusal.take() {
                return Ok((RunState::Interrupted, refusal));
            }
            (run.phase, run.started_ms) = (Phase::Started, now_ms);
            Err(Stop::Wait(settings.poll, format!("CI has {}", run.branch)))
        }
        Phase::Started | Phase::Over => match runner.look(run)? {
            (RunState::Running, reason) if now_ms - run.started_ms < millis(settings.timeout) => {
                Err(Stop::Wait(settings.poll, reason))
            }
            (RunState::Running, reason) => {
                let timeout = humantime::format_duration(settings.timeout);
                let reason = reason.replace(forge_common::checks::MISSING, "never reported");
                Ok((RunState::Interrupted, format!("it timed out after {timeout}: {reason}")))
            }
            ended => Ok(ended),
        },
    }
}

/// Each new entry makes room by removing a few old ones.
fn remember(run: &Run, now_ms: i64) -> Result<()> {
    let key = built_key(&run.commit);
    for (old, _) in state::scan::<(String, i64)>("built/", &key, 4)?
        .iter()
        .filter(|(_, (_, at_ms))| now_ms - at_ms > REMEMBERED_MS)
    {
        state::delete(old)?;
    }
    state::put(&key, &(&run.id, now_ms))
}

fn tidy(settings: &Settings, runner: Option<&dyn Runner>, run: &mut Run, now_ms: i64) -> Step<()> {
    if run.branch.is_empty() {
        return Ok(());
    }
    if let Some(runner) = runner.filter(|_| run.is_unfinished) {
        // What a push starts takes a moment to show.
        wait_until(run.started_ms + millis(settings.poll), now_ms, "")?;
        runner.cancel(run)?;
        run.is_unfinished = false;
    }
    if run.failures_to_tidy < MAX_DELETION_ATTEMPTS {
        let repository = settings.repository.as_deref().unwrap_or_default();
        return queue_branch::point(repository, &run.branch, &run.commit, "");
    }
    pushing::delete_branch(settings, &run.branch, &run.commit)
}

impl Run {
    fn format_branch_name(&self, settings: &Settings) -> String {
        let build = self.id.strip_prefix(&self.queue).unwrap_or(&self.id).trim_start_matches('/');
        queue_branch::name(settings, settings.branch(), build)
    }

    /// What CI is told, by the names of its variables.
    fn values(&self) -> [(&'static str, String); 4] {
        [
            ("SQ_QUEUE", self.queue.clone()),
            ("SQ_COMMIT", self.commit.clone()),
            ("SQ_BASE_URIS", serde_json::json!(self.base_uris).to_string()),
            ("SQ_HEAD_URIS", serde_json::json!(self.head_uris).to_string()),
        ]
    }
}
