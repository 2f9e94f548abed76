//! Takes a watch's deliveries into the store: transformed, compressed and indexed.

use std::{
    collections::BTreeMap,
    sync::Arc,
    task::{Context, Poll},
};

use kube_vigil_proto::{Basis, Encoding, Scanned};

use super::{
    Store,
    bygones::Bygones,
    contents::{Entry, key},
    part::Part,
    reclaim::Reclaimer,
};
use crate::{
    Error, Monitor, Object, ObjectId, Result,
    engine::{Change, Delivery, Sink, Verb},
    object::{Incoming, Packer},
    queue::merged,
};

type Transform = Box<dyn Fn(&[u8]) -> Result<Vec<u8>> + Send + Sync>;
type Indexer<K> = Box<dyn Fn(&Object<K>) -> Vec<String> + Send + Sync>;

/// What is done to each object on its way in.
pub(super) struct Pipeline<K> {
    pub(super) drop_managed_fields: bool,
    pub(super) transforms: Vec<Transform>,
    pub(super) indexers: Vec<Indexer<K>>,
    pub(super) keep_decoded: bool,
}

impl<K> Default for Pipeline<K> {
    fn default() -> Self {
        Self {
            drop_managed_fields: false,
            transforms: Vec::new(),
            indexers: Vec::new(),
            keep_decoded: false,
        }
    }
}

/// A cache's sink.
pub(super) struct Ingest<K> {
    store: Arc<Store<K>>,
    preparer: Preparer<K>,
    reclaimer: Reclaimer,
    /// By namespace, as the store's parts are.
    lanes: BTreeMap<String, Lane<K>>,
}

/// The changes of one watch, on their way into the store.
struct Lane<K> {
    part: Arc<Part>,
    /// During a list, the differences that it has found so far.
    staged: Option<Vec<Change<Entry<K>>>>,
    bygones: Bygones<Entry<K>>,
}

struct Preparer<K> {
    pipeline: Pipeline<K>,
    packer: Packer,
}

impl<K> Preparer<K> {
    fn object(&mut self, incoming: Incoming<'_>) -> Object<K> {
        let mut edited = None;
        if self.pipeline.drop_managed_fields {
            let encoding = incoming.scanned.encoding;
            edited = incoming.scanned.without_managed_fields().map(|bytes| (encoding, bytes));
        }
        for transform in &self.pipeline.transforms {
            let scanned = rescan(&edited);
            let scanned = scanned.as_ref().unwrap_or(incoming.scanned);
            let json = Incoming { scanned, ..incoming }.json().into_owned();
            match transform(&json) {
                Ok(json) => edited = Some((Encoding::default(), json)),
                Err(error) => tracing::warn!(
                    "{} is cached untransformed: {error}",
                    ObjectId(incoming.id.clone())
                ),
            }
        }
        let edited = rescan(&edited);
        self.packer
            .pack(Incoming { scanned: edited.as_ref().unwrap_or(incoming.scanned), ..incoming })
    }

    fn entry(&mut self, incoming: Incoming<'_>) -> Entry<K> {
        let object = self.object(incoming);
        let mut filed_under = Vec::new();
        for (index, keys_of) in self.pipeline.indexers.iter().enumerate() {
            filed_under.extend(keys_of(&object).into_iter().map(|key| (index, key)));
        }
        filed_under.sort_unstable();
        filed_under.dedup();
        Entry { object, filed_under: filed_under.into() }
    }

    fn prepare(&mut self, change: Change<Incoming<'_>>) -> Change<Entry<K>> {
        match change.verb {
            Verb::Deleted { .. } => {
                change.map(|last| Entry { object: self.object(last), filed_under: Box::default() })
            }
            _ => change.map(|incoming| self.entry(incoming)),
        }
    }
}

impl<K> Ingest<K> {
    pub(super) fn new(store: Arc<Store<K>>, pipeline: Pipeline<K>) -> Self {
        let preparer = Preparer { packer: Packer::new(pipeline.keep_decoded), pipeline };
        Self { store, preparer, reclaimer: Reclaimer::default(), lanes: BTreeMap::new() }
    }

