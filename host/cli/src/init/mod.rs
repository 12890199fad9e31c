//! `stagehost init`: checks a repository, and writes a short configuration for it.

mod forge;

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use merge_queue_model::Settings;
use stagehost_contract::Problems;
use stagehost_runtime::{Remote, probe_sandbox};
use stagehost_store::Location;

use crate::config::{self, Config, DEFAULT_DATA, DEFAULT_LISTEN, Repository};
use crate::data::Data;
use crate::terminal;

#[derive(Args)]
pub struct Init {
    /// The repository to land in: an SSH or HTTPS URL, or the path of a bare repository.
    #[arg(long, value_name = "URL", required_unless_present = "fake")]
    repo: Option<String>,
    /// A shell command, run in a checkout of each candidate. Exit status 0 passes.
    #[arg(long, value_name = "COMMAND")]
    build: Option<String>,
    /// Use fakes in place of a repository and a build, to try the API.
    #[arg(long, conflicts_with_all = ["repo", "branch", "token_env"])]
    fake: bool,
    /// The queue's name.
    #[arg(long, default_value = "main")]
    queue: String,
    /// The branch to land on [default: the repository's own default].
    #[arg(long)]
    branch: Option<String>,
    /// How many builds may run at once.
    #[arg(long, default_value_t = 4)]
    budget: u32,
    /// The variable that holds a token for HTTPS [default: your own git credentials].
    #[arg(long, value_name = "NAME")]
    token_env: Option<String>,
    /// Where to keep the data, as sqlite:FILE, or a mysql:// or postgres:// URL [default: in the data folder].
    #[arg(long, value_name = "URL")]
    database: Option<String>,
    #[arg(long, default_value = DEFAULT_LISTEN, value_name = "ADDRESS")]
    listen: String,
    #[command(flatten)]
    forge: forge::Options,
}

impl Init {
    pub async fn run(self, path: &Path) -> Result<()> {
        ensure!(!path.exists(), "{} exists already; edit it, or remove it first", path.display());
        let folder = config::folder_of(path)?;
        self.check().await?;
        let mut text = format!(
            "# Every call needs the token that `stagehost token` prints.\nlisten = {}\n",
            quote(&self.listen)
        );
        if let Some(database) = &self.database {
            text += &format!("database = {}\n", quote(database));
        }
        let mut queue = format!("\n[queues.{}]\n", toml_key(&self.queue));
        let mut has_forge = false;
        match &self.repo {
            Some(url) => {
                let url = usable_url(url).await?;
                let own = self.forge.text(
                    &url,
                    self.token_env.as_deref(),
                    self.build.is_some(),
                    &self.queue,
                )?;
                text += &format!(
                    "\n[repositories.origin]\nurl = {}\n{}{}",
                    quote(&url),
                    own.sign_in,
                    own.tables
                );
                let branch = self.probe(Config::parse(&text, path)?).await?;
                queue +=
                    &format!("repository = \"origin\"\nbranch = {}\n{}", quote(&branch), own.queue);
                has_forge = !own.queue.is_empty();
            }
            None => {
                queue += "# Nothing real is built or pushed. `?sq-fake=build-fail` in a URI makes it fail.\nfake = true\n"
            }
        }
        if let Some(build) = &self.build {
            text += &format!(
                "\n# Runs in a clean checkout of each candidate. Exit status 0 passes.\n[commands.build]\nrun = {}\n",
                quote(build)
            );
            text += "timeout = \"1h\"\n# Untracked paths to keep between builds, and more of your variables to pass on.\n";
            text += if build.contains("cargo ") { "keep = [\"target\"]\n" } else { "keep = []\n" };
            text += "pass_env = []\n";
            text += "# It runs in a sandbox that has the network and your toolchains; `sandbox = false` turns that off.\n";
            if has_forge {
                text += "# A fork's code is built only if this is a table.\n# sandbox = { read = [], network = false }\n";
            }
            queue += "build = \"build\"\n";
        } else if has_forge {
            let mut checks = self.forge.checks.clone();
            if checks.is_empty() {
                checks =
                    forge::required_checks(&[&*text, &queue].concat(), path, &self.queue).await?;
            }
            queue += &forge::checks_key(&checks);
        }
        queue += &format!(
            "# Builds at once. More land changes sooner, and spend more on guesses.\nbudget = {}\n",
            self.budget
        );
        queue += &format!(
            "# The most requests that land on one build. With 1, each has its own, and none is overtaken.\nmax_batch = {}\n",
            Settings::GOOD_MAX_BATCH
        );
        queue += &format!(
            "# How often a failure that may be a flake is tried again.\nretries = {}\n",
            Settings::GOOD_RETRIES
        );

        let settings: toml::Table = toml::from_str(queue.split_once("]\n").unwrap_or_default().1)?;
        let problems = settings.try_into::<Settings>()?.problems();
        ensure!(problems.is_empty(), "{}", problems.join("; "));
        Data::open(&folder.join(DEFAULT_DATA))?.token()?;
        // The URL may hold a password.
        let mode = if self.database.as_ref().is_some_and(|url| !url.starts_with("sqlite:")) {
            0o600
        } else {
            0o666
        };
        text += &queue;
        let file = std::fs::File::options().write(true).create_new(true).mode(mode).open(path);
        file.and_then(|mut file| file.write_all(text.as_bytes()))
            .with_context(|| format!("cannot write {}", path.display()))?;
        warn_if_builds_cannot_run(&Config::parse(&text, path)?).await;
        let next = match (has_forge, self.fake) {
            (true, _) => {
                "Try it with `stagehost doctor --try-ci`, start the daemon with `stagehost run`, and comment /land on a pull request"
            }
            (_, true) => {
                "Start the daemon with `stagehost run`, then `stagehost land --uri URI --wait`"
            }
            _ => {
                "Try the build with `stagehost doctor`. Start the daemon with `stagehost run`, then `stagehost land BRANCH --wait`"
            }
        };
        terminal::print(&format!("Wrote {}. {next}.", path.display()))
    }

