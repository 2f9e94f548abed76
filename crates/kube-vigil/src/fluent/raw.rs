//! Requests that no other verb covers: `raw`, `proxy`, and waiting for the server.

use std::{borrow::Cow, fmt, time::Duration};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Method};
use percent_encoding::percent_decode_str;
use serde::{Serialize, de::DeserializeOwned};

use super::{BoxFuture, Query};
use crate::{
    Client, Error, ErrorKind, Result,
    call::{BACKOFF, Call},
    error::invalid,
    object::{decode_json, to_json},
    selection::path,
    wire::media::JSON,
};

/// Short, so that a dial that went nowhere does not hide a server that has come up since.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

impl Client {
    /// A GET of any path on the API server, such as `/version`, with this client's credentials.
    /// The path may have a query, and is sent as it is: escaping is up to the caller.
    pub fn raw(&self, path: &str) -> RawRequest {
        let call = check_path(path).map(|()| Call::new(self, Method::GET, path));
        RawRequest { call: call.map(|call| call.accept("application/json, */*")), read_only: false }
    }

    /// Waits until the API server answers and is ready.
    ///
    /// Fails at once on what waiting cannot mend, such as an untrusted certificate. After
    /// `timeout` it fails with [`ErrorKind::Timeout`] and the last cause.
    pub async fn wait_until_reachable(&self, timeout: Duration) -> Result<()> {
        let mut last = None;
        let poll = async {
            let mut failures = 0;
            loop {
                let Err(error) = self.probe().await else { return Ok(()) };
                // A server that is starting forbids everything for a moment.
                if !error.is_transient() && !error.is_forbidden() {
                    return Err(error);
                }
                last = Some(error);
                tokio::time::sleep(BACKOFF.delay(failures.min(3))).await;
                failures += 1;
            }
        };
        tokio::time::timeout(timeout, poll).await.unwrap_or_else(|_| {
            let what = format!("{} was not reachable within {timeout:?}", self.server());
            Err(match last {
                Some(error) => error.context(what).with_kind(ErrorKind::Timeout),
                None => Error::new(ErrorKind::Timeout, what),
            })
        })
    }

    async fn probe(&self) -> Result<()> {
        let get = async |path: &'static str| {
            let mut call = Call::new(self, Method::GET, path).accept("*/*");
            (call.timeout, call.repeatable) = (PROBE_TIMEOUT, false);
            call.bytes().await.map(drop)
        };
        match get("/readyz").await {
            // Some gateways pass only the API proper.
            Err(error) if error.is_forbidden() || error.is_not_found() => get("/version").await,
            result => result,
        }
    }
}

impl<K> Query<K> {
    /// A GET of `path` on the named pod, service or node, through the API server.
    /// The path starts with `/`, may have a query, and cannot climb out with `..`.
    ///
    /// The application may have acted before it refused, so its answers are never retried.
    pub fn proxy(&self, path: &str) -> RawRequest {
        self.proxy_request(None, path)
    }

    /// Like [`proxy`](Self::proxy), to one port: `8080`, a service's port name, or `"https:8443"`.
    pub fn proxy_to(&self, port: impl fmt::Display, path: &str) -> RawRequest {
        self.proxy_request(Some(&port.to_string()), path)
    }

    fn proxy_request(&self, port: Option<&str>, path: &str) -> RawRequest {
        let call = self.proxy_root(port).and_then(|root| {
            check_path(path)?;
            let decoded =
                percent_decode_str(path.split('?').next().unwrap_or(path)).decode_utf8_lossy();
            if decoded.split('/').any(|segment| segment == "..") {
                return Err(invalid("the path of a proxy request may not contain \"..\""));
            }
            Ok(self.call(Method::GET, format!("{root}/proxy{path}")).accept("*/*"))
        });
        RawRequest { call, read_only: self.settings.dry_run }
    }

