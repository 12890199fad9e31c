//! Decides the system calls that Landlock does not restrict, for a command that has no namespaces.
//!
//! Landlock lets a process change the mode, owner and times of any file that its user owns. seccomp cannot
//! read a path, so it passes these calls here. The supervisor opens the file, checks that it is in the
//! workspace, and makes the change itself through that descriptor, so the command cannot swap the path.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, c_int, c_long};
use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;
use rustix::process::Pid;

use super::processes::is_in_signal_scope;
use crate::commands::sandbox::Policy;

/// The same on every architecture.
const SYS_FCHMODAT2: c_long = 452;

pub(super) const METADATA_CALLS: &[c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chmod,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    SYS_FCHMODAT2,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
];

/// Calls that change the limits or the scheduling of any process of the user, with the index of the pid.
pub(super) const PROCESS_CALLS: [(c_long, u32); 7] = [
    (libc::SYS_prlimit64, 0),
    (libc::SYS_sched_setaffinity, 0),
    (libc::SYS_sched_setattr, 0),
    (libc::SYS_sched_setparam, 0),
    (libc::SYS_sched_setscheduler, 0),
    (libc::SYS_setpriority, 1),
    (libc::SYS_ioprio_set, 1),
];

pub(super) struct Supervisor {
    listener: OwnedFd,
    /// Canonical.
    writable: Vec<PathBuf>,
}

/// A file, as the `*at` calls name one. Addresses are in the caller's memory.
struct Target {
    directory_fd: c_int,
    /// `None` means `directory_fd` itself.
    path_address: Option<u64>,
    flags: c_int,
}

enum Change {
    Mode(u64),
    Owner { user: u64, group: u64 },
    Times { address: u64 },
}

/// The thread that made a call.
struct Caller(u32);

impl Supervisor {
    pub fn new(listener: OwnedFd, policy: &Policy) -> std::io::Result<Self> {
        let writable = policy.writable.as_array().map(Path::canonicalize);
        Ok(Self { listener, writable: writable.into_iter().collect::<Result<_, _>>()? })
    }

    /// It is readable while a call waits, and hangs up when the command's last process has exited.
    pub fn listener(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    /// Answers one call. It blocks unless the listener is readable.
    pub fn answer_call(&self) {
        let Some(call) = self.receive_call() else { return };
        let number = c_long::from(call.data.nr);
        let mut response = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags: 0 };
        if let Some((_, pid_index)) = PROCESS_CALLS.iter().find(|(known, _)| *known == number) {
            // The pid is in a register, so the caller cannot change it after this check.
            let pid = call.data.args[*pid_index as usize] as c_int;
            if Pid::from_raw(pid.max(0)).is_some_and(is_in_signal_scope) {
                response.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
            } else {
                response.error = -libc::EPERM;
            }
        } else if let Err(errno) = self.change_metadata(&Caller(call.pid), number, call.data.args) {
            response.error = -errno.raw_os_error();
        }
        #[allow(unsafe_code)]
        // SAFETY: this request reads one `seccomp_notif_resp`. It fails only if the caller has died.
        unsafe {
            libc::ioctl(
                self.listener.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_SEND,
                &raw mut response,
            );
        }
    }

    fn receive_call(&self) -> Option<libc::seccomp_notif> {
        let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
        #[allow(unsafe_code)]
        // SAFETY: this request fills one `seccomp_notif`, which has to be zeroed.
        let result = unsafe {
            libc::ioctl(self.listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call)
        };
        (result == 0).then_some(call)
    }

    fn change_metadata(
        &self,
        caller: &Caller,
        number: c_long,
        args: [u64; 6],
    ) -> Result<(), Errno> {
        let (target, change) = decode_call(number, args).ok_or(Errno::NOSYS)?;
        let file = caller.open_target(&target)?;
        let link = format!("/proc/self/fd/{}", file.as_raw_fd());
        let location = std::fs::read_link(&link).map_err(|_| Errno::PERM)?;
        if !self.writable.iter().any(|directory| location.starts_with(directory)) {
            return Err(Errno::PERM);
        }
        match change {
            Change::Mode(mode) => rustix::fs::chmod(&link, Mode::from_bits_truncate(mode as u32)),
            Change::Owner { user, group } => {
                let [user, group] =
                    [user, group].map(|id| Some(id as u32).filter(|id| *id != u32::MAX));
                let flags = AtFlags::EMPTY_PATH;
                rustix::fs::chownat(
                    &file,
                    "",
                    user.map(Uid::from_raw),
                    group.map(Gid::from_raw),
                    flags,
                )
            }
            Change::Times { address } => {
                rustix::fs::utimensat(CWD, &link, &caller.read_times(address)?, AtFlags::empty())
            }
        }
    }
}

