//! seccomp filters for the system calls that Landlock and namespaces do not cover. Each function filters
//! the calling thread for the rest of its life.
//!
//! The program is assembled here because `seccompiler` has no user notifications, and `libseccomp` needs a
//! system library.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use libc::{c_int, c_long, c_ulong, sock_filter};

use super::supervisor::{METADATA_CALLS, PROCESS_CALLS};
use crate::commands::sandbox::Policy;

/// `AUDIT_ARCH_*`, and the numbers of the keyring calls in the architecture's 32-bit ABI.
const ARCHITECTURE: Option<(u32, [c_long; 3])> = if cfg!(target_arch = "x86_64") {
    Some((0xc000_003e, [286, 287, 288]))
} else if cfg!(all(target_arch = "aarch64", target_endian = "little")) {
    Some((0xc000_00b7, [309, 310, 311]))
} else {
    None
};

// Offsets in `seccomp_data`.
const NUMBER_OFFSET: u32 = 0;
const ARCHITECTURE_OFFSET: u32 = 4;
const ARGUMENTS_OFFSET: u32 = 16;

/// Numbers from here on are the x32 ABI's.
const FIRST_X32_CALL: u32 = 0x4000_0000;

/// `setxattrat`. It and later calls include more ways to change metadata, and all have older equivalents.
const FIRST_UNREVIEWED_CALL: u32 = 463;

/// The user's keyring is in no namespace.
const KEYRING_CALLS: [c_long; 3] = [libc::SYS_add_key, libc::SYS_request_key, libc::SYS_keyctl];

/// Without a namespace, these reach the objects of every process of the user.
const IPC_CALLS: [c_long; 13] = [
    libc::SYS_shmget,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_semget,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_semctl,
    libc::SYS_msgget,
    libc::SYS_msgsnd,
    libc::SYS_msgrcv,
    libc::SYS_msgctl,
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
];

const XATTR_CALLS: [c_long; 6] = [
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
    libc::SYS_fsetxattr,
    libc::SYS_removexattr,
    libc::SYS_lremovexattr,
    libc::SYS_fremovexattr,
];

/// C libraries have replaced them with `utimensat`.
#[cfg(target_arch = "x86_64")]
const OBSOLETE_CALLS: &[c_long] = &[libc::SYS_utime, libc::SYS_utimes, libc::SYS_futimesat];
#[cfg(not(target_arch = "x86_64"))]
const OBSOLETE_CALLS: &[c_long] = &[];

/// `FS_IOC_SETFLAGS`, `FS_IOC_FSSETXATTR` and `FS_IOC_ENABLE_VERITY` change a file that is open for reading.
const ATTRIBUTE_IOCTLS: [c_int; 3] = [0x4008_6602, 0x401c_5820, 0x4080_6685];

const SOCKET_TYPE_MASK: c_int = 0xf;
const IOPRIO_WHO_PROCESS: c_int = 1;

/// A test of the low 32 bits of the argument at an index.
#[derive(Clone, Copy)]
enum Condition {
    Equals(u32, c_int),
    Differs(u32, c_int),
    MaskedEquals { index: u32, mask: c_int, value: c_int },
}

/// A classic BPF program. The first rule that matches decides.
struct Filter(Vec<sock_filter>);

/// For a command under bubblewrap.
pub(super) fn filter_namespaced_command(policy: &Policy) -> io::Result<()> {
    let mut filter = Filter::new(policy.blocked_ports.is_empty(), FIRST_X32_CALL)?;
    filter.add_common_rules();
    filter.install(0).map(drop)
}

/// For a command under Landlock alone. Returns the listener for the calls that the supervisor decides.
pub(super) fn filter_command(policy: &Policy, allows_unix_sockets: bool) -> io::Result<OwnedFd> {
    use Condition::{Differs, Equals};
    let mut filter = Filter::new(false, FIRST_UNREVIEWED_CALL)?;
    filter.add_common_rules();
    if !policy.has_network {
        filter.deny(libc::SYS_socket, &[Differs(0, libc::AF_UNIX)], libc::EACCES);
    }
    if !allows_unix_sockets {
        filter.deny(libc::SYS_socket, &[Equals(0, libc::AF_UNIX)], libc::EACCES);
        // One of a pair of datagram sockets can send to any address.
        let is_connected = [libc::SOCK_STREAM, libc::SOCK_SEQPACKET].map(match_socket_type);
        for condition in is_connected {
            filter.add_rule(libc::SYS_socketpair, &[condition], libc::SECCOMP_RET_ALLOW);
        }
        filter.deny(libc::SYS_socketpair, &[], libc::EACCES);
    }
    for call in IPC_CALLS.iter().chain(OBSOLETE_CALLS) {
        filter.deny(*call, &[], libc::ENOSYS);
    }
    for call in XATTR_CALLS {
        filter.deny(call, &[], libc::EOPNOTSUPP);
    }
    for request in ATTRIBUTE_IOCTLS {
        filter.deny(libc::SYS_ioctl, &[Equals(1, request)], libc::EOPNOTSUPP);
    }
    filter.deny(libc::SYS_setpriority, &[Differs(0, libc::PRIO_PROCESS as c_int)], libc::EPERM);
    filter.deny(libc::SYS_ioprio_set, &[Differs(0, IOPRIO_WHO_PROCESS)], libc::EPERM);
    for (call, pid_index) in PROCESS_CALLS {
        filter.add_rule(call, &[Differs(pid_index, 0)], libc::SECCOMP_RET_USER_NOTIF);
    }
    for call in METADATA_CALLS {
        filter.add_rule(*call, &[], libc::SECCOMP_RET_USER_NOTIF);
    }
    let flags =
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    let listener = filter.install(flags)?;
    #[allow(unsafe_code)]
    // SAFETY: with `NEW_LISTENER` the call returns a new file descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(listener) })
}

