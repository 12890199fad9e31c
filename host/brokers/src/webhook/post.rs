//! One signed request, and what its answer means.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Certificate, Client, Method, Request, Url, redirect, retry};

use super::{ID, SIGNATURE, Secrets, TIMESTAMP, now_seconds};
use crate::{Away, Parcel, Receipt, label};

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%').add(b' ');

static SIGNED: [HeaderName; 3] = [
    HeaderName::from_static(ID),
    HeaderName::from_static(TIMESTAMP),
    HeaderName::from_static(SIGNATURE),
];
static LABELS: [HeaderName; 5] = [
    HeaderName::from_static(label::TOPIC),
    HeaderName::from_static(label::SCOPE),
    HeaderName::from_static(label::PARTITION),
    HeaderName::from_static(label::OFFSET),
    HeaderName::from_static(label::TRACE),
];

pub(super) struct Endpoint {
    client: Client,
    url: Url,
    secrets: Secrets,
}

pub(super) enum Answer {
    Sure(Receipt),
    /// The receiver seems to be away, but it may be choking on this one message.
    Doubtful(Away),
}

impl Endpoint {
    pub fn new(url: &str, ca: Option<&[u8]>, secrets: Secrets) -> Result<Self, String> {
        let build = || {
            let client =
                Client::builder().redirect(redirect::Policy::none()).user_agent("stagehost");
            // The outbox tries again itself, so no copy of each request has to be kept for that.
            let client = client.retry(retry::never());
            match ca {
                Some(pem) => client.tls_certs_only(Certificate::from_pem_bundle(pem)?).build(),
                None => client.build(),
            }
        };
        let (client, url) = (build().map_err(|error| Away::of(error).0)?, url.parse::<Url>());
        Ok(Self { client, url: url.map_err(|error| error.to_string())?, secrets })
    }

    pub fn post(&self, parcel: &Parcel) -> impl Future<Output = Answer> + use<> {
        let (id, timestamp) = (parcel.id.as_deref().unwrap_or_default(), now_seconds().to_string());
        let signature = self.secrets.sign(id, &timestamp, &parcel.body);
        let mut headers = HeaderMap::with_capacity(SIGNED.len() + LABELS.len() + 4);
        let mut add = |name: &HeaderName, value: &str| {
            headers.extend(HeaderValue::from_str(value).map(|value| (name.clone(), value)).ok())
        };
        SIGNED.iter().zip([id, &timestamp, &signature]).for_each(|(name, value)| add(name, value));
        for (name, value) in
            LABELS.iter().filter_map(|name| Some((name, parcel.label(name.as_str())?)))
        {
            add(name, &Cow::from(utf8_percent_encode(value, ESCAPED)));
        }
        add(&CONTENT_TYPE, &parcel.content_type);
        let mut request = Request::new(Method::POST, self.url.clone());
        (*request.headers_mut(), *request.body_mut()) = (headers, Some(parcel.body.clone().into()));
        let sent = self.client.execute(request);
        async move {
            let mut response = match sent.await {
                Ok(response) => response,
                // The URL may hold a secret.
                Err(error) => return Answer::Doubtful(Away::of(error.without_url())),
            };
            // Reading a short answer to its end keeps the connection usable.
            let (first, status) =
                (response.chunk().await.ok().flatten().unwrap_or_default(), response.status());
            let words = || {
                format!(
                    "the receiver answered {status}: {}",
                    String::from_utf8_lossy(&first[..first.len().min(200)]).trim()
                )
            };
            Answer::Sure(match status.as_u16() {
                200..=299 => Receipt::Taken,
                429 | 503 => Receipt::Away(Away(words())),
                // A wrong URL or secret is no message's fault, and must not make dead letters of them all.
                300..=399 | 401 | 403..=405 | 407 | 502 | 504 => {
                    return Answer::Doubtful(Away(words()));
                }
                408 | 409 | 423 | 425 | 500.. => Receipt::Transient(words()),
                _ => Receipt::Fatal(words()),
            })
        }
    }
}
