//! A handle on a running watch, for any task that wants to know how it is.

mod members;
mod several;

use std::{
    pin::pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    task::Context,
    time::Duration,
};

use futures_util::{future::join_all, task::AtomicWaker};
use kube_vigil_proto::{Barrier, Snapshot, Time};
use parking_lot::{Mutex, RwLock};
use tokio::{sync::Notify, time::timeout};

use self::members::{Members, Quorum};
use super::{Counters, Health, Notice, Notices, State, health::Published, notice::Broadcast};
use crate::clock::Instant;
use crate::{Error, ErrorKind, Result, duration::LONGEST_TIMEOUT};

const RESPONSE_DEADLINE: Duration = Duration::from_secs(3);

/// Reads a watch's health and notices, and can close it. Holding one does not keep the watch alive.
///
/// One monitor speaks for all the watches of a query with [several namespaces](crate::Query::across_namespaces).
#[derive(Clone, derive_more::Debug)]
#[debug("Monitor({}, {}, {})", _0.id, _0.resource, self.state())]
pub struct Monitor(Arc<Shared>, Quorum);

#[derive(Default)]
struct Shared {
    id: String,
    resource: String,
    namespace: Option<String>,
    origin: Instant,
    /// An age that is only presumed passes for current.
    accepts_unproven: AtomicBool,
    published: RwLock<Published>,
    on_publish: Notify,
    backlog_since: Arc<Mutex<Option<Time>>>,
    handler: Mutex<Option<HandlerCounts>>,
    broadcast: Mutex<Broadcast>,
    close: AtomicBool,
    on_close: Notify,
    demands: Mutex<Demands>,
    task: AtomicWaker,
    /// For a query with several namespaces, which has no task that publishes.
    members: Option<RwLock<Members>>,
    /// For each of such a query's watches.
    parent: Option<Weak<Shared>>,
}

/// How a watch's handler is doing. Only the metrics read it.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(feature = "metrics"), allow(dead_code))]
pub(crate) struct HandlerCounts {
    pub(crate) calls: u64,
    pub(crate) failures: u64,
    /// Objects whose last call failed.
    pub(crate) failing: usize,
    pub(crate) backlog: usize,
}

/// What has been asked of the task since it last looked.
#[derive(Default)]
pub(super) struct Demands {
    pub(super) audit: bool,
    pub(super) relist: bool,
    /// It covers all who have asked for a proof.
    pub(super) catch_up: Option<Barrier>,
}

impl Monitor {
    /// Twelve hex digits that follow from the watch's path and selectors, in every run and release.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// The health right now.
    pub fn health(&self) -> Health {
        let backlog_since = *self.0.backlog_since.lock();
        let own = self.0.published.read().health(self.now(), backlog_since);
        match self.members() {
            Some(members) => members.health(self.1, own),
            None => own,
        }
    }

    /// Waits until `is_met` holds, and gives the health that met it. It fails if the watch ends first.
    ///
    /// ```
    /// # async fn example(monitor: kube_vigil::Monitor) -> kube_vigil::Result<()> {
    /// monitor.until(|health| health.state == kube_vigil::State::Live).await?;
    /// # Ok(()) }
    /// ```
    pub async fn until(&self, mut is_met: impl FnMut(&Health) -> bool) -> Result<Health> {
        loop {
            let published = pin!(self.0.on_publish.notified());
            let health = self.health();
            if is_met(&health) {
                return Ok(health);
            }
            if health.state == State::Ended {
                return Err(self.why_ended());
            }
            // Ages grow without anything being published.
            let _ = timeout(Duration::from_secs(1), published).await;
        }
    }

    /// Waits until the [`State`] is no longer `from`. It fails if that is [`State::Ended`].
    pub async fn changed(&self, from: State) -> Result<Health> {
        self.until(|health| health.state != from).await
    }

    /// Listens to the notices from now on. A listener that joins before or just as the watch
    /// connects also gets those so far.
    pub fn notices(&self) -> Notices {
        self.0.broadcast.lock().join()
    }

    /// A barrier: once it returns, the watch has delivered every change that was committed before
    /// the call, deletions included. A stream's or a handler's events may still wait to be taken.
    ///
    /// It costs a probe, and on a quiet kind a brief watch. It fails with [`ErrorKind::Timeout`]
    /// after `deadline`, and with [`ErrorKind::Stale`] where [no proof](super::Unproven) can be had.
    pub async fn catch_up(&self, deadline: Duration) -> Result<()> {
        self.catch_up_to(Instant::now(), deadline).await
    }

    /// Watches that catch up to one instant can share a probe.
    pub(crate) async fn catch_up_to(&self, instant: Instant, deadline: Duration) -> Result<()> {
        if self.has_members() {
            self.catch_up_members(instant, deadline).await
        } else {
            self.catch_up_alone(instant, deadline).await
        }
    }

