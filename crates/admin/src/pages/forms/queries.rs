//! The form submissions that were processed, so that no process handles one a second time.

use gateway_core::UserId;
use gateway_store::{QueryExecutor, Result, Store};

/// A submission with this many newer ones of its user counts as processed, so its row can be
/// deleted.
const MAX_NEWER_SUBMISSIONS: i64 = 1000;

pub struct FormSubmission {
    pub user: UserId,
    pub digest: String,
    /// When the form was rendered.
    pub issued_at: i64,
}

pub trait FormSubmissionQueries: QueryExecutor {
    /// Returns `true` for at most one call with this `submission`, across all processes.
    async fn claim_form_submission(&self, submission: &FormSubmission) -> Result<bool> {
        let mut transaction = self.writer().begin().await?;
        let inserted = sqlx::query(
            "INSERT INTO form_submissions SELECT $1, $2, $3
             WHERE (SELECT COUNT(*) FROM form_submissions WHERE user_id = $1 AND issued_at >= $3) < $4
             ON CONFLICT DO NOTHING",
        )
        .bind(submission.user.as_str())
        .bind(&submission.digest)
        .bind(submission.issued_at)
        .bind(MAX_NEWER_SUBMISSIONS)
        .execute(&mut *transaction)
        .await?;
        // Twice the limit is retained, so that releasing recent claims cannot re-admit a deleted
        // one.
        sqlx::query(
            "DELETE FROM form_submissions WHERE user_id = $1 AND issued_at <
             (SELECT issued_at FROM form_submissions WHERE user_id = $1
              ORDER BY issued_at DESC LIMIT 1 OFFSET $2)",
        )
        .bind(submission.user.as_str())
        .bind(2 * MAX_NEWER_SUBMISSIONS)
        .execute(&mut *transaction)
        .await?;
        transaction.commit().await?;
        Ok(inserted.rows_affected() > 0)
    }

    /// Allows a retry of a `submission` that had no effect.
    async fn release_form_submission(&self, submission: &FormSubmission) -> Result<()> {
        sqlx::query("DELETE FROM form_submissions WHERE user_id = $1 AND digest = $2")
            .bind(submission.user.as_str())
            .bind(&submission.digest)
            .execute(self.writer())
            .await?;
        Ok(())
    }
}

impl FormSubmissionQueries for Store {}
