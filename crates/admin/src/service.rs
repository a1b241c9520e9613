//! The management operations that the command line and the pages share. Each one is audited.

use std::{collections::HashSet, net::IpAddr, sync::Arc, time::Duration};

use gateway_async_bridge::AsyncBridge;
use gateway_auth::{KeyKind, KeyQueries, KeyRecord, UserQueries, UserRecord, generate_key_secret};
use gateway_base::{compute_sha256_hex, generate_random_hex, run_blocking, time::get_unix_time_ms};
use gateway_core::{
    UserId,
    audit::{AuditEntry, AuditLog, AuditOutcome, AuditPartition},
    caller::Principal,
    registry::{KnownToolQueries, remove_user_directories},
};
use gateway_store::Store;

use crate::{
    error::AdminError,
    node_status::list_node_statuses,
    server_commands::{ServerCommand, enqueue_server_command},
    settings::AdminSettings,
};

type Result<T> = std::result::Result<T, AdminError>;

/// Applies to the keys that users create for themselves.
const MAX_KEYS_PER_USER: usize = 100;
/// An instance leaves the node status when it is told to stop, and is killed 4 s later.
const PROCESS_EXIT_DELAY: Duration = Duration::from_secs(5);
const INSTANCE_STOP_TIMEOUT: Duration = Duration::from_secs(15);
const INSTANCE_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Runs operations for one actor. The adapter checks that the actor is an admin where required.
pub struct AdminService {
    pub store: Store,
    pub audit: Arc<AuditLog>,
    pub settings: Arc<AdminSettings>,
    pub actor: Actor,
}

pub enum Actor {
    CommandLine,
    User { principal: Arc<Principal>, address: IpAddr },
}

#[derive(Default)]
pub struct CreateKeyRequest {
    pub name: String,
    pub ttl_ms: Option<i64>,
    /// See [`KeyRecord::parent`].
    pub parent: String,
}

pub struct CreatedKey {
    pub id: String,
    pub secret: String,
}

impl AdminService {
    /// Returns after `entry` is stored.
    pub async fn record_audit_entry(&self, entry: AuditEntry<'_>) -> Result<()> {
        match &self.actor {
            Actor::User { principal, address } => {
                let partition = if principal.permissions.is_admin() {
                    AuditPartition::Operator
                } else {
                    AuditPartition::User(&principal.user)
                };
                self.audit.record_entry(partition, &entry.with_actor(principal, Some(*address)));
            }
            Actor::CommandLine => {
                let account = ["SUDO_USER", "USER", "USERNAME"]
                    .into_iter()
                    .find_map(|name| std::env::var(name).ok());
                let suffix = account.map_or_default(|account| format!(" ({account})"));
                let client = format!("command line{suffix}").into();
                let entry = AuditEntry { user: UserId::ADMIN.into(), client, ..entry };
                self.audit.record_entry(AuditPartition::Operator, &entry);
            }
        }
        self.audit.flush().await.map(drop).map_err(AdminError::AuditWrite)
    }

    async fn record_success(&self, event: &str, target: &str, detail: &str) -> Result<()> {
        let entry = AuditEntry::new(event, AuditOutcome::Ok);
        self.record_audit_entry(entry.with_target(target).with_detail(detail)).await
    }

    pub async fn get_user(&self, name: &str) -> Result<UserRecord> {
        let user = self.store.find_user_by_name(name).await?;
        user.ok_or_else(|| AdminError::UnknownUser(name.into()))
    }

    /// Creates the user with `groups` if `name` is new.
    pub async fn get_or_create_user(&self, name: &str, groups: Vec<String>) -> Result<UserRecord> {
        let is_allowed =
            |character: char| character.is_alphanumeric() || "._-@+".contains(character);
        if !(1..=128).contains(&name.len()) || !name.chars().all(is_allowed) {
            return Err(AdminError::InvalidUserName);
        }
        let groups = self.validate_groups(name, groups)?;
        if self.store.add_user(name, &groups, None).await? {
            self.record_success("user.create", name, &groups.join(", ")).await?;
        }
        let user = self.get_user(name).await?;
        if !groups.is_empty() && groups != user.groups {
            return Err(AdminError::GroupMismatch(name.into()));
        }
        Ok(user)
    }

