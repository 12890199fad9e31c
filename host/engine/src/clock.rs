//! Time and offsets, neither of which runs backwards.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use stagehost_store::MOST_HOSTS;

#[derive(Default)]
pub(crate) struct Clock {
    latest_ms: AtomicI64,
    /// The last offset, without its seat.
    last_count: AtomicI64,
    seat: AtomicI64,
}

impl Clock {
    pub fn now_ms(&self) -> i64 {
        let now = millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default());
        self.latest_ms.fetch_max(now, Relaxed).max(now)
    }

    /// The first time that is sure to be `delay` from now, though the clock counts whole milliseconds.
    pub fn after(&self, delay: Duration) -> i64 {
        if delay.is_zero() {
            0
        } else {
            self.now_ms().saturating_add(millis(delay)).saturating_add(1)
        }
    }

    /// It holds the time in microseconds, so none comes again even after retention has emptied the store
    /// or a backup is restored, and then this host's seat, so no other host gives out the same.
    pub fn offset(&self) -> i64 {
        self.last_count.fetch_max(self.latest_ms.load(Relaxed) * 1000, Relaxed);
        (self.last_count.fetch_add(1, Relaxed) + 1) * MOST_HOSTS + self.seat.load(Relaxed)
    }

    pub fn take_seat(&self, seat: i64) {
        self.seat.store(seat, Relaxed);
    }

    /// A shard's last owner may have had a clock that is ahead.
    pub fn skip_to(&self, offset: i64) {
        self.last_count.fetch_max(offset / MOST_HOSTS, Relaxed);
    }
}

/// When an offset was given out, in Unix milliseconds.
pub fn time_of(offset: i64) -> i64 {
    offset / MOST_HOSTS / 1000
}

/// The first offset of a time.
pub(crate) fn offset_at(at_ms: i64) -> i64 {
    at_ms.max(0).saturating_mul(MOST_HOSTS * 1000)
}

pub(crate) fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}
