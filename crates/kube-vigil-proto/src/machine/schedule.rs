//! When to probe, how long a watch lasts, and when to end it ourselves.
//!
//! On a busy stream the next event reaches a probe's version. A quiet one offers two chances: a
//! bookmark each minute, and a last bookmark and the close at the time that we asked for. So a
//! probe is timed to go just before the last chance that keeps the view within its limit.
//!
//! Where no chance is left, a *round* makes one: a probe, and the briefest watch that can answer it.

use std::time::Duration;

use super::{
    Machine, Phase, Position,
    probing::Marker,
    quirks::{BUFFERED_WATCH, Bookmarks},
    stream::{IDLE, Stream, Term},
};
use crate::{Protocol, Request, Time, backoff::between};

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub(super) const BOOKMARK_PERIOD: Duration = secs(60);
/// The last bookmark is due this long before the close, and a shorter watch gets none.
pub(super) const LAST_BOOKMARK: Duration = secs(2);
/// The server looks for due bookmarks only this often.
const BOOKMARK_TICK: Duration = Duration::from_millis(1250);
/// How long a healthy watch cache may take to send what a consistent read has seen.
pub(super) const CACHE_LAG: Duration = secs(1);
/// A server whose cache is behind waits 3 s for it, and then reads etcd.
const SLOWEST_PROBE: Duration = secs(4);
pub(super) const WATCH_WITH_BOOKMARK: Duration = secs(3);
const LONG_WATCH: (Duration, Duration) = (secs(480), secs(720));
/// The server's own limit for a list is 60 s.
pub(super) const MOST_PATIENCE: Duration = secs(65);

/// What we do about a stream that does not end by itself first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Move {
    /// Replace it with a round. That is no fault.
    Renew,
    /// Do that unless it has shown by now that its events are not held back.
    RenewIfBuffered,
    /// End it in place of a server that never will.
    Close,
    Stall,
}

impl Machine {
    /// Watches from our version, after a probe if that must come first.
    pub(super) fn resume(&mut self, is_round: bool, now: Time) {
        if self.must_probe_first(is_round, now) {
            self.phase = Phase::Probing {
                then_round: is_round && (self.quirks.may_buffer() || self.recovery.is_recovering()),
            };
            self.send_probe(now);
        } else {
            self.start_watch(is_round, now);
        }
    }

    fn must_probe_first(&self, is_round: bool, now: Time) -> bool {
        if self.probes.is_refused_for_good() || now < self.probes.retry_at {
            return false;
        }
        // Without multiplexing, the two can share a connection only one after the other.
        let in_turn = !self.is_multiplexed() || self.is_hurried(now);
        self.probes.is_check_owed()
            || is_round && in_turn && !self.has_useful_marker(now) && !self.probes.is_refused()
    }

    /// Whether a round can do without a new probe.
    fn has_useful_marker(&self, now: Time) -> bool {
        let barrier = self.probes.barrier.map_or(Time::ZERO, |barrier| barrier.asked_at);
        let oldest = now.saturating_sub((self.freshness.limit() / 3).min(secs(10))).max(barrier);
        // Without multiplexing, an earlier watch may have taken its connection away.
        let is_on_hand =
            |marker: &Marker| self.is_multiplexed() || marker.answered_at > self.watched_at;
        self.probes
            .markers
            .back()
            .is_some_and(|marker| marker.sent.at >= oldest && is_on_hand(marker))
    }

    /// Whether a round should take the shortest way, which is the weaker proof.
    fn is_hurried(&self, now: Time) -> bool {
        let is_short_of_time = self.due() < now + Duration::from_millis(2500);
        !self.expects_bookmark()
            && self.probes.unproven_rounds < 2
            && (is_short_of_time || self.probes.barrier.is_some())
    }

    /// Whether no watch that lasts until the view is due would bring a proof in time.
    pub(super) fn needs_round(&self, now: Time) -> bool {
        let least = if self.is_multiplexed() { self.probe_lead() } else { LAST_BOOKMARK };
        // Behind a buffering front, what happened during a fault comes only with the first close.
        let has_backlog = self.quirks.may_buffer() && self.recovery.is_interrupted();
        self.probes.barrier.is_some() || has_backlog || self.room(now) < least
    }

