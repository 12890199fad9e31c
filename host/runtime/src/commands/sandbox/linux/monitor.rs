//! The loop of the monitor thread.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::limits::LimitChecker;
use super::processes::ProcessSet;
use super::supervisor::Supervisor;
use crate::commands::sandbox::MonitorReport;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
const KILL_INTERVAL: Duration = Duration::from_millis(2);

/// A process in uninterruptible sleep outlasts SIGKILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct MonitorLoop {
    pub processes: ProcessSet,
    pub supervisor: Option<Supervisor>,
    pub limits: LimitChecker,
}

impl MonitorLoop {
    /// Runs until `control` ends or the command exceeds a limit, and then kills the command's processes.
    pub fn run(mut self, control: UnixStream) -> MonitorReport {
        let exceeded_limit = self.monitor_command(&control);
        let has_surviving_processes = !self.kill_processes();
        let exceeded_limit = exceeded_limit.or_else(|| self.limits.check_disk());
        MonitorReport { exceeded_limit, has_surviving_processes }
    }

    fn monitor_command(&mut self, mut control: &UnixStream) -> Option<String> {
        let mut next_sample = Instant::now() + SAMPLE_INTERVAL;
        let mut is_termination_pending = false;
        loop {
            let mut sources = vec![PollFd::new(&control, PollFlags::IN)];
            let listener = self.supervisor.as_ref().map(Supervisor::listener);
            sources.extend(listener.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
            wait_for_events(&mut sources, next_sample.saturating_duration_since(Instant::now()));
            let has_request = !sources[0].revents().is_empty();
            let listener_events = sources.get(1).map_or(PollFlags::empty(), PollFd::revents);
            if has_request {
                match control.read(&mut [0]) {
                    Ok(1) => is_termination_pending = true,
                    _ => return None,
                }
            }
            if is_termination_pending {
                is_termination_pending = !self.processes.terminate_all();
            }
            if listener_events.contains(PollFlags::HUP) {
                return None;
            }
            if listener_events.contains(PollFlags::IN) {
                self.supervisor.iter().for_each(Supervisor::answer_call);
            }
            if Instant::now() >= next_sample {
                let exceeded_limit = self.limits.check_all(&self.processes.list_processes());
                if exceeded_limit.is_some() {
                    return exceeded_limit;
                }
                next_sample = Instant::now() + SAMPLE_INTERVAL;
            }
        }
    }

    /// Returns whether all of them are gone.
    fn kill_processes(&self) -> bool {
        let deadline = Instant::now() + KILL_TIMEOUT;
        while Instant::now() < deadline {
            let process_count = self.processes.kill_all();
            match &self.supervisor {
                // A process that keeps forking can dodge a listing, but it keeps the filter in use.
                Some(supervisor) => {
                    let mut sources =
                        [PollFd::from_borrowed_fd(supervisor.listener(), PollFlags::empty())];
                    wait_for_events(&mut sources, KILL_INTERVAL);
                    if sources[0].revents().contains(PollFlags::HUP) {
                        return true;
                    }
                }
                None if process_count == 0 => return true,
                None => std::thread::sleep(KILL_INTERVAL),
            }
        }
        false
    }
}

fn wait_for_events(sources: &mut [PollFd], timeout: Duration) {
    // After an interruption no source has events, and the caller polls again.
    poll(sources, Timespec::try_from(timeout).ok().as_ref()).ok();
}
