//! Signing in with the official clients, a real `oidc-provider` and Chromium.

use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::clients::{CLIENTS_DIRECTORY, run_client};
use crate::{access::get_ping_status, oauth::*, support::*};

struct OidcTestHarness {
    environment: TestEnvironment,
    gateway: Gateway,
    provider: HttpFixture,
}

fn start_identity_provider(args: &[&str]) -> HttpFixture {
    HttpFixture::from_command(
        Command::new("node").arg(format!("{CLIENTS_DIRECTORY}/identity.mjs")).args(args),
    )
}

impl OidcTestHarness {
    async fn start() -> Self {
        let environment = TestEnvironment::new("").await;
        let gateway = environment.start_gateway();
        let provider = start_identity_provider(&["team", &gateway.build_url("")]);
        let oidc = format!(
            "[oidc]\nissuer = 'http://127.0.0.1:{}'\nclient_id = 'gateway'\nclient_secret = 'a secret+with:odd/signs'
             allowed_groups = ['staff']\nallowed_domains = ['example.com']
             [groups.staff]\nallow = ['mock/echo']\n[groups.counters]\nallow = ['mock/count']\noidc_emails = ['*@example.com']",
            provider.port
        );
        environment.write_config(&(oidc + &build_fixture_table("mock", "")));
        wait_until("the config was reloaded", async || {
            environment.get_server_status("mock")["tools"].is_number()
        })
        .await;
        Self { environment, gateway, provider }
    }

    /// Signs in at the provider from the page `sign_in`, and returns the next page.
    async fn complete_provider_sign_in(
        &self,
        browser: &mut Browser,
        sign_in: &Page,
        subject: &str,
        claims: Value,
    ) -> Page {
        let claims_url = format!("http://127.0.0.1:{}/person", self.provider.port);
        browser
            .get(
                url::Url::parse_with_params(
                    &claims_url,
                    [("sub", subject), ("claims", &claims.to_string())],
                )
                .unwrap()
                .as_str(),
            )
            .await;
        let login = browser.get(&sign_in.find_link("/sign-in/oidc")).await;
        let consent = browser.submit_form(&login, &[("login", subject), ("password", "any")]).await;
        browser.submit_form(&consent, &[]).await
    }

    async fn sign_in(&self, subject: &str, claims: Value) -> Option<Browser> {
        let mut browser = Browser::default();
        let page = browser.get(&self.gateway.build_url("/sign-in")).await;
        let end = self.complete_provider_sign_in(&mut browser, &page, subject, claims).await;
        assert!(
            browser.0.contains_key("gateway_session") || end.text.contains("not admitted"),
            "{}",
            end.text
        );
        browser.0.contains_key("gateway_session").then_some(browser)
    }
}

#[tokio::test]
#[ignore = "needs Node.js, Python and the clients"]
async fn official_clients_sign_in_by_key_and_oidc_with_only_gateway_url() {
    let harness = OidcTestHarness::start().await;
    let key =
        harness.environment.run_checked_command(&["key", "create", "ada", "--group", "staff"]);
    for (program, script, kind) in [
        ("node", "sign_in.mjs", "1.x"),
        ("node", "sign_in.mjs", "2.x"),
        ("python3", "sign_in.py", ""),
    ] {
        for is_by_key in [true, false] {
            let mut command = tokio::process::Command::new(program);
            command.arg(format!("{CLIENTS_DIRECTORY}/{script}")).args([&harness.gateway.url, kind]);
            let mut client = command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .kill_on_drop(true)
                .spawn()
                .unwrap();
            let url = BufReader::new(client.stdout.as_mut().unwrap())
                .lines()
                .next_line()
                .await
                .unwrap()
                .unwrap();

            let mut browser = Browser::default();
            let sign_in = browser.get(&url).await;
            let consent = match is_by_key {
                true => browser.submit_form(&sign_in, &[("key", &key)]).await,
                false => {
                    harness
                        .complete_provider_sign_in(
                            &mut browser,
                            &sign_in,
                            "bob",
                            json!({ "groups": ["staff"] }),
                        )
                        .await
                }
            };
            let end = browser.submit_form(&consent, &[("decision", "allow")]).await;
            let _ =
                client.stdin.as_mut().unwrap().write_all(format!("{}\n", end.url).as_bytes()).await;
            assert!(client.wait().await.unwrap().success(), "{script} {kind}, by key: {is_by_key}");
        }
    }
}

