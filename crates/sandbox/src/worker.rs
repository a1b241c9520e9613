//! A worker: a child process of the gateway's own binary that may only compute, and use its
//! standard streams. It confines itself before it handles untrusted input.

use std::{io, process::Stdio, time::Duration};

use tokio::process::{Child, Command};

/// The operating system kills a worker that exceeds these.
#[derive(Clone, Copy)]
pub struct WorkerLimits {
    pub cpu_seconds: u64,
    /// In addition to what the process has mapped when the limits are applied.
    pub memory_bytes: u64,
}

/// Starts this binary with `name` as its only argument, and with no environment. Its stdin and
/// stdout are pipes, and dropping it kills it. This blocks until the binary is loaded.
pub fn spawn_worker(name: &str) -> io::Result<Child> {
    #[cfg(unix)]
    let mut command = {
        let mut command = Command::new(crate::platform::get_executable_path()?);
        // In its own process group, it survives the Ctrl-C that starts a graceful shutdown.
        command.arg0(name).process_group(0).current_dir("/");
        command
    };
    #[cfg(not(unix))]
    let mut command = Command::new(std::env::current_exe()?);
    command.arg(name).env_clear().kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()
}

/// Whether [`spawn_worker`] started this process with `name`. In a worker, it also
/// closes the descriptors that the gateway's own parent left open.
pub fn initialize_if_worker(name: &str) -> bool {
    let is_worker = std::env::args_os().skip(1).eq([name]);
    #[cfg(target_os = "linux")]
    if is_worker {
        linux::close_inherited_descriptors();
    }
    is_worker
}

/// Returns the CPU time of this process, or `None` on a system without such a clock.
pub fn get_process_cpu_time() -> Option<Duration> {
    #[cfg(unix)]
    return rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().ok();
    #[cfg(not(unix))]
    None
}

/// Whether a process that ended with `status` was killed at [`WorkerLimits::cpu_seconds`].
pub fn is_cpu_limit_exit(status: std::process::ExitStatus) -> bool {
    #[cfg(unix)]
    return std::os::unix::process::ExitStatusExt::signal(&status)
        == Some(rustix::process::Signal::XCPU.as_raw());
    #[cfg(not(unix))]
    {
        let _ = status;
        false
    }
}

/// Applies the `limits` that this system supports, and lowers the process's priority.
#[cfg(unix)]
pub fn limit_worker_resources(limits: WorkerLimits) -> io::Result<()> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    /// The gateway and its servers get about ten times a worker's share of a busy CPU.
    const NICE_INCREMENT: i32 = 10;

    // An inherited limit that is lower cannot be raised.
    let lower_limit = |resource, soft_limit: u64, hard_limit: u64| {
        let inherited = getrlimit(resource).maximum.unwrap_or(u64::MAX);
        let current = Some(soft_limit.min(inherited));
        setrlimit(resource, Rlimit { current, maximum: Some(hard_limit.min(inherited)) })
    };
    lower_limit(Resource::Core, 0, 0)?;
    // The soft limit sends SIGXCPU, which identifies the cause. The hard one cannot be blocked.
    lower_limit(Resource::Cpu, limits.cpu_seconds, limits.cpu_seconds + 1)?;
    #[cfg(target_os = "linux")]
    if let Some(mapped_bytes) = linux::read_data_bytes() {
        let max_bytes = mapped_bytes.saturating_add(limits.memory_bytes);
        lower_limit(Resource::Data, max_bytes, max_bytes)?;
        // When memory runs out, the kernel kills a worker before the gateway or a server.
        let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    }
    let _ = rustix::process::nice(NICE_INCREMENT);
    crate::disable_process_dumps()
}

#[cfg(not(unix))]
pub fn limit_worker_resources(_: WorkerLimits) -> io::Result<()> {
    Ok(())
}

/// Makes every system call fail that could reach a file, a socket or another process, in all
/// threads. It needs Linux with seccomp, and does not need Landlock.
pub fn confine_worker() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    return linux::build_filter()
        .and_then(|filter| seccompiler::apply_filter_all_threads(&filter))
        .map_err(io::Error::other);
    #[cfg(not(target_os = "linux"))]
    Err(io::Error::new(io::ErrorKind::Unsupported, "seccomp needs Linux"))
}

#[cfg(target_os = "linux")]
mod linux {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

    /// Open descriptors, memory, clocks, and what the standard library needs to end a thread.
    const ALLOWED_SYSTEM_CALLS: [libc::c_long; 20] = [
        libc::SYS_read,
        libc::SYS_write,
        libc::SYS_writev,
        libc::SYS_brk,
        libc::SYS_mmap,
        libc::SYS_mremap,
        libc::SYS_munmap,
        libc::SYS_mprotect,
        libc::SYS_madvise,
        libc::SYS_clock_gettime,
        libc::SYS_gettimeofday,
        libc::SYS_getrandom,
        libc::SYS_futex,
        libc::SYS_restart_syscall,
        libc::SYS_rt_sigprocmask,
        libc::SYS_rt_sigreturn,
        // After a segmentation fault, the standard library restores the default action.
        libc::SYS_rt_sigaction,
        libc::SYS_sigaltstack,
        libc::SYS_exit,
        libc::SYS_exit_group,
    ];

    pub fn build_filter() -> Result<BpfProgram, seccompiler::Error> {
        let filter = SeccompFilter::new(
            ALLOWED_SYSTEM_CALLS.map(|number| (number, Vec::new())).into(),
            SeccompAction::Errno(libc::EPERM as u32),
            SeccompAction::Allow,
            std::env::consts::ARCH.try_into()?,
        )?;
        Ok(filter.try_into()?)
    }

    pub fn close_inherited_descriptors() {
        let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten();
        let descriptors: Vec<libc::c_int> =
            entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
        for descriptor in descriptors {
            // Rust opens every descriptor with `FD_CLOEXEC`, and an inherited one cannot have it.
            // SAFETY: neither call accesses memory, and no object owns an inherited descriptor.
            #[expect(unsafe_code)]
            unsafe {
                if descriptor > libc::STDERR_FILENO && libc::fcntl(descriptor, libc::F_GETFD) == 0 {
                    libc::close(descriptor);
                }
            }
        }
    }

    /// Returns the size of the mappings that `RLIMIT_DATA` counts, plus the main thread's stack.
    pub fn read_data_bytes() -> Option<u64> {
        let text = std::fs::read_to_string("/proc/self/statm").ok()?;
        let page_count: u64 = text.split(' ').nth(5)?.parse().ok()?;
        Some(page_count * rustix::param::page_size() as u64)
    }

    #[test]
    fn filter_denies_files_sockets_and_processes() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        std::fs::write(&path, "").unwrap();
        let run_confined = move || {
            seccompiler::apply_filter(&build_filter().unwrap()).unwrap();
            [
                std::fs::File::open(&path).map(drop),
                std::fs::remove_file(&path),
                std::net::UdpSocket::bind("127.0.0.1:0").map(drop),
                std::process::Command::new("true").status().map(drop),
            ]
        };
        for result in std::thread::spawn(run_confined).join().unwrap() {
            assert_eq!(result.unwrap_err().raw_os_error(), Some(libc::EPERM));
        }
    }
}
