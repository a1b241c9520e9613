//! Meilisearch. Its vector API changed in 1.6, so the server's version decides which one is used.

use std::{collections::HashMap, time::Duration};

use reqwest::Method;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::indexed::{
    EmbeddingSpace, IndexDocument, ScoredCandidate, SearchBackend, format_index_name, parse_record,
    serialize_record,
};
use crate::{
    http_json,
    servers::{
        ServerQuery,
        formats::{self, get_array_items, get_nonempty_string},
    },
    settings,
    terms::remove_stop_words,
};

const PAGE_SIZE: usize = 1000;
const MAX_PAGES: usize = 1000;
const MAX_KEYWORDS: usize = 8;
const TASK_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_TASK_POLLS: usize = 6000;
const RETRIEVED_ATTRIBUTES: [&str; 7] =
    ["record", "title", "description", "github_url", "categories", "tags", "installations"];

pub struct MeilisearchBackend {
    base_url: String,
    settings: settings::Meilisearch,
    version: OnceCell<(u32, u32)>,
}

impl MeilisearchBackend {
    pub fn new(base: String, settings: settings::Meilisearch) -> Self {
        Self { base_url: base, settings, version: OnceCell::new() }
    }

    fn get_index_name(&self, space: Option<&EmbeddingSpace>) -> String {
        format_index_name(&self.settings.index, space)
    }

    async fn send_request(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> Result<Value, String> {
        let request = http_json::build_request(
            method,
            &format!("{}{path}", self.base_url),
            self.settings.api_key.as_ref(),
        )
        .await?;
        Ok(http_json::fetch_json(body.iter().fold(request, |request, body| request.json(body)))
            .await?)
    }

    /// The response to a write only confirms that it is queued, and it may still fail.
    async fn execute_write(&self, method: Method, path: &str, body: Value) -> Result<(), String> {
        let task = self.send_request(method, path, Some(body)).await?["taskUid"]
            .as_u64()
            .ok_or("it queued no task")?;
        for _ in 0..MAX_TASK_POLLS {
            let task = self.send_request(Method::GET, &format!("/tasks/{task}"), None).await?;
            match task["status"].as_str() {
                Some("succeeded") => return Ok(()),
                Some("enqueued" | "processing") => tokio::time::sleep(TASK_POLL_INTERVAL).await,
                _ => {
                    return Err(format!(
                        "a write failed with {:.64}",
                        task["error"]["code"].to_string()
                    ));
                }
            }
        }
        Err("a write did not finish".into())
    }

    async fn get_version(&self) -> Result<(u32, u32), String> {
        let build_request = async || {
            let version = get_nonempty_string(
                &self.send_request(Method::GET, "/version", None).await?["pkgVersion"],
            )
            .unwrap_or_default();
            let mut numbers = version.split('.').map(|number| number.parse().ok());
            numbers
                .next()
                .flatten()
                .zip(numbers.next().flatten())
                .ok_or_else(|| "it did not say its version".to_owned())
        };
        self.version.get_or_try_init(build_request).await.copied()
    }

    async fn has_embedders(&self) -> Result<bool, String> {
        Ok(self.get_version().await? >= (1, 6))
    }

    fn build_search_body(&self, query: &ServerQuery) -> Value {
        // Meilisearch reads only `\"` as an escape, so a backslash cannot be written, and is left out.
        let any_of = |field: &str, labels: &[String]| {
            Vec::from_iter(labels.iter().map(|label| {
                format!("{field} = \"{}\"", label.replace('\\', "").replace('"', "\\\""))
            }))
        };
        let filter: Vec<_> = [any_of("categories", &query.categories), any_of("tags", &query.tags)]
            .into_iter()
            .filter(|any| !any.is_empty())
            .collect();
        json!({ "filter": filter, "limit": ServerQuery::MAX_RESULTS, "showRankingScore": true, "attributesToRetrieve": RETRIEVED_ATTRIBUTES })
    }
}

/// A document from another writer has no `record`.
fn parse_hits(result: &Value, score: &str) -> Result<Vec<ScoredCandidate>, String> {
    let server = |hit: &Value| {
        hit["record"].as_str().map_or_else(|| formats::parse_getmcp_record(hit), parse_record)
    };
    let hits = result["hits"].as_array().ok_or("its answer has no hits")?;
    Ok(hits.iter().filter_map(|hit| Some((server(hit)?, hit[score].as_f64()? as f32))).collect())
}

impl SearchBackend for MeilisearchBackend {
    async fn open_index(
        &self,
        space: Option<&EmbeddingSpace>,
    ) -> Result<HashMap<String, String>, String> {
        let index = self.get_index_name(space);
        let mut settings = json!({ "searchableAttributes": ["title", "description", "categories", "tags"], "filterableAttributes": ["categories", "tags"] });
        if self.get_version().await? < (1, 13) && space.is_some() {
            self.send_request(
                Method::PATCH,
                "/experimental-features",
                Some(json!({ "vectorStore": true })),
            )
            .await?;
        }
        if let (Some(space), true) = (space, self.has_embedders().await?) {
            settings["embedders"] =
                json!({ "default": { "source": "userProvided", "dimensions": space.dimensions } });
        }
        // This also creates the index.
        self.execute_write(Method::PATCH, &format!("/indexes/{index}/settings"), settings).await?;

        let mut digests = HashMap::new();
        for offset in (0..MAX_PAGES).map(|page| page * PAGE_SIZE) {
            let page = self
                .send_request(
                    Method::GET,
                    &format!(
                        "/indexes/{index}/documents?fields=id,digest&limit={PAGE_SIZE}&offset={offset}"
                    ),
                    None,
                )
                .await?;
            digests.extend(get_array_items(&page["results"]).iter().filter_map(|document| {
                get_nonempty_string(&document["id"]).zip(get_nonempty_string(&document["digest"]))
            }));
            if get_array_items(&page["results"]).len() < PAGE_SIZE {
                break;
            }
        }
        Ok(digests)
    }

