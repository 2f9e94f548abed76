//! What a stream's events, bookmarks and close mean.

use std::time::Duration;

use super::{LAGGING, Relist};
use crate::{
    BadData, Basis, Event, EventType, Failure, Identity, Input, Notice, Quirk, Time, Unproven, Via,
    machine::{
        FirstSync, Machine, Phase, Plan,
        probes::Marker,
        quirks::Bookmarks,
        schedule::{CACHE_LAG, LAST_BOOKMARK, Move},
        strategy::Strategy,
        stream::{Lifespan, Stream},
    },
    version,
};

/// An empty close sooner than this is a failure. A later one is a server's or balancer's habit.
const AT_ONCE: Duration = Duration::from_secs(2);

/// Who ended a stream at its time.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Closer {
    Server,
    Us,
}

impl Machine {
    /// Watches from our position, after a probe if that must come first.
    pub(super) fn resume(&mut self, is_round: bool, now: Time) {
        if self.schedule().must_probe_first(is_round, now) {
            self.send_probe(now);
            if !self.schedule().can_probe_beside_round() {
                self.phase = Phase::Probing { is_round };
                return;
            }
        }
        self.start_watch(is_round, now);
    }

    pub(super) fn start_watch(&mut self, is_round: bool, now: Time) {
        // Watchers that were cut together spread out here, and then stay apart.
        let was_cut =
            self.retries.was_interrupted_since(now.saturating_sub(self.freshness.limit()));
        let (spread, rng) = (if was_cut { 0.1 } else { 0.007 }, &mut self.rng.fork());
        let watch = self.schedule().next_watch(is_round, spread, rng, now);
        self.open_watch(watch, now);
    }

    pub(super) fn open_watch(&mut self, watch: (Lifespan, Duration), now: Time) {
        (self.held_up, self.watched_at) = (Duration::ZERO, now);
        let from = self.view.resume_version().unwrap_or_default().to_owned();
        self.phase = Phase::Watching(Stream::open(Some(from), watch, &mut self.out, now));
    }

    pub(in crate::machine) fn on_watch_input(&mut self, input: Input<'_>, now: Time) {
        // Nothing that follows the first state may come ahead of the sync.
        self.stop_awaiting_check(now);
        let Phase::Watching(stream) = &mut self.phase else { return };
        self.quirks.note_flush(stream, now);
        match input {
            Input::Accepted(route) => {
                stream.accept(route, now);
                self.quirks.note_accepted(stream);
                // A front may hold the headers back until the close.
                let since =
                    if now < stream.closes_no_sooner_than() { now } else { stream.sent_at() };
                self.on_accepted(since, now);
            }
            Input::Progress => stream.hear_event(false, now),
            Input::Change(event_type, id) => {
                stream.hear_event(true, now);
                stream.count_event(event_type == EventType::Deleted && self.view.is_gone(&id));
                let is_restated = event_type == EventType::Added
                    && self.strategy.resumes()
                    && (stream.predates(id.version()) || self.view.has_earlier_state(&id));
                if is_restated {
                    self.on_restated(now)
                } else {
                    self.on_change(event_type, id, now)
                }
            }
            Input::Bookmark { version: "", .. } => {
                self.fail(Failure::BadData(BadData::NoVersion), now)
            }
            Input::Bookmark { version, .. } => {
                stream.hear_bookmark(now);
                self.quirks.bookmark_came(stream);
                // One that comes among the deletions of its version proves nothing.
                if stream.is_amid_news(now) && self.view.last_deletion() == Some(version) {
                    return;
                }
                if self.view.bookmark(version, now) {
                    self.on_moved(version, Basis::Bookmark, now);
                }
                self.out.notify(Notice::Bookmark);
                self.judge_audit(now);
            }
            Input::Closed => self.on_closed(now),
            _ => {}
        }
    }

    fn on_accepted(&mut self, since: Time, now: Time) {
        let is_first = !self.retries.has_watched();
        self.retries.watch_accepted();
        if self.retries.is_interrupted()
            && let Some(audit) = &mut self.audit
        {
            audit.restart_settling(now);
        }
        self.on_connected(since);
        if self.first_sync == FirstSync::Watch {
            self.mark_synced(now);
        }
        if is_first {
            self.start_baseline(now);
        }
        self.judge_audit(now);
    }

