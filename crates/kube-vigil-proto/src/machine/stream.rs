//! One open watch, and what its timing shows.

use std::time::Duration;

use crate::{RequestId, Route, Time};

/// A stream that has sent nothing for this long is not working through a backlog.
pub(super) const IDLE: Duration = Duration::from_millis(500);
/// A full buffer seldom ends where a frame does, so several brief gaps show as much as one silence.
const GAP: Duration = Duration::from_millis(50);
const STEADY_GAPS: u32 = 5;

#[derive(Clone)]
pub(super) struct Stream {
    pub(super) request: RequestId,
    pub(super) term: Term,
    /// The version that it was asked to start after. Empty for none.
    pub(super) from: String,
    pub(super) sent_at: Time,
    pub(super) timeout: Duration,
    pub(super) accepted: Option<(Time, Route)>,
    /// The last byte of an event, plus the time spent on a slow consumer since.
    pub(super) event_at: Option<Time>,
    first_byte_at: Option<Time>,
    pub(super) bookmark_at: Option<Time>,
    /// The last byte of any sort, and whether it left an event incomplete.
    pub(super) last_byte: Option<(Time, Frame)>,
    /// When the latest frame arrived that the server had sent well before its close.
    pub(super) early_frame_at: Option<Time>,
    /// A whole frame was followed by silence, so nothing on the way holds bytes back.
    has_flushed: bool,
    /// How often a whole frame was followed by a gap.
    gaps: u32,
    /// Another request's failure on its connection was reported, and the connection given up.
    pub(super) is_abandoned: bool,
}

/// Why a watch lasts as long as it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Term {
    /// It is as brief as can be, so that its last bookmark or its close completes a proof soon.
    Round,
    /// It closes just before the view would be stale.
    UntilDue,
    /// It outlasts the limit, and its periodic bookmarks complete the proofs.
    Long,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Frame {
    Whole,
    Partial,
    EndMarker,
}

impl Stream {
    pub(super) fn new(
        request: RequestId,
        term: Term,
        from: String,
        timeout: Duration,
        now: Time,
    ) -> Self {
        Self {
            request,
            term,
            from,
            sent_at: now,
            timeout,
            accepted: None,
            event_at: None,
            first_byte_at: None,
            bookmark_at: None,
            last_byte: None,
            early_frame_at: None,
            has_flushed: false,
            gaps: 0,
            is_abandoned: false,
        }
    }

    pub(super) fn connection(&self) -> Option<u64> {
        self.accepted.map(|(_, route)| route.connection)
    }

    /// The server's timer starts between our request and its headers.
    pub(super) fn closes_no_sooner_than(&self) -> Time {
        self.sent_at + self.timeout
    }

    /// When the close is expected. Headers that took long were more likely held back by a proxy.
    pub(super) fn closes_at(&self) -> Time {
        self.closes_no_later_than().min(self.closes_no_sooner_than() + IDLE / 2)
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
        self.last_byte.map_or(self.sent_at, |(at, _)| at)
    }

    pub(super) fn is_mid_event(&self) -> bool {
        matches!(self.last_byte, Some((_, Frame::Partial)))
    }

    /// Whether the server had nothing left to send at `at`. It drops what it has when its timer ends.
    pub(super) fn had_drained_by(&self, at: Time) -> bool {
        !self.is_mid_event() && self.event_at.is_none_or(|last| last + IDLE <= at)
    }

    /// Whether all of its body came at this time or later.
    pub(super) fn came_whole_since(&self, at: Time) -> bool {
        !self.is_mid_event() && self.first_byte_at.is_none_or(|first| first >= at)
    }

    pub(super) fn has_flushed(&self, now: Time) -> bool {
        self.has_flushed || matches!(self.last_byte, Some((at, Frame::Whole)) if at + IDLE <= now)
    }

    pub(super) fn hear(&mut self, frame: Frame, now: Time) {
        let follows_gap = matches!(self.last_byte, Some((at, Frame::Whole)) if at + GAP <= now);
        self.gaps = self.gaps.saturating_add(follows_gap.into());
        self.has_flushed = self.has_flushed(now) || self.gaps >= STEADY_GAPS;
        self.first_byte_at.get_or_insert(now);
        self.last_byte = Some((now, frame));
    }

    /// The end marker may have been pushed through a buffer by later events, so it shows no flush.
    pub(super) fn end_initial_events(&mut self, now: Time) {
        self.last_byte = Some((now, Frame::EndMarker));
    }

    pub(super) fn excuse(&mut self, pause: Duration) {
        self.event_at = self.event_at.map(|at| at + pause);
        self.first_byte_at = self.first_byte_at.map(|at| at + pause);
        self.last_byte = self.last_byte.map(|(at, frame)| (at + pause, frame));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn has_flushed(frame: Frame, gap: Duration) -> bool {
        let mut stream = Stream::new(RequestId(1), Term::Long, "1".into(), IDLE, Time::ZERO);
        (0..10).for_each(|number| stream.hear(frame, gap * number));
        stream.has_flushed(gap * 9)
    }

    #[test]
    fn a_steady_flow_of_whole_events_shows_that_nothing_buffers_them() {
        assert!(has_flushed(Frame::Whole, Duration::from_millis(200)));
        assert!(!has_flushed(Frame::Whole, Duration::ZERO));
        assert!(!has_flushed(Frame::Partial, Duration::from_millis(200)));
    }
}
