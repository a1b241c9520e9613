//! A user's files: `${user_dir}`, `mcp__router__read_file` and the account page.

use reqwest::{Method, RequestBuilder, Response};

use super::*;

/// Two servers that name the user's directory, and one that does not.
fn build_config() -> String {
    [
        SMALL_THRESHOLD,
        &build_fixture_table("writer", ""),
        "cwd = '${user_dir}'\nisolation = 'session'",
        &build_fixture_table("reader", ""),
        "env.FILES = '${user_dir}'",
        &build_fixture_table("other", ""),
    ]
    .concat()
}

async fn run_shell(client: &Client, server: &str, command: &str) -> String {
    client.call_tool_text(&format!("{server}__shell"), json!({ "command": command })).await
}

async fn read_file(client: &Client, path: &str) -> Value {
    let wrapper =
        json!({ "name": "mcp__router__read_file", "arguments": { "path": path }, "sync": true });
    client.call_tool("mcp__router__call_read_only", wrapper).await
}

struct FilePage {
    url: String,
    browser: Browser,
}

impl FilePage {
    async fn sign_in(gateway: &Gateway, key: &str) -> Self {
        Self {
            url: gateway.build_url("/account/files"),
            browser: Browser::sign_in_with_key(gateway, key).await,
        }
    }

    fn build_request(&self, method: Method, path: &str) -> RequestBuilder {
        let cookies: Vec<_> =
            self.browser.0.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let url = url::Url::parse_with_params(&self.url, [("path", path)]).unwrap();
        HTTP_CLIENT.request(method, url).header("cookie", cookies.join("; "))
    }

    async fn download_file(&self, path: &str) -> Response {
        self.build_request(Method::GET, path).send().await.unwrap()
    }

    fn build_upload(
        &self,
        directory: &str,
        name: &str,
        content: &[u8],
        may_replace: bool,
    ) -> RequestBuilder {
        let disposition = "--BOUNDARY\r\nContent-Disposition: form-data";
        let head = format!("{disposition}; name=\"file\"; filename=\"{name}\"\r\n\r\n");
        let replace_field = if may_replace {
            format!("{disposition}; name=\"replace\"\r\n\r\non\r\n")
        } else {
            String::new()
        };
        let tail = format!("\r\n{replace_field}--BOUNDARY--\r\n");
        self.build_request(Method::POST, directory)
            .header("content-type", "multipart/form-data; boundary=BOUNDARY")
            .body([head.as_bytes(), content, tail.as_bytes()].concat())
    }

    async fn upload_file(
        &self,
        directory: &str,
        name: &str,
        content: &[u8],
        may_replace: bool,
    ) -> u16 {
        self.build_upload(directory, name, content, may_replace)
            .send()
            .await
            .unwrap()
            .status()
            .as_u16()
    }
}

#[tokio::test]
async fn file_passes_between_servers_that_name_user_dir_and_only_for_its_user() {
    let environment = TestEnvironment::new(&build_config()).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let key = environment.run_checked_command(&["key", "create", "ada"]);
    let client = gateway.connect_with_key(&key).await;
    let directory = run_shell(&client, "writer", "printf 'a,b' > rows.csv; pwd").await;
    let path = format!("{directory}/rows.csv");
    assert_eq!(run_shell(&client, "reader", "cat $FILES/rows.csv").await, "a,b");
    assert_contains(run_shell(&client, "other", &format!("cat {path}")).await, "Permission denied");
    for path in ["rows.csv", "./rows.csv", &path, &format!("file://{path}")] {
        assert_eq!(get_result_text(&read_file(&client, path).await), "a,b");
    }
    let listing: Value =
        serde_json::from_str(get_result_text(&read_file(&client, "").await)).unwrap();
    assert_eq!(
        listing,
        json!({ "userDirectory": directory, "entries": [{ "name": "rows.csv", "bytes": 3 }] })
    );
    for (server, has_hint) in [("reader", true), ("other", false)] {
        let response =
            client.search_tools(json!({ "serverName": server, "query": "shell command" })).await;
        assert_eq!(response["files"].to_string().contains("mcp__router__read_file"), has_hint);
    }

    assert!(client.with_path("/mcp/direct").is_tool_listed("mcp__router__read_file").await);

    let other_user = gateway.connect_client(ProtocolMode::Modern).await;
    assert_contains(
        run_shell(&other_user, "reader", &format!("cat {path}")).await,
        "Permission denied",
    );
    for path in ["rows.csv", &path] {
        assert_eq!(read_file(&other_user, path).await["isError"], true);
    }
    gateway.stop();

    let restored_environment = restore_backup(&environment).await;
    environment.run_checked_command(&["user", "purge", "ada"]);
    assert!(!std::path::Path::new(&directory).exists());
    let gateway = restored_environment.start_gateway();
    let client = gateway.connect_with_key(&key).await;
    assert_eq!(get_result_text(&read_file(&client, "rows.csv").await), "a,b");
}

