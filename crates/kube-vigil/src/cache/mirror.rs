//! The objects as one consumer has taken them, from one watch after another.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::{
    Event, Object, ObjectKey, Watch,
    engine::{Delivery, WatchSpec},
    object::Packer,
};

/// What a consumer has taken of a watch, compressed as in a [`Cache`](crate::Cache).
///
/// A cache runs ahead of a slow reader, and merges its events. A mirror moves only when an event is
/// [applied](Self::apply), so it is always exactly at that event, and a slow consumer slows the watch
/// down. Its reads check no age: ask the watch for its health.
///
/// ```no_run
/// # use k8s_openapi::api::core::v1::Pod;
/// # async fn example(pods: kube_vigil::Query<Pod>) -> kube_vigil::Result<()> {
/// let mut mirror = kube_vigil::Mirror::default();
/// let mut watch = pods.watch_for(&mut mirror);
/// while let Some(event) = watch.next().await {
///     let event = mirror.apply(event?);
///     println!("{event:?}, which leaves {} pods", mirror.objects().len());
/// }
/// # Ok(()) }
/// ```
#[derive(derive_more::Debug)]
#[debug("Mirror(len: {})", objects.len())]
pub struct Mirror<K> {
    objects: BTreeMap<ObjectKey, Object<K>>,
    packer: Packer,
    /// The server and the id of the last watch. Its versions mean nothing elsewhere.
    source: (String, String),
    /// How many events of that watch have been applied.
    applied: u64,
    positions: Arc<Mutex<Positions>>,
}

/// Where a watch could resume after so many of its events, in order. It has no version during a list.
type Positions = VecDeque<(u64, Option<String>)>;

impl<K> Default for Mirror<K> {
    fn default() -> Self {
        let (objects, packer, source, positions) = Default::default();
        Self { objects, packer, source, applied: 0, positions }
    }
}

impl<K> Mirror<K> {
    /// Takes in the next event of its latest watch. It gives the event back with the object's old
    /// state, or with the last state of one that a list lacks.
    pub fn apply(&mut self, event: Event<K>) -> Event<K> {
        self.applied += 1;
        self.forget_passed_positions();
        match event {
            Event::Added { object } => Event::Added { object: self.insert(&object).0 },
            Event::Modified { object, .. } => {
                let (object, old) = self.insert(&object);
                Event::Modified { object, old }
            }
            Event::Deleted { id, last, inferred } => {
                let old = self.objects.remove(&id.key());
                Event::Deleted { id, last: last.or(old), inferred }
            }
            other => other,
        }
    }

    /// One object.
    pub fn find(&self, key: &ObjectKey) -> Option<&Object<K>> {
        self.objects.get(key)
    }

    /// All objects, by namespace and name.
    pub fn objects(&self) -> impl ExactSizeIterator<Item = &Object<K>> {
        self.objects.values()
    }

    /// The resourceVersion up to which it has every change. There is none in the middle of a list.
    pub fn version(&self) -> Option<String> {
        let positions = self.positions.lock();
        positions.iter().take_while(|(events, _)| *events <= self.applied).last()?.1.clone()
    }

    fn insert(&mut self, object: &Object<K>) -> (Object<K>, Option<Object<K>>) {
        let object = self.packer.pack_object(object);
        let old = self.objects.insert(object.key(), object.clone());
        if let Some(retired) = self.packer.retire_dictionary(self.objects.len()) {
            for held in self.objects.values_mut() {
                *held = self.packer.repack(held, &retired).unwrap_or_else(|| held.clone());
            }
        }
        (object, old)
    }

    fn forget_passed_positions(&self) {
        let mut positions = self.positions.lock();
        while positions.get(1).is_some_and(|(events, _)| *events <= self.applied) {
            positions.pop_front();
        }
    }
}

impl<K: 'static> Mirror<K> {
    pub(crate) fn watch(&mut self, spec: &WatchSpec) -> Watch<K> {
        let engine = spec.engine().map(|mut engine| {
            let source = (spec.client.server().to_owned(), engine.monitor().id().to_owned());
            let version = self.version().filter(|_| source == self.source);
            if version.is_some() || !self.objects.is_empty() {
                let known = self.objects().map(|object| object.id().0.clone()).collect();
                engine.restore(known, version.clone(), None);
            }
            (self.source, self.applied) = (source, 0);
            self.positions = Arc::new(Mutex::new([(0, version)].into()));
            engine
        });
        let (positions, mut events) = (self.positions.clone(), 0);
        Watch::start_observed(engine, move |delivery| {
            let version = match *delivery {
                Delivery::Change(_) | Delivery::Synced => return events += 1,
                Delivery::Reached(version) => Some(version.to_owned()),
                Delivery::ListStarted | Delivery::RolledBack => None,
                _ => return,
            };
            let mut positions = positions.lock();
            positions.pop_back_if(|(before, _)| *before == events);
            positions.push_back((events, version));
        })
    }
}
