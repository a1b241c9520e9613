//! Writes a tool's examples with an OpenAI-compatible chat endpoint.

use gateway_base::{Secret, compute_sha256_hex};
use gateway_core::{catalog::Tool, server::ServerConfig};
use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use super::MAX_EXAMPLE_CHARS;
use crate::{embedding::truncate_input, http_json};

const MAX_GENERATED_EXAMPLES: usize = 5;
/// Bounds the work of parsing a completion.
const MAX_COMPLETION_LINES: usize = 200;
const INSTRUCTIONS: &str = "You write example requests for a tool search index. Given a tool, \
    write 4 different short requests in English that a person would say to an assistant when they \
    need this tool. Use everyday words and concrete details, not the tool's name. Reply with one \
    request on each line and nothing else.";
/// A worked example, without which small models describe the tool or call it.
const SAMPLE_TOOL: &str = "Server: office\nTool: reserve_room\n\
    Description: Creates a reservation of a meeting room.\nParameters: room, start, end";
const SAMPLE_COMPLETION: &str = "Book a room for our 3pm meeting\nI need somewhere to hold an \
    interview tomorrow\nGrab the big conference room on Friday\nCan you find us a space for an hour?";

/// The `[search.example_generator]` table.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct GeneratorSettings {
    /// The API's base, such as `https://api.example.com/v1`.
    pub url: Option<url::Url>,
    /// The service's name for the chat model.
    pub model: String,
    /// Sent as a bearer token.
    pub api_key: Option<Secret>,
}

pub enum GenerationError {
    /// The endpoint works, but gives no examples for this tool.
    Rejected(String),
    /// The request may succeed later.
    Unavailable(String),
}

#[derive(Deserialize)]
struct ChatResponse {
    choices: Vec<ChatChoice>,
}

#[derive(Deserialize)]
struct ChatChoice {
    message: ChatMessage,
}

#[derive(Deserialize)]
struct ChatMessage {
    content: Option<String>,
}

impl GeneratorSettings {
    /// Sends no sampling parameters, because services disagree on which ones a model accepts.
    pub(crate) async fn generate_examples(
        &self,
        server: &ServerConfig,
        tool: &Tool,
    ) -> Result<Vec<String>, GenerationError> {
        let base = self.url.as_ref().map_or("", |url| url.as_str().trim_end_matches('/'));
        let url = format!("{}/chat/completions", base.trim_end_matches("/chat/completions"));
        let server_line = format!("{} {}", server.name, truncate_input(&server.description));
        let prompt = format!("Server: {}\n{}", server_line.trim_end(), describe_tool(tool));
        let body = json!({
            "model": self.model,
            "messages": [
                { "role": "system", "content": INSTRUCTIONS },
                { "role": "user", "content": SAMPLE_TOOL },
                { "role": "assistant", "content": SAMPLE_COMPLETION },
                { "role": "user", "content": prompt },
            ],
        });
        let request = http_json::build_request(Method::POST, &url, self.api_key.as_ref())
            .await
            .map_err(GenerationError::Unavailable)?;
        let response: ChatResponse =
            http_json::fetch_json(request.json(&body)).await.map_err(|error| {
                match error.status {
                    Some(400 | 413 | 422) => GenerationError::Rejected(error.into()),
                    _ => GenerationError::Unavailable(error.into()),
                }
            })?;
        let completion = response.choices.into_iter().find_map(|choice| choice.message.content);
        let examples = parse_completion(&completion.unwrap_or_default());
        if examples.is_empty() {
            return Err(GenerationError::Rejected("its completion has no request".into()));
        }
        Ok(examples)
    }
}

/// Covers only what the endpoint is sent, so that a changed default value costs no request.
pub fn compute_definition_hash(tool: &Tool) -> String {
    compute_sha256_hex(describe_tool(tool))
}

fn describe_tool(tool: &Tool) -> String {
    let parameters: Vec<_> = tool.parameters.iter().map(|parameter| &*parameter.name).collect();
    format!(
        "Tool: {}\nDescription: {}\nParameters: {}",
        tool.name,
        truncate_input(&tool.description),
        truncate_input(&parameters.join(", "))
    )
}

/// Accepts what models add in spite of the instructions: reasoning, a preamble, list markers,
/// quotes, code fences and JSON arrays.
fn parse_completion(completion: &str) -> Vec<String> {
    let text = completion.rsplit("</think>").next().unwrap_or_default().trim();
    let lines = serde_json::from_str::<Vec<String>>(text)
        .unwrap_or_else(|_| text.lines().take(MAX_COMPLETION_LINES).map(String::from).collect());
    let mut examples = Vec::new();
    for line in lines.iter().take(MAX_COMPLETION_LINES) {
        let request = strip_list_marker(line.trim()).trim_matches(|c: char| {
            c.is_whitespace() || matches!(c, '"' | '“' | '”' | '*' | '-' | '•' | ',')
        });
        let is_request = request.contains(char::is_alphabetic)
            && request.chars().count() <= MAX_EXAMPLE_CHARS
            && !request.contains(char::is_control)
            && !request.starts_with("```")
            && !request.ends_with(':')
            && !SAMPLE_COMPLETION.lines().any(|sample| sample == request);
        if is_request && !examples.iter().any(|example| example == request) {
            examples.push(request.to_owned());
        }
    }
    examples.truncate(MAX_GENERATED_EXAMPLES);
    examples
}

fn strip_list_marker(line: &str) -> &str {
    let remainder = line.trim_start_matches(|c: char| c.is_ascii_digit());
    remainder.strip_prefix(". ").or_else(|| remainder.strip_prefix(") ")).unwrap_or(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formatting_is_removed_from_completion() {
        for completion in [
            "Pay Bob\n3 invoices are due",
            "<think>\nA plan\n</think>\nHere you are:\r\n\r\n1. \"Pay Bob\"\n2) 3 invoices are due",
            "- **Pay Bob**\n* 3 invoices are due\n- Pay Bob\nBook a room for our 3pm meeting",
            r#"["Pay Bob", "3 invoices are due"]"#,
            "```json\n[\n  \"Pay Bob\",\n  \"3 invoices are due\"\n]\n```",
        ] {
            assert_eq!(parse_completion(completion), ["Pay Bob", "3 invoices are due"]);
        }
    }

    #[test]
    fn completion_is_bounded() {
        assert!(parse_completion(&"a".repeat(MAX_EXAMPLE_CHARS + 1)).is_empty());
        assert!(parse_completion("a\0b").is_empty());
        let completion: String = (0..1000).map(|number| format!("request {number}\n")).collect();
        assert_eq!(parse_completion(&completion).len(), MAX_GENERATED_EXAMPLES);
    }
}
