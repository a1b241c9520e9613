//! Every route, protocol mode and method, for a permitted user, a forbidden user, a revoked key and
//! no key.

use std::{collections::BTreeSet, fs, path::Path};

use http::Method;
use serde_json::{Value, json};

use crate::{
    credentials::build_per_user_token_table,
    results::{generate_lines, get_result_id},
    scripts::RUN_SCRIPT,
    support::*,
};

#[derive(Clone, Copy, PartialEq)]
enum RouteAccess {
    Mcp,
    /// The response is the same for all callers, and names no server.
    Public,
    /// Unauthenticated callers are redirected to the sign-in page.
    Authenticated,
    /// Like `Authenticated`, and 404 for a user whom the rules deny the server.
    ServerScoped,
    /// Like `Authenticated`, and 403 for users who are not admins.
    Admin,
    /// Requires the key of an admin, or of a member of a group with `metrics`.
    Metrics,
}

const READ_RESULT: &str = "mcp__router__read_result";

const ROUTE_ACCESS_TABLE: &[(&str, RouteAccess)] = &[
    ("/mcp", RouteAccess::Mcp),
    ("/mcp/", RouteAccess::Mcp),
    ("/mcp/search", RouteAccess::Mcp),
    ("/mcp/activate", RouteAccess::Mcp),
    ("/mcp/direct", RouteAccess::Mcp),
    ("/servers/{name}/mcp", RouteAccess::Mcp),
    ("/healthz", RouteAccess::Public),
    ("/readyz", RouteAccess::Public),
    // It accepts no API key or session.
    ("/internal/instance", RouteAccess::Public),
    ("/.well-known/oauth-protected-resource", RouteAccess::Public),
    ("/.well-known/oauth-protected-resource/{*path}", RouteAccess::Public),
    ("/.well-known/oauth-authorization-server", RouteAccess::Public),
    ("/.well-known/oauth-authorization-server/{*path}", RouteAccess::Public),
    ("/oauth/register", RouteAccess::Public),
    ("/oauth/token", RouteAccess::Public),
    ("/oauth/revoke", RouteAccess::Public),
    ("/assets/{file}", RouteAccess::Public),
    ("/sign-in", RouteAccess::Public),
    ("/sign-in/oidc", RouteAccess::Public),
    ("/sign-in/oidc/callback", RouteAccess::Public),
    ("/oauth/authorize", RouteAccess::Authenticated),
    ("/oauth/callback", RouteAccess::Authenticated),
    ("/connect/{server}", RouteAccess::ServerScoped),
    ("/", RouteAccess::Authenticated),
    ("/account", RouteAccess::Authenticated),
    ("/account/files", RouteAccess::Authenticated),
    ("/metrics", RouteAccess::Metrics),
    ("/admin", RouteAccess::Admin),
    ("/admin/servers", RouteAccess::Admin),
    ("/admin/servers/{name}", RouteAccess::Admin),
    ("/admin/search", RouteAccess::Admin),
    ("/admin/tasks", RouteAccess::Admin),
    ("/admin/audit", RouteAccess::Admin),
    ("/admin/users", RouteAccess::Admin),
    ("/admin/advisor", RouteAccess::Admin),
    ("/admin/config", RouteAccess::Admin),
    // Last, since it ends the sessions.
    ("/sign-out", RouteAccess::Authenticated),
];

/// Returns the path of each route in every crate that depends on axum.
fn collect_workspace_routes() -> BTreeSet<String> {
    let mut routes = BTreeSet::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..")).unwrap() {
        let crate_directory = entry.unwrap().path();
        let Ok(manifest) = fs::read_to_string(crate_directory.join("Cargo.toml")) else { continue };
        let manifest: Value = toml::from_str(&manifest).unwrap();
        if !manifest["dependencies"]["axum"].is_null() {
            collect_routes(&crate_directory.join("src"), &mut routes);
        }
    }
    routes
}

