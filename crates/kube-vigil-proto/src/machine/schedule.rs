//! When to probe, how long a watch lasts, and when to end it ourselves. Nothing here has state.
//!
//! On a busy stream the next event reaches a probe's version. A quiet one offers two chances: a
//! bookmark each minute, and a last bookmark and the close at the time that we asked for. So a
//! probe is timed to go just before the last chance that keeps the view within its limit.
//!
//! Where no chance is left, a *round* makes one: a probe, and the briefest watch that can answer it.

use std::time::Duration;

use fastrand::Rng;

use super::{
    probes::{Marker, Probes},
    quirks::{BRIEF_WATCH, BUFFERED_WATCH, Bookmarks, Quirks},
    strategy::Strategy,
    stream::{Lifespan, Stream},
};
use crate::{Time, Via, backoff::between};

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

const BOOKMARK_PERIOD: Duration = secs(60);
/// The last bookmark is due this long before the close, and a shorter watch gets none.
pub(super) const LAST_BOOKMARK: Duration = secs(2);
/// The server looks for due bookmarks only this often.
const BOOKMARK_TICK: Duration = Duration::from_millis(1250);
/// How long a healthy watch cache may take to send what a consistent read has seen.
pub(super) const CACHE_LAG: Duration = secs(1);
const WATCH_WITH_BOOKMARK: Duration = secs(3);
/// A server whose cache is behind waits 3 s for it, and then reads etcd.
const SLOWEST_PROBE: Duration = secs(4);
/// Timeouts are whole seconds, so this much of the margin may go to save one.
const ROUNDING: Duration = Duration::from_millis(150);
const LONG_WATCH: (Duration, Duration) = (secs(1000), secs(1500));
/// The server's own limit for a list is 60 s.
pub(super) const MOST_PATIENCE: Duration = secs(65);

/// What the decisions go by.
pub(super) struct Schedule<'a> {
    pub(super) strategy: Strategy,
    pub(super) probes: &'a Probes,
    pub(super) quirks: &'a Quirks,
    pub(super) limit: Duration,
    /// As of when the view has kept up with the server.
    pub(super) kept_up_at: Option<Time>,
    pub(super) etcd_checked_at: Option<Time>,
    /// Somebody waits for a proof as of this time.
    pub(super) wanted_at: Option<Time>,
    /// That somebody is a caller, to whom each second matters.
    pub(super) has_barrier: bool,
    /// An audit may give that caller the proof by then, and so spare the round.
    pub(super) shortcut_ends_by: Option<Time>,
    /// When the last watch was sent.
    pub(super) watched_at: Time,
    pub(super) has_ordered_versions: bool,
    /// The next stream will bring our last deletion again.
    pub(super) will_repeat: bool,
    pub(super) is_recovering: bool,
    /// Deadlines in a row that have passed in silence.
    pub(super) stalls: u32,
}

/// What we do about a stream that does not end by itself first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Move {
    /// Replace it with a round. That is no fault.
    Renew,
    /// End it in place of a server that never will.
    Close,
    Stall,
}

pub(super) fn long_watch(rng: &mut Rng) -> (Lifespan, Duration) {
    (Lifespan::Long, between(LONG_WATCH.0, LONG_WATCH.1, rng))
}

