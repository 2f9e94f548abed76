//! Gets the whole state, in pages or as a streaming list, and delivers how it differs.

use std::time::Duration;

use super::{Delivery, LAGGING, Machine, Phase, Position, stream::Stream};
use crate::{
    BadData, Basis, Event, EventType, Failure, Identity, Input, Notice, Output, Page, Pager, Quirk,
    Request, RequestId, StreamingLists, Time, Turn, freshness::Moment, known::Known, version,
};

const PAGE_SIZE: u32 = 500;
/// A server that works sends its initial events in a burst. One that will never mark their end
/// falls silent or trickles. Mistaking a slow link for that costs only a paged list.
const BURST: (u32, Duration) = (50, Duration::from_secs(3));
/// How long streaming lists rest after they failed. A slow start passes, and servers are upgraded.
pub const STREAMING_REST: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub(super) enum Plan {
    /// The current state.
    Current,
    /// The same in pages, which no front holds back.
    Paged,
    /// The same, after the server seemed to be behind our version.
    AfterRollback { ours: String },
    /// What the consumer already has: it is recorded, and not delivered.
    Baseline(String),
    /// The state at the stream's own position, so that mending a miss skips no later event.
    /// However late it comes, it shows that the view was right only as of the audit.
    Repair { version: String, as_of: Moment },
}

/// What this watch has learned about listing from its server.
pub(super) struct Lists {
    pub(super) page_size: Option<u32>,
    streaming: Streaming,
    /// In this list, and in the longest so far. Reading the same pages again is no progress.
    items: u64,
    most_items: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Streaming {
    Try {
        cuts: u32,
    },
    /// It failed. If a paged list works, the request was fine and the feature is missing.
    Suspect,
    Resting {
        until: Time,
    },
    Never,
}

pub(super) struct Listing {
    pub(super) request: RequestId,
    pub(super) heard_at: Time,
    asked: Moment,
    pager: Pager,
    /// The next page is asked for as soon as its token is seen, so the server works while we read.
    prefetched: Option<(RequestId, Request)>,
}

/// A streaming list before its end marker.
pub(super) struct Priming {
    pub(super) stream: Stream,
    asked: Moment,
    burst_since: Time,
    items_in_burst: u32,
}

impl Lists {
    pub(super) fn new(streaming: StreamingLists, now: Time) -> Self {
        let streaming = match streaming {
            StreamingLists::Try => Streaming::Try { cuts: 0 },
            StreamingLists::Later => Streaming::Resting { until: now + STREAMING_REST },
            StreamingLists::Never => Streaming::Never,
        };
        Self { page_size: Some(PAGE_SIZE), streaming, items: 0, most_items: 0 }
    }

    /// The list outlasted the server's history. Fewer pages are quicker.
    pub(super) fn enlarge_pages(&mut self) {
        self.page_size = self.page_size.map(|size| size * 4).filter(|size| *size <= 16 * PAGE_SIZE);
    }

    pub(super) fn count_cut_stream(&mut self, now: Time) {
        match self.streaming {
            Streaming::Try { cuts: 0 } => self.streaming = Streaming::Try { cuts: 1 },
            _ => self.rest_streaming(now),
        }
    }

    /// A role that may only watch has no other way to the state.
    pub(super) fn retry_streaming(&mut self) {
        if self.streaming != Streaming::Never {
            self.streaming = Streaming::Try { cuts: 0 };
        }
    }

    fn rest_streaming(&mut self, now: Time) {
        self.streaming = Streaming::Resting { until: now + STREAMING_REST };
    }
}

impl Priming {
    pub(super) fn deadline(&self) -> Time {
        self.burst_since + BURST.1
    }

