//! A bare sender of signed webhooks, and a bare receiver.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use anyhow::Result;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode};
use axum::serve::ListenerExt;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{StreamExt, TryStreamExt, stream};
use hmac::{Hmac, KeyInit, Mac};
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use super::{MESSAGES, id};
use crate::chain;

const KEY: [u8; 32] = [7; 32];

pub fn secret() -> String {
    format!("whsec_{}", BASE64_STANDARD.encode(KEY))
}

pub async fn post_all(url: &str, at_once: usize) -> Result<()> {
    let (client, key) = (reqwest::Client::new(), Hmac::<sha2::Sha256>::new_from_slice(&KEY)?);
    let (url, now) = (url.parse::<reqwest::Url>()?, crate::now_ms() as u64 / 1000);
    let post = async |number| {
        let (id, body) = (id(), chain::payload(number as u32));
        let mac = key.clone().chain_update(format!("{id}.{now}.{body}")).finalize().into_bytes();
        let request = client
            .post(url.clone())
            .body(body)
            .header("webhook-id", id)
            .header("webhook-timestamp", now);
        let request =
            request.header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(mac)));
        anyhow::Ok(request.send().await?.error_for_status().map(drop)?)
    };
    stream::iter(0..MESSAGES).map(post).buffer_unordered(at_once).try_collect().await
}

pub struct Sink {
    pub url: String,
    count: Arc<AtomicUsize>,
    _stop: oneshot::Sender<()>,
}

impl Sink {
    /// On a thread of its own, so that the bare sender has one too. It only counts, unless it `is_durable`.
    /// Then it does the least that a bridge's place calls for: it checks the signature, and syncs to a file.
    pub async fn start(is_durable: bool) -> Result<Self> {
        let (listener, count) =
            (TcpListener::bind("127.0.0.1:0").await?, Arc::new(AtomicUsize::new(0)));
        let (url, listener, own) =
            (format!("http://{}", listener.local_addr()?), listener.into_std()?, count.clone());
        let (journal, key) = (journal()?, Hmac::<sha2::Sha256>::new_from_slice(&KEY)?);
        let take = async move |request: Request| {
            own.fetch_add(1, Relaxed);
            let (head, body) = request.into_parts();
            let body = axum::body::to_bytes(body, usize::MAX).await.ok()?;
            if is_durable {
                let header = |name| head.headers.get(name).map(HeaderValue::as_bytes);
                let signed =
                    [header("webhook-id")?, header("webhook-timestamp")?, &body].join(&b'.');
                let mac = BASE64_STANDARD.decode(header("webhook-signature")?.get(3..)?).ok()?;
                key.chain_update(&signed).verify_slice(&mac).ok()?;
                let (synced, wait) = oneshot::channel();
                journal.send((signed, synced)).ok().and(wait.await.ok())?;
            }
            Some(())
        };
        let router = axum::Router::new()
            .fallback(async move |request| take(request).await.ok_or(StatusCode::BAD_REQUEST));
        let (stop, stopped) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::spawn(move || {
            runtime.block_on(async {
                let listener = TcpListener::from_std(listener)?
                    .tap_io(|socket| drop(socket.set_nodelay(true)));
                axum::serve(listener, router)
                    .with_graceful_shutdown(async { stopped.await.unwrap_or(()) })
                    .await
            })
        });
        Ok(Self { url, count, _stop: stop })
    }

    pub fn count(&self) -> usize {
        self.count.load(Relaxed)
    }
}

/// Appends records to a file, with one sync for all that are waiting, and tells each sender.
fn journal() -> Result<mpsc::Sender<(Vec<u8>, oneshot::Sender<()>)>> {
    let (folder, (sender, records)) =
        (stagehost_testbed::scratch()?, mpsc::channel::<(Vec<u8>, oneshot::Sender<()>)>());
    let mut file = std::fs::File::create(folder.path().join("journal"))?;
    std::thread::spawn(move || {
        while let Ok(first) = records.recv() {
            let (bytes, waiting): (Vec<_>, Vec<_>) =
                [first].into_iter().chain(records.try_iter()).unzip();
            file.write_all(&bytes.concat()).and_then(|()| file.sync_data())?;
            waiting.into_iter().for_each(|synced| _ = synced.send(()));
        }
        folder.close()
    });
    Ok(sender)
}
