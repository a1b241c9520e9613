//! `gateway search`

use std::process::ExitCode;

use gateway_core::ranking::SearchHit;
use gateway_lazy::SearchRequest;

use super::{
    CommandResult,
    output::{print_line, print_table},
    read_catalogs, with_gateway,
};
use crate::config::{ConfigSource, LoadScope};

#[derive(clap::Args)]
pub struct SearchArgs {
    /// The task, in words
    #[arg(required = true)]
    query: Vec<String>,
    /// Search only this server
    #[arg(long, value_name = "NAME")]
    server: Option<String>,
    /// How many tools to show [default: 5]
    #[arg(long)]
    limit: Option<usize>,
    /// Show the parts of each score
    #[arg(long, conflicts_with = "json")]
    explain: bool,
    /// Print the response exactly as a model receives it
    #[arg(long)]
    json: bool,
}

pub async fn run_search_command(source: &ConfigSource, args: SearchArgs) -> CommandResult {
    with_gateway(source, LoadScope::Full, async |gateway, caller| {
        read_catalogs(gateway).await;
        let view = gateway.registry.get_view(&caller);
        // An indexing error is reported in `ranking.degradation_reason`.
        let _ = gateway.advisor.index_snapshot(view.snapshot()).await;
        let request =
            SearchRequest { query: args.query.join(" "), server: args.server, limit: args.limit };
        let result =
            gateway.lazy.search_tools(&view, &request).await.map_err(anyhow::Error::msg)?;
        if args.json {
            print_line(gateway.lazy.render_search_response(&view, result).await)?;
            return Ok(ExitCode::SUCCESS);
        }

        let ranking = result.ranking;
        let names = gateway.lazy.get_name_table(&view);
        if args.explain {
            let format_row = |SearchHit { target, score, matched_example }: &SearchHit| {
                let format_score = |value: f32| format!("{value:.3}");
                [
                    names.get_tool_name(target),
                    format_score(score.get_total()),
                    format_score(score.vector_score),
                    format_score(score.text_score),
                    score.cosine.map_or_else(|| "-".into(), format_score),
                    format_score(score.feedback_boost),
                    format!("{:.2}", score.bm25),
                    matched_example.clone().unwrap_or_default(),
                ]
            };
            let header =
                ["TOOL", "SCORE", "= VECTOR", "+ TEXT", "COSINE", "LEARNT", "BM25", "EXAMPLE"];
            print_table(header, ranking.hits.iter().map(format_row))?;
        } else if !ranking.get_relevant_hits().is_empty() {
            let format_row =
                |hit: &SearchHit| [names.get_tool_name(&hit.target), hit.target.tool.get_summary()];
            print_table(
                ["TOOL", "DESCRIPTION"],
                ranking.get_relevant_hits().iter().map(format_row),
            )?;
        }
        print_line(format!("match: {}", ranking.confidence.as_str()))?;
        if let Some(reason) = &ranking.degradation_reason {
            print_line(format!("incomplete: {reason}"))?;
        }
        Ok(ExitCode::SUCCESS)
    })
    .await
}
