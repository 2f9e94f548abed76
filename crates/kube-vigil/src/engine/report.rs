//! Turns what the state machine says into notices, errors and counters.

use std::{collections::HashSet, sync::Arc};

use kube_vigil_proto::{self as proto, Ending, Failure, Quirk, Snapshot, Step};

use super::{
    Counters, Monitor, Notice, Unproven,
    memory::{MOST_WARNINGS, Memory},
    notice::LOG_TARGET,
};
use crate::{ApiKind, Error, ErrorKind, ObjectId, error::bad_data};

pub(super) struct Reporter {
    pub(super) monitor: Monitor,
    pub(super) counters: Counters,
    /// The error behind the failure that the machine is handling.
    pub(super) cause: Option<Error>,
    /// Whether the connection of the stream does.
    pub(super) answers_pings: bool,
    last_error: Option<Error>,
    /// Why we poll, until a poll has worked. It is the better error if that is refused too.
    refusal: Option<Error>,
    /// Such as `pods in namespace ci`.
    subject: String,
    pub(super) memory: Arc<Memory>,
    warnings: HashSet<String>,
    /// Why the server answers 404, once we know.
    not_found_cause: Option<String>,
}

impl Reporter {
    pub(super) fn new(monitor: Monitor, subject: String, memory: Arc<Memory>) -> Self {
        let (counters, warnings) = Default::default();
        Self {
            monitor,
            counters,
            cause: None,
            answers_pings: false,
            last_error: None,
            refusal: None,
            subject,
            memory,
            warnings,
            not_found_cause: None,
        }
    }

    /// Each is told once.
    pub(super) fn warn(&mut self, message: String) {
        if self.warnings.len() < MOST_WARNINGS && self.warnings.insert(message.clone()) {
            self.memory.log_once(format!("{}: {message}", self.monitor.subject().0));
            self.monitor.announce(Notice::Warning { message });
        }
    }

    pub(super) fn explain_not_found(&mut self, cause: String) {
        if self.not_found_cause.replace(cause.clone()).is_none() {
            self.last_error = self.last_error.take().map(|error| self.with_known_cause(error));
        }
        self.warn(cause);
    }

    fn with_known_cause(&self, error: Error) -> Error {
        match &self.not_found_cause {
            Some(cause) if error.is_not_found() => error.context(cause),
            _ => error,
        }
    }

    pub(super) fn publish(&self, snapshot: Snapshot) {
        self.monitor.publish(snapshot, self.counters, self.last_error.as_ref());
    }

    /// This happens with every event, so the notice is not even made unless someone listens.
    pub(super) fn advanced(&self, version: &str) {
        if self.monitor.has_listeners()
            || tracing::enabled!(target: LOG_TARGET, tracing::Level::TRACE)
        {
            self.monitor.announce(Notice::VersionAdvanced { version: version.into() });
        }
    }

    pub(super) fn report(&mut self, notice: proto::Notice, version: Option<&str>) {
        let version = || version.unwrap_or_default().to_owned();
        let counters = &mut self.counters;
        let notice = match notice {
            proto::Notice::Connected => Notice::Connected,
            proto::Notice::Listed { objects } => {
                counters.lists += 1;
                if let Some(refusal) = self.refusal.take() {
                    self.warn(format!("polling, so a brief state can be missed: {refusal}"));
                }
                Notice::Listed { objects, version: version() }
            }
            proto::Notice::StreamingListsUnsupported | proto::Notice::CompressionPays => return,
            proto::Notice::Failed(step, failure) => self.failure(step, failure),
            proto::Notice::Bookmark => {
                counters.bookmarks += 1;
                Notice::Bookmark { version: version() }
            }
            proto::Notice::ReconnectPending { attempt, delay } => {
                Notice::ReconnectPending { attempt, delay }
            }
            proto::Notice::Reconnecting { attempt } => {
                counters.reconnects += 1;
                Notice::Reconnecting { attempt }
            }
            proto::Notice::FailureCount(count) => Notice::FailureCountChanged { count },
            proto::Notice::RolledBack { ours, server } => {
                counters.rollbacks += 1;
                let error = match &*server {
                    "" => format!("etcd went back from version {ours} to an earlier one"),
                    server => format!("the server went back from version {ours} to {server}"),
                };
                self.last_error = Some(Error::new(ErrorKind::VersionExpired, error));
                Notice::RolledBack { ours, server }
            }
            proto::Notice::CacheMiss(id) => {
                counters.cache_misses += 1;
                Notice::CacheMiss { id: ObjectId(id) }
            }
            proto::Notice::Audited { misses } => {
                counters.audits += 1;
                Notice::Audited { misses }
            }
            proto::Notice::HistoryMerged => Notice::HistoryMerged,
            proto::Notice::Polling(step, failure) => {
                self.refusal = Some(self.explain_refusal(step, failure, None));
                return;
            }
            proto::Notice::Quirk(quirk) => return self.warn(describe(quirk)),
            proto::Notice::Unproven(why) => {
                return self.warn(format!("the view's age is unproven: {}", Unproven::of(why)));
            }
            proto::Notice::Stale => Notice::Stale,
            proto::Notice::Live => Notice::Live,
        };
        self.monitor.announce(notice);
    }

