//! Where each record is kept. Numbers are padded so that keys sort as the numbers do.

use std::collections::BTreeMap;

use merge_queue_model::scheduler::Memory;
use merge_queue_model::{
    Batch, Branch, Build, Candidate, CandidateId, Change, Entry, PathSet, Priority, Request,
    Summary, ids,
};
use serde::de::DeserializeOwned;
use stagehost_sdk::{Error, Result, state};

use crate::Context;

/// A record that knows its own key.
pub trait Record: serde::Serialize + Sized {
    fn key(&self) -> String;

    fn save(&self) -> Result<()> {
        state::put(&self.key(), self)
    }

    fn delete(&self) -> Result<()> {
        state::delete(&self.key())
    }
}

pub(crate) fn numbered(kind: &str, number: u64) -> String {
    format!("{kind}/{number:012}")
}

/// The values of a scan, without their keys.
pub(crate) fn page<T: DeserializeOwned>(prefix: &str, start: &str, count: u32) -> Result<Vec<T>> {
    Ok(state::scan(prefix, start, count)?.into_iter().map(|(_, value)| value).collect())
}

/// For a message that names nothing.
fn missing(kind: &str, id: &str) -> Error {
    Error::dead_letter(format!("there is no {kind} {id:?}"))
}

/// For a record that another one refers to. Its absence is no fault of any request.
fn lost(kind: &str, number: u64) -> Error {
    Error::retry(format!("the record of {kind} {number} is missing"))
}

impl Record for Summary {
    fn key(&self) -> String {
        numbered("summary", self.number)
    }
}

pub fn find_summary(cx: &Context, id: &str) -> Result<Option<Summary>> {
    ids::request_number(&cx.scope, id).map_or(Ok(None), summary)
}

pub fn named_summary(cx: &Context, id: &str) -> Result<Summary> {
    find_summary(cx, id)?.ok_or_else(|| missing("request", id))
}

pub fn summary(number: u64) -> Result<Option<Summary>> {
    state::get(&numbered("summary", number))
}

/// In the order of arrival.
pub fn history(request: u64) -> Result<Vec<Entry>> {
    state::values(&(numbered("history", request) + "/"))
}

/// Oldest first, from this number on.
pub fn summaries(from: u64, count: u32) -> Result<Vec<Summary>> {
    page("summary/", &numbered("summary", from), count)
}

pub fn append_history(summary: &mut Summary, entry: &Entry) -> Result<()> {
    summary.entries += 1;
    state::put(&last_entry_key(summary), entry)
}

pub fn shorten_history(summary: &mut Summary) -> Result<()> {
    state::delete(&last_entry_key(summary)).map(|()| summary.entries -= 1)
}

fn last_entry_key(summary: &Summary) -> String {
    format!("{}/{:08}", numbered("history", summary.number), summary.entries)
}

impl Record for Request {
    fn key(&self) -> String {
        numbered("request", self.number)
    }
}

pub fn find_request(cx: &Context, id: &str) -> Result<Option<Request>> {
    ids::request_number(&cx.scope, id)
        .map_or(Ok(None), |number| state::get(&numbered("request", number)))
}

pub fn named_request(cx: &Context, id: &str) -> Result<Request> {
    find_request(cx, id)?.ok_or_else(|| missing("request", id))
}

/// The request, or what stands for it if the gateway has accepted it and `start` has not run.
pub fn accepted_request(cx: &Context, id: &str) -> Result<Option<Request>> {
    let unstarted = |Summary { number, uris, terms, .. }| Request::new(number, uris, terms);
    find_request(cx, id)?
        .map_or_else(|| Ok(find_summary(cx, id)?.map(unstarted)), |found| Ok(Some(found)))
}

pub fn has_request(number: u64) -> Result<bool> {
    Ok(state::get::<serde::de::IgnoredAny>(&numbered("request", number))?.is_some())
}

pub fn request(number: u64) -> Result<Request> {
    state::get(&numbered("request", number))?.ok_or_else(|| lost("request", number))
}

/// Oldest first, from this number on.
pub fn requests(from: u64, count: u32) -> Result<Vec<Request>> {
    page("request/", &numbered("request", from), count)
}

pub fn change(uri: &str) -> Result<Option<Change>> {
    state::get(&change_key(uri))
}

pub fn save_change(uri: &str, change: &Change) -> Result<()> {
    state::put(&change_key(uri), change)
}

pub fn delete_change(uri: &str) -> Result<()> {
    state::delete(&change_key(uri))
}

fn change_key(uri: &str) -> String {
    // No key may hold NUL.
    format!("change/{}", uri.replace('\0', "%00"))
}

/// A batch lives under `queue/` while it may yet land, so that the window is one scan, and under
/// `batch/` before and after.
impl Record for Batch {
    fn key(&self) -> String {
        if self.state.is_in_queue() {
            queue_key(self.number, self.priority)
        } else {
            numbered("batch", self.number)
        }
    }

    fn save(&self) -> Result<()> {
        let other = if self.state.is_in_queue() {
            numbered("batch", self.number)
        } else {
            queue_key(self.number, self.priority)
        };
        state::delete(&other)?;
        state::put(&self.key(), self)
    }
}

