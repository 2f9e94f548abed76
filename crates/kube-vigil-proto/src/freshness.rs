//! The view's age: as of when it is known to be current, and whether that is within its limit.

use std::time::Duration;

use crate::{Notice, Protocol, Time, version};

/// Nothing but silence shows that an HTTP/1.1 connection is dead.
const HTTP1_LIMIT: Duration = Duration::from_secs(30);
/// PINGs guard the connection, and this leaves room for a bookmark every 60 s.
const HTTP2_LIMIT: Duration = Duration::from_secs(90);

const MOST_EVIDENCE: usize = 4;

/// Why we say that the view holds every change that was committed before some time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// A consistent list was delivered whole.
    List,
    /// An audit found no difference.
    Audit,
    /// A probe gave a version that we had reached already.
    Probe,
    /// An event reached a probe's version.
    Event,
    /// A bookmark reached a probe's version.
    Bookmark,
    /// The weaker proof: a probe was answered promptly over the stream's own connection, and
    /// then the stream closed on time with nothing left to send.
    DrainedClose,
    /// No proof can be had. A stream ended as a healthy one would.
    Presumed(Unproven),
}

/// Why no proof can be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unproven {
    /// The server refuses probes, which take the right to list.
    MayNotList,
    /// Versions cannot be compared, and the stream is never idle.
    UnorderedVersions,
    /// No version is reached, and the server does not close watches at the time asked for.
    TimeoutIgnored,
}

/// The view is current as of `at`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub at: Time,
    pub basis: Basis,
}

/// A time, with how long the consumer had held the watch up by then.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Moment {
    pub(crate) at: Time,
    paused: Duration,
}

struct Evidence {
    moment: Moment,
    basis: Basis,
    /// The server's version at that moment. Empty if it is not known.
    version: String,
}

/// What has been announced about the view.
#[derive(Clone, Copy)]
enum Status {
    Unsynced,
    /// The watch began at a version of unknown age, and has proven nothing yet.
    CatchingUp {
        since: Moment,
    },
    Current,
    Stale {
        since: Moment,
    },
}

pub(crate) struct Freshness {
    chosen_limit: Option<Duration>,
    pub(crate) protocol: Protocol,
    status: Status,
    /// A miss or a rollback showed that the view is wrong, and no list has mended it yet.
    is_disproved: bool,
    /// The best is last. Those before it are there in case an event contradicts it.
    evidence: Vec<Evidence>,
    /// All the time that the consumer has held the watch up.
    paused: Duration,
}

impl Freshness {
    pub(crate) fn new(chosen_limit: Option<Duration>) -> Self {
        Self {
            chosen_limit,
            protocol: Protocol::Http1,
            status: Status::Unsynced,
            is_disproved: false,
            evidence: Vec::new(),
            paused: Duration::ZERO,
        }
    }

    pub(crate) fn limit(&self) -> Duration {
        self.chosen_limit.unwrap_or(match self.protocol {
            Protocol::Http1 => HTTP1_LIMIT,
            Protocol::Http2 => HTTP2_LIMIT,
        })
    }

    pub(crate) fn claim(&self) -> Option<Claim> {
        self.evidence.last().map(|best| Claim { at: best.moment.at, basis: best.basis })
    }

    /// As of when the view is proven current, and when that proof runs out.
    pub(crate) fn proof(&self) -> Option<(Time, Time)> {
        let proof = self.evidence.iter().rfind(|it| !matches!(it.basis, Basis::Presumed(_)))?;
        Some((proof.moment.at, self.excused(proof.moment) + self.limit()))
    }

    pub(crate) fn as_of(&self) -> Option<Time> {
        self.claim().map(|claim| claim.at)
    }

    pub(crate) fn version(&self) -> &str {
        self.evidence.last().map_or("", |best| &best.version)
    }

    pub(crate) fn is_synced(&self) -> bool {
        !matches!(self.status, Status::Unsynced)
    }

    pub(crate) fn is_catching_up(&self) -> bool {
        matches!(self.status, Status::CatchingUp { .. })
    }

    pub(crate) fn is_stale(&self) -> bool {
        matches!(self.status, Status::Stale { .. })
    }

    pub(crate) fn is_disproved(&self) -> bool {
        self.is_disproved
    }

    pub(crate) fn moment(&self, at: Time) -> Moment {
        Moment { at, paused: self.paused }
    }

    /// The consumer's own time makes the view older, but does not make it stale.
    pub(crate) fn excuse(&mut self, pause: Duration) {
        self.paused += pause;
    }

    /// When the view will be stale, or since when it is.
    pub(crate) fn stale_at(&self) -> Option<Time> {
        match self.status {
            Status::Unsynced => None,
            Status::CatchingUp { since } => Some(self.excused(since) + self.limit()),
            Status::Current => Some(self.expires_at()),
            Status::Stale { since } => Some(self.excused(since)),
        }
    }

    /// Tells whether this is better than what we had.
    pub(crate) fn record(&mut self, moment: Moment, basis: Basis, version: &str) -> bool {
        if self.as_of().is_some_and(|best| best > moment.at) {
            return false;
        }
        match basis {
            Basis::Audit | Basis::DrainedClose => {}
            // The last proof holds until it runs out.
            Basis::Presumed(_) => {
                self.evidence.retain(|it| !matches!(it.basis, Basis::Presumed(_)))
            }
            _ => self.evidence.clear(),
        }
        if self.evidence.len() == MOST_EVIDENCE {
            self.evidence.remove(1);
        }
        self.evidence.push(Evidence { moment, basis, version: version.to_owned() });
        true
    }

    /// Withdraws the evidence that should have covered this event, and that our position does not
    /// back: the stream was behind after all. Tells whether there was any.
    pub(crate) fn withdraw_if_contradicted(&mut self, event_version: &str) -> bool {
        let before = self.evidence.len();
        self.evidence.retain(|evidence| {
            !matches!(evidence.basis, Basis::Audit | Basis::DrainedClose)
                || !version::has_reached(&evidence.version, event_version)
        });
        self.evidence.len() < before
    }

    /// The view is wrong, and nothing says since when.
    pub(crate) fn disprove(&mut self) {
        self.is_disproved = true;
        self.evidence.clear();
    }

    /// A list has replaced the view.
    pub(crate) fn mend(&mut self) {
        self.is_disproved = false;
    }

    pub(crate) fn begin(&mut self, now: Time) {
        self.status = match self.claim() {
            Some(_) => Status::Current,
            None => Status::CatchingUp { since: self.moment(now) },
        };
    }

    /// Brings the status up to date, and gives the notice that a change calls for.
    pub(crate) fn review(&mut self, now: Time) -> Option<Notice> {
        let is_within_limit = now < self.expires_at();
        let (status, notice) = match self.status {
            Status::CatchingUp { .. } if is_within_limit => (Status::Current, None),
            Status::Stale { .. } if is_within_limit => (Status::Current, Some(Notice::Live)),
            Status::CatchingUp { .. } | Status::Current
                if self.is_disproved || self.stale_at().is_some_and(|at| now >= at) =>
            {
                (Status::Stale { since: self.moment(now) }, Some(Notice::Stale))
            }
            _ => return None,
        };
        self.status = status;
        notice
    }

    fn expires_at(&self) -> Time {
        self.evidence.last().map_or(Time::ZERO, |best| self.excused(best.moment) + self.limit())
    }

    fn excused(&self, moment: Moment) -> Time {
        moment.at + (self.paused - moment.paused)
    }
}
