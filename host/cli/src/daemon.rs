//! Starts the daemon's parts in order, and stops them in order.

use std::fs::File;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use stagehost_engine::{Engine, Error};
use stagehost_runtime::{Folders, Runtime};
use stagehost_server::{Access, Host, Reloaded, digest, serve_not_ready};
use stagehost_store::{Location, Store};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, watch};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::data::{Data, lock_database};
use crate::housekeeping;
use crate::sources::{self, Loaded};

const UNTIL_DATABASE_IS_TRIED_AGAIN: Duration = Duration::from_millis(500);

/// Every call has its answer by then. This is only for clients that keep their connections open.
const GOODBYE: Duration = Duration::from_secs(1);

pub struct Daemon {
    pub address: SocketAddr,
    pub token: String,
    engine: Arc<Engine>,
    loaded: Arc<Mutex<Loaded>>,
    server: JoinHandle<Result<()>>,
    stop: CancellationToken,
    _locks: (Option<File>, File),
}

pub async fn run(config: Config, only: Vec<String>) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    // A write past a limit on file size then fails, as on a full disk, instead of killing the daemon.
    let _limit = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
    let mut signalled =
        async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let mut daemon = tokio::select! {
        daemon = Daemon::start(config, only) => daemon?,
        () = signalled() => return Ok(()),
    };
    let (engine, loaded) = (daemon.engine.clone(), daemon.loaded.clone());
    let has_tls = loaded.lock().await.access.borrow().tls.is_some();
    let dashboard = format!("http{}://{}", if has_tls { "s" } else { "" }, daemon.address);
    tracing::info!(address = %daemon.address, dashboard, "serving");
    if !has_tls && !daemon.address.ip().is_loopback() {
        tracing::warn!(
            "tokens cross the network as plain text; set [tls], unless a proxy on a private network adds it"
        );
    }
    tokio::spawn(daemon.stop.clone().run_until_cancelled_owned(async move {
        while hangup.recv().await.is_some() {
            loaded.lock().await.reload_unasked(&engine, true, "SIGHUP").await;
        }
    }));
    tokio::select! {
        served = &mut daemon.server => return served?,
        () = signalled() => tracing::info!("draining; signal again to stop at once"),
    }
    tokio::select! {
        () = daemon.stop() => tracing::info!("stopped"),
        () = signalled() => {}
    }
    Ok(())
}

impl Daemon {
    /// Refuses a configuration with mistakes before a message moves, naming all of them. `only` names the
    /// pipelines to run, or none for all.
    pub async fn start(config: Config, only: Vec<String>) -> Result<Self> {
        let (data, database) = (Data::open(&config.data)?, config.database()?);
        let (locks, lease) = ((lock_database(&database)?, data.lock()?), config.lease()?);
        let listener = listen(&config.listen).await.with_context(|| {
            format!("cannot listen on {:?}; set `listen` to a free host and port, such as 127.0.0.1:8082", config.listen)
        })?;
        let (address, token) = (listener.local_addr()?, data.token()?);
        let folders = Folders {
            compile_cache: config.compile_cache()?,
            work: config.work()?,
            mirrors: data.mirrors(),
            logs: data.logs(),
        };
        let runtime = Runtime::new(folders)?;
        let member = stagehost_store::Host {
            name: data.host_name(runtime.host_name())?,
            address: advertised(&config, address, runtime.host_name())?,
            token_digest: digest(&token),
            ..Default::default()
        };
        let (memory_bytes, retention) = (config.memory_bytes()?, config.retention);
        let (loaded, sources) = Loaded::first(config, only, runtime).await?;
        let (listener, access) = (listener.into_std()?, loaded.access.subscribe());
        let start = || async {
            let store = Store::open(&database, lease).await?;
            Engine::start(store, member.clone(), memory_bytes, sources.clone()).await
        };
        let engine = once_reachable(&database, (&listener, &access), start).await?;
        drop(sources);
        let listener = TcpListener::from_std(listener)?;
        engine.wiring().runtime.put_deliveries_first()?;

        let is_behind_files = loaded.is_behind_files.clone();
        let (loaded, stop) = (Arc::new(Mutex::new(loaded)), CancellationToken::new());
        tokio::spawn(
            stop.clone().run_until_cancelled_owned(sources::watch(loaded.clone(), engine.clone())),
        );
        tokio::spawn(
            stop.clone().run_until_cancelled_owned(housekeeping::run(engine.clone(), retention)),
        );
        let own = (loaded.clone(), engine.clone());
        let reload = Box::new(move |actor: String| -> Reloaded {
            let (loaded, engine) = own.clone();
            Box::pin(async move { loaded.lock().await.reload(&engine, true, &actor).await })
        });
        let host = Host { engine: engine.clone(), access, reload, is_behind_files };
        let server =
            tokio::spawn(stagehost_server::serve(listener, host, token.clone(), stop.clone()));
        data.set_address(&address.to_string())?;
        Ok(Self { address, token, engine, loaded, server, stop, _locks: locks })
    }

    /// Finishes or gives back all that is in flight.
    pub async fn stop(self) {
        self.engine.shut_down().await;
        self.stop.cancel();
        tokio::time::timeout(GOODBYE, self.server).await.ok();
    }
}

/// A child that the last daemon was spawning as it died has the port for a moment more.
async fn listen(address: &str) -> std::io::Result<TcpListener> {
    for _ in 0..20 {
        match TcpListener::bind(address).await {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            bound => return bound,
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    TcpListener::bind(address).await
}

/// Waits for a database that is away, and answers health checks meanwhile.
async fn once_reachable<F: Future<Output = Result<Arc<Engine>, Error>>>(
    database: &Location,
    (listener, access): (&std::net::TcpListener, &watch::Receiver<Arc<Access>>),
    start: impl Fn() -> F,
) -> Result<Arc<Engine>> {
    let (stop, mut last_words) = (CancellationToken::new(), None);
    let _stop_when_done = stop.clone().drop_guard();
    loop {
        let error = match start().await {
            Err(Error::Store(error)) => error,
            started => return Ok(started?),
        };
        if database.file().is_some() || !error.is_away() {
            let fix = match error.is_about_tls() && database.is_verified() {
                true => {
                    " over verified TLS (docs/databases.md shows how to name a CA, or to do without)"
                }
                false => "",
            };
            return Err(error).with_context(|| format!("cannot open {database}{fix}"));
        }
        let words = error.to_string();
        match last_words.replace(words.clone()) {
            None => drop(tokio::spawn(serve_not_ready(
                TcpListener::from_std(listener.try_clone()?)?,
                access.clone(),
                stop.clone(),
            ))),
            Some(last) if last == words => {
                tokio::time::sleep(UNTIL_DATABASE_IS_TRIED_AGAIN).await;
                continue;
            }
            Some(_) => {}
        }
        tracing::error!(error = words, "cannot reach {database}; waiting for it");
    }
}

/// Where other hosts reach this one.
fn advertised(config: &Config, listening: SocketAddr, machine: &str) -> Result<String> {
    let Some(address) = &config.advertise else {
        let by_name =
            listening.ip().is_unspecified().then(|| format!("{machine}:{}", listening.port()));
        return Ok(by_name.unwrap_or(listening.to_string()));
    };
    let authority = address.parse::<tonic::codegen::http::uri::Authority>();
    ensure!(
        authority.is_ok_and(|own| own.port_u16().is_some()) && !address.contains('@'),
        "`advertise` must be a host and a port, such as 10.0.0.5:8081"
    );
    Ok(address.clone())
}
