//! The registries' record formats. Many real records violate their schema, so each is parsed
//! leniently, and one that lacks required fields is skipped.

use serde_json::Value;

use super::{InstallMethod, ServerCandidate};

pub fn get_nonempty_string(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.is_empty()).map(String::from)
}

pub fn get_array_items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// From a list, or from text with commas.
pub fn parse_labels(value: &Value) -> Vec<String> {
    value.as_str().map_or_else(
        || get_array_items(value).iter().filter_map(get_nonempty_string).collect(),
        |list| list.split(',').map(String::from).collect(),
    )
}

/// The official registry's metadata for a record.
pub fn get_registry_metadata(record: &Value) -> &Value {
    &record["_meta"]["io.modelcontextprotocol.registry/official"]
}

/// A `server.json`.
pub fn parse_registry_server(server: &Value) -> Option<ServerCandidate> {
    let remote = get_array_items(&server["remotes"])
        .iter()
        .min_by_key(|remote| remote["type"] != "streamable-http")
        .and_then(|remote| {
            let headers = get_array_items(&remote["headers"])
                .iter()
                .filter(|header| is_required_input(header) || header["value"].is_string());
            let header = |header: &Value| {
                let name = get_nonempty_string(&header["name"])?;
                let given = if name.eq_ignore_ascii_case("authorization") {
                    "Bearer {token}".into()
                } else {
                    format!("{{{name}}}")
                };
                Some((name, get_nonempty_string(&header["value"]).unwrap_or(given)))
            };
            Some(InstallMethod::Remote {
                url: get_nonempty_string(&remote["url"])?,
                headers: headers.filter_map(header).collect(),
            })
        });
    let [local, container] = [&["npm", "pypi"][..], &["oci"]].map(|kinds| {
        get_array_items(&server["packages"])
            .iter()
            .filter(|package| kinds.iter().any(|kind| package["registryType"] == *kind))
            .find_map(parse_package)
    });
    let name = get_nonempty_string(&server["name"])?;
    let description = get_nonempty_string(&server["description"]).unwrap_or_default();
    let repository = get_nonempty_string(&server["repository"]["url"]);
    let tags = get_nonempty_string(&server["title"]).into_iter().collect();
    ServerCandidate {
        name,
        description,
        repository,
        tags,
        categories: Vec::new(),
        install: local.or(remote).or(container),
    }
    .into_sanitized()
}

fn is_required_input(input: &Value) -> bool {
    input["default"].is_null()
        && (input["isRequired"] == true
            || (input["isSecret"] == true && input["isRequired"] != false))
}

fn parse_package(package: &Value) -> Option<InstallMethod> {
    package["transport"]["type"].as_str().is_none_or(|kind| kind == "stdio").then_some(())?;
    let mut name = get_nonempty_string(&package["identifier"])?;
    let mut version = get_nonempty_string(&package["version"]);
    let runner = match package["registryType"].as_str()? {
        "npm" => "npx",
        "pypi" => "uvx",
        _ => {
            if let Some((image, tag)) = name.clone().rsplit_once(':') {
                (name, version) = (image.into(), Some(tag.into()));
            }
            "docker"
        }
    };
    let args = get_array_items(&package["packageArguments"])
        .iter()
        .filter(|arg| arg["value"].is_string() || arg["isRequired"] == true)
        .flat_map(|arg| {
            let hint = || {
                format!(
                    "{{{}}}",
                    get_nonempty_string(&arg["valueHint"])
                        .or(get_nonempty_string(&arg["name"]))
                        .unwrap_or_default()
                        .trim_start_matches('-')
                )
            };
            let option = get_nonempty_string(&arg["name"])
                .filter(|_| arg["type"] == "named")
                .map(|name| if name.starts_with('-') { name } else { format!("--{name}") });
            option.into_iter().chain([get_nonempty_string(&arg["value"])
                .or(get_nonempty_string(&arg["default"]))
                .unwrap_or_else(hint)])
        });
    let env = get_array_items(&package["environmentVariables"])
        .iter()
        .filter(|variable| is_required_input(variable))
        .filter_map(|variable| get_nonempty_string(&variable["name"]));
    Some(InstallMethod::Package {
        runner: runner.into(),
        package: name,
        version,
        args: args.collect(),
        env: env.collect(),
        uses_user_dir: false,
    })
}

/// A GetMCP manifest, or a document that was made from one.
pub fn parse_getmcp_record(record: &Value) -> Option<ServerCandidate> {
    let installations = record["installations"]
        .as_object()
        .into_iter()
        .flat_map(|install_methods| install_methods.values());
    ServerCandidate {
        name: get_nonempty_string(&record["name"]).or(get_nonempty_string(&record["title"]))?,
        description: get_nonempty_string(&record["description"]).unwrap_or_default(),
        repository: get_nonempty_string(&record["repository"]["url"])
            .or(get_nonempty_string(&record["github_url"])),
        categories: parse_labels(&record["categories"]),
        tags: parse_labels(&record["tags"]),
        install: installations.into_iter().find_map(parse_launch_command),
    }
    .into_sanitized()
}

/// `{"command": "npx", "args": […], "env": {…}}`, where the first argument that is no option is the package.
pub fn parse_launch_command(launch: &Value) -> Option<InstallMethod> {
    let runner = get_nonempty_string(&launch["command"])
        .filter(|command| command == "npx" || command == "uvx")?;
    let mut words = get_array_items(&launch["args"])
        .iter()
        .filter_map(get_nonempty_string)
        .skip_while(|word| word == "-y" || word == "--yes");
    let spec = words.next().filter(|word| !word.starts_with('-'))?;
    let pinned = spec
        .split_once("==")
        .or_else(|| spec.rsplit_once('@').filter(|(name, _)| !name.is_empty()));
    let (package, version) =
        pinned.map_or((&*spec, None), |(name, version)| (name, Some(version.into())));
    let env = launch["env"].as_object().into_iter().flat_map(|env| env.keys().cloned()).collect();
    Some(InstallMethod::Package {
        runner,
        package: package.into(),
        version,
        args: words.collect(),
        env,
        uses_user_dir: false,
    })
}

/// A saved response of the official registry, or GetMCP's records as an object or a list.
pub fn parse_server_list(document: &Value) -> Result<Vec<ServerCandidate>, String> {
    if let Some(records) = document["servers"].as_array() {
        let current = records.iter().filter(|record| {
            get_registry_metadata(record)["isLatest"] != false
                && get_registry_metadata(record)["status"] != "deleted"
        });
        return Ok(current
            .filter_map(|record| parse_registry_server(record.get("server").unwrap_or(record)))
            .collect());
    }
    let records: Vec<_> = document.as_object().map_or_else(
        || get_array_items(document).iter().collect(),
        |records| records.values().collect(),
    );
    let servers: Vec<_> = records.iter().copied().filter_map(parse_getmcp_record).collect();
    let is_list =
        (document.is_object() || document.is_array()) && servers.is_empty() == records.is_empty();
    is_list.then_some(servers).ok_or_else(|| "it is not a list of servers".into())
}
