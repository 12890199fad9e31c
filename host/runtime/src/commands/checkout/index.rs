//! Reads the entries of git's index. Paths are bytes.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// What a checkout has to know of the output of `git ls-files --stage -z`.
#[derive(Default)]
pub(super) struct IndexSummary {
    /// Each submodule's path and commit.
    pub submodules: Vec<(PathBuf, String)>,
    /// The entries of all `.gitattributes` files, which change how git writes other files.
    pub attributes: Vec<u8>,
    directories: Vec<PathBuf>,
}

impl IndexSummary {
    pub fn parse(listing: &[u8]) -> Self {
        let mut summary = Self::default();
        let mut directories = HashSet::new();
        let mut previous_directory: &[u8] = &[];
        for entry in split_entries(listing) {
            let Some(tab) = memchr::memchr(b'\t', entry) else { continue };
            let path = &entry[tab + 1..];
            if path.ends_with(b".gitattributes") {
                summary.attributes.extend(entry);
            }
            if let Some(commit) = entry.strip_prefix(b"160000 ").and_then(|rest| rest.get(..40)) {
                summary.submodules.push((
                    convert_to_path(path).to_owned(),
                    String::from_utf8_lossy(commit).into(),
                ));
            }
            // Entries are sorted, so most have the directory of the one before.
            let directory = &path[..memchr::memrchr(b'/', path).unwrap_or(0)];
            if directory != previous_directory {
                directories.extend(convert_to_path(directory).ancestors());
                previous_directory = directory;
            }
        }
        directories.remove(Path::new(""));
        summary.directories = directories.into_iter().map(Path::to_owned).collect();
        summary
    }

    /// Fails on what git leaves from the last use of `root`: files that were written under other attributes,
    /// and a tracked directory that was locked, replaced, or made a repository. It blocks.
    pub fn check_stale_files(&self, root: &Path, index: &Path) -> std::io::Result<()> {
        let is_intact = |directory: &PathBuf| {
            let directory = root.join(directory);
            let metadata = directory.symlink_metadata();
            metadata.is_ok_and(|metadata| metadata.is_dir() && metadata.mode() & 0o700 == 0o700)
                && directory.join(".git").symlink_metadata().is_err()
        };
        if !self.directories.iter().all(is_intact) {
            return Err(std::io::Error::other("a directory is not as git made it"));
        }
        let attributes_path = index.with_extension("attributes");
        match std::fs::read(&attributes_path) {
            Ok(previous) if previous == self.attributes => Ok(()),
            Ok(_) => Err(std::io::Error::other("its attributes have changed")),
            Err(_) => std::fs::write(attributes_path, &self.attributes),
        }
    }
}

/// Parses the output of `git ls-files -z`.
pub(super) fn parse_paths(listing: &[u8]) -> Vec<PathBuf> {
    // Collecting the components drops the slash that ends a directory.
    split_entries(listing).map(|path| convert_to_path(path).components().collect()).collect()
}

fn split_entries(listing: &[u8]) -> impl Iterator<Item = &[u8]> {
    listing.split(|byte| *byte == 0).filter(|entry| !entry.is_empty())
}

fn convert_to_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
