//! The state that all components of the crate read.

use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use dashmap::DashMap;
use gateway_base::{FastHashBuilder, time::Millis};
use gateway_core::{
    BuiltinTool, BuiltinToolProvider, ResultShapeProvider, catalog::CatalogView,
    permissions::AccessPattern, registry::Registry,
};

use crate::names::{NameTable, NamingScheme};

#[derive(Clone, Debug, PartialEq)]
pub struct LazySettings {
    pub naming: NamingScheme,
    /// Beyond this many tokens, the remaining tools of a search response have no signature.
    pub token_budget: usize,
    /// Tools that are always listed.
    pub pinned_tools: Vec<AccessPattern>,
    /// `async.promote_after_ms`.
    pub promotion_delay: Millis,
    /// Whether large results become previews.
    pub has_previews: bool,
    pub turn_idle_timeout: Millis,
    pub session_idle_timeout: Millis,
    /// Counts only sessions that hold a lease.
    pub max_sessions_per_user: usize,
}

pub struct LazyContext {
    pub registry: Arc<Registry>,
    pub settings: ArcSwap<LazySettings>,
    pub builtin_tools: Vec<(BuiltinTool, Arc<dyn BuiltinToolProvider>)>,
    pub result_shapes: OnceLock<Arc<dyn ResultShapeProvider>>,
    /// Keyed by the snapshot's address. A user with per-user catalogs has a separate snapshot.
    name_tables: DashMap<usize, Arc<NameTable>, FastHashBuilder>,
}

impl LazyContext {
    pub fn new(
        settings: LazySettings,
        registry: Arc<Registry>,
        tool_providers: &[Arc<dyn BuiltinToolProvider>],
    ) -> Self {
        let builtin_tools = tool_providers
            .iter()
            .flat_map(|provider| {
                provider.list_tools().into_iter().map(|tool| (tool, provider.clone()))
            })
            .collect();
        let settings = ArcSwap::from_pointee(settings);
        Self {
            registry,
            settings,
            builtin_tools,
            result_shapes: OnceLock::new(),
            name_tables: DashMap::default(),
        }
    }

    /// Whether [`Self::get_name_table`] would have to read every tool of the snapshot.
    pub fn is_name_table_missing(&self, view: &CatalogView) -> bool {
        !self.name_tables.contains_key(&Arc::as_ptr(view.snapshot()).addr())
    }

    /// Returns the name table of the view's snapshot, which is built on first use.
    pub fn get_name_table(&self, view: &CatalogView) -> Arc<NameTable> {
        let key = Arc::as_ptr(view.snapshot()).addr();
        let settings = self.settings.load();
        if let Some(names) = self.name_tables.get(&key)
            && names.naming == settings.naming
        {
            return names.clone();
        }
        let mut names = NameTable::new(view.snapshot(), settings.naming.clone());
        let builtin_tools = self.builtin_tools.iter();
        names.builtin_names =
            builtin_tools.map(|(tool, _)| settings.naming.format_builtin_name(tool.name)).collect();
        let names = Arc::new(names);
        self.name_tables.retain(|_, names| names.is_in_use());
        self.name_tables.insert(key, names.clone());
        names
    }
}
