//! Search by embeddings, with the real model on both runtimes.

use gateway_advisor::embedding::{EmbeddingModel, InferenceRuntime};
use serde_json::json;

use super::{create_environment_with_model, fetch_model_directory, get_required_env};
use crate::support::*;

/// It shares no word with the tool that it should find.
const SEMANTIC_QUERY: &str = "pause briefly";

#[tokio::test]
#[ignore = "downloads the model"]
async fn model_is_downloaded_on_first_use_and_vectors_are_stored() {
    let mut environment = TestEnvironment::new(
        &("log_level = \"debug\"".to_owned() + &build_fixture_table("mock", "")),
    )
    .await;
    environment.set_env("GATEWAY_SEARCH__EMBEDDINGS", "true");
    let gateway = environment.start_gateway_with_catalogs().await;
    wait_until("the tools were embedded", async || environment.read_log().contains("embedded"))
        .await;
    gateway.stop();

    let gateway = environment.start_gateway();
    let response = gateway
        .connect_client(ProtocolMode::Legacy)
        .await
        .search_tools(json!({ "query": SEMANTIC_QUERY }))
        .await;
    assert!(
        response["tools"][0]["name"] == "mcp__mock__sleep" && response["incomplete"].is_null(),
        "{response}"
    );
    assert_eq!(
        ["downloaded", "embedded"].map(|event| environment.read_log().matches(event).count()),
        [1, 1]
    );
}

#[tokio::test]
#[ignore = "needs the model and ONNX Runtime"]
async fn both_runtimes_find_tool_by_semantic_search() {
    for (library, runtime) in
        [(String::new(), "Rten"), (get_required_env("TEST_ONNX_RUNTIME"), "OnnxRuntime")]
    {
        let mut environment = create_environment_with_model(
            &("log_level = \"info\"".to_owned()
                + &build_fixture_table("mock", "")
                + "routing_hints = [\"模拟\"]"),
        )
        .await;
        environment.set_env("ORT_DYLIB_PATH", &library);
        let output = environment.run_command(&["search", SEMANTIC_QUERY, "--limit", "1"]);
        assert_contains(decode_stdout(&output), "mcp__mock__sleep");
        assert_contains(decode_stderr(&output), &format!(r#""runtime":"{runtime}""#));
        assert!(
            environment
                .run_checked_command(&["search", "bake sourdough bread"])
                .ends_with("match: none")
        );
        assert_contains(
            environment.run_checked_command(&["search", "--explain", "请帮忙模拟"]),
            " -  ",
        );
    }
}

#[tokio::test]
#[ignore = "needs the model"]
async fn vectors_have_unit_length_for_any_text() {
    let mut model =
        EmbeddingModel::load(&fetch_model_directory().await, InferenceRuntime::Rten).unwrap();
    for text in ["", "a", &"long ".repeat(1000)] {
        let vector = model.embed_text(text).unwrap();
        assert!(
            vector.len() == 384
                && (vector.iter().map(|value| value * value).sum::<f32>() - 1.0).abs() < 1e-4
        );
    }
}
