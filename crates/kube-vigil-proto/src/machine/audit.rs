//! Compares what was delivered with a list of metadata, while the stream runs on.
//!
//! A difference is at first only a suspect, because its event may be on the way. Only our position
//! convicts: it is a miss once the stream has passed the list's version.
//!
//! A current server answers a consistent list from the very cache that feeds the stream, so the two
//! agree even about an event that the cache has lost. A list at an exact version may reach etcd.

use std::{collections::BTreeMap, time::Duration};

use super::{lists::Pages, outbox::Outbox, view::View};
use crate::{
    Failure, Identity, Input, Pager, Request, RequestId, Time, freshness::Moment, version,
};

/// How far a healthy watch cache may lag behind a consistent read.
const SETTLE: Duration = Duration::from_millis(2500);
/// Where versions have no order, a stream that is never idle shows nothing by itself. After this
/// many brief ones have closed on time, a suspect's event is no longer on the way.
const BUSY_CLOSES: u32 = 5;

type NamespacedName = (String, String);

pub(super) struct Audit {
    purpose: Purpose,
    stage: Stage,
    started_at: Time,
    /// The list is current as of then.
    as_of: Moment,
    position_at_start: String,
    suspects: BTreeMap<NamespacedName, Suspect>,
    /// The last event of each object that changed before the list had ended.
    changes: BTreeMap<NamespacedName, Identity>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Routine,
    /// It stands in for a round that has proven nothing.
    Proof,
    /// A caller waits for it. It may come from the watch cache, so it replaces no routine audit.
    Shortcut,
    /// It lists at our own version, to learn what a consumer has that began there.
    Baseline,
}

enum Stage {
    Starting,
    /// Learns the server's version, and how much it would scan.
    Counting {
        page: Pages,
        items: u64,
    },
    Listing {
        pages: Pages,
        is_exact: bool,
    },
    /// Waits for the stream to explain the suspects.
    Settling {
        version: String,
        since: Time,
        closes: u32,
    },
}

/// An object that differs: as it is listed, or as we have it if it is not.
struct Suspect {
    id: Identity,
    is_listed: bool,
}

/// A step of the audit has ended.
pub(super) enum Progress {
    /// With the version to list at, unless only a list of the current state will do.
    Counted {
        version: Option<String>,
        objects: Option<u64>,
    },
    Listed,
    /// The server is at this version, which is lower than ours was.
    RolledBack {
        ours: String,
        server: String,
    },
    Failed(Failure),
}

fn key_of(id: &Identity) -> NamespacedName {
    (id.namespace().to_owned(), id.name().to_owned())
}

impl Audit {
    /// Call [`Self::count`] or [`Self::list`] next.
    pub(super) fn new(purpose: Purpose, as_of: Moment, view: &View, now: Time) -> Self {
        let position_at_start = view.position().unwrap_or_default().to_owned();
        let (stage, suspects, changes) = (Stage::Starting, BTreeMap::new(), BTreeMap::new());
        Self { purpose, stage, started_at: now, as_of, position_at_start, suspects, changes }
    }

    pub(super) fn count(&mut self, out: &mut Outbox, now: Time) {
        self.stage = Stage::Counting { page: Pages::single(Request::Count, out, now), items: 0 };
    }

    pub(super) fn list(&mut self, pager: Pager, view: &mut View, out: &mut Outbox, now: Time) {
        view.start_comparison();
        let is_exact = matches!(pager.request(), Request::List { exact: Some(_), .. });
        self.stage = Stage::Listing { pages: Pages::start(pager, out, now), is_exact };
    }

    pub(super) fn handle(
        &mut self,
        input: Input<'_>,
        view: &mut View,
        out: &mut Outbox,
        now: Time,
    ) -> Option<Progress> {
        self.pages_mut()?.hear(now);
        match (&mut self.stage, input) {
            (Stage::Counting { items, .. }, Input::Item(_)) => *items += 1,
            (Stage::Counting { items, .. }, Input::PageEnded(page)) => {
                let rest = if page.next.is_some() { page.remaining } else { Some(0) };
                let objects = rest.map(|rest| rest.saturating_add(*items));
                let version = match self.purpose {
                    Purpose::Baseline => Some(self.position_at_start.clone()),
                    // A lower version is a rollback, which the current state will confirm.
                    _ if version::precedes(&page.version, &self.position_at_start) => None,
                    _ => Some(page.version.clone()),
                };
                return Some(Progress::Counted { version, objects });
            }
            // A role may be limited to what the selectors match.
            (Stage::Counting { .. }, Input::Failed(failure)) if failure.is_permanent() => {
                return Some(Progress::Counted { version: None, objects: None });
            }
            (_, Input::Failed(failure)) => return Some(Progress::Failed(failure)),
            (Stage::Listing { .. }, Input::Item(id)) => self.compare(id, view),
            (Stage::Listing { pages, .. }, input) => match pages.turn(&input, out) {
                Ok(version) => return Some(self.end_list(version?, view, now)),
                Err(bad) => return Some(Progress::Failed(Failure::BadData(bad))),
            },
            _ => {}
        }
        None
    }

    fn compare(&mut self, id: Identity, view: &mut View) {
        let is_unchanged = version::is_ordered(id.version()) && view.is_from_before_the_start(&id);
        if is_unchanged && !self.changes.contains_key(&key_of(&id)) {
            view.adopt(id);
        } else if !view.compare(&id) {
            self.suspects.insert(key_of(&id), Suspect { id, is_listed: true });
        }
    }

