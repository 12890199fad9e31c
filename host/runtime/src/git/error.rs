//! The ways in which an operation on a mirror fails.

use std::path::{Path, PathBuf};
use std::time::Duration;

use humantime::format_duration;

pub(crate) type Result<T> = std::result::Result<T, GitError>;

/// No variant holds a credential, so each can be logged, stored and shown.
#[derive(Debug, thiserror::Error)]
pub enum GitError {
    #[error("{0:?} is not 40 lower-case hex digits")]
    InvalidObjectId(String),
    #[error("{0:?} is not a valid full ref name, such as refs/heads/main")]
    InvalidRefName(String),
    #[error("stagehost.toml has no [repositories.{name}]; {suggestion}")]
    UnknownRepository { name: String, suggestion: String },
    #[error("cannot run git ({0}); is it on PATH?")]
    Spawn(#[source] std::io::Error),
    #[error("{found} is too old; install git {required} or later")]
    UnsupportedVersion { found: String, required: String },
    #[error("cannot write {}: {source}", path.display())]
    Write { path: PathBuf, source: std::io::Error },
    #[error("git {subcommand} timed out after {}", format_duration(*timeout))]
    Timeout { subcommand: String, timeout: Duration },
    #[error(
        "git {subcommand} stalled: it made no progress for {}; the next attempt waits twice as long",
        format_duration(*timeout)
    )]
    Stalled { subcommand: String, timeout: Duration },
    /// Git exited with an error. `stderr` is for people: the cause is not derived from it.
    #[error("{stderr}")]
    Failed { exit_code: Option<i32>, stderr: String },
    /// The push was sent, and the remote did not report its result.
    #[error("{message}")]
    PushUnconfirmed { message: String },
    #[error("cannot parse the output of git {subcommand}")]
    UnexpectedOutput { subcommand: &'static str },
    #[error("the mirror has no commit {0}")]
    MissingCommit(String),
    #[error("{0:#}")]
    Credential(anyhow::Error),
    #[error("the remote refused the token; it may have expired or been revoked")]
    TokenRefused,
    #[error(
        "the remote redirects to another server, {location}, to which the credential is not sent; \
         if the repository has moved there, change its `url`"
    )]
    CrossOriginRedirect { location: String },
    #[error("cannot sign with {key}: {source}")]
    Signing { key: String, source: Box<GitError> },
    #[error(
        "cannot pass a commit to other hosts; let the remote accept pushes under {prefix}: {source}"
    )]
    Sharing { prefix: &'static str, source: Box<GitError> },
}

impl GitError {
    pub(super) fn from_write(path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |source| Self::Write { path: path.to_owned(), source }
    }

    /// Whether a corrupt mirror could be the cause. Only an integrity check tells whether it is.
    pub(super) fn may_be_corruption(&self) -> bool {
        match self {
            Self::Failed { .. }
            | Self::PushUnconfirmed { .. }
            | Self::UnexpectedOutput { .. }
            | Self::MissingCommit(_) => true,
            Self::Signing { source, .. } | Self::Sharing { source, .. } => {
                source.may_be_corruption()
            }
            _ => false,
        }
    }
}
