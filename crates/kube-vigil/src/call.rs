//! One request with its deadline and its retries. Every verb goes through here.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, header};
use http_body_util::BodyExt;
use kube_vigil_proto::Backoff;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Client, Error, ErrorKind, Result,
    connect::{Compressible, ConnectionHandle, ResponseBody},
    failure::is_link_fault,
    object::decode_json,
    selection::path::Address,
    wire::{media::JSON, status},
    writes::PendingWrite,
};

pub(crate) const BODY_LIMIT: usize = 64 << 20;
/// About two seconds in all: enough for a lost connection, and quick to report a dead server.
const FAULT_RETRIES: u32 = 4;
const THROTTLE_RETRIES: u32 = 10;
/// From 0.1 s, doubling to 3.2 s, plus up to half as much again.
pub(crate) const BACKOFF: Backoff = Backoff {
    first: Duration::from_millis(150),
    longest: Duration::from_millis(4800),
    jitter: 1.0 / 3.0,
};

#[derive(Clone)]
pub(crate) struct Call {
    client: Client,
    pub(crate) method: Method,
    /// The escaped path and query.
    target: String,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
    /// Covers all attempts, the pauses between them, and reading the answer.
    pub(crate) timeout: Duration,
    /// Whether to send it again when the server may have acted on it.
    pub(crate) repeatable: bool,
    /// False for a caller that has a retry loop of its own.
    pub(crate) retries: bool,
    is_compressible: bool,
    is_rehearsal: bool,
}

/// In the extensions of a dry run that we send to check a write, and that the user did not ask for.
#[derive(Clone, Copy)]
pub(crate) struct Rehearsal;

/// A successful answer whose body is still to be read.
pub(crate) struct Reply {
    pub(crate) head: http::response::Parts,
    body: ResponseBody,
    handle: ConnectionHandle,
    /// Runs down only while we wait for the server, so a slow reader is no timeout.
    time_left: Duration,
    timeout: Duration,
    write: Option<PendingWrite>,
}

impl Call {
    pub(crate) fn new(client: &Client, method: Method, target: impl Into<String>) -> Self {
        let call = Self {
            client: client.clone(),
            repeatable: method.is_safe(),
            retries: true,
            is_compressible: false,
            is_rehearsal: false,
            method,
            target: target.into(),
            headers: HeaderMap::new(),
            body: Bytes::new(),
            timeout: client.request_timeout(),
        };
        call.accept(JSON)
    }

    pub(crate) fn accept(mut self, media_types: &str) -> Self {
        if let Ok(value) = media_types.parse() {
            self.headers.insert(header::ACCEPT, value);
        }
        self
    }

    /// For an answer that may be large.
    pub(crate) fn compressible(mut self) -> Self {
        self.is_compressible = true;
        self
    }

    /// For a write. The server then refuses a field that it does not know, where it would drop it.
    pub(crate) fn written_by(self, field_manager: &str) -> Self {
        self.param("fieldManager", field_manager).param("fieldValidation", "Strict")
    }

    /// The same write as a dry run, whose answer shows what the server would store.
    pub(crate) fn rehearsal(&self) -> Self {
        Self { is_rehearsal: true, repeatable: true, ..self.clone() }.param("dryRun", "All")
    }

    pub(crate) fn body(mut self, media_type: &'static str, body: impl Into<Bytes>) -> Self {
        self.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
        self.body = body.into();
        self
    }

    /// Adds a query parameter, unless its value is empty.
    pub(crate) fn param(mut self, name: &str, value: &str) -> Self {
        if !value.is_empty() {
            let separator = if self.target.contains('?') { '&' } else { '?' };
            self.target.push_str(&format!("{separator}{name}="));
            self.target.extend(form_urlencoded::byte_serialize(value.as_bytes()));
        }
        self
    }

    /// The whole body of a successful answer.
    pub(crate) async fn bytes(&self) -> Result<Vec<u8>> {
        Ok(self.whole().await?.1)
    }

    pub(crate) async fn whole(&self) -> Result<(http::response::Parts, Vec<u8>)> {
        self.retrying(|mut reply| async move {
            let mut body = Vec::new();
            while let Some(chunk) = reply.chunk().await? {
                if body.len() + chunk.len() > BODY_LIMIT {
                    let message = "the answer is larger than the limit of 64 MiB";
                    return Err(Error::new(ErrorKind::BadData, message));
                }
                body.extend_from_slice(&chunk);
            }
            if let Some(write) = reply.write {
                write.answered(&body).await;
            }
            Ok((reply.head, body))
        })
        .await
    }

