//! Makes the transport that a bridge's URL names. No error repeats the URL, which may hold a password.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use stagehost_brokers::webhook::{Inlet, Outlet, Secrets};
use stagehost_brokers::{Transport, amqp, redis};
use stagehost_contract::ExchangeType;

use super::{BridgeConfig, Embedded};
use crate::config::secret;

const SCHEMES: &str = "amqp://, amqps://, redis://, rediss://, http:// or https://";

/// Enough to keep a commit's worth on its way while the last is written.
const PREFETCH: u16 = 1000;

/// Far longer than a consumer that is alive keeps an entry.
const CLAIM_AFTER: Duration = Duration::from_secs(60);

pub(super) struct Made {
    pub transport: Arc<dyn Transport>,
    pub inlet: Option<Inlet>,
    /// The keys of the table that it reads.
    pub keys: Vec<&'static str>,
    /// Whether it brings these in beside the body.
    pub has_labels: bool,
    pub has_ids: bool,
}

impl Made {
    fn of(transport: Arc<dyn Transport>, keys: &[&'static str]) -> Self {
        Self { transport, inlet: None, keys: keys.into(), has_labels: true, has_ids: true }
    }
}

impl BridgeConfig {
    pub(super) fn transport(
        &self,
        name: &str,
        ca: Option<String>,
        embedded: &Embedded,
    ) -> Result<Made> {
        let url = match (&self.url, &self.url_env, embedded.transports.get(name)) {
            (.., Some(transport)) => return Ok(Made::of(transport.clone(), &[])),
            (Some(url), None, _) => url.trim().to_owned(),
            (None, Some(variable), _) => secret(variable, "the broker's URL")?,
            (Some(_), Some(_), _) => bail!("set either `url` or `url_env`, not both"),
            (None, None, _) if self.is_inbound() && self.secret_env.is_some() => {
                let inlet = match &self.signature_header {
                    Some(header) => self.with_secret(|secret| Inlet::signed_in(header, secret))?,
                    None => Inlet::new(self.with_secret(Secrets::parse)?),
                };
                let made =
                    Made::of(Arc::new(inlet.channel.clone()), &["secret_env", "signature_header"]);
                return Ok(Made { inlet: Some(inlet), has_labels: false, ..made });
            }
            (None, None, _) => {
                bail!("set `url` or `url_env`, or only `secret_env` to receive webhooks")
            }
        };
        let scheme = url.split_once("://").unwrap_or_default().0.to_ascii_lowercase();
        if let Some(pem) = &ca {
            ensure!(
                ["amqps", "rediss", "https"].contains(&&*scheme),
                "`ca` needs a URL with TLS: amqps://, rediss:// or https://"
            );
            ensure!(
                pem.contains("-----BEGIN CERTIFICATE-----"),
                "`ca` must name a file of PEM certificates"
            );
        }
        let mut made = match &*scheme {
            "amqp" | "amqps" => self.amqp(name, amqp::Server::new(&url, ca).map_err(unusable)?)?,
            "redis" | "rediss" => {
                self.redis(name, redis::Server::new(&url, ca.map(Vec::from)).map_err(unusable)?)?
            }
            "http" | "https" => {
                ensure!(!self.is_inbound(), "webhooks come in at /webhooks/{name}; remove the URL");
                let outlet = Outlet::new(
                    &url,
                    ca.as_ref().map(String::as_bytes),
                    self.with_secret(Secrets::parse)?,
                );
                Made::of(Arc::new(outlet.map_err(unusable)?), &["secret_env"])
            }
            _ => bail!("its URL must start with {SCHEMES}"),
        };
        made.keys.extend(["url", "url_env", "ca"]);
        Ok(made)
    }

    fn with_secret<T>(&self, read: impl FnOnce(&str) -> Result<T, String>) -> Result<T> {
        let variable = self.secret_env.as_ref().context("webhooks are signed; set `secret_env`")?;
        read(&secret(variable, "the signing secret")?).map_err(Error::msg).context(variable.clone())
    }

    fn redis(&self, name: &str, server: redis::Server) -> Result<Made> {
        match (self.list.clone(), self.stream.clone()) {
            (Some(key), None) => {
                let list = redis::List { server, taken_key: format!("{key}:taken:{name}"), key };
                Ok(Made {
                    has_labels: false,
                    has_ids: false,
                    ..Made::of(Arc::new(list), &["list"])
                })
            }
            (None, Some(key)) => {
                let group = self.group.clone().unwrap_or_else(|| format!("stagehost-{name}"));
                let stream = redis::Stream {
                    server,
                    key,
                    field: self.field.clone().unwrap_or_else(|| "body".to_owned()),
                    reader: self.is_inbound().then(|| (group, format!("stagehost-{name}"))),
                    claim_after: CLAIM_AFTER,
                };
                let keys = ["stream", "field", "group"];
                Ok(Made::of(Arc::new(stream), &keys[..2 + usize::from(self.is_inbound())]))
            }
            _ => bail!("name the Redis key in either `list` or `stream`"),
        }
    }

    fn amqp(&self, name: &str, server: amqp::Server) -> Result<Made> {
        let Self { exchange, queue, queue_type, routing_key, .. } = self.clone();
        ensure!(queue.is_some() || !self.is_inbound(), "name the `queue` to receive from");
        ensure!(
            queue.is_some() || exchange.is_some(),
            "name the `exchange` or the `queue` to send to"
        );
        let usual = || {
            routing_key.clone().map_or([&self.send[..], &self.receive].concat(), |key| vec![key])
        };
        let bindings = self.bindings.clone().unwrap_or_else(usual);
        let mut names = exchange.iter().chain(&queue);
        ensure!(
            names.all(|own| (1..256).contains(&own.len()))
                && bindings.iter().chain(&routing_key).all(|own| own.len() < 256),
            "an exchange's or a queue's name has 1 to 255 bytes, and a key at most 255"
        );
        let mut keys = vec!["exchange", "queue", "declare"];
        keys.extend(exchange.as_ref().map(|_| "exchange_type"));
        keys.extend(queue.as_ref().map(|_| "queue_type"));
        keys.extend(exchange.as_ref().and(queue.as_ref()).map(|_| "bindings"));
        keys.extend(if self.is_inbound() {
            Some("prefetch")
        } else {
            exchange.as_ref().map(|_| "routing_key")
        });
        let prefetch = self.prefetch.map_or(PREFETCH, u16::from);
        let amqp = amqp::Amqp {
            server,
            exchange: exchange
                .map(|name| (name, self.exchange_type.unwrap_or(ExchangeType::Topic))),
            queue,
            bindings,
            queue_type,
            declares: self.declare.unwrap_or(true),
            routing_key,
            consumer: self.is_inbound().then(|| (format!("stagehost-{name}"), prefetch)),
        };
        Ok(Made::of(Arc::new(amqp), &keys))
    }
}

fn unusable(why: String) -> Error {
    Error::msg(format!(
        "its URL or its `ca` is not usable ({why}); is the password percent-encoded?"
    ))
}
