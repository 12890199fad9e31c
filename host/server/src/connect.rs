//! Unary calls as JSON over plain HTTP, in the form of the Connect protocol.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use prost::Message;
use stagehost_contract::json;
use tonic::{Code, Status};

use crate::methods::Method;

const JSON: &str = "application/json";
/// With this header, a reply also has the fields that are empty or 0.
const DEFAULTS: &str = "stagehost-defaults";

pub(crate) async fn call(method: Arc<Method>, request: Request) -> Response {
    let content_type = request.headers().get(CONTENT_TYPE);
    if !content_type.is_some_and(|value| value.as_bytes().starts_with(JSON.as_bytes())) {
        let refusal =
            Status::invalid_argument(format!("send the request with `content-type: {JSON}`"));
        return (StatusCode::UNSUPPORTED_MEDIA_TYPE, failure(&refusal)).into_response();
    }
    match reply(&method, request).await {
        Ok(reply) => ([(CONTENT_TYPE, JSON)], reply).into_response(),
        Err(status) => failure(&status),
    }
}

async fn reply(method: &Method, request: Request) -> Result<String, Status> {
    let (limit, with_defaults) =
        (method.largest_request(), request.headers().contains_key(DEFAULTS));
    let body = axum::body::to_bytes(request.into_body(), limit).await.map_err(|error| {
        Status::resource_exhausted(format!("cannot read a body of at most {limit} bytes: {error}"))
    })?;
    // Editors on Windows put a byte order mark in front of a saved request.
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
    let request = json::decode_request(
        &method.descriptor.input(),
        if body.is_empty() { b"{}" } else { body },
    );
    let request =
        request.map_err(|error| Status::invalid_argument(format!("the request is {error}")))?;
    json::encode_reply(&method.call(request).await?, with_defaults)
        .map_err(|error| Status::internal(error.to_string()))
}

pub(crate) fn failure(status: &Status) -> Response {
    let (code, http) = describe(status.code());
    let mut body = serde_json::json!({ "code": code, "message": status.message() });
    let details = tonic_types::Status::decode(status.details()).unwrap_or_default().details;
    if !details.is_empty() {
        let detail = |any: &prost_types::Any| {
            let (name, value) =
                (any.type_url.rsplit('/').next(), BASE64_STANDARD_NO_PAD.encode(&any.value));
            serde_json::json!({ "type": name, "value": value })
        };
        body["details"] = details.iter().map(detail).collect();
    }
    let http = StatusCode::from_u16(http).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    (http, [(CONTENT_TYPE, JSON)], body.to_string()).into_response()
}

/// Its name, and the HTTP status that goes with it.
pub(crate) fn describe(code: Code) -> (&'static str, u16) {
    match code {
        Code::Cancelled => ("canceled", 499),
        Code::Ok => ("ok", 200),
        Code::Unknown => ("unknown", 500),
        Code::InvalidArgument => ("invalid_argument", 400),
        Code::DeadlineExceeded => ("deadline_exceeded", 504),
        Code::NotFound => ("not_found", 404),
        Code::AlreadyExists => ("already_exists", 409),
        Code::PermissionDenied => ("permission_denied", 403),
        Code::ResourceExhausted => ("resource_exhausted", 429),
        Code::FailedPrecondition => ("failed_precondition", 400),
        Code::Aborted => ("aborted", 409),
        Code::OutOfRange => ("out_of_range", 400),
        Code::Unimplemented => ("unimplemented", 501),
        Code::Internal => ("internal", 500),
        Code::Unavailable => ("unavailable", 503),
        Code::DataLoss => ("data_loss", 500),
        Code::Unauthenticated => ("unauthenticated", 401),
    }
}
