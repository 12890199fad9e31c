//! Runs a guest's code under its stage's limits, and keeps the instances that may be used again.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use wasmtime::{Store, Trap, WasmBacktrace, format_err};

use crate::component::Host;
use crate::instance::Instance;
use crate::{Fault, MOST_INSTANCES, Transaction};

/// So that a slow leak ends no delivery.
const MOST_USES: u32 = 10_000;
/// For each version of a stage.
const MOST_SPARES: usize = 16;

pub(crate) struct Guest {
    store: Store<Instance>,
    uses: u32,
    _slot: Option<OwnedSemaphorePermit>,
}

/// Guests between two deliveries, each with its instance.
#[derive(Default)]
pub(crate) struct Spares(Mutex<Vec<(Guest, wasmtime::component::Instance)>>);

impl Guest {
    /// Waits until there is room for another instance.
    pub async fn new(host: &Arc<Host>, transaction: Option<Arc<dyn Transaction>>) -> Self {
        let _slot = host.runtime.sandbox.instances.clone().acquire_owned().await.ok();
        Self { store: Instance::new(host, transaction), uses: 0, _slot }
    }

    pub async fn run<T>(
        &mut self,
        work: impl AsyncFnOnce(&mut Store<Instance>) -> wasmtime::Result<T>,
    ) -> Result<T, Fault> {
        let (host, clock) = (self.store.data().host.clone(), self.store.data().clock.clone());
        self.uses += 1;
        self.store.set_epoch_deadline(1);
        host.runtime.sandbox.ticker.begin_slice();
        let result = tokio::select! {
            biased;
            result = work(&mut self.store) => result,
            () = clock.run_out() => {
                let limit = humantime::format_duration(host.stage.manifest.timeout);
                Err(format_err!("it ran for longer than its {limit}; raise `timeout` if that is right"))
            }
        };
        let printed = self.store.data().output.take();
        if result.is_ok() && !printed.is_empty() {
            tracing::info!(target: "stage", stage = &*host.stage.name, printed);
        }
        result.map_err(|error| fault(&error, printed))
    }
}

impl Spares {
    pub fn take(
        &self,
        transaction: &Option<Arc<dyn Transaction>>,
    ) -> Option<(Guest, wasmtime::component::Instance)> {
        let (mut guest, instance) = self.0.lock().pop()?;
        guest.store.data_mut().renew(transaction.clone());
        Some((guest, instance))
    }

    /// Takes a guest whose work ended well.
    pub fn offer(&self, mut guest: Guest, instance: wasmtime::component::Instance) {
        let own = guest.store.data_mut();
        // A spare holds a slot, which no delivery should have to wait for.
        let is_room =
            || own.host.runtime.sandbox.instances.available_permits() > MOST_INSTANCES as usize / 2;
        if own.host.stage.manifest.reuse && guest.uses < MOST_USES && own.is_lean() && is_room() {
            own.renew(None);
            let mut spares = self.0.lock();
            if spares.len() < MOST_SPARES {
                spares.push((guest, instance));
            }
        }
    }
}

/// A panic's message is in what the guest printed.
fn fault(error: &wasmtime::Error, printed: String) -> Fault {
    let backtrace = error.downcast_ref::<WasmBacktrace>().map(frames);
    let has_panicked = error.downcast_ref() == Some(&Trap::UnreachableCodeReached);
    let cause = if has_panicked { "it panicked".into() } else { error.root_cause().to_string() };
    let parts = [cause, printed, backtrace.unwrap_or_default()];
    Fault::Failed(parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n"))
}

/// The guest's stack, innermost first, without the frames in which Rust handles a panic.
fn frames(backtrace: &WasmBacktrace) -> String {
    let names = backtrace.frames().iter().map(|frame| match frame.func_name() {
        Some(name) => format!("{:#}", rustc_demangle::demangle(name)),
        None => format!("function {}", frame.func_index()),
    });
    let names: Vec<_> = names.collect();
    let own = names.iter().rposition(|name| name.starts_with("core::panicking::"));
    let lines = names[own.map_or(0, |last| last + 1)..].iter().map(|name| format!("  at {name}"));
    lines.collect::<Vec<_>>().join("\n")
}
