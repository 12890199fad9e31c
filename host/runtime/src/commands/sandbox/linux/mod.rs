//! Starts a command under bubblewrap or under Landlock, and monitors it.
//!
//! Landlock, seccomp and capabilities apply to the calling thread and to what it starts, so each run has
//! two threads. The *spawner* takes on the command's restrictions, spawns it and exits. The *monitor*
//! lasts as long as the command: it enforces the limits, and ends the command's processes.
//!
//! While the spawner lives, the command could read the daemon's memory through it. So the command waits
//! for a line on its standard input, which the caller sends after [`spawn_confined`] has returned.

mod bubblewrap;
mod limits;
mod monitor;
mod processes;
mod rulesets;
mod seccomp;
mod supervisor;

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::process::Pid;
use rustix::thread::{CapabilitySet, CapabilitySets};
use tokio::process::{Child, Command};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use self::limits::LimitChecker;
use self::monitor::MonitorLoop;
use self::processes::ProcessSet;
use self::supervisor::Supervisor;
use super::{Backend, MonitorReport, Policy, SandboxError};

/// The first process in the sandbox. It stays, as the parent of the command's orphans. The line on
/// standard error tells a failure of the command from a failure to set up the sandbox.
const INIT_SCRIPT: &str = r#"
cd "$1" || exit
[ -z "$3" ] || ulimit -u "$3" 2>/dev/null || ulimit -p "$3" 2>/dev/null
echo sandbox-started >&2
exec 2>&1
/bin/sh -c "$2" sh
exit
"#;

/// Dropping it kills the command's processes.
pub(in crate::commands) struct Monitor {
    /// A byte asks for SIGTERM, and the end of the stream for SIGKILL.
    control: UnixStream,
    report: oneshot::Receiver<MonitorReport>,
}

/// Appends the arguments that run `script` in the sandbox to `command`, and spawns it.
pub(in crate::commands) async fn spawn_confined(
    mut command: Command,
    script: &str,
    backend: Backend,
    policy: Policy,
) -> Result<(Child, Monitor), SandboxError> {
    let mut max_process_count = String::new();
    if let Backend::Bubblewrap(program) = &backend {
        command.arg(program).args(bubblewrap::build_arguments(&policy)?);
        // The kernel counts processes for each user namespace. Without one it would count the daemon too.
        max_process_count = limits::get_hard_process_limit(policy.limits).to_string();
    }
    command.args(["/bin/sh", "-c", INIT_SCRIPT, "sh"]).arg(&policy.writable.checkout);
    command.args([script, &max_process_count]);

    let (control, control_receiver) = UnixStream::pair()?;
    let (child_sender, child) = oneshot::channel();
    let (report_sender, report) = oneshot::channel();
    let runtime = Handle::current();
    std::thread::Builder::new().name("sandbox-monitor".to_owned()).spawn(move || {
        match start_command(command, &backend, &policy, &runtime) {
            Ok((child, monitor_loop)) => {
                child_sender.send(Ok(child)).ok();
                report_sender.send(monitor_loop.run(control_receiver)).ok();
            }
            Err(error) => drop(child_sender.send(Err(error))),
        }
    })?;
    let child =
        child.await.map_err(|_| SandboxError::Setup("its thread panicked".to_owned()))??;
    Ok((child, Monitor { control, report }))
}

impl Monitor {
    /// Sends SIGTERM to the command's processes.
    pub fn terminate_processes(&self) {
        (&self.control).write_all(&[0]).ok();
    }

    /// Kills whatever is left of the command, and waits until it is gone.
    pub async fn kill_processes(self) -> MonitorReport {
        // Closing is not enough while another thread's child, between fork and exec, has a copy.
        self.control.shutdown(std::net::Shutdown::Both).ok();
        let unknown = MonitorReport { exceeded_limit: None, has_surviving_processes: true };
        self.report.await.unwrap_or(unknown)
    }
}

/// Runs on the monitor thread.
fn start_command(
    command: Command,
    backend: &Backend,
    policy: &Policy,
    runtime: &Handle,
) -> Result<(Child, MonitorLoop), SandboxError> {
    if *backend == Backend::Landlock {
        rulesets::restrict_monitor()?;
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        rustix::thread::set_capabilities(None, sets).map_err(std::io::Error::from)?;
    }
    let spawn = || {
        let _context = runtime.enter();
        (rustix::thread::gettid(), spawn_restricted(command, backend, policy))
    };
    let joined = std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, spawn).map(|spawner| spawner.join())
    })?;
    let (spawner_id, spawned) =
        joined.map_err(|_| SandboxError::Setup("its thread panicked".to_owned()))?;
    // A thread can be joined before the kernel has removed it.
    while Path::new(&format!("/proc/self/task/{}", spawner_id.as_raw_pid())).exists() {
        std::thread::sleep(Duration::from_micros(100));
    }
    let (child, listener) = spawned?;
    let root = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
    let root = root.ok_or_else(|| SandboxError::Setup("its process has no id".to_owned()))?;
    let processes = match backend {
        Backend::Bubblewrap(_) => ProcessSet::from_descendants(root)?,
        Backend::Landlock => ProcessSet::from_signal_scope(root)?,
    };
    let supervisor = listener.map(|listener| Supervisor::new(listener, policy)).transpose()?;
    let limits = LimitChecker::start(root, policy)?;
    Ok((child, MonitorLoop { processes, supervisor, limits }))
}

/// Runs on the spawner thread. Under Landlock it also returns the listener for seccomp's notifications.
fn spawn_restricted(
    mut command: Command,
    backend: &Backend,
    policy: &Policy,
) -> Result<(Child, Option<OwnedFd>), SandboxError> {
    rustix::thread::set_no_new_privs(true).map_err(std::io::Error::from)?;
    let listener = match backend {
        Backend::Bubblewrap(_) => {
            rulesets::restrict_namespaced_command(policy)?;
            seccomp::filter_namespaced_command(policy)?;
            None
        }
        Backend::Landlock => {
            rulesets::restrict_command(policy)?;
            adopt_orphans(&mut command);
            Some(seccomp::filter_command(policy, rulesets::can_restrict_unix_sockets())?)
        }
    };
    Ok((command.spawn()?, listener))
}

/// Keeps the command's orphans among the daemon's descendants. Yama lets the supervisor read only those.
fn adopt_orphans(command: &mut Command) {
    let set_subreaper = || Ok(rustix::process::set_child_subreaper(Some(Pid::INIT))?);
    #[allow(unsafe_code)]
    // SAFETY: the closure runs between fork and exec. It makes one system call, and does not allocate.
    unsafe {
        command.pre_exec(set_subreaper);
    }
}
