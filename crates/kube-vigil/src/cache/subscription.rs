//! One reader of a cache's changes.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_core::Stream;
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep};

use super::{Cache, backlog::Backlog, contents::key};
use crate::{Event, Object, Result};

/// The state of a [`Cache`], then its changes. An error, which ended the cache, is the last item.
///
/// A subscriber holds up neither the cache nor other subscribers. Once it is a second or 4 MiB
/// behind, its waiting events are merged per object: a re-created object is still deleted and then
/// added, and one that came and went unseen is left out.
#[derive(derive_more::Debug)]
#[must_use = "a subscription does nothing unless it is read"]
#[debug("Subscription({cache:?}, lag: {:?})", self.lag())]
pub struct Subscription<K> {
    cache: Cache<K>,
    /// The first state, or a resync. It goes before the backlog.
    snapshot: std::vec::IntoIter<Object<K>>,
    synced: bool,
    /// `Synced` waits until each of several namespaces has synced.
    awaits_namespaces: bool,
    /// When that was first seen to be so. `Synced` follows the events from before then.
    all_synced_at: Option<Instant>,
    backlog: Arc<Mutex<Backlog<K>>>,
    resync_period: Option<Duration>,
    next_resync: Option<Pin<Box<Sleep>>>,
    ended: bool,
}

impl<K> Subscription<K> {
    pub(super) fn new(cache: Cache<K>) -> Self {
        // This comes first, so that the objects are at least those that it speaks of.
        let awaits_namespaces = cache.monitor().has_members() && !cache.monitor().is_synced();
        let (objects, backlog) = cache.store().subscribe();
        let snapshot = objects.into_iter();
        Self {
            awaits_namespaces,
            all_synced_at: None,
            cache,
            snapshot,
            synced: false,
            backlog,
            resync_period: None,
            next_resync: None,
            ended: false,
        }
    }

    /// Also yields each unchanged object as [`Event::Resynced`] at this interval, from memory.
    pub fn resync_every(mut self, period: Duration) -> Self {
        self.resync_period = Some(period.max(Duration::from_millis(1)));
        self
    }

    /// The next event, or `None` after the cache has ended. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Event<K>>> {
        futures_util::StreamExt::next(self).await
    }

    /// How long the oldest change that this subscriber has not taken has waited.
    pub fn lag(&self) -> Duration {
        self.backlog.lock().lag()
    }

    /// Has `Synced` follow the objects that the cache has now, though it may lack namespaces.
    #[cfg(feature = "reconcile")]
    pub(crate) fn synced_as_it_is(mut self) -> Self {
        self.awaits_namespaces = false;
        self
    }

    /// Whether states were skipped since the last call. A reader of the cache may have seen them.
    #[cfg(feature = "reconcile")]
    pub(crate) fn take_gap(&mut self) -> bool {
        std::mem::take(&mut self.backlog.lock().has_gap)
    }

    /// The period counts from the end of the last resync, so resyncs cannot crowd out changes.
    fn is_resync_due(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(period) = self.resync_period else { return false };
        let timer = self.next_resync.get_or_insert_with(|| Box::pin(tokio::time::sleep(period)));
        let is_due = timer.as_mut().poll(cx).is_ready();
        if is_due {
            self.next_resync = None;
        }
        is_due
    }

    /// An object with an event waiting is left out: the subscriber does not have that state yet.
    fn start_resync(&mut self) {
        let contents = self.cache.store().contents.read();
        let backlog = self.backlog.lock();
        let waiting = backlog.waiting();
        let unchanged = contents.objects().filter(|object| !waiting.contains(&key(object)));
        self.snapshot = unchanged.cloned().collect::<Vec<_>>().into_iter();
    }
}

impl<K> Stream for Subscription<K> {
    type Item = Result<Event<K>>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = &mut *self;
        if this.ended || matches!(this.cache.store().end.get(), Some(None)) {
            return Poll::Ready(None);
        }
        while this.synced && this.snapshot.len() == 0 && this.is_resync_due(cx) {
            this.start_resync();
        }
        if let Some(object) = this.snapshot.next() {
            let event =
                if this.synced { Event::Resynced { object } } else { Event::Added { object } };
            return Poll::Ready(Some(Ok(event)));
        }
        this.snapshot = Default::default();
        if !std::mem::replace(&mut this.synced, true) && !this.awaits_namespaces {
            return Poll::Ready(Some(Ok(Event::Synced)));
        }
        let mut backlog = this.backlog.lock();
        // The backlog is locked, so it has all the objects of a namespace that has synced.
        if this.awaits_namespaces
            && (this.all_synced_at.is_some() || this.cache.monitor().is_synced())
        {
            let synced_at = *this.all_synced_at.get_or_insert_with(Instant::now);
            if backlog.oldest_since().is_none_or(|since| since > synced_at) {
                this.awaits_namespaces = false;
                return Poll::Ready(Some(Ok(Event::Synced)));
            }
        }
        if let Some(event) = backlog.pop() {
            return Poll::Ready(Some(Ok(event)));
        }
        let Some(end) = this.cache.store().end.get() else {
            backlog.reader = Some(cx.waker().clone());
            return Poll::Pending;
        };
        this.ended = true;
        Poll::Ready(end.clone().map(Err))
    }
}
