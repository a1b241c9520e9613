//! Large messages of the kinds that tools carry. Each goes in as an argument and comes back as the
//! result.

use crate::{
    BenchmarkOptions,
    harness::{BenchmarkTarget, MockUpstream, Payload, Workload},
};

const PAYLOAD_SIZES_BYTES: [usize; 3] = [(16 << 20) / 100, (16 << 20) / 10, 16 << 20];

fn build_payloads(bytes: usize) -> [(&'static str, Payload); 3] {
    let record =
        r#",{"id":48213,"title":"Größe prüfen","tags":["a","b"],"done":false,"cost":12.5}"#;
    let records = format!("\"{}]", record.repeat(bytes / record.len()));
    [
        ("Base64 image", Payload::from_repeated_text("iVBORw0KGgoAAAANSUhEUgAA+/8A", bytes)),
        (
            "Source code",
            Payload::from_repeated_text(
                r#"    if (name == \"数据\") {\n\tprint(\"a\\b\");\n    }\n"#,
                bytes,
            ),
        ),
        ("JSON records", Payload { marker_prefix: "[\"", marker_suffix: records.into() }),
    ]
}

pub async fn run_benchmark(options: &BenchmarkOptions) {
    println!(
        "| Upstream | Payload | CPU ms a call, 0.16 MiB | 1.6 MiB | 16 MiB | Latency ms, 16 MiB | Peak MiB |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|");
    let upstreams = [
        ("stdio", MockUpstream::new_stdio(&[])),
        ("HTTP", MockUpstream::start_http(&[])),
        ("HTTP, streamed", MockUpstream::start_http(&["--sse"])),
    ];
    for (transport, upstream) in upstreams {
        for kind in 0..3 {
            let settings = format!("results.max_tokens = 0\n{}", upstream.build_server_table());
            let target = BenchmarkTarget::start_gateway(&settings).await;
            let mut rounds = Vec::new();
            for bytes in PAYLOAD_SIZES_BYTES {
                let load = Workload {
                    client_count: 1,
                    payload: build_payloads(bytes)[kind].1.clone(),
                    duration: options.get_round_duration(),
                };
                rounds.extend(load.compare_targets(&[&target], 1).await[0]);
            }
            let cpu: Vec<_> =
                rounds.iter().map(|round| format!("{:.2}", round.cpu_us / 1e3)).collect();
            let name = build_payloads(0)[kind].0;
            let latency = rounds[2].latency_us / 1e3;
            let peak = target.process.get_peak_memory_mib();
            println!("| {transport} | {name} | {} | {latency:.0} | {peak:.0} |", cpu.join(" | "));
        }
    }
}
