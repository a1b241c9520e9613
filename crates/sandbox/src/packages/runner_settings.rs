//! The variables and arguments that point package runners at a run's cache directory.

use std::{ffi::OsString, path::Path};

use super::RunCache;
use crate::ProgramSpec;

/// uv reads the first of these that exists.
const UV_SYSTEM_CONFIG_PATHS: [&str; 2] = ["/etc/xdg/uv/uv.toml", "/etc/uv/uv.toml"];
/// With these, the operator has chosen where uv's settings are.
const UV_CONFIG_LOCATION_VARIABLES: [&str; 3] = ["HOME", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS"];
/// A century. By default `pnpm dlx` abandons a package, with the data in it, after one day.
const PNPM_DLX_MAX_AGE_MINUTES: &str = "52560000";

impl RunCache {
    /// They also keep the runners from reading settings in the instance directory. Users can save
    /// files there, and a setting can run code.
    pub fn get_variables(&self, program: &ProgramSpec) -> Vec<(OsString, OsString)> {
        let mut paths = vec![
            ("npm_config_cache", "npm"),
            ("UV_CACHE_DIR", "uv"),
            ("UV_PYTHON_INSTALL_DIR", "python"),
            ("BUN_INSTALL_CACHE_DIR", "bun"),
        ];
        let mut flags = vec![("npm_config_update_notifier", "false")];
        if !program.env.contains_key("HOME") {
            // `uvx` prefers an installed tool to the cache.
            paths.extend([("npm_config_userconfig", "npmrc"), ("UV_TOOL_DIR", "uv-tools")]);
        }
        // Not for `uv run`, since a named file would also replace the settings of the operator's
        // project.
        if program.has_command("uvx")
            && !UV_CONFIG_LOCATION_VARIABLES.iter().any(|name| program.env.contains_key(*name))
        {
            let system_config =
                UV_SYSTEM_CONFIG_PATHS.into_iter().find(|file| Path::new(file).is_file());
            flags.push(("UV_CONFIG_FILE", system_config.unwrap_or("/dev/null")));
        }
        flags.push(("pnpm_config_dlx_cache_max_age", PNPM_DLX_MAX_AGE_MINUTES));
        if !self.is_download() {
            // A runner that found a newer version would replace the package, and the data in it.
            flags.extend([("npm_config_prefer_offline", "true"), ("UV_OFFLINE", "true")]);
            // A hard link would let a write reach the shared installation.
            flags.push(("UV_LINK_MODE", "copy"));
        }
        let paths =
            paths.into_iter().map(|(name, path)| (name, self.writable_directory.join(path).into()));
        let flags = flags.into_iter().map(|(name, value)| (name, value.into()));
        paths.chain(flags).map(|(name, value)| (name.into(), value)).collect()
    }

    /// For a runner that starts in the instance directory, where `npx` would read settings and
    /// packages.
    pub fn get_leading_args(&self, program: &ProgramSpec) -> Vec<OsString> {
        if program.has_command("npx") && self.direct_command.is_none() {
            vec!["--prefix".into(), self.writable_directory.clone().into()]
        } else {
            Vec::new()
        }
    }
}
