//! `gateway evaluate`: measures the gateway's search on datasets of labelled queries.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Context, ensure};
use gateway_advisor::SearchFeedbackQueries;
use gateway_base::generate_random_hex;
use gateway_core::{
    Caller, UserId,
    caller::Principal,
    catalog::{Catalog, CatalogSnapshot, CatalogView, ServerCatalogEntry},
    permissions::Permissions,
    ranking::{MatchConfidence, Ranker, SearchHit},
    server::ServerConfig,
    tokens::count_tokens,
};
use gateway_lazy::{SearchRequest, SearchResult};
use serde::{Deserialize, Serialize};
use serde_json::{json, value::RawValue};

use super::{
    CommandResult,
    output::{print_line, print_table},
    with_gateway,
};
use crate::{
    config::{ConfigSource, LoadScope, read_text},
    gateway::Gateway,
};

#[derive(clap::Args)]
pub struct EvaluateArgs {
    /// Directories that each contain catalog.json and queries.jsonl
    #[arg(required = true, value_name = "SET")]
    sets: Vec<PathBuf>,
    /// Measure half of the queries before and after recording feedback for the other half
    #[arg(long)]
    learning: bool,
    /// Also count the tokens of each response
    #[arg(long)]
    tokens: bool,
    /// Print the metrics as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Deserialize)]
struct DatasetCatalog {
    servers: Vec<DatasetServer>,
}

#[derive(Deserialize)]
struct DatasetServer {
    name: String,
    description: Option<String>,
    instructions: Option<String>,
    tools: Vec<Box<RawValue>>,
}

#[derive(Deserialize)]
struct LabeledQuery {
    query: String,
    relevant: Vec<RelevanceLabel>,
}

#[derive(Deserialize)]
struct RelevanceLabel {
    server: String,
    tool: String,
}

/// In percent of the queries.
#[derive(Default, Serialize)]
struct SearchMetrics {
    set: String,
    queries: usize,
    hit_at_1: f64,
    hit_at_5: f64,
    /// Like `hit_at_5`, but a confidence of "none" is a miss, because the model gets no results.
    answered_at_5: f64,
    /// The queries whose match is clear.
    clear: f64,
    /// In percent of those, the queries whose first tool is relevant.
    clear_precision: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    median_tokens: Option<usize>,
    /// The largest response without a match.
    #[serde(skip_serializing_if = "Option::is_none")]
    max_no_match_tokens: Option<usize>,
}

struct Evaluator<'a> {
    gateway: &'a Gateway,
    view: CatalogView,
    counts_tokens: bool,
}

pub async fn run_evaluate_command(source: &ConfigSource, args: EvaluateArgs) -> CommandResult {
    with_gateway(source, LoadScope::WithoutServers, async |gateway, _: Caller| {
        let mut sets = Vec::new();
        for directory in &args.sets {
            let metrics = evaluate_dataset(gateway, directory, &args).await;
            sets.extend(metrics.with_context(|| directory.display().to_string())?);
        }
        let compute_mean = |metric: fn(&SearchMetrics) -> f64| {
            sets.iter().map(metric).sum::<f64>() / sets.len() as f64
        };
        let mean = (!args.learning).then(|| SearchMetrics {
            set: "mean".into(),
            queries: sets.iter().map(|set| set.queries).sum(),
            hit_at_1: compute_mean(|set| set.hit_at_1),
            hit_at_5: compute_mean(|set| set.hit_at_5),
            answered_at_5: compute_mean(|set| set.answered_at_5),
            clear: compute_mean(|set| set.clear),
            ..SearchMetrics::default()
        });
        if args.json {
            print_line(json!({ "sets": sets, "mean": mean }))?;
        } else {
            let rows = sets.iter().chain(&mean).map(|set| {
                let format_percent = |percent: f64| format!("{percent:.1}");
                [
                    set.set.clone(),
                    set.queries.to_string(),
                    format_percent(set.hit_at_1),
                    format_percent(set.hit_at_5),
                    format_percent(set.answered_at_5),
                    format_percent(set.clear),
                    set.clear_precision.map_or_default(format_percent),
                    set.median_tokens.map_or_default(|count| count.to_string()),
                ]
            });
            print_table(
                ["SET", "QUERIES", "HIT@1", "HIT@5", "ANSWERED@5", "CLEAR", "RIGHT", "TOKENS"],
                rows,
            )?;
        }
        Ok(ExitCode::SUCCESS)
    })
    .await
}

