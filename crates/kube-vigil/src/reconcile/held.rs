//! The calls that wait for their own namespace, while those of the other namespaces go on.

use std::{collections::HashMap, sync::Arc};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use kube_vigil_proto::Time;

use crate::{
    Cache, Monitor, ObjectKey, cache::Origin, clock::Instant, queue::Started, writes::OwnWrites,
};

/// A key whose turn has come, with the time since which it waits. It takes up no worker.
pub(super) type Waiting = (Time, Started<ObjectKey>);

/// A cache of any kind that the reconciler was given.
#[derive(Clone)]
pub(super) struct NamedCache {
    pub(super) monitor: Monitor,
    origin: Arc<Origin>,
    writes: Arc<dyn OwnWrites>,
}

impl NamedCache {
    pub(super) fn new<K: 'static>(cache: &Cache<K>) -> Self {
        let (monitor, origin) = (cache.monitor().clone(), cache.origin().clone());
        Self { monitor, origin, writes: cache.own_writes() }
    }

    /// If it chooses its namespaces as `objects` does, and has yet to agree on this one: the end of that.
    fn lags_behind(&self, objects: &Self, namespace: &str) -> Option<BoxFuture<'static, ()>> {
        let lags = |ours: &Monitor, theirs: &Monitor, namespace: &str| {
            theirs.has_member(namespace) && !ours.has_member(namespace)
        };
        if self.origin.namespaces != objects.origin.namespaces
            || !lags(&self.monitor, &objects.monitor, namespace)
        {
            return None;
        }
        let (ours, theirs, name) =
            (self.monitor.clone(), objects.monitor.clone(), namespace.to_owned());
        Some(async move { drop(ours.until(|_| !lags(&ours, &theirs, &name)).await) }.boxed())
    }
}

pub(super) struct HeldCalls {
    objects: NamedCache,
    /// With that of the objects.
    caches: Vec<NamedCache>,
    by_namespace: HashMap<String, Vec<Waiting>>,
    releases: FuturesUnordered<BoxFuture<'static, String>>,
}

impl HeldCalls {
    pub(super) fn new(objects: NamedCache, caches: Vec<NamedCache>) -> Self {
        Self { objects, caches, by_namespace: HashMap::new(), releases: FuturesUnordered::new() }
    }

    /// Gives the call back if it may start, and keeps it otherwise.
    pub(super) fn pass(
        &mut self,
        call: Started<ObjectKey>,
        term_began_at: Option<Instant>,
        now: Time,
    ) -> Option<Started<ObjectKey>> {
        let Some(namespace) = call.key.namespace() else { return Some(call) };
        let hold_of = |cache: &NamedCache| {
            let behind = cache.lags_behind(&self.objects, namespace);
            behind.or_else(|| cache.writes.holds_back(namespace, term_began_at))
        };
        let Some(end_of_hold) = self.caches.iter().find_map(hold_of) else { return Some(call) };
        let namespace = namespace.to_owned();
        let held = self.by_namespace.entry(namespace.clone()).or_default();
        if held.is_empty() {
            self.releases.push(end_of_hold.map(|()| namespace).boxed());
        }
        held.push((now, call));
        None
    }

    /// The calls of a namespace that may be fit now. Each must [pass](Self::pass) again. There are
    /// none if no call is held. It is safe to cancel.
    pub(super) async fn released(&mut self) -> Option<Vec<Waiting>> {
        let namespace = self.releases.next().await?;
        self.by_namespace.remove(&namespace)
    }

    pub(super) fn len(&self) -> usize {
        self.by_namespace.values().map(Vec::len).sum()
    }
}
