//! The task of one reconciler: it fills the work queue, and decides when a call may start.

use std::{
    collections::{BTreeMap, HashMap},
    future::pending,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, join, join_all},
    stream,
};
use kube_vigil_proto::{Backoff, Time};
use tokio::{
    task::{JoinSet, coop},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Context, Failure,
    call::{Calls, Outcome, has_finalizer},
    context::Surroundings,
    departure::{self, Departures},
    events::Recorder,
    held::{HeldCalls, NamedCache, Waiting},
    run::{AnyReconciler, Handles},
    triggers::{Predicate, Trigger, TriggerSource, Triggers},
};
use crate::{
    Cache, Error, ErrorKind, Monitor, Object, ObjectKey, Result,
    clock::Instant,
    error::invalid,
    lease::{Term, Views, shard_of},
    queue::{Policy, Priority, Started, WorkQueue},
    writes::{Caches, EVENT_GRACE, OwnWrites},
};

const REST_AFTER_CHANGE: Duration = Duration::from_secs(1);
/// How long a stop waits for objects that have left the selector to be told of.
const LAST_DEPARTURES: Duration = Duration::from_secs(5);
/// How long it waits for the Events that are not written yet.
const LAST_EVENTS: Duration = Duration::from_secs(2);
const TRIGGERS_PER_TURN: usize = 256;

/// One reconciler's own settings.
pub(super) struct Plan<K> {
    pub(super) name: String,
    pub(super) objects: Cache<K>,
    pub(super) calls: Calls<K>,
    pub(super) predicates: Vec<Predicate<K>>,
    pub(super) sources: Vec<TriggerSource>,
    pub(super) concurrency: usize,
    pub(super) debounce: Duration,
    pub(super) resync: Duration,
    pub(super) backoff: Backoff,
}

struct Driver<K> {
    name: String,
    objects: Cache<K>,
    calls: Arc<Calls<K>>,
    surroundings: Arc<Surroundings>,
    concurrency: usize,
    views: Views,
    /// By client. A call may read a cache that the reconciler was not told of.
    caches: Vec<Arc<Caches>>,
    handles: Handles,
    origin: Instant,
    queue: WorkQueue<ObjectKey>,
    running: JoinSet<(ObjectKey, Context, Outcome)>,
    /// By shard: the term for which all its objects have been queued.
    known_terms: HashMap<usize, Weak<Term>>,
    /// When each key's last call ended, while a write from before then may be unseen.
    ended_at: HashMap<ObjectKey, Instant>,
    oldest_unseen: Option<Instant>,
    /// Keys whose turn has come and that wait for such a write, with the time since which they do.
    /// They take up no worker.
    parked: BTreeMap<(Instant, ObjectKey), Waiting>,
    held: HeldCalls,
    /// There are none unless an object can leave the cache with our finalizer on it.
    departures: Departures,
    is_held_up: bool,
    /// Every object is to be queued, once the views are current.
    owes_everything: bool,
}

impl<K: 'static> AnyReconciler for Plan<K> {
    fn name(&self) -> &str {
        &self.name
    }

    fn monitors(&self) -> Vec<Monitor> {
        // A namespace holds back only its own calls, so the best of several decides.
        let others =
            self.sources.iter().filter_map(|it| Some(it.cache.as_ref()?.monitor.at_best()));
        [self.objects.monitor().at_best()].into_iter().chain(others).collect()
    }

    fn start(self: Box<Self>, handles: Handles) -> Result<BoxFuture<'static, Result<()>>> {
        let views = Views::new(&self.monitors());
        let Self {
            name,
            objects,
            calls,
            predicates,
            mut sources,
            concurrency,
            debounce,
            resync,
            backoff,
        } = *self;
        if concurrency == 0 {
            return Err(invalid("a reconciler's concurrency must be 1 or more"));
        }
        let finalizer = calls.finalizer.as_ref().map(|finalizer| finalizer.name.clone());
        if finalizer.as_deref() == Some("") {
            return Err(invalid("the name of the finalizer is empty"));
        }
        let matters = move |old: &Object<K>, new: &Object<K>| {
            predicates.is_empty()
                || predicates.iter().any(|matters| matters(old, new))
                || old.is_being_deleted() != new.is_being_deleted()
                || finalizer.as_ref().is_some_and(|name| {
                    !has_finalizer(old, name)
                        || !has_finalizer(new, name)
                        || departure::is_told(new, name)
                })
        };
        sources.push(TriggerSource::primary(&objects, resync, matters));
        let mut caches: Vec<_> = sources.iter().filter_map(|it| it.caches.clone()).collect();
        caches.dedup_by(|one, other| Arc::ptr_eq(one, other));
        let held = HeldCalls::new(
            NamedCache::new(&objects),
            sources.iter().filter_map(|it| it.cache.clone()).collect(),
        );
        let triggers = stream::select_all(sources.into_iter().map(|source| (source.open)()));
        let mut stats = handles.stats.lock();
        (stats.name, stats.concurrency) = (name.clone(), concurrency);
        drop(stats);
        let policy = Policy { backoff, rest_after_change: REST_AFTER_CHANGE, debounce };
        let (recorder, write_events) = Recorder::new(objects.origin().clone());
        let surroundings = Arc::new(Surroundings {
            origin: objects.origin().clone(),
            cache: objects.own_writes(),
            recorder,
            stop: handles.stop.clone(),
        });
        let driver = Driver {
            surroundings,
            name,
            // No call starts on a stale view, and the queue may be filled from one.
            objects: objects.last_known(),
            calls: Arc::new(calls),
            concurrency,
            views,
            caches,
            handles,
            origin: Instant::now(),
            queue: WorkQueue::new(policy),
            running: JoinSet::new(),
            known_terms: HashMap::new(),
            ended_at: HashMap::new(),
            oldest_unseen: None,
            parked: BTreeMap::new(),
            held,
            departures: Departures::default(),
            is_held_up: false,
            owes_everything: false,
        };
        Ok(driver.run(triggers.boxed(), write_events.boxed()).boxed())
    }
}

