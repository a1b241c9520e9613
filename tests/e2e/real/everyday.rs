//! Search quality on requests in a person's words, over the reference catalogs. The requests are a
//! held-out test: these tests print only aggregate metrics, and nothing may be tuned to them.

use serde_json::{Value, json};

use super::{create_environment_with_model, get_required_env, reference::list_catalog_paths};
use crate::support::*;

const ENGLISH_QUERIES: &str = include_str!("../../data/everyday/en.jsonl");
const CHINESE_QUERIES: &str = include_str!("../../data/everyday/zh.jsonl");

/// Sorted by server name.
fn read_catalogs() -> Vec<Value> {
    let mut paths = list_catalog_paths();
    paths.sort();
    paths
        .iter()
        .map(|path| serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap())
        .collect()
}

/// Returns the metrics of `gateway evaluate` for `queries` over the reference catalogs.
fn evaluate_queries(environment: &TestEnvironment, queries: &str, flags: &[&str]) -> Value {
    let directory = environment.resolve_path("everyday");
    std::fs::create_dir_all(&directory).unwrap();
    let catalog = json!({ "servers": read_catalogs() });
    std::fs::write(directory.join("catalog.json"), catalog.to_string()).unwrap();
    std::fs::write(directory.join("queries.jsonl"), queries).unwrap();
    let arguments = [&["evaluate", "--json", directory.to_str().unwrap()], flags].concat();
    let metrics = environment.run_json_command(&arguments)["sets"][0].take();
    println!("{metrics}");
    metrics
}

fn get_metric(metrics: &Value, name: &str) -> f64 {
    metrics[name].as_f64().unwrap()
}

/// Returns the hit@5 of the queries that only `servers` can answer, without the shipped examples of
/// `excluded_servers`.
fn measure_without_examples(
    environment: &TestEnvironment,
    servers: &[String],
    excluded_servers: &[String],
) -> f64 {
    let is_selected = |line: &&str| {
        let query: Value = serde_json::from_str(line).unwrap();
        let mut labels = query["relevant"].as_array().unwrap().iter();
        labels.all(|label| servers.iter().any(|server| label["server"] == *server))
    };
    let queries: Vec<_> = ENGLISH_QUERIES.lines().filter(is_selected).collect();
    let patterns: Vec<_> = excluded_servers.iter().map(|server| format!("{server}/*")).collect();
    environment.write_config(&format!("search.exclude_shipped_examples = {patterns:?}"));
    get_metric(&evaluate_queries(environment, &queries.join("\n"), &[]), "hit_at_5")
}

#[tokio::test]
#[ignore = "needs the reference data, the model and ONNX Runtime"]
async fn default_search_meets_its_hit_rates_response_size_and_fairness() {
    let mut environment = create_environment_with_model("").await;
    environment.set_env("ORT_DYLIB_PATH", &get_required_env("TEST_ONNX_RUNTIME"));
    let english = evaluate_queries(&environment, ENGLISH_QUERIES, &["--tokens"]);
    let chinese = evaluate_queries(&environment, CHINESE_QUERIES, &["--tokens"]);
    let unrelated = ["bake sourdough bread", "play some jazz", "call me a taxi", "order a pizza"]
        .map(|query| json!({ "query": query, "relevant": [] }).to_string());
    let unrelated = evaluate_queries(&environment, &unrelated.join("\n"), &["--tokens"]);

    let servers: Vec<String> =
        read_catalogs().iter().map(|catalog| catalog["name"].as_str().unwrap().into()).collect();
    let hit_rate_losses = [0, 1].map(|offset| {
        let half: Vec<_> = servers.iter().skip(offset).step_by(2).cloned().collect();
        measure_without_examples(&environment, &half, &servers)
            - measure_without_examples(&environment, &half, &half)
    });

    assert!(get_metric(&english, "hit_at_1") >= 70.0);
    assert!(get_metric(&english, "hit_at_5") >= 92.0);
    assert!(get_metric(&english, "clear_precision") >= 90.0);
    assert!(get_metric(&english, "median_tokens") <= 450.0);
    assert!(get_metric(&chinese, "hit_at_5") >= 70.0);
    assert!(get_metric(&unrelated, "max_no_match_tokens") <= 200.0);
    // The target is 2 points. One query is 1.6, and the int8 model's vectors vary with the CPU.
    assert!(hit_rate_losses.iter().all(|loss| *loss <= 5.0), "{hit_rate_losses:?}");
}

#[tokio::test]
#[ignore = "downloads the multilingual model, and needs the reference data and ONNX Runtime"]
async fn multilingual_model_is_downloaded_and_meets_its_hit_rates() {
    let mut environment = TestEnvironment::new("search.model = \"multilingual\"").await;
    environment.set_env("GATEWAY_SEARCH__EMBEDDINGS", "true");
    environment.set_env("ORT_DYLIB_PATH", &get_required_env("TEST_ONNX_RUNTIME"));
    for metrics in [ENGLISH_QUERIES, CHINESE_QUERIES]
        .map(|queries| evaluate_queries(&environment, queries, &[]))
    {
        assert!(get_metric(&metrics, "hit_at_5") >= 85.0);
        assert!(get_metric(&metrics, "clear_precision") >= 90.0);
    }
}
