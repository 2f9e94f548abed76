//! One HTTP/2 connection, shared by many streams.
//!
//! This uses `h2` directly, because hyper keeps the PING and the arrival of SETTINGS to itself.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use futures_util::stream;
use h2::{Reason, SendStream, client::SendRequest};
use http::{Method, Request, Response, header, request::Parts};
use http_body::Body;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Failure, Link,
    heartbeat::{self, Cause, Heartbeat, PingInterval},
    inflow::Inflows,
};
use crate::{
    Error, ErrorKind, Result,
    connect::{
        body::{RequestBody, ResponseBody},
        io::Io,
    },
};

/// What an unread stream can make us hold.
const STREAM_WINDOW: u32 = 1 << 20;
/// Room for every stream's whole window, so that unread streams never stall the others.
const CONNECTION_WINDOW: u32 = 1 << 30;
const MOST_STREAMS: usize = (CONNECTION_WINDOW / STREAM_WINDOW) as usize - 1;
const FRAME_SIZE: u32 = 64 * 1024;
/// Servers put warnings in headers, and can send many.
const HEADER_LIMIT: u32 = 1 << 20;

pub(super) struct Connection {
    pub(super) link: Arc<Link>,
    sender: SendRequest<Bytes>,
    usage: Mutex<Usage>,
    heartbeat: Arc<Heartbeat>,
    inflows: Arc<Inflows>,
    _driver: AbortOnDropHandle<()>,
}

struct Usage {
    streams: usize,
    last_release: Instant,
}

/// One of a connection's streams.
pub(super) struct Checkout(Arc<Connection>);

impl Connection {
    /// Waits for the server's SETTINGS: a stream past its limit would queue without a word.
    pub(super) async fn open(
        io: Box<dyn Io>,
        link: Arc<Link>,
        ping_interval: PingInterval,
    ) -> Result<Arc<Self>> {
        let (io, heartbeat) = heartbeat::monitor(io, ping_interval);
        let handshake = h2::client::Builder::new()
            .initial_max_send_streams(0)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_SIZE)
            .max_header_list_size(HEADER_LIMIT)
            .enable_push(false)
            .handshake(io);
        let (sender, mut connection) = handshake.await.map_err(|cause| broken(&link, &cause))?;
        let closed = || Error::new(ErrorKind::Network, "the server closed the new connection");
        let pings = connection.ping_pong().ok_or_else(closed)?;
        poll_fn(|cx| match Pin::new(&mut connection).poll(cx) {
            Poll::Ready(Ok(())) => Poll::Ready(Err(closed())),
            Poll::Ready(Err(cause)) => Poll::Ready(Err(broken(&link, &cause))),
            Poll::Pending if connection.max_concurrent_send_streams() > 0 => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
        })
        .await?;
        link.is_direct.store(heartbeat.is_end_to_end.load(Relaxed), Relaxed);

        let inflows = Arc::new(Inflows::new());
        let driver = AbortOnDropHandle::new(tokio::spawn({
            let (link, heartbeat) = (Arc::clone(&link), Arc::clone(&heartbeat));
            let inflows = Arc::clone(&inflows);
            async move {
                let drive = poll_fn(|cx| {
                    let outcome = Pin::new(&mut connection).poll(cx);
                    inflows.copy_unread();
                    outcome
                });
                // The socket is read first, and the streams fail only once the pool knows.
                tokio::select! {
                    biased;
                    _ = drive => link.retire(),
                    () = heartbeat.until_dead(pings, || link.prune_pool(), || link.note_pong()) => link.evict(),
                }
            }
        }));
        let usage = Mutex::new(Usage { streams: 0, last_release: Instant::now() });
        Ok(Arc::new(Self { link, sender, usage, heartbeat, inflows, _driver: driver }))
    }

    /// A few streams are kept in reserve, so that the watches on a full connection can probe over it.
    pub(super) fn has_room(&self, with_reserve: bool) -> bool {
        let most = self.sender.current_max_send_streams().min(MOST_STREAMS);
        self.usage.lock().streams < if with_reserve { most } else { most - most / 25 }
    }

    pub(super) fn idle_for(&self) -> Duration {
        let usage = self.usage.lock();
        if usage.streams == 0 { usage.last_release.elapsed() } else { Duration::ZERO }
    }

    pub(super) fn checkout(self: &Arc<Self>) -> Checkout {
        self.usage.lock().streams += 1;
        Checkout(Arc::clone(self))
    }

    fn explain(&self, cause: &h2::Error) -> Error {
        let address = self.link.address;
        match self.heartbeat.cause.get() {
            None => broken(&self.link, cause),
            Some(Cause::WentSilent { silent_for }) => {
                let message = format!(
                    "the connection to {address} is dead: silent for {silent_for:?}, with a PING unanswered"
                );
                Error::new(ErrorKind::Timeout, message).because(crate::Reason::PingUnanswered)
            }
            Some(Cause::TooManyPings { next_interval }) => {
                let message = format!(
                    "{address} closed the connection for too many PINGs (GOAWAY too_many_pings), so they are now {next_interval:?} apart; "
                );
                let error =
                    Error::new(ErrorKind::Network, message).because(crate::Reason::TooManyPings);
                error.then_option("ping_interval", " sets that from the start")
            }
        }
    }
}

