//! Which destinations a server reaches, and how a denial is reported.

use serde_json::json;

use super::python_server::*;
use crate::support::*;

#[tokio::test]
async fn loopback_is_denied_in_every_notation_unless_network_is_any() {
    let listener = TestListener::bind();
    let config = build_python_table("default", &[])
        + &build_python_table("closed", &[])
        + "network = 'none'"
        + &build_python_table("open", &[])
        + "network = 'any'";
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    for host in ["127.0.0.1", "0.0.0.0", "::ffff:127.0.0.1", "::ffff:0.0.0.0", "2130706433"] {
        assert_eq!(client.try_connect("default", host, listener.port).await, "EACCES", "{host}");
        assert_eq!(client.try_connect("closed", host, listener.port).await, "EACCES", "{host}");
        assert_eq!(listener.count_connections(), 0, "{host}");
        assert_eq!(client.try_connect("open", host, listener.port).await, "ok", "{host}");
        assert_eq!(listener.count_connections(), 1, "{host}");
    }
}

#[tokio::test]
async fn listed_or_named_destination_is_allowed_for_its_port_only() {
    let allowed = TestListener::bind();
    let other = TestListener::bind();
    let port = allowed.port;
    let tables = [
        (vec![], format!("allowed_destinations = ['127.0.0.0/8:{port}']")),
        (vec![], format!("allowed_destinations = ['LocalHost:{port}']\nnetwork = 'none'")),
        (vec![format!("--db=postgres://app:password@localhost:{port}/shop")], String::new()),
        (vec![], format!("env = {{ PGHOST = '127.0.0.1', PGPORT = '{port}' }}")),
    ];
    for (args, settings) in tables {
        let args: Vec<_> = args.iter().map(String::as_str).collect();
        let environment = TestEnvironment::new(&(build_python_table("a", &args) + &settings)).await;
        assert_contains(environment.run_checked_command(&["check"]), &format!(":{port}"));
        let gateway = environment.start_gateway();
        let client = gateway.connect_client(ProtocolMode::Legacy).await;
        assert_eq!(client.try_connect("a", "127.0.0.1", port).await, "ok", "{settings}");
        assert_eq!(client.try_connect("a", "127.0.0.1", other.port).await, "EACCES", "{settings}");
    }
}

#[tokio::test]
async fn proxy_variables_block_lists_and_user_values_open_nothing() {
    let listener = TestListener::bind();
    let url = format!("http://127.0.0.1:{}", listener.port);
    let config = build_python_table("listed", &["--blocked-origins", &url])
        + &format!("env.HTTP_PROXY = '{url}'")
        + &build_python_table("personal", &[])
        + "env = { DATABASE_URL = '${user:URL}', HTTP_PROXY = '${user:URL}' }";
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway();
    let mut browser = Browser::sign_in_with_key(&gateway, &gateway.key).await;
    let form = browser.get(&gateway.build_url("/connect/personal")).await;
    browser.submit_form(&form, &[("secret.URL", &url)]).await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    assert_eq!(
        client
            .run_python("personal", "os.environ['HTTP_PROXY'] == os.environ['DATABASE_URL']")
            .await,
        "True"
    );
    for server in ["listed", "personal"] {
        assert_eq!(client.try_connect(server, "127.0.0.1", listener.port).await, "EACCES");
    }
}

#[tokio::test]
async fn instance_reaches_its_own_listeners_but_not_those_of_another() {
    let environment =
        TestEnvironment::new(&(build_python_table("a", &[]) + "network = 'none'")).await;
    let gateway = environment.start_gateway();
    let ada = connect_user(&environment, &gateway, "ada").await;
    let bob = connect_user(&environment, &gateway, "bob").await;
    let reserved = reserve_port();
    let port = reserved.address.port();
    let listen = |host: &str| format!("listener = socket.create_server(('{host}', {port}))\n0");

    ada.run_python("a", &listen("127.0.0.1")).await;
    bob.run_python("a", &listen("127.0.0.2")).await;
    assert_eq!(ada.try_connect("a", "127.0.0.1", port).await, "ok");
    assert_eq!(bob.try_connect("a", "127.0.0.2", port).await, "ok");
    assert_eq!(bob.try_connect("a", "127.0.0.1", port).await, "EACCES");
    let child = format!("import socket; socket.create_connection(('127.0.0.1', {port}))");
    let run_child = format!("subprocess.call([os.sys.executable, '-c', {child:?}])");
    assert_eq!(ada.run_python("a", &run_child).await, "0");

    // The permission ends with the listener.
    ada.run_python("a", "listener.close()").await;
    assert_eq!(ada.try_connect("a", "127.0.0.1", port).await, "ECONNREFUSED");
    bob.run_python("a", &listen("127.0.0.1")).await;
    assert_eq!(ada.try_connect("a", "127.0.0.1", port).await, "EACCES");
}