#[tokio::test]
async fn uploaded_file_is_read_by_its_kind_and_downloaded_as_attachment() {
    let environment = TestEnvironment::new(&build_config()).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let mut page = FilePage::sign_in(&gateway, &gateway.key).await;
    let log = generate_lines(60_000);
    let files: [(&str, &[u8]); 6] = [
        ("image", b"\x89PNG\r\n"),
        ("bom.csv", b"\xef\xbb\xbfa,b"),
        ("utf16.csv", b"\xff\xfea\0,\0b\0"),
        ("binary", b"\0\x01\x02"),
        ("log", log.as_bytes()),
        ("<b>é.html", b"<script>alert(1)</script>"),
    ];
    for (name, content) in files {
        assert_eq!(page.upload_file("", name, content, false).await, 303);
        let response = page.download_file(name).await;
        assert_eq!(response.headers()["content-type"], "application/octet-stream");
        assert_eq!(response.headers()["x-content-type-options"], "nosniff");
        assert_contains(response.headers()["content-disposition"].to_str().unwrap(), "attachment;");
        assert_contains(response.headers()["content-security-policy"].to_str().unwrap(), "sandbox");
        assert_eq!(response.bytes().await.unwrap(), content);
    }
    let image = json!({ "type": "image", "data": "iVBORw0K", "mimeType": "image/png" });
    assert_eq!(read_file(&client, "image").await["content"][0], image);
    for name in ["bom.csv", "utf16.csv"] {
        assert_eq!(get_result_text(&read_file(&client, name).await), "a,b");
    }
    assert_eq!(read_file(&client, "binary").await["content"][0]["resource"]["blob"], "AAEC");
    let id = get_result_id(&read_file(&client, "log").await);
    assert_eq!(get_result_text(&read_result(&client, &id, json!({ "full": true })).await), log);

    assert_eq!(page.upload_file("", "log", b"new", false).await, 409);
    assert_eq!(page.upload_file("", "log", b"new", true).await, 303);
    assert_eq!(get_result_text(&read_file(&client, "log").await), "new");
    let cross_site_upload =
        page.build_upload("", "forged", b"", false).header("sec-fetch-site", "cross-site");
    assert_eq!(cross_site_upload.send().await.unwrap().status(), 403);

    let account_url = gateway.build_url("/account");
    let account =
        page.browser.post(&account_url, &[("act", "delete_file"), ("id", "bom.csv")]).await;
    assert_contains(&account.text, "&lt;b&gt;é.html");
    for absent_name in ["bom.csv", ".upload-", "forged"] {
        assert!(!account.text.contains(absent_name), "{absent_name}");
    }
}