impl Checkout {
    pub(super) fn link(&self) -> &Arc<Link> {
        &self.0.link
    }

    pub(super) async fn send(
        self,
        mut head: Parts,
        body: RequestBody,
    ) -> Result<Response<ResponseBody>, Failure> {
        for name in
            ["connection", "keep-alive", "proxy-connection", "transfer-encoding", "te", "host"]
        {
            head.headers.remove(name);
        }
        let is_empty = body.is_end_stream();
        if let Some(length) = body.size_hint().exact()
            && (!is_empty || [Method::POST, Method::PUT, Method::PATCH].contains(&head.method))
        {
            head.headers.insert(header::CONTENT_LENGTH, length.into());
        }
        head.version = http::Version::HTTP_2;

        let opened = self.0.sender.clone().send_request(Request::from_parts(head, ()), is_empty);
        let (response, mut sink) = match opened {
            Ok(stream) => stream,
            Err(cause) => {
                self.0.link.retire();
                let error = self.0.explain(&cause);
                return Err(Failure { error, unprocessed: true, unsent: Some(body) });
            }
        };
        let upload = match body {
            _ if is_empty => None,
            RequestBody::Whole(bytes) => {
                // If the stream has failed, the response says why.
                let _ = sink.send_data(bytes, true);
                None
            }
            stream => Some(AbortOnDropHandle::new(tokio::spawn(upload(stream, sink)))),
        };
        match response.await {
            Ok(response) => Ok(response.map(|body| {
                let inflow = self.0.inflows.add(body);
                ResponseBody::from_chunks(stream::poll_fn(move |cx| {
                    // The response holds the connection's stream, and keeps the upload going.
                    let (Self(connection), _upload) = (&self, &upload);
                    inflow.poll_data(cx).map_err(|cause| connection.explain(&cause))
                }))
            })),
            Err(cause) => {
                // Only streams past a graceful GOAWAY's last one get it as their error.
                let turned_away = cause.is_go_away() && cause.reason() == Some(Reason::NO_ERROR);
                let refused = cause.reason() == Some(Reason::REFUSED_STREAM);
                if refused || !cause.is_reset() {
                    self.0.link.retire();
                }
                let unprocessed = cause.is_remote() && (turned_away || refused);
                Err(Failure { error: self.0.explain(&cause), unprocessed, unsent: None })
            }
        }
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        let mut usage = self.0.usage.lock();
        *usage = Usage { streams: usage.streams - 1, last_release: Instant::now() };
    }
}

/// Reads the body no faster than the server takes it.
async fn upload(mut body: RequestBody, mut sink: SendStream<Bytes>) {
    while let Some(frame) = body.frame().await {
        let Ok(frame) = frame else { return sink.send_reset(Reason::CANCEL) };
        let mut rest = frame.into_data().unwrap_or_default();
        while !rest.is_empty() {
            sink.reserve_capacity(rest.len());
            while sink.capacity() == 0 {
                let Some(Ok(_)) = poll_fn(|cx| sink.poll_capacity(cx)).await else { return };
            }
            if sink.send_data(rest.split_to(sink.capacity().min(rest.len())), false).is_err() {
                return;
            }
        }
    }
    let _ = sink.send_data(Bytes::new(), true);
}

/// `h2` does not list an I/O error as its source, and a TLS alert may be inside.
fn broken(link: &Link, cause: &h2::Error) -> Error {
    cause.get_io().map_or_else(|| link.broken(cause), |io| link.broken(io))
}