    fn release_a_dictionary(&mut self) {
        let (objects, packer) = (self.store.contents.read().len(), &mut self.preparer.packer);
        let Some(retired) = packer.retire_dictionary(objects) else { return };
        let all: Vec<_> = self.store.contents.read().objects().cloned().collect();
        for object in all.iter().filter_map(|object| packer.repack(object, &retired)) {
            let mut contents = self.store.contents.write();
            if let Some(entry) = contents.remove(key(&object)) {
                contents.put(Entry { object, ..entry });
            }
        }
    }
}

impl<K> Lane<K> {
    fn take(&mut self, delivery: Delivery<'_>, preparer: &mut Preparer<K>, store: &Store<K>) {
        let part = &*self.part;
        match delivery {
            Delivery::Change(change) => {
                let change = preparer.prepare(change);
                if let Some(staged) = &mut self.staged {
                    staged.push(change);
                } else if self.bygones.push(change) {
                    store.note_gap();
                }
                self.release(store);
            }
            Delivery::ListStarted => {
                store.contents.write().forget_versions(part);
                // A list that keeps starting over must not pile up states.
                self.staged = Some(self.staged.take().map_or_else(|| self.bygones.reset(), merged));
            }
            Delivery::ListEnded => {
                let staged = self.staged.take().unwrap_or_default();
                store.apply(&mut store.contents.write(), part, staged);
                // Nobody can have read a namespace that has just joined.
                if !part.monitor.is_member() || part.monitor.is_underway() {
                    store.note_gap();
                }
            }
            Delivery::Reached(version) => {
                self.bygones.reached(version);
                self.release(store);
                version.clone_into(&mut self.part.position.lock().streamed);
            }
            Delivery::Claimed { version, basis, .. } => {
                self.bygones.reached(version);
                self.release(store);
                if basis == Some(Basis::Audit) {
                    self.bygones.audited(version);
                }
                version.clone_into(&mut self.part.position.lock().proven);
            }
            Delivery::Synced
            | Delivery::Verified
            | Delivery::Bookmark(_)
            | Delivery::RolledBack
            | Delivery::Warnings(_) => {}
        }
    }

    fn release(&mut self, store: &Store<K>) {
        if let Some(changes) = self.bygones.release() {
            store.apply(&mut store.contents.write(), &self.part, changes);
        }
    }
}

impl<K: 'static> Sink for Ingest<K> {
    /// A query with one watch has one lane.
    fn deliver(&mut self, delivery: Delivery<'_>) {
        if let Some(lane) = self.lanes.values_mut().next() {
            lane.take(delivery, &mut self.preparer, &self.store);
        }
    }

    fn deliver_from(&mut self, namespace: &str, delivery: Delivery<'_>) {
        if let Some(lane) = self.lanes.get_mut(namespace) {
            lane.take(delivery, &mut self.preparer, &self.store);
        }
    }

    fn join(&mut self, namespace: &str, watch: &Monitor) {
        let part = Arc::new(Part::new(watch.clone()));
        self.store.contents.write().parts.insert(namespace.into(), part.clone());
        self.lanes
            .insert(namespace.into(), Lane { part, staged: None, bygones: Bygones::default() });
    }

    fn leave(&mut self, namespace: &str) {
        let Some(Lane { part, staged, .. }) = self.lanes.remove(namespace) else { return };
        let deletions = merged(staged.unwrap_or_default());
        let mut contents = self.store.contents.write();
        contents.parts.remove(namespace);
        self.store.apply(&mut contents, &part, deletions);
    }

    fn flush(&mut self) {
        self.store.wake_subscribers();
        let is_listing = |lane: &Lane<K>| lane.staged.as_ref().is_some_and(|it| !it.is_empty());
        if !self.lanes.values().any(is_listing) {
            self.release_a_dictionary();
        }
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let bytes = self.store.contents.read().bytes;
        self.reclaimer.poll(bytes, cx);
        Poll::Ready(())
    }

    fn end(&mut self, error: Option<Error>) {
        self.store.finish(error);
    }
}

fn rescan(edited: &Option<(Encoding, Vec<u8>)>) -> Option<Scanned<'_>> {
    let (encoding, bytes) = edited.as_ref()?;
    encoding.scan(bytes).ok()
}
