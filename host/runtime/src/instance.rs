//! The host's side of one instance: its sandbox, its limits and its way to the outside.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use wasmtime::component::ResourceTable;
use wasmtime::{ResourceLimiter, Store, UpdateDeadline, bail, format_err};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};
use wasmtime_wasi_http::{WasiHttpCtx, WasiHttpCtxView, WasiHttpView};

use crate::component::Host;
use crate::log::Output;
use crate::{Answer, OutsideCall, Runtime, Transaction, bindings};

pub(crate) struct Instance {
    link: Link,
    pub output: Output,
    wasi: WasiCtx,
    http: WasiHttpCtx,
    table: ResourceTable,
    memory: usize,
}

/// An instance's way to its stage and its transaction.
#[derive(Clone)]
pub(crate) struct Link {
    pub host: Arc<Host>,
    pub clock: Arc<Clock>,
    pub transaction: Option<Arc<dyn Transaction>>,
}

impl std::ops::Deref for Instance {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.link
    }
}

impl Instance {
    pub fn new(host: &Arc<Host>, transaction: Option<Arc<dyn Transaction>>) -> Store<Self> {
        let output = Output::new(host.stage.manifest.log_kib as usize * 1024);
        // The builder starts with no files, addresses or environment.
        let mut wasi = WasiCtx::builder();
        wasi.stdout(output.clone()).stderr(output.clone()).allow_tcp(false).allow_udp(false);
        let instance = Self {
            link: Link {
                host: host.clone(),
                clock: Arc::new(Clock::new(host.stage.manifest.timeout)),
                transaction,
            },
            output,
            http: WasiHttpCtx::new(),
            wasi: wasi.build(),
            table: ResourceTable::new(),
            memory: 0,
        };
        let mut store = Store::new(&host.runtime.sandbox.engine, instance);
        store.limiter(|instance| instance);
        store.epoch_deadline_callback(|store| {
            let ticker = store.data().host.runtime.sandbox.ticker.clone();
            let pause = async move {
                // Tokio's own yield also lets it poll sockets and timers.
                tokio::task::yield_now().await;
                ticker.begin_slice();
            };
            Ok(UpdateDeadline::YieldCustom(1, Box::pin(pause)))
        });
        store
    }

    /// Readies it for another delivery.
    pub fn renew(&mut self, transaction: Option<Arc<dyn Transaction>>) {
        self.link.clock = Arc::new(Clock::new(self.host.stage.manifest.timeout));
        self.link.transaction = transaction;
    }

    /// Half of its memory is left.
    pub fn is_lean(&self) -> bool {
        self.memory <= (self.host.stage.manifest.memory_mib as usize) << 19
    }
}

impl Link {
    pub fn transaction(&self) -> wasmtime::Result<Arc<dyn Transaction>> {
        self.transaction.clone().ok_or_else(|| {
            format_err!(
                "state and capabilities need a scope, which only deliveries and scoped calls have"
            )
        })
    }

    /// Makes a capability call. `signature` must tell it from every call with another answer.
    pub fn outside<T, F, W>(
        &self,
        signature: String,
        work: W,
    ) -> impl Future<Output = wasmtime::Result<T>> + use<T, F, W>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = T> + Send + 'static,
        W: FnOnce(Arc<Runtime>) -> F,
    {
        let (transaction, clock, work) =
            (self.transaction(), self.clock.clone(), work(self.host.runtime.clone()));
        async move {
            let call =
                OutsideCall { signature, work: Box::pin(async move { to_answer(&work.await) }) };
            Ok(serde_json::from_str(&clock.stopped(transaction?.outside(call)).await)?)
        }
    }

    /// Passes on something from the configuration, in a way that a replay can repeat.
    pub fn look_up<T: Serialize + DeserializeOwned>(
        &self,
        signature: String,
        value: T,
    ) -> wasmtime::Result<T> {
        let Some(transaction) = &self.transaction else { return Ok(value) };
        Ok(serde_json::from_str(&transaction.look_up(signature, to_answer(&value)))?)
    }
}

fn to_answer(value: &impl Serialize) -> Answer {
    serde_json::to_string(value).unwrap_or_default().into()
}

impl bindings::stagehost::stage::types::Host for Instance {}

impl bindings::stagehost::stage::metrics::Host for Instance {
    fn add(&mut self, name: String, amount: u64) -> wasmtime::Result<()> {
        self.transaction.iter().for_each(|transaction| transaction.count(name.clone(), amount));
        Ok(())
    }
}

impl WasiHttpView for Instance {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        WasiHttpCtxView { hooks: &mut self.link, table: &mut self.table, ctx: &mut self.http }
    }
}

impl WasiView for Instance {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.table }
    }
}

impl ResourceLimiter for Instance {
    fn memory_growing(
        &mut self,
        from: usize,
        to: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        let limit = self.host.stage.manifest.memory_mib as usize;
        self.memory = self.memory.saturating_add(to.saturating_sub(from));
        if self.memory > limit << 20 {
            bail!(
                "it needed more than its {limit} MiB of memory; raise `memory_mib` if that is right"
            );
        }
        Ok(true)
    }

    fn table_growing(&mut self, _: usize, _: usize, _: Option<usize>) -> wasmtime::Result<bool> {
        // The pool bounds tables.
        Ok(true)
    }
}

/// Counts the guest's own time: running and sleeping, but not waiting for the host.
pub(crate) struct Clock {
    limit: Duration,
    reading: Mutex<Reading>,
}

struct Reading {
    deadline: Instant,
    /// How many waits are under way, and since when one has been.
    waits: (usize, Instant),
}

/// Starts the clock again even if the guest abandons the wait.
struct Wait<'a>(&'a Clock);

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let Reading { deadline, waits: (count, since) } = &mut *self.0.reading.lock();
        *count -= 1;
        if *count == 0 {
            *deadline += since.elapsed();
        }
    }
}

impl Clock {
    fn new(limit: Duration) -> Self {
        let now = Instant::now();
        Self { limit, reading: Mutex::new(Reading { deadline: now + limit, waits: (0, now) }) }
    }

    pub async fn stopped<T>(&self, wait: impl Future<Output = T>) -> T {
        {
            let (count, since) = &mut self.reading.lock().waits;
            (*count, *since) = (*count + 1, if *count == 0 { Instant::now() } else { *since });
        }
        let _wait = Wait(self);
        wait.await
    }

    pub async fn run_out(&self) {
        loop {
            let deadline =
                Some(self.reading.lock()).filter(|now| now.waits.0 == 0).map(|now| now.deadline);
            match deadline {
                Some(deadline) if deadline <= Instant::now() => return,
                Some(deadline) => tokio::time::sleep_until(deadline).await,
                None => tokio::time::sleep(self.limit / 10).await,
            }
        }
    }
}
