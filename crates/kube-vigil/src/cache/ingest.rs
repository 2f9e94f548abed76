//! Takes a watch's deliveries into the store: transformed, compressed and indexed.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use kube_vigil_proto::{Encoding, Scanned};
use parking_lot::Mutex;

use super::{
    Store,
    contents::{Entry, key},
    reclaim::Reclaimer,
};
use crate::{
    Error, Object, ObjectId, Result,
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

/// Shared by the watches of all namespaces, which then share a dictionary too.
pub(super) struct Ingest<K> {
    store: Arc<Store<K>>,
    pipeline: Pipeline<K>,
    packer: Mutex<Packer>,
    reclaimer: Mutex<Reclaimer>,
}

/// The sink of one watch.
pub(super) struct Feed<K> {
    ingest: Arc<Ingest<K>>,
    number: usize,
    /// The differences that a list has found so far.
    staged: Option<Vec<Change<Entry<K>>>>,
}

impl<K> Ingest<K> {
    pub(super) fn new(store: Arc<Store<K>>, pipeline: Pipeline<K>) -> Arc<Self> {
        let packer = Mutex::new(Packer::new(pipeline.keep_decoded));
        Arc::new(Self { store, pipeline, packer, reclaimer: Mutex::default() })
    }

    pub(super) fn feed(self: &Arc<Self>, number: usize) -> Feed<K> {
        Feed { ingest: self.clone(), number, staged: None }
    }

    fn object(&self, incoming: Incoming<'_>) -> Object<K> {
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
            .lock()
            .pack(Incoming { scanned: edited.as_ref().unwrap_or(incoming.scanned), ..incoming })
    }

    fn entry(&self, incoming: Incoming<'_>) -> Entry<K> {
        let object = self.object(incoming);
        let mut filed_under = Vec::new();
        for (index, keys_of) in self.pipeline.indexers.iter().enumerate() {
            filed_under.extend(keys_of(&object).into_iter().map(|key| (index, key)));
        }
        filed_under.sort_unstable();
        filed_under.dedup();
        Entry { object, filed_under: filed_under.into() }
    }

    fn release_a_dictionary(&self) {
        let objects = self.store.contents.read().len();
        let mut packer = self.packer.lock();
        let Some(retired) = packer.retire_dictionary(objects) else { return };
        let all: Vec<_> = self.store.contents.read().objects().cloned().collect();
        for object in all.iter().filter_map(|object| packer.repack(object, &retired)) {
            let mut contents = self.store.contents.write();
            // Another namespace's watch may have moved on meanwhile.
            if contents.get(key(&object)).is_some_and(|current| current.id() == object.id())
                && let Some(entry) = contents.remove(key(&object))
            {
                contents.put(Entry { object, ..entry });
            }
        }
    }
}

impl<K: 'static> Sink for Feed<K> {
    fn deliver(&mut self, delivery: Delivery<'_>) {
        let Self { ingest, number, staged } = self;
        let contents = &ingest.store.contents;
        let change = match delivery {
            Delivery::Change(change @ Change { verb: Verb::Deleted { .. }, .. }) => change
                .map(|last| Entry { object: ingest.object(last), filed_under: Box::default() }),
            Delivery::Change(change) => change.map(|incoming| ingest.entry(incoming)),
            Delivery::ListStarted => {
                contents.write().forget_versions(*number);
                *staged = Some(staged.take().map(merged).unwrap_or_default());
                return;
            }
            Delivery::ListEnded => {
                ingest.store.apply(staged.take().unwrap_or_default());
                return ingest.store.note_gap();
            }
            Delivery::Reached(version) => {
                return version.clone_into(&mut contents.write().positions[*number].streamed);
            }
            Delivery::Claimed { version, .. } => {
                return version.clone_into(&mut contents.write().positions[*number].proven);
            }
            Delivery::Synced
            | Delivery::Verified
            | Delivery::Bookmark(_)
            | Delivery::RolledBack
            | Delivery::Warnings(_) => return,
        };
        match staged {
            Some(staged) => staged.push(change),
            None => ingest.store.apply([change]),
        }
    }

    fn flush(&mut self) {
        self.ingest.store.wake_subscribers();
        if self.staged.is_none() {
            self.ingest.release_a_dictionary();
        }
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let bytes = self.ingest.store.contents.read().bytes;
        self.ingest.reclaimer.lock().poll(bytes, cx);
        Poll::Ready(())
    }

    fn end(&mut self, error: Option<Error>) {
        self.ingest.store.finish(error);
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
