//! Judges the machine by what goes in and comes out, and by what the server really holds.

mod exact;
mod gentle;
mod timely;

use std::time::Duration;

use exact::Exact;
use gentle::Gentle;
use kube_vigil_proto::{Machine, Output, Request, RequestId, Start, Time};
use timely::Timely;

use super::{
    Setup,
    cluster::Message,
    store::{Change, State, Store},
};

pub struct Oracle {
    exact: Exact,
    timely: Timely,
    gentle: Gentle,
    in_flight: Vec<Flight>,
    /// Further pages are for the same purpose as the first.
    is_paging_audit: bool,
    /// Sent since the start.
    watches: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    List,
    Baseline,
    StreamingList,
    Check,
    Watch,
    Audit,
}

#[derive(Clone, Copy, Debug)]
struct Flight {
    id: RequestId,
    purpose: Purpose,
    is_further_page: bool,
    sent_at: Time,
    timeout: Duration,
}

impl Flight {
    /// A client has nothing but the time to tell an on-time close by.
    fn is_due(&self, now: Time) -> bool {
        now >= self.sent_at + self.timeout * 19 / 20
    }
}

impl Oracle {
    pub fn new(setup: &Setup) -> Self {
        Self {
            exact: Exact::new(setup),
            timely: Timely::new(setup),
            gentle: Gentle::new(setup),
            in_flight: Vec::new(),
            is_paging_audit: false,
            watches: 0,
        }
    }

    /// What replaying the delivered events gives.
    pub fn view(&self) -> &State {
        &self.exact.view
    }

    /// A relay has no audit, so it cannot find a rollback that the server's version has overtaken.
    pub fn is_beyond_help(&self) -> bool {
        self.exact.is_blind()
    }

    /// When all faults so far must have been mended and forgotten.
    pub fn settles_at(&self) -> Time {
        self.timely.calm_from.max(self.timely.mend_by)
    }

    pub fn is_settled(&self, now: Time) -> bool {
        now >= self.settles_at()
    }

    /// The view may be wrong until `mend_by`, and requests may fail until `fault_ends`.
    pub fn allow(&mut self, mend_by: Time, fault_ends: Time) {
        self.timely.allow(mend_by, fault_ends);
    }

    /// The view may be behind, but nothing may be blamed on the link.
    pub fn allow_lag(&mut self, until: Time) {
        self.timely.allow_lag(until);
    }

    pub(super) fn started(&mut self, start: &Start, store: &Store, now: Time) {
        self.in_flight.clear();
        self.watches = 0;
        self.exact.started(start, store, now);
        self.timely.started(now);
        self.gentle.started();
    }

    pub(super) fn written(&mut self, change: &Change, store: &Store) {
        self.exact.written(change, store);
    }

    pub(super) fn rolled_back(&mut self, is_evident: bool, store: &Store, now: Time) {
        self.exact.rolled_back(is_evident, store, now);
    }

    pub(super) fn paused(&mut self, duration: Duration) {
        self.timely.paused(duration);
    }

    pub(super) fn received(
        &mut self,
        id: RequestId,
        message: &Message,
        timeline: u32,
        store: &Store,
        now: Time,
    ) {
        let open = self.in_flight.iter_mut().find(|flight| flight.id == id).unwrap();
        let flight = *open;
        match message {
            Message::Bookmark { ends_initial: true, .. } => open.purpose = Purpose::Watch,
            _ if message.is_last() => {
                self.in_flight.retain(|flight| flight.id != id);
            }
            _ => {}
        }
        self.exact.received(flight, message, timeline, store, now);
        self.timely.received(flight, message, now);
        self.gentle.received(flight, message, now);
    }

    pub(super) fn observe(&mut self, output: &Output, machine: &Machine, store: &Store, now: Time) {
        match output {
            Output::Send(id, request) => {
                let flight = self.classify(*id, request, now);
                let is_audit = |flight: &Flight| flight.purpose == Purpose::Audit;
                let rival = self.in_flight.iter().find(|it| is_audit(it) == is_audit(&flight));
                assert!(rival.is_none(), "gentle: {flight:?} is sent while {rival:?} is in flight");
                self.in_flight.push(flight);
                self.watches += u64::from(matches!(request, Request::Watch { .. }));
                self.timely.sent(flight, request);
                self.exact.sent(flight, store);
                self.gentle.sent(flight, self.is_settled(now), now);
            }
            Output::Cancel { id, .. } => self.in_flight.retain(|flight| flight.id != *id),
            Output::Event(event) => {
                self.exact.delivered(event, store, now);
                self.timely.delivered(event, now);
            }
            Output::Notice(notice) => {
                self.exact.notified(notice);
                self.timely.notified(notice, machine, self.exact.is_listing(), now);
                self.gentle.notified(notice, now);
            }
            Output::End(ending) => {
                assert!(self.in_flight.is_empty(), "{:?} outlives the end", self.in_flight);
                self.exact.ended(*ending, self.timely.is_synced, self.watches);
            }
        }
    }

    /// The machine has put out all that follows from the last message.
    pub(super) fn handled(&mut self) {
        self.exact.handled();
    }

    pub(super) fn check(&mut self, machine: &Machine, is_paused: bool, now: Time) {
        self.timely.check(&self.exact, machine, is_paused, now);
        self.gentle.check(self.is_settled(now), is_paused, now);
    }

    fn classify(&mut self, id: RequestId, request: &Request, sent_at: Time) -> Flight {
        let (mut is_further_page, mut timeout) = (false, Duration::ZERO);
        let purpose = match request {
            Request::Check => Purpose::Check,
            Request::Watch { from, timeout_seconds } => {
                timeout = Duration::from_secs(*timeout_seconds);
                if from.is_some() { Purpose::Watch } else { Purpose::StreamingList }
            }
            Request::List { exact, page_token, metadata_only, .. } => {
                is_further_page = page_token.is_some();
                if !is_further_page {
                    self.is_paging_audit = *metadata_only && exact.is_none();
                }
                match (metadata_only, self.is_paging_audit) {
                    (false, _) => Purpose::List,
                    (true, true) => Purpose::Audit,
                    (true, false) => Purpose::Baseline,
                }
            }
        };
        Flight { id, purpose, is_further_page, sent_at, timeout }
    }
}
