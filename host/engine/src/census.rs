//! Counts that come quickly however much is stored.
//!
//! Counting goes through every row. While that is quick it is done on each call, and is exact. Otherwise a
//! call gets the last count and its age, and counting again takes a bounded share of the time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use stagehost_store::{Backlog, Count, Lag, Reach, Result, Rows};

use crate::Engine;
use crate::engine::Shared;

const QUICK: Duration = Duration::from_millis(40);
/// A count is made again once it is this many times as old as it took, if someone asks for it.
const WHILE_WATCHED: u32 = 10;
/// The same if nobody does, so that the first to ask need not wait.
const UNWATCHED: u32 = 50;
const BETWEEN_ROUNDS: Duration = Duration::from_secs(5);

pub struct Counted<T> {
    pub rows: Arc<Vec<T>>,
    /// Zero if it is exact.
    pub age: Duration,
}

pub(crate) struct Censuses {
    pub backlogs: Arc<Census<Backlog>>,
    pub lags: Arc<Census<Lag>>,
    pub messages: Arc<Census<Count>>,
    pub dead_letters: Arc<Census<Count>>,
}

pub(crate) struct Census<T> {
    rows: Rows,
    count: Counter<T>,
    /// By scope, and only while there are many rows.
    last: Mutex<HashMap<Option<String>, Kept<T>>>,
    /// Slow counts come one at a time, and leave the other connections free.
    turn: Arc<tokio::sync::Mutex<()>>,
}

type Counter<T> = for<'a> fn(&'a Shared, &'a Reach) -> BoxFuture<'a, Result<Vec<T>>>;

struct Kept<T> {
    rows: Arc<Vec<T>>,
    began: Instant,
    took: Duration,
    is_renewing: bool,
}

impl Default for Censuses {
    fn default() -> Self {
        let turn = Arc::default();
        Self {
            backlogs: Census::new(Rows::Waiting, &turn, |own, reach| {
                Box::pin(own.store.backlogs(reach, own.clock.now_ms()))
            }),
            lags: Census::new(Rows::Waiting, &turn, |own, reach| Box::pin(own.store.lags(reach))),
            messages: Census::new(Rows::Messages, &turn, |own, reach| {
                Box::pin(own.store.count_messages(reach))
            }),
            dead_letters: Census::new(Rows::DeadLetters, &turn, |own, reach| {
                Box::pin(own.store.count_dead_letters(reach))
            }),
        }
    }
}

impl<T: Send + Sync + 'static> Census<T> {
    fn new(rows: Rows, turn: &Arc<tokio::sync::Mutex<()>>, count: Counter<T>) -> Arc<Self> {
        Arc::new(Self { rows, count, last: Mutex::default(), turn: turn.clone() })
    }

    pub async fn get(self: &Arc<Self>, shared: &Arc<Shared>, reach: Reach) -> Result<Counted<T>> {
        let exact = |rows| Counted { rows, age: Duration::ZERO };
        if !self.has_many(shared, &reach).await? {
            return Ok(exact(Arc::new((self.count)(shared, &reach).await?)));
        }
        let took = self.last.lock().get(&reach.scope).map(|kept| kept.took);
        if took.is_some_and(|took| took < QUICK) {
            return self.count(shared, &reach).await.map(exact);
        } else if let Some(kept) = self.last.lock().get_mut(&reach.scope) {
            let age = kept.began.elapsed();
            if age > kept.took * WHILE_WATCHED && !std::mem::replace(&mut kept.is_renewing, true) {
                let (census, shared) = (self.clone(), shared.clone());
                tokio::spawn(async move { census.count_in_turn(&shared, &reach).await });
            }
            return Ok(Counted { rows: kept.rows.clone(), age });
        }
        self.count_in_turn(shared, &reach).await.map(exact)
    }

    async fn keep_warm(&self, shared: &Shared, reach: &Reach) -> Result<()> {
        let is_due = |kept: &Kept<T>| kept.began.elapsed() > kept.took * UNWATCHED;
        self.last.lock().retain(|scope, kept| scope.is_none() || !is_due(kept));
        if self.has_many(shared, reach).await? && self.last.lock().get(&None).is_none_or(is_due) {
            self.count_in_turn(shared, reach).await?;
        }
        Ok(())
    }

    async fn has_many(&self, shared: &Shared, reach: &Reach) -> Result<bool> {
        let has_many = shared.store.has_many(self.rows, reach).await?;
        if !has_many {
            self.last.lock().remove(&reach.scope);
        }
        Ok(has_many)
    }

    async fn count_in_turn(&self, shared: &Shared, reach: &Reach) -> Result<Arc<Vec<T>>> {
        let (asked, _turn) = (Instant::now(), self.turn.lock().await);
        // All who waited together share one count.
        if let Some(kept) =
            self.last.lock().get(&reach.scope).filter(|kept| kept.began + kept.took > asked)
        {
            return Ok(kept.rows.clone());
        }
        self.count(shared, reach).await
    }

    async fn count(&self, shared: &Shared, reach: &Reach) -> Result<Arc<Vec<T>>> {
        let began = Instant::now();
        let counted = (self.count)(shared, reach).await;
        let mut last = self.last.lock();
        last.remove(&reach.scope);
        let rows = Arc::new(counted?);
        let kept = Kept { rows: rows.clone(), began, took: began.elapsed(), is_renewing: false };
        last.insert(reach.scope.clone(), kept);
        Ok(rows)
    }
}

pub(crate) async fn keep_warm(engine: Arc<Engine>) {
    let shared = &engine.shared;
    let Censuses { backlogs, lags, messages, dead_letters } = &shared.censuses;
    let rounds = async {
        loop {
            tokio::time::sleep(BETWEEN_ROUNDS).await;
            // Whoever asks for a count hears of a failure.
            let reach = engine.reach(None);
            backlogs.keep_warm(shared, &reach).await.ok();
            lags.keep_warm(shared, &reach).await.ok();
            messages.keep_warm(shared, &reach).await.ok();
            dead_letters.keep_warm(shared, &reach).await.ok();
        }
    };
    shared.draining.run_until_cancelled(rounds).await;
}
