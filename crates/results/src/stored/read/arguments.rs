//! The arguments of the read tool.

use gateway_core::RawObject;

use crate::stored::resource_provider::RESULT_URI_PREFIX;

const MAX_STRING_BYTES: usize = 1024;
const PARAMETER_NAMES: [&str; 6] = ["resultId", "offset", "limit", "grep", "path", "full"];

pub struct ReadArguments {
    pub result_id: String,
    pub offset: usize,
    pub limit: Option<usize>,
    pub grep: Option<String>,
    pub path: Option<String>,
    pub is_full: bool,
}

impl ReadArguments {
    /// The tool is unlisted, so an error names the parameters.
    pub fn parse(mut arguments: RawObject) -> Result<Self, String> {
        if let Some((key, _)) = arguments.iter().find(|(key, _)| !PARAMETER_NAMES.contains(key)) {
            let names = PARAMETER_NAMES.join(", ");
            return Err(format!("`{key:.64}` is not a parameter. The parameters are {names}."));
        }
        let result_id = parse_string(&arguments, "resultId")?.ok_or("`resultId` is required.")?;
        let parsed = Self {
            result_id: result_id.trim().trim_start_matches(RESULT_URI_PREFIX).into(),
            offset: parse_count(&arguments, "offset", 0)?.unwrap_or(0),
            limit: parse_count(&arguments, "limit", 1)?,
            grep: parse_string(&arguments, "grep")?.filter(|pattern| !pattern.is_empty()),
            path: parse_string(&arguments, "path")?,
            is_full: arguments.take_flag("full")?,
        };
        let has_path = parsed.path.as_ref().is_some_and(|path| !path.is_empty());
        if parsed.is_full && (has_path || parsed.grep.is_some() || parsed.offset > 0) {
            return Err("`full` cannot be combined with `path`, `grep` or `offset`.".into());
        }
        Ok(parsed)
    }

    pub fn to_next_arguments(&self, offset: usize) -> RawObject {
        RawObject::new()
            .with_member("resultId", self.result_id.as_str())
            .with_optional_member("path", self.path.as_deref())
            .with_optional_member("grep", self.grep.as_deref())
            .with_member("offset", offset as u64)
            .with_optional_member("limit", self.limit.map(|limit| limit as u64))
    }
}

fn parse_string(arguments: &RawObject, key: &str) -> Result<Option<String>, String> {
    let Some(value) = arguments.get(key).filter(|value| !value.is_null()) else { return Ok(None) };
    let text = (value.as_text().len() <= MAX_STRING_BYTES + 2).then(|| value.decode()).flatten();
    text.map(Some)
        .ok_or_else(|| format!("`{key}` must be a string of at most {MAX_STRING_BYTES} bytes."))
}

fn parse_count(arguments: &RawObject, key: &str, minimum: u64) -> Result<Option<usize>, String> {
    let Some(count) = arguments.get_number(key)? else { return Ok(None) };
    let is_negative =
        arguments.get(key).is_some_and(|value| value.as_text().trim_matches('"').starts_with('-'));
    if is_negative || count < minimum {
        return Err(format!("`{key}` must be at least {minimum}."));
    }
    Ok(Some(count.try_into().unwrap_or(usize::MAX)))
}
