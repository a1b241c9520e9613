//! `gateway key …`

use clap::Subcommand;
use gateway_admin::{AdminService, CreateKeyRequest, CreatedKey, parse_duration_ms};
use gateway_auth::{AccessSnapshot, AdminKeySource, KeyKind};
use gateway_core::UserId;

use super::{
    CommandResult,
    output::{format_timestamp, print_line, print_table},
    with_store,
};
use crate::config::{ConfigSource, LoadScope};

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Create a key for a user, who is created if new, and print it
    Create {
        user: String,
        /// A group of the new user; may be repeated
        #[arg(long = "group", value_name = "GROUP")]
        groups: Vec<String>,
        /// What the key is for
        #[arg(long, default_value = "", hide_default_value = true)]
        name: String,
        /// How long it is valid, such as 90d or 12h [default: until it is revoked]
        #[arg(long, value_name = "SPAN", value_parser = parse_duration_ms)]
        expires: Option<i64>,
    },
    /// List the keys, and the clients that users have allowed by OAuth
    List,
    /// Revoke a key, and every sign-in that used it
    Revoke { key_id: String },
}

pub async fn run_key_command(source: &ConfigSource, command: KeyCommand) -> CommandResult {
    let scope = match command {
        KeyCommand::Create { .. } => LoadScope::WithoutServers,
        KeyCommand::List | KeyCommand::Revoke { .. } => LoadScope::BestEffort,
    };
    with_store(source, scope, async |service| match command {
        KeyCommand::Create { user, groups, name, expires } => {
            let user = service.get_or_create_user(&user, groups).await?;
            let CreatedKey { id, secret } = service
                .create_key(
                    &user,
                    CreateKeyRequest { name, ttl_ms: expires, ..CreateKeyRequest::default() },
                )
                .await?;
            print_line(secret)?;
            eprintln!("Created key {id} for {}. It is shown only this once.", user.name);
            if user.groups.is_empty()
                && !service.settings.auth.groups.is_empty()
                && user.id != UserId::new_admin()
            {
                eprintln!(
                    "warning: {} is in no group, so they may use nothing; \
                     see `gateway user set-groups`.",
                    user.name
                );
            }
            Ok(())
        }
        KeyCommand::List => print_keys(service).await,
        KeyCommand::Revoke { key_id } => {
            // A full key is accepted too. It is not echoed, because it may be another service's
            // secret.
            let id =
                key_id.strip_prefix("gw_").and_then(|key| key.split('_').next()).unwrap_or(&key_id);
            service.revoke_key(id, None).await?;
            eprintln!("Revoked key {id}.");
            Ok(())
        }
    })
    .await
}

async fn print_keys(service: &AdminService) -> anyhow::Result<()> {
    let snapshot = AccessSnapshot::load(&service.store).await?;
    let settings = service.settings.auth.clone();
    let rows = snapshot.keys.iter().filter(|key| key.kind != KeyKind::Browser).map(|key| {
        let user = &snapshot.users[&key.user];
        let format_optional_time =
            |timestamp: Option<i64>| timestamp.map_or("never".into(), format_timestamp);
        let name = if key.kind == KeyKind::Grant {
            format!("OAuth: {}", key.name)
        } else {
            key.name.clone()
        };
        let state = snapshot.get_key_state(key, &settings, AdminKeySource::Unknown).as_str().into();
        [
            key.id.clone(),
            user.name.clone(),
            name,
            user.groups.join(","),
            format_timestamp(key.created_at),
            format_optional_time(key.expires_at),
            format_optional_time(key.last_used_at),
            state,
        ]
    });
    Ok(print_table(
        ["KEY_ID", "USER", "NAME", "GROUPS", "CREATED", "EXPIRES", "LAST_USED", "STATE"],
        rows,
    )?)
}
