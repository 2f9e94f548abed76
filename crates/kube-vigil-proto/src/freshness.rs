//! The view's age: as of when it is known to be current, and whether that is within its limit.

use std::{cmp::min_by_key, time::Duration};

use crate::{Notice, Protocol, Time, version};

/// Nothing but silence shows that an HTTP/1.1 connection is dead.
const HTTP1_LIMIT: Duration = Duration::from_secs(30);
/// PINGs guard the connection, and this leaves room for a bookmark every 60 s.
const HTTP2_LIMIT: Duration = Duration::from_secs(90);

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

impl Moment {
    /// An earlier time, with no pause since.
    pub(crate) fn back_to(self, at: Time) -> Self {
        Self { at, ..self }
    }
}

/// The view holds all that the API server had at this moment.
struct Evidence {
    moment: Moment,
    basis: Basis,
    /// The server's version at that moment. Empty if it is not known.
    version: String,
}

/// What has been announced about the view.
#[derive(Clone, Copy, Default)]
enum Status {
    #[default]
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

/// A proof has two halves: the view has kept up with the API server, and the API server has kept
/// to etcd's history. It is as old as the older of them.
#[derive(Default)]
pub(crate) struct Freshness {
    chosen_limit: Option<Duration>,
    protocol: Option<Protocol>,
    status: Status,
    /// A miss or a rollback showed that the view is wrong, and no list has mended it yet.
    is_disproved: bool,
    /// From a list, or from our position.
    firm: Option<Evidence>,
    /// From a close or an audit, and later than the firm one. An event can still contradict the
    /// last, so the one before it is kept too.
    weak: Vec<Evidence>,
    presumed: Option<Evidence>,
    /// When the API server was last known to be on etcd's history.
    etcd_checked: Option<Moment>,
    /// All the time that the consumer has held the watch up.
    paused: Duration,
}

impl Freshness {
    pub(crate) fn new(chosen_limit: Option<Duration>) -> Self {
        Self { chosen_limit, ..Self::default() }
    }

    pub(crate) fn set_protocol(&mut self, protocol: Protocol) {
        self.protocol = Some(protocol);
    }

    pub(crate) fn limit(&self) -> Duration {
        self.chosen_limit.unwrap_or(match self.protocol {
            None | Some(Protocol::Http1) => HTTP1_LIMIT,
            Some(Protocol::Http2) => HTTP2_LIMIT,
        })
    }

    pub(crate) fn claim(&self) -> Option<Claim> {
        self.best().map(|(moment, basis)| Claim { at: moment.at, basis })
    }

    /// As of when the view is proven current, and when that proof runs out.
    pub(crate) fn proof(&self) -> Option<(Time, Time)> {
        self.proven().map(|(moment, _)| (moment.at, self.excused(moment) + self.limit()))
    }

    /// As of when the view has kept up with the API server, whatever etcd has.
    pub(crate) fn kept_up_at(&self) -> Option<Time> {
        self.latest().map(|evidence| evidence.moment.at)
    }

    pub(crate) fn etcd_checked_at(&self) -> Option<Time> {
        self.etcd_checked.map(|moment| moment.at)
    }

    pub(crate) fn version(&self) -> &str {
        self.latest().map_or("", |evidence| &evidence.version)
    }

    /// Whether a proof is in hand but for its check, and a presumption stands in for it meanwhile.
    pub(crate) fn awaits_etcd_check(&self) -> bool {
        let is_presumed = |basis| matches!(basis, Basis::Presumed(_));
        self.best().is_some_and(|(_, basis)| is_presumed(basis))
            && self.latest().is_some_and(|evidence| !is_presumed(evidence.basis))
    }

    fn latest_proof(&self) -> Option<&Evidence> {
        self.weak.last().or(self.firm.as_ref())
    }

    /// Of two that are as old, the proof wins.
    fn latest(&self) -> Option<&Evidence> {
        self.presumed.iter().chain(self.latest_proof()).max_by_key(|evidence| evidence.moment.at)
    }

    fn proven(&self) -> Option<(Moment, Basis)> {
        let (evidence, checked) = (self.latest_proof()?, self.etcd_checked?);
        Some((min_by_key(evidence.moment, checked, |moment| moment.at), evidence.basis))
    }

    fn best(&self) -> Option<(Moment, Basis)> {
        let presumed = self.presumed.iter().map(|evidence| (evidence.moment, evidence.basis));
        presumed.chain(self.proven()).max_by_key(|(moment, _)| moment.at)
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

    /// Tells whether this is better than the last proof.
    pub(crate) fn record(&mut self, moment: Moment, basis: Basis, version: &str) -> bool {
        if self.latest_proof().is_some_and(|proof| proof.moment.at > moment.at) {
            return false;
        }
        let evidence = Evidence { moment, basis, version: version.to_owned() };
        match basis {
            Basis::Presumed(_) => self.presumed = Some(evidence),
            Basis::Audit | Basis::DrainedClose => {
                self.weak = self.weak.pop().into_iter().chain([evidence]).collect()
            }
            _ => (self.firm, self.weak) = (Some(evidence), Vec::new()),
        }
        true
    }

    /// Tells whether this is later than the last check.
    pub(crate) fn record_etcd_check(&mut self, moment: Moment) -> bool {
        let is_later = self.etcd_checked_at() < Some(moment.at);
        if is_later {
            self.etcd_checked = Some(moment);
        }
        is_later
    }

    /// Whether weak evidence says that the event of this version has been delivered.
    pub(crate) fn weakly_covers(&self, event_version: &str) -> bool {
        self.weak.iter().any(|weak| version::has_reached(&weak.version, event_version))
    }

    /// Drops that evidence: the event is new, so the stream was behind after all.
    pub(crate) fn withdraw(&mut self, event_version: &str) {
        self.weak.retain(|weak| !version::has_reached(&weak.version, event_version));
    }

    /// The view is wrong, and nothing says since when.
    pub(crate) fn disprove(&mut self) {
        self.is_disproved = true;
        (self.firm, self.weak, self.presumed, self.etcd_checked) = Default::default();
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
        let is_within_limit = now < self.expires_at() && !self.is_disproved;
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
        self.best().map_or(Time::ZERO, |(moment, _)| self.excused(moment) + self.limit())
    }

    fn excused(&self, moment: Moment) -> Time {
        moment.at + (self.paused - moment.paused)
    }
}
