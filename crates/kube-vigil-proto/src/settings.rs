//! What the user chooses.

use std::time::Duration;

use crate::Identity;

/// A watch lasts whole seconds, and needs a margin for its close to arrive.
pub const MIN_STALENESS: Duration = Duration::from_secs(5);
/// Longer than any process lives, and short enough that no sum of times overflows.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

#[derive(Clone, Debug)]
pub struct Settings {
    pub start: Start,
    /// Replaces both default limits on the view's age.
    pub max_staleness: Option<Duration>,
    /// `None` leaves only audits on demand.
    pub audit_interval: Option<Duration>,
    pub retry_limit: Option<u32>,
    pub retry_delay: Option<Duration>,
    pub give_up_after: Option<Duration>,
    pub streaming_lists: StreamingLists,
    /// The query has selectors, so the server may scan far more objects than it returns.
    pub is_selective: bool,
    /// A 404 before the first sync is retried, because the kind's CRD may be on its way.
    pub awaits_kind: bool,
    /// No failure is final, however permanent it looks.
    pub retries_refusals: bool,
    pub polling: Polling,
    /// The consumer needs only the state, so a list may take the place of a long backlog, and an
    /// audit may pass a barrier.
    pub may_skip_backlog: bool,
}

/// What takes the place of a watch that the server refuses for good, with 403 or 405.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polling {
    /// Nothing: the watch ends.
    Never,
    Lists,
    /// The query names one object, which a role that may not list may still get.
    ListsOrGets,
}

/// Whether to try a streaming list before a paged one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamingLists {
    Try,
    /// They failed for this resource a short while ago.
    Later,
    Never,
}

#[derive(Clone, Debug, Default)]
pub enum Start {
    /// Everything that exists is delivered as added.
    #[default]
    Fresh,
    /// Only what changed after this version is delivered.
    At { version: String, relist_if_expired: bool },
    /// An earlier run delivered `known`, and all events up to `version`. If it is not known when
    /// that was last compared with the server, an audit is due.
    Restored { known: Vec<Identity>, version: Option<String>, verified_ago: Option<Duration> },
    /// For a client that lists again by itself: where any other watch would, this one ends. From a
    /// version it begins at once, and its first audit learns what the client has.
    Relay { version: Option<String> },
    /// The kind is known only by a name. The machine asks for it, and its caller takes the answer.
    Lookup,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            start: Start::Fresh,
            max_staleness: None,
            audit_interval: Some(Duration::from_secs(600)),
            retry_limit: None,
            retry_delay: None,
            give_up_after: None,
            streaming_lists: StreamingLists::Try,
            is_selective: false,
            awaits_kind: false,
            retries_refusals: false,
            polling: Polling::Never,
            may_skip_backlog: false,
        }
    }
}

impl Settings {
    pub(crate) fn within_bounds(self) -> Self {
        let bound = |value: Option<Duration>, least| value.map(|value| value.clamp(least, LONGEST));
        Self {
            max_staleness: bound(self.max_staleness, MIN_STALENESS),
            audit_interval: bound(self.audit_interval, Duration::from_secs(1)),
            retry_delay: bound(self.retry_delay, Duration::from_millis(10)),
            give_up_after: bound(self.give_up_after, Duration::ZERO),
            ..self
        }
    }
}
