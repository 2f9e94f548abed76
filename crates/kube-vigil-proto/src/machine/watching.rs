//! What a stream's events, bookmarks and close mean.

use std::time::Duration;

use super::{
    Delivery, LAGGING, Machine, Phase, Plan, Position, Relist,
    probing::Marker,
    quirks::Bookmarks,
    schedule::{BOOKMARK_PERIOD, CACHE_LAG, Move, WATCH_WITH_BOOKMARK},
    stream::{Frame, IDLE, Stream, Term},
};
use crate::{
    BadData, Basis, Event, EventType, Failure, Identity, Input, Notice, Output, Quirk, Time,
    Unproven, version,
};

/// An empty close sooner than this is a failure. A later one is a server's or balancer's habit.
const AT_ONCE: Duration = Duration::from_secs(2);
/// Bytes that come this close together were sent on together.
const TOGETHER: Duration = Duration::from_millis(200);

/// Who ended a stream at its time.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Closer {
    Server,
    Us,
}

impl Machine {
    pub(super) fn on_watch_input(&mut self, input: Input<'_>, now: Time) {
        let Phase::Watching(stream) = &mut self.phase else { return };
        match input {
            Input::Accepted(route) => {
                stream.accepted = Some((now, route));
                let (sent_at, are_late) =
                    (stream.sent_at, now + TOGETHER >= stream.closes_no_sooner_than());
                self.quirks.headers_came(route.may_buffer || are_late);
                self.on_connected(if are_late { sent_at } else { now }, now);
                if self.is_relay() {
                    self.mark_synced(now);
                }
            }
            Input::Progress => {
                stream.hear(Frame::Partial, now);
                (stream.event_at, self.heard_at) = (Some(now), now);
            }
            Input::Change(event_type, id) => {
                stream.hear(Frame::Whole, now);
                (stream.event_at, self.heard_at) = (Some(now), now);
                let was_committed_earlier = self.probes.markers.iter().any(|marker| {
                    marker.answered_at + CACHE_LAG <= now
                        && version::has_reached(&marker.version, id.version())
                });
                if was_committed_earlier {
                    stream.early_frame_at = Some(now);
                }
                self.on_change(event_type, id, now);
            }
            Input::Bookmark { version: "", .. } => {
                self.fail(Failure::BadData(BadData::NoVersion), now)
            }
            Input::Bookmark { version, .. } => {
                stream.hear(Frame::Whole, now);
                (stream.bookmark_at, stream.early_frame_at) = (Some(now), Some(now));
                if stream.timeout <= WATCH_WITH_BOOKMARK && now < stream.sent_at + BOOKMARK_PERIOD {
                    self.quirks.last_bookmark_came();
                }
                self.heard_at = now;
                self.advance(version, now);
                self.notify(Notice::Bookmark);
                let has_proven = self.reach_markers(Basis::Bookmark, now);
                self.quirks.bookmark_came(has_proven);
                self.judge_audit(now);
            }
            Input::Closed => self.on_closed(now),
            _ => {}
        }
    }

    fn on_change(&mut self, event_type: EventType, id: Identity, now: Time) {
        if id.version().is_empty() {
            return self.fail(Failure::BadData(BadData::NoVersion), now);
        }
        if id.name().is_empty() && self.delivery != Delivery::Relayed {
            return self.fail(Failure::BadData(BadData::NoName), now);
        }
        let is_before_the_start =
            self.stream().is_some_and(|stream| version::precedes(id.version(), &stream.from));
        if event_type == EventType::Added
            && is_before_the_start
            && self.delivery != Delivery::Relayed
        {
            // The server starts from what exists, so it will never tell of what was deleted.
            self.quirks.cannot_resume = true;
            self.tell_once(Quirk::NoResume);
            self.cancel(false, now);
            return self.relist(Plan::Current, Relist::Routine, now);
        }
        let is_contradiction = self.freshness.withdraw_if_contradicted(id.version());
        if is_contradiction {
            self.emit(Event::Withdrawn);
            self.review_freshness(now);
        }
        self.deliver(event_type, &id);
        if is_contradiction {
            self.emit(Event::Claimed);
        }
        self.advance(id.version(), now);
        self.progressed_at = now;
        let is_newer = |marker: &Marker| version::precedes(&marker.version, id.version());
        if let Some(stream) = self.stream()
            && stream.accepted.is_some_and(|(at, _)| at < stream.closes_no_sooner_than())
            && self
                .probes
                .markers
                .iter()
                .any(|it| it.sent.at > self.overdue_at(stream) + CACHE_LAG && is_newer(it))
        {
            self.quirks.outlived_timeout();
        }
        self.reach_markers(Basis::Event, now);
        self.audit_change(id);
        self.judge_audit(now);
    }

