//! The settings that apply to every spawned process.

use std::path::PathBuf;

use gateway_base::Secret;

use crate::platform;

#[derive(Clone, Debug)]
pub struct ProcessSettings {
    pub data_dir: PathBuf,
    /// Whether `HOME` is the instance directory (`web`) or the operator's home directory (`local`).
    pub use_instance_home: bool,
    pub is_sandbox_supported: bool,
    /// Returns the bytes available to further processes, or `None` if that is unknown.
    pub get_available_memory: fn() -> Option<u64>,
    /// Set only for the run that downloads a package, which uses it instead of a private copy.
    pub download_directory: Option<PathBuf>,
    /// Prevents the name of a package cache from revealing a secret in the program's `args`.
    pub cache_name_salt: Secret,
}

impl ProcessSettings {
    pub fn new(data_dir: PathBuf, use_instance_home: bool) -> Self {
        Self {
            data_dir,
            use_instance_home,
            is_sandbox_supported: platform::is_sandbox_supported(),
            get_available_memory: platform::get_available_memory,
            download_directory: None,
            cache_name_salt: Secret::default(),
        }
    }

    pub fn get_instances_directory(&self) -> PathBuf {
        self.data_dir.join("instances")
    }

    /// It is among the instance directories, so that backups and a common volume cover it.
    pub fn get_user_directory(&self, user_id: &str) -> PathBuf {
        self.get_instances_directory().join(".users").join(user_id)
    }

    pub fn get_instance_directory(&self, server_name: &str, directory_name: &str) -> PathBuf {
        self.get_instances_directory().join(server_name).join(directory_name)
    }
}
