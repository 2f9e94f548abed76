//! One open watch, and what its timing shows.

use std::time::Duration;

use super::outbox::Outbox;
use crate::{Request, RequestId, Route, Time, Via, version};

/// A stream that has sent nothing for this long is not working through a backlog.
pub(super) const IDLE: Duration = Duration::from_millis(500);
/// Bytes that come this close together were sent on together.
const TOGETHER: Duration = Duration::from_millis(200);

/// Why a watch lasts as long as it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lifespan {
    /// It follows a probe, and is so brief that its last bookmark or its close soon proves that.
    Round,
    /// It closes just before the view would be stale, and a probe goes shortly before that.
    UntilDue,
    /// It closes in time for another watch to bring the proof.
    Interim,
    /// It outlasts the limit, and its periodic bookmarks complete the proofs.
    Long,
}

#[derive(Clone)]
pub(super) struct Stream {
    request: RequestId,
    lifespan: Lifespan,
    /// The version that it was asked to start after. Empty for none.
    from: String,
    sent_at: Time,
    timeout: Duration,
    accepted: Option<(Time, Route)>,
    /// The times of arrival leave out what was spent on a slow consumer since.
    first_byte_at: Option<Time>,
    event_at: Option<Time>,
    /// Its events, but for the deletions that it repeats.
    news: u32,
    repeats: u32,
    bookmark_at: Option<Time>,
    is_mid_event: bool,
    /// The last bookmark came by itself, and not behind other bytes.
    was_bookmark_alone: bool,
    /// Another request failed on its connection, which has been given up.
    is_abandoned: bool,
}

impl Stream {
    /// Without a version this is a streaming list.
    pub(super) fn open(
        from: Option<String>,
        (lifespan, timeout): (Lifespan, Duration),
        out: &mut Outbox,
        now: Time,
    ) -> Self {
        let timeout_seconds = timeout.as_secs().max(1);
        Self {
            request: out.send(Request::Watch { from: from.clone(), timeout_seconds }),
            lifespan,
            from: from.unwrap_or_default(),
            sent_at: now,
            timeout: Duration::from_secs(timeout_seconds),
            accepted: None,
            first_byte_at: None,
            event_at: None,
            news: 0,
            repeats: 0,
            bookmark_at: None,
            is_mid_event: false,
            was_bookmark_alone: false,
            is_abandoned: false,
        }
    }

    pub(super) fn accept(&mut self, route: Route, now: Time) {
        self.accepted = Some((now, route));
    }

    pub(super) fn hear_event(&mut self, is_whole: bool, now: Time) {
        self.first_byte_at.get_or_insert(now);
        (self.event_at, self.is_mid_event, self.was_bookmark_alone) = (Some(now), !is_whole, false);
    }

    pub(super) fn count_event(&mut self, is_repeat: bool) {
        let count = if is_repeat { &mut self.repeats } else { &mut self.news };
        *count = count.saturating_add(1);
    }

    /// Whether new events have come until a moment ago, and there is time for more.
    pub(super) fn is_amid_news(&self, now: Time) -> bool {
        let is_open = now < self.closes_no_sooner_than();
        is_open && self.news > 0 && self.event_at.is_some_and(|at| now < at + IDLE)
    }

    pub(super) fn hear_bookmark(&mut self, now: Time) {
        self.was_bookmark_alone = !self.is_mid_event && self.quiet_since() + IDLE <= now;
        self.first_byte_at.get_or_insert(now);
        (self.bookmark_at, self.is_mid_event) = (Some(now), false);
    }

    pub(super) fn abandon(&mut self) {
        self.is_abandoned = true;
    }

    pub(super) fn excuse(&mut self, pause: Duration) {
        for time in [&mut self.first_byte_at, &mut self.event_at].into_iter().flatten() {
            *time += pause;
        }
    }

    pub(super) fn request(&self) -> RequestId {
        self.request
    }

    pub(super) fn lifespan(&self) -> Lifespan {
        self.lifespan
    }

    pub(super) fn sent_at(&self) -> Time {
        self.sent_at
    }

    pub(super) fn timeout(&self) -> Duration {
        self.timeout
    }

    pub(super) fn route(&self) -> Option<Route> {
        self.accepted.map(|(_, route)| route)
    }

    pub(super) fn is_via(&self, via: Via) -> bool {
        self.route().is_some_and(|route| route.via == via)
    }

    pub(super) fn connection(&self) -> Option<u64> {
        self.route().map(|route| route.connection)
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.is_abandoned
    }

    pub(super) fn is_mid_event(&self) -> bool {
        self.is_mid_event
    }

    pub(super) fn event_at(&self) -> Option<Time> {
        self.event_at
    }

    /// The server counts the minute to its next bookmark from here.
    pub(super) fn bookmark_phase(&self) -> Time {
        self.bookmark_at.unwrap_or(self.sent_at)
    }

    /// Whether a watch from this stream's version should not have sent an object of this one.
    pub(super) fn predates(&self, object_version: &str) -> bool {
        version::compare(object_version, &self.from).is_some_and(|order| order.is_le())
    }

    /// The server's timer starts between our request and its headers.
    pub(super) fn closes_no_sooner_than(&self) -> Time {
        self.sent_at + self.timeout
    }

    /// Headers that came only with the close say nothing about the server's timer.
    pub(super) fn closes_no_later_than(&self) -> Time {
        match self.accepted {
            Some((at, _)) if at < self.closes_no_sooner_than() => at + self.timeout,
            _ => self.closes_no_sooner_than(),
        }
    }

    /// The last byte, or the request.
    pub(super) fn quiet_since(&self) -> Time {
        self.event_at.max(self.bookmark_at).unwrap_or(self.sent_at)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.first_byte_at.is_none()
    }

    /// Whether the server had nothing left to send when its timer ended, at which it drops the
    /// rest.
    pub(super) fn had_drained(&self, since: Time, may_be_buffered: bool, now: Time) -> bool {
        let was_idle = self.event_at.is_none_or(|at| at + IDLE <= self.closes_no_sooner_than());
        // A buffer hides when its events were sent. Only so few of them leave room for a pause
        // after `since`.
        // Every stream brings the same repeats, so many must not keep the view from a proof for good.
        let events = self.news.saturating_add(self.repeats.min(2));
        let busy_for = IDLE.saturating_mul(events.saturating_add(1));
        let were_few =
            events == 0 || since.max(self.sent_at) + busy_for <= self.closes_no_sooner_than();
        !self.is_mid_event && (was_idle || may_be_buffered && self.came_at_once(now) && were_few)
    }

    /// Whether all that it has brought came just now.
    pub(super) fn came_at_once(&self, now: Time) -> bool {
        self.first_byte_at.is_none_or(|first| first + TOGETHER >= now)
    }

    /// A bookmark is too small to fill a buffer. So one with silence on both sides shows that
    /// nothing on the way holds bytes back.
    pub(super) fn has_flushed(&self, now: Time) -> bool {
        self.was_bookmark_alone && self.quiet_since() + IDLE <= now
    }

    /// Whether the close that came just now brought something with it.
    pub(super) fn ended_with_data(&self, now: Time) -> bool {
        !self.is_empty() && self.quiet_since() + TOGETHER >= now
    }

    /// The server sends its last bookmark well before the close.
    pub(super) fn ended_with_bookmark(&self, now: Time) -> bool {
        self.bookmark_at.is_some_and(|at| at + TOGETHER >= now)
    }
}
