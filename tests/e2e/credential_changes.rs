//! Replacing a credential that has both a secret and an OAuth sign-in.

use gateway_core::credentials::{CredentialQueries, KeySource, Vault};
use gateway_store::Store;
use serde_json::{Value, json};

use crate::{credentials::TestUser, support::*};

async fn begin_credential_change(
    test_user: &mut TestUser,
    gateway: &Gateway,
    secret: &str,
) -> Page {
    let form = test_user.browser.get(&gateway.build_url("/connect/desk")).await;
    test_user.browser.submit_form(&form, &[("secret.TEAM", secret)]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn credential_is_retained_until_replacement_completes() {
    let oauth_server = MockOAuthServer::start().await;
    let config = oauth_server.build_server_table("desk")
        + "oauth = {}\nheaders = { X-Team = '${user:TEAM}' }";
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway();
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    let login = begin_credential_change(&mut ada, &gateway, "first").await;
    assert_contains(
        ada.browser.submit_form(&login, &[("login", "ada")]).await.text,
        "is connected",
    );
    let expected = read_credential(&environment).await;
    assert_eq!(expected["secrets"]["TEAM"], "first");

    for (callback_query, expected_status) in [("error=access_denied", 400), ("code=wrong", 502)] {
        let state =
            begin_credential_change(&mut ada, &gateway, "abandoned").await.get_query_param("state");
        let callback =
            gateway.build_url(&format!("/oauth/callback?{callback_query}&state={state}"));
        assert_eq!(ada.browser.get(&callback).await.status, expected_status);
        assert_eq!(ada.client.call_tool_text("desk__whoami", json!({})).await, "ada");
        assert_eq!(read_credential(&environment).await, expected);
    }

    // It is longer than a cookie can be.
    let long_secret = "s".repeat(16 << 10);
    let superseded = begin_credential_change(&mut ada, &gateway, "superseded").await;
    let login = begin_credential_change(&mut ada, &gateway, &long_secret).await;
    assert_contains(
        ada.browser.submit_form(&superseded, &[("login", "x")]).await.text,
        "a later attempt",
    );
    assert_eq!(read_credential(&environment).await, expected);
    assert_contains(
        ada.browser.submit_form(&login, &[("login", "new")]).await.text,
        "is connected",
    );
    assert_eq!(ada.client.call_tool_text("desk__whoami", json!({})).await, "new");
    assert_eq!(read_credential(&environment).await["secrets"]["TEAM"], long_secret);
}

/// Decrypts the only credential in the store.
async fn read_credential(environment: &TestEnvironment) -> Value {
    let store = Store::open(&environment.get_store_location()).await.unwrap();
    let key_source =
        KeySource { env_value: None, file: environment.resolve_path("data/secret.key") };
    let vault = Vault::open(&store, &key_source).await.unwrap();
    let record = store.list_credentials().await.unwrap().remove(0);
    let purpose = format!("credential of {} for {}", record.user.as_str(), record.server);
    vault.decrypt(&purpose, &record.encrypted).unwrap()
}

#[cfg(unix)]
#[tokio::test]
async fn key_rotation_retains_every_old_key_in_private_file() {
    use std::{fs, os::unix::fs::PermissionsExt};

    let environment = TestEnvironment::new("").await;
    environment.start_gateway().stop();
    let key_path = environment.resolve_path("data/secret.key");
    let mut expected_files = Vec::new();
    for name in ["secret.key.old.1", "secret.key.old.2"] {
        let old_key = fs::read_to_string(&key_path).unwrap();
        let output = environment.run_command(&["rotate-secret-key"]);
        assert_contains(decode_stderr(&output), name);
        assert_ne!(fs::read_to_string(&key_path).unwrap(), old_key);
        expected_files.push((key_path.with_file_name(name), old_key));
    }
    for (path, expected_key) in expected_files {
        assert_eq!(fs::read_to_string(&path).unwrap(), expected_key);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    }
}
