//! How current a watch's view is.

use std::{fmt, time::Duration};

use kube_vigil_proto::{self as proto, Basis, Snapshot, Standing, Time};
use serde::Serialize;

use crate::{Error, duration::as_seconds};

/// A watch at one moment. It displays as its state and the reason for it.
///
/// It serializes with names in camel case, and durations as numbers such as `ageSeconds`.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Health {
    /// The summary.
    pub state: State,
    /// Whether the initial state has been delivered whole.
    pub synced: bool,
    /// How many objects the view holds. During the first list, how many have come so far.
    pub objects: usize,
    #[serde(rename = "ageSeconds", serialize_with = "as_seconds")]
    pub(crate) age: Option<Duration>,
    /// What the [age](Self::age) rests on.
    pub confirmed_by: Option<Confirmation>,
    /// Why the age is only presumed, if it is not proven.
    pub unproven: Option<Unproven>,
    /// How old the view may be before it is stale: what the query has set, or the default.
    #[serde(rename = "maxStalenessSeconds", serialize_with = "as_seconds")]
    pub max_staleness: Duration,
    /// The last fault, also after recovery from it.
    pub last_error: Option<Error>,
    /// Failures since the watch was last healthy.
    pub failures_in_a_row: u32,
    /// How long the oldest event that the consumer has not taken has waited. Time in which the
    /// consumer holds the watch up adds to the age, but does not count toward staleness.
    #[serde(rename = "consumerLagSeconds", serialize_with = "as_seconds")]
    pub consumer_lag: Duration,
    /// The interval in force, which may be stretched. `None` if the audit is off.
    #[serde(rename = "auditIntervalSeconds", serialize_with = "as_seconds")]
    pub audit_interval: Option<Duration>,
    /// Totals since the start.
    pub counters: Counters,
    /// Of a query's [several namespaces](crate::Query::across_namespaces), those that are refused
    /// or stale. The state and the age are then those of the worst, and the counts are sums.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub held_back: Vec<String>,
}

/// The summary of a watch's [`Health`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, derive_more::Display)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
#[display(rename_all = "lowercase")]
pub enum State {
    /// The initial state is not complete yet, or a watch that began at a version has not caught up.
    Syncing,
    /// Connected, and no older than the limit.
    Live,
    /// Recovering from a fault, and still no older than the limit.
    Reconnecting,
    /// Older than the limit, or known to be wrong.
    Stale,
    /// Closed, or gave up.
    Ended,
}

/// What a view's age rests on. A *probe* is a consistent read of the server's version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, derive_more::Display)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Confirmation {
    /// An event reached a probe's version.
    #[display("a probe and an event")]
    Event,
    /// A bookmark reached a probe's version.
    #[display("a probe and a bookmark")]
    Bookmark,
    /// The weaker proof: a probe was answered, and then the stream closed on time with nothing
    /// left to send. Where the age is [unproven](Health::unproven), it is the close alone.
    #[display("a probe and a renewal of the watch")]
    OnTimeClose,
    /// A list was read whole.
    #[display("a list")]
    List,
    /// An audit found no difference.
    #[display("an audit")]
    Audit,
    /// A probe gave a version that the watch had reached already.
    #[display("a probe")]
    Probe,
}

/// Why a view's age cannot be proven. The watch then goes by streams that end as healthy ones do,
/// and a cache refuses reads unless [that is accepted](crate::Query::accept_unproven_age).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, derive_more::Display)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Unproven {
    /// The server refuses probes: the user may not list, and the server has no streaming lists.
    #[display("the server does not let this user list")]
    MayNotList,
    /// The kind's versions are no numbers, and its stream is never idle.
    #[display("the kind's versions are no numbers")]
    UnorderedVersions,
    /// The server ignores `timeoutSeconds`, and no audit can stand in for the close.
    #[display("the server ignores timeoutSeconds")]
    TimeoutIgnored,
}

impl Health {
    /// How old the view may be, at most: it holds every change that was committed longer ago.
    /// That is proven, unless [`unproven`](Self::unproven) says otherwise.
    ///
    /// There is none before the first sync, and none while the view is known to be wrong.
    pub fn age(&self) -> Option<Duration> {
        self.age
    }
}

