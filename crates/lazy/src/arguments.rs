//! Separates a tool's arguments from the gateway's options, in the forms that models send.
//! The `unwrap_` functions leave only the tool's arguments in `params`, and return the `sync` flag.

use gateway_core::{RawJson, RawObject, catalog::Tool};
use gateway_protocol::{MAX_NAME_BYTES, MAX_REQUEST_DEPTH, json::AmbiguousKey};

/// Rejects an overlong `name`, and duplicates and case variants of the keys in the arguments of a generic call tool.
pub fn check_wrapper_keys(wrapper: &RawObject) -> Result<(), String> {
    wrapper.check_lengths(&[("name", MAX_NAME_BYTES)]).map_err(|error| error.to_string())?;
    wrapper.check_keys(&["name", "arguments", "sync", "full"]).map_err(describe_ambiguity)
}

/// Rejects duplicates and case variants of the arguments that the gateway reads: those that `tool`
/// mirrors into headers, or the task id if it is a built-in tool.
pub fn check_argument_keys(params: &RawObject, tool: Option<&Tool>) -> Result<(), String> {
    match tool {
        Some(tool) => tool.param_headers.iter().try_for_each(|header| header.check_keys(params)),
        None => {
            let arguments = params.get_object("arguments").unwrap_or_default();
            arguments.check_keys(&["taskId"]).map_err(describe_ambiguity)
        }
    }
}

fn describe_ambiguity(error: AmbiguousKey) -> String {
    format!("In `arguments`, {error}.")
}

/// For the generic call tools. `wrapper` is their arguments, without `name`.
pub fn unwrap_generic_arguments(
    params: &mut RawObject,
    mut wrapper: RawObject,
    name: &str,
    tool: Option<&Tool>,
) -> Result<bool, String> {
    let sync = wrapper.take_flag("sync")?;
    params.set("arguments", extract_tool_arguments(wrapper, name, tool)?);
    Ok(sync)
}

/// For a tool that is listed with `sync`. With `allows_nesting`, its arguments may be nested under
/// `arguments`.
pub fn unwrap_listed_arguments(
    params: &mut RawObject,
    tool: &Tool,
    allows_nesting: bool,
) -> Result<bool, String> {
    let Some(mut arguments) = params.get_object("arguments") else { return Ok(false) };
    let is_nested = allows_nesting
        && !tool.has_parameter("arguments")
        && arguments.get("arguments").is_some()
        && arguments.iter().all(|(key, _)| matches!(key, "arguments" | "sync"));
    if is_nested {
        check_wrapper_keys(&arguments)?;
        return unwrap_generic_arguments(params, arguments, &tool.name, Some(tool));
    }
    if arguments.get("sync").is_none() || tool.has_parameter("sync") {
        return Ok(false);
    }
    let sync = arguments.take_flag("sync")?;
    params.set("arguments", arguments);
    Ok(sync)
}

/// Malformed input is an error, because a call with silently dropped arguments could do harm.
fn extract_tool_arguments(
    mut wrapper: RawObject,
    name: &str,
    tool: Option<&Tool>,
) -> Result<RawJson, String> {
    let arguments = wrapper.remove("arguments").filter(|arguments| !arguments.is_null());
    if let Some((unknown_key, _)) = wrapper.iter().next() {
        return Err(format!("`{unknown_key:.64}` belongs inside `arguments`."));
    }
    let Some(arguments) = arguments else { return Ok(RawJson::EMPTY_OBJECT) };
    if arguments.is_object() {
        return Ok(arguments);
    }
    let text = arguments.as_str().ok_or("`arguments` must be an object.")?;
    let parsed = RawObject::parse(text.into_owned(), MAX_REQUEST_DEPTH).map_err(|error| {
        format!("`arguments` must be an object, and its text is not one ({error}).")
    })?;
    let repeats_envelope = parsed.get_str("name").is_some_and(|inner_name| inner_name == name)
        && parsed.iter().all(|(key, _)| matches!(key, "name" | "arguments" | "sync"))
        && !tool.is_some_and(|tool| tool.has_parameter("arguments"));
    Ok(match parsed.get("arguments") {
        Some(arguments) if repeats_envelope && arguments.is_object() => arguments.clone(),
        _ => parsed.into(),
    })
}
