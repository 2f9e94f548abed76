//! Sets a reconciler up.

use std::time::Duration;

use futures_core::Stream;
use futures_util::{FutureExt, StreamExt};
use kube_vigil_proto::Backoff;

use super::{
    Context, Failure, Next,
    call::{Calls, Finalizer},
    driver::Plan,
    run::Group,
    triggers::{self, Trigger, TriggerSource},
};
use crate::{Cache, Object, ObjectKey, duration::LONGEST_TIMEOUT, lease::LeaseSettings};

const CONCURRENCY: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(5 * 60);
const BACKOFF: Backoff = Backoff {
    first: Duration::from_millis(50),
    longest: Duration::from_secs(5 * 60),
    jitter: 0.25,
};
const RESYNC: Duration = Duration::from_secs(10 * 3600);

/// A reconcile function and all that sets it off, from [`Cache::reconcile`].
///
/// Objects that have changed go first, and every tenth call is kept for the initial list, resyncs,
/// requeues and retries. All retries together are limited to ten a second, after a burst of a
/// hundred. A change of an object cuts its retry's delay to 1 s.
///
/// A call's write returns once the caches show it, or after 250 ms. Where a write gives no event to
/// wait for, because it lies outside a cache's selector or its answer was lost, each object whose
/// last call ended after it waits for the cache to [catch up](Cache::catch_up).
#[derive(derive_more::Debug)]
#[must_use = "nothing runs until `run_until` is awaited"]
#[debug("Reconciler({:?}, ..)", plan.name)]
pub struct Reconciler<K> {
    pub(super) plan: Plan<K>,
    pub(crate) group: Group,
}

impl<K: 'static> Cache<K> {
    /// Has `reconcile` called for each object: at the start, and after each change. It gets the
    /// object's latest state, and is not called for one that is gone. See [the module](super).
    pub fn reconcile<F>(
        &self,
        reconcile: impl Fn(Object<K>, Context) -> F + Send + Sync + 'static,
    ) -> Reconciler<K>
    where
        F: Future<Output = Result<Next, Failure>> + Send + 'static,
    {
        let calls = Calls {
            reconcile: Box::new(move |object, cx| reconcile(object, cx).boxed()),
            finalizer: None,
            timeout: TIMEOUT,
        };
        let plan = Plan {
            name: self.origin().kind.kind().to_lowercase(),
            objects: self.clone(),
            calls,
            predicates: Vec::new(),
            sources: Vec::new(),
            concurrency: CONCURRENCY,
            debounce: Duration::ZERO,
            resync: RESYNC,
            backoff: BACKOFF,
        };
        Reconciler { plan, group: Group::default() }
    }
}

