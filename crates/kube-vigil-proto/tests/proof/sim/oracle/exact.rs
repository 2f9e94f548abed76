//! Events come in order and once, nothing is skipped or made up, and a list leaves the view equal.

use std::collections::{BTreeMap, BTreeSet};

use kube_vigil_proto::{Ending, Event, EventType, Failure, Identity, Notice, Start, Time};

use super::{Flight, Purpose};
use crate::sim::{
    Bend, Setup,
    cluster::Message,
    secs,
    store::{Change, Name, Object, State, Store, set},
};

#[derive(Default)]
pub(super) struct Exact {
    setup: Setup,
    pub(super) view: State,
    /// Since when the view has had each object wrong.
    pub(super) wrong: BTreeMap<Name, Time>,
    /// The timeline and version of each object's last event.
    last: BTreeMap<Name, (u32, u64)>,
    /// All changes up to here were delivered, or covered by a list.
    cursor: u64,
    /// The last change of each object that the server hid, and that has not been made up for.
    hidden: BTreeMap<Name, u64>,
    /// The changes that were late on a replica while it served the stream.
    late: BTreeSet<u64>,
    /// A front ended a stream cleanly just when it was due, with the store at this version.
    pub(super) cut_when_due: u64,
    /// The machine has announced that it merges the history up to here.
    passed_over: u64,
    /// No list has followed this rollback.
    pub(super) rollback: Option<Rollback>,
    list: Option<List>,
    excuse: Excuse,
    /// The stream's last version, and the bad answers in a row since.
    odd_failures: (u64, u32),
    /// The baseline is not of the version that was asked for, and nothing is proven yet.
    is_replaying: bool,
    /// Since when every answer that matters has been a 403.
    forbidden_since: Option<Time>,
    /// The version that the watch was asked to start at.
    start: Option<u64>,
    input: Option<Input>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Rollback {
    pub(super) at: Time,
    /// The server's version is below ours.
    pub(super) is_evident: bool,
}

struct List {
    items: State,
    timeline: u32,
}

/// Why there may be a list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Excuse {
    #[default]
    None,
    /// It must skip nothing that a watch would deliver.
    Miss,
    NoHistory,
}

#[derive(Clone, Copy, Debug)]
enum Input {
    Object { object: Object, is_deleted: bool, timeline: u32, is_owed: bool },
    EndOfList { version: u64, is_baseline: bool },
}

impl Exact {
    pub(super) fn new(setup: &Setup) -> Self {
        Self { setup: setup.clone(), ..Self::default() }
    }

    pub(super) fn is_listing(&self) -> bool {
        self.list.is_some()
    }

    pub(super) fn is_blind(&self) -> bool {
        let has_check = !matches!(self.setup.bend, Bend::WatchOnly | Bend::LowProbeVersions);
        !self.setup.has_audit()
            && self.rollback.is_some_and(|rollback| !rollback.is_evident || !has_check)
    }

    fn was_withheld(&self, name: Name, store: &Store) -> bool {
        store
            .after(self.start.unwrap_or_default())
            .iter()
            .any(|it| it.withheld && it.object.name == name)
    }

    /// Whether the view is wrong in a way that no stream will mend.
    pub(super) fn needs_repair(&self) -> bool {
        self.wrong.keys().any(|name| self.needs_audit(*name))
    }

    pub(super) fn was_late(&self, change: &Change) -> bool {
        self.late.contains(&change.object.version)
    }

    pub(super) fn needs_audit(&self, name: Name) -> bool {
        self.rollback.is_some_and(|rollback| !rollback.is_evident)
            || self.hidden.contains_key(&name)
    }

    pub(super) fn started(&mut self, start: &Start, store: &Store, now: Time) {
        match start {
            Start::Restored { version: Some(_), .. } => {}
            Start::Restored { version: None, .. } => self.excuse = Excuse::NoHistory,
            Start::Relay { version: Some(version) } => {
                let cursor = self.setup.parse(version);
                *self = Self { cursor, view: store.state_at(cursor), ..Self::new(&self.setup) };
            }
            _ => *self = Self { excuse: Excuse::NoHistory, ..Self::new(&self.setup) },
        }
        self.start = match start {
            Start::At { version, .. } => Some(self.setup.parse(version)),
            _ => None,
        };
        (self.list, self.forbidden_since, self.is_replaying) = (None, None, false);
        self.compare_all(store, now);
    }

