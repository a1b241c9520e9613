//! The settings of scripts.

use std::num::NonZeroUsize;

use gateway_base::time::Millis;
use serde::Deserialize;

/// The `[scripts]` table.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct ScriptLimits {
    /// `false` removes `mcp__router__run_script`.
    pub enabled: bool,
    /// The CPU time of one script. Waiting for a tool does not count.
    pub cpu_ms: Millis,
    /// The duration of one script, with its calls. Waiting for the user's input does not count.
    pub timeout_ms: Millis,
    /// The JavaScript heap of one script.
    pub max_memory_bytes: NonZeroUsize,
    /// Tool calls of one script.
    pub max_calls: NonZeroUsize,
    /// Tool calls of one script at once. Further calls wait.
    pub concurrent_calls: NonZeroUsize,
    /// Scripts of all users at once. Further scripts [wait](scripts.md#capacity).
    pub max_running: NonZeroUsize,
    /// Scripts of each user at once.
    pub max_running_per_user: NonZeroUsize,
}

impl Default for ScriptLimits {
    fn default() -> Self {
        let to_non_zero = |number| NonZeroUsize::new(number).expect("defaults are non-zero");
        Self {
            enabled: true,
            cpu_ms: Millis(5_000),
            timeout_ms: Millis(1_800_000),
            max_memory_bytes: to_non_zero(128 << 20),
            max_calls: to_non_zero(500),
            concurrent_calls: to_non_zero(16),
            max_running: to_non_zero(32),
            max_running_per_user: to_non_zero(4),
        }
    }
}

/// The `[scripts]` table, and what scripts need from the rest of the config.
#[derive(Clone, Debug)]
pub struct ScriptSettings {
    pub limits: ScriptLimits,
    /// The largest arguments of a call, and the largest return value.
    pub max_message_bytes: usize,
    /// Where the engine cannot be confined, only admins may run scripts.
    pub requires_sandbox: bool,
    /// The public name of the tool behind `tools.search`.
    pub search_tool_name: String,
    /// The public name of the tool behind `results.get`.
    pub read_result_tool_name: String,
}
