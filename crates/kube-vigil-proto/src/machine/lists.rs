//! The two ways to get the whole state: in pages, or as a streaming list.

use std::time::Duration;

use super::{outbox::Outbox, stream::Stream};
use crate::{
    BadData, Failure, Input, Output, Pager, Request, RequestId, StreamingLists, Time, Turn,
};

const PAGE_SIZE: u32 = 500;
/// A server that works sends its initial events in a burst. One that will never mark their end
/// falls silent or trickles. Mistaking a slow link for that costs only a paged list.
const BURST: (u32, Duration) = (50, Duration::from_secs(3));
/// How long streaming lists rest after they failed. A slow start passes, and servers are upgraded.
pub const STREAMING_REST: Duration = Duration::from_secs(600);
/// A server ends a list after 60 s, and a balancer may do so after 30 s.
const LONG_PAGE: Duration = Duration::from_secs(25);

/// A paged list that is under way. Its owner takes the items.
pub(super) struct Pages {
    pager: Pager,
    request: RequestId,
    /// The next page is asked for as soon as its token is seen, so the server works while we read.
    prefetched: Option<(RequestId, Request)>,
    heard_at: Time,
    /// When the page before the present one began to be read, which is when this may have been asked for.
    asked_at: Time,
    reading_since: Time,
}

impl Pages {
    pub(super) fn start(pager: Pager, out: &mut Outbox, now: Time) -> Self {
        Self::new(out.send(pager.request()), pager, now)
    }

    /// A request that is answered with a single page.
    pub(super) fn single(request: Request, out: &mut Outbox, now: Time) -> Self {
        Self::new(out.send(request), Pager::new(None, None, false), now)
    }

    fn new(request: RequestId, pager: Pager, now: Time) -> Self {
        Self { request, pager, prefetched: None, heard_at: now, asked_at: now, reading_since: now }
    }

    /// Whether the present page has been arriving for so long that a timeout could have cut it.
    pub(super) fn is_page_long(&self) -> bool {
        self.heard_at >= self.asked_at + LONG_PAGE
    }

    pub(super) fn request(&self) -> RequestId {
        self.request
    }

    pub(super) fn heard_at(&self) -> Time {
        self.heard_at
    }

    pub(super) fn hear(&mut self, now: Time) {
        self.heard_at = now;
    }

    pub(super) fn excuse(&mut self, pause: Duration) {
        for time in [&mut self.heard_at, &mut self.asked_at, &mut self.reading_since] {
            *time += pause;
        }
    }

    /// Asks for each page when it is due. Gives the list's version after the last.
    pub(super) fn turn(
        &mut self,
        input: &Input<'_>,
        out: &mut Outbox,
    ) -> Result<Option<String>, BadData> {
        match input {
            Input::PageMetadata(page) if self.prefetched.is_none() => {
                // Lists of metadata alone are in no hurry.
                if let Some(next @ Request::List { metadata_only: false, .. }) =
                    self.pager.request_after(page)
                {
                    let id = out.new_id();
                    out.push(Output::Prefetch(id, next.clone()));
                    self.prefetched = Some((id, next));
                }
            }
            Input::PageEnded(page) => {
                if let Turn::Last { version } = self.pager.turn(page)? {
                    self.drop_prefetched(out);
                    return Ok(Some(version));
                }
                self.asked_at = std::mem::replace(&mut self.reading_since, self.heard_at);
                let next = self.pager.request();
                if let Some((id, _)) = self.prefetched.take_if(|(_, early)| *early == next) {
                    self.request = id;
                    out.push(Output::Read(id));
                } else {
                    self.drop_prefetched(out);
                    self.request = out.send(next);
                }
            }
            _ => {}
        }
        Ok(None)
    }

    pub(super) fn cancel(&mut self, evict: bool, out: &mut Outbox) {
        self.drop_prefetched(out);
        out.cancel(self.request, evict);
    }

    fn drop_prefetched(&mut self, out: &mut Outbox) {
        if let Some((id, _)) = self.prefetched.take() {
            out.cancel(id, false);
        }
    }
}

/// A streaming list before the bookmark that marks its end.
pub(super) struct Priming {
    pub(super) stream: Stream,
    burst_since: Time,
    items_in_burst: u32,
}

impl Priming {
    pub(super) fn new(stream: Stream, now: Time) -> Self {
        Self { stream, burst_since: now, items_in_burst: 0 }
    }

    pub(super) fn start_burst(&mut self, now: Time) {
        (self.items_in_burst, self.burst_since) = (0, now);
    }

    pub(super) fn count_item(&mut self, now: Time) {
        self.items_in_burst += 1;
        if self.items_in_burst == BURST.0 {
            self.start_burst(now);
        }
    }

    /// When to stop waiting for the end marker.
    pub(super) fn deadline(&self) -> Time {
        self.burst_since + BURST.1
    }

    pub(super) fn excuse(&mut self, pause: Duration) {
        self.burst_since += pause;
    }
}