#[tokio::test]
async fn no_path_or_link_leads_outside_user_dir() {
    let environment = TestEnvironment::new(&build_config()).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let mut page = FilePage::sign_in(&gateway, &gateway.key).await;
    let instance_directory = run_shell(&client, "reader", "echo secret > token; pwd").await;
    let token_path = format!("{instance_directory}/token");
    let relative_directory = "../../reader/user-admin";
    let command = format!(
        "cd $FILES && ln -s {token_path} absolute && ln -s {relative_directory}/token relative \
         && ln -s {relative_directory} directory && mkfifo pipe && cat relative"
    );
    assert_eq!(run_shell(&client, "reader", &command).await, "secret");
    std::fs::hard_link(&token_path, format!("{instance_directory}/../../.users/admin/hard"))
        .unwrap();

    let relative_path = format!("{relative_directory}/token");
    for path in [
        "absolute",
        "relative",
        "directory/token",
        "directory",
        "hard",
        "pipe",
        "..",
        "a\0b",
        &token_path,
        &relative_path,
    ] {
        assert_eq!(read_file(&client, path).await["isError"], true, "{path}");
        assert!(page.download_file(path).await.status().is_client_error(), "{path}");
    }
    let account_url = gateway.build_url("/account");
    assert_contains(
        page.browser.get(&format!("{account_url}?directory=directory")).await.text,
        "leads outside",
    );
    let deletion =
        page.browser.post(&account_url, &[("act", "delete_file"), ("id", "directory/token")]).await;
    assert_eq!(deletion.status, 403);
    assert_eq!(page.upload_file("directory", "token", b"new", true).await, 403);
    for name in [&*relative_path, "..", ""] {
        assert_eq!(page.upload_file("", name, b"new", true).await, 400, "{name}");
    }
    for name in ["relative", "hard"] {
        assert_eq!(page.upload_file("", name, b"new", true).await, 303);
    }
    assert_eq!(std::fs::read_to_string(token_path).unwrap(), "secret\n");
}

#[tokio::test]
async fn file_sizes_are_limited() {
    let environment = TestEnvironment::new(&build_config()).await;
    let gateway = environment.start_gateway();
    let client = gateway.connect_client(ProtocolMode::Modern).await;
    let page = FilePage::sign_in(&gateway, &gateway.key).await;
    assert_eq!(page.upload_file("", "large", &vec![b'a'; (64 << 20) + 1], false).await, 413);
    assert_eq!(run_shell(&client, "reader", "cd $FILES; ls -A; truncate -s 1G sparse").await, "");
    assert_eq!(page.upload_file("", "small", b"a", false).await, 413);
    assert_contains(get_result_text(&read_file(&client, "sparse").await), "more than 16 MiB");
}

#[tokio::test]
async fn user_dir_is_rejected_for_shared_server_and_outside_process_settings() {
    for (settings, expected) in [
        ("isolation = 'shared'\nenv.FILES = '${user_dir}'", "servers.mock.isolation"),
        ("description = '${user_dir}'", "works only in `args`, `env` and `cwd`"),
    ] {
        let environment = TestEnvironment::new(&(build_fixture_table("mock", "") + settings)).await;
        let output = environment.run_command(&["check"]);
        assert!(!output.status.success());
        assert_contains(decode_stdout(&output) + &decode_stderr(&output), expected);
    }
}

#[tokio::test]
async fn read_file_needs_a_permitted_server_and_scripts_reject_binary_files() {
    let config = build_config() + "\n[groups.limited]\nallow = ['other/*']";
    let environment = TestEnvironment::new(&config).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let key = environment.run_checked_command(&["key", "create", "bob", "--group", "limited"]);
    let result = read_file(&gateway.connect_with_key(&key).await, "").await;
    assert_contains(get_result_text(&result), "Unknown tool");

    let client = gateway.connect_client(ProtocolMode::Legacy).await;
    run_shell(&client, "writer", r"mkdir -p a/b; printf 'M\374ller' > a/b/c.csv").await;
    let code = "return await tools.call('mcp__router__read_file', { path: 'a/b/c.csv' })";
    let result =
        client.call_tool("mcp__router__run_script", json!({ "code": code, "sync": true })).await;
    assert_contains(result.to_string(), "binary data");

    let mut page = FilePage::sign_in(&gateway, &gateway.key).await;
    for (path, expected) in [("", "a"), ("a/..", "a"), ("a", "")] {
        page.browser
            .post(&gateway.build_url("/account"), &[("act", "delete_file"), ("id", path)])
            .await;
        assert_eq!(run_shell(&client, "writer", "ls").await, expected);
    }
}