    fn deliver(&mut self, event_type: EventType, id: &Identity) {
        let (id, is_verbatim) = (id.clone(), self.delivery != Delivery::Differences);
        if is_verbatim {
            self.emit(match event_type {
                EventType::Added => Event::Added(id.clone()),
                EventType::Modified => Event::Modified(id.clone()),
                EventType::Deleted => Event::Deleted { id: id.clone(), inferred: false },
            });
        }
        if self.delivery == Delivery::Relayed && !self.knows_objects()
            || !is_verbatim && self.is_superseded(&id)
        {
            return;
        }
        let outputs = &mut self.outputs;
        let mut emit = |event| outputs.extend((!is_verbatim).then_some(Output::Event(event)));
        if event_type != EventType::Deleted {
            self.known.put(id, false, emit);
        } else if let Some(event) = self.known.remove(id) {
            emit(event);
        }
    }

    /// A list whose pages are not one snapshot leaves some objects ahead of the stream.
    fn is_superseded(&self, id: &Identity) -> bool {
        self.known.get(id.key()).is_some_and(|known| {
            version::precedes(id.version(), known.version())
                && self.version().is_none_or(|ours| version::precedes(ours, known.version()))
        })
    }

    /// A lagging replica's bookmark, or a deletion with its object's old version, never takes us back.
    pub(super) fn advance(&mut self, to: &str, now: Time) {
        if let Position::At { version, since, strikes } = &mut self.position
            && !version::has_reached(version, to)
        {
            to.clone_into(version);
            (*since, *strikes) = (now, 0);
            self.emit(Event::Reached);
        }
    }

    pub(super) fn on_watch_deadline(&mut self, now: Time) {
        let Some(stream) = self.stream().cloned() else { return };
        match self.next_move(&stream).1 {
            Move::Close => {
                self.quirks.outlived_timeout();
                self.tell_once(Quirk::TimeoutIgnored);
                self.end_on_time(&stream, Closer::Us, now);
            }
            Move::RenewIfBuffered if stream.has_flushed(now) => self.quirks.stream_flushed(),
            Move::RenewIfBuffered => {
                self.quirks.headers_came(true);
                self.renew(now);
            }
            Move::Renew if !self.has_stalled(&stream, now) => {
                let was_due_a_bookmark = stream.term == Term::Long
                    && self
                        .own_markers(&stream)
                        .any(|it| it.answered_at + self.bookmark_lead() < now);
                if was_due_a_bookmark {
                    self.quirks.bookmark_missed();
                }
                self.renew(now);
            }
            Move::Renew | Move::Stall if stream.is_abandoned => self.renew(now),
            Move::Renew | Move::Stall => {
                let is_reachable = self.probes.request().is_none() && !self.probes.is_failing();
                if stream.accepted.is_some() && !stream.is_mid_event() && is_reachable {
                    self.learn_of_overdue_stream();
                }
                self.stall(stream.quiet_since(), now);
            }
        }
    }

    /// Whether it should have closed by now, and has said nothing since.
    fn has_stalled(&self, stream: &Stream, now: Time) -> bool {
        now >= self.overdue_at(stream)
            && stream.quiet_since() + IDLE <= now
            && stream.quiet_since() < stream.closes_no_later_than()
            && !self.quirks.ignores_timeout()
    }

    fn renew(&mut self, now: Time) {
        self.cancel(false, now);
        if self.version().is_some() { self.resume(true, now) } else { self.attempt(now) }
    }

    fn on_closed(&mut self, now: Time) {
        let Some(stream) = self.stream().cloned() else { return };
        let age = now.saturating_sub(stream.sent_at);
        // The two clocks may differ by a little. And a close that is read late, after a pause or a
        // suspended process, could have been sent at any time.
        let is_early = age < stream.timeout * 49 / 50;
        let is_late =
            self.held_up >= LAGGING || now > stream.closes_no_later_than() + self.margin();
        if !is_early && !is_late {
            self.learn_from_close(&stream, now);
            return self.end_on_time(&stream, Closer::Server, now);
        }
        if is_early && age < AT_ONCE && stream.last_byte.is_none() {
            return self.fail(Failure::ClosedAtOnce, now);
        }
        if is_early {
            self.learn_of_cut(now.saturating_sub(stream.quiet_since()), now);
        }
        self.cancel(false, now);
        self.resume_after_early_end(now);
    }

