//! Events, lines or calls, which the host language takes one by one on its own thread.

use std::{
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::Result;

/// What a feed gives. It is polled only when the program asks, so it runs no step ahead of that.
pub(crate) trait Source: Send + 'static {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<String>>>;

    fn settle(&mut self, _call: u64, _failure: Option<String>) {}

    /// How long the oldest event has waited here, where the watch does not see it.
    fn lag(&self) -> Duration {
        Duration::ZERO
    }
}

impl Source for BoxStream<'static, Result<String>> {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<String>>> {
        self.poll_next_unpin(cx)
    }
}

/// A session's items, each as JSON with a `type`. A program that stops has been given exactly what
/// it took.
pub struct Feed {
    runtime: Handle,
    open: Mutex<Option<Open>>,
}

struct Open {
    source: Box<dyn Source>,
    waker: Waker,
    /// When the program took the item that it is working on.
    busy_since: Option<Instant>,
}

impl Feed {
    pub(crate) fn new(source: impl Source, runtime: Handle) -> Self {
        let open =
            Open { source: Box::new(source), waker: Waker::noop().clone(), busy_since: None };
        Self { runtime, open: Some(open).into() }
    }

    /// `waker` is woken, on any thread, when it is worth [taking](Self::take) again. The feed drops
    /// it when it ends.
    pub fn wake_by(&self, waker: Waker) {
        if let Some(open) = &mut *self.open.lock() {
            open.waker = waker;
        }
    }

    /// The next item, or `None` after the end or a close. An error is the last.
    pub fn take(&self) -> Poll<Option<Result<String>>> {
        let (_runtime, mut guard) = (self.runtime.enter(), self.open.lock());
        let Some(open) = &mut *guard else { return Poll::Ready(None) };
        let polled = open.source.poll_next(&mut Context::from_waker(&open.waker));
        open.busy_since = polled.is_ready().then(Instant::now);
        if let Poll::Ready(None | Some(Err(_))) = polled {
            *guard = None;
        }
        polled
    }

    /// Reports how an item of type `CALL` has ended: well, or with these words.
    pub fn settle(&self, call: u64, failure: Option<String>) {
        if let Some(open) = &mut *self.open.lock() {
            open.source.settle(call, failure);
            open.waker.wake_by_ref();
        }
    }

    pub(crate) fn lag(&self) -> Duration {
        let Some(open) = &*self.open.lock() else { return Duration::ZERO };
        open.source.lag().max(open.busy_since.map_or(Duration::ZERO, |since| since.elapsed()))
    }

    pub(crate) fn is_open(&self) -> bool {
        self.open.lock().is_some()
    }

    /// Ends it, and leaves its session open.
    pub fn close(&self) {
        let _runtime = self.runtime.enter();
        if let Some(open) = self.open.lock().take() {
            open.waker.wake();
        }
    }
}
