//! What git has said of a mirror, and would say again. Each answer from here spares a process.

use std::collections::HashMap;

use hashlink::LruCache;

use super::Commit;

const MOST: usize = 4096;
const LONGEST_LINE: usize = 1024;
const LONGEST_MESSAGE: usize = 8 << 10;

/// It holds only until objects are deleted.
pub(super) struct Memory {
    commits: LruCache<String, Commit>,
    pub merge_bases: LruCache<Vec<String>, String>,
    /// For a commit, a ref that it is kept under, which shows that all of it is here.
    pub kept: LruCache<String, String>,
}

/// Where a commit left another's history.
pub(super) struct Fork {
    pub base: String,
    /// Its commits since, newest first.
    pub own: Vec<Commit>,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            commits: LruCache::new(MOST),
            merge_bases: LruCache::new(MOST),
            kept: LruCache::new(MOST),
        }
    }
}

impl Memory {
    pub fn commit(&mut self, id: &str) -> Option<Commit> {
        self.commits.get(id).cloned()
    }

    pub fn learn(&mut self, commit: &Commit) {
        if commit.message.len() <= LONGEST_MESSAGE && commit.parents.len() <= 2 {
            self.commits.insert(commit.id.clone(), commit.clone());
        }
    }

    /// It can tell only if neither has a merge since the fork. Otherwise it names the unknown commits, if
    /// any, at which it had to stop.
    pub fn fork(&self, head: &str, other: &str) -> Result<Fork, Vec<String>> {
        let places: HashMap<_, _> = self.line(head).zip(0..).collect();
        let met = self.line(other).find_map(|id| Some((id, *places.get(id)?)));
        // An id alone does not show that there is such a commit.
        if let Some((base, count)) = met.filter(|(base, _)| self.commits.contains_key(*base)) {
            let own = self.line(head).take(count).filter_map(|id| self.commits.peek(id).cloned());
            return Ok(Fork { base: base.to_owned(), own: own.collect() });
        }
        let ends = [head, other].into_iter().filter_map(|start| self.line(start).last());
        Err(ends.filter(|end| !self.commits.contains_key(*end)).map(str::to_owned).collect())
    }

    /// A commit and its ancestors, up to the first that is not known to have exactly one parent.
    fn line<'a>(&'a self, start: &'a str) -> impl Iterator<Item = &'a str> {
        let parent = |id: &&str| match &self.commits.peek(*id)?.parents[..] {
            [only] => Some(only.as_str()),
            _ => None,
        };
        std::iter::successors(Some(start), parent).take(LONGEST_LINE)
    }
}
