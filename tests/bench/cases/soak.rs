//! A mixed workload in both protocol modes, with server kills, config edits and client disconnects.
//!
//! Every response is verified. A call may fail only just after a kill, and must report the failure.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    fs,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use rand::{random_range, seq::IndexedRandom};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    BenchmarkOptions,
    harness::{
        BenchmarkTarget, Client, ClientEndpoint, MockUpstream, get_result_text, get_task_id,
    },
};

const USER_COUNT: usize = 50;
/// Only these have a file server each, since it takes 100 MiB.
const FILESYSTEM_USER_COUNT: usize = 6;
const RESPONSE_TIMEOUT: Duration = Duration::from_mins(1);
const KILL_INTERVAL: Duration = Duration::from_secs(10);
const CONFIG_EDIT_INTERVAL: Duration = Duration::from_secs(25);
/// How long a killed server may go on failing calls.
const POST_KILL_ERROR_WINDOW: Duration = Duration::from_secs(3);
/// Each stdio server, and a word of its command line.
const KILL_TARGETS: [(&str, &str); 5] = [
    ("bench-own", "is-per-user"),
    ("bench-shared", "is-shared"),
    ("bench-files", "server-filesystem"),
    ("bench-everything", "server-everything"),
    ("bench-time", "mcp-server-time"),
];

/// Results and the audit log are kept for a short time, so that the store's size can level off.
fn build_config(remote: &MockUpstream, config_version: usize) -> String {
    let per_user =
        MockUpstream::new_stdio(&["--tag", "is-per-user"]).build_named_server_table("bench-own");
    let shared = MockUpstream::new_stdio(&["--modern", "--tag", "is-shared"])
        .build_named_server_table("bench-shared");
    format!(
        r#"limits.calls_per_second = 200
async.result_ttl_ms = 120000
results.max_tokens = 0
audit.max_bytes = 16000000
{per_user}tools.sleep.promote_after_ms = 20
env.EDITION = "{}"
{shared}isolation = "shared"
env.EDITION = "{config_version}"
{}description = "Edition {config_version}"
[servers.bench-files]
command = "npx"
args = ["-y", "@modelcontextprotocol/server-filesystem@2026.7.10", "${{instance_dir}}"]
[servers.bench-everything]
command = "npx"
args = ["-y", "@modelcontextprotocol/server-everything@2026.8.31"]
isolation = "shared"
[servers.bench-time]
command = "uvx"
args = ["mcp-server-time==2026.10.19"]
isolation = "shared""#,
        config_version / 4,
        remote.build_named_server_table("bench-remote"),
    )
}

#[derive(Default)]
struct SoakStats {
    counts: RefCell<HashMap<&'static str, u64>>,
    killed_at: RefCell<HashMap<&'static str, Instant>>,
    fault_count: Cell<u64>,
}

impl SoakStats {
    fn increment_counter(&self, counter_name: &'static str) {
        *self.counts.borrow_mut().entry(counter_name).or_default() += 1;
    }

    /// Calls a tool, waits for its task if any, and returns whether the result is correct.
    async fn call_and_verify(
        &self,
        client: &mut Client,
        [server, tool]: [&str; 2],
        arguments: Value,
        is_correct: impl Fn(&str) -> bool,
    ) -> bool {
        let started_at = Instant::now();
        let call = async {
            let result = client.call_via_router(&format!("{server}__{tool}"), arguments).await;
            let Some(task) = get_task_id(&result) else { return result };
            self.increment_counter("tasks");
            client.get_task_result(&task).await
        };
        let result = timeout(RESPONSE_TIMEOUT, call).await.expect("a reply is missing");
        let text = get_result_text(&result);
        let was_killed = self
            .killed_at
            .borrow()
            .get(server)
            .is_some_and(|killed_at| *killed_at + POST_KILL_ERROR_WINDOW > started_at);
        let reports_failure = text.contains("outcome is unknown") || text.contains("did not run");
        let is_correct = result["isError"] != true && is_correct(text);
        self.increment_counter(if is_correct { "right replies" } else { "errors" });
        if !(is_correct || was_killed && reports_failure) {
            self.fault_count.set(self.fault_count.get() + 1);
            println!("FAULT: {server} {tool}: {text:.500}");
        }
        is_correct
    }
}

pub async fn run_benchmark(options: &BenchmarkOptions) {
    let remote = MockUpstream::start_http(&["--sse"]);
    let target = BenchmarkTarget::start_gateway(&build_config(&remote, 0)).await;
    let stats = SoakStats::default();
    let endpoints: Vec<_> =
        (0..USER_COUNT).map(|number| target.create_user(&format!("user{number}"))).collect();
    // The real servers are downloaded first.
    let mut client = Client::connect(target.get_endpoint()).await;
    while client.search_tools("echo").await["incomplete"] != Value::Null {
        sleep(Duration::from_secs(1)).await;
    }

    let end = Instant::now() + Duration::from_secs(60 * options.minutes);
    let users = endpoints
        .iter()
        .enumerate()
        .map(|(number, endpoint)| run_workload_until(end, endpoint, number, &stats));
    let disturbances = async {
        tokio::join!(
            run_kill_loop(&target, &stats),
            run_config_edit_loop(&target, &remote, &stats),
            report_resource_usage(&target)
        )
    };
    tokio::select! {
        _ = join_all(users) => {}
        _ = disturbances => {}
    }
    let mut counts: Vec<_> = stats.counts.take().into_iter().collect();
    counts.sort_unstable();
    for (counter_name, count) in counts {
        println!("{count} {counter_name}");
    }
    assert_eq!(stats.fault_count.get(), 0, "some replies were wrong");
}

