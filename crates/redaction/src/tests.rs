use base64::prelude::*;
use gateway_base::REDACTION_PLACEHOLDER;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rand::prelude::*;

use super::*;

const RANDOM_TOKEN: &str = "9f8e7d6c5b4a39281706f5e4d3c2b1a0";

fn create_argument_redactor(arguments: &[&str]) -> Redactor {
    let mut redactor = Redactor::default();
    let mut previous = "";
    for argument in arguments {
        redactor = redactor
            .with_secrets(find_argument_secrets(previous, argument))
            .with_possible_secrets(find_possible_argument_secrets(previous, argument));
        previous = argument;
    }
    redactor
}

fn escape_json(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"")
}

/// Checks that the secret is found alone, and that the rest of the arguments is kept.
#[track_caller]
fn assert_secret_is_found(templates: &[&str], secret: &str) {
    let arguments: Vec<_> =
        templates.iter().map(|template| template.replace("SECRET", secret)).collect();
    let redactor = create_argument_redactor(&Vec::from_iter(arguments.iter().map(String::as_str)));
    assert_eq!(
        redactor.redact_text(secret, RedactionScope::Distinctive),
        REDACTION_PLACEHOLDER,
        "{arguments:?}"
    );
    for (argument, template) in arguments.iter().zip(templates) {
        let expected = template.replace("SECRET", REDACTION_PLACEHOLDER);
        assert_eq!(redactor.redact_text(argument, RedactionScope::Distinctive), expected);
    }
}