async fn evaluate_dataset(
    gateway: &Gateway,
    directory: &Path,
    args: &EvaluateArgs,
) -> anyhow::Result<Vec<SearchMetrics>> {
    let (snapshot, queries) = read_dataset(directory)?;
    gateway.advisor.index_snapshot(&snapshot).await.map_err(anyhow::Error::msg)?;
    gateway.advisor.generate_missing_examples().await.map_err(anyhow::Error::msg)?;
    gateway.advisor.index_snapshot(&snapshot).await.map_err(anyhow::Error::msg)?;
    // A temporary user, so that the feedback of real users is neither applied nor modified.
    let user = UserId::from(&*format!("evaluation-{}", generate_random_hex::<8>()));
    let principal = Principal::new(user.clone(), "evaluation", "local", Permissions::new_admin());
    let view = CatalogView::new(snapshot, Arc::new(principal));
    let set = directory.file_name().unwrap_or_default().to_string_lossy();
    let evaluator = Evaluator { gateway, view, counts_tokens: args.tokens };
    if !args.learning {
        return Ok(vec![evaluator.compute_metrics(set.into(), queries.iter().collect()).await?]);
    }

    let test_queries = || queries.iter().step_by(2).collect();
    let before = evaluator.compute_metrics(format!("{set}, before"), test_queries()).await?;
    for query in queries.iter().skip(1).step_by(2) {
        let ranking = evaluator.search_tools(query).await?.ranking;
        // As in real use, only a tool that the search offered can be called.
        if let Some(hit) = ranking.get_relevant_hits().iter().find(|hit| query.is_relevant(hit)) {
            gateway.advisor.record_search(&user, &ranking);
            if let Some(pending_write) = gateway.advisor.record_success(&user, &hit.target) {
                pending_write.await;
            }
        }
    }
    let after = evaluator.compute_metrics(format!("{set}, after"), test_queries()).await;
    gateway.store.delete_search_feedback(Some(&user)).await?;
    Ok(vec![before, after?])
}

fn read_dataset(directory: &Path) -> anyhow::Result<(Arc<CatalogSnapshot>, Vec<LabeledQuery>)> {
    let read_file = |name: &'static str| read_text(&directory.join(name)).context(name);
    let DatasetCatalog { servers } =
        serde_json::from_str(&read_file("catalog.json")?).context("catalog.json")?;
    let queries = serde_json::Deserializer::from_str(&read_file("queries.jsonl")?)
        .into_iter()
        .collect::<Result<Vec<LabeledQuery>, _>>();
    let queries = queries.context("queries.jsonl")?;
    ensure!(!queries.is_empty(), "queries.jsonl is empty");
    let mut names = HashSet::new();
    ensure!(
        servers.iter().all(|server| names.insert(&server.name)),
        "catalog.json has two servers with the same name"
    );
    let entries = servers.into_iter().map(build_catalog_entry).collect::<Result<_, _>>()?;
    Ok((Arc::new(CatalogSnapshot::new(entries)), queries))
}

impl Evaluator<'_> {
    async fn search_tools(&self, query: &LabeledQuery) -> anyhow::Result<SearchResult> {
        let request = SearchRequest::new(&query.query);
        self.gateway.lazy.search_tools(&self.view, &request).await.map_err(anyhow::Error::msg)
    }

    async fn compute_metrics(
        &self,
        set: String,
        queries: Vec<&LabeledQuery>,
    ) -> anyhow::Result<SearchMetrics> {
        let mut metrics = SearchMetrics { set, queries: queries.len(), ..Default::default() };
        let query_weight = 100.0 / queries.len() as f64;
        let mut clear_hits = 0.0;
        let mut token_counts = Vec::new();
        for query in queries {
            let result = self.search_tools(query).await?;
            let ranking = &result.ranking;
            let confidence = ranking.confidence;
            let score_hits = |hits: &[SearchHit], cutoff| {
                query_weight * f64::from(hits.iter().take(cutoff).any(|hit| query.is_relevant(hit)))
            };
            metrics.hit_at_1 += score_hits(&ranking.hits, 1);
            metrics.hit_at_5 += score_hits(&ranking.hits, 5);
            metrics.answered_at_5 += score_hits(ranking.get_relevant_hits(), 5);
            if confidence == MatchConfidence::Clear {
                metrics.clear += query_weight;
                clear_hits += score_hits(&ranking.hits, 1);
            }
            if self.counts_tokens {
                let response = self.gateway.lazy.render_search_response(&self.view, result).await;
                let token_count = count_tokens(&response);
                token_counts.push(token_count);
                if confidence == MatchConfidence::None {
                    metrics.max_no_match_tokens =
                        metrics.max_no_match_tokens.max(Some(token_count));
                }
            }
        }
        metrics.clear_precision = (metrics.clear > 0.0).then(|| 100.0 * clear_hits / metrics.clear);
        token_counts.sort_unstable();
        metrics.median_tokens = token_counts.get(token_counts.len() / 2).copied();
        Ok(metrics)
    }
}

impl LabeledQuery {
    fn is_relevant(&self, SearchHit { target, .. }: &SearchHit) -> bool {
        let matches_target = |label: &RelevanceLabel| {
            label.server == target.server.name && label.tool == target.tool.name
        };
        self.relevant.iter().any(matches_target)
    }
}

fn build_catalog_entry(
    DatasetServer { name, description, instructions, tools }: DatasetServer,
) -> anyhow::Result<ServerCatalogEntry> {
    let document = format!(
        r#"{{"tools":{},"instructions":{}}}"#,
        serde_json::to_string(&tools)?,
        json!(instructions)
    );
    let catalog = Catalog::parse(document)
        .map_err(anyhow::Error::msg)
        .with_context(|| format!("server {name}"))?;
    for reason in &catalog.withheld_reasons {
        eprintln!("warning: server `{name}`: withheld: {reason}");
    }
    let server = ServerConfig {
        description: description.unwrap_or_default(),
        ..ServerConfig::from_name(&name)
    };
    Ok(ServerCatalogEntry::new(server, catalog))
}
