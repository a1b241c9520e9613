//! Describes what a script threw, with its line.

use rquickjs::{Coerced, Ctx, Value};

/// The script's name in stack traces.
pub const SCRIPT_FILE_NAME: &str = "script.js";
const MAX_MESSAGE_CHARS: usize = 2000;
const MAX_SOURCE_CHARS: usize = 200;

/// QuickJS throws `null` if it cannot allocate the error object.
pub fn is_out_of_memory(error: &Value<'_>) -> bool {
    let message = error.as_exception().and_then(|exception| exception.message());
    error.is_null() || message.is_some_and(|message| message.starts_with("out of memory"))
}

pub fn format_thrown_value<'js>(ctx: &Ctx<'js>, error: &Value<'js>) -> String {
    let json = || ctx.json_stringify(error.clone()).ok()??.to_string().ok();
    let text = || error.get::<Coerced<String>>().ok().map(|text| text.0);
    let message = if error.is_error() || error.is_string() { text() } else { json().or_else(text) };
    let message = message.unwrap_or_else(|| "It threw a value that cannot be shown.".into());
    match message.char_indices().nth(MAX_MESSAGE_CHARS) {
        Some((end, _)) => format!("{}…", &message[..end]),
        None => message,
    }
}

/// Returns the line of the innermost frame that is in the script.
pub fn find_line_number(error: &Value<'_>) -> Option<usize> {
    let stack = error.as_exception()?.stack()?;
    let (_, location) = stack.split_once(&format!("{SCRIPT_FILE_NAME}:"))?;
    location.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// An error at the end of the input is reported on the last line of `code`.
pub fn format_location(code: &str, line_number: usize) -> String {
    let last_line = (1..=line_number).zip(code.lines()).last();
    last_line.map_or_default(|(number, line)| {
        format!("\nLine {number}: {:.MAX_SOURCE_CHARS$}", line.trim())
    })
}
