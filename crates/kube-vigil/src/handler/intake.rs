//! Takes the engine's events into the ledger.

use std::{
    sync::{Arc, OnceLock},
    task::{Context, Poll},
    time::UNIX_EPOCH,
};

use futures_util::task::AtomicWaker;
use kube_vigil_proto::Identity;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::{
    backlog::{Job, Verb},
    ledger::Ledger,
};
use crate::{
    Error, Event, Monitor, Object, ObjectId,
    engine::{Delivery, Sink},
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
        if let Delivery::Reached(version) = delivery {
            self.ledger().reached(version);
        } else if let Delivery::Verified = delivery {
            self.ledger().verified(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        } else if let Some(job) = Event::from_delivery(delivery).and_then(to_job) {
            self.ledger().push(job, self.monitor.now());
        } else {
            return;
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

fn to_job<K>(event: Event<K>) -> Option<Job<Object<K>>> {
    let id = event.id().map_or_else(|| Identity::new("", "", "", ""), |id| id.0.clone());
    let (verb, body) = match event {
        Event::Added { object } => (Verb::Added, Some(object)),
        Event::Modified { object, .. } => (Verb::Modified, Some(object)),
        Event::Deleted { last, inferred, .. } => (Verb::Deleted { inferred }, last),
        Event::Synced => (Verb::Synced, None),
        Event::Resynced { .. } => return None,
    };
    Some(Job { verb, id, body })
}

pub(super) fn to_event<K>(Job { verb, id, body }: Job<Object<K>>) -> Event<K> {
    match (verb, body) {
        (Verb::Added, Some(object)) => Event::Added { object },
        (Verb::Modified, Some(object)) => Event::Modified { object, old: None },
        (Verb::Deleted { inferred }, last) => Event::Deleted { id: ObjectId(id), last, inferred },
        // Every other job has a body.
        _ => Event::Synced,
    }
}
