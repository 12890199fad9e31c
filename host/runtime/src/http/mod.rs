//! The `http` capability: `wasi:http`, to the hosts that the operator granted to the stage.
//!
//! A request is one capability call, so bodies are read whole. The host adds the credentials, and
//! follows no redirect: a guest that follows one makes a new request, which is checked like any other.

mod cache;
mod form;

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::OptionFuture;
use http::request::Parts;
use http_body_util::{BodyExt, Full, Limited};
use reqwest::Url;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use wasmtime_wasi_http::{Error, RequestOptions, WasiBody, WasiHttpHooks};

use self::cache::Cache;
use crate::Credential;
use crate::instance::Link;

const LARGEST_BODY: usize = 16 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);

/// It holds a secret, so it has no `Debug`.
#[derive(Clone, PartialEq)]
pub struct HttpHost {
    /// Requests must have its scheme, host and port, and lie under its path.
    pub url: String,
    /// Those that may reach it, each as `pipeline/stage` or `pipeline/*`.
    pub stages: Vec<String>,
    pub credential: Option<Credential>,
    pub place: TokenPlace,
}

#[derive(Clone, PartialEq)]
pub enum TokenPlace {
    Bearer,
    Header(String),
    /// The form field of this name, if the request's body has it with an empty value. Otherwise a
    /// query parameter.
    Parameter(String),
}

#[derive(Default)]
pub(crate) struct Http {
    hosts: Vec<Granted>,
}

struct Granted {
    base: Url,
    host: HttpHost,
    client: reqwest::Client,
    cache: Cache,
}

#[derive(Clone, Serialize, Deserialize)]
struct Response {
    status: u16,
    headers: Vec<(String, String)>,
    /// Base64.
    body: String,
}

impl HttpHost {
    /// Whether an entry of `stages` covers a stage, given as `pipeline/stage`.
    pub fn names(entry: &str, stage: &str) -> bool {
        entry == stage || entry.ends_with("/*") && stage.starts_with(entry.trim_end_matches('*'))
    }
}

pub(crate) fn client() -> reqwest::Result<reqwest::Client> {
    let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
    client.user_agent(concat!("stagehost/", env!("CARGO_PKG_VERSION"))).timeout(TIMEOUT).build()
}

impl Http {
    pub fn new(hosts: Vec<HttpHost>) -> anyhow::Result<Self> {
        let open = |host: HttpHost| {
            let base = Url::parse(&host.url)
                .ok()
                .filter(|url| url.scheme().starts_with("http") && !has_credentials(url));
            let base = base.ok_or_else(|| {
                anyhow::anyhow!(
                    "each of [hosts] needs a `url` such as https://example.com, without credentials"
                )
            })?;
            Ok(Granted { base, host, client: client()?, cache: Cache::new() })
        };
        Ok(Self { hosts: hosts.into_iter().map(open).collect::<anyhow::Result<_>>()? })
    }

    /// The inner error is one of the network, or of signing in.
    async fn send(
        &self,
        stage: &str,
        head: Parts,
        url: Url,
        body: Vec<u8>,
    ) -> Option<Result<Response, String>> {
        let granted = self.hosts.iter().filter(|Granted { base, host, .. }| {
            host.stages.iter().any(|entry| HttpHost::names(entry, stage)) && covers(base, &url)
        });
        let granted = granted.max_by_key(|own| own.base.path().len())?;
        Some(granted.send_or_recall(head, url, body).await.map_err(|error| format!("{error:#}")))
    }
}

impl Granted {
    async fn send_or_recall(
        &self,
        mut head: Parts,
        url: Url,
        body: Vec<u8>,
    ) -> anyhow::Result<Response> {
        let Some(key) = Cache::key(&head) else { return self.send(head, url, body).await };
        let last = match self.cache.get(&key, &head) {
            Some((last, true)) => return Ok(last),
            last => last.map(|(last, _)| last),
        };
        if let Some(tag) = last.as_ref().and_then(|last| last.header("etag")) {
            head.headers.insert(http::header::IF_NONE_MATCH, tag.parse()?);
        }
        let answer = match (self.send(head, url, body).await?, last) {
            (answer, Some(last)) if answer.status == 304 => last.confirmed_by(answer),
            (answer, _) => answer,
        };
        self.cache.put(key, &answer);
        Ok(answer)
    }

