//! What a caller sees: the listed tools, their public names, and the target of a name or a search.
//! It is independent of transports and of the ranking algorithm.

mod activation;
mod argument_errors;
mod arguments;
mod context;
mod costs;
mod exposure;
mod items;
#[cfg(test)]
mod lifecycle_tests;
mod list_watcher;
mod listing;
mod meta_tools;
mod names;
mod resolver;
mod return_types;
mod search;
mod search_response;
mod signature;
pub mod tokens;
mod unresolved;
mod uris;

use std::sync::Arc;

use gateway_core::{
    BuiltinToolProvider, Caller, RawObject, ResultShapeProvider, catalog::CatalogView,
    ranking::Ranker, registry::Registry,
};

pub use crate::{
    activation::ActivationSessions,
    argument_errors::ArgumentErrorLayer,
    context::LazySettings,
    costs::{SampleRequest, TaskCost},
    exposure::Exposure,
    items::{ItemRequest, ItemRouter, build_empty_completion},
    list_watcher::ListWatcher,
    listing::{ToolLister, count_definition_bytes, list_all_tools},
    names::{NameTable, NamingScheme},
    resolver::{CallResolver, ParamsValidator, ToolLookup},
    search::{SearchError, SearchRequest, SearchResult},
    uris::UriRewriteLayer,
};
use crate::{
    context::LazyContext, costs::CostEstimator, meta_tools::MetaTools, search::ToolSearch,
};

/// Wires the crate's components, each of which has one job.
pub struct LazyLayer {
    pub resolver: CallResolver,
    pub lister: ToolLister,
    pub items: ItemRouter,
    pub sessions: Arc<ActivationSessions>,
    search: ToolSearch,
    context: Arc<LazyContext>,
}

impl LazyLayer {
    pub fn new(
        settings: LazySettings,
        registry: Arc<Registry>,
        ranker: Arc<dyn Ranker>,
        tool_providers: &[Arc<dyn BuiltinToolProvider>],
    ) -> Arc<Self> {
        let context = Arc::new(LazyContext::new(settings, registry, tool_providers));
        let sessions = Arc::new(ActivationSessions::new(context.clone()));
        let search = ToolSearch { context: context.clone(), ranker };
        let meta_tools = Arc::new(MetaTools {
            context: context.clone(),
            sessions: sessions.clone(),
            search: search.clone(),
        });
        Arc::new(Self {
            resolver: CallResolver {
                context: context.clone(),
                sessions: sessions.clone(),
                meta_tools,
            },
            lister: ToolLister { context: context.clone(), sessions: sessions.clone() },
            items: ItemRouter { context: context.clone() },
            sessions,
            search,
            context,
        })
    }

    pub fn bind_result_shapes(&self, result_shapes: Arc<dyn ResultShapeProvider>) {
        self.context.result_shapes.get_or_init(|| result_shapes);
    }

    /// Call this before reconfiguring the registry, whose new snapshot wakes the list watchers.
    pub fn reconfigure(&self, settings: LazySettings) {
        self.context.settings.store(Arc::new(settings));
    }

    pub fn get_name_table(&self, view: &CatalogView) -> Arc<NameTable> {
        self.context.get_name_table(view)
    }

    pub fn list_tools(
        &self,
        view: &CatalogView,
        caller: &Caller,
        exposure: &Exposure,
    ) -> Vec<RawObject> {
        self.lister.list_tools(view, caller, exposure)
    }

    /// Estimates the bytes of tool definitions that `search` omits from each model request.
    pub fn estimate_saved_bytes(&self, caller: &Caller) -> usize {
        self.lister.estimate_saved_bytes(caller)
    }

    pub async fn search_tools(
        &self,
        view: &CatalogView,
        request: &SearchRequest,
    ) -> Result<SearchResult, SearchError> {
        self.search.search_tools(view, request).await
    }

    /// Returns the text that the search tool returns for `result`.
    pub async fn render_search_response(&self, view: &CatalogView, result: SearchResult) -> String {
        search_response::render_search_response(&self.context, view, result).await
    }

    pub async fn compute_task_costs(
        &self,
        view: &CatalogView,
        caller: &Caller,
        requests: &[SampleRequest],
    ) -> Result<Vec<TaskCost>, SearchError> {
        let estimator = CostEstimator { lister: &self.lister, search: &self.search, view, caller };
        estimator.compute_task_costs(requests).await
    }
}
