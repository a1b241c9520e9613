//! The task on a knowledge graph.

use serde_json::json;

use super::agent::Agent;

pub async fn remember_and_recall_fact(agent: &mut Agent) {
    agent.find_tool("remember a fact about a person", "memory__create_entities").await;
    agent.find_tool("recall a saved fact", "memory__search_nodes").await;
    let entity =
        json!({ "name": "Ada", "entityType": "person", "observations": ["Prefers green tea"] });
    // The user asks later, so these are never one script.
    agent.call_in_sequence(&[("memory__create_entities", json!({ "entities": [entity] }))]).await;
    let answer =
        agent.call_in_sequence(&[("memory__search_nodes", json!({ "query": "Ada" }))]).await;
    assert!(answer.contains("Prefers green tea"), "{answer}");
}
