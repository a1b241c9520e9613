//! Authorizes a request again if a reload changed the config after its target was resolved.

use std::sync::Arc;

use super::instance::Lease;
use crate::{
    caller::Principal, catalog::Tool, registry::error::RegistryError, server::ServerConfig,
};

impl Lease {
    /// `authorized` is the config under which the caller's view admitted the request.
    pub(crate) fn reauthorize_request(
        &self,
        principal: &Principal,
        authorized: &Arc<ServerConfig>,
        tool: Option<&Tool>,
    ) -> Result<(), RegistryError> {
        let leased = self.instance.server.config.load();
        if Arc::ptr_eq(authorized, &leased)
            || is_still_permitted(principal, authorized, &leased, tool)
        {
            return Ok(());
        }
        Err(RegistryError::AccessChanged)
    }

    /// Like [`Self::redirect_to_predecessor`], unless the rules of the predecessor's config forbid
    /// the request.
    pub(crate) fn redirect_if_permitted(self, principal: &Principal, tool: Option<&Tool>) -> Self {
        let Some(predecessor) = self.find_predecessor() else { return self };
        let authorized = self.instance.server.config.load_full();
        if is_still_permitted(principal, &authorized, &predecessor.server.config.load(), tool) {
            self.redirect_to(&predecessor, tool)
        } else {
            self
        }
    }
}

fn is_still_permitted(
    principal: &Principal,
    authorized: &ServerConfig,
    leased: &ServerConfig,
    tool: Option<&Tool>,
) -> bool {
    let Some(tool) = tool else {
        return authorized.groups == leased.groups
            || principal
                .check_access(leased, |permissions| permissions.has_full_access(&leased.name));
    };
    let get_override = |config: &ServerConfig| config.tools.get(&tool.name)?.read_only;
    // The server's own annotation is unknown where the authorized config overrode it.
    let is_read_only =
        get_override(leased).unwrap_or(tool.read_only && get_override(authorized).is_none());
    leased.is_tool_enabled(&tool.name)
        && (authorized.requires_confirmation(&tool.name)
            || !leased.requires_confirmation(&tool.name))
        && principal.check_access(leased, |permissions| {
            permissions.permits_tool(&leased.name, &tool.name, is_read_only)
        })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        catalog::Catalog,
        permissions::{Membership, Permissions},
    };

    fn build_server(settings: Value, group: Value) -> ServerConfig {
        let groups = serde_json::from_value(json!({ "staff": group })).unwrap();
        let spec = serde_json::from_value(settings).unwrap();
        ServerConfig { groups: Some(groups), ..ServerConfig::from_spec("db", spec) }
    }

    #[test]
    fn request_after_reload_is_authorized_by_new_rules() {
        let allow_all = json!({ "allow": ["*"] });
        let old = build_server(json!({}), allow_all.clone());
        let membership = Membership { groups: vec!["staff".into()], is_oidc_user: false };
        let principal = Principal::new("ada".into(), "ada", "key", Permissions::default())
            .with_membership(membership, old.groups.as_ref().unwrap());
        let tools = json!({ "tools": [{ "name": "drop", "inputSchema": { "type": "object" } }] });
        let tool = Catalog::parse(tools.to_string()).unwrap().tools[0].clone();
        for (settings, group, expected_for_tool, expected_for_other) in [
            (json!({ "command": "other" }), allow_all.clone(), true, true),
            (json!({}), json!({ "allow": ["*"], "deny": ["files/*"] }), true, true),
            (json!({}), json!({ "allow": ["*"], "deny": ["db/drop"] }), false, false),
            (json!({}), json!({ "allow": ["*"], "read_only": true }), false, false),
            (json!({ "exclude_tools": ["drop"] }), allow_all.clone(), false, true),
            (json!({ "exclude_tools": ["DROP"] }), allow_all.clone(), false, true),
            (json!({ "confirm": ["drop"] }), allow_all.clone(), false, true),
        ] {
            let new = build_server(settings, group);
            assert_eq!(is_still_permitted(&principal, &old, &new, Some(&tool)), expected_for_tool);
            assert_eq!(is_still_permitted(&principal, &old, &new, None), expected_for_other);
        }
    }
}
