//! The ids that clients and other stages see. Within a queue, records go by the bare number.

use sha2::{Digest, Sha256};

use crate::Path;

pub fn request(queue: &str, number: u64) -> String {
    format!("{queue}/{number}")
}

pub fn batch(queue: &str, number: u64) -> String {
    format!("{queue}/batch/{number}")
}

/// The number in a request id of this queue.
pub fn request_number(queue: &str, id: &str) -> Option<u64> {
    number(id.strip_prefix(queue)?.strip_prefix('/')?)
}

pub fn batch_number(queue: &str, id: &str) -> Option<u64> {
    number(id.strip_prefix(queue)?.strip_prefix("/batch/")?)
}

/// The number in the id of a build, real or fake.
pub fn build_number(id: &str) -> Option<u64> {
    match id.rsplit_once("/build/") {
        Some((_, digits)) => number(digits),
        None => u64::from_str_radix(id.strip_prefix("fake-")?.rsplit('-').next()?, 16).ok(),
    }
}

/// A number from 1, in its one spelling.
pub(crate) fn number(digits: &str) -> Option<u64> {
    digits.parse().ok().filter(|_| !digits.starts_with(['0', '+']))
}

/// Names a head and its assumptions, whatever tip they are made on.
pub fn path(queue: &str, head: u64, path: &Path) -> String {
    let assumed =
        |numbers: &[u64], outcome| numbers.iter().map(|&n| (n, outcome)).collect::<Vec<_>>();
    let mut assumptions =
        [assumed(&path.base, "succeeds"), assumed(&path.without, "fails")].concat();
    assumptions.sort_unstable();
    let mut hash = Sha256::new_with_prefix(batch(queue, head));
    for (dependency, outcome) in assumptions {
        hash.update(format!("\n{}={outcome}", batch(queue, dependency)));
    }
    hex::encode(hash.finalize())
}

/// Forty hex digits that stand for `parts`.
pub fn digest(parts: &[&str]) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    hex::encode(&hash.finalize()[..20])
}

/// Carries the text that `name` has in place of the `*` of `from` over to the `*` of `to`. This turns a
/// pattern's queue into its branch, and back. `None` if the name does not fit.
pub fn carry_over(name: &str, from: &str, to: &str) -> Option<String> {
    let Some((start, end)) = from.split_once('*') else {
        return (name == from).then(|| to.to_owned());
    };
    let text = name.strip_prefix(start)?.strip_suffix(end).filter(|text| !text.is_empty())?;
    Some(to.replacen('*', text, 1))
}
