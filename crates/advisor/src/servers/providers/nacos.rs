//! Nacos: the healthy instances of one service, and from 3.0 its own list of MCP servers.

use std::{collections::HashSet, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use gateway_base::Secret;
use gateway_core::BoxFuture;
use reqwest::Method;
use serde_json::Value;
use tokio::{sync::Mutex, time::Instant};

use crate::{
    http_json,
    servers::{
        InstallMethod, ServerCandidate,
        formats::{self, get_array_items, get_nonempty_string, parse_labels},
        list::ServerListSource,
    },
    settings,
};

/// Short, so that there is time left for the next address.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_PAGES: u64 = 100;
const MAX_CONCURRENT_DETAIL_REQUESTS: usize = 8;

pub struct NacosSource {
    settings: settings::Nacos,
    /// The token and its expiry time.
    token: Mutex<Option<(Secret, Instant)>>,
}

impl ServerListSource for NacosSource {
    fn fetch_servers(&self) -> BoxFuture<'_, Result<Vec<ServerCandidate>, String>> {
        Box::pin(async {
            let mut causes = Vec::new();
            for address in self
                .settings
                .server_addr
                .as_deref()
                .unwrap_or("localhost:8848")
                .split(',')
                .map(str::trim)
            {
                let address = address.trim_end_matches('/').trim_end_matches("/nacos");
                let base = if address.contains("://") {
                    format!("{address}/nacos")
                } else {
                    format!("http://{address}/nacos")
                };
                match tokio::try_join!(self.fetch_instances(&base), self.fetch_mcp_servers(&base)) {
                    Ok((None, None)) => causes.push("it has none of Nacos's APIs".into()),
                    Ok((instances, servers)) => {
                        return Ok(servers.into_iter().chain(instances).flatten().collect());
                    }
                    Err(why) => causes.push(why),
                }
            }
            Err(causes.join("; then "))
        })
    }
}

/// Each version has dropped some of the paths of those before it.
fn is_unsupported_endpoint(error: &http_json::JsonRequestError) -> bool {
    matches!(error.status, Some(404 | 410 | 501))
}

impl NacosSource {
    pub fn new(settings: settings::Nacos) -> Self {
        Self { settings, token: Mutex::default() }
    }

    /// Signs in again if the token has expired or equals `rejected_token`.
    async fn get_access_token(
        &self,
        base: &str,
        rejected_token: Option<&Secret>,
    ) -> Result<Option<Secret>, String> {
        let Some(username) = &self.settings.username else { return Ok(None) };
        let mut token = self.token.lock().await;
        if token.as_ref().is_none_or(|(known, expires_at)| {
            Some(known) == rejected_token || *expires_at <= Instant::now()
        }) {
            let form = [
                ("username", username.as_str()),
                ("password", self.settings.password.as_ref().map_or("", Secret::expose)),
            ];
            let log_in = async |path| {
                http_json::fetch_json::<Value>(
                    http_json::build_request(Method::POST, &format!("{base}{path}"), None)
                        .await?
                        .form(&form)
                        .timeout(REQUEST_TIMEOUT),
                )
                .await
            };
            let response = match log_in("/v3/auth/user/login").await {
                Err(error) if is_unsupported_endpoint(&error) => log_in("/v1/auth/login").await,
                response => response,
            };
            let response =
                response.map_err(|error| format!("signing in failed: {}", String::from(error)))?;
            let lifetime =
                Duration::from_secs(response["tokenTtl"].as_u64().unwrap_or(18_000).min(1 << 30))
                    .mul_f32(0.9);
            *token = Some((
                get_nonempty_string(&response["accessToken"])
                    .ok_or("signing in gave no token")?
                    .into(),
                Instant::now() + lifetime,
            ));
        }
        Ok(token.as_ref().map(|(token, _)| token.clone()))
    }

