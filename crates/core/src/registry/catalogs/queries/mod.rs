//! The registry's tables: catalogs, known tools and baselines.

mod catalogs;
mod format_1;
mod known_tools;

pub use catalogs::CatalogQueries;
pub(crate) use format_1::FingerprintMigration;
pub use known_tools::{KnownTool, KnownToolQueries, ToolChange};
