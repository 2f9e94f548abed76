//! The calls that start a watch, and their options.

use std::{fmt, time::Duration};

use futures_util::FutureExt;

use super::Query;
#[cfg(feature = "cache")]
use crate::{CacheBuilder, Mirror};
use crate::{
    Event, HandlerBuilder, Result, Watch,
    engine::WatchSpec,
    object::note_partial_reads,
    wait::{IntoCondition, Wait},
};

impl<K: 'static> Query<K> {
    /// Starts to watch, on the current tokio runtime.
    ///
    /// It recovers from every fault by itself, with one exception: before the first sync, an error
    /// that retrying cannot mend ends it. Such are a bad selector, an unknown kind, 401, 403 and an
    /// untrusted certificate.
    ///
    /// ```no_run
    /// use k8s_openapi::api::core::v1::Pod;
    /// use kube_vigil::{Client, Event};
    ///
    /// # async fn example() -> kube_vigil::Result<()> {
    /// let mut watch = Client::infer().await?.kind::<Pod>().in_namespace("ci").watch();
    /// while let Some(event) = watch.next().await {
    ///     match event? {
    ///         Event::Added { object, .. } | Event::Modified { object, .. } => {
    ///             println!("{}: {:?}", object.name(), object.decode()?.status);
    ///         }
    ///         Event::Deleted { id, .. } => println!("{id} is gone"),
    ///         _ => {}
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub fn watch(&self) -> Watch<K> {
        Watch::start(&self.watch_spec())
    }

    /// Starts a watch whose events are to be [applied](Mirror::apply) to `mirror`. After an earlier
    /// one, it goes on from the last event that was applied: with every change since, or with the
    /// differences if the server has forgotten those.
    #[cfg(feature = "cache")]
    pub fn watch_for(&self, mirror: &mut Mirror<K>) -> Watch<K> {
        mirror.watch(&self.watch_spec())
    }
}

impl<K: Send + Sync + 'static> Query<K> {
    /// Watches, and calls `handler` for each event until it succeeds.
    ///
    /// Calls for one object come in order and never overlap. After an error or a panic the object
    /// is tried again with backoff, while other objects proceed. A handler that falls behind has
    /// each object's events merged; a re-create stays Deleted, then Added. [`Event::Synced`] comes
    /// when every event before it is done.
    ///
    /// ```no_run
    /// use k8s_openapi::api::core::v1::Pod;
    /// use kube_vigil::{Client, Event, FileCheckpoint};
    ///
    /// # async fn example() -> kube_vigil::Result<()> {
    /// let pods = Client::infer().await?.kind::<Pod>().in_namespace("ci");
    /// let handler = pods.watch_with(async |event: Event<Pod>| {
    ///     println!("{event:?}");
    ///     Ok::<(), std::io::Error>(())
    /// });
    /// let checkpoint = FileCheckpoint::open("pods.state").await?;
    /// handler.concurrency(8).checkpoint(checkpoint).start().await?.ended().await
    /// # }
    /// ```
    pub fn watch_with<F, E>(
        &self,
        handler: impl Fn(Event<K>) -> F + Send + Sync + 'static,
    ) -> HandlerBuilder<K>
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: fmt::Display,
    {
        HandlerBuilder::for_each([self.clone()], move |_, event| handler(event))
    }

    /// Like [`watch_with`](Self::watch_with), but each call gets all the events that wait, oldest
    /// first. The first call has the initial state and [`Event::Synced`]. Calls never overlap, and
    /// after a failure all of its events come again.
    pub fn watch_in_batches<F, E>(
        &self,
        handler: impl Fn(Vec<Event<K>>) -> F + Send + Sync + 'static,
    ) -> HandlerBuilder<K>
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: fmt::Display,
    {
        HandlerBuilder::for_batches([self.clone()], move |events| {
            handler(events.into_iter().map(|(_, event)| event).collect())
        })
    }
}

