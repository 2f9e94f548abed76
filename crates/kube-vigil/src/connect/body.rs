//! Request and response bodies, over either version of HTTP.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;

use super::{
    gzip::Inflating,
    pool::{http1, http2},
};
use crate::{Error, Result};

pub(crate) enum RequestBody {
    Whole(Bytes),
    Stream(UnsyncBoxBody<Bytes, Error>),
}

impl RequestBody {
    pub(super) fn try_clone(&self) -> Option<Self> {
        match self {
            Self::Whole(bytes) => Some(Self::Whole(bytes.clone())),
            Self::Stream(_) => None,
        }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        match self.get_mut() {
            Self::Whole(bytes) if bytes.is_empty() => Poll::Ready(None),
            Self::Whole(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Self::Stream(body) => Pin::new(body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Whole(bytes) => bytes.is_empty(),
            Self::Stream(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Stream(body) => body.size_hint(),
        }
    }
}

/// A response's body. It keeps its connection open until it ends or is dropped.
pub struct ResponseBody(pub(super) Incoming);

pub(super) enum Incoming {
    Http1(http1::Incoming),
    Http2(http2::Incoming),
    Gzip(Box<Inflating>),
    Ended,
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let frame = std::task::ready!(match &mut self.0 {
            Incoming::Http1(body) => body.poll_frame(cx),
            Incoming::Http2(body) => body.poll_frame(cx),
            Incoming::Gzip(body) => body.poll_frame(cx),
            Incoming::Ended => Poll::Ready(None),
        });
        if !matches!(frame, Some(Ok(_))) {
            self.0 = Incoming::Ended;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.0, Incoming::Ended)
    }
}

impl fmt::Debug for ResponseBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
