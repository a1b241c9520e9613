//! What the benchmarks share: the processes under measurement, their clients, and the load.

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../../e2e/support/browser.rs"]
mod browser;
mod client;
mod load;
pub mod process;
mod stdio;
mod target;
mod upstream;

use std::{sync::LazyLock, time::Instant};

pub use browser::Browser;
pub use client::{Client, ClientEndpoint, ToolRoute, get_result_text, get_task_id};
pub use load::{Payload, Workload};
pub use target::BenchmarkTarget;
pub use upstream::MockUpstream;

pub static HTTP_CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
    let builder = reqwest::Client::builder().no_proxy();
    builder.redirect(reqwest::redirect::Policy::none()).build().unwrap()
});

pub fn compute_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn get_elapsed_ms(started_at: Instant) -> f64 {
    started_at.elapsed().as_secs_f64() * 1e3
}

/// In milliseconds.
pub async fn measure_median_ms(times: usize, mut workload: impl AsyncFnMut(usize)) -> f64 {
    let mut samples = Vec::new();
    for iteration in 0..times {
        let started_at = Instant::now();
        workload(iteration).await;
        samples.push(get_elapsed_ms(started_at));
    }
    compute_median(samples)
}
