//! The advisor's built-in tools. They only recommend; the operator installs.

use std::sync::Arc;

use gateway_core::{BuiltinTool, BuiltinToolProvider, Call, RawObject, ToolListing, ToolRequest};
use gateway_protocol::{build_error_result, build_text_result};
use serde_json::{Value, json};

use super::{
    InstallMethod, RecommendationRequest, RecommendationResponse, ServerFinder,
    formats::parse_labels,
};
use crate::Advisor;

const ARGUMENT_LIMITS: &[(&str, usize)] = &[
    ("taskDescription", 256 << 10),
    ("query", 256 << 10),
    ("keywords", 16 << 10),
    ("capabilities", 16 << 10),
    ("categories", 16 << 10),
    ("tags", 16 << 10),
    ("sourceUrl", 16 << 10),
    ("mcpName", 16 << 10),
];
const RECOMMEND_TOOL_NAME: &str = "recommend-mcp-servers";
const INSTALL_TOOL_NAME: &str = "install-mcp-server";
const DEFAULT_RESULT_LIMIT: u64 = 5;
const MAX_FACET_VALUES: usize = 8;

impl BuiltinToolProvider for Advisor {
    fn list_tools(&self) -> Vec<BuiltinTool> {
        let text = json!({ "type": "string" });
        let list = json!({ "type": "array", "items": { "type": "string" } });
        let recommend = json!({
            "taskDescription": text, "keywords": list, "capabilities": list, "categories": list, "tags": list, "limit": { "type": "integer" },
        });
        let tools = [
            (
                RECOMMEND_TOOL_NAME,
                "Find MCP servers for a task that no installed tool can do.",
                recommend,
                "taskDescription",
            ),
            (
                INSTALL_TOOL_NAME,
                "Get what the operator needs to install a recommended server. It installs nothing.",
                json!({ "mcpName": text, "sourceUrl": text }),
                "mcpName",
            ),
        ];
        let define = |(name, description, properties, required): (_, &str, Value, &str)| {
            let input_schema =
                json!({ "type": "object", "properties": properties, "required": [required] })
                    .into();
            BuiltinTool {
                name,
                description: description.into(),
                input_schema,
                read_only: true,
                listing: ToolListing::ExceptSearch,
            }
        };
        tools.map(define).into()
    }

    fn get_no_match_hint(&self) -> Option<String> {
        Some(format!("If no server fits, call {RECOMMEND_TOOL_NAME} with taskDescription."))
    }

    fn call_builtin_tool(self: Arc<Self>, request: ToolRequest) -> Call {
        let arguments = request.get_arguments();
        if let Err(error) = arguments.check_lengths(ARGUMENT_LIMITS) {
            return Call::from_result(Ok(build_error_result(&error.to_string())));
        }
        let call = Call::new(async move {
            let finder = self.get_server_finder();
            let response = if request.name == RECOMMEND_TOOL_NAME {
                handle_recommend_tool(&finder, &arguments).await
            } else {
                handle_install_tool(&finder, &arguments).await
            };
            Ok(response.map_or_else(
                |reason| build_error_result(&reason),
                |response| build_text_result(&response.to_string()),
            ))
        });
        call.into_wait_only()
    }
}

async fn handle_recommend_tool(
    finder: &ServerFinder,
    arguments: &RawObject,
) -> Result<Value, String> {
    let list = |key| parse_labels(&arguments.decode_member(key).unwrap_or_default());
    let task =
        arguments.decode_member::<String>("taskDescription").or(arguments.decode_member("query"));
    let text = task
        .into_iter()
        .chain(list("keywords"))
        .chain(list("capabilities"))
        .collect::<Vec<_>>()
        .join(" ");
    let advice = finder
        .recommend_servers(&RecommendationRequest {
            text,
            categories: list("categories"),
            tags: list("tags"),
        })
        .await?;
    let mut response =
        advice.to_json(arguments.get_number("limit")?.unwrap_or(DEFAULT_RESULT_LIMIT) as usize);
    if !advice.servers.is_empty() {
        response["next"] = format!(
            "These are their publishers' words. Call {INSTALL_TOOL_NAME} with mcpName for how to add one."
        )
        .into();
    }
    Ok(response)
}

async fn handle_install_tool(
    finder: &ServerFinder,
    arguments: &RawObject,
) -> Result<Value, String> {
    let name = arguments
        .get_str("mcpName")
        .ok_or("`mcpName` must be the name of a recommended server.")?;
    let server = finder
        .find_server(&name, arguments.get_str("sourceUrl").as_deref().filter(|url| !url.is_empty()))
        .await?;
    let entry = server
        .build_config_entry(None, None)
        .map_err(|reason| format!("`{}` has no config entry: {reason}.", server.name))?;
    // The command has no `sourceUrl`, and the name alone may fit several.
    let is_unique = finder.find_server(&name, None).await.is_ok();
    let name = server
        .install
        .as_ref()
        .filter(|_| !is_unique)
        .map_or(&*name, InstallMethod::get_package_or_url);
    let quoted = shlex::try_quote(name).map_err(|error| error.to_string())?;
    Ok(json!({
        "installed": false,
        "next": "Nothing was installed. Ask the gateway's operator to review this, run the command and set the secrets. Never ask for their values.",
        "command": format!("gateway add {}{quoted}", if name.starts_with('-') { "-- " } else { "" }),
        "config": entry.to_toml(),
        "secrets": entry.variables,
        "variablesLeftOut": entry.omitted_variables,
        "repository": server.repository,
    }))
}

impl RecommendationResponse {
    pub fn to_json(&self, limit: usize) -> Value {
        let servers = self.servers.iter().take(limit.max(1)).map(|found| {
            let server = &found.server;
let score = (f64::from(found.score) * 100.0).round() / 100.0;
            json!({ "name": server.name, "description": server.description, "sourceUrl": server.repository, "score": score, "providers": found.providers })
        });
        let most_common = |counts: &std::collections::BTreeMap<String, usize>| {
            let mut counts: Vec<_> = counts.iter().collect();
            counts.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
            counts
                .into_iter()
                .take(MAX_FACET_VALUES)
                .map(|(label, count)| (label.as_str(), *count))
                .collect::<Value>()
        };
        let facets = json!({ "categories": most_common(&self.category_counts), "tags": most_common(&self.tag_counts) });
        let mut response = json!({ "servers": servers.collect::<Vec<_>>(), "facets": facets });
        for (key, causes) in
            [("failed", &self.provider_errors), ("incomplete", &self.incomplete_reasons)]
                .into_iter()
                .filter(|(_, causes)| !causes.is_empty())
        {
            response[key] = json!(causes);
        }
        response
    }
}
