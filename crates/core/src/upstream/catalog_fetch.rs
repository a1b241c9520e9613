//! Fetches a server's catalog, page by page.

use std::{collections::HashSet, time::Duration};

use futures_util::future::{join, join_all};
use gateway_base::run_blocking;
use gateway_protocol::{ErrorCode, RawJson, RawObject, call::CallError};
use tokio::time::timeout;

use super::{handshake::get_server_capability, rpc_client::RpcClient};
use crate::{
    catalog::{Catalog, CatalogItemKind},
    server::ServerConfig,
    stderr::sanitize_for_log,
};

/// A server may list a whole file system as resources, which must not delay its tools.
const NON_TOOL_LIST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
struct PaginatedList {
    /// The members of the first page, other than its items and cursor.
    extra_members: Option<RawObject>,
    items: Vec<RawJson>,
}

/// An incomplete tool list is an error. Any other incomplete list is kept, and named in `unread`.
pub(super) async fn fetch_catalog(
    client: &RpcClient,
    initialize_result: &RawObject,
    server: &ServerConfig,
) -> Result<Catalog, String> {
    let supported_kinds = CatalogItemKind::ALL.into_iter().filter(|kind| {
        get_server_capability(initialize_result, kind.to_list_kind().get_capability_name())
            .is_some()
    });
    let other_lists = supported_kinds.map(async |kind| {
        let mut list = PaginatedList::default();
        let fetch =
            list.fetch_all_pages(client, server, kind.get_list_method(), kind.get_result_key());
        let error = match timeout(NON_TOOL_LIST_TIMEOUT, fetch).await {
            Ok(result) => result.err(),
            Err(_) => Some(format!("it took more than {} s", NON_TOOL_LIST_TIMEOUT.as_secs())),
        };
        (kind, list.items, error)
    });
    let mut tools = PaginatedList::default();
    let fetch_tools = tools.fetch_all_pages(client, server, "tools/list", "tools");
    let (tools_result, other_lists) = join(fetch_tools, join_all(other_lists)).await;
    tools_result?;

    let mut document = initialize_result.clone();
    let mut errors = Vec::new();
    for (kind, items, error) in other_lists {
        document.set(kind.get_result_key(), RawJson::from_items(items));
        if let Some(error) = error {
            errors.push(format!("the rest of `{}`: {error}", kind.get_list_method()));
        }
    }
    if !errors.is_empty() {
        document.set("unread", RawJson::from_value(&errors));
    }
    let version = client.protocol_version;
    let extra_members = tools.extra_members.unwrap_or_default();
    let catalog = run_blocking(move || Catalog::new(document, version, tools.items, extra_members));
    catalog.await.map_err(|error| error.to_string())
}

impl PaginatedList {
    /// `key` is the member of each page that contains its items.
    async fn fetch_all_pages(
        &mut self,
        client: &RpcClient,
        server: &ServerConfig,
        method: &str,
        key: &str,
    ) -> Result<(), String> {
        let page_timeout = server.discovery_timeout_ms;
        let max_bytes = server.max_message_bytes;
        let max_pages = server.max_tool_list_pages;
        let mut seen_cursors = HashSet::new();
        let mut params = RawObject::new();
        let mut total_bytes = 0;
        for _ in 0..max_pages {
            let result = timeout(page_timeout.get(), client.send_request(method, params.clone()))
                .await
                .map_err(|_| format!("it did not list its {key} within {page_timeout}"))?;
            let mut page = match result {
                Ok(page) => page,
                Err(CallError::Rpc(error))
                    if error.get_code() == Some(ErrorCode::METHOD_NOT_FOUND) =>
                {
                    return Ok(());
                }
                Err(CallError::Rpc(error)) => {
                    return Err(sanitize_for_log(server, error.get_message().as_bytes()));
                }
                Err(error) => return Err(error.get_cause()),
            };
            total_bytes += page.size_hint();
            if total_bytes > max_bytes {
                return Err(format!("its {key} take more than `max_message_bytes` ({max_bytes})"));
            }
            let items = page.remove(key).and_then(|items| items.as_array());
            self.items.extend(items.ok_or_else(|| format!("it sent no `{key}` array"))?);
            let cursor = page
                .remove("nextCursor")
                .filter(|cursor| cursor.as_str().is_some_and(|text| !text.is_empty()));
            self.extra_members.get_or_insert(page);
            let Some(cursor) = cursor else { return Ok(()) };
            params.set("cursor", cursor.clone());
            if !seen_cursors.insert(cursor) {
                return Err(format!("its list of {key} repeats a cursor"));
            }
        }
        Err(format!("its {key} take more than `max_tool_list_pages` ({max_pages})"))
    }
}