    /// The longest watch whose close leaves time for what must follow it.
    fn room(&self, now: Time) -> Duration {
        let due =
            if self.is_auditing_for_proof() { now + self.freshness.limit() } else { self.due() };
        let close_proves = self.is_multiplexed() || self.probes.is_refused();
        let round = if close_proves { Duration::ZERO } else { self.round_time() };
        due.saturating_sub(now + self.margin() + round)
    }

    pub(super) fn start_watch(&mut self, is_round: bool, now: Time) {
        let longest = if self.awaits_audit_verdict() {
            WATCH_WITH_BOOKMARK
        } else {
            self.quirks.longest_watch(now)
        };
        let (term, timeout) = if !self.can_prove() {
            (Term::UntilDue, self.freshness.limit() - self.margin())
        } else if is_round {
            (Term::Round, self.round_timeout(now))
        } else if longest > BOOKMARK_PERIOD + secs(10) && self.bookmark_chance(now).is_some() {
            (Term::Long, self.long_timeout())
        } else {
            // Watchers that were cut together spread out here, and then stay apart.
            let room = self.room(now);
            let jitter = if self
                .recovery
                .was_interrupted_since(now.saturating_sub(self.freshness.limit()))
            {
                room / 10
            } else {
                room / 150
            };
            (Term::UntilDue, between(room - jitter, room, &mut self.rng))
        };
        self.phase = Phase::Watching(self.open(term, timeout.min(longest), now));
    }

    /// Each watch of a server that cannot resume ends in time for the next list.
    pub(super) fn start_unversioned_watch(&mut self, list_took: Duration, now: Time) {
        let room = self.due().saturating_sub(now + self.margin() + list_took);
        let timeout =
            room.max(list_took.min(self.freshness.limit() / 3)).min(self.quirks.longest_watch(now));
        self.phase = Phase::Watching(self.open(Term::UntilDue, timeout, now));
    }

    /// It must outlast initial events of any size.
    pub(super) fn open_streaming_list(&mut self, now: Time) -> Stream {
        let timeout = self.long_timeout();
        self.open(Term::Long, timeout, now)
    }

    fn open(&mut self, term: Term, timeout: Duration, now: Time) -> Stream {
        (self.held_up, self.watched_at) = (Duration::ZERO, now);
        let from = match &self.position {
            Position::At { version, .. } => Some(version.clone()),
            Position::Unversioned => Some(String::new()),
            Position::MustList(_) => None,
        };
        let timeout_seconds = timeout.as_secs().max(1);
        let request = self.send(Request::Watch { from: from.clone(), timeout_seconds });
        Stream::new(request, term, from.unwrap_or_default(), secs(timeout_seconds), now)
    }

    fn long_timeout(&mut self) -> Duration {
        between(LONG_WATCH.0, LONG_WATCH.1, &mut self.rng)
    }

    /// Rounds that keep proving nothing grow longer, and so rarer.
    fn round_timeout(&self, now: Time) -> Duration {
        let is_answered = self.has_useful_marker(now) || self.probes.is_refused();
        let briefest = if self.expects_bookmark() {
            WATCH_WITH_BOOKMARK
        } else if is_answered && self.is_hurried(now) {
            CACHE_LAG
        } else {
            2 * CACHE_LAG
        };
        let doublings = self.probes.unproven_rounds.saturating_sub(2).min(5);
        (briefest * (1 << doublings)).min((self.freshness.limit() / 3).clamp(secs(6), secs(30)))
    }

    /// Whether a round has any hope. While probes fail it has none.
    fn can_prove(&self) -> bool {
        !self.probes.is_failing() || !self.probes.markers.is_empty()
    }

