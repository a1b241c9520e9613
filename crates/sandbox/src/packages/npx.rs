//! Running an installed npm package without `npx`.
//!
//! `npx` would replace the symlinks to shared dependencies with a new install. It also doubles the
//! start time, and stays in memory as the server's parent.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use cap_std::fs::Dir;
use gateway_base::Secret;
use serde::{Deserialize, Serialize};

use super::layout::{PackageEnvironment, read_text};
use crate::ProgramSpec;

/// The program that `npx` runs for a server's `args`.
#[derive(Deserialize, Serialize)]
pub struct DirectCommand {
    /// In `node_modules/.bin`.
    pub program: PathBuf,
    /// How many of `args` are for `npx`. The rest are for `program`.
    pub runner_arg_count: usize,
}

#[derive(Debug, PartialEq)]
struct NpxArguments<'a> {
    /// Set if `--package` names the package. Otherwise the package decides.
    program_name: Option<&'a str>,
    runner_arg_count: usize,
}

impl DirectCommand {
    /// `None` if there is any doubt about what `npx` would do.
    pub(super) fn find(
        spec: &ProgramSpec,
        cache: &Dir,
        environments: &[PackageEnvironment],
    ) -> Option<Self> {
        let [environment] = environments else { return None };
        if !spec.has_command("npx") || !environment.is_npx() {
            return None;
        }
        let args: Vec<_> = spec.args.iter().map(Secret::expose).collect();
        let NpxArguments { program_name, runner_arg_count } = parse_arguments(&args)?;
        let name = match program_name {
            Some(name) => name.to_owned(),
            None => find_default_program(cache, environment)?,
        };
        let program = environment.modules_directory.join(".bin").join(name);
        cache.is_file(&program).then_some(Self { program, runner_arg_count })
    }

    /// Makes `program` absolute.
    pub(super) fn resolve(self, cache_directory: &Path) -> Self {
        Self { program: cache_directory.join(self.program), ..self }
    }
}

/// `None` for an option that may change how the program runs.
fn parse_arguments<'a>(args: &[&'a str]) -> Option<NpxArguments<'a>> {
    let mut has_package_option = false;
    let mut args = args.iter().copied().enumerate();
    loop {
        let (index, arg) = args.next()?;
        match arg {
            "-y" | "--yes" | "-q" | "--quiet" | "--silent" | "--" => {}
            "-p" | "--package" => {
                has_package_option = true;
                args.next()?;
            }
            _ if arg.starts_with("--package=") => has_package_option = true,
            _ if arg.starts_with('-') => return None,
            _ => {
                let program_name = has_package_option.then_some(arg);
                return Some(NpxArguments { program_name, runner_arg_count: index + 1 });
            }
        }
    }
}

/// The package's only program, or else the one that has the package's name.
fn find_default_program(cache: &Dir, environment: &PackageEnvironment) -> Option<String> {
    #[derive(Deserialize)]
    struct PackageJson {
        name: String,
        bin: serde_json::Value,
    }
    let directory = environment.modules_directory.join(environment.server_packages.first()?);
    let package: PackageJson =
        serde_json::from_str(&read_text(cache, &directory.join("package.json"))?).ok()?;
    // A `bin` that is a string has the package's name.
    let programs: BTreeMap<String, String> =
        serde_json::from_value(package.bin).unwrap_or_default();
    if programs.values().collect::<BTreeSet<_>>().len() == 1 {
        return programs.into_keys().next();
    }
    package.name.rsplit('/').next().map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parser_rejects_options_that_affect_program() {
        for (command_line, expected) in [
            ("server", Some((None, 1))),
            ("-y @scope/server@1 --port 1 -y", Some((None, 2))),
            ("--yes -- server", Some((None, 3))),
            ("-p a --package=b program argument", Some((Some("program"), 4))),
            ("--node-options=--inspect server", None),
            ("-c server", None),
            ("-y -p", None),
            ("-y", None),
        ] {
            let args: Vec<_> = command_line.split(' ').collect();
            let actual =
                parse_arguments(&args).map(|parsed| (parsed.program_name, parsed.runner_arg_count));
            assert_eq!(actual, expected, "{command_line}");
        }
    }
}
