//! Passes a request through, streaming both ways.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header, request::Parts};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use kube_vigil::{Client, internal};

use super::{
    answer::{Answer, Break, Response},
    status::Status,
    upstream::Upstream,
};

/// A body up to this size is read first, so that it can be sent again after a GOAWAY or a 401.
const SMALL_BODY: u64 = 1 << 20;
const HOP_BY_HOP: [&str; 10] = [
    "connection",
    "expect",
    "host",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

pub async fn forward(request: Request<Incoming>, upstream: &Arc<Upstream>) -> Answer {
    forward_holding(request, upstream, ()).await
}

/// Drops `guard` when the exchange is over.
pub async fn forward_holding(
    mut request: Request<Incoming>,
    upstream: &Arc<Upstream>,
    guard: impl Send + 'static,
) -> Answer {
    if request.method() == Method::CONNECT {
        let message = "this is an API server's address, not an HTTP proxy's";
        return Ok(Status::ours(405, "MethodNotAllowed", message).into_response());
    }
    let client_side =
        request.headers().contains_key(header::UPGRADE).then(|| hyper::upgrade::on(&mut request));
    let (mut head, body) = request.into_parts();
    head.extensions.clear();
    strip_hop_by_hop(&mut head.headers, client_side.is_some());

    let outcome = match body.size_hint().exact() {
        Some(..=SMALL_BODY) => match body.collect().await {
            Ok(body) => send(&upstream.client, head, body.to_bytes()).await,
            Err(error) => return Ok(Status::ours(400, "BadRequest", error).into_response()),
        },
        _ => internal::send_streaming(&upstream.client, Request::from_parts(head, body))
            .await
            .map(pass_on),
    };
    let mut response = match outcome {
        Ok(response) => response,
        Err(error) => {
            upstream.failed(&error);
            return Status::try_from(&error).map(Status::into_response);
        }
    };
    let client_side = client_side.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
    strip_hop_by_hop(response.headers_mut(), client_side.is_some());
    *response.version_mut() = Default::default();
    if let Some(client_side) = client_side {
        tokio::spawn(splice(client_side, hyper::upgrade::on(&mut response), guard));
        return Ok(response);
    }
    let hold = move |error| {
        let _held = &guard;
        error
    };
    Ok(response.map(|body| body.map_err(hold).boxed_unsync()))
}

/// A read that meets a dead connection gets a second try, on a new one.
pub async fn send(client: &Client, head: Parts, body: Bytes) -> kube_vigil::Result<Response> {
    let is_read = head.method.is_safe() && !head.headers.contains_key(header::UPGRADE);
    match send_once(client, Request::from_parts(head.clone(), body.clone())).await {
        Err(error) if is_read && internal::is_link_fault(&error) => {
            send_once(client, Request::from_parts(head, body)).await
        }
        outcome => outcome,
    }
}

async fn send_once(client: &Client, request: Request<Bytes>) -> kube_vigil::Result<Response> {
    if may_be_silent(&request) {
        return internal::send(client, request).await.map(pass_on);
    }
    internal::send_in_time(client, request).await.map(pass_on)
}

fn pass_on<B>(response: http::Response<B>) -> Response
where
    B: Body<Data = Bytes, Error = kube_vigil::Error> + Send + 'static,
{
    response.map(|body| body.map_err(Break::new).boxed_unsync())
}

/// Whether the server itself sets this request no deadline.
fn may_be_silent<B>(request: &Request<B>) -> bool {
    let segments: Vec<_> = request.uri().path().split('/').filter(|it| !it.is_empty()).collect();
    let (["api", _, rest @ ..] | ["apis", _, _, rest @ ..]) = &segments[..] else { return false };
    let has_streaming_path = matches!(
        rest,
        ["watch", ..] | ["namespaces", _, _, _, "log" | "proxy", ..] | ["nodes", _, "proxy", ..]
    );
    let mut query = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
    has_streaming_path
        || request.headers().contains_key(header::UPGRADE)
        || query.any(|(name, value)| ["watch", "follow"].contains(&&*name) && is_true(&value))
}

/// A query parameter as the server reads it.
pub fn is_true(value: &str) -> bool {
    value != "0" && !value.eq_ignore_ascii_case("false")
}

/// Leaves the headers that can go with each of the requests that serve one stream.
pub fn strip_for_relay(headers: &mut HeaderMap) {
    strip_hop_by_hop(headers, false);
    headers.remove(header::ACCEPT_ENCODING);
    headers.remove(header::CONTENT_LENGTH);
}

fn strip_hop_by_hop(headers: &mut HeaderMap, keep_upgrade: bool) {
    let upgrade = headers.get(header::UPGRADE).filter(|_| keep_upgrade).cloned();
    let named = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let named: Vec<_> =
        named.flat_map(|list| list.split(',')).map(|name| name.trim().to_owned()).collect();
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    if let Some(protocol) = upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

async fn splice(client_side: OnUpgrade, server_side: OnUpgrade, _guard: impl Send) {
    if let Ok((client, server)) = tokio::try_join!(client_side, server_side) {
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server))
            .await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_streams_may_be_silent() {
        for (target, is_stream) in [
            ("/api/v1/pods?watch", true),
            ("/apis/apps/v1/watch/deployments", true),
            ("/api/v1/namespaces/a/pods/b/log?follow=true", true),
            ("/api/v1/namespaces/a/services/b/proxy/long/poll", true),
            ("/api/v1/nodes/a/proxy/", true),
            ("/api/v1/pods?watch=False&limit=500", false),
            ("/api/v1/namespaces/proxy/pods/log", false),
            ("/version", false),
        ] {
            assert_eq!(
                may_be_silent(&Request::get(target).body(()).unwrap()),
                is_stream,
                "{target}"
            );
        }
    }
}