#[tokio::test]
#[ignore = "needs Node.js and the provider"]
async fn oidc_authorizes_by_group_or_verified_domain_and_keys_use_latest_claims() {
    let harness = OidcTestHarness::start().await;
    let environment = &harness.environment;
    let gateway = &harness.gateway;
    for claims in [
        json!({ "groups": ["guests"] }),
        json!({ "email": "eve@example.com", "email_verified": false }),
        json!({ "email": "eve@example.com.example.net", "email_verified": true }),
    ] {
        assert!(harness.sign_in("eve", claims).await.is_none());
    }

    // Only `gateway user link` maps a subject to an existing user; a name or email address does
    // not.
    let key = environment.run_checked_command(&["key", "create", "ada@example.com"]);
    let as_ada = json!({ "preferred_username": "admin", "email": "ada@example.com", "email_verified": true });
    harness.sign_in("impostor", as_ada.clone()).await.unwrap();
    assert_contains(environment.run_checked_command(&["user", "list"]), "\nadmin+");
    let ada = gateway.connect_with_key(&key).await.with_path("/mcp/direct");
    assert!(!ada.is_tool_listed("mcp__mock__count").await);
    environment.run_checked_command(&["user", "link", "ada@example.com", "ada"]);
    let mut browser = harness.sign_in("ada", as_ada).await.unwrap();
    assert!(
        ada.is_tool_listed("mcp__mock__count").await
            && !ada.is_tool_listed("mcp__mock__echo").await
    );

    let oauth = OAuthClient::new(gateway).await;
    let tokens = oauth.obtain_tokens(&mut browser, &[]).await;
    harness.sign_in("ada", json!({ "groups": "staff" })).await.unwrap();
    assert!(
        !ada.is_tool_listed("mcp__mock__count").await
            && ada.is_tool_listed("mcp__mock__echo").await
    );
    environment.execute_sql("UPDATE users SET oidc_signed_in_at = oidc_signed_in_at - 604800000; UPDATE access_version SET version = -1").await;
    wait_until("the key expired", async || get_ping_status(gateway, &key).await == 401).await;
    assert_eq!(oauth.refresh_tokens(&tokens).await["error"], "invalid_grant");
    harness.sign_in("ada", json!({ "groups": ["staff"] })).await.unwrap();
    assert_eq!(get_ping_status(gateway, &key).await, 200);
    assert!(harness.sign_in("ada", json!({ "groups": [] })).await.is_none());
    wait_until("the token was rejected", async || {
        get_ping_status(gateway, get_access_token(&tokens)).await == 401
    })
    .await;

    environment.run_checked_command(&["user", "purge", "ada@example.com"]);
    assert!(harness.sign_in("ada", json!({ "groups": ["staff"] })).await.is_none());
}

#[tokio::test]
#[ignore = "needs Node.js, the provider and Chromium"]
async fn users_connect_accounts_in_chromium_and_keep_identity_across_token_refreshes() {
    let upstream = start_identity_provider(&["upstream"]);
    let environment = TestEnvironment::new(
        &(upstream.build_server_table("desk") + "oauth = {}\ndescription = 'Support tickets'"),
    )
    .await;
    let gateway = environment.start_gateway();
    let [ada, bob] =
        ["ada", "bob"].map(|name| environment.run_checked_command(&["key", "create", name]));
    run_client("node", "connect_accounts.mjs", &gateway.url, "", &[&ada, &bob]);
}