    pub(super) fn written(&mut self, change: &Change, store: &Store) {
        if change.withheld {
            self.hidden.insert(change.object.name, change.object.version);
        }
        self.compare(change.object.name, store, change.at);
    }

    /// Only what is late on the stream's own replica may be learned from a list.
    pub(super) fn served_by(&mut self, replica: usize, store: &Store, now: Time) {
        let unsent = store.after(self.cursor).iter().rev();
        for change in unsent.take_while(|change| change.visible_at[replica] > now) {
            if change.is_late_on(replica) && self.late.insert(change.object.version) {
                let last = self.hidden.entry(change.object.name).or_default();
                *last = change.object.version.max(*last);
            }
        }
    }

    pub(super) fn rolled_back(&mut self, is_evident: bool, store: &Store, now: Time) {
        self.rollback =
            Some(Rollback { at: now, is_evident: is_evident && self.rollback.is_none() });
        self.late.retain(|version| *version <= store.version);
        self.hidden.retain(|_, version| *version <= store.version);
        self.passed_over = 0;
        self.compare_all(store, now);
    }

    pub(super) fn sent(&mut self, flight: Flight, store: &Store) {
        use Purpose::{Baseline, List as Paged, StreamingList};
        if self.setup.cannot_resume() {
            self.excuse = Excuse::NoHistory;
        }
        if matches!(flight.purpose, Paged | Baseline | StreamingList) && !flight.is_further_page {
            assert_ne!(self.excuse, Excuse::None, "exact: a relist where resuming would do");
            // With no baseline to differ from, all that exists is added.
            if std::mem::take(&mut self.is_replaying) {
                (self.view, self.last) = Default::default();
                self.compare_all(store, flight.sent_at);
            }
            self.list = Some(List { items: State::new(), timeline: store.timeline });
        }
    }

    pub(super) fn received(
        &mut self,
        flight: Flight,
        message: &Message,
        timeline: u32,
        store: &Store,
        now: Time,
    ) {
        let is_baseline = flight.purpose == Purpose::Baseline;
        if let (Message::Failed(failure), 0) = (message, flight.lane())
            && !matches!(
                (flight.purpose, failure),
                (Purpose::StreamingList, Failure::Refused { code: 422 | 500, .. })
            )
        {
            let is_forbidden = matches!(failure, Failure::Refused { code: 403, .. });
            self.forbidden_since = self.forbidden_since.or(Some(now)).filter(|_| is_forbidden);
        }
        if let Message::Change(_, Object { version, .. }) | Message::Bookmark { version, .. } =
            *message
            && version != self.odd_failures.0
        {
            self.odd_failures = (version, 0);
        }
        match (flight.purpose, message) {
            (Purpose::Audit | Purpose::Probe, _) => {}
            (Purpose::Watch, &Message::Initial(object)) => {
                self.input =
                    Some(Input::Object { object, is_deleted: false, timeline, is_owed: false });
            }
            (Purpose::Watch, &Message::Change(kind, object)) => {
                let is_sound = self.rollback.is_none() && !self.setup.cannot_resume();
                if is_sound {
                    assert!(object.version > self.cursor, "exact: {object:?} is asked for twice");
                    self.assert_none_skipped(object.version - 1, store);
                }
                let was_hidden = self.hidden.contains_key(&object.name);
                if self.hidden.get(&object.name).is_some_and(|last| *last <= object.version) {
                    self.hidden.remove(&object.name);
                }
                self.cursor = object.version;
                let (is_deleted, is_owed) = (kind == EventType::Deleted, is_sound && !was_hidden);
                self.input = Some(Input::Object { object, is_deleted, timeline, is_owed });
            }
            (
                _,
                &(Message::Item(object)
                | Message::Initial(object)
                | Message::Change(EventType::Added, object)),
            ) => {
                self.list.as_mut().unwrap().items.insert(object.name, object);
                let input = Input::Object { object, is_deleted: false, timeline, is_owed: false };
                self.input = (!is_baseline).then_some(input);
            }
            (_, &Message::PageEnd(ref page, version)) if page.next.is_none() => {
                self.input = Some(Input::EndOfList { version, is_baseline });
            }
            (_, &Message::Bookmark { version, ends_initial: true }) => {
                self.input = Some(Input::EndOfList { version, is_baseline });
            }
            (_, Message::Failed(Failure::Expired | Failure::TooNew)) => {
                self.excuse = Excuse::NoHistory;
            }
            // It looks as if the server had nothing more to send.
            (Purpose::Watch, Message::ClosedEarly) if flight.is_due(now) => {
                let unsent = store.after(self.cursor).iter().map(|change| change.object);
                self.hidden.extend(unsent.map(|object| (object.name, object.version)));
                self.cut_when_due = store.version;
                self.count_odd_failure(Purpose::Watch);
            }
            (Purpose::Watch, Message::Closed)
                if flight.is_due(now) && now < flight.sent_at + flight.timeout + secs(1) =>
            {
                self.odd_failures.1 = 0;
            }
            (purpose, Message::ClosedEarly) if now < flight.sent_at + secs(2) => {
                self.count_odd_failure(purpose)
            }
            (
                purpose,
                Message::Failed(
                    Failure::BadData(_) | Failure::Refused { code: 400 | 500 | 504, .. },
                ),
            ) => self.count_odd_failure(purpose),
            _ => {}
        }
    }

