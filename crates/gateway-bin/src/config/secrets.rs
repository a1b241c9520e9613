//! Builds a server's redactor from its settings and from the values that `${…}` references expanded to.

use gateway_core::{redaction::build_server_redactor, server::ServerConfig};
use gateway_redaction::{Redactor, find_secrets};

use super::expand::ExpandedValues;

pub fn build_redactor(server: &ServerConfig, brought_in: &ExpandedValues) -> Redactor {
    let expanded = brought_in.values.iter().filter(|it| it.path.get(1) == Some(&server.name));
    // A positional argument has no name of its own, but its variable has: `${NEON_API_KEY}`.
    let in_arguments =
        expanded.clone().filter(|it| it.path.get(2).is_some_and(|key| key == "args"));
    build_server_redactor(server)
        .with_secrets(in_arguments.flat_map(|it| find_secrets(&it.source, &it.value)))
        .with_possible_secrets(expanded.map(|it| it.value.as_str()))
}

#[cfg(test)]
mod tests {
    use gateway_redaction::RedactionScope;

    use super::{super::expand::ExpandedValue, *};

    #[test]
    fn expanded_value_is_distinctive_only_for_secret_variable_names() {
        let variables = [("NEON_API_KEY", "key-123456"), ("ORGANIZATION", "example-team")];
        let values = variables.map(|(source, value)| ExpandedValue {
            path: ["servers", "a", "args", "0"].map(String::from).into(),
            source: source.into(),
            value: value.into(),
        });
        let brought_in = ExpandedValues { values: values.into(), ..ExpandedValues::default() };
        let redactor = build_redactor(&ServerConfig::from_name("a"), &brought_in);
        let text = "key-123456 example-team";
        assert_eq!(redactor.redact_diagnostic(text), "[hidden] [hidden]");
        assert_eq!(
            redactor.redact_text(text, RedactionScope::Distinctive),
            "[hidden] example-team"
        );
    }
}
