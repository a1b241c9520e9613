//! The file locks that give each instance directory one writer among all gateway processes.
//!
//! A gateway holds `<directory>.start` while it prepares and starts a server. The server's shim
//! holds `<directory>.run` until the whole process tree has ended, so the lock outlasts a gateway
//! that is killed. `<directory>.holder` tells other gateways where to forward their calls.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use gateway_base::{create_private_dir, create_private_file, generate_random_hex};
use serde::{Deserialize, Serialize};

use crate::files::list_directory;

/// Inside the `instances` directory, which replicas share. No server name begins with a dot.
pub const LOCKS_DIRECTORY: &str = ".locks";
const RELEASE_REQUESTS_DIRECTORY: &str = ".release";
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The gateway process that runs a server in a directory.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct LockHolder {
    /// The base URL at which it accepts forwarded requests.
    pub url: String,
    /// Identifies one run of the server, and authorizes requests to it.
    pub token: String,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct DirectoryLock {
    locks_directory: PathBuf,
    server: String,
    directory: String,
}

pub enum LockAttempt {
    Acquired(StartGuard),
    /// The holder is `None` while its record is being written, and after a revocation.
    Held(Option<LockHolder>),
}

/// Excludes other gateways until the shim holds the run lock.
pub struct StartGuard(#[expect(dead_code, reason = "held for its lock")] File);

impl DirectoryLock {
    pub fn new(instances_directory: &Path, server: &str, directory: &str) -> Self {
        Self {
            locks_directory: instances_directory.join(LOCKS_DIRECTORY),
            server: server.into(),
            directory: directory.into(),
        }
    }

    fn get_path(&self, extension: &str) -> PathBuf {
        self.locks_directory.join(&self.server).join(format!("{}.{extension}", self.directory))
    }

    pub fn try_acquire(&self, holder: &LockHolder) -> io::Result<LockAttempt> {
        let Some(guard) = self.try_lock_unused()? else {
            return Ok(LockAttempt::Held(self.read_holder()?));
        };
        let record_path = self.get_path("holder");
        create_private_file(&record_path)?;
        fs::write(record_path, serde_json::to_vec(holder)?)?;
        Ok(LockAttempt::Acquired(guard))
    }

    /// Takes the start lock if no server is starting or running in the directory.
    pub fn try_lock_unused(&self) -> io::Result<Option<StartGuard>> {
        let Some(start_file) = try_lock_file(&self.get_path("start"))? else { return Ok(None) };
        let is_unused = try_lock_file(&self.get_path("run"))?.is_some();
        Ok(is_unused.then_some(StartGuard(start_file)))
    }

    /// Blocks until [`Self::try_lock_unused`] succeeds. Returns `None` after `deadline`.
    pub fn wait_until_unused(&self, deadline: Instant) -> io::Result<Option<StartGuard>> {
        loop {
            let guard = self.try_lock_unused()?;
            if guard.is_some() || Instant::now() >= deadline {
                return Ok(guard);
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    fn read_holder(&self) -> io::Result<Option<LockHolder>> {
        match fs::read(self.get_path("holder")) {
            Ok(record) => Ok(serde_json::from_slice(&record).ok()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Makes the shim stop the server of a gateway that is unresponsive.
    pub fn revoke(&self, holder: &LockHolder) -> io::Result<()> {
        if self.read_holder()?.as_ref() == Some(holder) {
            fs::remove_file(self.get_path("holder"))?;
        }
        Ok(())
    }

    pub fn build_release_request(&self, holder: &LockHolder) -> ReleaseRequest {
        // Each requester has its own file, so that it cannot mistake another's for an unanswered
        // one.
        let name = format!("{}.{}", holder.token, generate_random_hex::<8>());
        ReleaseRequest(self.locks_directory.join(RELEASE_REQUESTS_DIRECTORY).join(name))
    }
}

fn try_lock_file(path: &Path) -> io::Result<Option<File>> {
    path.parent().map_or(Ok(()), create_private_dir)?;
    // NFS grants an exclusive lock only on a file that is open for writing.
    let file = File::options().append(true).create(true).open(path)?;
    match file.try_lock() {
        // `remove_unused_locks` may have unlinked the file between the open and the lock.
        #[cfg(unix)]
        Ok(()) if std::os::unix::fs::MetadataExt::nlink(&file.metadata()?) == 0 => Ok(None),
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Removes the lock files of instance directories that no longer exist.
pub fn remove_unused_locks(instances_directory: &Path) {
    let files = list_directory(&instances_directory.join(LOCKS_DIRECTORY))
        .flat_map(|path| list_directory(&path));
    for path in files.filter(|path| path.extension().is_some_and(|name| name == "start")) {
        let server = path.parent().and_then(Path::file_name).and_then(|name| name.to_str());
        let directory = path.file_stem().and_then(|name| name.to_str());
        let (Some(server), Some(directory)) = (server, directory) else { continue };
        let lock = DirectoryLock::new(instances_directory, server, directory);
        if !instances_directory.join(server).join(directory).exists()
            && let Ok(Some(_guard)) = lock.try_lock_unused()
        {
            for extension in ["holder", "run", "start"] {
                let _ = fs::remove_file(lock.get_path(extension));
            }
        }
    }
}

/// Asks a holder to stop its server when that is idle. The holder acknowledges by removing the
/// file.
pub struct ReleaseRequest(PathBuf);

impl ReleaseRequest {
    /// Returns `false` if the previous request has not been acknowledged.
    pub fn submit(&self) -> io::Result<bool> {
        self.0.parent().map_or(Ok(()), create_private_dir)?;
        match File::create_new(&self.0) {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(error),
        }
    }
}

impl Drop for ReleaseRequest {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Acknowledges each release request for whose token `accept` returns `true`.
pub fn acknowledge_release_requests(instances_directory: &Path, accept: impl Fn(&str) -> bool) {
    let directory = instances_directory.join(LOCKS_DIRECTORY).join(RELEASE_REQUESTS_DIRECTORY);
    for path in list_directory(&directory) {
        if path.file_stem().and_then(|token| token.to_str()).is_some_and(&accept) {
            let _ = fs::remove_file(path);
        }
    }
}

/// The part of a directory's lock that a shim holds.
#[derive(Clone, Deserialize, Serialize)]
pub struct RunLock {
    pub lock: DirectoryLock,
    pub holder: LockHolder,
}

impl RunLock {
    /// The lock lasts until the returned file is closed.
    pub fn acquire(&self) -> io::Result<File> {
        let file = File::options().append(true).open(self.lock.get_path("run"))?;
        file.lock()?;
        if self.is_revoked() {
            return Err(io::Error::other("another gateway process has its instance directory"));
        }
        Ok(file)
    }

    /// A failed read is no revocation, since a network volume may be briefly unavailable.
    pub fn is_revoked(&self) -> bool {
        self.lock.read_holder().is_ok_and(|holder| holder.as_ref() != Some(&self.holder))
    }

    /// Whether a shim holds the lock. The caller must hold the start lock.
    pub fn is_held(&self) -> bool {
        try_lock_file(&self.lock.get_path("run")).is_ok_and(|file| file.is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn make_holder(token: &str) -> LockHolder {
        LockHolder { url: "http://127.0.0.1:1".into(), token: token.into() }
    }

    fn get_holder_token(lock: &DirectoryLock) -> Option<String> {
        match lock.try_acquire(&make_holder("contender")).unwrap() {
            LockAttempt::Acquired(_) => None,
            LockAttempt::Held(holder) => Some(holder.map_or_default(|holder| holder.token)),
        }
    }

    #[test]
    fn lock_is_held_from_start_until_shim_exits() {
        let instances = tempfile::tempdir().unwrap();
        let lock = DirectoryLock::new(instances.path(), "memory", "shared");
        let start_guard = lock.try_acquire(&make_holder("first")).unwrap();
        assert_eq!(get_holder_token(&lock).unwrap(), "first");

        let run_lock = RunLock { lock: lock.clone(), holder: make_holder("first") };
        let run_file = run_lock.acquire().unwrap();
        drop(start_guard);
        remove_unused_locks(instances.path());
        assert_eq!(get_holder_token(&lock).unwrap(), "first");

        drop(run_file);
        assert_eq!(get_holder_token(&lock), None);
        assert!(run_lock.acquire().is_err(), "a late shim must not run under another's record");
        remove_unused_locks(instances.path());
        assert_eq!(list_directory(&instances.path().join(".locks/memory")).count(), 0);
    }

    #[test]
    fn revocation_applies_only_to_matching_holder() {
        let instances = tempfile::tempdir().unwrap();
        let lock = DirectoryLock::new(instances.path(), "memory", "shared");
        let _start_guard = lock.try_acquire(&make_holder("first")).unwrap();
        let run_lock = RunLock { lock: lock.clone(), holder: make_holder("first") };
        lock.revoke(&make_holder("earlier")).unwrap();
        assert!(!run_lock.is_revoked());
        lock.revoke(&make_holder("first")).unwrap();
        assert!(run_lock.is_revoked());
    }

    #[test]
    fn release_request_is_pending_until_acknowledged() {
        let instances = tempfile::tempdir().unwrap();
        let lock = DirectoryLock::new(instances.path(), "memory", "shared");
        let request = lock.build_release_request(&make_holder("first"));
        assert!(request.submit().unwrap());
        acknowledge_release_requests(instances.path(), |token| token == "other");
        assert!(!request.submit().unwrap());
        acknowledge_release_requests(instances.path(), |token| token == "first");
        assert!(request.submit().unwrap());
    }
}
