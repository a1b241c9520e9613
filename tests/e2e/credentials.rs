//! Per-user credentials, the secret key, and redaction of secrets.

use std::{fs, path::Path};

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::{
    input_requests::{
        build_accept_response, build_elicitation_request, build_input_call_params,
        build_input_capabilities,
    },
    oauth::*,
    support::*,
    telemetry::{MockOtlpCollector, fetch_metrics},
};

pub struct TestUser {
    pub name: &'static str,
    pub client: Client,
    pub browser: Browser,
}

impl TestUser {
    pub async fn new(environment: &TestEnvironment, gateway: &Gateway, name: &'static str) -> Self {
        let key = environment.run_checked_command(&["key", "create", name]);
        Self {
            name,
            client: gateway.connect_with_key(&key).await,
            browser: Browser::sign_in_with_key(gateway, &key).await,
        }
    }

    /// Returns the connect URL from the result of a rejected call.
    async fn get_connect_url(&self, server: &str) -> String {
        let rejection = self.client.call_via_router(&format!("{server}__whoami"), json!({})).await;
        let link =
            get_result_text(&rejection).split([' ', ',']).find(|word| word.contains("/connect/"));
        link.unwrap_or_else(|| panic!("{rejection}")).into()
    }

    pub async fn submit_connect_form(&mut self, server: &str, fields: &[(&str, &str)]) -> Page {
        let page = self.browser.get(&self.get_connect_url(server).await).await;
        self.browser.submit_form(&page, fields).await
    }

    pub async fn sign_in_to_server(&mut self, server: &str) {
        let login = self.submit_connect_form(server, &[]).await;
        assert_contains(
            self.browser.submit_form(&login, &[("login", self.name)]).await.text,
            "is connected",
        );
    }
}

pub fn build_per_user_token_table(name: &str, options: &str) -> String {
    build_fixture_table(name, options)
        + "env = { API_TOKEN = 'v1:${user:TOKEN}' }\ndescription = 'Issues and pull requests'\n"
}

#[tokio::test]
async fn user_gets_connect_url_and_then_calls_with_per_user_secret() {
    let environment = TestEnvironment::new(
        &(build_per_user_token_table("forge", "") + &build_fixture_table("other", "")),
    )
    .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    let mut bob = TestUser::new(&environment, &gateway, "bob").await;
    let search_result = ada.client.search_tools(json!({ "query": "list my pull requests" })).await;
    assert_eq!(search_result["connect"]["forge"], ada.get_connect_url("forge").await);
    assert_eq!(ada.client.with_path("/servers/forge/mcp").list_tool_names().await, ["connect"]);
    assert!(environment.read_events("forge", "start").is_empty());

    let link = ada.get_connect_url("forge").await;
    assert_eq!(bob.browser.get(&link).await.status, 403);
    assert_eq!(bob.browser.post(&link, &[("secret.TOKEN", "of bob")]).await.status, 403);
    assert_eq!(ada.submit_connect_form("forge", &[("secret.TOKEN", "a\nb")]).await.status, 400);
    assert_contains(
        ada.submit_connect_form("forge", &[("secret.TOKEN", " ${user:X} \r\n")]).await.text,
        "is connected",
    );
    assert_eq!(ada.client.get_process_info("forge").await["env"]["API_TOKEN"], "v1:${user:X}");
    assert!(!bob.client.with_path("/mcp/direct").is_tool_listed("mcp__forge__echo").await);

    environment.run_checked_command(&["publish", "forge", "--user", "ada"]);
    wait_until("the catalog was published", async || {
        bob.client.with_path("/mcp/direct").is_tool_listed("mcp__forge__echo").await
    })
    .await;
    let search_result = bob.client.search_tools(json!({ "query": "mcp__forge__echo" })).await;
    assert_eq!(search_result["connect"]["forge"], bob.get_connect_url("forge").await);
    bob.submit_connect_form("forge", &[("secret.TOKEN", "of bob")]).await;
    assert_eq!(bob.client.get_process_info("forge").await["env"]["API_TOKEN"], "v1:of bob");

    ada.browser.post(&link, &[("secret.TOKEN", "newer")]).await;
    assert_eq!(ada.client.get_process_info("forge").await["env"]["API_TOKEN"], "v1:newer");
    ada.browser.post(&link, &[("disconnect", "yes")]).await;
    assert_eq!(ada.get_connect_url("forge").await, link);
}

