//! The state machine of one watch. It alone decides when to probe, renew, retry, relist and give up.
//!
//! # Driving it
//!
//! The machine does no I/O and reads no clock. Its caller repeats these steps:
//!
//! 1. Give it what has arrived, piece by piece, with [`Machine::handle`]. Do this before judging
//!    any deadline, or an answer that is already there would count as late.
//! 2. After *each* call, take everything from [`Machine::poll_output`], in order. An event has no
//!    body: that is the object of the input just handled.
//! 3. Call [`Machine::tick`] at [`Machine::deadline`]. Any call may move the deadline. A caller with
//!    many watches calls [`Machine::take_turn`] just before, so that their retries spread out.
//! 4. Publish [`Machine::snapshot`] only after the consumer has the outputs so far, because its
//!    claim speaks of them.
//!
//! While the consumer is full, stop reading and call [`Machine::pause`], and later
//! [`Machine::unpause`]. Time must never go backwards.
//!
//! At most three requests are read at a time: a list or a watch, a probe, and an audit's page. A
//! list's next page may wait behind it. A probe should take the stream's connection, and a watch
//! the last probe's, because a probe speaks only for the API server that answered it.
//!
//! # What it promises
//!
//! The view is *current as of T* when it holds every change that was committed before T. A sign of
//! life proves no such thing: an event may have been on its way for a minute, and a server that has
//! lost etcd still closes its watches on time. So the claim moves only on a [`Basis`].
//!
//! The usual one is a *probe*: a consistent read that gives the server's version. It leaves a
//! *marker*. Once our *position*, the version that we would resume from, reaches the marker's, the
//! view is current as of when the probe was sent.
//!
//! # Where things are
//!
//! | Module | Decides |
//! |---|---|
//! | `listing` | How the whole state is fetched |
//! | `watching` | What a stream's events and its close mean |
//! | `probing` | What a probe's answer proves |
//! | `schedule` | How long a watch lasts, and when to probe, renew or call it stalled |
//! | `quirks` | What we have learned of the server and the path |
//! | `recovery` | What follows a failure |
//! | `auditing`, `audit_schedule` | Whether the stream has lost anything, and when to look |

mod audit_schedule;
mod auditing;
mod listing;
mod probing;
mod quirks;
mod recovery;
mod schedule;
mod stream;
mod watching;

use std::{collections::VecDeque, time::Duration};

use audit_schedule::AuditSchedule;
use auditing::Audit;
use fastrand::Rng;
pub use listing::STREAMING_REST;
use listing::{Listing, Lists, Plan, Priming};
pub use probing::Barrier;
use probing::Probes;
use quirks::Quirks;
pub use recovery::FORBIDDEN_GRACE;
use recovery::{Recovery, Relist};
use stream::Stream;

use crate::{
    Basis, Ending, Event, Input, Notice, Output, Request, RequestId, Settings, Snapshot, Start,
    Time, Unproven,
    freshness::{Freshness, Moment},
    known::Known,
    version,
};

/// A consumer that held an attempt up this long may be why the server ended it.
const LAGGING: Duration = Duration::from_secs(2);

pub struct Machine {
    settings: Settings,
    rng: Rng,
    outputs: VecDeque<Output>,
    last_request: RequestId,

    phase: Phase,
    position: Position,
    known: Known,
    delivery: Delivery,
    freshness: Freshness,
    probes: Probes,
    audit: Option<Audit>,
    audits: AuditSchedule,
    recovery: Recovery,
    lists: Lists,
    quirks: Quirks,

    /// The start, or the last new item or event. It matters before the first sync.
    progressed_at: Time,
    /// The last sign of life from a list or a stream. It decides stalls, and never the age.
    heard_at: Time,
    /// When the last watch was sent.
    watched_at: Time,
    paused_at: Option<Time>,
    /// How long the consumer has held up the attempt in flight.
    held_up: Duration,
}

