//! Finds the repository behind a submodule. Each gets a mirror of its own.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gix_object::bstr::ByteSlice;

use super::names::{checked_id, decode_text};
use super::{Git, Mirror, Remote, Result};
use crate::commands::file_name;

impl Mirror {
    /// Returns the URL of each submodule that `commit` declares without `update = none`, by its path.
    pub(crate) async fn submodule_urls(&self, commit: &str) -> Result<HashMap<PathBuf, String>> {
        let blob = format!("--blob={}:.gitmodules", checked_id(commit)?);
        // With no such file there are none.
        let listing = self.git(["config", "--no-includes", "-z", "--list", &blob]).finish().await?;
        let entries = listing.stdout.split_str(b"\0");
        let config: HashMap<_, _> =
            entries.filter_map(|entry| entry.split_once_str("\n")).collect();
        let find_url = |(key, path): (&&[u8], &&[u8])| {
            let section = key.strip_suffix(b"path").filter(|section| section.ends_with(b"."))?;
            let get_value =
                |name: &str| config.get(&[section, name.as_bytes()].concat()[..]).copied();
            let url = get_value("url").filter(|_| get_value("update") != Some(b"none"))?;
            let url = resolve_relative_url(&self.remote.location(), &decode_text(url));
            Some((PathBuf::from(OsStr::from_bytes(path)), url))
        };
        Ok(config.iter().filter_map(find_url).collect())
    }

    pub(crate) async fn submodule_commit(&self, commit: &str, path: &Path) -> Option<String> {
        let name =
            [checked_id(commit).ok()?.as_bytes(), b":", path.as_os_str().as_bytes()].concat();
        let rev_parse = self.git(["rev-parse", "--verify"]).args([OsStr::from_bytes(&name)]);
        Some(rev_parse.read_output_text().await.ok()?.trim().to_owned())
    }

    /// Fetches a commit that no known ref names. Returns false if the remote lacks it.
    pub(crate) async fn fetch_submodule(&self, commit: &str) -> Result<bool> {
        let fetch = async {
            if self.is_fetched(checked_id(commit)?) || self.fetch_commits(&[commit]).await? {
                return Ok(true);
            }
            // Some servers send only what their branches and tags name.
            let refspecs =
                ["+refs/heads/*:refs/stagehost/heads/*", "+refs/tags/*:refs/stagehost/tags/*"];
            self.fetch_refspecs(&refspecs).await?;
            Ok(self.read(commit).await?.is_some())
        };
        self.run_monitored(fetch).await
    }
}

impl Git {
    /// The one of `[repositories]` that has this URL.
    pub(crate) fn named_at(&self, url: &str) -> Option<Arc<Mirror>> {
        let plain = |url: &str| url.trim_end_matches('/').trim_end_matches(".git").to_owned();
        self.mirrors.values().find(|own| plain(&own.remote.location()) == plain(url)).cloned()
    }

    /// A repository that the operator has not named. It gets its parent's login on the same server.
    pub(crate) async fn unnamed_at(&self, url: &str, parent: &Remote) -> Arc<Mirror> {
        let origin = |url: &str| reqwest::Url::parse(url).ok().map(|url| url.origin());
        let login = parent.login.clone().filter(|_| origin(url) == origin(&parent.url));
        let remote = Remote {
            url: url.to_owned(),
            login,
            signing: None,
            stall_timeout: parent.stall_timeout,
        };
        let mut opened = self.unnamed.lock().await;
        if !opened.contains_key(url) {
            let path = self.folder.join(format!("{}.git", file_name(&[url, "submodule"])));
            opened.insert(url.to_owned(), Mirror::open(&path, remote.clone()).await);
        }
        Arc::new(opened[url].with_remote(remote))
    }
}

/// A URL that starts with `./` or `../` is relative to the parent's.
fn resolve_relative_url(parent: &str, url: &str) -> String {
    let (mut base, mut separator, mut rest) = (parent.trim_end_matches('/'), "/", url);
    loop {
        if let Some(after) = rest.strip_prefix("./") {
            rest = after;
        } else if let Some((after, last)) = rest.strip_prefix("../").zip(base.rfind(['/', ':'])) {
            (base, separator, rest) = (&base[..last], &base[last..=last], after);
        } else {
            return if rest == url { url.to_owned() } else { [base, separator, rest].concat() };
        }
    }
}
