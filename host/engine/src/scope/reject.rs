//! Retries and dead letters, and holding a stage that rejects message after message.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use stagehost_runtime::Rejection;
use stagehost_store::{Change, Message, Recorded};

use super::Scope;
use super::job::Turn;
use crate::message::{self, FailureRecord, clip};
use crate::state::RESERVED;
use crate::tenure::Halt;

/// How often a held stage is tried again, in case it has mended by itself.
const WHILE_HELD: Duration = Duration::from_secs(30);

impl Scope {
    pub(super) async fn reject(
        &mut self,
        turn: Turn,
        rejection: Rejection,
        recording: Option<Recorded>,
    ) -> Result<(), Halt> {
        let (registry, tally) =
            (self.pipeline.registry.clone(), self.pipeline.slots()[turn.stage].tally.clone());
        let (topic, stage) = (registry.topic(turn.key.topic), &registry.stages[turn.stage]);
        let (name, attempt, reason) =
            (&*stage.name, turn.delivery.wait.failures.saturating_add(1), clip(&rejection.reason));
        // A dead letter has nowhere further to go, so every rejection of one is retried.
        let may_retry = rejection.retry || topic.dead_letters.is_none();
        if let Some(backoff) = topic.retry.after(attempt).filter(|_| may_retry) {
            tracing::warn!(
                scope = &*self.id.scope,
                stage = name,
                attempt,
                reason,
                "a delivery failed and will be retried"
            );
            return self.postpone(turn, attempt, backoff, &reason, Vec::new()).await;
        }

        let in_scope = self.rejections.get(&turn.stage).copied().unwrap_or(0);
        let most = stage.manifest.most_rejections;
        if in_scope.max(tally.rejections.load(Relaxed)) >= most {
            tally.is_held.store(true, Relaxed);
            tracing::error!(
                scope = &*self.id.scope,
                stage = name,
                reason,
                "a stage keeps rejecting messages, and is held"
            );
            let fix = format!("deploy a fix, or let it go on with `stagehost stage resume {name}`");
            let reason = format!(
                "held after {most} dead letters in a row; {fix}. The next would be for: {reason}"
            );
            return self.postpone(turn, attempt, WHILE_HELD, &reason, Vec::new()).await;
        }
        tally.rejections.fetch_add(1, Relaxed);
        let mut changes = Vec::new();
        self.set_rejections(turn.stage, in_scope + 1, &mut changes);
        let offset = self.dead_letter(&turn, rejection, true, &mut changes);
        let kept = recording.zip(offset).map(|(recorded, offset)| Recorded {
            is_dead_letter: true,
            offset,
            ..recorded
        });
        changes.extend(kept.map(Change::Record));
        self.close(turn, changes).await
    }

    /// Keeps an undecodable message for the operator. No stage could be handed it.
    pub(super) async fn set_aside(&mut self, turn: Turn, reason: String) -> Result<(), Halt> {
        let mut changes = Vec::new();
        self.dead_letter(&turn, message::retry(reason), false, &mut changes);
        self.close(turn, changes).await
    }

    /// Returns the dead letter's offset, unless the message is one already.
    fn dead_letter(
        &mut self,
        turn: &Turn,
        rejection: Rejection,
        is_delivered: bool,
        changes: &mut Vec<Change>,
    ) -> Option<i64> {
        let registry = self.pipeline.registry.clone();
        let (topic, stage) = (registry.topic(turn.key.topic), &*registry.stages[turn.stage].name);
        let reason = clip(&rejection.reason);
        tracing::error!(
            scope = &*self.id.scope,
            stage,
            topic = topic.key,
            reason,
            "a message is dead-lettered"
        );
        let dead_letters = topic.dead_letters?;
        let (attempts, now_ms) =
            (turn.delivery.wait.failures.saturating_add(1), self.shared.clock.now_ms());
        let message = Message {
            topic: registry.topic(dead_letters).name.clone(),
            failure: Some(FailureRecord::write(stage, &topic.key, attempts, now_ms, rejection)),
            ..Arc::unwrap_or_clone(turn.delivery.message.clone())
        };
        let readers =
            if is_delivered { &registry.topic(dead_letters).subscribers[..] } else { &[] };
        Some(self.append(dead_letters, message, None, readers, changes))
    }

    /// The count is stored, or each restart would let as many again through.
    pub(super) async fn restore_rejections(&mut self) -> Result<(), Halt> {
        let prefix = format!("{RESERVED}rejections/");
        let stored = self.state.scan(&prefix, &prefix, usize::MAX).await?;
        for (key, value) in stored.into_iter().flatten() {
            let stage = self.pipeline.registry.stage(&key[prefix.len()..]).ok();
            // The stage may have been resumed while the scope was closed.
            if let Some((stage, (count, at_ms))) =
                stage.zip(serde_json::from_str::<(u32, i64)>(&value).ok())
            {
                let is_forgiven =
                    at_ms < self.pipeline.slots()[stage].tally.hurried_at_ms.load(Relaxed);
                self.rejections.insert(stage, if is_forgiven { 0 } else { count });
            }
        }
        Ok(())
    }

    pub(super) fn clear_rejections(&mut self, stage: usize, changes: &mut Vec<Change>) {
        let tally = &self.pipeline.slots()[stage].tally;
        if tally.rejections.load(Relaxed) > 0 {
            tally.forgive();
        }
        if self.rejections.contains_key(&stage) {
            self.set_rejections(stage, 0, changes);
        }
    }

    fn set_rejections(&mut self, stage: usize, count: u32, changes: &mut Vec<Change>) {
        self.rejections.insert(stage, count);
        self.rejections.retain(|_, count| *count > 0);
        let key = format!("{RESERVED}rejections/{}", self.pipeline.registry.stages[stage].name);
        self.write(
            [(
                key,
                (count > 0).then(|| format!("[{count},{}]", self.shared.clock.now_ms()).into()),
            )]
            .into(),
            changes,
        );
    }
}
