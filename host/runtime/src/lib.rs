//! Runs stages as WebAssembly components. It knows no SQL: state, and the order of things, belong
//! to the [`Transaction`] that the engine lends to each invocation.
//!
//! A [`Runtime`] lasts for the process, a [`Component`] for a stage's version, and an instance for
//! one delivery or call, unless its stage opts into reuse.

mod codec;
mod commands;
mod component;
mod credential;
mod git;
mod guest;
mod http;
mod instance;
mod interface;
mod log;
mod plan;
mod settings;
mod state;
mod ticker;
mod transaction;
mod wasm;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

pub use bindings::stagehost::stage::types::{
    Call, Code, Delivery, Description, Envelope, Failure, Rejection, Shape, Status, Subject,
};
pub use commands::{
    Backend, CommandConfig, Commands, Limits, ProtectedResources, SandboxConfig, SandboxError,
    SandboxSetting, TrialBuild, TrialError, find_retired_workspaces, probe_sandbox,
};
pub use component::{Component, Fault};
pub use credential::{App, Credential};
pub use git::{Git, GitError, ProbeError, Remote, Signing};
pub use http::{HttpHost, TokenPlace};
pub use interface::{Decision, Outgoing, Reply};
pub use settings::Settings;
use tokio::sync::Semaphore;
pub use transaction::{Answer, OutsideCall, Transaction, Wake};
pub use wasm::Wasm;
use wasmtime::component::{HasSelf, Linker};
use wasmtime::{Config, Enabled, PoolingAllocationConfig};

use crate::instance::Instance;
use crate::ticker::Ticker;
use crate::wasm::CompileCache;

mod bindings {
    wasmtime::component::bindgen!({
        path: "../../wit/stage",
        world: "hosted",
        additional_derives: [serde::Serialize, serde::Deserialize],
        imports: {
            "stagehost:stage/settings": trappable,
            "stagehost:stage/log": trappable,
            "stagehost:stage/metrics": trappable,
            "stagehost:stage/state.put": trappable,
            "stagehost:stage/state.delete": trappable,
            "stagehost:stage/state.id-floor": trappable,
            default: async | trappable,
        },
        exports: { default: async },
    });
}

/// The instances that can exist at once. Each reserves address space, not memory.
pub const MOST_INSTANCES: u32 = 512;

/// The sandbox, with what the operator lets stages reach from it.
pub struct Runtime {
    pub git: Git,
    pub commands: Commands,
    http: http::Http,
    sandbox: Arc<Sandbox>,
}

struct Sandbox {
    engine: wasmtime::Engine,
    cache: CompileCache,
    linker: Linker<Instance>,
    instances: Arc<Semaphore>,
    ticker: Ticker,
    /// More compilations at once than there are cores would only take more memory.
    compilations: Semaphore,
    /// Set once deliveries run: threads of a low priority, for every core and for half of them.
    compilers: OnceLock<[rayon::ThreadPool; 2]>,
    host_name: String,
}

pub struct Folders {
    pub compile_cache: PathBuf,
    pub mirrors: PathBuf,
    /// For checkouts. It should lie outside the data folder.
    pub work: PathBuf,
    pub logs: PathBuf,
}

/// What the operator has named, for capabilities to work on.
#[derive(Clone, Default, PartialEq)]
pub struct Named {
    pub repositories: BTreeMap<String, Remote>,
    pub commands: BTreeMap<String, CommandConfig>,
    pub hosts: Vec<HttpHost>,
    pub protected: ProtectedResources,
}

impl Runtime {
    /// Nothing is named yet.
    pub fn new(folders: Folders) -> anyhow::Result<Arc<Self>> {
        let engine = new_engine().map_err(|error| anyhow::anyhow!("{error:#}"))?;
        let linker = new_linker(&engine).map_err(|error| anyhow::anyhow!("{error:#}"))?;
        let sandbox = Sandbox {
            cache: CompileCache::new(folders.compile_cache, engine.clone()),
            ticker: Ticker::start(&engine)?,
            linker,
            instances: Arc::new(Semaphore::new(MOST_INSTANCES as usize)),
            engine,
            compilations: Semaphore::new(std::thread::available_parallelism()?.get()),
            compilers: OnceLock::new(),
            host_name: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        };
        let (git, commands) =
            (Git::new(folders.mirrors), Commands::new(folders.work, folders.logs));
        Ok(Arc::new(Self {
            git,
            commands,
            http: http::Http::default(),
            sandbox: Arc::new(sandbox),
        }))
    }

    /// The same sandbox, mirrors and running commands, with other things named.
    pub async fn with(&self, named: Named) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            git: self.git.with(named.repositories).await?,
            commands: self.commands.with(named.commands, named.protected),
            http: http::Http::new(named.hosts)?,
            sandbox: self.sandbox.clone(),
        }))
    }

    /// From now on, compiling gives way to deliveries, and leaves them half of the cores if any are running.
    pub fn put_deliveries_first(&self) -> anyhow::Result<()> {
        let cores = std::thread::available_parallelism()?.get();
        let [all, half] = [cores, cores.div_ceil(2)].map(|threads| {
            rayon::ThreadPoolBuilder::new()
                .num_threads(threads)
                .start_handler(|_| give_way())
                .build()
        });
        self.sandbox.compilers.set([all?, half?]).ok();
        Ok(())
    }

    pub fn host_name(&self) -> &str {
        &self.sandbox.host_name
    }
}

impl Sandbox {
    /// It blocks.
    fn compile(&self, wasm: &Wasm) -> wasmtime::Result<wasmtime::component::Component> {
        self.cache.get(wasm).or_else(|_| match self.compilers.get() {
            Some([_, half]) if self.ticker.is_busy() => half.install(|| self.cache.compile(wasm)),
            Some([all, _]) => all.install(|| self.cache.compile(wasm)),
            None => self.cache.compile(wasm),
        })
    }
}

/// Lets deliveries go before a thread that compiles. Elsewhere a priority is the whole process's.
fn give_way() {
    #[cfg(target_os = "linux")]
    rustix::process::nice(10).ok();
}

fn new_engine() -> wasmtime::Result<wasmtime::Engine> {
    let mut pool = PoolingAllocationConfig::new();
    // A Rust component has three core instances and two tables; other languages have more.
    pool.total_component_instances(MOST_INSTANCES)
        .total_stacks(MOST_INSTANCES)
        .total_memories(MOST_INSTANCES)
        .total_tables(MOST_INSTANCES * 4)
        .total_core_instances(MOST_INSTANCES * 64)
        // Restoring the few pages that a delivery dirtied is far cheaper than faulting them in again.
        .linear_memory_keep_resident(2 << 20)
        .table_keep_resident(64 << 10)
        .pagemap_scan(Enabled::Auto);
    let mut config = Config::new();
    config.allocation_strategy(pool).epoch_interruption(true);
    // A trap's backtrace needs neither, as it only names functions.
    config.native_unwind_info(false).generate_address_map(false);
    // A panic alone takes a dozen frames.
    config.wasm_backtrace_max_frames(std::num::NonZeroUsize::new(32));
    wasmtime::Engine::new(&config)
}

fn new_linker(engine: &wasmtime::Engine) -> wasmtime::Result<Linker<Instance>> {
    let mut linker = Linker::new(engine);
    wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
    wasmtime_wasi_http::p2::add_only_http_to_linker_async(&mut linker)?;
    bindings::Hosted::add_to_linker::<_, HasSelf<_>>(&mut linker, |instance| instance)?;
    Ok(linker)
}
