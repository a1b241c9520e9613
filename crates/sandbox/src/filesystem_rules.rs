//! Computes the paths that a sandboxed process may read and write.
//!
//! Landlock has only allow rules. If a directory that is allowed by default contains a protected
//! path, its other entries are allowed one by one. If a configured one does, that is an error.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    ProgramSpec, ProtectedPathError, ProtectedPaths, environment::CERTIFICATE_VARIABLES,
    files::list_directory, starts_with_placeholder,
};

#[rustfmt::skip]
const SYSTEM_PATHS: &[&str] = &[
    "/bin", "/etc", "/lib", "/lib32", "/lib64", "/nix/store", "/opt", "/sbin",
    "/snap", "/sys", "/usr", "/var/cache/fontconfig", "/var/lib/ca-certificates",
    // Often symlinks to other directories
    "/etc/resolv.conf", "/etc/localtime",
];
/// File permissions protect these, unless the gateway runs as root.
const SYSTEM_SECRET_PATHS: &[&str] = &[
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/gshadow",
    "/etc/gshadow-",
    "/etc/ssh",
    "/etc/ssl/private",
    "/etc/letsencrypt",
];
/// Allowed with a `bin` directory. Its whole parent can be a home directory or `~/.local`.
const BIN_SIBLING_NAMES: [&str; 5] = ["lib", "lib64", "libexec", "ssl", "pyvenv.cfg"];
const SCRIPT_EXTENSIONS: [&str; 6] = ["js", "mjs", "cjs", "ts", "py", "sh"];
#[rustfmt::skip]
const PACKAGE_ENTRY_NAMES: &[&str] = &[
    "package.json", "tsconfig.json", "pyproject.toml", "uv.lock", "pyvenv.cfg",
    "node_modules", ".venv", "venv", "bin", "build", "dist", "lib", "src",
];

/// Each instance may also write its instance directory.
#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct FilesystemRules {
    /// The readable system directories, and the programs on `PATH`.
    pub system: BTreeSet<PathBuf>,
    pub read: BTreeSet<PathBuf>,
    pub write: BTreeSet<PathBuf>,
}

impl FilesystemRules {
    /// Returns one error for each configured path that overlaps `protected_paths`.
    pub fn new(
        program: &ProgramSpec,
        protected_paths: &ProtectedPaths,
    ) -> Result<Self, Vec<ProtectedPathError>> {
        let described_paths = describe_protected_paths(protected_paths);
        let mut rules = Self::default();
        let mut errors = Vec::new();
        let mut scripts = Vec::new();
        for (setting, index, configured_path) in list_configured_paths(program) {
            let path = resolve_symlinks(&configured_path);
            let overlap = described_paths
                .iter()
                .find(|(protected, _)| protected.starts_with(&path) || path.starts_with(protected));
            if let Some(&(_, path_description)) = overlap {
                errors.push(ProtectedPathError { setting, index, path_description });
            } else if setting == "write_paths" {
                rules.write.insert(path);
            } else {
                if setting == "args" && is_script(&path) {
                    scripts.push(path.clone());
                }
                rules.read.insert(path);
            }
        }
        if !errors.is_empty() {
            return Err(errors);
        }

        let mut denied_paths: Vec<_> = described_paths.into_iter().map(|(path, _)| path).collect();
        denied_paths.extend(SYSTEM_SECRET_PATHS.iter().map(PathBuf::from));
        rules.allow_packages(program, scripts, &denied_paths);
        rules.allow_system_paths(program, protected_paths.config_file.as_deref(), denied_paths);
        Ok(rules)
    }

    /// Allows reading the packages of the executable and of `scripts`.
    fn allow_packages(
        &mut self,
        program: &ProgramSpec,
        scripts: Vec<PathBuf>,
        denied_paths: &[PathBuf],
    ) {
        let executable = program.find_executable().ok();
        let executables = executable.iter().flat_map(|path| [path.clone(), resolve_symlinks(path)]);
        for path in executables.chain(scripts).flat_map(|file| list_package_paths(&file)) {
            // In a directory that also holds the config, any file other than code can be a secret.
            allow_unprotected_paths(
                &resolve_symlinks(&path),
                denied_paths,
                is_code,
                &mut self.read,
            );
        }
    }

    fn allow_system_paths(
        &mut self,
        program: &ProgramSpec,
        config_file: Option<&Path>,
        mut denied_paths: Vec<PathBuf>,
    ) {
        let system_paths = list_system_paths(program);
        // The config's directory often holds backups and secrets, so all of it is denied.
        if let Some(config_directory) = config_file.and_then(Path::parent).map(resolve_symlinks)
            && !system_paths.iter().any(|path| path.starts_with(&config_directory))
        {
            denied_paths.push(config_directory);
        }
        for path in &system_paths {
            allow_unprotected_paths(path, &denied_paths, |_| true, &mut self.system);
        }
        self.read.retain(|path| !path.ancestors().any(|ancestor| self.system.contains(ancestor)));
    }
}

/// Returns each resolved path with its description for an error message.
fn describe_protected_paths(paths: &ProtectedPaths) -> Vec<(PathBuf, &'static str)> {
    let config_file = paths.config_file.iter().map(|file| (file, "the config file"));
    let data_directory =
        (&paths.data_dir, "the data directory, with the store and every instance directory");
    let secret_files = paths.secret_files.iter().map(|file| (file, "a file that holds a secret"));
    config_file
        .chain([data_directory])
        .chain(secret_files)
        .map(|(path, description)| (resolve_symlinks(path), description))
        .collect()
}

