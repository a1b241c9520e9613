//! A client for an OpenAI-compatible embeddings endpoint.

use gateway_base::{Secret, compute_sha256_hex};
use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use crate::{http_json, scoring::compute_normalized_sum, settings::Batching};

/// The `[search.endpoint]` table.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct EndpointSettings {
    /// The API's base, such as `https://api.example.com/v1`.
    pub url: Option<url::Url>,
    /// The service's name for the model.
    pub model: String,
    /// Sent as a bearer token.
    pub api_key: Option<Secret>,
    /// The vector length to request. It is sent only if set, because many services reject it.
    pub dimensions: Option<u32>,
}

pub struct EmbeddingEndpoint {
    settings: EndpointSettings,
    batching: Batching,
}

#[derive(Deserialize)]
struct EmbeddingsResponse {
    data: Vec<Embedding>,
}

#[derive(Deserialize)]
struct Embedding {
    index: Option<usize>,
    embedding: Option<Vec<f32>>,
}

impl EmbeddingEndpoint {
    pub fn new(settings: EndpointSettings, batching: Batching) -> Self {
        Self { settings, batching }
    }

    pub fn compute_model_id(&self) -> String {
        compute_sha256_hex(
            json!([self.settings.url, self.settings.model, self.settings.dimensions]).to_string(),
        )
    }

    /// A rejected batch is retried one text at a time, since a single text may be the cause.
    pub async fn embed_texts(&self, texts: &[&str]) -> Result<Vec<Option<Vec<f32>>>, String> {
        let mut vectors = Vec::new();
        let mut last_rejection = None;
        for batch in
            texts.chunks(if self.batching.enabled { self.batching.batch_size.get() } else { 1 })
        {
            match self.request_embeddings(batch).await {
                Ok(embedded) => vectors.extend(embedded),
                Err(error) if !matches!(error.status, Some(400 | 413 | 422 | 500)) => {
                    return Err(error.into());
                }
                Err(_) => {
                    for text in batch {
                        let single_text_results = self
                            .request_embeddings(&[text])
                            .await
                            .map_err(|error| last_rejection = Some(error.into()));
                        vectors.push(
                            single_text_results.ok().and_then(|mut single| single.pop().flatten()),
                        );
                    }
                }
            }
        }
        // If every text fails, the endpoint is at fault.
        if vectors.iter().all(Option::is_none) && !texts.is_empty() {
            return Err(last_rejection.unwrap_or_else(|| "it gave only empty vectors".into()));
        }
        Ok(vectors)
    }

    async fn request_embeddings(
        &self,
        texts: &[&str],
    ) -> Result<Vec<Option<Vec<f32>>>, http_json::JsonRequestError> {
        let EndpointSettings { url, model, api_key, dimensions } = &self.settings;
        let base = url
            .as_ref()
            .map_or("", |url| url.as_str().trim_end_matches('/').trim_end_matches("/embeddings"));
        let mut body = json!({ "model": model, "input": texts });
        dimensions.inspect(|dimensions| body["dimensions"] = (*dimensions).into());
        let request =
            http_json::build_request(Method::POST, &format!("{base}/embeddings"), api_key.as_ref())
                .await?;
        let EmbeddingsResponse { data } =
            http_json::fetch_json(request.json(&body).timeout(self.batching.timeout_ms.get()))
                .await?;

        let mut vectors = vec![None; texts.len()];
        for (place, Embedding { index, embedding }) in data.into_iter().enumerate() {
            if let Some(slot) = vectors.get_mut(index.unwrap_or(place)) {
                *slot = embedding.and_then(|vector| compute_normalized_sum([(1.0, &vector[..])]));
            }
        }
        Ok(vectors)
    }
}
