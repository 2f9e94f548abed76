//! Errors and events in the form that Kubernetes clients understand.

use std::fmt::Display;

use bytes::Bytes;
use http::{HeaderValue, StatusCode, header};
use http_body_util::{BodyExt, Full};
use kube_vigil::{Error, ErrorKind};
use serde_json::{Value, json};

use super::answer::{Break, Response};

/// One line of a watch.
pub fn event(event_type: &str, object: &[u8]) -> Bytes {
    let mut line = Vec::with_capacity(object.len() + 32);
    crate::output::write_event(&mut line, event_type, &[("object", object)]);
    line.into()
}

pub struct Status {
    code: u16,
    retry_after: Option<u64>,
    json: Value,
}

impl Status {
    /// One that the proxy itself is the author of.
    pub fn ours(code: u16, reason: &str, message: impl Display) -> Self {
        Self::new(code, reason, &format!("kube-vigil proxy: {message}"))
    }

    /// Tells the client to list again.
    pub fn expired(message: impl Display) -> Self {
        Self::ours(410, "Expired", message)
    }

    fn new(code: u16, reason: &str, message: &str) -> Self {
        let json = json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {},
            "status": "Failure", "message": message, "reason": reason, "code": code,
        });
        Self { code, retry_after: None, json }
    }

    pub fn is_expired(&self) -> bool {
        self.code == 410
    }

    pub fn into_response(self) -> Response {
        let body = Full::from(self.json.to_string()).map_err(|never| match never {});
        let mut response = Response::new(body.boxed_unsync());
        *response.status_mut() = StatusCode::from_u16(self.code).unwrap_or(StatusCode::BAD_GATEWAY);
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.extend(self.retry_after.map(|seconds| (header::RETRY_AFTER, seconds.into())));
        response
    }

    pub fn into_event(self) -> Bytes {
        event("ERROR", self.json.to_string().as_bytes())
    }
}

impl TryFrom<&Error> for Status {
    type Error = Break;

    /// The server's own refusal stays as it was, since clients act on its details. Where the
    /// server gave no answer, the client gets none.
    fn try_from(error: &Error) -> Result<Self, Break> {
        match (error.kind(), error.status()) {
            (ErrorKind::VersionExpired, _) => Ok(Self::expired(error)),
            (ErrorKind::Api, Some(status)) => {
                let mut this = Self::new(status.code, &status.reason, &status.message);
                this.retry_after =
                    status.retry_after.map(|wait| wait.as_secs().min(i32::MAX as u64));
                let causes = status.causes.iter();
                let causes = causes.map(
                    |it| json!({"reason": it.reason, "message": it.message, "field": it.field}),
                );
                if !status.causes.is_empty() {
                    this.json["details"]["causes"] = causes.collect();
                }
                if let Some(seconds) = this.retry_after {
                    this.json["details"]["retryAfterSeconds"] = seconds.into();
                }
                Ok(this)
            }
            (ErrorKind::InvalidInput, _) => Ok(Self::ours(400, "BadRequest", error)),
            _ => Err(Break::new(error)),
        }
    }
}
