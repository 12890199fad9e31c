//! Conduit, Phabricator's HTTP API.

use serde::Deserialize;
use serde_json::Value;
use stagehost_sdk::{Error, Result, http};

#[derive(Deserialize)]
struct Response {
    result: Value,
    error_code: Option<String>,
    error_info: Option<String>,
}

/// Calls `method` with `ids` as the list `parameter`, which is percent-encoded. Every error is retried.
pub fn call(
    server: &str,
    method: &str,
    parameter: &str,
    ids: impl Iterator<Item = u64>,
) -> Result<Value> {
    let url = format!("{}/api/{method}", server.trim_end_matches('/'));
    let fields: String =
        ids.enumerate().map(|(index, id)| format!("&{parameter}%5B{index}%5D={id}")).collect();
    // The host fills the empty field with the token.
    let body = format!("api.token={fields}");
    let headers = [("content-type", "application/x-www-form-urlencoded")];
    let http_response = http::send("POST", &url, &headers, body.as_bytes())?;
    let response: Response = serde_json::from_slice(&http_response.body).map_err(|_| {
        format!("{url} returned status {} and no Conduit result", http_response.status)
    })?;
    match response.error_code {
        None => Ok(response.result),
        Some(code) => {
            let info = response.error_info.unwrap_or_default();
            Err(Error::retry(format!("{server}: {code}: {info}")))
        }
    }
}
