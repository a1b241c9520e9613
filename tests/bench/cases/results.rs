//! The latency of a 16 MiB result's preview, and of reading parts of the stored result.

use rand::prelude::*;
use serde_json::{Value, json};

use crate::harness::{BenchmarkTarget, Client, MockUpstream, measure_median_ms};

const RESULT_BYTES: usize = 16 << 20;
const SAMPLE_COUNT: usize = 11;

/// Joins seeded random items, so that the text does not compress better than real data.
fn generate_items(separator: &str, format_item: impl Fn(&mut StdRng) -> String) -> String {
    let mut rng = StdRng::seed_from_u64(1);
    let mut items = Vec::new();
    let mut message_bytes = 0;
    while message_bytes < RESULT_BYTES {
        let item = format_item(&mut rng);
        message_bytes += json!(item).to_string().len();
        items.push(item);
    }
    items.join(separator)
}

fn generate_log() -> String {
    generate_items("\n", |rng| {
        let request_id: u64 = rng.random();
        let duration_ms = rng.random_range(1..900);
        format!(
            "INFO request {request_id:x} for /api/orders/{} took {duration_ms} ms",
            request_id % 100_000
        )
    })
}

fn generate_records() -> String {
    let records = generate_items(",", |rng| {
        let region = ["north", "south", "east", "west"].choose(rng);
        let id: u32 = rng.random();
        json!({ "id": id, "customer": format!("Customer {}", id % 10_000), "region": region, "total": rng.random_range(1..99_999) })
            .to_string()
    });
    format!(r#"{{"rows":[{records}]}}"#)
}

async fn measure_read_ms(client: &mut Client, result_id: &Value, mut arguments: Value) -> f64 {
    arguments["resultId"] = result_id.clone();
    measure_median_ms(SAMPLE_COUNT, async |_| {
        let page = client.call_tool("mcp__router__read_result", arguments.clone()).await;
        assert_ne!(page["isError"], true, "{page}");
    })
    .await
}

pub async fn run_benchmark() {
    println!(
        "| Result | Preview ms | Gateway CPU ms | Page ms | `grep` ms | Whole, without a preview ms |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    let file = tempfile::NamedTempFile::new().unwrap();
    let table = MockUpstream::new_stdio(&[]).build_server_table();
    let settings = format!("{table}read_paths = [{}]", json!(file.path()));
    for (label, text, page_arguments) in [
        ("Log lines", generate_log(), json!({ "offset": 8_000_000, "limit": 8_000 })),
        (
            "JSON records",
            generate_records(),
            json!({ "path": "/rows", "offset": 100_000, "limit": 50 }),
        ),
    ] {
        std::fs::write(&file, json!({ "content": [{ "type": "text", "text": text }] }).to_string())
            .unwrap();
        let target = BenchmarkTarget::start_gateway(&settings).await;
        let mut client = Client::connect(target.get_endpoint()).await;
        let arguments = json!({ "result_file": file.path() });
        let preview = client.call_via_router("bench__raw", arguments.clone()).await;
        let result_id = &preview["_meta"]["gateway/resultId"];

        let initial_cpu_us = target.process.get_cpu_time_us();
        let preview_ms = measure_median_ms(SAMPLE_COUNT, async |_| {
            let preview = client.call_via_router("bench__raw", arguments.clone()).await;
            assert!(preview["_meta"]["gateway/resultId"].is_string());
        })
        .await;
        let cpu_ms =
            (target.process.get_cpu_time_us() - initial_cpu_us) / 1e3 / SAMPLE_COUNT as f64;
        let page_ms = measure_read_ms(&mut client, result_id, page_arguments).await;
        let grep_ms = measure_read_ms(&mut client, result_id, json!({ "grep": "12345" })).await;
        let wrapper = json!({ "name": "mcp__bench__raw", "arguments": arguments, "full": true });
        let whole_ms = measure_median_ms(SAMPLE_COUNT, async |_| {
            let result = client.call_tool("mcp__router__call_tool", wrapper.clone()).await;
            assert!(result["content"][0]["text"] == text);
        })
        .await;
        println!(
            "| {label} | {preview_ms:.0} | {cpu_ms:.0} | {page_ms:.1} | {grep_ms:.0} | {whole_ms:.0} |"
        );
    }
}
