//! A daemon in a folder of its own.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use stagehost_api::Client;
use tempfile::TempDir;

use crate::{free_port, scratch, wait_for};

pub const TOKEN: &str = "test-token";

/// It covers compiling every component on a slow machine.
const PATIENCE: Duration = Duration::from_secs(300);

/// What has been built.
#[derive(Clone)]
pub struct Setup {
    pub binary: PathBuf,
    /// The folder of the fixture components.
    pub fixtures: PathBuf,
    pub compile_cache: PathBuf,
}

/// It keeps its port and its token from one run to the next.
pub struct Host {
    pub client: Client,
    pub address: String,
    /// For the next start.
    pub env: Vec<(&'static str, String)>,
    /// What its configuration starts with.
    head: String,
    binary: PathBuf,
    args: Vec<String>,
    process: Mutex<Option<Child>>,
    folder: TempDir,
}

impl Setup {
    /// For a program that lies beside the daemon.
    pub fn beside_this_program(fixtures: &Path) -> Result<Self> {
        let (binary, fixtures) =
            (std::env::current_exe()?.with_file_name("stagehost"), fixtures.canonicalize()?);
        Ok(Self { binary, compile_cache: fixtures.join("compiled"), fixtures })
    }

    pub fn component(&self, fixture: &str) -> PathBuf {
        self.fixtures.join(format!("fixture_{fixture}.wasm"))
    }

    /// The configuration of a fixture's pipeline, whose stages all run its one component.
    pub fn pipeline(&self, fixture: &str, stages: &[&str]) -> String {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../stages/fixtures").join(fixture);
        let stage = |stage| format!("stages.{stage}.component = {:?}\n", self.component(fixture));
        format!(
            "[pipelines.{fixture}]\npath = {folder:?}\n{}",
            stages.iter().map(stage).collect::<String>()
        )
    }
}

impl Host {
    /// It is not running yet. `args` follow `run`.
    pub fn new(setup: &Setup, database: &str, config: &str, args: &[&str]) -> Result<Self> {
        let (folder, address) = (scratch()?, format!("127.0.0.1:{}", free_port()));
        let cache = &setup.compile_cache;
        let head = format!(
            "listen = {address:?}\ndatabase = {database:?}\nwork = 'work'\ncompile_cache = {cache:?}\n"
        );
        fs::write(folder.path().join("stagehost.toml"), head.clone() + config)?;
        fs::create_dir(folder.path().join(".stagehost"))?;
        fs::write(folder.path().join(".stagehost/token"), TOKEN)?;
        Ok(Self {
            client: Client::new(&address, TOKEN).map_err(|error| anyhow!(error))?,
            address,
            env: Vec::new(),
            head,
            binary: setup.binary.clone(),
            args: args.iter().map(|arg| arg.to_string()).collect(),
            process: Mutex::default(),
            folder,
        })
    }

    pub fn config(&self) -> PathBuf {
        self.folder.path().join("stagehost.toml")
    }

    /// For the next start.
    pub fn configure(&self, config: &str) -> Result<()> {
        Ok(fs::write(self.config(), self.head.clone() + config)?)
    }

    /// Starts it, and waits until it serves.
    pub async fn run(&self) -> Result<()> {
        let address = self.folder.path().join(".stagehost/address");
        fs::remove_file(&address).ok();
        let log = File::options().create(true).append(true).open(self.folder.path().join("log"))?;
        let mut command = Command::new(&self.binary);
        *self.process.lock() = Some(
            command
                .arg("run")
                .args(&self.args)
                .envs(self.env.clone())
                .current_dir(&self.folder)
                .stderr(log)
                .spawn()?,
        );
        wait_for("a host to start", PATIENCE, || async {
            ensure!(!self.has_exited(), "a host did not start:\n{}", self.last_words());
            Ok(address.exists().then_some(()))
        })
        .await
    }

    pub fn has_exited(&self) -> bool {
        self.process
            .lock()
            .as_mut()
            .is_none_or(|own| own.try_wait().is_ok_and(|status| status.is_some()))
    }

    pub fn kill(&self) {
        if let Some(mut process) = self.process.lock().take() {
            process.kill().and_then(|()| process.wait()).ok();
        }
    }

    /// Sends SIGTERM, and waits for it to exit.
    pub async fn stop(&self) -> Result<()> {
        kill_process(self.pid()?, Signal::TERM)?;
        wait_for("a host to stop", PATIENCE, || async { Ok(self.has_exited().then_some(())) }).await
    }

    pub fn freeze(&self, is_frozen: bool) -> Result<()> {
        Ok(kill_process(self.pid()?, if is_frozen { Signal::STOP } else { Signal::CONT })?)
    }

    pub fn pid(&self) -> Result<Pid> {
        ensure!(!self.has_exited(), "a host has exited:\n{}", self.last_words());
        self.process.lock().as_ref().map(Pid::from_child).context("the host is not running")
    }

    /// The most memory that it has had resident, in MB.
    pub fn peak_memory(&self) -> Result<f64> {
        self.megabytes("VmHWM:")
    }

    /// What is resident now, in MB.
    pub fn memory(&self) -> Result<f64> {
        self.megabytes("VmRSS:")
    }

    /// The processor time that it has used itself.
    pub fn cpu_seconds(&self) -> Result<f64> {
        // User and system time are the 14th and 15th fields, in hundredths of a second.
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid()?))?;
        stat.split(' ').skip(13).take(2).map(|ticks| Ok(ticks.parse::<f64>()? / 100.0)).sum()
    }

    fn megabytes(&self, label: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()?))?;
        let kib = status.lines().find_map(|line| line.strip_prefix(label)?.strip_suffix("kB"));
        Ok(kib.context("the kernel does not say")?.trim().parse::<f64>()? * 1024.0 / 1e6)
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join("log")).unwrap_or_default())
            .into_owned()
    }

    pub fn last_words(&self) -> String {
        let log = self.log();
        log[log.ceil_char_boundary(log.len().saturating_sub(3000))..].to_owned()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Fails the process's writes past this offset in any file, as a full disk would.
pub fn limit_file_size(process: Pid, bytes: Option<u64>) -> Result<()> {
    Ok(prlimit(Some(process), Resource::Fsize, Rlimit { current: bytes, maximum: None })
        .map(drop)?)
}

/// Writes a copy of a program in which some text is replaced by other text of the same length.
pub fn patch_binary(binary: &Path, copy: &Path, old: &str, new: &str) -> Result<()> {
    let mut bytes = fs::read(binary)?;
    let places: Vec<_> = memchr::memmem::find_iter(&bytes, old).collect();
    ensure!(
        !places.is_empty() && old.len() == new.len(),
        "cannot replace {old:?} in {}",
        binary.display()
    );
    places
        .into_iter()
        .for_each(|place| bytes[place..][..new.len()].copy_from_slice(new.as_bytes()));
    // Through a child process: a file that this one has open, as it forks, cannot be executed.
    let patched = copy.with_added_extension("new");
    fs::write(&patched, bytes)?;
    ensure!(
        Command::new("install").arg(&patched).arg(copy).status()?.success(),
        "cannot write {}",
        copy.display()
    );
    Ok(fs::remove_file(patched)?)
}
