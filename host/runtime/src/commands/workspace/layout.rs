//! The files of one workspace. A command can write only to `checkout`, `cache` and `tmp`.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use super::provenance::Provenance;
use crate::commands::files::{FileError, recreate_directory, remove_path};

#[derive(Clone)]
pub(in crate::commands) struct Layout {
    pub root: PathBuf,
}

impl Layout {
    pub fn checkout(&self) -> PathBuf {
        self.root.join("checkout")
    }

    pub fn cache(&self) -> PathBuf {
        self.root.join("cache")
    }

    pub fn temporary(&self) -> PathBuf {
        self.root.join("tmp")
    }

    /// Git's index of the checkout. The command gets a copy, since it could mark files as unchanged.
    pub fn index(&self) -> PathBuf {
        self.root.join("index")
    }

    pub(super) fn snapshots(&self) -> PathBuf {
        self.root.join("snapshots")
    }

    fn provenance(&self) -> PathBuf {
        self.root.join("provenance.json")
    }

    pub fn empty_checkout(&self) -> Result<(), FileError> {
        for extension in ["", "lock", "attributes"] {
            remove_path(&self.index().with_extension(extension))?;
        }
        recreate_directory(&self.checkout())
    }

    /// A missing or torn file reads as the default.
    pub(super) fn load_provenance(&self) -> Provenance {
        let bytes = fs::read(self.provenance()).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    /// It is durable on return, so a crash cannot leave a change's files without its name. Also deletes the
    /// snapshots that `provenance` does not name.
    pub(super) fn save_provenance(&self, provenance: &Provenance) -> Result<(), FileError> {
        let write = || {
            fs::create_dir_all(&self.root)?;
            let mut file = File::create(self.provenance())?;
            file.write_all(&serde_json::to_vec(provenance)?)?;
            file.sync_data()
        };
        write().map_err(FileError::at(&self.provenance()))?;
        let snapshots = [&provenance.landed_snapshot, &provenance.pending_snapshot];
        for entry in self.snapshots().read_dir().into_iter().flatten().flatten() {
            let mut names =
                snapshots.into_iter().flatten().map(|snapshot| &snapshot.directory_name);
            if !names.any(|name| entry.file_name() == **name) {
                remove_path(&entry.path())?;
            }
        }
        Ok(())
    }
}
