//! Keeps a client's followed log open while the library resumes it upstream.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use http::{Method, Request, header};
use kube_vigil::internal::{self, LogRelay, LogRequest};

use super::{
    answer::{self, Answer, Break},
    forward::{is_true, strip_for_relay},
    status::Status,
    upstream::Upstream,
};
use crate::terminal;

/// These mean the same in a resumed request, or the library allows for them.
const PASSED_ON: [&str; 5] =
    ["container", "insecureSkipTLSVerifyBackend", "sinceSeconds", "sinceTime", "tailLines"];

/// None for any other request. That includes a log that cannot be resumed exactly, such as one
/// with `limitBytes`, and a malformed one: the server words the refusal.
pub fn parse<B>(request: &Request<B>) -> Option<LogRequest> {
    let segments: Vec<_> = request.uri().path().split('/').collect();
    let ["", "api", "v1", "namespaces", namespace, "pods", pod, "log"] = segments[..] else {
        return None;
    };
    let is_escaped = namespace.contains('%') || pod.contains('%');
    if is_escaped
        || request.method() != Method::GET
        || request.headers().contains_key(header::UPGRADE)
    {
        return None;
    }
    let (mut parameters, mut follows) = (BTreeMap::new(), false);
    for (name, value) in form_urlencoded::parse(request.uri().query()?.as_bytes()) {
        match &*name {
            "follow" => follows = is_true(&value),
            "timestamps" => {
                parameters.extend(is_true(&value).then(|| ("timestamps", "true".into())))
            }
            "previous" if !is_true(&value) => {}
            "pretty" => {}
            "sinceSeconds" | "tailLines" if value.parse::<u32>().is_err() => return None,
            _ => {
                let name = PASSED_ON.into_iter().find(|known| *known == name)?;
                parameters.entry(name).or_insert(value.into_owned());
            }
        }
    }
    let mut headers = request.headers().clone();
    strip_for_relay(&mut headers);
    let (namespace, pod) = (namespace.to_owned(), pod.to_owned());
    follows.then(|| LogRequest { namespace, pod, parameters, headers, ..LogRequest::default() })
}

pub async fn serve(request: LogRequest, upstream: &Arc<Upstream>) -> Answer {
    let request = LogRequest { give_up_after: upstream.settings.give_up_after, ..request };
    let opened = match LogRelay::open(&upstream.client, request.clone()).await {
        // It may have met a dead connection.
        Err(error) if internal::is_link_fault(&error) => {
            LogRelay::open(&upstream.client, request).await
        }
        opened => opened,
    };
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_log_that_can_be_resumed_exactly_is_taken() {
        let parse = |rest| {
            let request = Request::get(format!("/api/v1/namespaces/a/pods/{rest}")).body(());
            parse(&request.unwrap()).map(|log| Vec::from_iter(log.parameters.into_keys()).join(","))
        };
        assert_eq!(parse("b/log?follow=true&timestamps=false&previous=false").unwrap(), "");
        assert_eq!(
            parse("b/log?container=c&follow&tailLines=0&timestamps=1&pretty=false").unwrap(),
            "container,tailLines,timestamps"
        );
        for rest in [
            "b/log",
            "b/log?follow=false",
            "b/log?follow&limitBytes=9",
            "b/log?follow&previous=true",
            "b/log?follow&stream=Stderr",
            "b/log?follow&tailLines=-1",
            "b%2F/log?follow",
            "b/exec?follow",
        ] {
            assert_eq!(parse(rest), None, "{rest}");
        }
    }
}