impl<K: 'static> Driver<K> {
    async fn run(
        mut self,
        mut triggers: Triggers,
        write_events: BoxFuture<'static, ()>,
    ) -> Result<()> {
        let writing_events = AbortOnDropHandle::new(tokio::spawn(write_events));
        let outcome = self.work(&mut triggers).await;
        self.handles.stop.cancel();
        self.handles.stats.lock().has_stopped = true;
        self.finish_calls().await;
        let _ = timeout(LAST_DEPARTURES, self.tell_departures(triggers)).await;
        let _ =
            timeout(LAST_EVENTS, join(self.surroundings.recorder.close(), writing_events)).await;
        outcome
    }

    async fn finish_calls(&mut self) {
        while let Some(joined) = self.running.join_next().await {
            if let Ok((key, cx, outcome)) = joined {
                self.settle(key, &cx, outcome);
            }
        }
    }

    /// The next replica's cache will not have these objects, so it could not tell of them.
    async fn tell_departures(&mut self, mut triggers: Triggers) {
        while let Some(Some(trigger)) = triggers.next().now_or_never() {
            if matches!(trigger, Trigger::Deleted { .. }) {
                let _ = self.take(trigger);
            }
            coop::consume_budget().await;
        }
        let keys: Vec<_> = self.departures.keys().filter(|key| self.find(key).is_none()).collect();
        for key in keys {
            self.launch(Started { key, waited: Duration::ZERO, failures: 0 });
            self.finish_calls().await;
        }
    }

    async fn work(&mut self, triggers: &mut Triggers) -> Result<()> {
        let (stop, mut terms) = (self.handles.stop.clone(), self.handles.terms.clone());
        let mut triggers = triggers.ready_chunks(TRIGGERS_PER_TURN);
        while !stop.is_cancelled() {
            // A stream that is always ready must not keep other tasks from running.
            coop::consume_budget().await;
            self.start_calls();
            self.publish_depth();
            let due_in = self.queue.deadline().map(|at| at.saturating_sub(self.now()));
            let writes_shown = self.writes_shown();
            let new_terms = async {
                let Some(terms) = &mut terms else { return pending().await };
                terms.changed().await
            };
            tokio::select! {
                () = stop.cancelled() => {}
                () = sleep(due_in.unwrap_or_default()), if due_in.is_some() => {}
                () = writes_shown => {}
                Ok(()) = self.views.current(), if self.is_held_up => {}
                Some(calls) = self.held.released() => {
                    let in_line = |call: Waiting| ((self.origin, call.1.key.clone()), call);
                    self.parked.extend(calls.into_iter().map(in_line));
                }
                Ok(()) = new_terms => self.adopt_shards(),
                Some(triggers) = triggers.next() => triggers.into_iter().try_for_each(|it| self.take(it))?,
                Some(joined) = self.running.join_next() => {
                    let lost = |_| Error::new(ErrorKind::Aborted, "a call's task was lost");
                    let (key, cx, outcome) = joined.map_err(lost)?;
                    self.settle(key, &cx, outcome);
                }
            }
        }
        Ok(())
    }

    /// Completes when a parked call may be able to start, or a write has waited long enough for
    /// its event that a proof is due.
    fn writes_shown(&self) -> BoxFuture<'static, ()> {
        let (Some(oldest), Some(((latest, _), _)), false) =
            (self.oldest_unseen, self.parked.last_key_value(), self.is_held_up)
        else {
            return pending().boxed();
        };
        let (latest, caches) = (*latest, Vec::from_iter(self.all_caches()));
        let overdue = [oldest, latest].map(|at| EVENT_GRACE.checked_sub(at.elapsed()));
        let overdue = overdue.into_iter().flatten().find(|left| !left.is_zero());
        Box::pin(async move {
            let shown = join_all(caches.iter().map(|cache| cache.until_past(oldest, latest)));
            let _ = timeout(overdue.unwrap_or(Duration::MAX), shown).await;
        })
    }

    fn take(&mut self, trigger: Trigger) -> Result<()> {
        match trigger {
            Trigger::Changed(keys) => {
                // Only keys of objects are queued, so the queue is no larger than the cache.
                for key in keys {
                    if self.find(&key).is_some() {
                        self.add(key, Priority::Change);
                    }
                }
            }
            Trigger::Listed(key) => self.add(key, Priority::Routine),
            Trigger::Deleted { last, inferred }
                if self.calls.finalizer.is_some()
                    && self.objects.may_outlive_deletion(inferred) =>
            {
                let key = last.key();
                self.departures.insert(last);
                self.add(key, Priority::Change);
            }
            Trigger::Deleted { last, .. } => {
                let key = last.key();
                if !self.queue.is_running(&key) && self.find(&key).is_none() {
                    self.queue.remove(&key);
                }
            }
            Trigger::Everything => self.owes_everything = true,
            Trigger::Ended(error) => return Err(error),
        }
        Ok(())
    }

    /// Others may have had a shard since our last term, and its changes were not queued.
    fn adopt_shards(&mut self) {
        let Some(terms) = self.handles.terms.as_ref().map(|terms| terms.borrow().clone()) else {
            return;
        };
        let mut is_new = vec![false; terms.len()];
        for (shard, term) in terms.iter().enumerate() {
            let Some(term) = term.as_ref().map(Arc::downgrade) else { continue };
            is_new[shard] =
                self.known_terms.insert(shard, term.clone()).is_none_or(|old| !old.ptr_eq(&term));
        }
        if !is_new.contains(&true) {
            return;
        }
        for key in self.all_keys().into_iter().filter(|key| is_new[shard_of(key, is_new.len())]) {
            self.add(key.clone(), Priority::Routine);
            self.queue.hurry(key, self.now());
        }
    }

    fn all_keys(&self) -> Vec<ObjectKey> {
        let objects = self.objects.list().unwrap_or_default();
        objects.iter().map(Object::key).chain(self.departures.keys()).collect()
    }

    /// A mapper or a trigger may name a key outside the cache, which is none of our objects.
    fn find(&self, key: &ObjectKey) -> Option<Object<K>> {
        self.objects.find(key).ok().flatten()
    }

    fn all_caches(&self) -> impl Iterator<Item = Arc<dyn OwnWrites>> {
        self.caches.iter().flat_map(|caches| caches.live())
    }

    fn add(&mut self, key: ObjectKey, priority: Priority) {
        if self.handles.terms.is_none() || self.term_for(&key).is_some() {
            self.handles.stats.lock().adds += 1;
            self.queue.add(key, priority, self.now());
        }
    }

    fn term_for(&self, key: &ObjectKey) -> Option<Arc<Term>> {
        let terms = self.handles.terms.as_ref()?.borrow();
        terms[shard_of(key, terms.len())].clone()
    }

    fn start_calls(&mut self) {
        // With a later time, a key could become ready after the views were passed over.
        let now = self.now();
        self.queue.advance(now);
        if self.waits_for_a_view() {
            return;
        }
        if std::mem::take(&mut self.owes_everything) {
            for key in self.all_keys() {
                self.add(key, Priority::Routine);
            }
        }
        self.forget_seen_writes();
        while self.running.len() < self.concurrency {
            let is_seen = |ended_at: Instant| self.oldest_unseen.is_none_or(|at| ended_at < at);
            if let Some(first) = self.parked.first_entry().filter(|first| is_seen(first.key().0)) {
                let (parked_at, mut started) = first.remove();
                started.waited += now - parked_at;
                self.queue.begin_late(&started.key);
                self.launch(started);
            } else if let Some(started) = self.queue.start(now) {
                match self.ended_at.remove(&started.key).filter(|at| !is_seen(*at)) {
                    Some(at) => drop(self.parked.insert((at, started.key.clone()), (now, started))),
                    None => self.launch(started),
                }
            } else {
                break;
            }
        }
        if let Some(((latest, _), _)) = self.parked.last_key_value() {
            self.all_caches().for_each(|cache| cache.hasten(*latest));
        }
    }

    fn waits_for_a_view(&mut self) -> bool {
        let has_work = self.queue.ready() > 0 || !self.parked.is_empty() || self.owes_everything;
        let behind = if has_work { self.views.first_not_current() } else { None };
        match (std::mem::replace(&mut self.is_held_up, behind.is_some()), behind) {
            (false, Some(view)) => {
                let (resource, health) = (view.subject().0, view.health());
                tracing::warn!(
                    reconciler = self.name,
                    "no call starts while the view of {resource} is {health}"
                );
            }
            (true, None) => tracing::info!(reconciler = self.name, "calls are no longer held up"),
            _ => {}
        }
        self.is_held_up
    }

    fn forget_seen_writes(&mut self) {
        let oldest = self.all_caches().filter_map(|cache| cache.oldest_unseen()).min();
        if std::mem::replace(&mut self.oldest_unseen, oldest) != oldest || oldest.is_none() {
            self.ended_at.retain(|_, ended_at| oldest.is_some_and(|at| at <= *ended_at));
        }
    }

    fn launch(&mut self, call: Started<ObjectKey>) {
        let term = self.term_for(&call.key);
        if self.handles.terms.is_some() && term.is_none() {
            return self.queue.remove(&call.key);
        }
        let Some(Started { key, waited, failures }) =
            self.held.pass(call, term.as_deref().map(Term::began_at), self.now())
        else {
            return;
        };
        let object = self.find(&key).map(Object::unpacked);
        let subject =
            object.as_ref().map(Object::untyped).or_else(|| self.departures.get(&key).cloned());
        let Some(subject) = subject else { return self.queue.remove(&key) };
        if object.is_some() {
            self.departures.remove(&key);
            self.handles.stats.lock().began(key.clone(), waited);
        }
        let clock = term.as_deref().map(Term::clock);
        let cx = Context::new(self.surroundings.clone(), subject, failures, clock);
        let calls = self.calls.clone();
        self.running.spawn(async move {
            let outcome = calls.make(object, cx.clone(), term).await;
            (key, cx, outcome)
        });
    }

    fn settle(&mut self, key: ObjectKey, cx: &Context, outcome: Outcome) {
        if cx.wrote_elsewhere() {
            self.all_caches().for_each(|cache| cache.expect_anything());
        }
        self.ended_at.insert(key.clone(), Instant::now());
        self.handles.stats.lock().ended(&key, &outcome);
        let now = self.now();
        let failure = match outcome {
            Outcome::Succeeded(next) => return self.queue.done(key, next.0, now),
            Outcome::Departed { is_news } => {
                if is_news {
                    tracing::warn!(
                        reconciler = self.name,
                        "{key} has left the selector with our finalizer on it; it may be another \
                         installation's now, so no cleanup runs"
                    );
                }
                // It may have come back and left again meanwhile.
                if self.departures.get(&key).is_some_and(|it| it.id() == cx.object().id()) {
                    self.departures.remove(&key);
                }
                return self.queue.done(key, None, now);
            }
            Outcome::Cancelled => return self.queue.done(key, None, now),
            Outcome::Failed(failure) => failure,
            Outcome::Aborted(aborted) => aborted.into(),
        };
        // An error's text escapes control characters.
        let Failure { cause, is_terminal } = failure;
        let cause = Error::new(ErrorKind::Closed, cause);
        if is_terminal {
            tracing::error!(
                reconciler = self.name,
                "{key} failed, and waits for a change: {cause}"
            );
            self.queue.done(key, None, now);
        } else {
            let (failures, rest) = self.queue.failed(key.clone(), now);
            let seconds = rest.as_secs_f64();
            tracing::warn!(
                reconciler = self.name,
                "{key} failed: {cause}; retry {failures} in {seconds:.1} s"
            );
        }
    }

    fn publish_depth(&self) {
        let mut stats = self.handles.stats.lock();
        stats.depth = self.queue.ready() + self.parked.len() + self.held.len();
        stats.failing = self.queue.failing();
    }

    fn now(&self) -> Time {
        self.origin.elapsed()
    }
}

/// However the task ends, the reconcilers that run with it stop too.
impl<K> Drop for Driver<K> {
    fn drop(&mut self) {
        self.handles.stop.cancel();
        let mut stats = self.handles.stats.lock();
        stats.has_stopped = true;
        stats.running_since.clear();
    }
}
