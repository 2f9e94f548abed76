//! Keeps a client's followed log open while the library resumes it upstream.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Request, header};
use kube_vigil::relay::{LogRelay, LogRequest};

use super::{
    answer::{self, Answer, Break},
    forward::strip_for_relay,
    status::Status,
    upstream::Upstream,
};
use crate::terminal;

pub fn parse<B>(request: &Request<B>) -> Option<LogRequest> {
    if request.method() != Method::GET || request.headers().contains_key(header::UPGRADE) {
        return None;
    }
    let mut headers = request.headers().clone();
    strip_for_relay(&mut headers);
    LogRequest::parse(request.uri(), headers)
}

pub async fn serve(request: LogRequest, upstream: &Arc<Upstream>) -> Answer {
    let opened = LogRelay::open(&upstream.client, request, upstream.settings.give_up_after).await;
    let relay = match opened {
        Ok(relay) => relay,
        Err(error) => {
            upstream.failed(&error);
            return Status::try_from(&error).map(Status::into_response);
        }
    };
    Ok(answer::streamed("text/plain", |outlet| async move {
        relay.send_to(&outlet).await.map(|()| Bytes::new()).map_err(|error| {
            if !outlet.is_closed() {
                terminal::say(format_args!("proxy: {error}"));
            }
            Break::new(error)
        })
    }))
}
