//! Runs a git command that reaches the remote, and decides where its credential may go.
//!
//! A credential is passed in the environment, since any user can read a command line. Git would repeat
//! its header to whatever server a redirect names, so git follows none: the host follows those that
//! stay on the same origin.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Url;
use reqwest::header::{AUTHORIZATION, LOCATION};

use super::program::Finished;
use super::remote::UserInfo;
use super::{GitError, Mirror, Program, Result};

const MAX_REDIRECT_COUNT: usize = 5;

/// The first request of git's HTTP protocol, relative to the repository's URL.
const DISCOVERY_PATH: &str = "/info/refs";

/// Answers git's request for a password with an empty one, for a URL whose user name is a token.
const EMPTY_PASSWORD_HELPER: &str = "credential.helper=!f() { echo password=; }; f";

impl Mirror {
    /// Runs the command that `configure` makes from git and the remote's URL. It sees only the
    /// transport refs.
    pub(super) async fn run_transport(
        &self,
        configure: impl Fn(Program, &str) -> Program,
    ) -> Result<Finished> {
        self.run_transport_in(&self.transport_dir(), configure).await
    }

    /// As [`Self::run_transport`], in the given git directory of this mirror.
    pub(super) async fn run_transport_in(
        &self,
        git_dir: &Path,
        configure: impl Fn(Program, &str) -> Program,
    ) -> Result<Finished> {
        self.create_if_missing().await?;
        let authorization = self.get_authorization().await?;
        let has_credential = authorization.is_some() || self.remote.user_info().is_some();
        let mut url = self.redirected_url.lock().clone().unwrap_or_else(|| self.remote.location());
        let mut redirect_count = 0;
        loop {
            let git = self.authenticate(Program::as_user(git_dir), &url, authorization.as_deref());
            let mut finished = configure(git, &url).finish().await?;
            if let Some((_, credential)) = &self.remote.login {
                finished.stderr = credential.redact(&finished.stderr);
            }
            if finished.code == Some(0) || !has_credential {
                return Ok(finished);
            }
            // Git asks for a name when the server refuses the header.
            if finished.stderr.contains("could not read Username") {
                return Err(GitError::TokenRefused);
            }
            let is_redirect = finished.stderr.contains("The requested URL returned error: 30");
            if !is_redirect || redirect_count == MAX_REDIRECT_COUNT {
                return Ok(finished);
            }
            let Some(location) = resolve_redirect(&url, authorization.as_deref()).await? else {
                return Ok(finished);
            };
            *self.redirected_url.lock() = Some(location.clone());
            url = location;
            redirect_count += 1;
        }
    }

    /// The value of the `Authorization` header, from the configured login or else from the URL.
    async fn get_authorization(&self) -> Result<Option<String>> {
        let pair = match (&self.remote.login, self.remote.user_info()) {
            (Some((user, credential)), _) => {
                format!("{user}:{}", credential.token().await.map_err(GitError::Credential)?)
            }
            (None, Some(UserInfo { user, password: Some(password) })) => {
                format!("{user}:{password}")
            }
            _ => return Ok(None),
        };
        Ok(Some(format!("Basic {}", BASE64_STANDARD.encode(pair))))
    }

    fn authenticate(&self, git: Program, url: &str, authorization: Option<&str>) -> Program {
        const VARIABLE: &str = "STAGEHOST_GIT_CREDENTIAL";
        let git = match (authorization, self.remote.user_info()) {
            (Some(authorization), _) => {
                // Git LFS adds the suffix if the URL lacks it.
                let base = url.trim_end_matches('/').trim_end_matches(".git");
                let option =
                    |suffix| format!("--config-env=http.{base}{suffix}.extraHeader={VARIABLE}");
                git.env(VARIABLE, format!("Authorization: {authorization}"))
                    .args(["", ".git"].map(option))
            }
            // The user's own helpers are asked first.
            (None, Some(UserInfo { user, .. })) => git
                .env(VARIABLE, user)
                .args([format!("--config-env=credential.username={VARIABLE}")])
                .args(["-c", EMPTY_PASSWORD_HELPER]),
            (None, None) => return git,
        };
        git.args(["-c", "http.followRedirects=false"])
    }
}

/// Returns the repository URL to which `url` redirects, or `None` if the server does not say.
async fn resolve_redirect(url: &str, authorization: Option<&str>) -> Result<Option<String>> {
    let Some((source, mut location)) = request_redirect(url, authorization).await else {
        return Ok(None);
    };
    location.set_query(None);
    let repository = location.as_str().trim_end_matches(DISCOVERY_PATH).to_owned();
    let is_https_upgrade = location.scheme() == "https"
        && location.host() == source.host()
        && location.port().is_none()
        && source.port().is_none();
    if location.origin() == source.origin() || is_https_upgrade {
        Ok(Some(repository))
    } else {
        Err(GitError::CrossOriginRedirect { location: repository })
    }
}

/// Repeats git's first request, and returns its URL and the URL in the `Location` header.
async fn request_redirect(url: &str, authorization: Option<&str>) -> Option<(Url, Url)> {
    let base = url.trim_end_matches('/');
    let source = Url::parse(&format!("{base}{DISCOVERY_PATH}?service=git-upload-pack")).ok()?;
    let mut request = crate::http::client().ok()?.get(source.clone());
    if let Some(authorization) = authorization {
        request = request.header(AUTHORIZATION, authorization);
    }
    let response = request.send().await.ok()?;
    let location = source.join(response.headers().get(LOCATION)?.to_str().ok()?).ok()?;
    Some((source, location))
}
