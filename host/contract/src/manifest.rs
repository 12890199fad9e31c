//! `pipeline.toml`, as written. [`crate::Registry`] checks it against its contract.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::routing::{self, Exchange};
use crate::{Contract, Problems};

/// A pipeline's text, from which all else about it follows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    /// `pipeline.toml`, with the operator's changes.
    pub manifest: String,
    /// The `.proto` files, by import path.
    pub files: BTreeMap<String, String>,
}

impl Definition {
    pub fn compile(&self) -> Result<(Manifest, Contract), Problems> {
        let mut manifest: Manifest =
            toml::from_str(&self.manifest).map_err(|error| error.to_string())?;
        manifest.stages = routing::with_instances(manifest.stages)?;
        let contract = Contract::compile(self.files.clone(), &manifest.contract.include)?;
        Ok((manifest, contract))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub name: String,
    pub contract: ContractFiles,
    /// The table of `stagehost.toml` that declares this pipeline's scopes and their settings.
    /// Without one, every scope has the pipeline's settings.
    pub scopes: Option<String>,
    /// How long a settled message is kept, which is also how long its id blocks a repeat. Longer
    /// costs disk; shorter lets a late repeat through.
    #[serde(with = "humantime_serde", default = "default_retention")]
    pub retention: Duration,
    #[serde(default)]
    pub retry: Retry,
    #[serde(default)]
    pub topics: BTreeMap<String, TopicManifest>,
    #[serde(default)]
    pub exchanges: BTreeMap<String, Exchange>,
    /// Each queue's binding keys, by exchange.
    #[serde(default)]
    pub queues: BTreeMap<String, BTreeMap<String, Vec<String>>>,
    pub stages: BTreeMap<String, StageManifest>,
    /// These come from the operator's configuration.
    #[serde(default)]
    pub bridges: BTreeMap<String, BridgeManifest>,
    #[serde(default)]
    pub periodic: Vec<Periodic>,
    #[serde(default)]
    pub expiry: Vec<Expiry>,
    #[serde(default)]
    pub settings: toml::Table,
}

fn default_retention() -> Duration {
    Duration::from_secs(3600)
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ContractFiles {
    /// The folder that imports are relative to, itself relative to `pipeline.toml`.
    pub root: PathBuf,
    /// Prefixes of the files under it that form the contract. All of them, if empty.
    #[serde(default)]
    pub include: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TopicManifest {
    /// The name in storage. The key, if unset.
    pub name: Option<String>,
    /// Pending messages of a partition collapse into the newest, and a new one ends a hold.
    #[serde(default)]
    pub wakeups: bool,
    /// Other pipelines may read it.
    #[serde(default)]
    pub export: bool,
    /// The pipeline that exports it.
    pub from: Option<String>,
    /// Replaces the pipeline's policy.
    pub retry: Option<Retry>,
    /// A setting that must be true in every scope before a bridge may bring this topic in.
    pub receive_needs: Option<String>,
}

/// What a bridge changes in the wiring. All hosts must agree on that much.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct BridgeManifest {
    pub send: Vec<String>,
    pub receive: Vec<String>,
    /// A pipeline that imports what is sent, and no longer gets it.
    pub instead_of: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConsumerManifest {
    pub queue: String,
    /// The stage's name, if unset.
    pub tag: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct StageManifest {
    /// `<stage>.wasm` beside `pipeline.toml`, if unset.
    pub component: Option<PathBuf>,
    /// The stage whose messages this one sees first, and passes on by settling them.
    pub before: Option<String>,
    /// With `before`, all that the other stage consumes unless some are named.
    pub consumes: Vec<String>,
    /// It also consumes whatever is routed to these queues.
    pub consumers: Vec<ConsumerManifest>,
    /// It runs once for each, as `<stage>.<id>`.
    pub instances: Option<Vec<String>>,
    /// The stage and the id of which this is an instance.
    #[serde(skip)]
    pub instance: Option<(String, String)>,
    pub publishes: Vec<String>,
    /// The prefixes of the state keys that it may write.
    pub writes: Vec<String>,
    pub capabilities: Vec<Capability>,
    pub service: Option<ServiceManifest>,
    /// Its own settings, in place of the pipeline's.
    pub settings: Option<toml::Table>,
    /// An instance may serve later deliveries, of any scope.
    pub reuse: bool,
    /// The guest's own time for one delivery, during which its scope waits.
    #[serde(with = "humantime_serde")]
    pub timeout: Duration,
    pub memory_mib: u32,
    /// For all that one delivery publishes.
    pub output_mib: u32,
    pub most_publishes: u32,
    /// For all that one delivery writes.
    pub state_mib: u32,
    pub most_writes: u32,
    pub log_kib: u32,
    /// After this many dead letters in a row the stage is held, since it is more likely broken than
    /// the messages are.
    pub most_rejections: u32,
}

impl StageManifest {
    /// What `pipeline.toml` calls it, which for an instance is not its own `name`.
    pub fn written_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.instance.as_ref().map_or(name, |(stage, _)| stage)
    }
}

impl Default for StageManifest {
    fn default() -> Self {
        Self {
            component: None,
            before: None,
            consumes: Vec::new(),
            consumers: Vec::new(),
            instances: None,
            instance: None,
            publishes: Vec::new(),
            writes: Vec::new(),
            capabilities: Vec::new(),
            service: None,
            settings: None,
            reuse: false,
            timeout: Duration::from_secs(10),
            memory_mib: 256,
            output_mib: 64,
            most_publishes: 10_000,
            state_mib: 64,
            most_writes: 10_000,
            log_kib: 64,
            most_rejections: 10,
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServiceManifest {
    /// A gRPC service of the contract, by its full name.
    pub name: String,
    /// The request field that holds the scope. A method without it has no state.
    pub scope: String,
    /// The methods that change nothing, which any role may call.
    #[serde(default)]
    pub read: Vec<String>,
    /// Those for the role `submit`. The rest need `operate`.
    #[serde(default)]
    pub submit: Vec<String>,
    /// The request field that the host overwrites with the caller's roles.
    pub roles: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Capability {
    Git,
    Commands,
    Http,
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Git => "git",
            Self::Commands => "commands",
            Self::Http => "http",
        })
    }
}

/// A message that the host publishes in each scope at an interval. Missed ticks collapse.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Periodic {
    pub topic: String,
    pub partition: String,
    #[serde(with = "humantime_serde")]
    pub every: Duration,
    #[serde(default)]
    pub payload: toml::Table,
    /// It is sent only in scopes that have this setting.
    pub needs: Option<String>,
}

impl Periodic {
    /// Takes a scope's settings, as JSON.
    pub fn is_sent_with(&self, settings: &str) -> bool {
        let is_set =
            |key| settings.parse().is_ok_and(|own: serde_json::Value| own.get(key).is_some());
        self.needs.as_ref().is_none_or(is_set)
    }
}

/// State that the host deletes once it has not been written for a while.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Expiry {
    pub prefixes: Vec<String>,
    #[serde(with = "humantime_serde")]
    pub after: Duration,
    /// A setting that takes the place of `after` in the scopes that have it.
    pub setting: Option<String>,
}

impl Expiry {
    /// Takes a scope's settings, as JSON.
    pub fn after_with(&self, settings: &str) -> Duration {
        let own = |key| {
            let settings: serde_json::Value = settings.parse().ok()?;
            humantime_serde::deserialize(settings.get(key)?).ok()
        };
        self.setting.as_ref().and_then(own).unwrap_or(self.after)
    }
}

/// What follows a delivery that failed and may be retried.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Retry {
    attempts: Attempts,
    #[serde(with = "humantime_serde")]
    first: Duration,
    multiplier: f64,
    #[serde(with = "humantime_serde")]
    longest: Duration,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(untagged, expecting = "a number from 1, or \"unlimited\"")]
enum Attempts {
    Limited(NonZeroU32),
    Unlimited(Unlimited),
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Unlimited {
    Unlimited,
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            attempts: Attempts::Limited(const { NonZeroU32::new(3).unwrap() }),
            first: Duration::from_secs(1),
            multiplier: 2.0,
            longest: Duration::from_secs(30),
        }
    }
}

impl Retry {
    /// The wait after `failed` attempts, or `None` if that was the last.
    pub fn after(&self, failed: u32) -> Option<Duration> {
        if matches!(self.attempts, Attempts::Limited(limit) if failed >= limit.get()) {
            return None;
        }
        let growth = self.multiplier.max(1.0).powf(f64::from(failed.saturating_sub(1)));
        let wait = self.first.as_secs_f64() * growth.min(f64::MAX);
        Some(Duration::try_from_secs_f64(wait).map_or(self.longest, |wait| wait.min(self.longest)))
    }

    /// A dead letter has nowhere further to go, so its reader gets many more tries.
    pub(crate) fn for_dead_letters(mut self) -> Self {
        if let Attempts::Limited(limit) = &mut self.attempts {
            *limit = (*limit).max(const { NonZeroU32::new(1000).unwrap() });
        }
        self
    }
}