async fn run_workload_until(
    end: Instant,
    endpoint: &ClientEndpoint,
    user: usize,
    stats: &SoakStats,
) {
    let connect = async || {
        Client::connect(&ClientEndpoint { is_modern: rand::random(), ..endpoint.clone() }).await
    };
    let mut client = connect().await;
    for iteration in (0u64..).take_while(|_| Instant::now() < end) {
        sleep(Duration::from_millis(random_range(0..400))).await;
        let marker =
            format!("{user}-{iteration};").repeat(if iteration % 100 == 0 { 20_000 } else { 1 });
        let ends_with_marker =
            |text: &str| text.ends_with(&marker) && text.len() < marker.len() + 10;
        let (server, tool, arguments) = match random_range(0..20) {
            0 => {
                let call = client.call_via_router("bench-shared__sleep", json!({ "ms": 300 }));
                let _ = timeout(Duration::from_millis(random_range(0..100)), call).await;
                client = connect().await;
                stats.increment_counter("dropped connections");
                continue;
            }
            1 => {
                assert!(
                    client.search_tools("say text back").await["tools"][0]["name"]
                        .as_str()
                        .unwrap()
                        .ends_with("echo")
                );
                assert_eq!(
                    client.send_request("tools/list", json!({})).await["tools"]
                        .as_array()
                        .unwrap()
                        .len(),
                    4
                );
                continue;
            }
            2 => {
                let minute = format!("{:02}:{:02}", user % 24, iteration % 60);
                let zone = "UTC";
                let arguments =
                    json!({ "source_timezone": zone, "time": minute, "target_timezone": zone });
                stats
                    .call_and_verify(
                        &mut client,
                        ["bench-time", "convert_time"],
                        arguments,
                        |text| text.contains(&minute),
                    )
                    .await;
                continue;
            }
            3..6 if user < FILESYSTEM_USER_COUNT => {
                let write_arguments = json!({ "path": "note.txt", "content": marker });
                if !stats
                    .call_and_verify(
                        &mut client,
                        ["bench-files", "write_file"],
                        write_arguments,
                        |text| text.contains("note.txt"),
                    )
                    .await
                {
                    continue;
                }
                ("bench-files", "read_text_file", json!({ "path": "note.txt" }))
            }
            3..8 => ("bench-everything", "echo", json!({ "message": marker })),
            8..10 => ("bench-own", "sleep", json!({ "ms": 200, "label": marker })),
            10..13 => ("bench-own", "echo", json!({ "text": marker })),
            13..17 => {
                ("bench-shared", "echo", json!({ "text": marker, "ms": random_range(0..30) }))
            }
            _ => ("bench-remote", "echo", json!({ "text": marker })),
        };
        stats.call_and_verify(&mut client, [server, tool], arguments, ends_with_marker).await;
    }
}

async fn run_kill_loop(target: &BenchmarkTarget, stats: &SoakStats) {
    for (server, marker) in KILL_TARGETS.iter().cycle() {
        sleep(KILL_INTERVAL).await;
        let is_server_process = |pid: &u32| {
            fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|line| line.contains(marker))
        };
        let candidates: Vec<_> =
            target.process.list_descendants().into_iter().filter(is_server_process).collect();
        if let Some(pid) = candidates.choose(&mut rand::rng()) {
            stats.killed_at.borrow_mut().insert(server, Instant::now());
            let _ = kill_process(Pid::from_raw(*pid as i32).unwrap(), Signal::KILL);
            stats.increment_counter("kills");
        }
    }
}

async fn run_config_edit_loop(target: &BenchmarkTarget, remote: &MockUpstream, stats: &SoakStats) {
    for config_version in 1..=usize::MAX {
        sleep(CONFIG_EDIT_INTERVAL).await;
        target.update_config(&build_config(remote, config_version));
        stats.increment_counter("reloads");
    }
}

async fn report_resource_usage(target: &BenchmarkTarget) {
    println!("| Minute | MiB | Descriptors | Processes | Store, MiB |\n|--:|--:|--:|--:|--:|");
    // Just before the minute, when no reload is under way.
    sleep(Duration::from_secs(59)).await;
    for minute in 1..=u64::MAX {
        let files = fs::read_dir(target.resolve_path("data"))
            .unwrap()
            .map(|file| file.unwrap().metadata().unwrap());
        let store = files.filter(fs::Metadata::is_file).map(|file| file.len()).sum::<u64>() as f64
            / f64::from(1 << 20);
        let process = &target.process;
        let memory = process.get_resident_memory_mib();
        let processes = process.list_descendants().len();
        println!(
            "| {minute} | {memory:.0} | {} | {processes} | {store:.0} |",
            process.count_file_descriptors()
        );
        sleep(Duration::from_mins(1)).await;
    }
}
