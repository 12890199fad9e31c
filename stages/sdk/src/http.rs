//! One blocking HTTP request, through the `http` capability. The host adds the credentials.

use std::io::{Read, Write};

use wasip2::http::outgoing_handler::handle;
use wasip2::http::types::{ErrorCode, Fields, Method, OutgoingBody, OutgoingRequest, Scheme};

use crate::{Error, Result};

pub struct Response {
    pub status: u16,
    /// With lower-case names.
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Response {
    /// Takes a name in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }
}

/// Each body has at most 16 MiB. A redirect is returned as it is. The request may be made again if
/// the delivery is, so give it an idempotency key, such as the delivery's offset.
pub fn send(method: &str, url: &str, headers: &[(&str, &str)], body: &[u8]) -> Result<Response> {
    let invalid = |()| Error::retry(format!("cannot make a {method} request to {url:?}"));
    let (scheme, rest) = url.split_once("://").ok_or(()).map_err(invalid)?;
    let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let headers: Vec<_> =
        headers.iter().map(|(name, value)| (name.to_string(), value.as_bytes().to_vec())).collect();
    let request = OutgoingRequest::new(Fields::from_list(&headers)?);
    request.set_method(&Method::Other(method.to_owned())).map_err(invalid)?;
    request.set_scheme(Some(&Scheme::Other(scheme.to_owned()))).map_err(invalid)?;
    request.set_authority(Some(authority)).map_err(invalid)?;
    request.set_path_with_query(Some(if path.is_empty() { "/" } else { path })).map_err(invalid)?;

    let outgoing = request.body().map_err(invalid)?;
    let pending = handle(request, None)?;
    let mut stream = outgoing.write().map_err(invalid)?;
    stream.write_all(body).and_then(|()| Write::flush(&mut stream))?;
    drop(stream);
    OutgoingBody::finish(outgoing, None)?;
    pending.subscribe().block();
    let response =
        pending.get().unwrap_or(Err(())).map_err(invalid)?.map_err(|error| match error {
            ErrorCode::HttpRequestDenied => {
                format!("{url} is not among the [hosts] granted to this stage")
            }
            ErrorCode::InternalError(Some(cause)) => cause,
            other => other.to_string(),
        })?;

    let (incoming, mut body) = (response.consume().map_err(invalid)?, Vec::new());
    incoming.stream().map_err(invalid)?.read_to_end(&mut body)?;
    let headers = response
        .headers()
        .entries()
        .into_iter()
        .map(|(name, value)| (name, String::from_utf8_lossy(&value).into_owned()));
    Ok(Response { status: response.status(), headers: headers.collect(), body })
}
