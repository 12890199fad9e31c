//! Follows a build to its end, stops it if it is no longer wanted, and records what it proved.

use std::time::Duration;

use merge_queue_common::hosted::Run;
use merge_queue_common::records::{self, Record};
use merge_queue_common::runner::Runner;
use merge_queue_common::{Context, DONE, Payload, check_queue, history, send};
use merge_queue_model::{BatchState, Build, BuildStatus, Candidate, CandidateState, ids};
use stagehost_sdk::commands::RunStatus;
use stagehost_sdk::{Delivery, Outcome, Result};

stagehost_sdk::stage!(
    merge_queue_common::contract,
    consumes: ["buildsignal", "run-result"],
    publishes: ["build", "buildsignal", "run-request", "speculate", "conclude", "log"],
    handle: handle,
);

/// The end of a build wakes this stage, so polling only finds those lost in a restart.
const POLL: Duration = Duration::from_secs(2);

/// How long to wait before a build that could not even start is tried again.
const AFTER_NOT_STARTED: Duration = Duration::from_secs(10);

fn handle(cx: &mut Context, delivery: &Delivery, payload: Payload) -> Result<Outcome> {
    check_queue(delivery, &payload)?;
    match payload {
        Payload::RunResult(result) => Run::hear(cx, result).and(DONE),
        Payload::Buildsignal(signal) => {
            records::named_build(&signal.id)?.map_or(DONE, |build| follow(cx, build))
        }
        _ => DONE,
    }
}

/// The build's record goes once there is nothing more to wait for.
fn follow(cx: &mut Context, mut build: Build) -> Result<Outcome> {
    let was = build.status;
    let outcome = advance(cx, &mut build)?;
    match outcome {
        Outcome::Done => build.delete()?,
        Outcome::Hold(..) if build.status != was => build.save()?,
        Outcome::Hold(..) => {}
    }
    Ok(outcome)
}

fn advance(cx: &mut Context, build: &mut Build) -> Result<Outcome> {
    let candidate = records::candidate(build.candidate)?;
    let Some(mut candidate) =
        candidate.filter(|c| c.build == build.id && c.state == CandidateState::Building)
    else {
        return DONE;
    };
    if build.status == BuildStatus::NotStarted {
        // Composing afresh also brings back a commit that the mirror has lost.
        return finish(cx, Candidate { state: CandidateState::Stale, ..candidate });
    }
    let runner = Runner::of(cx)?;
    let status = runner.status(&build.id)?;
    let hosted = runner.hosted(&build.id)?;
    if hosted.as_ref().is_some_and(|run| !run.is_answered()) && !candidate.is_unwanted {
        return Ok(Outcome::Hold(POLL, format!("build {} is being started", build.id)));
    }
    let url = hosted.as_ref().map_or("", |run| &run.url);
    let log = |cx: &mut Context, event, build: &Build, candidate: &Candidate, error: &str| {
        log(cx, event, build, candidate, [error, url])
    };
    if build.status == BuildStatus::Accepted && !matches!(status, RunStatus::NotStarted(_)) {
        log(cx, "building", build, &candidate, "")?;
    }
    if !matches!(status, RunStatus::Running) {
        runner.forget(&build.id)?;
    }
    let id = build.id.clone();
    build.status = match status {
        RunStatus::NotStarted(_) => BuildStatus::NotStarted,
        _ => BuildStatus::Running,
    };
    let (counts, cause) = match status {
        RunStatus::Running if candidate.is_unwanted => {
            runner.cancel(cx, &id)?;
            return Ok(Outcome::Hold(POLL, format!("build {id} is stopping")));
        }
        RunStatus::Running => {
            let note = hosted.as_ref().map(|run| &run.reason).filter(|note| !note.is_empty());
            let note = note.map(|note| format!(": {note}")).unwrap_or_default();
            return Ok(Outcome::Hold(POLL, format!("build {id} is running{note}")));
        }
        RunStatus::Exited((0, _)) => {
            if !candidate.path.is_control {
                records::save_pass(build)?;
            }
            log(cx, "built", build, &candidate, "")?;
            let (state, build_url) = (CandidateState::Passed, url.to_owned());
            return finish(cx, Candidate { state, build_url, ..candidate });
        }
        RunStatus::Exited((code, last_lines)) => {
            let reason = match hosted {
                Some(_) => format!("build {id} failed: {last_lines}\n{url}"),
                None if candidate.path.is_control => format!(
                    "build {id} failed with exit code {code}\n{last_lines}\n\
                     If the branch builds elsewhere, `stagehost doctor` shows what its sandbox lacks."
                ),
                None => format!("build {id} failed with exit code {code}\n{last_lines}"),
            };
            let reason = reason.trim_end().to_owned();
            return finish(cx, Candidate { state: CandidateState::Failed, reason, ..candidate });
        }
        _ if candidate.is_unwanted => return finish(cx, candidate),
        RunStatus::NotStarted(why) => {
            let request = ids::request(&cx.scope, records::batch(candidate.id.head)?.request);
            return Ok(Outcome::Hold(
                AFTER_NOT_STARTED,
                format!("build {id}, for {request}, cannot run: {why}"),
            ));
        }
        RunStatus::TimedOut => {
            (true, "it timed out; raise the command's `timeout` if it needs longer".to_owned())
        }
        RunStatus::Interrupted(how) => (true, how),
        RunStatus::Cancelled | RunStatus::Lost => {
            (false, "it was lost, as happens when the daemon restarts".to_owned())
        }
    };
    candidate.unfinished += u32::from(counts);
    if candidate.unfinished >= Candidate::MOST_UNFINISHED {
        let reason =
            format!("build {id} did not finish in {} tries: {cause}\n{url}", candidate.unfinished);
        let reason = reason.trim_end().to_owned();
        return finish(cx, Candidate { state: CandidateState::Failed, reason, ..candidate });
    }
    log(cx, "interrupted", build, &candidate, &cause)?;
    runner.schedule(cx, candidate).and(DONE)
}

/// Gives the candidate's slot back.
fn finish(cx: &mut Context, mut candidate: Candidate) -> Result<Outcome> {
    let head = candidate.id.head;
    send::speculate(cx, Some(head));
    candidate.ended_at_ms = cx.now_ms;
    let is_telling = match candidate.state {
        CandidateState::Passed => true,
        state => state == CandidateState::Failed && candidate.path.is_control,
    };
    if is_telling && !candidate.is_unwanted {
        let mut branch = records::branch()?;
        branch.hear(&candidate, merge_queue_common::settings(cx)?.retries);
        branch.save()?;
    }
    if !candidate.is_unwanted {
        return candidate.save().and(DONE);
    }
    if records::batch(head)?.state == BatchState::Cancelling {
        send::conclude(cx, head, None, String::new());
    }
    candidate.delete().and(DONE)
}

fn log(
    cx: &mut Context,
    event: &str,
    build: &Build,
    candidate: &Candidate,
    [error, url]: [&str; 2],
) -> Result<()> {
    if !candidate.is_unwanted && !candidate.path.is_control {
        let head = records::batch(candidate.id.head)?;
        let path = ids::path(&cx.scope, head.number, &candidate.path);
        let entry = history::event(cx, head.request, event)
            .in_batch(head.number)
            .occurrence(&build.id)
            .error(error);
        let entry = entry.with("build_id", &build.id).with("attempt", &build.attempt.to_string());
        entry
            .with("build_url", url)
            .with("path_id", &path)
            .with("commit", candidate.commit().unwrap_or_default())
            .log();
    }
    Ok(())
}
