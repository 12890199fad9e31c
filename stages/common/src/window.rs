//! The records that the scheduler goes by.

use std::collections::BTreeMap;

use merge_queue_model::scheduler::{Memory, Queue, Reading};
use merge_queue_model::verdict::Facts;
use merge_queue_model::{Batch, Branch, Candidate, PathSet, Settings};
use stagehost_sdk::Result;

use crate::{Context, records};

pub struct Window {
    pub settings: Settings,
    pub branch: Branch,
    pub batches: BTreeMap<u64, Batch>,
    pub candidates: Vec<Candidate>,
    path_sets: Vec<PathSet>,
    now_ms: i64,
}

impl Window {
    pub fn read(cx: &Context, memory: &Memory) -> Result<Self> {
        let (settings, branch, path_sets) =
            (crate::settings(cx)?, records::branch()?, records::path_sets()?);
        let Reading { batches: known, count, from } = memory.reading(&settings, &branch);
        let first =
            records::urgent(settings.window())?.into_iter().chain(records::queued(from, count)?);
        let mut batches = first.map(|batch| (batch.number, batch)).collect();
        records::add_batches(&known, &mut batches)?;
        for path in path_sets.iter().flat_map(|set| &set.paths) {
            records::add_batches(&path.base, &mut batches)?;
        }
        let candidates = records::candidates()?;
        Ok(Self { settings, branch, batches, candidates, path_sets, now_ms: cx.now_ms })
    }

    pub fn queue(&self) -> Queue<'_> {
        let Self { settings, branch, batches, candidates, path_sets, now_ms } = self;
        Queue { facts: Facts { settings, branch, batches, now_ms: *now_ms }, path_sets, candidates }
    }
}
