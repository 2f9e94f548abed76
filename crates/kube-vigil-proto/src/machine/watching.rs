//! Follows the stream, and renews it in time to keep the view confirmed.
//!
//! A quiet stream sends nothing at all, so only its close at the time that we asked for shows that
//! it was alive. Each watch therefore asks to end just before the view would be stale.

use std::time::Duration;

use super::{LAGGING, Machine, Phase, Position};
use crate::{
    BadData, Event, EventType, Failure, Identity, Input, Notice, Output, Proof, Request, RequestId,
    Time, backoff::between, liveness::Liveness, version,
};

/// A stream that has been open this long shows that the trouble is over.
const HEALTHY_AFTER: Duration = Duration::from_secs(5);
/// An empty close sooner than this is a failure. A later one is a server's or balancer's habit.
const AT_ONCE: Duration = Duration::from_secs(2);
const LONG_WATCH: (Duration, Duration) = (Duration::from_secs(240), Duration::from_secs(360));
/// Bookmarks come about every 60 s, so they cannot keep a shorter limit.
const LIMIT_FOR_BOOKMARKS: Duration = Duration::from_secs(75);

#[derive(Clone)]
pub(super) struct Stream {
    pub(super) request: RequestId,
    sent_at: Time,
    accepted_at: Option<Time>,
    timeout: Duration,
    /// The last event, or the start, plus the time spent on a slow consumer.
    pub(super) idle_since: Time,
    has_data: bool,
    has_bookmark: bool,
    is_long: bool,
    is_healthy: bool,
}

/// Where bookmarks confirm the view, a watch may outlast the silence limit and save requests.
#[derive(Default)]
pub(super) struct LongWatches {
    /// Streams in a row that had one. A single bookmark may follow from our own audit's read.
    pub(super) with_bookmarks: u32,
    /// A long watch that falls silent costs two requests. These short ones pay for them.
    short_ones_owed: u32,
}

impl Stream {
    pub(super) fn is_accepted(&self) -> bool {
        self.accepted_at.is_some()
    }

    pub(super) fn accept(&mut self, now: Time) {
        self.accepted_at = Some(now);
    }

    pub(super) fn end_initial_events(&mut self, now: Time) {
        (self.idle_since, self.has_data) = (now, true);
    }

    pub(super) fn excuse(&mut self, pause: Duration) {
        self.idle_since += pause;
    }

    /// The server's timer starts between our request and its headers.
    pub(super) fn closes_at(&self) -> Time {
        self.accepted_at.unwrap_or(self.sent_at) + self.timeout
    }

    /// Whether it was opened for an audit's verdict, or is as brief as that.
    pub(super) fn lasts_at_most(&self, limit: Duration) -> bool {
        self.timeout <= limit
    }

    /// When we must end the stream ourselves, because the server's close would come too late.
    fn renew_at(&self, liveness: &Liveness) -> Option<Time> {
        // Headers that a proxy held back until the end come just ahead of the close.
        let is_closing = self.accepted_at.is_some_and(|at| at >= self.sent_at + self.timeout);
        let closes_too_late =
            !is_closing && self.closes_at() + liveness.margin() / 2 > liveness.due_at();
        let is_worth_it = self.sent_at + AT_ONCE / 2 < liveness.renew_at();
        (closes_too_late && is_worth_it).then(|| liveness.renew_at())
    }

    fn stall_at(&self, liveness: &Liveness) -> Time {
        liveness.stall_at(self.sent_at, self.closes_at().max(self.idle_since))
    }
}

impl Machine {
    pub(super) fn start_watch(&mut self, now: Time) {
        self.held_up = Duration::ZERO;
        if let Position::At { needs_check, .. } = &mut self.position {
            *needs_check = false;
        }
        let is_long = self.long_watches.with_bookmarks >= 2
            && self.long_watches.short_ones_owed == 0
            && self.liveness.limit() >= LIMIT_FOR_BOOKMARKS;
        let timeout = if is_long {
            self.long_timeout()
        } else {
            self.long_watches.short_ones_owed = self.long_watches.short_ones_owed.saturating_sub(1);
            self.liveness.confirming_timeout(now, &mut self.rng)
        };
        // A restored watch has caught up when its first stream closes, so that one is brief.
        let is_catching_up = !self.synced && !self.is_relay();
        let brief = if is_catching_up {
            Some(Duration::from_secs(1))
        } else {
            self.audit.verdict_timeout()
        };
        let timeout = brief.map_or(timeout, |brief| brief.min(timeout));
        self.phase = Phase::Watching(Stream { is_long, ..self.open(timeout, now) });
    }

    /// It must outlast initial events of any size.
    pub(super) fn open_streaming_list(&mut self, now: Time) -> Stream {
        let timeout = self.long_timeout();
        self.open(timeout, now)
    }

    fn long_timeout(&mut self) -> Duration {
        Duration::from_secs(between(LONG_WATCH.0, LONG_WATCH.1, &mut self.rng).as_secs())
    }

    fn open(&mut self, timeout: Duration, now: Time) -> Stream {
        let from = self.version().map(str::to_owned);
        self.watches_sent += 1;
        Stream {
            request: self.send(Request::Watch { from, timeout_seconds: timeout.as_secs() }),
            sent_at: now,
            accepted_at: None,
            timeout,
            idle_since: now,
            has_data: false,
            has_bookmark: false,
            is_long: false,
            is_healthy: false,
        }
    }

