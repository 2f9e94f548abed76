//! Takes a watch's deliveries into the store: transformed, compressed and indexed.

use std::{
    collections::BTreeMap,
    sync::Arc,
    task::{Context, Poll},
};

use kube_vigil_proto::scan_object;
use parking_lot::Mutex;

use super::{
    Store,
    contents::{Entry, key},
    reclaim::Reclaimer,
    store::Change,
};
use crate::{
    Error, Object, ObjectId, Result,
    engine::{Delivery, Sink},
    object::{Incoming, Packer},
};

type Transform = Box<dyn Fn(&[u8]) -> Result<Vec<u8>> + Send + Sync>;
type Indexer<K> = Box<dyn Fn(&Object<K>) -> Vec<String> + Send + Sync>;

/// What is done to each object on its way in.
pub(super) struct Recipe<K> {
    pub(super) drop_managed_fields: bool,
    pub(super) transforms: Vec<Transform>,
    pub(super) indexers: Vec<Indexer<K>>,
    pub(super) keep_decoded: bool,
}

impl<K> Default for Recipe<K> {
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
    recipe: Recipe<K>,
    packer: Mutex<Packer>,
    reclaimer: Mutex<Reclaimer>,
}

/// The sink of one watch.
pub(super) struct Feed<K> {
    ingest: Arc<Ingest<K>>,
    number: usize,
    /// The differences that a list has found so far.
    staged: Option<Vec<Change<K>>>,
}

impl<K> Ingest<K> {
    pub(super) fn new(store: Arc<Store<K>>, recipe: Recipe<K>) -> Arc<Self> {
        let packer = Mutex::new(Packer::new(recipe.keep_decoded));
        Arc::new(Self { store, recipe, packer, reclaimer: Mutex::default() })
    }

    pub(super) fn feed(self: &Arc<Self>, number: usize) -> Feed<K> {
        Feed { ingest: self.clone(), number, staged: None }
    }

    fn object(&self, incoming: Incoming<'_>) -> Object<K> {
        let mut edited = None;
        if self.recipe.drop_managed_fields {
            edited = incoming.scanned.without_managed_fields();
        }
        for transform in &self.recipe.transforms {
            let json = edited.as_deref().unwrap_or(incoming.scanned.json);
            let typed = scan_object(json)
                .map(|scanned| Incoming { scanned: &scanned, ..incoming }.json().into_owned());
            match transform(typed.as_deref().unwrap_or(json)) {
                Ok(json) => edited = Some(json),
                Err(error) => tracing::warn!(
                    "{} is cached untransformed: {error}",
                    ObjectId(incoming.id.clone())
                ),
            }
        }
        let edited = edited.as_deref().and_then(|json| scan_object(json).ok());
        self.packer
            .lock()
            .pack(Incoming { scanned: edited.as_ref().unwrap_or(incoming.scanned), ..incoming })
    }

    fn entry(&self, incoming: Incoming<'_>) -> Entry<K> {
        let object = self.object(incoming);
        let mut filed_under = Vec::new();
        for (index, keys_of) in self.recipe.indexers.iter().enumerate() {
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
        let change = match delivery {
            Delivery::Added(incoming) | Delivery::Modified(incoming) => {
                Change::Put(ingest.entry(incoming))
            }
            Delivery::Deleted { id, last } => Change::Remove {
                id: ObjectId(id.clone()),
                last: last.map(|incoming| ingest.object(incoming)),
            },
            Delivery::ListStarted => {
                ingest.store.contents.write().forget_versions(*number);
                *staged = Some(staged.take().map(without_superseded).unwrap_or_default());
                return;
            }
            Delivery::ListEnded => return ingest.store.apply(staged.take().unwrap_or_default()),
            Delivery::Reached(version) => {
                return version
                    .clone_into(&mut ingest.store.contents.write().positions[*number].streamed);
            }
            Delivery::Claimed { version, .. } => {
                return version
                    .clone_into(&mut ingest.store.contents.write().positions[*number].proven);
            }
            Delivery::Synced
            | Delivery::Verified
            | Delivery::Bookmark(_)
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

/// A list that keeps starting over must not pile up states. Each object keeps its first removal,
/// which may be that of the stored one, and its last change.
fn without_superseded<K>(changes: Vec<Change<K>>) -> Vec<Change<K>> {
    let mut kept = BTreeMap::<_, [Option<Change<K>>; 2]>::new();
    for change in changes {
        let id = match &change {
            Change::Put(entry) => entry.object.id(),
            Change::Remove { id, .. } => id,
        };
        let [removal, put] =
            kept.entry((id.0.namespace().to_owned(), id.name().to_owned())).or_default();
        *put = None;
        match change {
            Change::Put(_) => *put = Some(change),
            Change::Remove { .. } => drop(removal.get_or_insert(change)),
        }
    }
    kept.into_values().flatten().flatten().collect()
}
