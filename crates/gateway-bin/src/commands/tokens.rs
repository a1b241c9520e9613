//! `gateway tokens`

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::Context;
use gateway_core::{
    Caller, RawJson,
    catalog::{Catalog, CatalogSnapshot, CatalogView, ServerCatalogEntry},
    server::ServerConfig,
};
use gateway_lazy::{Exposure, SampleRequest, TaskCost, list_all_tools, tokens};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    CommandResult,
    output::{format_thousands, print_line, print_table},
    read_catalogs, with_gateway,
};
use crate::{
    config::{ConfigSource, LoadScope, read_text},
    gateway::Gateway,
};

#[derive(clap::Args)]
pub struct TokensArgs {
    /// Count saved `tools/list` results, each named after its server, in place of the configured servers
    #[arg(value_name = "CATALOG")]
    catalogs: Vec<PathBuf>,
    /// Requests to measure lookups with, as JSON Lines of `query`, `server`, `tool` and `arguments`
    /// [default: the first sentences of up to 50 tools' descriptions]
    #[arg(long, value_name = "FILE")]
    requests: Option<PathBuf>,
    /// Print the counts as JSON
    #[arg(long)]
    json: bool,
}

const DEFAULT_REQUEST_COUNT: usize = 50;
type CostSelector = fn(&TaskCost) -> usize;
const EXPOSURE_COST_SELECTORS: [(&str, CostSelector); 5] = [
    ("no gateway", |cost| cost.baseline),
    ("search", |cost| cost.search),
    ("activate", |cost| cost.activate),
    ("direct", |cost| cost.direct),
    ("one server", |cost| cost.single_server),
];

#[derive(Serialize)]
struct TokenCount {
    tools: usize,
    tokens: usize,
    listing_tokens: usize,
}

struct TokenReport {
    server_counts: Vec<(String, TokenCount)>,
    total_count: TokenCount,
    idle_count: TokenCount,
    task_costs: Vec<TaskCost>,
}

pub async fn run_tokens_command(source: &ConfigSource, args: TokensArgs) -> CommandResult {
    let scope = if args.catalogs.is_empty() { LoadScope::Full } else { LoadScope::WithoutServers };
    with_gateway(source, scope, async |gateway, caller| {
        let report = TokenReport::measure_tokens(gateway, &caller, &args).await?;
        if args.json {
            print_line(report.to_json())?
        } else {
            report.print_tables()?
        }
        Ok(ExitCode::SUCCESS)
    })
    .await
}

impl TokenReport {
    async fn measure_tokens(
        gateway: &Gateway,
        caller: &Caller,
        args: &TokensArgs,
    ) -> anyhow::Result<Self> {
        read_catalogs(gateway).await;
        let snapshot = if args.catalogs.is_empty() {
            gateway.registry.get_snapshot()
        } else {
            let entries = args.catalogs.iter().map(|file| read_catalog_file(file));
            Arc::new(CatalogSnapshot::new(entries.collect::<Result<_, _>>()?))
        };
        let view = CatalogView::new(snapshot, caller.principal.clone());
        let names = gateway.lazy.get_name_table(&view);
        let count_tokens = |tools: &[_]| TokenCount {
            tools: tools.len(),
            tokens: tokens::count_tool_tokens(tools),
            listing_tokens: tokens::count_tool_list_tokens(tools),
        };
        let count_server_tokens = |entry: &ServerCatalogEntry| {
            let name = &entry.server.name;
            (name.clone(), count_tokens(&list_all_tools(&names, &view.with_server_filter(name))))
        };
        let server_counts = view
            .list_servers()
            .filter(|entry| entry.catalog.is_some())
            .map(count_server_tokens)
            .collect();
        let total_count = count_tokens(&list_all_tools(&names, &view));
        let idle_count = count_tokens(&gateway.lazy.list_tools(&view, caller, &Exposure::Search));

        if let Err(reason) = gateway.advisor.index_snapshot(view.snapshot()).await {
            eprintln!("warning: search is by keywords only: {reason}");
        }
        let requests = match &args.requests {
            Some(file) => read_requests(file, &view)?,
            None => build_requests_from_descriptions(&view),
        };
        let costs = gateway.lazy.compute_task_costs(&view, caller, &requests).await;
        Ok(Self {
            server_counts,
            total_count,
            idle_count,
            task_costs: costs.map_err(anyhow::Error::msg)?,
        })
    }

