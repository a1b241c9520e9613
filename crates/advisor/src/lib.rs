//! Hybrid search over tools and over servers that could be installed: BM25F for the words of a
//! query, and embeddings for its meaning. It knows nothing of sessions or processes.

mod cache;
pub mod embedding;
pub mod examples;
mod http_json;
mod lexical;
mod passages;
mod queries;
mod query;
mod scoring;
pub mod servers;
pub mod settings;
mod terms;
mod tools;

use std::sync::Arc;

use arc_swap::ArcSwap;
use gateway_store::Store;
use tokio::sync::Notify;

pub use crate::queries::{SearchFeedback, SearchFeedbackQueries, VectorQueries};
use crate::{
    embedding::{Embedder, ModelSource},
    examples::ExampleSettings,
    servers::ServerFinder,
    tools::{FeedbackState, GenerationState, ToolIndex},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AdvisorSettings {
    /// With `None`, search is by keywords only.
    pub model: Option<ModelSource>,
    pub learning: bool,
    pub examples: ExampleSettings,
    pub servers: settings::Settings,
}

pub struct Advisor {
    engine: ArcSwap<AdvisorEngine>,
    store: Store,
    /// Tells the indexer that there are tools without vectors.
    indexing_requested: Notify,
    /// Tells the example generator that the index has changed.
    generation_requested: Notify,
}

/// The state that depends on the settings. It is replaced as a whole, so the vectors of two models
/// are never compared.
struct AdvisorEngine {
    settings: AdvisorSettings,
    embedder: Option<Arc<Embedder>>,
    index: Arc<ToolIndex>,
    feedback: FeedbackState,
    generation: Arc<GenerationState>,
    finder: Arc<ServerFinder>,
}

impl Advisor {
    pub fn new(settings: AdvisorSettings, store: Store) -> Arc<Self> {
        Arc::new(Self {
            engine: ArcSwap::from_pointee(AdvisorEngine::new(settings, &store)),
            store,
            indexing_requested: Notify::new(),
            generation_requested: Notify::new(),
        })
    }

    pub fn reconfigure(&self, settings: AdvisorSettings) {
        if self.engine.load().settings != settings {
            self.engine.store(Arc::new(AdvisorEngine::new(settings, &self.store)));
            self.indexing_requested.notify_one();
        }
    }

    pub fn get_server_finder(&self) -> Arc<ServerFinder> {
        self.engine.load().finder.clone()
    }
}

impl AdvisorEngine {
    fn new(settings: AdvisorSettings, store: &Store) -> Self {
        let embedder = settings
            .model
            .clone()
            .map(|model| Arc::new(Embedder::new(model, store.clone(), &settings.servers)));
        let finder = Arc::new(ServerFinder::new(settings.servers.clone(), embedder.clone()));
        Self {
            index: Arc::new(ToolIndex::new(settings.examples.clone())),
            settings,
            embedder,
            generation: Arc::default(),
            feedback: FeedbackState::default(),
            finder,
        }
    }
}