    /// A successful answer, as soon as its head is in.
    pub(crate) async fn open(&self) -> Result<Reply> {
        self.retrying(|reply| async { Ok(reply) }).await
    }

    /// For a write whose status says it all, and whose answer may be large.
    pub(crate) async fn unread(&self) -> Result<()> {
        if let Some(write) = self.open().await?.write.take() {
            write.answered(b"").await;
        }
        Ok(())
    }

    /// Names the request in an error. The query is left out: a raw one could hold anything.
    pub(crate) fn blame(&self, error: Error) -> Error {
        let path = self.target.split('?').next().unwrap_or_default();
        error.context(format_args!("{} {path}", self.method))
    }

    async fn retrying<T, F>(&self, read: impl Fn(Reply) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let started = Instant::now();
        let time_left = || self.timeout.saturating_sub(started.elapsed());
        let mut retries = 0;
        loop {
            let error = match async { read(self.attempt(time_left()).await?).await }.await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let may_retry = self.retries && !self.may_be_from_an_application(&error);
            match pause_before_retry(&error, self.repeatable, retries) {
                Some(pause) if may_retry && pause < time_left() => {
                    tracing::debug!(%error, ?pause, "retrying a request");
                    sleep(pause).await;
                }
                _ => return Err(self.blame(error)),
            }
            retries += 1;
        }
    }

    /// Behind the subresource `proxy`, an application answers, and may have acted before it refused.
    /// It can imitate the API server's Status too, so that counts only where a repeat is harmless.
    fn may_be_from_an_application(&self, error: &Error) -> bool {
        let is_proxied = Address::parse(&self.target).is_some_and(|it| it.subresource == "proxy");
        is_proxied && error.status().is_some_and(|it| it.reason.is_empty() || !self.repeatable)
    }

    async fn attempt(&self, time_left: Duration) -> Result<Reply> {
        let started = Instant::now();
        let mut request = http::Request::builder()
            .method(&self.method)
            .uri(&self.target)
            .body(self.body.clone())
            .map_err(|error| Error::caused_by(ErrorKind::InvalidInput, "invalid path", &error))?;
        *request.headers_mut() = self.headers.clone();
        if self.is_compressible {
            request.extensions_mut().insert(Compressible);
        }
        if self.is_rehearsal {
            request.extensions_mut().insert(Rehearsal);
        }

        let write = PendingWrite::begin(&self.client, &self.method, &self.target);
        let (response, handle) = self.client.send_within(request, time_left, self.timeout).await?;
        log_warnings(response.headers());
        if !response.status().is_success() {
            if let Some(write) = write {
                write.failed(response.status());
            }
            let error = without_quoted_object(status::from_response(response).await);
            if names_unknown_fields(&error) {
                return Err(error.context(
                    "nothing was written, because the kind's schema lacks a field: mend its name, \
                     leave it out, or add it to the schema",
                ));
            }
            return Err(error);
        }
        let (head, body) = response.into_parts();
        let time_left = time_left.saturating_sub(started.elapsed());
        Ok(Reply { head, body, handle, time_left, timeout: self.timeout, write })
    }
}

impl Reply {
    /// The next piece of the body, or `None` at its end.
    pub(crate) async fn chunk(&mut self) -> Result<Option<Bytes>> {
        loop {
            let started = Instant::now();
            let frame = timeout(self.time_left, self.body.frame()).await;
            self.time_left = self.time_left.saturating_sub(started.elapsed());
            let frame = frame.map_err(|_| self.handle.timed_out(self.timeout))?;
            let Some(frame) = frame.transpose()? else { return Ok(None) };
            if let Ok(data) = frame.into_data() {
                return Ok(Some(data));
            }
        }
    }

    pub(crate) fn has_time_left(&self) -> bool {
        !self.time_left.is_zero()
    }

    /// For a body that is meant to go on for ever.
    pub(crate) fn lift_deadline(&mut self) {
        self.time_left = Duration::MAX;
    }
}

/// The object at this path, if there is one.
pub(crate) async fn get<T: DeserializeOwned>(client: &Client, path: &str) -> Result<Option<T>> {
    let json = unless_missing(Call::new(client, Method::GET, path).bytes().await)?;
    json.map(|json| decode_json(&json)).transpose()
}

