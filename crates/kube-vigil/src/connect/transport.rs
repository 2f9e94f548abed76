//! Requests as they are, over the client's connections and with its credentials.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response, header};
use http_body::Body;
use http_body_util::{BodyExt, StreamBody};
use tokio::time::timeout;

use super::{
    body::{RequestBody, ResponseBody},
    client::Client,
    pool::{Alone, OnBehalf, PATIENCE},
    websocket::has_heartbeat,
};
use crate::{Error, ErrorKind, Result, failure::is_link_fault};

/// Sends requests of the crate `http`, whose URI is a path and a query. Any status is `Ok`, and
/// [`refusal`](crate::relay::refusal) makes an error of one. For a call that is retried, use
/// [`Client::raw`].
#[derive(Clone, Copy, Debug)]
pub struct Transport<'a>(&'a Client);

/// The kind of PING that the API server itself answers on a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heartbeat {
    /// Nothing is known to stand in front of it.
    Http2,
    /// A WebSocket gets through what stands in front of it.
    WebSocket,
    /// Only the nearest hop answers, if anything does.
    Missing,
}

impl Client {
    /// For programs that [pass on](crate::relay) the requests of others, or examine the path.
    pub fn transport(&self) -> Transport<'_> {
        Transport(self)
    }
}

impl Transport<'_> {
    /// Sends one request. Only the dial has a deadline.
    ///
    /// With an `Upgrade` header it goes over HTTP/1.1, and `hyper::upgrade::on` takes the response.
    pub async fn send(self, request: Request<Bytes>) -> Result<Response<ResponseBody>> {
        self.0.send(request).await
    }

    /// Like [`send`](Self::send), over a new HTTP/1.1 connection, on which no PING is sent.
    pub async fn send_alone(self, mut request: Request<Bytes>) -> Result<Response<ResponseBody>> {
        request.extensions_mut().insert(Alone);
        self.0.send(request).await
    }

    /// Like [`send`](Self::send), with a body that is passed on as it arrives.
    pub async fn send_streaming<B>(self, request: Request<B>) -> Result<Response<ResponseBody>>
    where
        B: Body<Data = Bytes, Error: std::error::Error + 'static> + Send + 'static,
    {
        let broke = |cause: B::Error| {
            Error::caused_by(ErrorKind::Network, "the request's body broke off", &cause)
        };
        let request = request.map(|body| RequestBody::Stream(body.map_err(broke).boxed_unsync()));
        self.0.send_body(request).await
    }

    /// Sends another program's request. A read that meets a dead connection gets a second try.
    ///
    /// Unless it asks for a stream, the head and then each piece of the body must come within the
    /// client's request timeout.
    pub async fn forward(self, request: Request<Bytes>) -> Result<Response<ResponseBody>> {
        let is_read =
            request.method().is_safe() && !request.headers().contains_key(header::UPGRADE);
        match self.forward_once(request.clone()).await {
            Err(error) if is_read && is_link_fault(&error) => self.forward_once(request).await,
            outcome => outcome,
        }
    }

    async fn forward_once(self, mut request: Request<Bytes>) -> Result<Response<ResponseBody>> {
        if may_be_silent(&request) {
            return self.0.send(request).await;
        }
        request.extensions_mut().insert(OnBehalf);
        let limit = self.0.request_timeout();
        let (response, handle) = self.0.send_within(request, limit, limit).await?;
        Ok(response.map(|body| {
            let frames = stream::try_unfold((body, handle), move |(mut body, handle)| async move {
                let frame =
                    timeout(limit, body.frame()).await.map_err(|_| handle.timed_out(limit))?;
                Ok(frame.transpose()?.map(|frame| (frame, (body, handle))))
            });
            ResponseBody::new(StreamBody::new(Box::pin(frames)))
        }))
    }

    /// Finds out which PINGs reach the server, by this watch request if need be. Another request
    /// must have been answered before.
    pub async fn heartbeat(self, watch: Request<Bytes>) -> Heartbeat {
        if self.0.0.pool.ping_gap().is_none() {
            Heartbeat::Http2
        } else if has_heartbeat(self.0, watch).await {
            Heartbeat::WebSocket
        } else {
            Heartbeat::Missing
        }
    }

    /// A connection with PINGs is given up after this much silence.
    pub fn ping_bound(self) -> Duration {
        self.0.0.pool.ping_interval().saturating_add(PATIENCE)
    }
}

/// Whether the server itself sets this request no deadline.
fn may_be_silent(request: &Request<Bytes>) -> bool {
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
pub(crate) fn is_true(value: &str) -> bool {
    value != "0" && !value.eq_ignore_ascii_case("false")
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
                may_be_silent(&Request::get(target).body(Bytes::new()).unwrap()),
                is_stream,
                "{target}"
            );
        }
    }
}