    pub(super) fn next_probe_at(&self, stream: &Stream) -> Option<Time> {
        self.version()?;
        let newest = self.newest_probe();
        let is_wanted = self.probes.barrier.is_some_and(|barrier| newest < Some(barrier.asked_at));
        let is_settling_refusal = self.probes.is_refused() && !self.probes.is_refused_for_good();
        let (Some(newest), false) = (
            newest,
            is_wanted
                || self.probes.is_check_owed()
                || self.probes.is_failing()
                || is_settling_refusal,
        ) else {
            return Some(self.probes.retry_at);
        };
        let chance = self.probe_for_chance(stream);
        let last_call = (!self.awaits_close(stream)).then(|| self.last_call(stream));
        let is_still_needed = |at: &Time| newest + self.probe_tolerance() < *at;
        let next = chance.into_iter().chain(last_call).find(is_still_needed).unwrap_or_else(|| {
            // The stream is behind. Further markers bound its age as it catches up.
            let spacing = (self.freshness.limit() / 3).min(secs(30));
            self.due().max(newest + spacing)
        });
        Some(next.max(self.probes.retry_at))
    }

    /// When to probe for the best chance that this stream offers.
    fn probe_for_chance(&self, stream: &Stream) -> Option<Time> {
        if stream.term == Term::Round && (!self.is_multiplexed() || stream.timeout <= CACHE_LAG) {
            // Its probe went before it.
            return None;
        }
        if stream.term == Term::Round || self.close_is_a_chance(stream) {
            let lead = self.probe_lead().min(stream.timeout);
            return Some(stream.closes_no_sooner_than() - lead);
        }
        let started = stream.bookmark_at.unwrap_or(stream.sent_at);
        let bookmark = self.bookmark_chance(started).filter(|at| *at < stream.closes_at())?;
        Some(bookmark - self.bookmark_lead())
    }

    /// The last periodic bookmark after `phase` that leaves time for a round if it fails to come.
    fn bookmark_chance(&self, phase: Time) -> Option<Time> {
        let is_usable = self.is_multiplexed()
            && self.quirks.has_reliable_bookmarks()
            && self.has_ordered_versions()
            && !self.probes.is_refused()
            && self.freshness.limit() >= secs(75);
        let room = self.latest_round().checked_sub(phase + LAST_BOOKMARK).filter(|_| is_usable)?;
        let periods = room.as_secs() / BOOKMARK_PERIOD.as_secs();
        (periods > 0).then(|| phase + secs(periods * BOOKMARK_PERIOD.as_secs()))
    }

    /// Periodic bookmarks drift, so a probe goes as far ahead of one as the limit can afford.
    pub(super) fn bookmark_lead(&self) -> Duration {
        self.freshness.limit().saturating_sub(secs(70)).min(secs(12))
    }

    /// Whether the stream closes in time for a proof, and so late that the next stream could not.
    fn close_is_a_chance(&self, stream: &Stream) -> bool {
        let Some(left) = self.due().checked_sub(stream.closes_at()) else { return false };
        let next_needs = self.quirks.longest_watch(stream.sent_at).saturating_add(self.margin());
        let probe_at = stream.closes_no_sooner_than().saturating_sub(self.probe_lead());
        let gains =
            self.freshness.as_of().is_some_and(|as_of| as_of + self.probe_tolerance() < probe_at);
        left >= self.margin() / 2
            && left < next_needs.min(self.freshness.limit() * 4 / 5)
            && (self.probes.is_refused() || self.is_multiplexed() && gains)
    }

    /// Whether the stream is about to complete a proof, or to fail to.
    fn awaits_close(&self, stream: &Stream) -> bool {
        let answered = self.probes.markers.iter().map(|marker| marker.answered_at);
        let is_under_way = self.probes.is_refused()
            || answered
                .chain(self.probes.in_flight_since())
                .any(|at| self.is_in_time_for_close(at, stream));
        // A long round's probe goes only shortly before its close.
        let probe_at = stream.closes_no_sooner_than().saturating_sub(self.probe_lead());
        let is_planned =
            self.is_multiplexed() && probe_at > stream.sent_at && probe_at >= self.probes.retry_at;
        self.close_is_a_chance(stream) || stream.term == Term::Round && (is_under_way || is_planned)
    }

    /// The latest start of a round that keeps the view within its limit.
    pub(super) fn latest_round(&self) -> Time {
        self.due().saturating_sub(self.margin() + self.round_time())
    }

    /// When to start that round, if the stream is still open. One that is about to close may.
    fn last_call(&self, stream: &Stream) -> Time {
        let latest = self.latest_round();
        if stream.closes_at() <= latest + Duration::from_millis(250) {
            latest.max(self.overdue_at(stream))
        } else {
            latest
        }
    }

