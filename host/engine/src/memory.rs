//! Bounds what the scopes of a host keep in memory, however many there are and whatever waits for them.
//!
//! Everything that a scope keeps can be read again. While the host is over its budget, each scope is held
//! to an equal share. While too many are open, the idle ones close and the busy ones take turns.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::Notify;

/// What an open scope is given at least, which limits how many are open.
const PER_SCOPE: usize = 16 << 10;

pub(crate) struct Memory {
    budget: usize,
    bytes: AtomicUsize,
    scopes: AtomicUsize,
    /// Wakes the idle scopes, so that they close.
    pub crowded: Notify,
    closed: Notify,
}

impl Memory {
    pub fn new(budget: usize) -> Self {
        Self {
            budget,
            bytes: 0.into(),
            scopes: 0.into(),
            crowded: Notify::new(),
            closed: Notify::new(),
        }
    }

    pub fn enter(&self) {
        self.scopes.fetch_add(1, Relaxed);
        if self.is_crowded() {
            self.crowded.notify_waiters();
        }
    }

    pub fn leave(&self, bytes: usize) {
        self.bytes.fetch_sub(bytes, Relaxed);
        self.scopes.fetch_sub(1, Relaxed);
        self.closed.notify_one();
    }

    pub fn is_crowded(&self) -> bool {
        self.scopes.load(Relaxed) >= self.budget / PER_SCOPE
    }

    /// Waits until another scope may open.
    pub async fn room(&self) {
        while self.is_crowded() {
            self.crowded.notify_waiters();
            self.closed.notified().await;
        }
    }

    /// Notes what a scope holds now, and returns what it may hold.
    pub fn report(&self, before: usize, now: usize) -> usize {
        let change = now.wrapping_sub(before);
        let total = self.bytes.fetch_add(change, Relaxed).wrapping_add(change);
        let others = total.saturating_sub(now);
        self.budget.saturating_sub(others).max(self.budget / self.scopes.load(Relaxed).max(1))
    }
}
