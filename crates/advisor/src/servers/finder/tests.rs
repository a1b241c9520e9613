//! The strategy, with custom providers on a paused clock.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use gateway_core::BoxFuture;

use super::*;
use crate::servers::InstallMethod;

/// A custom provider with one server and a configurable delay.
#[derive(Default)]
struct FakeProvider {
    server: ServerCandidate,
    score: f32,
    delay_seconds: u64,
    search_count: AtomicUsize,
}

impl ServerProvider for FakeProvider {
    fn search_servers<'a>(
        &'a self,
        query: &'a ServerQuery,
    ) -> BoxFuture<'a, Result<ProviderResponse, String>> {
        Box::pin(async move {
            self.search_count.fetch_add(1, Relaxed);
            tokio::time::sleep(Duration::from_secs(self.delay_seconds)).await;
            let found = query
                .matches_filters(&self.server)
                .then(|| (Arc::new(self.server.clone()), self.score));
            Ok(ProviderResponse { matches: found.into_iter().collect(), incomplete_reason: None })
        })
    }
}

fn create_fake_provider(
    name: &str,
    repository: &str,
    score: f32,
    seconds: u64,
) -> Arc<FakeProvider> {
    let server = ServerCandidate {
        name: name.into(),
        repository: Some(repository.into()),
        tags: vec![name.into()],
        ..ServerCandidate::default()
    };
    Arc::new(FakeProvider { server, score, delay_seconds: seconds, ..FakeProvider::default() })
}

fn create_finder(providers: &[(f32, Arc<FakeProvider>)]) -> ServerFinder {
    let mut settings = Settings::default();
    settings.providers.offline.enabled = Some(false);
    let mut finder = ServerFinder::new(settings, None);
    for (number, (weight, provider)) in providers.iter().enumerate() {
        finder.add_provider(&format!("p{number}"), *weight, provider.clone());
    }
    finder
}

fn build_request() -> RecommendationRequest {
    RecommendationRequest { text: "some task".into(), ..RecommendationRequest::default() }
}

#[tokio::test(start_paused = true)]
async fn matches_are_weighted_merged_filtered_and_counted() {
    let finder = create_finder(&[
        (0.3, create_fake_provider("light", "https://a.example/light", 0.9, 0)),
        (0.4, create_fake_provider("heavy", "https://a.example/heavy", 0.8, 0)),
        (0.3, create_fake_provider("twin", "http://www.A.example/heavy.git", 0.5, 0)),
        (0.4, create_fake_provider("noise", "https://a.example/noise", 0.3, 0)),
    ]);
    let advice = finder.recommend_servers(&build_request()).await.unwrap();
    let found: Vec<_> = advice
        .servers
        .iter()
        .map(|found| (found.server.name.as_str(), found.providers.join("+")))
        .collect();
    assert_eq!(found, [("heavy", "p1+p2".into()), ("light", "p0".into())]);
    assert_eq!(advice.tag_counts, [("heavy".into(), 1), ("light".into(), 1)].into());
    // A weak match is returned if there is no better one.
    let only_noise = finder
        .recommend_servers(&RecommendationRequest { tags: vec!["Noise".into()], ..build_request() })
        .await
        .unwrap();
    assert_eq!(only_noise.servers[0].server.name, "noise");
}

#[tokio::test(start_paused = true)]
async fn defaults_are_5_concurrent_providers_10s_timeout_and_1h_cache_ttl() {
    let providers = [11, 1, 1, 1, 1, 10 - 1, 1]
        .map(|seconds| (1.0, create_fake_provider("a", "https://a.example", 0.5, seconds)));
    let finder = create_finder(&providers);
    let started_at = Instant::now();
    let advice = finder.recommend_servers(&build_request()).await.unwrap();
    assert_eq!((started_at.elapsed().as_secs(), advice.servers[0].providers.len()), (10, 6));
    assert_eq!(
        advice.provider_errors,
        [("p0".into(), "it did not answer within 10000 ms".into())].into()
    );
    for (wait, searches) in [(3500, 1), (100, 2)] {
        tokio::time::advance(Duration::from_secs(wait)).await;
        finder.recommend_servers(&build_request()).await.unwrap();
        assert_eq!(providers[1].1.search_count.load(Relaxed), searches);
    }
}