    pub(super) fn overdue_at(&self, stream: &Stream) -> Time {
        stream.closes_no_later_than() + (self.margin() / 2).max(Duration::from_millis(500))
    }

    pub(super) fn next_move(&self, stream: &Stream) -> (Time, Move) {
        let end = if self.quirks.ignores_timeout() && stream.accepted.is_some() {
            let at = stream.closes_no_later_than() + self.margin() / 3;
            (if stream.is_mid_event() { at.max(self.stalls_at(stream)) } else { at }, Move::Close)
        } else {
            (self.stalls_at(stream), Move::Stall)
        };
        let renew = self.renew_at(stream).map(|at| (at, Move::Renew));
        let unbuffer = self.may_be_buffered_at(stream).map(|at| (at, Move::RenewIfBuffered));
        renew
            .into_iter()
            .chain(unbuffer)
            .fold(end, |first, other| if other.0 < first.0 { other } else { first })
    }

    /// When to end a stream that is too long for a front that may be holding its events back.
    fn may_be_buffered_at(&self, stream: &Stream) -> Option<Time> {
        let is_possible = !self.quirks.is_buffering_ruled_out();
        let lacks_headers =
            stream.accepted.is_none() && (is_possible || self.recovery.is_recovering());
        if stream.timeout <= BUFFERED_WATCH + WATCH_WITH_BOOKMARK {
            None
        } else if is_possible && stream.is_mid_event() {
            // A buffer fills in the middle of an event, and keeps the rest.
            Some(stream.quiet_since() + IDLE)
        } else {
            (self.quirks.may_buffer() || lacks_headers).then_some(stream.sent_at + BUFFERED_WATCH)
        }
    }

    /// When to replace the stream with a round.
    fn renew_at(&self, stream: &Stream) -> Option<Time> {
        if self.version().is_none() {
            return self.probes.barrier.map(|barrier| barrier.asked_at);
        }
        if self.probes.request().is_some() || !self.can_prove() || self.is_auditing_for_proof() {
            return None;
        }
        let routine = (!self.awaits_close(stream)).then(|| self.last_call(stream));
        // A probe goes another way only if the stream's connection has been given up.
        let moved = self.probes.markers.back().filter(|marker| {
            let is_elsewhere = stream.is_abandoned
                || stream.connection().is_some_and(|ours| ours != marker.connection);
            self.is_multiplexed() && is_elsewhere && marker.answered_at > stream.sent_at
        });
        let for_barrier =
            self.probes.markers.iter().find(|marker| marker.is_for_barrier).filter(|marker| {
                let new_round_closes = marker.answered_at + self.round_timeout(marker.answered_at);
                let is_soon = stream.closes_at() <= new_round_closes + CACHE_LAG / 4
                    || stream.term == Term::Round && stream.sent_at >= marker.answered_at;
                let is_served = is_soon && self.is_in_time_for_close(marker.answered_at, stream);
                self.probes.barrier.is_some() && !is_served
            });
        let answered = moved.into_iter().chain(for_barrier).map(|marker| marker.answered_at);
        // Audits can keep the view proven beside a stream that has stalled.
        let silent = (stream.term == Term::Long)
            .then(|| stream.quiet_since() + self.freshness.limit() - self.margin());
        let at = answered.chain(routine).chain(silent).min()?;
        let least =
            if stream.term == Term::Round { stream.sent_at + CACHE_LAG } else { Time::ZERO };
        Some(at.max(least).max(self.stops_flowing_at(stream)))
    }

    /// Whether a probe that was answered at this time can be proven by the end of this stream.
    pub(super) fn is_in_time_for_close(&self, answered_at: Time, stream: &Stream) -> bool {
        let lead = if self.expects_bookmark() { LAST_BOOKMARK } else { CACHE_LAG };
        answered_at + lead <= stream.closes_no_sooner_than()
    }

