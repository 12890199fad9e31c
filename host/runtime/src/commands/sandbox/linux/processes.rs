//! Finds the processes of one command, including those that have left its process group.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::process::{Pid, Signal, getppid, kill_process, test_kill_process};

pub(super) struct ProcessSet {
    /// The process that the daemon spawned.
    root: Pid,
    membership: Membership,
}

enum Membership {
    /// In a PID namespace every process descends from the root. This is the root's directory in `/proc`,
    /// which, unlike its pid, never comes to name another process.
    Descendants(File),
    /// Landlock lets the monitor's thread signal exactly the command's processes.
    SignalScope { root_start_time: u64 },
}

impl ProcessSet {
    pub fn from_descendants(root: Pid) -> io::Result<Self> {
        let directory = File::open(format!("/proc/{}", root.as_raw_pid()))?;
        Ok(Self { root, membership: Membership::Descendants(directory) })
    }

    /// Fails unless the calling thread's signals are scoped, since it would otherwise match every process.
    pub fn from_signal_scope(root: Pid) -> io::Result<Self> {
        if getppid().is_some_and(is_in_signal_scope) {
            return Err(io::Error::other("Landlock does not restrict signals"));
        }
        let root_start_time = read_start_time(root).ok_or(io::ErrorKind::NotFound)?;
        Ok(Self { root, membership: Membership::SignalScope { root_start_time } })
    }

    /// Under bubblewrap the root is outside the sandbox, and is not listed.
    pub fn list_processes(&self) -> Vec<Pid> {
        match &self.membership {
            Membership::Descendants(root_directory) => {
                let root_directory = format!("/proc/self/fd/{}", root_directory.as_raw_fd());
                let mut found = list_children(root_directory.as_ref());
                let mut index = 0;
                while let Some(pid) = found.get(index) {
                    found.extend(list_children(format!("/proc/{}", pid.as_raw_pid()).as_ref()));
                    index += 1;
                }
                found
            }
            Membership::SignalScope { root_start_time } => {
                let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
                entries
                    .filter_map(|entry| parse_pid(entry.file_name().to_str()?))
                    .filter(|pid| is_in_signal_scope(*pid))
                    .filter(|pid| {
                        read_start_time(*pid).is_some_and(|time| time >= *root_start_time)
                    })
                    .collect()
            }
        }
    }

    /// Spares the root, which waits for the command. Returns false if the command has not started yet.
    pub fn terminate_all(&self) -> bool {
        let mut processes = self.list_processes();
        processes.retain(|pid| *pid != self.root);
        for pid in &processes {
            kill_process(*pid, Signal::TERM).ok();
        }
        // One ignores the signal: the namespace's init, or under Landlock the group's watcher.
        processes.len() > 1
    }

    /// Returns how many processes it found.
    pub fn kill_all(&self) -> usize {
        let processes = self.list_processes();
        for pid in &processes {
            kill_process(*pid, Signal::KILL).ok();
        }
        processes.len()
    }
}

/// Whether the calling thread may signal `pid`, which is not one of the daemon's own threads.
pub(super) fn is_in_signal_scope(pid: Pid) -> bool {
    test_kill_process(pid).is_ok()
        && !Path::new(&format!("/proc/self/task/{}", pid.as_raw_pid())).exists()
}

fn list_children(process_directory: &Path) -> Vec<Pid> {
    let mut children = Vec::new();
    for thread in process_directory.join("task").read_dir().into_iter().flatten().flatten() {
        let list = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        children.extend(list.split_whitespace().filter_map(parse_pid));
    }
    children
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|pid| *pid > 0)?)
}

/// In clock ticks since boot.
fn read_start_time(pid: Pid) -> Option<u64> {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
    // The second field is the program's name in parentheses, and may hold any byte. This is the 22nd.
    let stat = String::from_utf8_lossy(&stat);
    stat.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()
}
