//! Keeps the remote's tags in a mirror, for checkouts.
//!
//! They are the mirror's only packed refs. That one file keeps their objects from `git gc`, says which have
//! been fetched, and is what a checkout needs.

use std::collections::{BTreeSet, HashSet};

use super::names::{checked_id, checked_ref};
use super::{Mirror, Result};

const PACKED_REFS: &str = "packed-refs";

/// What fits a command line.
const MAX_IDS_PER_FETCH: usize = 2000;

impl Mirror {
    /// Fetches the tags that are new, and returns all of the remote's in the format of `packed-refs`.
    pub(crate) async fn update_tags(&self) -> Result<String> {
        let stored =
            tokio::fs::read_to_string(self.path.join(PACKED_REFS)).await.unwrap_or_default();
        let listing = self.list_tags().await?;
        let tags: Vec<_> = listing.lines().filter_map(parse_tag).collect();
        let packed: String = tags.iter().map(|(id, name)| format!("{id} {name}\n")).collect();
        if packed == stored {
            return Ok(packed);
        }
        let fetched: HashSet<_> = stored.lines().filter_map(parse_tag).map(|(id, _)| id).collect();
        let missing: BTreeSet<_> =
            tags.iter().map(|(id, _)| *id).filter(|id| !fetched.contains(id)).collect();
        for ids in Vec::from_iter(missing).chunks(MAX_IDS_PER_FETCH) {
            if !self.run_monitored(self.fetch_refspecs(ids)).await? {
                // A tag has moved since the listing. The next build fetches it.
                return Ok(stored);
            }
        }
        self.write_file(PACKED_REFS, packed.clone().into()).await?;
        Ok(packed)
    }
}

/// Returns the object id and the ref name on a line of `ls-remote` or of `packed-refs`.
fn parse_tag(line: &str) -> Option<(&str, &str)> {
    let (id, name) =
        line.split_once([' ', '\t']).filter(|(_, name)| name.starts_with("refs/tags/"))?;
    Some((checked_id(id).ok()?, checked_ref(name).ok()?))
}
