//! Git LFS. Its files are fetched into the mirror, from the remote's own store: a commit's `.lfsconfig`
//! is never read, since it could send the credentials elsewhere.

use super::fetching::FETCH_TIMEOUT;
use super::names::checked_id;
use super::{Mirror, Result};

/// How git-lfs says that the remote answered, and lacks a file or has no store.
const NOT_THERE: [&str; 4] =
    ["[404]", "remote missing object", "Repository or object not found", "Unprocessable entity"];

impl Mirror {
    pub(crate) async fn has_large_files(&self, commit: &str) -> Result<bool> {
        let search =
            ["grep", "--quiet", "^[^#]*filter=lfs", checked_id(commit)?, "--", "*.gitattributes"];
        Ok(self.git(search).finish().await?.code == Some(0))
    }

    pub async fn fetch_large_files(&self, old: &str, new: &str) -> Result<Option<String>> {
        let pointers = [
            "diff-tree",
            "-r",
            "-z",
            "--name-only",
            "--diff-filter=d",
            "-G^oid sha256:[0-9a-f]{64}$",
        ];
        let paths = self
            .git(pointers)
            .args([checked_id(old)?, checked_id(new)?])
            .read_output_text()
            .await?;
        // A list of patterns cannot spell every path, and a wider pattern only fetches more.
        let plain = |c: char| if c.is_ascii_alphanumeric() || "/.-_".contains(c) { c } else { '*' };
        let patterns: Vec<String> =
            paths.split_terminator('\0').map(|path| path.chars().map(plain).collect()).collect();
        match patterns.join(",") {
            patterns if patterns.is_empty() => Ok(None),
            patterns => {
                self.fetch_large(new, if patterns.len() < 64 << 10 { &patterns } else { "" }).await
            }
        }
    }

    /// With no patterns, all of the commit's. Says why if some cannot be had.
    pub(crate) async fn fetch_large(&self, commit: &str, patterns: &str) -> Result<Option<String>> {
        if self.git(["lfs", "version"]).output().await.is_err() {
            return Ok(Some("git-lfs is not installed on the queue's host".to_owned()));
        }
        let commit = checked_id(commit)?;
        let fetch = self.run_transport_in(&self.path, |git, url| {
            let scheme = if url.starts_with('/') { "file://" } else { "" };
            git.args(["-c", &format!("remote.origin.url={scheme}{url}"), "lfs", "fetch"])
                .args([&format!("--include={patterns}"), "--exclude=", "origin", commit])
                .timeout(FETCH_TIMEOUT)
        });
        let finished = fetch.await?;
        if finished.code == Some(0) {
            Ok(None)
        } else if NOT_THERE.iter().any(|phrase| finished.stderr.contains(phrase)) {
            Ok(Some(format!("{:.1000}", finished.stderr)))
        } else {
            Err(finished.into_error())
        }
    }
}
