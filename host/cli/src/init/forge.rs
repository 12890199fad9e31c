//! The part of `stagehost init` that is about a code host.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use merge_queue_model::ForgeType;
use merge_queue_model::uri::Location;

use super::quote;
use crate::config::Config;
use crate::doctor::Examiner;

#[derive(Args)]
#[command(next_help_heading = "Pull requests")]
#[group(skip)]
pub struct Options {
    /// Land this code host's pull requests [default: github for github.com, unless there is a --build].
    #[arg(long, conflicts_with = "fake")]
    forge: Option<Kind>,
    /// Its API [default: where that usually is].
    #[arg(long, value_name = "URL")]
    api: Option<String>,
    /// A status or check run that each candidate must pass [default: those that the branch requires].
    #[arg(long = "check", value_name = "NAME", conflicts_with_all = ["build", "fake"])]
    pub checks: Vec<String>,
    /// Sign in as the GitHub App with this id.
    #[arg(long, value_name = "ID", requires_all = ["installation", "app_key"], conflicts_with_all = ["token_env", "fake"])]
    app: Option<String>,
    /// The id of the App's installation.
    #[arg(long, value_name = "ID", requires = "app")]
    installation: Option<u64>,
    /// The App's private key.
    #[arg(long, value_name = "FILE", requires = "app")]
    app_key: Option<PathBuf>,
    /// The variable that holds the secret of its webhooks. Without them the queue polls.
    #[arg(long, value_name = "NAME")]
    webhook_secret_env: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Github,
    #[value(alias = "forgejo")]
    Gitea,
}

/// Pieces of `stagehost.toml`.
#[derive(Default)]
pub struct Text {
    /// The key that names the credential, for the repository's table.
    pub sign_in: String,
    pub tables: String,
    /// Empty if there is no code host.
    pub queue: String,
}

impl Options {
    pub fn text(
        &self,
        url: &str,
        token_env: Option<&str>,
        has_build: bool,
        queue: &str,
    ) -> Result<Text> {
        let by_token = token_env.map(|name| format!("token_env = {}\n", quote(name)));
        let is_github = !has_build && Location::of_remote(url).host == "github.com";
        let (name, kind) = match self.forge.or(is_github.then_some(Kind::Github)) {
            Some(Kind::Github) => ("github", ForgeType::GitHub),
            Some(Kind::Gitea) => ("gitea", ForgeType::Gitea),
            None => {
                ensure!(
                    has_build,
                    "pass --build with a command that tests a change, or --forge to use a code host's CI"
                );
                let is_plain =
                    self.api.is_none() && self.app.is_none() && self.webhook_secret_env.is_none();
                ensure!(is_plain, "--api, --app and --webhook-secret-env need --forge");
                return Ok(Text { sign_in: by_token.unwrap_or_default(), ..Text::default() });
            }
        };
        let api = self
            .api
            .as_deref()
            .map_or_else(|| kind.usual_api(url), |api| api.trim_end_matches('/').to_owned());
        let mut tables = String::new();
        let sign_in = match (by_token, &self.app, self.installation.zip(self.app_key.as_ref())) {
            (Some(key), ..) => key,
            (None, Some(id), Some((installation, key))) => {
                let key = quote(&std::path::absolute(key)?.to_string_lossy());
                let url = quote(&format!("{api}/app/installations/{installation}/access_tokens"));
                tables += &format!(
                    "\n[apps.{name}]\nissuer = {}\nkey_file = {key}\ntoken_url = {url}\n",
                    quote(id)
                );
                format!("app = \"{name}\"\n")
            }
            _ => bail!(
                "a code host needs a sign-in; pass --token-env, or --app with --installation and --app-key"
            ),
        };
        // Enterprise Server has GraphQL beside its REST API.
        let root = quote(api.trim_end_matches("/v3"));
        tables += &format!("\n[hosts.{name}]\nurl = {root}\n{sign_in}stages = [\"forge/*\"]\n");
        if let Some(secret) = &self.webhook_secret_env {
            tables += &format!(
                "\n# Have the code host send JSON to /webhooks/{name}.\n[bridges.{name}]\npipeline = \"forge\"\n\
                 receive = [\"webhook\"]\nscope = {}\nsecret_env = {}\nsignature_header = \"x-hub-signature-256\"\n",
                quote(queue),
                quote(secret)
            );
        }
        let api = self.api.as_ref().map(|_| format!(", api = {}", quote(&api))).unwrap_or_default();
        let queue = format!(
            "# The label or a comment `/land` queues a pull request.\nforge = {{ type = \"{name}\"{api}, label = \"land\" }}\n"
        );
        // Git reaches any other remote with the user's own keys.
        Ok(Text {
            sign_in: if url.starts_with("http") { sign_in } else { String::new() },
            tables,
            queue,
        })
    }
}

pub fn checks_key(checks: &[String]) -> String {
    let names: Vec<_> = checks.iter().map(|name| quote(name)).collect();
    format!(
        "# What CI must report on each candidate. Have it build pushes to stagehost/**.\nchecks = [{}]\n",
        names.join(", ")
    )
}

/// The checks that the branch requires of a pull request, by the names that they have on a push.
pub async fn required_checks(text: &str, path: &Path, queue: &str) -> Result<Vec<String>> {
    // Any build will do for asking.
    let examiner = Examiner::start(Config::parse(
        &format!("{text}buildkite = \"https://example.invalid\"\n"),
        path,
    )?)
    .await?;
    let examined = examiner.examine(queue).await;
    examiner.stop().await;
    let own = examined.required_checks.iter().filter(|name| !name.contains('*'));
    let checks: std::collections::BTreeSet<_> =
        own.map(|name| name.replace(" (pull_request)", " (push)")).collect();
    let causes: String = examined.problems.iter().map(|problem| format!("\n{problem}")).collect();
    ensure!(
        !checks.is_empty(),
        "found no check that the branch requires; name some with --check, or pass --build{causes}"
    );
    Ok(Vec::from_iter(checks))
}
