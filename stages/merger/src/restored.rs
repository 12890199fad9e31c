//! Finds out whether a request landed in the time that a restore has wiped from the record.
//!
//! Applying it again would mostly add nothing. But if its lines have changed since, that would end it
//! with a conflict, and if it was reverted, that would bring it back.

use std::collections::HashSet;

use merge_queue_common::repository::Repository;
use merge_queue_model::{Settings, Strategy};
use stagehost_sdk::git::Commit;
use stagehost_sdk::{Result, git, state};

use crate::{Applied, Step, strategies};

/// How far back the branch is searched.
const MOST_COMMITS: u32 = 2000;
const MOST_EARLIER: u32 = 100;

impl Step {
    /// Its request is older than the last restore.
    pub(crate) fn is_restored(&self) -> bool {
        let number = self.id.rsplit_once('/').and_then(|(_, number)| number.parse::<u64>().ok());
        number.is_some_and(|number| number <= state::id_floor())
    }
}

/// `memos` starts the keys that name each commit that the step was ever applied to.
pub(crate) fn has_landed(
    repository: &Repository,
    settings: &Settings,
    onto: &str,
    step: &Step,
    memos: &str,
) -> Result<bool> {
    // A stack lands whole, so its top speaks for it.
    let Some(Ok(pinned)) = step.uris.last().map(|uri| repository.pin(uri)).transpose()? else {
        return Ok(false);
    };
    let (name, Ok(head)) = (&repository.name, repository.fetch(&pinned)?) else { return Ok(false) };
    match step.strategy {
        Strategy::Merge | Strategy::Promote => {
            Ok(git::merge_base(name, &head.id, &[onto.to_owned()])? == Some(head.id))
        }
        Strategy::SquashRebase => {
            // A squash has the subject of the code host's message, or of one of the change's commits.
            let commits = git::commits(name, &head.id, &[onto.to_owned()], MOST_COMMITS)?;
            let messages = commits.iter().map(|commit| commit.message.as_str());
            let messages = messages.chain(step.message(step.uris.len() - 1));
            let subjects: HashSet<_> = messages.map(find_subject).collect();
            let since = git::commits(name, onto, &[head.id], MOST_COMMITS)?;
            let is_match = |commit: &&Commit| subjects.contains(&find_subject(&commit.message));
            for commit in since.iter().filter(is_match) {
                if is_squash_of(repository, settings, commit, step)? {
                    return Ok(true);
                }
            }
            Ok(false)
        }
        Strategy::Rebase => {
            let own = git::commits(name, &head.id, &[onto.to_owned()], MOST_COMMITS)?;
            let copied = git::copied(name, &head.id, onto)?;
            if own.iter().any(|commit| commit.parents.len() == 1 && !copied.contains(&commit.id)) {
                return Ok(false);
            }
            // Copies from before the request was made belong to a landing that may have been reverted.
            for (key, _) in state::scan::<Applied>(memos, "", MOST_EARLIER)? {
                let earlier = &key[memos.len()..];
                if git::read(name, earlier)?.is_some()
                    && git::copied(name, &head.id, earlier)?.len() < copied.len()
                {
                    return Ok(true);
                }
            }
            Ok(false)
        }
    }
}

fn find_subject(message: &str) -> Option<&str> {
    message.trim().lines().next()
}

/// Another change may have had the same subject, so the step is applied again where this commit stands.
fn is_squash_of(
    repository: &Repository,
    settings: &Settings,
    commit: &Commit,
    step: &Step,
) -> Result<bool> {
    // A stack became one commit for each change, or fewer if some added nothing.
    let mut below = commit.parents.first().cloned();
    for _ in &step.uris {
        let Some(base) = below else { break };
        if strategies::apply(repository, settings, &base, step)?
            .is_ok_and(|own| own.tree == commit.tree)
        {
            return Ok(true);
        }
        below = git::read(&repository.name, &base)?.and_then(|own| own.parents.into_iter().next());
    }
    Ok(false)
}