fn decode_call(number: c_long, args: [u64; 6]) -> Option<(Target, Change)> {
    let by_fd = Target { directory_fd: args[0] as c_int, path_address: None, flags: 0 };
    let by_fd_and_path =
        |flags: u64| Target { path_address: Some(args[1]), flags: flags as c_int, ..by_fd };
    #[cfg(target_arch = "x86_64")]
    let by_path = |flags| Target { directory_fd: AT_FDCWD, path_address: Some(args[0]), flags };
    let owner_at = |index: usize| Change::Owner { user: args[index], group: args[index + 1] };
    Some(match number {
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chmod => (by_path(0), Change::Mode(args[1])),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chown => (by_path(0), owner_at(1)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_lchown => (by_path(AT_SYMLINK_NOFOLLOW), owner_at(1)),
        libc::SYS_fchmod => (by_fd, Change::Mode(args[1])),
        libc::SYS_fchmodat => (by_fd_and_path(0), Change::Mode(args[2])),
        SYS_FCHMODAT2 => (by_fd_and_path(args[3]), Change::Mode(args[2])),
        libc::SYS_fchown => (by_fd, owner_at(1)),
        libc::SYS_fchownat => (by_fd_and_path(args[4]), owner_at(2)),
        libc::SYS_utimensat if args[1] == 0 => (by_fd, Change::Times { address: args[2] }),
        libc::SYS_utimensat => (by_fd_and_path(args[3]), Change::Times { address: args[2] }),
        _ => return None,
    })
}

impl Caller {
    fn open_target(&self, target: &Target) -> Result<OwnedFd, Errno> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let open_directory = || {
            let link = match target.directory_fd {
                AT_FDCWD => format!("/proc/{}/cwd", self.0),
                fd => format!("/proc/{}/fd/{fd}", self.0),
            };
            rustix::fs::open(link, flags, Mode::empty()).map_err(|_| Errno::BADF)
        };
        let Some(address) = target.path_address else { return open_directory() };
        let path = self.read_path(address)?;
        if path.as_os_str().is_empty() && target.flags & AT_EMPTY_PATH != 0 {
            return open_directory();
        }
        let follows_links = target.flags & AT_SYMLINK_NOFOLLOW == 0;
        let flags = if follows_links { flags } else { flags | OFlags::NOFOLLOW };
        // C libraries change an `O_PATH` descriptor through /proc/self/fd.
        match path.strip_prefix("/proc/self") {
            Ok(rest) => rustix::fs::open(
                Path::new(&format!("/proc/{}", self.0)).join(rest),
                flags,
                Mode::empty(),
            ),
            Err(_) if path.is_absolute() => rustix::fs::open(&path, flags, Mode::empty()),
            Err(_) => rustix::fs::openat(open_directory()?, &path, flags, Mode::empty()),
        }
    }

    fn read_path(&self, address: u64) -> Result<PathBuf, Errno> {
        let mut buffer = [0; libc::PATH_MAX as usize];
        // The read is short if it reaches the end of a mapping.
        let length = self.open_memory()?.read_at(&mut buffer, address).map_err(|_| Errno::FAULT)?;
        let path = CStr::from_bytes_until_nul(&buffer[..length]).map_err(|_| Errno::NAMETOOLONG)?;
        Ok(OsStr::from_bytes(path.to_bytes()).into())
    }

    /// A null `address` means now.
    fn read_times(&self, address: u64) -> Result<Timestamps, Errno> {
        let mut times = [Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW }; 2];
        if address != 0 {
            let mut fields = [[0; 8]; 4];
            let memory = self.open_memory()?;
            memory.read_exact_at(fields.as_flattened_mut(), address).map_err(|_| Errno::FAULT)?;
            let fields = fields.map(i64::from_ne_bytes);
            times = [0, 2]
                .map(|index| Timespec { tv_sec: fields[index], tv_nsec: fields[index + 1] as _ });
        }
        Ok(Timestamps { last_access: times[0], last_modification: times[1] })
    }

    fn open_memory(&self) -> Result<File, Errno> {
        File::open(format!("/proc/{}/mem", self.0)).map_err(|_| Errno::PERM)
    }
}
