//! Copies a workspace's caches and `keep` files aside, and puts them back. These functions block.
//!
//! A snapshot serves only its own workspace, since virtual environments and compilers record absolute paths.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tokio_util::sync::CancellationToken;

use super::layout::Layout;
use crate::commands::files::{
    FileError, copy_tree, get_available_bytes, get_change_time, remove_path, walk_tree,
};

/// Returns the name of the snapshot's directory. `kept_paths` are relative to the checkout.
pub(super) fn create_snapshot(
    layout: &Layout,
    kept_paths: &[PathBuf],
    cancellation: &CancellationToken,
) -> io::Result<String> {
    let kept_paths = kept_paths.iter().map(|path| Path::new("checkout").join(path));
    let paths: Vec<_> = kept_paths.chain([PathBuf::from("cache")]).collect();
    let entries = paths.iter().flat_map(|path| walk_tree(&layout.root.join(path))).flatten();
    let sizes = entries.filter_map(|entry| Some(entry.metadata().ok()?.len()));
    // The builds that are running need the disk more.
    if sizes.fold(0, u64::saturating_add) > get_available_bytes(&layout.root)? / 2 {
        return Err(io::Error::other("it would take over half of the free disk space"));
    }
    fs::create_dir_all(layout.snapshots())?;
    let directory = tempfile::Builder::new().prefix("").tempdir_in(layout.snapshots())?.keep();
    for path in &paths {
        copy_tree(&layout.root, &directory, path, cancellation)?;
    }
    Ok(directory.file_name().unwrap_or_default().to_string_lossy().into_owned())
}

pub(super) fn restore_snapshot(
    layout: &Layout,
    directory_name: &str,
    cancellation: &CancellationToken,
) -> io::Result<()> {
    let directory = layout.snapshots().join(directory_name);
    for name in ["cache", "checkout"].into_iter().filter(|name| directory.join(name).exists()) {
        copy_tree(&directory, &layout.root, name.as_ref(), cancellation)?;
    }
    Ok(())
}

/// Removes from the checkout all that a command has written or changed, and keeps the rest for git to skip.
/// `git clean` would leave special files, and a `.gitattributes` could alter what git writes before that.
pub(super) fn remove_command_output(
    layout: &Layout,
    tracked_paths: &[PathBuf],
) -> Result<(), FileError> {
    let checkout = layout.checkout();
    let (Ok(index), Ok(root)) = (layout.index().metadata(), layout.root.metadata()) else {
        return layout.empty_checkout();
    };
    let checkout_time = (index.mtime(), index.mtime_nsec());
    let files: HashSet<&Path> = tracked_paths.iter().map(PathBuf::as_path).collect();
    let directories: HashSet<&Path> =
        files.iter().flat_map(|path| path.ancestors().skip(1)).collect();
    let mut entries = walk_tree(&checkout).into_iter();
    while let Some(entry) = entries.next() {
        let Ok((metadata, entry)) = entry.and_then(|entry| Ok((entry.metadata()?, entry))) else {
            return layout.empty_checkout();
        };
        let relative = entry.path().strip_prefix(&checkout).unwrap_or(entry.path());
        let is_changed = get_change_time(&metadata) > checkout_time;
        if metadata.is_dir() && (entry.depth() == 0 || directories.contains(relative)) {
            if is_changed {
                reset_permissions(entry.path(), root.mode())
                    .map_err(FileError::at(entry.path()))?;
            }
        } else if metadata.is_dir() {
            entries.skip_current_dir();
            remove_path(entry.path())?;
        } else if is_changed || !files.contains(relative) {
            remove_path(entry.path())?;
        }
    }
    Ok(())
}

fn reset_permissions(directory: &Path, mode: u32) -> io::Result<()> {
    // It would decide the permissions of new files. Usually there is none.
    rustix::fs::lremovexattr(directory, "system.posix_acl_default").ok();
    fs::set_permissions(directory, fs::Permissions::from_mode(mode))
}
