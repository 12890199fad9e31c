//! Finds the scopes that have work in the database and are not open: those of a newly leased shard,
//! those that gave way to others, and those whose nudge from another host was lost.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use stagehost_store::{Holding, ScopeId};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::Pipeline;
use crate::scope::Mail;
use crate::tenure::{Halt, Tenure};

/// How often inboxes are looked at, if other hosts can write to them.
const POLL: Duration = Duration::from_secs(1);

/// The longest that a scope which gave way is left alone.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(crate) struct Discovery {
    due: Mutex<Option<Instant>>,
    changed: Notify,
}

impl Discovery {
    pub fn search_at(&self, time: Instant) {
        let mut due = self.due.lock();
        if due.is_none_or(|due| time < due) {
            *due = Some(time);
            self.changed.notify_one();
        }
    }

    pub fn is_due_later(&self) -> bool {
        self.due.lock().is_some()
    }
}

impl Tenure {
    pub(crate) async fn discover(self: Arc<Self>) -> Result<(), Halt> {
        self.draining.run_until_cancelled(self.keep_searching()).await.unwrap_or(Ok(()))
    }

    async fn keep_searching(self: &Arc<Self>) -> Result<(), Halt> {
        let poll = if self.shared.store.is_shared { POLL } else { LONGEST_WAIT };
        let mut next_poll = Instant::now() + poll;
        loop {
            let due = self.discovery.due.lock().map_or(next_poll, |due| due.min(next_poll));
            tokio::select! {
                () = self.discovery.changed.notified() => continue,
                () = sleep_until(due) => {}
            }
            let started = Instant::now();
            let is_full = self.discovery.due.lock().take_if(|due| *due <= started).is_some();
            for pipeline in self.wiring.running() {
                self.search(pipeline, Holding::Inbox).await?;
                if is_full {
                    self.search(pipeline, Holding::Deliveries).await?;
                }
                if is_full && !pipeline.registry.periodic.is_empty() {
                    let declared = pipeline.settings.declared_scopes();
                    let ticking =
                        declared.filter(|own| pipeline.settings_if_ticking(own).is_some());
                    self.open_all(pipeline, ticking.map(str::to_owned).collect()).await;
                    self.search(pipeline, Holding::State).await?;
                }
            }
            next_poll = Instant::now() + poll.max((started.elapsed() * 10).min(POLL * 30));
        }
    }

    async fn search(self: &Arc<Self>, pipeline: &Pipeline, with: Holding) -> Result<(), Halt> {
        let mut position = Some(String::new());
        while let Some(after) = position {
            let page = self.shared.store.scopes(&pipeline.registry.name, with, &after).await?;
            position = page.rows.last().filter(|_| !page.is_last).cloned();
            self.open_all(pipeline, page.rows).await;
        }
        Ok(())
    }

    async fn open_all(self: &Arc<Self>, pipeline: &Pipeline, scopes: Vec<String>) {
        for scope in scopes {
            let id = ScopeId { pipeline: pipeline.registry.name.clone(), scope: scope.into() };
            if let Some(shard) =
                self.shard_of(&id).filter(|own| !own.send_if_open(&id, Mail::Inbox))
            {
                self.memory.room().await;
                shard.send(self, &id, Mail::Inbox);
            }
        }
    }
}