    pub async fn create_key(
        &self,
        user: &UserRecord,
        request: CreateKeyRequest,
    ) -> Result<CreatedKey> {
        if user.disabled_at.is_some() {
            return Err(AdminError::UserDisabled(user.name.clone()));
        }
        let credential_cutoff = self.authorize_key_creation(user, &request.parent)?;
        let id = generate_random_hex::<6>();
        let secret = generate_key_secret(&id);
        let record = KeyRecord {
            sha256: compute_sha256_hex(&secret),
            parent: request.parent,
            expires_at: request.ttl_ms.map(|ttl_ms| get_unix_time_ms().saturating_add(ttl_ms)),
            credential_cutoff,
            ..KeyRecord::new(id.clone(), user.id.clone(), KeyKind::Api, &request.name)
        };
        if !self.store.add_key(&record).await? {
            return Err(AdminError::KeyIdCollision);
        }
        self.record_success("key.create", &id, &format!("for {}", user.name)).await?;
        Ok(CreatedKey { id, secret })
    }

    /// Creates a key for the actor, within the per-user limit.
    pub async fn create_own_key(&self, request: CreateKeyRequest) -> Result<CreatedKey> {
        let principal = self.get_principal()?;
        let counts_toward_limit = |key: &&KeyRecord| {
            key.user == principal.user && key.kind == KeyKind::Api && key.revoked_at.is_none()
        };
        if self.store.list_keys().await?.iter().filter(counts_toward_limit).count()
            >= MAX_KEYS_PER_USER
        {
            return Err(AdminError::KeyLimitReached(MAX_KEYS_PER_USER));
        }
        self.create_key(&self.get_user(&principal.name).await?, request).await
    }

    /// Returns the new key's [`KeyRecord::credential_cutoff`].
    fn authorize_key_creation(&self, owner: &UserRecord, parent: &str) -> Result<i64> {
        // The command line already has access to the store and the secret key.
        let Actor::User { principal, .. } = &self.actor else { return Ok(0) };
        if principal.user == owner.id {
            // A key with a parent inherits the cutoff, and is confirmed with that parent.
            return Ok(if parent.is_empty() { principal.credential_cutoff } else { 0 });
        }
        if owner.id == UserId::new_admin() {
            return Err(AdminError::AdminKeyForbidden);
        }
        Ok(get_unix_time_ms())
    }

    /// Lets the actor's key `id` use every per-user credential that the actor can use.
    pub async fn confirm_key(&self, id: &str) -> Result<()> {
        let principal = self.get_principal()?;
        if !self
            .store
            .lower_credential_cutoff(id, &principal.user, principal.credential_cutoff)
            .await?
        {
            return Err(AdminError::KeyNotConfirmable);
        }
        self.record_success("key.confirm", id, "").await
    }

    /// If `owner` is set, the key must belong to that user.
    pub async fn revoke_key(&self, id: &str, owner: Option<&UserId>) -> Result<()> {
        let key = self.store.get_key(id).await?.ok_or(AdminError::UnknownKey)?;
        if owner.is_some_and(|owner| key.user != *owner) {
            return Err(AdminError::UnknownKey);
        }
        self.store.revoke_key(id).await?;
        self.record_success("key.revoke", id, "").await
    }

    /// Returns `groups`, sorted and deduplicated.
    pub async fn set_groups(&self, name: &str, groups: Vec<String>) -> Result<Vec<String>> {
        let groups = self.validate_groups(name, groups)?;
        let user = self.get_user(name).await?;
        if user.oidc_subject.is_some() {
            return Err(AdminError::GroupsManagedByOidc(name.into()));
        }
        self.store.set_groups(&user.id, &groups).await?;
        self.record_success("user.set_groups", &user.name, &groups.join(", ")).await?;
        Ok(groups)
    }

    pub async fn link_oidc_subject(&self, name: &str, subject: &str) -> Result<()> {
        let user = self.get_non_admin_user(name).await?;
        let oidc = self.settings.auth.oidc.as_ref().ok_or(AdminError::OidcNotConfigured)?;
        let subject = oidc.qualify_subject(subject);
        if let Some(linked_user) = self.store.find_user_by_subject(&subject).await?
            && linked_user.id != user.id
        {
            return Err(AdminError::SubjectInUse(linked_user.name));
        }
        self.store.link_subject(&user.id, &subject).await?;
        self.record_success("user.link", &user.name, &subject).await
    }

    pub async fn set_user_disabled(&self, name: &str, is_disabled: bool) -> Result<UserRecord> {
        let user = self.get_non_admin_user(name).await?;
        self.store.set_user_disabled(&user.id, is_disabled).await?;
        let event = if is_disabled { "user.disable" } else { "user.enable" };
        self.record_success(event, &user.name, "").await?;
        Ok(user)
    }