/// What is in flight, probes and audits aside.
enum Phase {
    /// For the end of a backoff.
    Waiting {
        until: Time,
    },
    Listing(Listing),
    Priming(Priming),
    /// The next watch waits for a probe's answer.
    Probing {
        /// That watch is brief, even if the probe is a proof by itself.
        then_round: bool,
    },
    Watching(Stream),
    Ended,
}

/// Where the next attempt starts.
enum Position {
    MustList(Plan),
    At {
        version: String,
        /// When the version last changed.
        since: Time,
        /// Failures in a row that this version could be to blame for.
        strikes: u32,
    },
    /// A list has just ended, on a server that cannot resume. One watch may follow it.
    Unversioned,
}

/// How a stream's events reach the consumer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Delivery {
    /// As differences from what it has.
    Differences,
    /// As they are, to a client that keeps its own state.
    Relayed,
    /// As they are, until the first proof: our baseline is later than the version that we started at.
    Replayed,
}

impl Machine {
    pub fn new(settings: Settings, seed: u64, now: Time) -> Self {
        let mut settings = settings.within_bounds();
        let mut known = Known::default();
        let resume = |version: &Option<String>| match version.clone() {
            Some(version) => Position::At { version, since: now, strikes: 0 },
            None => Position::MustList(Plan::Current),
        };
        let (position, verified_ago) = match &mut settings.start {
            Start::Fresh => (Position::MustList(Plan::Current), Some(Duration::ZERO)),
            Start::At { version, .. } => {
                (Position::MustList(Plan::Baseline(version.clone())), Some(Duration::ZERO))
            }
            Start::Relay { version } => (resume(version), Some(Duration::ZERO)),
            Start::Restored { known: restored, version, verified_ago } => {
                for id in std::mem::take(restored) {
                    known.put(id, false, drop);
                }
                (resume(version), *verified_ago)
            }
        };
        let mut machine = Self {
            rng: Rng::with_seed(seed),
            outputs: VecDeque::new(),
            last_request: RequestId(0),
            phase: Phase::Waiting { until: now },
            position,
            known,
            delivery: Delivery::Differences,
            freshness: Freshness::new(settings.max_staleness),
            probes: Probes::default(),
            audit: None,
            audits: AuditSchedule::default(),
            recovery: Recovery::new(),
            lists: Lists::new(settings.streaming_lists, now),
            quirks: Quirks::default(),
            progressed_at: now,
            heard_at: now,
            watched_at: now,
            paused_at: None,
            held_up: Duration::ZERO,
            settings,
        };
        if machine.is_relay() {
            machine.delivery = Delivery::Relayed;
        }
        machine.owe_check(now);
        machine.schedule_first_audit(verified_ago, now);
        machine.attempt(now);
        if machine.is_relay() && machine.knows_objects() && machine.version().is_some() {
            machine.start_baseline(now);
        }
        machine
    }

