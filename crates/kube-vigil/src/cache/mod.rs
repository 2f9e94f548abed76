//! A store of objects that knows its age.

mod backlog;
mod builder;
mod bygones;
mod contents;
mod ingest;
mod mirror;
mod part;
mod read;
mod reclaim;
mod store;
mod subscription;
mod unseen;

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{TryFutureExt, future::try_join_all};
use kube_vigil_proto::version;
use tokio::time::{sleep, timeout};

#[cfg(feature = "reconcile")]
pub(crate) use self::read::noting_refusals;
pub(crate) use self::store::Origin;
pub use self::{builder::CacheBuilder, mirror::Mirror, subscription::Subscription};
use self::{part::Part, store::Store};
use crate::{Error, ErrorKind, Health, Monitor, Result, error::invalid};

/// How long a write's own event gets before we spend a probe.
const EVENT_GRACE: Duration = Duration::from_millis(100);

/// The objects that match a query, kept current by a watch. Clones share it, and the watch stops
/// when the last clone and the last subscription are dropped.
///
/// A read fails where its answer could be wrong: while the view is stale or its age is unproven, and
/// for a key that the query leaves out. [`last_known`](Self::last_known) gives old data. Reads never
/// see half a relist.
///
/// ```no_run
/// use k8s_openapi::api::core::v1::Secret;
/// use kube_vigil::{Client, DurationExt};
///
/// # async fn example(k8s: Client) -> kube_vigil::Result<()> {
/// let tokens = k8s.kind::<Secret>().in_namespace("auth").max_staleness(30.seconds()).cache().await?;
/// let token = tokens.get("auth", "token")?;
/// # Ok(()) }
/// ```
#[derive(derive_more::Debug)]
#[debug("Cache(len: {}, {:?})", self.store().contents.read().len(), self.monitor())]
pub struct Cache<K> {
    running: Arc<Running<K>>,
    /// Whether reads need a current view.
    is_checked: bool,
}

/// The watches' tasks hold the store, and only users hold this.
struct Running<K>(Arc<Store<K>>);

impl<K> Cache<K> {
    /// A barrier: once it returns, the cache shows every write that was committed before the call,
    /// by any client, deletions included. See [`Monitor::catch_up`] for its cost and its errors.
    pub async fn catch_up(&self, deadline: Duration) -> Result<()> {
        self.monitor().catch_up(deadline).await
    }

    /// Waits until the cache reflects the write that returned this resourceVersion. A deletion
    /// returns none, so [catch up](Self::catch_up) after one.
    ///
    /// A write outside the cache's filter sends it no event. If none comes soon, this
    /// [catches up](Self::catch_up) instead.
    ///
    /// It compares versions, so a restore of etcd that is not noticed yet can mislead it.
    /// `catch_up` checks for one.
    pub async fn reach(&self, resource_version: &str, deadline: Duration) -> Result<()> {
        if resource_version.is_empty() {
            return Err(invalid("the resourceVersion to reach is empty"));
        }
        let reach_in = async |part: Arc<Part>| {
            let monitor = &part.monitor;
            // A view with no age is known to be wrong, and its version may be of a lost history.
            let has_reached =
                |health: &Health| health.age().is_some() && part.has_reached(resource_version);
            let mut reached = pin!(monitor.until(has_reached).map_ok(drop));
            if let Ok(outcome) = timeout(EVENT_GRACE.min(deadline / 2), &mut reached).await {
                return outcome;
            }
            let caught_up = tokio::select! {
                outcome = &mut reached => return outcome,
                caught_up = monitor.catch_up(deadline) => caught_up,
            };
            // The write came before the barrier. But a number may be of the server's future.
            if caught_up.is_ok() && !version::is_ordered(resource_version) {
                Ok(())
            } else {
                reached.await
            }
        };
        let reach_in_all = async {
            // The write may be in a namespace that has only just come to match.
            if let Some(roster) = self.monitor().roster() {
                sleep(EVENT_GRACE).await;
                roster.catch_up(deadline).await?;
            }
            let each = self.store().parts().into_iter().map(async |part| {
                // One that joins again lists anew, and cannot be read before that.
                let has_left = || !self.monitor().has(&part.monitor);
                reach_in(part.clone()).await.or_else(|it| if has_left() { Ok(()) } else { Err(it) })
            });
            try_join_all(each).await.map(drop)
        };
        // The write's own event, in one namespace, ends the wait in all.
        let seen =
            self.monitor().until(|_| self.store().contents.read().has_seen(resource_version));
        let either = async {
            tokio::select! {
                biased;
                seen = seen => seen.map(drop),
                all = reach_in_all => all,
            }
        };
        timeout(deadline, either).await.unwrap_or_else(|_| {
            let message = format!(
                "the cache did not reach version {resource_version} in {deadline:?}: it is {}",
                self.health()
            );
            Err(Error::new(ErrorKind::Timeout, message))
        })
    }

    /// The current objects as [`Added`](crate::Event::Added), then [`Synced`](crate::Event::Synced),
    /// then every change, with no gap. It costs the server nothing.
    pub fn subscribe(&self) -> Subscription<K> {
        Subscription::new(self.clone())
    }

    /// The health of the watch. Across several namespaces, that of the one in the worst state,
    /// with the age of the oldest.
    pub fn health(&self) -> Health {
        self.monitor().health()
    }

    /// The monitor of its watch, which speaks for all its namespaces.
    pub fn monitors(&self) -> &[Monitor] {
        std::slice::from_ref(self.monitor())
    }

    pub(crate) fn monitor(&self) -> &Monitor {
        &self.store().monitor
    }

    /// Stops watching, for all clones. Reads then fail, but for those of
    /// [`last_known`](Self::last_known).
    pub fn close(&self) {
        self.store().finish(None);
    }

    #[cfg(feature = "reconcile")]
    pub(crate) fn origin(&self) -> &Arc<Origin> {
        &self.store().origin
    }

    #[cfg(feature = "reconcile")]
    pub(crate) fn own_writes(&self) -> Arc<dyn crate::writes::OwnWrites>
    where
        K: 'static,
    {
        self.running.0.clone()
    }

    /// Whether an object can still exist after such a deletion.
    #[cfg(feature = "reconcile")]
    pub(crate) fn may_outlive_deletion(&self, is_inferred: bool) -> bool {
        let selection = &self.store().selection;
        !selection.labels.is_empty()
            || !selection.fields.is_empty()
            || is_inferred && selection.namespaces.is_some()
    }

    fn store(&self) -> &Store<K> {
        &self.running.0
    }
}

impl<K> Drop for Running<K> {
    fn drop(&mut self) {
        self.0.finish(None);
    }
}

impl<K> Clone for Cache<K> {
    fn clone(&self) -> Self {
        Self { running: self.running.clone(), is_checked: self.is_checked }
    }
}
