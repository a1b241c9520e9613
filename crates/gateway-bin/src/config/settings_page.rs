//! Writes `docs/settings.md` from the settings' types, and fails when the page is out of date.
//!
//! A key's meaning is its doc comment, and its default is what `Default` gives. Where the default
//! depends on the machine or on other settings, the comment ends with a line `Default: ….`

use schemars::generate::SchemaSettings;
use serde_json::Value;

use super::{Config, INHERITED_SERVER_KEYS};
use crate::commands::output::format_thousands;

const SETTINGS_PAGE_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
const UPDATE_COMMAND: &str = "UPDATE_DOCS=1 cargo test --workspace --lib settings";
const INTRODUCTION_TEXT: &str = "\
Every key of the config file. [Configuration](configuration.md) says where settings come from, and
how to use variables in them. A key with no default here is unset or empty. One that ends in `_ms`
is a number of milliseconds, and one that ends in `_bytes` a number of bytes.";

fn render_page() -> String {
    let generator = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    let mut schema = generator.into_generator().into_root_schema_for::<Config>().to_value();
    let keys = &mut schema["properties"];
    for key in INHERITED_SERVER_KEYS {
        if keys[key]["default"].is_null() {
            keys[key]["default"] =
                keys["servers"]["additionalProperties"]["properties"][key]["default"].clone();
        }
    }
    let mut page = format!(
        "<!-- Generated from the doc comments of the settings' types by `{UPDATE_COMMAND}`. -->\n\n\
         # Settings\n\n{INTRODUCTION_TEXT}\n"
    );
    add_section(&mut page, "", "", &schema);
    page
}

/// The keys of one table, and then a section for each table in it.
fn add_section(page: &mut String, path: &str, description: &str, table: &Value) {
    let mut rows = String::new();
    let mut subtables = Vec::new();
    for (key, schema) in table["properties"].as_object().expect("a table has keys") {
        let inner_path = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
        let value_schema = &schema["additionalProperties"];
        if schema["properties"].is_object() {
            subtables.push((inner_path, get_description(schema), schema));
        } else if value_schema["properties"].is_object() {
            let name = if key == "tools" { "<tool>" } else { "<name>" };
            subtables.push((format!("{inner_path}.{name}"), get_description(schema), value_schema));
        } else {
            rows += &render_row(key, schema);
        }
    }
    if !rows.is_empty() {
        let level = if path.replace(".<name>", "").contains('.') { "###" } else { "##" };
        *page += &match path {
            "" => "\n## Top level\n".into(),
            _ => format!("\n{level} `[{path}]`\n\n{description}\n"),
        };
        *page += &format!("\n| Key | Type | Default | Meaning |\n|---|---|---|---|\n{rows}");
    }
    for (path, description, table) in subtables {
        add_section(page, &path, &description, table);
    }
}

fn get_description(schema: &Value) -> String {
    schema["description"].as_str().unwrap_or_default().replace('\n', " ")
}

fn render_row(key: &str, schema: &Value) -> String {
    let comment = get_description(schema);
    assert!(!comment.is_empty(), "the setting `{key}` needs a doc comment");
    let (meaning, default) = match comment.split_once(" Default: ") {
        Some((meaning, default)) => (meaning, default.trim_end_matches('.').into()),
        None => (comment.as_str(), format_default_value(key, schema)),
    };
    format!("| `{key}` | {} | {default} | {meaning} |\n", format_type_name(schema))
}

fn format_default_value(key: &str, schema: &Value) -> String {
    match &schema["default"] {
        Value::Null => String::new(),
        Value::String(text) if text.is_empty() => String::new(),
        Value::Array(items) if items.is_empty() => String::new(),
        Value::Object(members) if members.is_empty() => String::new(),
        Value::Number(number) => match number.as_u64() {
            Some(port) if key == "port" => port.to_string(),
            Some(number) => format_thousands(number as usize) + &format_unit_suffix(key, number),
            // JSON widened it, which turned 0.7 into 0.699999988079071.
            None => (number.as_f64().unwrap_or_default() as f32).to_string(),
        },
        other => format!("`{}`", other.to_string().replace(',', ", ")),
    }
}

/// Such as " (32 MiB)", for a number that is hard to read.
fn format_unit_suffix(key: &str, number: u64) -> String {
    let units: &[(u64, &str)] = match key {
        _ if key.ends_with("_ms") => &[(86_400_000, "d"), (3_600_000, "h"), (60_000, "min")],
        _ if key.contains("_bytes") => &[(1 << 30, "GiB"), (1 << 20, "MiB")],
        _ => &[],
    };
    let unit = units.iter().find(|(size, _)| number >= *size && number.is_multiple_of(*size));
    unit.map_or_default(|(size, name)| format!(" ({} {name})", number / size))
}

fn format_type_name(schema: &Value) -> String {
    let words = list_enum_values(schema);
    if !words.is_empty() {
        return words.join(", ");
    }
    // An optional key has two types, of which the second is null.
    match schema["type"].get(0).unwrap_or(&schema["type"]).as_str() {
        Some("array") => format!("list of {}", format_type_name(&schema["items"])),
        Some("object") => format!("table of {}", format_type_name(&schema["additionalProperties"])),
        Some("string") if schema["format"] == "uri" => "URL".into(),
        Some("string") => "text".into(),
        Some(other) => other.into(),
        None => panic!("this page has no name for the type {schema}"),
    }
}

/// The values of an enum. Those with a doc comment each have a schema of their own.
fn list_enum_values(schema: &Value) -> Vec<String> {
    let items = |key: &str| schema[key].as_array().into_iter().flatten();
    let direct_values = items("enum").chain([&schema["const"]]).filter_map(Value::as_str);
    let nested = items("oneOf").chain(items("anyOf")).flat_map(list_enum_values);
    direct_values.map(|word| format!("`{word}`")).chain(nested).collect()
}

#[test]
fn settings_page_matches_generated_text() {
    let page = render_page();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(SETTINGS_PAGE_PATH, &page).unwrap();
    }
    let written = std::fs::read_to_string(SETTINGS_PAGE_PATH).unwrap_or_default();
    assert!(
        written.lines().eq(page.lines()),
        "docs/settings.md is out of date; run `{UPDATE_COMMAND}`"
    );
}