fn match_socket_type(value: c_int) -> Condition {
    Condition::MaskedEquals { index: 1, mask: SOCKET_TYPE_MASK, value }
}

impl Filter {
    /// Calls from `first_denied_call` on fail. The rules know only the native ABI's numbers, so a 32-bit
    /// program is killed unless `allows_32_bit`, and then only loses the keyring.
    fn new(allows_32_bit: bool, first_denied_call: u32) -> io::Result<Self> {
        let (architecture, keyring_calls) =
            ARCHITECTURE.ok_or_else(|| io::Error::other("it needs x86-64 or AArch64"))?;
        let mut foreign = Self(Vec::new());
        if allows_32_bit {
            keyring_calls.into_iter().for_each(|call| foreign.deny(call, &[], libc::ENOSYS));
            foreign.0.push(encode_return(libc::SECCOMP_RET_ALLOW));
        } else {
            foreign.0.push(encode_return(libc::SECCOMP_RET_KILL_PROCESS));
        }
        let mut program = vec![
            encode_load(ARCHITECTURE_OFFSET),
            encode_jump(libc::BPF_JEQ, architecture, foreign.0.len(), 0),
        ];
        program.extend(foreign.0);
        program.extend([
            encode_load(NUMBER_OFFSET),
            encode_jump(libc::BPF_JGE, first_denied_call, 0, 1),
            encode_return(libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned()),
        ]);
        Ok(Self(program))
    }

    fn add_common_rules(&mut self) {
        use Condition::{Differs, Equals, MaskedEquals};
        // io_uring's operations do not pass through seccomp.
        for call in KEYRING_CALLS.into_iter().chain([libc::SYS_io_uring_setup]) {
            self.deny(call, &[], libc::ENOSYS);
        }
        // Landlock's rules for TCP do not see SMC, Multipath TCP or Fast Open, which all reach a TCP port.
        let families = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
        self.deny(libc::SYS_socket, &families.map(|family| Differs(0, family)), libc::EAFNOSUPPORT);
        for family in [libc::AF_INET, libc::AF_INET6] {
            let is_stream = match_socket_type(libc::SOCK_STREAM);
            let conditions =
                [Equals(0, family), is_stream, Differs(2, 0), Differs(2, libc::IPPROTO_TCP)];
            self.deny(libc::SYS_socket, &conditions, libc::EPROTONOSUPPORT);
        }
        for (call, index) in
            [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)]
        {
            let is_fast_open =
                MaskedEquals { index, mask: libc::MSG_FASTOPEN, value: libc::MSG_FASTOPEN };
            self.deny(call, &[is_fast_open], libc::EOPNOTSUPP);
        }
    }

    fn deny(&mut self, call: c_long, conditions: &[Condition], errno: c_int) {
        self.add_rule(call, conditions, libc::SECCOMP_RET_ERRNO | errno.cast_unsigned());
    }

    fn add_rule(&mut self, call: c_long, conditions: &[Condition], action: u32) {
        // Built from its end, since each test that fails jumps over the rest of the rule.
        let mut reversed = vec![encode_return(action)];
        for condition in conditions.iter().rev() {
            let remaining = reversed.len();
            let (index, mask, value, if_equal, otherwise) = match *condition {
                Condition::Equals(index, value) => (index, !0, value, 0, remaining),
                Condition::Differs(index, value) => (index, !0, value, remaining, 0),
                Condition::MaskedEquals { index, mask, value } => {
                    (index, mask, value, 0, remaining)
                }
            };
            reversed.extend([
                encode_jump(libc::BPF_JEQ, value.cast_unsigned(), if_equal, otherwise),
                encode_statement(libc::BPF_ALU | libc::BPF_AND | libc::BPF_K, mask.cast_unsigned()),
                encode_load(ARGUMENTS_OFFSET + 8 * index),
            ]);
        }
        reversed.push(encode_jump(libc::BPF_JEQ, call as u32, 0, reversed.len()));
        reversed.push(encode_load(NUMBER_OFFSET));
        self.0.extend(reversed.into_iter().rev());
    }

    /// Returns the result of `seccomp(2)`.
    fn install(mut self, flags: c_ulong) -> io::Result<c_int> {
        self.0.push(encode_return(libc::SECCOMP_RET_ALLOW));
        let program = libc::sock_fprog { len: self.0.len() as u16, filter: self.0.as_mut_ptr() };
        #[allow(unsafe_code)]
        // SAFETY: `program` points to `len` instructions, which the kernel copies during the call.
        let result = unsafe {
            libc::syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER,
                flags,
                &raw const program,
            )
        };
        if result < 0 {
            return Err(io::Error::other(format!("seccomp: {}", io::Error::last_os_error())));
        }
        Ok(result as c_int)
    }
}

fn encode_statement(code: u32, operand: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k: operand }
}

fn encode_load(offset: u32) -> sock_filter {
    encode_statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset)
}

fn encode_return(action: u32) -> sock_filter {
    encode_statement(libc::BPF_RET | libc::BPF_K, action)
}

/// `if_true` and `if_false` are the numbers of instructions to skip.
fn encode_jump(comparison: u32, operand: u32, if_true: usize, if_false: usize) -> sock_filter {
    let statement = encode_statement(libc::BPF_JMP | comparison | libc::BPF_K, operand);
    sock_filter { jt: if_true as u8, jf: if_false as u8, ..statement }
}
