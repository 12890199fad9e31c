//! Runs the git program, with a timeout and with no way to prompt.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStderr, Command};

use super::names::decode_text;
use super::{GitError, Result};

/// `merge-tree --write-tree`, which merges without a work tree, came with this version.
const MIN_VERSION: (u32, u32) = (2, 38);

/// Enough for local work on a large repository.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// The time between SIGTERM, on which git removes its lock files, and SIGKILL.
const TERMINATION_GRACE_PERIOD: Duration = Duration::from_secs(2);

/// Only the end of stderr is kept, since a remote decides how much there is.
const MAX_STDERR_BYTES: usize = 64 << 10;

/// They would point git at some other repository, as they do when the daemon starts from a hook.
const REPOSITORY_VARIABLES: &[&str] = &[
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_INDEX_FILE",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_WORK_TREE",
];

/// Given a bare name and a cleared environment, the standard library would fork instead of spawning,
/// which is slow in a process with this much address space.
static GIT: LazyLock<PathBuf> = LazyLock::new(|| which::which("git").unwrap_or("git".into()));

/// One invocation of git. Dropping its future ends git and every process that git started.
pub(crate) struct Program {
    command: Command,
    input: Vec<u8>,
    timeout: Duration,
    stall_timeout: Duration,
}

pub(crate) struct Finished {
    /// `None` if a signal ended git.
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    /// Without progress meters.
    pub stderr: String,
}

impl Program {
    /// For work on local objects, where nobody's configuration may change the result.
    pub fn isolated(git_dir: &Path) -> Self {
        let mut command = Command::new(&*GIT);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_CONFIG_GLOBAL", "/dev/null");
        command.env("GIT_ATTR_NOSYSTEM", "1");
        Self::new(command, git_dir)
    }

    /// For reaching a remote, with the user's credential helpers, SSH set-up and proxies.
    pub fn as_user(git_dir: &Path) -> Self {
        let mut command = Command::new(&*GIT);
        for variable in REPOSITORY_VARIABLES {
            command.env_remove(variable);
        }
        // Without this ssh would ask at the terminal, and hang there.
        command.env("SSH_ASKPASS_REQUIRE", "force").env("GIT_TERMINAL_PROMPT", "0");
        if std::env::var_os("SSH_ASKPASS").is_none() {
            command.env("SSH_ASKPASS", "false");
        }
        Self::new(command, git_dir)
    }