#[tokio::test]
async fn per_user_catalog_persists_across_reload_and_applies_patterns_and_approvals() {
    let table =
        build_per_user_token_table("forge", "") + "confirm = ['wipe']\nhold_changes = true\n";
    let escaped = build_fixture_table("plain", "") + "env = { A = '$${user:TOKEN}' }";
    let environment = TestEnvironment::new(&(escaped.clone() + &table)).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    assert_eq!(ada.client.get_process_info("plain").await["env"]["A"], "${user:TOKEN}");
    ada.submit_connect_form("forge", &[("secret.TOKEN", "hers")]).await;
    assert_contains(
        environment.run_checked_command(&["check"]),
        "servers.forge.confirm: `wipe` matches no tool",
    );

    environment.reload_config(&(escaped + &table.replace("v1:", "v2:"))).await;
    let search_result =
        ada.client.search_tools(json!({ "query": "say text back", "serverName": "forge" })).await;
    assert_eq!(search_result["tools"][0]["name"], "mcp__forge__echo");

    fs::write(
        environment.resolve_path("tools.json"),
        r#"{"tools":[{"name":"new","inputSchema":{}}]}"#,
    )
    .unwrap();
    environment.run_checked_command(&["publish", "forge", "--file", "tools.json"]);
    let other = gateway.connect_client(ProtocolMode::Legacy).await.with_path("/mcp/direct");
    wait_until("the catalog was published", async || other.is_tool_listed("mcp__forge__new").await)
        .await;
}

