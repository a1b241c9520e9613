//! The tasks in a browser.

use serde_json::json;

use super::{
    agent::{Agent, Strategy},
    workspace::Workspace,
};

/// The default of `warm_idle_ms`, when an unused refresh token expires, and the Linux version that
/// Landlock needs.
const EXPECTED_FACTS: [&str; 3] = ["300,000 (5 min)", "30 days without a refresh", "Linux 5.19"];
const FACT_PATTERN: &str = "warm_idle_ms|refresh token|landlock";

pub async fn read_facts_from_page(agent: &mut Agent, workspace: &Workspace) {
    let url = format!("{}/manual", workspace.site_url);
    agent.find_tool("go to a URL in the browser", "browser__browser_navigate").await;
    agent.find_tool("read the content of the current page", "browser__browser_snapshot").await;
    let text = if agent.strategy == Strategy::Scripts {
        let code = format!(
            r#"await tools.call("mcp__browser__browser_navigate", {{ url: {url:?} }});
            const page = await tools.call("mcp__browser__browser_snapshot");
            return page.split("\n").filter(line => /{FACT_PATTERN}/i.test(line)).join("\n");"#
        );
        agent.run_script(&code).await
    } else {
        agent.call_tool("browser__browser_navigate", json!({ "url": url })).await;
        agent.call_and_grep("browser__browser_snapshot", json!({}), FACT_PATTERN, 20).await
    };
    for fact in EXPECTED_FACTS {
        assert!(text.contains(fact), "{fact:?} is not in:\n{text:.5000}");
    }
}

pub async fn submit_form_with_screenshot(agent: &mut Agent, workspace: &Workspace) {
    let url = format!("{}/contact", workspace.site_url);
    agent.find_tool("go to a URL in the browser", "browser__browser_navigate").await;
    agent.find_tool("read the content of the current page", "browser__browser_snapshot").await;
    agent.find_tool("fill in a form", "browser__browser_fill_form").await;
    agent.find_tool("click a button", "browser__browser_click").await;
    agent.find_tool("take a screenshot", "browser__browser_take_screenshot").await;
    // A model must see the form before it can fill it in, so it needs two scripts.
    let snapshot = if agent.strategy == Strategy::Scripts {
        let code = format!(
            r#"await tools.call("mcp__browser__browser_navigate", {{ url: {url:?} }});
            return tools.call("mcp__browser__browser_snapshot");"#
        );
        agent.run_script(&code).await
    } else {
        agent.call_tool("browser__browser_navigate", json!({ "url": url })).await;
        agent.call_tool("browser__browser_snapshot", json!({})).await
    };
    let find_reference = |element: &str| {
        let (_, rest) = snapshot.split_once(&format!("{element} [ref=")).expect(&snapshot);
        rest.split_once(']').unwrap().0
    };
    let fields = [("Name", "Ada"), ("Email", "ada@example.com"), ("Message", "Hello")].map(
        |(name, value)| {
            let target = find_reference(&format!("textbox {name:?}"));
            json!({ "target": target, "name": name, "type": "textbox", "value": value })
        },
    );
    let calls = [
        ("browser__browser_fill_form", json!({ "fields": fields })),
        ("browser__browser_click", json!({ "target": find_reference(r#"button "Send""#) })),
        ("browser__browser_take_screenshot", json!({ "filename": "sent.png", "scale": "css" })),
    ];
    agent.call_in_sequence(&calls).await;
    assert_eq!(*workspace.submitted_form.lock(), "name=Ada&email=ada%40example.com&message=Hello");
    assert!(
        std::fs::read(workspace.resolve_path("output/sent.png")).unwrap().starts_with(b"\x89PNG")
    );
}
