//! Takes the engine's events into the ledger.

use std::{
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::UNIX_EPOCH,
};

use futures_util::task::AtomicWaker;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::{backlog::Job, ledger::Ledger, progress::Departure};
use crate::{
    Error, Event, Monitor, Object, ObjectId,
    engine::{Delivery, HandlerCounts, Sink, Verb},
    object::Incoming,
    queue::ChangeFilter,
};

pub(super) struct Intake<K> {
    ledger: Mutex<Ledger<Object<K>>>,
    filter: Option<Mutex<ChangeFilter<K>>>,
    pub(super) monitor: Monitor,
    /// There is something new in the ledger, or the watch has ended. A handler's watches share it.
    wakeup: Arc<Notify>,
    /// The engine, while the ledger is full.
    pub(super) held_up: AtomicWaker,
    /// A close has no error.
    pub(super) end: OnceLock<Option<Error>>,
}

impl<K> Intake<K> {
    pub(super) fn new(
        ledger: Ledger<Object<K>>,
        filter: Option<ChangeFilter<K>>,
        monitor: Monitor,
        wakeup: Arc<Notify>,
    ) -> Arc<Self> {
        Arc::new(Self {
            ledger: Mutex::new(ledger),
            filter: filter.map(Mutex::new),
            monitor,
            wakeup,
            held_up: AtomicWaker::new(),
            end: OnceLock::new(),
        })
    }

    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger<Object<K>>> {
        self.ledger.lock()
    }

    /// Tells the watch's monitor how the handler is doing.
    pub(super) fn report(&self, counts: HandlerCounts) {
        let ledger = self.ledger();
        let (backlog, failing) = (ledger.tracker.outstanding(), ledger.queue.failing());
        self.report_lag(&ledger);
        self.monitor.set_handler_counts(HandlerCounts { backlog, failing, ..counts });
    }

    fn report_lag(&self, ledger: &Ledger<Object<K>>) {
        self.monitor.set_backlog_since(ledger.tracker.oldest().map(|(_, since)| since));
    }
}

impl<K: Send + Sync + 'static> Sink for Arc<Intake<K>> {
    fn deliver(&mut self, delivery: Delivery<'_>) {
        match delivery {
            Delivery::Change(change) => {
                let change = change.map(Incoming::to_object);
                let id = ObjectId(change.id.clone());
                let is_wanted = self.filter.as_ref().is_none_or(|filter| {
                    filter.lock().passes(change.verb, &id, change.body.as_ref())
                });
                let mut ledger = self.ledger();
                let is_seen_deletion = change.verb == Verb::Deleted { inferred: false };
                ledger.push(Job::Change(change), is_wanted, self.monitor.now());
                // The watch's own version stays below a deletion's, and the next leader would repeat it.
                if is_seen_deletion {
                    ledger
                        .tracker
                        .frontiers
                        .edit(id.0.namespace(), |it| it.proved(id.resource_version()));
                }
                // Whoever hears that the view is live again may look at the lag next.
                self.report_lag(&ledger);
            }
            Delivery::Synced => self.ledger().push(Job::Synced, true, self.monitor.now()),
            Delivery::Reached(version) => self.ledger().tracker.reached(version),
            Delivery::Claimed { version, .. } => {
                return self.ledger().tracker.frontiers.edit("", |it| it.proved(version));
            }
            Delivery::Verified => {
                self.ledger().tracker.verified(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
            }
            _ => return,
        }
        self.wakeup.notify_one();
    }

    fn deliver_from(&mut self, namespace: &str, delivery: Delivery<'_>) {
        match delivery {
            Delivery::Change(_) => self.deliver(delivery),
            Delivery::Synced => self.ledger().note_listed(namespace),
            Delivery::ListStarted => self.ledger().tracker.frontiers.list_started(namespace),
            Delivery::Reached(version) => {
                self.ledger().tracker.frontiers.edit(namespace, |it| it.reached(version));
            }
            Delivery::Claimed { version, .. } => {
                self.ledger().tracker.frontiers.edit(namespace, |it| it.proved(version));
            }
            _ => {}
        }
    }

    fn join(&mut self, namespace: &str, _: &Monitor) {
        self.ledger().tracker.frontiers.join(namespace);
    }

    fn begin_leave(&mut self, namespace: &str) {
        self.ledger().tracker.note_departure(namespace, Departure::Begun);
    }

    fn leave(&mut self, namespace: &str) {
        let tracker = &mut self.ledger().tracker;
        tracker.frontiers.leave(namespace);
        tracker.note_departure(namespace, Departure::Over);
    }

    fn get_underway(&mut self) {
        self.ledger().get_underway(self.monitor.now());
        self.wakeup.notify_one();
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let ledger = self.ledger();
        if !ledger.is_full() {
            return Poll::Ready(());
        }
        self.held_up.register(cx.waker());
        Poll::Pending
    }

    fn end(&mut self, error: Option<Error>) {
        let _ = self.end.set(error);
        self.wakeup.notify_one();
    }
}

pub(super) fn to_event<K>(job: Job<Object<K>>) -> Event<K> {
    match job {
        Job::Change(change) => Event::from_change(change),
        Job::Synced => Event::Synced,
    }
}
