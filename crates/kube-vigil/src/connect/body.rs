//! Request and response bodies, over either version of HTTP.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http_body::{Body, Frame, SizeHint};
use http_body_util::{StreamBody, combinators::UnsyncBoxBody};
use parking_lot::Mutex;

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
#[derive(Default, derive_more::Debug)]
#[debug("ResponseBody {{ .. }}")]
pub struct ResponseBody(Option<Mutex<Box<dyn Body<Data = Bytes, Error = Error> + Send + Unpin>>>);

impl ResponseBody {
    pub(crate) fn new(
        body: impl Body<Data = Bytes, Error = Error> + Send + Unpin + 'static,
    ) -> Self {
        // The mutex is never locked. It makes a response `Sync`, which an upgraded connection is not.
        Self(Some(Mutex::new(Box::new(body))))
    }

    pub(crate) fn from_chunks(chunks: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Self {
        Self::new(StreamBody::new(Box::pin(chunks.map_ok(Frame::data))))
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let Some(body) = &mut self.0 else { return Poll::Ready(None) };
        let frame = std::task::ready!(Pin::new(body.get_mut()).poll_frame(cx));
        if !matches!(frame, Some(Ok(_))) {
            self.0 = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }
}
