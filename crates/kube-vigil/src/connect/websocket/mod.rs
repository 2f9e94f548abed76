//! Carries a watch over a WebSocket, where HTTP/2's PINGs do not reach the API server.
//!
//! The server answers a WebSocket's PINGs itself, through any balancer, and they are no requests.

mod socket;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use kube_vigil_proto::Format;
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};
use tokio_tungstenite::tungstenite::handshake::{client::generate_key, derive_accept_key};

use self::socket::Socket;
use super::{
    body::ResponseBody,
    client::Client,
    pool::{PATIENCE, PingGap},
};
use crate::Result;

/// Each WebSocket takes a connection of its own, so beside HTTP/2 further watches do without.
const MOST_BESIDE_HTTP2: usize = 8;
/// A front that drops the `Upgrade` header may hold back the plain answer for a long time.
const FIRST_ANSWER: Duration = Duration::from_secs(2);
/// After the path has shown that it takes no WebSocket.
const REST: Duration = Duration::from_secs(1800);

/// In the extensions of an answer that came as a WebSocket, with the format of its body.
#[derive(Clone, Copy)]
pub(crate) struct Upgraded(pub(crate) Format);

/// What a client has learned of WebSockets on its path.
struct Path {
    has_had_pong: AtomicBool,
    went_silent_at: Mutex<Option<Instant>>,
    rests_until: Mutex<Option<Instant>>,
    places: Arc<Semaphore>,
}

impl Default for Path {
    fn default() -> Self {
        let (has_had_pong, went_silent_at, rests_until) = Default::default();
        let places = Arc::new(Semaphore::new(MOST_BESIDE_HTTP2));
        Self { has_had_pong, went_silent_at, rests_until, places }
    }
}

impl Path {
    fn rest(&self) {
        *self.rests_until.lock() = Some(Instant::now() + REST);
    }

    fn is_resting(&self) -> bool {
        self.rests_until.lock().is_some_and(|until| Instant::now() < until)
    }

    /// Twice, with no PONG ever, means that something on the way swallows PINGs.
    fn note_silence(&self) {
        let was_silent_before = self.went_silent_at.lock().replace(Instant::now()).is_some();
        if was_silent_before && !self.has_had_pong.load(Relaxed) {
            self.rest();
        }
    }
}

/// Sends a watch that asks for `format`: as a WebSocket if it gains from that, and else as it is.
pub(crate) async fn send_watch(
    client: &Client,
    request: Request<Bytes>,
    format: Format,
) -> Result<Response<ResponseBody>> {
    let (path, gap) = (client.extension::<Path>(), client.0.pool.ping_gap());
    if gap.is_none() || path.is_resting() {
        return client.send(request).await;
    }
    let place = Arc::clone(&path.places).try_acquire_owned().ok();
    let has_worked = path.has_had_pong.load(Relaxed);
    let answer = if gap == Some(PingGap::NoHttp2) {
        upgrade(client, request.clone(), format).await?
    } else if place.is_some() {
        let patience = if has_worked { PATIENCE } else { FIRST_ANSWER };
        match timeout(patience, upgrade(client, request.clone(), format)).await {
            Ok(Ok(answer)) => answer,
            Ok(Err(error)) if has_worked => return Err(error),
            _ if has_worked => return client.send(request).await,
            _ => Answer::Unusable,
        }
    } else {
        return client.send(request).await;
    };
    match answer {
        Answer::Socket(response, socket) => Ok(response.map(|_| socket.into_body(place))),
        // These are about the watch, whatever carries it.
        Answer::Plain(response)
            if matches!(response.status().as_u16(), 401 | 404 | 410 | 429 | 503 | 504) =>
        {
            Ok(response)
        }
        Answer::Plain(response)
            if response.status().is_success() && gap != Some(PingGap::Front) =>
        {
            path.rest();
            Ok(response)
        }
        Answer::Plain(_) | Answer::Unusable => {
            drop(answer);
            let response = client.send(request).await?;
            // If the plain watch is refused too, the upgrade was not to blame.
            if response.status().is_success() && !has_worked {
                path.rest();
            }
            Ok(response)
        }
    }
}

/// Whether a heartbeat has stopped a moment ago.
pub(crate) fn has_just_gone_silent(client: &Client) -> bool {
    client.extension::<Path>().went_silent_at.lock().is_some_and(|at| at.elapsed() < PATIENCE)
}

/// Tells whether the path carries this watch, which must be quiet, as a WebSocket with its PINGs.
pub(super) async fn has_heartbeat(client: &Client, watch: Request<Bytes>) -> bool {
    let answer = timeout(PATIENCE, upgrade(client, watch, Format::Json)).await;
    matches!(answer, Ok(Ok(Answer::Socket(_, socket))) if socket.has_had_pong())
}

enum Answer {
    Socket(Response<ResponseBody>, Box<Socket>),
    Plain(Response<ResponseBody>),
    Unusable,
}

async fn upgrade(client: &Client, mut request: Request<Bytes>, format: Format) -> Result<Answer> {
    let key = generate_key();
    let headers = [
        (header::CONNECTION, "Upgrade"),
        (header::UPGRADE, "websocket"),
        (header::SEC_WEBSOCKET_VERSION, "13"),
        (header::SEC_WEBSOCKET_KEY, &key),
        // The server refuses an upgrade without one.
        (header::ORIGIN, client.server()),
    ];
    for (name, value) in headers {
        let Ok(value) = HeaderValue::from_str(value) else { return Ok(Answer::Unusable) };
        request.headers_mut().insert(name, value);
    }
    let mut response = client.send(request).await?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Ok(Answer::Plain(response));
    }
    let accept = response.headers().get(header::SEC_WEBSOCKET_ACCEPT);
    let is_ours = accept.is_some_and(|it| *it == derive_accept_key(key.as_bytes()));
    let (true, Ok(io)) = (is_ours, hyper::upgrade::on(&mut response).await) else {
        return Ok(Answer::Unusable);
    };
    *response.status_mut() = StatusCode::OK;
    response.extensions_mut().insert(Upgraded(format));
    let mut socket = Box::new(Socket::new(client, TokioIo::new(io), format).await);
    Ok(if socket.establish().await { Answer::Socket(response, socket) } else { Answer::Unusable })
}