    /// The server starts each watch from what exists, so it will never tell of what was deleted.
    fn on_restated(&mut self, now: Time) {
        self.list_before_each_watch();
        self.cancel(false, now);
        self.relist(Plan::Current, Relist::Routine, now);
    }

    fn on_change(&mut self, event_type: EventType, id: Identity, now: Time) {
        if id.version().is_empty() {
            return self.fail(Failure::BadData(BadData::NoVersion), now);
        }
        if id.name().is_empty() {
            return self.fail(Failure::BadData(BadData::NoName), now);
        }
        let is_contradiction =
            self.freshness.weakly_covers(id.version()) && self.view.is_news(event_type, &id);
        if is_contradiction {
            self.freshness.withdraw(id.version());
            self.probes.recall_latest();
            self.out.emit(Event::Withdrawn);
            self.review_freshness(now);
        }
        let has_moved = self.view.apply(event_type, &id, &mut self.out, now);
        if is_contradiction {
            self.out.emit(Event::Claimed);
        }
        if has_moved {
            self.on_moved(id.version(), Basis::Event, now);
        }
        self.sync_progress.count_event(now);
        if let Some(audit) = &mut self.audit {
            audit.note_event(&id, &self.view);
            self.judge_audit(now);
        }
        self.consider_skipping_backlog(now);
    }

    /// The stream has brought this version, and so our position has moved.
    fn on_moved(&mut self, version: &str, basis: Basis, now: Time) {
        self.retries.forget_strikes();
        self.out.emit(Event::Reached);
        let connection = self.stream().and_then(Stream::connection);
        if let Some(moment) = connection.and_then(|it| self.probes.overtaken_by(version, it)) {
            self.infer_etcd_check(moment, now);
        }
        self.reach_markers(basis, now);
    }

    fn consider_skipping_backlog(&mut self, now: Time) {
        if self.settings.may_skip_backlog
            && self.view.knows_all()
            && let Some(sent_at) = self.stream().map(Stream::sent_at)
            && let Some(marker) = self.probes.markers().next()
            && version::is_ordered(&marker.version)
            && self.backlog.is_worth_skipping(marker.answered_at.max(sent_at), self.view.len(), now)
        {
            // The rest of the backlog is queued on this connection.
            self.cancel(true, now);
            self.out.notify(Notice::HistoryMerged);
            self.relist(Plan::Current, Relist::Routine, now);
        }
    }

    pub(in crate::machine) fn on_watch_deadline(&mut self, now: Time) {
        let Some(stream) = self.stream().cloned() else { return };
        match self.schedule().next_move(&stream).1 {
            Move::Close => {
                self.quirks.tell_once(Quirk::TimeoutIgnored, &mut self.out);
                // A front may be holding its headers back, and audits need no more than this.
                self.on_connected(stream.sent_at());
                if self.first_sync == FirstSync::Watch {
                    self.mark_synced(now);
                }
                self.end_on_time(&stream, Closer::Us, now);
            }
            Move::Stall if !stream.is_abandoned() => {
                // A front may hold even the headers back until a close that never comes.
                let has_arrived = stream.route().is_some()
                    || self.probes.latest().is_some_and(|it| it.sent.at >= stream.sent_at());
                if has_arrived && !self.probes.is_failing() {
                    self.quirks.note_overdue_stream();
                }
                self.stall(stream.quiet_since(), now);
            }
            // The fault of an abandoned stream has been reported already.
            Move::Renew | Move::Stall => {
                let is_overdue = |marker: &Marker| marker.answered_at + 5 * LAST_BOOKMARK < now;
                if stream.lifespan() == Lifespan::Long && self.probes.markers().any(is_overdue) {
                    self.quirks.bookmark_missed();
                    self.strategy.probe_unreached();
                }
                self.cancel(false, now);
                if self.strategy.resumes() { self.resume(true, now) } else { self.attempt(now) }
            }
        }
    }

    fn on_closed(&mut self, now: Time) {
        let Some(stream) = self.stream().cloned() else { return };
        let age = now.saturating_sub(stream.sent_at());
        // The two clocks may differ by a little. And a close that is read late, after a pause or a
        // suspended process, could have been sent at any time.
        let is_early = age < stream.timeout() * 49 / 50;
        let is_late = now > stream.closes_no_later_than() + self.schedule().margin();
        if !is_early && !is_late {
            self.quirks.closed_on_time(&stream, self.held_up < LAGGING, &mut self.out, now);
            return self.end_on_time(&stream, Closer::Server, now);
        }
        if is_early && age < AT_ONCE && stream.is_empty() {
            return self.fail(Failure::ClosedAtOnce, now);
        }
        if is_early {
            self.quirks.note_cut(now.saturating_sub(stream.quiet_since()), &mut self.out, now);
        }
        self.resume_after_early_end(now);
    }

