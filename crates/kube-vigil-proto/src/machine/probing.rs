//! Probes: consistent reads that tell how far the stream must come for the view to be current.
//!
//! The same read is the check for a rollback. A server that was restored from a backup accepts a
//! watch from its future and stays silent, so only a version that is lower than ours shows it.

use std::{collections::VecDeque, time::Duration};

use super::{Machine, Phase, Plan, Position, Relist};
use crate::{
    Basis, Failure, Input, Notice, Output, Probed, Request, RequestId, Step, Time,
    backoff::{Streaks, between},
    freshness::Moment,
    version,
};

/// A server whose watch cache is behind waits 3 s for it, and then reads etcd instead.
const PROMPT: Duration = Duration::from_millis(2500);
const MOST_MARKERS: usize = 16;
/// This many refusals take a few seconds, which is longer than a starting server forbids everything.
const REFUSALS_FOR_GOOD: u32 = 4;
/// After a refusal. It triples with each.
const FIRST_REST: Duration = Duration::from_millis(300);
const LONGEST_REST: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Probes {
    in_flight: Option<InFlight>,
    /// Oldest first.
    pub(super) markers: VecDeque<Marker>,
    /// The latest answer: its version, and when it was asked for.
    pub(super) latest: Option<(String, Moment)>,
    /// Since when the server may have gone back in time unseen.
    check_owed_since: Option<Time>,
    pub(super) barrier: Option<Barrier>,
    last_outcome: Outcome,
    /// The last answer came by a streaming list, because the role may only watch.
    is_watch_only: bool,
    /// Failures and refusals since the last answer, and the earliest time for the next probe.
    backoff: Streaks,
    refusals: u32,
    pub(super) retry_at: Time,
    /// Streams in a row that ended with a probe unproven. One with a backlog counts only up to two.
    pub(super) unproven_rounds: u32,
}

struct InFlight {
    request: RequestId,
    asked: Moment,
    /// When it was asked for, plus the time spent on a slow consumer since.
    waiting_since: Time,
    /// Our position then. A consistent read that is lower shows a rollback.
    floor: String,
}

/// A probe's answer that our position has not reached yet.
#[derive(Clone)]
pub(super) struct Marker {
    pub(super) version: String,
    pub(super) sent: Moment,
    pub(super) answered_at: Time,
    pub(super) connection: u64,
    /// Somebody is waiting for it.
    pub(super) is_for_barrier: bool,
}

/// Somebody waits `until` then for a proof as of `asked_at`.
#[derive(Clone, Copy)]
pub struct Barrier {
    pub asked_at: Time,
    pub until: Time,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Outcome {
    #[default]
    Answered,
    Failed,
    /// We may watch and not list, or the server is starting and forbids everything.
    Refused,
}

impl Barrier {
    /// One barrier that serves the callers of both.
    pub fn merged_with(self, earlier: Option<Self>) -> Self {
        let earlier = earlier.unwrap_or(self);
        Self { asked_at: self.asked_at.max(earlier.asked_at), until: self.until.max(earlier.until) }
    }
}

impl Marker {
    /// Whether the server that answered was keeping up with etcd, as far as we can tell.
    pub(super) fn was_prompt(&self) -> bool {
        self.answered_at < self.sent.at + PROMPT
    }
}

impl Probes {
    pub(super) fn request(&self) -> Option<RequestId> {
        self.in_flight.as_ref().map(|probe| probe.request)
    }

    /// When the oldest probe that has proven nothing yet was sent.
    pub(super) fn outstanding_since(&self) -> Option<Time> {
        self.markers.front().map(|marker| marker.sent.at).or(self.in_flight_since())
    }

    pub(super) fn in_flight_since(&self) -> Option<Time> {
        self.in_flight.as_ref().map(|probe| probe.asked.at)
    }

    pub(super) fn is_check_owed(&self) -> bool {
        self.check_owed_since.is_some()
    }

    pub(super) fn is_failing(&self) -> bool {
        self.last_outcome == Outcome::Failed
    }

    pub(super) fn failures(&self) -> u32 {
        self.backoff.failures()
    }

    pub(super) fn is_refused(&self) -> bool {
        self.last_outcome == Outcome::Refused
    }

    /// Whether an audit can be had, as far as probes have shown.
    pub(super) fn may_list(&self) -> bool {
        !self.is_refused() && !self.is_watch_only
    }

    pub(super) fn is_refused_for_good(&self) -> bool {
        self.is_refused() && self.refusals >= REFUSALS_FOR_GOOD
    }

