//! Webhooks, signed and verified as the Standard Webhooks specification describes.

mod inlet;
mod outlet;
mod post;

use std::time::UNIX_EPOCH;

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
pub use inlet::{Inlet, Refusal};
pub use outlet::Outlet;
use sha2::Sha256;

const ID: &str = "webhook-id";
const TIMESTAMP: &str = "webhook-timestamp";
const SIGNATURE: &str = "webhook-signature";

const SHORTEST_KEY: usize = 24;

/// One key, or several while one replaces another. Each signs, and any verifies.
#[derive(Clone)]
pub struct Secrets(Vec<Hmac<Sha256>>);

impl Secrets {
    /// Takes `whsec_` secrets with spaces between.
    pub fn parse(text: &str) -> Result<Self, String> {
        let key = |secret: &str| {
            let key =
                BASE64_STANDARD.decode(secret.strip_prefix("whsec_").unwrap_or(secret)).ok()?;
            Hmac::new_from_slice(&key).ok().filter(|_| key.len() >= SHORTEST_KEY)
        };
        let keys: Option<Vec<_>> = text.split_whitespace().map(key).collect();
        keys.filter(|keys| !keys.is_empty()).map(Self).ok_or_else(|| {
            format!(
                "a secret is {SHORTEST_KEY} or more bytes in base64; \
                 make one with `echo whsec_$(openssl rand -base64 32)`"
            )
        })
    }

    fn sign(&self, id: &str, timestamp: &str, body: &[u8]) -> String {
        let mut signatures = String::with_capacity(48 * self.0.len());
        for mac in self.macs(id, timestamp, body) {
            signatures += if signatures.is_empty() { "v1," } else { " v1," };
            BASE64_STANDARD.encode_string(mac.finalize().into_bytes(), &mut signatures);
        }
        signatures
    }

    fn verify(&self, id: &str, timestamp: &str, body: &[u8], signatures: &str) -> bool {
        let given = signatures
            .split(' ')
            .filter_map(|own| BASE64_STANDARD.decode(own.strip_prefix("v1,")?).ok());
        let given: Vec<_> = given.collect();
        self.macs(id, timestamp, body)
            .any(|mac| given.iter().any(|own| mac.clone().verify_slice(own).is_ok()))
    }

    fn macs<'a>(
        &'a self,
        id: &'a str,
        timestamp: &'a str,
        body: &'a [u8],
    ) -> impl Iterator<Item = Hmac<Sha256>> {
        let parts = [id.as_bytes(), b".", timestamp.as_bytes(), b".", body];
        self.0.iter().map(move |key| parts.iter().fold(key.clone(), Mac::chain_update))
    }
}

fn now_seconds() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
