//! Turns the events of caches into the keys to reconcile.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    task::{Poll, ready},
    time::Duration,
};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};

use super::held::NamedCache;
use crate::{
    ApiKind, Cache, Error, ErrorKind, Event, Object, ObjectKey, Subscription,
    cache::noting_refusals, kind::group_of, queue::Aborted, writes::Caches,
};

pub(super) type Predicate<T> = Box<dyn Fn(&Object<T>, &Object<T>) -> bool + Send + Sync>;
pub(super) type Triggers = BoxStream<'static, Trigger>;

pub(super) enum Trigger {
    Changed(Vec<ObjectKey>),
    /// An object of the reconciled kind, from the first list or a resync.
    Listed(ObjectKey),
    /// Such an object has gone from the cache, in this state.
    Deleted {
        last: Object<()>,
        inferred: bool,
    },
    /// States were skipped, so any object may have been affected.
    Everything,
    Ended(Error),
}

/// A cache that calls read, or a stream from outside.
pub(super) struct TriggerSource {
    pub(super) cache: Option<NamedCache>,
    /// All caches of the client that this one came from.
    pub(super) caches: Option<Arc<Caches>>,
    /// A subscription would collect events from its start, so it is made when the reconciler runs.
    pub(super) open: Box<dyn FnOnce() -> Triggers + Send>,
}

impl TriggerSource {
    /// The objects that are reconciled.
    pub(super) fn primary<K: 'static>(
        objects: &Cache<K>,
        resync: Duration,
        matters: impl Fn(&Object<K>, &Object<K>) -> bool + Send + 'static,
    ) -> Self {
        let trigger_of = move |event, is_synced: bool| match event {
            Event::Added { object } if is_synced => Some(Trigger::Changed(vec![object.key()])),
            Event::Added { object } | Event::Resynced { object } => {
                Some(Trigger::Listed(object.key()))
            }
            Event::Modified { object, old } => old
                .is_none_or(|old| matters(&old, &object))
                .then(|| Trigger::Changed(vec![object.key()])),
            Event::Deleted { last, inferred, .. } => {
                last.map(|last| Trigger::Deleted { last: last.untyped(), inferred })
            }
            Event::Synced => None,
        };
        Self::of(objects, move |cache| {
            translate(cache.subscribe().resync_every(resync), trigger_of)
        })
    }

    pub(super) fn related<T: 'static>(
        others: &Cache<T>,
        matters: impl Fn(&Object<T>, &Object<T>) -> bool + Send + 'static,
        keys_of: impl Fn(&Object<T>) -> Vec<ObjectKey> + Send + 'static,
    ) -> Self {
        let trigger_of = move |event, is_synced: bool| {
            let states = match event {
                // At the start every object is reconciled anyway.
                _ if !is_synced => return None,
                Event::Added { object } => [Some(object), None],
                Event::Modified { object, old }
                    if old.as_ref().is_none_or(|old| matters(old, &object)) =>
                {
                    [Some(object), old]
                }
                Event::Deleted { last, .. } => [last, None],
                _ => return None,
            };
            Some(Trigger::Changed(states.iter().flatten().flat_map(&keys_of).collect()))
        };
        Self::of(others, move |cache| translate(cache.subscribe(), trigger_of))
    }

    pub(super) fn silent<T: 'static>(others: &Cache<T>) -> Self {
        Self::of(others, |cache| {
            let all = translate(cache.subscribe(), |_, _| None);
            all.filter(|trigger| std::future::ready(matches!(trigger, Trigger::Ended(_)))).boxed()
        })
    }

    pub(super) fn outside(triggers: Triggers) -> Self {
        Self { cache: None, caches: None, open: Box::new(|| triggers) }
    }

    fn of<T: 'static>(
        cache: &Cache<T>,
        open: impl FnOnce(Cache<T>) -> Triggers + Send + 'static,
    ) -> Self {
        let cache = cache.clone();
        Self {
            cache: Some(NamedCache::new(&cache)),
            caches: Some(Caches::tracking(&cache.origin().client)),
            open: Box::new(move || open(cache)),
        }
    }
}

/// The keys of a child's owners of this kind, at any API version.
pub(super) fn owners_of<T>(child: &Object<T>, kind: &ApiKind) -> Vec<ObjectKey> {
    let namespace = if kind.is_namespaced() { child.namespace().unwrap_or_default() } else { "" };
    let owners = child.owners().into_iter().filter(|owner| {
        let group = group_of(&owner.api_version);
        (group, &*owner.kind) == (kind.group(), kind.kind())
    });
    owners.map(|owner| ObjectKey::new(namespace, &owner.name)).collect()
}

/// `trigger_of` is also told whether the first state is complete. It runs the user's closures.
fn translate<T: 'static>(
    events: Subscription<T>,
    trigger_of: impl Fn(Event<T>, bool) -> Option<Trigger> + Send + 'static,
) -> Triggers {
    let (mut events, mut is_synced, mut has_ended) = (events.synced_as_it_is(), false, false);
    let triggers = stream::poll_fn(move |cx| {
        while !has_ended {
            if events.take_gap() {
                return Poll::Ready(Some(Trigger::Everything));
            }
            let closed = || Err(Error::new(ErrorKind::Closed, "a reconciler's cache was closed"));
            let trigger = match ready!(events.poll_next_unpin(cx)).unwrap_or_else(closed) {
                Ok(event) => {
                    is_synced |= matches!(event, Event::Synced);
                    let (trigger, was_refused) = noting_refusals(|| {
                        catch_unwind(AssertUnwindSafe(|| trigger_of(event, is_synced)))
                    });
                    // Without that read, the closure could not tell which objects are affected.
                    if was_refused {
                        return Poll::Ready(Some(Trigger::Everything));
                    }
                    trigger.unwrap_or_else(|panic| {
                        let aborted = Aborted::panicked(&*panic);
                        tracing::error!(
                            "a predicate or mapper {aborted}, so every object is reconciled"
                        );
                        Some(Trigger::Everything)
                    })
                }
                Err(error) => {
                    has_ended = true;
                    Some(Trigger::Ended(error))
                }
            };
            if trigger.is_some() {
                return Poll::Ready(trigger);
            }
        }
        Poll::Ready(None)
    });
    triggers.boxed()
}