impl Unproven {
    pub(super) fn of(why: proto::Unproven) -> Self {
        match why {
            proto::Unproven::MayNotList => Self::MayNotList,
            proto::Unproven::UnorderedVersions => Self::UnorderedVersions,
            proto::Unproven::TimeoutIgnored => Self::TimeoutIgnored,
        }
    }
}

/// Totals since a watch started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Counters {
    /// Objects added, modified or deleted.
    pub events: u64,
    /// API requests of all sorts. A probe that watches share counts for each.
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

impl Counters {
    pub(super) fn add(&mut self, other: Self) {
        self.events += other.events;
        self.requests += other.requests;
        self.lists += other.lists;
        self.bookmarks += other.bookmarks;
        self.errors += other.errors;
        self.reconnects += other.reconnects;
        self.audits += other.audits;
        self.cache_misses += other.cache_misses;
        self.rollbacks += other.rollbacks;
    }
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
        match self.snapshot.standing(now) {
            _ if self.ended => State::Ended,
            Standing::Syncing => State::Syncing,
            Standing::Stale => State::Stale,
            // Between the first list and the first watch, nothing has gone wrong.
            Standing::Current if self.snapshot.recovering && self.last_error.is_some() => {
                State::Reconnecting
            }
            Standing::Current => State::Live,
        }
    }

    /// Whether the view is proven current as of that time, or cannot be. `None` if it is too soon to say.
    pub(super) fn verdict_as_of(&self, at: Time) -> Option<Result<(), Unproven>> {
        match self.snapshot.claim.filter(|claim| claim.at >= at).map(|claim| claim.basis) {
            // A server that is starting refuses probes too, for a moment.
            None | Some(Basis::Presumed(proto::Unproven::MayNotList)) => {
                self.snapshot.may_not_list.then_some(Err(Unproven::MayNotList))
            }
            Some(Basis::Presumed(_)) if self.snapshot.is_proof_pending => None,
            Some(Basis::Presumed(why)) => Some(Err(Unproven::of(why))),
            Some(_) => Some(Ok(())),
        }
    }

    pub(super) fn health(&self, now: Time, backlog_since: Option<Time>) -> Health {
        let snapshot = &self.snapshot;
        let waiting_since = snapshot.paused_at.into_iter().chain(backlog_since).min();
        let claim = if snapshot.synced { snapshot.claim } else { None };
        Health {
            state: self.state(now),
            synced: snapshot.synced,
            objects: snapshot.objects,
            age: claim.map(|claim| now.saturating_sub(claim.at)),
            confirmed_by: claim.map(|claim| match claim.basis {
                Basis::Event => Confirmation::Event,
                Basis::Bookmark => Confirmation::Bookmark,
                Basis::DrainedClose | Basis::Presumed(_) => Confirmation::OnTimeClose,
                Basis::List => Confirmation::List,
                Basis::Audit => Confirmation::Audit,
                Basis::Probe => Confirmation::Probe,
            }),
            unproven: claim.and_then(|claim| match claim.basis {
                Basis::Presumed(why) => Some(Unproven::of(why)),
                _ => None,
            }),
            max_staleness: snapshot.limit,
            last_error: self.last_error.clone(),
            failures_in_a_row: snapshot.failures,
            consumer_lag: now.saturating_sub(waiting_since.unwrap_or(now)),
            audit_interval: snapshot.audit_interval,
            counters: self.counters,
            held_back: Vec::new(),
        }
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.state)?;
        match &self.held_back[..] {
            [] => {}
            [a, b, rest @ ..] if rest.len() > 1 => {
                write!(f, " in {a}, {b} and {} other namespaces", rest.len())?;
            }
            few => write!(f, " in {}", few.join(" and "))?,
        }
        match (self.state, self.age.zip(self.confirmed_by)) {
            (State::Syncing, _) if self.synced => write!(f, ": catching up")?,
            (State::Syncing, _) => write!(f, ": {} objects so far", self.objects)?,
            (State::Ended, _) => {}
            (_, None) => write!(
                f,
                ": the view differs from the server's state, or has not caught up with it"
            )?,
            (_, Some((age, by))) => {
                write!(f, ": current as of {} s ago", age.as_secs())?;
                match self.unproven {
                    Some(why) => write!(f, ", unproven as {why}")?,
                    None => write!(f, ", by {by}")?,
                }
                write!(f, " (limit {} s)", self.max_staleness.as_secs())?;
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