    async fn send(&self, head: Parts, mut url: Url, mut body: Vec<u8>) -> anyhow::Result<Response> {
        let (HttpHost { credential, place, .. }, mut headers) = (&self.host, head.headers);
        // The answer is searched for the token, so it has to come whole and as it is.
        for name in ["host", "accept-encoding", "range", "authorization"] {
            headers.remove(name);
        }
        let token =
            OptionFuture::from(credential.as_ref().map(Credential::token)).await.transpose()?;
        match (&token, place) {
            (None, _) => {}
            (Some(token), TokenPlace::Bearer) => {
                headers.insert(http::header::AUTHORIZATION, format!("Bearer {token}").parse()?);
            }
            (Some(token), TokenPlace::Header(name)) => {
                headers.insert(name.parse::<http::HeaderName>()?, token.parse()?);
            }
            (Some(token), TokenPlace::Parameter(name)) => {
                if let Some(filled_body) = form::fill_field(&headers, &body, name, token) {
                    body = filled_body;
                    headers.remove(http::header::CONTENT_LENGTH);
                } else {
                    url.query_pairs_mut().append_pair(name, token);
                }
            }
        }
        let request = self.client.request(head.method, url).headers(headers).body(body);
        let answer = receive(request, token.as_deref()).await?;
        credential.iter().filter(|_| answer.status == 401).for_each(Credential::forget);
        Ok(answer)
    }
}

async fn receive(
    request: reqwest::RequestBuilder,
    token: Option<&str>,
) -> anyhow::Result<Response> {
    // The URL may hold the token.
    let mut response = request.send().await.map_err(reqwest::Error::without_url)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        body.extend(chunk);
        anyhow::ensure!(
            body.len() <= LARGEST_BODY,
            "the response has more than {LARGEST_BODY} bytes"
        );
    }
    // A server may repeat the token, or trade it for a cookie.
    let shown = response.headers().iter().filter(|(name, _)| *name != http::header::SET_COOKIE);
    let text = |value: &http::HeaderValue| {
        String::from_utf8_lossy(&masked(value.as_bytes().into(), token)).into_owned()
    };
    Ok(Response {
        status: response.status().as_u16(),
        headers: shown.map(|(name, value)| (name.to_string(), text(value))).collect(),
        body: BASE64_STANDARD.encode(masked(body, token)),
    })
}

fn masked(mut bytes: Vec<u8>, token: Option<&str>) -> Vec<u8> {
    let Some(token) = token.map(str::as_bytes) else { return bytes };
    for start in memchr::memmem::find_iter(&bytes, token).collect::<Vec<_>>() {
        bytes[start..][..token.len()].fill(b'*');
    }
    bytes
}

fn has_credentials(url: &Url) -> bool {
    !url.username().is_empty() || url.password().is_some()
}

/// Parsing has already resolved `..`, but a server might also do so behind an escaped slash.
fn covers(base: &Url, url: &Url) -> bool {
    let rest = url.path().strip_prefix(base.path().trim_end_matches('/'));
    let climbs = |rest: &str| {
        rest.to_lowercase()
            .replace("%2e", ".")
            .replace("%2f", "/")
            .split('/')
            .any(|part| part == "..")
    };
    url.origin() == base.origin()
        && !has_credentials(url)
        && rest.is_some_and(|rest| (rest.is_empty() || rest.starts_with('/')) && !climbs(rest))
}

type Done = Box<dyn Future<Output = Result<(), Error>> + Send>;

impl WasiHttpHooks for Link {
    fn send_request(
        &mut self,
        request: http::Request<WasiBody>,
        _: Option<RequestOptions>,
        done: Done,
    ) -> Box<dyn Future<Output = Result<(http::Response<WasiBody>, Done), Error>> + Send> {
        let link = self.clone();
        Box::new(async move { Ok((link.request(request).await?, done)) })
    }
}

impl Link {
    async fn request(
        &self,
        request: http::Request<WasiBody>,
    ) -> Result<http::Response<WasiBody>, Error> {
        let internal =
            |error: &dyn std::fmt::Display| Error::InternalError(Some(error.to_string()));
        let (head, body) = request.into_parts();
        let url = Url::parse(&head.uri.to_string()).map_err(|_| Error::HttpRequestUriInvalid)?;
        let body = Limited::new(body, LARGEST_BODY).collect().await;
        let body = Vec::from(body.map_err(|_| Error::HttpRequestBodySize(None))?.to_bytes());
        let content =
            Sha256::new_with_prefix(format!("{:?}", head.headers)).chain_update(&body).finalize();
        let signature = format!("http {} {url} {}", head.method, hex::encode(&content[..8]));
        let stage = format!("{}/{}", self.host.pipeline, self.host.stage.name);
        let answer = self.outside(signature, |runtime| async move {
            runtime.http.send(&stage, head, url, body).await
        });

        let answer =
            answer.await.map_err(|error| internal(&error))?.ok_or(Error::HttpRequestDenied)?;
        let Response { status, headers, body } = answer.map_err(|error| internal(&error))?;
        let body = Full::from(BASE64_STANDARD.decode(body).map_err(|error| internal(&error))?);
        let response =
            headers.iter().fold(http::Response::builder().status(status), |r, (name, value)| {
                r.header(name, value)
            });
        response
            .body(body.map_err(|never| match never {}).boxed_unsync())
            .map_err(|error| internal(&error))
    }
}