    fn end_list(&mut self, listed: String, view: &View, now: Time) -> Progress {
        if version::precedes(&listed, &self.position_at_start) {
            return Progress::RolledBack { ours: self.position_at_start.clone(), server: listed };
        }
        for id in view.unlisted() {
            let unlisted = || Suspect { id: id.clone(), is_listed: false };
            self.suspects.entry(key_of(id)).or_insert_with(unlisted);
        }
        self.stage = Stage::Settling { version: listed, since: now, closes: 0 };
        for id in std::mem::take(&mut self.changes).into_values() {
            self.acquit_if_explained(&id, view);
        }
        Progress::Listed
    }

    /// The view has just taken this event.
    pub(super) fn note_event(&mut self, id: &Identity, view: &View) {
        match self.settling() {
            None => drop(self.changes.insert(key_of(id), id.clone())),
            Some((listed, _)) => {
                // One that came and went before the list is a suspect until it has gone.
                if version::precedes(id.version(), listed) && view.get(id) == Some(id) {
                    let unlisted = Suspect { id: id.clone(), is_listed: false };
                    self.suspects.entry(key_of(id)).or_insert(unlisted);
                }
                self.acquit_if_explained(id, view);
            }
        }
    }

    fn acquit_if_explained(&mut self, id: &Identity, view: &View) {
        let (key, Some((listed, _))) = (key_of(id), self.settling()) else { return };
        let agrees = |suspect: &Suspect| view.get(id) == suspect.is_listed.then_some(&suspect.id);
        // A deletion may bear its object's last version.
        let is_later = |suspect: &Suspect| {
            !version::has_reached(listed, id.version())
                || view.get(id).is_none() && suspect.id == *id
        };
        if self.suspects.get(&key).is_some_and(|suspect| agrees(suspect) || is_later(suspect)) {
            self.suspects.remove(&key);
        }
    }

    /// A stream closed on time. Tells whether it has had its chance to explain the suspects.
    pub(super) fn note_close(&mut self, was_idle: bool, closed_at: Time) -> bool {
        let Stage::Settling { version, since, closes } = &mut self.stage else { return false };
        *closes += 1;
        let has_shown_all = was_idle || !version::is_ordered(version) && *closes >= BUSY_CLOSES;
        has_shown_all && closed_at >= *since + SETTLE
    }

    /// The stream broke off, so its silence until now meant nothing.
    pub(super) fn restart_settling(&mut self, now: Time) {
        if let Stage::Settling { since, closes, .. } = &mut self.stage {
            (*since, *closes) = (now, 0);
        }
    }

    /// What the stream has not mentioned, the consumer had from the start.
    pub(super) fn adopt_unseen(&mut self, view: &mut View) {
        self.suspects.retain(|_, suspect| {
            let is_unseen = suspect.is_listed && view.is_from_before_the_start(&suspect.id);
            if is_unseen {
                view.adopt(suspect.id.clone());
            }
            !is_unseen
        });
    }

    pub(super) fn cancel(&mut self, evict: bool, out: &mut Outbox) {
        if let Some(pages) = self.pages_mut() {
            pages.cancel(evict, out);
        }
    }

    pub(super) fn excuse(&mut self, pause: Duration) {
        self.started_at += pause;
        if let Some(pages) = self.pages_mut() {
            pages.excuse(pause);
        } else if let Stage::Settling { since, .. } = &mut self.stage {
            *since += pause;
        }
    }

    pub(super) fn pages(&self) -> Option<&Pages> {
        match &self.stage {
            Stage::Counting { page: pages, .. } | Stage::Listing { pages, .. } => Some(pages),
            Stage::Starting | Stage::Settling { .. } => None,
        }
    }

    fn pages_mut(&mut self) -> Option<&mut Pages> {
        match &mut self.stage {
            Stage::Counting { page: pages, .. } | Stage::Listing { pages, .. } => Some(pages),
            Stage::Starting | Stage::Settling { .. } => None,
        }
    }

    pub(super) fn request(&self) -> Option<RequestId> {
        self.pages().map(Pages::request)
    }

    pub(super) fn is_exact(&self) -> bool {
        matches!(self.stage, Stage::Listing { is_exact: true, .. })
    }

    /// The list's version, and since when it waits for the stream.
    pub(super) fn settling(&self) -> Option<(&str, Time)> {
        match &self.stage {
            Stage::Settling { version, since, .. } => Some((version, *since)),
            _ => None,
        }
    }

    pub(super) fn suspects(&self) -> impl ExactSizeIterator<Item = &Identity> {
        self.suspects.values().map(|suspect| &suspect.id)
    }

    pub(super) fn is_shortcut(&self) -> bool {
        self.purpose == Purpose::Shortcut
    }

    pub(super) fn started_at(&self) -> Time {
        self.started_at
    }

    /// A list at our own version is current as of no known time.
    pub(super) fn as_of(&self) -> Option<Moment> {
        (self.purpose != Purpose::Baseline).then_some(self.as_of)
    }

    /// As of when it is about to prove the view current, so that no further round is needed.
    pub(super) fn will_prove(&self) -> Option<Time> {
        (self.purpose == Purpose::Proof && self.pages().is_some()).then_some(self.as_of.at)
    }
}
