//! `mcp__router__run_script`: the language, and what a script's result reports.

mod access;
mod lifecycle;
mod limits;

use serde_json::{Value, json};

use crate::support::*;

pub const RUN_SCRIPT: &str = "mcp__router__run_script";

/// Starts a gateway with `settings` and the server `mock`, and connects as the admin.
async fn start_gateway(settings: &str) -> (TestEnvironment, Gateway, Client) {
    let config = settings.to_owned() + &build_fixture_table("mock", "");
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    (environment, gateway, client)
}

fn join_text_blocks(result: &Value) -> String {
    let blocks = result["content"].as_array().unwrap_or_else(|| panic!("{result}"));
    blocks.iter().filter_map(|block| block["text"].as_str()).collect::<Vec<_>>().join("\n")
}

async fn call_script(client: &Client, code: &str) -> Value {
    client.call_tool(RUN_SCRIPT, json!({ "code": code, "sync": true })).await
}

/// Asserts that the script succeeds, and returns its text.
async fn run_script(client: &Client, code: &str) -> String {
    let result = call_script(client, code).await;
    assert!(result["isError"].is_null(), "{code}: {result}");
    join_text_blocks(&result)
}

/// Asserts that the script fails, and returns its text.
async fn run_failing_script(client: &Client, code: &str) -> String {
    let result = call_script(client, code).await;
    assert_eq!(result["isError"], true, "{code:.200}: {result}");
    join_text_blocks(&result)
}

/// Returns a JavaScript expression for a call that blocks until `gate` is released.
fn format_blocked_call(gate: &Gate, label: &str) -> String {
    format!("tools.call('mcp__mock__sleep', {})", json!({ "gate": gate, "label": label }))
}

