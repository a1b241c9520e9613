//! Connection pools in which users take turns, and in which every statement has a timeout.

use std::{
    fmt, io,
    ops::{Deref, DerefMut},
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt, TryFutureExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use gateway_scheduler::{Permit, Resource, acquire_permit};
use sqlx::{
    Any, AnyConnection, AnyPool, Either, Execute, Executor, SqlStr, Transaction,
    any::{AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo},
    pool::PoolConnection,
};
use tokio::time::{Instant, sleep, timeout};

/// After a longer write, its user pauses for as long as it took. Other processes poll for SQLite's
/// lock, and would starve between back-to-back writes.
const MAX_WRITE_WITHOUT_PAUSE: Duration = Duration::from_millis(20);

type StatementOutput = Either<AnyQueryResult, AnyRow>;

#[derive(Clone, Debug)]
pub struct StorePool {
    /// For maintenance that may take any time, such as migrations and exports.
    pub(crate) unlimited: AnyPool,
    /// What the current user must hold to take a connection.
    pub(crate) resource: Option<Resource>,
    pub(crate) statement_timeout: Duration,
    pub(crate) is_sqlite_writer: bool,
}

impl StorePool {
    pub async fn acquire(&self) -> sqlx::Result<StoreConnection> {
        let permit = self.acquire_user_permit().await;
        let connection = self.unlimited.acquire().await?;
        Ok(self.wrap_connection(Either::Left(connection), permit))
    }

    pub async fn begin(&self) -> sqlx::Result<StoreTransaction> {
        let permit = self.acquire_user_permit().await;
        let connection = self.unlimited.acquire().await?;
        let begin = Transaction::begin(connection, None);
        let transaction = apply_timeout(self.statement_timeout, begin).await?;
        Ok(StoreTransaction(self.wrap_connection(Either::Right(transaction), permit)))
    }

    async fn acquire_user_permit(&self) -> Option<Permit> {
        acquire_permit(self.resource?).await
    }

    fn wrap_connection(&self, inner: InnerConnection, permit: Option<Permit>) -> StoreConnection {
        let write_started_at = self.is_sqlite_writer.then(Instant::now);
        let permit = UserPermit { permit, write_started_at };
        StoreConnection { inner, statement_timeout: self.statement_timeout, _permit: permit }
    }
}

type InnerConnection = Either<PoolConnection<Any>, Transaction<'static, Any>>;

pub struct StoreConnection {
    inner: InnerConnection,
    statement_timeout: Duration,
    _permit: UserPermit,
}

impl StoreConnection {
    fn get_raw_connection(&mut self) -> &mut AnyConnection {
        self.inner.as_mut().either(DerefMut::deref_mut, DerefMut::deref_mut)
    }
}

impl fmt::Debug for StoreConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("StoreConnection")
    }
}

/// Rolls back if it is dropped before [`Self::commit`].
pub struct StoreTransaction(StoreConnection);

impl StoreTransaction {
    pub async fn commit(self) -> sqlx::Result<()> {
        let StoreConnection { inner, statement_timeout, _permit } = self.0;
        apply_timeout(statement_timeout, inner.unwrap_right().commit()).await
    }
}

impl Deref for StoreTransaction {
    type Target = StoreConnection;

    fn deref(&self) -> &StoreConnection {
        &self.0
    }
}

impl DerefMut for StoreTransaction {
    fn deref_mut(&mut self) -> &mut StoreConnection {
        &mut self.0
    }
}

struct UserPermit {
    permit: Option<Permit>,
    write_started_at: Option<Instant>,
}

impl Drop for UserPermit {
    fn drop(&mut self) {
        if let Some(duration) = self.write_started_at.map(|started_at| started_at.elapsed())
            && duration > MAX_WRITE_WITHOUT_PAUSE
            && let Some(permit) = self.permit.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move {
                sleep(duration.min(Duration::from_secs(1))).await;
                drop(permit);
            });
        }
    }
}

pub(crate) async fn apply_timeout<T>(
    limit: Duration,
    operation: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<T> {
    timeout(limit, operation).await.unwrap_or_else(|_| {
        let message = format!("the statement did not complete within {} s", limit.as_secs());
        Err(io::Error::new(io::ErrorKind::TimedOut, message).into())
    })
}

/// Buffers the output, so that a slow consumer cannot hold the connection.
fn to_output_stream<'e>(
    outputs: impl Future<Output = sqlx::Result<Vec<StatementOutput>>> + Send + 'e,
) -> BoxStream<'e, sqlx::Result<StatementOutput>> {
    outputs.map_ok(|outputs| stream::iter(outputs).map(Ok)).try_flatten_stream().boxed()
}

impl<'c> Executor<'c> for &'c mut StoreConnection {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<StatementOutput>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Any>,
    {
        let limit = self.statement_timeout;
        let outputs = self.get_raw_connection().fetch_many(query).try_collect();
        to_output_stream(apply_timeout(limit, outputs))
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, sqlx::Result<Option<AnyRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Any>,
    {
        let limit = self.statement_timeout;
        apply_timeout(limit, self.get_raw_connection().fetch_optional(query)).boxed()
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [AnyTypeInfo],
    ) -> BoxFuture<'e, sqlx::Result<AnyStatement>>
    where
        'c: 'e,
    {
        let limit = self.statement_timeout;
        apply_timeout(limit, self.get_raw_connection().prepare_with(sql, parameters)).boxed()
    }
}

impl<'c> Executor<'c> for &'c StorePool {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<StatementOutput>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Any>,
    {
        to_output_stream(async move { self.acquire().await?.fetch_many(query).try_collect().await })
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, sqlx::Result<Option<AnyRow>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, Any>,
    {
        Box::pin(async move { self.acquire().await?.fetch_optional(query).await })
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [AnyTypeInfo],
    ) -> BoxFuture<'e, sqlx::Result<AnyStatement>>
    where
        'c: 'e,
    {
        Box::pin(async move { self.acquire().await?.prepare_with(sql, parameters).await })
    }
}
