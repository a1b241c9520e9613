//! Compass, which is sent the query and ranks by meaning itself.

use std::sync::Arc;

use gateway_core::BoxFuture;
use reqwest::Method;
use serde_json::Value;

use crate::{
    embedding::truncate_input,
    http_json,
    servers::{ProviderResponse, ServerProvider, ServerQuery, formats},
};

/// With its base URL.
pub struct CompassProvider(pub String);

impl ServerProvider for CompassProvider {
    fn search_servers<'a>(
        &'a self,
        query: &'a ServerQuery,
    ) -> BoxFuture<'a, Result<ProviderResponse, String>> {
        Box::pin(async {
            let request =
                http_json::build_request(Method::GET, &format!("{}/recommend", self.0), None)
                    .await?;
            let records: Vec<Value> = http_json::fetch_json(
                request.query(&[("description", truncate_input(&query.text))]),
            )
            .await?;
            let found = records.iter().filter_map(|record| {
                Some((
                    Arc::new(formats::parse_getmcp_record(record)?),
                    record["score"].as_f64()? as f32,
                ))
            });
            Ok(ProviderResponse {
                matches: found
                    .filter(|(server, _)| query.matches_filters(server))
                    .take(ServerQuery::MAX_RESULTS)
                    .collect(),
                incomplete_reason: None,
            })
        })
    }

    fn supports_name_lookup(&self) -> bool {
        false
    }
}