    fn end_on_time(&mut self, stream: &Stream, closer: Closer, now: Time) {
        self.cancel(false, now);
        self.retries.forget_stalls();
        self.retries.forget_strikes();
        let may_be_buffered = stream.is_via(Via::Unknown) && self.quirks.may_buffer(now);
        // The server may have ended it sooner, if we did not read.
        let was_read = self.held_up < LAGGING;
        // The close may have been long on its way.
        let closed_at = stream.closes_no_sooner_than().min(now);
        let is_its_own = |marker: &&Marker| {
            stream.connection().is_none_or(|connection| connection == marker.connection)
                && marker.answered_at + CACHE_LAG <= closed_at
        };
        let marker = self.probes.markers().rfind(is_its_own).cloned();
        let probed_at = marker.as_ref().map_or(Time::ZERO, |it| it.answered_at + CACHE_LAG);
        let has_drained = was_read && stream.had_drained(probed_at, may_be_buffered, now);
        // With no close, only a new stream's silence tells an idle one from a dead one.
        let was_idle =
            has_drained && (closer == Closer::Server || stream.lifespan() == Lifespan::Round);
        // A stream that has brought something may be from a cache that is still catching up.
        let was_idle =
            was_idle && (self.view.moved_at() < stream.sent_at() || !self.view.is_ordered());
        let has_had_its_chance =
            self.audit.as_mut().is_some_and(|audit| audit.note_close(was_idle, closed_at));
        if has_had_its_chance && self.settle_audit(stream, now) {
            return;
        }
        if self.strategy == Strategy::Presumed && was_read {
            let moment = self.freshness.moment(closed_at);
            self.record(moment, Basis::Presumed(Unproven::MayNotList), "", now);
        } else if self.probes.markers().next().is_some() {
            self.strategy.probe_unreached();
            if let Some(marker) = marker {
                self.prove_by_close(stream, &marker, closer, has_drained, now);
            }
        }
        self.attempt(now);
    }

    /// Makes the most of a stream that ended on time, and did not reach a probe of its own server.
    fn prove_by_close(
        &mut self,
        stream: &Stream,
        marker: &Marker,
        closer: Closer,
        has_drained: bool,
        now: Time,
    ) {
        let Marker { sent, version: probed, .. } = marker;
        if !has_drained {
            let is_ordered = version::is_ordered(probed) && self.view.is_ordered();
            if !is_ordered && marker.was_prompt() {
                self.record(*sent, Basis::Presumed(Unproven::UnorderedVersions), "", now);
            }
            return;
        }
        let needs_bookmark =
            self.schedule().expects_bookmark() && self.quirks.bookmarks() == Bookmarks::Certain;
        let was_due_a_bookmark = stream.timeout() > LAST_BOOKMARK
            && marker.answered_at + LAST_BOOKMARK <= stream.closes_no_sooner_than();
        if was_due_a_bookmark {
            self.quirks.bookmark_missed();
        }
        let is_rested = self.audit.is_none()
            && self.audits.is_rested(self.freshness.limit(), self.barrier.is_some(), now);
        if !marker.was_prompt() || needs_bookmark && !was_due_a_bookmark {
            // This replica's cache may be frozen, and another connection may reach a better one.
            if self.strategy.unproven_rounds() > 1 || !marker.was_prompt() {
                self.out.cancel(stream.request(), true);
            }
        } else if self.can_audit_for_proof()
            && (needs_bookmark || closer == Closer::Us && is_rested)
        {
            // A front may have sent the probe to one replica and the watch to another, which
            // could have lost etcd. An audit depends on neither.
            self.audit_for_proof(sent.at, now);
        } else if closer == Closer::Us {
            if stream.route().is_some() {
                self.record(*sent, Basis::Presumed(Unproven::TimeoutIgnored), "", now);
            }
        } else {
            if stream.is_via(Via::Direct) && self.etcd.do_reads_reach_etcd() {
                self.infer_etcd_check(*sent, now);
            }
            self.record(*sent, Basis::DrainedClose, probed, now);
        }
    }
}
