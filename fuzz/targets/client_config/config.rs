//! The real `VariableExpander`, with stubs for the `config` modules that it imports.

#[path = "../../../crates/gateway-bin/src/config/diagnostics.rs"]
mod diagnostics;
#[path = "../../../crates/gateway-bin/src/config/expand.rs"]
pub mod expand;

pub mod load {
    pub type EnvironmentVariables = std::collections::BTreeMap<String, String>;

    pub fn read_text(_: &std::path::Path) -> std::io::Result<String> {
        Ok("from a file\n".into())
    }
}

mod resolve {
    use std::path::{Path, PathBuf};

    pub fn resolve_path(config_dir: &Path, path: &Path) -> PathBuf {
        config_dir.join(path)
    }
}