    async fn catch_up_alone(&self, instant: Instant, deadline: Duration) -> Result<()> {
        self.ask_for_proof_within(instant, deadline);
        let asked_at = self.time(instant);
        let mut verdict = None;
        let decided = self.until(|health| {
            verdict = self.0.published.read().verdict_as_of(asked_at);
            verdict.is_some() && health.state != State::Ended
        });
        let (resource, outcome) = (self.describe(), timeout(deadline, decided).await);
        match (outcome, verdict) {
            (Ok(Ok(_)), Some(Err(why))) => {
                let message = format!("the view of {resource} cannot be proven current: {why}");
                Err(Error::new(ErrorKind::Stale, message))
            }
            (Ok(outcome), _) => outcome.map(drop),
            (Err(_), _) => {
                let message = format!(
                    "the view of {resource} did not catch up in {deadline:?}: it is {}",
                    self.health()
                );
                Err(Error::new(ErrorKind::Timeout, message))
            }
        }
    }

    /// How long a watch tries for a proof that no user's deadline is about.
    pub(crate) const PROOF_DEADLINE: Duration = Duration::from_secs(10);

    /// Has the watch try to prove that it is current as of `instant`.
    pub(crate) fn ask_for_proof(&self, instant: Instant) {
        self.ask_for_proof_within(instant, Self::PROOF_DEADLINE);
    }

    fn ask_for_proof_within(&self, instant: Instant, deadline: Duration) {
        let asked_at = self.time(instant);
        let until = self.now() + deadline.min(LONGEST_TIMEOUT);
        self.demand(|it| it.catch_up = Some(Barrier { asked_at, until }.merged_with(it.catch_up)));
    }

    fn demand(&self, change: impl Fn(&mut Demands)) {
        for watch in self.watches() {
            change(&mut watch.0.demands.lock());
            watch.wake();
        }
    }

    /// Starts an audit as soon as the watch is connected. [`Notice::Audited`] gives the result.
    pub fn audit_now(&self) {
        self.demand(|it| it.audit = true);
    }

    /// Whether the watch's own task still runs when asked, whatever the server or the consumer
    /// does. This is what a liveness probe should look at. A watch that has ended is not wedged.
    pub async fn is_responsive(&self) -> bool {
        // Among several namespaces, one that waits for its turn has no task yet.
        let is_waiting = |it: &Self| it.0.parent.is_some() && it.0.published.read().turns == 0;
        let running: Vec<_> = self.watches().into_iter().filter(|it| !is_waiting(it)).collect();
        join_all(running.iter().map(Self::task_answers)).await.into_iter().all(|it| it)
    }

    async fn task_answers(&self) -> bool {
        let turns = self.0.published.read().turns;
        self.0.task.wake();
        let answered = self
            .until(|health| health.state == State::Ended || self.0.published.read().turns != turns);
        timeout(RESPONSE_DEADLINE, answered).await.is_ok()
    }

    /// Stops the watch: its dial, read or backoff is cancelled, and nothing reconnects.
    pub fn close(&self) {
        self.0.close.store(true, Ordering::Relaxed);
        self.0.on_close.notify_waiters();
        self.0.task.wake();
        if let Some(members) = self.members() {
            members.all().for_each(Self::close);
        }
    }

    pub(super) fn new(id: String, resource: String, namespace: Option<String>) -> Self {
        Self(Arc::new(Shared { id, resource, namespace, ..Shared::default() }), Quorum::All)
    }

    /// The monitor of a watch that could not start.
    pub(crate) fn failed(error: Error) -> Self {
        let monitor = Self::new(String::new(), String::new(), None);
        monitor.finish(Counters::default(), Some(error));
        monitor
    }

    /// The resource, such as `deployments.apps`, and the namespace.
    pub(crate) fn subject(&self) -> (&str, Option<&str>) {
        (&self.0.resource, self.0.namespace.as_deref())
    }

    /// The resource, and for one of several namespaces its name too.
    pub(crate) fn describe(&self) -> String {
        match self.namespace().filter(|_| self.is_member()) {
            Some(namespace) => format!("{} in the namespace {namespace}", self.0.resource),
            None => self.0.resource.clone(),
        }
    }

    /// Cheaper than the whole health.
    pub(crate) fn state(&self) -> State {
        let own = self.0.published.read().state(self.now());
        self.members().filter(|_| own != State::Ended).map_or(own, |it| it.state(self.1))
    }

