//! Removes unused instance records, session directories and package caches, and a purged user's files.

use std::{
    collections::{BTreeSet, HashMap},
    fs::File,
    io,
    path::Path,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use gateway_base::run_blocking;
use gateway_sandbox::{
    ProcessSettings,
    directory_lock::{DirectoryLock, remove_unused_locks},
    files::{has_name_prefix, is_older_than, list_directory},
    packages::{PRIVATE_COPIES_DIRECTORY, PackageCache, PrivateCopy},
    tree::{contains_files, remove_tree},
};

use super::{
    Registry,
    instances::{
        instance::{Instance, LAST_RESULT_RETENTION},
        scope::{InstanceScope, SESSION_DIRECTORY_PREFIX},
    },
};
use crate::UserId;

const CLEANUP_INTERVAL: Duration = Duration::from_mins(10);
/// Longer than a process tree takes to stop.
const DIRECTORY_LOCK_TIMEOUT: Duration = Duration::from_secs(15);
const EMPTY_SESSION_RETENTION: Duration = Duration::from_hours(24);

impl Registry {
    pub async fn run_cleanup_loop(self: Arc<Self>) {
        loop {
            self.pool.instances.retain(|_, instance| {
                let state = instance.state.lock();
                let is_recent = state
                    .last_used
                    .is_some_and(|last_used| last_used.elapsed() < LAST_RESULT_RETENTION);
                let is_reusable = !matches!(instance.scope, InstanceScope::Session(..))
                    && !instance.server.removed_by_reload.is_cancelled();
                // Leases and supervisors each hold a reference.
                Arc::strong_count(instance) > 1 || is_recent || is_reusable
            });
            self.pool.directories.remove_unused();
            let instances = self.pool.instances.iter();
            let running_instances: Vec<_> = instances
                .filter(|instance| instance.state.lock().run.is_some())
                .map(|instance| instance.clone())
                .collect();
            let settings = self.pool.process_settings.clone();
            let retentions = self.get_session_retentions();
            run_blocking(move || {
                for instance in &running_instances {
                    instance.record_directory_use();
                }
                remove_expired_sessions(&settings, &retentions);
                PackageCache::remove_unused(&settings);
                remove_unused_locks(&settings.get_instances_directory());
            })
            .await;
            tokio::time::sleep(CLEANUP_INTERVAL).await;
        }
    }

    /// By server name, for the servers that set `session_retention_ms`.
    fn get_session_retentions(&self) -> HashMap<String, Duration> {
        let servers = self.servers.load();
        let retentions = servers.iter().filter_map(|(name, server)| {
            Some((name.clone(), server.config.load().session_retention_ms?.get()))
        });
        retentions.collect()
    }
}

impl Instance {
    /// Sets the directory's modification time, which persists across restarts.
    pub(super) fn record_directory_use(&self) {
        if matches!(self.scope, InstanceScope::Session(..)) {
            let directory_name = self.scope.get_directory_name();
            let path = self
                .pool
                .process_settings
                .get_instance_directory(&self.server.name, &directory_name);
            let _ =
                File::open(path).and_then(|directory| directory.set_modified(SystemTime::now()));
        }
    }
}

/// Removes the directory and the package copy of every instance that `user` has had.
///
/// A server can write until it exits, so this blocks until each directory's lock is free.
pub fn remove_user_directories(settings: &ProcessSettings, user: &UserId) -> io::Result<()> {
    remove_user_directories_until(settings, user, Instant::now() + DIRECTORY_LOCK_TIMEOUT)
}

fn remove_user_directories_until(
    settings: &ProcessSettings,
    user: &UserId,
    deadline: Instant,
) -> io::Result<()> {
    let instances_directory = settings.get_instances_directory();
    let copies_directory = instances_directory.join(PRIVATE_COPIES_DIRECTORY);
    let instances: BTreeSet<_> =
        list_instances(&instances_directory).chain(list_instances(&copies_directory)).collect();
    for (server_name, directory_name) in instances {
        if !is_user_directory(&directory_name, user) {
            continue;
        }
        let lock = DirectoryLock::new(&instances_directory, &server_name, &directory_name);
        let Some(_guard) = lock.wait_until_unused(deadline)? else {
            let message = format!(
                "timed out waiting for the user's instance of `{server_name}` to exit; try again"
            );
            return Err(io::Error::new(io::ErrorKind::TimedOut, message));
        };
        for root in [&copies_directory, &instances_directory] {
            remove_tree(&root.join(&server_name).join(&directory_name))?;
        }
    }
    remove_tree(&settings.get_user_directory(user.as_str()))
}

/// Whether `directory_name` is the instance directory of `user` or of one of their sessions.
pub fn is_user_directory(directory_name: &str, user: &UserId) -> bool {
    let session_prefix = InstanceScope::Session(user.clone(), String::new()).get_directory_name();
    directory_name == InstanceScope::User(user.clone()).get_directory_name()
        || directory_name.starts_with(&session_prefix)
}

fn remove_expired_sessions(settings: &ProcessSettings, retentions: &HashMap<String, Duration>) {
    for (server, instance) in list_instances(&settings.get_instances_directory()) {
        let retention = retentions.get(&server).copied();
        if instance.starts_with(SESSION_DIRECTORY_PREFIX)
            && let Err(error) = remove_session_if_expired(settings, &server, &instance, retention)
        {
            tracing::warn!(server, instance, %error, "could not clean up a session's directory");
        }
    }
}

/// Files are deleted only if there is a `retention`, which is the server's `session_retention_ms`.
fn remove_session_if_expired(
    settings: &ProcessSettings,
    server_name: &str,
    directory_name: &str,
    retention: Option<Duration>,
) -> io::Result<()> {
    let directory = &settings.get_instance_directory(server_name, directory_name);
    let is_expired = || is_older_than(directory, retention.unwrap_or(EMPTY_SESSION_RETENTION));
    if !is_expired() {
        return Ok(());
    }
    let lock = DirectoryLock::new(&settings.get_instances_directory(), server_name, directory_name);
    let Some(_guard) = lock.try_lock_unused()? else { return Ok(()) };
    let package_copy = PrivateCopy::new(settings, server_name, directory_name);
    if retention.is_none() && (contains_files(directory)? || package_copy.contains_data()?) {
        return Ok(());
    }
    // The session may have run between the first check and the lock.
    if is_expired() {
        package_copy.remove()?;
        remove_tree(directory)?;
    }
    Ok(())
}

/// The two names of each `<root>/<server>/<instance>`. The gateway's own directories in `root`
/// begin with a dot.
fn list_instances(root: &Path) -> impl Iterator<Item = (String, String)> + use<> {
    let get_name = |path: &Path| Some(path.file_name()?.to_str()?.to_owned());
    list_directory(root)
        .filter(|server_directory| !has_name_prefix(server_directory, "."))
        .flat_map(|server_directory| list_directory(&server_directory))
        .filter_map(move |directory| Some((get_name(directory.parent()?)?, get_name(&directory)?)))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn user_directory_is_removed_only_when_its_lock_is_free() {
        let data_directory = tempfile::tempdir().unwrap();
        let settings = ProcessSettings::new(data_directory.path().into(), true);
        let root = settings.get_instances_directory();
        let paths = ["memory/user-admin", ".packages/memory/user-admin", "memory/user-other"];
        for path in paths {
            fs::create_dir_all(root.join(path)).unwrap();
        }
        let remove =
            || remove_user_directories_until(&settings, &UserId::new_admin(), Instant::now());

        let guard = DirectoryLock::new(&root, "memory", "user-admin").try_lock_unused().unwrap();
        let error = remove().unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
        assert!(error.to_string().contains("`memory`"), "{error}");
        assert_eq!(paths.map(|path| root.join(path).exists()), [true, true, true]);

        drop(guard);
        remove().unwrap();
        assert_eq!(paths.map(|path| root.join(path).exists()), [false, false, true]);
    }
}
