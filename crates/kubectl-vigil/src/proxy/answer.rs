//! What a client gets for its request: a response, or a break.

use std::{fmt, future::ready, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderValue, header};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use tokio::{sync::mpsc, time::sleep};
use tokio_util::task::AbortOnDropHandle;

/// A break discards what has not left for the client yet, so that gets this long to leave.
const PAUSE_BEFORE_BREAK: Duration = Duration::from_millis(100);

pub type Answer = Result<Response, Break>;
pub type Response = http::Response<UnsyncBoxBody<Bytes, Break>>;

/// Ends a request as a lost connection would. HTTP/1.1 closes, and HTTP/2 resets the stream.
///
/// Clients retry that without end. An invented status is news to them: kopf exits after nine 503s,
/// and kubernetes-fluent-client takes an ERROR event for an object.
#[derive(Debug)]
pub struct Break(String);

impl Break {
    pub fn new(cause: impl fmt::Display) -> Self {
        Self(cause.to_string())
    }
}

impl fmt::Display for Break {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Break {}

/// A response whose body `write` sends, and whose last bytes it returns.
///
/// `write` runs as a task of its own, so it can keep a deadline while the client does not read.
/// It is cancelled when the client leaves.
pub fn streamed<F>(
    content_type: &'static str,
    write: impl FnOnce(mpsc::Sender<Bytes>) -> F,
) -> Response
where
    F: Future<Output = Result<Bytes, Break>> + Send + 'static,
{
    let (sender, mut chunks) = mpsc::channel(1);
    let writer = AbortOnDropHandle::new(tokio::spawn(write(sender)));
    let end = async {
        let end = writer.await.unwrap_or_else(|error| Err(Break::new(error)));
        if end.is_err() {
            sleep(PAUSE_BEFORE_BREAK).await;
        }
        end
    };
    let chunks = stream::poll_fn(move |cx| chunks.poll_recv(cx)).map(Ok).chain(stream::once(end));
    let frames = chunks.try_filter(|chunk| ready(!chunk.is_empty())).map_ok(Frame::data);
    let mut response = Response::new(StreamBody::new(frames).boxed_unsync());
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
    response
}
