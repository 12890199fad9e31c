//! Goes through the partitions that the store has and memory may not.
//!
//! Most scopes are done with this in one step, as they open. One with more partitions than fit in
//! memory goes round and round, so that each has its turn.

use stagehost_store::PartitionId;

use super::Scope;
use super::partitions::PartitionKey;
use crate::tenure::Halt;

/// The least time from the end of one round to the start of the next.
const BETWEEN_ROUNDS_MS: i64 = 1000;

/// The partitions that one step looks for.
const STEP: usize = 256;

pub(super) struct Walk {
    /// Where the round that is under way has got to.
    after: Option<PartitionId>,
    /// When a partition that memory let go of is due. The round under way may have passed it.
    again_ms: Option<i64>,
    ended_ms: i64,
    /// So many turns come before the next step, unless nothing else is ready.
    turns_left: usize,
}

impl Default for Walk {
    fn default() -> Self {
        Self { after: Some(PartitionId::default()), again_ms: None, ended_ms: 0, turns_left: 0 }
    }
}

impl Walk {
    /// Memory knows of every partition.
    pub fn is_over(&self) -> bool {
        self.after.is_none() && self.again_ms.is_none()
    }

    pub fn next_due(&self) -> Option<i64> {
        let again_ms = self.again_ms.map(|due_ms| due_ms.max(self.ended_ms + BETWEEN_ROUNDS_MS));
        self.after.as_ref().map(|_| 0).or(again_ms)
    }

    pub fn come_back(&mut self, due_ms: i64) {
        self.again_ms = Some(self.again_ms.map_or(due_ms, |own| own.min(due_ms)));
    }

    pub fn hurry(&mut self) {
        self.again_ms = self.again_ms.and(Some(0));
    }

    pub fn count_turn(&mut self) {
        self.turns_left = self.turns_left.saturating_sub(1);
    }
}

impl Scope {
    /// Takes the next step, if it is time.
    pub(super) async fn walk(&mut self, now_ms: i64) -> Result<(), Halt> {
        let walk = &self.partitions.walk;
        let is_due = walk.next_due().is_some_and(|due_ms| due_ms <= now_ms);
        let most = self.partitions.room_to_restore().min(STEP);
        if !is_due || most == 0 || (walk.turns_left > 0 && self.partitions.has_ready()) {
            return Ok(());
        }
        let mut after = self.partitions.walk.after.take();
        if after.is_none() {
            self.tenure.committer.wait_for(self.ticket).await?;
            (after, self.partitions.walk.again_ms) = (Some(PartitionId::default()), None);
        }
        let mut found = Vec::new();
        while let Some(position) = after.as_ref().filter(|_| found.len() < most) {
            let mut page = self.shared.store.partitions(&self.id, position).await?;
            let is_last = page.is_last && found.len() + page.rows.len() <= most;
            page.rows.truncate(most - found.len());
            after = page.rows.last().filter(|_| !is_last).map(|(id, _)| id.clone());
            found.extend(page.rows);
        }
        let walk = &mut self.partitions.walk;
        (walk.after, walk.turns_left, walk.ended_ms) = (after, found.len(), now_ms);

        found.sort_by_key(|(_, oldest)| *oldest);
        let registry = &self.pipeline.registry;
        for (PartitionId { stage, topic, partition }, _) in found {
            // What a stage no longer consumes stays stored, in case it is wired up again.
            if let Some((stage, topic)) = registry.stage(&stage).ok().zip(registry.by_name(&topic))
                && registry.topic(topic).subscribers.contains(&stage)
            {
                self.partitions.restore(PartitionKey { stage, topic, partition: partition.into() });
            }
        }
        Ok(())
    }
}
