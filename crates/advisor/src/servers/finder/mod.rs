//! Selects providers, queries them, and combines their responses.

mod merging;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::join_all;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use super::{ProviderResponse, ServerCandidate, ServerProvider, ServerQuery, providers};
use crate::{
    cache::TtlCache,
    embedding::Embedder,
    settings::{ProviderKind, Settings},
};

const MAX_QUERY_BYTES: usize = 16 << 10;
const MAX_FILTERS: usize = 32;

pub struct ServerFinder {
    settings: Settings,
    embedder: Option<Arc<Embedder>>,
    providers: Vec<WeightedProvider>,
    /// Each provider's response. Failures and incomplete responses are not cached.
    match_cache: TtlCache<Vec<(Arc<ServerCandidate>, f32)>>,
}

struct WeightedProvider {
    name: String,
    weight: f32,
    provider: Arc<dyn ServerProvider>,
}

#[derive(Default)]
pub struct RecommendationRequest {
    pub text: String,
    pub categories: Vec<String>,
    pub tags: Vec<String>,
}

#[derive(Default)]
pub struct RecommendationResponse {
    /// Best first.
    pub servers: Vec<Recommendation>,
    /// How many of them have each category, and each tag.
    pub category_counts: BTreeMap<String, usize>,
    pub tag_counts: BTreeMap<String, usize>,
    /// The providers that failed or returned an incomplete response, each with the cause.
    pub provider_errors: BTreeMap<String, String>,
    pub incomplete_reasons: BTreeMap<String, String>,
}

pub struct Recommendation {
    pub server: Arc<ServerCandidate>,
    pub score: f32,
    pub providers: Vec<String>,
}

impl ServerFinder {
    pub(crate) fn new(settings: Settings, embedder: Option<Arc<Embedder>>) -> Self {
        let mut finder = Self {
            match_cache: TtlCache::new(settings.caching),
            settings,
            embedder,
            providers: Vec::new(),
        };
        for (source, weight, provider) in
            providers::build_enabled_providers(&finder.settings, finder.embedder.as_ref())
        {
            finder.add_provider(&source.to_name(), weight, provider);
        }
        finder
    }

    /// Adds a provider, which takes part in hybrid search.
    pub fn add_provider(&mut self, name: &str, weight: f32, provider: Arc<dyn ServerProvider>) {
        self.providers.push(WeightedProvider { name: name.into(), weight, provider });
    }

    fn select_providers(&self) -> impl Iterator<Item = &WeightedProvider> {
        let only = Some(self.settings.provider)
            .filter(|source| *source != ProviderKind::Hybrid)
            .map(ProviderKind::to_name);
        self.providers
            .iter()
            .filter(move |member| only.as_ref().is_none_or(|only| *only == member.name))
    }

    /// Waits for the indexing that the first search started. Providers that failed in it are
    /// skipped.
    pub async fn wait_until_indexed(&self, first: &RecommendationResponse) {
        join_all(
            self.select_providers()
                .filter(|member| !first.provider_errors.contains_key(&member.name))
                .map(|member| member.provider.wait_until_indexed()),
        )
        .await;
    }

    /// Fails only if no provider responds, and then reports each one's cause.
    pub async fn recommend_servers(
        &self,
        request: &RecommendationRequest,
    ) -> Result<RecommendationResponse, String> {
        let mut advice = RecommendationResponse::default();
        let query = self.build_query(request, &mut advice).await?;
        // A name is sent first to the providers that support names, and to the others only if none
        // matches.
        let (first, rest): (Vec<_>, Vec<_>) = self.select_providers().partition(|member| {
            !is_name_query(&query.text) || member.provider.supports_name_lookup()
        });
        let mut responses = self.query_providers(&first, &query, &mut advice).await;
        if responses.iter().all(|(_, matches)| matches.is_empty()) {
            responses.extend(self.query_providers(&rest, &query, &mut advice).await);
        }
        for name in self.settings.fallback_order.iter().map(|source| source.to_name()) {
            if let Some(next) = self.providers.iter().find(|member| {
                member.name == name
                    && responses.is_empty()
                    && !advice.provider_errors.contains_key(&name)
            }) {
                responses = self.query_providers(&[next], &query, &mut advice).await;
            }
        }
        if responses.is_empty() {
            let causes: Vec<_> = advice
                .provider_errors
                .iter()
                .map(|(name, reason)| format!("{name}: {reason}"))
                .collect();
            return Err(if causes.is_empty() {
                "No provider is turned on.".into()
            } else {
                format!("Every provider failed. {}", causes.join("; "))
            });
        }
        merging::merge_matches(&responses, self.settings.min_score, &mut advice);
        Ok(advice)
    }

