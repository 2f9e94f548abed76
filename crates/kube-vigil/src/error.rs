//! The one error type.

use std::{fmt, io, ops::Range, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use kube_vigil_proto::BadData;
use serde::{Serialize, Serializer, ser::SerializeStruct};

use crate::duration::as_seconds;

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Its text names the cause and never holds a credential or an object's body.
///
/// Where a connection or a file failed, its [`source`](std::error::Error::source) is the
/// [`io::Error`]. The text is complete without it.
#[derive(Clone, derive_more::Debug)]
#[debug("{:?}: {self}", _0.kind)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    reason: Option<Reason>,
    message: String,
    /// Where the message names an option, by its method.
    option: Option<Range<usize>>,
    status: Option<Status>,
    /// Nothing changes it, so an `Error` may still cross a `catch_unwind`.
    source: Option<Arc<AssertUnwindSafe<io::Error>>>,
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

/// The cause of an [`Error`], where its [kind](ErrorKind) has several that call for different steps.
///
/// ```
/// # use kube_vigil::{Client, Reason};
/// # async fn example(k8s: Client) {
/// if let Err(error) = k8s.resolve("deploymnet").await
///     && let Some(Reason::MisspeltKind { suggestions }) = error.reason()
/// {
///     println!("try {suggestions:?}");
/// }
/// # }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The server lacks the kind, but has some with nearly that name.
    MisspeltKind {
        /// Their names.
        suggestions: Vec<String>,
    },
    /// Another process or watch has the checkpoint's file.
    CheckpointLocked,
    /// The connection was dropped without a word.
    PingUnanswered,
    /// The peer closed the connection, because our PINGs came too often.
    TooManyPings,
    /// No container started within a log's [`start_timeout`](crate::Logs::start_timeout).
    NoContainerStarted,
    /// The tokio runtime shut down under a running watch.
    RuntimeShutDown,
    /// The answer was protobuf that we cannot read.
    UnreadableProtobuf,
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
        Self { kind, reason: None, message, option: None, status: None, source: None }
    }
}

impl Error {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The particular cause, if it is one that a program may act on.
    pub fn reason(&self) -> Option<&Reason> {
        self.0.reason.as_ref()
    }

    /// Renames the option that the message names, if any. `spell` gets the name of its method. A
    /// program that has its own names for our options can then show the error as it is.
    ///
    /// ```
    /// fn for_the_terminal(error: kube_vigil::Error) -> String {
    ///     error.respell(|method| format!("--{}", method.replace('_', "-"))).to_string()
    /// }
    /// ```
    pub fn respell(self, spell: impl FnOnce(&str) -> String) -> Self {
        self.edit(|details| {
            if let Some(option) = details.option.take() {
                let name = spell(&details.message[option.clone()]);
                details.message.replace_range(option, &name);
            }
        })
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
        self.reason() == Some(&Reason::UnreadableProtobuf) || self.code() == Some(406)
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
        self.edit(|details| details.source = source)
    }

    /// Puts `what` before the message.
    pub(crate) fn context(self, what: impl fmt::Display) -> Self {
        let what = format!("{what}: ");
        self.edit(|details| {
            details.message.insert_str(0, &what);
            if let Some(option) = &mut details.option {
                *option = option.start + what.len()..option.end + what.len();
            }
        })
    }

    /// Continues the message with the name of an option's method, and then with `rest`.
    pub(crate) fn then_option(self, method: &str, rest: impl fmt::Display) -> Self {
        self.edit(|details| {
            let start = details.message.len();
            details.option = Some(start..start + method.len());
            details.message += &format!("{method}{rest}");
        })
    }

    /// Changes the class, and keeps the message and the status.
    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        self.edit(|details| details.kind = kind)
    }

    pub(crate) fn because(self, reason: Reason) -> Self {
        self.edit(|details| details.reason = Some(reason))
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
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
    let error = bad_answer(bad.to_string());
    if bad.calls_for_json() { error.because(Reason::UnreadableProtobuf) } else { error }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_option_is_respelled_and_not_the_same_word_in_a_name() {
        let error = invalid("é has no context; give ").then_option("context", " or none");
        let error = error.context("the file context");
        assert_eq!(error.to_string(), "the file context: é has no context; give context or none");
        let flagged = error.respell(|method| format!("--{method}")).respell(|_| "twice".into());
        assert_eq!(
            flagged.to_string(),
            "the file context: é has no context; give --context or none"
        );
    }
}
