//! The settings of stored results.

use gateway_base::time::Millis;
use gateway_core::RawObject;
use serde::Deserialize;

const DEFAULT_MAX_TOKENS: usize = 8_000;

/// The `[results]` table.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct ResultSettings {
    /// A result with more text is stored and previewed. It is also the size of a page. 0 turns
    /// previews off.
    pub max_tokens: usize,
    /// How long a result is stored after its last read. A task's result expires with its task.
    pub ttl_ms: Millis,
    /// The size of all stored results.
    pub max_bytes: u64,
    /// The size of each user's stored results. The least recently read are deleted to stay below it.
    pub max_bytes_per_user: u64,
}

impl Default for ResultSettings {
    fn default() -> Self {
        Self {
            max_tokens: DEFAULT_MAX_TOKENS,
            ttl_ms: Millis(3_600_000),
            max_bytes: 8 << 30,
            max_bytes_per_user: 512 << 20,
        }
    }
}

impl ResultSettings {
    /// Results that were stored before previews were turned off can still be read.
    pub(super) fn get_page_tokens(&self) -> usize {
        if self.max_tokens == 0 { DEFAULT_MAX_TOKENS } else { self.max_tokens }
    }
}

/// The public names of the tools that previews and pages refer to.
#[derive(Clone, Debug)]
pub struct ResultToolNames {
    pub call_read_only: String,
    pub read_result: String,
    /// `None` if scripts are disabled.
    pub run_script: Option<String>,
}

impl ResultToolNames {
    /// The read tool is unlisted, so a model reaches it through the generic call tool.
    pub(super) fn format_read_instruction(&self, arguments: RawObject) -> String {
        let wrapper = RawObject::new()
            .with_member("name", self.read_result.as_str())
            .with_member("arguments", arguments);
        format!("To read more, call {} with {}", self.call_read_only, wrapper.to_json().as_text())
    }
}