    fn count_odd_failure(&mut self, purpose: Purpose) {
        self.odd_failures.1 += 1;
        if self.odd_failures.1 >= 3 || purpose == Purpose::List {
            self.excuse = Excuse::NoHistory;
        }
    }

    pub(super) fn delivered(&mut self, event: &Event, store: &Store, now: Time) {
        let (id, is_deleted) = match event {
            Event::Added(id) | Event::Modified(id) => (id, false),
            Event::Deleted { id, .. } => (id, true),
            Event::ListEnded => return self.end_list(store, now),
            Event::Synced => return assert!(self.list.is_none(), "exact: synced during a list"),
            Event::ListStarted
            | Event::Reached
            | Event::Claimed
            | Event::Withdrawn
            | Event::Verified => return,
        };
        let object = self.parse(id);
        let old = self.view.get(&object.name).copied();
        let fits = match event {
            Event::Added(_) => old.is_none(),
            _ => old.is_some_and(|old| old.uid == object.uid && (is_deleted || old != object)),
        };
        let is_passed_through = self.setup.is_relay() && self.rollback.is_some()
            || self.is_replaying
                && (self.rollback.is_some() || self.was_withheld(object.name, store));
        assert!(fits || is_passed_through, "exact: {event:?} does not follow from {old:?}");

        match (event, &mut self.input) {
            (Event::Deleted { inferred: true, .. }, input) => {
                let is_proven = match input {
                    Some(Input::Object { object: new, .. }) => {
                        new.name == object.name && new.uid != object.uid
                    }
                    Some(Input::EndOfList { is_baseline: false, .. }) => {
                        !self.list.as_ref().unwrap().items.contains_key(&object.name)
                    }
                    _ => false,
                };
                assert!(is_proven, "exact: {event:?} is inferred from {input:?}");
            }
            (_, Some(Input::Object { object: sent, is_deleted: was, timeline, is_owed })) => {
                assert_eq!((object, is_deleted), (*sent, *was), "exact: not what the server sent");
                *is_owed = false;
                let place = (*timeline, object.version);
                let last = self.last.insert(object.name, place);
                assert!(last < Some(place), "exact: {event:?} comes after {last:?}");
            }
            (_, input) => panic!("exact: {event:?} is made from {input:?}"),
        }
        set(&mut self.view, object.name, (!is_deleted).then_some(object));
        self.wrong.remove(&object.name);
        self.compare(object.name, store, now);
    }

    fn end_list(&mut self, store: &Store, now: Time) {
        let Some(Input::EndOfList { mut version, is_baseline }) = self.input.take() else {
            panic!("exact: a partial list is taken as whole");
        };
        let list = self.list.take().unwrap();
        if is_baseline {
            // The consumer has the state at the version that it gave, whatever the server listed.
            self.is_replaying = Some(version) != self.start;
            version = self.start.unwrap();
            self.view = if self.setup.bend == Bend::IgnoresExact {
                store.state_at(version)
            } else {
                list.items
            };
            self.compare_all(store, now);
            for change in store.after(version).iter().filter(|change| change.withheld) {
                self.hidden.insert(change.object.name, change.object.version);
            }
        } else {
            assert_eq!(self.view, list.items, "exact: the view differs from the list");
        }
        let may_be_exact = self.setup.numeric_versions && self.setup.bend != Bend::IgnoresExact;
        if self.excuse == Excuse::Miss && self.rollback.is_none() && may_be_exact {
            self.assert_none_skipped(version, store);
        }
        self.passed_over = 0;
        let is_of_another_history =
            list.timeline != store.timeline || self.is_replaying && self.rollback.is_some();
        self.rollback = is_of_another_history.then_some(Rollback { at: now, is_evident: false });
        self.hidden.retain(|_, hidden| *hidden > version);
        (self.cursor, self.excuse, self.odd_failures.1) = (version, Excuse::None, 0);
        self.forbidden_since = None;
    }

