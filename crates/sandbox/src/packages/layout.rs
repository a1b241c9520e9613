//! What the gateway knows of the directory layouts of npm and uv.
//!
//! Data is kept without this knowledge: a layout that is not recognized is copied whole. With it,
//! dependencies can be shared, and data can follow a package to the path of its next version.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use cap_std::fs::Dir;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::tree::{WalkAction, list_names, open_file, walk_tree};

const NPX_ENVIRONMENT_GLOB: &str = "npm/_npx/*";
/// uv never modifies what it has put here: unpacked wheels, and the environments of `uvx`.
const UV_ARCHIVE_GLOB: &str = "uv/archive-v*/*";
const UV_SCRIPT_ENVIRONMENT_GLOB: &str = "uv/environments-v*/*";
const UV_INTERPRETER_GLOB: &str = "python/*";
/// uv deduplicates the files of wheels here while it unpacks them. Running them does not need it.
const UV_FILE_STORE_GLOB: &str = "uv/files-v*";
pub const BYTECODE_DIRECTORY: &str = "__pycache__";
/// What runners write for themselves, and recreate when it is missing.
#[rustfmt::skip]
const RUNNER_CACHE_GLOBS: &[&str] = &[
    "npm/_cacache", "npm/_logs", "npm/_update-notifier-last-checked",
    "npm/_npx/*/concurrency.lock", "npm/_npx/*/package.json", "npm/_npx/*/package-lock.json",
    "npm/_npx/*/node_modules/.package-lock.json",
    "uv/.lock", "uv/builds-v*", UV_FILE_STORE_GLOB, "uv/flat-index-v*", "uv/git-v*", "uv/interpreter-v*",
    "uv/sdists-v*", "uv/simple-v*", "uv/wheels-v*",
];

/// A directory into which a runner has installed a server and its dependencies.
#[derive(Clone, Deserialize, Serialize)]
pub struct PackageEnvironment {
    /// Relative to the cache directory.
    pub root: PathBuf,
    /// Its `node_modules` or `site-packages`, relative to the cache directory.
    pub modules_directory: PathBuf,
    /// The packages that are not dependencies, relative to `modules_directory`.
    pub server_packages: BTreeSet<PathBuf>,
    /// Whether the server wrote to a dependency in the download run.
    pub writes_dependencies: bool,
    /// When the runner finished. Anything newer was written by the server.
    installed_at: SystemTime,
}

pub fn find_environments(cache: &Dir) -> Vec<PackageEnvironment> {
    let npx_roots = find_directories(cache, NPX_ENVIRONMENT_GLOB);
    let uv_roots =
        [UV_ARCHIVE_GLOB, UV_SCRIPT_ENVIRONMENT_GLOB].map(|glob| find_directories(cache, glob));
    let npx = npx_roots.iter().filter_map(|root| read_npx_environment(cache, root));
    let uv = uv_roots.iter().flatten().filter_map(|root| read_python_environment(cache, root));
    npx.chain(uv).collect()
}

/// uv needs no such check, because it renames an environment into place.
pub fn has_partial_npx_install(cache: &Dir) -> bool {
    let roots = find_directories(cache, NPX_ENVIRONMENT_GLOB);
    roots.iter().any(|root| read_npx_environment(cache, root).is_none())
}

/// Whether `path` is, or is inside, a cache that holds none of a server's data.
pub fn is_runner_cache(path: &Path) -> bool {
    let is_bytecode = path.extension().is_some_and(|extension| extension == "pyc")
        && path.parent().is_some_and(|parent| parent.ends_with(BYTECODE_DIRECTORY));
    is_bytecode || RUNNER_CACHE_GLOBS.iter().any(|glob| starts_with_glob(path, glob))
}

/// Whether `path` is a directory that uv downloaded or built, and does not modify.
pub fn is_immutable_directory(path: &Path) -> bool {
    let is_hidden = path.file_name().is_some_and(|name| name.to_string_lossy().starts_with('.'));
    !is_hidden && [UV_ARCHIVE_GLOB, UV_INTERPRETER_GLOB].iter().any(|glob| matches_glob(path, glob))
}

pub fn is_uv_file_store(path: &Path) -> bool {
    matches_glob(path, UV_FILE_STORE_GLOB)
}

impl PackageEnvironment {
    pub fn is_npx(&self) -> bool {
        matches_glob(&self.root, NPX_ENVIRONMENT_GLOB)
    }

    /// Whether `path`, relative to the cache directory, is or is inside a dependency.
    pub fn is_dependency(&self, path: &Path) -> bool {
        let Ok(path) = path.strip_prefix(&self.modules_directory) else { return false };
        let overlaps = |package: &PathBuf| path.starts_with(package) || package.starts_with(path);
        !path.as_os_str().is_empty()
            && !path.starts_with(".bin")
            && !self.server_packages.iter().any(overlaps)
    }

