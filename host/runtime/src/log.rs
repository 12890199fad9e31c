//! The `log` interface, and a guest's captured standard output and error.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::io::AsyncWrite;
use tokio_util::bytes::Bytes;
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::{OutputStream, Pollable, StreamResult};

use crate::bindings::stagehost::stage::log::{Host, Level};
use crate::instance::Instance;

impl Host for Instance {
    fn write(&mut self, level: Level, text: String) -> wasmtime::Result<()> {
        let Captured { logged, limit, .. } = &mut *self.output.0.lock();
        let text = &text[..text.floor_char_boundary(limit.saturating_sub(*logged))];
        *logged += text.len();
        let stage = &*self.host.stage.name;
        let scope = self.transaction.as_ref().map(|transaction| &**transaction.scope());
        // As a field the text is quoted, so it cannot forge a line or drive a terminal.
        match level {
            _ if text.is_empty() => {}
            Level::Debug => tracing::debug!(target: "stage", stage, scope, text),
            Level::Info => tracing::info!(target: "stage", stage, scope, text),
            Level::Warn => tracing::warn!(target: "stage", stage, scope, text),
            Level::Error => tracing::error!(target: "stage", stage, scope, text),
        }
        Ok(())
    }
}

#[derive(Clone)]
pub(crate) struct Output(Arc<Mutex<Captured>>);

struct Captured {
    printed: Vec<u8>,
    logged: usize,
    /// For each of the two. It keeps a delivery from flooding the daemon's log or its memory.
    limit: usize,
}

impl Output {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Mutex::new(Captured { printed: Vec::new(), logged: 0, limit })))
    }

    /// What was printed. Both limits then start again.
    pub fn take(&self) -> String {
        let Captured { printed, logged, .. } = &mut *self.0.lock();
        *logged = 0;
        String::from_utf8_lossy(&std::mem::take(printed)).trim().to_owned()
    }

    /// Drops what is over the limit: an error would turn a chatty guest into a failing one.
    fn capture(&self, bytes: &[u8]) {
        let Captured { printed, limit, .. } = &mut *self.0.lock();
        printed.extend(bytes.iter().take(*limit - printed.len()));
    }
}

impl IsTerminal for Output {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for Output {
    fn async_stream(&self) -> Box<dyn AsyncWrite + Send + Sync> {
        Box::new(self.clone())
    }

    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }
}

impl OutputStream for Output {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        self.capture(&bytes);
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(64 << 10)
    }
}

#[wasmtime_wasi::async_trait]
impl Pollable for Output {
    async fn ready(&mut self) {}
}

impl AsyncWrite for Output {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context,
        bytes: &[u8],
    ) -> Poll<std::io::Result<usize>> {
        self.capture(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
