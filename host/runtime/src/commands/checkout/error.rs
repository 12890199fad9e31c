//! Why a checkout fails. Only [`CheckoutError::Commit`] can end a request.

use crate::commands::files::FileError;
use crate::git::GitError;

/// What git says, under `LC_ALL=C`, of a file that no machine could write. Git has no exit code for this,
/// and often gives no cause for a failed write, so any other message counts as the machine's fault.
const INVALID_FILE_MESSAGES: [&str; 6] = [
    "File name too long",
    "invalid path",
    "Invalid argument",
    "Illegal byte sequence",
    "working-tree-encoding",
    "failed to encode",
];

#[derive(Debug, thiserror::Error)]
pub(in crate::commands) enum CheckoutError {
    /// The commit's own content is the cause.
    #[error("{0}")]
    Commit(String),
    /// Work in the workspace or the mirror failed. What an earlier command left may be the cause.
    #[error("the checkout failed: {0}")]
    Local(String),
    /// A remote that the branch needs is unavailable, or the branch itself cannot be checked out.
    #[error("{0}")]
    Remote(String),
    #[error(transparent)]
    File(#[from] FileError),
}

impl CheckoutError {
    pub(super) fn from_remote(error: GitError) -> Self {
        Self::Remote(error.to_string())
    }

    /// For a failure in an empty directory, where no earlier command can be the cause.
    pub(super) fn blame_invalid_files(self) -> Self {
        let is_invalid_file = |line: &str| {
            INVALID_FILE_MESSAGES.iter().any(|text| line.contains(text))
                // A link with an empty target.
                || line.contains("unable to create symlink") && line.ends_with("No such file or directory")
        };
        match self {
            Self::Local(message) if message.lines().any(is_invalid_file) => Self::Commit(message),
            error => error,
        }
    }
}

impl From<GitError> for CheckoutError {
    fn from(error: GitError) -> Self {
        Self::Local(error.to_string())
    }
}
