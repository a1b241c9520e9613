//! Unwraps the command line of an imported server, and detects values that are not portable.

use serde_json::{Map, Value};

/// Removes `cmd /c` and `wsl`, which only Windows needs.
pub fn unwrap_shells(mut words: Vec<Value>) -> Vec<Value> {
    loop {
        let word = |index: usize| {
            words.get(index).and_then(Value::as_str).unwrap_or_default().to_lowercase()
        };
        let wrapper_length =
            match word(0).rsplit(['/', '\\']).next().unwrap_or_default().trim_end_matches(".exe") {
                "cmd" if word(1) == "/c" => 2,
                "wsl" => {
                    let mut end = 1;
                    while word(end).starts_with('-') {
                        end += if ["-d", "--distribution", "-u", "--user", "--cd"]
                            .contains(&word(end).as_str())
                        {
                            2
                        } else {
                            1
                        };
                    }
                    end
                }
                _ => return words,
            };
        words.drain(..wrapper_length.min(words.len()));
        // `cmd /c "npx -y x"`
        if let [Value::String(line)] = &words[..] {
            words = shlex::split(&line.replace('\\', r"\\"))
                .unwrap_or_default()
                .into_iter()
                .map(Value::from)
                .collect();
        }
    }
}

/// Returns the URL and headers of an `mcp-remote` command, with `env` expanded in them, and the
/// names of the headers that still contain a variable.
pub fn parse_mcp_remote_command(
    words: &[Value],
    env: &Value,
) -> Option<(Value, Map<String, Value>, Vec<String>)> {
    let words: Vec<&str> = words.iter().filter_map(Value::as_str).collect();
    let program_index = words.iter().position(|word| {
        word.split('@')
            .next()
            .is_some_and(|name| name == "mcp-remote" || name.ends_with("/mcp-remote"))
    })?;
    let url = words[program_index..]
        .iter()
        .find(|word| word.starts_with("http") || word.starts_with("${"))?;
    let mut headers = Map::new();
    let mut variable_headers = Vec::new();
    for (name, value) in words
        .windows(2)
        .filter(|pair| pair[0] == "--header")
        .filter_map(|pair| pair[1].split_once(':'))
    {
        let mut value = value.trim().to_owned();
        for (variable, replacement) in env.as_object().into_iter().flatten() {
            value = value
                .replace(&format!("${{{variable}}}"), replacement.as_str().unwrap_or_default());
        }
        if value.contains("${") {
            variable_headers.push(name.trim().to_owned());
        }
        headers.insert(name.trim().into(), value.into());
    }
    Some(((*url).into(), headers, variable_headers))
}

/// The globs of tools that an `mcp-remote` command line hides.
pub fn list_ignored_tools(words: &[Value]) -> Vec<&Value> {
    let options = words.windows(2).filter(|pair| pair[0] == "--ignore-tool");
    options.map(|pair| &pair[1]).collect()
}

/// Returns a warning if `text` may not work on the gateway's host.
pub fn get_portability_warning(text: &str) -> Option<&'static str> {
    let is_windows =
        text.as_bytes().get(1..3).is_some_and(|bytes| bytes == br":\") || text.starts_with(r"\\");
    let is_home =
        ["~", "/home/", "/Users/", "/opt/homebrew/"].iter().any(|start| text.starts_with(start));
    let is_loopback =
        ["://localhost", "://127.", "://[::1]"].iter().any(|host| text.contains(host));
    match text {
        _ if is_windows => {
            Some("It names a Windows path, which must exist where the gateway runs.")
        }
        _ if is_home => {
            Some("It names a path on your own machine, which must exist where the gateway runs.")
        }
        _ if is_loopback => {
            Some("Its address is localhost, which will mean the gateway's machine.")
        }
        "docker" | "podman" => Some(
            "It runs a container, which needs an engine where the gateway runs, and `sandbox = false`.",
        ),
        _ => None,
    }
}
