//! The one error type.

use std::{fmt, io, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use kube_vigil_proto::BadData;
use serde::{Serialize, Serializer, ser::SerializeStruct};

use crate::duration::as_seconds;

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Its text names the cause and never holds a credential or an object's body.
///
/// Where a connection or a file failed, its [`source`](std::error::Error::source) is the
/// [`io::Error`]. The text is complete without it.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    status: Option<Status>,
    /// Nothing changes it, so an `Error` may still cross a `catch_unwind`.
    source: Option<Arc<AssertUnwindSafe<io::Error>>>,
    /// The answer was protobuf that we cannot read.
    calls_for_json: bool,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The configuration is missing or broken.
    Config,
    /// Credentials could not be had: a file is unreadable or a plugin failed.
    Credentials,
    /// The server's certificate is not trusted, or the server refused ours.
    Certificate,
    /// The connection could not be made, or it broke.
    Network,
    /// A deadline passed.
    Timeout,
    /// The server answered with an error: see [`Error::status`].
    Api,
    /// The server sent something malformed, cut off or past a limit.
    BadData,
    /// An object does not fit the type that was asked for.
    Decode,
    /// The caller's input is invalid.
    InvalidInput,
    /// The server has no such kind of resource.
    UnknownKind,
    /// The server cannot serve the resourceVersion that a watch was to start from.
    VersionExpired,
    /// A watch reached its retry limit or was stale for too long.
    GaveUp,
    /// The view is older than its limit, is known to be wrong, or cannot be proven current.
    Stale,
    /// The watch was closed first.
    Closed,
    /// A watch's task panicked, as in an index's closure, or its runtime shut down.
    Aborted,
    /// What was waited for failed or vanished.
    WaitFailed,
    /// A checkpoint could not be opened or saved.
    Checkpoint,
    /// Lines of a followed log may be missing. The log goes on after them.
    LogGap,
    /// A handler has ended with events that it has not done.
    Unfinished,
    /// A handler took over from another replica, and nothing says what was deleted in between.
    HistoryLost,
}

/// An error as the server stated it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The HTTP status code.
    pub code: u16,
    /// A word for machines, such as `NotFound`. Empty if something other than Kubernetes answered.
    pub reason: String,
    /// The server's words for people.
    pub message: String,
    /// The particulars, such as each invalid field.
    pub causes: Vec<StatusCause>,
    /// How long the server asked us to wait.
    #[serde(rename = "retryAfterSeconds", serialize_with = "as_seconds")]
    pub retry_after: Option<Duration>,
}

/// One particular of a [`Status`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StatusCause {
    /// A word for machines, such as `FieldValueInvalid`.
    pub reason: String,
    /// The server's words for people.
    pub message: String,
    /// The field at fault, if any.
    pub field: String,
}

impl Details {
    fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, message, status: None, source: None, calls_for_json: false }
    }
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What the server answered, if the cause lies there.
    pub fn status(&self) -> Option<&Status> {
        self.0.status.as_ref()
    }

    /// The server answered 404.
    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    /// The write lost to a concurrent one, or to another field manager.
    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409) && !self.is_already_exists()
    }

    /// An object of that name exists.
    pub fn is_already_exists(&self) -> bool {
        self.status().is_some_and(|status| status.reason == "AlreadyExists")
    }

    /// The server answered 403.
    pub fn is_forbidden(&self) -> bool {
        self.code() == Some(403)
    }

    /// The server answered 401.
    pub fn is_unauthorized(&self) -> bool {
        self.code() == Some(401)
    }

    pub(crate) fn code(&self) -> Option<u16> {
        self.status().map(|status| status.code)
    }

    /// Whether a request for protobuf may work as one for JSON. An aggregated API can offer
    /// protobuf, and then answer 406 because its types have none.
    pub(crate) fn calls_for_json(&self) -> bool {
        self.0.calls_for_json || self.code() == Some(406)
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details::new(kind, message.into())))
    }

    /// Spells out the whole chain of sources, so that no foreign error type reaches our API.
    pub(crate) fn caused_by(
        kind: ErrorKind,
        what: impl Into<String>,
        cause: &(dyn std::error::Error + 'static),
    ) -> Self {
        let mut message = what.into();
        for link in std::iter::successors(Some(cause), |error| error.source()) {
            let text = link.to_string();
            if !message.ends_with(&text) {
                message = format!("{message}: {text}");
            }
        }
        Self::new(kind, message).with_source(cause)
    }

    /// Keeps a copy of the I/O error among `cause` and its sources, if there is one.
    pub(crate) fn with_source(self, cause: &(dyn std::error::Error + 'static)) -> Self {
        let mut chain = std::iter::successors(Some(cause), |error| error.source());
        let source = chain.find_map(|link| link.downcast_ref::<io::Error>()).map(|error| {
            let text = || error.to_string().replace(char::is_control, " ");
            let copy = error.raw_os_error().map(io::Error::from_raw_os_error);
            Arc::new(AssertUnwindSafe(copy.unwrap_or_else(|| io::Error::new(error.kind(), text()))))
        });
        Self(Arc::new(Details { source, ..Arc::unwrap_or_clone(self.0) }))
    }

    /// Puts `what` before the message.
    pub(crate) fn context(self, what: impl fmt::Display) -> Self {
        let details = Arc::unwrap_or_clone(self.0);
        Self(Arc::new(Details { message: format!("{what}: {}", details.message), ..details }))
    }

    /// Changes the class, and keeps the message and the status.
    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self(Arc::new(Details { kind, ..Arc::unwrap_or_clone(self.0) }))
    }

    pub(crate) fn from_status(status: Status) -> Self {
        let reason = match status.reason.as_str() {
            "" => http::StatusCode::from_u16(status.code).ok().and_then(|c| c.canonical_reason()),
            reason => Some(reason),
        };
        let mut message = format!("{} {}", status.code, reason.unwrap_or("error"));
        if !status.message.is_empty() && Some(status.message.as_str()) != reason {
            message = format!("{message}: {}", status.message);
        }
        Self(Arc::new(Details { status: Some(status), ..Details::new(ErrorKind::Api, message) }))
    }
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

pub(crate) fn unfinished(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unfinished, message.into())
}

pub(crate) fn misconfigured(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}

pub(crate) fn bad_answer(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::BadData, message)
}

pub(crate) fn bad_data(bad: BadData) -> Error {
    let details = Details::new(ErrorKind::BadData, bad.to_string());
    Error(Arc::new(Details { calls_for_json: bad.calls_for_json(), ..details }))
}

impl fmt::Display for Error {
    /// Servers choose part of the text, and it ends up in logs and terminals.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.message.chars().try_for_each(|c| match c {
            '\n' | '\t' => f.write_str(" "),
            c if c.is_control() => write!(f, "{}", c.escape_default()),
            c => write!(f, "{c}"),
        })
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut error = serializer.serialize_struct("Error", 3)?;
        error.serialize_field("kind", &self.kind())?;
        error.serialize_field("message", &self.to_string())?;
        error.serialize_field("status", &self.status())?;
        error.end()
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0.source.as_deref()?.0)
    }
}
