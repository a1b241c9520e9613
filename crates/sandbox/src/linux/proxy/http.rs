//! Filters one request to an HTTP proxy. It is written anew, so that the proxy cannot read another
//! destination or length in it than the checked one.

use std::io::{self, BufRead, Read, Write};

use url::{Host, Position, Url};

use super::{Route, Stream, UpstreamProxy, relay_streams};

const MAX_HEAD_BYTES: u64 = 64 << 10;
const MAX_HEADER_COUNT: usize = 128;
const REPLACED_HEADERS: [&str; 6] =
    ["connection", "content-length", "host", "keep-alive", "proxy-connection", "upgrade"];

struct ProxyRequest {
    method: String,
    /// `None` for `CONNECT`.
    url: Option<Url>,
    host: Host,
    port: u16,
    body_length: Option<u64>,
    /// Header lines for the proxy itself.
    proxy_headers: Vec<u8>,
    other_headers: Vec<u8>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
enum RequestError {
    #[error("400 Bad Request")]
    Invalid,
    #[error("403 Denied By The Sandbox")]
    Denied,
    #[error("411 Length Required")]
    LengthRequired,
    #[error("502 Proxy Unreachable")]
    ProxyUnreachable,
}

pub fn serve_client(proxy: &UpstreamProxy, mut client: Stream) -> io::Result<()> {
    let (request, route, mut upstream) = match admit_request(proxy, &read_head(&mut client)?) {
        Ok(admitted) => admitted,
        Err(status) => {
            let response =
                format!("HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
            return client.get_mut().write_all(response.as_bytes());
        }
    };
    let head = match (&request.url, route) {
        (Some(url), Route::AsRequested) => {
            request.format_head(url, &url[..Position::AfterQuery], &request.proxy_headers)
        }
        // A proxy replaces `Host` with the host of the URL, so a pinned request needs a tunnel.
        (url, route) => {
            let response = request.open_tunnel(&route, &mut upstream)?;
            let is_open = is_success(&response);
            if !is_open || url.is_none() {
                client.get_mut().write_all(&response)?;
            }
            let Some(url) = url.as_ref().filter(|_| is_open) else {
                return relay_streams(client, upstream, if is_open { u64::MAX } else { 0 });
            };
            request.format_head(url, &url[Position::BeforePath..Position::AfterQuery], &[])
        }
    };
    upstream.get_mut().write_all(&head)?;
    relay_streams(client, upstream, request.body_length.unwrap_or(0))
}

fn admit_request(
    proxy: &UpstreamProxy,
    head: &[u8],
) -> Result<(ProxyRequest, Route, Stream), RequestError> {
    let request = parse_request(head)?;
    let route =
        proxy.check_destination(&request.host, request.port).map_err(|_| RequestError::Denied)?;
    // Here the proxy would make the TLS connection, for which it needs the name.
    if matches!(route, Route::Pinned(_))
        && request.url.as_ref().is_some_and(|url| url.scheme() != "http")
    {
        let detail = "requested from the proxy without CONNECT";
        proxy.checker.deny_name(&request.host.to_string(), request.port, detail);
        return Err(RequestError::Denied);
    }
    let upstream = proxy.connect().map_err(|_| RequestError::ProxyUnreachable)?;
    Ok((request, route, upstream))
}

fn read_head(stream: &mut Stream) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    let mut reader = stream.take(MAX_HEAD_BYTES);
    while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
        if reader.read_until(b'\n', &mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(head)
}

fn is_success(response_head: &[u8]) -> bool {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADER_COUNT];
    let mut response = httparse::Response::new(&mut headers);
    response.parse(response_head).is_ok() && matches!(response.code, Some(200..300))
}

fn parse_request(head: &[u8]) -> Result<ProxyRequest, RequestError> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADER_COUNT];
    let mut parsed = httparse::Request::new(&mut headers);
    parsed.parse(head).map_err(|_| RequestError::Invalid)?;
    let target = parsed.method.zip(parsed.path);
    let mut request = target.and_then(parse_target).ok_or(RequestError::Invalid)?;
    for header in parsed.headers.iter() {
        let line = [header.name.as_bytes(), b": ", header.value, b"\r\n"].concat();
        match header.name.to_lowercase().as_str() {
            "transfer-encoding" => return Err(RequestError::LengthRequired),
            "content-length" => {
                let length = String::from_utf8_lossy(header.value).trim().parse();
                request.body_length = Some(length.map_err(|_| RequestError::Invalid)?);
            }
            "proxy-authorization" => request.proxy_headers.extend(line),
            name if REPLACED_HEADERS.contains(&name) => {}
            _ => request.other_headers.extend(line),
        }
    }
    Ok(request)
}

