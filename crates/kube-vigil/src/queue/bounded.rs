//! A bounded queue from the engine to one consumer. When it is full the engine stops reading.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use kube_vigil_proto::Time;
use parking_lot::Mutex;

use crate::{
    Error, Result,
    engine::{Delivery, Engine, Monitor, Sink},
};

/// Enough to keep both sides busy. An entry counts its body and a fixed overhead.
const CAPACITY_BYTES: usize = 512 * 1024;
const ENTRY_BYTES: usize = 256;

/// The consumer's end. Dropping it closes the watch.
pub(crate) struct Queue<T> {
    shared: Arc<Mutex<Shared<T>>>,
    monitor: Monitor,
}

struct Shared<T> {
    entries: VecDeque<Entry<T>>,
    bytes: usize,
    ended: bool,
    error: Option<Error>,
    consumer: Option<Waker>,
    engine: Option<Waker>,
}

struct Entry<T> {
    item: T,
    bytes: usize,
    queued_at: Time,
}

struct Feeder<T, F> {
    shared: Arc<Mutex<Shared<T>>>,
    monitor: Monitor,
    convert: F,
}

impl<T: Send + 'static> Queue<T> {
    /// Starts the engine. `convert` makes an item, with the size of its body, of each delivery
    /// that the consumer wants. An engine that could not be made gives its error as the only item.
    pub(crate) fn start(
        engine: Result<Engine>,
        convert: impl FnMut(Delivery<'_>) -> Option<(T, usize)> + Send + 'static,
    ) -> Self {
        let error = engine.as_ref().err().cloned();
        let shared = Shared {
            entries: VecDeque::new(),
            bytes: 0,
            ended: error.is_some(),
            error,
            consumer: None,
            engine: None,
        };
        let shared = Arc::new(Mutex::new(shared));
        let monitor = engine.map_or_else(Monitor::failed, |engine| {
            let monitor = engine.monitor().clone();
            engine.start(Feeder { shared: shared.clone(), monitor: monitor.clone(), convert });
            monitor
        });
        Self { shared, monitor }
    }
}

impl<T> Queue<T> {
    pub(crate) fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    /// An error is the last item. After a close there are none.
    pub(crate) fn poll_next(&self, cx: &Context<'_>) -> Poll<Option<Result<T>>> {
        self.take(Some(cx.waker()))
    }

    /// The next item, if one is waiting.
    pub(crate) fn next_ready(&self) -> Option<Result<T>> {
        match self.take(None) {
            Poll::Ready(item) => item,
            Poll::Pending => None,
        }
    }

    fn take(&self, waker: Option<&Waker>) -> Poll<Option<Result<T>>> {
        let mut shared = self.shared.lock();
        if self.monitor.is_closing() {
            shared.entries.clear();
        }
        let Some(entry) = shared.entries.pop_front() else {
            if shared.ended {
                return Poll::Ready(shared.error.take().map(Err));
            }
            if let Some(waker) = waker {
                shared.consumer = Some(waker.clone());
            }
            // A relist can queue a deletion for every object at once.
            shared.entries.shrink_to(1024);
            return Poll::Pending;
        };
        shared.bytes -= entry.bytes;
        self.monitor.set_backlog_since(shared.entries.front().map(|entry| entry.queued_at));
        if shared.bytes <= CAPACITY_BYTES / 2
            && let Some(engine) = shared.engine.take()
        {
            engine.wake();
        }
        Poll::Ready(Some(Ok(entry.item)))
    }
}

impl<T> Drop for Queue<T> {
    fn drop(&mut self) {
        self.monitor.close();
    }
}

impl<T, F> Sink for Feeder<T, F>
where
    T: Send + 'static,
    F: FnMut(Delivery<'_>) -> Option<(T, usize)> + Send + 'static,
{
    fn deliver(&mut self, delivery: Delivery<'_>) {
        let Some((item, size)) = (self.convert)(delivery) else { return };
        let entry = Entry { item, bytes: size + ENTRY_BYTES, queued_at: self.monitor.now() };
        let mut shared = self.shared.lock();
        if shared.entries.is_empty() {
            self.monitor.set_backlog_since(Some(entry.queued_at));
        }
        shared.bytes += entry.bytes;
        shared.entries.push_back(entry);
    }

    fn flush(&mut self) {
        let mut shared = self.shared.lock();
        let has_news = shared.ended || !shared.entries.is_empty();
        if has_news && let Some(consumer) = shared.consumer.take() {
            drop(shared);
            consumer.wake();
        }
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let mut shared = self.shared.lock();
        if shared.bytes < CAPACITY_BYTES {
            return Poll::Ready(());
        }
        shared.engine = Some(cx.waker().clone());
        Poll::Pending
    }

    fn end(&mut self, error: Option<Error>) {
        let mut shared = self.shared.lock();
        if error.is_none() {
            shared.entries = VecDeque::new();
            self.monitor.set_backlog_since(None);
        }
        (shared.ended, shared.error) = (true, error);
        drop(shared);
        self.flush();
    }
}