impl<K: 'static> Reconciler<K> {
    /// Ignores a modification of an object unless `matters(old, new)`. With several of these, one
    /// is enough. The start of a deletion always counts.
    ///
    /// [`generation_changed`](super::generation_changed) ignores changes of the status.
    pub fn when(
        mut self,
        matters: impl Fn(&Object<K>, &Object<K>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.plan.predicates.push(Box::new(matters));
        self
    }

    /// Reconciles an object when one of these, which names it as an owner, comes, changes or goes.
    pub fn owns<T: 'static>(self, children: &Cache<T>) -> Self {
        self.owns_when(children, |_, _| true)
    }

    /// Like [`owns`](Self::owns), and ignores a modification unless `matters(old, new)`.
    pub fn owns_when<T: 'static>(
        self,
        children: &Cache<T>,
        matters: impl Fn(&Object<T>, &Object<T>) -> bool + Send + Sync + 'static,
    ) -> Self {
        let kind = self.plan.objects.origin().kind.clone();
        self.watches_when(children, matters, move |child| triggers::owners_of(child, &kind))
    }

    /// Reconciles the objects that `keys_of` names when one of these comes, changes or goes. For a
    /// modification it is asked about both states. It must not block. It may read caches: if one
    /// refuses a read for being stale, every object is reconciled.
    pub fn watches<T: 'static, I: IntoIterator<Item = ObjectKey>>(
        self,
        others: &Cache<T>,
        keys_of: impl Fn(&Object<T>) -> I + Send + Sync + 'static,
    ) -> Self {
        self.watches_when(others, |_, _| true, keys_of)
    }

    /// Like [`watches`](Self::watches), and ignores a modification unless `matters(old, new)`.
    pub fn watches_when<T: 'static, I: IntoIterator<Item = ObjectKey>>(
        mut self,
        others: &Cache<T>,
        matters: impl Fn(&Object<T>, &Object<T>) -> bool + Send + Sync + 'static,
        keys_of: impl Fn(&Object<T>) -> I + Send + Sync + 'static,
    ) -> Self {
        let keys_of = move |object: &Object<T>| keys_of(object).into_iter().collect();
        self.plan.sources.push(TriggerSource::related(others, matters, keys_of));
        self
    }

    /// Names a cache that calls read, and whose changes need no call. No call then starts while it
    /// is stale, where a read of it would fail.
    pub fn reads<T: 'static>(mut self, others: &Cache<T>) -> Self {
        self.plan.sources.push(TriggerSource::silent(others));
        self
    }

    /// Reconciles each object whose key this stream gives, as on a webhook or a timer. A key is
    /// ignored if there is no such object, or if another replica has it.
    pub fn triggers(mut self, keys: impl Stream<Item = ObjectKey> + Send + 'static) -> Self {
        let triggers = keys.map(|key| Trigger::Changed(vec![key]));
        self.plan.sources.push(TriggerSource::outside(triggers.boxed()));
        self
    }

    /// Puts this finalizer on each object before its first call. Once the object is being deleted,
    /// `cleanup` is called in place of the reconcile function. When that gives [`Next::done`], the
    /// finalizer comes off. It needs the rights to get and patch the objects.
    ///
    /// An object that leaves the cache's selector may be another installation's now. It keeps the
    /// finalizer and gets no cleanup, which the log, a metric and an annotation on it tell.
    ///
    /// The annotation is `kube-vigil/left-selector`, and the next reconciler to have the object
    /// removes it. Nothing tells of an object that left while no replica ran.
    pub fn finalizer<F>(
        mut self,
        name: impl Into<String>,
        cleanup: impl Fn(Object<K>, Context) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Next, Failure>> + Send + 'static,
    {
        let cleanup = Box::new(move |object, cx| cleanup(object, cx).boxed());
        let finalizer = Finalizer { name: name.into().into(), cleanup };
        if self.plan.calls.finalizer.replace(finalizer).is_some() {
            self.group.refuse("a reconciler has one finalizer at most");
        }
        self
    }

    /// Its name in logs and metrics. The default is the kind in lower case.
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.plan.name = name.into();
        self
    }

    /// Reconciles up to this many objects at once. The default is 8.
    pub fn concurrency(mut self, objects: usize) -> Self {
        self.plan.concurrency = objects;
        self
    }

    /// Cancels a call that takes longer, which counts as a failure. The default is 5 minutes.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.plan.calls.timeout = limit;
        self
    }

    /// Retries a failed call after `first`, and doubles that with each failure up to `longest`. Up
    /// to a quarter of each delay is left to chance. The defaults are 50 ms and 5 minutes.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        if first < Duration::from_millis(1) || first > longest {
            self.group.refuse("a backoff's first delay must be from 1 ms to its longest");
        }
        let [first, longest] = [first, longest].map(|delay| delay.min(LONGEST_TIMEOUT));
        self.plan.backoff = Backoff { first, longest, ..BACKOFF };
        self
    }

    /// How long running calls may take after the stop. Then they are cancelled, the Leases are
    /// released, and [`run_until`](Self::run_until) fails. The default is 25 s, which fits in a
    /// pod's grace period. Reconcilers that run together go by the longest that was set.
    pub fn shutdown_timeout(mut self, limit: Duration) -> Self {
        self.group.shutdown_timeout = self.group.shutdown_timeout.max(Some(limit));
        self
    }

    /// Waits until nothing has set an object off for this long, and ten times this long at most.
    pub fn debounce(mut self, quiet: Duration) -> Self {
        self.plan.debounce = quiet;
        self
    }

    /// Reconciles every object at this interval too. The default is 10 hours, and zero is never.
    pub fn resync_every(mut self, period: Duration) -> Self {
        self.plan.resync = if period.is_zero() { LONGEST_TIMEOUT } else { period };
        self
    }

    /// Makes calls only while this replica holds the Lease. The others keep their caches warm.
    ///
    /// The role needs `get`, `create` and `update` on `leases`. With `list` and `watch` too, a
    /// standby hears of a release at once. A replica competes only while its view is current. If
    /// the Lease is deleted or etcd is restored, the leader finds out within 2 s, and standbys that
    /// knew of the Lease wait for its whole duration.
    pub fn leader_elect(mut self, lease: impl Into<LeaseSettings>) -> Self {
        self.group.compete_for(lease.into(), None);
        self
    }

    /// Divides the objects into this many shards, 256 at most, and makes calls only for those that
    /// this replica holds. The live replicas take even shares.
    ///
    /// A shard moves once its running calls have ended, or else when its term ends. About every 2
    /// s, the server gets a write for each shard, and a write and a list from each replica. After a
    /// change of the number, new replicas wait until the old ones have left.
    pub fn sharded(mut self, leases: impl Into<LeaseSettings>, shards: usize) -> Self {
        self.group.compete_for(leases.into(), Some(shards));
        self
    }

    /// Runs another reconciler with this one, under the same Lease or shards. They stop together.
    pub fn alongside<T: 'static>(mut self, other: Reconciler<T>) -> Self {
        self.group.absorb(Box::new(other.plan), other.group);
        self
    }

    /// Runs until `stop` completes, such as [`stop_signal`](super::stop_signal). Then it lets the
    /// running calls [finish](Self::shutdown_timeout) and releases its Leases. Dropping the future cancels the calls.
    ///
    /// It outlasts any outage. It fails if a cache is closed or gives up, or if the server has
    /// never let it use its Lease.
    pub async fn run_until(self, stop: impl Future) -> crate::Result<()> {
        let client = self.plan.objects.origin().client.clone();
        self.group.run(&client, Box::new(self.plan), stop).await
    }
}