    pub(super) fn excuse(&mut self, pause: Duration) {
        if let Some(probe) = &mut self.in_flight {
            probe.waiting_since += pause;
        }
    }

    /// The view is now current as of this time.
    pub(super) fn forget_up_to(&mut self, as_of: Time) {
        self.markers.retain(|marker| marker.sent.at > as_of);
        self.unproven_rounds = 0;
    }

    /// A server that forbids the watch too is no sign of a role that may only watch.
    pub(super) fn doubt_refusals(&mut self) {
        if self.is_refused() && self.backoff.failures() == 0 {
            (self.last_outcome, self.refusals, self.retry_at) = (Outcome::Answered, 0, Time::ZERO);
        }
    }

    /// A list does all that a probe does, and may be of another history.
    pub(super) fn reset(&mut self) {
        self.markers.clear();
        (self.latest, self.check_owed_since) = (None, None);
    }
}

impl Machine {
    /// Proves as soon as it can that the view is current as of `asked_at`, which is now or earlier,
    /// and stops trying at `until`.
    pub fn catch_up(&mut self, asked_at: Time, until: Time) {
        let barrier = Barrier { asked_at, until }.merged_with(self.probes.barrier);
        for marker in &mut self.probes.markers {
            marker.is_for_barrier |= marker.sent.at >= asked_at;
        }
        let is_passed = self.freshness.as_of().is_some_and(|as_of| as_of > barrier.asked_at)
            && !self.is_proof_pending();
        self.probes.barrier = (!is_passed).then_some(barrier);
    }

    /// The link was interrupted, and the server may be another by now.
    pub(super) fn owe_check(&mut self, now: Time) {
        if self.has_ordered_versions() {
            self.probes.check_owed_since = Some(now);
        }
    }

    /// When the probe in flight has hung, or the next is due, or a barrier is given up.
    pub(super) fn probe_deadline(&self) -> Option<Time> {
        let next = match &self.probes.in_flight {
            Some(probe) => Some(self.probe_hangs_at(probe.waiting_since)),
            None => self.stream().and_then(|stream| self.next_probe_at(stream)),
        };
        next.into_iter().chain(self.probes.barrier.map(|barrier| barrier.until)).min()
    }

    pub(super) fn on_probe_deadline(&mut self, now: Time) {
        if self.probes.barrier.take_if(|barrier| now >= barrier.until).is_some() {
            return;
        }
        match &self.probes.in_flight {
            Some(probe) => {
                let silent_for = now.saturating_sub(probe.waiting_since);
                self.on_probe_failed(Failure::Stalled { silent_for }, now);
            }
            None => self.send_probe(now),
        }
    }

    pub(super) fn send_probe(&mut self, now: Time) {
        if self.probes.in_flight.is_some() {
            return;
        }
        let after_the_last = self.newest_probe().map(|at| at + Duration::from_nanos(1));
        let barrier = self.probes.barrier.map(|barrier| barrier.asked_at);
        let bounds = [self.probes.check_owed_since, barrier, after_the_last].into_iter().flatten();
        let not_before =
            bounds.fold(now.saturating_sub(self.probe_tolerance()), Time::max).min(now);
        self.probes.in_flight = Some(InFlight {
            request: self.send(Request::Probe { not_before }),
            asked: self.freshness.moment(now),
            waiting_since: now,
            floor: self.version().unwrap_or_default().to_owned(),
        });
    }

    /// When the last probe that was answered, or the last proof, was asked for.
    pub(super) fn newest_probe(&self) -> Option<Time> {
        self.probes.markers.back().map(|marker| marker.sent.at).or(self.freshness.as_of())
    }

    pub(super) fn cancel_probe(&mut self) {
        if let Some(probe) = self.probes.in_flight.take() {
            self.outputs.push_back(Output::Cancel { id: probe.request, evict: false });
        }
    }

    pub(super) fn on_probe_input(&mut self, input: Input<'_>, now: Time) {
        match input {
            Input::Probed(answer) => self.on_probed(answer, now),
            Input::FormatChanged => {
                self.cancel_probe();
                self.send_probe(now);
            }
            Input::Failed(failure) => self.on_probe_failed(failure, now),
            _ => {}
        }
    }

