//! What capabilities may work on, with the secrets read from the environment and from files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use stagehost_contract::{Problems, suggest};
use stagehost_runtime::{
    App, Credential, HttpHost, Limits, Named, Remote, SandboxSetting, Signing, TokenPlace,
};

use super::environment::{PREFIX, secret};
use super::{Config, read_text};

#[derive(Default, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Repository {
    pub url: String,
    token_env: Option<String>,
    token_user: Option<String>,
    app: Option<String>,
    sign_with_ssh: Option<PathBuf>,
    sign_with_gpg: Option<String>,
    /// How long a fetch may make no progress. Too short repeats slow fetches; too long hides a stall.
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<String>")]
    stall_timeout: Option<Duration>,
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Host {
    url: String,
    stages: Vec<String>,
    token_env: Option<String>,
    app: Option<String>,
    /// Without one of these the token goes as `authorization: Bearer <token>`.
    token_header: Option<String>,
    token_parameter: Option<String>,
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct AppConfig {
    issuer: String,
    key_file: PathBuf,
    token_url: String,
}

/// Those whose keys could be read.
type Apps<'a> = BTreeMap<&'a str, Option<Credential>>;

impl Config {
    pub(crate) fn named(&self, problems: &mut Problems) -> Named {
        let mut named = Named {
            commands: self.commands.clone(),
            protected: self.list_protected_resources(),
            ..Named::default()
        };
        let mut apps = Apps::new();
        for (name, app) in &self.apps {
            let read = app
                .read(&self.folder)
                .map_err(|error| problems.push(format!("[apps.{name}]: {error:#}")));
            apps.insert(name, read.ok());
        }
        for (name, repository) in &self.repositories {
            let remote = repository.remote(&self.folder, &apps).unwrap_or_else(|error| {
                problems.push(format!("[repositories.{name}]: {error}"));
                Remote { url: repository.url.clone(), ..Remote::default() }
            });
            named.repositories.insert(name.clone(), remote);
        }
        for (name, host) in &self.hosts {
            named.hosts.extend(
                host.read(&apps).map_err(|error| problems.push(format!("[hosts.{name}]: {error}"))),
            );
        }
        for (name, command) in &mut named.commands {
            match &mut command.sandbox {
                Some(SandboxSetting::Custom(sandbox)) => {
                    for path in sandbox.read.iter_mut().filter(|path| !path.starts_with("~")) {
                        *path = self.folder.join(&path);
                    }
                }
                Some(SandboxSetting::Enabled(false)) if command.limits != Limits::default() => {
                    problems.push(format!("[commands.{name}]: `limits` apply only in a sandbox; remove them, or `sandbox = false`"));
                }
                _ => {}
            }
        }
        for (name, command) in &self.commands {
            let is_secret = |passed: &&String| {
                let own = passed.strip_suffix("_FILE").unwrap_or(passed);
                own.starts_with(PREFIX)
                    || self.secret_variables().any(|secret| secret == own || secret == *passed)
            };
            for secret in command.pass_env.iter().filter(is_secret) {
                problems.push(format!(
                    "[commands.{name}]: `pass_env` would show {secret} to untested code; remove it"
                ));
            }
        }
        named
    }

    pub(super) fn secret_variables(&self) -> impl Iterator<Item = &str> {
        let named = (self.repositories.values().map(|own| &own.token_env))
            .chain(self.hosts.values().map(|own| &own.token_env))
            .chain(self.bridges.values().flat_map(|own| [&own.url_env, &own.secret_env]))
            .chain([&self.database_env]);
        named
            .flatten()
            .chain(self.proxy.iter().map(|own| &own.secret_env))
            .map(String::as_str)
            .chain(["SQ_TOKEN"])
    }

    /// As written, so they may be relative.
    pub(super) fn list_key_files(&self) -> impl Iterator<Item = &PathBuf> {
        let app_keys = self.apps.values().map(|app| &app.key_file);
        let signing_keys =
            self.repositories.values().filter_map(|repository| repository.sign_with_ssh.as_ref());
        app_keys.chain(signing_keys).chain(self.tls.iter().map(|tls| &tls.key_file))
    }

    /// The stages that may use `http`, each as `pipeline/stage` or `pipeline/*`.
    pub(crate) fn http_stages(&self) -> impl Iterator<Item = &String> {
        self.hosts.values().flat_map(|host| &host.stages)
    }
}

impl AppConfig {
    fn read(&self, folder: &Path) -> Result<Credential> {
        let pem = read_text(&folder.join(&self.key_file))?;
        Ok(Credential::App(Arc::new(App::new(self.issuer.clone(), self.token_url.clone(), pem)?)))
    }
}

impl Host {
    fn read(&self, apps: &Apps) -> Result<HttpHost> {
        let place = match (self.token_header.clone(), self.token_parameter.clone()) {
            (None, None) => TokenPlace::Bearer,
            (Some(name), None) => TokenPlace::Header(name),
            (None, Some(name)) => TokenPlace::Parameter(name),
            _ => bail!("set either `token_header` or `token_parameter`, not both"),
        };
        let credential = credential(&self.token_env, &self.app, apps)?;
        Ok(HttpHost { url: self.url.clone(), stages: self.stages.clone(), credential, place })
    }
}

impl Repository {
    pub fn at(url: &str) -> Self {
        Self { url: url.to_owned(), ..Self::default() }
    }

    fn remote(&self, folder: &Path, apps: &Apps) -> Result<Remote> {
        let user = self.token_user.clone().unwrap_or_else(|| "x-access-token".to_owned());
        let url = self.url_from(folder);
        if (self.token_env.is_some() || self.app.is_some()) && !url.starts_with("http") {
            bail!(
                "a token works only with an https:// URL; remove `token_env` or `app`, or change `url`"
            );
        }
        if self.stall_timeout.is_some_and(|timeout| timeout < Duration::from_secs(1)) {
            bail!("`stall_timeout` must be at least 1s");
        }
        let signing = match (&self.sign_with_ssh, self.sign_with_gpg.clone()) {
            (Some(_), Some(_)) => bail!("set either `sign_with_ssh` or `sign_with_gpg`, not both"),
            (Some(file), None) => Some(Signing::Ssh(folder.join(file))),
            (None, id) => id.map(Signing::Gpg),
        };
        Ok(Remote {
            url,
            login: credential(&self.token_env, &self.app, apps)?.map(|own| (user, own)),
            signing,
            stall_timeout: self.stall_timeout,
        })
    }

    /// With a path made absolute.
    pub fn url_from(&self, folder: &Path) -> String {
        let Some(path) = self.local_path().map(|path| folder.join(path)) else {
            return self.url.clone();
        };
        path.canonicalize().unwrap_or(path).to_string_lossy().into_owned()
    }

    /// As git tells them apart: a colon before any slash makes it a URL.
    pub fn local_path(&self) -> Option<&Path> {
        let is_url = self.url.split('/').next().is_some_and(|first| first.contains(':'));
        self.url.strip_prefix("file://").or((!is_url).then_some(&self.url)).map(Path::new)
    }
}

fn credential(
    token_env: &Option<String>,
    app: &Option<String>,
    apps: &Apps,
) -> Result<Option<Credential>> {
    match (token_env, app) {
        (None, None) => Ok(None),
        (Some(variable), None) => Ok(Some(Credential::Token(secret(variable, "the token")?))),
        (None, Some(name)) => (apps.get(name.as_str()).cloned()).with_context(|| {
            format!("there is no [apps.{name}]; {}", suggest(name, apps.keys().copied()))
        }),
        (Some(_), Some(_)) => bail!("set either `token_env` or `app`, not both"),
    }
}
