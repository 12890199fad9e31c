//! Serves everything on one port: the admin service and every stage's service, as gRPC and as Connect-style
//! JSON, and beside them webhooks, metrics, health checks and the dashboard.

mod access;
mod admin;
mod connect;
mod dashboard;
mod grpc;
mod listener;
mod methods;
mod metrics;
mod peers;
mod room;
mod webhooks;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use access::{Access, Grant, Proxy, Role};
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router, middleware};
use futures::FutureExt;
pub use listener::Tls;
use sha2::{Digest, Sha256};
use stagehost_engine::cluster::Notice;
use stagehost_engine::{Engine, Error};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tower::ServiceExt;

use crate::access::Caller;
use crate::listener::Listener;
use crate::methods::Methods;
use crate::peers::{NOT_TAKEN, Peers};
use crate::webhooks::Webhooks;

const ALIVE: &str = "alive\n";
const NOT_READY: (StatusCode, &str) = (StatusCode::SERVICE_UNAVAILABLE, "not ready\n");

/// What is served.
pub struct Host {
    pub engine: Arc<Engine>,
    /// A reload replaces it.
    pub access: watch::Receiver<Arc<Access>>,
    /// Reads the sources again for the one who is named, and hands them to [`Engine::reload`].
    pub reload: Box<dyn Fn(String) -> Reloaded + Send + Sync>,
    /// The last reload, asked for or not, was refused.
    pub is_behind_files: Arc<AtomicBool>,
}

pub type Reloaded = Pin<Box<dyn Future<Output = Result<(bool, Vec<String>), Error>> + Send>>;

/// Serves until `stop` is cancelled and the calls under way are answered.
pub async fn serve(
    listener: TcpListener,
    host: Host,
    token: String,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let (engine, listener) = (host.engine.clone(), Listener::new(listener, host.access.clone()));
    let peers = Arc::new(Peers::new(&host, &token)?);
    let (methods, own) = (Arc::new(Methods::new(host, peers.clone())), engine.clone());
    let ready = async move || match own.is_ready().await {
        true => (StatusCode::OK, "ready\n"),
        false => NOT_READY,
    };
    let webhooks = Arc::new(Webhooks { engine: engine.clone(), room: Default::default() });
    let router = Router::new()
        .route("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", post(reflect))
        .route("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", post(reflect))
        .route("/{service}/{method}", post(call))
        .route("/metrics", get(metrics::scrape))
        .layer(middleware::from_fn_with_state(methods.clone(), access::admit))
        // These hold no data, or have a check of their own.
        .route("/", get(dashboard::page))
        .route("/assets/{file}", get(dashboard::asset))
        .route("/healthz", get(ALIVE))
        .route("/readyz", get(ready))
        .route("/webhooks/{bridge}", post(webhooks::take).with_state(webhooks))
        .with_state(methods);

    // Notices that came while it was starting may have been given up on.
    engine.heed(Notice { look: true, ..Notice::default() });
    let server =
        axum::serve(listener, router).with_graceful_shutdown(stop.clone().cancelled_owned());
    let (served, ()) = tokio::join!(server.into_future(), peers.send_notices(stop));
    Ok(served?)
}

/// Answers health checks, and refuses every call, while the daemon waits for its database.
pub async fn serve_not_ready(
    listener: TcpListener,
    access: watch::Receiver<Arc<Access>>,
    stop: CancellationToken,
) -> std::io::Result<()> {
    let refusal = async |headers: HeaderMap| {
        refuse(&headers, Status::unavailable("the daemon cannot reach its database yet; try again"))
    };
    let router = Router::new().route("/healthz", get(ALIVE)).route("/readyz", get(NOT_READY));
    axum::serve(Listener::new(listener, access), router.fallback(refusal))
        .with_graceful_shutdown(stop.cancelled_owned())
        .await
}

pub fn digest(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

/// Tells a host that forwarded the call that it can try again.
fn not_taken(mut status: Status) -> Status {
    status.metadata_mut().insert(NOT_TAKEN, tonic::metadata::MetadataValue::from_static("1"));
    status
}

async fn call(
    State(methods): State<Arc<Methods>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Response {
    let (head, body) = request.into_parts();
    match methods.open(head.uri.path(), caller, &head.headers).await {
        Ok(method) if is_grpc(&head.headers) => {
            grpc::call(method, Request::from_parts(head, body)).await
        }
        Ok(method) => connect::call(method, Request::from_parts(head, body)).await,
        Err(status) => refuse(&head.headers, status),
    }
}

async fn reflect(State(methods): State<Arc<Methods>>, request: Request) -> Response {
    let answered = match request.uri().path().contains("v1alpha") {
        true => {
            methods.reflection().build_v1alpha().map(|service| service.oneshot(request).boxed())
        }
        false => methods.reflection().build_v1().map(|service| service.oneshot(request).boxed()),
    };
    match answered {
        Ok(answer) => answer.await.into_response(),
        Err(error) => Status::internal(error.to_string()).into_http(),
    }
}

fn refuse(headers: &HeaderMap, status: Status) -> Response {
    if is_grpc(headers) { status.into_http() } else { connect::failure(&status) }
}

fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
}
