//! Users take turns at the real embedding model.

use serde_json::json;
use tokio::task::JoinSet;

use super::{create_environment_with_model, get_required_env};
use crate::support::*;

const FLOOD_SIZE: usize = 200;

#[tokio::test]
#[ignore = "needs the model and ONNX Runtime"]
async fn search_overtakes_the_queued_searches_of_another_user() {
    for library in [String::new(), get_required_env("TEST_ONNX_RUNTIME")] {
        let mut environment = create_environment_with_model(&build_fixture_table("mock", "")).await;
        environment.set_env("ORT_DYLIB_PATH", &library);
        let gateway = environment.start_gateway_with_catalogs().await;
        let busy = gateway.connect_client(ProtocolMode::Legacy).await;
        let key = environment.run_checked_command(&["key", "create", "bob"]);
        let other = gateway.connect_with_key(&key).await;
        wait_until("the tools were indexed", async || {
            other.search_tools(json!({ "query": "say it back" })).await["incomplete"].is_null()
        })
        .await;

        let mut flood = JoinSet::new();
        for index in 0..FLOOD_SIZE {
            let busy = busy.clone();
            let query = format!("{index} {}", "find the open tickets of a customer ".repeat(30));
            flood.spawn(async move { busy.search_tools(json!({ "query": query })).await });
        }
        for _ in 0..5 {
            assert!(flood.join_next().await.unwrap().unwrap()["incomplete"].is_null());
        }
        let response = other.search_tools(json!({ "query": "pause briefly" })).await;
        assert!(response["incomplete"].is_null(), "{response}");
        assert_eq!(response["tools"][0]["name"], "mcp__mock__sleep");
        while flood.try_join_next().is_some() {}
        assert!(flood.len() > FLOOD_SIZE / 4, "only {} were still queued", flood.len());
    }
}
