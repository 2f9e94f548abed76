//! Gets the whole state, in pages or as a streaming list, and delivers how it differs.

use std::time::Duration;

use super::{LAGGING, Machine, Phase, Position, Stream};
use crate::{
    BadData, Event, EventType, Failure, Identity, Input, Notice, Output, Page, Proof, Request,
    RequestId, Time, known::Known, liveness::Liveness,
};

const PAGE_SIZE: u32 = 500;
/// A server that works sends its initial events in a burst. One that will never mark their end
/// falls silent or trickles. Mistaking a slow link for that costs only a paged list.
const BURST: (u32, Duration) = (50, Duration::from_secs(3));

#[derive(Clone)]
pub(super) enum Plan {
    /// The current state.
    Current,
    /// What the consumer already has: it is recorded, and not delivered.
    Baseline(String),
    /// The state at the stream's own position, so that mending a miss skips no later event.
    /// However late it comes, it shows that the view was right only as of the audit.
    Repair { version: String, as_of: Time },
}

/// What this watch has learned about listing from its server.
pub(super) struct Habits {
    page_size: Option<u32>,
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
    Off,
}

pub(super) struct Listing {
    pub(super) request: RequestId,
    pub(super) heard_at: Time,
    pub(super) pager: Pager,
}

/// The progress of a paged list.
pub(super) struct Pager {
    pub(super) started_at: Time,
    /// That of the first page, which later pages share.
    version: Option<String>,
    token: Option<String>,
    limit: Option<u32>,
    metadata_only: bool,
}

pub(super) enum Turn {
    Next(Request),
    Last { version: String },
}

/// A streaming list before its end marker.
pub(super) struct Priming {
    pub(super) stream: Stream,
    burst_since: Time,
    items_in_burst: u32,
}

impl Habits {
    pub(super) fn new(streaming: bool) -> Self {
        let streaming = if streaming { Streaming::Try { cuts: 0 } } else { Streaming::Off };
        Self { page_size: Some(PAGE_SIZE), streaming, items: 0, most_items: 0 }
    }

    /// The list outlasted the server's history. Fewer pages are quicker.
    pub(super) fn enlarge_pages(&mut self) {
        self.page_size = self.page_size.map(|size| size * 4).filter(|size| *size <= 16 * PAGE_SIZE);
    }

    pub(super) fn count_cut_stream(&mut self) {
        if let Streaming::Try { cuts } = self.streaming {
            self.streaming = if cuts == 0 { Streaming::Try { cuts: 1 } } else { Streaming::Off };
        }
    }

    pub(super) fn pager(
        &self,
        exact: Option<String>,
        metadata_only: bool,
        now: Time,
    ) -> (Pager, Request) {
        let limit = self.page_size;
        let pager = Pager { started_at: now, version: None, token: None, limit, metadata_only };
        (pager, Request::List { limit, exact, page_token: None, metadata_only })
    }
}

impl Pager {
    pub(super) fn turn(&mut self, page: &Page) -> Result<Turn, BadData> {
        let version = self.version.get_or_insert_with(|| page.version.clone());
        if version.is_empty() {
            return Err(BadData::NoVersion);
        }
        if page.next.is_none() {
            return Ok(Turn::Last { version: version.clone() });
        }
        if page.next == self.token {
            return Err(BadData::PageRepeats);
        }
        self.token.clone_from(&page.next);
        let Self { limit, metadata_only, .. } = *self;
        Ok(Turn::Next(Request::List {
            limit,
            exact: None,
            page_token: page.next.clone(),
            metadata_only,
        }))
    }
}

impl Priming {
    pub(super) fn deadline(&self, liveness: &Liveness) -> Time {
        self.burst_since
            + if self.stream.is_accepted() { BURST.1 } else { liveness.list_patience() }
    }

    pub(super) fn excuse(&mut self, pause: Duration) {
        self.burst_since += pause;
        self.stream.excuse(pause);
    }
}

