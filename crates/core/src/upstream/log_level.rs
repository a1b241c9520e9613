//! The log level of a legacy session, which all its callers share.

use std::time::Duration;

use gateway_protocol::{LogLevel, RawJson, RawObject};
use tokio::{sync::Mutex, time::timeout};

use super::rpc_client::RpcClient;

const SET_LOG_LEVEL_TIMEOUT: Duration = Duration::from_secs(3);

/// The most verbose level that any caller has requested. The router filters for each caller.
#[derive(Default)]
pub(super) struct SessionLogLevel(Mutex<Option<LogLevel>>);

impl SessionLogLevel {
    pub async fn increase_verbosity(&self, client: &RpcClient, requested_level: LogLevel) {
        if !client.supports_logging || client.protocol_version.is_modern() {
            return;
        }
        // A level above `info` would suppress messages for the callers that have set none.
        let new_level = requested_level.min(LogLevel::Info);
        let mut current_level = self.0.lock().await;
        if current_level.is_none_or(|level| level > new_level) {
            let params = RawObject::new().with_member("level", RawJson::from_value(&new_level));
            let _ = timeout(SET_LOG_LEVEL_TIMEOUT, client.send_request("logging/setLevel", params))
                .await;
            *current_level = Some(new_level);
        }
    }
}
