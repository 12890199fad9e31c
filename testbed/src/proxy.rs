//! A link to a database or a broker that can fail in chosen ways.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

/// What happens to a `COMMIT` on its way.
#[derive(Clone, Copy, Debug)]
pub enum Trap {
    /// The connection breaks, and the database never gets it.
    Drop,
    /// The host's end breaks at once. The database gets it after this long, and its answer is lost.
    Orphan(Duration),
    /// It arrives, late.
    Delay(Duration),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    ToServer,
    ToHost,
}

/// Waits for some bytes on their way.
struct Lookout {
    way: Way,
    bytes: Vec<u8>,
    /// Whether they, and all that go that way after them, are lost.
    swallows: bool,
    seen: oneshot::Sender<()>,
}

pub struct Proxy {
    pub port: u16,
    link: Arc<Link>,
    _accepting: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Link {
    trap: Mutex<Option<(Trap, oneshot::Sender<()>)>>,
    lookout: Mutex<Option<Lookout>>,
    swallowed: Mutex<Option<Way>>,
    is_stalled: watch::Sender<bool>,
    /// Breaks the connections that are open now.
    cut: Mutex<CancellationToken>,
}

impl Proxy {
    pub async fn to(target: u16) -> Result<Self> {
        let (listener, link) = (TcpListener::bind("127.0.0.1:0").await?, Arc::new(Link::default()));
        let (port, own) = (listener.local_addr()?.port(), link.clone());
        let accepting = tokio::spawn(async move {
            while let Ok((host, _)) = listener.accept().await {
                let cut = own.cut.lock().clone();
                tokio::spawn(cut.run_until_cancelled_owned(own.clone().carry(host, target)));
            }
        });
        Ok(Self { port, link, _accepting: AbortOnDropHandle::new(accepting) })
    }

    /// Sets a trap for the next commit. The future ends once it has sprung, and dropping it disarms it.
    pub fn trap(&self, trap: Trap) -> oneshot::Receiver<()> {
        let (sprung, receiver) = oneshot::channel();
        *self.link.trap.lock() = Some((trap, sprung));
        receiver
    }

    /// The future ends once these bytes have passed. If it `swallows`, nothing more passes that way, from
    /// them on, until the next cut.
    pub fn look_for(&self, way: Way, bytes: &[u8], swallows: bool) -> oneshot::Receiver<()> {
        let (seen, receiver) = oneshot::channel();
        *self.link.lookout.lock() = Some(Lookout { way, bytes: bytes.into(), swallows, seen });
        receiver
    }

    pub fn cut(&self) {
        std::mem::take(&mut *self.link.cut.lock()).cancel();
        *self.link.swallowed.lock() = None;
    }

    /// While it is stalled, connections stay open and nothing moves.
    pub fn stall(&self, is_stalled: bool) {
        self.link.is_stalled.send_replace(is_stalled);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut();
    }
}

impl Link {
    fn swallows(&self, way: Way, bytes: &[u8]) -> bool {
        let is_found =
            |own: &mut Lookout| own.way == way && memchr::memmem::find(bytes, &own.bytes).is_some();
        if let Some(lookout) = self.lookout.lock().take_if(is_found) {
            *self.swallowed.lock() = lookout.swallows.then_some(way);
            lookout.seen.send(()).ok();
        }
        *self.swallowed.lock() == Some(way)
    }

    async fn carry(self: Arc<Self>, mut host: TcpStream, target: u16) -> std::io::Result<()> {
        let mut database = TcpStream::connect(("127.0.0.1", target)).await?;
        host.set_nodelay(true).and(database.set_nodelay(true))?;
        let (mut up, mut down, mut is_stalled) =
            (vec![0; 64 << 10], vec![0; 64 << 10], self.is_stalled.subscribe());
        loop {
            let (read, is_up) = tokio::select! {
                read = host.read(&mut up) => (read, true),
                read = database.read(&mut down) => (read, false),
            };
            is_stalled.wait_for(|is_stalled| !is_stalled).await.ok();
            let bytes = match (read?, is_up) {
                (0, _) => return Ok(()),
                (length, true) if self.swallows(Way::ToServer, &up[..length]) => continue,
                (length, false) if self.swallows(Way::ToHost, &down[..length]) => continue,
                (length, true) => &up[..length],
                (length, false) => {
                    host.write_all(&down[..length]).await?;
                    continue;
                }
            };
            // In both protocols the statement has a header of five bytes, and travels alone.
            let is_commit = matches!(bytes.get(5..), Some(b"COMMIT" | b"COMMIT\0"));
            let trap = self.trap.lock().take_if(|_| is_commit);
            match trap.and_then(|(trap, sprung)| sprung.send(()).ok().and(Some(trap))) {
                None => {}
                Some(Trap::Drop) => return Ok(()),
                Some(Trap::Delay(delay)) => sleep(delay).await,
                Some(Trap::Orphan(delay)) => {
                    drop(host);
                    sleep(delay).await;
                    database.write_all(bytes).await?;
                    return database.read(&mut down).await.map(drop);
                }
            }
            database.write_all(bytes).await?;
        }
    }
}