/// How best to list from this server.
pub(super) struct ListMethod {
    page_size: Option<u32>,
    streaming: Streaming,
    /// Pages that were tried for their speed have been refused, so they are not tried for it again.
    are_pages_refused: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Streaming {
    Try {
        was_cut: bool,
    },
    /// It failed. If a paged list works, the request was fine and the feature is missing.
    Suspect,
    /// It works, but compressed pages will be over sooner.
    TooSlow,
    Resting {
        until: Time,
    },
    Never,
}

impl ListMethod {
    pub(super) fn new(streaming: StreamingLists, now: Time) -> Self {
        let streaming = match streaming {
            StreamingLists::Try => Streaming::Try { was_cut: false },
            StreamingLists::Later => Streaming::Resting { until: now + STREAMING_REST },
            StreamingLists::Never => Streaming::Never,
        };
        Self { page_size: Some(PAGE_SIZE), streaming, are_pages_refused: false }
    }

    pub(super) fn pager(&self, exact: Option<String>, metadata_only: bool) -> Pager {
        Pager::new(self.page_size, exact, metadata_only)
    }

    /// The list outlasted the server's history. Fewer pages are quicker.
    pub(super) fn enlarge_pages(&mut self) {
        self.page_size = self.page_size.map(|size| size * 4).filter(|size| *size <= 16 * PAGE_SIZE);
    }

    /// A page outlasted a timeout, as large objects do on a slow link.
    pub(super) fn shrink_pages(&mut self) {
        self.page_size = Some((self.page_size.unwrap_or(PAGE_SIZE) / 8).max(1));
    }

    /// A role that may only watch has no other way to the state, so it never rests.
    pub(super) fn may_stream(&self, may_list: bool, now: Time) -> bool {
        match self.streaming {
            Streaming::Try { .. } => true,
            Streaming::Resting { until } => now >= until || !may_list,
            Streaming::Suspect | Streaming::TooSlow | Streaming::Never => false,
        }
    }

    pub(super) fn retry_streaming(&mut self) {
        if self.streaming != Streaming::Never {
            self.streaming = Streaming::Try { was_cut: false };
        }
    }

    pub(super) fn suspect_streaming(&mut self) {
        self.streaming = Streaming::Suspect;
    }

    /// Tells whether this list is to go on in pages.
    pub(super) fn streaming_is_slow(&mut self) -> bool {
        if !self.are_pages_refused {
            self.streaming = Streaming::TooSlow;
        }
        !self.are_pages_refused
    }

    /// Tells whether that is no fault, because the pages were only meant to be quicker.
    pub(super) fn pages_failed(&mut self, failure: Failure) -> bool {
        let is_refused = self.streaming == Streaming::TooSlow && failure.is_permanent();
        if is_refused {
            self.are_pages_refused = true;
            self.retry_streaming();
        }
        is_refused
    }

    pub(super) fn rest_streaming(&mut self, now: Time) {
        self.streaming = Streaming::Resting { until: now + STREAMING_REST };
    }

    /// Tells whether the server just lacks streaming lists, which is no fault.
    pub(super) fn streaming_failed(
        &mut self,
        failure: Failure,
        had_begun: bool,
        now: Time,
    ) -> bool {
        let is_unsupported = matches!(failure.code(), Some(400 | 422 | 500 | 501));
        if is_unsupported && failure.retry_after().is_none() {
            self.suspect_streaming();
            return true;
        }
        // A streaming list starts over each time, while pages are over sooner.
        if is_unsupported || had_begun && failure.code().is_none() {
            match self.streaming {
                Streaming::Try { was_cut: true } => self.rest_streaming(now),
                _ => self.streaming = Streaming::Try { was_cut: true },
            }
        }
        false
    }

    /// Tells whether that shows the server to lack streaming lists.
    pub(super) fn pages_worked(&mut self, now: Time) -> bool {
        let was_suspect = self.streaming == Streaming::Suspect;
        if was_suspect {
            self.rest_streaming(now);
        } else if self.streaming == Streaming::TooSlow {
            self.retry_streaming();
        }
        was_suspect
    }
}

/// When the first sync last got further. Reading the same pages again is no progress.
pub(super) struct SyncProgress {
    /// In this list, and in the longest so far.
    items: u64,
    most_items: u64,
    at: Time,
    /// The server answers, and only lacks the kind.
    awaits_kind: bool,
}

impl SyncProgress {
    pub(super) fn new(now: Time) -> Self {
        Self { items: 0, most_items: 0, at: now, awaits_kind: false }
    }

    pub(super) fn list_started(&mut self) {
        self.items = 0;
    }

    pub(super) fn count_item(&mut self, now: Time) {
        self.items += 1;
        if self.items > self.most_items {
            (self.most_items, self.at) = (self.items, now);
        }
    }

    pub(super) fn count_event(&mut self, now: Time) {
        self.at = now;
    }

    pub(super) fn lookup_failed(&mut self, awaits_kind: bool, now: Time) {
        if std::mem::replace(&mut self.awaits_kind, awaits_kind) {
            self.at = now;
        }
    }

    pub(super) fn excuse(&mut self, pause: Duration) {
        self.at += pause;
    }

    pub(super) fn stuck_since(&self) -> Option<Time> {
        (!self.awaits_kind).then_some(self.at)
    }
}