impl Machine {
    pub(super) fn start_list(&mut self, plan: Plan, now: Time) {
        self.abandon_audit();
        self.on_probation = true;
        self.lists.items = 0;
        self.known.start_pass();
        self.emit(Event::ListStarted);
        let (pager, request) = match plan {
            Plan::Current if matches!(self.lists.streaming, Streaming::Try { .. }) => {
                let stream = self.open_streaming_list(now);
                self.phase =
                    Phase::Priming(Priming { stream, burst_since: now, items_in_burst: 0 });
                return;
            }
            Plan::Current => self.lists.pager(None, false, now),
            Plan::Repair { version, .. } => self.lists.pager(Some(version), false, now),
            Plan::Baseline(version) => self.lists.pager(Some(version), true, now),
        };
        self.phase = Phase::Listing(Listing { request: self.send(request), heard_at: now, pager });
    }

    pub(super) fn on_list_input(&mut self, input: Input<'_>, now: Time) {
        let Phase::Listing(listing) = &mut self.phase else { return };
        listing.heard_at = now;
        match input {
            Input::Item(id) => self.on_item(id, now),
            Input::PageEnded(page) => match listing.pager.turn(page) {
                Ok(Turn::Next(request)) => {
                    let next = self.send(request);
                    if let Phase::Listing(listing) = &mut self.phase {
                        listing.request = next;
                    }
                }
                Ok(Turn::Last { version }) => {
                    if self.lists.streaming == Streaming::Suspect {
                        self.lists.streaming = Streaming::Off;
                        self.notify(Notice::StreamingListsUnsupported);
                    }
                    self.finish_list(version, now);
                    // A page that waited for the consumer says nothing about the server of now.
                    if self.held_up >= LAGGING {
                        self.require_check();
                    }
                    self.attempt(now);
                }
                Err(bad) => self.fail(Failure::BadData(bad), now),
            },
            _ => {}
        }
    }

    pub(super) fn on_priming_input(&mut self, input: Input<'_>, now: Time) {
        let Phase::Priming(priming) = &mut self.phase else { return };
        match input {
            Input::Accepted(_) => {
                priming.stream.accept(now);
                priming.burst_since = now;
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
                let mut stream = priming.stream.clone();
                stream.end_initial_events(now);
                self.phase = Phase::Watching(stream);
                self.finish_list(version.to_owned(), now);
                self.on_connected(now);
            }
            // The initial events are over, and the server did not say so.
            Input::Change(..) | Input::Bookmark { .. } => self.fall_back_to_pages(now),
            Input::Closed => {
                self.lists.streaming = Streaming::Off;
                self.cancel(false, now);
                self.attempt(now);
            }
            _ => {}
        }
    }

    pub(super) fn on_priming_deadline(&mut self, now: Time) {
        let Phase::Priming(priming) = &self.phase else { return };
        if priming.stream.is_accepted() {
            return self.fall_back_to_pages(now);
        }
        let since = priming.burst_since;
        self.lists.streaming = Streaming::Off;
        self.stall(since, now);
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

    fn finish_list(&mut self, version: String, now: Time) {
        for id in self.known.remove_not_met() {
            self.emit(Event::Deleted { id, inferred: true });
        }
        let as_of = match self.position {
            Position::MustList(Plan::Repair { as_of, .. }) => as_of,
            _ => now,
        };
        self.position = Position::At { version, needs_check: false, strikes: 0 };
        self.is_disproved = false;
        // If the version has expired by now, the consumer is to blame and not the server.
        self.on_probation &= self.held_up < LAGGING;
        self.emit(Event::ListEnded);
        self.emit(Event::Reached);
        self.notify(Notice::Listed { objects: self.known.len() });
        if self.is_relay() {
            self.known = Known::default();
        }
        self.confirm(Proof::List, as_of, now);
        self.mark_synced(now);
        self.schedule_audit(now);
    }
}
