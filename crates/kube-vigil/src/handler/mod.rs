//! Runs a handler for each event until it succeeds.

mod backlog;
mod bookkeeping;
mod dispatch;
mod filter;
mod intake;
mod ledger;

use std::{fmt, hash::Hash, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};

pub use self::filter::ChangeFilter;
use self::{
    bookkeeping::Books,
    dispatch::{Dispatcher, Orders},
    intake::Intake,
    ledger::{Ledger, Pacing},
};
use crate::{
    Checkpoint, Error, ErrorKind, Event, Monitor, Object, ObjectId, Result,
    checkpoint::{Journal, Store},
    engine::WatchSpec,
    error::invalid,
};

/// It gets one event, unless calls are batched.
type Handler<K> = dyn Fn(Vec<Event<K>>) -> BoxFuture<'static, Result<(), String>> + Send + Sync;

/// A handler and its settings, from [`Query::watch_with`](crate::Query::watch_with).
#[must_use = "nothing runs until `start` is awaited"]
pub struct HandlerBuilder<K> {
    spec: WatchSpec,
    calls: Calls<K>,
    changes_only: bool,
    pub(crate) is_lossless: bool,
    /// A restart lists, also where it could resume from the saved version.
    pub(crate) never_replays: bool,
    debounce: Duration,
    filter: Option<ChangeFilter<K>>,
    store: Option<Box<dyn Store>>,
}

/// How the handler is called.
struct Calls<K> {
    handler: Arc<Handler<K>>,
    is_batched: bool,
    concurrency: usize,
    timeout: Option<Duration>,
    on_failure: Box<dyn Fn(&HandlerFailure) + Send + Sync>,
}

/// A handler at work. Dropping it closes the watch and cancels the running calls; what was done
/// is still saved, as long as the runtime lives.
#[must_use = "dropping it stops the handler"]
pub struct Handling {
    monitor: Monitor,
    backlog: Box<dyn Fn() -> usize + Send + Sync>,
    orders: Orders,
    outcome: Shared<BoxFuture<'static, Result<()>>>,
}

/// A call of a handler that returned an error, panicked or timed out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HandlerFailure {
    /// The event's object. `None` for [`Event::Synced`], and for a batch.
    pub id: Option<ObjectId>,
    /// The text of the error or the panic.
    pub cause: String,
    /// Failures in a row for this object.
    pub attempt: u32,
    /// How long the object now rests.
    pub retry_in: Duration,
    is_batch: bool,
}

