//! Asking a remote where its refs are, and sharing the answer among those who ask together.

use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use super::names::decode_text;
use super::{Mirror, Result};

pub(super) const LIST_TIMEOUT: Duration = Duration::from_secs(60);

/// However old a message is, and whatever the clocks say.
const LONGEST_SHARED: Duration = Duration::from_secs(5);

/// A build follows the listing that composed its candidate, so it usually needs none of its own.
const MAX_TAG_LISTING_AGE: Duration = Duration::from_secs(60);

/// The remote's last answer.
#[derive(Default)]
pub(super) struct Listing {
    last: Option<Answer>,
    /// The last answer and when it was requested. A push from here changes no tag, so it stays.
    for_tags: Option<(Instant, Arc<String>)>,
    /// Counts what may have changed the remote from here.
    changes: u64,
}

struct Answer {
    printed: Arc<String>,
    has_only_heads: bool,
    began: Instant,
    began_ms: i64,
}

impl Listing {
    /// Also those that are under way.
    pub fn outdate(&mut self) {
        (self.last, self.changes) = (None, self.changes + 1);
    }

    fn shared(&self, wants_only_heads: bool, since_ms: i64) -> Option<Arc<String>> {
        let last = self.last.as_ref().filter(|last| wants_only_heads || !last.has_only_heads)?;
        (last.began_ms > since_ms && last.began.elapsed() < LONGEST_SHARED)
            .then(|| last.printed.clone())
    }

    fn note(&mut self, answer: Answer, changes_before: u64) {
        if self.for_tags.as_ref().is_none_or(|(began, _)| *began < answer.began) {
            self.for_tags = Some((answer.began, answer.printed.clone()));
        }
        let is_latest = self.last.as_ref().is_none_or(|last| last.began < answer.began);
        if is_latest && self.changes == changes_before {
            self.last = Some(answer);
        }
    }
}

impl Mirror {
    pub async fn refs(&self, names: &[String]) -> Result<Vec<(String, String)>> {
        self.refs_since(names, &i64::MAX).await
    }

    pub async fn refs_since(
        &self,
        names: &[String],
        since_ms: &i64,
    ) -> Result<Vec<(String, String)>> {
        let only_heads = names.iter().all(|name| name.starts_with("refs/heads/"));
        let shared = self.listing.lock().shared(only_heads, *since_ms);
        let printed = match shared {
            Some(printed) => printed,
            None => self.list(only_heads).await?,
        };
        let is_asked = |found: &str| {
            names
                .iter()
                .any(|name| found == name || (name.ends_with('/') && found.starts_with(name)))
        };
        let refs = printed.lines().filter_map(|line| line.split_once('\t'));
        Ok(refs
            .filter(|(_, name)| is_asked(name))
            .map(|(id, name)| (name.into(), id.into()))
            .collect())
    }

    /// Returns a recent output of `ls-remote` that has the tags, among other refs.
    pub(super) async fn list_tags(&self) -> Result<Arc<String>> {
        let latest = self.listing.lock().for_tags.clone();
        match latest.filter(|(began, _)| began.elapsed() < MAX_TAG_LISTING_AGE) {
            Some((_, printed)) => Ok(printed),
            None => self.list(true).await,
        }
    }

    async fn list(&self, has_only_heads: bool) -> Result<Arc<String>> {
        let (began, changes) = (Instant::now(), self.listing.lock().changes);
        let began_ms = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
        // Only these options, and no pattern, keep a code host from sending every pull request.
        let filter = if has_only_heads { &["--heads", "--tags"][..] } else { &[] };
        let list = self.run_transport(|git, url| {
            git.args(["ls-remote", "--refs"]).args(filter).args(["--", url]).timeout(LIST_TIMEOUT)
        });
        let printed = Arc::new(decode_text(&list.await?.into_stdout()?));
        let answer = Answer { printed: printed.clone(), has_only_heads, began, began_ms };
        self.listing.lock().note(answer, changes);
        Ok(printed)
    }
}
