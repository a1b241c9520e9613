//! A reload or a suspension while a server is downloading or starting.

use std::{fs, process::Command};

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

/// Installs `program`, which runs the mock. While `logs/paused-<VERSION>` exists, it logs that and
/// waits.
fn install_gated_program(environment: &TestEnvironment, program: &str) {
    let script = format!(
        "#!/bin/sh\ngate={logs:?}/paused-$VERSION\n\
         [ -e \"$gate\" ] && echo paused >> {logs:?}/gate.log\n\
         while [ -e \"$gate\" ]; do sleep 0.02; done\nexec {:?}\n",
        get_fixture_binary_path(),
        logs = environment.resolve_path("logs"),
    );
    let source = environment.resolve_path("gated.sh");
    fs::write(&source, script).unwrap();
    // If this process wrote the file, another thread's fork could make its `exec` fail as busy.
    let status =
        Command::new("install").arg(source).arg(environment.resolve_path(program)).status();
    assert!(status.unwrap().success());
}

fn build_table(environment: &TestEnvironment, program: &str, version: u32) -> String {
    format!(
        "[servers.mock]\ncommand = {:?}\nargs = ['package']\nsandbox = false\n\
         env.VERSION = '{version}'\npromote_after_ms = 60000\n",
        environment.resolve_path(program),
    )
}

async fn create_environment(program: &str) -> TestEnvironment {
    let environment = TestEnvironment::new("").await.with_sqlite();
    install_gated_program(&environment, program);
    environment.write_config(&build_table(&environment, program, 1));
    environment.start_gateway_with_catalogs().await.stop();
    fs::write(environment.resolve_path("logs/paused-1"), "").unwrap();
    environment
}

#[tokio::test]
async fn reload_during_download_moves_call_to_new_definition() {
    let environment = create_environment("npx").await;
    fs::remove_dir_all(environment.resolve_path("data/packages")).unwrap();
    let gateway = environment.start_single_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let reload = async {
        environment.wait_for_event("gate", "paused").await;
        environment.reload_config(&build_table(&environment, "npx", 2)).await;
    };
    let (process_info, ()) = tokio::join!(client.get_process_info("mock"), reload);
    assert_eq!(process_info["env"]["VERSION"], "2");
}

#[tokio::test]
async fn holder_suspended_during_start_loses_directory() {
    let environment = create_environment("server").await;
    let holder = environment.start_single_gateway();
    let client = holder.connect_client(ProtocolMode::Legacy).await;
    let take_over = async {
        environment.wait_for_event("gate", "paused").await;
        let lock_path = environment.resolve_path("data/instances/.locks/mock/user-admin.start");
        wait_until("the start lock is released", async || {
            fs::File::open(&lock_path).unwrap().try_lock().is_ok()
        })
        .await;
        // In a write transaction, a suspended process would also block the store.
        let store_lock = environment.lock_tasks().await;
        holder.process.send_signal(Signal::STOP);
        drop(store_lock);
        fs::remove_file(environment.resolve_path("logs/paused-1")).unwrap();
        let result = environment.run_json_command(&["call", "mcp__mock__count"]);
        holder.process.send_signal(Signal::CONT);
        result
    };
    let (holder_result, result) =
        tokio::join!(client.call_via_router("mock__echo", json!({})), take_over);
    assert_eq!(get_result_text(&result), "1");
    assert_ne!(holder_result["isError"], true, "{holder_result}");
}
