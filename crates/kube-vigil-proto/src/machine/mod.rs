//! The state machine of one watch. It alone decides when to retry, renew, relist and give up.
//!
//! Give it responses and the time. After each call take its outputs, and call [`Machine::tick`]
//! again at [`Machine::deadline`].

mod auditing;
mod failing;
mod listing;
mod watching;

use std::{collections::VecDeque, time::Duration};

use auditing::Audit;
use fastrand::Rng;
use listing::{Listing, Plan, Priming};
use watching::{LongWatches, Stream};

use crate::{
    Ending, Event, Input, Notice, Output, Proof, Request, RequestId, Settings, Start, Time,
    backoff::{Backoff, Pace},
    known::Known,
    liveness::Liveness,
};

/// A consumer that held an attempt up this long may be why the server ended it.
const LAGGING: Duration = Duration::from_secs(2);

pub struct Machine {
    settings: Settings,
    rng: Rng,
    outputs: VecDeque<Output>,
    requests_sent: u64,
    watches_sent: u64,

    phase: Phase,
    position: Position,
    known: Known,
    synced: bool,
    is_disproved: bool,
    audit: Audit,

    liveness: Liveness,
    /// Since when the view is stale.
    stale: Option<Time>,
    /// The start, or the last new item or event. It matters before the first sync.
    progressed_at: Time,
    paused_at: Option<Time>,
    /// How long the consumer has held up the attempt in flight.
    held_up: Duration,

    backoff: Backoff,
    /// Something went wrong, and no watch has been accepted since.
    troubled: bool,
    /// When a watch was first accepted after the last trouble or early end.
    connected_at: Time,
    /// A stream or request ended early, and no watch has been accepted since.
    was_interrupted: bool,
    /// A list began, and no healthy period has followed.
    on_probation: bool,
    /// In a row.
    forbidden_checks: u32,
    early_closes: Pace,
    lists: listing::Habits,
    long_watches: LongWatches,
}

/// What is in flight, audits aside.
enum Phase {
    Waiting { until: Time },
    Listing(Listing),
    Priming(Priming),
    Checking { request: RequestId, sent_at: Time },
    Watching(Stream),
    Ended,
}

/// Where the next attempt starts.
enum Position {
    MustList(Plan),
    At {
        version: String,
        /// The server could have gone back in time since we last heard from it.
        needs_check: bool,
        /// Failures in a row that this version could be to blame for.
        strikes: u32,
    },
}

/// What health is made from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    pub synced: bool,
    pub recovering: bool,
    /// A miss or a rollback showed that the view is wrong, and no list has mended it yet.
    pub disproved: bool,
    pub objects: usize,
    pub confirmed: Option<(Time, Proof)>,
    /// Stands still while paused.
    pub stale_at: Time,
    pub silence_limit: Duration,
    pub paused_at: Option<Time>,
    pub audit_interval: Option<Duration>,
    pub failures: u32,
}

impl Machine {
    pub fn new(settings: Settings, seed: u64, now: Time) -> Self {
        let mut settings = settings.within_bounds();
        let mut known = Known::default();
        let resume = |version: &Option<String>| match version.clone() {
            Some(version) => Position::At { version, needs_check: true, strikes: 0 },
            None => Position::MustList(Plan::Current),
        };
        let position = match &mut settings.start {
            Start::Fresh => Position::MustList(Plan::Current),
            Start::At { version, .. } => Position::MustList(Plan::Baseline(version.clone())),
            Start::Relay { version } => resume(version),
            Start::Restored { known: restored, version } => {
                std::mem::take(restored).into_iter().for_each(|id| known.put(id, false, drop));
                resume(version)
            }
        };
        let mut machine = Self {
            rng: Rng::with_seed(seed),
            outputs: VecDeque::new(),
            requests_sent: 0,
            watches_sent: 0,
            phase: Phase::Waiting { until: now },
            position,
            known,
            synced: false,
            is_disproved: false,
            audit: Audit::default(),
            liveness: Liveness::new(settings.max_staleness, now),
            stale: None,
            progressed_at: now,
            paused_at: None,
            held_up: Duration::ZERO,
            backoff: Backoff::default(),
            troubled: true,
            connected_at: now,
            was_interrupted: false,
            on_probation: false,
            forbidden_checks: 0,
            early_closes: Pace::default(),
            lists: listing::Habits::new(settings.streaming_lists),
            long_watches: LongWatches::default(),
            settings,
        };
        machine.schedule_audit(now);
        machine.attempt(now);
        machine
    }

