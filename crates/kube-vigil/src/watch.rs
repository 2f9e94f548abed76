//! A watch as a stream of events.

use std::{
    fmt,
    hash::Hash,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_core::Stream;

use crate::{
    Object, ObjectId, Result,
    engine::{Change, Delivery, Engine, Health, Monitor, Notices, Verb, WatchSpec},
    object::Incoming,
    queue::{ChangeFilter, Queue},
};

/// A change to the view. Per object, events come in order and none comes twice.
#[non_exhaustive]
pub enum Event<K> {
    /// The object is new to the view.
    #[non_exhaustive]
    Added {
        /// Its state.
        object: Object<K>,
    },
    /// The object changed. Changes made while history was unavailable arrive merged into one.
    #[non_exhaustive]
    Modified {
        /// Its new state.
        object: Object<K>,
        /// Its previous state. Only a cache or a mirror has it: a plain watch keeps no bodies.
        old: Option<Object<K>>,
    },
    /// The object left the view: it was deleted, or it no longer matches the selectors.
    #[non_exhaustive]
    Deleted {
        /// Which object.
        id: ObjectId,
        /// Its last state, if one is known.
        last: Option<Object<K>>,
        /// The server sent no such event. A list showed that the object is gone, or was replaced.
        inferred: bool,
    },
    /// The initial state is complete. It comes once.
    Synced,
    /// Nothing changed: a cache's subscriber asked to [see each object
    /// again](crate::Subscription::resync_every) from time to time.
    #[non_exhaustive]
    Resynced {
        /// Its state.
        object: Object<K>,
    },
}

/// A running watch. It yields events until it is closed or gives up, and an error is always its
/// last item. A consumer that does not keep up slows the watch down and loses nothing. Dropping it
/// closes it.
#[derive(derive_more::Debug)]
#[must_use = "dropping a watch closes it"]
#[debug("Watch({:?})", queue.monitor())]
pub struct Watch<K> {
    queue: Queue<Event<K>>,
    filter: Option<ChangeFilter<K>>,
}

impl<K: 'static> Watch<K> {
    pub(crate) fn start(spec: &WatchSpec) -> Self {
        Self::start_observed(spec.engine(), |_| ())
    }

    /// `observe` sees each delivery, on the watch's task.
    pub(crate) fn start_observed(
        engine: Result<Engine>,
        mut observe: impl FnMut(&Delivery<'_>) + Send + 'static,
    ) -> Self {
        let queue = Queue::start(engine, move |delivery| {
            observe(&delivery);
            let event = Event::from_delivery(delivery)?;
            let size = event.object().map_or(0, Object::size);
            Some((event, size))
        });
        Self { queue, filter: None }
    }
}

impl<K> Watch<K> {
    /// The next event, or `None` after the end. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Event<K>>> {
        futures_util::StreamExt::next(self).await
    }

    /// The next event if one is waiting, which lets a consumer work in batches.
    pub fn next_ready(&mut self) -> Option<Result<Event<K>>> {
        loop {
            let item = self.queue.next_ready()?;
            if self.passes(&item) {
                return Some(item);
            }
        }
    }

    /// Skips a modification that leaves the value of `part` as it was. It keeps a hash of that
    /// value for each object.
    pub fn when_changed<T: Hash>(
        mut self,
        part: impl Fn(&Object<K>) -> T + Send + Sync + 'static,
    ) -> Self {
        self.filter = Some(ChangeFilter::new(part));
        self
    }

    fn passes(&mut self, item: &Result<Event<K>>) -> bool {
        let (Some(filter), Ok(event)) = (&mut self.filter, item) else { return true };
        let Some((verb, id)) = event.verb().zip(event.id()) else { return true };
        filter.passes(verb, id, event.object())
    }

    /// A handle on this watch for other tasks.
    pub fn monitor(&self) -> Monitor {
        self.queue.monitor().clone()
    }

    /// See [`Monitor::id`].
    pub fn id(&self) -> &str {
        self.queue.monitor().id()
    }

    /// See [`Monitor::health`].
    pub fn health(&self) -> Health {
        self.queue.monitor().health()
    }

    /// See [`Monitor::notices`].
    pub fn notices(&self) -> Notices {
        self.queue.monitor().notices()
    }

    /// Stops the watch, and drops the events that have not been taken.
    pub fn close(&self) {
        self.queue.monitor().close();
    }
}

impl<K> Stream for Watch<K> {
    type Item = Result<Event<K>>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            let item = ready!(self.queue.poll_next(cx));
            if item.as_ref().is_none_or(|item| self.passes(item)) {
                return Poll::Ready(item);
            }
        }
    }
}

impl<K> Event<K> {
    /// What happened to the object. `Synced` and `Resynced` tell of no change.
    pub fn verb(&self) -> Option<Verb> {
        match *self {
            Self::Added { .. } => Some(Verb::Added),
            Self::Modified { .. } => Some(Verb::Modified),
            Self::Deleted { inferred, .. } => Some(Verb::Deleted { inferred }),
            Self::Synced | Self::Resynced { .. } => None,
        }
    }

    /// Which object the event is about.
    pub fn id(&self) -> Option<&ObjectId> {
        match self {
            Self::Deleted { id, .. } => Some(id),
            _ => self.object().map(Object::id),
        }
    }

    /// The object's newest known state, also after a deletion.
    pub fn object(&self) -> Option<&Object<K>> {
        match self {
            Self::Added { object } | Self::Modified { object, .. } | Self::Resynced { object } => {
                Some(object)
            }
            Self::Deleted { last, .. } => last.as_ref(),
            Self::Synced => None,
        }
    }

    pub(crate) fn from_delivery(delivery: Delivery<'_>) -> Option<Self> {
        match delivery {
            Delivery::Change(change) => Some(Self::from_change(change.map(Incoming::to_object))),
            Delivery::Synced => Some(Self::Synced),
            _ => None,
        }
    }

    pub(crate) fn from_change(Change { verb, id, body }: Change<Object<K>>) -> Self {
        match (verb, body) {
            (Verb::Added, Some(object)) => Self::Added { object },
            (Verb::Modified, Some(object)) => Self::Modified { object, old: None },
            (verb, last) => {
                let inferred = verb == Verb::Deleted { inferred: true };
                Self::Deleted { id: ObjectId(id), last, inferred }
            }
        }
    }
}

impl<K> Clone for Event<K> {
    fn clone(&self) -> Self {
        match self {
            Self::Added { object } => Self::Added { object: object.clone() },
            Self::Modified { object, old } => {
                Self::Modified { object: object.clone(), old: old.clone() }
            }
            Self::Deleted { id, last, inferred } => {
                Self::Deleted { id: id.clone(), last: last.clone(), inferred: *inferred }
            }
            Self::Synced => Self::Synced,
            Self::Resynced { object } => Self::Resynced { object: object.clone() },
        }
    }
}

impl<K> fmt::Debug for Event<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut event = f.debug_tuple(match self {
            Self::Added { .. } => "Added",
            Self::Modified { .. } => "Modified",
            Self::Deleted { inferred: false, .. } => "Deleted",
            Self::Deleted { .. } => "Deleted (inferred)",
            Self::Synced => "Synced",
            Self::Resynced { .. } => "Resynced",
        });
        if let Some(id) = self.id() {
            event.field(id);
        }
        event.finish()
    }
}
