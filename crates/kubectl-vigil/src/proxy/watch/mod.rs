//! Keeps a client's watch open while the engine resumes it upstream.

mod initial;
mod request;
mod session;

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, StatusCode, header};
use hyper::body::Incoming;
use tokio::sync::mpsc;

pub use self::request::WatchRequest;
use self::session::{End, Session};
use super::{
    answer::{self, Answer, Break, Response},
    forward::forward_holding,
    upstream::Upstream,
};

/// `watch` is what `request` asks for.
pub async fn serve(
    watch: WatchRequest,
    request: Request<Incoming>,
    upstream: &Arc<Upstream>,
) -> Answer {
    let is_websocket = request.headers().contains_key(header::UPGRADE);
    if !is_websocket && let Some(response) = relay(watch.clone(), upstream).await? {
        return Ok(response);
    }
    let page_entry = Arc::new(upstream.status_page.add(&watch.relay));
    page_entry.pass_through();
    let passed = forward_holding(request, upstream, Arc::clone(&page_entry)).await;
    let passed = passed.inspect_err(|cause| page_entry.fail(cause))?;
    match passed.status() {
        // The refusal may have been a passing one, as from a server that has only just started.
        StatusCode::OK if !is_websocket => {
            let again = relay(watch, upstream).await.ok().flatten();
            Ok(again.filter(|response| response.status() == StatusCode::OK).unwrap_or(passed))
        }
        StatusCode::SWITCHING_PROTOCOLS => Ok(passed),
        refusal => {
            page_entry.fail(format_args!("the server answered {refusal}"));
            Ok(passed)
        }
    }
}

/// None if the request is better passed through as it is.
async fn relay(request: WatchRequest, upstream: &Arc<Upstream>) -> Result<Option<Response>, Break> {
    let mut session = Session::start(request, Arc::clone(upstream));
    // The headers wait for the server's, so that a refusal or an outage looks as it would directly.
    let begun = match session.begin().await {
        Err(End::CannotList) => return Ok(None),
        Err(End::Refused(status)) => return Ok(Some(status.into_response())),
        Err(End::Broken(cause)) => return Err(cause),
        begun => begun,
    };
    let warnings = std::mem::take(&mut session.warnings);
    let mut response = answer::streamed("application/json", |outlet| async move {
        let end = match begun {
            Ok(first) => pump(&mut session, first, &outlet).await,
            Err(end) => end,
        };
        session.conclude(end)
    });
    response.headers_mut().extend(warnings.into_iter().map(|value| (header::WARNING, value)));
    Ok(Some(response))
}

async fn pump(session: &mut Session, first: Bytes, outlet: &mpsc::Sender<Bytes>) -> End {
    let _ = outlet.send(first).await;
    loop {
        // Room comes first, so that no event is taken that cannot be sent.
        let room = tokio::select! {
            biased;
            Ok(room) = outlet.reserve() => room,
            () = session.overdue() => return session.time_out_unread(),
        };
        let (batch, end) = session.next_batch().await;
        room.send(batch);
        if let Some(end) = end {
            return end;
        }
    }
}