/// Those with a priority sort first, so that they are seen however long the queue is.
const URGENT: &str = "queue/!";

fn queue_key(number: u64, priority: Priority) -> String {
    if priority == Priority::Normal {
        numbered("queue", number)
    } else {
        format!("{URGENT}{number:012}")
    }
}

pub fn stored_batch(number: u64) -> Result<Option<Batch>> {
    let mut keys = [
        queue_key(number, Priority::Normal),
        numbered("batch", number),
        queue_key(number, Priority::High),
    ]
    .into_iter();
    keys.find_map(|key| state::get(&key).transpose()).transpose()
}

pub fn find_batch(cx: &Context, id: &str) -> Result<Option<Batch>> {
    ids::batch_number(&cx.scope, id).map_or(Ok(None), stored_batch)
}

pub fn named_batch(cx: &Context, id: &str) -> Result<Batch> {
    find_batch(cx, id)?.ok_or_else(|| missing("batch", id))
}

pub fn batch(number: u64) -> Result<Batch> {
    stored_batch(number)?.ok_or_else(|| lost("batch", number))
}

pub(crate) fn request_of_batch(number: u64) -> Result<Request> {
    request(batch(number)?.request)
}

/// The first batches of the queue that have no priority, from this number on.
pub fn queued(from: u64, count: usize) -> Result<Vec<Batch>> {
    batches("queue/", &numbered("queue", from), count)
}

pub(crate) fn urgent(count: usize) -> Result<Vec<Batch>> {
    batches(URGENT, "", count)
}

/// Of the last so many batches, those that are not in the queue.
pub fn latest_unqueued(count: usize) -> Result<Vec<Batch>> {
    let last = state::get::<u64>("counter/batch")?.unwrap_or(0);
    batches("batch/", &numbered("batch", (last + 1).saturating_sub(count as u64)), count)
}

fn batches(prefix: &str, start: &str, count: usize) -> Result<Vec<Batch>> {
    page(prefix, start, count as u32)
}

/// Adds these batches, as far as they exist.
pub fn add_batches(numbers: &[u64], batches: &mut BTreeMap<u64, Batch>) -> Result<()> {
    for &number in numbers {
        if !batches.contains_key(&number) {
            batches.extend(stored_batch(number)?.map(|batch| (number, batch)));
        }
    }
    Ok(())
}

impl Record for Memory {
    fn key(&self) -> String {
        "schedule".to_owned()
    }
}

/// Another scheduler may have left something else under the key, and nothing depends on it.
pub fn memory() -> Memory {
    state::get("schedule").ok().flatten().unwrap_or_default()
}

impl Record for Branch {
    fn key(&self) -> String {
        "branch".to_owned()
    }
}

pub fn branch() -> Result<Branch> {
    Ok(state::get("branch")?.unwrap_or_default())
}

impl Record for PathSet {
    fn key(&self) -> String {
        numbered("paths", self.head)
    }
}

pub fn path_set(head: u64) -> Result<Option<PathSet>> {
    state::get(&numbered("paths", head))
}

pub fn path_sets() -> Result<Vec<PathSet>> {
    state::values("paths/")
}

impl Record for Candidate {
    fn key(&self) -> String {
        candidate_key(self.id)
    }
}

fn candidate_key(id: CandidateId) -> String {
    format!("{}/{}", numbered("candidate", id.head), id.serial)
}

pub fn candidate(id: CandidateId) -> Result<Option<Candidate>> {
    state::get(&candidate_key(id))
}

/// A message may well name a candidate that has been dropped since.
pub fn find_candidate(id: &str) -> Result<Option<Candidate>> {
    id.parse().map_or(Ok(None), candidate)
}

pub fn candidates_of(head: u64) -> Result<Vec<Candidate>> {
    state::values(&(numbered("candidate", head) + "/"))
}

pub fn candidates() -> Result<Vec<Candidate>> {
    state::values("candidate/")
}

impl Record for Build {
    fn key(&self) -> String {
        build_key(&self.id)
    }
}

fn build_key(id: &str) -> String {
    format!("build/{id}")
}

pub fn find_build(id: &str) -> Result<Option<Build>> {
    state::get(&build_key(id))
}

/// `None` if it has ended.
pub fn named_build(id: &str) -> Result<Option<Build>> {
    let was_started = || {
        let last = state::get::<u64>("counter/build")?.unwrap_or(0);
        let is_known = ids::build_number(id).is_some_and(|number| number <= last);
        if is_known { Ok(None) } else { Err(missing("build", id)) }
    };
    find_build(id)?.map_or_else(was_started, |build| Ok(Some(build)))
}

/// The id of a build that passed this tree with these build settings.
pub fn pass(tree: &str, settings: &str) -> Result<Option<String>> {
    state::get(&pass_key(tree, settings))
}

pub fn save_pass(build: &Build) -> Result<()> {
    state::put(&pass_key(&build.tree, &build.settings), &build.id)
}

fn pass_key(tree: &str, settings: &str) -> String {
    format!("passed/{settings}/{tree}")
}
