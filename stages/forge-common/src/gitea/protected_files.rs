//! Gitea rejects any push that changes a protected file. A pull request that does so would hold the
//! queue for as long as it is at the front, so it is not admitted.

use serde::Deserialize;

use crate::{Forge, Step};

/// Returns a file that pull request `number` changes and one of `patterns`, separated by `;`, matches.
pub(super) fn find_changed(forge: &Forge, number: u64, patterns: &str) -> Step<Option<String>> {
    #[derive(Deserialize)]
    struct File {
        filename: String,
    }
    if patterns.trim().is_empty() {
        return Ok(None);
    }
    let patterns = patterns.to_lowercase();
    let is_protected = |path: &String| {
        let path = path.to_lowercase();
        patterns.split(';').any(|pattern| matches_glob(pattern.trim(), &path))
    };
    let files: Vec<File> = forge.list(&format!("/pulls/{number}/files"))?;
    Ok(files.into_iter().map(|file| file.filename).find(is_protected))
}

/// In Gitea's file patterns, `*` and `?` match neither `/` nor `.`, and `**` matches anything. A class
/// or an alternation is read literally here, which leaves those files to Gitea's check of the push.
fn matches_glob(pattern: &str, path: &str) -> bool {
    let is_separator = |character: char| matches!(character, '/' | '.');
    let skips_up_to = |max_length: usize, rest: &str| {
        (0..=max_length).filter_map(|start| path.get(start..)).any(|tail| matches_glob(rest, tail))
    };
    if let Some(rest) = pattern.strip_prefix("**") {
        return skips_up_to(path.len(), rest);
    }
    if let Some(rest) = pattern.strip_prefix('*') {
        return skips_up_to(path.find(is_separator).unwrap_or(path.len()), rest);
    }
    let mut pattern = pattern.chars();
    let mut path = path.chars();
    let is_match = match (pattern.next(), path.next()) {
        (None, next) => return next.is_none(),
        (Some('?'), Some(next)) => !is_separator(next),
        (expected, next) => expected == next,
    };
    is_match && matches_glob(pattern.as_str(), path.as_str())
}
