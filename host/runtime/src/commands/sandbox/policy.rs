//! Decides what one run may reach, whichever backend enforces it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::credentials::find_credential_files;
use super::toolchains::Toolchains;
use crate::commands::config::{CommandConfig, Limits, ProtectedResources, SandboxConfig};
use crate::commands::environment::Environment;
use crate::commands::files::create_parents_beneath;

const SYSTEM_PATHS: &str =
    "/usr /bin /sbin /lib /lib32 /lib64 /nix/store /gnu/store /sys/devices/system/cpu";

/// What programs need of `/etc`. The rest has other services' configuration, and their passwords.
const ETC_PATHS: &str = "alternatives ld.so.cache passwd group hosts resolv.conf nsswitch.conf services \
    protocols localtime os-release mime.types fonts ssl/certs ssl/cert.pem ssl/openssl.cnf \
    ca-certificates/extracted pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf pki/ca-trust \
    crypto-policies gitconfig npmrc pip.conf maven R";

/// Prefixes of the names in `/etc` that carry a version.
const ETC_PREFIXES: [&str; 4] = ["java", "python", "php", "ld-musl"];

/// They name directories that tools write to. Without them each tool uses the private home directory.
const CACHE_VARIABLES: &str = "XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME CARGO_HOME SCCACHE_DIR \
    CCACHE_DIR GOPATH GOCACHE GOMODCACHE GRADLE_USER_HOME";

#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub(in crate::commands) struct Policy {
    /// No path is beneath another.
    pub(super) readable: Vec<PathBuf>,
    /// Canonical paths that stay unreadable even beneath a readable one. No path is beneath another.
    pub(super) hidden: Vec<PathBuf>,
    /// The object stores that the checkout borrows from. They are readable although `hidden` covers them.
    pub(super) object_stores: Vec<PathBuf>,
    pub(super) writable: WritableDirectories,
    pub(super) has_network: bool,
    pub(super) blocked_ports: Vec<u16>,
    /// Whether to refuse to run on a kernel that cannot enforce `blocked_ports`.
    pub(super) requires_port_blocking: bool,
    pub(super) limits: Limits,
}

#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub(in crate::commands) struct WritableDirectories {
    pub checkout: PathBuf,
    /// Also the command's home directory.
    pub cache: PathBuf,
    pub temporary: PathBuf,
}

impl Policy {
    /// Also adapts `environment` to the sandbox, and links toolchains into the home directory. It blocks.
    pub fn prepare(
        config: &CommandConfig,
        sandbox: &SandboxConfig,
        protected: &ProtectedResources,
        writable: WritableDirectories,
        object_stores: Vec<PathBuf>,
        environment: &mut Environment,
    ) -> Self {
        // As root, tar would restore each file's owner, which needs a capability.
        if rustix::process::geteuid().is_root() && environment.get("TAR_OPTIONS").is_none() {
            environment.set("TAR_OPTIONS", "--no-same-owner");
        }
        let home = std::env::home_dir();
        let Toolchains { mut readable, mut home_links, .. } =
            Toolchains::find(environment, home.as_deref());
        let mut read_paths = Vec::new();
        for path in &sandbox.read {
            let (Ok(relative), Some(home)) = (path.strip_prefix("~"), &home) else {
                read_paths.push(path.clone());
                continue;
            };
            read_paths.push(home.join(relative));
            // Cargo has to write to its directory.
            if relative != Path::new(".cargo") {
                home_links.push((relative.to_owned(), home.join(relative)));
            }
        }
        let real_read_paths = canonicalize_all(&read_paths);
        readable.extend(read_paths.iter().chain(&real_read_paths).cloned());
        readable.extend(list_system_paths());
        readable.retain(|path| path.exists());

        let mut hidden = canonicalize_all(&find_credential_files(
            home.as_deref(),
            &Vec::from_iter(readable.clone()),
        ));
        // An operator who names a credential file itself means to give it to the command.
        hidden.retain(|file| !real_read_paths.iter().any(|path| path.starts_with(file)));
        hidden.extend(canonicalize_all(&protected.paths));
        let hidden = remove_nested_paths(hidden);
        let is_hidden = |path: &Path| {
            let real_path = path.canonicalize().unwrap_or_default();
            hidden.iter().any(|hidden_path| real_path.starts_with(hidden_path))
        };
        readable.retain(|path| !is_hidden(path));

        let is_chosen = |name: &str| {
            config.env.contains_key(name) || config.pass_env.iter().any(|passed| passed == name)
        };
        for name in CACHE_VARIABLES.split(' ').filter(|name| !is_chosen(name)) {
            let directory = Path::new(environment.get(name).unwrap_or_default());
            let is_listed = read_paths.iter().any(|path| directory.starts_with(path));
            // With no network, a read-only cache is the only source of dependencies.
            let is_only_source = !sandbox.network && directory.starts_with("/usr");
            if !is_listed && !is_only_source {
                environment.remove(name);
            }
        }
        // sccache hands compilations to a server outside the sandbox.
        if !is_chosen("RUSTC_WRAPPER") {
            environment.remove("RUSTC_WRAPPER");
        }
        // Git fails on a file that exists and cannot be read.
        if is_hidden(Path::new("/etc/gitconfig")) {
            environment.set("GIT_CONFIG_NOSYSTEM", "1");
        }
        environment.set("HOME", &writable.cache);
        environment.set("TMPDIR", &writable.temporary);
        for (relative, target) in &home_links {
            // A file that an earlier build put in the link's place stays.
            if create_parents_beneath(&writable.cache, relative).is_ok() {
                std::os::unix::fs::symlink(target, writable.cache.join(relative)).ok();
            }
        }

        let mut blocked_ports = protected.ports.clone();
        blocked_ports.retain(|port| sandbox.network && !sandbox.ports.contains(port));
        Self {
            readable: remove_nested_paths(readable),
            hidden,
            object_stores,
            writable,
            has_network: sandbox.network,
            blocked_ports,
            requires_port_blocking: !config.has_sandbox_table(),
            limits: config.limits,
        }
    }
}

#[cfg(target_os = "linux")]
impl WritableDirectories {
    pub(super) fn as_array(&self) -> [&Path; 3] {
        [&self.checkout, &self.cache, &self.temporary]
    }
}

fn list_system_paths() -> Vec<PathBuf> {
    let etc = Path::new("/etc");
    let mut paths: Vec<_> = SYSTEM_PATHS.split(' ').map(PathBuf::from).collect();
    paths.extend(ETC_PATHS.split(' ').map(|name| etc.join(name)));
    for entry in etc.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name();
        if ETC_PREFIXES.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        {
            paths.push(entry.path());
        }
    }
    paths
}

/// Leaves out the paths that do not exist.
fn canonicalize_all(paths: &[PathBuf]) -> BTreeSet<PathBuf> {
    paths.iter().filter_map(|path| path.canonicalize().ok()).collect()
}

fn remove_nested_paths(paths: BTreeSet<PathBuf>) -> Vec<PathBuf> {
    // Paths are ordered by component, so a directory comes right before its descendants.
    let mut paths = Vec::from_iter(paths);
    paths.dedup_by(|path, previous| path.starts_with(previous));
    paths
}
