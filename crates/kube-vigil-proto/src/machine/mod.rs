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
//! At most four requests are read at a time: a list or a watch, a probe, a check against etcd, and
//! an audit's page. A list's next page may wait behind it. A probe should take the stream's
//! connection, and a watch the last probe's, because a probe speaks only for the API server that
//! answered it.
//!
//! # What it promises
//!
//! The view is *current as of T* when it holds every change that was committed before T. A sign of
//! life proves no such thing: an event may have been on its way for a minute, and a server that has
//! lost etcd still closes its watches on time. So the claim moves only on a [`Basis`](crate::Basis).
//!
//! The usual one is a *probe*: a consistent read that gives the server's version. It leaves a
//! *marker*. Once our *position*, the version that we would resume from, reaches the marker's, the
//! view holds all that the server had when the probe was sent.
//!
//! # Where things are
//!
//! Each part keeps its own state to itself, and the files under `flow` join them.
//!
//! | Part | Knows |
//! |---|---|
//! | `view` | What the consumer has, and our position |
//! | `lists`, `stream` | The list or the watch that is under way |
//! | `download` | Whether a list comes slowly enough to be worth compressing |
//! | `probes`, `etcd_check` | The reads that prove the view's age |
//! | `strategy`, `schedule` | How the next proof will come, and when to act for it |
//! | `quirks` | What the server and the path have shown of themselves |
//! | `audit`, `audit_schedule` | Whether the stream has lost anything, and when to look |
//! | `shortcut` | When an audit passes a barrier sooner than the stream would |
//! | `retries`, `backlog` | When to try again, and when a list is quicker |

mod audit;
mod audit_schedule;
mod backlog;
mod download;
mod etcd_check;
mod flow;
mod lists;
mod outbox;
mod probes;
mod quirks;
mod retries;
mod schedule;
mod shortcut;
mod strategy;
mod stream;
mod view;

use std::time::Duration;

use fastrand::Rng;

use self::{
    audit::Audit,
    audit_schedule::AuditSchedule,
    backlog::Backlog,
    download::Download,
    etcd_check::EtcdCheck,
    flow::Relist,
    lists::{ListMethod, Pages, Priming, SyncProgress},
    outbox::Outbox,
    probes::Probes,
    quirks::Quirks,
    retries::Retries,
    schedule::Schedule,
    shortcut::Shortcut,
    strategy::Strategy,
    stream::Stream,
    view::View,
};
pub use self::{lists::STREAMING_REST, quirks::BRIEF_WATCH, retries::FORBIDDEN_GRACE};
use crate::{
    Ending, Input, Notice, Output, RequestId, Settings, Snapshot, Start, Time,
    freshness::{Freshness, Moment},
};

/// A first lookup that is unanswered for this long counts as failing.
const SLOW_LOOKUP: Duration = Duration::from_secs(3);

pub struct Machine {
    settings: Settings,
    rng: Rng,
    out: Outbox,

    phase: Phase,
    strategy: Strategy,
    /// What the next list is for, or the one under way.
    plan: Plan,
    first_sync: FirstSync,
    barrier: Option<Barrier>,

    view: View,
    freshness: Freshness,
    probes: Probes,
    etcd: EtcdCheck,
    audit: Option<Audit>,
    audits: AuditSchedule,
    shortcut: Shortcut,
    retries: Retries,
    lists: ListMethod,
    download: Download,
    quirks: Quirks,
    backlog: Backlog,
    sync_progress: SyncProgress,

    /// When the last watch was sent.
    watched_at: Time,
    paused_at: Option<Time>,
    /// How long the consumer has held up the attempt in flight.
    held_up: Duration,
}

/// What is in flight, but for the reads that go beside a stream.
enum Phase {
    /// For the end of a backoff, or for the next poll.
    Waiting {
        until: Time,
    },
    /// This takes any number of requests, each of which has a deadline of its own.
    LookingUp(RequestId),
    Listing {
        pages: Pages,
        asked: Moment,
    },
    Priming {
        priming: Priming,
        asked: Moment,
    },
    /// A list has ended, and what follows waits for the check against etcd.
    Checking {
        list_took: Duration,
    },
    /// The next watch waits for a probe's answer.
    Probing {
        is_round: bool,
    },
    Watching(Stream),
    Ended,
}

