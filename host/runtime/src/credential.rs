//! What the host signs in with, to a remote or an HTTP host. No stage ever sees it.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, ensure};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use parking_lot::Mutex;
use rustls_pki_types::PrivateKeyDer;
use rustls_pki_types::pem::PemObject;
use serde::Deserialize;
use serde_json::json;

use crate::http::client;

/// A token is replaced this long before it expires, so that it outlasts the request that uses it.
const MARGIN: Duration = Duration::from_secs(600);

/// It holds a secret, so it has no `Debug`.
#[derive(Clone, PartialEq)]
pub enum Credential {
    Token(String),
    App(Arc<App>),
}

/// An RSA key, whose signed JWT buys tokens that expire.
pub struct App {
    issuer: String,
    url: String,
    pem: String,
    key: RsaKeyPair,
    client: reqwest::Client,
    bought: Mutex<Option<Bought>>,
    /// Held while one is being bought, so that those who wait share it.
    buying: tokio::sync::Mutex<()>,
}

#[derive(Clone, Deserialize)]
struct Bought {
    token: String,
    #[serde(with = "humantime_serde")]
    expires_at: SystemTime,
}

impl Credential {
    pub(crate) async fn token(&self) -> Result<String> {
        match self {
            Self::Token(token) => Ok(token.clone()),
            Self::App(app) => {
                app.token().await.with_context(|| format!("cannot sign in at {}", app.url))
            }
        }
    }

    /// For a token that was turned away before its time.
    pub(crate) fn forget(&self) {
        if let Self::App(app) = self {
            app.bought.lock().take();
        }
    }

    pub(crate) fn redact(&self, words: &str) -> String {
        let token = match self {
            Self::Token(token) => Some(token.clone()),
            Self::App(app) => app.bought.lock().clone().map(|bought| bought.token),
        };
        token.map_or(words.to_owned(), |token| words.replace(&token, "<token>"))
    }
}

impl App {
    pub fn new(issuer: String, url: String, pem: String) -> Result<Self> {
        let key = match PrivateKeyDer::from_pem_slice(pem.trim_start_matches('\u{feff}').as_bytes())
        {
            Ok(PrivateKeyDer::Pkcs1(key)) => RsaKeyPair::from_der(key.secret_pkcs1_der()).ok(),
            Ok(PrivateKeyDer::Pkcs8(key)) => RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).ok(),
            _ => None,
        };
        let key = key.context("its key must be a private RSA key in PEM, with no passphrase")?;
        let (bought, buying) = Default::default();
        Ok(Self { issuer, url, pem, key, client: client()?, bought, buying })
    }

    async fn token(&self) -> Result<String> {
        let _buying = self.buying.lock().await;
        let kept = self.bought.lock().clone();
        if let Some(kept) = kept.filter(|kept| kept.expires_at > SystemTime::now() + MARGIN) {
            return Ok(kept.token);
        }
        let response = self.client.post(&self.url).bearer_auth(self.jwt()?).send().await?;
        let status = response.status();
        ensure!(
            status.is_success(),
            "it answered {status}: {:.300}; check the `issuer`, the key and this machine's clock",
            response.text().await?
        );
        // The parser's words might quote the token.
        let bought: Bought = (response.json().await)
            .map_err(|_| anyhow!("its answer has no `token` and `expires_at`"))?;
        Ok(self.bought.lock().insert(bought).token.clone())
    }

    /// Good from a minute ago and for ten minutes in all, which allows for a clock that is a little off.
    fn jwt(&self) -> Result<String> {
        let from = UNIX_EPOCH.elapsed()?.as_secs() - 60;
        let signed = [
            json!({ "alg": "RS256", "typ": "JWT" }),
            json!({ "iss": self.issuer, "iat": from, "exp": from + 600 }),
        ];
        let signed = signed.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let mut signature = vec![0; self.key.public_modulus_len()];
        self.key.sign(
            &RSA_PKCS1_SHA256,
            &SystemRandom::new(),
            signed.as_bytes(),
            &mut signature,
        )?;
        Ok(format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature)))
    }
}

impl PartialEq for App {
    fn eq(&self, other: &Self) -> bool {
        (&self.issuer, &self.url, &self.pem) == (&other.issuer, &other.url, &other.pem)
    }
}