    pub(super) fn excuse(&mut self, pause: Duration) {
        self.burst_since += pause;
    }
}

impl Machine {
    pub(super) fn start_list(&mut self, plan: Plan, now: Time) {
        self.abandon_audit();
        self.cancel_probe();
        self.probes.reset();
        self.recovery.list_started();
        self.lists.items = 0;
        self.known.start_pass();
        self.emit(Event::ListStarted);
        if matches!(self.lists.streaming, Streaming::Resting { until } if now >= until) {
            self.lists.retry_streaming();
        }
        let may_stream =
            matches!(self.lists.streaming, Streaming::Try { .. }) && !self.quirks.cannot_resume;
        let (asked, limit) = (self.freshness.moment(now), self.lists.page_size);
        let pager = match plan {
            Plan::Current | Plan::AfterRollback { .. } if may_stream => {
                let stream = self.open_streaming_list(now);
                self.phase =
                    Phase::Priming(Priming { stream, asked, burst_since: now, items_in_burst: 0 });
                return;
            }
            Plan::Current | Plan::Paged | Plan::AfterRollback { .. } => {
                Pager::new(limit, None, false)
            }
            Plan::Repair { version, .. } => Pager::new(limit, Some(version), false),
            Plan::Baseline(version) => Pager::new(limit, Some(version), true),
        };
        let request = self.send(pager.request());
        self.phase =
            Phase::Listing(Listing { request, heard_at: now, asked, pager, prefetched: None });
    }

    pub(super) fn on_list_input(&mut self, input: Input<'_>, now: Time) {
        let Phase::Listing(listing) = &mut self.phase else { return };
        listing.heard_at = now;
        let asked = listing.asked;
        match input {
            Input::Item(id) => self.on_item(id, now),
            Input::PageMetadata(page) => self.prefetch_after(page),
            Input::PageEnded(page) => match listing.pager.turn(page) {
                Ok(Turn::Next) => self.read_next_page(),
                Ok(Turn::Last { version }) => {
                    self.cancel_prefetch();
                    self.on_last_page(version, asked, now);
                }
                Err(bad) => self.fail(Failure::BadData(bad), now),
            },
            _ => {}
        }
    }

    fn prefetch_after(&mut self, page: &Page) {
        let Phase::Listing(listing @ Listing { prefetched: None, .. }) = &mut self.phase else {
            return;
        };
        // A baseline is in no hurry.
        if let Some(request @ Request::List { metadata_only: false, .. }) =
            listing.pager.request_after(page)
        {
            let id = self.last_request.advance();
            self.outputs.push_back(Output::Prefetch(id, request.clone()));
            listing.prefetched = Some((id, request));
        }
    }

    fn read_next_page(&mut self) {
        let Phase::Listing(listing) = &mut self.phase else { return };
        let request = listing.pager.request();
        if let Some((id, _)) = listing.prefetched.take_if(|(_, early)| *early == request) {
            listing.request = id;
            return self.outputs.push_back(Output::Read(id));
        }
        listing.request = self.last_request.advance();
        let id = listing.request;
        self.cancel_prefetch();
        self.outputs.push_back(Output::Send(id, request));
    }

    pub(super) fn cancel_prefetch(&mut self) {
        if let Phase::Listing(listing) = &mut self.phase
            && let Some((id, _)) = listing.prefetched.take()
        {
            self.outputs.push_back(Output::Cancel { id, evict: false });
        }
    }

    fn on_last_page(&mut self, version: String, asked: Moment, now: Time) {
        if self.lists.streaming == Streaming::Suspect {
            self.lists.rest_streaming(now);
            self.notify(Notice::StreamingListsUnsupported);
        }
        self.finish_list(version, asked, now);
        if matches!(self.position, Position::Unversioned) {
            return self.start_unversioned_watch(now.saturating_sub(asked.at), now);
        }
        // A page that waited for the consumer says nothing about the server of now.
        if self.held_up >= LAGGING {
            self.owe_check(now);
        }
        self.attempt(now);
    }

    pub(super) fn on_priming_input(&mut self, input: Input<'_>, now: Time) {
        let Phase::Priming(priming) = &mut self.phase else { return };
        match input {
            Input::Accepted(route) => {
                priming.stream.accepted = Some((now, route));
                priming.burst_since = now;
                self.recovery.has_watched = true;
                self.quirks.headers_came(route.may_buffer);
            }
            Input::Change(EventType::Added, id) => {
                priming.items_in_burst += 1;
                if priming.items_in_burst == BURST.0 {
                    (priming.items_in_burst, priming.burst_since) = (0, now);
                }
                self.on_item(id, now);
            }
            Input::Bookmark { version: "", .. } => {
                self.fail(Failure::BadData(BadData::NoVersion), now)
            }
            Input::Bookmark { version, ends_initial_events: true } => {
                let (mut stream, asked) = (priming.stream.clone(), priming.asked);
                stream.end_initial_events(now);
                self.phase = Phase::Watching(stream);
                self.lists.retry_streaming();
                self.quirks.streaming_list_worked();
                self.finish_list(version.to_owned(), asked, now);
                self.on_connected(now, now);
            }
            // The initial events are over, and the server did not say so.
            Input::Change(..) | Input::Bookmark { .. } => self.fall_back_to_pages(now),
            Input::Closed => {
                self.lists.rest_streaming(now);
                self.cancel(false, now);
                self.attempt(now);
            }
            _ => {}
        }
    }