    pub fn handle(&mut self, id: RequestId, input: Input<'_>, now: Time) {
        if self.audit.request() == Some(id) {
            return self.on_audit_input(input, now);
        }
        if self.request() != Some(id) {
            return;
        }
        if let Input::Accepted(protocol) = input {
            self.liveness.protocol = protocol;
        }
        match (&self.phase, input) {
            (_, Input::Failed(failure)) => self.fail(failure, now),
            (Phase::Listing(_), input) => self.on_list_input(input, now),
            (Phase::Priming(_), input) => self.on_priming_input(input, now),
            (Phase::Checking { .. }, Input::PageEnded(page)) => self.on_checked(&page.version, now),
            (Phase::Watching(_), input) => self.on_watch_input(input, now),
            _ => {}
        }
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// When to call [`Self::tick`] next. Calling it sooner does no harm.
    pub fn deadline(&self) -> Option<Time> {
        if self.paused_at.is_some() || matches!(self.phase, Phase::Ended) {
            return None;
        }
        let goes_stale = (self.synced && self.stale.is_none()).then(|| self.liveness.stale_at());
        [self.phase_deadline(), self.audit_deadline(), goes_stale, self.give_up_at()]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn tick(&mut self, now: Time) {
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        if self.synced && self.stale.is_none() && now >= self.liveness.stale_at() {
            self.stale = Some(self.liveness.stale_at());
            self.notify(Notice::Stale);
        }
        if self.phase_deadline().is_some_and(|deadline| now >= deadline) {
            match self.phase {
                Phase::Waiting { .. } => self.retry(now),
                Phase::Watching(_) => self.on_watch_deadline(now),
                Phase::Priming(_) => self.on_priming_deadline(now),
                Phase::Listing(Listing { heard_at: since, .. })
                | Phase::Checking { sent_at: since, .. } => {
                    self.stall(since, now);
                }
                Phase::Ended => {}
            }
        }
        if self.audit_deadline().is_some_and(|deadline| now >= deadline) {
            self.on_audit_deadline(now);
        }
        if self.give_up_at().is_some_and(|at| now >= at) {
            self.end(Ending::StaleTooLong);
        }
    }

    /// The consumer is full and the caller has stopped reading: every clock stands still.
    pub fn pause(&mut self, now: Time) {
        self.paused_at.get_or_insert(now);
    }

    pub fn unpause(&mut self, now: Time) {
        let Some(since) = self.paused_at.take() else { return };
        let pause = now.saturating_sub(since);
        self.held_up += pause;
        self.progressed_at += pause;
        self.stale = self.stale.map(|since| since + pause);
        self.liveness.excuse(pause);
        self.audit.excuse(pause);
        match &mut self.phase {
            Phase::Listing(Listing { heard_at: since, .. })
            | Phase::Checking { sent_at: since, .. } => *since += pause,
            Phase::Priming(priming) => priming.excuse(pause),
            Phase::Watching(stream) => stream.excuse(pause),
            Phase::Waiting { .. } | Phase::Ended => {}
        }
    }

    /// The version up to which everything has been delivered. There is none during a list.
    pub fn version(&self) -> Option<&str> {
        match &self.position {
            Position::At { version, .. } => Some(version),
            Position::MustList(_) => None,
        }
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            synced: self.synced,
            recovering: self.troubled,
            disproved: self.is_disproved,
            objects: self.known.len(),
            confirmed: self.liveness.confirmed,
            stale_at: self.stale.unwrap_or(self.liveness.stale_at()),
            silence_limit: self.liveness.limit(),
            paused_at: self.paused_at,
            audit_interval: self.audit_interval(),
            failures: self.backoff.failures(),
        }
    }

    fn phase_deadline(&self) -> Option<Time> {
        Some(match &self.phase {
            Phase::Waiting { until } => *until,
            Phase::Listing(listing) => listing.heard_at + self.liveness.list_patience(),
            Phase::Priming(priming) => priming.deadline(&self.liveness),
            Phase::Checking { sent_at, .. } => self.liveness.stall_at(*sent_at, *sent_at),
            Phase::Watching(stream) => self.watch_deadline(stream),
            Phase::Ended => return None,
        })
    }

    /// Before the first sync there is no view to be stale, so time without progress counts.
    fn give_up_at(&self) -> Option<Time> {
        let since = match (self.synced, self.backoff.failures()) {
            (true, _) => self.stale?,
            (false, 0) => return None,
            (false, _) => self.progressed_at,
        };
        Some(since + self.settings.give_up_after?)
    }

    fn request(&self) -> Option<RequestId> {
        match &self.phase {
            Phase::Listing(Listing { request, .. })
            | Phase::Priming(Priming { stream: Stream { request, .. }, .. })
            | Phase::Checking { request, .. }
            | Phase::Watching(Stream { request, .. }) => Some(*request),
            Phase::Waiting { .. } | Phase::Ended => None,
        }
    }

    /// Starts whatever the position calls for.
    fn attempt(&mut self, now: Time) {
        self.held_up = Duration::ZERO;
        match &self.position {
            Position::MustList(plan) => self.start_list(plan.clone(), now),
            Position::At { needs_check: true, .. } => {
                self.phase = Phase::Checking { request: self.send(Request::Check), sent_at: now };
            }
            Position::At { .. } => self.start_watch(now),
        }
    }

    fn send(&mut self, request: Request) -> RequestId {
        self.requests_sent += 1;
        let id = RequestId(self.requests_sent);
        self.outputs.push_back(Output::Send(id, request));
        id
    }

    /// Drops what is in flight. The caller sets the next phase.
    fn cancel(&mut self, evict: bool, now: Time) {
        if let Some(id) = self.request() {
            self.outputs.push_back(Output::Cancel { id, evict });
        }
        self.phase = Phase::Waiting { until: now };
    }

    fn end(&mut self, ending: Ending) {
        if !matches!(self.phase, Phase::Ended) {
            self.cancel(false, Time::ZERO);
            self.abandon_audit();
            self.phase = Phase::Ended;
            self.outputs.push_back(Output::End(ending));
        }
    }

    fn confirm(&mut self, proof: Proof, at: Time, now: Time) {
        self.liveness.confirm(proof, at);
        if now < self.liveness.stale_at() && self.stale.take().is_some() {
            self.notify(Notice::Live);
        }
    }

    fn mark_synced(&mut self, now: Time) {
        if !std::mem::replace(&mut self.synced, true) {
            self.liveness.begin(now);
            self.emit(Event::Synced);
        }
    }

    fn is_relay(&self) -> bool {
        matches!(self.settings.start, Start::Relay { .. })
    }

    fn emit(&mut self, event: Event) {
        self.outputs.push_back(Output::Event(event));
    }

    fn notify(&mut self, notice: Notice) {
        self.outputs.push_back(Output::Notice(notice));
    }
}