    /// Takes part of the answer to a request.
    pub fn handle(&mut self, id: RequestId, input: Input<'_>, now: Time) {
        if self.audit_request() == Some(id) {
            return self.on_audit_input(input, now);
        }
        if self.probes.request() == Some(id) {
            return self.on_probe_input(input, now);
        }
        if self.request() != Some(id) {
            return;
        }
        if let Input::Accepted(route) = input {
            self.freshness.protocol = route.protocol;
        }
        match (&self.phase, input) {
            (_, Input::Failed(failure)) => self.fail(failure, now),
            (_, Input::FormatChanged) => self.ask_again(now),
            (Phase::Listing(_), input) => self.on_list_input(input, now),
            (Phase::Priming(_), input) => self.on_priming_input(input, now),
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
        let goes_stale = self.freshness.stale_at().filter(|_| !self.freshness.is_stale());
        let deadlines = [
            goes_stale,
            self.healthy_at(),
            self.phase_deadline(),
            self.probe_deadline(),
            self.audit_deadline(),
            self.give_up_at(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Does whatever is due.
    pub fn tick(&mut self, now: Time) {
        let is_due = |deadline: Option<Time>| deadline.is_some_and(|deadline| now >= deadline);
        if !is_due(self.deadline()) {
            return;
        }
        self.review_freshness(now);
        if is_due(self.healthy_at()) {
            self.mark_healthy();
        }
        if is_due(self.phase_deadline()) {
            match self.phase {
                Phase::Waiting { .. } => self.retry(now),
                Phase::Watching(_) => self.on_watch_deadline(now),
                Phase::Priming(_) => self.on_priming_deadline(now),
                Phase::Listing(Listing { heard_at, .. }) => self.stall(heard_at, now),
                Phase::Probing { .. } | Phase::Ended => {}
            }
        }
        if is_due(self.probe_deadline()) {
            self.on_probe_deadline(now);
        }
        if is_due(self.audit_deadline()) {
            self.on_audit_deadline(now);
        }
        if is_due(self.give_up_at()) {
            self.end(Ending::StaleTooLong);
        }
    }

    /// Lists again at once, unless the watch is recovering or listing anyway.
    pub fn relist_now(&mut self, now: Time) {
        if matches!(self.phase, Phase::Watching(_) | Phase::Probing { .. }) && !self.is_relay() {
            self.cancel(false, now);
            self.relist(Plan::Paged, Relist::Routine, now);
        }
    }

    /// The consumer is full and the caller has stopped reading: every deadline stands still.
    pub fn pause(&mut self, now: Time) {
        self.paused_at.get_or_insert(now);
    }

    pub fn unpause(&mut self, now: Time) {
        let Some(since) = self.paused_at.take() else { return };
        let pause = now.saturating_sub(since);
        self.held_up += pause;
        self.progressed_at += pause;
        self.heard_at += pause;
        self.freshness.excuse(pause);
        self.probes.excuse(pause);
        if let Some(audit) = &mut self.audit {
            audit.excuse(pause);
        }
        match &mut self.phase {
            Phase::Listing(listing) => listing.heard_at += pause,
            Phase::Priming(priming) => priming.excuse(pause),
            Phase::Watching(stream) => stream.excuse(pause),
            Phase::Waiting { .. } | Phase::Probing { .. } | Phase::Ended => {}
        }
    }

    /// The version up to which everything has been delivered. There is none during a list.
    pub fn version(&self) -> Option<&str> {
        match &self.position {
            Position::At { version, .. } => Some(version),
            Position::MustList(_) | Position::Unversioned => None,
        }
    }

    /// The server's version at the time of the claim, or empty. It may be ahead of
    /// [`Self::version`], where no bookmark moves that.
    pub fn claimed_version(&self) -> &str {
        self.freshness.version()
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            synced: self.freshness.is_synced(),
            catching_up: self.freshness.is_catching_up(),
            recovering: self.recovery.is_recovering(),
            disproved: self.freshness.is_disproved(),
            may_not_list: self.probes.is_refused_for_good(),
            is_proof_pending: self.is_proof_pending(),
            objects: self.known.len(),
            claim: self.freshness.claim(),
            proof: self.freshness.proof(),
            stale_at: self.freshness.stale_at().unwrap_or(Time::MAX),
            limit: self.freshness.limit(),
            paused_at: self.paused_at,
            audit_interval: self.audit_interval(),
            failures: self.recovery.failures(),
        }
    }

    fn phase_deadline(&self) -> Option<Time> {
        match &self.phase {
            Phase::Waiting { until } => Some(*until),
            Phase::Listing(listing) => Some(listing.heard_at + self.list_patience()),
            Phase::Priming(priming) => Some(priming.deadline()),
            Phase::Watching(stream) => Some(self.next_move(stream).0),
            Phase::Probing { .. } | Phase::Ended => None,
        }
    }

    /// Before the first sync there is no view to be stale, so time without progress counts.
    fn give_up_at(&self) -> Option<Time> {
        let since = if self.freshness.is_stale() {
            self.freshness.stale_at()?
        } else if !self.freshness.is_synced() && self.recovery.failures() > 0 {
            self.progressed_at
        } else {
            return None;
        };
        Some(since + self.settings.give_up_after?)
    }

    fn request(&self) -> Option<RequestId> {
        match &self.phase {
            Phase::Listing(Listing { request, .. })
            | Phase::Priming(Priming { stream: Stream { request, .. }, .. })
            | Phase::Watching(Stream { request, .. }) => Some(*request),
            Phase::Waiting { .. } | Phase::Probing { .. } | Phase::Ended => None,
        }
    }

    fn stream(&self) -> Option<&Stream> {
        match &self.phase {
            Phase::Watching(stream) => Some(stream),
            _ => None,
        }
    }

    /// Starts whatever the position calls for.
    fn attempt(&mut self, now: Time) {
        self.held_up = Duration::ZERO;
        match &self.position {
            Position::MustList(plan) => self.start_list(plan.clone(), now),
            Position::Unversioned => {
                self.position = Position::MustList(Plan::Current);
                self.start_list(Plan::Current, now);
            }
            Position::At { .. } => self.resume(self.needs_round(now), now),
        }
    }

    fn send(&mut self, request: Request) -> RequestId {
        let id = self.last_request.advance();
        self.outputs.push_back(Output::Send(id, request));
        id
    }

    /// Drops the list or watch in flight. The caller sets the next phase.
    fn cancel(&mut self, evict: bool, now: Time) {
        self.cancel_prefetch();
        if let Some(id) = self.request() {
            self.outputs.push_back(Output::Cancel { id, evict });
        }
        self.phase = Phase::Waiting { until: now };
    }

    fn end(&mut self, ending: Ending) {
        if !matches!(self.phase, Phase::Ended) {
            self.cancel(false, Time::ZERO);
            self.cancel_probe();
            self.abandon_audit();
            self.phase = Phase::Ended;
            self.outputs.push_back(Output::End(ending));
        }
    }

    /// Records that the view is current as of `moment`, when the server was at `version`.
    fn claim(&mut self, moment: Moment, basis: Basis, version: &str, now: Time) {
        let before = self.freshness.claim().map(|claim| claim.basis);
        if !self.freshness.record(moment, basis, version) {
            return;
        }
        if let Basis::Presumed(why) = basis
            && before != Some(basis)
        {
            self.notify(Notice::Unproven(why));
        }
        self.probes.forget_up_to(moment.at);
        // A refusal may yet turn out to be a starting server's.
        let is_refusal_doubtful =
            basis == Basis::Presumed(Unproven::MayNotList) && !self.probes.is_refused_for_good();
        if !is_refusal_doubtful && !self.is_proof_pending() {
            self.probes.barrier.take_if(|barrier| barrier.asked_at <= moment.at);
        }
        if self.delivery == Delivery::Replayed && !matches!(basis, Basis::Presumed(_)) {
            self.delivery = Delivery::Differences;
        }
        self.emit(Event::Claimed);
        self.sync_if_ready(now);
        self.review_freshness(now);
    }

    fn review_freshness(&mut self, now: Time) {
        let notice = self.freshness.review(now);
        self.outputs.extend(notice.map(Output::Notice));
    }

    /// A resumed watch has its initial state once it has caught up, and has passed an overdue audit.
    fn sync_if_ready(&mut self, now: Time) {
        let awaits_audit = self.audits.holds_sync && self.probes.may_list();
        if self.freshness.claim().is_some() && !awaits_audit {
            self.mark_synced(now);
        }
    }

    fn mark_synced(&mut self, now: Time) {
        if !self.freshness.is_synced() {
            self.freshness.begin(now);
            self.emit(Event::Synced);
            self.review_freshness(now);
        }
    }

    fn has_ordered_versions(&self) -> bool {
        self.version().is_some_and(version::is_ordered)
    }

    fn is_relay(&self) -> bool {
        matches!(self.settings.start, Start::Relay { .. })
    }

    /// A relay remembers what it has passed on only for the sake of an audit.
    fn knows_objects(&self) -> bool {
        !self.is_relay() || self.settings.audit_interval.is_some()
    }

    fn emit(&mut self, event: Event) {
        self.outputs.push_back(Output::Event(event));
    }

    fn notify(&mut self, notice: Notice) {
        self.outputs.push_back(Output::Notice(notice));
    }
}
