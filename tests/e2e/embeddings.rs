//! Semantic search and search feedback, with a mock embeddings endpoint.

use serde_json::json;

use crate::support::*;

/// Starts an endpoint that rejects `dimensions`, as many real ones do.
async fn start_embedding_endpoint(embed: fn(&str) -> Vec<f32>) -> String {
    start_mock_service(move |MockRequest { body, .. }| {
        let texts = body["input"].as_array().unwrap().iter();
        let data: Vec<_> =
            texts.map(|text| json!({ "embedding": embed(text.as_str().unwrap()) })).collect();
        (if body["dimensions"].is_null() { 200 } else { 400 }, json!({ "data": data }))
    })
    .await
}

pub async fn configure_embedding_endpoint(
    environment: &mut TestEnvironment,
    embed: fn(&str) -> Vec<f32>,
) {
    environment.set_env("GATEWAY_SEARCH__EMBEDDINGS", "true");
    environment.set_env("GATEWAY_SEARCH__ENDPOINT__URL", &start_embedding_endpoint(embed).await);
    environment.set_env("GATEWAY_SEARCH__ENDPOINT__MODEL", "mock");
}

/// The vector of "knock" is closest to `echo`, and almost as close to `whoami`.
fn embed_text(text: &str) -> Vec<f32> {
    match text {
        _ if text.contains("knock") => vec![1.0, 0.9, 0.0],
        _ if text.contains("echo") => vec![1.0, 0.0, 0.0],
        _ if text.contains("whoami") => vec![0.0, 1.0, 0.0],
        _ => vec![0.0, 0.0, 1.0],
    }
}

#[tokio::test]
async fn zero_vectors_or_endpoint_errors_fall_back_to_keyword_search_and_are_reported() {
    let zeros: fn(&str) -> Vec<f32> = |_| vec![0.0; 3];
    for (embed, setting, cause) in
        [(zeros, "", "empty vectors"), (embed_text, "search.endpoint.dimensions = 3", "400")]
    {
        let mut environment =
            TestEnvironment::new(&(setting.to_owned() + &build_fixture_table("mock", ""))).await;
        configure_embedding_endpoint(&mut environment, embed).await;
        let gateway = environment.start_gateway_with_catalogs().await;
        let client = gateway.connect_client(ProtocolMode::Modern).await;
        wait_until("the response named the cause", async || {
            let response = client.search_tools(json!({ "query": "please sleep" })).await;
            assert_eq!(response["tools"][0]["name"], "mcp__mock__sleep");
            response["incomplete"].to_string().contains(cause)
        })
        .await;
    }
}

#[tokio::test]
async fn search_feedback_is_per_user_and_persists_until_deleted() {
    let mut environment = TestEnvironment::new("").await;
    let tools = ["echo", "whoami"].map(
        |name| json!({ "name": name, "description": name, "inputSchema": { "type": "object" } }),
    );
    environment.write_config(&crate::catalogs::create_catalog_fixture(
        &environment,
        "mock",
        &tools,
    ));
    configure_embedding_endpoint(&mut environment, embed_text).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let keys = ["ada", "bo"].map(|user| environment.run_checked_command(&["key", "create", user]));
    let get_top_tool = async |client: &Client| {
        client.search_tools(json!({ "query": "knock knock" })).await["tools"][0]["name"].take()
    };

    let ada = gateway.connect_with_key(&keys[0]).await;
    wait_until("the tools were embedded", async || get_top_tool(&ada).await == "mcp__mock__echo")
        .await;
    ada.call_via_router("mock__whoami", json!({})).await;
    wait_until("the search feedback was applied", async || {
        get_top_tool(&ada).await == "mcp__mock__whoami"
    })
    .await;
    gateway.stop();

    let gateway = environment.start_gateway_with_catalogs().await;
    let ada = gateway.connect_with_key(&keys[0]).await;
    let bo = gateway.connect_with_key(&keys[1]).await;
    assert_eq!(
        [get_top_tool(&ada).await, get_top_tool(&bo).await],
        ["mcp__mock__whoami", "mcp__mock__echo"]
    );
    environment.run_checked_command(&["forget", "ada"]);
    assert_eq!(get_top_tool(&ada).await, "mcp__mock__echo");
}

#[tokio::test]
async fn reload_with_different_model_recomputes_all_embeddings() {
    let mut environment = TestEnvironment::new("").await;
    environment.set_env("GATEWAY_SEARCH__EMBEDDINGS", "true");
    let tools = ["echo", "whoami"].map(
        |name| json!({ "name": name, "description": name, "inputSchema": { "type": "object" } }),
    );
    let server = crate::catalogs::create_catalog_fixture(&environment, "mock", &tools);
    let config =
        |url: String| format!("search.endpoint = {{ url = {url:?}, model = \"mock\" }}{server}");
    environment.write_config(&config(start_embedding_endpoint(embed_text).await));
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let get_top_tool = async || {
        client.search_tools(json!({ "query": "knock knock" })).await["tools"][0]["name"].take()
    };
    wait_until("the first model was used", async || get_top_tool().await == "mcp__mock__echo")
        .await;

    // Against the old vectors, this query would still find `echo`.
    let other =
        |text: &str| if text.contains("echo") { vec![0.0, 0.0, 1.0] } else { vec![1.0, 0.0, 0.0] };
    environment.write_config(&config(start_embedding_endpoint(other).await));
    wait_until("the second model was used", async || get_top_tool().await == "mcp__mock__whoami")
        .await;
}
