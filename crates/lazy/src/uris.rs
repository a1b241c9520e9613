//! Resource URIs on the endpoints that combine servers, where each URI must identify its server.
//!
//! `file:///a` of the server `docs` becomes `mcp://docs/file:///a`. A prefix keeps URI templates
//! valid. `ui://a` becomes `ui://docs/a`, because hosts identify an app by its scheme.

use std::sync::Arc;

use gateway_core::{
    Call, CallTarget, Invocation, Layer, LayerStack, RawJson, RawObject,
    catalog::{Catalog, CatalogItemKind},
};

const QUALIFIED_URI_PREFIX: &str = "mcp://";
const APP_URI_PREFIX: &str = "ui://";

/// Converts the URIs in a tool's arguments to the server's form, and those in its result back.
/// It runs after promotion, so a task stores the converted result.
pub struct UriRewriteLayer;

impl Layer for UriRewriteLayer {
    fn call(self: Arc<Self>, mut invocation: Invocation, inner: LayerStack) -> Call {
        let CallTarget::Upstream(target) = &invocation.target else {
            return inner.call(invocation);
        };
        let Some(catalog) = invocation.resource_catalog.clone() else {
            return inner.call(invocation);
        };
        let server = target.server.clone();
        invocation.params = unqualify_argument_uris(&server.name, &catalog, invocation.params);
        inner
            .call(invocation)
            .map(move |result| Ok(qualify_result_uris(&server.name, &catalog, result?)))
    }
}

pub fn qualify_uri(server_name: &str, uri: &str) -> String {
    match uri.strip_prefix(APP_URI_PREFIX) {
        Some(path) => format!("{APP_URI_PREFIX}{server_name}/{path}"),
        None => format!("{QUALIFIED_URI_PREFIX}{server_name}/{uri}"),
    }
}

/// Returns the server's name and its upstream URI.
pub fn split_qualified_uri(qualified_uri: &str) -> Option<(&str, String)> {
    if let Some(remainder) = qualified_uri.strip_prefix(APP_URI_PREFIX) {
        let (server_name, path) = remainder.split_once('/')?;
        return Some((server_name, format!("{APP_URI_PREFIX}{path}")));
    }
    let (server_name, uri) = qualified_uri.strip_prefix(QUALIFIED_URI_PREFIX)?.split_once('/')?;
    Some((server_name, uri.into()))
}

pub fn qualify_uri_field(server_name: &str, object: RawObject, key: &'static str) -> RawObject {
    let qualified_uri = object.get_str(key).map(|uri| qualify_uri(server_name, &uri));
    object.with_optional_member(key, qualified_uri)
}

fn is_resource_listed(catalog: &Catalog, uri: &str) -> bool {
    catalog.get_items(CatalogItemKind::Resource).iter().any(|item| item.id == uri)
}

/// Whether `catalog` lists `uri`, or a template whose literal prefix matches it.
pub fn is_uri_listed(catalog: &Catalog, uri: &str) -> bool {
    let matches_prefix = |template: &str| {
        let prefix = template.split('{').next().unwrap_or_default();
        !prefix.is_empty() && uri.starts_with(prefix)
    };
    is_resource_listed(catalog, uri)
        || catalog.get_items(CatalogItemKind::Template).iter().any(|item| matches_prefix(&item.id))
}

/// Qualifies the links and embedded resources of a tool result or a prompt.
pub fn qualify_result_uris(server_name: &str, catalog: &Catalog, result: RawObject) -> RawObject {
    let qualify_resource = |resource: RawObject| match resource.get_str("uri") {
        // A client fetches an unlisted web URL directly.
        Some(uri) if uri.starts_with("http") && !is_uri_listed(catalog, &uri) => resource,
        _ => qualify_uri_field(server_name, resource, "uri"),
    };
    let qualify_block = |block: RawObject| match block.get_str("type").as_deref() {
        Some("resource_link") => qualify_resource(block),
        Some("resource") => block.map_object("resource", qualify_resource),
        _ => block,
    };
    let has_resources =
        |key| result.get(key).is_some_and(|blocks| blocks.as_text().contains("\"resource"));
    if has_resources("content") {
        result.filter_map_objects("content", |block| Some(qualify_block(block)))
    } else if has_resources("messages") {
        result.filter_map_objects("messages", |message| {
            Some(message.map_object("content", qualify_block))
        })
    } else {
        result
    }
}

/// A model that passes a link back to a tool has seen only its qualified form.
fn unqualify_argument_uris(server_name: &str, catalog: &Catalog, params: RawObject) -> RawObject {
    let arguments = params.get("arguments");
    if !arguments.is_some_and(|arguments| arguments.as_text().contains(QUALIFIED_URI_PREFIX)) {
        return params;
    }
    let unqualify_value = |value: &RawJson| {
        let text = value.as_str().filter(|text| text.starts_with(QUALIFIED_URI_PREFIX))?;
        let (uri_server_name, uri) = split_qualified_uri(&text)?;
        // Text that only starts with a URI is content, which must not be changed.
        let is_whole_uri = !uri.contains(char::is_whitespace) || is_resource_listed(catalog, &uri);
        (uri_server_name == server_name && is_whole_uri).then(|| RawJson::from(uri))
    };
    params.map_object("arguments", |arguments| {
        arguments
            .iter()
            .map(|(key, value)| (key, unqualify_value(value).unwrap_or_else(|| value.clone())))
            .collect()
    })
}

/// Whether a tool's definition refers to an MCP App.
pub fn has_app(definition: &RawObject) -> bool {
    definition.get("_meta").is_some_and(|meta| meta.as_text().contains("resourceUri"))
}

/// Qualifies the app URI in a tool definition, under both of the keys in use.
pub fn qualify_definition_uris(server_name: &str, definition: RawObject) -> RawObject {
    if !has_app(&definition) {
        return definition;
    }
    definition.map_object("_meta", |meta| {
        qualify_uri_field(server_name, meta, "ui/resourceUri")
            .map_object("ui", |ui| qualify_uri_field(server_name, ui, "resourceUri"))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_whole_uri_argument_is_rewritten() {
        let resources = json!([{ "name": "notes", "uri": "file:///my notes" }]);
        let templates = json!([{ "name": "file", "uriTemplate": "file:///{path}" }]);
        let document =
            json!({ "tools": [], "resources": resources, "resourceTemplates": templates });
        let catalog = Catalog::parse(document.to_string()).unwrap();
        for (value, expected) in [
            ("mcp://docs/file:///a", Some("file:///a")),
            ("mcp://docs/file:///my notes", Some("file:///my notes")),
            ("mcp://docs/file:///my notes are here", None),
            ("mcp://docs/file:///a is the link", None),
            ("mcp://docs/file:///a\tis the link", None),
            ("mcp://docs/file:///a\nis the link", None),
            ("mcp://other/file:///a", None),
        ] {
            let params = RawObject::from_value(&json!({ "arguments": { "value": value } }));
            let params = unqualify_argument_uris("docs", &catalog, params);
            let arguments = params.get_object("arguments").unwrap();
            assert_eq!(arguments.get_str("value").unwrap(), expected.unwrap_or(value));
        }
    }

    #[test]
    fn qualified_uri_round_trips() {
        for uri in [
            "file:///a b",
            "ui://x/y",
            "ui://",
            "mcp://b/ui://x",
            "task://1",
            "",
            "{+all}",
            "a:b?c=/#d",
        ] {
            assert_eq!(split_qualified_uri(&qualify_uri("a-b", uri)), Some(("a-b", uri.into())));
        }
    }
}