    /// A stream that is working through a backlog will reach the probe by itself, and ending it
    /// would throw away what is on its way. The longer it has been behind, the longer it may pause.
    pub(super) fn stops_flowing_at(&self, stream: &Stream) -> Time {
        let Some(event_at) = stream.event_at else { return Time::ZERO };
        let patience = self.patience(secs(10));
        if stream.is_mid_event() {
            return event_at + patience;
        }
        if !self.has_ordered_versions() {
            return Time::ZERO;
        }
        let behind = self.probes.outstanding_since().map(|since| event_at.saturating_sub(since));
        event_at + (2 * behind.unwrap_or_default()).clamp(Duration::from_millis(100), patience)
    }

    /// A stream that has not closed is given up when it has been silent for the whole limit.
    fn stalls_at(&self, stream: &Stream) -> Time {
        // Only a close shows anything of a stream whose versions have no order.
        let flow_counts = self.has_ordered_versions() || stream.is_mid_event();
        let flowed_at = if flow_counts { stream.quiet_since() } else { Time::ZERO };
        let latest = stream.closes_no_later_than().max(flowed_at) + self.patience(secs(10));
        if self.recovery.stalls() > 0 || stream.sent_at >= self.due() {
            return latest;
        }
        let earliest = stream.closes_no_later_than() + self.margin().max(BOOKMARK_TICK);
        (self.heard_at + self.freshness.limit()).max(self.due()).max(earliest).min(latest)
    }

    /// When a probe that has not been answered counts as failed.
    pub(super) fn probe_hangs_at(&self, sent_at: Time) -> Time {
        let failures = self.probes.failures().saturating_add(self.recovery.stalls());
        // After a few, most are brief, so that a balancer's healthy replica is found soon. The
        // patient ones between them are for a server that is only slow.
        if failures > 3 && !failures.is_multiple_of(4) {
            return sent_at + SLOWEST_PROBE;
        }
        let latest = sent_at + self.patience_after(failures, secs(10));
        if failures > 0 || sent_at >= self.due() {
            return latest;
        }
        // Giving up early leaves time to try another connection.
        self.latest_round().max(sent_at + SLOWEST_PROBE).min(latest)
    }

    /// How long a list may send nothing.
    pub(super) fn list_patience(&self) -> Duration {
        self.patience(secs(30))
    }

    fn patience(&self, usual: Duration) -> Duration {
        self.patience_after(self.recovery.stalls(), usual)
    }

    /// Each stall in a row makes us more patient, or a slow server could never be synced with.
    fn patience_after(&self, stalls: u32, usual: Duration) -> Duration {
        let doublings = stalls.saturating_sub(1).min(4);
        (usual.min(self.freshness.limit()) * (1 << doublings)).min(MOST_PATIENCE.min(3 * usual))
    }

    /// When the view's age reaches the limit.
    pub(super) fn due(&self) -> Time {
        self.freshness.as_of().map_or(Time::ZERO, |as_of| as_of + self.freshness.limit())
    }

    /// Room for a request to travel, and for its answer to come back.
    pub(super) fn margin(&self) -> Duration {
        (self.freshness.limit() / 10).clamp(Duration::from_millis(750), secs(3))
    }

    /// How much older than we would like a probe may be, and still save us another.
    pub(super) fn probe_tolerance(&self) -> Duration {
        self.freshness.limit() / 15
    }

    /// How long before a close the probe goes. The longer lead is in time for the last bookmark.
    fn probe_lead(&self) -> Duration {
        if self.expects_bookmark() {
            WATCH_WITH_BOOKMARK
        } else {
            (self.freshness.limit() / 4).clamp(2 * CACHE_LAG, WATCH_WITH_BOOKMARK)
        }
    }

    /// The longest that a round takes on a healthy server.
    fn round_time(&self) -> Duration {
        if self.expects_bookmark() && self.quirks.bookmarks() != Bookmarks::Certain {
            WATCH_WITH_BOOKMARK
        } else {
            WATCH_WITH_BOOKMARK - LAST_BOOKMARK + BOOKMARK_TICK
        }
    }

    pub(super) fn expects_bookmark(&self) -> bool {
        self.quirks.has_cached_reads()
            && self.has_ordered_versions()
            && !self.quirks.may_buffer()
            && !self.probes.is_refused()
    }

    pub(super) fn is_multiplexed(&self) -> bool {
        self.freshness.protocol == Protocol::Http2
    }
}