/// `None` if the object is not there. A 404 for the whole kind, or from a proxy, stays an error.
pub(crate) fn unless_missing<T>(result: Result<T>) -> Result<Option<T>> {
    let names_the_object = |error: &Error| {
        error.status().is_some_and(|status| {
            status.reason == "NotFound" && !status.message.contains("find the requested resource")
        })
    };
    match result {
        Err(error) if names_the_object(&error) => Ok(None),
        result => result.map(Some),
    }
}

/// Whether the server refused a write for fields that it would have dropped.
pub(crate) fn names_unknown_fields(error: &Error) -> bool {
    error.status().is_some_and(|status| status.message.contains("unknown field \""))
}

/// A server that cannot decode a patched object quotes all of it, a Secret's data included.
fn without_quoted_object(error: Error) -> Error {
    let Some(mut status) = error.status().cloned() else { return error };
    for cause in status.causes.iter_mut().filter(|cause| cause.field == "patch") {
        let Some(rest) = cause.message.strip_prefix("Invalid value: \"") else { continue };
        let mut escaped = false;
        let end = rest.find(|c| {
            let ends = c == '"' && !escaped;
            escaped = c == '\\' && !escaped;
            ends
        });
        let reason = format!("Invalid value{}", end.map_or("", |end| &rest[end + 1..]));
        status.message = status.message.replace(&cause.message, &reason);
        cause.message = reason;
    }
    // For an apply, it quotes each value of the wrong type, such as a password without its quotes.
    let lines = status.message.split('\n').map(|line| line.split(", got &").next().unwrap_or(line));
    status.message = Vec::from_iter(lines).join("\n");
    Error::from_status(status)
}

/// `None` where another attempt is unsafe or pointless.
fn pause_before_retry(error: &Error, repeatable: bool, retries: u32) -> Option<Duration> {
    let status = error.status();
    let asked = status.and_then(|status| status.retry_after);
    let allowed = match error.code() {
        _ if !error.is_transient() => 0,
        // A disruption budget's refusal is an answer, not a sign of load.
        Some(429) if status?.causes.iter().any(|cause| cause.reason == "DisruptionBudget") => 0,
        // Throttling comes before the server acts, so any method may be sent again.
        Some(429) => THROTTLE_RETRIES,
        _ if !repeatable => 0,
        Some(500..) if asked.is_some() => THROTTLE_RETRIES,
        Some(502..=504) => FAULT_RETRIES,
        None if is_link_fault(error) => FAULT_RETRIES,
        // It may pass, but hardly within the two seconds that a verb waits.
        _ => 0,
    };
    (retries < allowed).then(|| asked.unwrap_or_default().saturating_add(BACKOFF.delay(retries)))
}

pub(crate) fn log_warnings(headers: &HeaderMap) {
    for warning in status::warnings(headers) {
        tracing::warn!("{warning}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Status, StatusCause};

    fn refused(code: u16, retry_after: Option<u64>) -> Error {
        let retry_after = retry_after.map(Duration::from_secs);
        Error::from_status(Status { code, retry_after, ..Status::default() })
    }

    fn retries(error: &Error, repeatable: bool) -> usize {
        (0..100).map_while(|done| pause_before_retry(error, repeatable, done)).count()
    }

    #[test]
    fn only_what_is_safe_is_repeated() {
        for (error, as_read, as_write) in [
            (refused(429, None), 10, 10),
            (refused(503, Some(1)), 10, 0),
            (refused(502, None), 4, 0),
            (Error::new(ErrorKind::Network, "reset"), 4, 0),
            (Error::new(ErrorKind::Timeout, "a PING went unanswered"), 4, 0),
            (refused(500, None), 0, 0),
            (refused(409, Some(1)), 0, 0),
            (Error::new(ErrorKind::Certificate, "untrusted"), 0, 0),
        ] {
            assert_eq!(
                (retries(&error, true), retries(&error, false)),
                (as_read, as_write),
                "{error}"
            );
        }
    }

    #[test]
    fn a_disruption_budget_is_an_answer() {
        let causes = vec![StatusCause { reason: "DisruptionBudget".into(), ..Default::default() }];
        assert_eq!(
            retries(&Error::from_status(Status { code: 429, causes, ..Status::default() }), true),
            0
        );
    }

    #[test]
    fn the_pause_is_never_shorter_than_asked() {
        for seconds in [7, u64::MAX] {
            let pause = pause_before_retry(&refused(429, Some(seconds)), false, 0).unwrap();
            assert!(pause >= Duration::from_secs(seconds));
        }
    }
}
