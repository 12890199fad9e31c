//! `[commands.NAME]` in `stagehost.toml`.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserializer, Error, MapAccess, Visitor};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CommandConfig {
    /// Given to `sh -c`.
    pub run: String,
    /// For the checkout, and again for the command. Too short fails slow builds; too long lets a hung
    /// one keep its slot.
    #[serde(with = "humantime_serde", default = "default_timeout")]
    #[schemars(with = "String")]
    pub timeout: Duration,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Variables of the daemon's to pass on, beside the usual ones.
    #[serde(default)]
    pub pass_env: Vec<String>,
    /// Untracked paths that survive from one build in a workspace to the next, as gitignore patterns.
    #[serde(default)]
    pub keep: Vec<String>,
    /// Without this key a build, and any command in a checkout, runs as with `true`.
    pub sandbox: Option<SandboxSetting>,
    #[serde(default)]
    pub limits: Limits,
}

#[derive(Clone, Debug, PartialEq, Serialize, schemars::JsonSchema)]
#[serde(untagged)]
pub enum SandboxSetting {
    /// `true` isolates the command and gives it the network. `false` runs it as the daemon's user.
    Enabled(bool),
    Custom(SandboxConfig),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct SandboxConfig {
    /// More paths that the command may read. `~` is the home directory of the daemon's user.
    pub read: Vec<PathBuf>,
    /// The machine's network, except for the TCP ports of the daemon's database and brokers.
    pub network: bool,
    /// TCP ports to allow although the daemon's database or a broker has the same number.
    pub ports: Vec<u16>,
}

/// A command in a sandbox fails when it exceeds one of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    /// Resident memory that no file backs. The default is 80 % of the machine's.
    pub memory_mib: Option<NonZeroU32>,
    /// Processes and threads at once. The default is 8,192.
    pub processes: Option<NonZeroU32>,
    /// The size of the files that one run writes. The default is 100 GiB.
    pub disk_mib: Option<NonZeroU32>,
}

/// What the daemon owns, and no sandbox may reach.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProtectedResources {
    /// Files, directories and Unix sockets.
    pub paths: Vec<PathBuf>,
    /// The TCP ports of the database and the brokers.
    pub ports: Vec<u16>,
}

fn default_timeout() -> Duration {
    Duration::from_secs(3600)
}

impl CommandConfig {
    /// Returns the sandbox to run in, if any. `is_isolated_by_default` decides when there is no `sandbox` key.
    pub fn select_sandbox(&self, is_isolated_by_default: bool) -> Option<SandboxConfig> {
        let with_network = || SandboxConfig { network: true, ..SandboxConfig::default() };
        match &self.sandbox {
            None => is_isolated_by_default.then(with_network),
            Some(SandboxSetting::Enabled(is_enabled)) => is_enabled.then(with_network),
            Some(SandboxSetting::Custom(sandbox)) => Some(sandbox.clone()),
        }
    }

    /// Whether `sandbox` is a table, in which the operator has decided on the network.
    pub(super) fn has_sandbox_table(&self) -> bool {
        matches!(self.sandbox, Some(SandboxSetting::Custom(_)))
    }

    /// Returns a digest of every key.
    pub(super) fn compute_fingerprint(&self) -> Result<String, serde_json::Error> {
        Ok(hex::encode(&Sha256::digest(serde_json::to_vec(self)?)[..8]))
    }
}

/// An untagged enum would report a misspelt key in the table as "no variant matched".
impl<'de> Deserialize<'de> for SandboxSetting {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SandboxVisitor)
    }
}

struct SandboxVisitor;

impl<'de> Visitor<'de> for SandboxVisitor {
    type Value = SandboxSetting;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("true, false, or a table such as { network = true, read = [] }")
    }

    fn visit_bool<E: Error>(self, is_enabled: bool) -> Result<Self::Value, E> {
        Ok(SandboxSetting::Enabled(is_enabled))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        SandboxConfig::deserialize(MapAccessDeserializer::new(map)).map(SandboxSetting::Custom)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn parse_config(extra_keys: &str) -> Result<CommandConfig, serde_json::Error> {
        serde_json::from_str(&format!(r#"{{ "run": "make" {extra_keys} }}"#))
    }

    #[test]
    fn every_key_changes_the_fingerprint() {
        let variants = [
            "",
            r#", "timeout": "1m""#,
            r#", "env": { "A": "1" }"#,
            r#", "pass_env": ["A"]"#,
            r#", "keep": ["A"]"#,
            r#", "sandbox": false"#,
            r#", "sandbox": {}"#,
            r#", "sandbox": { "network": true }"#,
            r#", "sandbox": { "read": ["/opt"] }"#,
            r#", "limits": { "processes": 9 }"#,
        ];
        let fingerprints: HashSet<_> =
            variants.map(|keys| parse_config(keys).unwrap().compute_fingerprint().unwrap()).into();
        assert_eq!(fingerprints.len(), variants.len());
    }

    #[test]
    fn a_misspelt_sandbox_key_is_named() {
        let error = parse_config(r#", "sandbox": { "netwrok": true }"#).unwrap_err();
        assert!(error.to_string().contains("unknown field `netwrok`"), "{error}");
    }
}
