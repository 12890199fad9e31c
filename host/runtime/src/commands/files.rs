//! File operations on directories that a command has written to. None follows a symbolic link, and none
//! recurses, since a command chooses how deep its directories go. They all block.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};

use tokio_util::sync::CancellationToken;
use walkdir::WalkDir;

#[derive(Debug, thiserror::Error)]
pub(super) enum FileError {
    #[error("cannot delete {}: {source}", path.display())]
    Undeletable { path: PathBuf, source: io::Error },
    #[error("cannot prepare {}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
}

impl FileError {
    /// For `map_err`.
    pub fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { path: path.to_owned(), source }
    }
}

pub(super) fn walk_tree(root: &Path) -> WalkDir {
    WalkDir::new(root).follow_root_links(false)
}

/// Removes a file or a tree, if it exists.
pub(super) fn remove_path(path: &Path) -> Result<(), FileError> {
    let Ok(metadata) = path.symlink_metadata() else { return Ok(()) };
    let remove_entries = || {
        for entry in walk_tree(path).contents_first(true) {
            let entry = entry?;
            if entry.file_type().is_dir() {
                fs::remove_dir(entry.path())?;
            } else {
                fs::remove_file(entry.path())?;
            }
        }
        io::Result::Ok(())
    };
    let Err(source) = remove_entries() else { return Ok(()) };
    if metadata.is_dir() {
        // Go leaves read-only directories, and these programs also handle paths beyond PATH_MAX.
        for arguments in [&["chmod", "-R", "u+rwx"][..], &["rm", "-rf"]] {
            let mut command = Command::new(arguments[0]);
            command.args(&arguments[1..]).arg(path).stderr(Stdio::null());
            command.status().map_err(FileError::at(path))?;
        }
    }
    match path.symlink_metadata() {
        Ok(_) => Err(FileError::Undeletable { path: path.to_owned(), source }),
        Err(_) => Ok(()),
    }
}

/// Replaces whatever is at `path` with a new, empty directory.
pub(super) fn recreate_directory(path: &Path) -> Result<(), FileError> {
    remove_path(path)?;
    fs::create_dir_all(path).map_err(FileError::at(path))
}

/// Creates the directories between `root` and `relative`. Fails if one is a file or a symbolic link.
pub(super) fn create_parents_beneath(root: &Path, relative: &Path) -> io::Result<()> {
    if !relative.components().all(|component| matches!(component, Component::Normal(_))) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut directory = root.to_owned();
    for component in relative.parent().into_iter().flatten() {
        directory.push(component);
        if !directory.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            fs::create_dir(&directory)?;
        }
    }
    Ok(())
}

/// Copies the tree at `relative` from one root to another, with its modes and modification times. It
/// leaves out special files, and whatever exists at the destination.
pub(super) fn copy_tree(
    source_root: &Path,
    destination_root: &Path,
    relative: &Path,
    cancellation: &CancellationToken,
) -> io::Result<()> {
    create_parents_beneath(destination_root, relative)?;
    let mut directories = Vec::new();
    let mut entries = walk_tree(&source_root.join(relative)).into_iter();
    while let Some(entry) = entries.next() {
        if cancellation.is_cancelled() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let entry = entry?;
        let metadata = entry.metadata()?;
        let suffix = entry.path().strip_prefix(source_root).map_err(io::Error::other)?;
        let destination = destination_root.join(suffix);
        if let Ok(existing) = destination.symlink_metadata() {
            if metadata.is_dir() && !existing.is_dir() {
                entries.skip_current_dir();
            }
        } else if metadata.is_dir() {
            fs::create_dir(&destination)?;
            directories.push((destination, metadata));
        } else if metadata.is_symlink() {
            std::os::unix::fs::symlink(fs::read_link(entry.path())?, destination)?;
        } else if metadata.is_file() {
            fs::copy(entry.path(), &destination)?;
            File::open(destination)?.set_modified(metadata.modified()?)?;
        }
    }
    for (directory, metadata) in directories {
        File::open(&directory)?.set_modified(metadata.modified()?)?;
        fs::set_permissions(directory, fs::Permissions::from_mode(metadata.mode() | 0o700))?;
    }
    Ok(())
}

/// In seconds and nanoseconds. Unlike the modification time, a command cannot set it.
pub(super) fn get_change_time(metadata: &Metadata) -> (i64, i64) {
    (metadata.ctime(), metadata.ctime_nsec())
}

pub(super) fn get_available_bytes(path: &Path) -> io::Result<u64> {
    let statistics = rustix::fs::statvfs(path)?;
    Ok(statistics.f_bavail.saturating_mul(statistics.f_frsize))
}

/// Whether a lack of space on the file system of `path` explains a failure with this `message`. A program
/// often deletes what it could not finish, and a command can print anything, so neither sign is enough alone.
pub(super) fn is_disk_full(path: &Path, message: &str) -> bool {
    const FULL_BYTES: u64 = 64 << 10;
    const NEARLY_FULL_BYTES: u64 = 1 << 30;
    const NEARLY_FULL_INODES: u64 = 1000;
    let Some(statistics) = path.ancestors().find_map(|path| rustix::fs::statvfs(path).ok()) else {
        return false;
    };
    let available_bytes = statistics.f_bavail.saturating_mul(statistics.f_frsize);
    // Some file systems have no count of inodes.
    let lacks_inodes = statistics.f_files > 0 && statistics.f_favail < NEARLY_FULL_INODES;
    let reports_no_space =
        ["No space left on device", "ENOSPC"].iter().any(|text| message.contains(text));
    available_bytes < FULL_BYTES
        || reports_no_space && (available_bytes < NEARLY_FULL_BYTES || lacks_inodes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_never_writes_through_a_symbolic_link() {
        let scratch = tempfile::tempdir().unwrap();
        let [source, destination, outside] =
            ["source", "destination", "outside"].map(|name| scratch.path().join(name));
        for directory in [&source.join("kept/link"), &destination.join("kept"), &outside] {
            fs::create_dir_all(directory).unwrap();
        }
        fs::write(source.join("kept/link/file"), "").unwrap();
        fs::write(source.join("kept/other"), "copied").unwrap();
        std::os::unix::fs::symlink(&outside, destination.join("kept/link")).unwrap();
        let copy =
            |path: &str| copy_tree(&source, &destination, path.as_ref(), &CancellationToken::new());

        copy("kept").unwrap();
        copy("kept/link/file").unwrap_err();

        assert_eq!(outside.read_dir().unwrap().count(), 0);
        let [original, copied] = [&source, &destination].map(|root| root.join("kept/other"));
        assert_eq!(fs::read_to_string(&copied).unwrap(), "copied");
        let get_modified = |path: &Path| path.metadata().unwrap().modified().unwrap();
        assert_eq!(get_modified(&copied), get_modified(&original));
    }

    #[test]
    fn a_tree_deeper_than_the_longest_path_is_removed() {
        use rustix::fs::{Mode, OFlags, mkdirat, openat};
        let scratch = tempfile::tempdir().unwrap();
        let mut directory = std::os::fd::OwnedFd::from(File::open(scratch.path()).unwrap());
        for _ in 0..1000 {
            mkdirat(&directory, "directory", Mode::RWXU).unwrap();
            directory = openat(&directory, "directory", OFlags::CLOEXEC, Mode::empty()).unwrap();
        }
        remove_path(&scratch.path().join("directory")).unwrap();
        assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
    }
}
