//! `gateway backup` and `gateway restore`

use std::{fs, io::Read};

use serde_json::json;

use crate::{credentials::*, support::*};

const SECRET_KEY: &str = "a-secret-key-that-is-longer-than-32-characters";

async fn create_environment() -> TestEnvironment {
    let config = "limits.calls_per_second = 100000".to_owned()
        + &build_per_user_token_table("forge", "")
        + "tools.sleep.promote_after_ms = 1";
    let mut environment = TestEnvironment::new(&config).await;
    environment.set_env("GATEWAY_SECRET_KEY", SECRET_KEY);
    environment
}

/// The source uses SQLite, so the PostgreSQL run also tests a migration between the engines.
#[tokio::test(flavor = "multi_thread")]
async fn backup_under_load_restores_all_previously_stored_data() {
    let source = create_environment().await.with_sqlite();
    let gateway = source.start_gateway();
    let mut ada = TestUser::new(&source, &gateway, "ada").await;
    ada.submit_connect_form("forge", &[("secret.TOKEN", "hers")]).await;
    let shell = |command: &str| json!({ "command": command });
    let notes = format!("a/{}", "long name ".repeat(20));
    let write = format!(
        "cd && mkdir a && echo kept > '{notes}' && ln -s '{notes}' link && ln -s /etc/passwd out"
    );
    ada.client.call_tool_text("forge__shell", shell(&write)).await;
    let task = ada.client.call_as_task("forge__sleep", json!({ "label": "ünï\0" })).await;
    let result = ada.client.get_task_result(&task).await;
    wait_until("the audit entries were written", async || {
        source.read_audit_entries(&["--task", &task]).len() == 3
    })
    .await;
    let audit_entries = source.read_audit_entries(&["--limit", "1000"]);

    let client = ada.client.clone();
    let load = tokio::spawn(async move {
        loop {
            client.call_via_router("forge__sleep", json!({ "ms": 5 })).await;
            client
                .call_tool_text(
                    "forge__shell",
                    shell("cd; rm -rf busy; mkdir busy; seq 9999 > busy/$$"),
                )
                .await;
        }
    });
    let file = source.resolve_path("backup.tgz").display().to_string();
    let output = source.run_command(&["backup", &file]);
    assert_contains(decode_stderr(&output), "does not include the config or the secret key");
    // The second backup is taken from the engine of this test run.
    let first = create_environment().await;
    let second = create_environment().await;
    first.run_checked_command(&["restore", &file]);
    assert!(!load.is_finished());
    load.abort();
    first.run_checked_command(&["backup", "again.tgz"]);
    second.run_checked_command(&["restore", &first.resolve_path("again.tgz").to_string_lossy()]);

    let gateway = second.start_gateway();
    let mut client = ada.client;
    client.url.clone_from(&gateway.url);
    assert_eq!(client.get_process_info("forge").await["env"]["API_TOKEN"], "v1:hers");
    assert_eq!(
        client.call_tool_text("forge__shell", shell("cd; cat link; readlink out")).await,
        "kept\n/etc/passwd"
    );
    assert_eq!(client.get_task_result(&task).await, result);
    let restored = second.read_audit_entries(&["--limit", "100000"]);
    assert!(audit_entries.iter().all(|entry| restored.contains(entry)));
}

#[tokio::test]
async fn failed_restore_makes_no_changes() {
    let source = create_environment().await;
    let target = create_environment().await;
    source.run_checked_command(&["key", "create", "ada"]);
    fs::create_dir_all(source.resolve_path(&format!("data/instances/{}", "deep/".repeat(300))))
        .unwrap();
    assert_contains(
        decode_stderr(&source.run_command(&["backup", "backup.tgz"])),
        "nested too deeply",
    );
    assert_contains(decode_stderr(&source.run_command(&["backup", "backup.tgz"])), "exists");
    assert_contains(decode_stderr(&source.run_command(&["restore", "backup.tgz"])), "is not empty");

    let archive = fs::read(source.resolve_path("backup.tgz")).unwrap();
    let mut plain = Vec::new();
    let mut newer = Vec::new();
    let mut damaged = archive.clone();
    flate2::read::GzDecoder::new(&*archive).read_to_end(&mut plain).unwrap();
    plain[512] = b'9';
    flate2::read::GzEncoder::new(&*plain, Default::default()).read_to_end(&mut newer).unwrap();
    damaged[archive.len() - 6] ^= 1;
    for (bytes, expected_reason) in [
        (&*newer, "newer"),
        (&archive[..archive.len() - 4], "cut short"),
        (&damaged, "damaged"),
        (b"text", "not a backup"),
    ] {
        fs::write(target.resolve_path("bad.tgz"), bytes).unwrap();
        assert_contains(
            decode_stderr(&target.run_command(&["restore", "bad.tgz"])),
            expected_reason,
        );
    }
    target.run_checked_command(&["restore", &source.resolve_path("backup.tgz").to_string_lossy()]);
    assert_contains(target.run_checked_command(&["user", "list"]), "ada");
}
