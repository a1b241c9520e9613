//! Safe wrappers of seccomp's user notifications, and of access to the calling process's memory.
#![expect(unsafe_code)]

use std::{
    ffi::{OsString, c_int, c_long},
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
        unix::ffi::OsStringExt,
    },
    path::PathBuf,
    sync::Arc,
};

use rustix::io::{Errno, Result};

/// Runs the broker on the caller's CPU, which halves a round trip. From Linux 6.6.
const SYNC_WAKE_UP_FLAG: u64 = 1;
/// Most paths fit in the first read. It divides the page size, so no read spans two pages.
const PATH_CHUNK_BYTES: u64 = 256;

pub struct Listener(OwnedFd);

/// A system call that is blocked until it gets a response.
pub struct Syscall {
    listener: Arc<Listener>,
    id: u64,
    pub thread_id: u32,
    pub number: c_long,
    pub args: [u64; 6],
}

pub enum Response {
    /// The kernel runs the call. Its arguments can have changed, so this must not depend on them
    /// for safety.
    Continue,
    Return(usize),
    /// The call has already returned.
    Completed,
}

fn check_result(result: c_long) -> Result<c_long> {
    if result >= 0 {
        return Ok(result);
    }
    Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

impl Listener {
    /// Applies `program` to the calling thread and its future children.
    pub fn install_filter(program: &[libc::sock_filter]) -> Result<Self> {
        rustix::thread::set_no_new_privs(true)?;
        let program =
            libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
        // With the second flag, a signal cannot restart a call that the broker has begun to run.
        let flags =
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        // SAFETY: The kernel only reads `program`, which outlives the call.
        let descriptor = check_result(unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)
        })? as RawFd;
        // SAFETY: The request takes an integer. Its failure only costs speed.
        unsafe { libc::ioctl(descriptor, libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP_FLAG) };
        // SAFETY: The descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(descriptor) }))
    }

    pub fn receive_syscall(self: &Arc<Self>) -> Result<Syscall> {
        let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut notification = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
        // SAFETY: The request takes a zeroed `seccomp_notif`.
        unsafe { self.send_request(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notification) }?;
        Ok(Syscall {
            listener: self.clone(),
            id: notification.id,
            thread_id: notification.pid,
            number: notification.data.nr.into(),
            args: notification.data.args,
        })
    }

    /// # Safety
    /// `T` must be the argument type of `request`.
    unsafe fn send_request<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<c_long> {
        loop {
            // SAFETY: The caller guarantees the type, and the reference is valid for the call.
            let result = unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw mut *argument) };
            match check_result(result.into()) {
                Err(Errno::INTR) => {}
                result => return result,
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Syscall {
    pub fn get_int_argument(&self, index: usize) -> c_int {
        self.args[index] as c_int
    }

    /// Fails if the caller was killed. Its thread id may then belong to another process, so call
    /// this between reading from the caller and acting on what was read.
    pub fn check_pending(&self) -> Result<()> {
        let mut id = self.id;
        // SAFETY: The request takes a `u64`.
        unsafe { self.listener.send_request(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut id) }.map(drop)
    }

    pub fn send_response(&self, result: io::Result<Response>) {
        let mut response = libc::seccomp_notif_resp { id: self.id, val: 0, error: 0, flags: 0 };
        match result {
            Ok(Response::Completed) => return,
            Ok(Response::Continue) => {
                response.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32
            }
            Ok(Response::Return(value)) => response.val = value as i64,
            Err(error) => response.error = -error.raw_os_error().unwrap_or(libc::EIO),
        }
        // SAFETY: The request takes a `seccomp_notif_resp`. It fails only if the caller was killed.
        let _ =
            unsafe { self.listener.send_request(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
    }

    /// Completes the call with a copy of `file` as its result, and returns the copy's descriptor.
    /// That is `descriptor`, or else the caller's lowest free one.
    pub fn return_file(
        &self,
        file: BorrowedFd,
        descriptor: Option<RawFd>,
        is_close_on_exec: bool,
    ) -> Result<RawFd> {
        let position_flag = descriptor.map_or(0, |_| libc::SECCOMP_ADDFD_FLAG_SETFD);
        let mut request = libc::seccomp_notif_addfd {
            id: self.id,
            flags: (libc::SECCOMP_ADDFD_FLAG_SEND | position_flag) as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: descriptor.unwrap_or(0) as u32,
            newfd_flags: if is_close_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: The request takes a `seccomp_notif_addfd`.
        match unsafe { self.listener.send_request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request) } {
            // `descriptor` exceeds the caller's limit.
            Err(Errno::BADF) => Err(Errno::MFILE),
            result => result.map(|descriptor| descriptor as RawFd),
        }
    }

    /// The caller must limit `length`.
    pub fn read_bytes(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: length };
        let remote = libc::iovec { iov_base: address as *mut _, iov_len: length };
        // SAFETY: `local` covers `bytes`, and the kernel validates `remote`.
        let byte_count =
            unsafe { libc::process_vm_readv(self.thread_id as i32, &local, 1, &remote, 1, 0) };
        let is_complete = check_result(byte_count as c_long)? as usize == length;
        is_complete.then_some(bytes).ok_or(Errno::FAULT)
    }

    /// Reads an array or a structure whose fields have 64 bits.
    pub fn read_words(&self, address: u64, word_count: usize) -> Result<Vec<u64>> {
        let bytes = self.read_bytes(address, 8 * word_count)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect())
    }

    pub fn read_path(&self, address: u64) -> Result<PathBuf> {
        let mut bytes = Vec::new();
        while bytes.len() < libc::PATH_MAX as usize {
            let chunk_address = address.wrapping_add(bytes.len() as u64);
            let chunk_length = PATH_CHUNK_BYTES - chunk_address % PATH_CHUNK_BYTES;
            let chunk = self.read_bytes(chunk_address, chunk_length as usize)?;
            bytes.extend(chunk.iter().take_while(|byte| **byte != 0));
            if chunk.contains(&0) {
                return Ok(OsString::from_vec(bytes).into());
            }
        }
        Err(Errno::NAMETOOLONG)
    }

    pub fn write_bytes(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.check_pending()?;
        let local =
            libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let remote = libc::iovec { iov_base: address as *mut _, iov_len: bytes.len() };
        // SAFETY: The kernel only reads `local`, and `remote` is in another process.
        let byte_count =
            unsafe { libc::process_vm_writev(self.thread_id as i32, &local, 1, &remote, 1, 0) };
        check_result(byte_count as c_long).map(drop)
    }

    /// Whether this system permits [`Self::read_bytes`] on a descendant process.
    pub fn can_read_memory() -> bool {
        // From this level on, Yama requires a capability.
        let yama_scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
        if yama_scope.is_ok_and(|scope| scope.trim() >= "2") {
            return false;
        }
        // SAFETY: Both arrays are empty.
        unsafe { libc::process_vm_readv(0, std::ptr::null(), 0, std::ptr::null(), 0, 0) == 0 }
    }
}