#[tokio::test]
async fn script_returns_its_value_and_its_log() {
    let (_environment, _gateway, client) = start_gateway("").await;
    for (code, expected) in [
        ("return 'a \"b\"'", r#"a "b""#),
        ("return { a: [1, null], b: undefined } // comment", r#"{"a":[1,null]}"#),
        ("return [new Set([1]), new Map([['a', 2]])]", r#"[[1],{"a":2}]"#),
        ("\u{feff}const results = 1;\r\nreturn results", "1"),
        ("return '\\ud800'", "\u{fffd}"),
        ("console.log('a', 1, { b: 2n }); console.error(new Error('c')); return 3", "a 1 {\"b\":2}\nError: c\n3"),
        ("", "The script ended without a `return` value or a log."),
        (
            "const order = []; setTimeout(() => order.push(1), 1); clearTimeout(setTimeout(() => order.push(0)));
             await new Promise(resolve => setTimeout(resolve, 5)); return [...order, 2]",
            "[1,2]",
        ),
        (
            "return [typeof require, typeof process, typeof fetch, typeof std, typeof os, typeof host].join()",
            "undefined,undefined,undefined,undefined,undefined,undefined",
        ),
    ] {
        assert_eq!(run_script(&client, code).await, expected, "{code}");
    }
}

#[tokio::test]
async fn call_gives_structured_content_then_json_then_text() {
    let (_environment, _gateway, client) = start_gateway("").await;
    let code = "const result = { content: [{ type: 'text', text: 'other' }], structuredContent: { a: 1 } };
        return await Promise.all([
            tools.call('mcp__mock__raw', { result }),
            tools.call('mcp__mock__echo', { text: '[2]' }),
            tools.call('mcp__mock__echo', { text: 'three' }),
            tools.call('mcp__mock__fill', { bytes: 3e6 }).then(text => text.length),
            tools.search('say the given text back').then(response => response.tools[0].name),
        ])";
    assert_eq!(
        run_script(&client, code).await,
        r#"[{"a":1},[2],"three",3000000,"mcp__mock__echo"]"#
    );
}

#[tokio::test]
async fn integers_beyond_2_53_are_never_rounded() {
    let (_environment, _gateway, client) = start_gateway("").await;
    let numbers =
        "[9007199254740993,-123456789012345678901234567890,9007199254740991,0.30000000000000004]";
    let code = format!(
        "// 9007199254740993
         const numbers = await tools.call('mcp__mock__echo', {{ text: '{numbers}' }});
         const request = await tools.call('mcp__mock__inspect', {{ numbers, next: numbers[0] + 2n }});
         console.log(numbers.map(number => typeof number).join(), request.arguments.next);
         return JSON.parse(JSON.stringify(request.arguments.numbers))"
    );
    let expected = format!("bigint,bigint,number,number 9007199254740995\n{numbers}");
    assert_eq!(run_script(&client, &code).await, expected);

    let code = "const text = `9007199254740995`;\nreturn tools.call('mcp__mock__count', { id: 9007199254740993 })";
    let error = run_failing_script(&client, code).await;
    assert_contains(&error, "9007199254740993 on line 2");
    assert_contains(&error, "It made no calls.");
}

#[tokio::test]
async fn failure_reports_its_line_and_its_calls() {
    let (_environment, _gateway, client) = start_gateway("").await;
    let code = "for (let i = 0; i < 3; i++) await tools.call('mcp__mock__count');
        console.log('counted');
        await tools.call('mcp__mock__raw', { error: 7 });";
    let expected = "The script failed. ToolError: mcp__mock__raw: as asked
Line 3: await tools.call('mcp__mock__raw', { error: 7 });
Its calls, which are not undone:
1-3. mcp__mock__count: succeeded
4. mcp__mock__raw error=7: failed
counted";
    assert_eq!(run_failing_script(&client, code).await, expected);

    for (code, expected_cause, expected_line) in [
        ("\nlet = = 1", "SyntaxError", "Line 2: let = = 1"),
        ("if (true) {", "SyntaxError", "Line 1"),
        ("const a = null;\n\nreturn a.b", "TypeError", "Line 3: return a.b"),
        ("await tools.call('mcp__mock__ecko')", "Did you mean mcp__mock__echo", "Line 1"),
        ("await tools.call('mcp__mock__crash')", "The outcome is unknown", "Line 1"),
        ("await tools.call({ name: 'a' })", "`name` must be a string", "Line 1"),
        ("await tools.call('a'.repeat(513))", "`name` exceeds 512 bytes", "Line 1"),
        ("await tools.call('mcp__mock__echo', 'a')", "expected a JSON object", "Line 1"),
        ("throw { code: 1 }", r#"{"code":1}"#, ""),
        ("await new Promise(() => {})", "can never settle", ""),
        ("return [Promise.resolve()]", "use `await`", ""),
        ("await import('node:fs')", "could not load module", ""),
    ] {
        let error = run_failing_script(&client, code).await;
        assert_contains(&error, expected_cause);
        assert_contains(&error, expected_line);
    }
}

#[tokio::test]
async fn tool_error_can_be_caught() {
    let (_environment, _gateway, client) = start_gateway("").await;
    let code = "const result = { content: [{ type: 'text', text: 'no such row' }], isError: true };
        try { await tools.call('mcp__mock__raw', { result }) } catch (error) { return error.message }";
    assert_eq!(run_script(&client, code).await, "mcp__mock__raw: no such row");
}

#[tokio::test]
async fn invalid_arguments_are_rejected() {
    let (_environment, _gateway, client) = start_gateway("").await;
    for (arguments, expected) in [
        (json!({}), "`code` must be a string"),
        (json!({ "code": 1 }), "`code` must be a string"),
        (json!({ "code": " ".repeat(300_000) }), "`code` exceeds 262144 bytes"),
        (json!({ "code": "", "sync": "maybe" }), "`sync` must be true or false"),
    ] {
        let result = client.call_tool(RUN_SCRIPT, arguments).await;
        assert_eq!(result["isError"], true);
        assert_contains(get_result_text(&result), expected);
    }
}

#[tokio::test]
async fn tool_is_listed_with_search_unless_disabled() {
    let (environment, _gateway, client) = start_gateway("").await;
    for (path, is_listed) in [
        ("/mcp", true),
        ("/mcp/activate", true),
        ("/mcp/direct", false),
        ("/servers/mock/mcp", false),
    ] {
        assert_eq!(client.with_path(path).is_tool_listed(RUN_SCRIPT).await, is_listed, "{path}");
    }

    let server_table = build_fixture_table("mock", "");
    environment.reload_config(&format!("tool_prefix = 'x_'{server_table}")).await;
    let code = "return (await tools.search('say the given text back')).tools[0].name";
    let result =
        client.call_tool("x_router__run_script", json!({ "code": code, "sync": true })).await;
    assert_eq!(get_result_text(&result), "x_mock__echo");

    environment.reload_config(&format!("scripts.enabled = false{server_table}")).await;
    assert!(!client.is_tool_listed(RUN_SCRIPT).await);
    let result = client.call_via_router("router__run_script", json!({ "code": "" })).await;
    assert_contains(get_result_text(&result), "Unknown tool");
}
