//! Revoked and expired keys, and disabled and purged users.

use gateway_async_bridge::TaskQueries;
use gateway_core::credentials::CredentialQueries;
use serde_json::json;

use crate::{
    access::get_ping_status,
    credentials::{TestUser, build_per_user_token_table},
    oauth::*,
    support::*,
};

#[tokio::test]
async fn key_revocation_ends_only_its_streams_calls_sessions_and_grants() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let [key, other] = [(); 2].map(|()| environment.run_checked_command(&["key", "create", "ada"]));
    let mut browser = Browser::sign_in_with_key(&gateway, &key).await;
    let oauth = OAuthClient::new(&gateway).await;
    let tokens = oauth.obtain_tokens(&mut browser, &[]).await;
    let legacy = gateway.connect_with_key(&key).await;
    let modern =
        Client::connect(&gateway.url, get_access_token(&tokens), ProtocolMode::Modern).await;
    let streams = [
        MessageStream::open(&legacy, json!({})).await,
        MessageStream::open(&modern, json!({ "toolsListChanged": true })).await,
    ];
    let sleep = json!({ "name": "sleep", "arguments": { "ms": 600_000 } });
    let call = tokio::spawn(async move {
        legacy.with_path("/servers/mock/mcp").send_request("tools/call", sleep).await
    });
    environment.wait_for_event("mock", "call sleep").await;

    environment.run_checked_command(&["key", "revoke", &key]);
    for stream in streams {
        stream.collect_remaining().await;
    }
    assert_contains(call.await.unwrap().to_string(), "no longer valid");
    environment.wait_for_event("mock", "cancelled").await;
    assert_eq!(oauth.refresh_tokens(&tokens).await["error"], "invalid_grant");
    assert_eq!(browser.get(&oauth.build_authorization_url(&[])).await.url.path(), "/sign-in");
    assert_eq!(get_ping_status(&gateway, &other).await, 200);
}

#[tokio::test]
async fn revoke_key_and_disable_user_work_with_invalid_config() {
    let environment = TestEnvironment::new("").await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let [ada, bob] =
        ["ada", "bob"].map(|user| environment.run_checked_command(&["key", "create", user]));
    environment.write_config("bogus = 1\n[unclosed");

    assert_contains(environment.run_checked_command(&["key", "list"]), "ada");
    environment.run_checked_command(&["key", "revoke", &ada]);
    environment.run_checked_command(&["user", "disable", "bob"]);
    for key in [&ada, &bob] {
        wait_until_all_replicas("the key was rejected", async || {
            get_ping_status(&gateway, key).await == 401
        })
        .await;
    }
    assert_eq!(environment.read_audit_entries(&["--event", "key.revoke"]).len(), 1);
    assert!(!environment.run_command(&["key", "create", "eve"]).status.success());

    // Without a running gateway, the store location in an invalid config cannot be verified.
    let idle = TestEnvironment::new("bogus = 1").await;
    let rejection = idle.run_command(&["key", "list"]);
    assert!(!rejection.status.success() && !idle.resolve_path("data/gateway.db").exists());
    assert_contains(decode_stderr(&rejection), "the config has errors");
    assert_contains(decode_stderr(&rejection), "bogus");
}

#[tokio::test]
async fn key_expires_automatically() {
    let environment = TestEnvironment::new("").await;
    let gateway = environment.start_gateway();
    let [short, long] = ["1s", "90d"].map(|lifetime| {
        environment.run_checked_command(&["key", "create", "ada", "--expires", lifetime])
    });
    wait_until_all_replicas("the key expired", async || {
        get_ping_status(&gateway, &short).await == 401
    })
    .await;
    assert_eq!(get_ping_status(&gateway, &long).await, 200);
    assert_contains(environment.run_checked_command(&["key", "list"]), "expired");
}

#[tokio::test]
async fn disable_stops_user_tasks_and_servers_and_purge_retains_only_audit_and_disabled_state() {
    let environment = TestEnvironment::new(
        &(build_per_user_token_table("forge", "") + "tools.sleep.promote_after_ms = 1"),
    )
    .await;
    let gateway = environment.start_gateway();
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    let mut bob = TestUser::new(&environment, &gateway, "bob").await;
    for test_user in [&mut ada, &mut bob] {
        test_user.submit_connect_form("forge", &[("secret.TOKEN", test_user.name)]).await;
    }
    let ada_info = ada.client.get_process_info("forge").await;
    let bob_pid = bob.client.get_server_pid("forge").await;
    let task = ada.client.start_task("forge__sleep", json!({ "ms": 600_000 })).await;

    environment.run_checked_command(&["user", "disable", "ada"]);
    wait_until("the user's instance stopped", async || {
        !is_alive(ada_info["pid"].as_u64().unwrap())
    })
    .await;
    assert_eq!(ada.client.post_body("{}").await.0, 401);
    environment.run_checked_command(&["user", "enable", "ada"]);
    assert_contains(get_result_text(&ada.client.get_task_result(&task).await), "cancelled");

    environment.run_checked_command(&["user", "purge", "ada"]);
    assert!(!std::path::Path::new(ada_info["cwd"].as_str().unwrap()).exists());
    assert_contains(
        decode_stderr(&environment.run_command(&["key", "create", "ada"])),
        "is disabled",
    );
    let store = gateway_store::Store::open(&environment.get_store_location()).await.unwrap();
    assert_eq!(
        (
            store.list_credentials().await.unwrap().len(),
            store.list_task_usage().await.unwrap().len()
        ),
        (1, 0)
    );
    wait_until("the audit entries were written", async || {
        !environment.read_audit_entries(&["--user", "ada", "--tool", "whoami"]).is_empty()
    })
    .await;
    assert_eq!(bob.client.get_server_pid("forge").await, bob_pid);
}
