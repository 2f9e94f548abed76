//! A watch as a stream of events.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_core::Stream;

use crate::{
    Object, ObjectId, Result,
    engine::{Change, Delivery, Health, Monitor, Notices, Verb, WatchSpec},
    object::Incoming,
    queue::Queue,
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
        /// Its previous state. Only a cache's subscribers get it: a plain watch keeps no bodies.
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
#[must_use = "dropping a watch closes it"]
pub struct Watch<K>(Queue<Event<K>>);

impl<K: 'static> Watch<K> {
    pub(crate) fn start(spec: &WatchSpec) -> Self {
        Self(Queue::start(spec.engine(), |delivery| {
            let event = Event::from_delivery(delivery)?;
            let size = event.object().map_or(0, Object::size);
            Some((event, size))
        }))
    }
}

impl<K> Watch<K> {
    /// The next event, or `None` after the end. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Event<K>>> {
        futures_util::StreamExt::next(self).await
    }

    /// The next event if one is waiting, which lets a consumer work in batches.
    pub fn next_ready(&mut self) -> Option<Result<Event<K>>> {
        self.0.next_ready()
    }

    /// A handle on this watch for other tasks.
    pub fn monitor(&self) -> Monitor {
        self.0.monitor().clone()
    }

    /// See [`Monitor::id`].
    pub fn id(&self) -> &str {
        self.0.monitor().id()
    }

    /// See [`Monitor::health`].
    pub fn health(&self) -> Health {
        self.0.monitor().health()
    }

    /// See [`Monitor::notices`].
    pub fn notices(&self) -> Notices {
        self.0.monitor().notices()
    }

    /// Stops the watch, and drops the events that have not been taken.
    pub fn close(&self) {
        self.0.monitor().close();
    }
}

impl<K> Stream for Watch<K> {
    type Item = Result<Event<K>>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next(cx)
    }
}

impl<K> fmt::Debug for Watch<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Watch").field(self.0.monitor()).finish()
    }
}

impl<K> Event<K> {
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
        self.id().iter().fold(&mut event, |event, id| event.field(id)).finish()
    }
}
