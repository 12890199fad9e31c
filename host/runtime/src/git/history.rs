//! Reads commits, ancestry and diffs from a mirror.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use gix_object::bstr::ByteSlice;

use super::memory::Fork;
use super::names::{checked_id, checked_ids, decode_text};
use super::{Commit, FileChange, GitError, Mirror, Person, Result};

const COMMIT_FORMAT: &str = "--format=%H%n%T%n%P%n%an%n%ae%n%ad%n%B";

// These keep a result within a guest's memory.
const MAX_NAME_BYTES: usize = 1 << 10;
const MAX_MESSAGE_BYTES: usize = 64 << 10;
const MAX_DIFF_BYTES: usize = 8 << 20;

/// Matching more paths than this costs as much as a diff.
const MAX_PATHSPEC_COUNT: usize = 24;

impl Mirror {
    pub async fn read(&self, commit: &str) -> Result<Option<Commit>> {
        match self.read_local(commit).await? {
            None if self.fetch_shared(commit).await? => self.read_local(commit).await,
            found => Ok(found),
        }
    }

    pub(super) async fn read_local(&self, commit: &str) -> Result<Option<Commit>> {
        if let Some(cached) = self.memory.lock().commit(commit) {
            return Ok(Some(cached));
        }
        let found = self.read_existing(&[checked_id(commit)?]).await?;
        // The id of a tag would give the commit behind it.
        let found = found.into_iter().find(|found| found.id == commit);
        if found.is_none() && self.is_fetched(commit) {
            // It fails if the object is lost, and succeeds if it is not a commit.
            self.git(["cat-file", "-e", commit]).output().await?;
        }
        Ok(found)
    }

    /// Reads those of `commits` that exist, with one process, and caches them.
    pub(super) async fn read_existing(&self, commits: &[&str]) -> Result<Vec<Commit>> {
        self.log(&["--no-walk", "--ignore-missing"], commits, &[]).await
    }

    pub async fn commits(
        &self,
        head: &str,
        excluded: &[String],
        limit: &u32,
    ) -> Result<Vec<Commit>> {
        if let Some(Fork { own, .. }) = self.find_fork(head, excluded).await {
            return Ok(own.into_iter().take(*limit as usize).rev().collect());
        }
        let options = ["--topo-order", "--reverse", &format!("--max-count={limit}")];
        self.log(&options, &[checked_id(head)?], &checked_ids(excluded)?).await
    }

    async fn log(
        &self,
        options: &[&str],
        heads: &[&str],
        excluded: &[&str],
    ) -> Result<Vec<Commit>> {
        let log = self.git(["log", "-z", "--date=raw", COMMIT_FORMAT]).args(options);
        let log = log
            .args(["--stdin"])
            .input(format_revisions(heads, excluded))
            .read_output_text()
            .await?;
        let commits: Option<Vec<_>> = log.split_terminator('\0').map(parse_commit).collect();
        let commits = commits.ok_or(GitError::UnexpectedOutput { subcommand: "log" })?;
        let mut memory = self.memory.lock();
        commits.iter().for_each(|commit| memory.learn(commit));
        Ok(commits)
    }

    /// A queue asks this repeatedly about the same range of history, so that range is read once.
    async fn find_fork(&self, head: &str, others: &[String]) -> Option<Fork> {
        let [other] = others else { return None };
        let uncached = match self.memory.lock().fork(head, other) {
            Err(uncached) if !uncached.is_empty() => uncached,
            cached => return cached.ok(),
        };
        let options = ["--first-parent", "--max-count=128"];
        self.log(&options, &checked_ids(&uncached).ok()?, &[]).await.ok()?;
        self.memory.lock().fork(head, other).ok()
    }

    pub async fn merge_base(&self, commit: &str, others: &[String]) -> Result<Option<String>> {
        let git = self.git(["merge-base", checked_id(commit)?]).args(checked_ids(others)?);
        let cache_key = [&[commit.to_owned()], others].concat();
        if let Some(cached) = self.memory.lock().merge_bases.get(&cache_key) {
            return Ok(Some(cached.clone()));
        }
        if let Some(Fork { base, .. }) = self.find_fork(commit, others).await {
            return Ok(Some(base));
        }
        let finished = git.finish().await?;
        if finished.code == Some(1) && finished.stderr.is_empty() {
            return Ok(None);
        }
        let base = decode_text(finished.into_stdout()?.trim_ascii());
        self.memory.lock().merge_bases.insert(cache_key, base.clone());
        Ok(Some(base))
    }