    fn learn_from_close(&mut self, stream: &Stream, now: Time) {
        self.quirks.closed_on_time(stream.timeout, now.saturating_sub(stream.quiet_since()));
        let came_with_the_close = |at: Option<Time>| at.is_some_and(|at| at + TOGETHER >= now);
        if stream.has_flushed(now) {
            self.quirks.stream_flushed();
        } else if came_with_the_close(stream.early_frame_at)
            || came_with_the_close(stream.event_at) && self.quirks.may_buffer()
        {
            self.learn_of_held_data(stream.accepted.is_some_and(|(_, route)| route.may_buffer));
        }
    }

    fn end_on_time(&mut self, stream: &Stream, closer: Closer, now: Time) {
        self.cancel(false, now);
        self.heard_at = now;
        self.recovery.forget_stalls();
        if let Position::At { strikes, .. } = &mut self.position {
            *strikes = 0;
        }
        // What never filled a front's buffer never made the server wait.
        let has_drained = stream.had_drained_by(stream.closes_no_sooner_than())
            || self.quirks.may_buffer() && stream.came_whole_since(now.saturating_sub(TOGETHER));
        if !self.probes.markers.is_empty() {
            let rounds = &mut self.probes.unproven_rounds;
            *rounds = rounds.saturating_add((has_drained || *rounds < 2).into());
        }
        self.prove_by_close(stream, closer, has_drained, now);
        let is_idle = match closer {
            Closer::Server => stream.had_drained_by(now.saturating_sub(IDLE)),
            // With no close, only a new stream's silence tells an idle one from a dead one.
            Closer::Us => {
                stream.event_at.is_none()
                    && stream.timeout <= WATCH_WITH_BOOKMARK
                    && stream.accepted.is_some_and(|(at, _)| at < stream.closes_no_sooner_than())
            }
        };
        // The close may have been long on its way.
        let closed_at = stream.closes_no_sooner_than().min(now);
        if !self.settle_audit(has_drained && is_idle, closed_at, now) {
            self.attempt(now);
        }
    }

    /// Makes the most of a stream that ended on time with a probe unreached.
    fn prove_by_close(&mut self, stream: &Stream, closer: Closer, has_drained: bool, now: Time) {
        let closed_at = stream.closes_no_sooner_than().min(now);
        if self.probes.is_refused() {
            let moment = self.freshness.moment(closed_at);
            return self.claim(moment, Basis::Presumed(Unproven::MayNotList), "", now);
        }
        let answered_in_time = |marker: &&Marker| marker.answered_at + CACHE_LAG <= closed_at;
        let Some(marker) = self.own_markers(stream).rfind(answered_in_time).cloned() else {
            return;
        };
        let is_ordered = version::is_ordered(&marker.version) && self.has_ordered_versions();
        if !has_drained {
            if !is_ordered && marker.was_prompt() {
                self.claim(marker.sent, Basis::Presumed(Unproven::UnorderedVersions), "", now);
            }
            return;
        }

        let is_strict = self.expects_bookmark() && self.quirks.bookmarks() == Bookmarks::Certain;
        let was_due_a_bookmark =
            stream.timeout > 2 * CACHE_LAG && self.is_in_time_for_close(marker.answered_at, stream);
        if was_due_a_bookmark {
            self.quirks.bookmark_missed();
        }
        if !marker.was_prompt() || is_strict && !was_due_a_bookmark {
            // This replica's cache may be frozen, and another connection may reach a better one.
            if self.probes.unproven_rounds > 1 || !marker.was_prompt() {
                self.outputs.push_back(Output::Cancel { id: stream.request, evict: true });
            }
        } else if self.can_audit_for_proof()
            && (is_strict || closer == Closer::Us && self.is_ready_for_another_audit(now))
        {
            // A front may have sent the probe to one replica and the watch to another, which
            // could have lost etcd. An audit depends on neither.
            self.audit_for_proof(now);
        } else if closer == Closer::Us {
            self.claim(marker.sent, Basis::Presumed(Unproven::TimeoutIgnored), "", now);
        } else {
            self.claim(marker.sent, Basis::DrainedClose, &marker.version, now);
        }
    }

    fn own_markers(&self, stream: &Stream) -> impl DoubleEndedIterator<Item = &Marker> {
        let connection = stream.connection();
        self.probes.markers.iter().filter(move |marker| Some(marker.connection) == connection)
    }
}
