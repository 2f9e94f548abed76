//! Passes a request through, streaming both ways.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header, request::Parts};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use kube_vigil::{
    Client, ErrorKind,
    internal::{self, ResponseBody},
};

use super::{server::Response, status::Status, upstream::Upstream};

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

pub async fn forward(mut request: Request<Incoming>, upstream: &Arc<Upstream>) -> Response {
    if request.method() == Method::CONNECT {
        return Status::ours(
            405,
            "MethodNotAllowed",
            "this is an API server's address, not an HTTP proxy's",
        )
        .into_response();
    }
    let client_side =
        request.headers().contains_key(header::UPGRADE).then(|| hyper::upgrade::on(&mut request));
    let (mut head, body) = request.into_parts();
    head.extensions.clear();
    strip_hop_by_hop(&mut head.headers, client_side.is_some());

    let outcome = match body.size_hint().exact() {
        Some(..=SMALL_BODY) => match body.collect().await {
            Ok(body) => send(&upstream.client, head, body.to_bytes()).await,
            Err(error) => return Status::ours(400, "BadRequest", error).into_response(),
        },
        _ => internal::send_streaming(&upstream.client, Request::from_parts(head, body)).await,
    };
    let mut response = match outcome {
        Ok(response) => response,
        Err(error) => {
            upstream.failed(&error);
            return Status::from(&error).into_response();
        }
    };
    let client_side = client_side.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
    strip_hop_by_hop(response.headers_mut(), client_side.is_some());
    if let Some(client_side) = client_side {
        tokio::spawn(splice(client_side, hyper::upgrade::on(&mut response)));
    }
    *response.version_mut() = Default::default();
    response.map(BodyExt::boxed_unsync)
}

/// A read that meets a dead connection gets a second try, on a new one.
pub async fn send(
    client: &Client,
    head: Parts,
    body: Bytes,
) -> kube_vigil::Result<http::Response<ResponseBody>> {
    let is_read = head.method.is_safe() && !head.headers.contains_key(header::UPGRADE);
    match internal::send(client, Request::from_parts(head.clone(), body.clone())).await {
        Err(error)
            if is_read && matches!(error.kind(), ErrorKind::Network | ErrorKind::Timeout) =>
        {
            internal::send(client, Request::from_parts(head, body)).await
        }
        outcome => outcome,
    }
}

pub fn strip_hop_by_hop(headers: &mut HeaderMap, keep_upgrade: bool) {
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

async fn splice(client_side: OnUpgrade, server_side: OnUpgrade) {
    if let Ok((client, server)) = tokio::try_join!(client_side, server_side) {
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server))
            .await;
    }
}
