//! Lookups of requests: by change URI, by the time of receipt, and by whether they have ended.

use std::ops::Range;

use merge_queue_model::{Summary, ids};
use stagehost_sdk::{Result, state};

use crate::records::{numbered, page};

const RECEIVED: &str = "received/";
const ENDED_KEPT: u64 = 100;

pub fn add(summary: &Summary) -> Result<()> {
    let number = summary.number;
    summary.uris.iter().try_for_each(|uri| state::put(&uri_key(uri, number), &number))?;
    state::put(&numbered("open", number), &number)?;
    state::put(&time_key(summary), &(summary.received_at_ms, number))
}

pub fn note_ending(number: u64) -> Result<()> {
    state::delete(&numbered("open", number))?;
    state::put(&format!("ended/{}", state::next("counter/ended")? % ENDED_KEPT), &number)
}

/// For a request that has ended.
pub fn remove(summary: &Summary) -> Result<()> {
    summary.uris.iter().try_for_each(|uri| state::delete(&uri_key(uri, summary.number)))?;
    state::delete(&time_key(summary))
}

/// By ascending number, from `first` on.
pub fn by_uri(uri: &str, first: u64, limit: u32) -> Result<Vec<u64>> {
    page(&uri_prefix(uri), &uri_key(uri, first), limit)
}

/// Those that have not ended, oldest first.
pub fn open(limit: u32) -> Result<Vec<u64>> {
    page("open/", "", limit)
}

/// The last to end, in no order. Some may have expired.
pub fn ended() -> Result<Vec<u64>> {
    state::values("ended/")
}

/// The requests received within `range`, newest first, from `position` on if that is not empty. Each
/// comes with its own position.
pub fn by_time(range: Range<i64>, position: &str, limit: u32) -> Result<Vec<(String, u64)>> {
    let newest = time_prefix(range.end.saturating_sub(1));
    let entries = state::scan::<(i64, u64)>(RECEIVED, position.max(&newest), limit)?.into_iter();
    Ok(entries
        .take_while(|(_, (at_ms, _))| range.contains(at_ms))
        .map(|(key, (_, number))| (key, number))
        .collect())
}

fn uri_key(uri: &str, number: u64) -> String {
    format!("{}{number:012}", uri_prefix(uri))
}

fn uri_prefix(uri: &str) -> String {
    format!("uri/{}/", ids::digest(&[uri]))
}

/// Scans go up, so the id is turned around like the time. `:` sorts above the digits, which puts a
/// longer id before its own prefix, as descending text has it.
fn time_key(summary: &Summary) -> String {
    let digits = summary.number.to_string();
    let digits: String = digits.bytes().map(|digit| char::from(b'9' - digit + b'0')).collect();
    format!("{}{digits}:", time_prefix(summary.received_at_ms))
}

fn time_prefix(at_ms: i64) -> String {
    format!("{RECEIVED}{:019}/", i64::MAX - at_ms.max(0))
}