    fn failure(&mut self, step: Step, failure: Failure) -> Notice {
        let mut error = self.with_known_cause(self.error_for(failure));
        if step == Step::Probe && self.cause.is_none() {
            error = error.context("a consistent read was not answered");
        }
        self.counters.errors += 1;
        self.last_error = Some(error.clone());
        match (step, failure) {
            (_, Failure::Expired) => Notice::VersionTooOld { error },
            (_, Failure::BadData(_)) => Notice::BadData { error },
            _ if error.status().is_none() => Notice::NetworkError { error },
            (Step::Watch, _) => Notice::WatchRefused { error },
            (Step::List | Step::Probe | Step::Audit, _) => Notice::ListFailed { error },
        }
    }

    fn error_for(&self, failure: Failure) -> Error {
        self.cause.clone().unwrap_or_else(|| match failure {
            Failure::BadData(bad) => bad_data(bad),
            Failure::Stalled { silent_for } => {
                let mut message =
                    format!("the server has sent nothing for {:.0} s", silent_for.as_secs_f64());
                if self.answers_pings {
                    message += ": PINGs are answered but the stream is silent, so the fault is behind the nearest proxy or in the server";
                }
                Error::new(ErrorKind::Timeout, message)
            }
            _ => Error::new(ErrorKind::Network, "the server ended the watch as soon as it began"),
        })
    }

    fn explain_refusal(&self, step: Step, failure: Failure, kind: Option<&ApiKind>) -> Error {
        let verb = if step == Step::Watch { "watch" } else { "list" };
        let error = self.error_for(failure);
        let version = match kind {
            Some(kind) if error.is_not_found() => format!(" at API version {}", kind.api_version()),
            _ => String::new(),
        };
        error.context(format_args!("cannot {verb} {}{version}", self.subject))
    }

    pub(super) fn explain(&self, ending: Ending, kind: Option<&ApiKind>) -> Error {
        let subject = &self.subject;
        let with_last_error = |kind, what: String| match self.last_error.clone() {
            Some(error) => error.context(what).with_kind(kind),
            None => Error::new(kind, what),
        };
        match ending {
            Ending::Fatal(step, failure) => {
                self.refusal.clone().unwrap_or_else(|| self.explain_refusal(step, failure, kind))
            }
            // Only a relay ends for that. Any other watch lists again.
            Ending::VersionGone if self.counters.cache_misses > 0 => Error::new(
                ErrorKind::VersionExpired,
                format!("an audit found changes to {subject} that the server never sent"),
            ),
            Ending::VersionGone => with_last_error(
                ErrorKind::VersionExpired,
                format!("cannot watch {subject} from that resourceVersion"),
            ),
            Ending::RetryLimit { failures } => {
                let noun = if failures == 1 { "failure" } else { "failures in a row" };
                with_last_error(
                    ErrorKind::GaveUp,
                    format!("gave up on {subject} after {failures} {noun}"),
                )
            }
            Ending::StaleTooLong => with_last_error(
                ErrorKind::GaveUp,
                format!("gave up on {subject}, stale for too long"),
            ),
        }
    }

    pub(super) fn end(&self, error: Option<&Error>) {
        self.monitor.finish(self.counters, error.cloned());
    }
}

fn describe(quirk: Quirk) -> String {
    match quirk {
        Quirk::Buffering { longest_watch } => format!(
            "something on the way holds events back, so they arrive up to {} s late; in nginx, set proxy_buffering off",
            longest_watch.as_secs()
        ),
        Quirk::IdleCutoff { after, times } => format!(
            "a quiet stream was cut at {:.0} s, {}, so watches are now shorter than that; raise the idle timeout of what stands in front of the server",
            after.as_secs_f64(),
            match times {
                1 => "once".into(),
                2 => "twice".into(),
                times => format!("{times} times"),
            }
        ),
        Quirk::TimeoutIgnored => {
            "the server ignores timeoutSeconds, so we end each watch ourselves".into()
        }
        Quirk::NoResume => "the server cannot resume a watch, so a list comes before each".into(),
        Quirk::LowProbeVersions => {
            "the server's lists have versions below its events', so a restore is left to the audit"
                .into()
        }
        Quirk::AbandonedCache { lists_reach_etcd } => format!(
            "etcd was restored under a running API server, whose watch cache keeps the abandoned history, so {} until the API servers are restarted",
            if lists_reach_etcd { "lists take the watch's place" } else { "the view is stale" }
        ),
    }
}
