//! Loads documents' vectors from the store, and computes those that are missing.

use std::{collections::HashMap, sync::OnceLock};

use gateway_base::compute_sha256_hex;

use crate::{
    VectorQueries,
    embedding::{Embedder, truncate_input},
    scoring::compute_normalized_sum,
};

/// Vectors are stored in batches of this many, so that a restart loses little work.
const EMBEDDING_BATCH_SIZE: usize = 32;

/// What is embedded for a document: one text, or several whose vectors are blended.
pub struct Passage {
    weighted_texts: Vec<(f32, String)>,
    sha256: String,
    /// Set to `None` for a text that the model rejects, which is then found by keywords only.
    vector: OnceLock<Option<Vec<f32>>>,
}

impl Passage {
    pub fn new<'a>(texts: impl IntoIterator<Item = (f32, &'a str)>) -> Self {
        let texts = texts
            .into_iter()
            .map(|(weight, text)| (weight, truncate_input(text).trim().to_owned()));
        let texts: Vec<_> = texts.filter(|(_, text)| !text.is_empty()).collect();
        Self {
            sha256: compute_sha256_hex(serde_json::json!(texts).to_string()),
            weighted_texts: texts,
            vector: OnceLock::new(),
        }
    }

    pub fn vector(&self) -> Option<&[f32]> {
        self.vector.get()?.as_deref()
    }
}

/// Reuses the vector of an old passage with the same text, so that only changes are embedded.
pub fn reuse_vectors(passages: &mut [Passage], old: &[Passage]) {
    let known: HashMap<_, _> =
        old.iter().map(|passage| (&passage.sha256, &passage.vector)).collect();
    for passage in passages {
        if let Some(vector) = known.get(&passage.sha256) {
            passage.vector.clone_from(vector);
        }
    }
}

pub fn find_missing_embeddings(passages: &[Passage]) -> Vec<&Passage> {
    passages.iter().filter(|passage| passage.vector.get().is_none()).collect()
}

impl Embedder {
    /// If the store fails, the vectors are computed again.
    pub(crate) async fn load_stored_vectors(&self, passages: &[Passage]) {
        let (missing, Some(model)) = (find_missing_embeddings(passages), self.get_model_id().await)
        else {
            return;
        };
        let hashes: Vec<_> = missing.iter().map(|passage| passage.sha256.as_str()).collect();
        let stored = self.store.load_vectors(model, &hashes).await.unwrap_or_default();
        for (passage, vector) in
            missing.iter().filter_map(|passage| Some((passage, stored.get(&passage.sha256)?)))
        {
            passage.vector.get_or_init(|| Some(vector.clone()));
        }
    }

    /// Returns the number of passages that it embedded.
    pub(crate) async fn embed_missing_passages(
        &self,
        passages: &[Passage],
    ) -> Result<usize, String> {
        let missing = find_missing_embeddings(passages);
        for batch in missing.chunks(EMBEDDING_BATCH_SIZE) {
            let texts: Vec<_> = batch
                .iter()
                .flat_map(|passage| &passage.weighted_texts)
                .map(|(_, text)| text.as_str())
                .collect();
            let mut vectors = self.embed_texts(&texts).await?.into_iter();
            let mut computed = Vec::new();
            for passage in batch {
                let parts: Vec<_> = passage
                    .weighted_texts
                    .iter()
                    .zip(&mut vectors)
                    .filter_map(|((weight, _), vector)| Some((*weight, vector?)))
                    .collect();
                let vector = passage.vector.get_or_init(|| {
                    compute_normalized_sum(
                        parts.iter().map(|(weight, vector)| (*weight, &vector[..])),
                    )
                });
                computed.extend(vector.as_deref().map(|vector| (passage.sha256.as_str(), vector)));
            }
            if let Some(model) = self.get_model_id().await
                && let Err(error) = self.store.save_vectors(model, &computed).await
            {
                tracing::warn!(%error, "could not store vectors");
            }
        }
        Ok(missing.len())
    }
}
