//! `[tls]` and `[proxy]`.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use stagehost_api::Trust;
use stagehost_server::{Access, Grant, Proxy, Role, Tls, digest};

use super::{Config, read, secret};

const CALLS_PER_SECOND: NonZeroU32 = NonZeroU32::new(1000).unwrap();
const SHORTEST_SECRET: usize = 16;

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TlsConfig {
    /// The chain, in PEM.
    cert_file: PathBuf,
    pub key_file: PathBuf,
    /// What other hosts and local commands check the certificate against, instead of the system's roots.
    ca_file: Option<PathBuf>,
    /// The name that they expect in it, instead of the address that they connect to.
    name: Option<String>,
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ProxyConfig {
    /// The header in which the proxy names the user.
    user_header: String,
    /// The variable that holds what the proxy sends as `stagehost-proxy-secret`.
    pub secret_env: String,
    /// By name. A `*` stands for any text, and the longest that fits counts.
    users: BTreeMap<String, Grant>,
}

impl Config {
    pub(crate) fn access(&self) -> Result<Access> {
        let file = |path| read(&self.folder.join(path));
        let tls = self
            .tls
            .as_ref()
            .map(|own| Tls::new(&file(&own.cert_file)?, &file(&own.key_file)?, self.trust(own)?));
        let proxy = self.proxy.as_ref().map(ProxyConfig::read).transpose().context("[proxy]")?;
        Ok(Access::new(
            tls.transpose().context("[tls]")?,
            proxy,
            self.calls_per_second.unwrap_or(CALLS_PER_SECOND),
        ))
    }

    /// How a command on this machine gets to a daemon that listens at `address`.
    pub(crate) fn reach(&self, address: &str) -> Result<(String, Trust)> {
        let address = address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:");
        match &self.tls {
            Some(tls) => {
                let (trust, advertised) = (
                    self.trust(tls)?,
                    self.advertise.as_ref().and_then(|own| own.rsplit_once(':')),
                );
                let name = trust.name.or(advertised.map(|(host, _)| host.to_owned()));
                Ok((format!("https://{address}"), Trust { name, ..trust }))
            }
            None => Ok((address, Trust::default())),
        }
    }

    fn trust(&self, tls: &TlsConfig) -> Result<Trust> {
        let ca = tls.ca_file.as_ref().map(|file| read(&self.folder.join(file))).transpose()?;
        Ok(Trust { ca, name: tls.name.clone() })
    }
}

impl ProxyConfig {
    fn read(&self) -> Result<Proxy> {
        let secret = secret(&self.secret_env, "the secret that the proxy sends")?;
        ensure!(
            secret.len() >= SHORTEST_SECRET,
            "the secret needs 16 or more characters; make one with `openssl rand -hex 32`"
        );
        for (name, grant) in &self.users {
            let is_sound = grant.scopes.is_empty() || !grant.roles.contains(&Role::Deploy);
            ensure!(
                is_sound,
                "a deploy reaches every queue, so {name:?} cannot have both that role and `queues`"
            );
        }
        let user_header =
            self.user_header.parse().context("`user_header` must be a header's name")?;
        Ok(Proxy { user_header, secret_digest: digest(&secret), users: self.users.clone() })
    }
}