    pub async fn purge_user(&self, name: &str) -> Result<()> {
        let user = self.set_user_disabled(name, true).await?;
        // A running process would write its files again.
        tokio::time::timeout(INSTANCE_STOP_TIMEOUT, self.wait_for_instances_to_stop(&user.id))
            .await
            .map_err(|_| AdminError::InstanceStopTimeout)??;
        self.store.purge_user(user.id.as_str()).await?;
        let settings = self.settings.clone();
        run_blocking(move || remove_user_directories(&settings.process, &user.id))
            .await
            .map_err(AdminError::RemoveDirectories)?;
        self.record_success("user.purge", &user.name, "").await
    }

    async fn wait_for_instances_to_stop(&self, user: &UserId) -> Result<()> {
        let mut exit_delay = Duration::ZERO;
        loop {
            let nodes = list_node_statuses(&self.store).await?;
            let servers = nodes.iter().flat_map(|node| &node.servers);
            let mut instances = servers.flat_map(|server| &server.instances);
            if instances.all(|instance| instance.user.as_deref() != Some(user.as_str())) {
                tokio::time::sleep(exit_delay).await;
                return Ok(());
            }
            exit_delay = PROCESS_EXIT_DELAY;
            tokio::time::sleep(INSTANCE_POLL_INTERVAL).await;
        }
    }

    pub async fn approve_tool_changes(&self, server: &str, digests: &[String]) -> Result<()> {
        let changes = self.store.list_tool_changes().await?;
        let digest_set: HashSet<_> = digests.iter().collect();
        let tool_names: Vec<_> = changes
            .iter()
            .filter(|change| change.server == server && digest_set.contains(&change.current.digest))
            .map(|change| &*change.current.name)
            .collect();
        self.store.approve_tools(server, digests).await?;
        let entry = AuditEntry {
            server: server.into(),
            ..AuditEntry::new("tools.approve", AuditOutcome::Ok)
        };
        self.record_audit_entry(entry.with_detail(format!("{:.2000}", tool_names.join(", ")))).await
    }

    /// Every gateway process on the store applies `command` at its next poll.
    pub async fn send_server_command(&self, server: &str, command: ServerCommand) -> Result<()> {
        self.require_enabled_server(server)?;
        enqueue_server_command(&self.store, server, command).await?;
        let event = format!("server.{}", command.as_str());
        let entry =
            AuditEntry { server: server.into(), ..AuditEntry::new(&event, AuditOutcome::Ok) };
        self.record_audit_entry(entry).await
    }

    pub fn require_enabled_server(&self, name: &str) -> Result<()> {
        let is_enabled = self.settings.servers.get(name).is_some_and(|server| server.enabled);
        if is_enabled { Ok(()) } else { Err(AdminError::UnknownServer) }
    }

    pub async fn cancel_task(
        &self,
        bridge: &AsyncBridge,
        user: &UserId,
        task_id: &str,
    ) -> Result<()> {
        if !bridge.cancel_task_by_id(user, task_id).await? {
            return Err(AdminError::TaskNotRunning);
        }
        let task = format!("{task_id:.32}").into();
        self.record_audit_entry(AuditEntry {
            task,
            ..AuditEntry::new("task.cancel", AuditOutcome::Ok)
        })
        .await
    }

    fn get_principal(&self) -> Result<&Principal> {
        match &self.actor {
            Actor::User { principal, .. } => Ok(principal),
            Actor::CommandLine => Err(AdminError::NotSignedIn),
        }
    }

    async fn get_non_admin_user(&self, name: &str) -> Result<UserRecord> {
        let user = self.get_user(name).await?;
        if user.id == UserId::new_admin() {
            return Err(AdminError::AdminUserProtected);
        }
        Ok(user)
    }

    fn validate_groups(&self, user_name: &str, mut groups: Vec<String>) -> Result<Vec<String>> {
        if !groups.is_empty() && user_name.eq_ignore_ascii_case(UserId::ADMIN) {
            return Err(AdminError::GroupsForAdminUser);
        }
        if let Some(group) =
            groups.iter().find(|group| !self.settings.auth.groups.contains_key(*group))
        {
            return Err(AdminError::UnknownGroup(group.clone()));
        }
        groups.sort();
        groups.dedup();
        Ok(groups)
    }
}
