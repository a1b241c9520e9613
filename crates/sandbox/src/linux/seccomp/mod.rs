//! The seccomp filter of a sandboxed process, and the notifications that it sends to the broker.

mod bpf;
mod notification;
mod rules;

pub use bpf::ALLOW_ALL;
pub use notification::{Listener, Response, Syscall};
pub use rules::{
    DATAGRAM_DESCRIPTOR_BITS, DATAGRAM_DESCRIPTOR_PERIOD, OPEN_SYSCALLS, RECEIVE_SYSCALLS,
    SEND_SYSCALLS, SYS_FCHMODAT2, build_filter,
};
