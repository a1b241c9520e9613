//! Catalogs as callers see them: with the operator's overrides, and filtered by permissions.

mod effective;
mod view;

pub(crate) use effective::{build_connect_placeholder, build_effective_catalog};
pub use gateway_protocol::catalog::{Catalog, CatalogItem, CatalogItemKind, Tool, ToolSource};
pub use view::{CatalogSnapshot, CatalogView, ServerCatalogEntry, ToolTarget};
