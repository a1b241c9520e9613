//! Each alternative request path, compared with the main path to the same kind of upstream.

use gateway_core::credentials::compute_pkce_challenge;
use serde_json::{Value, json};

use crate::{
    BenchmarkOptions,
    harness::{
        BenchmarkTarget, Browser, ClientEndpoint, HTTP_CLIENT, MockUpstream, ToolRoute, Workload,
    },
};

const ROUND_COUNT: usize = 3;
const DIRECT_ECHO_TOOL: ToolRoute = ToolRoute::Direct("mcp__bench__echo");
/// The busiest case has more calls at once than a user may have by default.
const CONCURRENCY_LIMIT_CONFIG: &str = "limits.concurrent_calls = 1000\n";

pub async fn run_benchmark(options: &BenchmarkOptions) {
    println!(
        "| Path | CPU µs, 32 clients | ÷ main | 320 clients | ÷ main |\n|---|--:|--:|--:|--:|"
    );
    let gateway = async |upstream: &MockUpstream| {
        BenchmarkTarget::start_gateway(
            &(CONCURRENCY_LIMIT_CONFIG.to_owned() + &upstream.build_server_table()),
        )
        .await
    };
    let legacy = MockUpstream::new_stdio(&[]);
    let modern = MockUpstream::new_stdio(&["--modern"]);
    let main = gateway(&legacy).await;

    type EndpointTransform = fn(ClientEndpoint) -> ClientEndpoint;
    let endpoints: [(&str, &MockUpstream, EndpointTransform); 7] = [
        ("Modern client and server", &modern, |endpoint| ClientEndpoint {
            is_modern: true,
            ..endpoint
        }),
        ("Modern client, legacy server", &legacy, |endpoint| ClientEndpoint {
            is_modern: true,
            ..endpoint
        }),
        ("Legacy client, modern server", &modern, |endpoint| endpoint),
        ("Progress, streamed to the client", &legacy, |endpoint| ClientEndpoint {
            requests_progress: true,
            ..endpoint
        }),
        ("`/mcp/direct`", &legacy, |endpoint| ClientEndpoint {
            path: "/mcp/direct",
            echo_route: DIRECT_ECHO_TOOL,
            ..endpoint
        }),
        ("`/mcp/activate`", &legacy, |endpoint| ClientEndpoint {
            path: "/mcp/activate",
            echo_route: DIRECT_ECHO_TOOL,
            ..endpoint
        }),
        ("`/servers/<name>/mcp`", &legacy, |endpoint| ClientEndpoint {
            path: "/servers/bench/mcp",
            echo_route: ToolRoute::Direct("echo"),
            ..endpoint
        }),
    ];
    for (name, upstream, transform) in endpoints {
        let mut target = gateway(upstream).await;
        target.endpoints[0] = transform(target.get_endpoint().clone());
        report_comparison(name, &target, &main, options).await;
    }

    let mut target = gateway(&legacy).await;
    target.endpoints[0].key = obtain_access_token(&target).await;
    report_comparison("OAuth token", &target, &main, options).await;

    let target = BenchmarkTarget::start_stdio_gateway(
        &["stdio"],
        &(CONCURRENCY_LIMIT_CONFIG.to_owned() + &legacy.build_server_table()),
        "",
        ToolRoute::default(),
    );
    report_comparison("`gateway stdio`", &target, &main, options).await;
    let target = BenchmarkTarget::start_stdio_gateway(
        &["stdio", "--url", &main.build_url("/mcp")],
        "",
        &main.get_endpoint().key,
        ToolRoute::default(),
    );
    report_comparison("`gateway stdio --url`, its own part", &target, &main, options).await;
    let executable = std::env::current_exe().unwrap();
    let bridge =
        ["bridge", "--config", "gateway.toml", "--", executable.to_str().unwrap(), "fixture"];
    report_comparison(
        "`gateway bridge`",
        &BenchmarkTarget::start_stdio_gateway(
            &bridge,
            CONCURRENCY_LIMIT_CONFIG,
            "",
            ToolRoute::Direct("echo"),
        ),
        &main,
        options,
    )
    .await;

    let plain = MockUpstream::start_http(&[]);
    let streaming = MockUpstream::start_http(&["--sse"]);
    report_comparison(
        "An HTTP server that streams",
        &gateway(&streaming).await,
        &gateway(&plain).await,
        options,
    )
    .await;
}

async fn report_comparison(
    name: &str,
    target: &BenchmarkTarget,
    main: &BenchmarkTarget,
    options: &BenchmarkOptions,
) {
    if !name.contains(&options.filter) {
        return;
    }
    let mut line = format!("| {name} |");
    for clients in [32, 320] {
        let rounds = Workload::with_small_payload(clients, options.get_round_duration())
            .compare_targets(&[target, main], ROUND_COUNT)
            .await;
        let [measured, main] = [0, 1].map(|index| rounds[index].unwrap().cpu_us);
        line += &format!(" {measured:.0} | {:.2}× |", measured / main);
    }
    println!("{line}");
}

/// Goes through registration and consent, as a client does.
async fn obtain_access_token(target: &BenchmarkTarget) -> String {
    let redirect = "http://127.0.0.1:1/unvisited";
    let verifier = "v".repeat(43);
    let register = HTTP_CLIENT
        .post(target.build_url("/oauth/register"))
        .json(&json!({ "redirect_uris": [redirect] }));
    let client: Value = register.send().await.unwrap().json().await.unwrap();
    let client = ("client_id", client["client_id"].as_str().unwrap());
    let request = [
        client,
        ("response_type", "code"),
        ("redirect_uri", redirect),
        ("code_challenge", &compute_pkce_challenge(&verifier)),
        ("code_challenge_method", "S256"),
    ];
    let url = url::Url::parse_with_params(&target.build_url("/oauth/authorize"), request).unwrap();
    let mut browser = target.sign_in_browser(Some(&target.get_endpoint().key)).await;
    let consent = browser.get(url.as_str()).await;
    let code =
        browser.submit_form(&consent, &[("decision", "allow")]).await.get_query_param("code");
    let redeem = [
        client,
        ("grant_type", "authorization_code"),
        ("code", &code),
        ("code_verifier", &verifier),
    ];
    let tokens = Browser::default().post(&target.build_url("/oauth/token"), &redeem).await.text;
    serde_json::from_str::<Value>(&tokens).unwrap()["access_token"].as_str().unwrap().into()
}
