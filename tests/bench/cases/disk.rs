//! The disk fills up under a working gateway, and is freed again. Then the gateway is killed.

use std::{
    fs,
    io::{self, Read},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use crate::{
    BenchmarkOptions,
    harness::{
        BenchmarkTarget, Client, ClientEndpoint, MockUpstream, get_result_text, get_task_id,
    },
};

const WARM_UP_DURATION: Duration = Duration::from_secs(2);
const DISK_FULL_DURATION: Duration = Duration::from_secs(15);
/// Longer than the gateway's pause between attempts to store a result.
const RECOVERY_DURATION: Duration = Duration::from_secs(7);

pub async fn run_benchmark(options: &BenchmarkOptions) {
    let disk =
        tempfile::tempdir_in(options.small_disk.as_ref().expect("--small-disk names a directory"))
            .unwrap();
    let data = disk.path().join("data");
    let filler_path = disk.path().join("ballast");
    let table = MockUpstream::new_stdio(&[]).build_server_table();
    let mut target = BenchmarkTarget::start_gateway(&format!(
        "data_dir = {data:?}\n{table}tools.sleep.promote_after_ms = 1"
    ))
    .await;

    let end = Instant::now() + WARM_UP_DURATION + DISK_FULL_DURATION;
    let workload =
        join_all((0..4).map(|number| create_tasks_until(end, target.get_endpoint(), number)));
    let fill = async {
        sleep(WARM_UP_DURATION).await;
        let mut zeros = io::repeat(0).take(1 << 30);
        let full = io::copy(&mut zeros, &mut fs::File::create(&filler_path).unwrap());
        assert_eq!(full.expect_err("the disk is not small").kind(), io::ErrorKind::StorageFull);
        let mut keys = Vec::new();
        while Instant::now() < end {
            let output = target.try_run_command(&["key", "create", "bob", "--group", "team"]);
            keys.push(output.status.success().then(|| String::from_utf8(output.stdout).unwrap()));
            sleep(Duration::from_millis(500)).await;
        }
        keys
    };
    let (calls, keys) = tokio::join!(workload, fill);
    fs::remove_file(filler_path).unwrap();
    sleep(RECOVERY_DURATION).await;
    target.restart().await;

    let calls = calls.concat();
    let mut client = Client::connect(target.get_endpoint()).await;
    let tasks: Vec<_> = calls.iter().flatten().collect();
    for (id, expected) in &tasks {
        assert_eq!(get_result_text(&client.get_task_result(id).await), expected);
    }
    for key in keys.iter().flatten() {
        Client::connect(&ClientEndpoint {
            key: key.trim().into(),
            ..target.get_endpoint().clone()
        })
        .await;
    }
    let audit_log = target.run_command(&[
        "audit",
        "--format",
        "jsonl",
        "--event",
        "tools/call",
        "--tool",
        "sleep",
    ]);
    assert_eq!(audit_log.lines().count(), calls.len());
    println!(
        "All {} calls are in the trail. {} became tasks, whose results are all there, and the others were answered inline.",
        calls.len(),
        tasks.len()
    );
    println!(
        "Of {} keys asked for meanwhile, the {} that were printed work.",
        keys.len(),
        keys.iter().flatten().count()
    );
}

/// For each call that became a task, its id and the result that it must have.
async fn create_tasks_until(
    end: Instant,
    endpoint: &ClientEndpoint,
    number: usize,
) -> Vec<Option<(String, String)>> {
    let mut client = Client::connect(endpoint).await;
    let mut calls = Vec::new();
    while Instant::now() < end {
        let label = format!("{number}-{} ", calls.len()).repeat(500);
        let result =
            client.call_via_router("bench__sleep", json!({ "ms": 300, "label": label })).await;
        let task = get_task_id(&result);
        let expected = format!("slept {label}");
        assert!(task.is_some() || get_result_text(&result) == expected, "{result}");
        calls.push(task.zip(Some(expected)));
        sleep(Duration::from_millis(20)).await;
    }
    calls
}
