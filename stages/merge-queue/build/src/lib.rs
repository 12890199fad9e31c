//! Makes a batch's candidates match its paths, and triggers the build of each once it is composed.

use merge_queue_common::records::{self, Record};
use merge_queue_common::runner::Runner;
use merge_queue_common::runway::Tested;
use merge_queue_common::{Context, DONE, candidates, check_settings, messages, send, stage};
use merge_queue_model::{
    Batch, BatchState, Build, BuildStatus, Candidate, CandidateId, CandidateState, Path,
};
use stagehost_sdk::{Delivery, Outcome, Result, commands, state};

stage!(
    "build" => Build,
    publishes: ["runway-compose", "run-request", "buildsignal", "speculate"],
    handle: handle,
    check: |json| check_settings(json, |settings| {
        settings.build.iter().filter_map(|command| commands::fingerprint(command).err()).collect()
    }),
);

fn handle(cx: &mut Context, _: &Delivery, message: messages::Build) -> Result<Outcome> {
    let batch = records::named_batch(cx, &message.id)?;
    if message.candidate.is_empty() {
        follow_paths(cx, &batch)?;
    } else if let Some(candidate) = records::find_candidate(&message.candidate)?
        && candidate.id.head == batch.number
        && candidate.state == CandidateState::Composed
    {
        trigger(cx, candidate)?;
    }
    DONE
}

fn follow_paths(cx: &mut Context, batch: &Batch) -> Result<()> {
    let set = records::path_set(batch.number)?.filter(|_| batch.state.is_in_queue());
    let mut paths = set.map(|set| set.paths).unwrap_or_default();
    for candidate in records::candidates_of(batch.number)?.into_iter().filter(|c| !c.is_unwanted) {
        match paths.iter().position(|path| *path == candidate.path) {
            Some(funded) => drop(paths.remove(funded)),
            None => {
                if candidate.state == CandidateState::Composing {
                    // Its slot is free at once.
                    send::speculate(cx, Some(batch.number));
                }
                candidates::release(cx, candidate)?;
            }
        }
    }
    paths.into_iter().try_for_each(|path| compose(cx, batch.number, path))
}

fn compose(cx: &mut Context, head: u64, path: Path) -> Result<()> {
    // Whatever a path holds, CI only gets changes that were admitted to the queue.
    let mut base = Default::default();
    records::add_batches(&path.base, &mut base)?;
    let is_admitted =
        base.len() == path.base.len() && base.values().all(|b| b.state != BatchState::Creating);
    let id = CandidateId { head, serial: state::next_id("counter/candidate")? };
    let is_sound =
        is_admitted && !base.contains_key(&head) && (!path.is_control || base.is_empty());
    // On any other commit, a failure could be made to look like the head's.
    if !is_sound || !records::branch()?.was_lately_at(&path.tip) {
        send::speculate(cx, Some(head));
        return Candidate { id, path, state: CandidateState::Stale, ..Candidate::default() }.save();
    }
    let tip = path.tip.clone();
    if path.is_control {
        // Runway looks where the branch is now, as someone may have pushed a fix.
        let (commit, (tree, made_on, landed_step_ids)) = (tip.clone(), Default::default());
        let confirm = Tested { tip: tip.clone(), commit, tree, made_on, landed_step_ids };
        candidates::ask_runway(cx, id, &[], tip, Some(confirm))?;
    } else {
        candidates::ask_runway(cx, id, &[&path.base[..], &[head]].concat(), tip, None)?;
    }
    Candidate { id, path, ..Candidate::default() }.save()
}

/// If the candidate is dropped while the trigger is under way, this runs again and still records the
/// build, so that `buildsignal` stops it.
fn trigger(cx: &mut Context, mut candidate: Candidate) -> Result<()> {
    let runner = Runner::of(cx)?;
    if !candidate.is_unwanted {
        runner.trigger(cx, &candidate)?;
    } else if !runner.knows(&candidate.build) {
        send::speculate(cx, Some(candidate.id.head));
        return candidate.delete();
    }
    candidate.settings = runner.settings()?;
    let build = Build {
        id: candidate.build.clone(),
        candidate: candidate.id,
        tree: candidate.tree.clone(),
        settings: candidate.settings.clone(),
        attempt: candidate.attempts,
        status: BuildStatus::Accepted,
        unknown: Default::default(),
    };
    send::build_signal(cx, &build.id);
    candidate.state = CandidateState::Building;
    build.save().and(candidate.save())
}
