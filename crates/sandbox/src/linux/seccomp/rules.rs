//! Which system calls fail at once, and which go to the broker.

use libc::*;

use super::bpf::{Action, Condition, Rule, compile_rules};

/// `setxattrat`. It and later calls can change files in ways that the broker does not check.
const FIRST_UNKNOWN_SYSCALL: u32 = 463;
pub const SYS_FCHMODAT2: c_long = 452;
const FS_IOC_FSSETXATTR: c_int = 0x401c_5820;
const FS_IOC_ENABLE_VERITY: c_int = 0x4080_6685;

/// A UDP socket gets a descriptor with these bits set: the last 64 of each 1,024. So the filter
/// can select its reads and writes, and those of other files cost nothing.
pub const DATAGRAM_DESCRIPTOR_BITS: c_int = 0x3c0;
pub const DATAGRAM_DESCRIPTOR_PERIOD: c_int = 0x400;

pub const SEND_SYSCALLS: [c_long; 5] =
    [SYS_write, SYS_writev, SYS_sendto, SYS_sendmsg, SYS_sendmmsg];
pub const RECEIVE_SYSCALLS: [c_long; 4] = [SYS_read, SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg];

#[rustfmt::skip]
const METADATA_SYSCALLS: &[c_long] = &[
    SYS_fchmod, SYS_fchmodat, SYS_FCHMODAT2, SYS_fchown, SYS_fchownat, SYS_utimensat, SYS_truncate,
    SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr,
];
#[cfg(target_arch = "x86_64")]
const LEGACY_METADATA_SYSCALLS: &[c_long] =
    &[SYS_chmod, SYS_chown, SYS_lchown, SYS_utime, SYS_utimes, SYS_futimesat];
#[cfg(not(target_arch = "x86_64"))]
const LEGACY_METADATA_SYSCALLS: &[c_long] = &[];

/// Each with the index of its flags.
pub const OPEN_SYSCALLS: &[(c_long, usize)] = &[
    (SYS_openat, 2),
    #[cfg(target_arch = "x86_64")]
    (SYS_open, 1),
];

#[derive(Default)]
struct RuleList(Vec<Rule>);

pub fn build_filter(restricts_network: bool) -> Vec<sock_filter> {
    let mut rules = RuleList::default();
    if restricts_network {
        rules.add_transfer_rules();
        rules.add_socket_rules();
        rules.add_socket_option_rules();
    }
    rules.add_file_rules();
    rules.add_broker_protection_rules();
    compile_rules(&rules.0, FIRST_UNKNOWN_SYSCALL)
}

fn match_bits(argument_index: usize, mask: c_int, value: c_int) -> Condition {
    Condition { argument_index, mask: mask as u32, value: value as u32 }
}

fn match_value(argument_index: usize, value: c_int) -> Condition {
    match_bits(argument_index, !0, value)
}

fn match_flags(argument_index: usize, flags: c_int) -> Condition {
    match_bits(argument_index, flags, flags)
}

impl RuleList {
    fn add_rule(&mut self, syscall: c_long, conditions: &[Condition], action: Action) {
        self.0.push(Rule { syscall, conditions: conditions.into(), action });
    }

    fn add_transfer_rules(&mut self) {
        // TCP Fast Open connects without `connect`.
        for (syscall, flags_index) in [(SYS_sendto, 3), (SYS_sendmsg, 2), (SYS_sendmmsg, 3)] {
            let is_fast_open = match_flags(flags_index, MSG_FASTOPEN);
            self.add_rule(syscall, &[is_fast_open], Action::Return(EOPNOTSUPP));
        }
        for syscall in SEND_SYSCALLS.into_iter().chain(RECEIVE_SYSCALLS) {
            self.add_rule(syscall, &[match_flags(0, DATAGRAM_DESCRIPTOR_BITS)], Action::Notify);
        }
    }

    fn add_socket_rules(&mut self) {
        // These list the network interfaces and devices.
        for protocol in [NETLINK_ROUTE, NETLINK_KOBJECT_UEVENT] {
            let conditions = [match_value(0, AF_NETLINK), match_value(2, protocol)];
            self.add_rule(SYS_socket, &conditions, Action::Allow);
        }
        for syscall in [SYS_socket, SYS_connect, SYS_listen] {
            self.add_rule(syscall, &[], Action::Notify);
        }
        // One socket of a datagram pair could send to any path.
        for socket_type in [SOCK_STREAM, SOCK_SEQPACKET] {
            let has_type = match_bits(1, !(SOCK_CLOEXEC | SOCK_NONBLOCK), socket_type);
            self.add_rule(SYS_socketpair, &[match_value(0, AF_UNIX), has_type], Action::Allow);
        }
        self.add_rule(SYS_socketpair, &[], Action::Return(EACCES));
    }

    fn add_socket_option_rules(&mut self) {
        for (level, option) in [
            // It defers the handshake until after the broker's check.
            (IPPROTO_TCP, TCP_FASTOPEN_CONNECT),
            // Source routing sends a packet to another address than its destination.
            (IPPROTO_IP, IP_OPTIONS),
            (IPPROTO_IPV6, IPV6_RTHDR),
            (IPPROTO_IPV6, IPV6_2292PKTOPTIONS),
            // The broker does not segment datagrams, and peeks at DNS responses from their start.
            (IPPROTO_UDP, UDP_SEGMENT),
            (SOL_SOCKET, SO_PEEK_OFF),
        ] {
            let conditions = [match_value(1, level), match_value(2, option)];
            self.add_rule(SYS_setsockopt, &conditions, Action::Return(ENOPROTOOPT));
        }
    }

    fn add_file_rules(&mut self) {
        for &(syscall, flags_index) in OPEN_SYSCALLS {
            // Before Linux 6.2, Landlock lets a read-only open truncate its file.
            let truncates = match_bits(flags_index, O_ACCMODE | O_TRUNC, O_RDONLY | O_TRUNC);
            self.add_rule(syscall, &[truncates], Action::Return(EACCES));
            let truncates = match_flags(flags_index, O_ACCMODE | O_TRUNC);
            self.add_rule(syscall, &[truncates], Action::Return(EACCES));

            let reads_file = match_bits(flags_index, O_ACCMODE | O_DIRECTORY | O_PATH, O_RDONLY);
            self.add_rule(syscall, &[reads_file], Action::Notify);
        }
        // The filter cannot see the arguments of these. Their callers fall back to older calls.
        for syscall in [SYS_openat2, SYS_io_uring_setup] {
            self.add_rule(syscall, &[], Action::Return(ENOSYS));
        }
        for &syscall in METADATA_SYSCALLS.iter().chain(LEGACY_METADATA_SYSCALLS) {
            self.add_rule(syscall, &[], Action::Notify);
        }
        // These change a file's attributes through a read-only descriptor.
        for request in [FS_IOC_SETFLAGS as c_int, FS_IOC_FSSETXATTR, FS_IOC_ENABLE_VERITY] {
            self.add_rule(SYS_ioctl, &[match_value(1, request)], Action::Return(EPERM));
        }
    }

    fn add_broker_protection_rules(&mut self) {
        // After the broker's exit, a second listener could permit every call.
        let creates_listener = match_flags(1, SECCOMP_FILTER_FLAG_NEW_LISTENER as c_int);
        self.add_rule(SYS_seccomp, &[creates_listener], Action::Return(EBUSY));
        // The broker cannot read the arguments of a process that is not dumpable. Landlock already
        // keeps other instances from reading its memory.
        self.add_rule(SYS_prctl, &[match_value(0, PR_SET_DUMPABLE)], Action::Return(0));
    }
}