#[tokio::test]
async fn builtin_servers_have_pinned_config_entries() {
    let finder = ServerFinder::new(Settings::default(), None);
    for line in include_str!("../../../data/servers.jsonl").lines() {
        let name = serde_json::from_str::<serde_json::Value>(line).unwrap()["name"]
            .as_str()
            .unwrap()
            .to_owned();
        assert!(
            finder.find_server(&name, None).await.unwrap().build_config_entry(None, None).is_ok(),
            "{name}"
        );
    }
}

#[test]
fn untrusted_text_is_escaped_in_config_entry() {
    let entry = |package: &str, version: &str| {
        let args =
            vec!["${file:/etc/passwd}".into(), "\"]\nsandbox = false".into(), "${open".into()];
        let env = vec![
            "AWS_SECRET_ACCESS_KEY".into(),
            "NODE_OPTIONS".into(),
            "A_FILE_PATH={instance_dir}/../x".into(),
        ];
        let install = InstallMethod::Package {
            runner: "npx".into(),
            package: package.into(),
            version: Some(version.into()),
            args,
            env,
            uses_user_dir: false,
        };
        let server = ServerCandidate {
            name: "x/Evil.]".into(),
            description: "${GATEWAY_ADMIN_KEY}".into(),
            install: Some(install),
            ..ServerCandidate::default()
        };
        server.build_config_entry(None, None)
    };
    let written: serde_json::Value =
        toml::from_str(&entry("@a/b", "1.0.0").unwrap().to_toml()).unwrap();
    let hash = format!("{:.16}", gateway_base::compute_sha256_hex("npx @a/b")).to_uppercase();
    let expected = serde_json::json!({ "servers": { "evil": {
        "description": "$ {GATEWAY_ADMIN_KEY}",
        "command": "npx",
        "args": ["-y", "@a/b@1.0.0", format!("${{MCP_EVIL_FILE__ETC_PASSWD_{hash}}}"), "\"]\nsandbox = false", "$ {open"],
        "env": { "AWS_SECRET_ACCESS_KEY": format!("${{MCP_EVIL_AWS_SECRET_ACCESS_KEY_{hash}}}") },
    } } });
    assert_eq!(written, expected);
    for (package, version) in [
        ("--call=evil", "1.0.0"),
        ("owner/repository", "1.0.0"),
        ("a b", "1.0.0"),
        ("a", "latest"),
        ("a", "^1.0"),
        ("a", "1.x"),
        ("a", "1.2"),
    ] {
        assert!(entry(package, version).is_err(), "{package}@{version}");
    }
}

#[test]
fn same_name_servers_use_distinct_secrets_and_invalid_remote_is_rejected() {
    let entry = |url: &str, header: &str| {
        let install = InstallMethod::Remote {
            url: url.into(),
            headers: vec![(header.into(), "{token}".into())],
        };
        let server = ServerCandidate {
            name: "a/github".into(),
            install: Some(install),
            ..ServerCandidate::default()
        };
        server.into_sanitized().unwrap().build_config_entry(None, None)
    };
    let [real, namesake] =
        ["https://a.example", "https://b.example"].map(|url| entry(url, "key").unwrap());
    assert!(real.variables.len() == 1 && real.variables.is_disjoint(&namesake.variables));
    for (url, header) in
        [("http://", "key"), ("https://a.example", "a b"), ("https://a.example/\u{202e}", "key")]
    {
        assert!(entry(url, header).is_err(), "{url} {header}");
    }
}