/// Between two watches.
impl Schedule<'_> {
    /// Whether no watch that lasts until the view is due would bring a proof in time.
    pub(super) fn needs_round(&self, now: Time) -> bool {
        let least = if self.quirks.shares_connection() { WATCH_WITH_BOOKMARK } else { CACHE_LAG };
        self.wanted_at.is_some_and(|at| at <= now) || self.room(now) < least
    }

    /// A round begins with its probe, so that the watch can follow it over the same connection.
    pub(super) fn must_probe_first(&self, is_round: bool, now: Time) -> bool {
        let oldest = now.saturating_sub(self.probe_tolerance());
        let is_useful = |marker: &Marker| {
            // Over HTTP/1.1 an earlier watch may have taken its connection away.
            let is_on_hand = self.quirks.is_multiplexed() || marker.answered_at > self.watched_at;
            marker.sent.at >= oldest.max(self.wanted_at.unwrap_or_default().min(now)) && is_on_hand
        };
        let lacks_marker = !self.probes.markers().any(is_useful) && !self.probes.is_refused();
        let may_probe = !self.probes.is_refused_for_good() && now >= self.probes.retry_at();
        may_probe && (self.probes.is_owed() || is_round && lacks_marker)
    }

    /// Over HTTP/2 the watch need not wait, where its last bookmark leaves the probe time.
    pub(super) fn can_probe_beside_round(&self) -> bool {
        self.quirks.is_multiplexed() && self.expects_bookmark() && !self.probes.is_owed()
    }

    /// `spread` is the share of its length that is left to chance.
    pub(super) fn next_watch(
        &self,
        is_round: bool,
        spread: f64,
        rng: &mut Rng,
        now: Time,
    ) -> (Lifespan, Duration) {
        let (room, longest) = (self.room(now), self.quirks.longest_watch(now));
        let (lifespan, timeout) = if !self.can_prove() {
            (Lifespan::Interim, self.limit - self.margin())
        } else if is_round {
            (Lifespan::Round, self.round_timeout().min(self.longest_round(now)))
        } else if longest > BOOKMARK_PERIOD + secs(10) && self.bookmark_chance(now).is_some() {
            long_watch(rng)
        } else {
            let leaves_a_round = longest.saturating_add(self.round_time()) <= room;
            let lifespan = if self.close_proves() && !leaves_a_round {
                Lifespan::UntilDue
            } else {
                Lifespan::Interim
            };
            (lifespan, between(room.mul_f64(1.0 - spread), room, rng))
        };
        (lifespan, timeout.min(longest))
    }

    /// A round that is the view's last chance lasts only as long as its proof needs.
    fn longest_round(&self, now: Time) -> Duration {
        let left = self.due().saturating_sub(now);
        let is_last_chance = left < self.round_timeout() + ROUNDING
            && (left > CACHE_LAG || self.strategy.unproven_rounds() <= 1);
        if !is_last_chance {
            Duration::MAX
        } else if self.expects_bookmark() {
            WATCH_WITH_BOOKMARK
        } else if self.will_repeat && self.quirks.may_buffer(now) {
            // A buffered stream needs all the room there is, for a pause after the deletion that it repeats.
            match left.saturating_sub(ROUNDING).as_secs() {
                0 => 2 * CACHE_LAG,
                seconds => secs(seconds).min(WATCH_WITH_BOOKMARK),
            }
        } else {
            CACHE_LAG
        }
    }

    /// A watch of a server that cannot resume ends in time for the next list.
    pub(super) fn watch_between_lists(
        &self,
        list_took: Duration,
        now: Time,
    ) -> (Lifespan, Duration) {
        let room = self.due().saturating_sub(now + self.margin() + 2 * list_took);
        let timeout = room.max(list_took.min(self.limit / 3));
        (Lifespan::Interim, timeout.min(self.quirks.longest_watch(now)))
    }

    /// The longest watch whose close leaves time for what must follow it.
    fn room(&self, now: Time) -> Duration {
        let after = if self.close_proves() { Duration::ZERO } else { self.round_time() };
        (self.due() + ROUNDING).saturating_sub(now + self.margin() + after)
    }

    fn close_proves(&self) -> bool {
        self.strategy == Strategy::Presumed
            || self.quirks.shares_connection() && !self.quirks.ignores_timeout()
    }

    /// The weaker proof is sooner had than a bookmark. Rounds that prove nothing grow longer, and
    /// so rarer.
    fn round_timeout(&self) -> Duration {
        let is_hurried = self.has_barrier && !self.expects_bookmark();
        let briefest = if is_hurried { CACHE_LAG } else { self.probe_lead() };
        let grown = CACHE_LAG * (1 << self.strategy.unproven_rounds().min(5));
        grown.clamp(briefest, (self.limit / 3).clamp(secs(6), BRIEF_WATCH))
    }
}

