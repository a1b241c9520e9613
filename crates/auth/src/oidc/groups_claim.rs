//! Parsing of the groups claim.
//!
//! Unknown groups must not be treated as no groups, or the user would evade their `deny` rules.

use serde_json::Value;

/// Why the user's groups cannot be determined. Each variant has the name of the groups claim.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum GroupsClaimError {
    #[error(
        "the provider omitted the claim `{0}` (a groups overage or a distributed claim). \
         The operator can have it send only the groups that are assigned to this application, \
         or set `oidc.groups_claim` to a claim that is complete, such as app roles"
    )]
    Omitted(String),
    #[error(
        "the claim `{0}` is neither a string nor an array of strings. \
         The operator can correct `oidc.groups_claim`, or the provider's mapping"
    )]
    WrongType(String),
}

/// An absent claim means no groups, since most providers omit an empty list.
pub fn parse_groups<'a>(claims: &'a Value, name: &str) -> Result<Vec<&'a str>, GroupsClaimError> {
    if is_claim_omitted(claims, name) {
        return Err(GroupsClaimError::Omitted(name.into()));
    }
    let values = match &claims[name] {
        Value::Null => &[],
        Value::Array(values) => values.as_slice(),
        value => std::slice::from_ref(value),
    };
    let groups: Option<Vec<_>> = values.iter().map(Value::as_str).collect();
    groups.ok_or_else(|| GroupsClaimError::WrongType(name.into()))
}

pub fn is_claim_omitted(claims: &Value, name: &str) -> bool {
    let is_distributed = |name: &str| !claims["_claim_names"][name].is_null();
    let has_overage =
        is_distributed("groups") || claims["hasgroups"] == true || claims["hasgroups"] == "true";
    match name {
        "groups" => has_overage,
        // Entra can emit groups as roles, and reports their overage under `groups` all the same.
        "roles" if claims[name].is_null() => has_overage || is_distributed(name),
        _ => is_distributed(name),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn overage_affects_only_configured_groups_claim() {
        let overage = json!({ "_claim_names": { "groups": "src1" } });
        assert_eq!(parse_groups(&overage, "teams"), Ok(vec![]));
        assert_eq!(parse_groups(&overage, "roles"), Err(GroupsClaimError::Omitted("roles".into())));
        let with_app_roles = json!({ "hasgroups": true, "roles": ["staff"] });
        assert_eq!(parse_groups(&with_app_roles, "roles"), Ok(vec!["staff"]));
        let distributed = json!({ "_claim_names": { "teams": "src1" }, "groups": "staff" });
        assert_eq!(parse_groups(&distributed, "groups"), Ok(vec!["staff"]));
        assert_eq!(
            parse_groups(&distributed, "teams"),
            Err(GroupsClaimError::Omitted("teams".into()))
        );
    }
}