    /// The one server with this name, package or repository.
    pub async fn find_server(
        &self,
        name: &str,
        repository: Option<&str>,
    ) -> Result<Arc<ServerCandidate>, String> {
        let advice = self
            .recommend_servers(&RecommendationRequest {
                text: name.into(),
                ..RecommendationRequest::default()
            })
            .await?;
        let all: Vec<_> = advice.servers.iter().map(|found| &found.server).collect();
        let is_match = |server: &&&Arc<ServerCandidate>| {
            server.matches_identifier(name.trim())
                && repository
                    .is_none_or(|url| server.repository.is_none() || server.matches_identifier(url))
        };
        let describe = |server: &&Arc<ServerCandidate>| {
            let origin = server.get_package_name().or(server.repository.as_deref());
            format!("{} ({})", server.name, origin.unwrap_or("remote"))
        };
        match all.iter().filter(is_match).collect::<Vec<_>>()[..] {
            [only] => Ok((*only).clone()),
            [] => {
                let near: Vec<_> =
                    all.iter().take(3).map(|server| format!(" Close: {}.", server.name)).collect();
                let failed: String = advice
                    .provider_errors
                    .iter()
                    .map(|(name, reason)| format!(" {name} failed: {reason}."))
                    .collect();
                Err(format!("No server is named `{name:.200}`.{}{failed}", near.concat()))
            }
            ref several => Err(format!(
                "Several have that name; give the package or repository: {}.",
                several.iter().copied().map(describe).collect::<Vec<_>>().join(", ")
            )),
        }
    }

    async fn build_query(
        &self,
        request: &RecommendationRequest,
        advice: &mut RecommendationResponse,
    ) -> Result<ServerQuery, String> {
        let text = request.text.trim().to_owned();
        if text.is_empty()
            || text.len() > MAX_QUERY_BYTES
            || request.categories.len() + request.tags.len() > MAX_FILTERS
        {
            return Err(format!(
                "Describe the task in 1 to {MAX_QUERY_BYTES} bytes, with at most {MAX_FILTERS} categories and tags."
            ));
        }
        let vector = match &self.embedder {
            Some(embedder) => embedder
                .embed_query(&text)
                .await
                .map_err(|reason| embedder.get_unavailable_reason().unwrap_or(reason)),
            None => Ok(None),
        };
        let vector = vector.unwrap_or_else(|reason| {
            advice.incomplete_reasons.insert("embeddings".into(), reason).and(None)
        });
        let ratio =
            self.settings.vector_weight / (self.settings.vector_weight + self.settings.text_weight);
        let lower = |labels: &[String]| {
            labels.iter().map(|label| format!("{:.64}", label.trim().to_lowercase())).collect()
        };
        // Embeddings represent names poorly, so the text score gets more weight.
        let vector_weight = if is_name_query(&text) { ratio / 2.0 } else { ratio };
        Ok(ServerQuery {
            text,
            vector,
            vector_weight,
            categories: lower(&request.categories),
            tags: lower(&request.tags),
        })
    }

    async fn query_providers<'a>(
        &self,
        members: &[&'a WeightedProvider],
        query: &ServerQuery,
        advice: &mut RecommendationResponse,
    ) -> Vec<merging::ProviderMatches<'a>> {
        let semaphore = &Semaphore::new(self.settings.max_concurrent_providers.get());
        let findings = join_all(members.iter().map(|member| async move {
            let _permit = semaphore.acquire().await;
            self.query_provider(member, query).await
        }));
        let findings = findings.await;
        let answered = members.iter().zip(findings).filter_map(|(member, findings)| {
            let ProviderResponse { matches, incomplete_reason: incomplete } = findings
                .map_err(|reason| advice.provider_errors.insert(member.name.clone(), reason))
                .ok()?;
            advice
                .incomplete_reasons
                .extend(incomplete.map(|reason| (member.name.clone(), reason)));
            Some((*member, matches))
        });
        answered.collect()
    }

    async fn query_provider(
        &self,
        member: &WeightedProvider,
        query: &ServerQuery,
    ) -> Result<ProviderResponse, String> {
        let key = serde_json::json!([
            member.name,
            query.text,
            query.categories,
            query.tags,
            query.vector.is_some()
        ])
        .to_string();
        if let Some(matches) = self.match_cache.get(&key) {
            return Ok(ProviderResponse { matches, incomplete_reason: None });
        }
        let started_at = Instant::now();
        let limit = self.settings.timeout_ms;
        let findings = timeout(limit.get(), member.provider.search_servers(query))
            .await
            .unwrap_or_else(|_| Err(format!("it did not answer within {limit}")));
        // Without the query, which may be private.
        let provider = &member.name;
        let ms = started_at.elapsed().as_millis() as u64;
        match &findings {
            Ok(ProviderResponse { matches, incomplete_reason: incomplete }) => {
                tracing::info!(
                    provider,
                    ms,
                    results = matches.len(),
                    incomplete,
                    "searched for servers"
                );
                if incomplete.is_none() && member.provider.is_cacheable() {
                    self.match_cache.insert(&key, matches.clone());
                }
            }
            Err(reason) => tracing::warn!(provider, ms, reason, "a provider failed"),
        }
        findings
    }
}

/// One word, such as a product, a package or a URL. Scripts without spaces do not count.
fn is_name_query(text: &str) -> bool {
    text.is_ascii() && !text.contains(' ')
}
