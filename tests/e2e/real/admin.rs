//! The admin pages in Chromium, and the metrics under Prometheus's own linter.

use std::{fs, process::Command};

use serde_json::json;

use super::clients::run_client;
use crate::{credentials::build_per_user_token_table, support::*, telemetry::fetch_metrics};

#[tokio::test]
#[ignore = "needs Node.js and Chromium"]
async fn admin_pages_perform_primary_actions_and_escape_untrusted_text() {
    let config = [
        "groups.team.allow = ['*']".into(),
        build_fixture_table("mock", "")
            + "isolation = 'shared'\nhold_changes = true\ntools.sleep.promote_after_ms = 50",
        build_per_user_token_table("forge", ""),
        build_fixture_table("broken", "--fail-while ${config_dir}/logs"),
    ];
    let environment = TestEnvironment::new(&config.concat()).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let config_file = environment.resolve_path("gateway.toml");
    run_client("node", "admin.mjs", &gateway.url, &gateway.key, &[&config_file.to_string_lossy()]);
}

#[tokio::test]
#[ignore = "needs Node.js and Chromium"]
async fn forms_are_processed_once_and_live_rows_keep_their_position() {
    let config =
        build_fixture_table("mock", "") + "isolation = 'shared'\ntools.sleep.promote_after_ms = 50";
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    run_client("node", "forms.mjs", &gateway.url, &gateway.key, &[]);
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn promtool_accepts_metrics() {
    let environment = TestEnvironment::new(
        &(build_fixture_table("mock", "") + "tools.sleep.promote_after_ms = 1"),
    )
    .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    client.get_task_result(&client.call_as_task("mock__sleep", json!({})).await).await;
    client.call_via_router("mock__crash", json!({})).await;
    let (_, text) = fetch_metrics(&gateway, &gateway.key).await;
    assert_contains(&text, "mcp_client_operation_duration_seconds_bucket{error_type=");
    fs::write(environment.resolve_path("metrics"), text).unwrap();
    let input = fs::File::open(environment.resolve_path("metrics")).unwrap();
    let output = Command::new("promtool").args(["check", "metrics"]).stdin(input).output().unwrap();
    assert!(output.status.success(), "{}{}", decode_stdout(&output), decode_stderr(&output));
}
