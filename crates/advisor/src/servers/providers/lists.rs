//! The sources that are plain lists: the shipped one with the operator's files, GetMCP, and the official registry.

use std::{
    collections::{BTreeMap, HashSet},
    io::Read,
    path::Path,
};

use gateway_base::run_blocking;
use gateway_core::BoxFuture;
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Mutex;

use crate::{
    http_json,
    servers::{
        InstallMethod, ServerCandidate,
        formats::{self, get_nonempty_string, get_registry_metadata, parse_labels},
        list::ServerListSource,
    },
    settings,
};

const BUILTIN_SERVERS_JSONL: &str = include_str!("../../../data/servers.jsonl");
const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_PAGES: usize = 2000;

pub struct OfflineSource(pub settings::Offline);

impl ServerListSource for OfflineSource {
    fn fetch_servers(&self) -> BoxFuture<'_, Result<Vec<ServerCandidate>, String>> {
        let settings = self.0.clone();
        Box::pin(run_blocking(move || {
            let mut servers: Vec<_> = BUILTIN_SERVERS_JSONL
                .lines()
                .filter(|_| settings.builtin)
                .filter_map(parse_builtin_server)
                .collect();
            for file in &settings.files {
                servers.extend(
                    read_server_list(file)
                        .map_err(|reason| format!("{}: {reason}", file.display()))?,
                );
            }
            Ok(servers)
        }))
    }
}

fn parse_builtin_server(line: &str) -> Option<ServerCandidate> {
    let record: Value = serde_json::from_str(line).ok()?;
    let install = match get_nonempty_string(&record["url"]) {
        Some(url) => InstallMethod::Remote {
            url,
            headers: vec![("Authorization".into(), "Bearer {token}".into())],
        },
        None => InstallMethod::Package {
            runner: get_nonempty_string(&record["runner"])?,
            package: get_nonempty_string(&record["package"])?,
            version: get_nonempty_string(&record["version"]),
            args: parse_labels(&record["args"]),
            env: parse_labels(&record["env"]),
            uses_user_dir: record["uses_user_dir"] == true,
        },
    };
    let name = get_nonempty_string(&record["name"])?;
    let description = get_nonempty_string(&record["description"])?;
    Some(ServerCandidate {
        name,
        description,
        categories: parse_labels(&record["category"]),
        install: Some(install),
        ..ServerCandidate::default()
    })
}

fn read_server_list(file: &Path) -> Result<Vec<ServerCandidate>, String> {
    let text = std::fs::File::open(file)
        .and_then(|file| std::io::read_to_string(file.take(MAX_FILE_BYTES)))
        .map_err(|error| error.to_string())?;
    formats::parse_server_list(
        &serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| format!("not JSON of up to 256 MiB: {error}"))?,
    )
}

/// With its base URL, or the list's own.
pub struct GetMcpSource(pub String);

impl ServerListSource for GetMcpSource {
    fn fetch_servers(&self) -> BoxFuture<'_, Result<Vec<ServerCandidate>, String>> {
        Box::pin(async {
            let url = if self.0.ends_with(".json") {
                self.0.clone()
            } else {
                format!("{}/api/servers.json", self.0)
            };
            let document =
                http_json::fetch_json(http_json::build_request(Method::GET, &url, None).await?)
                    .await?;
            run_blocking(move || formats::parse_server_list(&document)).await
        })
    }
}

pub struct OfficialRegistrySource {
    base_url: String,
    /// The servers by name, and the registry's own time of the newest change among them.
    sync_state: Mutex<(BTreeMap<String, ServerCandidate>, Option<jiff::Timestamp>)>,
}

#[derive(Deserialize)]
struct RegistryPage {
    servers: Vec<Value>,
    #[serde(default)]
    metadata: Value,
}

impl OfficialRegistrySource {
    pub fn new(base: String) -> Self {
        Self { base_url: base, sync_state: Mutex::default() }
    }

    /// After the first load it requests only the changes, including deletions.
    async fn sync_servers(&self) -> Result<Vec<ServerCandidate>, String> {
        let (servers, since) = &mut *self.sync_state.lock().await;
        // A record that changes during pagination may be behind the cursor, so the next load starts
        // from before this one's start time.
        let started_at = jiff::Timestamp::now();
        let mut newest = *since;
        let mut cursor = None;
        let mut cursors = HashSet::new();
        for _ in 0..MAX_PAGES {
            let parameters = [
                ("limit", Some("100".into())),
                ("version", Some("latest".into())),
                ("updated_since", since.map(|updated_at| updated_at.to_string())),
                ("cursor", cursor),
            ];
            let request = http_json::build_request(
                Method::GET,
                &format!("{}/v0.1/servers", self.base_url),
                None,
            )
            .await?;
            let page: RegistryPage = http_json::fetch_json(request.query(&parameters)).await?;
            for record in &page.servers {
                let metadata = get_registry_metadata(record);
                newest = newest.max(
                    metadata["updatedAt"].as_str().and_then(|updated_at| updated_at.parse().ok()),
                );
                match formats::parse_registry_server(&record["server"])
                    .filter(|_| metadata["isLatest"] != false)
                {
                    Some(server) if metadata["status"] == "deleted" => {
                        drop(servers.remove(&server.name))
                    }
                    Some(server) => drop(servers.insert(server.name.clone(), server)),
                    None => {}
                }
            }
            cursor = get_nonempty_string(&page.metadata["nextCursor"]);
            match &cursor {
                Some(next) if !cursors.insert(next.clone()) => {
                    return Err("it repeats a cursor".into());
                }
                Some(_) => {}
                None => {
                    *since = newest.map(|newest| newest.min(started_at));
                    return Ok(servers.values().cloned().collect());
                }
            }
        }
        Err(format!("its list has over {MAX_PAGES} pages"))
    }
}

impl ServerListSource for OfficialRegistrySource {
    fn fetch_servers(&self) -> BoxFuture<'_, Result<Vec<ServerCandidate>, String>> {
        Box::pin(self.sync_servers())
    }
}