    fn on_probed(&mut self, answer: &Probed, now: Time) {
        let Some(InFlight { asked, floor, .. }) = self.probes.in_flight.take() else { return };
        let Position::At { since: moved_at, .. } = self.position else { return };
        self.freshness.protocol = answer.route.protocol;
        let probes = &mut self.probes;
        (probes.last_outcome, probes.backoff, probes.refusals) = Default::default();
        self.probes.is_watch_only = !answer.may_list;
        self.probes.check_owed_since.take_if(|since| *since <= answer.sent_at);
        let version = if self.quirks.false_rollbacks < 2 { &*answer.version } else { "" };
        // Another watch's probe may be older than our position, and then it may well be lower.
        let was_at_floor = answer.sent_at >= asked.at || answer.sent_at >= moved_at;
        if was_at_floor && version::precedes(version, &floor) {
            return self.roll_back(floor, version, now);
        }
        if version::is_ordered(version) {
            self.quirks.false_rollbacks = 0;
        }

        let mut sent = asked;
        sent.at = answer.sent_at;
        self.probes.latest = Some((version.to_owned(), sent));
        if self.probes.markers.len() == MOST_MARKERS {
            self.probes.markers.remove(MOST_MARKERS / 2);
        }
        if self.freshness.as_of().is_none_or(|as_of| as_of < sent.at) {
            self.probes.markers.push_back(Marker {
                version: version.to_owned(),
                sent,
                answered_at: answer.answered_at,
                connection: answer.route.connection,
                is_for_barrier: self.probes.barrier.is_some(),
            });
        }
        self.reach_markers(Basis::Probe, now);
        self.start_awaited_watch(now);
    }

    fn start_awaited_watch(&mut self, now: Time) {
        if let Phase::Probing { then_round } = self.phase {
            self.start_watch(then_round || self.needs_round(now), now);
        }
    }

    /// Claims the newest marker that our position has reached. Tells whether there was one.
    pub(super) fn reach_markers(&mut self, basis: Basis, now: Time) -> bool {
        let Some(ours) = self.version() else { return false };
        // Equal versions that are no numbers may be a constant, which would prove nothing.
        let is_reached = |marker: &&Marker| {
            version::compare(ours, &marker.version).is_some_and(|order| order.is_ge())
        };
        let Some(marker) = self.probes.markers.iter().rfind(is_reached).cloned() else {
            return false;
        };
        if basis != Basis::Probe {
            self.recovery.forget_stalls();
        }
        self.claim(marker.sent, basis, &marker.version, now);
        true
    }

    fn on_probe_failed(&mut self, failure: Failure, now: Time) {
        let Some(probe) = self.probes.in_flight.take() else { return };
        let evict = failure.spoils_connection();
        self.outputs.push_back(Output::Cancel { id: probe.request, evict });
        if evict {
            self.restart_audit();
            self.abandon_connection();
        }
        let holds_up_the_watch = matches!(self.phase, Phase::Probing { .. });
        if matches!(failure, Failure::Refused { code: 400 | 403 | 405 | 422, .. }) {
            self.note_refusal(holds_up_the_watch, now);
        } else if holds_up_the_watch && self.probes.is_check_owed() {
            self.recovery.count_stall(failure);
            return self.recover(Step::Probe, failure, now);
        } else {
            let delay = self.probes.backoff.fail(failure, self.settings.retry_delay, &mut self.rng);
            self.probes.retry_at = now + delay;
            if self.probes.is_refused_for_good() {
                self.note_refusal(true, now);
            } else {
                self.probes.last_outcome = Outcome::Failed;
            }
            // A broken connection takes the stream with it, and one fault is told once.
            if failure != Failure::Network || !delay.is_zero() {
                self.notify(Notice::Failed(Step::Probe, failure));
            }
        }
        self.start_awaited_watch(now);
    }

    /// The watch goes on. A check that is owed stays owed, and is tried ever more rarely.
    pub(super) fn note_refusal(&mut self, is_before_the_watch: bool, now: Time) {
        let probes = &mut self.probes;
        // Only a refusal beside an open watch tells a role from a server that forbids everything.
        probes.refusals = probes.refusals.saturating_add((!is_before_the_watch).into()).max(1);
        let longest = (FIRST_REST * 3u32.pow((probes.refusals - 1).min(8))).min(LONGEST_REST);
        probes.retry_at =
            probes.retry_at.max(now + between(longest * 3 / 4, longest, &mut self.rng));
        probes.last_outcome = Outcome::Refused;
    }

    pub(super) fn roll_back(&mut self, ours: String, server: &str, now: Time) {
        self.cancel(false, now);
        self.notify(Notice::RolledBack { ours: ours.clone(), server: server.to_owned() });
        self.disprove(now);
        self.relist(Plan::AfterRollback { ours }, Relist::Unexpected(Failure::TooNew), now);
    }
}
