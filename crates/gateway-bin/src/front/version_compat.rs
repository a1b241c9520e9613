//! The differences between the legacy and modern protocols, in requests and results.

use std::sync::Arc;

use gateway_base::generate_random_hex;
use gateway_core::{Caller, ProtocolVersion, RawJson, RawObject, caller::Principal};
use gateway_protocol::{Capabilities, ErrorCode, LogLevel, RpcError, meta, take_meta};
use serde_json::json;

const MAX_CLIENT_NAME_CHARS: usize = 64;

/// The parts of `_meta` that are addressed to the gateway, not to the server behind it.
#[derive(Default)]
pub struct RequestMeta {
    pub version: Option<String>,
    pub capabilities: Option<RawJson>,
    pub log_level: Option<RawJson>,
    pub client_name: Option<Arc<str>>,
    pub progress_token: Option<RawJson>,
}

impl RequestMeta {
    /// Removes these keys from `params`. The rest of `_meta` is forwarded.
    pub fn extract_from_params(params: &mut RawObject) -> Self {
        let Some(mut meta) = params.get_object("_meta") else { return Self::default() };
        let request_meta = Self {
            version: meta.remove(meta::PROTOCOL_VERSION).and_then(|version| version.decode()),
            capabilities: meta.remove(meta::CLIENT_CAPABILITIES).filter(RawJson::is_object),
            log_level: meta.remove(meta::LOG_LEVEL).filter(|level| !level.is_null()),
            client_name: parse_client_name(meta.remove(meta::CLIENT_INFO).as_ref()),
            progress_token: meta.remove("progressToken").filter(|token| !token.is_null()),
        };
        if meta.is_empty() {
            params.remove("_meta");
        } else {
            params.set("_meta", meta);
        }
        request_meta
    }

    pub fn build_modern_caller(
        &self,
        principal: Arc<Principal>,
        version: ProtocolVersion,
    ) -> Result<Caller, RpcError> {
        let capabilities = self.capabilities.clone().map_or_default(Capabilities);
        Ok(Caller {
            client: self.client_name.clone(),
            supports_tasks: capabilities.has_tasks(),
            capabilities,
            log_level: self.log_level.as_ref().map(parse_log_level).transpose()?,
            ..Caller::new(principal, version)
        })
    }

    /// Returns the version in `_meta`, if it is a modern one.
    pub fn get_modern_version(
        &self,
        requires_modern: bool,
    ) -> Result<Option<ProtocolVersion>, RpcError> {
        let build_missing_error =
            |key| RpcError::invalid_params(format!("`_meta` must have `{key}`"));
        match self.version.as_deref().map(parse_protocol_version).transpose()? {
            Some(version) if version.is_modern() && self.capabilities.is_none() => {
                Err(build_missing_error(meta::CLIENT_CAPABILITIES))
            }
            None if requires_modern => Err(build_missing_error(meta::PROTOCOL_VERSION)),
            declared_version => Ok(declared_version.filter(|version| version.is_modern())),
        }
    }
}

pub fn parse_log_level(level: &RawJson) -> Result<LogLevel, RpcError> {
    level.decode().ok_or_else(|| {
        RpcError::invalid_params("The log level is not one of syslog's eight, in lower case.")
    })
}

fn parse_client_name(info: Option<&RawJson>) -> Option<Arc<str>> {
    let name = info?.as_object()?.decode_member::<String>("name")?;
    Some(format!("{name:.MAX_CLIENT_NAME_CHARS$}").into())
}

pub fn list_supported_versions() -> Vec<&'static str> {
    ProtocolVersion::ALL.into_iter().rev().map(ProtocolVersion::as_str).collect()
}

pub fn parse_protocol_version(version: &str) -> Result<ProtocolVersion, RpcError> {
    ProtocolVersion::parse(version).ok_or_else(|| {
        let requested = format!("{version:.64}");
        let data = json!({ "supported": list_supported_versions(), "requested": requested });
        RpcError::new(ErrorCode::UNSUPPORTED_PROTOCOL_VERSION, "Unsupported protocol version")
            .with_member("data", data)
    })
}

/// Builds the caller of a new session from the params of `initialize`.
pub fn build_legacy_caller(principal: Arc<Principal>, params: &RawObject) -> Caller {
    // The handshake answers an unsupported version with the latest supported one.
    let requested_version =
        params.get_str("protocolVersion").and_then(|version| ProtocolVersion::parse(&version));
    let version = requested_version
        .filter(|version| !version.is_modern())
        .unwrap_or(ProtocolVersion::LATEST_LEGACY);
    Caller {
        session: Some(generate_random_hex::<12>().into()),
        client: parse_client_name(params.get("clientInfo")),
        capabilities: Capabilities::from_input_capabilities(
            &params.get_object("capabilities").unwrap_or_default(),
        ),
        ..Caller::new(principal, version)
    }
}

pub fn check_batch_support(version: ProtocolVersion) -> Result<(), RpcError> {
    let build_error =
        || RpcError::new(ErrorCode::INVALID_REQUEST, format!("Revision {version} has no batches."));
    (version <= ProtocolVersion::V2025_03_26).ok_or_else(build_error)
}

/// Adds the members that the modern protocol requires, or removes those a legacy client rejects.
pub fn adapt_result_to_version(
    version: ProtocolVersion,
    is_cacheable: bool,
    has_sign_in: bool,
    mut result: RawObject,
) -> RawObject {
    if version.is_modern() {
        let kind = result.get("resultType").cloned().unwrap_or_else(|| "complete".into());
        if is_cacheable && kind.as_text() == r#""complete""# {
            // The result depends on the caller's permissions, which can be revoked at any time.
            // So no shared cache may store it, whatever scope the server declares.
            let ttl = result.get("ttlMs").cloned();
            let scope = result.get("cacheScope").filter(|_| !has_sign_in).cloned();
            result.set("ttlMs", ttl.unwrap_or_else(|| 0.into()));
            result.set("cacheScope", scope.unwrap_or_else(|| "private".into()));
        }
        result.set("resultType", kind);
    } else if result.remove("resultType").is_some() {
        result.remove("ttlMs");
        result.remove("cacheScope");
        if let Some(content) =
            result.get("structuredContent").filter(|content| !content.is_object()).cloned()
        {
            result.set("structuredContent", RawObject::new().with_member("result", content));
        }
        take_meta(&mut result, meta::SERVER_INFO);
    }
    result
}

pub fn is_cacheable(method: &str) -> bool {
    matches!(
        method,
        "server/discover"
            | "tools/list"
            | "prompts/list"
            | "resources/list"
            | "resources/templates/list"
            | "resources/read"
    )
}