#[derive(Clone)]
enum Plan {
    /// The current state.
    Current,
    /// The same in pages, which no front holds back.
    Paged,
    /// What the consumer already has at this version: it is recorded, and not delivered.
    Baseline(String),
    /// The state at this version, so that mending the view skips no later event. However late it
    /// comes, it is current only `as_of` then.
    Repair { version: String, as_of: Option<Moment> },
}

impl Plan {
    /// With no version to list at, the current state must do.
    fn repair(version: Option<String>, as_of: Option<Moment>) -> Self {
        version.map_or(Self::Current, |version| Self::Repair { version, as_of })
    }
}

/// What the first sync waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FirstSync {
    List,
    /// The list is in. A check that is slow or fails does not hold the sync up.
    EtcdCheck,
    /// A relay from a version has nothing to deliver first.
    Watch,
    /// A restored view must catch up.
    Proof,
    /// A restored view is also overdue for an audit.
    AuditAndProof,
}

/// Somebody waits `until` then for a proof as of `asked_at`.
#[derive(Clone, Copy)]
pub struct Barrier {
    pub asked_at: Time,
    pub until: Time,
}

impl Barrier {
    /// One barrier that serves the callers of both.
    pub fn merged_with(self, earlier: Option<Self>) -> Self {
        let earlier = earlier.unwrap_or(self);
        Self { asked_at: self.asked_at.max(earlier.asked_at), until: self.until.max(earlier.until) }
    }
}

impl Machine {
    pub fn new(settings: Settings, seed: u64, now: Time) -> Self {
        let mut settings = settings.within_bounds();
        let (mut plan, mut verified) = (Plan::Current, Duration::ZERO);
        let (view, first_sync) = match &mut settings.start {
            Start::Fresh | Start::Relay { version: None } | Start::Lookup => {
                (View::default(), FirstSync::List)
            }
            Start::At { version, .. } => {
                plan = Plan::Baseline(version.clone());
                (View::default(), FirstSync::List)
            }
            Start::Relay { version: Some(version) } => {
                (View::starting_at(version.clone()), FirstSync::Watch)
            }
            Start::Restored { known, version, verified_ago } => {
                verified = verified_ago.unwrap_or(Duration::MAX);
                (View::restored(std::mem::take(known), version.clone()), FirstSync::Proof)
            }
        };
        let mut machine = Self {
            rng: Rng::with_seed(seed),
            out: Outbox::default(),
            phase: Phase::Waiting { until: now },
            strategy: Strategy::default(),
            plan,
            first_sync,
            barrier: None,
            view,
            freshness: Freshness::new(settings.max_staleness),
            probes: Probes::default(),
            etcd: EtcdCheck::default(),
            audit: None,
            audits: AuditSchedule::new(settings.audit_interval, settings.is_selective),
            shortcut: Shortcut::default(),
            retries: Retries::new(settings.retry_delay),
            lists: ListMethod::new(settings.streaming_lists, now),
            download: Download::default(),
            quirks: Quirks::default(),
            backlog: Backlog::default(),
            sync_progress: SyncProgress::new(now),
            watched_at: now,
            paused_at: None,
            held_up: Duration::ZERO,
            settings,
        };
        machine.schedule_audit(now, now);
        if machine.audits.backdate(verified, now) {
            machine.first_sync = FirstSync::AuditAndProof;
        }
        machine.probes.owe(now);
        machine.attempt(now);
        machine
    }

