//! `stagehost.toml`. `docs/configuration.md` describes each key.

mod access;
mod environment;
mod named;
mod protected;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use stagehost_brokers::{Encoder, Transport};
use stagehost_contract::Capability;
use stagehost_runtime::CommandConfig;
use stagehost_store::Location;

use self::access::{ProxyConfig, TlsConfig};
pub use self::environment::{optional_secret, secret};
pub use self::named::Repository;
use self::named::{AppConfig, Host};
use crate::bridges::{BridgeConfig, Embedded};
use crate::housekeeping::Retention;
use crate::telemetry::LogFormat;

pub const DEFAULT_LISTEN: &str = "127.0.0.1:8081";
pub const DEFAULT_DATA: &str = ".stagehost";

/// The keys of [`Config`]. Any other has to be the table that declares some pipeline's scopes.
pub const KEYS: [&str; 22] = [
    "listen",
    "advertise",
    "data",
    "database",
    "database_env",
    "lease",
    "memory_mib",
    "work",
    "compile_cache",
    "log_format",
    "otlp",
    "retention",
    "plugins",
    "calls_per_second",
    "tls",
    "proxy",
    "apps",
    "repositories",
    "commands",
    "hosts",
    "pipelines",
    "bridges",
];
/// Only a restart can change the first so many.
const FIXED: usize = 12;

/// What stagehost.toml holds. Relative paths start at its folder.
#[derive(Default, Deserialize, schemars::JsonSchema)]
pub struct Config {
    /// A host and a port. With port 0 the daemon picks one.
    #[serde(default = "default_listen")]
    pub(crate) listen: String,
    /// The folder of the token, the mirrors and the build logs.
    #[serde(default = "default_data")]
    pub(crate) data: PathBuf,
    /// The host and port at which other hosts reach this one.
    pub(crate) advertise: Option<String>,
    /// A sqlite:, mysql:// or postgres:// URL.
    database: Option<String>,
    /// The variable that holds that URL instead.
    database_env: Option<String>,
    /// Too short, and a stall of the host or the database moves its shards. Too long delays a take-over.
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<String>")]
    lease: Option<Duration>,
    /// Too little makes a busy host read the same rows again and again.
    memory_mib: Option<u32>,
    work: Option<PathBuf>,
    compile_cache: Option<PathBuf>,
    /// A watched folder of components and pipelines.
    pub(crate) plugins: Option<PathBuf>,
    #[serde(default)]
    pub(crate) log_format: LogFormat,
    /// The base URL of a collector that takes traces as OTLP over HTTP.
    pub(crate) otlp: Option<String>,
    #[serde(default)]
    pub(crate) retention: Retention,
    /// For each named token and each user of the proxy.
    calls_per_second: Option<NonZeroU32>,
    tls: Option<TlsConfig>,
    proxy: Option<ProxyConfig>,
    #[serde(default)]
    apps: BTreeMap<String, AppConfig>,
    #[serde(default)]
    hosts: BTreeMap<String, Host>,
    #[serde(default)]
    repositories: BTreeMap<String, Repository>,
    #[serde(default)]
    commands: BTreeMap<String, CommandConfig>,
    #[serde(default)]
    pub(crate) pipelines: BTreeMap<String, PipelineConfig>,
    #[serde(default)]
    pub(crate) bridges: BTreeMap<String, BridgeConfig>,
    #[serde(skip)]
    pub(crate) embedded: Embedded,
    /// No periodic message is sent.
    #[serde(skip)]
    pub(crate) is_passive: bool,
    /// The whole file, for the tables that only pipelines understand.
    #[serde(skip)]
    pub(crate) tables: toml::Table,
    /// The variables that changed it.
    #[serde(skip)]
    pub(crate) overrides: Vec<String>,
    /// What relative paths start from.
    #[serde(skip)]
    pub(crate) folder: PathBuf,
    #[serde(skip)]
    path: PathBuf,
}

