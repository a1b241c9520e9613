//! Example requests: what a person would say when they need a tool. They are only indexed, and
//! never shown to a model.

mod generator;
mod matching;
mod shipped;

use gateway_core::permissions::AccessPattern;
pub use generator::GeneratorSettings;
pub(crate) use generator::{GenerationError, compute_definition_hash};
pub(crate) use matching::match_shipped_tools;

/// The limits of one tool's configured examples.
pub const MAX_EXAMPLES_PER_TOOL: usize = 32;
pub const MAX_EXAMPLE_CHARS: usize = 300;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExampleSettings {
    /// Tools that get no shipped examples.
    pub excluded_tools: Vec<AccessPattern>,
    pub generator: Option<GeneratorSettings>,
}
