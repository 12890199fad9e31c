//! Ends the time slices of running guests, and sleeps while there are none.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::Thread;
use std::time::{Duration, Instant};

use wasmtime::Engine;

/// How long a busy guest runs before it lets other tasks, and its time limit, have the thread.
const TIME_SLICE: Duration = Duration::from_millis(10);

/// It has to wake by itself too, since a tick can come just before the deadline that it was meant for.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Ticker {
    thread: Thread,
    is_busy: Arc<AtomicBool>,
}

impl Ticker {
    /// Its thread ends with the engine.
    pub fn start(engine: &Engine) -> std::io::Result<Self> {
        let (engine, is_busy) = (engine.weak(), Arc::new(AtomicBool::new(false)));
        let own = is_busy.clone();
        let thread = std::thread::Builder::new().name("epoch".into()).spawn(move || {
            while engine.upgrade().inspect(Engine::increment_epoch).is_some() {
                let since = Instant::now();
                std::thread::park_timeout(LONGEST_SLEEP);
                own.store(since.elapsed() < LONGEST_SLEEP, Relaxed);
                std::thread::sleep(TIME_SLICE);
            }
        })?;
        Ok(Self { thread: thread.thread().clone(), is_busy })
    }

    pub fn begin_slice(&self) {
        self.thread.unpark();
    }

    /// Whether a guest has run in about the last second.
    pub fn is_busy(&self) -> bool {
        self.is_busy.load(Relaxed)
    }
}
