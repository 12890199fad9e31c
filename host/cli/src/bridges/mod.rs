//! `[bridges.NAME]`. `docs/bridges.md` describes each key.

mod transports;

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use prost_reflect::Kind;
use serde::Deserialize;
use stagehost_brokers::{Encoder, Transport, encoding};
use stagehost_contract::{BridgeManifest, ExchangeType, Problems, suggest};
use stagehost_engine::bridge::{Bridge, Pick};
use stagehost_engine::is_key;
use stagehost_engine::swap::PipelineSource;

use self::transports::Made;
use crate::config::{Config, read_text, secret};

#[derive(Clone, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BridgeConfig {
    pub pipeline: String,
    #[serde(default)]
    send: Vec<String>,
    #[serde(default)]
    receive: Vec<String>,
    instead_of: Option<String>,
    url: Option<String>,
    pub url_env: Option<String>,
    pub secret_env: Option<String>,
    signature_header: Option<String>,
    ca: Option<PathBuf>,
    encoding: Option<String>,
    /// Too short, and the sweeper sends what is still on its way. Too long delays what a crash left.
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<String>")]
    fresh: Option<Duration>,
    scope: Option<String>,
    scope_field: Option<String>,
    partition: Option<String>,
    partition_field: Option<String>,
    list: Option<String>,
    stream: Option<String>,
    group: Option<String>,
    field: Option<String>,
    exchange: Option<String>,
    exchange_type: Option<ExchangeType>,
    queue: Option<String>,
    queue_type: Option<String>,
    bindings: Option<Vec<String>>,
    routing_key: Option<String>,
    prefetch: Option<NonZeroU16>,
    declare: Option<bool>,
}

/// What a program that embeds the host has added.
#[derive(Clone, Default)]
pub struct Embedded {
    /// By the name of the bridge.
    pub transports: BTreeMap<String, Arc<dyn Transport>>,
    pub encoders: BTreeMap<String, Arc<dyn Encoder>>,
}

#[derive(Clone, Default)]
pub struct Built(BTreeMap<String, (MadeFrom, Arc<Bridge>)>);

/// A bridge's table, the text of its `ca`, and its secrets, which a file may have changed.
type MadeFrom = (BridgeConfig, Option<String>, [Option<String>; 2]);

const ANY: [&str; 3] = ["pipeline", "send", "receive"];
const TO_SEND: [&str; 3] = ["encoding", "instead_of", "fresh"];
const TO_RECEIVE: [&str; 5] = ["encoding", "scope", "scope_field", "partition", "partition_field"];

impl Built {
    /// A bridge that has not changed stays the same one, with its counts and its waiting webhooks.
    pub fn again(
        &self,
        config: &Config,
        pipelines: &[PipelineSource],
        problems: &mut Problems,
    ) -> Self {
        let mut built = Self::default();
        for (name, own) in &config.bridges {
            let build = || {
                own.check(pipelines)?;
                if let Some((other, _)) = config.bridges.iter().find(|(_, other)| own.feeds(other))
                {
                    bail!(
                        "`{other}` would bring what it sends back onto the same topic, for ever; use two queues"
                    );
                }
                let from = (
                    own.clone(),
                    own.ca.as_ref().map(|ca| read_text(&config.folder.join(ca))).transpose()?,
                    [&own.url_env, &own.secret_env].map(|name| secret(name.as_ref()?, "").ok()),
                );
                match self.0.get(name).filter(|(before, _)| *before == from) {
                    Some(same) => anyhow::Ok(same.clone()),
                    None => Ok((from.clone(), Arc::new(own.build(name, from.1, config)?))),
                }
            };
            match build() {
                Ok(bridge) => drop(built.0.insert(name.clone(), bridge)),
                Err(error) => problems.push(format!("[bridges.{name}]: {error:#}")),
            }
        }
        built
    }

    pub fn bridges(&self) -> stagehost_engine::bridge::Bridges {
        self.0.iter().map(|(name, (_, bridge))| (name.clone(), bridge.clone())).collect()
    }
}

impl BridgeConfig {
    pub fn manifest(&self) -> BridgeManifest {
        let Self { send, receive, instead_of, .. } = self.clone();
        BridgeManifest { send, receive, instead_of }
    }

    fn is_inbound(&self) -> bool {
        self.send.is_empty()
    }

    fn feeds(&self, other: &Self) -> bool {
        let is_shared =
            |key: fn(&Self) -> &Option<String>| key(self).is_some() && key(self) == key(other);
        let has_usual_keys = self.routing_key.is_none() && other.bindings.is_none();
        self.pipeline == other.pipeline
            && self.send.iter().any(|key| other.receive.contains(key))
            && (is_shared(|own| &own.url) || is_shared(|own| &own.url_env))
            && (is_shared(|own| &own.list)
                || is_shared(|own| &own.stream)
                || is_shared(|own| &own.queue)
                || (is_shared(|own| &own.exchange) && has_usual_keys))
    }

