//! An ordered view of a stored key space, laid over with writes that may not be committed yet.
//!
//! It remembers the ranges in which it knows every key. A scope has one writer, so such a range
//! stays true, and both scans and lookups of missing keys are answered without the database.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};

/// Roughly what the map spends on an entry.
const ENTRY_OVERHEAD: usize = 96;

pub(crate) struct Cache<V> {
    /// `None` marks a deletion outside the known ranges, where the database may still have the key.
    entries: BTreeMap<String, Option<V>>,
    /// Each range's first key and its end, exclusive, or `None` for no end. They never touch.
    known: BTreeMap<String, Option<String>>,
    bytes: usize,
}

pub(crate) trait Weigh {
    fn weight(&self) -> usize;
}

/// The database has to be read from this key on, and the rows given to [`Cache::load`].
#[derive(Debug)]
pub(crate) struct Miss(pub String);

impl<V> Default for Cache<V> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), known: BTreeMap::new(), bytes: 0 }
    }
}

impl<V: Clone + Weigh> Cache<V> {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn get(&self, key: &str) -> Result<Option<V>, Miss> {
        match self.entries.get(key) {
            Some(value) => Ok(value.clone()),
            None => self.known_end(key).map(|_| None).ok_or_else(|| Miss(key.to_owned())),
        }
    }

    /// Up to `limit` entries with the prefix, from `start` on, which must not be below the prefix.
    pub fn scan(&self, prefix: &str, start: &str, limit: usize) -> Result<Vec<(String, V)>, Miss> {
        let end = self.known_end(start).ok_or_else(|| Miss(start.to_owned()))?;
        let range =
            self.entries.range::<str, _>((Included(start), end.map_or(Unbounded, Excluded)));
        let entries = range.take_while(|(key, _)| key.starts_with(prefix));
        let found: Vec<_> = entries
            .filter_map(|(key, value)| Some((key.clone(), value.clone()?)))
            .take(limit)
            .collect();
        match end {
            Some(end) if found.len() < limit && end.starts_with(prefix) => {
                Err(Miss(end.to_owned()))
            }
            _ => Ok(found),
        }
    }

    pub fn set(&mut self, key: String, value: Option<V>) {
        let weight =
            |value: &Option<V>| ENTRY_OVERHEAD + key.len() + value.as_ref().map_or(0, V::weight);
        self.bytes -= self.entries.remove(&key).as_ref().map_or(0, weight);
        if value.is_some() || self.known_end(&key).is_none() {
            self.bytes += weight(&value);
            self.entries.insert(key, value);
        }
    }

    /// Takes the stored rows from `start` on. `is_last` says that there are no more after them.
    pub fn load(&mut self, start: String, rows: Vec<(String, V)>, is_last: bool) {
        // No key holds NUL, so this is the very next key after the last row's.
        let end = rows.last().filter(|_| !is_last).map(|(key, _)| format!("{key}\u{1}"));
        for (key, value) in rows {
            // What memory already knows is newer.
            if self.get(&key).is_err() {
                self.set(key, Some(value));
            }
        }
        self.know(start, end);
    }

    /// Notes that it has every key from `start` up to `end`.
    pub fn know(&mut self, mut start: String, mut end: Option<String>) {
        let range = (Included(start.as_str()), end.as_deref().map_or(Unbounded, Excluded));
        let deleted = self.entries.range::<str, _>(range).filter(|(_, value)| value.is_none());
        let deleted: Vec<String> = deleted.map(|(key, _)| key.clone()).collect();

        let upto = (Unbounded, end.as_deref().map_or(Unbounded, Included));
        let touching = self.known.range::<str, _>(upto).rev();
        let touching =
            touching.take_while(|(_, other)| other.as_ref().is_none_or(|other| *other >= start));
        for other_start in touching.map(|(first, _)| first.clone()).collect::<Vec<_>>() {
            let other_end = self.known.remove(&other_start).flatten();
            end = end.zip(other_end).map(|(end, other)| end.max(other));
            start = start.min(other_start);
        }
        self.bytes += ENTRY_OVERHEAD + 2 * start.len();
        self.known.insert(start, end);
        deleted.into_iter().for_each(|key| self.set(key, None));
    }

    /// Where the known range that holds `key` ends, if there is one.
    fn known_end(&self, key: &str) -> Option<Option<&str>> {
        let (_, end) = self.known.range::<str, _>((Unbounded, Included(key))).next_back()?;
        end.as_deref().is_none_or(|end| key < end).then_some(end.as_deref())
    }
}

impl Weigh for i64 {
    fn weight(&self) -> usize {
        0
    }
}

impl Weigh for std::sync::Arc<str> {
    fn weight(&self) -> usize {
        self.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Random reads and writes against a database that lags behind, compared with a plain map.
    #[test]
    fn reads_as_the_latest_writes_do() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut cache = Cache::<i64>::default();
            let (mut stored, mut latest) = (BTreeMap::new(), BTreeMap::<String, i64>::new());
            for step in 0..200 {
                let mut key = |longest| {
                    (0..random.usize(..=longest)).map(|_| random.char('a'..='c')).collect()
                };
                let (prefix, key): (String, String) = (key(2), key(3));
                let page = random.usize(1..4);
                let load = |cache: &mut Cache<i64>, Miss(start)| {
                    let rows = BTreeMap::range(&stored, start.clone()..).take(page);
                    let rows: Vec<(String, i64)> =
                        rows.map(|(key, value)| (String::clone(key), *value)).collect();
                    let is_last = rows.len() < page;
                    cache.load(start, rows, is_last);
                };
                match random.u8(..20) {
                    0..6 => {
                        latest.insert(key.clone(), step);
                        cache.set(key, Some(step));
                    }
                    6..9 => {
                        latest.remove(&key);
                        cache.set(key, None);
                    }
                    9..13 => {
                        if let Err(miss) = cache.get(&key) {
                            load(&mut cache, miss);
                        }
                        assert_eq!(
                            cache.get(&key).unwrap(),
                            latest.get(&key).copied(),
                            "seed {seed}"
                        );
                    }
                    13..18 => {
                        let (start, limit) = (key.max(prefix.clone()), random.usize(1..8));
                        while let Err(miss) = cache.scan(&prefix, &start, limit) {
                            load(&mut cache, miss);
                        }
                        let expected = latest
                            .range(start.clone()..)
                            .filter(|(key, _)| key.starts_with(&prefix));
                        let expected: Vec<_> = expected
                            .take(limit)
                            .map(|(key, value)| (key.clone(), *value))
                            .collect();
                        assert_eq!(
                            cache.scan(&prefix, &start, limit).unwrap(),
                            expected,
                            "seed {seed}"
                        );
                    }
                    18 => stored = latest.clone(),
                    _ => (stored, cache) = (latest.clone(), Cache::default()),
                }
            }
        }
    }
}
