//! Compiles rules into a classic BPF program. seccompiler has no action for notifications.

use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, c_int, c_long,
    seccomp_data, sock_filter,
};

#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;

pub const ALLOW_ALL: sock_filter = build_return(Action::Allow);

#[derive(Clone, Copy)]
pub enum Action {
    Allow,
    /// Sends the call to the broker.
    Notify,
    /// Skips the call and returns this error number, or success for 0.
    Return(c_int),
}

/// Holds if the low 32 bits of an argument, under `mask`, equal `value`.
#[derive(Clone, Copy)]
pub struct Condition {
    pub argument_index: usize,
    pub mask: u32,
    pub value: u32,
}

pub struct Rule {
    pub syscall: c_long,
    pub conditions: Vec<Condition>,
    pub action: Action,
}

/// The first matching rule applies, and a call without one is allowed. A call through another ABI,
/// or with a number from `first_unknown_syscall` on (which includes x32), fails with `ENOSYS`.
pub fn compile_rules(rules: &[Rule], first_unknown_syscall: u32) -> Vec<sock_filter> {
    let load_number = build_load(offset_of!(seccomp_data, nr));
    let mut program = vec![
        build_load(offset_of!(seccomp_data, arch)),
        build_jump(BPF_JEQ, AUDIT_ARCH, 0, 2),
        load_number,
        build_jump(BPF_JGE, first_unknown_syscall, 0, 1),
        build_return(Action::Return(libc::ENOSYS)),
    ];
    for rule in rules {
        // Each condition has three instructions. A failed one jumps to the reload of the number.
        let mut remaining_count = 3 * rule.conditions.len() as u8;
        program.push(build_jump(BPF_JEQ, rule.syscall as u32, 0, remaining_count + 2));
        for condition in &rule.conditions {
            remaining_count -= 3;
            program.extend([
                build_load(offset_of!(seccomp_data, args) + 8 * condition.argument_index),
                build_statement(BPF_ALU | BPF_AND, condition.mask),
                build_jump(BPF_JEQ, condition.value, 0, remaining_count + 1),
            ]);
        }
        program.extend([build_return(rule.action), load_number]);
    }
    program.push(build_return(Action::Allow));
    program
}

const fn build_statement(code: u32, operand: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k: operand }
}

fn build_load(offset: usize) -> sock_filter {
    build_statement(BPF_LD | BPF_W | BPF_ABS, offset as u32)
}

fn build_jump(comparison: u32, operand: u32, skip_if_true: u8, skip_if_false: u8) -> sock_filter {
    sock_filter {
        jt: skip_if_true,
        jf: skip_if_false,
        ..build_statement(BPF_JMP | comparison, operand)
    }
}

const fn build_return(action: Action) -> sock_filter {
    let value = match action {
        Action::Allow => libc::SECCOMP_RET_ALLOW,
        Action::Notify => libc::SECCOMP_RET_USER_NOTIF,
        Action::Return(error_number) => libc::SECCOMP_RET_ERRNO | error_number as u32,
    };
    build_statement(BPF_RET, value)
}