    fn new(mut command: Command, git_dir: &Path) -> Self {
        command.env("GIT_DIR", git_dir).env("LC_ALL", "C").env("GIT_NO_REPLACE_OBJECTS", "1");
        // Objects are recorded in the database once git returns, so they must be as durable.
        for setting in ["core.hooksPath=/dev/null", "core.fsync=objects,reference"] {
            command.args(["-c", setting]);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self { command, input: Vec::new(), timeout: DEFAULT_TIMEOUT, stall_timeout: Duration::MAX }
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn work_tree(mut self, directory: &Path) -> Self {
        self.command.current_dir(directory);
        self.env("GIT_WORK_TREE", directory)
    }

    pub fn input(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Fails the run if git writes nothing to stderr for `stall_timeout`. Use it with `--progress`.
    pub fn stall_timeout(self, stall_timeout: Duration) -> Self {
        Self { stall_timeout, ..self }
    }

    pub fn discard_stdout(mut self) -> Self {
        self.command.stdout(Stdio::null());
        self
    }

    /// Runs git, and returns its stdout if it exits with 0.
    pub async fn output(self) -> Result<Vec<u8>> {
        self.finish().await?.into_stdout()
    }

    /// As [`Self::output`], for output that holds no paths.
    pub async fn read_output_text(self) -> Result<String> {
        Ok(decode_text(&self.output().await?))
    }

    /// Runs git to its exit, whatever the exit code.
    pub async fn finish(mut self) -> Result<Finished> {
        let subcommand = self.find_subcommand();
        let started_at = Instant::now();
        // A group of its own also keeps Ctrl-C at the daemon's terminal from interrupting a push.
        let mut child = self.command.process_group(0).spawn().map_err(GitError::Spawn)?;
        let stdin = child.stdin.take();
        let stdout = child.stdout.take();
        let stderr = child.stderr.take();
        let mut group = ProcessGroup(Some(child));

        let write_stdin = async {
            if let Some(mut stdin) = stdin {
                // If git stops reading, its exit status says why.
                stdin.write_all(&self.input).await.ok();
            }
            Ok(())
        };
        let read_stdout = async {
            let mut bytes = Vec::new();
            if let Some(mut stdout) = stdout {
                stdout.read_to_end(&mut bytes).await.map_err(GitError::Spawn)?;
            }
            Ok(bytes)
        };
        let run = async {
            let read_stderr = read_stderr(stderr, self.stall_timeout, &subcommand);
            let ((), stdout, stderr) = tokio::try_join!(write_stdin, read_stdout, read_stderr)?;
            Ok(Finished { code: group.wait().await?, stdout, stderr })
        };
        let finished = tokio::time::timeout(self.timeout, run).await;
        tracing::debug!(subcommand, ms = started_at.elapsed().as_secs_f64() * 1000.0, "git ran");
        finished.unwrap_or(Err(GitError::Timeout { subcommand, timeout: self.timeout }))
    }

    fn find_subcommand(&self) -> String {
        let mut args = self.command.as_std().get_args().filter_map(OsStr::to_str);
        args.find(|arg| !arg.starts_with('-') && !arg.contains('=')).unwrap_or_default().to_owned()
    }
}

async fn read_stderr(
    stderr: Option<ChildStderr>,
    stall_timeout: Duration,
    subcommand: &str,
) -> Result<String> {
    let Some(mut stderr) = stderr else { return Ok(String::new()) };
    let stalled = |_| GitError::Stalled { subcommand: subcommand.into(), timeout: stall_timeout };
    let mut bytes = Vec::new();
    loop {
        let read = tokio::time::timeout(stall_timeout, stderr.read_buf(&mut bytes)).await;
        if read.map_err(stalled)?.map_err(GitError::Spawn)? == 0 {
            break;
        }
        bytes.drain(..bytes.len().saturating_sub(MAX_STDERR_BYTES));
    }
    // A progress meter redraws its line after a carriage return.
    let text = decode_text(&bytes);
    let lines: Vec<_> = text.lines().filter_map(|line| line.rsplit('\r').next()).collect();
    Ok(lines.join("\n").trim().to_owned())
}

/// Git and its children, such as `ssh`. They are terminated on drop, unless git has exited.
struct ProcessGroup(Option<Child>);

impl ProcessGroup {
    async fn wait(&mut self) -> Result<Option<i32>> {
        let Some(leader) = &mut self.0 else { return Ok(None) };
        Ok(leader.wait().await.map_err(GitError::Spawn)?.code())
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let Some(leader) = self.0.take() else { return };
        let Some(group) = leader.id().and_then(|id| Pid::from_raw(id.cast_signed())) else {
            return;
        };
        kill_process_group(group, Signal::TERM).ok();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                tokio::time::sleep(TERMINATION_GRACE_PERIOD).await;
                kill_process_group(group, Signal::KILL).ok();
                // Until the leader is reaped, no other group can get its id.
                drop(leader);
            });
        }
    }
}

impl Finished {
    pub fn into_stdout(self) -> Result<Vec<u8>> {
        if self.code == Some(0) { Ok(self.stdout) } else { Err(self.into_error()) }
    }

    pub fn into_error(self) -> GitError {
        let stderr = match (self.stderr.is_empty(), self.code) {
            (false, _) => self.stderr,
            (true, Some(code)) => format!("git exited with code {code} and no message"),
            (true, None) => "git was killed by a signal".to_owned(),
        };
        GitError::Failed { exit_code: self.code, stderr }
    }
}

pub(super) async fn check_version() -> Result<()> {
    let version = Program::isolated(Path::new(".")).args(["version"]).read_output_text().await?;
    let mut numbers = version.split([' ', '.', '\n']).filter_map(|part| part.parse::<u32>().ok());
    if numbers.next().zip(numbers.next()) >= Some(MIN_VERSION) {
        return Ok(());
    }
    let (major, minor) = MIN_VERSION;
    Err(GitError::UnsupportedVersion {
        found: version.trim().to_owned(),
        required: format!("{major}.{minor}"),
    })
}
