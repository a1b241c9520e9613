//! The process's limit on open files, and the part of it that clients' connections may use.

/// The most that the soft limit is raised to. Child processes inherit it, and some loop over it.
const MAX_RAISED_LIMIT: u64 = 65_536;

/// Each child process uses four descriptors and each client one. The usual soft limit is 1,024.
pub fn raise_open_file_limit() {
    #[cfg(unix)]
    {
        use rustix::process::{Resource, getrlimit, setrlimit};
        let mut limit = getrlimit(Resource::Nofile);
        let raised_limit = limit.maximum.unwrap_or(u64::MAX).min(MAX_RAISED_LIMIT);
        limit.current = limit.current.map(|soft_limit| soft_limit.max(raised_limit));
        let _ = setrlimit(Resource::Nofile, limit);
    }
}

/// A quarter of the descriptors is left for servers, the store and files.
pub fn get_max_connections() -> usize {
    #[cfg(unix)]
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    #[cfg(not(unix))]
    let limit = None;
    usize::try_from(limit.unwrap_or(MAX_RAISED_LIMIT) / 4 * 3).unwrap_or(usize::MAX)
}

pub fn is_out_of_descriptors(error: &std::io::Error) -> bool {
    const ENFILE: i32 = 23;
    const EMFILE: i32 = 24;
    cfg!(unix) && matches!(error.raw_os_error(), Some(ENFILE | EMFILE))
}
