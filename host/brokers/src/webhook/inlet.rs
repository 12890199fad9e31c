//! Webhooks that come in. The server hands each over, and answers once it is acknowledged.

use std::num::NonZeroU32;

use hmac::{Hmac, KeyInit, Mac};
use http::HeaderMap;
use sha2::Sha256;

use super::{ID, SIGNATURE, Secrets, TIMESTAMP, now_seconds};
use crate::channel::Channel;
use crate::{BATCH, Parcel};

/// How far a timestamp may be from this clock. Within that, the id stops a replay.
const TOLERANCE_SECONDS: u64 = 300;

const SHORTEST_SECRET: usize = 16;

enum Scheme {
    Standard(Secrets),
    /// This header has the body's HMAC in hex. Nothing stops a replay.
    Body(String, Hmac<Sha256>),
}

pub struct Inlet {
    scheme: Scheme,
    /// The bridge's transport.
    pub channel: Channel,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("it has no `{0}` header; sign it as the Standard Webhooks specification describes")]
    Unsigned(&'static str),
    #[error("it has no `{0}` header; give the sender the secret")]
    NoSignature(String),
    #[error(
        "its `{TIMESTAMP}` is not within {TOLERANCE_SECONDS} seconds of now; check the sender's clock"
    )]
    Stale,
    #[error("its signature does not match; check the secret, and send the bytes that were signed")]
    Forged,
}

impl Inlet {
    pub fn new(secrets: Secrets) -> Self {
        Self::of(Scheme::Standard(secrets))
    }

    /// For senders that sign the body alone, with the secret's own bytes.
    pub fn signed_in(header: &str, secret: &str) -> Result<Self, String> {
        let key = Hmac::new_from_slice(secret.as_bytes())
            .ok()
            .filter(|_| secret.len() >= SHORTEST_SECRET);
        let fix = format!(
            "a secret has {SHORTEST_SECRET} or more characters; make one with `openssl rand -hex 32`"
        );
        Ok(Self::of(Scheme::Body(header.to_owned(), key.ok_or(fix)?)))
    }

    fn of(scheme: Scheme) -> Self {
        Self { scheme, channel: Channel::new(const { NonZeroU32::new(2 * BATCH as u32).unwrap() }) }
    }

    /// What can be checked before the body is read.
    pub fn screen(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        match &self.scheme {
            Scheme::Standard(_) => Self::standard_headers(headers).map(drop),
            Scheme::Body(name, _) if headers.contains_key(name) => Ok(()),
            Scheme::Body(name, _) => Err(Refusal::NoSignature(name.clone())),
        }
    }

    /// The id, the timestamp and the signatures.
    fn standard_headers(headers: &HeaderMap) -> Result<[&str; 3], Refusal> {
        let header = |name| {
            let value = headers.get(name).and_then(|value| value.to_str().ok());
            value.filter(|value| !value.is_empty()).ok_or(Refusal::Unsigned(name))
        };
        let signed = [header(ID)?, header(TIMESTAMP)?, header(SIGNATURE)?];
        let is_recent =
            signed[1].parse().is_ok_and(|at| now_seconds().abs_diff(at) <= TOLERANCE_SECONDS);
        is_recent.then_some(signed).ok_or(Refusal::Stale)
    }

    /// No other header is signed, so none becomes a label.
    pub fn verify(&self, headers: &HeaderMap, body: &[u8]) -> Result<Parcel, Refusal> {
        let (is_genuine, id) = match &self.scheme {
            Scheme::Standard(secrets) => {
                let [id, timestamp, signatures] = Self::standard_headers(headers)?;
                (secrets.verify(id, timestamp, body, signatures), Some(id.to_owned()))
            }
            Scheme::Body(name, key) => {
                let given = headers.get(name).map(|value| value.as_bytes()).unwrap_or_default();
                let given = hex::decode(given.strip_prefix(b"sha256=").unwrap_or(given));
                (
                    given.is_ok_and(|given| {
                        key.clone().chain_update(body).verify_slice(&given).is_ok()
                    }),
                    None,
                )
            }
        };
        is_genuine.then(|| Parcel { id, ..Parcel::of(body) }).ok_or(Refusal::Forged)
    }
}
