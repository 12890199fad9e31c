//! What operators read. Each read first commits what this host has in memory.

use std::time::Duration;

use stagehost_store::{Backlog, Count, Lag, Reach, Store};

use crate::clock::{millis, offset_at};
use crate::{Counted, Engine, Error};

impl Engine {
    /// For reading only: every write goes through the engine.
    pub async fn flushed_store(&self) -> Result<&Store, Error> {
        let (_gate, tenure) = self.enter().await?;
        tenure.committer.flush().await.map_err(|_| self.interrupted())?;
        Ok(&self.shared.store)
    }

    pub async fn backlogs(&self, scope: Option<&str>) -> Result<Counted<Backlog>, Error> {
        self.flushed_store().await?;
        Ok(self.shared.censuses.backlogs.get(&self.shared, self.reach(scope)).await?)
    }

    pub async fn lags(&self, scope: Option<&str>) -> Result<Counted<Lag>, Error> {
        self.flushed_store().await?;
        Ok(self.shared.censuses.lags.get(&self.shared, self.reach(scope)).await?)
    }

    pub async fn count_messages(&self, scope: Option<&str>) -> Result<Counted<Count>, Error> {
        self.flushed_store().await?;
        Ok(self.shared.censuses.messages.get(&self.shared, self.reach(scope)).await?)
    }

    pub async fn count_dead_letters(&self, scope: Option<&str>) -> Result<Counted<Count>, Error> {
        self.flushed_store().await?;
        Ok(self.shared.censuses.dead_letters.get(&self.shared, self.reach(scope)).await?)
    }

    pub fn now_ms(&self) -> i64 {
        self.shared.clock.now_ms()
    }

    /// The first offset that was given out this long ago.
    pub fn offset_before(&self, age: Duration) -> i64 {
        offset_at(self.now_ms().saturating_sub(millis(age)))
    }

    pub(crate) fn reach(&self, scope: Option<&str>) -> Reach {
        let pipelines =
            self.wiring().pipelines.iter().map(|own| own.registry.name.clone()).collect();
        Reach { pipelines, scope: scope.map(str::to_owned) }
    }
}
