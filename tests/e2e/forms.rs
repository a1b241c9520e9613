//! Each form submission is processed once, however often it is sent.

use gateway_admin::{FormSubmission, FormSubmissionQueries};
use gateway_auth::{KeyKind, KeyQueries};
use gateway_store::Store;
use serde_json::json;
use sqlx::Row;
use tokio::{io::AsyncWriteExt, net::TcpStream};

use crate::{oauth::OAuthClient, support::*};

const DUPLICATE_SUBMISSION_MESSAGE: &str = "submitted more than once";

async fn count_keys(environment: &TestEnvironment, kind: KeyKind) -> usize {
    let store = Store::open(&environment.get_store_location()).await.unwrap();
    store.list_keys().await.unwrap().iter().filter(|key| key.kind == kind).count()
}

async fn count_claims(environment: &TestEnvironment) -> i64 {
    let mut connection = environment.execute_sql("SELECT 1").await;
    let query = sqlx::query("SELECT COUNT(*) FROM form_submissions");
    query.fetch_one(&mut connection).await.unwrap().get(0)
}

fn extract_key(page: &Page) -> &str {
    let (_, rest) = page.text.split_once("<pre>").unwrap_or_else(|| panic!("{}", page.text));
    rest.split_once("</pre>").unwrap().0
}

#[tokio::test]
async fn concurrent_and_repeated_submissions_create_one_key() {
    let environment = TestEnvironment::new("").await;
    let gateway = environment.start_gateway();
    let mut browser = Browser::sign_in_with_key(&gateway, &gateway.key).await;
    let url = gateway.build_url("/account");
    let token = browser.get(&url).await.get_form_token();
    let fields = [("form_token", &*token), ("act", "create"), ("name", "laptop")];
    let initial_count = count_keys(&environment, KeyKind::Api).await;

    let requests = (0..8).map(async |_| browser.clone().post(&url, &fields).await);
    let pages = futures_util::future::join_all(requests).await;
    let key = extract_key(&pages[0]);
    assert!(pages.iter().all(|page| extract_key(page) == key));
    assert_eq!(
        pages.iter().filter(|page| page.text.contains(DUPLICATE_SUBMISSION_MESSAGE)).count(),
        7
    );

    // Another session never gets the key, and a restart does not forget the submission.
    let mut other_session = Browser::sign_in_with_key(&gateway, &gateway.key).await;
    assert_eq!(other_session.post(&url, &fields).await.status, 409);
    gateway.stop();
    let gateway = environment.start_gateway();
    let url = gateway.build_url("/account");
    let duplicate = browser.post(&url, &fields).await;
    assert_eq!(duplicate.status, 409);
    assert_contains(&duplicate.text, "already submitted");
    assert_eq!(count_keys(&environment, KeyKind::Api).await, initial_count + 1);

    let changed_fields = [fields[0], fields[1], ("name", "desktop")];
    assert_ne!(extract_key(&browser.post(&url, &changed_fields).await), key);
}

#[tokio::test]
async fn racing_submissions_to_two_processes_create_one_key() {
    let environment = TestEnvironment::new("").await;
    let gateways = [environment.start_gateway(), environment.start_gateway()];
    let mut browser = Browser::sign_in_with_key(&gateways[0], &gateways[0].key).await;
    let urls = gateways.each_ref().map(|gateway| gateway.build_url("/admin/users"));
    wait_until("the second process accepts the session", async || {
        browser.get(&urls[1]).await.url.path() == "/admin/users"
    })
    .await;
    let token = browser.get(&urls[0]).await.get_form_token();
    let fields = [("form_token", &*token), ("act", "create"), ("user", "ada")];
    let initial_count = count_keys(&environment, KeyKind::Api).await;

    let requests = urls.iter().map(async |url| browser.clone().post(url, &fields).await);
    let pages = futures_util::future::join_all(requests).await;
    let mut statuses: Vec<_> = pages.iter().map(|page| page.status).collect();
    statuses.sort_unstable();
    // Replicas, which need PostgreSQL, forward both requests to one process.
    assert!(statuses == [200, 200] || statuses == [200, 409], "{statuses:?}");
    assert_eq!(count_keys(&environment, KeyKind::Api).await, initial_count + 1);
}

