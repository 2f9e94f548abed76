//! Takes the engine's events into the ledger.

use std::{
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::UNIX_EPOCH,
};

use futures_util::task::AtomicWaker;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::{backlog::Job, ledger::Ledger};
use crate::{
    Error, Event, Monitor, Object,
    engine::{Delivery, Sink},
    object::Incoming,
};

pub(super) struct Intake<K> {
    ledger: Mutex<Ledger<Object<K>>>,
    pub(super) monitor: Monitor,
    /// There is something new in the ledger, or the watch has ended.
    pub(super) news: Notify,
    /// The engine, while the ledger is full.
    pub(super) held_up: AtomicWaker,
    /// A close has no error.
    pub(super) end: OnceLock<Option<Error>>,
}

impl<K> Intake<K> {
    pub(super) fn new(ledger: Ledger<Object<K>>, monitor: Monitor) -> Arc<Self> {
        Arc::new(Self {
            ledger: Mutex::new(ledger),
            monitor,
            news: Notify::new(),
            held_up: AtomicWaker::new(),
            end: OnceLock::new(),
        })
    }

    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger<Object<K>>> {
        self.ledger.lock()
    }
}

impl<K: Send + Sync + 'static> Sink for Arc<Intake<K>> {
    fn deliver(&mut self, delivery: Delivery<'_>) {
        match delivery {
            Delivery::Change(change) => {
                let job = Job::Change(change.map(Incoming::to_object));
                self.ledger().push(job, self.monitor.now());
            }
            Delivery::Synced => self.ledger().push(Job::Synced, self.monitor.now()),
            Delivery::Reached(version) => self.ledger().reached(version),
            Delivery::Verified => {
                self.ledger().verified(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
            }
            _ => return,
        }
        self.news.notify_one();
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
        self.news.notify_one();
    }
}

pub(super) fn to_event<K>(job: Job<Object<K>>) -> Event<K> {
    match job {
        Job::Change(change) => Event::from_change(change),
        Job::Synced => Event::Synced,
    }
}
