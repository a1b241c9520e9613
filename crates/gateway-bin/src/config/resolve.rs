//! Completes the settings with absolute paths, and resolves each server's spec.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use gateway_core::server::{Isolation, ServerConfig, ServerSpec, UpstreamConfig};
use gateway_sandbox::{ProtectedPaths, starts_with_placeholder};

use super::{Config, Profile, expand::ExpandedValues, secrets::build_redactor};

pub fn resolve_config(
    config: &mut Config,
    file: Option<&Path>,
    config_dir: &Path,
    expanded_values: &ExpandedValues,
) {
    let providers = &mut config.advisor.providers;
    let optional_paths = [
        &mut config.search.model_dir,
        &mut config.log_file,
        &mut config.ca_file,
        &mut providers.oceanbase.socket,
    ];
    let paths = optional_paths.into_iter().flatten().chain([&mut config.data_dir]);
    for path in paths.chain(&mut providers.offline.files) {
        *path = resolve_path(config_dir, path);
    }
    let protected_paths = Arc::new(ProtectedPaths {
        config_file: file.and_then(Path::file_name).map(|name| config_dir.join(name)),
        data_dir: config.data_dir.clone(),
        secret_files: expanded_values.secret_files.clone(),
    });
    for (name, spec) in &mut config.server_specs {
        resolve_server_paths(spec, config_dir);
        let mut server = ServerConfig::from_spec(name, spec.clone());
        if let UpstreamConfig::Stdio(stdio) = &mut server.upstream
            && spec.command.is_some()
        {
            match config.profile {
                Profile::Web if spec.sandbox => {
                    stdio.protected_paths = Some(protected_paths.clone())
                }
                Profile::Local if file.is_some() && spec.cwd.is_none() => {
                    stdio.program.cwd = Some(config_dir.into())
                }
                Profile::Web | Profile::Local => {}
            }
        }
        server.groups = Some(config.groups.clone());
        server.redactor = build_redactor(&server, expanded_values);
        let user_secrets = expanded_values.user_secrets.iter().filter(|(server, _)| server == name);
        server.user_secrets = user_secrets.map(|(_, secret)| secret.clone()).collect();
        // A server may keep a client's roots, so each client needs its own instance.
        if server.relay_roots && server.isolation == Isolation::User {
            server.isolation = Isolation::Session;
        }
        config.servers.insert(name.clone(), server);
    }
}

fn resolve_server_paths(spec: &mut ServerSpec, config_dir: &Path) {
    let cwd = spec.cwd.iter_mut().filter(|cwd| !starts_with_placeholder(cwd));
    let sandbox_paths = spec.read_paths.iter_mut().chain(&mut spec.write_paths);
    for path in cwd.chain(sandbox_paths).chain(&mut spec.ca_file) {
        *path = resolve_path(config_dir, path);
    }
    if let Some(command) = &mut spec.command
        && command.contains(std::path::is_separator)
    {
        *command = resolve_path(config_dir, Path::new(command)).to_string_lossy().into();
    }
}

pub fn resolve_path(config_dir: &Path, path: &Path) -> PathBuf {
    let path = match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => config_dir.join(path),
    };
    path.components().collect()
}
