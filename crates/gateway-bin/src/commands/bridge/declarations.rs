//! Parses `MCP_ENV`: space-separated `NAME` or `NAME=VALUE`, with shell quoting and `$` expansion.
//!
//! shlex and shellexpand each do half of this, but splitting before expansion loses which parts
//! were in single quotes.

use std::{collections::BTreeMap, iter::Peekable, str::Chars};

use anyhow::{Result, anyhow};

use crate::config::EnvironmentVariables;

/// Linux's limit for one variable. It also bounds exponential expansion.
const MAX_VALUE_BYTES: usize = 128 << 10;
const MAX_TOTAL_BYTES: usize = 2 << 20;

/// A declaration may reference earlier ones. An error has a position, and never quotes `text`.
pub fn parse_declarations(
    text: &str,
    environment: &EnvironmentVariables,
) -> Result<BTreeMap<String, String>> {
    let mut parser = DeclarationParser {
        remaining_input: text.chars().peekable(),
        position: 1,
        environment,
        declared_variables: BTreeMap::new(),
    };
    let mut total_bytes = 0;
    loop {
        while parser.consume_char_if(char::is_whitespace).is_some() {}
        if parser.remaining_input.peek().is_none() {
            return Ok(parser.declared_variables);
        }
        let start = parser.position;
        let name = parser.parse_name().ok_or_else(|| {
            build_parse_error(parser.position, "a name must begin with a letter or `_`")
        })?;
        let value = match parser.remaining_input.peek() {
            Some('=') => parser.parse_value()?,
            Some(c) if !c.is_whitespace() => {
                return Err(build_parse_error(
                    parser.position,
                    "a name must be followed by `=` or a space",
                ));
            }
            _ => parser.get_variable(&name).to_owned(),
        };
        total_bytes += value.len();
        if total_bytes > MAX_TOTAL_BYTES {
            return Err(build_parse_error(start, "the values are over 2 MiB together"));
        }
        parser.declared_variables.insert(name, value);
    }
}

fn build_parse_error(position: usize, reason: &str) -> anyhow::Error {
    anyhow!("at character {position}: {reason}")
}

struct DeclarationParser<'a> {
    remaining_input: Peekable<Chars<'a>>,
    /// The 1-based position of the next character.
    position: usize,
    environment: &'a EnvironmentVariables,
    declared_variables: BTreeMap<String, String>,
}

