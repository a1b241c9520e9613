//! Resolution of tool names and search queries to servers.

use serde_json::{Value, json};

use crate::{
    catalogs::{build_tool_definition, create_catalog_fixture},
    support::*,
};

/// The servers of the tools that a search finds, in order.
async fn search_server_names(client: &Client, arguments: Value) -> Vec<String> {
    let response = client.search_tools(arguments).await;
    let names =
        response["tools"].as_array().unwrap().iter().map(|tool| tool["name"].as_str().unwrap());
    names.map(|name| name.split("__").nth(1).unwrap().into()).collect()
}

#[tokio::test]
async fn routing_uses_name_then_prefix_then_hints_and_ties_activate_nothing() {
    let environment = TestEnvironment::new("").await;
    let server = |name, hints| {
        create_catalog_fixture(&environment, name, &[build_tool_definition("find", "Find things")])
            + &format!("routing_hints = {hints}\n")
    };
    environment.write_config(
        &[
            server("Foo", r#"["文件", "both"]"#),
            server("foo", r#"["both"]"#),
            server("Bar", r#"["API"]"#),
        ]
        .concat(),
    );
    let gateway = environment.start_gateway_with_catalogs().await;
    for (arguments, first, activated) in [
        (json!({ "query": "mcp__foo__ 文件", "serverName": "Bar" }), Some("Bar"), true),
        (json!({ "query": "", "serverName": "bar" }), Some("Bar"), true),
        (json!({ "query": "use mcp__foo__x 文件" }), Some("foo"), true),
        (json!({ "query": "use MCP__BAR__x" }), Some("Bar"), true),
        (json!({ "query": "use mcp__FOO__x" }), Some("foo"), false),
        (json!({ "query": "读取文件内容" }), Some("Foo"), true),
        (json!({ "query": "call the apis" }), Some("Bar"), true),
        (json!({ "query": "the capital" }), None, false),
        (json!({ "query": "both" }), Some("foo"), false),
        (json!({ "query": "find things" }), Some("Bar"), false),
    ] {
        let client = gateway.connect_client(ProtocolMode::Legacy).await.with_path("/mcp/activate");
        assert_eq!(
            search_server_names(&client, arguments.clone()).await.first().map(String::as_str),
            first,
            "{arguments}"
        );
        let listed: Vec<_> = client
            .list_tool_names()
            .await
            .into_iter()
            .filter(|name| name.ends_with("__find"))
            .collect();
        assert_eq!(
            listed,
            Vec::from_iter(
                first.filter(|_| activated).map(|server| format!("mcp__{server}__find"))
            ),
            "{arguments}"
        );
    }
    let ambiguous = gateway
        .connect_client(ProtocolMode::Legacy)
        .await
        .call_tool("mcp__router__search_and_activate", json!({ "query": "x", "serverName": "FOO" }))
        .await;
    assert_contains(
        get_result_text(&ambiguous),
        "No server is named `FOO`. Servers: Bar, Foo, foo.",
    );
}

#[tokio::test]
async fn non_latin_text_and_server_name_are_searchable_but_prefix_is_not() {
    let environment = TestEnvironment::new("").await;
    environment.write_config(
        &(create_catalog_fixture(
            &environment,
            "jira",
            &[build_tool_definition("create", "Open a ticket")],
        ) + &create_catalog_fixture(
            &environment,
            "tianqi",
            &[build_tool_definition("get", "查询城市天气")],
        )),
    );
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    assert_eq!(search_server_names(&client, json!({ "query": "JIRA" })).await, ["jira"]);
    assert_eq!(search_server_names(&client, json!({ "query": "明天天气如何" })).await, ["tianqi"]);
    assert!(search_server_names(&client, json!({ "query": "mcp" })).await.is_empty());
}

#[tokio::test]
async fn tool_names_are_valid_and_unique_even_on_server_named_router() {
    let environment = TestEnvironment::new("").await;
    let real = [
        "search",
        "b__search",
        "search_and_activate",
        "activate",
        "files.read:all",
        &"long_".repeat(20),
    ];
    let tools = real.map(|name| build_tool_definition(name, ""));
    environment.write_config(
        &["a", "a__b", "router"]
            .map(|server| create_catalog_fixture(&environment, server, &tools))
            .concat(),
    );
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let names = client.with_path("/mcp/direct").list_tool_names().await;
    let mut reached = Vec::new();
    for name in names.iter().filter(|name| name.starts_with("mcp__")) {
        assert!(
            name.len() <= 64 && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'),
            "{name}"
        );
        reached.push(
            serde_json::from_str::<Value>(&client.call_tool_text(&name[5..], json!({})).await)
                .unwrap()["name"]
                .take(),
        );
    }
    assert!(
        real.iter().all(|name| reached.iter().filter(|reached| *reached == name).count() == 3),
        "{reached:?}"
    );
    assert_eq!(
        client.search_tools(json!({ "query": "", "serverName": "router", "limit": 9 })).await["tools"]
            .as_array()
            .unwrap()
            .len(),
        6
    );
    assert_contains(
        get_result_text(&client.call_tool("mcp__router__activate", json!({})).await),
        "`router` is active",
    );
}
