//! Clients that call `echo` in a closed loop. Every byte of every reply is checked.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use serde::Deserialize;

use super::{BenchmarkTarget, Client, compute_median};

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(20);
const WARM_UP_DURATION: Duration = Duration::from_millis(500);

/// A JSON value that begins with a string, into which each call writes its own mark.
#[derive(Clone)]
pub struct Payload {
    pub marker_prefix: &'static str,
    pub marker_suffix: Bytes,
}

impl Payload {
    /// `piece` is JSON-escaped, and repeated up to about this size.
    pub fn from_repeated_text(fragment: &str, bytes: usize) -> Self {
        Self {
            marker_prefix: "\"",
            marker_suffix: (fragment.repeat(bytes / fragment.len()) + "\"").into(),
        }
    }
}

#[derive(Clone)]
pub struct Workload {
    pub client_count: usize,
    pub payload: Payload,
    pub duration: Duration,
}

#[derive(Clone, Copy)]
pub struct RoundStats {
    pub call_count: usize,
    pub calls_per_second: f64,
    pub cpu_us: f64,
    pub latency_us: f64,
}

impl Workload {
    pub fn with_small_payload(clients: usize, duration: Duration) -> Self {
        Self {
            client_count: clients,
            payload: Payload::from_repeated_text("some text ", 32),
            duration,
        }
    }

    /// Returns `None` if the target stops responding. Clients use its endpoints round-robin.
    pub async fn run_round(&self, target: &BenchmarkTarget) -> Option<RoundStats> {
        let endpoints = stream::iter(target.endpoints.iter().cycle().take(self.client_count));
        let clients: Vec<_> = endpoints.map(Client::connect).buffered(64).collect().await;
        let started_at = Instant::now();
        let cpu_before = target.process.get_cpu_time_us();
        let runs = clients.into_iter().enumerate().map(|(number, client)| {
            tokio::spawn(call_echo_until(
                started_at + self.duration,
                client,
                number,
                self.payload.clone(),
            ))
        });
        let runs =
            tokio::time::timeout(self.duration + RESPONSE_TIMEOUT, join_all(runs)).await.ok()?;
        let latencies: Vec<f64> = runs.into_iter().flat_map(Result::unwrap).collect();
        let calls = latencies.len();
        Some(RoundStats {
            call_count: calls,
            calls_per_second: calls as f64 / started_at.elapsed().as_secs_f64(),
            cpu_us: (target.process.get_cpu_time_us() - cpu_before) / calls as f64,
            latency_us: compute_median(latencies),
        })
    }

    /// Returns each target's median round. Rounds are interleaved, so background load affects all.
    pub async fn compare_targets(
        &self,
        targets: &[&BenchmarkTarget],
        rounds: usize,
    ) -> Vec<Option<RoundStats>> {
        let mut results = Vec::new();
        for target in targets {
            results.push(
                Self { duration: WARM_UP_DURATION, ..self.clone() }
                    .run_round(target)
                    .await
                    .map(|_| Vec::new()),
            );
        }
        for _ in 0..rounds {
            for (target, result) in targets.iter().zip(&mut results) {
                if let Some(earlier) = result.take() {
                    *result =
                        self.run_round(target).await.map(|round| [earlier, vec![round]].concat());
                }
            }
        }
        results.into_iter().map(|rounds| Some(RoundStats::compute_median(&rounds?))).collect()
    }
}

impl RoundStats {
    fn compute_median(rounds: &[Self]) -> Self {
        let compute_field_median =
            |value: fn(&Self) -> f64| compute_median(rounds.iter().map(value).collect());
        Self {
            call_count: compute_field_median(|round| round.call_count as f64) as usize,
            calls_per_second: compute_field_median(|round| round.calls_per_second),
            cpu_us: compute_field_median(|round| round.cpu_us),
            latency_us: compute_field_median(|round| round.latency_us),
        }
    }
}

/// The latency of each call.
async fn call_echo_until(
    end: Instant,
    mut client: Client,
    number: usize,
    payload: Payload,
) -> Vec<f64> {
    let mut latencies = Vec::new();
    while let started_at = Instant::now()
        && (started_at < end || latencies.is_empty())
    {
        let start = format!("{}{number}-{} ", payload.marker_prefix, latencies.len());
        let (id, reply) = client.call_echo(&start, payload.marker_suffix.clone()).await;
        latencies.push(started_at.elapsed().as_secs_f64() * 1e6);
        let response_id = parse_echo_response_id(&reply, &start, &payload.marker_suffix);
        assert_eq!(response_id, Some(id), "wrong reply: {:.300}", String::from_utf8_lossy(&reply));
    }
    latencies
}

/// The payload is compared as bytes and only the rest is parsed, so that checking costs less than
/// relaying.
fn parse_echo_response_id(reply: &[u8], start: &str, rest: &[u8]) -> Option<u64> {
    #[derive(Deserialize)]
    struct EchoResponse {
        id: u64,
        result: EchoResult,
    }
    #[derive(Deserialize)]
    struct EchoResult {
        content: [ContentBlock; 1],
    }
    #[derive(Deserialize)]
    struct ContentBlock {
        text: bool,
    }
    let (before, payload) = reply.split_at(memchr::memmem::find(reply, start.as_bytes())?);
    let remainder = [before, b"true", payload[start.len()..].strip_prefix(rest)?].concat();
    let EchoResponse { id, result } = serde_json::from_slice(&remainder).ok()?;
    result.content[0].text.then_some(id)
}
