//! Keeps a client's watch open while the engine resumes it upstream.

mod initial;
mod request;
mod session;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderValue, header};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};

pub use self::request::WatchRequest;
use self::session::{End, Session};
use super::{server::Response, upstream::Upstream};

/// None if the request is better passed through as it is.
pub async fn serve(request: WatchRequest, upstream: &Arc<Upstream>) -> Option<Response> {
    let mut session = Session::start(request, Arc::clone(upstream));
    // The headers wait for the server's, so that a refusal or an outage keeps its HTTP status.
    let begun = session.begin().await;
    let warnings = std::mem::take(&mut session.warnings);
    let (first, session) = match begun {
        Ok(first) => (first, Some(session)),
        Err(End::CannotList(_)) => return None,
        Err(End::Failed(status)) if status.is_expired() => (status.into_event(), None),
        Err(End::Failed(status)) => return Some(status.into_response()),
        Err(End::OnTime) => (Bytes::new(), None),
    };
    let rest = stream::unfold(session, async |session| {
        let mut session = session?;
        match session.next_batch().await {
            (chunk, None) => Some((chunk, Some(session))),
            (chunk, Some(End::OnTime)) => Some((chunk, None)),
            (chunk, Some(End::Failed(status) | End::CannotList(status))) => {
                Some(([chunk, status.into_event()].concat().into(), None))
            }
        }
    });
    let chunks =
        stream::iter([first]).chain(rest).filter(|chunk| std::future::ready(!chunk.is_empty()));
    let mut response = Response::new(BodyExt::boxed_unsync(StreamBody::new(
        chunks.map(|chunk| Ok(Frame::data(chunk))),
    )));
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
        .headers_mut()
        .insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache, private"));
    response.headers_mut().extend(warnings.into_iter().map(|value| (header::WARNING, value)));
    Some(response)
}