    fn count_first_search_hits(&self) -> usize {
        self.task_costs.iter().filter(|cost| cost.is_found_in_first_search).count()
    }

    /// Each exposure, with the median and the highest cost of a task under it.
    fn compute_cost_statistics(&self) -> impl Iterator<Item = (&'static str, usize, usize)> {
        EXPOSURE_COST_SELECTORS.into_iter().filter_map(|(name, cost)| {
            let mut costs: Vec<_> = self.task_costs.iter().map(cost).collect();
            costs.sort_unstable();
            Some((name, *costs.get(costs.len() / 2)?, *costs.last()?))
        })
    }

    fn to_json(&self) -> Value {
        let servers: Value =
            self.server_counts.iter().map(|(name, count)| (name, json!(count))).collect();
        let medians: Value =
            self.compute_cost_statistics().map(|(name, median, _)| (name, median)).collect();
        let request_count = self.task_costs.len();
        let hit_count = self.count_first_search_hits();
        let tasks =
            json!({ "requests": request_count, "found_at_once": hit_count, "median": medians });
        json!({ "servers": servers, "all": self.total_count, "idle": self.idle_count, "tasks": tasks })
    }

    fn print_tables(&self) -> std::io::Result<()> {
        let servers = self.server_counts.iter().map(|(name, count)| (name.as_str(), count));
        let totals =
            [("All tools, listed", &self.total_count), ("The gateway, idle", &self.idle_count)];
        let rows = servers.chain(totals).map(|(name, count)| {
            [
                name.into(),
                format_thousands(count.tools),
                format_thousands(count.tokens),
                format_thousands(count.listing_tokens),
            ]
        });
        print_table(["", "TOOLS", "TOKENS", "IN tools/list"], rows)?;
        print_line(
            "\nTOKENS counts names, descriptions and input schemas, which a model is sent, with cl100k_base.",
        )?;
        if self.task_costs.is_empty() {
            return Ok(());
        }
        let hit_count = self.count_first_search_hits();
        let request_count = self.task_costs.len();
        print_line(format!(
            "\nOne lookup: the listed tools, finding the right one, and its call, without the result. \
             The first search found it for {hit_count} of {request_count} requests.\n"
        ))?;
        let rows = self.compute_cost_statistics().map(|(name, median, maximum)| {
            [name.into(), format_thousands(median), format_thousands(maximum)]
        });
        print_table(["EXPOSURE", "MEDIAN", "MOST"], rows)
    }
}

fn read_catalog_file(file: &Path) -> anyhow::Result<ServerCatalogEntry> {
    let read = || Catalog::parse(read_text(file)?).map_err(anyhow::Error::msg);
    let catalog = read().with_context(|| format!("{} is not a saved catalog", file.display()))?;
    let server = ServerConfig::from_name(&file.file_stem().unwrap_or_default().to_string_lossy());
    Ok(ServerCatalogEntry::new(server, catalog))
}

fn build_requests_from_descriptions(view: &CatalogView) -> Vec<SampleRequest> {
    let targets = view
        .list_targets()
        .step_by(view.list_targets().count().div_ceil(DEFAULT_REQUEST_COUNT).max(1));
    let build_query = |tool: &gateway_core::catalog::Tool| {
        Some(tool.get_summary())
            .filter(|text| !text.is_empty())
            .unwrap_or_else(|| tool.name.clone())
    };
    targets
        .map(|target| SampleRequest {
            query: build_query(&target.tool),
            target,
            arguments: RawJson::EMPTY_OBJECT,
        })
        .collect()
}

fn read_requests(file: &Path, view: &CatalogView) -> anyhow::Result<Vec<SampleRequest>> {
    #[derive(Deserialize)]
    struct SampleRequestRecord {
        query: String,
        server: String,
        tool: String,
        #[serde(default)]
        arguments: serde_json::Map<String, Value>,
    }
    let parse_request = |line: serde_json::Result<SampleRequestRecord>| {
        let SampleRequestRecord { query, server, tool, arguments } = line?;
        let target = view
            .find_target(&server, &tool)
            .with_context(|| format!("there is no tool {server}/{tool}"))?;
        Ok(SampleRequest { query, target, arguments: RawJson::from_value(&arguments) })
    };
    let read = || -> anyhow::Result<_> {
        serde_json::Deserializer::from_str(&read_text(file)?)
            .into_iter()
            .map(parse_request)
            .collect()
    };
    read().with_context(|| file.display().to_string())
}
