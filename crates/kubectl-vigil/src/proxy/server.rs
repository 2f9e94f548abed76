//! Accepts connections, admits only the token's holder, and routes each request.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{HeaderMap, HeaderValue, Request, header};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use subtle::ConstantTimeEq;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::Semaphore,
    time::sleep,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::io::InspectReader;

use super::{
    answer::{Answer, Response},
    forward, logs,
    status::Status,
    upstream::Upstream,
    watch,
};
use crate::terminal;

/// A connection that has not shown the token by then is closed.
const PROBATION: Duration = Duration::from_secs(30);
const MOST_STREAMS: u32 = 1000;
/// What a client that does not read can make us hold for each stream.
const SEND_BUFFER: usize = 128 * 1024;
/// Browsers cannot set headers on a WebSocket, so a token may come as a subprotocol.
const TOKEN_PROTOCOL: &str = "base64url.bearer.authorization.k8s.io.";

/// A connection past `most_clients` is closed at once.
pub async fn serve(
    listener: TcpListener,
    tls: TlsAcceptor,
    token: Arc<str>,
    upstream: Arc<Upstream>,
    most_clients: usize,
) {
    let places = Arc::new(Semaphore::new(most_clients));
    loop {
        let socket = match listener.accept().await {
            Ok((socket, _)) => socket,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        let Ok(place) = Arc::clone(&places).try_acquire_owned() else {
            if upstream.counters.refused_connections.inc() == 0 {
                terminal::say(format_args!(
                    "proxy: refusing connections beyond {most_clients}, to keep file descriptors \
                     for the API server; raise the hard limit (ulimit -Hn)"
                ));
            }
            continue;
        };
        let _ = socket.set_nodelay(true);
        // The place goes with the socket, which outlives the conversation after an upgrade.
        let socket = InspectReader::new(socket, move |_| {
            let _held = &place;
        });
        tokio::spawn(converse(socket, tls.clone(), token.clone(), upstream.clone()));
    }
}

async fn converse(
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    tls: TlsAcceptor,
    token: Arc<str>,
    upstream: Arc<Upstream>,
) {
    let has_shown_token = AtomicBool::new(false);
    let service = service_fn(|mut request: Request<Incoming>| {
        let is_admitted = take_token(request.headers_mut(), &token);
        has_shown_token.fetch_or(is_admitted, Relaxed);
        let upstream = Arc::clone(&upstream);
        async move { if is_admitted { route(request, upstream).await } else { Ok(unauthorized()) } }
    });
    let conversation = async {
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().max_buf_size(SEND_BUFFER);
        builder.http2().max_concurrent_streams(MOST_STREAMS).max_send_buf_size(SEND_BUFFER);
        builder
            .serve_connection_with_upgrades(TokioIo::new(tls.accept(socket).await?), service)
            .await
    };
    let expelled = async {
        sleep(PROBATION).await;
        if has_shown_token.load(Relaxed) {
            std::future::pending().await
        }
    };
    tokio::select! {
        outcome = conversation => {
            if let Err(error) = outcome {
                tracing::debug!("a client's connection ended: {error}");
            }
        }
        () = expelled => {}
    }
}

async fn route(request: Request<Incoming>, upstream: Arc<Upstream>) -> Answer {
    tracing::debug!("{} {}", request.method(), request.uri().path());
    upstream.counters.requests.inc();
    if let Some(watch) = watch::WatchRequest::parse(&request) {
        return watch::serve(watch, request, &upstream).await;
    }
    if let Some(log) = logs::parse(&request) {
        return logs::serve(log, &upstream).await;
    }
    forward::forward(request, &upstream).await
}

/// Tells whether the request bears the token, and removes it so that it cannot go upstream.
fn take_token(headers: &mut HeaderMap, token: &str) -> bool {
    let offered = headers.remove(header::AUTHORIZATION);
    let offered = offered.as_ref().and_then(|value| value.to_str().ok()?.split_once(' '));

    let protocols = headers
        .get_all(header::SEC_WEBSOCKET_PROTOCOL)
        .iter()
        .filter_map(|value| value.to_str().ok());
    let protocols: Vec<_> = protocols.flat_map(|list| list.split(',')).map(str::trim).collect();
    if protocols.iter().any(|name| name.starts_with(TOKEN_PROTOCOL)) {
        let others: Vec<_> =
            protocols.into_iter().filter(|name| !name.starts_with(TOKEN_PROTOCOL)).collect();
        let others =
            HeaderValue::try_from(others.join(", ")).ok().filter(|value| !value.is_empty());
        headers.remove(header::SEC_WEBSOCKET_PROTOCOL);
        headers.extend(others.map(|value| (header::SEC_WEBSOCKET_PROTOCOL, value)));
    }
    offered.is_some_and(|(scheme, offered)| {
        scheme.eq_ignore_ascii_case("bearer")
            && offered.trim().as_bytes().ct_eq(token.as_bytes()).into()
    })
}

fn unauthorized() -> Response {
    Status::ours(401, "Unauthorized", "only the token in the proxy's own kubeconfig is admitted")
        .into_response()
}
