//! Events come in order and once, nothing is skipped or made up, and a list leaves the view equal.

use std::collections::BTreeMap;

use kube_vigil_proto::{Ending, Event, EventType, Failure, Identity, Notice, Start, Time};

use super::{Flight, Purpose};
use crate::sim::{
    Setup,
    cluster::Message,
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
    /// The server hid all changes up to here behind an early close that looked on time.
    passed_over: u64,
    /// No list has followed a rollback. It is evident while the server's version is below ours.
    rollback: Option<Evident>,
    list: Option<List>,
    excuse: Excuse,
    /// Failures since the last list that could stick to a version.
    odd_failures: u32,
    input: Option<Input>,
}

type Evident = bool;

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
        self.setup.is_relay() && self.rollback == Some(false)
    }

    pub(super) fn needs_audit(&self, name: Name) -> bool {
        self.rollback == Some(false) || self.hidden.contains_key(&name)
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
        self.list = None;
        self.compare_all(store, now);
    }

    pub(super) fn written(&mut self, change: &Change, store: &Store) {
        if change.is_hidden() {
            self.hidden.insert(change.object.name, change.object.version);
        }
        self.compare(change.object.name, store, change.at);
    }

    pub(super) fn rolled_back(&mut self, is_evident: bool, store: &Store, now: Time) {
        self.rollback = Some(is_evident && self.rollback.is_none());
        self.hidden.retain(|_, version| *version <= store.version);
        self.passed_over = 0;
        self.compare_all(store, now);
    }

    pub(super) fn sent(&mut self, flight: Flight, store: &Store) {
        use Purpose::{Baseline, List as Paged, StreamingList};
        if matches!(flight.purpose, Paged | Baseline | StreamingList) && !flight.is_further_page {
            assert_ne!(self.excuse, Excuse::None, "exact: a relist where resuming would do");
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
        match (flight.purpose, message) {
            (Purpose::Audit | Purpose::Check, _) => {}
            (Purpose::Watch, &Message::Change(kind, object)) => {
                let is_sound = self.rollback.is_none();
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
            (_, Message::PageEnd(page)) if page.next.is_none() => {
                let version = self.setup.parse(&page.version);
                self.input = Some(Input::EndOfList { version, is_baseline });
            }
            (_, &Message::Bookmark { version, ends_initial: true }) => {
                self.input = Some(Input::EndOfList { version, is_baseline });
            }
            (_, Message::Failed(Failure::Expired | Failure::TooNew)) => {
                self.excuse = Excuse::NoHistory;
            }
            // It looks as if the server had nothing more to send.
            (_, Message::ClosedEarly) if flight.is_due(now) => {
                let unsent = store.after(self.cursor).iter().map(|change| change.object);
                self.hidden.extend(unsent.map(|object| (object.name, object.version)));
                self.passed_over = store.version;
                // So close to its time, a client may take it either way.
                if now < flight.sent_at + flight.timeout {
                    self.count_odd_failure(Purpose::Watch);
                }
            }
            (
                purpose,
                Message::ClosedEarly
                | Message::Failed(Failure::BadData(_) | Failure::Refused { code: 400 | 500, .. }),
            ) => self.count_odd_failure(purpose),
            _ => {}
        }
    }

    fn count_odd_failure(&mut self, purpose: Purpose) {
        self.odd_failures += 1;
        if self.odd_failures >= 3 || purpose == Purpose::List {
            self.excuse = Excuse::NoHistory;
        }
    }

    pub(super) fn delivered(&mut self, event: &Event, store: &Store, now: Time) {
        let (id, is_deleted) = match event {
            Event::Added(id) | Event::Modified(id) => (id, false),
            Event::Deleted { id, .. } => (id, true),
            Event::ListEnded => return self.end_list(store, now),
            Event::Synced => return assert!(self.list.is_none(), "exact: synced during a list"),
            Event::ListStarted | Event::Reached => return,
        };
        let object = self.parse(id);
        let old = self.view.get(&object.name).copied();
        let fits = match event {
            Event::Added(_) => old.is_none(),
            _ => old.is_some_and(|old| old.uid == object.uid && (is_deleted || old != object)),
        };
        let is_passed_through = self.setup.is_relay() && self.rollback.is_some();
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
        let Some(Input::EndOfList { version, is_baseline }) = self.input.take() else {
            panic!("exact: a partial list is taken as whole");
        };
        let list = self.list.take().unwrap();
        if is_baseline {
            self.view = list.items;
            self.compare_all(store, now);
            for change in store.after(version).iter().filter(|change| change.is_hidden()) {
                self.hidden.insert(change.object.name, change.object.version);
            }
        } else {
            assert_eq!(self.view, list.items, "exact: the view differs from the list");
        }
        if self.excuse == Excuse::Miss && self.rollback.is_none() && self.setup.numeric_versions {
            self.assert_none_skipped(version, store);
        }
        self.rollback = (list.timeline != store.timeline).then_some(false);
        self.hidden.retain(|_, hidden| *hidden > version);
        (self.cursor, self.excuse, self.odd_failures) = (version, Excuse::None, 0);
    }

    pub(super) fn notified(&mut self, notice: &Notice) {
        match notice {
            Notice::CacheMiss(id) => {
                let is_real =
                    self.rollback.is_some() || self.hidden.contains_key(&self.parse(id).name);
                assert!(is_real, "exact: a false cache miss of {id:?}");
                self.excuse = self.excuse.max(Excuse::Miss);
            }
            Notice::RolledBack { .. } => {
                assert!(self.rollback.is_some(), "exact: a false {notice:?}");
                self.excuse = Excuse::NoHistory;
            }
            _ => {}
        }
    }

    pub(super) fn ended(&self, ending: Ending, is_synced: bool, watches: u64) {
        let is_right = match ending {
            Ending::Fatal(_, Failure::Refused { code: 403, .. }) if watches <= 1 => true,
            Ending::Fatal(..) => !is_synced,
            Ending::VersionGone => {
                self.excuse == Excuse::NoHistory && (self.setup.is_relay() || !is_synced)
            }
            Ending::RetryLimit { .. } => self.setup.settings.retry_limit.is_some(),
            Ending::StaleTooLong => self.setup.settings.give_up_after.is_some(),
        };
        assert!(is_right, "converges: the watch ends with {ending:?}");
    }

    pub(super) fn handled(&mut self) {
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
            assert!(change.is_hidden(), "exact: {change:?} is skipped");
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
