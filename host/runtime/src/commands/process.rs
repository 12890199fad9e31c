//! Runs a command in a process group that cannot outlive its run, or the daemon.

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStderr, Command};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::environment::Environment;
use super::log::Log;
use super::sandbox::{Backend, Monitor, MonitorReport, Policy, SandboxError, spawn_confined};
use crate::bindings::stagehost::stage::commands::RunStatus;

/// Waits for a line from the daemon, and leaves a watcher in the group, reading a pipe that only the daemon
/// holds open. However the daemon dies, the pipe closes and the watcher kills the group.
const WRAPPER: &str = r#"
exec 3<&0 </dev/null
read -r _ <&3 || exit
(trap '' HUP INT TERM; { read -r _ <&3; kill -s KILL 0; } >/dev/null 2>&1 &)
exec "$@" 3<&-
"#;

const UNCONFINED_SCRIPT: &str = r#"exec 2>&1; cd "$1" && exec /bin/sh -c "$2" sh"#;

/// How long a command may take to exit after SIGTERM.
const TERMINATION_GRACE_PERIOD: Duration = Duration::from_secs(10);

/// A process that left the group can keep a pipe open for ever.
const PIPE_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

const MAX_SETUP_OUTPUT_BYTES: u64 = 4096;

pub(super) struct Invocation<'a> {
    pub script: &'a str,
    pub timeout: Duration,
    pub environment: Environment,
    pub directory: &'a Path,
    pub sandbox: Option<(Backend, Policy)>,
    pub log_path: &'a Path,
}

pub(super) struct Completion {
    pub status: RunStatus,
    pub has_surviving_processes: bool,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum SpawnError {
    #[error("cannot create {}: {source}", path.display())]
    Log { path: PathBuf, source: std::io::Error },
    #[error("cannot start /bin/sh: {0}")]
    Shell(#[from] std::io::Error),
    #[error(transparent)]
    Sandbox(#[from] SandboxError),
}

pub(super) async fn run_process(
    invocation: Invocation<'_>,
    stop: &CancellationToken,
) -> Result<Completion, SpawnError> {
    let Invocation { script, environment, directory, sandbox, log_path, .. } = invocation;
    let created = Log::create(log_path).await;
    let mut log =
        created.map_err(|source| SpawnError::Log { path: log_path.to_owned(), source })?;
    let mut command = Command::new("/bin/sh");
    // In the checkout, a relative LD_LIBRARY_PATH would load queued code outside the sandbox.
    command.args(["-c", WRAPPER, "sh"]).current_dir("/");
    command.env_clear().envs(environment.into_variables());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let is_confined = sandbox.is_some();
    let (mut child, monitor) = match sandbox {
        Some((backend, policy)) => {
            let (child, monitor) = spawn_confined(command, script, backend, policy).await?;
            (child, Some(monitor))
        }
        None => {
            command.args(["/bin/sh", "-c", UNCONFINED_SCRIPT, "sh"]).arg(directory).arg(script);
            (command.spawn()?, None)
        }
    };
    let (Some(mut stdin), Some(stdout), Some(stderr)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        return Err(std::io::Error::from(std::io::ErrorKind::BrokenPipe).into());
    };
    stdin.write_all(b"\n").await?;

    let has_ended = CancellationToken::new();
    let supervise = async {
        let _notify_on_drop = has_ended.drop_guard_ref();
        wait_for_exit(&mut child, monitor, invocation.timeout, stop).await
    };
    let record = async {
        let drain_timeout = async {
            has_ended.cancelled().await;
            sleep(PIPE_DRAIN_TIMEOUT).await;
        };
        tokio::select! {
            () = log.record(stdout) => {}
            () = drain_timeout => {}
        }
    };
    let ((exit, report), ()) = tokio::join!(supervise, record);
    let last_lines = log.finish().await;
    let status = match (exit, report.exceeded_limit) {
        (Err(stopped), _) => stopped,
        (Ok(_), Some(limit)) => RunStatus::Exited((
            128 + Signal::KILL.as_raw(),
            format!("{last_lines}\n{limit}").trim().into(),
        )),
        (Ok(status), None) => {
            if is_confined && !status.success() {
                check_sandbox_started(stderr).await?;
            }
            convert_exit_status(status, last_lines)
        }
    };
    Ok(Completion { status, has_surviving_processes: report.has_surviving_processes })
}

/// Also ends whatever is left of the command. The error is the status of a run with no exit of its own.
async fn wait_for_exit(
    child: &mut Child,
    monitor: Option<Monitor>,
    run_timeout: Duration,
    stop: &CancellationToken,
) -> (Result<ExitStatus, RunStatus>, MonitorReport) {
    let group = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
    let signal_group = |signal| group.map(|group| kill_process_group(group, signal));
    let exit = tokio::select! {
        status = child.wait() => {
            status.map_err(|error| RunStatus::Interrupted(format!("its process was lost: {error}")))
        }
        () = stop.cancelled() => Err(RunStatus::Cancelled),
        () = sleep(run_timeout) => Err(RunStatus::TimedOut),
    };
    if exit.is_err() {
        match &monitor {
            Some(monitor) => monitor.terminate_processes(),
            None => drop(signal_group(Signal::TERM)),
        }
        timeout(TERMINATION_GRACE_PERIOD, child.wait()).await.ok();
    }
    let report = match monitor {
        Some(monitor) => monitor.kill_processes().await,
        None => MonitorReport::default(),
    };
    signal_group(Signal::KILL);
    child.wait().await.ok();
    (exit, report)
}

/// Only what comes before the command writes to `stderr`, and its last act is to say that it has started.
async fn check_sandbox_started(stderr: ChildStderr) -> Result<(), SandboxError> {
    let mut output = Vec::new();
    let mut stderr = stderr.take(MAX_SETUP_OUTPUT_BYTES);
    timeout(PIPE_DRAIN_TIMEOUT, stderr.read_to_end(&mut output)).await.ok();
    let output = String::from_utf8_lossy(&output);
    if output.lines().any(|line| line == "sandbox-started") {
        return Ok(());
    }
    Err(SandboxError::Setup(output.trim().to_owned()))
}

/// A crash is the command's own doing; these signals come from outside it.
fn convert_exit_status(status: ExitStatus, last_lines: String) -> RunStatus {
    // A shell reports its child's signal as 128 plus the number.
    let code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(-1);
    let outside = [Signal::HUP, Signal::INT, Signal::KILL, Signal::TERM];
    match outside.map(Signal::as_raw).into_iter().find(|signal| 128 + signal == code) {
        Some(signal) => RunStatus::Interrupted(format!("it was killed by signal {signal}")),
        None => RunStatus::Exited((code, last_lines)),
    }
}