#[tokio::test]
async fn listing_tools_of_one_server_starts_no_other_server() {
    let config = build_fixture_table("plain", "") + &build_per_user_token_table("forge", "");
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    ada.submit_connect_form("forge", &[("secret.TOKEN", "hers")]).await;
    gateway.stop();

    environment.write_config(&config.replace("v1:", "v2:"));
    let start_count = environment.read_events("forge", "start").len();
    let gateway = environment.start_gateway();
    ada.client.url.clone_from(&gateway.url);
    assert!(ada.client.with_path("/servers/plain/mcp").is_tool_listed("echo").await);
    assert_eq!(environment.read_events("forge", "start").len(), start_count);
    assert!(ada.client.with_path("/mcp/direct").is_tool_listed("mcp__forge__echo").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_sign_ins_isolate_tokens_and_catalogs_per_user() {
    let oauth_server = MockOAuthServer::start().await;
    let environment =
        TestEnvironment::new(&(oauth_server.build_server_table("desk") + "oauth = {}")).await;
    let gateway = environment.start_gateway();
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    let mut bob = TestUser::new(&environment, &gateway, "bob").await;
    let first = ada.submit_connect_form("desk", &[]).await;
    let bob_login = bob.submit_connect_form("desk", &[]).await;
    let _second = ada.submit_connect_form("desk", &[]).await;
    // Bob cannot complete Ada's sign-in, so her link cannot connect his account to her user.
    assert_eq!(bob.browser.submit_form(&first, &[("login", "bob")]).await.status, 403);
    ada.browser.submit_form(&first, &[("login", "ada")]).await;
    bob.browser.submit_form(&bob_login, &[("login", "bob")]).await;

    gateway.stop();
    let gateway = environment.start_gateway();
    for TestUser { name, mut client, .. } in [ada, bob] {
        client.url.clone_from(&gateway.url);
        let tool_names = client.with_path("/servers/desk/mcp").list_tool_names().await;
        assert_eq!(tool_names, ["whoami", "leak", &format!("only_{name}")]);
        assert_eq!(client.call_tool_text("desk__whoami", json!({})).await, name);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn refresh_token_is_used_once_across_gateways_and_invalid_token_returns_connect_url() {
    let oauth_server = MockOAuthServer::start().await;
    let environment = TestEnvironment::new(
        &(oauth_server.build_server_table("desk")
            + "oauth = { client_id = 'ours', client_secret = 'client-MARKER' }"),
    )
    .await;
    let gateway = environment.start_gateway();
    let replica = environment.start_gateway();
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    ada.sign_in_to_server("desk").await;
    let mut clients = [ada.client.clone(), ada.client.clone()];
    clients[1].url.clone_from(&replica.url);
    wait_until("the second gateway loaded the credential", async || {
        clients[1].call_via_router("desk__whoami", json!({})).await["isError"] != true
    })
    .await;

    for round in 1..=3 {
        oauth_server.invalidate_tokens("access");
        let responses = join_all(
            (0..50).map(|index| clients[index % 2].call_tool_text("desk__whoami", json!({}))),
        )
        .await;
        assert_eq!(
            (responses, oauth_server.state.lock().refresh_count),
            (vec!["ada".to_owned(); 50], round)
        );
    }
    assert!(!oauth_server.state.lock().requested_paths.contains(&"/register".into()));
    oauth_server.invalidate_tokens("");
    assert_contains(
        get_result_text(&ada.client.call_via_router("desk__whoami", json!({})).await),
        "sign-in has expired",
    );
    ada.sign_in_to_server("desk").await;
    assert_eq!(ada.client.call_tool_text("desk__whoami", json!({})).await, "ada");
}

#[tokio::test(flavor = "multi_thread")]
async fn invalid_client_error_ends_sign_in_only_if_reregistration_is_possible() {
    let oauth_server = MockOAuthServer::start().await;
    let client_config = "oauth = { client_id = 'ours', client_secret = 'client-MARKER' }";
    let environment =
        TestEnvironment::new(&(oauth_server.build_server_table("desk") + client_config)).await;
    let mut gateway = environment.start_gateway();
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    ada.sign_in_to_server("desk").await;
    for (oauth, response) in [
        (&*client_config.replace("client-MARKER", "mistyped"), "gave no token: invalid_client"),
        (client_config, r#""ada""#),
        // Without its secret, the stored client is rejected like an unknown client.
        ("oauth = {}", "sign-in has expired"),
    ] {
        gateway.stop();
        oauth_server.invalidate_tokens("access");
        environment.write_config(&(oauth_server.build_server_table("desk") + oauth));
        gateway = environment.start_gateway();
        ada.client.url.clone_from(&gateway.url);
        assert_contains(
            ada.client.call_via_router("desk__whoami", json!({})).await.to_string(),
            response,
        );
    }
    ada.sign_in_to_server("desk").await;
    assert_eq!(ada.client.call_tool_text("desk__whoami", json!({})).await, "ada");
}

#[tokio::test(flavor = "multi_thread")]
async fn client_credentials_are_shared_by_all_users() {
    let oauth_server = MockOAuthServer::start().await;
    let oauth = "oauth = { grant = 'client_credentials', client_id = 'ours', client_secret = 'client-MARKER' }";
    // The mock rejects a `resource` that contains this query.
    let environment = TestEnvironment::new(
        &(oauth_server.build_server_table("desk").replace("/mcp'", "/mcp?key=secret'") + oauth),
    )
    .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client =
        gateway.connect_with_key(&environment.run_checked_command(&["key", "create", "ada"])).await;
    for _ in 0..2 {
        assert_eq!(client.call_tool_text("desk__whoami", json!({})).await, "gateway");
        oauth_server.invalidate_tokens("");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn server_metadata_cannot_target_unlisted_private_host() {
    let server = MockOAuthServer::start().await;
    let other_issuer = MockOAuthServer::start().await;
    server.state.lock().issuer = Some(other_issuer.url.clone());
    let table = server.build_server_table("desk").replace("127.0.0.1", "localhost") + "oauth = {}";
    let environment = TestEnvironment::new(&table).await;
    let gateway = environment.start_gateway();
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    assert_contains(ada.submit_connect_form("desk", &[]).await.text, "private_networks");
    assert!(other_issuer.state.lock().requested_paths.is_empty());
    environment.write_config(&format!("private_networks = ['127.0.0.1']{table}"));
    wait_until_all_replicas("the issuer was allowed", async || {
        ada.submit_connect_form("desk", &[]).await.url.as_str().starts_with(&other_issuer.url)
    })
    .await;
}

#[tokio::test]
async fn secret_key_rotates_and_missing_or_wrong_key_fails_startup() {
    let mut environment = TestEnvironment::new(&build_per_user_token_table("forge", "")).await;
    let gateway = environment.start_gateway();
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    ada.submit_connect_form("forge", &[("secret.TOKEN", "kept")]).await;
    assert_contains(
        decode_stderr(&environment.run_command(&["rotate-secret-key"])),
        "stop it first",
    );
    gateway.stop();
    let rejection = |environment: &TestEnvironment| {
        decode_stderr(&environment.run_command(&["serve", "--listen", "127.0.0.1:0"]))
    };

    let file = environment.resolve_path("data/secret.key");
    let new = "a-new-key-that-is-longer-than-32-characters";
    let old = fs::read_to_string(&file).unwrap();
    environment.run_checked_command(&["rotate-secret-key"]);
    // Simulates a rotation that was interrupted before its last step.
    fs::rename(&file, environment.resolve_path("data/secret.key.new")).unwrap();
    fs::write(&file, &old).unwrap();
    environment.set_env("GATEWAY_NEW_SECRET_KEY", new);
    environment.run_checked_command(&["rotate-secret-key"]);
    assert_contains(rejection(&environment), "secret.key does not hold the secret key");
    fs::remove_file(&file).unwrap();
    assert_contains(rejection(&environment), "GATEWAY_SECRET_KEY is not set");
    environment.set_env("GATEWAY_SECRET_KEY", &old);
    assert_contains(rejection(&environment), "GATEWAY_SECRET_KEY does not hold");

    environment.set_env("GATEWAY_SECRET_KEY", new);
    let gateway = environment.start_gateway();
    ada.client.url.clone_from(&gateway.url);
    assert_eq!(ada.client.get_process_info("forge").await["env"]["API_TOKEN"], "v1:kept");
}

fn read_files_recursively(directory: &Path) -> String {
    let read = |path: &Path| {
        if path.is_dir() {
            read_files_recursively(path)
        } else {
            String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into()
        }
    };
    fs::read_dir(directory).unwrap().map(|entry| read(&entry.unwrap().path())).collect()
}

/// Returns arguments with a different secret in each form that servers take, and in each form that
/// the shipped list of servers uses.
fn list_secret_arguments() -> Vec<String> {
    let mut arguments = [
        "--url=http://127.0.0.1/?apiKey=parameter-MARKER",
        "--header",
        "Authorization: Bearer bearer-MARKER",
        "--header",
        "X-Api-Key:compact-MARKER",
        "-e",
        "API_TOKEN=container-MARKER",
        "--config",
        r#"{"apiKey":"json-MARKER"}"#,
        "-c",
        "API_TOKEN=shell-MARKER exec server",
        "Server=db;Password=connection-MARKER;",
        "https://example.com/s/MARKER9f8e7d6c5b4a3928/mcp",
        "sk-positional-MARKER",
    ]
    .map(String::from)
    .to_vec();
    for line in include_str!("../../crates/advisor/data/servers.jsonl").lines() {
        let server: Value = serde_json::from_str(line).unwrap();
        for argument in server["args"].as_array().into_iter().flatten() {
            let argument = argument.as_str().unwrap();
            let secret = format!("shipped-{}-MARKER", arguments.len());
            arguments.push(match argument.split_once("${") {
                None => argument.into(),
                Some((_, "ORGANIZATION}")) => "example".into(),
                Some((_, name)) if name.starts_with("instance_dir") => argument.into(),
                Some((_, name)) if name.starts_with("user_dir") => argument.into(),
                Some((prefix, "URL}")) => format!("{prefix}redis://:{secret}@127.0.0.1:6379"),
                Some((prefix, _)) => format!("{prefix}{secret}"),
            });
        }
    }
    arguments
}

/// Returns the table of a mock that repeats [`list_secret_arguments`] in its messages.
fn create_repeating_server(name: &str, options: &str) -> String {
    let mut args: Vec<_> = options.split_whitespace().chain(["--"]).map(String::from).collect();
    args.extend(list_secret_arguments());
    format!("\n[servers.{name}]\ncommand = {:?}\nargs = {args:?}\n", get_fixture_binary_path())
}

/// Makes the mocks of one protocol mode repeat their arguments in each kind of message, and returns
/// what `client` received.
async fn collect_repeated_arguments(client: &Client, server: &str) -> String {
    let call_tool = async |tool: &str, arguments: Value| {
        let params = json!({
            "name": format!("mcp__{server}{tool}"),
            "arguments": arguments,
            "_meta": { "progressToken": 1, "io.modelcontextprotocol/logLevel": "info" },
        });
        json!(client.collect_messages("tools/call", params).await).to_string()
    };
    let failed_result =
        json!({ "isError": true, "content": [{ "type": "text", "text": "{arguments}" }] });
    let log_params = json!({ "level": "error", "data": "{arguments}" });
    let input_call = build_input_call_params(server, build_elicitation_request("{arguments}"));
    let mut outputs = vec![
        call_tool("__raw", json!({ "result": failed_result })).await,
        call_tool("__raw", json!({ "error": 1 })).await,
        call_tool("__echo", json!({ "report": true })).await,
        call_tool("__notify", json!({ "method": "notifications/message", "params": log_params }))
            .await,
        call_tool("_tasks__sleep", json!({})).await,
        json!(
            client
                .send_with_input_response("tools/call", input_call, &build_accept_response("Ada"))
                .await
        )
        .to_string(),
    ];

    let tool = json!({ "name": "added", "description": "{arguments}", "inputSchema": { "type": "object" } });
    call_tool("__set_tools", json!({ "tools": [tool] })).await;
    let endpoint = client.with_path(&format!("/servers/{server}/mcp"));
    wait_until("the added tool was listed", async || endpoint.is_tool_listed("added").await).await;
    outputs.push(endpoint.request_result("tools/list", json!({})).await.to_string());
    for output in &outputs {
        assert_contains(output, "--header Authorization: Bearer [hidden] --header");
    }
    outputs.join("\n")
}

#[tokio::test(flavor = "multi_thread")]
async fn secrets_are_absent_from_responses_logs_audit_and_stored_files() {
    let oauth_server = MockOAuthServer::start().await;
    let closed_port = reserve_port();
    let closed = closed_port.address;
    let failing = "--fail-while ${config_dir}/logs";
    let config = [
        format!(
            "log_level = 'debug'\naudit = {{ arguments = true, results = true }}\n[oidc]\nissuer = 'http://{closed}'\nclient_id = 'a'\nclient_secret = 'oidc-MARKER'\nallowed_domains = ['example.com']"
        ),
        build_fixture_table("literal", failing) + "env = { API_TOKEN = 'env-MARKER' }",
        build_fixture_table("expanded", failing) + "env = { API_TOKEN = '${FROM_OUTSIDE}' }",
        build_per_user_token_table("typed", failing),
        create_repeating_server("arguments", failing),
        create_repeating_server("legacy", "--fault library"),
        create_repeating_server("legacy_tasks", "--fault tasks-only"),
        create_repeating_server("modern", "--modern --fault library"),
        create_repeating_server("modern_tasks", "--modern --fault tasks-only"),
        format!(
            "[servers.unreachable]\nurl = 'http://name:url-MARKER@{closed}/mcp?key=query-MARKER'"
        ),
        oauth_server.build_server_table("header")
            + "headers = { Authorization = 'Bearer header-MARKER' }",
        oauth_server.build_server_table("own_header")
            + "headers = { Authorization = 'Bearer ${user:TOKEN}' }",
        oauth_server.build_server_table("desk")
            + "oauth = { client_id = 'ours', client_secret = 'client-MARKER' }",
        oauth_server.build_server_table("machine").replace("/mcp'", "/mcp?key=query-MARKER'")
            + "oauth = { grant = 'client_credentials', client_id = 'ours', client_secret = 'wrong-MARKER' }",
    ];
    let mut environment = TestEnvironment::new(&config.join("\n")).await;
    let collector = MockOtlpCollector::start(&mut environment).await;
    environment.set_env("FROM_OUTSIDE", "variable-MARKER");
    environment.set_env("GATEWAY_ADMIN_KEY", "admin-key-MARKER");
    environment.set_env("GATEWAY_SECRET_KEY", "secret-key-MARKER-that-is-long-enough");
    let gateway = environment.start_gateway_with_catalogs().await;
    let mut ada = TestUser::new(&environment, &gateway, "ada").await;
    let tokens = OAuthClient::new(&gateway).await.obtain_tokens(&mut ada.browser, &[]).await;
    let mut admin = Browser::sign_in_with_key(&gateway, "admin-key-MARKER").await;

    let mut all_output = String::new();
    ada.sign_in_to_server("desk").await;
    for server in ["typed", "own_header"] {
        all_output +=
            &ada.submit_connect_form(server, &[("secret.TOKEN", "typed-MARKER")]).await.text;
    }
    for server in [
        "literal",
        "expanded",
        "typed",
        "arguments",
        "unreachable",
        "header",
        "own_header",
        "machine",
    ] {
        let failure = ada.client.call_via_router(&format!("{server}__whoami"), json!({})).await;
        assert_eq!(failure["isError"], true);
        all_output += &failure.to_string();
    }
    for form in ["result", "error", "status"] {
        let call = json!({ "name": "mcp__desk__leak", "arguments": { "as": form } });
        let failure = ada.client.send_request("tools/call", call).await.to_string();
        assert_contains(&failure, "[hidden]");
        all_output += &failure;
    }
    // The server repeats the access and refresh tokens from before and after a rotation.
    oauth_server.invalidate_tokens("access");
    let call = json!({ "name": "mcp__desk__leak", "arguments": { "as": "progress" }, "_meta": { "progressToken": 1 } });
    let messages = ada.client.collect_messages("tools/call", call).await;
    assert_eq!(messages[0]["params"]["message"], ["[hidden]"; 4].join(" "));
    let client = ada.client.with_capabilities(build_input_capabilities()).await;
    for server in ["legacy", "modern"] {
        all_output += &collect_repeated_arguments(&client, server).await;
    }
    all_output +=
        &Client::new(&gateway.url, "gw_guess_MARKER", ProtocolMode::Legacy).post_body("{}").await.1;
    all_output += &Browser::default()
        .post(&gateway.build_url("/sign-in"), &[("key", "mistyped-MARKER")])
        .await
        .text;
    let server_names = [
        "arguments",
        "legacy",
        "modern",
        "literal",
        "expanded",
        "typed",
        "unreachable",
        "header",
        "desk",
        "machine",
    ];
    let pages = ["", "/servers", "/audit", "/users", "/config"].map(String::from);
    for page in pages.into_iter().chain(server_names.map(|name| format!("/servers/{name}"))) {
        let page = admin.get(&gateway.build_url(&format!("/admin{page}"))).await;
        assert_eq!(page.status, 200);
        all_output += &page.text;
    }
    all_output += &admin.get(&gateway.build_url("/sign-in/oidc")).await.text;
    all_output += &fetch_metrics(&gateway, "admin-key-MARKER").await.1;
    all_output += &environment.run_checked_command(&["status"]);
    gateway.stop();
    assert!(!collector.spans.lock().is_empty());
    all_output += &format!("{:#?}", collector.spans.lock());
    all_output.extend([
        environment.run_checked_command(&["check"]),
        environment.run_checked_command(&["key", "list"]),
        json!(environment.read_audit_entries(&[])).to_string(),
        environment.read_log(),
        read_files_recursively(&environment.resolve_path("data")),
    ]);

    let key = ada.client.headers["authorization"].to_str().unwrap().rsplit('_').next().unwrap();
    for secret in [
        "MARKER",
        key,
        get_access_token(&tokens),
        tokens["refresh_token"].as_str().unwrap(),
        &ada.browser.0["gateway_session"],
    ] {
        let get_context = |index: usize| {
            format!(
                "{:.400}",
                &all_output[all_output.floor_char_boundary(index.saturating_sub(300))..]
            )
        };
        assert_eq!(all_output.find(secret).map(get_context), None);
    }
}
