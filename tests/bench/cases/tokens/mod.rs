//! The tokens of eight tasks on real servers: with plain calls, with previews and with scripts.
//! The calls are fixed and model-written, and every answer is checked.

mod agent;
mod browser_tasks;
mod database_tasks;
mod file_tasks;
mod memory_task;
mod workspace;

use std::{path::Path, time::Duration};

use serde_json::json;

use self::{
    agent::{Agent, Strategy, TokenCounts},
    workspace::Workspace,
};
use crate::{
    BenchmarkOptions,
    harness::{BenchmarkTarget, Client},
};

const TASK_NAMES: [&str; 8] = [
    "Which of 50 commits touch tests",
    "Which docs mention a word",
    "Three facts from a long page",
    "Copy 496 rows to a spreadsheet",
    "The top region in 5,000 rows",
    "Remember a fact and recall it",
    "Fill in a form and keep a screenshot",
    "Sum a 5,000-row CSV",
];
const INDEXING_TIMEOUT: Duration = Duration::from_mins(15);

/// The counts of each task, in the order of [`TASK_NAMES`].
struct Measurement {
    label: &'static str,
    counts: Vec<TokenCounts>,
}

pub async fn run_benchmark(options: &BenchmarkOptions) {
    let postgres_url = options.postgres.as_ref().expect("--postgres names an empty database");
    let workspace = Workspace::create(postgres_url).await;
    let plain = measure_tasks("Plain calls", Strategy::Plain, None, &workspace).await;
    let previews = measure_tasks("Previews", Strategy::Previews, None, &workspace).await;
    let scripts = measure_tasks("Scripts", Strategy::Scripts, None, &workspace).await;
    let baseline = match &options.baseline {
        Some(path) => {
            Some(measure_tasks("Baseline", Strategy::Plain, Some(path), &workspace).await)
        }
        None => None,
    };
    workspace.drop_table().await;
    let measurements: Vec<_> = baseline.iter().chain([&plain, &previews, &scripts]).collect();
    print_tables(&measurements);

    let get_cheaper_total =
        |index: usize| previews.counts[index].get_total().min(scripts.counts[index].get_total());
    for first_index in [0, 1] {
        let cheaper_total: usize = (first_index..4).map(get_cheaper_total).sum();
        let plain_total: usize =
            plain.counts[first_index..4].iter().map(TokenCounts::get_total).sum();
        let percentage = 100.0 * cheaper_total as f64 / plain_total as f64;
        println!(
            "Tasks {} to 4 cost {cheaper_total} tokens in place of {plain_total}: {percentage:.1}%.",
            first_index + 1
        );
    }
    if let Some(baseline) = baseline {
        let is_costlier =
            |index: &usize| get_cheaper_total(*index) > baseline.counts[*index].get_total();
        let names: Vec<_> =
            (0..TASK_NAMES.len()).filter(is_costlier).map(|index| TASK_NAMES[index]).collect();
        println!("Tasks that cost more than with the baseline: {names:?}");
    }
}

/// Each measurement has a new gateway, which has learnt nothing from the others.
async fn measure_tasks(
    label: &'static str,
    strategy: Strategy,
    baseline_binary: Option<&Path>,
    workspace: &Workspace,
) -> Measurement {
    workspace.clear_outputs();
    let config = workspace.build_config();
    let mut target = match (baseline_binary, strategy) {
        (Some(binary), _) => BenchmarkTarget::start_baseline(binary, &config).await,
        (None, Strategy::Plain) => {
            let settings = "results.max_tokens = 0\nscripts.enabled = false\n";
            BenchmarkTarget::start_gateway(&(settings.to_owned() + &config)).await
        }
        (None, _) => BenchmarkTarget::start_gateway(&config).await,
    };
    wait_for_search_index(&target).await;
    let mut counts = Vec::new();
    for (index, name) in TASK_NAMES.iter().enumerate() {
        eprintln!("{label}: {name}");
        let agent = &mut Agent::connect(&target, strategy).await;
        match index {
            0 => file_tasks::find_commits_that_touch_tests(agent, workspace).await,
            1 => file_tasks::find_docs_that_mention_word(agent, workspace).await,
            2 => browser_tasks::read_facts_from_page(agent, workspace).await,
            3 => database_tasks::copy_rows_to_spreadsheet(agent, workspace).await,
            4 => database_tasks::find_top_region(agent, workspace).await,
            5 => memory_task::remember_and_recall_fact(agent).await,
            6 => browser_tasks::submit_form_with_screenshot(agent, workspace).await,
            _ => database_tasks::sum_csv_column(agent, workspace).await,
        }
        counts.push(agent.counts);
    }
    target.stop();
    Measurement { label, counts }
}

async fn wait_for_search_index(target: &BenchmarkTarget) {
    let mut client = Client::connect(target.get_endpoint()).await;
    let mut response = json!(null);
    let poll = async {
        loop {
            response = client.search_tools("run a query").await;
            if response["incomplete"].is_null() {
                return;
            }
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
    };
    let result = tokio::time::timeout(INDEXING_TIMEOUT, poll).await;
    assert!(result.is_ok(), "the search index is incomplete: {response}");
}

fn print_tables(measurements: &[&Measurement]) {
    let format_row = |name: &str, format_cell: &dyn Fn(&Measurement) -> String| {
        let cells: Vec<_> =
            measurements.iter().map(|measurement| format_cell(measurement)).collect();
        format!("| {name} | {} |", cells.join(" | "))
    };
    let print_header = |name| {
        println!("{}", format_row(name, &|measurement| measurement.label.into()));
        println!("|---|{}", "--:|".repeat(measurements.len()));
    };
    print_header("Task");
    for (index, name) in TASK_NAMES.iter().enumerate() {
        let format_total =
            |measurement: &Measurement| measurement.counts[index].get_total().to_string();
        println!("{}", format_row(name, &format_total));
    }
    println!();
    print_header("All eight tasks");
    let print_sum = |name, get_count: fn(&TokenCounts) -> usize| {
        let format_sum = |measurement: &Measurement| {
            measurement.counts.iter().map(get_count).sum::<usize>().to_string()
        };
        println!("{}", format_row(name, &format_sum));
    };
    print_sum("Definitions", |counts| counts.definitions);
    print_sum("Search responses", |counts| counts.search_responses);
    print_sum("Arguments", |counts| counts.arguments);
    print_sum("Results", |counts| counts.results);
    print_sum("Total", TokenCounts::get_total);
    print_sum("Number of calls", |counts| counts.call_count);
    println!();
}
