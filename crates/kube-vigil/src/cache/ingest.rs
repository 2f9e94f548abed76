//! Takes a watch's deliveries into the store: transformed, compressed and indexed.

use std::{
    collections::BTreeMap,
    sync::Arc,
    task::{Context, Poll},
};

use kube_vigil_proto::{Encoding, Scanned};

use super::{
    Store,
    contents::{Entry, key},
    part::Part,
    reclaim::Reclaimer,
};
use crate::{
    Error, Monitor, Object, ObjectId, Result,
    engine::{Change, Delivery, Sink, Verb},
    object::{Incoming, Packer},
    queue::MergingQueue,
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
    pipeline: Pipeline<K>,
    packer: Packer,
    reclaimer: Reclaimer,
    /// By namespace, the differences that a list has found so far.
    staged: BTreeMap<String, Vec<Change<Entry<K>>>>,
}

impl<K> Ingest<K> {
    pub(super) fn new(store: Arc<Store<K>>, pipeline: Pipeline<K>) -> Self {
        let (packer, (reclaimer, staged)) =
            (Packer::new(pipeline.keep_decoded), Default::default());
        Self { store, pipeline, packer, reclaimer, staged }
    }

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

    fn release_a_dictionary(&mut self) {
        let objects = self.store.contents.read().len();
        let Some(retired) = self.packer.retire_dictionary(objects) else { return };
        let all: Vec<_> = self.store.contents.read().objects().cloned().collect();
        for object in all.iter().filter_map(|object| self.packer.repack(object, &retired)) {
            let mut contents = self.store.contents.write();
            if let Some(entry) = contents.remove(key(&object)) {
                contents.put(Entry { object, ..entry });
            }
        }
    }

    fn take(&mut self, namespace: &str, change: Change<Incoming<'_>>) -> Option<Change<Entry<K>>> {
        let change = match change.verb {
            Verb::Deleted { .. } => {
                change.map(|last| Entry { object: self.object(last), filed_under: Box::default() })
            }
            _ => change.map(|incoming| self.entry(incoming)),
        };
        let Some(staged) = self.staged.get_mut(namespace) else { return Some(change) };
        staged.push(change);
        None
    }
}

impl<K: 'static> Sink for Ingest<K> {
    fn deliver(&mut self, delivery: Delivery<'_>) {
        let monitor = self.store.monitor.clone();
        self.deliver_from(monitor.namespace().unwrap_or_default(), delivery);
    }

    fn deliver_from(&mut self, namespace: &str, delivery: Delivery<'_>) {
        let Some(part) = self.store.contents.read().part(namespace).cloned() else { return };
        match delivery {
            Delivery::Change(change) => {
                if let Some(change) = self.take(namespace, change) {
                    self.store.apply(&mut self.store.contents.write(), &part, [change]);
                }
            }
            Delivery::ListStarted => {
                self.store.contents.write().forget_versions(&part);
                let staged = self.staged.entry(namespace.into()).or_default();
                *staged = merged(std::mem::take(staged));
            }
            Delivery::ListEnded => {
                let staged = self.staged.remove(namespace).unwrap_or_default();
                self.store.apply(&mut self.store.contents.write(), &part, staged);
                // Nobody can have read a namespace that has just joined.
                if !part.monitor.is_member() || part.monitor.is_underway() {
                    self.store.note_gap();
                }
            }
            Delivery::Reached(version) => version.clone_into(&mut part.position.lock().streamed),
            Delivery::Claimed { version, .. } => {
                version.clone_into(&mut part.position.lock().proven)
            }
            Delivery::Synced
            | Delivery::Verified
            | Delivery::Bookmark(_)
            | Delivery::RolledBack
            | Delivery::Warnings(_) => {}
        }
    }

    fn join(&mut self, namespace: &str, watch: &Monitor) {
        self.store.contents.write().parts.insert(namespace.into(), Part::new(watch.clone()).into());
    }

    fn leave(&mut self, namespace: &str) {
        let deletions = merged(self.staged.remove(namespace).unwrap_or_default());
        let mut contents = self.store.contents.write();
        if let Some(part) = contents.parts.remove(namespace) {
            self.store.apply(&mut contents, &part, deletions);
        }
    }

    fn flush(&mut self) {
        self.store.wake_subscribers();
        if self.staged.values().all(Vec::is_empty) {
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

/// A list that keeps starting over must not pile up states.
fn merged<B>(changes: Vec<Change<B>>) -> Vec<Change<B>> {
    let mut queue = MergingQueue::default();
    for change in changes {
        queue.push(&change.id.clone(), change);
    }
    std::iter::from_fn(|| queue.pop()).collect()
}
