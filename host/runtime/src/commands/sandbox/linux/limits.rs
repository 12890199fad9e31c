//! Measures a command's memory, processes and disk against its limits.
//!
//! A cgroup or a quota needs privilege, and `RLIMIT_AS` breaks runtimes that reserve address space. So usage
//! is sampled, and resource limits only stop what could exhaust the machine between two samples.

use std::fs;
use std::num::NonZeroU32;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::commands::config::Limits;
use crate::commands::files::{get_available_bytes, get_change_time, walk_tree};
use crate::commands::sandbox::Policy;

const MIB: u64 = 1 << 20;
const DEFAULT_MEMORY_PERCENT: u64 = 80;
const DEFAULT_PROCESS_COUNT: u64 = 8192;
const DEFAULT_DISK_MIB: u64 = 100 << 10;
const DEFAULT_DISK_PERCENT: u64 = 90;

/// With less free space than this, a full disk is the machine's fault and not the command's.
const MIN_AVAILABLE_DISK_MIB: u64 = 4 << 10;

pub(super) struct LimitChecker {
    max_memory_mib: u64,
    max_process_count: u64,
    max_disk_mib: u64,
    writable: [PathBuf; 3],
    /// A file with a later change time was written by this run.
    start_time: (i64, i64),
    available_bytes: u64,
    /// The last measurement, plus all that the file system has lost since. Walking the workspace is slow,
    /// so it is measured only when this exceeds the limit.
    estimated_disk_bytes: u64,
}

/// `RLIMIT_NPROC` is above the limit, so that the sample which exceeds it gives the reason for the failure.
pub(super) fn get_hard_process_limit(limits: Limits) -> u64 {
    2 * get_or_default(limits.processes, DEFAULT_PROCESS_COUNT)
}

fn get_or_default(limit: Option<NonZeroU32>, default: u64) -> u64 {
    limit.map_or(default, |limit| limit.get().into())
}

/// A command that would fill the disk reaches this first, so it fails and does not hold the queue.
fn get_default_disk_mib(available_mib: u64) -> u64 {
    if available_mib < MIN_AVAILABLE_DISK_MIB {
        return DEFAULT_DISK_MIB;
    }
    DEFAULT_DISK_MIB.min(available_mib * DEFAULT_DISK_PERCENT / 100)
}

impl LimitChecker {
    /// Also sets the limits that `root` passes on to its children.
    pub fn start(root: Pid, policy: &Policy) -> std::io::Result<Self> {
        let system = rustix::system::sysinfo();
        let machine_mib = system.totalram as u64 * u64::from(system.mem_unit) / MIB;
        let default_memory_mib = machine_mib * DEFAULT_MEMORY_PERCENT / 100;
        let temporary = &policy.writable.temporary;
        let available_bytes = get_available_bytes(temporary)?;
        let default_disk_mib = get_default_disk_mib(available_bytes / MIB);
        let max_disk_mib = get_or_default(policy.limits.disk_mib, default_disk_mib);

        let inherited = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        let max_file_bytes = Some(inherited.min((max_disk_mib + 1) * MIB));
        prlimit(
            Some(root),
            Resource::Fsize,
            Rlimit { current: max_file_bytes, maximum: max_file_bytes },
        )?;
        // If the machine runs out of memory, the kernel kills a build before the daemon.
        fs::write(format!("/proc/{}/oom_score_adj", root.as_raw_pid()), "1000").ok();

        Ok(Self {
            max_memory_mib: get_or_default(policy.limits.memory_mib, default_memory_mib),
            max_process_count: get_or_default(policy.limits.processes, DEFAULT_PROCESS_COUNT),
            max_disk_mib,
            writable: policy.writable.as_array().map(Path::to_owned),
            start_time: get_change_time(&temporary.metadata()?),
            available_bytes,
            estimated_disk_bytes: 0,
        })
    }

    /// Describes a limit that `processes` exceed.
    pub fn check_all(&mut self, processes: &[Pid]) -> Option<String> {
        let statuses: Vec<_> =
            processes.iter().map(|pid| read_process_file(*pid, "status")).collect();
        let thread_count: u64 =
            statuses.iter().filter_map(|status| sum_fields(status, &["Threads:"])).sum();
        if thread_count > self.max_process_count {
            return Some(describe_limit("processes", self.max_process_count));
        }
        let resident_kib: Vec<_> = (statuses.iter())
            .map(|status| sum_fields(status, &["RssAnon:", "RssShmem:"]).unwrap_or(0))
            .collect();
        let max_kib = self.max_memory_mib << 10;
        // Resident sizes count shared pages for each process. Proportional ones do not, but are slow to get.
        let get_proportional_kib = |(pid, resident_kib): (&Pid, &u64)| {
            let rollup = read_process_file(*pid, "smaps_rollup");
            sum_fields(&rollup, &["Pss_Anon:", "Pss_Shmem:"]).unwrap_or(*resident_kib)
        };
        if resident_kib.iter().sum::<u64>() > max_kib
            && processes.iter().zip(&resident_kib).map(get_proportional_kib).sum::<u64>() > max_kib
        {
            return Some(describe_limit("memory_mib", self.max_memory_mib));
        }
        self.check_disk()
    }

    pub fn check_disk(&mut self) -> Option<String> {
        let available_bytes = get_available_bytes(self.writable[0].parent()?).ok()?;
        self.estimated_disk_bytes += self.available_bytes.saturating_sub(available_bytes);
        self.available_bytes = available_bytes;
        let max_bytes = self.max_disk_mib * MIB;
        if self.estimated_disk_bytes > max_bytes {
            let entries = self.writable.iter().flat_map(|directory| walk_tree(directory)).flatten();
            self.estimated_disk_bytes = entries
                .filter_map(|entry| entry.metadata().ok())
                .filter(|metadata| get_change_time(metadata) > self.start_time)
                .map(|metadata| metadata.blocks() * 512 / metadata.nlink().max(1))
                .sum();
        }
        (self.estimated_disk_bytes > max_bytes)
            .then(|| describe_limit("disk_mib", self.max_disk_mib))
    }
}

fn describe_limit(key: &str, value: u64) -> String {
    format!("the command exceeded `limits.{key}` = {value}; raise that if it needs more")
}

/// Empty if the process has exited.
fn read_process_file(pid: Pid, name: &str) -> String {
    let bytes = fs::read(format!("/proc/{}/{name}", pid.as_raw_pid())).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Adds up the numbers on the lines that start with `labels`. `None` if one is missing.
fn sum_fields(text: &str, labels: &[&str]) -> Option<u64> {
    let parse_field = |label: &&str| {
        let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().next()?.parse::<u64>().ok()
    };
    labels.iter().map(parse_field).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_disk_limit_is_below_the_free_space_unless_that_is_scarce() {
        let limits = [1000, 10_000, 1_000_000].map(get_default_disk_mib);
        assert_eq!(limits, [DEFAULT_DISK_MIB, 9000, DEFAULT_DISK_MIB]);
    }
}
