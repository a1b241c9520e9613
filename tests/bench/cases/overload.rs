//! Four times a user's concurrency limit, followed by normal load.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;

use crate::harness::{
    BenchmarkTarget, Client, MockUpstream, compute_median, get_elapsed_ms, get_result_text,
    measure_median_ms,
};

const CLIENT_COUNT: usize = 1024;

pub async fn run_benchmark() {
    let target = BenchmarkTarget::start_gateway(&format!(
        "limits.calls_per_second = 200\n{}",
        MockUpstream::new_stdio(&[]).build_server_table()
    ))
    .await;
    // Modern clients have no handshake, which would also count against the limits.
    let endpoint =
        crate::harness::ClientEndpoint { is_modern: true, ..target.get_endpoint().clone() };
    let mut probe_client = Client::connect(&endpoint).await;
    let mut echo = async |_| {
        assert_eq!(
            get_result_text(
                &probe_client.call_via_router("bench__echo", json!({ "text": "hi" })).await
            ),
            "hi"
        )
    };
    let before = measure_median_ms(99, &mut echo).await;

    let end = Instant::now() + Duration::from_secs(10);
    let run_client = async |_| {
        let mut client = Client::connect(&endpoint).await;
        let mut rejections = Vec::new();
        let mut served_count = 0;
        while let started_at = Instant::now()
            && started_at < end
        {
            let result = client.call_via_router("bench__sleep", json!({ "ms": 2000 })).await;
            match get_result_text(&result) {
                "slept " => served_count += 1,
                rejection if rejection.contains("did not run: over `limits.") => {
                    rejections.push(get_elapsed_ms(started_at))
                }
                other => panic!("{other}"),
            }
        }
        (rejections, served_count)
    };
    let (rejections, served_count): (Vec<_>, Vec<usize>) =
        join_all((0..CLIENT_COUNT).map(run_client)).await.into_iter().unzip();
    let rejections = rejections.concat();
    let served_count = served_count.iter().sum::<usize>();
    let count = rejections.len();
    let slowest = rejections.iter().copied().fold(0.0, f64::max);
    println!(
        "{served_count} calls were served. {count} were refused, in {:.0} ms at the median and {slowest:.0} at most.",
        compute_median(rejections)
    );
    let after = measure_median_ms(99, &mut echo).await;
    let peak = target.process.get_peak_memory_mib();
    println!(
        "A call took {before:.2} ms before and {after:.2} ms straight after. The peak was {peak:.0} MiB."
    );
}