    async fn write_documents(
        &self,
        space: Option<&EmbeddingSpace>,
        documents: &[IndexDocument<'_>],
    ) -> Result<(), String> {
        let has_embedders = self.has_embedders().await?;
        let documents = documents.iter().map(|IndexDocument { id, digest, server, vector }| {
            let mut document = json!({
                "id": id, "digest": digest, "record": serialize_record(server), "title": server.name, "description": server.description,
                "github_url": server.repository, "categories": server.categories, "tags": server.tags,
            });
            if space.is_some() {
                document["_vectors"] = if has_embedders { json!({ "default": vector }) } else { json!(vector) };
            }
            document
        });
        self.execute_write(
            Method::POST,
            &format!("/indexes/{}/documents?primaryKey=id", self.get_index_name(space)),
            documents.collect(),
        )
        .await
    }

    async fn delete_documents(
        &self,
        space: Option<&EmbeddingSpace>,
        ids: &[String],
    ) -> Result<(), String> {
        self.execute_write(
            Method::POST,
            &format!("/indexes/{}/documents/delete-batch", self.get_index_name(space)),
            json!(ids),
        )
        .await
    }

    /// One search for each keyword, since Meilisearch finds nothing when a sentence's first word is missing.
    async fn search_by_keywords(
        &self,
        space: Option<&EmbeddingSpace>,
        query: &ServerQuery,
    ) -> Result<Vec<ScoredCandidate>, String> {
        let keywords = remove_stop_words(&query.text);
        let searches: Vec<_> = (keywords.split_whitespace().take(MAX_KEYWORDS))
            .map(|word| {
                let mut search = self.build_search_body(query);
                (search["indexUid"], search["q"]) =
                    (self.get_index_name(space).into(), word.into());
                search
            })
            .collect();
        let response = self
            .send_request(Method::POST, "/multi-search", Some(json!({ "queries": searches })))
            .await?;
        let mut found: Vec<ScoredCandidate> = Vec::new();
        for result in response["results"].as_array().ok_or("its answer has no results")? {
            for (server, score) in parse_hits(result, "_rankingScore")? {
                match found.iter_mut().find(|(known, _)| *known == server) {
                    Some((_, sum)) => *sum += score / searches.len() as f32,
                    None => found.push((server, score / searches.len() as f32)),
                }
            }
        }
        Ok(found)
    }

    async fn search_by_vector(
        &self,
        space: &EmbeddingSpace,
        query: &ServerQuery,
        vector: &[f32],
    ) -> Result<Vec<ScoredCandidate>, String> {
        let (mut search, path) = (
            self.build_search_body(query),
            format!("/indexes/{}/search", self.get_index_name(Some(space))),
        );
        search["vector"] = json!(vector);
        if !self.has_embedders().await? {
            return parse_hits(
                &self.send_request(Method::POST, &path, Some(search)).await?,
                "_semanticScore",
            );
        }
        // Full semantic weight, because the gateway adds the keyword score itself. The score is (1
        // + cosine) / 2.
        search["hybrid"] = json!({ "embedder": "default", "semanticRatio": 1.0 });
        let found = parse_hits(
            &self.send_request(Method::POST, &path, Some(search)).await?,
            "_rankingScore",
        )?;
        Ok(found.into_iter().map(|(server, score)| (server, 2.0 * score - 1.0)).collect())
    }
}
