//! A repository's remote, as the operator configured it.

use std::path::Path;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use reqwest::Url;

use super::listing::LIST_TIMEOUT;
use super::names::decode_text;
use super::{GitError, Mirror, Signing, program};
use crate::Credential;

/// It holds a secret, so it has no `Debug`.
#[derive(Clone, Default, PartialEq)]
pub struct Remote {
    /// An absolute path, or an SSH or HTTPS URL.
    pub url: String,
    /// A user name and its secret, for HTTPS. Without them git uses the user's own credentials.
    pub login: Option<(String, Credential)>,
    pub signing: Option<Signing>,
    /// How long a fetch may make no progress. `None` is one minute.
    pub stall_timeout: Option<Duration>,
}

/// What [`Remote::probe`] found wrong.
#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("cannot read {location}: {source}")]
    Read { location: String, source: GitError },
    #[error("{location} has no default branch; push a first commit, or name one with --branch")]
    NoDefaultBranch { location: String },
    #[error("{location} has no branch `{branch}`; push it first")]
    MissingBranch { location: String, branch: String },
    #[error("cannot push to {location}: {source}")]
    Push { location: String, source: GitError },
    #[error(transparent)]
    Git(#[from] GitError),
}

/// The credentials in an HTTP URL, percent-decoded.
pub(super) struct UserInfo {
    pub user: String,
    pub password: Option<String>,
}

impl Remote {
    /// The URL without the credentials that it may hold. Only this form goes on a command line.
    pub fn location(&self) -> String {
        let Some(mut url) = self.parse_url_with_user_info() else { return self.url.clone() };
        // Both fail only for a URL without a host, and an HTTP URL has one.
        url.set_username("").ok();
        url.set_password(None).ok();
        url.into()
    }

    pub(super) fn user_info(&self) -> Option<UserInfo> {
        let url = self.parse_url_with_user_info()?;
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        Some(UserInfo { user: decode(url.username()), password: url.password().map(decode) })
    }

    fn parse_url_with_user_info(&self) -> Option<Url> {
        let url = Url::parse(&self.url).ok()?;
        let has_user_info = !url.username().is_empty() || url.password().is_some();
        (matches!(url.scheme(), "http" | "https") && has_user_info).then_some(url)
    }

    /// Checks, changing nothing, that a branch can be read and pushed to, and commits signed. Returns
    /// its name, which is the repository's default unless given. `scratch` is an empty directory.
    pub async fn probe(&self, branch: Option<&str>, scratch: &Path) -> Result<String, ProbeError> {
        program::check_version().await?;
        let location = self.location();
        let mirror = Mirror::open(scratch, self.clone()).await;
        mirror.create_if_missing().await?;
        let listing = mirror.run_transport(|git, url| {
            git.args(["ls-remote", "--symref", "--", url, "HEAD"]).timeout(LIST_TIMEOUT)
        });
        let listing = match listing.await.and_then(|finished| finished.into_stdout()) {
            Ok(listing) => decode_text(&listing),
            Err(source) => return Err(ProbeError::Read { location, source }),
        };
        let default_branch =
            listing.strip_prefix("ref: refs/heads/").and_then(|rest| rest.split('\t').next());
        let Some(branch) = branch.or(default_branch).map(str::to_owned) else {
            return Err(ProbeError::NoDefaultBranch { location });
        };
        if mirror.refs(&[format!("refs/heads/{branch}")]).await?.is_empty() {
            return Err(ProbeError::MissingBranch { location, branch });
        }
        mirror.check_push_access().await.map_err(|source| ProbeError::Push { location, source })?;
        mirror.try_signing().await?;
        Ok(branch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn location_has_no_credentials() {
        for (url, expected) in [
            ("https://user:p%40ss@example.com/org/app.git", "https://example.com/org/app.git"),
            ("https://token@example.com:8443/app", "https://example.com:8443/app"),
            ("https://Example.com/a@b", "https://Example.com/a@b"),
            ("git@example.com:org/app.git", "git@example.com:org/app.git"),
            ("ssh://git@example.com/app", "ssh://git@example.com/app"),
        ] {
            assert_eq!(Remote { url: url.into(), ..Remote::default() }.location(), expected);
        }
    }
}