impl DeclarationParser<'_> {
    fn consume_char_if(&mut self, predicate: impl Fn(char) -> bool) -> Option<char> {
        self.remaining_input.next_if(|c| predicate(*c)).inspect(|_| self.position += 1)
    }

    fn parse_name(&mut self) -> Option<String> {
        let first = self.consume_char_if(|c| c.is_ascii_alphabetic() || c == '_')?;
        Some(
            std::iter::once(first)
                .chain(std::iter::from_fn(|| {
                    self.consume_char_if(|c| c.is_ascii_alphanumeric() || c == '_')
                }))
                .collect(),
        )
    }

    /// As in a shell, a variable that is not set is empty.
    fn get_variable(&self, name: &str) -> &str {
        self.declared_variables
            .get(name)
            .or_else(|| self.environment.get(name))
            .map_or("", String::as_str)
    }

    fn parse_value(&mut self) -> Result<String> {
        self.consume_char_if(|c| c == '=');
        // `quote` is the open quote character and its position.
        let mut value = String::new();
        let mut quote = None::<(char, usize)>;
        while let Some(c) = self.consume_char_if(|c| quote.is_some() || !c.is_whitespace()) {
            let char_position = self.position - 1;
            match (c, quote.map(|(quote, _)| quote)) {
                (_, Some(open_quote)) if c == open_quote => quote = None,
                (_, Some('\'')) => value.push(c),
                ('\'' | '"', None) => quote = Some((c, char_position)),
                // Any other backslash is literal, for Windows paths.
                ('\\', open_quote) => {
                    let escaped = self.consume_char_if(|c| {
                        "$\"\\".contains(c)
                            || (open_quote.is_none() && (c == '\'' || c.is_whitespace()))
                    });
                    value.push(escaped.unwrap_or('\\'));
                }
                ('$', _) => match self.parse_reference(char_position)? {
                    Some(name) => value.push_str(self.get_variable(&name)),
                    None => value.push('$'),
                },
                _ => value.push(c),
            }
            if value.len() > MAX_VALUE_BYTES {
                return Err(build_parse_error(char_position, "this value is over 128 KiB"));
            }
        }
        quote.map_or(Ok(value), |(_, position)| {
            Err(build_parse_error(position, "this quote is never closed"))
        })
    }

    /// Parses the variable name after a `$`, if there is one.
    fn parse_reference(&mut self, dollar_position: usize) -> Result<Option<String>> {
        if self.consume_char_if(|c| c == '{').is_none() {
            return Ok(self.parse_name());
        }
        let name = self.parse_name().filter(|_| self.consume_char_if(|c| c == '}').is_some());
        name.map(Some).ok_or_else(|| {
            build_parse_error(dollar_position, "`${` must be followed by a name and `}`")
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn parse_to_assignments(text: &str) -> Result<Vec<String>, String> {
        let declared =
            parse_declarations(text, &EnvironmentVariables::from([("OUT".into(), "o $X".into())]))
                .map_err(|error| error.to_string())?;
        Ok(declared.into_iter().map(|(name, value)| format!("{name}={value}")).collect())
    }

    #[test]
    fn declarations_expand_in_order() {
        assert_eq!(
            parse_to_assignments(r#"A=abc B="$A-suf" C=${B}-end"#).unwrap(),
            ["A=abc", "B=abc-suf", "C=abc-suf-end"]
        );
        assert_eq!(parse_to_assignments(" OUT\tUNSET\nE= ").unwrap(), ["E=", "OUT=o $X", "UNSET="]);
        assert_eq!(
            parse_to_assignments(r#"A='$OUT "x"' B=\$OUT C="\$ \" '$OUT'""#).unwrap(),
            [r#"A=$OUT "x""#, "B=$OUT", r#"C=$ " 'o $X'"#]
        );
        assert_eq!(
            parse_to_assignments(r"A=C:\dir\ x=5$ OUT=$OUT!").unwrap(),
            [r"A=C:\dir x=5$", "OUT=o $X!"]
        );
    }

    #[test]
    fn parse_error_reports_position_and_omits_value() {
        for (text, position) in [
            ("A=1 B='hunter2", 7),
            ("A=文${hunter2", 4),
            ("A=1 2hunter=x", 5),
            ("hunter-2", 7),
            ("=x", 1),
        ] {
            let error = parse_to_assignments(text).unwrap_err();
            assert!(
                error.starts_with(&format!("at character {position}:"))
                    && !error.contains("hunter"),
                "{text}: {error}"
            );
        }
        assert!(
            parse_to_assignments(&format!("A=xx {}", "A=$A$A ".repeat(64)))
                .unwrap_err()
                .contains("128 KiB")
        );
    }

    #[test]
    fn quoted_values_round_trip_and_random_input_does_not_panic() {
        let mut rng = StdRng::seed_from_u64(4);
        let alphabet = ['$', '{', '}', '\\', '"', '\'', ' ', '=', 'A', '文'];
        for _ in 0..5000 {
            let value: String =
                (0..rng.random_range(0..10)).map(|_| *alphabet.choose(&mut rng).unwrap()).collect();
            let double_quoted = value.replace('\\', r"\\").replace('$', r"\$").replace('"', "\\\"");
            let text = format!("A=\"{double_quoted}\" B='{}'", value.replace('\'', r"'\''"));
            assert_eq!(
                parse_to_assignments(&text).unwrap(),
                [format!("A={value}"), format!("B={value}")]
            );
            assert!(
                parse_to_assignments(&value)
                    .err()
                    .is_none_or(|error| error.starts_with("at character"))
            );
        }
    }
}