#[tokio::test]
async fn denial_is_reported_in_result_log_and_status() {
    let listener = TestListener::bind();
    let connect = format!("socket.create_connection(('127.0.0.1', {}))", listener.port);
    let config = build_python_table("a", &[])
        + &build_python_table("failing", &[])
        + &format!("env.STARTUP_CODE = {connect:?}");
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    let expected = format!(
        "denied a connection to 127.0.0.1:{0}; to allow it, add \"127.0.0.1:{0}\" to the server's \
         `allowed_destinations`",
        listener.port
    );
    for _ in 0..20 {
        assert_contains(
            client.get_failure_text("a__run", json!({ "code": connect })).await,
            &expected,
        );
    }
    let unrelated_failure = client.get_failure_text("a__run", json!({ "code": "1 / 0" })).await;
    assert!(!unrelated_failure.contains("sandbox"), "{unrelated_failure}");
    assert_contains(client.get_failure_text("failing__run", json!({})).await, &expected);

    let log = environment.read_log();
    assert_eq!(
        log.lines()
            .filter(|line| line.contains("denied a connection") && line.contains("\"a\""))
            .count(),
        1,
        "{log}"
    );
    wait_until("the status has the denial", async || {
        environment
            .run_checked_command(&["status"])
            .contains(&format!("\na: the sandbox {expected}"))
    })
    .await;
}

#[tokio::test]
async fn shared_instance_does_not_reveal_destination_once_it_has_several_users() {
    let listener = TestListener::bind();
    let environment =
        TestEnvironment::new(&(build_python_table("a", &[]) + "isolation = 'shared'")).await;
    let gateway = environment.start_gateway();
    connect_user(&environment, &gateway, "ada").await.run_python("a", "0").await;
    let bob = connect_user(&environment, &gateway, "bob").await;
    let code = format!("socket.create_connection(('127.0.0.1', {}))", listener.port);
    let text = bob.get_failure_text("a__run", json!({ "code": code })).await;
    assert!(text.contains("allowed_destinations") && !text.contains("127.0.0.1"), "{text}");
}

#[tokio::test]
async fn only_download_run_reaches_mirror() {
    let mirror = TestListener::bind();
    let startup_code =
        format!("get_errno(socket.create_connection, ('127.0.0.1', {}))", mirror.port);
    // The argument makes the gateway treat the command as a package runner.
    let config = build_python_table("a", &["npx"])
        + &format!("network = 'none'\nenv.STARTUP_CODE = {startup_code:?}");
    let mut environment = TestEnvironment::new(&config).await;
    environment.set_env("NPM_CONFIG_REGISTRY", &format!("http://127.0.0.1:{}/npm", mirror.port));
    let gateway = environment.start_gateway_with_catalogs().await;
    assert!(mirror.count_connections() > 0);
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    assert_eq!(client.try_connect("a", "127.0.0.1", mirror.port).await, "EACCES");
    assert_eq!(mirror.count_connections(), 0);
}

#[tokio::test]
async fn reload_applies_changed_destinations() {
    let listener = TestListener::bind();
    let table = build_python_table("a", &[]);
    let environment =
        TestEnvironment::new(&format!("{table}allowed_destinations = ['127.0.0.1']")).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    assert_eq!(client.try_connect("a", "127.0.0.1", listener.port).await, "ok");
    environment.reload_config(&table).await;
    assert_eq!(client.try_connect("a", "127.0.0.1", listener.port).await, "EACCES");
}

#[tokio::test]
async fn invalid_network_setting_is_config_error() {
    let environment = TestEnvironment::new("").await;
    let too_many = format!("command = 'sh'\nallowed_destinations = {:?}", ["a"; 257]);
    for (settings, expected) in [
        ("command = 'sh'\nallowed_destinations = ['https://db']", "must be like"),
        ("command = 'sh'\nallowed_destinations = ['db:0']", "from 1 to 65535"),
        ("command = 'sh'\nnetwork = 'private'", "public"),
        ("url = 'http://127.0.0.1:1'\nnetwork = 'none'", "is for a server with `command`"),
        (&too_many, "up to 256"),
    ] {
        environment.write_config(&format!("[servers.a]\n{settings}"));
        let output = environment.run_command(&["check"]);
        assert!(!output.status.success(), "{settings}");
        assert_contains(decode_stdout(&output), expected);
    }
}
