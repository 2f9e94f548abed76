//! When the view was last confirmed, and the times that follow from its silence limit.

use std::time::Duration;

use fastrand::Rng;

use crate::{Protocol, Time, backoff::between};

/// Nothing but silence shows that an HTTP/1.1 connection is dead.
const HTTP1_LIMIT: Duration = Duration::from_secs(30);
/// PINGs guard the connection. This guards the stream, and leaves room for a bookmark every 60 s.
const HTTP2_LIMIT: Duration = Duration::from_secs(90);
/// The server's own limit for a list is 60 s.
pub(crate) const MOST_PATIENCE: Duration = Duration::from_secs(65);
pub(crate) const SHORTEST_WATCH: Duration = Duration::from_secs(1);

/// What confirmed the view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    Event,
    Bookmark,
    OnTimeClose,
    List,
    Audit,
}

pub(crate) struct Liveness {
    chosen_limit: Option<Duration>,
    pub(crate) protocol: Protocol,
    pub(crate) confirmed: Option<(Time, Proof)>,
    /// Where staleness counts from: the last confirmation, plus the time spent on a slow consumer.
    view_since: Time,
    /// The same without audits, which say nothing about the stream.
    stream_since: Time,
    /// Stalls in a row. Each makes us more patient, or a slow server could never be synced with.
    pub(crate) stalls: u32,
}

impl Liveness {
    pub(crate) fn new(chosen_limit: Option<Duration>, now: Time) -> Self {
        let protocol = Protocol::Http1;
        Self {
            chosen_limit,
            protocol,
            confirmed: None,
            view_since: now,
            stream_since: now,
            stalls: 0,
        }
    }

    pub(crate) fn limit(&self) -> Duration {
        self.chosen_limit.unwrap_or(match self.protocol {
            Protocol::Http1 => HTTP1_LIMIT,
            Protocol::Http2 => HTTP2_LIMIT,
        })
    }

    pub(crate) fn confirm(&mut self, proof: Proof, at: Time) {
        if self.confirmed.is_none_or(|(last, _)| last <= at) {
            self.confirmed = Some((at, proof));
        }
        self.view_since = self.view_since.max(at);
        if proof != Proof::Audit {
            self.stream_since = self.stream_since.max(at);
            self.stalls = 0;
        }
    }

    /// There was no view to be stale before the first sync.
    pub(crate) fn begin(&mut self, now: Time) {
        (self.view_since, self.stream_since) = (now, now);
    }

    /// Time in which we were not listening is not silence.
    pub(crate) fn excuse(&mut self, pause: Duration) {
        self.view_since += pause;
        self.stream_since += pause;
    }

    pub(crate) fn stale_at(&self) -> Time {
        self.view_since + self.limit()
    }

    /// When the stream must have been heard from.
    pub(crate) fn due_at(&self) -> Time {
        self.stream_since + self.limit()
    }

    /// Room for a request to travel, and for its close to come back.
    pub(crate) fn margin(&self) -> Duration {
        (self.limit() / 15).clamp(Duration::from_millis(1250), Duration::from_secs(4))
    }

    /// The latest moment to swap a silent stream for the shortest watch, and have that close in time.
    pub(crate) fn renew_at(&self) -> Time {
        self.due_at() - self.margin() - SHORTEST_WATCH - Duration::from_millis(750)
    }

    /// A timeout in whole seconds whose on-time close confirms the view before it is stale.
    pub(crate) fn confirming_timeout(&self, now: Time, rng: &mut Rng) -> Duration {
        let room = self.due_at().saturating_sub(now + self.margin());
        let timeout = between(room * 9 / 10, room, rng);
        Duration::from_secs(timeout.as_secs()).max(SHORTEST_WATCH)
    }

    /// When to give up on an answer that was due at `expected`, to a request sent at `sent`.
    pub(crate) fn stall_at(&self, sent: Time, expected: Time) -> Time {
        let overdue = expected + self.patience(Duration::from_secs(10));
        let had_fair_chance = sent + SHORTEST_WATCH + self.margin() / 2 <= self.due_at();
        if had_fair_chance { overdue.min(self.due_at()) } else { overdue }
    }

    /// How long a list may send nothing.
    pub(crate) fn list_patience(&self) -> Duration {
        self.patience(HTTP1_LIMIT)
    }

    fn patience(&self, usual: Duration) -> Duration {
        let doublings = self.stalls.saturating_sub(1).min(4);
        (usual.min(self.limit()) * (1 << doublings)).min(MOST_PATIENCE.min(3 * usual))
    }
}