    /// Returns the branch.
    async fn probe(&self, config: Config) -> Result<String> {
        let mut problems = Problems::default();
        let remote = config.named(&mut problems).repositories.remove("origin").unwrap_or_default();
        problems.or(())?;
        remote
            .probe(self.branch.as_deref(), tempfile::tempdir()?.path())
            .await
            .map_err(anyhow::Error::msg)
    }

    async fn check(&self) -> Result<()> {
        let is_name =
            (1..=235).contains(&self.queue.len()) && !self.queue.contains(char::is_control);
        ensure!(is_name, "--queue must have 1 to 235 bytes, and no control characters");
        ensure!(
            !self.queue.contains('*'),
            "--queue must name one queue; add a pattern to the file afterwards"
        );
        ensure!(
            self.build.as_ref().is_none_or(|build| !build.trim().is_empty()),
            "--build must not be empty"
        );
        let database = self.database.as_deref().map(|url| Location::parse(url, Path::new("")));
        database.transpose().map_err(|why| anyhow!("--database: {why}"))?;
        let address = tokio::net::lookup_host(&self.listen).await;
        address.map(drop).with_context(|| {
            format!("--listen must be a host and a port, such as {DEFAULT_LISTEN}")
        })
    }
}

async fn warn_if_builds_cannot_run(config: &Config) {
    let named = config.named(&mut Problems::default());
    for (name, command) in &named.commands {
        if let Some(sandbox) = command.select_sandbox(true)
            && let Err(error) = probe_sandbox(command, &sandbox, &named.protected).await
        {
            terminal::remark(&format!("Builds with [commands.{name}] will wait: {error}."));
        }
    }
}

/// Returns the URL to write down.
async fn usable_url(given: &str) -> Result<String> {
    let repository = Repository::at(given);
    let url = repository.url_from(&std::env::current_dir()?);
    let plain = without_credentials(&url);
    ensure!(
        plain == url,
        "that URL holds credentials, which would end up in the file; use {plain} with --token-env"
    );
    if repository.local_path().is_some() {
        refuse_working_clone(&url).await?;
    }
    Ok(url)
}

fn without_credentials(url: &str) -> String {
    Remote { url: url.to_owned(), ..Remote::default() }.location()
}

/// Pushing to a branch that someone has checked out would leave their files behind it.
async fn refuse_working_clone(path: &str) -> Result<()> {
    let ask = async |question: &[&str]| {
        let answer = tokio::process::Command::new("git")
            .args(["-C", path])
            .args(question)
            .output()
            .await
            .ok()?;
        answer.status.success().then(|| String::from_utf8_lossy(&answer.stdout).trim().to_owned())
    };
    if ask(&["rev-parse", "--is-bare-repository"]).await.as_deref() != Some("false") {
        return Ok(());
    }
    let instead = match ask(&["remote", "get-url", "origin"]).await {
        Some(url) => format!("use its remote instead: --repo {}", without_credentials(&url)),
        None => format!(
            "make a bare one with `git clone --bare {path} {path}.git`, pass that, and push your branches to it"
        ),
    };
    bail!(
        "{path} is a working clone, and the queue never moves a branch under someone's work; {instead}"
    )
}

pub fn quote(text: &str) -> String {
    toml::Value::from(text).to_string()
}

fn toml_key(name: &str) -> String {
    let is_bare = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if is_bare { name.to_owned() } else { quote(name) }
}
