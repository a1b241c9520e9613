//! The replica that serves each user.

use std::collections::HashMap;

use gateway_core::UserId;
use gateway_store::{QueryExecutor, Result, Store, get_heartbeat_cutoff};

#[derive(Clone, PartialEq)]
pub struct ReplicaAssignment {
    pub process_id: String,
    pub url: String,
}

pub trait ReplicaQueries: QueryExecutor {
    /// The assignments to replicas that are registered and have a recent heartbeat.
    async fn list_replica_assignments(&self) -> Result<HashMap<UserId, ReplicaAssignment>> {
        let query = sqlx::query_as(
            "SELECT user_id, process_id, url FROM replica_assignments WHERE process_id IN (SELECT id FROM processes WHERE heartbeat_at >= $1)",
        );
        let rows: Vec<(String, String, String)> =
            query.bind(get_heartbeat_cutoff()).fetch_all(self.readers()).await?;
        Ok(rows
            .into_iter()
            .map(|(user, process_id, url)| {
                (user.as_str().into(), ReplicaAssignment { process_id, url })
            })
            .collect())
    }

    /// Assigns `user` to `local_replica`, unless they are assigned to a live replica other than
    /// `unreachable_id`. Returns the resulting assignment.
    async fn claim_replica_assignment(
        &self,
        user: &UserId,
        local_replica: &ReplicaAssignment,
        unreachable_id: &str,
    ) -> Result<ReplicaAssignment> {
        let claim = sqlx::query_as(
            "INSERT INTO replica_assignments VALUES ($1, $2, $3) ON CONFLICT (user_id) DO UPDATE SET process_id = $2, url = $3
             WHERE replica_assignments.process_id = $4 OR replica_assignments.process_id NOT IN (SELECT id FROM processes WHERE heartbeat_at >= $5)
             RETURNING process_id, url",
        );
        let claim = claim
            .bind(user.as_str())
            .bind(&local_replica.process_id)
            .bind(&local_replica.url)
            .bind(unreachable_id)
            .bind(get_heartbeat_cutoff());
        let (process_id, url) = match claim.fetch_optional(self.writer()).await? {
            Some(claimed) => claimed,
            None => {
                let query = sqlx::query_as(
                    "SELECT process_id, url FROM replica_assignments WHERE user_id = $1",
                );
                query.bind(user.as_str()).fetch_one(self.writer()).await?
            }
        };
        Ok(ReplicaAssignment { process_id, url })
    }
}

impl ReplicaQueries for Store {}
