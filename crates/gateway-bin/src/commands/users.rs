//! `gateway user …` and `forget`

use anyhow::Context;
use clap::Subcommand;
use gateway_advisor::SearchFeedbackQueries;
use gateway_auth::UserQueries;
use gateway_core::audit::AuditOutcome;
use gateway_store::Store;

use super::{
    CommandResult,
    output::{format_count, format_timestamp, print_table},
    with_store,
};
use crate::config::{ConfigSource, LoadScope};

#[derive(Subcommand)]
pub enum UserCommand {
    /// List the users
    List,
    /// Replace a user's groups, for all their keys
    SetGroups { user: String, groups: Vec<String> },
    /// Let a user who has keys sign in by OIDC as the same user
    Link {
        user: String,
        /// The provider's `sub` for this person
        subject: String,
    },
    /// Disable a user, and stop their tasks and servers
    Disable { user: String },
    /// Enable a disabled user
    Enable { user: String },
    /// Disable a user, and erase their keys, credentials, tasks and directories
    Purge { user: String },
}

pub async fn run_user_command(source: &ConfigSource, command: UserCommand) -> CommandResult {
    let scope = match command {
        UserCommand::List | UserCommand::Disable { .. } => LoadScope::BestEffort,
        _ => LoadScope::WithoutServers,
    };
    with_store(source, scope, async |service| {
        match command {
            UserCommand::List => {
                let rows = service.store.list_users().await?.into_iter().map(|user| {
                    let subject = user
                        .oidc_subject
                        .as_deref()
                        .and_then(|subject| subject.split_once(' '))
                        .map_or("", |(_, subject)| subject)
                        .into();
                    let state = user
                        .disabled_at
                        .map_or("active".into(), |timestamp| format!("disabled {}", format_timestamp(timestamp)));
                    [user.name, user.id.as_str().into(), user.groups.join(","), subject, state]
                });
                print_table(["USER", "ID", "GROUPS", "OIDC_SUBJECT", "STATE"], rows)?;
            }
            UserCommand::SetGroups { user, groups } => {
                let groups = service.set_groups(&user, groups).await?;
                eprintln!(
                    "The groups of {user} are now: {}",
                    if groups.is_empty() { "none".into() } else { groups.join(", ") }
                );
            }
            UserCommand::Link { user, subject } => {
                service.link_oidc_subject(&user, &subject).await?;
                eprintln!(
                    "Linked {user}. Their keys now lapse unless they sign in by OIDC, \
                     which also sets their groups."
                );
            }
            UserCommand::Disable { user } => {
                eprintln!("Disabled {}.", service.set_user_disabled(&user, true).await?.name)
            }
            UserCommand::Enable { user } => {
                eprintln!("Enabled {}.", service.set_user_disabled(&user, false).await?.name)
            }
            UserCommand::Purge { user } => {
                service.purge_user(&user).await?;
                erase_deleted_data(&service.store).await?;
                eprintln!(
                    "Erased the data of {user}, who stays disabled. The audit log and the recorded \
                     tool definitions remain, including those that only this user's catalogs listed."
                );
            }
        }
        Ok(())
    })
    .await
}

pub async fn run_forget_command(source: &ConfigSource, name: Option<String>) -> CommandResult {
    with_store(source, LoadScope::WithoutServers, async |service| {
        let user = match &name {
            Some(name) => Some(service.get_user(name).await?.id),
            None => None,
        };
        let tool_count = service.store.delete_search_feedback(user.as_ref()).await?;
        eprintln!("Forgot what was learnt about {}.", format_count(tool_count as usize, "tool"));
        service
            .record_audit_entry(
                gateway_core::audit::AuditEntry::new("search.forget", AuditOutcome::Ok)
                    .with_target(name.unwrap_or_default()),
            )
            .await?;
        erase_deleted_data(&service.store).await
    })
    .await
}

async fn erase_deleted_data(store: &Store) -> anyhow::Result<()> {
    store.erase_deleted_data().await.context(
        "the data is deleted, but may still be readable in the store's files, \
         so run this command again later",
    )
}
