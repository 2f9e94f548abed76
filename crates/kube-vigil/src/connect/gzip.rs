//! Asks for gzip where it pays, and inflates the answer as it streams.
//!
//! It makes a list a tenth of the size, and costs both sides CPU. So it is for links that leave
//! the cluster, where the bytes are the dearer of the two. Loopback may be the mouth of a tunnel,
//! which only its speed shows.

use std::{
    io::Write,
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use http::{Response, header};
use http_body::{Body, Frame};

use super::{
    body::ResponseBody,
    config::{Environment, Profile},
};
use crate::{Error, ErrorKind, Result};

/// A few bytes can inflate to very many, so they are handed on in pieces of about this size.
const PIECE: usize = 64 * 1024;

/// Put this in the extensions of a request whose answer may be large.
#[derive(Clone, Copy)]
pub(crate) struct Compressible;

/// In the extensions of an answer that came plain, though the client allows gzip.
#[derive(Clone, Copy)]
pub(crate) struct Uncompressed;

/// When a client asks for gzip.
pub(super) struct Gzip {
    is_allowed: bool,
    is_far: AtomicBool,
}

impl Gzip {
    /// In the server's own cluster, a slow list shows a busy server, which gzip would make busier.
    pub(super) fn new(profile: &Profile, environment: &Environment, is_proxied: bool) -> Self {
        let host = &*profile.server.host;
        let own_cluster = environment.text("KUBERNETES_SERVICE_HOST");
        let is_own_cluster = own_cluster.is_some_and(|own| own.trim_matches(['[', ']']) == host)
            || host.starts_with("kubernetes.default");
        Self {
            is_allowed: (is_proxied || !is_own_cluster) && !profile.cluster.disable_compression,
            is_far: (is_proxied || !profile.server.is_loopback()).into(),
        }
    }

    pub(super) fn is_allowed(&self) -> bool {
        self.is_allowed
    }

    pub(super) fn pays(&self) -> bool {
        self.is_far.load(Relaxed)
    }

    pub(super) fn note_slow_link(&self) {
        self.is_far.store(true, Relaxed);
    }
}

pub(super) fn inflate(mut response: Response<ResponseBody>) -> Response<ResponseBody> {
    let encoding = response.headers().get(header::CONTENT_ENCODING);
    if !encoding.is_some_and(|name| name.as_bytes().eq_ignore_ascii_case(b"gzip")) {
        response.extensions_mut().insert(Uncompressed);
        return response;
    }
    response.headers_mut().remove(header::CONTENT_ENCODING);
    response.headers_mut().remove(header::CONTENT_LENGTH);
    response.map(|body| ResponseBody::new(Inflating::new(body)))
}

struct Inflating<B> {
    /// Gone after its end.
    body: Option<B>,
    unread: Bytes,
    decoder: MultiGzDecoder<Vec<u8>>,
}

impl<B> Inflating<B> {
    fn new(body: B) -> Self {
        Self { body: Some(body), unread: Bytes::new(), decoder: MultiGzDecoder::new(Vec::new()) }
    }

    fn next_piece(&mut self) -> std::io::Result<Bytes> {
        while !self.unread.is_empty() && self.decoder.get_ref().len() < PIECE {
            match self.decoder.write(&self.unread)? {
                0 => return Err(std::io::ErrorKind::InvalidData.into()),
                taken => self.unread.advance(taken),
            }
        }
        if self.body.is_none() {
            self.decoder.try_finish()?;
        } else if self.unread.is_empty() {
            // An event must not wait in the decoder for the next one.
            self.decoder.flush()?;
        }
        Ok(std::mem::take(self.decoder.get_mut()).into())
    }
}

impl<B: Body<Data = Bytes, Error = Error> + Unpin> Body for Inflating<B> {
    type Data = Bytes;
    type Error = Error;

    /// A piece may be empty: on a slow link, that still shows that bytes are coming.
    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let this = &mut *self;
        let Some(body) = &mut this.body else { return Poll::Ready(None) };
        if this.unread.is_empty() {
            match ready!(Pin::new(body).poll_frame(cx)).transpose()? {
                Some(frame) => this.unread = frame.into_data().unwrap_or_default(),
                None => this.body = None,
            }
        }
        let piece = this.next_piece().map_err(|cause| {
            Error::caused_by(ErrorKind::Network, "the answer's gzip is damaged or cut off", &cause)
        });
        Poll::Ready(Some(piece.map(Frame::data)))
    }
}

#[cfg(test)]
mod tests {
    use flate2::{Compression, write::GzEncoder};
    use futures_util::{FutureExt, StreamExt, stream};
    use http_body_util::{BodyExt, StreamBody};

    use super::*;

    fn gzip(plain: &[u8]) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    }

    async fn pieces(bytes: &[u8], chunk: usize) -> Result<Vec<Bytes>> {
        let frames = bytes.chunks(chunk).map(|it| Ok(Frame::data(Bytes::copy_from_slice(it))));
        let (mut body, mut pieces) =
            (Inflating::new(StreamBody::new(stream::iter(frames))), vec![]);
        while let Some(frame) = body.frame().await {
            pieces.push(frame?.into_data().unwrap());
        }
        Ok(pieces)
    }

    #[tokio::test]
    async fn several_members_inflate_in_any_chunks_and_in_small_pieces() {
        let (first, second) = (vec![b'a'; 4 << 20], b"and the rest");
        let bytes = [gzip(&first), gzip(second)].concat();
        for chunk in [1, 7, 1000, usize::MAX] {
            let pieces = pieces(&bytes, chunk).await.unwrap();
            assert!(pieces.iter().all(|piece| piece.len() <= 3 * PIECE));
            assert!(pieces.concat() == [&first[..], second].concat());
        }
    }

    #[tokio::test]
    async fn each_member_comes_out_while_the_body_is_still_open() {
        let events = [&b"first event"[..], &[b'a'; 200_000], b"third"];
        for (count, chunk) in [(1, 1), (1, usize::MAX), (2, 7), (3, 7), (3, usize::MAX)] {
            let bytes = events[..count].iter().flat_map(|event| gzip(event)).collect::<Vec<_>>();
            let frames = bytes.chunks(chunk).map(|it| Ok(Frame::data(Bytes::copy_from_slice(it))));
            let mut body =
                Inflating::new(StreamBody::new(stream::iter(frames).chain(stream::pending())));
            let mut plain = Vec::new();
            while let Some(frame) = body.frame().now_or_never() {
                plain.extend(frame.unwrap().unwrap().into_data().unwrap());
            }
            assert!(plain == events[..count].concat(), "{count} in chunks of {chunk}");
        }
    }

    #[tokio::test]
    async fn a_cut_or_a_changed_byte_is_an_error() {
        let bytes = gzip(b"{\"items\":[1,2,3]}");
        for at in 10..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            assert!(pieces(&bytes[..at], 5).await.is_err(), "cut at {at}");
            assert!(pieces(&changed, 5).await.is_err(), "changed at {at}");
        }
    }
}
