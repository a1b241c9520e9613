//! Streamable HTTP, with a fallback to HTTP+SSE if the server rejects `initialize`.

use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;
use gateway_protocol::{
    ProtocolVersion, RawObject,
    call::{CallError, CallResult},
};

use super::{LegacySseTransport, McpHttpClient, StreamableHttpTransport};
use crate::{Transport, TransportHandler, UpstreamRequest};

pub struct FallbackTransport {
    client: Arc<McpHttpClient>,
    handler: Arc<dyn TransportHandler>,
    streamable_http: StreamableHttpTransport,
    legacy_sse: OnceLock<LegacySseTransport>,
}

impl FallbackTransport {
    pub fn new(client: Arc<McpHttpClient>, handler: Arc<dyn TransportHandler>) -> Self {
        let streamable_http = StreamableHttpTransport::new(client.clone(), handler.clone());
        Self { client, handler, streamable_http, legacy_sse: OnceLock::new() }
    }

    fn get_active_transport(&self) -> &dyn Transport {
        match self.legacy_sse.get() {
            Some(legacy_sse) => legacy_sse,
            None => &self.streamable_http,
        }
    }

    async fn send_initialize_request(&self, request: UpstreamRequest<'_>) -> CallResult {
        let fallback_request = UpstreamRequest { params: request.params.clone(), ..request };
        let rejection = match self.streamable_http.send_request(request).await {
            Err(CallError::NotRun(rejection)) => rejection,
            result => return result,
        };
        match LegacySseTransport::open(self.client.clone(), self.handler.clone()).await {
            Ok(transport) => {
                self.legacy_sse.get_or_init(|| transport).send_request(fallback_request).await
            }
            // The server has an event stream, so this error is more specific than `rejection`.
            Err(error) if error.is_endpoint_error() => Err(CallError::NotRun(error.to_string())),
            Err(_) => Err(CallError::NotRun(rejection)),
        }
    }
}

impl Transport for FallbackTransport {
    fn send_request<'a>(&'a self, request: UpstreamRequest<'a>) -> BoxFuture<'a, CallResult> {
        if request.method == "initialize" {
            Box::pin(self.send_initialize_request(request))
        } else {
            self.get_active_transport().send_request(request)
        }
    }

    fn send_notification<'a>(
        &'a self,
        protocol_version: ProtocolVersion,
        method: &'a str,
        params: RawObject,
    ) -> BoxFuture<'a, ()> {
        self.get_active_transport().send_notification(protocol_version, method, params)
    }

    fn receive_server_messages(&self, protocol_version: ProtocolVersion) -> BoxFuture<'_, bool> {
        self.get_active_transport().receive_server_messages(protocol_version)
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.get_active_transport().close()
    }

    fn is_stateful(&self) -> bool {
        self.get_active_transport().is_stateful()
    }
}