#[derive(Clone, Default, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct PipelineConfig {
    /// The folder of its `pipeline.toml`. A bundled pipeline needs none.
    pub path: Option<PathBuf>,
    pub grant: Vec<Capability>,
    /// How long a settled message is kept, in place of what its `pipeline.toml` says.
    pub retention: Option<String>,
    /// Keys that replace those of its stages, and stages to add.
    #[schemars(with = "BTreeMap<String, BTreeMap<String, serde_json::Value>>")]
    pub stages: BTreeMap<String, toml::Table>,
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    pub settings: toml::Table,
}

fn default_listen() -> String {
    DEFAULT_LISTEN.to_owned()
}

fn default_data() -> PathBuf {
    DEFAULT_DATA.into()
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display();
        let text = std::fs::read_to_string(path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                anyhow!("there is no {name} here; run `stagehost init`, or pass --config")
            }
            ErrorKind::InvalidData => anyhow!("{name} is not UTF-8 text; save it as that"),
            _ => anyhow!("cannot read {name}: {error}"),
        })?;
        Self::parse(&text, path)
    }

    /// As if the file at `path` had this text.
    pub(crate) fn parse(text: &str, path: &Path) -> Result<Self> {
        let in_file = |error| unreadable(text, error).context(path.display().to_string());
        let mut tables = toml::from_str(text).map_err(in_file)?;
        let overrides = environment::apply_overrides(&mut tables)?;
        // Only the text knows its lines.
        let mut config: Self = match overrides.is_empty() {
            true => toml::from_str(text).map_err(in_file)?,
            false => (tables.clone().try_into())
                .with_context(|| format!("{} with {}", path.display(), overrides.join(", ")))?,
        };
        ensure!(
            config.retention.shortest().as_secs() > 0,
            "each time in [retention] must be at least 1s"
        );
        ensure!(
            config.otlp.as_ref().is_none_or(|url| url.starts_with("http")),
            "`otlp` must be a URL, such as http://localhost:4318"
        );
        (config.tables, config.overrides) = (tables, overrides);
        config.folder = folder_of(path)?;
        config.path = std::path::absolute(path)?;
        config.data = config.folder.join(&config.data);
        Ok(config)
    }

    /// Has the bridge of this name use a transport of the program's own, such as a channel.
    pub fn with_transport(mut self, bridge: &str, transport: impl Transport + 'static) -> Self {
        self.embedded.transports.insert(bridge.to_owned(), Arc::new(transport));
        self
    }

    /// Adds an `encoding` that bridges can name.
    pub fn with_encoder(mut self, name: &str, encoder: impl Encoder + 'static) -> Self {
        self.embedded.encoders.insert(name.to_owned(), Arc::new(encoder));
        self
    }

    /// For a daemon that only answers calls, and keeps its data in `scratch`.
    pub(crate) fn passive(self, scratch: &Path) -> Self {
        let (listen, data, work) =
            ("127.0.0.1:0".to_owned(), scratch.join("data"), Some(scratch.join("work")));
        let (advertise, database, database_env, bridges, tls, proxy) = Default::default();
        Self {
            listen,
            data,
            work,
            advertise,
            database,
            database_env,
            bridges,
            tls,
            proxy,
            is_passive: true,
            ..self
        }
    }

    /// The same file as it is now, unless that would need a restart.
    pub(crate) fn read_again(&self) -> Result<Self> {
        let new = Self { embedded: self.embedded.clone(), ..Self::read(&self.path)? };
        let fixed =
            KEYS[..FIXED].iter().find(|key| self.tables.get(**key) != new.tables.get(**key));
        match fixed.or((self.tls.is_some() != new.tls.is_some()).then_some(&"tls")) {
            Some(key) => {
                bail!("`{key}` cannot change while the daemon runs; restart it, or put that back")
            }
            None => Ok(new),
        }
    }

    pub(crate) fn database(&self) -> Result<Location> {
        let (key, url) = match (&self.database, &self.database_env) {
            (None, None) => return Ok(Location::sqlite(self.data.join("stagehost.db"))),
            (Some(url), None) => ("`database`", url.clone()),
            (None, Some(variable)) => (variable.as_str(), secret(variable, "the database's URL")?),
            _ => bail!("set either `database` or `database_env`, not both"),
        };
        Location::parse(&url, &self.folder).map_err(|why| anyhow!("{key}: {why}"))
    }

    pub(crate) fn lease(&self) -> Result<Duration> {
        let lease = self.lease.unwrap_or(Duration::from_secs(6));
        ensure!((1..=600).contains(&lease.as_secs()), "`lease` must be from 1s to 10m");
        Ok(lease)
    }

    pub(crate) fn memory_bytes(&self) -> Result<usize> {
        ensure!(self.memory_mib != Some(0), "`memory_mib` must be 1 or more");
        Ok((self.memory_mib.unwrap_or(64) as usize) << 20)
    }

    /// Where builds run: outside the data folder, and outside any repository that the file is in.
    pub(crate) fn work(&self) -> Result<PathBuf> {
        create_directory(self.locate_work(), "work")
    }

    pub(crate) fn compile_cache(&self) -> Result<PathBuf> {
        create_directory(self.locate_compile_cache(), "compile_cache")
    }

    fn locate_work(&self) -> Option<PathBuf> {
        let digest = hex::encode(&Sha256::digest(self.data.as_os_str().as_encoded_bytes())[..8]);
        self.locate_directory(self.work.as_deref(), &format!("work/{digest}"))
    }

    fn locate_compile_cache(&self) -> Option<PathBuf> {
        self.locate_directory(self.compile_cache.as_deref(), "compiled")
    }

    /// `default` is relative to Stagehost's part of the user's cache directory, if there is one.
    fn locate_directory(&self, configured: Option<&Path>, default: &str) -> Option<PathBuf> {
        let in_cache = || dirs::cache_dir().map(|cache| cache.join("stagehost").join(default));
        configured.map(|path| self.folder.join(path)).or_else(in_cache)
    }
}