#[test]
fn named_secrets_are_found_in_arguments() {
    let cases: &[&[&str]] = &[
        &["start", "--api-key", "SECRET"],
        &["--apiKey=SECRET"],
        &["--url=http://host/?region=europe&apiKey=SECRET&debug=1"],
        &["--url", "redis://:SECRET@host:6379/0"],
        &["postgres://user:SECRET@host/main"],
        &["https://SECRET:@host/"],
        &["https://host/token/SECRET/mcp"],
        &["--header", "Authorization: Bearer SECRET"],
        &["--header=X-Custom: Bearer SECRET"],
        &["-H", "X-Api-Key:SECRET"],
        &["-e", "API_TOKEN=SECRET", "image"],
        &["--env=API_TOKEN=SECRET"],
        &["API_KEY=\"SECRET\""],
        &["-Dspring.datasource.password=SECRET"],
        &["-c", "API_TOKEN=SECRET exec server"],
        &["-c", "export API_TOKEN='SECRET'; server --verbose"],
        &["-lc", "server --token SECRET | tee log"],
        &["-c", "server --header 'Authorization: Bearer SECRET' --verbose"],
        &["--config", r#"{"region": "europe", "auth": {"apiKey": "SECRET"}}"#],
        &["--config", r#""{\"API_KEY\":\"SECRET\"}""#],
        &["Server=host;Password=SECRET;User Id=admin"],
        &["Driver={ODBC};PWD={SECRET};"],
        &["host=db password=SECRET dbname=main"],
        &["password=SECRET dbname=main"],
        &["jdbc:sqlserver://host:1433;user=a@example.com;password=SECRET"],
        &["jdbc:mysql://host/main?user=root&password=SECRET"],
        &["jdbc:oracle:thin:scott/SECRET@host:1521/main"],
        &["root:SECRET@tcp(host:3306)/main"],
    ];
    for templates in cases {
        assert_secret_is_found(templates, "hunter2-hunter2");
    }
    assert_secret_is_found(&["Server=host;Password=SECRET;User Id=admin"], "two words;&more");
    assert_secret_is_found(&["postgres://user:SECRET@host/main"], "with/slash#1");
}

#[test]
fn unnamed_tokens_are_detected_by_format() {
    let cases: &[&[&str]] = &[
        &["start", "SECRET"],
        &["-k", "SECRET"],
        &["https://host/s/SECRET/mcp"],
        &["-c", "server start SECRET --verbose"],
    ];
    for templates in cases {
        for token in
            [RANDOM_TOKEN, "sk-proj-exampleExample", "123e4567-e89b-42d3-a456-426614174000"]
        {
            assert_secret_is_found(templates, token);
        }
    }
}

#[test]
fn parts_of_variables_and_headers_are_found() {
    let basic_header = format!("Basic {}", BASE64_STANDARD.encode("user:hunter2-hunter2"));
    for (name, value) in [
        ("OPENAPI_MCP_HEADERS", r#"{"Authorization": "Bearer hunter2-hunter2", "Version": "1"}"#),
        ("Cookie", "theme=dark; session=hunter2-hunter2"),
        ("NEO4J_AUTH", "neo4j/hunter2-hunter2"),
        ("Authorization", "Custom hunter2-hunter2"),
        ("Authorization", &basic_header),
        ("DATABASE_URI", "postgres://user:hunter2%2Dhunter2@host/main"),
    ] {
        let redactor = Redactor::new(find_secrets(name, value));
        assert_eq!(redactor.redact_diagnostic("hunter2-hunter2"), REDACTION_PLACEHOLDER, "{value}");
    }
}

#[test]
fn ordinary_arguments_have_no_secrets() {
    let commit_url = format!("git+https://github.com/owner/repository/archive/{RANDOM_TOKEN}");
    let image = format!("ghcr.io/owner/token@sha256:{RANDOM_TOKEN}");
    for (previous, argument) in [
        ("--auth", "none"),
        ("--authentication", "interactive"),
        ("--auth-mode", "service-principal"),
        ("--no-auth", "server.js"),
        ("--token", "--verbose"),
        ("--token-file", "/path/to/file"),
        ("--key", "/certificates/server.pem"),
        ("--max-tokens", "100000"),
        ("--tokenizer", "cl100k_base"),
        ("--token-url", "https://auth.example.com:8443/oauth/token"),
        ("--project-key", "WEBSHOP"),
        ("--project-id", RANDOM_TOKEN),
        ("--tenant", "123e4567-e89b-42d3-a456-426614174000"),
        ("--model", "claude-3-5-sonnet-20241022"),
        ("--from", &commit_url),
        ("--header", "Content-Type: application/json"),
        ("-e", "GITHUB_PERSONAL_ACCESS_TOKEN"),
        ("-c", "export API_TOKEN=$OTHER; server --token \"$API_TOKEN\""),
        ("-y", "@example/auth-server@1.2.3"),
        ("", "example/auth:latest"),
        ("", &image),
        ("", "http://host:8080/users/a@example.com"),
        ("", "ssh://git@host/repository"),
    ] {
        assert_eq!(find_argument_secrets(previous, argument), [""; 0], "{previous} {argument}");
    }
}

#[test]
fn overlapping_secrets_and_userinfo_are_redacted() {
    let redactor = Redactor::new(["Bearer tok-123456", "123456-longer", "on"]);
    assert_eq!(
        redactor.redact_diagnostic("tok-123456-longer, tok-123456 on"),
        "[hidden], [hidden] on"
    );
    assert_eq!(
        redactor.redact_diagnostic("pg://u:p@ss@db/x, http://a/b@c, ssh://git@host"),
        "pg://[hidden]@db/x, http://a/b@c, ssh://git@host"
    );
    assert!(!format!("{redactor:?}").contains("tok"));
}

#[test]
fn multiline_secret_is_redacted_whole_and_by_line() {
    let redactor = Redactor::new(["first-line\nsecond-line"]);
    assert_eq!(redactor.redact_diagnostic("first-line\nsecond-line"), REDACTION_PLACEHOLDER);
    assert_eq!(redactor.redact_diagnostic("second-line"), REDACTION_PLACEHOLDER);
}

#[test]
fn possible_secrets_are_redacted_in_diagnostics() {
    let cases: &[(&[&str], &str)] = &[
        (&["-e", "X_SLACK_TOKEN_USER=Hunter28x-abc"], "Hunter28x-abc"),
        (&["X_PASSWORD_ENV=Hunter29x"], "Hunter29x"),
        (&["USE_TOKEN=Hunter30x"], "Hunter30x"),
        (&["--password=/Xy.9fK2mQ"], "/Xy.9fK2mQ"),
        (&["--api-key", "/Xy.9fK2mQ"], "/Xy.9fK2mQ"),
        (&["--password", "--Hunter24x"], "--Hunter24x"),
        (&["-u", "bob:Hunter23x"], "Hunter23x"),
        (&["--user=bob:Hunter23x"], "Hunter23x"),
        (&["-p", "Hunter22x"], "Hunter22x"),
        (&["-pHunter22x"], "Hunter22x"),
        (&["-c", "server -p Hunter22x --verbose"], "Hunter22x"),
        (&["postgres://bob:4821/Hunter25x@db/main"], "4821/Hunter25x"),
        (&["Server=host;Password='Hun''ter26x';"], "Hun''ter26x"),
        (&["Server=host;Password='Hun''ter26x';"], "Hun'ter26x"),
    ];
    for (arguments, secret) in cases {
        let redacted = create_argument_redactor(arguments).redact_diagnostic(secret);
        assert_eq!(redacted, REDACTION_PLACEHOLDER, "{arguments:?}");
    }
}

#[test]
fn ordinary_settings_are_kept_in_diagnostics() {
    for arguments in [
        ["-p", "127.0.0.1:8080:80"],
        ["-p", "@example/server@1.2.3"],
        ["-u", "https://example.com"],
        ["--no-auth", "server.js"],
        ["--token", "--verbose"],
        ["--token-file", "/path/to/file"],
        ["--auth-mode", "interactive"],
        ["--max-tokens", "100000"],
    ] {
        let text = arguments.join(" ");
        assert_eq!(create_argument_redactor(&arguments).redact_diagnostic(&text), text);
    }
}

#[test]
fn random_secrets_are_redacted_in_each_encoding() {
    let alphabet: Vec<char> = "abXY09\"\\/+&%=é😀".chars().collect();
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..300 {
        let mut generate_text = |length| -> String {
            (0..length).map(|_| alphabet[rng.random_range(0..alphabet.len())]).collect()
        };
        let secret = format!("s{}s", generate_text(10));
        let context = generate_text(8);
        let redactor = Redactor::new([secret.as_str()]);

        let forms = [
            secret.clone(),
            escape_json(&secret),
            secret.encode_utf16().map(|unit| format!("\\u{unit:04X}")).collect(),
            utf8_percent_encode(&secret, NON_ALPHANUMERIC).to_string(),
            BASE64_STANDARD.encode(format!("{context}:{secret}")),
            BASE64_URL_SAFE_NO_PAD.encode(format!("{secret}{context}")),
        ];
        for form in forms {
            let text = format!("{context} {form} {context}");
            let expected = format!("{context} {REDACTION_PLACEHOLDER} {context}");
            assert_eq!(redactor.redact_diagnostic(&text), expected, "{text}");
            let redacted = redactor
                .create_search()
                .redact_json_string(&escape_json(&text), RedactionScope::All);
            assert_eq!(redacted, Some(escape_json(&expected)));
        }
    }
}

#[test]
fn detector_returns_slices_of_any_input() {
    let fragments: Vec<_> =
        "token|=|:| |'|\"|\\|://|@|/|;|{|}|é|--|https|@tcp(|abc123".split('|').collect();
    let mut rng = StdRng::seed_from_u64(2);
    for _ in 0..2000 {
        let text: String =
            (0..12).map(|_| fragments[rng.random_range(0..fragments.len())]).collect();
        for previous in ["", "-c", "--auth"] {
            let mut secrets = find_argument_secrets(previous, &text);
            secrets.extend(find_possible_argument_secrets(previous, &text));
            assert!(secrets.iter().all(|secret| text.substr_range(secret).is_some()), "{text}");
        }
    }
}

#[test]
fn token_history_retains_first_and_recent_generations() {
    let history = TokenHistory::default();
    let redactor = Redactor::default().with_token_history(history.clone());
    for generation in 100..200 {
        let token = format!("access-{generation}");
        history.record_generation([token.as_str()].into_iter());
        assert_eq!(redactor.redact_diagnostic(&token), REDACTION_PLACEHOLDER);
    }
    assert_eq!(
        redactor.redact_diagnostic("access-100 access-101 access-198"),
        "[hidden] access-101 [hidden]"
    );
}