    /// What depends on its pipeline. The registry checks the topics themselves.
    fn check(&self, pipelines: &[PipelineSource]) -> Result<()> {
        let names = || pipelines.iter().map(|own| own.manifest.name.as_str());
        let found = pipelines.iter().find(|own| own.manifest.name == self.pipeline);
        let PipelineSource { manifest, contract, settings, .. } = found.with_context(|| {
            format!(
                "there is no pipeline `{}`; {}",
                self.pipeline,
                suggest(&self.pipeline, names())
            )
        })?;
        if let Some(scope) = self.scope.as_ref().filter(|scope| settings.of(Some(scope)).is_none())
        {
            bail!(
                "`{}` has no scope `{scope}`; {}",
                self.pipeline,
                suggest(scope, settings.declared_scopes())
            );
        }
        for (key, message) in contract.topics().iter().filter(|(key, _)| self.receive.contains(key))
        {
            for name in self.scope_field.iter().chain(&self.partition_field) {
                let field = message.get_field_by_name(name).filter(|own| !own.is_list());
                let is_unfit = |kind| {
                    matches!(
                        kind,
                        Kind::Message(_)
                            | Kind::Enum(_)
                            | Kind::Bytes
                            | Kind::Bool
                            | Kind::Float
                            | Kind::Double
                    )
                };
                ensure!(
                    field.is_some_and(|own| !is_unfit(own.kind())),
                    "{} has no string or integer field `{name}`",
                    message.full_name()
                );
            }
            let Some(needed) = manifest.topics.get(key).and_then(|own| own.receive_needs.as_ref())
            else {
                continue;
            };
            let scopes = settings
                .declared_scopes()
                .map(Some)
                .chain(settings.scopes.is_none().then_some(None));
            for scope in scopes {
                let own: serde_json::Value = settings.of(scope).unwrap_or("{}").parse()?;
                let place = scope
                    .map_or("the pipeline's settings".to_owned(), |scope| format!("`{scope}`"));
                ensure!(
                    own[needed] == true,
                    "`{key}` is trusted, and nothing can check an outside sender of it; \
                     to accept that, set `{needed} = true` for {place}"
                );
            }
        }
        Ok(())
    }

    fn build(&self, name: &str, ca: Option<String>, config: &Config) -> Result<Bridge> {
        let Made { transport, inlet, keys, has_labels, has_ids } =
            self.transport(name, ca, &config.embedded)?;
        let own: &[_] = if self.is_inbound() { &TO_RECEIVE } else { &TO_SEND };
        let known = [&ANY[..], own, &keys].concat();
        let given = config.tables.get("bridges").and_then(|all| all.get(name)?.as_table());
        if let Some(key) =
            given.into_iter().flat_map(toml::Table::keys).find(|key| !known.contains(&key.as_str()))
        {
            bail!(
                "`{key}` means nothing to this kind of bridge, which takes: {}",
                known.join(", ")
            );
        }
        ensure!(
            has_ids || self.encoding.is_some(),
            "a list carries only bodies; set `encoding` to \"envelope\", so that ids travel and repeats can be \
             dropped, or else to \"json\" or \"protobuf\""
        );
        let encoding = self.encoding.as_deref().unwrap_or("json");
        ensure!(
            has_labels || self.receive.len() < 2 || !["json", "protobuf"].contains(&encoding),
            "nothing would tell its topics apart; set `encoding = \"envelope\"`, or use a bridge for each"
        );
        let mut encoders = config.embedded.encoders.clone();
        let built_in: [(_, Arc<dyn Encoder>); 3] = [
            ("json", Arc::new(encoding::Json)),
            ("protobuf", Arc::new(encoding::Protobuf)),
            ("envelope", Arc::new(encoding::Envelope)),
        ];
        encoders.extend(built_in.map(|(name, encoder)| (name.to_owned(), encoder)));
        let encoder = encoders.get(encoding).cloned().with_context(|| {
            format!(
                "there is no encoding `{encoding}`; {}",
                suggest(encoding, encoders.keys().map(String::as_str))
            )
        })?;
        let fresh = self.fresh.unwrap_or(Duration::from_secs(30));
        ensure!((1..=3600).contains(&fresh.as_secs()), "`fresh` must be from 1s to 1h");
        let (scope, partition) = (
            pick("scope", &self.scope, &self.scope_field)?,
            pick("partition", &self.partition, &self.partition_field)?,
        );
        Ok(Bridge { transport, encoder, inlet, fresh, scope, partition, meter: Default::default() })
    }
}

fn pick(key: &str, fixed: &Option<String>, field: &Option<String>) -> Result<Pick> {
    match (fixed.clone(), field.clone()) {
        (None, None) => Ok(Pick::Label),
        (None, Some(field)) => Ok(Pick::Field(field)),
        (Some(fixed), None) if is_key(&fixed) => Ok(Pick::Fixed(fixed)),
        (Some(_), None) => bail!("`{key}` must have 1 to 255 bytes, and no control characters"),
        (Some(_), Some(_)) => bail!("set either `{key}` or `{key}_field`, not both"),
    }
}
