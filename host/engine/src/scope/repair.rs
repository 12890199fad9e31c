//! Changes to what is stored that no stage makes: an operator's repairs, and the expiry of state.
//!
//! Each commits the scope's memory, and then reads the store as the only writer. A repair ends by forgetting
//! the partitions that it touched, so that a delivery under way in one runs again, as after a crash.

use std::collections::HashSet;
use std::sync::Arc;

use stagehost_contract::{FAILED_IN_BRIDGE, FAILED_IN_ROUTING, TopicId, json};
use stagehost_store::{Change, Message, Place, Selection};

use super::Scope;
use super::partitions::PartitionKey;
use crate::Error;
use crate::bridge::reminder;
use crate::cache::Cache;
use crate::tenure::Halt;

/// The messages of one commit.
const STEP: u32 = 2048;

#[derive(Clone)]
pub enum Repair {
    Purge,
    /// Gives each dead letter back to whatever failed on it, at the end of its partition.
    Requeue,
    /// Has this stage handle the messages again.
    Rewind(String),
}

#[derive(Default)]
pub struct Repaired {
    pub count: u64,
    /// The offsets of the dead letters that stay, each with why.
    pub skipped: Vec<(i64, String)>,
}

impl Scope {
    pub(super) async fn repair(
        &mut self,
        mut selection: Selection,
        repair: Repair,
    ) -> Result<Result<Repaired, Error>, Halt> {
        let (registry, mut repaired) = (self.pipeline.registry.clone(), Repaired::default());
        let rewound = match &repair {
            Repair::Rewind(name) => match registry.stage(name) {
                Ok(stage) => Some(stage),
                Err(why) => return Ok(Err(Error::NotFound(why))),
            },
            _ => None,
        };
        // Backwards, so that a crash in the middle of a rewind leaves no gap.
        selection.newest_first = rewound.is_some();
        loop {
            self.tenure.committer.wait_for(self.ticket).await?;
            let (mut changes, mut touched) = (Vec::new(), HashSet::new());
            let mut touch = |topic: &str, partition: &str| {
                let Some(topic) = registry.by_name(topic) else { return };
                let stages = registry.topic(topic).subscribers.iter().copied();
                let stages = stages.filter(|stage| rewound.is_none_or(|own| own == *stage));
                touched.extend(stages.map(|stage| PartitionKey {
                    stage,
                    topic,
                    partition: partition.into(),
                }));
            };
            let mut last = None;
            if matches!(repair, Repair::Requeue) {
                for (_, letter) in self.shared.store.messages(&selection, STEP).await?.rows {
                    let (offset, topic, partition) =
                        (letter.offset, letter.topic.clone(), letter.partition.clone());
                    match self.requeue(letter, &mut changes).await? {
                        Ok(()) => {
                            touch(&topic, &partition);
                            changes.push(Change::Remove { offset });
                            repaired.count += 1;
                        }
                        Err(why) => repaired.skipped.push((offset, why)),
                    }
                    last = Some(offset);
                }
            } else {
                for Place { offset, topic, partition, .. } in
                    self.shared.store.places(&selection, STEP).await?.rows
                {
                    touch(&topic, &partition);
                    let again = |stage: usize| Change::Rewind {
                        stage: registry.stages[stage].name.clone(),
                        offset,
                    };
                    changes.push(rewound.map_or(Change::Remove { offset }, again));
                    (last, repaired.count) = (Some(offset), repaired.count + 1);
                }
            }
            match last {
                None => return Ok(Ok(repaired)),
                Some(last) if selection.newest_first => selection.before_offset = last,
                Some(last) => selection.after_offset = last,
            }
            self.submit(changes, None).await?;
            self.tenure.committer.wait_for(self.ticket).await?;
            self.ids = Cache::default();
            self.partitions.forget(&touched);
            self.drop_void_jobs();
        }
    }

    async fn requeue(
        &mut self,
        letter: Message,
        changes: &mut Vec<Change>,
    ) -> Result<Result<(), String>, Halt> {
        let registry = self.pipeline.registry.clone();
        let Some(source) = registry.by_name(&letter.topic).map(|own| registry.topic(own).source)
        else {
            return Ok(Err("its topic is gone".to_owned()));
        };
        let (topic, failed_in) = (registry.topic(source), letter.failed_in().unwrap_or_default());
        let message = Message { topic: topic.name.clone(), failure: None, ..letter };
        let payload = match json::decode_payload(&topic.message, message.payload.as_bytes()) {
            Ok(payload) => Some(Arc::new(payload)),
            Err(error) => return Ok(Err(format!("its payload is {error}"))),
        };
        if let Some(name) = failed_in.strip_prefix(FAILED_IN_BRIDGE) {
            // A bridge keeps what it cannot read as bytes.
            let is_whole = json::decode_request(&topic.message, message.payload.as_bytes()).is_ok();
            let Some(class) = topic.bridges.iter().find(|own| ***own == *name && is_whole) else {
                return Ok(Err(format!("`{name}` cannot take it back; publish a corrected one")));
            };
            let made = reminder(&self.tenure, class, &self.id, topic, &message);
            return Ok(made.map(|own| changes.push(Change::Remind(Arc::new(own)))));
        }
        match self.reader(&failed_in, source) {
            Some(stage) => self.append_anew(source, message, payload, &[stage], changes),
            None if failed_in == FAILED_IN_ROUTING && topic.unmatched.is_none() => {
                self.admit(source, message, payload, changes).await?;
            }
            None => return Ok(Err(format!("`{failed_in}` does not take `{}`", topic.key))),
        }
        Ok(Ok(()))
    }

    /// The stage of this name, or the one that it stands before, if that reads the topic.
    fn reader(&self, name: &str, topic: TopicId) -> Option<usize> {
        let registry = &self.pipeline.registry;
        let own = &registry.stages[registry.stage(name).ok()?];
        let stage = registry.stage(own.position_holder()).ok()?;
        registry.topic(topic).subscribers.contains(&stage).then_some(stage)
    }

    /// Some of the keys may have been written since they were found.
    pub(super) async fn expire(
        &mut self,
        [first, last]: [String; 2],
        cutoff_ms: i64,
    ) -> Result<(), Halt> {
        self.tenure.committer.wait_for(self.ticket).await?;
        let keys = self.shared.store.old_keys(&self.id, [&first, &last], cutoff_ms).await?.rows;
        let mut changes = Vec::new();
        self.write(keys.into_iter().map(|key| (key, None)).collect(), &mut changes);
        self.submit(changes, None).await
    }
}
