//! Opens one raw watch, and notes when each thing happens to it.

use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http_body_util::BodyExt;
use kube_vigil::{
    Error,
    relay::{self, ResponseBody},
};
use serde_json::Value;
use tokio::time::{Instant, timeout};

/// How long past its own timeout a watch may stay open.
pub const OVERDUE: Duration = Duration::from_secs(6);
/// Every watch here is of one object at most.
const SIZE_LIMIT: usize = 8 << 20;

pub struct Trace {
    /// The time that the server was asked to keep it open.
    pub asked: Duration,
    /// Each with the time since the request.
    pub events: Vec<(Duration, Value)>,
    pub ended_after: Duration,
    pub end: End,
}

pub enum End {
    Closed,
    /// The answer was no success.
    Refused(Error),
    Broken(Error),
    /// We gave up on it.
    Overdue,
}

pub fn request(path: &str, parameters: &[(&str, &str)], asked: Duration) -> http::Request<Bytes> {
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(parameters)
        .append_pair("watch", "true")
        .append_pair("timeoutSeconds", &asked.as_secs().to_string())
        .finish();
    http::Request::get(format!("{path}?{query}")).body(Bytes::new()).unwrap_or_default()
}

impl Trace {
    pub async fn record(
        send: impl Future<Output = Result<Response<ResponseBody>, Error>>,
        asked: Duration,
    ) -> Self {
        let (started, mut events) = (Instant::now(), Vec::new());
        let read = async {
            let response = send.await?;
            if !response.status().is_success() {
                return Ok(End::Refused(relay::refusal(response).await));
            }
            let (mut body, mut unread, mut size) = (response.into_body(), Vec::new(), 0);
            while let Some(frame) = body.frame().await
                && size < SIZE_LIMIT
            {
                let chunk = frame?.into_data().unwrap_or_default();
                size += chunk.len();
                unread.extend(chunk);
                while let Some(end) = memchr::memchr(b'\n', &unread) {
                    let line: Vec<u8> = unread.drain(..=end).collect();
                    events.push((
                        started.elapsed(),
                        serde_json::from_slice(&line).unwrap_or_default(),
                    ));
                }
            }
            Ok(End::Closed)
        };
        let end = timeout(asked + OVERDUE, read)
            .await
            .unwrap_or(Ok(End::Overdue))
            .unwrap_or_else(End::Broken);
        Self { asked, events, ended_after: started.elapsed(), end }
    }

    /// When the first event of this type came.
    pub fn first(&self, event_type: &str) -> Option<Duration> {
        self.events.iter().find(|(_, event)| event["type"] == event_type).map(|(at, _)| *at)
    }

    /// What the server had against it, in the answer or in the stream.
    pub fn refusal(&self) -> Option<String> {
        let in_stream = self.events.iter().find(|(_, event)| event["type"] == "ERROR");
        match &self.end {
            End::Refused(error) => Some(error.to_string()),
            _ => in_stream
                .map(|(_, event)| event["object"]["message"].as_str().unwrap_or("an error").into()),
        }
    }

    /// The clocks may differ by a little.
    pub fn ended_early(&self) -> bool {
        self.ended_after + Duration::from_millis(500) < self.asked
    }
}