impl<K: Send + Sync + 'static> HandlerBuilder<K> {
    pub(crate) fn new<F, E>(
        spec: WatchSpec,
        handler: impl Fn(Event<K>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: fmt::Display,
    {
        // A call that is not batched has exactly one event.
        let mut builder = Self::batched(spec, move |mut events| handler(events.swap_remove(0)));
        builder.calls.is_batched = false;
        builder
    }

    pub(crate) fn batched<F, E>(
        spec: WatchSpec,
        handler: impl Fn(Vec<Event<K>>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: fmt::Display,
    {
        let words = |outcome: Result<(), E>| outcome.map_err(|error| format!("{error:#}"));
        let calls = Calls {
            handler: Arc::new(move |events| handler(events).map(words).boxed()),
            is_batched: true,
            concurrency: 1,
            timeout: None,
            on_failure: Box::new(|_| ()),
        };
        let (changes_only, is_lossless, never_replays, debounce, filter, store) =
            Default::default();
        Self { spec, calls, changes_only, is_lossless, never_replays, debounce, filter, store }
    }

    /// Handles up to this many objects at once. The default is 1.
    pub fn concurrency(mut self, objects: usize) -> Self {
        self.calls.concurrency = objects;
        self
    }

    /// Cancels a call that takes longer, which counts as a failure. By default there is no limit.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.calls.timeout = Some(limit);
        self
    }

    /// Waits until an object has gone this long without a change, and then hands over its latest
    /// state. For batches, all objects must be quiet. It waits ten times this long at most, and
    /// not for the initial state.
    pub fn debounce(mut self, quiet: Duration) -> Self {
        self.debounce = quiet;
        self
    }

    /// Skips a modification that leaves the value of `part` as it was. `part` runs on the watch's
    /// task and must not block.
    ///
    /// A checkpoint does not hold that value, so after a restart each object's first modification
    /// is handled.
    pub fn when_changed<T: Hash>(
        mut self,
        part: impl Fn(&Object<K>) -> T + Send + Sync + 'static,
    ) -> Self {
        self.filter = Some(ChangeFilter::new(part));
        self
    }

    /// Tells `listener` of each failed call. It must not block. Failures also go to `tracing`.
    pub fn on_failure(
        mut self,
        listener: impl Fn(&HandlerFailure) + Send + Sync + 'static,
    ) -> Self {
        self.calls.on_failure = Box::new(listener);
        self
    }

    /// Takes the initial state as done. With a checkpoint, that holds for the very first start
    /// only: later ones deliver what was missed.
    pub fn changes_only(mut self) -> Self {
        self.changes_only = true;
        self
    }

    /// Saves progress within a second, and carries on from what was saved before. The handler then
    /// gets just what it missed, deletions included, and again what it did since the last save.
    pub fn checkpoint(mut self, checkpoint: impl Checkpoint) -> Self {
        self.store = Some(Box::new(checkpoint));
        self
    }

    /// Loads the checkpoint and starts, without waiting for the server. What only the server can
    /// show, such as a checkpoint from another cluster, is reported by [`Handling::ended`].
    pub async fn start(self) -> Result<Handling> {
        let Self { spec, calls, changes_only, is_lossless, never_replays, debounce, filter, store } =
            self;
        if calls.concurrency == 0 {
            return Err(invalid("a handler's concurrency must be 1 or more"));
        }
        let mut engine = spec.engine()?;
        let monitor = engine.monitor().clone();
        let (journal, mut saved) = match store {
            Some(_) if spec.options.from_version.is_some() => {
                return Err(invalid(
                    "a watch starts from a checkpoint or from a version, not both",
                ));
            }
            Some(store) => Some(Journal::load(store, &spec, monitor.id()).await?).unzip(),
            None => (None, None),
        };
        if let Some(header) = saved.as_mut().and_then(|saved| saved.header.as_mut()) {
            header.progress.ahead |= never_replays;
        }
        let pacing = Pacing { is_lossless, is_batched: calls.is_batched, debounce };
        let ledger = Ledger::new(Books::new(saved.as_ref(), changes_only), pacing);
        let intake = Intake::new(ledger, filter, monitor.clone());
        intake.report(Default::default());
        if let Some(saved) = saved.filter(|saved| saved.header.is_some()) {
            let (version, verified_ago) =
                (saved.resume_version().map(Into::into), saved.verified_ago());
            engine.restore(bookkeeping::known(saved), version, verified_ago);
        }
        // A checkpoint is filed under the path, which has the API version in it.
        if journal.is_some() {
            engine.pin_api_version();
        }
        let closed = engine.closed();
        engine.start(intake.clone());

        let orders = Orders::default();
        let dispatcher = Dispatcher::new(intake.clone(), calls, orders.clone(), closed);
        let lost = |_| {
            Error::new(ErrorKind::Aborted, "the handler's task panicked, or its runtime shut down")
        };
        let outcome =
            tokio::spawn(dispatcher.run(journal)).map(move |joined| joined.map_err(lost)?);
        let backlog = Box::new(move || intake.ledger().books.outstanding());
        Ok(Handling { monitor, backlog, orders, outcome: outcome.boxed().shared() })
    }
}

impl Handling {
    /// A handle on the watch. Closing it cancels the running calls.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// How many events are not done yet. The age of the oldest is the watch's consumer lag.
    pub fn backlog(&self) -> usize {
        (self.backlog)()
    }

    /// Waits for the end: `Ok` if the watch was closed, an error if it gave up or the checkpoint
    /// failed. A watch that gives up first has each waiting event tried once more. It is safe to cancel.
    pub async fn ended(&self) -> Result<()> {
        self.outcome.clone().await
    }

    /// Stops watching, and [ends](Self::ended) once each waiting event has been tried once more.
    pub fn drain(&self) {
        self.orders.drain.cancel();
        self.monitor.close();
    }

    /// Starts no more calls, lets the running ones finish, and saves. Dropping the future cancels them.
    pub async fn shutdown(self) -> Result<()> {
        self.orders.finish.cancel();
        self.monitor.close();
        self.ended().await
    }
}

impl Drop for Handling {
    fn drop(&mut self) {
        self.orders.cancel.cancel();
        self.monitor.close();
    }
}

impl fmt::Display for HandlerFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, cause, attempt, retry_in, is_batch } = self;
        let no_object = if *is_batch { "a batch" } else { "Synced" };
        let subject = id.as_ref().map_or_else(|| no_object.into(), ObjectId::to_string);
        let seconds = retry_in.as_secs_f64();
        let text =
            format!("the handler failed for {subject}: {cause}; retry {attempt} in {seconds:.1} s");
        // An error's text escapes control characters.
        Error::new(ErrorKind::Closed, text).fmt(f)
    }
}

impl<K> fmt::Debug for HandlerBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HandlerBuilder").field(&self.spec).finish_non_exhaustive()
    }
}

impl fmt::Debug for Handling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handling").field(&self.monitor).finish_non_exhaustive()
    }
}