fn parse_target((method, target): (&str, &str)) -> Option<ProxyRequest> {
    let (url, host, port) = if method.eq_ignore_ascii_case("CONNECT") {
        let (host, port) = target.rsplit_once(':')?;
        (None, Host::parse(host).ok()?, port.parse().ok()?)
    } else {
        let mut url =
            Url::parse(target).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
        url.set_username("").and(url.set_password(None)).ok()?;
        let host = url.host()?.to_owned();
        let port = url.port_or_known_default()?;
        (Some(url), host, port)
    };
    Some(ProxyRequest {
        method: method.into(),
        url,
        host,
        port,
        body_length: None,
        proxy_headers: Vec::new(),
        other_headers: Vec::new(),
    })
}

impl ProxyRequest {
    fn format_head(&self, url: &Url, target: &str, proxy_headers: &[u8]) -> Vec<u8> {
        let authority = &url[Position::BeforeHost..Position::AfterPort];
        let length =
            self.body_length.map_or_default(|length| format!("Content-Length: {length}\r\n"));
        let start = format!(
            "{} {target} HTTP/1.1\r\nHost: {authority}\r\nConnection: close\r\n{length}",
            self.method
        );
        [start.as_bytes(), proxy_headers, &self.other_headers, b"\r\n"].concat()
    }

    /// Returns the head of the proxy's response.
    fn open_tunnel(&self, route: &Route, upstream: &mut Stream) -> io::Result<Vec<u8>> {
        let authority = match route {
            Route::AsRequested => format!("{}:{}", self.host, self.port),
            Route::Pinned(address) => address.to_string(),
        };
        let start = format!("CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n");
        upstream.get_mut().write_all(&[start.as_bytes(), &self.proxy_headers, b"\r\n"].concat())?;
        read_head(upstream)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_destination(head: &str) -> Result<String, RequestError> {
        let request = parse_request(format!("{head}\r\n\r\n").as_bytes())?;
        Ok(format!("{}:{}", request.host, request.port))
    }

    #[test]
    fn destination_is_normalized_and_ignores_host_header() {
        for (head, expected) in [
            ("CONNECT 0x7f.1:22 HTTP/1.1", "127.0.0.1:22"),
            ("connect [::1]:22 HTTP/1.0", "[::1]:22"),
            ("GET http://a.example@2130706433/ HTTP/1.1\r\nHost: a.example", "127.0.0.1:80"),
            ("GET https://A.example/ HTTP/1.1", "a.example:443"),
        ] {
            assert_eq!(parse_destination(head).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn request_without_clear_destination_or_length_is_rejected() {
        for head in [
            "GET / HTTP/1.1",
            "CONNECT a HTTP/1.1",
            "GET ftp://a/ HTTP/1.1",
            "PUT http://a/ HTTP/1.1\r\nContent-Length: 1, 2",
        ] {
            assert_eq!(parse_destination(head), Err(RequestError::Invalid), "{head}");
        }
        let chunked = "PUT http://a/ HTTP/1.1\r\nTransfer-Encoding: chunked";
        assert_eq!(parse_destination(chunked), Err(RequestError::LengthRequired));
    }
}
