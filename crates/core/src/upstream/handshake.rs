//! Opens a transport and negotiates the protocol version.
//!
//! A legacy server may respond to the `server/discover` probe with an error, ignore it, or exit.
//! Each case falls back to `initialize`. A server that supports both protocols may have tools that
//! work in only one, so `prefers_legacy` selects the protocol of the client that starts it.

use std::{pin::pin, sync::Arc, time::Duration};

use gateway_base::time::Millis;
use gateway_protocol::{
    ProtocolVersion, RawObject, build_implementation_info,
    call::{CallError, EventSender},
    meta,
};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{
    ConnectionState, Connector, OpenError, StartOptions, error::read_stderr_tail,
    rpc_client::RpcClient,
};
use crate::{
    server::{HttpTransport, ProtocolSetting, ServerFailure},
    stderr::sanitize_for_log,
};

/// After this time the other request is sent too, although the server may only be slow to start.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum ProtocolMode {
    Legacy,
    Modern,
}

impl From<ProtocolVersion> for ProtocolMode {
    fn from(version: ProtocolVersion) -> Self {
        if version.is_modern() { Self::Modern } else { Self::Legacy }
    }
}

/// The protocol of a server's last handshake. A legacy server is not probed again.
#[derive(Default)]
pub struct DetectedProtocol(Mutex<Option<ProtocolMode>>);

impl DetectedProtocol {
    pub fn is_modern(&self) -> bool {
        *self.0.lock() == Some(ProtocolMode::Modern)
    }

    pub fn set_if_unknown(&self, version: ProtocolVersion) {
        self.0.lock().get_or_insert(version.into());
    }

    fn is_legacy(&self) -> bool {
        *self.0.lock() == Some(ProtocolMode::Legacy)
    }

    fn set(&self, mode: Option<ProtocolMode>) {
        *self.0.lock() = mode;
    }
}

/// The requests that are tried on one transport.
#[derive(Clone, Copy)]
enum HandshakeStrategy {
    LegacyOnly,
    ModernOnly,
    LegacyFirst,
    ModernFirst,
}

pub(super) struct Handshake {
    pub client: RpcClient,
    pub state: Arc<ConnectionState>,
    pub initialize_result: RawObject,
}

type HandshakeResult = Result<(ProtocolVersion, RawObject), CallError>;

pub(super) fn get_server_capability(
    initialize_result: &RawObject,
    name: &str,
) -> Option<RawObject> {
    initialize_result.get_object("capabilities")?.get_object(name)
}

/// Tries each strategy on a new transport, since a failed handshake may have ended the process.
pub(super) async fn open_and_negotiate(
    connector: &dyn Connector,
    options: &StartOptions,
    detected_protocol: &DetectedProtocol,
    timeout: Millis,
    abort_token: &CancellationToken,
    notification_sender: EventSender,
) -> Result<Handshake, OpenError> {
    let deadline = Instant::now() + timeout.get();
    let was_legacy = detected_protocol.is_legacy();
    let mut last_failure = ServerFailure::default();
    for strategy in select_strategies(options, was_legacy) {
        let server = options.server.clone();
        let state = ConnectionState::new(server.clone(), notification_sender.clone());
        let transport = connector.open_transport(options, state.clone()).await;
        let transport = transport.map_err(|cause| OpenError::Failed(cause.into()))?;
        let mut client =
            RpcClient::new(transport, server, state.router.clone(), state.close_token.clone());

        let handshake = timeout_at(deadline, perform_handshake(&client, *strategy));
        let result = abort_token.run_until_cancelled(handshake).await;
        if let Some(Ok(Ok((version, initialize_result)))) = result {
            if !options.prefers_legacy {
                detected_protocol.set(Some(version.into()));
            }
            client.protocol_version = version;
            client.supports_logging =
                get_server_capability(&initialize_result, "logging").is_some();
            return Ok(Handshake { client, state, initialize_result });
        }

        let exit_failure = state.get_failure().cloned();
        client.transport.close().await;
        let stderr_tail = read_stderr_tail(&options.stderr);
        match result {
            Some(Ok(Err(error))) => {
                let cause = sanitize_for_log(&options.server, error.get_cause().as_bytes());
                last_failure = exit_failure.unwrap_or(ServerFailure { cause, stderr_tail });
            }
            Some(_) => {
                // The first request may have hung the server, so the next start tries the other.
                let was_probed_first = !was_legacy && !options.prefers_legacy;
                detected_protocol.set(was_probed_first.then_some(ProtocolMode::Legacy));
                return Err(OpenError::TimedOut { timeout, stderr_tail });
            }
            None => return Err(OpenError::Stopped),
        }
    }
    Err(OpenError::Failed(last_failure))
}

