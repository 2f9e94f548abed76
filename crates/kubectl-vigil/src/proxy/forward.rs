//! Passes a request through, streaming both ways.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;

use super::{
    answer::{Answer, Break},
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

    let transport = upstream.client.transport();
    let outcome = match body.size_hint().exact() {
        Some(..=SMALL_BODY) => match body.collect().await {
            Ok(body) => transport.forward(Request::from_parts(head, body.to_bytes())).await,
            Err(error) => return Ok(Status::ours(400, "BadRequest", error).into_response()),
        },
        _ => transport.send_streaming(Request::from_parts(head, body)).await,
    };
    let mut response = match outcome {
        Ok(response) => response.map(|body| body.map_err(Break::new).boxed_unsync()),
        Err(error) => {
            upstream.failed(&error);
            return Status::try_from(&error).map(Status::into_response);
        }
    };
    let client_side =
        if response.status() == StatusCode::SWITCHING_PROTOCOLS { client_side } else { None };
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

/// Leaves the headers that can go with each of the requests that serve one stream.
pub fn strip_for_relay(headers: &mut HeaderMap) {
    strip_hop_by_hop(headers, false);
    headers.remove(header::ACCEPT_ENCODING);
    headers.remove(header::CONTENT_LENGTH);
}

fn strip_hop_by_hop(headers: &mut HeaderMap, keep_upgrade: bool) {
    let upgrade = headers.get(header::UPGRADE).cloned();
    let named = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let named: Vec<_> =
        named.flat_map(|list| list.split(',')).map(|name| name.trim().to_owned()).collect();
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    if keep_upgrade && let Some(protocol) = upgrade {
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
