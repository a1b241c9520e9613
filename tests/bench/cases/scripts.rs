//! The duration of an empty script, and of calls from a script beside the same calls from a client.

use serde_json::json;

use crate::harness::{BenchmarkTarget, Client, MockUpstream, get_result_text, measure_median_ms};

const CALL_COUNT: usize = 200;
const SAMPLE_COUNT: usize = 51;

async fn measure_script_ms(client: &mut Client, code: &str, expected: &str) -> f64 {
    measure_median_ms(SAMPLE_COUNT, async |_| {
        let result = client.call_tool("mcp__router__run_script", json!({ "code": code })).await;
        assert_eq!(get_result_text(&result), expected);
    })
    .await
}

pub async fn run_benchmark() {
    let table = MockUpstream::new_stdio(&[]).build_server_table();
    let target = BenchmarkTarget::start_gateway(&table).await;
    let mut client = Client::connect(target.get_endpoint()).await;
    let direct_ms = measure_median_ms(SAMPLE_COUNT, async |_| {
        for _ in 0..CALL_COUNT {
            let result = client.call_via_router("bench__echo", json!({ "text": "hello" })).await;
            assert_eq!(get_result_text(&result), "hello");
        }
    })
    .await;

    let empty_ms =
        measure_script_ms(&mut client, "", "The script ended without a `return` value or a log.")
            .await;
    println!("An empty script takes {empty_ms:.1} ms.\n");
    println!("| {CALL_COUNT} calls | ms | Ratio |\n|---|--:|--:|");
    println!("| From a client, in sequence | {direct_ms:.1} | 1.00 |");
    let call = "tools.call('mcp__bench__echo', { text: 'hello' })";
    let sequential_code = format!(
        "let text; for (let i = 0; i < {CALL_COUNT}; i++) text = await {call}; return text"
    );
    let concurrent_code = format!(
        "return (await Promise.all(Array.from({{ length: {CALL_COUNT} }}, () => {call}))).pop()"
    );
    for (label, code) in [("in sequence", sequential_code), ("with `Promise.all`", concurrent_code)]
    {
        let script_ms = measure_script_ms(&mut client, &code, "hello").await;
        println!("| From a script, {label} | {script_ms:.1} | {:.2} |", script_ms / direct_ms);
    }
}
