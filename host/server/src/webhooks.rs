//! `POST /webhooks/<bridge>`. A signature stands in for the token.

use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use stagehost_brokers::label::TRACE;
use stagehost_brokers::webhook::Refusal;
use stagehost_engine::{Engine, trace};
use tokio::time::timeout;

use crate::room::Room;

/// That of a payload.
const LARGEST_BODY: usize = 4 << 20;

const FOR_BODY: Duration = Duration::from_secs(15);
const FOR_COMMIT: Duration = Duration::from_secs(15);

pub(crate) struct Webhooks {
    pub engine: Arc<Engine>,
    /// Apart from that of calls, since anyone can fill it.
    pub room: Room,
}

/// It succeeds once the message is durable.
pub(crate) async fn take(
    State(webhooks): State<Arc<Webhooks>>,
    Path(name): Path<String>,
    request: Request,
) -> Result<StatusCode, (StatusCode, String)> {
    let (Webhooks { engine, room }, (head, body)) = (&*webhooks, request.into_parts());
    let bridge = engine.wiring().bridges.get(&name).cloned();
    let inlet = bridge.as_ref().and_then(|bridge| bridge.inlet.as_ref());
    let inlet = inlet
        .ok_or_else(|| answer(StatusCode::NOT_FOUND, "no bridge of that name takes webhooks"))?;
    let refused = |refusal: Refusal| answer(StatusCode::UNAUTHORIZED, refusal);
    inlet.screen(&head.headers).map_err(refused)?;

    let too_large = || {
        answer(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("cannot read a body of at most {LARGEST_BODY} bytes"),
        )
    };
    let size = body.size_hint().exact().map_or(LARGEST_BODY, |size| size as usize);
    if size > LARGEST_BODY {
        return Err(too_large());
    }
    let _place =
        room.enter(None, size).map_err(|error| answer(StatusCode::TOO_MANY_REQUESTS, error))?;
    let body = timeout(FOR_BODY, axum::body::to_bytes(body, LARGEST_BODY)).await;
    let body = body.map_err(|_| answer(StatusCode::REQUEST_TIMEOUT, "the body came too slowly"))?;
    let mut parcel =
        inlet.verify(&head.headers, &body.map_err(|_| too_large())?).map_err(refused)?;
    if let Some(parent) =
        head.headers.get(TRACE).and_then(|own| own.to_str().ok()).filter(|_| trace::is_enabled())
    {
        parcel.labels.insert(TRACE.to_owned(), parent.to_owned());
    }

    let stored = async { engine.is_ready().await && inlet.channel.hand_over(parcel).await.is_ok() };
    match timeout(FOR_COMMIT, stored).await {
        Ok(true) => Ok(StatusCode::NO_CONTENT),
        _ => Err(answer(
            StatusCode::SERVICE_UNAVAILABLE,
            "it cannot be stored just now; send it again",
        )),
    }
}

fn answer(status: StatusCode, words: impl ToString) -> (StatusCode, String) {
    (status, words.to_string() + "\n")
}
