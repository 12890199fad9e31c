//! Answers that have an `ETag`, kept so that asking again costs the server, and its rate limit, less.
//!
//! The server is asked every time whether the answer still holds, unless the stage's request accepts an
//! older one with `cache-control: max-age=SECONDS`.

use std::time::{Duration, Instant};

use hashlink::LruCache;
use http::header::{ACCEPT, CACHE_CONTROL, IF_MODIFIED_SINCE, IF_NONE_MATCH};
use http::request::Parts;
use parking_lot::Mutex;

use super::Response;

/// For each host.
const MOST_BYTES: usize = 32 << 20;

/// About what an answer's key and headers take.
const OVERHEAD: usize = 4096;

pub(super) struct Cache(Mutex<Entries>);

struct Entries {
    answers: LruCache<String, (Instant, Response)>,
    bytes: usize,
}

impl Cache {
    pub fn new() -> Self {
        Self(Mutex::new(Entries { answers: LruCache::new_unbounded(), bytes: 0 }))
    }

    /// `None` for a request whose answer is not kept.
    pub fn key(head: &Parts) -> Option<String> {
        let is_conditional =
            [IF_NONE_MATCH, IF_MODIFIED_SINCE].iter().any(|name| head.headers.contains_key(name));
        (head.method == http::Method::GET && !is_conditional)
            .then(|| format!("{} {:?}", head.uri, head.headers.get(ACCEPT)))
    }

    /// The last answer, and whether the request accepts it as it is.
    pub fn get(&self, key: &str, head: &Parts) -> Option<(Response, bool)> {
        let (since, answer) = self.0.lock().answers.get(key)?.clone();
        let wish = head.headers.get(CACHE_CONTROL).and_then(|value| value.to_str().ok());
        let seconds = wish.and_then(|wish| wish.strip_prefix("max-age=")?.parse().ok());
        Some((answer, since.elapsed() < Duration::from_secs(seconds.unwrap_or(0))))
    }

    pub fn put(&self, key: String, answer: &Response) {
        let size = |(_, answer): (Instant, Response)| answer.body.len() + OVERHEAD;
        let Entries { answers, bytes } = &mut *self.0.lock();
        *bytes -= answers.remove(&key).map_or(0, size);
        let may_keep = !answer.header("cache-control").is_some_and(|own| own.contains("no-store"));
        if answer.status == 200 && answer.header("etag").is_some() && may_keep {
            *bytes += answer.body.len() + OVERHEAD;
            answers.insert(key, (Instant::now(), answer.clone()));
        }
        while *bytes > MOST_BYTES
            && let Some((_, oldest)) = answers.remove_lru()
        {
            *bytes -= size(oldest);
        }
    }
}

impl Response {
    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    /// With the newer headers of a `304 Not Modified`.
    pub(super) fn confirmed_by(mut self, mut newer: Self) -> Self {
        newer.headers.retain(|(name, _)| name != "content-length");
        self.headers.retain(|(name, _)| newer.header(name).is_none());
        self.headers.extend(newer.headers);
        self
    }
}