    /// Takes part of the answer to a request.
    pub fn handle(&mut self, id: RequestId, input: Input<'_>, now: Time) {
        let id = Some(id);
        if id == self.request() {
            if let Input::Accepted(route) = input {
                self.note_route(route);
            }
            match (&self.phase, input) {
                (_, Input::Failed(failure)) => self.fail(failure, now),
                (_, Input::FormatChanged) => self.ask_again(now),
                (_, Input::Downloaded { bytes, waited }) => self.on_downloaded(bytes, waited, now),
                (Phase::Listing { .. }, input) => self.on_list_input(input, now),
                (Phase::Priming { .. }, input) => self.on_priming_input(input, now),
                (_, input) => self.on_watch_input(input, now),
            }
        } else if id == self.probes.request() {
            self.on_probe_input(input, now);
        } else if id == self.etcd.request() {
            self.on_etcd_check_input(&input, now);
        } else if id == self.audit.as_ref().and_then(Audit::request) {
            self.on_audit_input(input, now);
        }
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.out.pop()
    }

    /// When to call [`Self::tick`] next. Calling it sooner does no harm.
    pub fn deadline(&self) -> Option<Time> {
        if self.paused_at.is_some() || matches!(self.phase, Phase::Ended) {
            return None;
        }
        let goes_stale = if self.freshness.is_stale() { None } else { self.freshness.stale_at() };
        let deadlines = [
            goes_stale,
            self.healthy_at(),
            self.barrier.map(|barrier| barrier.until),
            self.probe_deadline(),
            self.phase_deadline(),
            self.etcd_check_deadline(),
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
        if is_due(self.healthy_at()) && self.retries.mark_healthy() {
            self.out.notify(Notice::FailureCount(0));
        }
        self.barrier.take_if(|barrier| now >= barrier.until);
        if is_due(self.phase_deadline()) {
            match &self.phase {
                Phase::Waiting { .. } => self.retry(now),
                Phase::Listing { pages, .. } => self.stall(pages.heard_at(), now),
                Phase::Priming { .. } => self.fall_back_to_pages(now),
                Phase::Watching(_) => self.on_watch_deadline(now),
                _ => {}
            }
        }
        if is_due(self.probe_deadline()) {
            self.on_probe_deadline(now);
        }
        if is_due(self.etcd_check_deadline()) {
            self.on_etcd_check_deadline(now);
        }
        if is_due(self.audit_deadline()) {
            self.on_audit_deadline(now);
        }
        if is_due(self.give_up_at()) {
            self.end(Ending::StaleTooLong);
        }
    }

    /// Proves as soon as it can that the view is current as of `asked_at`, which is now or earlier,
    /// and stops trying at `until`.
    pub fn catch_up(&mut self, asked_at: Time, until: Time) {
        self.barrier = Some(Barrier { asked_at, until }.merged_with(self.barrier));
        self.pass_barrier();
        if self.barrier.is_some() {
            self.poll_now(asked_at);
        }
    }

    /// Audits as soon as the watch is connected and no audit is under way.
    pub fn audit_now(&mut self, now: Time) {
        self.audits.demand(now);
    }

    /// Lists again at once, unless the watch is recovering or listing anyway.
    pub fn relist_now(&mut self, now: Time) {
        if matches!(self.phase, Phase::Watching(_) | Phase::Probing { .. }) {
            self.cancel(false, now);
            self.relist(Plan::Paged, Relist::Routine, now);
        } else {
            self.poll_now(now);
        }
    }

    /// Whether the pending retry should go as soon as [`Self::link_restored`] is called.
    pub fn awaits_link(&self) -> bool {
        self.retries.awaits_link() && matches!(self.phase, Phase::Waiting { .. })
    }

    /// The server could not be reached, and now it can.
    pub fn link_restored(&mut self, now: Time) {
        if self.awaits_link() {
            self.retries.link_restored();
            self.phase = Phase::Waiting { until: now };
        }
    }

    /// If a retry is due, this asks `wait_for_turn` how long it must let other watches go first.
    /// A view that is still current does not wait until it is stale.
    pub fn take_turn(&mut self, now: Time, wait_for_turn: impl FnOnce() -> Duration) {
        let is_due = matches!(self.phase, Phase::Waiting { until } if until <= now);
        if is_due && self.retries.is_interrupted() && self.retries.take_turn() {
            let until = (now + wait_for_turn()).min(self.latest_retry(now));
            self.phase = Phase::Waiting { until };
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
        self.sync_progress.excuse(pause);
        self.freshness.excuse(pause);
        self.probes.excuse(pause);
        self.etcd.excuse(pause);
        if let Some(audit) = &mut self.audit {
            audit.excuse(pause);
        }
        match &mut self.phase {
            Phase::Listing { pages, .. } => pages.excuse(pause),
            Phase::Priming { priming, .. } => priming.excuse(pause),
            Phase::Watching(stream) => stream.excuse(pause),
            _ => {}
        }
    }

    /// The version up to which everything has been delivered. There is none during a list.
    pub fn version(&self) -> Option<&str> {
        self.view.resume_version()
    }

    /// The server's version at the time of the claim or later, all of which has been delivered; or
    /// empty. It may be ahead of [`Self::version`], where no bookmark moves that.
    pub fn claimed_version(&self) -> &str {
        self.freshness.version()
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            synced: self.freshness.is_synced(),
            catching_up: self.freshness.is_catching_up(),
            recovering: self.retries.is_recovering(),
            disproved: self.freshness.is_disproved(),
            may_not_list: self.probes.is_refused_for_good(),
            is_proof_pending: self.is_proof_pending(),
            objects: self.view.len(),
            claim: self.freshness.claim(),
            proof: self.freshness.proof(),
            stale_at: self.freshness.stale_at().unwrap_or(Time::MAX),
            limit: self.freshness.limit(),
            paused_at: self.paused_at,
            audit_interval: self.audits.interval(self.size()),
            failures: self.retries.failures(),
        }
    }

    fn schedule(&self) -> Schedule<'_> {
        let audit_will_prove = self.audit.as_ref().and_then(Audit::will_prove);
        Schedule {
            strategy: self.strategy,
            probes: &self.probes,
            quirks: &self.quirks,
            limit: self.freshness.limit(),
            kept_up_at: self.freshness.kept_up_at().max(audit_will_prove),
            etcd_checked_at: self.freshness.etcd_checked_at(),
            wanted_at: self.proof_wanted_at(),
            has_barrier: self.barrier.is_some(),
            shortcut_ends_by: self.shortcut_ends_by(),
            watched_at: self.watched_at,
            has_ordered_versions: self.view.is_ordered() && !self.probes.has_low_versions(),
            will_repeat: self.view.last_deletion().is_some(),
            is_recovering: self.retries.awaits_watch(),
            stalls: self.retries.stalls(),
        }
    }

