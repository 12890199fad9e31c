//! Moves the branches of rewritten changes to the commits that they became, and moves them back if the
//! landing fails. GitHub shows a pull request as merged only if its head moved before the target did.

use merge_queue_common::repository::Repository;
use merge_queue_model::ids;
use serde::{Deserialize, Serialize};
use stagehost_sdk::git::{self, Pushed};
use stagehost_sdk::{Error, Result, log, state};

use crate::{Applied, Step};

/// Each move restarts a pull request's CI and notifies its subscribers. After this many refused
/// landings in a row, no head is moved until a landing has succeeded.
const MAX_REFUSAL_COUNT: u32 = 3;

const REFUSAL_COUNT_KEY: &str = "moved/refusals";

/// A code host's own ref for a pull request can lag behind by several moves.
const MAX_REMEMBERED_MOVE_COUNT: usize = 8;

#[derive(Serialize, Deserialize)]
pub(crate) struct HeadMove {
    name: String,
    from: String,
    to: String,
    /// The landing goes on if the remote refuses it.
    is_optional: bool,
    /// The ref that the code host updates once it has processed the move.
    #[serde(default)]
    pull_ref: Option<String>,
}

/// Returns the commits to which the queue may have moved the branch that was queued at `pinned`.
pub(crate) fn list_own_moves(step: &Step, pinned: &str) -> Result<Vec<String>> {
    Ok(state::get(&own_moves_key(step, pinned))?.unwrap_or_default())
}

fn own_moves_key(step: &Step, pinned: &str) -> String {
    format!("moved/{}", ids::digest(&[&step.id, pinned]))
}

/// Returns the moves for a landing, and records them, so that they do not make a request look stale.
pub(crate) fn plan_moves(
    repository: &Repository,
    steps: &[Step],
    applied: &[Applied],
) -> Result<Vec<HeadMove>> {
    let is_movable = |step: &Step| {
        step.details.is_empty() || step.details.iter().any(|detail| !detail.head_ref.is_empty())
    };
    if !steps.iter().any(is_movable) || get_refusal_count()? >= MAX_REFUSAL_COUNT {
        return Ok(Vec::new());
    }
    let branches = git::refs(&repository.name, &["refs/heads/".to_owned()])?;
    let mut moves = Vec::new();
    for (step, applied) in steps.iter().zip(applied) {
        for (pinned, to) in &applied.rewritten {
            let mut own_moves = list_own_moves(step, pinned)?;
            // A code host says which branch it is, and closes the pull request if that stays.
            let pull = step.uris.iter().zip(&step.details).find(|(uri, _)| uri.contains(pinned));
            let matching_branches: Vec<_> = (branches.iter())
                .filter(|(name, _)| pull.is_none_or(|(_, detail)| detail.head_ref == *name))
                .filter(|(name, _)| *name != repository.target)
                .filter(|(_, commit)| commit == pinned || own_moves.contains(commit))
                .collect();
            // With none it is a fork's, and with several it is unknown which is the change's.
            let [(name, from)] = matching_branches[..] else { continue };
            let pull_ref = match pull {
                Some((uri, _)) => repository.pin(uri)?.ok().map(|pinned| pinned.r#ref),
                None => None,
            };
            moves.push(HeadMove {
                name: name.clone(),
                from: from.clone(),
                to: to.clone(),
                is_optional: pull.is_some(),
                pull_ref,
            });
            own_moves.retain(|commit| commit != to);
            own_moves.insert(0, to.clone());
            own_moves.truncate(MAX_REMEMBERED_MOVE_COUNT);
            state::put(&own_moves_key(step, pinned), &own_moves)?;
        }
    }
    Ok(moves)
}

/// Returns `Done` if the landing may go on. An optional move that the remote refuses is removed.
pub(crate) fn move_all(repository: &Repository, moves: &mut Vec<HeadMove>) -> Result<Pushed> {
    let mut refused_names = Vec::new();
    for head in moves.iter() {
        match git::push(&repository.name, &head.name, &head.from, &head.to, true)? {
            Pushed::Done => {}
            Pushed::Refused(_) if head.is_optional => refused_names.push(head.name.clone()),
            Pushed::Moved => return Ok(Pushed::Moved),
            Pushed::Refused(message) => {
                let fix = "let the queue rewrite it, or turn `update_head_branch` off";
                return Ok(Pushed::Refused(format!(
                    "{message}\nThat was for {}; {fix}.",
                    head.name
                )));
            }
        }
    }
    moves.retain(|head| !refused_names.contains(&head.name));
    Ok(Pushed::Done)
}

/// Whether the code host's own ref for each pull request, if it has one, is at the new head.
pub(crate) fn are_all_visible(repository: &Repository, moves: &[HeadMove]) -> Result<bool> {
    let names: Vec<_> = moves.iter().filter_map(|head| head.pull_ref.clone()).collect();
    if names.is_empty() {
        return Ok(true);
    }
    let is_visible = |(name, commit): &(String, String)| {
        moves.iter().any(|head| head.pull_ref.as_ref() == Some(name) && head.to == *commit)
    };
    Ok(git::refs(&repository.name, &names)?.iter().all(is_visible))
}

/// Moves back each branch that is still where the queue moved it. It may be repeated.
pub(crate) fn restore_all(repository: &Repository, moves: &[HeadMove]) -> Result<()> {
    let names: Vec<_> = moves.iter().map(|head| head.name.clone()).collect();
    let branches = git::refs(&repository.name, &names)?;
    for HeadMove { name, from, to, .. } in moves {
        if !branches.contains(&(name.clone(), to.clone())) {
            continue;
        }
        if !git::fetch(&repository.name, from, name)? {
            let text =
                format!("cannot restore {name}: neither the mirror nor the remote has {from}");
            log::write(log::Level::Error, &text);
        } else if let Pushed::Refused(message) = git::push(&repository.name, name, to, from, true)?
        {
            return Err(Error::retry(format!(
                "the landing failed, and the remote refuses to move {name} back to {from}:\n{message}"
            )));
        }
    }
    Ok(())
}

pub(crate) fn count_refusal() -> Result<()> {
    state::put(REFUSAL_COUNT_KEY, &get_refusal_count()?.saturating_add(1))
}

pub(crate) fn reset_refusal_count() -> Result<()> {
    if get_refusal_count()? > 0 { state::delete(REFUSAL_COUNT_KEY) } else { Ok(()) }
}

fn get_refusal_count() -> Result<u32> {
    Ok(state::get(REFUSAL_COUNT_KEY)?.unwrap_or(0))
}