    fn proxy_root(&self, port: Option<&str>) -> Result<String> {
        let mut target = self.target("proxy")?;
        let resource = self.api_kind().resource();
        if !matches!(&*resource, "pods" | "services" | "nodes") {
            return Err(invalid(format!("proxy needs a pod, service or node, not {resource}")));
        }
        if let Some(name) = &mut target.name {
            if name.contains(':') {
                return Err(invalid(format!("invalid name {name:?}: give the port to proxy_to")));
            }
            match port.map(|port| port.split_once(':').unwrap_or(("", port))) {
                None => {}
                Some(("", port)) if path::is_dns_label(port) => *name = format!("{name}:{port}"),
                Some((scheme @ ("http" | "https"), port)) if path::is_dns_label(port) => {
                    *name = format!("{scheme}:{name}:{port}");
                }
                Some(_) => {
                    return Err(invalid(format!("invalid port {:?}", port.unwrap_or_default())));
                }
            }
        }
        target.object_path("proxy")
    }
}

/// A request made by [`Client::raw`] or [`Query::proxy`]. Await it to send it.
/// An answer other than 2xx is an error.
#[derive(derive_more::Debug)]
#[must_use = "nothing is sent until this is awaited"]
#[debug("RawRequest {{ .. }}")]
pub struct RawRequest {
    call: Result<Call>,
    /// What lies behind a proxy knows no dry run.
    read_only: bool,
}

impl RawRequest {
    /// Uses another method, such as `"POST"`.
    pub fn method(self, method: &str) -> Self {
        self.edit(|mut call| {
            call.method = Method::from_bytes(method.to_ascii_uppercase().as_bytes())
                .map_err(|_| invalid(format!("invalid HTTP method {method:?}")))?;
            call.repeatable = call.method.is_safe();
            Ok(call)
        })
    }

    /// Sets a header.
    pub fn header(self, name: &str, value: &str) -> Self {
        self.edit(|mut call| {
            let name = HeaderName::try_from(name)
                .map_err(|_| invalid(format!("invalid header name {name:?}")))?;
            let value = HeaderValue::try_from(value)
                .map_err(|_| invalid(format!("invalid value for the header {name}")))?;
            call.headers.insert(name, value);
            Ok(call)
        })
    }

    /// Sends this body.
    pub fn body(self, content_type: &str, body: impl Into<Vec<u8>>) -> Self {
        self.header("content-type", content_type).edit(|mut call| {
            call.body = Bytes::from(body.into());
            Ok(call)
        })
    }

    /// Sends this body as JSON.
    pub fn json(self, body: &impl Serialize) -> Self {
        self.edit(|call| Ok(call.body(JSON, to_json(body)?.to_string())))
    }

    /// The deadline for the request, its retries included.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        if let Ok(call) = &mut self.call {
            call.timeout = timeout;
        }
        self
    }

    fn edit(self, change: impl FnOnce(Call) -> Result<Call>) -> Self {
        Self { call: self.call.and_then(change), ..self }
    }
}

impl IntoFuture for RawRequest {
    type Output = Result<RawResponse>;
    type IntoFuture = BoxFuture<RawResponse>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let call = self.call?;
            let method = &call.method;
            if self.read_only && !method.is_safe() {
                return Err(invalid(format!("a {method} through proxy cannot be a dry run")));
            }
            let (head, body) = call.whole().await?;
            Ok(RawResponse { head, body })
        })
    }
}

/// The successful answer to a [`RawRequest`], of at most 64 MiB.
#[derive(derive_more::Debug)]
#[debug("RawResponse({}, {} bytes)", head.status, body.len())]
pub struct RawResponse {
    head: http::response::Parts,
    body: Vec<u8>,
}

impl RawResponse {
    /// The HTTP status code.
    pub fn status(&self) -> u16 {
        self.head.status.as_u16()
    }

    /// A header's first value, if it is text.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }

    /// The body.
    pub fn bytes(&self) -> &[u8] {
        &self.body
    }

    /// The body as text. What is not UTF-8 becomes U+FFFD.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    /// The body, decoded from JSON.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        decode_json(&self.body)
    }
}

/// A whole URL is refused: credentials go to the cluster and nowhere else.
fn check_path(path: &str) -> Result<()> {
    if !path.starts_with('/') || path.starts_with("//") {
        return Err(invalid("a request's path must start with one \"/\", and have no host"));
    }
    if path.contains(|c: char| !c.is_ascii_graphic() || c == '#') {
        return Err(invalid("a request's path must have spaces, \"#\" and non-ASCII text escaped"));
    }
    Ok(())
}