/// Adds the routes in the file or directory `path`, except those of unit tests.
fn collect_routes(path: &Path, routes: &mut BTreeSet<String>) {
    if path.file_stem().unwrap().to_string_lossy().ends_with("tests") {
        return;
    }
    if path.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            collect_routes(&entry.unwrap().path(), routes);
        }
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        let source = fs::read_to_string(path).unwrap();
        let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
        // A route that cannot be read from the source would escape the matrix.
        for method in [".nest(", ".nest_service(", ".route_service(", ".fallback_service("] {
            assert!(!source.contains(method), "{path:?} uses `{method}`; use `.route(` instead");
        }
        for arguments in source.split(".route(").skip(1) {
            let literal = arguments.trim_start().strip_prefix('"');
            let literal =
                literal.unwrap_or_else(|| panic!("{path:?} has a route without a literal path"));
            routes.insert(literal.split('"').next().unwrap().into());
        }
    }
}

/// Returns each request, with text that only a permitted user's response contains.
fn build_request_cases(
    is_combined: bool,
    protocol_mode: ProtocolMode,
    server: &str,
    task: &str,
    result_id: &str,
) -> Vec<(&'static str, Value, &'static str)> {
    let name = |item_name: &str| {
        if is_combined { format!("mcp__{server}__{item_name}") } else { item_name.into() }
    };
    let uri =
        if is_combined { format!("mcp://{server}/note:///open") } else { "note:///open".into() };
    let call = |name: &str, arguments: Value| json!({ "name": name, "arguments": arguments });
    let task_id = json!({ "taskId": task });
    let script = |function: &str, arguments: String| json!({ "code": format!("return {function}({arguments})"), "sync": true });
    let call_script = script("tools.call", format!("'{}'", name("whoami")));
    let completion_params = json!({ "ref": { "type": "ref/prompt", "name": name("greet") }, "argument": { "name": "a", "value": "" } });
    let mut cases = vec![
        ("tools/list", json!({}), if is_combined { "vault" } else { "echo" }),
        ("tools/call", call(&name("whoami"), json!({})), "pid"),
        ("prompts/list", json!({}), "greet"),
        ("prompts/get", json!({ "name": name("greet") }), "messages"),
        ("resources/list", json!({}), "note:"),
        ("resources/templates/list", json!({}), "note:"),
        ("resources/read", json!({ "uri": uri }), "contents"),
        ("completion/complete", completion_params, "values"),
        ("tasks/get", task_id.clone(), "completed"),
    ];
    if protocol_mode == ProtocolMode::Legacy {
        cases.extend([
            ("resources/subscribe", json!({ "uri": uri }), "result"),
            ("tasks/result", task_id.clone(), "slept"),
            ("tasks/list", json!({}), "completed"),
        ]);
    }
    cases.extend(match is_combined {
        true => vec![
            (
                "tools/call",
                call("mcp__router__call_tool", json!({ "name": name("whoami") })),
                "pid",
            ),
            (
                "tools/call",
                call("mcp__router__call_read_only", json!({ "name": name("whoami") })),
                "pid",
            ),
            (
                "tools/call",
                call("mcp__router__call_tool", json!({ "name": name("whoaim") })),
                "Did you mean",
            ),
            (
                "tools/call",
                call("mcp__router__search_and_activate", json!({ "query": "say text back" })),
                "echo",
            ),
            (
                "tools/call",
                call("mcp__router__search_and_activate", json!({ "serverName": server })),
                "signature",
            ),
            ("tools/call", call(&name("activate"), json!({})), "tools"),
            ("tools/call", call(RUN_SCRIPT, call_script.clone()), "pid"),
            (
                "tools/call",
                call("mcp__router__call_read_only", call(RUN_SCRIPT, call_script)),
                "pid",
            ),
            (
                "tools/call",
                call(RUN_SCRIPT, script("tools.search", "'say text back'".into())),
                "echo",
            ),
            (
                "tools/call",
                call(
                    RUN_SCRIPT,
                    script("tools.call", format!("'async_get_task_result', {task_id}")),
                ),
                "slept",
            ),
            ("tools/call", call(READ_RESULT, json!({ "resultId": result_id })), "of the log"),
            (
                "tools/call",
                call(READ_RESULT, json!({ "resultId": result_id, "full": true })),
                "of the log",
            ),
            (
                "tools/call",
                call(
                    "mcp__router__call_read_only",
                    call(READ_RESULT, json!({ "resultId": result_id, "grep": "7" })),
                ),
                "of the log",
            ),
            (
                "tools/call",
                call(
                    RUN_SCRIPT,
                    script("(await results.get", format!("'{result_id}')).slice(0, 20")),
                ),
                "of the log",
            ),
            ("resources/read", json!({ "uri": format!("result://{result_id}") }), "of the log"),
            (
                "tools/call",
                call("mcp__router__read_file", json!({ "path": format!("{server}.txt") })),
                "own file",
            ),
            ("tools/call", call("async_get_task_result", task_id), "slept"),
            ("resources/read", json!({ "uri": format!("task://{task}") }), "slept"),
        ],
        false => vec![("custom/echo", json!({ "say": 1 }), "echoed")],
    });
    cases
}

