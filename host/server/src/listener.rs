//! Accepts connections, with TLS if the configuration has it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use stagehost_api::Trust;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use crate::Access;

const FOR_HANDSHAKE: Duration = Duration::from_secs(10);

pub struct Tls {
    acceptor: TlsAcceptor,
    /// For calls to other hosts.
    pub trust: Trust,
}

pub(crate) struct Listener {
    tcp: TcpListener,
    access: watch::Receiver<Arc<Access>>,
    /// Each runs by itself, so that a silent client keeps no other waiting.
    handshakes: JoinSet<Option<(TlsStream<TcpStream>, SocketAddr)>>,
}

impl Tls {
    /// Takes PEM.
    pub fn new(certificates: &[u8], key: &[u8], trust: Trust) -> anyhow::Result<Self> {
        let chain: Option<Vec<_>> =
            CertificateDer::pem_slice_iter(certificates).map(Result::ok).collect();
        let chain = chain
            .filter(|chain| !chain.is_empty())
            .context("`cert_file` holds no PEM certificate")?;
        // The parser's own words may quote the key.
        let key = PrivateKeyDer::from_pem_slice(key)
            .ok()
            .context("`key_file` holds no unencrypted PEM key")?;
        let builder = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
        let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
        let mut config = builder
            .with_single_cert(chain, key)
            .context("the key does not go with the certificate")?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self { acceptor: Arc::new(config).into(), trust })
    }
}

impl Listener {
    pub fn new(tcp: TcpListener, access: watch::Receiver<Arc<Access>>) -> Self {
        Self { tcp, access, handshakes: JoinSet::new() }
    }
}

impl axum::serve::Listener for Listener {
    type Io = Either<TcpStream, TlsStream<TcpStream>>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (socket, address) = tokio::select! {
                accepted = axum::serve::Listener::accept(&mut self.tcp) => accepted,
                Some(ended) = self.handshakes.join_next() => match ended {
                    Ok(Some((stream, address))) => return (Either::Right(stream), address),
                    _ => continue,
                },
            };
            // Otherwise a reply's trailers can wait 40 ms for an ack of its body.
            socket.set_nodelay(true).ok();
            let Some(acceptor) = self.access.borrow().tls.as_ref().map(|tls| tls.acceptor.clone())
            else {
                return (Either::Left(socket), address);
            };
            let handshake = tokio::time::timeout(FOR_HANDSHAKE, acceptor.accept(socket));
            self.handshakes.spawn(async move { Some((handshake.await.ok()?.ok()?, address)) });
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}