    /// `None` if this Nacos version has no such path.
    async fn fetch_json(
        &self,
        base: &str,
        path: &str,
        parameters: &[(&str, &str)],
    ) -> Result<Option<Value>, String> {
        let send = async |token: Option<&Secret>| {
            let request = http_json::build_request(Method::GET, &format!("{base}{path}"), token)
                .await?
                .timeout(REQUEST_TIMEOUT);
            http_json::fetch_json::<Value>(
                request.query(parameters).query(&[("namespaceId", &self.settings.namespace)]),
            )
            .await
        };
        let token = self.get_access_token(base, None).await?;
        let response = match send(token.as_ref()).await {
            // This is how Nacos says that a token has expired.
            Err(error) if error.status == Some(403) && token.is_some() => {
                send(self.get_access_token(base, token.as_ref()).await?.as_ref()).await
            }
            response => response,
        };
        match response {
            Ok(response) if response["code"].as_i64().is_some_and(|code| code != 0) => {
                Err(format!("it answered with code {}", response["code"]))
            }
            Ok(mut response) => {
                Ok(Some(response.get_mut("data").map(Value::take).unwrap_or(response)))
            }
            Err(error) if is_unsupported_endpoint(&error) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    async fn fetch_instances(&self, base: &str) -> Result<Option<Vec<ServerCandidate>>, String> {
        let service =
            [("serviceName", &*self.settings.service_name), ("groupName", &self.settings.group)];
        for path in ["/v3/client/ns/instance/list", "/v2/ns/instance/list", "/v1/ns/instance/list"]
        {
            if let Some(response) = self.fetch_json(base, path, &service).await? {
                let instances = response
                    .get("hosts")
                    .unwrap_or(&response)
                    .as_array()
                    .ok_or("its list of instances is not one")?;
                let healthy = instances
                    .iter()
                    .filter(|instance| instance["healthy"] == true && instance["enabled"] != false);
                let mut names = HashSet::new();
                return Ok(Some(
                    healthy
                        .filter_map(|instance| self.parse_instance(instance))
                        .filter(|server| names.insert(server.name.clone()))
                        .collect(),
                ));
            }
        }
        Ok(None)
    }

    fn parse_instance(&self, instance: &Value) -> Option<ServerCandidate> {
        let metadata = &instance["metadata"];
        ServerCandidate {
            name: get_nonempty_string(&metadata["name"])
                .unwrap_or_else(|| self.settings.service_name.clone()),
            description: get_nonempty_string(&metadata["description"]).unwrap_or_default(),
            repository: get_nonempty_string(&metadata["github_url"]),
            categories: parse_labels(&metadata["categories"]),
            tags: parse_labels(&metadata["tags"]),
            install: parse_remote_endpoint(
                &metadata["scheme"],
                &instance["ip"],
                &instance["port"],
                &metadata["path"],
            ),
        }
        .into_sanitized()
    }

    async fn fetch_mcp_servers(&self, base: &str) -> Result<Option<Vec<ServerCandidate>>, String> {
        let mut names = Vec::new();
        for number in 1..=MAX_PAGES {
            let paging = [("search", "blur"), ("pageSize", "100"), ("pageNo", &number.to_string())];
            let Some(page) = self.fetch_json(base, "/v3/admin/ai/mcp/list", &paging).await? else {
                return Ok(None);
            };
            let listed =
                page["pageItems"].as_array().ok_or("its list of MCP servers is not one")?;
            names.extend(
                listed
                    .iter()
                    .filter(|server| server["enabled"] != false)
                    .filter_map(|server| get_nonempty_string(&server["name"])),
            );
            if page["pagesAvailable"].as_u64().is_none_or(|pages| pages <= number) {
                let details = stream::iter(names).map(|name| async move {
                    self.fetch_json(base, "/v3/admin/ai/mcp", &[("mcpName", &name)]).await
                });
                let details: Vec<_> =
                    details.buffered(MAX_CONCURRENT_DETAIL_REQUESTS).try_collect().await?;
                return Ok(Some(
                    details.iter().flatten().filter_map(parse_server_detail).collect(),
                ));
            }
        }
        Err(format!("its list of MCP servers has over {MAX_PAGES} pages"))
    }
}

fn parse_server_detail(detail: &Value) -> Option<ServerCandidate> {
    let mut server = formats::parse_registry_server(detail)?;
    let endpoint = ["frontendEndpoints", "backendEndpoints"]
        .iter()
        .find_map(|key| get_array_items(&detail[key]).first());
    let launches = detail["localServerConfig"]["mcpServers"]
        .as_object()
        .into_iter()
        .flat_map(|servers| servers.values());
    server.install = match detail["frontProtocol"].as_str().or(detail["protocol"].as_str()) {
        // One without an endpoint has no healthy instance.
        Some("mcp-streamable" | "mcp-sse") => endpoint.map(|index| {
            parse_remote_endpoint(
                &index["protocol"],
                &index["address"],
                &index["port"],
                &index["path"],
            )
        })?,
        Some("stdio") => server.install.or_else(|| {
            launches.chain([&detail["localServerConfig"]]).find_map(formats::parse_launch_command)
        }),
        _ => None,
    };
    server.tags = get_array_items(&detail["toolSpec"]["tools"])
        .iter()
        .filter_map(|tool| get_nonempty_string(&tool["name"]))
        .collect();
    server.into_sanitized()
}

fn parse_remote_endpoint(
    scheme: &Value,
    host: &Value,
    port: &Value,
    path: &Value,
) -> Option<InstallMethod> {
    let host = get_nonempty_string(host)?;
    let path = get_nonempty_string(path).unwrap_or_else(|| "mcp".into());
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    let url = format!(
        "{}://{host}:{}/{}",
        if scheme == "https" { "https" } else { "http" },
        port.as_u64()?,
        path.trim_start_matches('/')
    );
    Some(InstallMethod::Remote { url, headers: Vec::new() })
}
