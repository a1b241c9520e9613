//! Loading what a released binary stored, from `tests/data/upgrade`.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
};

use flate2::read::GzDecoder;
use gateway_store::StoreLocation;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

/// Stored credentials and vectors are bound to their URLs, so the mocks need the ports of
/// `gateway.toml`.
const OAUTH_SERVER_PORT: u16 = 18471;
const EMBEDDINGS_PORT: u16 = 18472;

pub struct Installation {
    pub environment: TestEnvironment,
    /// The keys and tokens that users hold, and what the release reported.
    pub manifest: Value,
}

pub fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/upgrade/format-1").join(name)
}

impl Installation {
    /// The store and the data directory as the release left them, on the engine of this test run.
    pub async fn load_store() -> Self {
        let environment = create_environment().await;
        let is_postgres = matches!(environment.get_store_location(), StoreLocation::Postgres(_));
        let engine = if is_postgres { "postgres" } else { "sqlite" };
        let archive = File::open(get_fixture_path(&format!("{engine}/data.tar.gz"))).unwrap();
        tar::Archive::new(GzDecoder::new(archive)).unpack(environment.resolve_path("")).unwrap();
        if is_postgres {
            environment
                .execute_sql(&fs::read_to_string(get_fixture_path("postgres/dump.sql")).unwrap())
                .await;
        }
        Self { environment, manifest: read_manifest(engine) }
    }

    /// Restores the backup that the release took on `source_engine`, on the engine of this test
    /// run.
    pub async fn restore_backup(source_engine: &str) -> Self {
        let mut environment = create_environment().await;
        let manifest = read_manifest(source_engine);
        environment.set_env("GATEWAY_SECRET_KEY", manifest["secret_key"].as_str().unwrap());
        let backup = get_fixture_path(&format!("{source_engine}/backup.tar.gz"));
        environment.run_checked_command(&["restore", backup.to_str().unwrap()]);
        Self { environment, manifest }
    }

    pub fn get_key(&self, name: &str) -> &str {
        self.manifest["keys"][name].as_str().unwrap()
    }

    /// Starts the embeddings endpoint, and the `desk` server, which accepts only the stored refresh
    /// token.
    pub async fn start_mocks(&mut self) -> Arc<MockOAuthServer> {
        let oauth_server = MockOAuthServer::start().await;
        oauth_server.state.lock().tokens.insert("refresh-MARKER-ada-0".into());
        forward_port(OAUTH_SERVER_PORT, &oauth_server.url).await;
        let embeddings_url = start_mock_service(|request| {
            let texts = request.body["input"].as_array().unwrap().iter();
            let vectors =
                texts.map(|text| json!({ "embedding": embed_text(text.as_str().unwrap()) }));
            (200, json!({ "data": vectors.collect::<Vec<_>>() }))
        });
        forward_port(EMBEDDINGS_PORT, &embeddings_url.await).await;
        self.environment.set_env("GATEWAY_SEARCH__EMBEDDINGS", "true");
        oauth_server
    }
}

async fn create_environment() -> TestEnvironment {
    let mut environment =
        TestEnvironment::new(&fs::read_to_string(get_fixture_path("gateway.toml")).unwrap()).await;
    let mock_directory = get_fixture_binary_path().with_file_name("");
    environment.set_env(
        "PATH",
        &format!("{}:{}", mock_directory.display(), std::env::var("PATH").unwrap()),
    );
    environment.set_env("OPERATOR_TOKEN", "operator-token-1");
    fs::create_dir(environment.resolve_path("catalogs")).unwrap();
    for entry in fs::read_dir(get_fixture_path("catalogs")).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), environment.resolve_path("catalogs").join(entry.file_name()))
            .unwrap();
    }
    environment
}

fn read_manifest(engine: &str) -> Value {
    let bytes = fs::read(get_fixture_path(&format!("{engine}/manifest.json"))).unwrap();
    serde_json::from_slice(&bytes).unwrap()
}

/// The same vectors as in `generate.py`.
fn embed_text(text: &str) -> [f32; 3] {
    match text {
        _ if text.contains("knock") => [1.0, 0.9, 0.0],
        _ if text.contains("echo") => [1.0, 0.0, 0.0],
        _ if text.contains("whoami") => [0.0, 1.0, 0.0],
        _ => [0.0, 0.0, 1.0],
    }
}

/// Forwards `port` to `target_url` until the test ends. Waits while another test has bound `port`.
async fn forward_port(port: u16, target_url: &str) {
    let mut listener = None;
    wait_until(&format!("port {port} was free"), async || {
        listener = TcpListener::bind(("127.0.0.1", port)).await.ok();
        listener.is_some()
    })
    .await;
    let listener = listener.unwrap();
    let target_address = target_url.strip_prefix("http://").unwrap().to_owned();
    tokio::spawn(async move {
        while let Ok((mut inbound, _)) = listener.accept().await {
            let mut outbound = TcpStream::connect(&target_address).await.unwrap();
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut inbound, &mut outbound).await
            });
        }
    });
}