    fn phase_deadline(&self) -> Option<Time> {
        match &self.phase {
            Phase::Waiting { until } => Some(*until),
            Phase::Listing { pages, .. } => {
                Some(pages.heard_at() + self.schedule().list_patience())
            }
            Phase::Priming { priming, .. } => Some(priming.deadline()),
            Phase::Watching(stream) => Some(self.schedule().next_move(stream).0),
            Phase::LookingUp(_) | Phase::Checking { .. } | Phase::Probing { .. } | Phase::Ended => {
                None
            }
        }
    }

    fn healthy_at(&self) -> Option<Time> {
        if self.freshness.is_stale() { None } else { self.retries.healthy_at() }
    }

    /// Before the first sync there is no view to be stale, so time without progress counts.
    fn give_up_at(&self) -> Option<Time> {
        let limit = self.settings.give_up_after?;
        if self.freshness.is_stale() {
            Some(self.freshness.stale_at()? + limit)
        } else if !self.freshness.is_synced() && self.retries.failures() > 0 {
            Some(self.sync_progress.stuck_since()? + limit)
        } else if let Phase::LookingUp(_) = self.phase {
            Some(self.sync_progress.stuck_since()? + limit.max(SLOW_LOOKUP))
        } else {
            None
        }
    }

    /// The lookup, the list or the watch in flight.
    fn request(&self) -> Option<RequestId> {
        match &self.phase {
            Phase::LookingUp(request) => Some(*request),
            Phase::Listing { pages, .. } => Some(pages.request()),
            Phase::Priming { priming, .. } => Some(priming.stream.request()),
            Phase::Watching(stream) => Some(stream.request()),
            _ => None,
        }
    }

    fn stream(&self) -> Option<&Stream> {
        match &self.phase {
            Phase::Watching(stream) => Some(stream),
            _ => None,
        }
    }
}
