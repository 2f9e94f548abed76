//! What a cache's watches write, and its readers and subscribers share.

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock};

use super::{
    backlog::Backlog,
    contents::{Contents, Entry},
    part::Part,
};
use crate::{
    ApiKind, Client, Error, ErrorKind, Event, Monitor, Object, ObjectId, State,
    engine::{Change, Verb},
    selection::{Selection, namespaces::Namespaces},
};

/// Where a cache's objects come from.
#[cfg_attr(not(feature = "reconcile"), expect(dead_code))]
pub(crate) struct Origin {
    pub(crate) client: Client,
    pub(crate) kind: ApiKind,
    /// How they are chosen, if there are several.
    pub(crate) namespaces: Option<Namespaces>,
    /// False if objects lack fields that the server has, or were edited on their way in.
    pub(crate) is_verbatim: bool,
}

/// `contents` is locked before a part or `subscribers`, and that before a backlog.
pub(super) struct Store<K> {
    pub(super) origin: Arc<Origin>,
    pub(super) selection: Selection,
    pub(super) contents: RwLock<Contents<K>>,
    pub(super) index_names: Vec<String>,
    pub(super) monitor: Monitor,
    subscribers: Mutex<Vec<Weak<Mutex<Backlog<K>>>>>,
    /// How the watch ended. A close has no error.
    pub(super) end: OnceLock<Option<Error>>,
}

impl<K> Store<K> {
    pub(super) fn new(
        origin: Origin,
        selection: Selection,
        monitor: Monitor,
        index_names: Vec<String>,
    ) -> Self {
        let contents = RwLock::new(Contents::new(index_names.len()));
        Self {
            origin: origin.into(),
            contents,
            selection,
            index_names,
            monitor,
            subscribers: Mutex::default(),
            end: OnceLock::new(),
        }
    }

    /// Readers see all of the changes or none. Subscribers get them under the same lock, so that
    /// a new one's first state and its first change meet with no gap.
    pub(super) fn apply(
        &self,
        contents: &mut Contents<K>,
        part: &Part,
        changes: impl IntoIterator<Item = Change<Entry<K>>>,
    ) {
        let subscribers = self.subscribers.lock();
        for Change { verb, id, body } in changes {
            part.unseen.lock().saw(&id, matches!(verb, Verb::Deleted { .. }));
            let event = match (verb, body) {
                (Verb::Added | Verb::Modified, Some(entry)) => {
                    let object = entry.object.clone();
                    contents.note_change(object.id());
                    match contents.put(entry) {
                        Some(old) => Event::Modified { object, old: Some(old.object) },
                        None => Event::Added { object },
                    }
                }
                (verb, last) => {
                    let (id, inferred) = (ObjectId(id), verb == Verb::Deleted { inferred: true });
                    // An inferred deletion has the version of an earlier write.
                    if !inferred {
                        contents.note_change(&id);
                    }
                    let Some(old) = contents.remove(id.0.key()) else { continue };
                    let last = if inferred { old } else { last.unwrap_or(old) }.object;
                    Event::Deleted { id, inferred, last: Some(last) }
                }
            };
            for backlog in subscribers.iter().filter_map(Weak::upgrade) {
                backlog.lock().push(event.clone());
            }
        }
    }

    pub(super) fn parts(&self) -> Vec<Arc<Part>> {
        self.contents.read().parts.values().cloned().collect()
    }

    /// The objects as they are, and a backlog that gets every change to them.
    pub(super) fn subscribe(&self) -> (Vec<Object<K>>, Arc<Mutex<Backlog<K>>>) {
        let contents = self.contents.read();
        let backlog = Arc::default();
        let mut subscribers = self.subscribers.lock();
        subscribers.retain(|backlog| backlog.strong_count() > 0);
        subscribers.push(Arc::downgrade(&backlog));
        (contents.objects().cloned().collect(), backlog)
    }

    /// A list shows where objects have arrived, and not what they went through.
    pub(super) fn note_gap(&self) {
        for backlog in self.subscribers.lock().iter().filter_map(Weak::upgrade) {
            backlog.lock().has_gap = true;
        }
    }

    pub(super) fn wake_subscribers(&self) {
        self.subscribers
            .lock()
            .retain(|backlog| backlog.upgrade().map(|backlog| backlog.lock().wake()).is_some());
    }

    /// A close has no error.
    pub(super) fn finish(&self, error: Option<Error>) {
        if self.end.set(error).is_ok() {
            if self.monitor.state() != State::Ended {
                self.monitor.close();
            }
            self.wake_subscribers();
        }
    }

    pub(super) fn why_ended(&self) -> Error {
        let first = self.end.get().cloned().flatten();
        // A watch shows its end a moment before its sink hears of it.
        let health = self.monitor.health();
        first
            .or(health.last_error.filter(|_| health.state == State::Ended))
            .unwrap_or_else(|| Error::new(ErrorKind::Closed, "the cache was closed"))
    }
}
