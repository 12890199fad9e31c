//! Fetches the changes of a burst of requests in one go.
//!
//! One delivery lists them and the next fetches. A delivery that had read the waiting requests, and then
//! waited for the remote, would keep them from being started or cancelled.

use merge_queue_common::records;
use merge_queue_common::repository::Repository;
use merge_queue_model::{Request, RequestState};
use serde::{Deserialize, Serialize};
use stagehost_sdk::{Result, git, state};

const KEY: &str = "prefetch";
const MOST_REQUESTS: u32 = 32;

#[derive(Default, Serialize, Deserialize)]
struct Plan {
    /// The last request that it covers.
    through: u64,
    /// Empty once they have been asked for.
    commits: Vec<String>,
}

/// Returns whether it made a plan, which ends the delivery.
pub fn plan(repository: &Repository, request: &Request) -> Result<bool> {
    let is_covered = state::get::<Plan>(KEY)?.is_some_and(|plan| request.number <= plan.through);
    if is_covered || !records::has_request(request.number + 1)? {
        return Ok(false);
    }
    let mut plan = Plan::default();
    for waiting in records::requests(request.number, MOST_REQUESTS)? {
        plan.through = waiting.number;
        for uri in waiting.uris.iter().filter(|_| waiting.state == RequestState::Started) {
            plan.commits.extend(repository.pin(uri)?.map(|pinned| pinned.commit));
        }
    }
    state::put(KEY, &plan).and(Ok(true))
}

pub fn carry_out(repository: &Repository) -> Result<()> {
    let Some(plan) = state::get::<Plan>(KEY)?.filter(|plan| !plan.commits.is_empty()) else {
        return Ok(());
    };
    // The trouble may be another request's. If it is this one's, its own fetch will say so.
    git::prefetch(&repository.name, &plan.commits).ok();
    state::put(KEY, &Plan { commits: Vec::new(), ..plan })
}