    pub(super) fn on_watch_input(&mut self, input: Input<'_>, now: Time) {
        let Phase::Watching(stream) = &mut self.phase else { return };
        match input {
            Input::Accepted(_) => {
                stream.accept(now);
                if std::mem::take(&mut self.was_interrupted) {
                    self.connected_at = now;
                    self.audit.distrust_stream(now);
                }
                self.on_connected(now);
                if self.is_relay() {
                    self.mark_synced(now);
                }
            }
            Input::Change(event_type, id) => {
                (stream.idle_since, stream.has_data) = (now, true);
                self.on_change(event_type, id, now);
            }
            Input::Bookmark { version: "", .. } => {
                self.fail(Failure::BadData(BadData::NoVersion), now)
            }
            Input::Bookmark { version, .. } => {
                (stream.has_bookmark, stream.has_data) = (true, true);
                self.advance_if_later(version);
                self.notify(Notice::Bookmark);
                self.confirm(Proof::Bookmark, now, now);
                self.mark_synced(now);
                self.judge_audit(now);
            }
            Input::Closed => self.on_closed(now),
            _ => {}
        }
    }

    pub(super) fn on_connected(&mut self, now: Time) {
        if std::mem::take(&mut self.troubled) {
            self.connected_at = now;
            self.notify(Notice::Connected);
        }
    }

    fn on_change(&mut self, event_type: EventType, id: Identity, now: Time) {
        if id.version().is_empty() {
            return self.fail(Failure::BadData(BadData::NoVersion), now);
        }
        match event_type {
            EventType::Added if self.is_relay() => self.emit(Event::Added(id.clone())),
            EventType::Modified if self.is_relay() => self.emit(Event::Modified(id.clone())),
            EventType::Deleted if self.is_relay() => {
                self.emit(Event::Deleted { id: id.clone(), inferred: false })
            }
            _ if id.name().is_empty() => return self.fail(Failure::BadData(BadData::NoName), now),
            EventType::Deleted => {
                self.outputs.extend(self.known.remove(id.clone()).map(Output::Event))
            }
            _ => self
                .known
                .put(id.clone(), false, |event| self.outputs.push_back(Output::Event(event))),
        }
        self.advance(id.version());
        self.progressed_at = now;
        self.confirm(Proof::Event, now, now);
        self.audit.note_change(id, &self.known);
        self.judge_audit(now);
    }

    fn advance(&mut self, to: &str) {
        if let Position::At { version, strikes, .. } = &mut self.position
            && version != to
        {
            to.clone_into(version);
            *strikes = 0;
            self.emit(Event::Reached);
        }
    }

    /// A lagging replica's bookmark, or an audit that events have overtaken, must not take us back.
    pub(super) fn advance_if_later(&mut self, to: &str) {
        if self.version().is_some_and(|ours| !version::precedes(to, ours)) {
            self.advance(to);
        }
    }

    fn on_closed(&mut self, now: Time) {
        let Phase::Watching(stream) = &self.phase else { return };
        let stream = stream.clone();
        let age = now.saturating_sub(stream.sent_at);
        // The two clocks may differ by a little. And a close that is read late, after a pause or a
        // suspended process, could have been sent at any time.
        let on_time = age >= stream.timeout * 49 / 50
            && self.held_up < LAGGING
            && now <= stream.closes_at() + self.liveness.margin();
        if !on_time && age < AT_ONCE && !stream.has_data {
            return self.fail(Failure::ClosedAtOnce, now);
        }

        self.cancel(false, now);
        let streak = &mut self.long_watches.with_bookmarks;
        *streak = if stream.has_bookmark { streak.saturating_add(1) } else { 0 };
        if on_time {
            self.confirm(Proof::OnTimeClose, now, now);
        } else {
            self.require_check();
        }
        if on_time || stream.has_data {
            self.mark_synced(now);
        }
        // Watches may be briefer than a healthy period, so a run of on-time closes makes one too.
        let trouble_free = age.max(now.saturating_sub(self.connected_at));
        if self.stale.is_none() && trouble_free >= HEALTHY_AFTER {
            self.mark_healthy();
        }
        if !on_time {
            self.resume_after_early_close(now);
        } else if !self.settle_audit(stream.idle_since, now) {
            self.attempt(now);
        }
    }

    /// One early close is mended at once. A run of them is paced, unless that would make us stale.
    fn resume_after_early_close(&mut self, now: Time) {
        let latest = if self.stale.is_none() { self.liveness.renew_at() } else { Time::MAX };
        let until = self.early_closes.next_turn(now).min(latest).max(now);
        self.phase = Phase::Waiting { until };
        if until == now {
            self.attempt(now);
        }
    }

    pub(super) fn watch_deadline(&self, stream: &Stream) -> Time {
        let end =
            stream.renew_at(&self.liveness).unwrap_or_else(|| stream.stall_at(&self.liveness));
        self.healthy_at(stream).map_or(end, |healthy| healthy.min(end))
    }

    fn healthy_at(&self, stream: &Stream) -> Option<Time> {
        let matters = !stream.is_healthy && self.stale.is_none();
        stream.accepted_at.filter(|_| matters).map(|at| at.max(self.connected_at + HEALTHY_AFTER))
    }

    pub(super) fn on_watch_deadline(&mut self, now: Time) {
        let Phase::Watching(stream) = &self.phase else { return };
        let mut stream = stream.clone();
        if self.healthy_at(&stream).is_some_and(|at| now >= at) {
            stream.is_healthy = true;
            self.phase = Phase::Watching(stream);
            self.mark_healthy();
        } else if now < stream.stall_at(&self.liveness) {
            // Bookmarks may simply have stopped, so this is no fault. But it is an early end.
            if stream.is_long {
                self.long_watches.short_ones_owed = 16;
            }
            self.cancel(false, now);
            self.require_check();
            self.attempt(now);
        } else {
            let heard_at = self.liveness.due_at() - self.liveness.limit();
            self.stall(heard_at.max(stream.sent_at), now);
        }
    }
}
