//! News of a watch's life, beside its data.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures_core::Stream;
use parking_lot::Mutex;
use serde::Serialize;

use crate::{Error, ObjectId, Reason, duration::as_seconds};

const UNREAD_LIMIT: usize = 1024;
/// A watch starts before its first listener can ask, so this many of its first notices are kept.
const OPENING_LIMIT: usize = 16;
/// Users filter their logs by this, so it does not follow the module.
pub(super) const LOG_TARGET: &str = "kube_vigil::watch";

/// Something that happened to a watch. Each fault gives one of the notices that carry an error.
///
/// It serializes as its fields, and its name as `type`.
#[derive(Clone, Debug, Serialize, derive_more::Display)]
#[serde(tag = "type")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Notice {
    /// The server accepted the watch, at the start or after trouble. Routine renewals are silent.
    #[non_exhaustive]
    #[display("connected")]
    Connected,
    /// A whole list was read: it held this many objects at this version.
    #[non_exhaustive]
    #[display("listed {objects} objects at version {}", version.escape_debug())]
    Listed { objects: usize, version: String },
    /// The server refused a list, an audit or a probe.
    #[non_exhaustive]
    #[display("list failed: {error}")]
    ListFailed { error: Error },
    /// A connection could not be made, broke or fell silent.
    #[non_exhaustive]
    #[display("network error: {error}")]
    NetworkError { error: Error },
    /// The server refused the watch, or ended it with an error.
    #[non_exhaustive]
    #[display("watch refused: {error}")]
    WatchRefused { error: Error },
    /// A response was malformed, cut off or past a limit. It is asked for again, and after three
    /// failures at one version a list takes its place.
    #[non_exhaustive]
    #[display("bad data: {error}")]
    BadData { error: Error },
    /// The server sent a bookmark, and the watch would now resume from this version.
    #[non_exhaustive]
    #[display("bookmark at version {}", version.escape_debug())]
    Bookmark { version: String },
    /// The watch would now resume from this version. Of several unread in a row, the last is kept.
    #[non_exhaustive]
    #[display("at version {}", version.escape_debug())]
    VersionAdvanced { version: String },
    /// The server has forgotten the history that was asked for.
    #[non_exhaustive]
    #[display("version too old: {error}")]
    VersionTooOld { error: Error },
    /// The server is at an earlier version than ours, as after an etcd restore. `server` is empty
    /// if that version is not known. The view is stale until a list has mended it.
    #[non_exhaustive]
    #[display(
        "the server went back from version {ours} to {}, as after an etcd restore",
        if server.is_empty() { "an earlier one" } else { server }
    )]
    RolledBack { ours: String, server: String },
    /// This attempt will start after this delay.
    #[non_exhaustive]
    #[display("retry {attempt} in {:.1} s", delay.as_secs_f64())]
    ReconnectPending {
        attempt: u32,
        #[serde(rename = "delaySeconds", serialize_with = "as_seconds")]
        delay: Duration,
    },
    /// This attempt starts.
    #[non_exhaustive]
    #[display("reconnecting (retry {attempt})")]
    Reconnecting { attempt: u32 },
    /// The count of failures in a row went up, or back to zero.
    #[non_exhaustive]
    #[display("failures in a row: {count}")]
    FailureCountChanged { count: u32 },
    /// The audit found that the stream missed a change to this object. Ordinary events repair it.
    #[non_exhaustive]
    #[display("the audit found a missed change to {id}")]
    CacheMiss { id: ObjectId },
    /// An audit finished with this many misses.
    #[non_exhaustive]
    #[display("the audit found {misses} missed changes")]
    Audited { misses: usize },
    /// The view's age has passed its limit, or the view is known to be wrong.
    #[non_exhaustive]
    #[display("stale: not known to be current within its limit")]
    Stale,
    /// A stale view is within its limit again.
    #[non_exhaustive]
    #[display("confirmed current again")]
    Live,
    /// This many notices were dropped here, because 1,024 were unread.
    #[non_exhaustive]
    #[display("{count} unread notices were dropped")]
    Skipped { count: u64 },
    /// The watch ended with this error. Nothing follows.
    #[non_exhaustive]
    #[display("{error}")]
    GaveUp { error: Error },
    /// The watch was closed, dropped or cancelled. Nothing follows.
    #[non_exhaustive]
    #[display("closed")]
    Closed,
    /// The server sent a warning, or it or the path bends the protocol, or the view's age cannot
    /// be proven. The watch goes on, and each text comes once.
    #[non_exhaustive]
    #[display("{}", message.replace(char::is_control, " "))]
    Warning { message: String },
    /// A list takes the place of events that the stream has not brought. An object that came and
    /// went in that time is never seen.
    #[non_exhaustive]
    #[display("a list moves the watch on, merging the changes since its last event")]
    HistoryMerged,
    /// One of a query's several namespaces is refused or stale, and the others go on.
    /// [`Stale`](Self::Stale) comes with the first of these, and [`Live`](Self::Live) once none is left.
    #[non_exhaustive]
    #[display("the namespace {namespace} is held back: it is {health}")]
    HeldBack { namespace: String, health: String },
}

