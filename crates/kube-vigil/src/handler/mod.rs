//! Runs a handler for each event until it succeeds.

mod backlog;
mod dispatch;
mod intake;
mod ledger;

use std::{fmt, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use tokio_util::sync::CancellationToken;

use self::{dispatch::Dispatcher, intake::Intake, ledger::Ledger};
use crate::{
    Checkpoint, Error, ErrorKind, Event, Monitor, ObjectId, Result,
    checkpoint::{Journal, Store},
    engine::WatchSpec,
    error::invalid,
};

type Handler<K> = dyn Fn(Event<K>) -> BoxFuture<'static, Result<(), String>> + Send + Sync;

/// A handler and its settings, from [`Query::watch_with`](crate::Query::watch_with).
#[must_use = "nothing runs until `start` is awaited"]
pub struct HandlerBuilder<K> {
    spec: WatchSpec,
    calls: Calls<K>,
    changes_only: bool,
    pub(crate) merges: bool,
    store: Option<Box<dyn Store>>,
}

/// How the handler is called.
struct Calls<K> {
    handler: Arc<Handler<K>>,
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
    finish: CancellationToken,
    cancel: CancellationToken,
    outcome: Shared<BoxFuture<'static, Result<()>>>,
}

/// A call of a handler that returned an error, panicked or timed out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HandlerFailure {
    /// The event's object. `None` for [`Event::Synced`].
    pub id: Option<ObjectId>,
    /// The text of the error or the panic.
    pub cause: String,
    /// Failures in a row for this object.
    pub attempt: u32,
    /// How long the object now rests.
    pub retry_in: Duration,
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
        let words = |outcome: Result<(), E>| outcome.map_err(|error| format!("{error:#}"));
        let handler = Arc::new(move |event| handler(event).map(words).boxed());
        let calls = Calls { handler, concurrency: 1, timeout: None, on_failure: Box::new(|_| ()) };
        Self { spec, calls, changes_only: false, merges: true, store: None }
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
        let Self { spec, calls, changes_only, merges, store } = self;
        if calls.concurrency == 0 {
            return Err(invalid("a handler's concurrency must be 1 or more"));
        }
        let mut engine = spec.engine()?;
        let monitor = engine.monitor().clone();
        let (journal, saved) = match store {
            Some(_) if spec.options.from_version.is_some() => {
                return Err(invalid(
                    "a watch starts from a checkpoint or from a version, not both",
                ));
            }
            Some(store) => Some(Journal::load(store, &spec, monitor.id()).await?).unzip(),
            None => (None, None),
        };
        let mut ledger = Ledger::new(saved.as_ref(), changes_only);
        ledger.merges = merges;
        let intake = Intake::new(ledger, monitor.clone());
        if let Some(saved) = saved.filter(|saved| saved.header.is_some()) {
            let (version, verified_ago) =
                (saved.resume_version().map(Into::into), saved.verified_ago());
            engine.restore(ledger::known(saved), version, verified_ago);
        }
        // A checkpoint is filed under the path, which has the API version in it.
        if journal.is_some() {
            engine.pin_api_version();
        }
        let closed = engine.closed();
        engine.start(intake.clone());

        let (finish, cancel) = (CancellationToken::new(), CancellationToken::new());
        let dispatcher =
            Dispatcher::new(intake.clone(), calls, finish.clone(), cancel.clone(), closed);
        let lost = |_| {
            Error::new(ErrorKind::Aborted, "the handler's task panicked, or its runtime shut down")
        };
        let outcome =
            tokio::spawn(dispatcher.run(journal)).map(move |joined| joined.map_err(lost)?);
        let backlog = Box::new(move || intake.ledger().backlog());
        Ok(Handling { monitor, backlog, finish, cancel, outcome: outcome.boxed().shared() })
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
    /// failed. It is safe to cancel.
    pub async fn ended(&self) -> Result<()> {
        self.outcome.clone().await
    }

    /// Starts no more calls, lets the running ones finish, and saves. Dropping the future cancels them.
    pub async fn shutdown(self) -> Result<()> {
        self.finish.cancel();
        self.monitor.close();
        self.ended().await
    }
}

impl Drop for Handling {
    fn drop(&mut self) {
        self.cancel.cancel();
        self.monitor.close();
    }
}

impl fmt::Display for HandlerFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, cause, attempt, retry_in } = self;
        let subject = id.as_ref().map_or_else(|| "Synced".into(), ObjectId::to_string);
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
