//! Change providers: who wrote each change, and what it touches.

use merge_queue_common::judged;
use merge_queue_common::repository::{self, Judged, Repository};
use merge_queue_model::uri::Pinned;
use merge_queue_model::{Change, Lanes, Settings, markers};
use stagehost_sdk::{Error, Result, commands, git};

use crate::{phabricator, prefetch};

/// Where code hosts keep what anyone may propose.
const OPEN_REFS: [&str; 2] = ["refs/pull/", "refs/merge-requests/"];

#[derive(Default)]
pub struct Found {
    pub changes: Vec<Change>,
    pub is_foreign: bool,
    pub staged_uris: Vec<String>,
}

/// Picks the provider by the URIs.
pub fn route(settings: &Settings, uris: &[String], asked_at_ms: i64) -> Judged<Found> {
    let repository = Repository::of(settings);
    let has_diffs = settings.forge.is_none() && uris.iter().any(|uri| uri.starts_with("phab:"));
    match (&settings.phabricator, &repository) {
        (Some(server), _) if has_diffs => phabricator::look_up(server, repository.as_ref(), uris),
        (None, Some(_)) if has_diffs => {
            Ok(Err("this queue takes no phab:// URIs; set its `phabricator`".to_owned()))
        }
        (_, Some(repository)) => git(settings, repository, uris, asked_at_ms),
        (_, None) => Ok(Ok(Found { changes: fake(uris)?, ..Found::default() })),
    }
}

fn git(
    settings: &Settings,
    repository: &Repository,
    uris: &[String],
    asked_at_ms: i64,
) -> Judged<Found> {
    // Before the remote is asked, so that a mistyped URI is answered even during an outage.
    let mut pins = Vec::new();
    for uri in uris {
        let pinned = pins.push_mut(judged!(repository.pin(uri)));
        if settings.forge.is_some() && pinned.pull().is_none() {
            let label = &pinned.label;
            return Ok(Err(format!(
                "this queue lands only pull requests; open one for {label}, and queue that"
            )));
        }
    }
    let (tip, foreign) = match survey(repository, &pins, asked_at_ms)? {
        // That can end the request, so it must not rest on two hosts' clocks.
        (_, foreign) if !foreign.is_empty() => survey(repository, &pins, repository::NOW)?,
        found => found,
    };
    if let Some((fork, command)) = foreign.first().zip(settings.build.as_ref())
        && !commands::has_sandbox(command)
    {
        return Ok(Err(format!(
            "{} is on no branch of this repository, and a fork's code is built only in a sandbox; \
             give [commands.{command}] one, or push the change to a branch",
            fork.label
        )));
    }
    prefetch::carry_out(repository)?;
    let (mut below, mut changes) = (vec![tip], Vec::new());
    for pinned in &pins {
        let head = judged!(repository.fetch(pinned));
        // Whether an unrelated history may land is Runway's to say.
        let base = git::merge_base(&repository.name, &head.id, &below)?;
        // A fork may have a store of its own, and its files would not land with their pointers.
        if let Some(base) = base.as_ref().filter(|_| foreign.contains(&pinned))
            && let Some(words) = git::fetch_large_files(&repository.name, base, &head.id)?
        {
            let label = &pinned.label;
            return Ok(Err(format!(
                "{label} has Git LFS files that this repository lacks; push them here\n{words}"
            )));
        }
        let files =
            base.map(|base| git::diff(&repository.name, &base, &head.id)).transpose()?.flatten();
        changes.push(Change {
            author_name: head.author.name,
            author_email: head.author.email,
            lines: files
                .iter()
                .flatten()
                .map(|file| u64::from(file.added) + u64::from(file.deleted))
                .sum(),
            paths: files.map(repository::paths).filter(|paths| paths.len() <= Lanes::MOST_PATHS),
            ..Change::default()
        });
        below.push(head.id);
    }
    Ok(Ok(Found { changes, is_foreign: !foreign.is_empty(), ..Found::default() }))
}

/// The tip, and the pull requests whose heads nobody with the right to push has put on a branch.
fn survey<'a>(
    repository: &Repository,
    pins: &'a [Pinned],
    since_ms: i64,
) -> Result<(String, Vec<&'a Pinned>)> {
    let is_open =
        |pinned: &&Pinned| OPEN_REFS.iter().any(|prefix| pinned.r#ref.starts_with(prefix));
    let mut foreign: Vec<_> = pins.iter().filter(is_open).collect();
    let wanted = if foreign.is_empty() { &repository.target } else { "refs/heads/" };
    let branches = git::refs_since(&repository.name, &[wanted.to_owned()], since_ms)?;
    foreign.retain(|pinned| branches.iter().all(|(_, commit)| *commit != pinned.commit));
    Ok((repository.tip_among(&branches)?, foreign))
}

fn fake(uris: &[String]) -> Result<Vec<Change>> {
    if markers::fake(uris) == Some("provider-error") {
        return Err(Error::dead_letter("the fake provider was told to fail"));
    }
    let change = |paths: Vec<String>| Change {
        lines: paths.len() as u64,
        paths: Some(paths),
        ..Change::default()
    };
    Ok(uris.iter().map(|uri| change(markers::files(uri))).collect())
}
