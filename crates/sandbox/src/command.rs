//! Builds the command line, the directories and the environment that a process starts with.

use std::{
    env::{join_paths, split_paths},
    path::{Path, PathBuf},
};

use gateway_base::{create_private_dir, generate_random_hex};
use tokio::process::Command;

use crate::{
    FilesystemRules, INSTANCE_DIR_PLACEHOLDER, SpawnError, SpawnSpec, USER_DIR_PLACEHOLDER,
    environment::{Variables, get_inherited_variables, remove_mirror_credentials},
    files::create_directory_symlink,
    packages::RunCache,
    platform::DenialAddress,
};

/// A socket path has at most 107 bytes. Chromium appends 45 to `TMPDIR`, and crashes above the
/// limit.
const MAX_TMPDIR_BYTES: usize = 60;

/// `denial_address` is set if the network is restricted.
pub(crate) fn build_command(
    spec: &SpawnSpec,
    denial_address: Option<DenialAddress>,
) -> Result<Command, SpawnError> {
    let SpawnSpec { program, settings, .. } = spec;
    let mut executable = program.find_executable()?;
    let instance_directory = settings.get_instance_directory(&program.name, &spec.directory_name);
    create_private_dir(&instance_directory).map_err(SpawnError::InstanceDirectory)?;
    let user_directory = match &spec.user_id {
        Some(id) if program.has_placeholder(USER_DIR_PLACEHOLDER) => {
            settings.get_user_directory(id)
        }
        _ => instance_directory.clone(),
    };
    create_private_dir(&user_directory).map_err(SpawnError::InstanceDirectory)?;
    let expand = |text: &str| {
        text.replace(INSTANCE_DIR_PLACEHOLDER, &instance_directory.to_string_lossy())
            .replace(USER_DIR_PLACEHOLDER, &user_directory.to_string_lossy())
    };
    let working_directory = match &program.cwd {
        Some(cwd) => expand(&cwd.to_string_lossy()).into(),
        None => instance_directory.clone(),
    };
    if !working_directory.is_dir() {
        return Err(SpawnError::InvalidWorkingDirectory(working_directory));
    }
    let mut filesystem_rules = build_filesystem_rules(spec)?;
    let cache =
        RunCache::prepare(spec, filesystem_rules.is_some()).map_err(SpawnError::Packages)?;
    if let Some(rules) = &mut filesystem_rules {
        rules.write.extend([instance_directory.clone(), user_directory.clone()]);
        if let Some(cache) = &cache {
            rules.read.insert(cache.shared_directory.clone());
            rules.write.insert(cache.writable_directory.clone());
        }
    }

    let mut variables = get_inherited_variables();
    let mut temporary_symlink = None;
    if settings.use_instance_home {
        temporary_symlink = create_short_symlink(&instance_directory);
        let temporary_directory = temporary_symlink.as_ref().unwrap_or(&instance_directory);
        variables.insert("HOME".into(), instance_directory.clone().into());
        variables.insert("TMPDIR".into(), temporary_directory.into());
    }
    let mut leading_args = Vec::new();
    if let Some(cache) = &cache {
        if !cache.needs_mirror(program) {
            remove_mirror_credentials(&mut variables);
        }
        variables.extend(cache.get_variables(program));
        if working_directory == instance_directory || working_directory.starts_with(&user_directory)
        {
            leading_args = cache.get_leading_args(program);
        }
    }
    for (name, value) in &program.env {
        variables.insert(name.into(), expand(value.expose()).into());
    }
    let mut args = program.args.as_slice();
    if let Some(direct_command) = cache.as_ref().and_then(|cache| cache.direct_command.as_ref()) {
        executable = direct_command.program.clone();
        args = &args[direct_command.runner_arg_count..];
        // As under `npx`, the programs of the package and its dependencies take precedence.
        prepend_search_path(&mut variables, executable.with_file_name(""))?;
    }

    #[cfg(unix)]
    let mut command = {
        let network = denial_address.map(|denial_address| crate::shim::NetworkConfig {
            policy: crate::network::NetworkPolicy::for_run(program, cache.as_ref()),
            denial_address,
        });
        let shim_config = crate::shim::ShimConfig {
            network,
            filesystem_rules,
            installation_directory: cache.map(|cache| cache.shared_directory),
            temporary_symlink,
            run_lock: spec.run_lock.clone(),
        };
        shim_config.build_command(&executable).map_err(SpawnError::Spawn)?
    };
    #[cfg(not(unix))]
    let mut command = Command::new(executable);
    #[cfg(not(unix))]
    command.env_clear();
    command
        .args(leading_args)
        .args(args.iter().map(|argument| expand(argument.expose())))
        .current_dir(working_directory)
        .envs(variables);
    Ok(command)
}

/// Runs at each start, because a symlink can have changed since the config was validated.
fn build_filesystem_rules(spec: &SpawnSpec) -> Result<Option<FilesystemRules>, SpawnError> {
    match &spec.protected_paths {
        Some(protected_paths) if spec.settings.is_sandbox_supported => {
            let rules = FilesystemRules::new(&spec.program, protected_paths);
            Ok(Some(rules.map_err(|mut errors| errors.remove(0))?))
        }
        _ => Ok(None),
    }
}

fn prepend_search_path(variables: &mut Variables, directory: PathBuf) -> Result<(), SpawnError> {
    let search_path = variables.entry("PATH".into()).or_default();
    let directories = [directory].into_iter().chain(split_paths(search_path));
    *search_path = join_paths(directories).map_err(SpawnError::InvalidSearchPath)?;
    Ok(())
}

/// Returns `None` if `directory` is short enough for `TMPDIR`, or if the symlink cannot be created.
fn create_short_symlink(directory: &Path) -> Option<PathBuf> {
    if !cfg!(unix) || directory.as_os_str().len() <= MAX_TMPDIR_BYTES {
        return None;
    }
    let symlink = Path::new("/tmp").join(format!("mcp-{}", generate_random_hex::<8>()));
    create_directory_symlink(directory, &symlink).is_ok().then_some(symlink)
}
