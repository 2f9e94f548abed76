//! Reads what a server, or something in front of it, says when it refuses a request or warns of one.

use std::time::Duration;

use bytes::Bytes;
use http_body::Body;
use http_body_util::BodyExt;
use kube_vigil_proto::{Format, status_to_json};
use serde::Deserialize;

use super::media;
use crate::{Error, Status, StatusCause};

const BODY_LIMIT: usize = 256 * 1024;
const BODY_DEADLINE: Duration = Duration::from_secs(2);
const EXCERPT_CHARS: usize = 200;

/// The error for a response that is not a success. The code survives any body, or none.
pub async fn from_response<B: Body<Data = Bytes>>(response: http::Response<B>) -> Error {
    let (head, body) = response.into_parts();
    let mut body = std::pin::pin!(body);
    let mut text = Vec::new();
    let read = async {
        while text.len() < BODY_LIMIT {
            let Some(Ok(frame)) = body.frame().await else { break };
            text.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
        }
    };
    let _ = tokio::time::timeout(BODY_DEADLINE, read).await;

    if media::format_of(&head.headers) == Format::Protobuf {
        text = status_to_json(&text).unwrap_or_else(|| b"{}".into());
    }
    let mut status = parse_status(&text)
        .unwrap_or_else(|| Status { message: excerpt(&text), ..Status::default() });
    status.code = head.status.as_u16();
    let header = head.headers.get(http::header::RETRY_AFTER).and_then(|v| v.to_str().ok());
    status.retry_after = status.retry_after.max(header.and_then(parse_retry_after));
    Error::from_status(status)
}

/// Reads a Kubernetes `Status`, however it is laid out.
pub(crate) fn parse_status(json: &[u8]) -> Option<Status> {
    #[derive(Deserialize)]
    struct Wire {
        kind: Option<String>,
        code: Option<u16>,
        reason: Option<String>,
        message: Option<String>,
        details: Option<Details>,
    }
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Details {
        causes: Option<Vec<Cause>>,
        retry_after_seconds: Option<u64>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Cause {
        reason: String,
        message: String,
        field: String,
    }

    let wire: Wire = serde_json::from_slice(json).ok()?;
    if wire.kind.as_deref() != Some("Status") && wire.code.is_none() {
        return None;
    }
    let details = wire.details.unwrap_or_default();
    let cause = |Cause { reason, message, field }| StatusCause { reason, message, field };
    Some(Status {
        code: wire.code.unwrap_or(500),
        reason: wire.reason.unwrap_or_default(),
        message: wire.message.unwrap_or_default(),
        causes: details.causes.into_iter().flatten().map(cause).collect(),
        retry_after: details.retry_after_seconds.map(Duration::from_secs),
    })
}

/// Deprecation notices and the like, which arrive as `Warning: 299 - "text"`.
pub(crate) fn warnings(headers: &http::HeaderMap) -> impl Iterator<Item = String> {
    headers.get_all(http::header::WARNING).iter().map(|value| {
        let value = String::from_utf8_lossy(value.as_bytes());
        let quoted = value.split_once('"').and_then(|(_, rest)| rest.rsplit_once('"'));
        let text = quoted.map_or(&*value, |(text, _)| text).replace("\\\"", "\"");
        format!("the server warns: {}", text.replace(char::is_control, " "))
    })
}

fn parse_retry_after(value: &str) -> Option<Duration> {
    if let Ok(seconds) = value.trim().parse() {
        return Some(Duration::from_secs(seconds));
    }
    let at = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok()?;
    at.duration_since(jiff::Timestamp::now()).try_into().ok()
}

/// The first words of a page or a text. JSON is left out: it could be an object's body.
fn excerpt(body: &[u8]) -> String {
    let text = String::from_utf8_lossy(body);
    if text.trim_start().starts_with(['{', '[']) {
        return "the answer is not a Kubernetes Status".into();
    }
    let outside_tags = text.split('<').map(|piece| piece.split_once('>').map_or(piece, |p| p.1));
    let words: Vec<&str> = outside_tags.flat_map(str::split_whitespace).collect();
    words.join(" ").chars().take(EXCERPT_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn refusal(code: u16, retry_after: Option<&str>, body: &'static str) -> Error {
        let mut response = http::Response::builder().status(code);
        if let Some(value) = retry_after {
            response = response.header("retry-after", value);
        }
        from_response(response.body(http_body_util::Full::new(Bytes::from(body))).unwrap()).await
    }

    #[tokio::test]
    async fn html_keeps_its_code_and_its_words() {
        let error = refusal(502, None, "<html><h1>No \x1b[31mupstream</h1>\n</html>").await;
        assert_eq!(error.to_string(), "502 Bad Gateway: No \\u{1b}[31mupstream");
    }

    #[tokio::test]
    async fn the_longer_retry_after_wins() {
        let body = "{\n \"kind\": \"Status\",\n \"details\": {\"retryAfterSeconds\": 3}\n}";
        for (header, seconds) in [("1", 3), ("9", 9), ("soon", 3)] {
            let error = refusal(429, Some(header), body).await;
            assert_eq!(error.status().unwrap().retry_after, Some(Duration::from_secs(seconds)));
        }
    }

    #[tokio::test]
    async fn an_object_is_not_quoted() {
        let error = refusal(500, None, r#"{"kind":"Secret","data":{"a":"aHVudGVyMg=="}}"#).await;
        assert!(!error.to_string().contains("aHVudGVyMg"), "{error}");
    }
}