/// While a watch is open.
impl Schedule<'_> {
    pub(super) fn next_probe_at(&self, stream: &Stream) -> Time {
        let probes = self.probes;
        let is_unsettled = probes.is_owed()
            || probes.is_failing()
            || probes.is_refused() && !probes.is_refused_for_good();
        let newest = match self.newest_probe() {
            Some(newest) if !is_unsettled => newest,
            _ => return probes.retry_at(),
        };
        let chances = [self.probe_for_chance(stream), self.last_call(stream)].into_iter().flatten();
        let routine = chances.filter(|at| newest + self.probe_tolerance() < *at).min();
        // With none, the stream is behind. Further markers bound its age as it catches up.
        let routine = routine.unwrap_or(self.due().max(newest + (self.limit / 3).min(secs(30))));
        let wanted = self.wanted_beside(stream).filter(|at| newest < *at);
        wanted.unwrap_or(routine).min(routine).max(probes.retry_at())
    }

    pub(super) fn next_move(&self, stream: &Stream) -> (Time, Move) {
        let end = if self.quirks.ignores_timeout() {
            let at = stream.closes_no_later_than() + self.margin() / 3;
            (if stream.is_mid_event() { at.max(self.stalls_at(stream)) } else { at }, Move::Close)
        } else {
            (self.stalls_at(stream), Move::Stall)
        };
        let renew_at = self.renew_at(stream).into_iter().chain(self.unbuffer_at(stream)).min();
        match renew_at.map(|at| at.max(self.stops_flowing_at(stream))) {
            Some(at) if at < end.0 => (at, Move::Renew),
            _ => end,
        }
    }

    /// Only a caller's haste is worth cutting a round short, or a stream that is about to end.
    fn wanted_beside(&self, stream: &Stream) -> Option<Time> {
        let ends_within = |span, at: Time| stream.closes_no_sooner_than() <= at + span;
        self.wanted_at.filter(|at| match stream.lifespan() {
            // The view may depend on its close.
            Lifespan::Round | Lifespan::UntilDue
                if ends_within(CACHE_LAG, *at) && self.latest_round() <= *at =>
            {
                false
            }
            Lifespan::Round => self.has_barrier,
            _ => self.has_barrier || !ends_within(WATCH_WITH_BOOKMARK, *at),
        })
    }

    /// When to probe for the best chance that this stream offers.
    fn probe_for_chance(&self, stream: &Stream) -> Option<Time> {
        if stream.lifespan() == Lifespan::UntilDue && !stream.is_via(Via::WebSocket) {
            return Some(stream.closes_no_sooner_than() - self.probe_lead().min(stream.timeout()));
        }
        let bookmark = self.bookmark_chance(stream.bookmark_phase())?;
        // Periodic bookmarks drift, so a probe goes as far ahead of one as the limit can afford.
        let lead = self.limit.saturating_sub(secs(70)).min(secs(12));
        let planned = bookmark - lead;
        // A probe that finds the server further on saves the check against etcd.
        let check_at = self.etcd_check_at();
        let is_check_near = check_at + self.probe_tolerance() >= planned;
        let at = if is_check_near { planned.min(check_at) } else { planned };
        (bookmark < stream.closes_no_sooner_than()).then_some(at)
    }

    /// The last periodic bookmark after `phase` that leaves time for a round if it fails to come.
    fn bookmark_chance(&self, phase: Time) -> Option<Time> {
        let room = self.latest_round().checked_sub(phase + LAST_BOOKMARK)?;
        let periods = room.as_secs() / BOOKMARK_PERIOD.as_secs();
        let is_usable = self.strategy == Strategy::Bookmarks
            && self.has_ordered_versions
            && self.limit >= secs(75);
        (is_usable && periods > 0).then(|| phase + secs(periods * BOOKMARK_PERIOD.as_secs()))
    }

    /// When a round must take over from this stream, unless it ends or proves the view before.
    fn last_call(&self, stream: &Stream) -> Option<Time> {
        let ends_first = stream.closes_no_sooner_than() <= self.latest_round() + ROUNDING;
        let has_probe = self.probes.request().is_some()
            || self.probes.markers().any(|marker| self.can_reach(stream, marker));
        let awaits_probe = self.probe_for_chance(stream).is_some_and(|at| {
            self.newest_probe().is_some_and(|newest| newest + self.probe_tolerance() < at)
        });
        let is_presumed = self.strategy == Strategy::Presumed;
        let proves = match stream.lifespan() {
            Lifespan::Round => has_probe || is_presumed,
            Lifespan::UntilDue => has_probe || is_presumed || awaits_probe,
            Lifespan::Interim | Lifespan::Long => false,
        };
        // A stream that is still open when it is overdue has a backlog, or will never close.
        match (proves, ends_first) {
            (false, false) => Some(self.latest_round()),
            _ if self.is_flowing_past_its_close(stream) => {
                Some(self.latest_round().max(self.overdue_at(stream)))
            }
            _ => None,
        }
    }

    /// Whether the end of this stream comes late enough to prove that marker.
    fn can_reach(&self, stream: &Stream, marker: &Marker) -> bool {
        let (lead, is_same_server) = if self.expects_bookmark() {
            (LAST_BOOKMARK, true)
        } else {
            (CACHE_LAG, stream.connection().is_none_or(|it| it == marker.connection))
        };
        is_same_server && marker.answered_at + lead <= stream.closes_no_sooner_than()
            || stream.lifespan() == Lifespan::Round && marker.answered_at <= stream.sent_at()
    }

    fn renew_at(&self, stream: &Stream) -> Option<Time> {
        if self.strategy == Strategy::ListEachWatch {
            return self.wanted_at;
        }
        // A recovery ends only with the headers, which some fronts hold back until the close.
        let awaits_headers =
            self.is_recovering && stream.route().is_none() && stream.lifespan() == Lifespan::Round;
        if self.probes.request().is_some()
            || !self.can_prove()
            || awaits_headers && self.probes.has_just_proven()
        {
            return None;
        }
        let is_served = |marker: &Marker| {
            let round_closes = marker.answered_at.max(stream.sent_at()) + self.round_timeout();
            stream.closes_no_sooner_than() <= round_closes + CACHE_LAG / 4
                && self.can_reach(stream, marker)
        };
        let (markers, wanted_at) = (|| self.probes.markers(), self.wanted_beside(stream));
        let wanted = markers().find(|it| wanted_at.is_some_and(|at| it.sent.at >= at));
        let elsewhere =
            markers().find(|it| stream.is_abandoned() && it.answered_at > stream.sent_at());
        let after_shortcut =
            |it: &Marker| it.answered_at.max(self.shortcut_ends_by.unwrap_or_default());
        let wanted = wanted.filter(|it| !is_served(it)).map(after_shortcut);
        let for_marker = elsewhere.map(|it| it.answered_at).or(wanted);
        let at = for_marker.into_iter().chain(self.last_call(stream)).min()?;
        Some(if stream.lifespan() == Lifespan::Round {
            at.max(stream.sent_at() + CACHE_LAG)
        } else {
            at
        })
    }

    /// When to end a stream that is too long for a front that may be holding its events back.
    fn unbuffer_at(&self, stream: &Stream) -> Option<Time> {
        let at = stream.sent_at() + BUFFERED_WATCH;
        let is_too_long = stream.timeout() > BUFFERED_WATCH + WATCH_WITH_BOOKMARK;
        let is_exposed = stream.route().is_none_or(|route| route.via == Via::Unknown);
        // A recovery ends only with the headers, which some fronts send with the first byte.
        let lacks_headers = stream.route().is_none() && self.is_recovering;
        (is_too_long && (is_exposed && self.quirks.may_buffer(at) || lacks_headers)).then_some(at)
    }

    /// A stream that is working through a backlog will reach the probe by itself, and ending it
    /// would throw away what is on its way. The longer it has been behind, the longer it may pause.
    fn stops_flowing_at(&self, stream: &Stream) -> Time {
        let Some(event_at) = stream.event_at() else { return Time::ZERO };
        let patience = self.patience(self.stalls, secs(10));
        if stream.is_mid_event() {
            return event_at + patience;
        }
        if !self.has_ordered_versions {
            return Time::ZERO;
        }
        let behind = self.probes.outstanding_since().map(|since| event_at.saturating_sub(since));
        event_at + (2 * behind.unwrap_or_default()).clamp(Duration::from_millis(100), patience)
    }

    /// Only a close shows anything of a stream whose versions have no order.
    fn is_flowing_past_its_close(&self, stream: &Stream) -> bool {
        stream.quiet_since() > stream.closes_no_later_than() && self.has_ordered_versions
    }

    fn overdue_at(&self, stream: &Stream) -> Time {
        stream.closes_no_later_than() + (self.margin() / 2).max(Duration::from_millis(500))
    }

    /// A stream that does not close is given up while a round can still save the view. Where it is
    /// too late for that anyway, a slow server gets its time.
    fn stalls_at(&self, stream: &Stream) -> Time {
        let patience = self.patience(self.stalls, secs(10));
        if self.is_flowing_past_its_close(stream) || stream.is_mid_event() {
            return stream.quiet_since().max(stream.closes_no_later_than()) + patience;
        }
        let latest = stream.closes_no_later_than() + patience;
        if self.stalls > 0 || stream.sent_at() >= self.due() {
            return latest;
        }
        let needed_at =
            if stream.lifespan() == Lifespan::Interim { self.latest_round() } else { self.due() };
        needed_at.max(self.overdue_at(stream)).min(latest)
    }
}