    pub async fn find_ancestors(&self, commit: &str, candidates: &[String]) -> Result<Vec<String>> {
        let mut ancestors = HashSet::new();
        let mut undecided = Vec::new();
        for candidate in checked_ids(candidates)? {
            match self.memory.lock().fork(candidate, commit) {
                Ok(Fork { base, .. }) => ancestors.extend((base == candidate).then_some(base)),
                Err(_) => undecided.push(candidate),
            }
        }
        if !undecided.is_empty() {
            let existing = self.read_existing(&undecided).await?;
            let existing: Vec<_> = existing.iter().map(|found| found.id.as_str()).collect();
            let revisions = format_revisions(&existing, &[checked_id(commit)?]);
            let unreachable =
                self.git(["rev-list", "--stdin"]).input(revisions).read_output_text().await?;
            let unreachable: HashSet<_> = unreachable.lines().collect();
            let reachable = existing.into_iter().filter(|id| !unreachable.contains(id));
            ancestors.extend(reachable.map(str::to_owned));
        }
        Ok(candidates.iter().filter(|id| ancestors.contains(*id)).cloned().collect())
    }

    pub async fn diff(&self, old: &str, new: &str) -> Result<Option<Vec<FileChange>>> {
        let args = ["diff-tree", "-r", "-z", "-M", "--numstat", checked_id(old)?, checked_id(new)?];
        let numstat = self.git(args).output().await?;
        if numstat.len() > MAX_DIFF_BYTES {
            return Ok(None);
        }
        let mut fields = numstat.split_str(b"\0").map(decode_text);
        Ok(Some(std::iter::from_fn(|| parse_file_change(&mut fields)).collect()))
    }

    pub async fn copied(&self, head: &str, branch: &str) -> Result<Vec<String>> {
        if !self.may_share_paths(checked_id(head)?, checked_id(branch)?).await? {
            return Ok(Vec::new());
        }
        let cherry = self.git(["cherry", branch, head]).read_output_text().await?;
        Ok(cherry.lines().filter_map(|line| line.strip_prefix("- ")).map(str::to_owned).collect())
    }

    /// Returns false if no commit of `branch` changes a path that a commit of `head` changes. In a large
    /// tree this is several times faster than `git cherry`, which diffs every commit of `branch`.
    async fn may_share_paths(&self, head: &str, branch: &str) -> Result<bool> {
        let log = self.git(["log", "-z", "--format=", "--name-only", "--no-renames"]);
        let names = log.args([head, "--not", branch]).output().await?;
        let paths: HashSet<_> = names.split_str(b"\0").filter(|path| !path.is_empty()).collect();
        if !(1..=MAX_PATHSPEC_COUNT).contains(&paths.len()) {
            return Ok(true);
        }
        let search =
            self.git(["--literal-pathspecs", "rev-list", "--max-count=1", "--full-history"]);
        let search = search.args(["--no-merges", branch, "--not", head, "--"]);
        // Git fails on a path that no checkout could have, such as `../a`.
        let finished = search.args(paths.into_iter().map(OsStr::from_bytes)).finish().await?;
        Ok(finished.code != Some(0) || !finished.stdout.is_empty())
    }
}

/// The input of `--stdin`, which has no limit on the number of revisions.
fn format_revisions(heads: &[&str], excluded: &[&str]) -> String {
    let heads = heads.iter().map(|id| format!("{id}\n"));
    heads.chain(excluded.iter().map(|id| format!("^{id}\n"))).collect()
}

fn parse_file_change(fields: &mut impl Iterator<Item = String>) -> Option<FileChange> {
    let entry = fields.next()?;
    let mut columns = entry.splitn(3, '\t');
    // The counts of a binary file are `-`.
    let added = columns.next()?.parse().unwrap_or(0);
    let deleted = columns.next()?.parse().unwrap_or(0);
    // A rename has no path here, and two fields after it.
    let (old_path, path) = match columns.next()? {
        "" => (Some(fields.next()?), fields.next()?),
        path => (None, path.to_owned()),
    };
    Some(FileChange { path, old_path, added, deleted })
}