fn select_strategies(options: &StartOptions, was_legacy: bool) -> &'static [HandshakeStrategy] {
    use HandshakeStrategy::*;
    let is_sse = options.server.as_http().is_some_and(|http| http.transport == HttpTransport::Sse);
    match if is_sse { ProtocolSetting::Legacy } else { options.server.protocol } {
        ProtocolSetting::Auto if options.prefers_legacy => &[LegacyFirst, ModernOnly],
        ProtocolSetting::Auto if was_legacy => &[LegacyOnly, ModernFirst],
        ProtocolSetting::Auto => &[ModernFirst, LegacyOnly],
        ProtocolSetting::Legacy if options.prefers_legacy => &[LegacyFirst],
        ProtocolSetting::Legacy => &[LegacyOnly],
        ProtocolSetting::Modern => &[ModernOnly],
    }
}

async fn perform_handshake(client: &RpcClient, strategy: HandshakeStrategy) -> HandshakeResult {
    match strategy {
        HandshakeStrategy::LegacyOnly => initialize_session(client).await,
        HandshakeStrategy::ModernOnly => discover_server(client).await,
        HandshakeStrategy::ModernFirst => perform_modern_first_handshake(client).await,
        HandshakeStrategy::LegacyFirst => {
            match timeout(PROBE_TIMEOUT, initialize_session(client)).await {
                Ok(Ok(negotiated)) => Ok(negotiated),
                _ => discover_server(client).await,
            }
        }
    }
}

async fn perform_modern_first_handshake(client: &RpcClient) -> HandshakeResult {
    let mut probe = pin!(discover_server(client));
    match timeout(PROBE_TIMEOUT, &mut probe).await {
        Ok(Ok(negotiated)) => Ok(negotiated),
        Ok(Err(_)) => initialize_session(client).await,
        // `initialize` commits a server to the legacy protocol, so its success overrides the probe.
        Err(_) => match initialize_session(client).await {
            Ok(negotiated) => Ok(negotiated),
            Err(error) => {
                timeout(PROBE_TIMEOUT, probe).await.ok().and_then(Result::ok).ok_or(error)
            }
        },
    }
}

async fn discover_server(client: &RpcClient) -> HandshakeResult {
    let version = ProtocolVersion::MODERN;
    let mut request = client.build_request("server/discover", RawObject::new());
    request.protocol_version = version;
    let mut result = client.dispatch_request(request, None).await?;
    let versions: Vec<String> = result.decode_member("supportedVersions").unwrap_or_default();
    if !versions.iter().any(|supported| supported == version.as_str()) {
        return Err(CallError::NotRun(format!("it does not support protocol version {version}")));
    }
    let server_info =
        result.get_object("_meta").and_then(|mut meta| meta.remove(meta::SERVER_INFO));
    for key in ["supportedVersions", "resultType", "ttlMs", "cacheScope", "_meta"] {
        result.remove(key);
    }
    Ok((version, result.with_optional_member("serverInfo", server_info)))
}

async fn initialize_session(client: &RpcClient) -> HandshakeResult {
    let params = RawObject::new()
        .with_member("protocolVersion", ProtocolVersion::LATEST_LEGACY.as_str())
        .with_member("capabilities", client.gateway_capabilities.clone())
        .with_member("clientInfo", build_implementation_info());
    let result = client.send_request("initialize", params).await?;
    let version_text = result.get_str("protocolVersion").unwrap_or_default();
    let Some(version) = ProtocolVersion::parse(&version_text) else {
        let cause = format!("it selected the unknown protocol version `{version_text}`");
        return Err(CallError::NotRun(cause));
    };
    let version = version.min(ProtocolVersion::LATEST_LEGACY);
    client
        .transport
        .send_notification(version, "notifications/initialized", RawObject::new())
        .await;
    Ok((version, result))
}
