//! Computes embeddings with an endpoint, or with a model that is downloaded and loaded on first
//! use.

mod endpoint;
mod files;
mod model;
mod pool;

use std::sync::Arc;

pub use endpoint::EndpointSettings;
pub use files::{ModelFiles, ModelName};
use gateway_base::{compute_sha256_hex, run_blocking};
use gateway_scheduler::{Resource, acquire_permit};
use gateway_store::Store;
pub use model::{EmbeddingModel, InferenceRuntime};
use tokio::sync::{Mutex, OnceCell};

use self::{endpoint::EmbeddingEndpoint, pool::ModelPool};
use crate::{
    cache::TtlCache, query::replace_literals, scoring::compute_normalized_sum, settings::Settings,
    terms::remove_stop_words,
};

/// The model reads 128 word pieces, which this many characters always cover in practice.
const MAX_INPUT_CHARS: usize = 2000;
/// Above this ratio of unknown word pieces, the model does not support the query's language.
const MAX_UNKNOWN_TOKEN_RATIO: f32 = 0.2;

pub(crate) fn truncate_input(text: &str) -> &str {
    text.char_indices().nth(MAX_INPUT_CHARS).map_or(text, |(end, _)| &text[..end])
}

#[derive(Clone, Debug, PartialEq)]
pub enum ModelSource {
    Local(ModelFiles),
    Endpoint(EndpointSettings),
}

pub(crate) struct Embedder {
    backend: EmbeddingBackend,
    pub store: Store,
    model_id: OnceCell<String>,
    query_cache: TtlCache<Option<Arc<[f32]>>>,
    last_error: parking_lot::Mutex<Option<String>>,
}

enum EmbeddingBackend {
    Local { files: ModelFiles, fetching: Mutex<()>, pool: ModelPool },
    Endpoint(EmbeddingEndpoint),
}

impl Embedder {
    pub fn new(source: ModelSource, store: Store, tuning: &Settings) -> Self {
        let backend = match source {
            ModelSource::Local(files) => EmbeddingBackend::Local {
                files,
                fetching: Mutex::default(),
                pool: ModelPool::default(),
            },
            ModelSource::Endpoint(settings) => {
                EmbeddingBackend::Endpoint(EmbeddingEndpoint::new(settings, tuning.batching))
            }
        };
        Self {
            backend,
            store,
            model_id: OnceCell::new(),
            query_cache: TtlCache::new(tuning.caching),
            last_error: Default::default(),
        }
    }

    /// The reason that embedding is currently unavailable.
    pub fn get_unavailable_reason(&self) -> Option<String> {
        // Every search asks, and must not wait for the file system once the model has been read.
        let is_missing = match &self.backend {
            EmbeddingBackend::Local { files, .. } if !self.model_id.initialized() => {
                files.find_missing_file().is_some()
            }
            _ => false,
        };
        self.last_error
            .lock()
            .clone()
            .or_else(|| is_missing.then(|| "the embedding model is not downloaded yet".into()))
    }

    pub async fn fetch_model(&self) -> Result<(), String> {
        let EmbeddingBackend::Local { files, fetching, .. } = &self.backend else { return Ok(()) };
        let _guard = fetching.lock().await;
        self.record_result(
            files
                .download_if_missing()
                .await
                .map_err(|error| format!("the embedding model could not be fetched: {error:#}")),
        )
    }

    /// Stored with each vector, so that the vectors of two models are never compared.
    pub async fn get_model_id(&self) -> Option<&str> {
        let compute_model_id = async || match &self.backend {
            EmbeddingBackend::Local { files, .. } => {
                let weights = files.get_directory().join(files::WEIGHTS_PATH);
                run_blocking(|| std::fs::read(weights).map(compute_sha256_hex)).await
            }
            EmbeddingBackend::Endpoint(endpoint) => Ok(endpoint.compute_model_id()),
        };
        self.model_id.get_or_try_init(compute_model_id).await.ok().map(String::as_str)
    }

    /// A unit vector for each text, or `None` for a text that the model rejects.
    pub async fn embed_texts(&self, texts: &[&str]) -> Result<Vec<Option<Vec<f32>>>, String> {
        let (files, pool) = match &self.backend {
            EmbeddingBackend::Local { files, pool, .. } => (files, pool),
            EmbeddingBackend::Endpoint(endpoint) => {
                let vectors = endpoint.embed_texts(texts).await;
                return self.record_result(
                    vectors.map_err(|reason| format!("the embeddings endpoint failed: {reason}")),
                );
            }
        };
        let mut vectors = Vec::new();
        for text in texts.iter().map(|text| (*text).to_owned()) {
            let lease = pool.lease_for_indexing().await;
            let vector = lease.run(files.get_directory(), move |model| model.embed_text(&text));
            vectors.push(Some(self.record_model_result(vector.await)?));
        }
        Ok(vectors)
    }

    /// `None` for a query in a language that the model does not support.
    pub async fn embed_query(&self, query: &str) -> Result<Option<Arc<[f32]>>, String> {
        let query = truncate_input(query);
        if let Some(known) = self.query_cache.get(query) {
            return Ok(known);
        }
        // Filler words such as "please" shift a sentence's vector away from its subject.
        let keywords_text = remove_stop_words(&replace_literals(query));
        let mut texts = vec![query.to_owned()];
        if !keywords_text.is_empty() && keywords_text != query {
            texts.push(keywords_text);
        }
        let Some(vectors) = self.embed_query_texts(texts).await? else { return Ok(None) };
        let vector = compute_normalized_sum(vectors.iter().map(|vector| (1.0, &vector[..])))
            .ok_or("the model gave no usable vector")?;
        let vector = Some(Arc::from(vector));
        self.query_cache.insert(query, vector.clone());
        Ok(vector)
    }

    /// `None` if a local model does not support the language of the first text.
    async fn embed_query_texts(&self, texts: Vec<String>) -> Result<Option<Vec<Vec<f32>>>, String> {
        let EmbeddingBackend::Local { files, pool, .. } = &self.backend else {
            let texts: Vec<_> = texts.iter().map(String::as_str).collect();
            return Ok(Some(self.embed_texts(&texts).await?.into_iter().flatten().collect()));
        };
        let permit = acquire_permit(Resource::Embeddings).await;
        let vectors = pool.lease_for_query().await.run(files.get_directory(), move |model| {
            // A cancelled query keeps its user's turn for as long as it occupies the model.
            let _permit = permit;
            if model.compute_unknown_token_ratio(&texts[0])? > MAX_UNKNOWN_TOKEN_RATIO {
                return Ok(None);
            }
            texts.iter().map(|text| model.embed_text(text)).collect::<Result<_, _>>().map(Some)
        });
        self.record_model_result(vectors.await)
    }

    fn record_model_result<T>(&self, result: anyhow::Result<T>) -> Result<T, String> {
        self.record_result(
            result.map_err(|error| format!("the embedding model could not be run: {error:#}")),
        )
    }

    fn record_result<T>(&self, result: Result<T, String>) -> Result<T, String> {
        *self.last_error.lock() = result.as_ref().err().cloned();
        result
    }
}