    pub(super) fn on_priming_deadline(&mut self, now: Time) {
        // A front that buffers holds the end marker back, and may hold the headers too.
        if matches!(&self.phase, Phase::Priming(priming) if priming.stream.accepted.is_none()) {
            self.quirks.headers_came(true);
        }
        self.fall_back_to_pages(now);
    }

    pub(super) fn fall_back_to_pages(&mut self, now: Time) {
        self.lists.streaming = Streaming::Suspect;
        self.cancel(false, now);
        self.attempt(now);
    }

    fn on_item(&mut self, id: Identity, now: Time) {
        if id.name().is_empty() {
            return self.fail(Failure::BadData(BadData::NoName), now);
        }
        if id.version().is_empty() {
            return self.fail(Failure::BadData(BadData::NoVersion), now);
        }
        self.lists.items += 1;
        if self.lists.items > self.lists.most_items {
            (self.lists.most_items, self.progressed_at) = (self.lists.items, now);
        }
        let deliver = !matches!(self.position, Position::MustList(Plan::Baseline(_)));
        self.known
            .put(id, true, |event| self.outputs.extend(deliver.then_some(Output::Event(event))));
    }

    fn finish_list(&mut self, listed: String, asked: Moment, now: Time) {
        for id in self.known.remove_not_met() {
            self.emit(Event::Deleted { id, inferred: true });
        }
        let Position::MustList(plan) = &self.position else { return };
        let (version, as_of) = self.check_list_version(plan.clone(), listed, asked);
        self.quirks.cannot_resume |= version.is_empty();
        self.position = if self.quirks.cannot_resume && as_of.is_some() {
            self.tell_once(Quirk::NoResume);
            self.delivery = Delivery::Differences;
            Position::Unversioned
        } else {
            Position::At { version: version.clone(), since: now, strikes: 0 }
        };
        self.heard_at = now;
        self.freshness.mend();
        self.recovery.list_ended(self.held_up >= LAGGING);
        self.emit(Event::ListEnded);
        self.emit(Event::Reached);
        self.emit(Event::Verified);
        self.notify(Notice::Listed { objects: self.known.len() });
        if self.delivery == Delivery::Relayed && !self.knows_objects() {
            self.known = Known::default();
        }
        self.schedule_audit(now, now);
        if let Some(as_of) = as_of {
            self.claim(as_of, Basis::List, &version, now);
        }
        self.mark_synced(now);
    }

    /// Compares the list's version with what we asked for. Gives the version to watch from, and
    /// as of when the list is current, if of any time that we know.
    fn check_list_version(
        &mut self,
        plan: Plan,
        listed: String,
        asked: Moment,
    ) -> (String, Option<Moment>) {
        match plan {
            Plan::Current | Plan::Paged => (listed, Some(asked)),
            Plan::AfterRollback { ours } => {
                let was_false = version::has_reached(&listed, &ours);
                self.quirks.false_rollbacks =
                    if was_false { self.quirks.false_rollbacks + 1 } else { 0 };
                if self.quirks.false_rollbacks == 2 {
                    self.tell_once(Quirk::LowProbeVersions);
                }
                (listed, Some(asked))
            }
            Plan::Baseline(version) => {
                if listed != version {
                    self.delivery = Delivery::Replayed;
                }
                (version, None)
            }
            Plan::Repair { version, as_of } => {
                if listed != version {
                    self.notify(Notice::HistoryMerged { from: version, to: listed.clone() });
                }
                (listed, Some(as_of))
            }
        }
    }
}