/// Parses one commit in [`COMMIT_FORMAT`].
fn parse_commit(entry: &str) -> Option<Commit> {
    let mut lines = entry.splitn(7, '\n').map(str::to_owned);
    Some(truncate_commit(Commit {
        id: lines.next()?,
        tree: lines.next()?,
        parents: lines.next()?.split_whitespace().map(str::to_owned).collect(),
        author: Person { name: lines.next()?, email: lines.next()?, date: lines.next() },
        message: lines.next()?,
    }))
}

pub(super) fn truncate_commit(mut commit: Commit) -> Commit {
    let truncate = |text: &mut String, limit| text.truncate(text.floor_char_boundary(limit));
    truncate(&mut commit.author.name, MAX_NAME_BYTES);
    truncate(&mut commit.author.email, MAX_NAME_BYTES);
    truncate(&mut commit.message, MAX_MESSAGE_BYTES);
    commit
}

#[cfg(test)]
mod tests {
    use super::super::Remote;
    use super::super::memory::Memory;
    use super::*;

    const EMPTY_TREE: &str = "4b825dc642cb6eb9a060e54bf8d69288fbee4904";

    /// On random histories, results from the cache equal those from git.
    #[tokio::test]
    async fn cached_history_agrees_with_git() {
        let directory = tempfile::tempdir().unwrap();
        let mirror = Mirror::open(directory.path(), Remote::default()).await;
        mirror.create_if_missing().await.unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let mut ids = Vec::new();
        for number in 0..60 {
            let parent_count = [0, 2].get(random.usize(..24)).map_or(1, |count| *count);
            let parents = random.choose_multiple(ids.iter().rev().take(5).cloned(), parent_count);
            let person = Person {
                name: format!("<é> {number} "),
                email: "a@example.com".into(),
                date: Some(format!("{number} -0130")),
            };
            let message = ["", "\n\nodd\n\n", "plain\n"][number % 3];
            ids.push(mirror.write(EMPTY_TREE, &parents, &person, &person, message).await.unwrap());
        }
        let uncached = Mirror::open(directory.path(), Remote::default()).await;
        let missing = "1".repeat(40);
        let mut cache_hit_count = 0;
        for _ in 0..60 {
            let [head, other] = [(); 2].map(|()| &ids[random.usize(..ids.len())]);
            let once = [other.clone()];
            // With two commits to compare with, git is asked.
            let twice = [other.clone(), other.clone()];
            let query = async |mirror: &Mirror, others: &[String]| {
                let commits = mirror.commits(head, others, &3).await.unwrap();
                (mirror.merge_base(head, others).await.unwrap(), format!("{commits:?}"))
            };
            let expected = query(&uncached, &twice).await;
            assert_eq!(query(&mirror, &once).await, expected);
            *uncached.memory.lock() = Memory::default();
            assert_eq!(query(&uncached, &once).await, expected);
            cache_hit_count += u32::from(mirror.find_fork(head, &once).await.is_some());

            let ancestors = mirror.find_ancestors(other, &[missing.clone(), head.clone()]).await;
            let expected_ancestor = expected.0.filter(|base| base == head);
            assert_eq!(ancestors.unwrap(), Vec::from_iter(expected_ancestor));
        }
        assert!((10..60).contains(&cache_hit_count), "{cache_hit_count} cache hits");
        assert!(mirror.merge_base(&missing, std::slice::from_ref(&missing)).await.is_err());
        assert!(mirror.keep("a", &Some(missing)).await.is_err());
        let deleted = &ids[59];
        let object = directory.path().join("objects").join(&deleted[..2]).join(&deleted[2..]);
        std::fs::remove_file(object).unwrap();
        assert!(mirror.keep("a", &Some(deleted.clone())).await.is_err());
        for name in ["a//b", "a/.b", "a.lock", "a.", "a@{b", "../a", ""] {
            assert!(mirror.keep(name, &Some(ids[0].clone())).await.is_err(), "{name}");
        }
    }
}