/// What all of that is measured by.
impl Schedule<'_> {
    /// When the last check against etcd is about to be too old.
    pub(super) fn etcd_check_at(&self) -> Time {
        self.etcd_checked_at.map_or(Time::ZERO, |at| at + self.limit - self.margin() * 3 / 4)
    }

    /// When a probe or a check that has not been answered counts as failed.
    pub(super) fn read_hangs_at(&self, sent_at: Time, failures: u32) -> Time {
        let failures = failures.saturating_add(self.stalls);
        // From the third on, most are brief, so that a balancer's healthy replica is found soon.
        // The patient ones between them are for a server that is only slow.
        match failures {
            0 | 1 => {}
            _ if failures.is_multiple_of(16) => return sent_at + secs(30),
            _ if failures.is_multiple_of(4) => return sent_at + secs(15),
            _ => return sent_at + SLOWEST_PROBE,
        }
        let latest = sent_at + self.patience(failures, secs(10));
        if failures > 0 || sent_at >= self.due() {
            return latest;
        }
        // Giving up early leaves time to try another connection.
        self.latest_round().max(sent_at + SLOWEST_PROBE).min(latest)
    }

    /// How long a list may send nothing.
    pub(super) fn list_patience(&self) -> Duration {
        self.patience(self.stalls, secs(30))
    }

    /// Each stall in a row makes us more patient, or a slow server could never be synced with.
    fn patience(&self, stalls: u32, usual: Duration) -> Duration {
        let doublings = stalls.saturating_sub(1).min(4);
        (usual.min(self.limit) * (1 << doublings)).min(MOST_PATIENCE.min(3 * usual))
    }

    /// The earliest that another watch's probe may have been sent, and still serve us.
    pub(super) fn shared_probe_bound(&self, now: Time) -> Time {
        let after_the_last = self.newest_probe().map(|at| at + Duration::from_nanos(1));
        let least = self.wanted_at.max(after_the_last).unwrap_or_default();
        least.max(now.saturating_sub(self.probe_tolerance()))
    }

    fn newest_probe(&self) -> Option<Time> {
        self.probes.markers().next_back().map(|marker| marker.sent.at).max(self.kept_up_at)
    }

    /// While probes fail, a round has no hope.
    fn can_prove(&self) -> bool {
        !self.probes.is_failing() || self.probes.markers().next().is_some()
    }

    fn due(&self) -> Time {
        self.kept_up_at.map_or(Time::ZERO, |at| at + self.limit)
    }

    /// Room for a request to travel, and for its answer to come back.
    pub(super) fn margin(&self) -> Duration {
        (self.limit / 10).clamp(Duration::from_millis(750), secs(3))
    }

    /// How long before the view is due a round must start.
    pub(super) fn round_lead(&self) -> Duration {
        self.margin() + self.round_time()
    }

    fn latest_round(&self) -> Time {
        self.due().saturating_sub(self.round_lead())
    }

    /// The longest that a round takes on a healthy server. The lowest limits leave no room to wait
    /// for the close.
    fn round_time(&self) -> Duration {
        if self.quirks.ignores_timeout() && self.limit >= secs(15) {
            // An audit follows it.
            return WATCH_WITH_BOOKMARK + self.margin();
        }
        // Until one has come, this kind may have no bookmarks at all.
        if self.limit >= secs(8) || self.quirks.bookmarks() == Bookmarks::Likely {
            WATCH_WITH_BOOKMARK
        } else if self.expects_bookmark() {
            WATCH_WITH_BOOKMARK - LAST_BOOKMARK + BOOKMARK_TICK
        } else {
            2 * CACHE_LAG
        }
    }

    /// How long before a close its probe goes. The longer lead is in time for the last bookmark.
    fn probe_lead(&self) -> Duration {
        let has_time = self.limit >= secs(10) && !self.quirks.ignores_timeout();
        if has_time || self.expects_bookmark() { WATCH_WITH_BOOKMARK } else { 2 * CACHE_LAG }
    }

    /// How much older than we would like a probe may be, and still save us another.
    fn probe_tolerance(&self) -> Duration {
        self.limit / 11
    }

    pub(super) fn expects_bookmark(&self) -> bool {
        self.quirks.has_cached_reads()
            && self.has_ordered_versions
            && self.strategy != Strategy::Presumed
    }
}
