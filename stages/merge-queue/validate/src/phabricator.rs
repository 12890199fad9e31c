//! The Phabricator provider. A diff lands from the tag that `arc diff` pushed to its staging area.

use std::collections::HashMap;

use merge_queue_common::judged;
use merge_queue_common::repository::{Judged, Repository};
use merge_queue_model::uri::{ChangeUri, Location};
use merge_queue_model::{Change, Lanes};
use serde::Deserialize;
use serde_json::Value;
use stagehost_sdk::{Error, Result, git};

use crate::conduit;
use crate::provider::Found;

/// An answer holds each diff's whole text.
const DIFFS_AT_ONCE: usize = 10;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Diff {
    #[serde(rename = "revisionID")]
    revision_id: Option<String>,
    author_name: Option<String>,
    author_email: Option<String>,
    changes: Vec<FileChange>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FileChange {
    current_path: String,
    old_path: Option<String>,
    add_lines: String,
    del_lines: String,
}

pub fn look_up(server: &str, repository: Option<&Repository>, uris: &[String]) -> Judged<Found> {
    let (own_host, mut wanted) = (Location::of_remote(server).host, Vec::new());
    for uri in uris {
        match judged!(Ok::<_, Error>(ChangeUri::parse(uri))) {
            ChangeUri::Phabricator { host, revision, diff } if host == own_host => {
                wanted.push((revision, diff))
            }
            _ => {
                return Ok(Err(format!(
                    "{uri:?} is no diff of {own_host}; a request takes one kind of URI"
                )));
            }
        }
    }
    let mut found = Found::default();
    for some in wanted.chunks(DIFFS_AT_ONCE) {
        let diffs = query(server, some)?;
        for (revision, id) in some {
            match diffs.get(id).filter(|diff| diff.revision_id == Some(revision.to_string())) {
                Some(diff) => found.changes.push(change(diff)),
                None => return Ok(Err(format!("D{revision} has no diff {id} on {own_host}"))),
            }
        }
    }
    let Some(Repository { name, .. }) = repository else { return Ok(Ok(found)) };
    let tags: Vec<_> =
        wanted.iter().map(|(_, id)| format!("refs/tags/phabricator/diff/{id}")).collect();
    let (location, refs) = (Location::of_remote(&git::location(name)?), git::refs(name, &tags)?);
    for tag in &tags {
        let Some((_, commit)) = refs.iter().find(|(own, _)| own == tag) else {
            return Ok(Err(format!(
                "the repository has no {tag}; make it its own staging area in Phabricator"
            )));
        };
        found.staged_uris.push(location.uri(tag, commit));
    }
    Ok(Ok(found))
}

fn query(server: &str, diffs: &[(u64, u64)]) -> Result<HashMap<u64, Diff>> {
    let diff_ids = diffs.iter().map(|(_, diff_id)| *diff_id);
    match conduit::call(server, "differential.querydiffs", "ids", diff_ids)? {
        // PHP encodes an empty map as a list.
        Value::Array(_) => Ok(HashMap::new()),
        diffs => Ok(serde_json::from_value(diffs)?),
    }
}

fn change(diff: &Diff) -> Change {
    let counts = diff.changes.iter().flat_map(|file| [&file.add_lines, &file.del_lines]);
    let mut paths: Vec<_> = diff
        .changes
        .iter()
        .flat_map(|file| file.old_path.iter().chain([&file.current_path]))
        .cloned()
        .collect();
    paths.dedup();
    Change {
        author_name: diff.author_name.clone().unwrap_or_default(),
        author_email: diff.author_email.clone().unwrap_or_default(),
        lines: counts.map(|count| count.parse().unwrap_or(0)).fold(0, u64::saturating_add),
        paths: Some(paths).filter(|paths| paths.len() <= Lanes::MOST_PATHS),
        ..Change::default()
    }
}
