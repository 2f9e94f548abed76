//! Keeps another program's followed log open through broken streams.
//!
//! It gives the bytes that one unbroken stream would, so it ends with the container's run. It asks
//! for nothing but the log, since the program may have no right to the pod.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderMap, Uri};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{
    line::Origin,
    reader::{Body, Host, Line, LogOptions, Reader},
};
use crate::{Client, Error, ErrorKind, Result, connect::is_true, failure::is_link_fault};

/// A client's request to follow a log.
#[derive(Clone, derive_more::Debug)]
#[debug("LogRequest({origin:?}, {options:?}, ..)")]
pub struct LogRequest {
    origin: Origin,
    options: LogOptions,
    headers: HeaderMap,
}

impl LogRequest {
    /// Reads the URI of a GET, and keeps `headers` to pass on. It gives none for any other request.
    /// That includes one that is malformed or has an unknown parameter: the server words the refusal.
    pub fn parse(uri: &Uri, headers: HeaderMap) -> Option<Self> {
        let segments: Vec<_> = uri.path().split('/').collect();
        let ["", "api", "v1", "namespaces", namespace, "pods", pod, "log"] = segments[..] else {
            return None;
        };
        if uri.path().contains('%') {
            return None;
        }
        let (mut options, mut container) = (LogOptions::default(), String::new());
        // Of a parameter that comes twice, the server takes the first.
        let parameters = Vec::from_iter(form_urlencoded::parse(uri.query()?.as_bytes()));
        for (name, value) in parameters.into_iter().rev() {
            let number = |least| value.parse::<u32>().ok().filter(|it| *it >= least).map(u64::from);
            match &*name {
                "container" => container = value.into(),
                "follow" => options.follow = is_true(&value),
                "insecureSkipTLSVerifyBackend" => {
                    options.insecure_skip_tls_verify_backend = is_true(&value)
                }
                "limitBytes" => options.limit_bytes = Some(number(1)?),
                "previous" => options.previous = is_true(&value),
                "sinceSeconds" => options.since_seconds = Some(number(1)?),
                "sinceTime" => {
                    let time: jiff::Timestamp = value.parse().ok()?;
                    options.since_time = jiff::Timestamp::from_second(time.as_second()).ok();
                }
                "tailLines" => options.tail_lines = Some(number(0)?),
                "timestamps" => options.timestamps = is_true(&value),
                "pretty" => {}
                _ => return None,
            }
        }
        let origin = Origin { namespace: namespace.into(), pod: pod.into(), container };
        let has_two_starts = options.since_seconds.is_some() && options.since_time.is_some();
        (options.follow && !has_two_starts).then_some(Self { origin, options, headers })
    }
}

/// A followed log that the server has accepted.
pub struct LogRelay {
    reading: BoxFuture<'static, Result<()>>,
    chunks: mpsc::Receiver<Bytes>,
    name: String,
}

struct Relayed {
    client: Client,
    request: LogRequest,
    give_up_after: Duration,
    chunks: mpsc::Sender<Bytes>,
    /// The client has had the head of its answer.
    answered: CancellationToken,
}

impl LogRelay {
    /// Opens the log. Later it tries to resume for `give_up_after` at a time.
    ///
    /// Only a dead connection gets a second try now, so that the client learns of a refusal or an
    /// outage as it would directly.
    pub async fn open(
        client: &Client,
        request: LogRequest,
        give_up_after: Duration,
    ) -> Result<Self> {
        match Self::open_once(client.clone(), request.clone(), give_up_after).await {
            Err(error) if is_link_fault(&error) => {
                Self::open_once(client.clone(), request, give_up_after).await
            }
            opened => opened,
        }
    }

    async fn open_once(
        client: Client,
        request: LogRequest,
        give_up_after: Duration,
    ) -> Result<Self> {
        let ((sender, chunks), answered) = (mpsc::channel(1), CancellationToken::new());
        let options = request.options.clone();
        let host =
            Relayed { client, request, give_up_after, chunks: sender, answered: answered.clone() };
        let (name, mut reading) = (host.name(), Reader::new(host, options, None).read().boxed());
        tokio::select! {
            biased;
            outcome = &mut reading => {
                if !answered.is_cancelled() {
                    outcome.clone()?;
                }
                reading = std::future::ready(outcome).boxed();
            }
            () = answered.cancelled() => {}
        }
        Ok(Self { reading, chunks, name })
    }

    /// Sends the log until the container stops. After an error, lines may be missing at its end.
    pub async fn send_to(self, outlet: &mpsc::Sender<Bytes>) -> Result<()> {
        let Self { reading, mut chunks, name } = self;
        let pass_on = async move {
            while let Some(chunk) = chunks.recv().await
                && outlet.send(chunk).await.is_ok()
            {}
        };
        tokio::join!(reading, pass_on).0.map_err(|error| error.context(name))
    }
}

impl Host for Relayed {
    async fn open(&self, options: LogOptions, _: bool) -> Result<Body> {
        let LogRequest { origin, headers, .. } = &self.request;
        origin.open(&self.client, options, (headers, self.client.request_timeout()), ()).await
    }

    async fn send(&mut self, lines: Vec<Line>) -> Result<()> {
        self.started();
        let chunk = Vec::from_iter(lines.iter().map(|(bytes, _)| &bytes[..])).concat();
        let sent = self.chunks.send(chunk.into()).await;
        sent.map_err(|_| Error::new(ErrorKind::Closed, "the log's reader has gone"))
    }

    /// Only a break can tell the client.
    async fn tell_of_gap(&mut self, gap: Error) -> Result<()> {
        Err(gap)
    }

    fn started(&mut self) {
        self.answered.cancel();
    }

    fn give_up_after(&self) -> Option<Duration> {
        Some(if self.answered.is_cancelled() { self.give_up_after } else { Duration::ZERO })
    }

    fn name(&self) -> String {
        format!("the log of pod {}", self.request.origin.pod)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_followed_log_that_we_understand_is_taken() {
        let parse = |rest| {
            let uri = format!("/api/v1/namespaces/a/pods/{rest}").parse().unwrap();
            LogRequest::parse(&uri, HeaderMap::new())
                .map(|log| (log.origin.container, log.options.tail_lines, log.options.timestamps))
        };
        assert_eq!(
            parse("b/log?follow=true&timestamps=false&previous=false"),
            Some(("".into(), None, false))
        );
        assert_eq!(
            parse("b/log?container=c&follow&tailLines=0&tailLines=5&timestamps=1&pretty=false"),
            Some(("c".into(), Some(0), true))
        );
        for rest in [
            "b/log",
            "b/log?follow=false",
            "b/log?follow&limitBytes=0",
            "b/log?follow&stream=Stderr",
            "b/log?follow&tailLines=-1",
            "b%2F/log?follow",
            "b/exec?follow",
        ] {
            assert_eq!(parse(rest), None, "{rest}");
        }
    }
}
