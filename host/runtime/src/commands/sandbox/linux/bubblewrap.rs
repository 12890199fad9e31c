//! Translates a policy into bubblewrap's arguments.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::commands::sandbox::Policy;

/// With `--as-pid-1`, bubblewrap exits only after every process in the namespace has.
const NAMESPACE_OPTIONS: &str =
    "--unshare-all --cap-drop ALL --new-session --die-with-parent --as-pid-1";

struct Arguments(Vec<OsString>);

impl Arguments {
    fn push(&mut self, option: &str, paths: &[&Path]) {
        self.0.push(option.into());
        self.0.extend(paths.iter().map(OsString::from));
    }
}

/// Also creates the directories that stand in for `/tmp`, `/var/tmp` and `/dev/shm`, so that they count as disk.
pub(super) fn build_arguments(policy: &Policy) -> std::io::Result<Vec<OsString>> {
    let mut arguments = Arguments(NAMESPACE_OPTIONS.split(' ').map(OsString::from).collect());
    if policy.has_network {
        arguments.push("--share-net", &[]);
    }
    let readable: Vec<(&Path, PathBuf)> = (policy.readable.iter())
        .filter_map(|path| Some((path.as_path(), path.canonicalize().ok()?)))
        .collect();
    // Later mounts cover earlier ones.
    let (file_system_root, others): (Vec<_>, Vec<_>) =
        readable.iter().partition(|(path, _)| *path == Path::new("/"));
    let mut read_only_mounts = vec![PathBuf::from("/"), PathBuf::from("/dev")];
    for (path, real_path) in file_system_root {
        read_only_mounts.extend(mount_readable(&mut arguments, path, real_path, &policy.hidden));
    }
    arguments.push("--proc", &["/proc".as_ref()]);
    arguments.push("--dev", &["/dev".as_ref()]);
    for (name, mount_point) in [("tmp", "/tmp"), ("var-tmp", "/var/tmp"), ("shm", "/dev/shm")] {
        let directory = policy.writable.temporary.join(name);
        std::fs::create_dir_all(&directory)?;
        arguments.push("--bind", &[&directory, mount_point.as_ref()]);
    }
    read_only_mounts.retain(|path| !path.starts_with("/tmp") && !path.starts_with("/var/tmp"));
    for (path, real_path) in others {
        let is_target_mounted = readable
            .iter()
            .any(|(other, real_other)| other == real_other && real_path.starts_with(other));
        let has_mounts_beneath = (policy.object_stores.iter().chain([&policy.writable.checkout]))
            .any(|mount_point| mount_point.starts_with(path));
        // A link is much quicker to make than a mount.
        if path != real_path && is_target_mounted && !has_mounts_beneath {
            arguments.push("--symlink", &[real_path, path]);
        } else {
            read_only_mounts.extend(mount_readable(
                &mut arguments,
                path,
                real_path,
                &policy.hidden,
            ));
        }
    }
    for store in &policy.object_stores {
        arguments.push("--ro-bind", &[store, store]);
    }
    for directory in policy.writable.as_array() {
        arguments.push("--bind", &[directory, directory]);
    }
    // Root can write the kernel's settings under /proc/sys with no capability.
    if rustix::process::geteuid().is_root() {
        read_only_mounts.push("/proc".into());
    }
    for mount_point in &read_only_mounts {
        arguments.push("--remount-ro", &[mount_point]);
    }
    arguments.push("--setenv", &["TMPDIR".as_ref(), "/tmp".as_ref()]);
    Ok(arguments.0)
}

/// Mounts `path` read-only, and covers the `hidden` paths in it. Returns the tmpfs mounts that it made.
fn mount_readable(
    arguments: &mut Arguments,
    path: &Path,
    real_path: &Path,
    hidden: &[PathBuf],
) -> Vec<PathBuf> {
    arguments.push("--ro-bind", &[real_path, path]);
    let mut tmpfs_mounts = Vec::new();
    for hidden_path in hidden {
        let Ok(relative) = hidden_path.strip_prefix(real_path) else { continue };
        let mount_point = path.join(relative);
        if hidden_path.is_dir() {
            arguments.push("--tmpfs", &[&mount_point]);
            tmpfs_mounts.push(mount_point);
        } else {
            arguments.push("--ro-bind", &["/dev/null".as_ref(), &mount_point]);
        }
    }
    tmpfs_mounts
}
