//! Connecting a server again, and returning to a page with Back.

use serde_json::json;

use crate::{
    credentials::{TestUser, build_per_user_token_table},
    support::*,
};

#[tokio::test(flavor = "multi_thread")]
async fn unconfirmed_key_cannot_reconnect_server_with_earlier_files() {
    let environment = TestEnvironment::new(&build_per_user_token_table("forge", "")).await;
    let gateway = environment.start_gateway();
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    ada.submit_connect_form("forge", &[("secret.TOKEN", "original")]).await;
    let build_arguments = |command: &str| json!({ "command": command });
    ada.client.call_tool_text("forge__shell", build_arguments("echo cached > ~/session")).await;

    let mut admin = Browser::sign_in_with_key(&gateway, &gateway.key).await;
    let fields = [("act", "create"), ("user", "ada")];
    let page = admin.post(&gateway.build_url("/admin/users"), &fields).await;
    let key = page.text[page.text.find("gw_").unwrap()..].split('<').next().unwrap();
    let mut browser = Browser::sign_in_with_key(&gateway, key).await;
    let url = gateway.build_url("/connect/forge");
    let new_secret = [("secret.TOKEN", "replacement")];

    let page = browser.post(&url, &new_secret).await;
    assert_eq!(page.status, 403);
    assert_contains(page.text, "files from your earlier connection");
    assert_eq!(ada.client.get_process_info("forge").await["env"]["API_TOKEN"], "v1:original");
    let session = ada.client.call_tool_text("forge__shell", build_arguments("cat ~/session")).await;
    assert_eq!(session.trim(), "cached");

    // The files outlast the credential.
    assert_eq!(ada.browser.post(&url, &[("disconnect", "yes")]).await.status, 200);
    assert_eq!(browser.post(&url, &new_secret).await.status, 403);

    assert_contains(ada.browser.post(&url, &new_secret).await.text, "is connected");
}

#[tokio::test(flavor = "multi_thread")]
async fn sign_in_form_can_be_resubmitted_after_cancellation() {
    let provider = MockOAuthServer::start().await;
    let environment =
        TestEnvironment::new(&(provider.build_server_table("desk") + "oauth = {}")).await;
    let gateway = environment.start_gateway();
    let mut browser = Browser::sign_in_with_key(&gateway, &gateway.key).await;
    let form = browser.get(&gateway.build_url("/connect/desk")).await;
    let first_state = browser.submit_form(&form, &[]).await.get_query_param("state");
    let callback = format!("/oauth/callback?error=access_denied&state={first_state}");
    assert_eq!(browser.get(&gateway.build_url(&callback)).await.status, 400);

    let login = browser.submit_form(&form, &[]).await;
    assert_ne!(login.get_query_param("state"), first_state);
    assert_contains(browser.submit_form(&login, &[("login", "ada")]).await.text, "is connected");
}

#[tokio::test]
async fn sign_out_clears_browser_cache() {
    let environment = TestEnvironment::new("").await;
    let gateway = environment.start_gateway();
    let mut browser = Browser::sign_in_with_key(&gateway, &gateway.key).await;
    let token = browser.get(&gateway.build_url("/account")).await.get_form_token();
    let request = HTTP_CLIENT
        .post(gateway.build_url("/sign-out"))
        .header("cookie", format!("gateway_session={}", browser.0["gateway_session"]))
        .body(format!("form_token={token}"));
    assert_eq!(request.send().await.unwrap().headers()["clear-site-data"], r#""cache""#);
}
