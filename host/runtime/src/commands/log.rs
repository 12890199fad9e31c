//! A run's output, bounded: its beginning as it comes, and its end once it is over.

use std::collections::VecDeque;
use std::path::Path;

use tokio::fs::File;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

/// The size of the beginning, and of the end.
const KEPT: usize = 1 << 20;

const LAST_LINES: usize = 10;
const LAST_BYTES: usize = 1024;

pub(super) struct Log {
    file: File,
    total: usize,
    end: VecDeque<u8>,
}

impl Log {
    pub async fn create(path: &Path) -> std::io::Result<Self> {
        tokio::fs::create_dir_all(path.parent().unwrap_or(path)).await?;
        Ok(Self { file: File::create(path).await?, total: 0, end: VecDeque::new() })
    }

    pub async fn record(&mut self, mut output: impl AsyncRead + Unpin) {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = output.read(&mut buffer).await {
            let room = KEPT.saturating_sub(self.total);
            self.total += length;
            self.end.extend(&buffer[..length]);
            self.end.drain(..self.end.len().saturating_sub(KEPT));
            self.write(&buffer[..length.min(room)]).await;
        }
    }

    /// Completes the file and returns the last lines.
    pub async fn finish(mut self) -> String {
        let end = Vec::from(std::mem::take(&mut self.end));
        let unwritten = self.total.saturating_sub(KEPT);
        if unwritten > KEPT {
            self.write(format!("\n[{} bytes left out]\n", unwritten - KEPT).as_bytes()).await;
        }
        self.write(&end[end.len().saturating_sub(unwritten)..]).await;
        self.file.flush().await.ok();

        let last = String::from_utf8_lossy(&end[end.len().saturating_sub(LAST_BYTES)..]);
        let lines: Vec<&str> = last.trim_end().lines().collect();
        lines[lines.len().saturating_sub(LAST_LINES)..].join("\n")
    }

    /// A log that cannot be written is no reason to fail a build.
    async fn write(&mut self, bytes: &[u8]) {
        if let Err(error) = self.file.write_all(bytes).await {
            tracing::warn!(%error, "cannot write a command's log");
        }
    }
}
