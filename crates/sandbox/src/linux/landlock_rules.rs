//! Enforces [`FilesystemRules`] with Landlock.

use std::io;

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetError, Scope, path_beneath_rules,
};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::FilesystemRules;

/// Linux 5.19. With ABI 1, a process cannot move a file between directories, which npm needs.
const MIN_LANDLOCK_ABI: ABI = ABI::V2;
/// Features of this ABI that the kernel lacks are skipped.
const MAX_LANDLOCK_ABI: ABI = ABI::V9;
const DEVICE_PATHS: [&str; 5] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

fn build_required_ruleset() -> Result<Ruleset, RulesetError> {
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(MIN_LANDLOCK_ABI))
}

pub fn is_landlock_supported() -> bool {
    build_required_ruleset().and_then(Ruleset::create).is_ok()
}

pub fn restrict_current_thread(rules: &FilesystemRules) -> io::Result<()> {
    apply_ruleset(rules).map_err(io::Error::other)
}

fn apply_ruleset(rules: &FilesystemRules) -> Result<(), RulesetError> {
    // A device node in a writable directory would give access to the whole disk.
    let write_access =
        AccessFs::from_all(MAX_LANDLOCK_ABI) & !(AccessFs::MakeBlock | AccessFs::MakeChar);
    // A browser's sandbox writes its UID map here. Root could also change kernel parameters.
    let proc_directory = (!rustix::process::geteuid().is_root()).then_some("/proc");
    build_required_ruleset()?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(MAX_LANDLOCK_ABI))?
        .scope(Scope::from_all(MAX_LANDLOCK_ABI))?
        .create()?
        .add_rules(path_beneath_rules(
            rules.system.iter().chain(&rules.read),
            AccessFs::from_read(MAX_LANDLOCK_ABI),
        ))?
        // The broker opens the files in it.
        .add_rules(path_beneath_rules(["/proc"], AccessFs::ReadDir))?
        .add_rules(path_beneath_rules(&rules.write, write_access))?
        .add_rules(path_beneath_rules(DEVICE_PATHS, AccessFs::from_file(MAX_LANDLOCK_ABI)))?
        .add_rules(path_beneath_rules(proc_directory, AccessFs::WriteFile | AccessFs::Truncate))?
        .restrict_self()
        .map(drop)
}

/// Capabilities bypass Landlock, for example to read the memory of other processes. Only
/// `DAC_OVERRIDE` is retained, which affects just the files that Landlock allows.
pub fn drop_capabilities() -> io::Result<()> {
    let mut sets = capabilities(None)?;
    sets.effective &= CapabilitySet::DAC_OVERRIDE;
    sets.permitted &= CapabilitySet::DAC_OVERRIDE;
    sets.inheritable &= CapabilitySet::DAC_OVERRIDE;
    Ok(set_capabilities(None, sets)?)
}