impl Notice {
    /// What a query of several namespaces passes on of this notice from one of their watches.
    pub(super) fn passed_on(mut self, namespace: Option<&str>) -> Option<Self> {
        match (&mut self, namespace) {
            // The whole has no version to resume from, and its own staleness and end.
            (Self::Bookmark { .. } | Self::VersionAdvanced { .. }, _)
            | (Self::Stale | Self::Live | Self::GaveUp { .. } | Self::Closed, _) => return None,
            (
                Self::ListFailed { error }
                | Self::NetworkError { error }
                | Self::WatchRefused { error }
                | Self::BadData { error }
                | Self::VersionTooOld { error },
                Some(namespace),
            ) => *error = error.clone().context(format_args!("in the namespace {namespace}")),
            _ => {}
        }
        Some(self)
    }

    pub(super) fn trace(&self, watch: &str, resource: &str) {
        match self {
            // A program that ends with a watch open has done nothing wrong.
            Self::GaveUp { error } if error.reason() == Some(&Reason::RuntimeShutDown) => {
                tracing::debug!(target: LOG_TARGET, watch, resource, "{self}")
            }
            Self::GaveUp { .. } => tracing::error!(target: LOG_TARGET, watch, resource, "{self}"),
            Self::ListFailed { .. }
            | Self::NetworkError { .. }
            | Self::WatchRefused { .. }
            | Self::BadData { .. }
            | Self::RolledBack { .. }
            | Self::CacheMiss { .. }
            | Self::HeldBack { .. }
            | Self::Stale => tracing::warn!(target: LOG_TARGET, watch, resource, "{self}"),
            Self::Connected | Self::Listed { .. } | Self::VersionTooOld { .. } | Self::Live => {
                tracing::info!(target: LOG_TARGET, watch, resource, "{self}");
            }
            Self::VersionAdvanced { .. } => {
                tracing::trace!(target: LOG_TARGET, watch, resource, "{self}")
            }
            _ => tracing::debug!(target: LOG_TARGET, watch, resource, "{self}"),
        }
    }
}

/// The notices of one watch. It ends after [`Notice::GaveUp`] or [`Notice::Closed`], and never
/// holds the watch up.
#[derive(derive_more::Debug)]
#[debug("Notices {{ .. }}")]
pub struct Notices(Arc<Mutex<Inbox>>);

#[derive(Default)]
struct Inbox {
    unread: VecDeque<Notice>,
    skipped: u64,
    ended: bool,
    reader: Option<Waker>,
}

impl Notices {
    /// The next notice, or `None` after the last.
    pub async fn next(&mut self) -> Option<Notice> {
        futures_util::StreamExt::next(self).await
    }
}

impl Stream for Notices {
    type Item = Notice;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Notice>> {
        let mut inbox = self.0.lock();
        if inbox.skipped > 0 {
            return Poll::Ready(Some(Notice::Skipped {
                count: std::mem::take(&mut inbox.skipped),
            }));
        }
        match inbox.unread.pop_front() {
            None if !inbox.ended => {
                inbox.reader = Some(cx.waker().clone());
                Poll::Pending
            }
            notice => Poll::Ready(notice),
        }
    }
}

impl Inbox {
    fn push(&mut self, notice: Notice) {
        if matches!(notice, Notice::VersionAdvanced { .. }) {
            self.unread.pop_back_if(|last| matches!(last, Notice::VersionAdvanced { .. }));
        }
        if self.unread.len() == UNREAD_LIMIT {
            self.unread.pop_front();
            self.skipped += 1;
        }
        self.ended |= matches!(notice, Notice::GaveUp { .. } | Notice::Closed);
        self.unread.push_back(notice);
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }
}

/// Hands each notice to every listener.
#[derive(Default)]
pub(super) struct Broadcast {
    listeners: Vec<Weak<Mutex<Inbox>>>,
    /// What a new listener gets: the notices up to the first connection, and the last of all.
    replay: Vec<Notice>,
    is_past_opening: bool,
}

impl Broadcast {
    pub(super) fn join(&mut self) -> Notices {
        let mut inbox = Inbox::default();
        self.replay.iter().for_each(|notice| inbox.push(notice.clone()));
        let inbox = Arc::new(Mutex::new(inbox));
        self.listeners.retain(|listener| listener.strong_count() > 0);
        self.listeners.push(Arc::downgrade(&inbox));
        Notices(inbox)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.listeners.is_empty()
    }

    pub(super) fn tell(&mut self, notice: Notice) {
        self.listeners.retain(|inbox| {
            inbox.upgrade().map(|inbox| inbox.lock().push(notice.clone())).is_some()
        });
        if self.is_past_opening || self.replay.len() == OPENING_LIMIT {
            self.is_past_opening = true;
            self.replay.clear();
            if matches!(notice, Notice::GaveUp { .. } | Notice::Closed) {
                self.replay.push(notice);
            }
        } else {
            self.is_past_opening = matches!(notice, Notice::Connected);
            self.replay.push(notice);
        }
    }
}
