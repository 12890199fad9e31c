//! Puts the scheduler's view of the queue into words.

use merge_queue_common::queue::{ExplainResponse, Standing, Trial};
use merge_queue_common::window::Window;
use merge_queue_common::{Context, intake, records};
use merge_queue_model::scheduler::{Forecast, Wait, forecast};
use merge_queue_model::{Candidate, CandidateState, Mode, ids};
use stagehost_sdk::Result;

const MOST_NAMED: usize = 3;

pub fn queue(cx: &Context) -> Result<ExplainResponse> {
    let memory = records::memory();
    let window = Window::read(cx, &memory)?;
    let sqid = |batch: &u64| ids::request(&cx.scope, window.batches[batch].request);
    let standing = |Forecast { batch, wait, builds, chance, likely_at_ms }| Standing {
        sqid: sqid(&batch),
        priority: intake::wire_priority(window.batches[&batch].priority),
        waits_for: in_words(wait, sqid),
        builds: Vec::from_iter(builds.into_iter().map(|own| {
            Trial {
                build_id: own
                    .candidate
                    .map(|candidate| candidate.build.clone())
                    .unwrap_or_default(),
                sqids: own.members.iter().map(sqid).collect(),
                state: own
                    .result
                    .map_or("running", |has_passed| if has_passed { "passed" } else { "failed" })
                    .to_owned(),
                chance: own.chance,
                started_at_ms: own.candidate.map_or(0, |candidate| candidate.started_at_ms),
            }
        })),
        chance,
        likely_at_ms: likely_at_ms.unwrap_or(0),
    };
    Ok(ExplainResponse {
        mode: crate::wire_mode(window.branch.mode),
        notices: notices(&window, cx.now_ms),
        budget: window.settings.budget() as u32,
        running_builds: window.candidates.iter().filter(|own| own.state.is_unfinished()).count()
            as u32,
        candidates: window.candidates.iter().filter_map(|own| trial(&window, own, sqid)).collect(),
        requests: forecast(&window.queue(), memory).into_iter().map(standing).collect(),
    })
}

fn trial(window: &Window, candidate: &Candidate, sqid: impl Fn(&u64) -> String) -> Option<Trial> {
    let state = match candidate.state {
        CandidateState::Stale => return None,
        _ if candidate.is_unwanted => return None,
        CandidateState::Failed => "failed",
        CandidateState::Passed | CandidateState::Empty => "passed",
        _ => "running",
    };
    let is_queued =
        |batch: &&u64| window.batches.get(batch).is_some_and(|own| own.state.is_in_queue());
    let head = Some(&candidate.id.head).filter(is_queued)?;
    let members = candidate.path.base.iter().filter(is_queued).chain([head]);
    Some(Trial {
        build_id: candidate.build.clone(),
        sqids: members.filter(|_| !candidate.path.is_control).map(sqid).collect(),
        state: state.to_owned(),
        chance: 0.0,
        started_at_ms: candidate.started_at_ms,
    })
}

fn notices(Window { branch, settings, .. }: &Window, now_ms: i64) -> Vec<String> {
    let because = |words: &str, reason: &str| {
        if reason.is_empty() { words.to_owned() } else { format!("{words}: {reason}") }
    };
    let mode = match branch.mode {
        Mode::Open => None,
        Mode::Paused => Some("the queue is paused"),
        Mode::Draining => Some("the queue is draining, and takes no requests"),
    };
    let frozen = settings.frozen(now_ms).map(|own| {
        because(
            &format!("the queue is frozen until {}", own.until.strftime("%a %F %H:%M %Z")),
            own.reason,
        )
    });
    let red = branch
        .red
        .as_ref()
        .map(|red| because("the branch alone fails its build, so nobody is blamed", &red.reason));
    [mode.map(|words| because(words, &branch.reason)), frozen, red].into_iter().flatten().collect()
}

fn in_words(wait: Wait, sqid: impl Fn(&u64) -> String) -> String {
    match wait {
        Wait::Push => "its push",
        Wait::Resume => "the queue to be resumed",
        Wait::Thaw => "the freeze to end",
        Wait::Fix => "a fix for the branch",
        Wait::Control => "a build of the branch alone, to see whose failure it is",
        Wait::Retry => "another try, as its failure may be a flake",
        Wait::Build => "its build",
        Wait::Slot => "a free slot in the budget",
        Wait::Verdict => "its verdict",
        Wait::Others(ahead) => {
            let named: Vec<_> = ahead.iter().take(MOST_NAMED).map(sqid).collect();
            let more = ahead.len() - named.len();
            return named.join(", ")
                + &if more > 0 { format!(" and {more} more") } else { String::new() };
        }
    }
    .to_owned()
}
