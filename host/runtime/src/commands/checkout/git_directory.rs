//! Writes a checkout's `.git`, so that git answers there as it would in a fresh clone. It borrows the
//! mirror's objects, and holds no credential. These functions block.

use std::fs;
use std::io;
use std::path::Path;

/// The filter keeps `git status` clean for the command.
const LFS_CONFIG: &str =
    "[filter \"lfs\"]\nclean = git-lfs clean -- %f\nprocess = git-lfs filter-process --skip\n";

/// What a clone would have of its remote.
pub(super) struct Origin {
    pub url: String,
    /// The target branch's name, and its tip.
    pub branch: Option<(String, String)>,
    /// In the format of `packed-refs`.
    pub tags: String,
}

/// Makes `git_directory`, which is empty, a repository whose detached `HEAD` is `commit`.
pub(super) fn write_repository(
    git_directory: &Path,
    objects: &Path,
    commit: &str,
) -> io::Result<()> {
    for directory in ["refs/heads", "refs/tags", "objects/info", "hooks", "info"] {
        fs::create_dir_all(git_directory.join(directory))?;
    }
    fs::write(
        git_directory.join("objects/info/alternates"),
        objects.as_os_str().as_encoded_bytes(),
    )?;
    fs::write(git_directory.join("HEAD"), format!("{commit}\n"))
}

pub(super) fn enable_large_files(git_directory: &Path) -> io::Result<()> {
    fs::write(git_directory.join("config"), LFS_CONFIG)
}

pub(super) fn write_origin(git_directory: &Path, origin: Origin) -> io::Result<()> {
    let mut config = fs::read_to_string(git_directory.join("config")).unwrap_or_default();
    config += "[core]\nrepositoryformatversion = 0\nbare = false\n";
    config += &format!("[remote \"origin\"]\nurl = {}\n", quote_config_value(&origin.url));
    config += "fetch = +refs/heads/*:refs/remotes/origin/*\n";
    let mut refs = String::new();
    if let Some((name, tip)) = origin.branch {
        let merge = quote_config_value(&format!("refs/heads/{name}"));
        config +=
            &format!("[branch {}]\nremote = origin\nmerge = {merge}\n", quote_config_value(&name));
        refs += &format!("{tip} refs/heads/{name}\n{tip} refs/remotes/origin/{name}\n");
        let remote_directory = git_directory.join("refs/remotes/origin");
        fs::create_dir_all(&remote_directory)?;
        fs::write(remote_directory.join("HEAD"), format!("ref: refs/remotes/origin/{name}\n"))?;
    }
    refs += &origin.tags;
    fs::write(git_directory.join("packed-refs"), refs)?;
    fs::write(git_directory.join("config"), config)
}

fn quote_config_value(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}
