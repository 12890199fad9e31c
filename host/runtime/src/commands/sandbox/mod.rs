//! Isolates a command from the daemon, the user's files and other commands.
//!
//! A [`Policy`] says what one run may reach, and a [`Backend`] enforces it. What a command may read is an
//! allowlist, so a secret elsewhere on the machine needs no rule.

mod credentials;
#[cfg(target_os = "linux")]
mod linux;
mod policy;
mod toolchains;
#[cfg(not(target_os = "linux"))]
mod unsupported;

use std::path::PathBuf;

#[cfg(target_os = "linux")]
pub(super) use self::linux::{Monitor, spawn_confined};
pub(super) use self::policy::{Policy, WritableDirectories};
#[cfg(not(target_os = "linux"))]
pub(super) use self::unsupported::{Monitor, spawn_confined};

#[derive(Clone, Debug, PartialEq)]
pub enum Backend {
    /// Namespaces, made by the program at this path.
    Bubblewrap(PathBuf),
    /// Landlock and seccomp, which need no program and no user namespaces.
    Landlock,
}

#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    #[error(
        "this machine cannot isolate commands ({reasons}); install bubblewrap on Linux, or set \
         `sandbox = false` to run queued code with all the access of the daemon's user"
    )]
    Unavailable { reasons: String },
    #[error(
        "blocking the TCP ports {0:?} of the daemon's database and brokers needs Landlock on Linux \
         6.7 or later; set `sandbox = {{}}` for no network, or `sandbox = {{ network = true }}` to \
         leave them reachable"
    )]
    CannotBlockPorts(Vec<u16>),
    #[error("`read` in `sandbox` names {}, which does not exist", .0.display())]
    MissingReadPath(PathBuf),
    #[error("cannot create a directory to try the sandbox in: {0}")]
    Scratch(std::io::Error),
    #[error("cannot set up the sandbox: {0}")]
    Setup(String),
}

/// What the monitor of a sandbox found by the time that the command ended.
#[derive(Default)]
pub(super) struct MonitorReport {
    /// Describes the limit for which the command was killed.
    pub exceeded_limit: Option<String>,
    /// Some process of the command could not be ended.
    pub has_surviving_processes: bool,
}

impl std::fmt::Display for Backend {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Bubblewrap(_) => "bubblewrap",
            Self::Landlock => "Landlock",
        })
    }
}

impl From<std::io::Error> for SandboxError {
    fn from(error: std::io::Error) -> Self {
        Self::Setup(error.to_string())
    }
}
