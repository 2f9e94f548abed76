//! How current a watch's view is.

use std::{fmt, time::Duration};

use kube_vigil_proto::{Proof, Snapshot, Time};

use crate::Error;

/// A watch at one moment. It displays as its state and the reason for it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Health {
    /// The summary.
    pub state: State,
    /// Whether the initial state has been delivered whole.
    pub synced: bool,
    /// How many objects the view holds. During the first list, how many have come so far.
    pub objects: usize,
    /// How long ago the view was last confirmed.
    pub confirmed_ago: Option<Duration>,
    /// What confirmed it.
    pub confirmed_by: Option<Confirmation>,
    /// How long it may go unconfirmed before it is stale.
    pub silence_limit: Duration,
    /// The last fault, also after recovery from it.
    pub last_error: Option<Error>,
    /// Failures since the watch was last healthy.
    pub failures_in_a_row: u32,
    /// How long the oldest event that the consumer has not taken has waited. Time in which the
    /// consumer holds the watch up does not count toward staleness.
    pub consumer_lag: Duration,
    /// The interval in force, which may be stretched. `None` if the audit is off.
    pub audit_interval: Option<Duration>,
    /// Totals since the start.
    pub counters: Counters,
}

/// The summary of a watch's [`Health`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// The initial state is not complete yet.
    Syncing,
    /// Connected, and confirmed within the silence limit.
    Live,
    /// Recovering from a fault, and still confirmed within the silence limit.
    Reconnecting,
    /// Unconfirmed for longer than the silence limit.
    Stale,
    /// Closed, or gave up.
    Ended,
}

/// What showed that a view was current. An HTTP/2 PING never does: it proves only the nearest hop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Confirmation {
    /// An event arrived.
    Event,
    /// A bookmark arrived.
    Bookmark,
    /// The server closed the stream at the time that was asked for.
    OnTimeClose,
    /// A list was read whole.
    List,
    /// An audit found no difference.
    Audit,
}

/// Totals since a watch started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Objects added, modified or deleted.
    pub events: u64,
    /// API requests of all sorts.
    pub requests: u64,
    /// Whole lists, the first included.
    pub lists: u64,
    /// Bookmarks.
    pub bookmarks: u64,
    /// Faults.
    pub errors: u64,
    /// Retries after a fault.
    pub reconnects: u64,
    /// Audits that finished.
    pub audits: u64,
    /// Objects that an audit had to repair.
    pub cache_misses: u64,
    /// Times that the server's version went backwards.
    pub rollbacks: u64,
}

/// What the watch's task last published.
#[derive(Default)]
pub(super) struct Published {
    pub(super) snapshot: Snapshot,
    pub(super) counters: Counters,
    pub(super) last_error: Option<Error>,
    pub(super) ended: bool,
    /// Goes up with each turn of the task.
    pub(super) turns: u64,
}

impl Published {
    /// Staleness is judged here, by the reader's clock, so that it shows even if the task is wedged.
    pub(super) fn state(&self, now: Time) -> State {
        let Snapshot { synced, recovering, disproved, stale_at, paused_at, .. } = self.snapshot;
        match () {
            () if self.ended => State::Ended,
            () if !synced => State::Syncing,
            () if paused_at.unwrap_or(now) >= stale_at => State::Stale,
            // Between the first list and the first watch, nothing has gone wrong.
            () if disproved || recovering && self.last_error.is_some() => State::Reconnecting,
            () => State::Live,
        }
    }

    pub(super) fn health(&self, now: Time, backlog_since: Option<Time>) -> Health {
        let snapshot = &self.snapshot;
        let waiting_since = snapshot.paused_at.into_iter().chain(backlog_since).min();
        Health {
            state: self.state(now),
            synced: snapshot.synced,
            objects: snapshot.objects,
            confirmed_ago: snapshot.confirmed.map(|(at, _)| now.saturating_sub(at)),
            confirmed_by: snapshot.confirmed.map(|(_, proof)| match proof {
                Proof::Event => Confirmation::Event,
                Proof::Bookmark => Confirmation::Bookmark,
                Proof::OnTimeClose => Confirmation::OnTimeClose,
                Proof::List => Confirmation::List,
                Proof::Audit => Confirmation::Audit,
            }),
            silence_limit: snapshot.silence_limit,
            last_error: self.last_error.clone(),
            failures_in_a_row: snapshot.failures,
            consumer_lag: now.saturating_sub(waiting_since.unwrap_or(now)),
            audit_interval: snapshot.audit_interval,
            counters: self.counters,
        }
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.state)?;
        match (self.state, self.confirmed_ago.zip(self.confirmed_by)) {
            (State::Syncing, _) => write!(f, ": {} objects so far", self.objects)?,
            (State::Ended, _) | (_, None) => {}
            (_, Some((ago, by))) => {
                let limit = self.silence_limit.as_secs();
                write!(f, ": confirmed {} s ago by {by} (limit {limit} s)", ago.as_secs())?;
            }
        }
        if self.consumer_lag.as_secs() > 0 {
            write!(f, "; the consumer is {} s behind", self.consumer_lag.as_secs())?;
        }
        match &self.last_error {
            Some(error) if self.state != State::Live => write!(f, "; last error: {error}"),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Syncing => "syncing",
            Self::Live => "live",
            Self::Reconnecting => "reconnecting",
            Self::Stale => "stale",
            Self::Ended => "ended",
        })
    }
}

impl fmt::Display for Confirmation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Event => "an event",
            Self::Bookmark => "a bookmark",
            Self::OnTimeClose => "a renewal of the watch",
            Self::List => "a list",
            Self::Audit => "an audit",
        })
    }
}
