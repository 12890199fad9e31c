//! Landlock rulesets. Each function restricts the calling thread for the rest of its life.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, NetPort, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetError, Scope, path_beneath_rules,
};
use parking_lot::Mutex;

use crate::commands::sandbox::{Policy, SandboxError};

/// The first version that keeps signals and abstract Unix sockets inside a sandbox, from Linux 6.12.
const MIN_ABI: ABI = ABI::V6;

/// The version that adds pathname Unix sockets.
const MAX_ABI: ABI = ABI::V9;

const DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

/// Programs can do without these files of `/etc`, but fail on one that exists and cannot be opened.
const OPTIONAL_ETC_PATHS: &str = "debian_version lsb-release redhat-release system-release \
    fedora-release centos-release alpine-release arch-release timezone hostname host.conf gai.conf \
    ld.so.conf ld.so.conf.d locale.alias gitattributes shells inputrc terminfo magic gnutls perl";

/// Landlock has only allow rules, so blocking a port takes a rule for each of the others. Those rulesets
/// are built once. The key is the blocked ports, and whether the ruleset allows renames.
static PORT_RULESETS: Mutex<BTreeMap<(Vec<u16>, bool), RulesetCreated>> =
    Mutex::new(BTreeMap::new());

/// Lets the monitor signal only the processes that descend from it, which is how it finds them all.
pub(super) fn restrict_monitor() -> Result<(), SandboxError> {
    let ruleset = create_strict_ruleset().scope(Scope::from_all(MIN_ABI)).map_err(|_| {
        SandboxError::Setup("it needs Linux 6.12 or later, with Landlock enabled".to_owned())
    })?;
    create_allowing_renames(ruleset)?.restrict_self()?;
    Ok(())
}

/// Enforces the whole policy, for a command that has no namespaces.
pub(super) fn restrict_command(policy: &Policy) -> Result<(), SandboxError> {
    let mut readable = vec![PathBuf::from("/proc")];
    let mut listable = Vec::new();
    let optional = OPTIONAL_ETC_PATHS.split(' ').map(|name| Path::new("/etc").join(name));
    for path in
        policy.readable.iter().cloned().chain(optional).filter_map(|path| path.canonicalize().ok())
    {
        split_around_hidden(path, &policy.hidden, &mut readable, &mut listable);
    }
    readable.extend(policy.object_stores.iter().cloned());
    let device_access = AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev;
    create_strict_ruleset()
        .handle_access(AccessFs::from_all(MIN_ABI))?
        .scope(Scope::from_all(MIN_ABI))?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(MAX_ABI))?
        .create()?
        .add_rules(path_beneath_rules(readable, AccessFs::from_read(MAX_ABI)))?
        .add_rules(path_beneath_rules(listable, AccessFs::ReadDir))?
        .add_rules(path_beneath_rules(DEVICES, device_access))?
        .add_rules(path_beneath_rules(policy.writable.as_array(), AccessFs::from_all(MAX_ABI)))?
        .restrict_self()?;
    block_ports(&policy.blocked_ports, true)
}

/// Closes what a shared network namespace leaves open. A file system rule would forbid bubblewrap's mounts.
pub(super) fn restrict_namespaced_command(policy: &Policy) -> Result<(), SandboxError> {
    if !policy.has_network {
        return Ok(());
    }
    Ruleset::default().scope(Scope::AbstractUnixSocket)?.create()?.restrict_self()?;
    if create_strict_ruleset().handle_access(AccessNet::ConnectTcp).is_ok() {
        block_ports(&policy.blocked_ports, false)
    } else if policy.requires_port_blocking && !policy.blocked_ports.is_empty() {
        Err(SandboxError::CannotBlockPorts(policy.blocked_ports.clone()))
    } else {
        Ok(())
    }
}

pub(super) fn can_restrict_unix_sockets() -> bool {
    create_strict_ruleset().handle_access(AccessFs::ResolveUnix).is_ok()
}

fn block_ports(ports: &[u16], allows_renames: bool) -> Result<(), SandboxError> {
    if ports.is_empty() {
        return Ok(());
    }
    let mut rulesets = PORT_RULESETS.lock();
    let key = (ports.to_vec(), allows_renames);
    if !rulesets.contains_key(&key) {
        let ruleset = create_strict_ruleset().handle_access(AccessNet::ConnectTcp)?;
        let ruleset =
            if allows_renames { create_allowing_renames(ruleset) } else { ruleset.create() };
        let allowed = (0..=u16::MAX).filter(|port| !ports.contains(port));
        let rules =
            allowed.map(|port| Ok::<_, RulesetError>(NetPort::new(port, AccessNet::ConnectTcp)));
        rulesets.insert(key.clone(), ruleset?.add_rules(rules)?);
    }
    let ruleset = rulesets[&key].try_clone()?;
    drop(rulesets);
    ruleset.restrict_self()?;
    Ok(())
}

/// Its methods fail for a feature that the kernel lacks.
fn create_strict_ruleset() -> Ruleset {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement)
}

/// Once any layer restricts files, a layer that does not allow renames between directories denies them.
fn create_allowing_renames(ruleset: Ruleset) -> Result<RulesetCreated, RulesetError> {
    let ruleset = ruleset.handle_access(AccessFs::Refer)?.create()?;
    ruleset.add_rules(path_beneath_rules(["/"], AccessFs::Refer))
}

/// A rule covers a whole tree, so a directory with a hidden path in it is replaced by its other entries.
fn split_around_hidden(
    path: PathBuf,
    hidden: &[PathBuf],
    readable: &mut Vec<PathBuf>,
    listable: &mut Vec<PathBuf>,
) {
    let inside: Vec<&Path> =
        hidden.iter().map(PathBuf::as_path).filter(|hidden| hidden.starts_with(&path)).collect();
    if inside.is_empty() {
        return readable.push(path);
    }
    if inside.contains(&path.as_path()) {
        return;
    }
    for entry in path.read_dir().into_iter().flatten().flatten() {
        // A rule for a symbolic link would apply to its target.
        if entry.file_type().is_ok_and(|file_type| !file_type.is_symlink()) {
            split_around_hidden(entry.path(), hidden, readable, listable);
        }
    }
    if !inside.iter().any(|hidden| hidden.is_dir()) {
        listable.push(path);
    }
}

impl From<RulesetError> for SandboxError {
    fn from(error: RulesetError) -> Self {
        Self::Setup(format!("Landlock: {error}"))
    }
}