    /// Removes what the server created in the download run, such as a generated key, so that
    /// instances do not share it. Returns the files that it modified, which cannot be restored.
    pub fn remove_server_state(&mut self, cache: &Dir) -> io::Result<Vec<PathBuf>> {
        let mut modified_files = Vec::new();
        let installed_at = cap_std::time::SystemTime::from_std(self.installed_at);
        walk_tree(&cache.open_dir(&self.root)?, &mut |entry| {
            let path = self.root.join(&entry.path);
            if entry.name == BYTECODE_DIRECTORY || is_runner_cache(&path) {
                return Ok(WalkAction::Skip);
            }
            let is_created = entry.metadata.created().is_ok_and(|time| time > installed_at);
            let is_modified = entry.metadata.modified()? > installed_at;
            // A modified directory reveals a temporary file, unless Python cached bytecode in it.
            let has_bytecode = || cache.exists(path.join(BYTECODE_DIRECTORY));
            if !is_created && (!is_modified || has_bytecode()) {
                return Ok(WalkAction::Visit);
            }
            self.writes_dependencies |= self.is_dependency(&path);
            match (is_created, entry.metadata.is_dir()) {
                (true, true) => entry.parent.remove_dir_all(&entry.name)?,
                (true, false) => entry.parent.remove_file(&entry.name)?,
                (false, true) => return Ok(WalkAction::Visit),
                (false, false) => modified_files.push(path),
            }
            Ok(WalkAction::Skip)
        })?;
        Ok(modified_files)
    }
}

/// `None` unless the install is complete.
fn read_npx_environment(cache: &Dir, root: &Path) -> Option<PackageEnvironment> {
    #[derive(Deserialize)]
    struct PackageJson {
        dependencies: BTreeMap<PathBuf, String>,
    }
    let package: PackageJson =
        serde_json::from_str(&read_text(cache, &root.join("package.json"))?).ok()?;
    // npm writes these after it has unpacked everything and run the install scripts.
    let lock_file = ["package-lock.json", "node_modules/.package-lock.json"]
        .iter()
        .find_map(|name| cache.symlink_metadata(root.join(name)).ok())?;
    Some(PackageEnvironment {
        root: root.to_owned(),
        modules_directory: root.join("node_modules"),
        server_packages: package.dependencies.into_keys().collect(),
        writes_dependencies: false,
        installed_at: lock_file.created().or_else(|_| lock_file.modified()).ok()?.into_std(),
    })
}

/// The server's packages are the distributions that no other distribution requires.
fn read_python_environment(cache: &Dir, root: &Path) -> Option<PackageEnvironment> {
    cache.symlink_metadata(root.join("pyvenv.cfg")).ok()?;
    let modules_directory = find_directories(cache, root.join("lib/*/site-packages")).pop()?;
    let distributions = find_directories(cache, modules_directory.join("*.dist-info"));
    let get_name = |distribution: &Path| {
        let directory_name = distribution.file_name().unwrap_or_default().to_string_lossy();
        parse_distribution_name(directory_name.split('-').next().unwrap_or_default())
    };
    let mut required_names = BTreeSet::new();
    for distribution in &distributions {
        let metadata = read_text(cache, &distribution.join("METADATA"))?;
        let requirements = metadata.lines().filter_map(|line| line.strip_prefix("Requires-Dist:"));
        // An extra may require other extras of its own distribution.
        let distribution_name = get_name(distribution);
        required_names.extend(
            requirements.map(parse_distribution_name).filter(|name| *name != distribution_name),
        );
    }
    let mut server_packages = BTreeSet::new();
    let mut installed_at = None;
    for distribution in &distributions {
        // The list of a distribution's files, which uv writes after the files themselves.
        let record = distribution.join("RECORD");
        installed_at = installed_at.max(cache.metadata(&record).ok()?.modified().ok());
        if !required_names.contains(&get_name(distribution)) {
            let files = read_text(cache, &record)?;
            let names = files.lines().filter_map(|line| line.split(['/', ',']).next());
            let names = names.filter(|name| !["", ".."].contains(name));
            server_packages.extend(names.map(PathBuf::from));
        }
    }
    Some(PackageEnvironment {
        root: root.to_owned(),
        modules_directory,
        server_packages,
        writes_dependencies: false,
        installed_at: installed_at?.into_std(),
    })
}

/// The normalized name at the start of a requirement such as `Foo.Bar[cli]>=1`.
fn parse_distribution_name(requirement: &str) -> String {
    let is_name_character =
        |character: &char| character.is_ascii_alphanumeric() || "-_.".contains(*character);
    let name: String = requirement.trim().chars().take_while(is_name_character).collect();
    name.to_lowercase().replace(['-', '.'], "_")
}

/// Reads at most 16 MiB.
pub fn read_text(cache: &Dir, path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    io::copy(&mut io::Read::take(open_file(cache, path).ok()?, 16 << 20), &mut bytes).ok()?;
    Some(String::from_utf8_lossy_owned(bytes))
}

/// The directories, not symlinks, that match `glob`. A `*` matches within one component.
fn find_directories(cache: &Dir, glob: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut matches = vec![PathBuf::new()];
    for component in glob.as_ref() {
        let pattern = WildMatch::new(&component.to_string_lossy());
        let find_children = |parent: &PathBuf| {
            let names = cache
                .open_dir(Path::new(".").join(parent))
                .and_then(|directory| list_names(&directory));
            let mut names = names.unwrap_or_default();
            names.retain(|name| pattern.matches(&name.to_string_lossy()));
            names.iter().map(|name| parent.join(name)).collect::<Vec<_>>()
        };
        matches = matches.iter().flat_map(find_children).collect();
        matches.retain(|path| cache.symlink_metadata(path).is_ok_and(|metadata| metadata.is_dir()));
    }
    matches
}

fn matches_glob(path: &Path, glob: &str) -> bool {
    path.iter().count() == glob.split('/').count() && starts_with_glob(path, glob)
}

/// A `*` may only end a component of `glob`.
fn starts_with_glob(path: &Path, glob: &str) -> bool {
    let mut names = path.iter().map(|name| name.as_encoded_bytes());
    glob.split('/').all(|pattern| {
        names.next().is_some_and(|name| match pattern.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix.as_bytes()),
            None => name == pattern.as_bytes(),
        })
    })
}
