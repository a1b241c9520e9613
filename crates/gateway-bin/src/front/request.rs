//! Builds the `Caller` and the request from a JSON-RPC request, for every transport.

use std::{net::IpAddr, sync::Arc};

use gateway_core::{Caller, RawJson, RawObject, caller::Principal};
use gateway_lazy::{Exposure, ItemRequest, ParamsValidator};
use gateway_protocol::RpcError;

use super::version_compat::{RequestMeta, build_legacy_caller};

/// What the transport knows about the client, apart from the message.
pub struct TransportContext {
    pub principal: Arc<Principal>,
    pub exposure: Exposure,
    pub workspace: Option<Arc<str>>,
    pub address: Option<IpAddr>,
    /// The transport declares the modern protocol, so `_meta` must declare it too.
    pub is_modern_declared: bool,
}

/// A request whose caller is not identified yet.
pub struct IncomingRequest {
    id: RawJson,
    method: String,
    pub params: RawObject,
    pub meta: RequestMeta,
}

pub struct McpRequest {
    pub caller: Caller,
    pub exposure: Exposure,
    pub id: RawJson,
    pub method: String,
    pub params: RawObject,
    pub progress_token: Option<RawJson>,
    /// Set by a transport that could not finish its checks, because the tool was not resolvable.
    pub validator: Option<ParamsValidator>,
}

impl IncomingRequest {
    pub fn new(id: RawJson, method: String, mut params: RawObject) -> Self {
        let meta = RequestMeta::extract_from_params(&mut params);
        Self { id, method, params, meta }
    }

    /// A modern request and `initialize` describe their caller. For any other request,
    /// `get_session_caller` returns the caller of its legacy session.
    pub fn identify_caller<E: From<RpcError>>(
        self,
        context: TransportContext,
        get_session_caller: impl FnOnce() -> Result<Caller, E>,
    ) -> Result<McpRequest, E> {
        let Self { id, method, params, meta } = self;
        let TransportContext { principal, exposure, workspace, address, is_modern_declared } =
            context;
        let is_initialize = method == "initialize";
        let requires_modern = method == "server/discover" || (is_modern_declared && !is_initialize);
        let caller = match meta.get_modern_version(requires_modern)? {
            Some(version) => {
                Caller { workspace, address, ..meta.build_modern_caller(principal, version)? }
            }
            None if is_initialize => {
                Caller { workspace, address, ..build_legacy_caller(principal, &params) }
            }
            None => get_session_caller()?,
        };
        let progress_token = meta.progress_token;
        Ok(McpRequest { caller, exposure, id, method, params, progress_token, validator: None })
    }
}

impl McpRequest {
    /// Whether this is a legacy `initialize`, whose caller has a new session.
    pub fn is_session_start(&self) -> bool {
        self.method == "initialize" && !self.caller.protocol_version.is_modern()
    }

    pub fn get_uri(&self) -> Result<String, RpcError> {
        let uri = self.params.decode_member("uri");
        uri.ok_or_else(|| RpcError::invalid_params("`uri` must be a string."))
    }

    pub fn to_item_request(&self) -> ItemRequest {
        ItemRequest {
            caller: self.caller.clone(),
            method: self.method.clone(),
            params: self.params.clone(),
            is_progress_requested: self.progress_token.is_some(),
        }
    }
}
