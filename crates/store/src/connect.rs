//! Opening the connection pools of each engine.

use std::{path::Path, time::Duration};

use gateway_base::create_private_file;
use gateway_scheduler::Resource;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sqlx::{AnyConnection, AnyPool, Connection, Executor, any::AnyPoolOptions};
use tokio::sync::watch;

use crate::{Result, SqliteFile, Store, StoreError, StorePool, pool::apply_timeout};

const CONNECTION_ACQUIRE_TIMEOUT: Duration = Duration::from_secs(10);
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(2);
/// Lets a heartbeat try another connection within `HEARTBEAT_TIMEOUT` if one connection hangs.
const PRIORITY_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) async fn connect_postgres(url: &str) -> Result<Store> {
    // A pool retries a refused connection until it times out, and then omits the cause.
    apply_timeout(STATEMENT_TIMEOUT, AnyConnection::connect(url)).await?.close().await?;
    let configure_pool = |size| {
        // The pool's own pings have no timeout, so a connection that hangs would keep its slot.
        build_pool_options(size)
            .test_before_acquire(false)
            .before_acquire(|connection, _| Box::pin(ping_connection(connection)))
            .after_release(|connection, _| Box::pin(ping_connection(connection)))
    };
    let pool = configure_pool(8).connect_lazy(url)?;
    let priority_pool = configure_pool(2).acquire_timeout(PRIORITY_TIMEOUT).connect_lazy(url)?;
    let priority_pool =
        StorePool { statement_timeout: PRIORITY_TIMEOUT, ..wrap_pool(priority_pool, None) };
    Ok(Store {
        readers: wrap_pool(pool.clone(), Some(Resource::StoreReads)),
        writer: wrap_pool(pool, Some(Resource::StoreWrites)),
        priority_readers: priority_pool.clone(),
        priority_writer: priority_pool,
        sqlite_file: None,
        heartbeat_stop_signal: watch::Sender::new(()),
    })
}

pub(crate) async fn connect_sqlite(path: &Path) -> Result<Store> {
    create_private_file(path).map_err(StoreError::File)?;
    let url = format!("sqlite:{}", utf8_percent_encode(&path.to_string_lossy(), NON_ALPHANUMERIC));
    let configure_pool = |size, pragma: &'static str| {
        build_pool_options(size).after_connect(move |connection, _| {
            Box::pin(async move {
                // The OS caches the file too, and audit writes would fill each connection's
                // default 2 MB cache.
                connection.execute("PRAGMA cache_size = -256").await?;
                connection.execute(pragma).await.map(drop)
            })
        })
    };
    let readers = configure_pool(4, "").connect_lazy(&url)?;
    let priority_readers = configure_pool(1, "").connect_lazy(&url)?;
    let writer = configure_pool(1, "PRAGMA secure_delete = ON").connect(&url).await?;
    let checkpointer = configure_pool(1, "PRAGMA busy_timeout = 200").connect_lazy(&url)?;

    // Once the file has a table, only a rebuild can enable `auto_vacuum`.
    let page_count: i64 = sqlx::query_scalar("PRAGMA page_count").fetch_one(&writer).await?;
    if page_count == 0 {
        writer.execute("PRAGMA auto_vacuum = INCREMENTAL").await?;
    }
    let path = std::path::absolute(path).map_err(StoreError::File)?;
    Ok(Store {
        readers: wrap_pool(readers, Some(Resource::StoreReads)),
        writer: StorePool {
            is_sqlite_writer: true,
            ..wrap_pool(writer.clone(), Some(Resource::StoreWrites))
        },
        priority_readers: wrap_pool(priority_readers, None),
        // SQLite has one writer, and each user has at most one statement in its queue.
        priority_writer: wrap_pool(writer, None),
        sqlite_file: Some(SqliteFile { path, checkpointer }),
        heartbeat_stop_signal: watch::Sender::new(()),
    })
}

/// An error makes the pool discard the connection.
async fn ping_connection(connection: &mut AnyConnection) -> sqlx::Result<bool> {
    apply_timeout(PING_TIMEOUT, connection.ping()).await.map(|()| true)
}

fn build_pool_options(max_connections: u32) -> AnyPoolOptions {
    AnyPoolOptions::new()
        .max_connections(max_connections)
        .acquire_timeout(CONNECTION_ACQUIRE_TIMEOUT)
}

fn wrap_pool(pool: AnyPool, resource: Option<Resource>) -> StorePool {
    StorePool {
        unlimited: pool,
        resource,
        statement_timeout: STATEMENT_TIMEOUT,
        is_sqlite_writer: false,
    }
}