/// One handler for several queries. For several kinds, make them with
/// [`Client::dynamic`](crate::Client::dynamic). Each query has a watch and a `Synced` of its own.
impl<K: Send + Sync + 'static> HandlerBuilder<K> {
    /// Like [`Query::watch_with`]. The handler also gets the position of the event's query.
    pub fn for_each<F, E>(
        queries: impl IntoIterator<Item = Query<K>>,
        handler: impl Fn(usize, Event<K>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: fmt::Display,
    {
        let specs = queries.into_iter().map(|query| query.watch_spec()).collect();
        Self::new(specs, false, move |mut events| {
            let (query, event) = events.swap_remove(0);
            handler(query, event)
        })
    }

    /// Like [`Query::watch_in_batches`]. A call has the waiting events of all queries, each with
    /// the position of its query. It does not wait for a query that cannot be listed.
    pub fn for_batches<F, E>(
        queries: impl IntoIterator<Item = Query<K>>,
        handler: impl Fn(Vec<(usize, Event<K>)>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: fmt::Display,
    {
        Self::new(queries.into_iter().map(|query| query.watch_spec()).collect(), true, handler)
    }
}

impl<K> Wait<K> {
    /// Judges the objects of this query too, which must be of the same client. For several kinds,
    /// make the queries with [`Client::dynamic`](crate::Client::dynamic).
    pub fn along_with(mut self, query: &Query<K>) -> Self {
        self.subjects.push(query.watch_spec().into());
        self
    }
}

impl<K> Query<K> {
    /// Waits until every matching object meets `condition`, and there is at least one.
    ///
    /// `condition` is a [`Condition`](crate::wait::Condition) or a closure such as `|pod: &Pod| pod.status.is_some()`. An
    /// object that does not fit `K` does not meet a closure.
    pub fn wait_until(&self, condition: impl IntoCondition<K>) -> Wait<K> {
        Wait::new(vec![self.watch_spec().into()], (), condition.into_condition())
    }

    /// Keeps the matching objects in memory, compressed.
    #[cfg(feature = "cache")]
    pub fn cache(&self) -> CacheBuilder<K> {
        CacheBuilder::new(self.watch_spec())
    }

    pub(crate) fn watch_spec(&self) -> WatchSpec {
        let Self { client, selection, watch_options, .. } = self.clone();
        WatchSpec { client, selection, options: watch_options }
    }
}

/// These options apply to everything that watches: `watch`, `watch_with`, `cache` and `wait_until`.
/// Only the first two can start from a version.
impl<K> Query<K> {
    /// Asks the server for each object's `metadata` alone, also in `get` and `list`.
    ///
    /// The objects' kind is `PartialObjectMetadata`. They decode as a `K` whose other fields are
    /// unset; if `K` needs one of those, read them with [`view`](crate::Object::view).
    ///
    /// Writing such an object back is refused, but for a patch of metadata alone. A wait refuses a
    /// condition that reads outside `metadata`, unless it is a closure.
    pub fn metadata_only(mut self) -> Self {
        self.watch_options.metadata_only = true;
        note_partial_reads::<K>();
        self
    }

    /// Gives each object the columns of `kubectl get -o wide`, in its member
    /// [`TABLE_MEMBER`](crate::TABLE_MEMBER), if the server has Tables. It costs the server more.
    pub fn with_table_rows(mut self) -> Self {
        self.watch_options.as_table = true;
        self
    }

    /// Delivers only what changed after this resourceVersion.
    ///
    /// If the server no longer has the state at that version, the watch ends with
    /// [`VersionExpired`](crate::ErrorKind::VersionExpired), unless [`relist_if_expired`](Self::relist_if_expired) is set.
    pub fn from_version(mut self, version: impl Into<String>) -> Self {
        self.watch_options.from_version = Some(version.into());
        self
    }

    /// If the [starting version](Self::from_version) has expired, delivers all that exists as added.
    pub fn relist_if_expired(mut self) -> Self {
        self.watch_options.relist_if_expired = true;
        self
    }

    /// How [old](crate::Health::age) the view may be before it is stale: 5 s or more. The default
    /// is 90 s on HTTP/2 and 30 s on HTTP/1.1. A limit of T costs about two requests per T, and one
    /// a second at 5 s.
    pub fn max_staleness(mut self, limit: Duration) -> Self {
        self.watch_options.settings.max_staleness = Some(limit);
        self
    }

    /// Lets reads, reconcilers and waits go by an age that is [only presumed](crate::Unproven), on a
    /// server that allows no proof. Such a view may be older than its limit.
    pub fn accept_unproven_age(mut self) -> Self {
        self.watch_options.accepts_unproven = true;
        self
    }

    /// How often to compare the view with a consistent list. The default is 10 minutes. It
    /// stretches so that the audit reads at most 20 objects a second on average.
    pub fn audit_interval(mut self, interval: Duration) -> Self {
        self.watch_options.settings.audit_interval = Some(interval);
        self
    }

    /// Audits only [on demand](crate::Monitor::audit_now). Events that the server loses then go unnoticed.
    pub fn without_audit(mut self) -> Self {
        self.watch_options.settings.audit_interval = None;
        self
    }

    /// Gives up when this many retries in a row have failed. The count resets once the watch is
    /// healthy. By default there is no limit.
    pub fn retry_limit(mut self, retries: u32) -> Self {
        self.watch_options.settings.retry_limit = Some(retries);
        self
    }

    /// Also retries what would end the watch at its start, such as a 403 or a missing kind, since
    /// the role or the CRD may be on its way. Its notices and its health tell of each refusal.
    pub fn retry_refusals(mut self) -> Self {
        self.watch_options.settings.retries_refusals = true;
        self
    }

    /// Waits at least this long before each retry, and longer as failures repeat. By default the
    /// first retry is immediate and the second waits up to 1 s.
    pub fn retry_delay(mut self, delay: Duration) -> Self {
        self.watch_options.settings.retry_delay = Some(delay);
        self
    }

    /// Gives up after being stale for this long, or after failing for this long before the first sync.
    pub fn give_up_after(mut self, patience: Duration) -> Self {
        self.watch_options.settings.give_up_after = Some(patience);
        self
    }

    /// Closes the watch when `signal` completes. For a `CancellationToken`, pass
    /// `token.cancelled_owned()`.
    pub fn cancel_on(mut self, signal: impl Future<Output: Send> + Send + 'static) -> Self {
        let (earlier, signal) = (self.watch_options.cancellation.take(), signal.map(drop).boxed());
        let either = match earlier {
            Some(earlier) => futures_util::future::select(earlier, signal).map(drop).boxed(),
            None => signal,
        };
        self.watch_options.cancellation = Some(either.shared());
        self
    }
}