/// Returns each path in `program` with the name of its setting and its index in that setting.
fn list_configured_paths(program: &ProgramSpec) -> Vec<(&'static str, usize, PathBuf)> {
    let mut paths = Vec::new();
    for (setting, values) in
        [("read_paths", &program.read_paths), ("write_paths", &program.write_paths)]
    {
        for (index, path) in values.iter().enumerate() {
            paths.push((setting, index, path.clone()));
        }
    }
    // A path in the instance directory is already allowed, and can be a symlink that a user
    // created.
    let cwd = program.cwd.as_deref().filter(|cwd| !starts_with_placeholder(cwd));
    for (index, argument) in program.args.iter().enumerate() {
        if let Some(path) = parse_path_argument(argument.expose(), cwd) {
            paths.push(("args", index, path));
        }
    }
    paths.extend(cwd.map(|cwd| ("cwd", 0, cwd.to_owned())));
    paths
}

/// Returns the existing path that `argument`, or its value in `--option=value`, names.
fn parse_path_argument(argument: &str, cwd: Option<&Path>) -> Option<PathBuf> {
    let value = match argument.split_once('=') {
        Some((option, value)) if option.starts_with('-') => value,
        _ => argument,
    };
    let path = cwd.map_or_else(|| value.into(), |cwd| cwd.join(value));
    (!value.is_empty() && path.is_absolute() && path.exists()).then_some(path)
}

fn list_system_paths(program: &ProgramSpec) -> Vec<PathBuf> {
    let search_path = program.get_variable("PATH").unwrap_or_default();
    let installations = std::env::split_paths(&search_path)
        .flat_map(|directory| list_installation_paths(&directory));
    let certificates = CERTIFICATE_VARIABLES
        .iter()
        .filter_map(|name| program.get_variable(name))
        .map(PathBuf::from);
    let paths = SYSTEM_PATHS.iter().map(PathBuf::from).chain(installations).chain(certificates);
    paths
        .filter(|path| path.is_absolute() && path.exists())
        .map(|path| resolve_symlinks(&path))
        .collect()
}

/// Returns `directory`, which holds programs, and the paths that those programs need.
fn list_installation_paths(directory: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    match directory.file_name().and_then(|name| name.to_str()) {
        Some("bin") => {
            // A virtual environment's interpreter is a symlink into another installation.
            let interpreter = resolve_symlinks(&directory.join("python"));
            for bin_directory in [directory, interpreter.parent().unwrap_or(directory)] {
                paths.extend(BIN_SIBLING_NAMES.map(|name| bin_directory.with_file_name(name)));
                paths.push(bin_directory.to_owned());
            }
        }
        // A version manager, such as pyenv or asdf.
        Some("shims") => paths.extend(directory.parent().map(Path::to_owned)),
        _ => paths.push(directory.to_owned()),
    }
    paths
}

/// Returns the paths of the package that contains the program or script `file`.
fn list_package_paths(file: &Path) -> Vec<PathBuf> {
    let is_home_or_temporary = |directory: &Path| {
        std::env::home_dir().is_some_and(|home| home.starts_with(directory))
            || directory == std::env::temp_dir()
    };
    let mut ancestors =
        file.ancestors().skip(1).take_while(|directory| !is_home_or_temporary(directory));
    let modules_directory =
        ancestors.clone().filter(|directory| directory.ends_with("node_modules")).last();
    let project_directory = ancestors.clone().take(3).find(|directory| {
        ["package.json", "pyproject.toml"].iter().any(|name| directory.join(name).exists())
    });
    let mut paths = ancestors.next().map_or_default(list_installation_paths);
    paths.extend(modules_directory.or(project_directory).map(Path::to_owned));
    paths.push(file.to_owned());
    paths.retain(|path| path.exists());
    paths
}

fn is_script(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| SCRIPT_EXTENSIONS.iter().any(|known| extension == *known))
}

fn is_code(path: &Path) -> bool {
    is_script(path)
        || PACKAGE_ENTRY_NAMES.iter().any(|name| path.ends_with(name))
        || path.join("__init__.py").exists()
}

/// Adds `path` to `allowed_paths`. If it contains a denied path, adds its needed entries instead.
fn allow_unprotected_paths(
    path: &Path,
    denied_paths: &[PathBuf],
    is_needed: fn(&Path) -> bool,
    allowed_paths: &mut BTreeSet<PathBuf>,
) {
    let is_allowed = path.ancestors().any(|ancestor| allowed_paths.contains(ancestor));
    if is_allowed || denied_paths.iter().any(|denied| path.starts_with(denied)) {
        return;
    }
    if !denied_paths.iter().any(|denied| denied.starts_with(path)) {
        allowed_paths.insert(path.to_owned());
        return;
    }
    for child in list_directory(path) {
        // Landlock checks the target of a symlink, so the symlink needs no rule.
        if is_needed(&child) && !child.is_symlink() && !can_hold_secrets(&child, denied_paths) {
            allow_unprotected_paths(&child, denied_paths, is_needed, allowed_paths);
        }
    }
}

/// Matches dotfiles, `*.env`, and copies of a denied file, such as `gateway.toml~`.
fn can_hold_secrets(path: &Path, denied_paths: &[PathBuf]) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_dotfile = name.starts_with('.') && name != ".venv";
    let is_copy_of = |denied: &PathBuf| {
        denied.is_file() && path.to_string_lossy().starts_with(&*denied.to_string_lossy())
    };
    is_dotfile || name.ends_with(".env") || denied_paths.iter().any(is_copy_of)
}

/// Canonicalizes the longest prefix of `path` that exists.
fn resolve_symlinks(path: &Path) -> PathBuf {
    for prefix in path.ancestors() {
        if let Ok(resolved) = prefix.canonicalize()
            && let Ok(suffix) = path.strip_prefix(prefix)
        {
            return resolved.join(suffix).components().collect();
        }
    }
    path.to_owned()
}
