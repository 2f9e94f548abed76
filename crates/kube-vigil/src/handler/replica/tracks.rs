//! What a standby has seen of one query: a history for its watch, or for each of several namespaces.

use std::{collections::BTreeMap, sync::Arc};

use kube_vigil_proto::version::precedes;
use parking_lot::Mutex;

use super::{
    annotation::{Annotation, Mark, Scope},
    history::History,
};
use crate::{
    Error, Monitor,
    engine::{Delivery, Sink},
};

/// The marks of namespaces that a list no longer names are kept, for a rollback.
const MOST_FOREIGN_NAMESPACES: usize = 256;

/// Clones share it.
#[derive(Clone)]
pub(super) struct Tracks {
    pub(super) monitor: Monitor,
    scope: Scope,
    /// A list names the namespaces. One that it lacks has not left: the query has changed.
    is_fixed: bool,
    /// By namespace, which is empty for a query with one watch.
    by_namespace: Arc<Mutex<BTreeMap<String, Track>>>,
}

#[derive(Clone, Default)]
pub(super) struct Track {
    /// There is none once its namespace has left.
    pub(super) watch: Option<Monitor>,
    pub(super) history: Arc<Mutex<History>>,
    is_synced: bool,
}

impl Track {
    fn new(watch: &Monitor, history: History) -> Self {
        Self { watch: Some(watch.clone()), history: Arc::new(history.into()), is_synced: false }
    }
}

impl Tracks {
    pub(super) fn new(monitor: &Monitor, scope: Scope, is_fixed: bool) -> Self {
        let tracks =
            Self { monitor: monitor.clone(), scope, is_fixed, by_namespace: Arc::default() };
        if !monitor.has_members() {
            tracks.start_with(History::new(tracks.scope.clone()));
        }
        tracks
    }

    /// For a query with one watch.
    pub(super) fn start_with(&self, history: History) -> Track {
        let track = Track::new(&self.monitor, history);
        self.by_namespace.lock().insert(String::new(), track.clone());
        track
    }

    /// Our tracks, and an empty one for each namespace that the last leader had and we never did.
    pub(super) fn with_those_that_left_unseen(
        &self,
        inherited: &Annotation,
    ) -> BTreeMap<String, Track> {
        let mut tracks = self.all();
        let whole = inherited.marks.get(self.monitor.id()).filter(|_| !self.is_fixed);
        let marks = whole.into_iter().flat_map(|whole| &whole.namespaces);
        for (namespace, _) in marks.filter(|(_, mark)| !mark.foreign) {
            tracks.entry(namespace.clone()).or_default();
        }
        tracks
    }

    fn all(&self) -> BTreeMap<String, Track> {
        self.by_namespace.lock().clone()
    }

    /// Where a new leader's watch of this namespace goes on from, if any leader has had such objects.
    pub(super) fn start_in(
        &self,
        namespace: &str,
        track: &Track,
        inherited: &Annotation,
    ) -> Option<Mark> {
        let (id, initial) = (self.monitor.id(), track.history.lock().initial_mark());
        if self.monitor.has_members() {
            inherited.start_in(id, namespace, initial)
        } else {
            inherited.start_for(id, initial)
        }
    }

    /// The mark that a term begins with.
    pub(super) fn first_mark(&self, inherited: &Annotation) -> Mark {
        let start_of = |namespace: &str, track: &Track| {
            let start = self.start_in(namespace, track, inherited);
            start.unwrap_or_else(|| track.history.lock().initial_mark())
        };
        let tracks = self.all();
        if let Some(only) = tracks.get("") {
            return start_of("", only).resumed();
        }
        let mut whole = inherited.marks.get(self.monitor.id()).cloned().unwrap_or_default();
        whole.scope = self.scope.clone();
        let mut room = MOST_FOREIGN_NAMESPACES;
        whole.namespaces.retain(|namespace, mark| {
            mark.foreign = (mark.foreign || self.is_fixed) && !tracks.contains_key(namespace);
            !mark.foreign || room.checked_sub(1).map(|left| room = left).is_some()
        });
        for (namespace, track) in tracks.iter().filter(|(_, it)| it.history.lock().has_listed()) {
            let mark =
                Mark { scope: Scope::default(), foreign: false, ..start_of(namespace, track) };
            whole.namespaces.insert(namespace.clone(), mark);
            if whole.deletions.is_empty() {
                whole.deletions = track.history.lock().version().into();
            }
        }
        whole.resumed()
    }

    /// A namespace that has left is forgotten once the leader is past it and has no mark for it.
    pub(super) fn forget_done(&self, whole: &Mark) {
        self.by_namespace.lock().retain(|namespace, track| {
            let mut history = track.history.lock();
            whole.part(namespace).inspect(|mark| history.forget_done(mark)).is_some()
                || track.watch.is_some()
                || precedes(&whole.deletions, history.version())
        });
    }
}

impl Sink for Tracks {
    fn deliver(&mut self, delivery: Delivery<'_>) {
        self.deliver_from("", delivery);
    }

    fn deliver_from(&mut self, namespace: &str, delivery: Delivery<'_>) {
        let mut tracks = self.by_namespace.lock();
        let Some(track) = tracks.get_mut(namespace) else { return };
        let mut history = track.history.lock();
        match delivery {
            Delivery::Change(change) => history.saw(change.verb, change.id),
            Delivery::ListStarted if track.is_synced => history.list_started(),
            Delivery::Reached(version) => history.reached(version),
            Delivery::Claimed { version, .. } => history.proved(version),
            Delivery::Synced => track.is_synced = true,
            _ => {}
        }
    }

    /// One that comes back keeps its history, which has the deletions of its leaving.
    fn join(&mut self, namespace: &str, watch: &Monitor) {
        let new = || Track::new(watch, History::new(self.scope.in_namespace(namespace)));
        let mut tracks = self.by_namespace.lock();
        tracks.entry(namespace.into()).or_insert_with(new).watch = Some(watch.clone());
    }

    fn leave(&mut self, namespace: &str) {
        if let Some(track) = self.by_namespace.lock().get_mut(namespace) {
            track.watch = None;
        }
    }

    fn end(&mut self, _: Option<Error>) {}
}