#[tokio::test]
async fn duplicate_consent_submission_creates_one_grant_and_returns_code() {
    let environment = TestEnvironment::new("").await;
    let gateway = environment.start_gateway();
    let client = OAuthClient::new(&gateway).await;
    let mut browser = Browser::sign_in_with_key(&gateway, &gateway.key).await;
    let consent = browser.get(&client.build_authorization_url(&[])).await;
    let allow = async || browser.clone().submit_form(&consent, &[("decision", "allow")]).await;
    let (first, second) = tokio::join!(allow(), allow());
    assert_eq!(first.get_query_param("code"), second.get_query_param("code"));
    assert_eq!(count_keys(&environment, KeyKind::Grant).await, 1);
}

#[tokio::test]
async fn retry_of_aborted_run_returns_first_result() {
    let environment = TestEnvironment::new(&build_fixture_table("mock", "")).await;
    let gateway = environment.start_gateway_with_catalogs().await;
    let mut browser = Browser::sign_in_with_key(&gateway, &gateway.key).await;
    let url = url::Url::parse(&gateway.build_url("/admin/search")).unwrap();
    let token = browser.get(url.as_str()).await.get_form_token();
    let release_file = environment.resolve_path("logs/release");
    let command = format!("until cat {} 2>/dev/null; do sleep 0.05; done", release_file.display());
    let arguments = json!({ "command": command }).to_string();
    let fields = [("form_token", &*token), ("tool", "mcp__mock__shell"), ("arguments", &arguments)];

    let body = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
    let request = format!(
        "POST /admin/search HTTP/1.1\r\nhost: {}\r\ncookie: gateway_session={}\r\n\
         content-type: application/x-www-form-urlencoded\r\ncontent-length: {}\r\n\r\n{body}",
        url.authority(),
        browser.0["gateway_session"],
        body.len()
    );
    let mut connection = TcpStream::connect(url.authority()).await.unwrap();
    connection.write_all(request.as_bytes()).await.unwrap();
    environment.wait_for_event("mock", "call shell").await;
    drop(connection);

    std::fs::write(environment.resolve_path("logs/output"), "tool output").unwrap();
    std::fs::rename(environment.resolve_path("logs/output"), release_file).unwrap();
    let result = browser.post(url.as_str(), &fields).await;
    assert_contains(&result.text, "tool output");
    assert_contains(&result.text, DUPLICATE_SUBMISSION_MESSAGE);
    assert_eq!(environment.read_events("mock", "call shell").len(), 1);

    // The "Run it again" form has a new token.
    let next_token = result.get_form_token();
    browser.post(url.as_str(), &[("form_token", &next_token), fields[1], fields[2]]).await;
    assert_eq!(environment.read_events("mock", "call shell").len(), 2);
}

#[tokio::test]
async fn anonymous_and_rejected_submissions_leave_no_claim() {
    let environment = TestEnvironment::new("").await;
    let gateway = environment.start_gateway();
    let url = gateway.build_url("/account");
    for path in ["/account", "/admin/users", "/oauth/authorize", "/sign-in"] {
        let page = Browser::default().post(&gateway.build_url(path), &[("act", "create")]).await;
        assert_eq!(page.url.path(), "/sign-in");
    }
    let mut browser = Browser::sign_in_with_key(&gateway, &gateway.key).await;
    let without_token = browser.post(&url, &[("form_token", ""), ("act", "create")]).await;
    assert_eq!(without_token.status, 400);
    assert_contains(without_token.text, "no valid `form_token`");
    assert_eq!(browser.post(&url, &[("act", "no such action")]).await.status, 400);
    assert_eq!(count_claims(&environment).await, 0);
}

#[tokio::test]
async fn expired_claims_are_deleted_and_remain_rejected() {
    let environment = TestEnvironment::new("").await;
    let store = Store::open(&environment.get_store_location()).await.unwrap();
    let claim = async |user: &str, issued_at: i64| {
        let submission =
            FormSubmission { user: user.into(), digest: issued_at.to_string(), issued_at };
        store.claim_form_submission(&submission).await.unwrap()
    };
    assert!(claim("ada", 0).await);
    let rows: Vec<_> = (1..3000).map(|index| format!("('ada', '{index}', {index})")).collect();
    environment
        .execute_sql(&format!("INSERT INTO form_submissions VALUES {}", rows.join(", ")))
        .await;
    assert!(claim("ada", 3000).await);
    assert_eq!(count_claims(&environment).await, 2001);
    assert!(!claim("ada", 0).await);
    assert!(claim("bob", 0).await);
}
