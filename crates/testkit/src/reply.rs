//! Responses of the scripted proxy, and ways to spoil them.

use crate::protobuf;
use bytes::{Bytes, BytesMut};
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt, future};
use http::{HeaderMap, HeaderName, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use serde_json::{Value, json};
use std::io;
use std::time::Duration;
use tokio::time::sleep;

type Chunks = BoxStream<'static, io::Result<Bytes>>;

/// A response on its way to the client. An error in `body` aborts the stream.
pub struct Reply {
    pub code: u16,
    pub headers: HeaderMap,
    pub body: BoxStream<'static, io::Result<Bytes>>,
}

impl Reply {
    /// Any bytes, labelled as JSON.
    pub fn new(code: u16, body: impl Into<Bytes>) -> Self {
        let body = stream::iter([Ok(body.into())]).boxed();
        Self { code, headers: HeaderMap::new(), body }
            .with_header("content-type", "application/json")
    }

    pub fn text(code: u16, body: impl Into<Bytes>) -> Self {
        Self::new(code, body).with_header("content-type", "text/plain")
    }

    /// An HTTP error with a Status body.
    pub fn status(code: u16, reason: &str) -> Self {
        Self::new(code, failure(code, reason).to_string())
    }

    /// A 200 whose only event is an ERROR.
    pub fn error_event(code: u16, reason: &str) -> Self {
        Self::new(200, format!("{}\n", json!({"type": "ERROR", "object": failure(code, reason)})))
    }

    pub fn with_header(mut self, name: &str, value: &str) -> Self {
        self.headers.insert(
            name.parse::<HeaderName>().expect("a header name"),
            value.parse().expect("a header value"),
        );
        self
    }

    /// Replaces each line, given without its newline, or drops it for `None`.
    pub fn map_lines(self, mut edit: impl FnMut(&str) -> Option<String> + Send + 'static) -> Self {
        assert!(!self.is_protobuf(), "protobuf has no lines: use `forward_as_json`");
        self.map_pieces(|lines| {
            lines.try_filter_map(move |line| {
                let edited = edit(String::from_utf8_lossy(&line).trim_end_matches('\n'));
                future::ok(edited.map(|line| Bytes::from(line + "\n")))
            })
        })
    }

    /// Edits each event of a watch, or the whole of a list, or drops it for `None`.
    pub fn map_json(self, mut edit: impl FnMut(Value) -> Option<Value> + Send + 'static) -> Self {
        self.map_lines(move |line| match serde_json::from_str(line) {
            Ok(value) => edit(value).map(|value| value.to_string()),
            Err(_) => Some(line.to_owned()),
        })
    }

    /// Drops the events, in either format, that contain this text.
    pub fn without_events(self, text: &'static str) -> Self {
        self.map_pieces(|events| {
            events.try_filter(move |event| {
                future::ready(!String::from_utf8_lossy(event).contains(text))
            })
        })
    }

    /// Edits each object of a list or a watch that is in protobuf.
    pub fn map_protobuf(self, edit: impl Fn(&[u8]) -> Vec<u8> + Send + 'static) -> Self {
        if !self.is_protobuf() || self.code != 200 {
            return self;
        }
        self.map_pieces(|pieces| {
            pieces.map_ok(move |piece| protobuf::map_objects(&piece, &edit).into())
        })
    }

    pub fn is_protobuf(&self) -> bool {
        self.content_type().starts_with(protobuf::MEDIA_TYPE)
    }

    /// Sends `bytes` ahead of the body.
    pub fn prepend(self, bytes: impl Into<Bytes>) -> Self {
        let first = stream::iter([Ok(bytes.into())]);
        self.map_body(|body| first.chain(body))
    }

    /// Sends the body in pieces of at most `size` bytes.
    pub fn rechunk(self, size: usize) -> Self {
        self.map_body(|body| {
            body.map_ok(move |chunk| {
                let starts = (0..chunk.len()).step_by(size);
                stream::iter(
                    starts.map(move |start| Ok(chunk.slice(start..chunk.len().min(start + size)))),
                )
            })
            .try_flatten()
        })
    }

    /// Ends the body cleanly after `count` lines or events. Add [`Reply::then_abort`] or [`Reply::then_stall`]
    /// for another ending.
    pub fn take_lines(self, count: usize) -> Self {
        self.map_pieces(|pieces| pieces.take(count))
    }

    /// Sends `whole` lines and half of the next, then aborts the stream.
    pub fn cut_mid_line(self, whole: usize) -> Self {
        let halve = move |(index, line): (usize, io::Result<Bytes>)| {
            line.map(|line| if index == whole { line.slice(..line.len() / 2) } else { line })
        };
        self.map_pieces(|pieces| pieces.take(whole + 1).enumerate().map(halve)).then_abort()
    }

    /// Ends the body cleanly, between events, after `duration`.
    pub fn end_after(self, duration: Duration) -> Self {
        self.end_when(sleep(duration))
    }

    /// Ends the body cleanly, between events, once `signal` resolves.
    pub fn end_when(self, signal: impl Future<Output = ()> + Send + 'static) -> Self {
        self.map_pieces(|pieces| pieces.take_until(signal))
    }

    /// Sends the headers and then nothing, while the connection stays alive.
    pub fn stall(self) -> Self {
        self.map_body(|_| stream::pending())
    }

    /// Stalls once `signal` resolves.
    pub fn stall_when(self, signal: impl Future<Output = ()> + Send + 'static) -> Self {
        self.end_when(signal).then_stall()
    }

    /// Stalls where the body would have ended.
    pub fn then_stall(self) -> Self {
        self.map_body(|body| body.chain(stream::pending()))
    }

    /// Aborts the stream where the body would have ended.
    pub fn then_abort(self) -> Self {
        let abort = async {
            // An abort discards what has not been written yet.
            sleep(Duration::from_millis(200)).await;
            Err(io::Error::other("aborted by the script"))
        };
        self.map_body(|body| body.chain(stream::once(abort)))
    }

    /// Withholds the headers until the body has a first byte, or ends.
    pub async fn after_first_byte(mut self) -> Self {
        let first = self.body.next().await;
        self.map_body(|rest| stream::iter(first).chain(rest))
    }

    pub fn map_body<S>(
        self,
        change: impl FnOnce(BoxStream<'static, io::Result<Bytes>>) -> S,
    ) -> Self
    where
        S: Stream<Item = io::Result<Bytes>> + Send + 'static,
    {
        Self { body: change(self.body).boxed(), ..self }
    }

    /// Changes the lines of JSON, the events of a watch in protobuf, or any other body as a whole.
    fn map_pieces<S>(self, change: impl FnOnce(Chunks) -> S) -> Self
    where
        S: Stream<Item = io::Result<Bytes>> + Send + 'static,
    {
        let first_len: fn(&[u8], usize) -> Option<usize> = if !self.is_protobuf() {
            |bytes, searched| {
                Some(searched + bytes[searched..].iter().position(|byte| *byte == b'\n')? + 1)
            }
        } else if self.content_type().ends_with("stream=watch") {
            |bytes, _| {
                Some(4 + u32::from_be_bytes(*bytes.first_chunk()?) as usize)
                    .filter(|len| *len <= bytes.len())
            }
        } else {
            |_, _| None
        };
        self.map_body(|body| change(pieces(body, first_len).boxed()))
    }

    fn content_type(&self) -> &str {
        self.headers.get("content-type").and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    pub(crate) fn relayed(response: Response<Incoming>) -> Self {
        let (mut head, body) = response.into_parts();
        for name in ["content-length", "transfer-encoding", "connection"] {
            head.headers.remove(name);
        }
        let body = body.into_data_stream().map_err(io::Error::other).fuse().boxed();
        Self { code: head.status.as_u16(), headers: head.headers, body }
    }

    pub(crate) fn into_response(
        self,
    ) -> Response<StreamBody<BoxStream<'static, io::Result<Frame<Bytes>>>>> {
        let mut response = Response::new(StreamBody::new(self.body.map_ok(Frame::data).boxed()));
        *response.status_mut() = self.code.try_into().expect("an HTTP status code");
        *response.headers_mut() = self.headers;
        response
    }
}

fn failure(code: u16, reason: &str) -> Value {
    json!({
        "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
        "code": code, "reason": reason, "message": format!("scripted {reason}"),
    })
}

/// Regroups chunks. `first_len` gets the bytes so far, and how many of them it has seen before.
fn pieces(
    body: Chunks,
    first_len: fn(&[u8], usize) -> Option<usize>,
) -> impl Stream<Item = io::Result<Bytes>> + Send {
    stream::try_unfold((body.fuse(), BytesMut::new()), move |(mut body, mut buffer)| async move {
        let mut searched = 0;
        let end = loop {
            if let Some(len) = first_len(&buffer, searched) {
                break len;
            }
            searched = buffer.len();
            match body.try_next().await? {
                Some(chunk) => buffer.extend_from_slice(&chunk),
                None => break searched,
            }
        };
        Ok((end > 0).then(|| (buffer.split_to(end).freeze(), (body, buffer))))
    })
}