/// `key` is the setting that names `directory`.
fn create_directory(directory: Option<PathBuf>, key: &str) -> Result<PathBuf> {
    let fix = format!("set `{key}` in stagehost.toml to a folder that can be written");
    let directory = directory.with_context(|| fix.clone())?;
    std::fs::create_dir_all(&directory)
        .with_context(|| format!("cannot create {}; {fix}", directory.display()))?;
    Ok(directory)
}

pub fn schema() -> schemars::Schema {
    #[derive(schemars::JsonSchema)]
    #[schemars(title = "stagehost.toml", extend("additionalProperties" = { "type": "object" }))]
    #[expect(dead_code, reason = "it is only described")]
    struct Whole {
        #[schemars(flatten)]
        host: Config,
        /// The merge queues, by name.
        queues: Option<BTreeMap<String, merge_queue_model::Settings>>,
    }
    schemars::schema_for!(Whole)
}

pub fn read(file: &Path) -> Result<Vec<u8>> {
    std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))
}

pub fn read_text(file: &Path) -> Result<String> {
    std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
}

/// The parser quotes the line that it stumbled on, which must not show a password.
fn unreadable(text: &str, mut error: toml::de::Error) -> anyhow::Error {
    let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    let number = before.matches('\n').count();
    if text.lines().nth(number).is_some_and(|line| {
        ["://", "token", "secret", "password"].iter().any(|word| line.contains(word))
    }) {
        error.set_input(None);
        return anyhow!("line {}: {error}", number + 1);
    }
    error.into()
}

pub fn folder_of(file: &Path) -> Result<PathBuf> {
    let folder = std::path::absolute(file)?.parent().map(Path::to_owned).unwrap_or_default();
    folder.canonicalize().with_context(|| format!("cannot find {}", folder.display()))
}
