//! A watch as the stream and the store that a kube-rs `Controller` takes.

use std::{
    collections::{HashMap, VecDeque},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::{Stream, StreamExt};
use kube::Resource;
use kube_runtime::{
    reflector::{ObjectRef, Store, store::Writer},
    watcher,
};
use serde::de::DeserializeOwned;

use crate::{Event, Monitor, Object, ObjectId, ObjectKey, Query, Watch};

/// Starts to watch, and gives the two arguments of `Controller::for_stream`.
///
/// ```no_run
/// use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
/// use kube::runtime::Controller;
/// use kube_vigil::interop::kube5::{controller_source, trigger_source};
///
/// # fn example(k8s: kube_vigil::Client) {
/// let (deployments, store) = controller_source(&k8s.kind::<Deployment>());
/// let (settings, _) = trigger_source(&k8s.kind::<ConfigMap>());
/// let controller = Controller::for_stream(deployments, store).owns_stream(settings);
/// # }
/// ```
pub fn controller_source<K>(query: &Query<K>) -> (Reflector<K>, Store<K>)
where
    K: Resource<DynamicType = ()> + Clone + 'static,
{
    let mut query = query.clone();
    if query.watch_spec().options.from_version.is_some() {
        query = query.misused("a store needs the whole state, so it cannot start from a version");
    }
    let writer = Writer::default();
    let store = writer.as_reader();
    let reflector = Reflector {
        watch: query.watch(),
        writer: Some(writer),
        initial: Some(HashMap::new()),
        unread: VecDeque::new(),
        yields_deleted: false,
    };
    (reflector, store)
}

/// Like [`controller_source`], for `owns_stream` and `watches_stream`: the stream also yields the
/// last state of each deleted object, so that its owner is reconciled.
pub fn trigger_source<K>(query: &Query<K>) -> (Reflector<K>, Store<K>)
where
    K: Resource<DynamicType = ()> + Clone + 'static,
{
    let (reflector, store) = controller_source(query);
    (Reflector { yields_deleted: true, ..reflector }, store)
}

/// Yields each object that has changed, and keeps a kube-rs `Store` current while it is read.
///
/// The watch recovers from faults by itself. An error says why it ended, and is the last item. An
/// object that does not fit `K` is logged as an error, and counts as deleted until it fits again.
///
/// An error that retrying cannot mend ends it before the first sync, where kube's watcher would try
/// for ever. A `Controller` runs on without a trigger that has ended, so look at each stream's
/// monitor. After a relist, only the objects that changed are yielded.
#[derive(derive_more::Debug)]
#[must_use = "the store is filled only while this is read"]
#[debug("Reflector({watch:?})")]
pub struct Reflector<K: Resource<DynamicType = ()> + Clone + 'static> {
    watch: Watch<K>,
    /// Dropped at the end, which tells whoever waits for the store that it will not be ready.
    writer: Option<Writer<K>>,
    /// The state before the first sync. kube's store takes no deletion until then.
    initial: Option<HashMap<ObjectKey, Object<K>>>,
    unread: VecDeque<Arc<K>>,
    yields_deleted: bool,
}

impl<K: Resource<DynamicType = ()> + Clone + 'static> Reflector<K> {
    /// The health of the watch. A `Controller` does not look at it, and so works on when the store
    /// is stale: check it in the reconciler.
    pub fn monitor(&self) -> Monitor {
        self.watch.monitor()
    }
}

impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + 'static> Reflector<K> {
    fn take(&mut self, event: Event<K>) {
        let Some(writer) = &mut self.writer else { return };
        match (event, &mut self.initial) {
            (Event::Synced, initial) => {
                writer.apply_watcher_event(&watcher::Event::Init);
                let objects = initial.take().into_iter().flat_map(HashMap::into_values);
                for object in objects.filter_map(|object| decode(&object)) {
                    writer.apply_watcher_event(&watcher::Event::InitApply(object));
                }
                writer.apply_watcher_event(&watcher::Event::InitDone);
                self.unread.extend(writer.as_reader().state());
            }
            (Event::Deleted { id, .. }, Some(initial)) => drop(initial.remove(&id.key())),
            (event, Some(initial)) => {
                initial.extend(event.object().map(|it| (it.key(), it.clone())))
            }
            (Event::Deleted { id, last, .. }, None) => {
                self.remove(&id, last.as_ref().and_then(decode))
            }
            (
                Event::Added { object }
                | Event::Modified { object, .. }
                | Event::Resynced { object },
                None,
            ) => {
                let Some(decoded) = decode(&object) else { return self.remove(object.id(), None) };
                writer.apply_watcher_event(&watcher::Event::Apply(decoded.clone()));
                self.unread.push_back(Arc::new(decoded));
            }
        }
    }

    /// A deletion that a relist found has no last state, so the store's stands in.
    fn remove(&mut self, id: &ObjectId, last: Option<K>) {
        let Some(writer) = &mut self.writer else { return };
        let mut reference = ObjectRef::<K>::new(id.name());
        reference.namespace = id.namespace().map(Into::into);
        let Some(stored) = writer.as_reader().get(&reference) else { return };
        writer.apply_watcher_event(&watcher::Event::Delete(K::clone(&stored)));
        if self.yields_deleted {
            self.unread.push_back(last.map_or(stored, Arc::new));
        }
    }
}

fn decode<K: DeserializeOwned>(object: &Object<K>) -> Option<K> {
    object.decode().inspect_err(|error| tracing::error!("left out of the store: {error}")).ok()
}

impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + 'static> Stream for Reflector<K> {
    type Item = watcher::Result<K>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        loop {
            if let Some(object) = this.unread.pop_front() {
                return Poll::Ready(Some(Ok(Arc::unwrap_or_clone(object))));
            }
            match ready!(this.watch.poll_next_unpin(cx)) {
                Some(Ok(event)) => this.take(event),
                end => {
                    this.writer = None;
                    let cause = end.and_then(Result::err).map(|it| kube::Error::Service(it.into()));
                    return Poll::Ready(cause.map(watcher::Error::WatchFailed).map(Err));
                }
            }
        }
    }
}

impl<K: Resource<DynamicType = ()> + Clone + 'static> Unpin for Reflector<K> {}
