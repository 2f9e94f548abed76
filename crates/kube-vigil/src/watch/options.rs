//! The watch options of a query.

use std::{fmt, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use kube_vigil_proto::{MIN_STALENESS, Settings, Start};

use crate::{Error, ErrorKind, Query, Result};

pub(super) type Cancellation = Shared<BoxFuture<'static, ()>>;

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub(crate) metadata_only: bool,
    pub(crate) from_version: Option<String>,
    relist_if_expired: bool,
    pub(crate) settings: Settings,
    pub(super) cancellation: Option<Cancellation>,
}

impl Options {
    pub(super) fn to_settings(&self) -> Result<Settings> {
        let invalid = |message| Err(Error::new(ErrorKind::InvalidInput, message));
        let Settings { max_staleness, audit_interval, .. } = self.settings;
        if let Some(limit) = max_staleness.filter(|limit| *limit < MIN_STALENESS) {
            return invalid(format!(
                "max_staleness must be {MIN_STALENESS:?} or more, not {limit:?}"
            ));
        }
        if let Some(interval) = audit_interval.filter(|interval| interval.as_secs() == 0) {
            return invalid(format!("audit_interval must be 1s or more, not {interval:?}"));
        }
        // To Kubernetes these two mean "no particular version".
        let start =
            match self.from_version.clone().filter(|version| !matches!(&**version, "" | "0")) {
                Some(version) => Start::At { version, relist_if_expired: self.relist_if_expired },
                None => self.settings.start.clone(),
            };
        Ok(Settings { start, ..self.settings.clone() })
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.settings.fmt(f)
    }
}

/// These options apply to everything that watches: `watch`, `watch_with`, `cache` and `wait_until`.
/// Only the first two can start from a version.
impl<K> Query<K> {
    /// Asks the server for each object's `metadata` alone. Read it with
    /// [`view`](crate::Object::view): the objects' kind is `PartialObjectMetadata`.
    pub fn metadata_only(mut self) -> Self {
        self.watch_options.metadata_only = true;
        self
    }

    /// Delivers only what changed after this resourceVersion.
    ///
    /// If the server no longer has the state at that version, the watch ends with
    /// [`ErrorKind::VersionExpired`], unless [`relist_if_expired`](Self::relist_if_expired) is set.
    pub fn from_version(mut self, version: impl Into<String>) -> Self {
        self.watch_options.from_version = Some(version.into());
        self
    }

    /// If the [starting version](Self::from_version) has expired, delivers all that exists as added.
    pub fn relist_if_expired(mut self) -> Self {
        self.watch_options.relist_if_expired = true;
        self
    }

    /// How [old](crate::Health::age) the view may be before it is stale: 5 s or more. The default
    /// is 90 s on HTTP/2 and 30 s on HTTP/1.1. A limit of T costs about two requests per T, and one
    /// a second at 5 s.
    pub fn max_staleness(mut self, limit: Duration) -> Self {
        self.watch_options.settings.max_staleness = Some(limit);
        self
    }

    /// How often to compare the view with a consistent list. The default is 10 minutes. It
    /// stretches so that the audit reads at most 20 objects a second on average.
    pub fn audit_interval(mut self, interval: Duration) -> Self {
        self.watch_options.settings.audit_interval = Some(interval);
        self
    }

    /// Audits only [on demand](crate::Monitor::audit_now). Events that the server loses then go unnoticed.
    pub fn without_audit(mut self) -> Self {
        self.watch_options.settings.audit_interval = None;
        self
    }

    /// Gives up when this many retries in a row have failed. The count resets once the watch is
    /// healthy. By default there is no limit.
    pub fn retry_limit(mut self, retries: u32) -> Self {
        self.watch_options.settings.retry_limit = Some(retries);
        self
    }

    /// Waits at least this long before each retry, and longer as failures repeat. By default the
    /// first retry is immediate and the second waits up to 1 s.
    pub fn retry_delay(mut self, delay: Duration) -> Self {
        self.watch_options.settings.retry_delay = Some(delay);
        self
    }

    /// Gives up after being stale for this long, or after failing for this long before the first sync.
    pub fn give_up_after(mut self, patience: Duration) -> Self {
        self.watch_options.settings.give_up_after = Some(patience);
        self
    }

    /// Closes the watch when `signal` completes. For a `CancellationToken`, pass
    /// `token.cancelled_owned()`.
    pub fn cancel_on(mut self, signal: impl Future<Output: Send> + Send + 'static) -> Self {
        let (earlier, signal) = (self.watch_options.cancellation.take(), signal.map(drop).boxed());
        let either = match earlier {
            Some(earlier) => futures_util::future::select(earlier, signal).map(drop).boxed(),
            None => signal,
        };
        self.watch_options.cancellation = Some(either.shared());
        self
    }
}
