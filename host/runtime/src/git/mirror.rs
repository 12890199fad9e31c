//! A bare repository of the host's own, and its layout on disk.
//!
//! ```text
//! objects/
//! refs/stagehost/   a ref for each commit in use, so that `git gc` keeps it
//! refs/transport/   a bounded number of recent commits
//! transport/        a second git directory: the same objects, and refs/transport/ as its only refs
//! tmp/              files that the host is writing
//! ```
//!
//! `git fetch` and `git push` read every ref of their repository. They run in `transport/`, so their
//! cost does not grow with the number of commits in use. No other frequent command lists refs.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

use super::fetching::FetchState;
use super::listing::Listing;
use super::memory::Memory;
use super::repair::IntegrityChecks;
use super::upkeep::Upkeep;
use super::{GitError, Program, Remote, Result};

pub(super) const TRANSPORT_REFS: &str = "refs/transport";

#[derive(Clone)]
pub(crate) struct Mirror {
    pub path: PathBuf,
    pub remote: Remote,
    pub(super) is_shared: Arc<AtomicBool>,
    pub(super) memory: Arc<Mutex<Memory>>,
    pub(super) listing: Arc<Mutex<Listing>>,
    /// The URL on the same server to which the remote has redirected.
    pub(super) redirected_url: Arc<Mutex<Option<String>>>,
    pub(super) fetches: Arc<FetchState>,
    pub(super) upkeep: Arc<Upkeep>,
    pub(super) integrity_checks: Arc<IntegrityChecks>,
    /// Held while the directory is created or replaced.
    pub(super) creation_lock: Arc<tokio::sync::Mutex<()>>,
}

impl Mirror {
    /// Removes what a crash left in `path`. It writes nothing, so it works on a full disk.
    pub async fn open(path: &Path, remote: Remote) -> Self {
        let mirror = Self {
            path: path.to_owned(),
            remote,
            is_shared: Arc::default(),
            memory: Arc::default(),
            listing: Arc::default(),
            redirected_url: Arc::default(),
            fetches: Arc::default(),
            upkeep: Arc::default(),
            integrity_checks: Arc::default(),
            creation_lock: Arc::default(),
        };
        mirror.remove_stale_files().await;
        mirror
    }

    /// The same repository on disk, with another URL or credential.
    pub(super) fn with_remote(&self, remote: Remote) -> Self {
        Self { remote, listing: Arc::default(), redirected_url: Arc::default(), ..self.clone() }
    }

    /// Creates whatever is missing of the layout.
    pub async fn create_if_missing(&self) -> Result<()> {
        // It is created last.
        let transport_head = self.transport_dir().join("HEAD");
        if transport_head.exists() {
            return Ok(());
        }
        let _creating = self.creation_lock.lock().await;
        if transport_head.exists() {
            return Ok(());
        }
        *self.memory.lock() = Memory::default();
        for directory in [self.path.join(TRANSPORT_REFS), self.transport_dir(), self.tmp_dir()] {
            std::fs::create_dir_all(&directory).map_err(GitError::from_write(&directory))?;
        }
        // Whatever a later git prefers, since the host writes only these formats.
        let init = self.git(["init", "--quiet", "--bare", "--template="]);
        init.env("GIT_DEFAULT_HASH", "sha1")
            .env("GIT_DEFAULT_REF_FORMAT", "files")
            .output()
            .await?;
        for (name, target) in
            [("objects", "objects"), ("refs", TRANSPORT_REFS), ("config", "config")]
        {
            let link = self.transport_dir().join(name);
            if !link.is_symlink() {
                std::os::unix::fs::symlink(Path::new("..").join(target), &link)
                    .map_err(GitError::from_write(&link))?;
            }
        }
        self.write_file("transport/HEAD", b"ref: refs/heads/unborn\n".to_vec()).await
    }

    pub(super) fn transport_dir(&self) -> PathBuf {
        self.path.join("transport")
    }

    pub(super) fn tmp_dir(&self) -> PathBuf {
        self.path.join("tmp")
    }

    pub(super) fn git<'a>(&self, args: impl IntoIterator<Item = &'a str>) -> Program {
        Program::isolated(&self.path).args(args)
    }

    /// Writes a file under the mirror as git does: synced under a temporary name, and then renamed.
    pub(super) async fn write_file(&self, name: &str, content: Vec<u8>) -> Result<()> {
        use std::io::Write;
        use std::os::unix::fs::PermissionsExt;

        let path = self.path.join(name);
        let destination = path.clone();
        let tmp_dir = self.tmp_dir();
        let write = move || {
            let mut file = tempfile::Builder::new()
                .permissions(PermissionsExt::from_mode(0o666))
                .tempfile_in(tmp_dir)?;
            file.write_all(&content)?;
            file.as_file().sync_all()?;
            if let Some(parent) = destination.parent() {
                std::fs::create_dir_all(parent)?;
            }
            file.persist(destination)?;
            Ok(())
        };
        let written = tokio::task::spawn_blocking(write).await;
        written.unwrap_or_else(|error| Err(error.into())).map_err(GitError::from_write(&path))
    }
}