struct TestUsers {
    /// Permitted, forbidden, revoked, and none.
    keys: [String; 4],
    browsers: [Browser; 4],
    task: String,
    result_id: String,
}

async fn assert_mcp_access(
    gateway: &Gateway,
    users: &TestUsers,
    route: &str,
    protocol_mode: ProtocolMode,
) {
    let is_combined = !route.contains("{name}");
    let client = async |key: &str, server| {
        Client::connect(&gateway.url, key, protocol_mode)
            .await
            .with_tasks_extension()
            .with_path(&route.replace("{name}", server))
    };
    let fetch_response = async |client: &Client, (method, params, _): &(&str, Value, &str)| {
        client.build_request(1, method, params.clone()).send().await.unwrap().text().await.unwrap()
    };
    let [permitted, forbidden, revoked, none] = &users.keys;
    let permitted = client(permitted, "vault").await;
    let missing_server_client = client(forbidden, "missing").await;
    let forbidden = client(forbidden, "vault").await;
    let missing_task_id = "0".repeat(32);
    let missing_result_id = "1".repeat(16);
    for (request, missing_server_request) in
        build_request_cases(is_combined, protocol_mode, "vault", &users.task, &users.result_id)
            .iter()
            .zip(&build_request_cases(
                is_combined,
                protocol_mode,
                "missing",
                &missing_task_id,
                &missing_result_id,
            ))
    {
        let case_label = format!("{route} {protocol_mode:?} {request:?}");
        assert!(fetch_response(&permitted, request).await.contains(request.2), "{case_label}");
        let not_found_response =
            fetch_response(&missing_server_client, missing_server_request).await;
        assert!(!not_found_response.contains("vault"), "{case_label}");
        assert_eq!(
            fetch_response(&forbidden, request)
                .await
                .replace("vault", "missing")
                .replace(&users.task, &missing_task_id)
                .replace(&users.result_id, &missing_result_id),
            not_found_response,
            "{case_label}"
        );
        for key in [revoked, none] {
            let unauthenticated = permitted.with_header("authorization", &format!("Bearer {key}"));
            assert_eq!(
                unauthenticated
                    .build_request(1, request.0, request.1.clone())
                    .send()
                    .await
                    .unwrap()
                    .status(),
                401,
                "{case_label}"
            );
        }
    }
    for method in [Method::GET, Method::DELETE] {
        let status = async |key: &String| {
            permitted
                .with_header("authorization", &format!("Bearer {key}"))
                .build_http_request(method.clone())
                .send()
                .await
                .unwrap()
                .status()
        };
        assert_eq!([status(revoked).await, status(none).await], [401; 2]);
        assert!(status(&users.keys[1]).await.is_client_error());
    }
    if protocol_mode == ProtocolMode::Modern && is_combined {
        let listen = json!({ "notifications": { "resourceSubscriptions": ["mcp://vault/note:///open"], "taskIds": [users.task] } });
        for (client, expected_count) in [(&permitted, 2), (&forbidden, 0)] {
            let mut stream = MessageStream::from_response(
                client
                    .build_request(1, "subscriptions/listen", listen.clone())
                    .send()
                    .await
                    .unwrap(),
            );
            assert_eq!(
                stream.next().await["params"]["notifications"].as_object().unwrap().len(),
                expected_count
            );
        }
    }
}

