//! The `git` capability: the git program, run in a bare mirror of each named repository.

mod error;
mod fetching;
mod history;
mod large_files;
mod listing;
mod memory;
mod merging;
mod mirror;
mod names;
mod program;
mod pushing;
mod refs;
mod remote;
mod repair;
mod sharing;
mod signing;
mod submodules;
mod tags;
mod transport;
mod upkeep;
mod writing;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub use error::GitError;
pub(crate) use error::Result;
pub(crate) use mirror::Mirror;
pub(crate) use names::checked_id;
pub(crate) use program::Program;
pub use remote::{ProbeError, Remote};
pub use signing::Signing;
use stagehost_contract::suggest;

use crate::bindings::stagehost::stage::git::{Commit, FileChange, Host, Merged, Person, Pushed};
use crate::instance::Instance;

#[derive(Clone)]
pub struct Git {
    folder: PathBuf,
    mirrors: BTreeMap<String, Arc<Mirror>>,
    /// Those of submodules, by URL.
    unnamed: Arc<tokio::sync::Mutex<BTreeMap<String, Mirror>>>,
    is_shared: Arc<AtomicBool>,
}

impl Git {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            mirrors: BTreeMap::new(),
            unnamed: Arc::default(),
            is_shared: Arc::default(),
        }
    }

    /// Opens a mirror for each repository. Its directory is created at its first use.
    pub(crate) async fn with(&self, repositories: BTreeMap<String, Remote>) -> Result<Self> {
        if !repositories.is_empty() {
            program::check_version().await?;
        }
        let mut mirrors = BTreeMap::new();
        for (name, remote) in repositories {
            let mirror = match self.mirrors.get(&name) {
                Some(open) => open.with_remote(remote),
                None => {
                    let path =
                        self.folder.join(format!("{}.git", crate::commands::file_name(&[&name])));
                    Mirror {
                        is_shared: self.is_shared.clone(),
                        ..Mirror::open(&path, remote).await
                    }
                }
            };
            mirrors.insert(name, Arc::new(mirror));
        }
        Ok(Self { mirrors, ..self.clone() })
    }

    /// From now on, other hosts may want this one's commits, and have some that it wants.
    pub fn share(&self) {
        self.is_shared.store(true, Ordering::Relaxed);
    }

    pub fn location(&self, repository: &str) -> Result<String> {
        Ok(self.mirror(repository)?.remote.location())
    }

    /// Where the remote's ref points, if it exists.
    pub async fn resolve(&self, repository: &str, name: &str) -> Result<Option<String>> {
        let refs = self.mirror(repository)?.refs(&[name.to_owned()]).await?;
        Ok(refs.into_iter().find(|(found, _)| found == name).map(|(_, commit)| commit))
    }

    pub(crate) fn mirror(&self, name: &str) -> Result<Arc<Mirror>> {
        self.mirrors.get(name).cloned().ok_or_else(|| GitError::UnknownRepository {
            name: name.to_owned(),
            suggestion: suggest(name, self.mirrors.keys().map(String::as_str)),
        })
    }
}

/// The result of a function of the WIT interface, whose errors are messages.
type GuestResult<T> = wasmtime::Result<std::result::Result<T, String>>;

impl Instance {
    /// Runs `operation` on a repository's mirror, outside the transaction.
    fn call_mirror<T, F, O>(
        &self,
        signature: String,
        repository: String,
        operation: O,
    ) -> impl Future<Output = GuestResult<T>> + use<T, F, O>
    where
        T: serde::Serialize + serde::de::DeserializeOwned + Send,
        F: Future<Output = Result<T>> + Send + 'static,
        O: FnOnce(Arc<crate::Runtime>, Arc<Mirror>) -> F + Send + 'static,
    {
        self.outside(signature, |runtime| async move {
            let mirror = runtime.git.mirror(&repository).map_err(|error| error.to_string())?;
            let result = mirror.run_monitored(operation(runtime, mirror.clone())).await;
            result.map_err(|error| error.to_string())
        })
    }
}

/// Implements each function as the mirror's method of the same name.
macro_rules! through_mirror {
    ($($name:ident($($arg:ident: $ty:ty),*) -> $answer:ty;)*) => {$(
        async fn $name(&mut self, repository: String, $($arg: $ty),*) -> GuestResult<$answer> {
            let signature = format!("git.{}{:?}", stringify!($name), (&repository, $(&$arg),*));
            self.call_mirror(signature, repository, move |_, mirror| async move {
                mirror.$name($(&$arg),*).await
            })
            .await
        }
    )*};
}

impl Host for Instance {
    async fn location(&mut self, repository: String) -> GuestResult<String> {
        let location = self.host.runtime.git.location(&repository);
        let location = location.map_err(|error| error.to_string());
        self.look_up(format!("git.location {repository}"), location)
    }

    async fn merge(
        &mut self,
        repository: String,
        ours: String,
        theirs: String,
        contained: Vec<String>,
    ) -> GuestResult<Merged> {
        let signature = format!("git.merge{:?}", (&repository, &ours, &theirs, &contained));
        self.call_mirror(signature, repository, |runtime, mirror| async move {
            runtime.git.merge(&mirror, &ours, &theirs, &contained, &ours).await
        })
        .await
    }

    async fn merge_for_target(
        &mut self,
        repository: String,
        ours: String,
        theirs: String,
        contained: Vec<String>,
        target: String,
    ) -> GuestResult<Merged> {
        let arguments = (&repository, &ours, &theirs, &contained, &target);
        let signature = format!("git.merge_for_target{arguments:?}");
        self.call_mirror(signature, repository, |runtime, mirror| async move {
            runtime.git.merge(&mirror, &ours, &theirs, &contained, &target).await
        })
        .await
    }

    through_mirror! {
        refs(names: Vec<String>) -> Vec<(String, String)>;
        refs_since(names: Vec<String>, since_ms: i64) -> Vec<(String, String)>;
        prefetch(commits: Vec<String>) -> ();
        fetch(commit: String, name: String) -> bool;
        read(commit: String) -> Option<Commit>;
        commits(head: String, excluded: Vec<String>, limit: u32) -> Vec<Commit>;
        merge_base(commit: String, others: Vec<String>) -> Option<String>;
        find_ancestors(commit: String, candidates: Vec<String>) -> Vec<String>;
        diff(old: String, new: String) -> Option<Vec<FileChange>>;
        copied(head: String, branch: String) -> Vec<String>;
        fetch_large_files(old: String, new: String) -> Option<String>;
        write(tree: String, parents: Vec<String>, author: Person, committer: Person, message: String) -> String;
        copy_commit(original: String, tree: String, parents: Vec<String>, committer: Person) -> String;
        keep(name: String, commit: Option<String>) -> ();
        push(name: String, expected: String, commit: String, rewrite: bool) -> Pushed;
    }
}