    pub(super) fn notified(&mut self, notice: &Notice, store: &Store) {
        match notice {
            Notice::HistoryMerged { to, .. } => {
                self.passed_over = if to.is_empty() { u64::MAX } else { self.setup.parse(to) };
                let passed = store.after(self.cursor).iter().map(|change| change.object);
                for object in passed.take_while(|object| object.version <= self.passed_over) {
                    self.hidden.entry(object.name).or_insert(object.version);
                }
            }
            Notice::CacheMiss(id) => {
                let is_real =
                    self.rollback.is_some() || self.hidden.contains_key(&self.parse(id).name);
                // Limit: where no watch closes, a stalled one looks like one that has lost events.
                let is_real =
                    is_real || self.setup.bend == Bend::IgnoresTimeout && !self.wrong.is_empty();
                assert!(is_real, "exact: a false cache miss of {id:?}");
                self.excuse = self.excuse.max(Excuse::Miss);
            }
            Notice::RolledBack { .. } => {
                let is_real = self.rollback.is_some() || self.setup.bend == Bend::LowProbeVersions;
                assert!(is_real, "exact: a false {notice:?}");
                self.excuse = Excuse::NoHistory;
            }
            _ => {}
        }
    }

    pub(super) fn ended(&self, ending: Ending, is_synced: bool, has_watched: bool, now: Time) {
        let is_right = match ending {
            Ending::Fatal(_, Failure::Refused { code: 403, .. }) => {
                let has_lasted = self.forbidden_since.is_some_and(|since| now >= since + secs(3));
                (!is_synced || !has_watched)
                    && (has_lasted || self.setup.settings.retry_limit.is_some())
            }
            Ending::Fatal(_, Failure::Refused { code: 405, .. }) => !has_watched,
            Ending::Fatal(_, Failure::Refused { code: 404, .. }) if self.setup.is_relay() => true,
            Ending::Fatal(..) => !is_synced,
            Ending::VersionGone if self.excuse == Excuse::Miss => self.setup.audits_relay,
            Ending::VersionGone => {
                self.excuse == Excuse::NoHistory
                    && (self.setup.is_relay() || !is_synced || self.is_replaying)
            }
            Ending::RetryLimit { .. } => self.setup.settings.retry_limit.is_some(),
            Ending::StaleTooLong => self.setup.settings.give_up_after.is_some(),
        };
        assert!(is_right, "converges: the watch ends with {ending:?}");
    }

    pub(super) fn handled(&mut self, has_proof: bool) {
        self.is_replaying &= !has_proof;
        let input = self.input.take();
        let is_dropped =
            matches!(input, Some(Input::Object { is_owed: true, .. } | Input::EndOfList { .. }));
        assert!(!is_dropped, "exact: {input:?} is dropped");
    }

    fn assert_none_skipped(&self, up_to: u64, store: &Store) {
        let passed = store
            .after(self.cursor.max(self.passed_over))
            .iter()
            .take_while(|it| it.object.version <= up_to);
        for change in passed {
            assert!(change.withheld, "exact: {change:?} is skipped");
        }
    }

    fn compare(&mut self, name: Name, store: &Store, now: Time) {
        if self.view.get(&name) == store.objects.get(&name) {
            self.wrong.remove(&name);
        } else {
            self.wrong.entry(name).or_insert(now);
        }
    }

    fn compare_all(&mut self, store: &Store, now: Time) {
        self.wrong.clear();
        (0..=self.setup.names).for_each(|name| self.compare(name, store, now));
    }

    fn parse(&self, id: &Identity) -> Object {
        let version = self.setup.parse(id.version());
        Object { name: id.name().parse().unwrap(), uid: id.uid().parse().unwrap(), version }
    }
}