async fn assert_page_access(
    gateway: &Gateway,
    users: &TestUsers,
    route: &str,
    access: RouteAccess,
) {
    let url = gateway.build_url(
        &route
            .replace("{server}", "vault_own")
            .replace("{name}", "vault")
            .replace("{*path}", "mcp")
            .replace("{file}", "style.css"),
    );
    for method in [Method::GET, Method::POST] {
        let mut pages = Vec::new();
        for browser in &users.browsers {
            let mut browser = browser.clone();
            pages.push(if method == Method::GET {
                browser.get(&url).await
            } else {
                browser.post(&url, &[]).await
            });
        }
        let statuses = pages.iter().map(|page| page.status).collect::<Vec<_>>();
        let case_label = format!("{method} {route}");
        assert!(
            pages[1..]
                .iter()
                .all(|page| !page.text.contains("vault") || page.url.path() == "/sign-in"),
            "{case_label}"
        );
        if access == RouteAccess::Public || statuses[0] == 405 {
            assert!(statuses.iter().all(|status| *status == statuses[0]), "{case_label}");
            continue;
        }
        assert!(pages[2..].iter().all(|page| page.url.path() == "/sign-in"), "{case_label}");
        assert_ne!(statuses[0], 404, "{case_label}");
        assert!(access != RouteAccess::Admin || statuses[..2] == [403; 2], "{case_label}");
        assert!(access != RouteAccess::ServerScoped || statuses[1] == 404, "{case_label}");
    }
}

#[test]
fn access_table_lists_every_route_of_the_workspace() {
    let expected = ROUTE_ACCESS_TABLE.iter().map(|(route, _)| route.to_string()).collect();
    assert_eq!(collect_workspace_routes(), expected);
}

#[tokio::test]
async fn access_control_applies_to_each_route_protocol_mode_method_and_caller() {
    let groups = "limits.failed_sign_ins_per_minute = 100000\n[groups.in]\nallow = ['*']\nmetrics = true\n[groups.out]\nallow = ['*']\ndeny = ['vault*/*']";
    let environment = TestEnvironment::new(
        &[
            groups,
            &build_fixture_table("vault", "--fault library"),
            "tools.sleep.promote_after_ms = 1\nenv.FILES = '${user_dir}'",
            &build_per_user_token_table("vault_own", ""),
        ]
        .concat(),
    )
    .await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let [ada, eve, revoked] =
        [("ada", "in"), ("eve", "out"), ("gone", "in")].map(|(user, group)| {
            environment.run_checked_command(&["key", "create", user, "--group", group])
        });
    let browser = async |key: &str| Browser::sign_in_with_key(&gateway, key).await;
    let browsers =
        [browser(&ada).await, browser(&eve).await, browser(&revoked).await, Browser::default()];
    let client = gateway.connect_with_key(&ada).await;
    let task = client.call_as_task("vault__sleep", json!({})).await;
    client.get_task_result(&task).await;
    client
        .call_tool_text("vault__shell", json!({ "command": "echo own file > $FILES/vault.txt" }))
        .await;
    let wrapper = json!({ "name": "mcp__vault__echo", "arguments": { "text": generate_lines(1_500) }, "sync": true });
    let result_id = get_result_id(&client.call_tool("mcp__router__call_tool", wrapper).await);
    environment.run_checked_command(&["key", "revoke", &revoked]);
    wait_until_all_replicas("the key was revoked", async || {
        crate::access::get_ping_status(&gateway, &revoked).await == 401
    })
    .await;

    let users = TestUsers { keys: [ada, eve, revoked, String::new()], browsers, task, result_id };
    for (route, access) in ROUTE_ACCESS_TABLE {
        match access {
            RouteAccess::Mcp => {
                for protocol_mode in ProtocolMode::ALL {
                    assert_mcp_access(&gateway, &users, route, protocol_mode).await;
                }
            }
            RouteAccess::Metrics => {
                for (key, status) in users.keys.iter().zip([200, 403, 401, 401]) {
                    assert_eq!(crate::telemetry::fetch_metrics(&gateway, key).await.0, status);
                }
            }
            _ => assert_page_access(&gateway, &users, route, *access).await,
        }
    }
}