    /// Whether the view may be read and acted on.
    #[cfg(feature = "cache")]
    pub(crate) fn is_current(&self) -> bool {
        if self.has_members() {
            return self.is_running() && self.members().is_some_and(|it| it.is_current(self.1));
        }
        let (now, published) = (self.now(), self.0.published.read());
        matches!(published.state(now), State::Live | State::Reconnecting)
            && (published.snapshot.is_proven(now) || self.accepts_unproven())
            && !self.is_closing()
    }

    /// The time from which the age counts.
    #[cfg(feature = "cache")]
    pub(crate) fn current_as_of(&self) -> Option<Instant> {
        if let Some(members) = self.members() {
            return members.current_as_of(self.1);
        }
        let snapshot = &self.0.published.read().snapshot;
        let as_of = if self.accepts_unproven() {
            snapshot.claim.map(|claim| claim.at)
        } else {
            snapshot.proof.map(|(as_of, _)| as_of)
        };
        as_of.map(|time| self.instant(time))
    }

    pub(crate) fn accepts_unproven(&self) -> bool {
        self.0.accepts_unproven.load(Ordering::Relaxed)
    }

    pub(super) fn accept_unproven(&self) {
        self.0.accepts_unproven.store(true, Ordering::Relaxed);
    }

    /// Has the task look at its deadlines, whose timer stood still if the machine was suspended.
    pub(crate) fn wake(&self) {
        self.0.task.wake();
        if let Some(members) = self.members() {
            members.all().for_each(Self::wake);
        }
    }

    /// Whether the first list has failed, and not worked since.
    pub(crate) fn has_failed_to_sync(&self) -> bool {
        if let Some(members) = self.members() {
            return !members.is_underway && members.all().any(Self::has_failed_to_sync);
        }
        let snapshot = &self.0.published.read().snapshot;
        !snapshot.synced && snapshot.failures > 0
    }

    /// Whether both are handles on one watch. Equal ids only mean equal queries.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// No other watch has it while this one lives.
    pub(crate) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// A sink with a queue says when its oldest entry came, by [`Self::now`].
    pub(crate) fn set_backlog_since(&self, since: Option<Time>) {
        *self.0.backlog_since.lock() = since;
    }

    /// Those who wait for the consumer's lag to fall look again.
    pub(crate) fn set_handler_counts(&self, counts: HandlerCounts) {
        *self.0.handler.lock() = Some(counts);
        self.0.on_publish.notify_waiters();
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn handler_counts(&self) -> Option<HandlerCounts> {
        *self.0.handler.lock()
    }

    pub(crate) fn now(&self) -> Time {
        self.0.origin.elapsed()
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.0.close.load(Ordering::Relaxed)
    }

    /// Completes on [`Self::close`], also after the watch has ended.
    pub(crate) async fn closing(self) {
        let closed = self.0.on_close.notified();
        if !self.is_closing() {
            closed.await;
        }
    }

    /// Lists again at once, unless the watch is recovering or listing anyway.
    pub(crate) fn relist_now(&self) {
        self.demand(|it| it.relist = true);
    }

    pub(crate) fn why_ended(&self) -> Error {
        let error = self.0.published.read().last_error.clone();
        error.unwrap_or_else(|| Error::new(ErrorKind::Closed, "the watch was closed"))
    }

    pub(crate) fn instant(&self, time: Time) -> Instant {
        self.0.origin + time
    }

    pub(super) fn time(&self, instant: Instant) -> Time {
        instant - self.0.origin
    }

    pub(super) fn take_demands(&self, cx: &Context<'_>) -> Demands {
        self.0.task.register(cx.waker());
        std::mem::take(&mut self.0.demands.lock())
    }

    pub(super) fn has_listeners(&self) -> bool {
        !self.0.broadcast.lock().is_empty()
    }

    pub(super) fn announce(&self, notice: Notice) {
        notice.trace(&self.0.id, &self.describe());
        if let Some(parent) = self.parent() {
            parent.hear(self, notice.clone());
        }
        self.0.broadcast.lock().tell(notice);
    }

    pub(super) fn publish(
        &self,
        snapshot: Snapshot,
        counters: Counters,
        last_error: Option<&Error>,
    ) {
        let mut published = self.0.published.write();
        let turns = published.turns + 1;
        *published =
            Published { snapshot, counters, last_error: last_error.cloned(), ended: false, turns };
        drop(published);
        self.0.on_publish.notify_waiters();
        if let Some(parent) = self.parent() {
            parent.0.on_publish.notify_waiters();
        }
    }

    pub(super) fn finish(&self, counters: Counters, error: Option<Error>) {
        let mut published = self.0.published.write();
        (published.counters, published.last_error, published.ended) =
            (counters, error.clone(), true);
        published.snapshot.paused_at = None;
        drop(published);
        self.0.task.take();
        self.0.on_publish.notify_waiters();
        self.announce(error.map_or(Notice::Closed, |error| Notice::GaveUp { error }));
    }
}
